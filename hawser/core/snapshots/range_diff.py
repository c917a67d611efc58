"""What to ask next, given a comparison: on through the table, and down only where the digests differ."""

from collections.abc import Iterator, Sequence

from hawser.core.messages.chunks import BLOCK_ROWS, SMALL_BLOCK_ROWS, ChunkRequest, Comparison, KeyRange, Mode, Unequal
from hawser.core.rows.values import Row

KEYS_PER_REQUEST = 500
_SPANS_AN_ASK = 100
_ROWS_AN_ASK = {0: 4000, 1: 2000, SMALL_BLOCK_ROWS: 20_000}

WHOLE_TABLE = ChunkRequest(Mode.SURVEY, (KeyRange(),), BLOCK_ROWS)


def rest_of(ask: ChunkRequest, comparison: Comparison) -> ChunkRequest | None:
    """What the source left unread."""
    done, resume = comparison.coverage[:2]
    if keys := ask.keys[done:]:
        return ask._replace(keys=keys, baselines=ask.baselines[done:])
    if spans := ask.spans[done:]:
        first = spans[0]._replace(after=resume) if resume else spans[0]
        return ask._replace(spans=(first, *spans[1:]), blind=ask.blind or comparison.bare, resumes=False)
    return None


def follow_ups(ask: ChunkRequest, comparison: Comparison, sends_rows: bool, backfills: bool) -> Iterator[ChunkRequest]:
    def next_step(block: Unequal) -> int:
        """0 for the rows themselves."""
        # Smaller blocks help only where the target has most of the rows.
        if ask.step > SMALL_BLOCK_ROWS < block.rows <= 2 * block.target_values and not backfills:
            return SMALL_BLOCK_ROWS
        return 0 if sends_rows and block.rows else 1

    for step, limit in _ROWS_AN_ASK.items():
        for spans in _grouped([block for block in comparison.unequal if next_step(block) == step], limit):
            yield ChunkRequest(Mode.SURVEY if step else Mode.ROWS, spans, step)
    if comparison.unlisted:
        yield (
            ChunkRequest(Mode.TRIM, comparison.unlisted)
            if ask.mode == Mode.TRIM
            else ChunkRequest(Mode.SURVEY, comparison.unlisted, 1)
        )
    yield from checks(comparison.suspects)


def checks(keys: Sequence[Row]) -> Iterator[ChunkRequest]:
    for start in range(0, len(keys), KEYS_PER_REQUEST):
        yield ChunkRequest(Mode.CHECK, keys=tuple(keys[start : start + KEYS_PER_REQUEST]))


def _grouped(blocks: Sequence[Unequal], limit_rows: int) -> Iterator[tuple[KeyRange, ...]]:
    """Neighbours become one span."""
    spans: list[KeyRange] = []
    rows = 0
    for span, count, _ in blocks:
        if spans and (rows + count > limit_rows or len(spans) == _SPANS_AN_ASK):
            yield tuple(spans)
            spans, rows = [], 0
        if spans and spans[-1].through == span.after:
            spans[-1] = spans[-1]._replace(through=span.through)
        else:
            spans.append(span)
        rows += count
    if spans:
        yield tuple(spans)
