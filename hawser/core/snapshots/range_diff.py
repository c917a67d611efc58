"""Finds the rows that differ between two ends, by narrowing key ranges whose digests are unequal.

A snapshot begins with a survey of the whole table, which has one digest for each block of 1,000 rows. Each comparison
leads to the next chunk requests. An unequal block is surveyed again in blocks of 32 rows, and then row by row. The keys
that still look different are suspects, which a check confirms. A load asks for the rows instead of that last survey.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hawser.core.messages.chunks import (
    BLOCK_ROWS,
    SMALL_BLOCK_ROWS,
    ChunkRequest,
    Comparison,
    KeyRange,
    Mode,
    UnequalBlock,
)
from hawser.core.rows.values import Row

KEYS_PER_REQUEST = 500
_SPANS_PER_REQUEST = 100


class _Pass(NamedTuple):
    """One way to look at an unequal block again."""

    mode: Mode
    block_rows: int
    rows_per_request: int


_ROWS = _Pass(Mode.ROWS, 0, 4000)
_ROW_DIGESTS = _Pass(Mode.SURVEY, 1, 2000)
_SMALL_BLOCKS = _Pass(Mode.SURVEY, SMALL_BLOCK_ROWS, 20_000)

WHOLE_TABLE = ChunkRequest(Mode.SURVEY, (KeyRange(),), BLOCK_ROWS)
"""The first request of a snapshot that compares every row."""


def remainder_of(request: ChunkRequest, comparison: Comparison) -> ChunkRequest | None:
    """Returns a request for the keys or spans that the source has left unread, or None if it has read them all."""
    done, resume = comparison.coverage.done, comparison.coverage.resume
    if keys := request.keys[done:]:
        return request._replace(keys=keys, baselines=request.baselines[done:])
    if spans := request.spans[done:]:
        first = spans[0]._replace(after=resume) if resume else spans[0]
        return request._replace(
            spans=(first, *spans[1:]),
            skips_digests=request.skips_digests or comparison.target_nearly_empty,
            resumes=False,
        )
    return None


def follow_ups(
    request: ChunkRequest, comparison: Comparison, sends_rows: bool, backfills: bool
) -> Iterator[ChunkRequest]:
    """Yields the requests that look closer at whatever the comparison has found unequal, unfinished or suspect.

    `sends_rows` says that the snapshot is a load, and `backfills` that it fills new columns.
    """

    def next_pass(block: UnequalBlock) -> _Pass:
        # Smaller blocks help only where the target has at least half of the rows, and no column is being filled.
        can_narrow = request.block_rows > SMALL_BLOCK_ROWS and block.rows > SMALL_BLOCK_ROWS
        if can_narrow and block.rows <= 2 * block.target_rows and not backfills:
            return _SMALL_BLOCKS
        return _ROWS if sends_rows and block.rows else _ROW_DIGESTS

    for kind in (_ROWS, _ROW_DIGESTS, _SMALL_BLOCKS):
        blocks = [block for block in comparison.unequal if next_pass(block) is kind]
        for spans in _group_spans(blocks, kind.rows_per_request):
            yield ChunkRequest(kind.mode, spans, kind.block_rows)
    if comparison.unfinished_spans and request.mode == Mode.TRIM:
        yield ChunkRequest(Mode.TRIM, comparison.unfinished_spans)
    elif comparison.unfinished_spans:
        yield ChunkRequest(Mode.SURVEY, comparison.unfinished_spans, block_rows=1)
    yield from check_requests(comparison.suspects)


def check_requests(keys: Sequence[Row]) -> Iterator[ChunkRequest]:
    """Yields the requests that check those keys."""
    for start in range(0, len(keys), KEYS_PER_REQUEST):
        yield ChunkRequest(Mode.CHECK, keys=tuple(keys[start : start + KEYS_PER_REQUEST]))


def _group_spans(blocks: Sequence[UnequalBlock], limit_rows: int) -> Iterator[tuple[KeyRange, ...]]:
    """Yields the blocks' spans in groups that each fit one request. Blocks that are neighbours become one span."""
    spans: list[KeyRange] = []
    rows = 0
    for block in blocks:
        if spans and (rows + block.rows > limit_rows or len(spans) == _SPANS_PER_REQUEST):
            yield tuple(spans)
            spans, rows = [], 0
        if spans and spans[-1].through == block.span.after:
            spans[-1] = spans[-1]._replace(through=block.span.through)
        else:
            spans.append(block.span)
        rows += block.rows
    if spans:
        yield tuple(spans)
