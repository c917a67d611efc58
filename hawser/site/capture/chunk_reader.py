"""Answers one chunk request on the source: reads the rows, patches them up to the high watermark, builds the chunk."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import reduce
from itertools import pairwise
from operator import xor

import msgpack

from hawser.core.base.errors import HawserError
from hawser.core.messages import chunks
from hawser.core.messages.chunks import (
    BLOCK_ROWS,
    COLUMN_DIGEST_BYTES,
    FAULTY_DIGEST,
    Block,
    Chunk,
    ChunkRequest,
    Coverage,
    KeyRange,
    Mode,
    digest_as_int,
)
from hawser.core.rows.changes import Operation
from hawser.core.rows.values import Row
from hawser.core.rules.dataset import Bounds, format_moment
from hawser.core.rules.mapping import ChangeDraft, value_bytes
from hawser.core.rules.plan import Plan
from hawser.site.capture.translator import DecodedRows
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.source import SourceTable
from hawser.site.mysql.text import other_spellings

_MAX_ROWS = 20_000
_MAX_READ_BYTES = 32 << 20
_MAX_BLIND_BLOCKS = 50
_MAX_COUNTED_ROWS = 100_000_000
_DIGEST_BYTES = 16

_Entry = Row | bytes | str
"""What is kept of a row that was read: the row, or only its digest, or why it cannot be sent."""


def _dataset_window(plan: Plan, request: ChunkRequest) -> Bounds | None:
    """Returns the rule's dataset window as it is now, or the later part of it that a survey asks for."""
    window = plan.window(time.time())
    if window and plan.rule.dataset_window and request.since_seconds and request.mode == Mode.SURVEY:
        column_type = plan.columns[plan.window_position].type
        since = format_moment(request.since_seconds, column_type, plan.rule.dataset_window.timezone)
        if since > window.start:
            return Bounds(since, window.end)
    return window


class ChunkReader:
    """Holds the rows of one chunk request. The caller uses `read`, then `patch`, and then `repairs` and `chunk`."""

    def __init__(self, source: SourceTable, request: ChunkRequest) -> None:
        self.source, self._request = source, request
        self._window = _dataset_window(source.plan, request)
        self._pager = source.pager(request.locks, self._window)
        self._sends_rows = request.mode in (Mode.ROWS, Mode.REPAIR)
        self._keeps_rows = self._sends_rows or bool(request.detail)
        self._columns = (*range(source.plan.key_width), *(request.columns or source.plan.beyond_key))
        self._entries: dict[Row, _Entry] = {}
        self._spans: list[tuple[KeyRange, list[Row]]] = []
        """The key ranges that have been read, each with its keys in order."""
        self._blind_blocks: list[Block] = []
        self._spellings: dict[Row, Row] = {}
        """The source's own spelling of each key that was requested."""
        self._kept_by_target: set[Row] = set()
        """The keys whose copies the target keeps if the rule does not select their rows."""
        self._leaving: dict[Row, bytes | None] = {}
        """For each row that the source has outside the ship's scope, the update with which the ship may retain it."""
        self._appeared: set[Row] = set()
        """The keys that appeared between the watermarks, and that the read did not find."""
        self._read_bytes = 0
        # These make up the chunk's `Coverage`.
        self._done = self._table_rows = self._unselected_rows = self._rows_outside = self.size_bytes = 0
        self._resume: Row | None = None

    @property
    def row_count(self) -> int:
        return len(self._entries)

    async def read(self, mysql: MySQL) -> None:
        """Reads as much as the request's limit allows, and at least one row."""
        request = self._request
        self._check_key()
        if request.block_rows == BLOCK_ROWS and request.spans == (KeyRange(),):
            await self._count_rows(mysql)
        if request.mode == Mode.TRIM:
            self._spans = [(span, []) for span in request.spans]
            self._done = len(request.spans)
        elif request.block_rows == BLOCK_ROWS and request.skips_digests and self.source.narrows_fully:
            await self._cut_blind_blocks(mysql, request.spans[0])
        elif request.spans:
            for span in request.spans:
                if self._is_full() or not await self._read_span(mysql, span):
                    break
                self._done += 1
        else:
            await self._read_keys(mysql)

    def _check_key(self) -> None:
        source = self.source
        if not source.order:
            raise HawserError(f"The primary key of {source.table.name} is no longer the rule's")
        if not all(
            source.detector.accepts_key(source.order, end) for span in self._request.spans for end in span if end
        ):
            raise HawserError("The two ends' keys are of types that cannot be compared")

    async def _count_rows(self, mysql: MySQL) -> None:
        """Counts the rows inside and outside the dataset window, at the start of a survey of the whole table."""
        self._table_rows = await self._pager.count(mysql, KeyRange(), _MAX_COUNTED_ROWS)
        if self._window and not self._request.since_seconds:
            all_rows = await self.source.pager(locks=False).count(mysql, KeyRange(), _MAX_COUNTED_ROWS)
            self._rows_outside = max(0, all_rows - self._table_rows)

    def _is_full(self) -> bool:
        return (
            self.size_bytes >= self._request.limit_bytes
            or self.row_count >= _MAX_ROWS
            or self._read_bytes >= _MAX_READ_BYTES
        )

    def _in_window(self, stored: Row) -> bool:
        return self._window is None or self._window.contains(stored[self.source.mapper.window_position])

    def _target_keeps(self, stored: Row) -> bool:
        """Returns whether the target is meant to keep its copy of a row, should the rule not select the row."""
        return self.source.plan.rule.on_leave == "keep" or not self._in_window(stored)

    def _entry(self, stored: Row) -> tuple[Row, _Entry]:
        mapper = self.source.mapper
        row, fault = mapper.target_row(stored)
        if row is None:
            return mapper.key(stored), fault or ""
        return row[: mapper.plan.key_width], row if self._keeps_rows else mapper.plan.digest(row)

    def _entries_of(self, stored: Sequence[Row]) -> Mapping[Row, _Entry]:
        plan = self.source.plan
        if (rows := self.source.mapper.plain_target_rows(stored)) is None:
            return dict(map(self._entry, stored))
        return {row[: plan.key_width]: row if self._keeps_rows else plan.digest(row) for row in rows}

    def _measure(self, rows: Sequence[Row]) -> float:
        """Counts the rows' bytes as read. Returns how many bytes one of these rows adds to the chunk, on average."""
        size_bytes = len(msgpack.packb(rows))
        self._read_bytes += size_bytes
        if self._sends_rows:
            share = len(self._columns) / len(self.source.plan.columns)
            return size_bytes * share / len(rows)
        digest_bytes = _DIGEST_BYTES + (COLUMN_DIGEST_BYTES * len(self._columns) if self._request.detail else 0)
        return (digest_bytes + sum(map(value_bytes, self.source.mapper.key(rows[0])))) / (self._request.block_rows or 1)

    async def _read_span(self, mysql: MySQL, span: KeyRange) -> bool:
        """Reads a key range until the chunk is full. Returns whether it has reached the range's end.

        It stops only at a row that the rule selects, because the chunk must not show the key of another node's row.
        """
        keys: list[Row] = []
        async for page, is_last in self._pager.pages(mysql, span):
            rows = await self.source.selected(mysql, page)
            self._unselected_rows += len(page) - len(rows)
            if not rows:
                continue
            bytes_per_row = self._measure(rows)
            fitting = rows[: max(1, int((self._request.limit_bytes - self.size_bytes) / bytes_per_row) + 1)]
            entries = self._entries_of(fitting)
            self._entries |= entries
            keys += entries
            self.size_bytes += round(bytes_per_row * len(fitting))
            if len(fitting) < len(rows) or (self._is_full() and not is_last):
                self._resume = self.source.sort_key(keys[-1])
                span = span._replace(through=self._resume)
                break
        self._spans.append((span, keys))
        return self._resume is None

    async def _cut_blind_blocks(self, mysql: MySQL, span: KeyRange) -> None:
        """Divides a key range into blocks without digests, for a target that is almost empty."""
        for _ in range(_MAX_BLIND_BLOCKS):
            if not (rows := await self._pager.first(mysql, span, offset=BLOCK_ROWS - 1)):
                self._blind_blocks.append(Block(span, await self._pager.count(mysql, span, BLOCK_ROWS)))
                self._done, self._resume = 1, None
                return
            self._resume = self.source.sort_key(self.source.mapper.key(rows[0]))
            self._blind_blocks.append(Block(span._replace(through=self._resume), BLOCK_ROWS))
            span = span._replace(after=self._resume)

    async def _read_keys(self, mysql: MySQL) -> None:
        source, requested = self.source, self._request.keys
        # A key that the source's columns cannot hold has no row here.
        usable = [
            index
            for index, key in enumerate(requested)
            if len(key) == source.plan.key_width and source.detector.accepts_key(source.order, source.sort_key(key))
        ]
        self._done = len(requested)
        async for count, page in self._pager.lookups(mysql, [source.sort_key(requested[index]) for index in usable]):
            if rows := await source.selected(mysql, list(filter(self._in_window, page))):
                self.size_bytes += round(self._measure(rows) * len(rows))
                self._entries |= self._entries_of(rows)
            if self._request.deletes:
                outside = set(page).difference(rows)
                self._leaving |= {source.mapper.key(row): source.mapper.leaving_update(None, row) for row in outside}
            self._kept_by_target.update(map(source.mapper.key, filter(self._target_keeps, page)))
            if self._is_full() and count < len(usable):
                self._done = usable[count]
                break
        spellings = await other_spellings(mysql, source.plan, requested[: self._done], self._entries)
        self._spellings = {key: spellings.get(key, key) for key in requested[: self._done]}

    def patch(self, writes: DecodedRows) -> None:
        """Applies the writes between the watermarks. The read may have seen any of them, so each key's last counts."""
        requested = set(self._spellings.values())
        latest, appeared = self._replay(writes)
        for key, entry in latest.items():
            if entry is None:
                self._entries.pop(key, None)
            elif key in self._entries or key in requested:
                self._entries[key] = entry
            elif key in appeared and self._spans:
                self._appeared.add(key)

    def _replay(self, writes: DecodedRows) -> tuple[dict[Row, _Entry | None], set[Row]]:
        """Returns each written key's last entry, which is None if its row has gone, and the keys that appeared."""
        mapper = self.source.mapper
        latest: dict[Row, _Entry | None] = {}
        appeared = set()
        for index, (before, after) in enumerate(writes.images):
            if (selected := writes.selected(index)) is None:
                continue
            was_in, is_in = selected
            old_key = mapper.key(before) if before and was_in and self._in_window(before) else None
            if old_key:
                latest[old_key] = None
            if after and is_in and self._in_window(after):
                key, entry = self._entry(after)
                latest[key] = entry
                if key != old_key:
                    appeared.add(key)
            elif after and self._target_keeps(after):
                self._kept_by_target.add(mapper.key(after))
        return latest, appeared

    def _digest(self, key: Row) -> bytes | None:
        entry = self._entries.get(key)
        if isinstance(entry, tuple):
            return self.source.plan.digest(entry)
        return FAULTY_DIGEST if isinstance(entry, str) else entry

    def _is_left_to_target(self, key: Row) -> bool:
        """Returns whether a row has left the rule while the target keeps its copy. Such a row is not compared."""
        return key in self._kept_by_target and key not in self._entries

    def repairs(self) -> Iterator[ChangeDraft]:
        """Yields the changes that make the target's rows, whose baselines the request has, equal to the source's."""
        plan = self.source.plan
        for requested, baseline in zip(self._request.keys[: self._done], self._request.baselines, strict=False):
            key = self._spellings[requested]
            match self._entries.get(key):
                case str(fault):
                    yield ChangeDraft(Operation.UPDATE if baseline else Operation.INSERT, key, fault=fault)
                case tuple(row) if baseline is None:
                    yield ChangeDraft(Operation.INSERT, key, plan.beyond_key, row[plan.key_width :])
                case tuple(row):
                    yield ChangeDraft(Operation.UPDATE, key, tuple(range(len(row))), row, baseline)
                case None if baseline is not None and self._request.deletes and not self._is_left_to_target(key):
                    yield ChangeDraft(Operation.DELETE, key, baseline=baseline, leaving=self._leaving.get(key))

    def chunk(self) -> Chunk:
        """Builds the chunk: with a digest for each block of rows, or else with each key or row."""
        request = self._request
        unselected = self._unselected_rows if request.block_rows == BLOCK_ROWS else 0
        coverage = Coverage(
            self._done, self._resume, self._table_rows, unselected, self.size_bytes, None, self._rows_outside
        )
        chunk = Chunk(
            request.mode,
            coverage,
            self.source.order,
            skipped_keys=tuple(self._appeared),
            extras=request.extras,
            block_rows=request.block_rows,
            window=astuple(self._window) if self._window else None,
        )
        spans = [(span, [key for key in keys if key in self._entries]) for span, keys in self._spans]
        if request.block_rows > 1:
            blocks = (block for span, keys in spans for block in self._blocks(span, keys))
            return chunk._replace(blocks=(*self._blind_blocks, *blocks))
        return self._with_rows(chunk._replace(blocks=tuple(Block(span, len(keys)) for span, keys in spans)))

    def _with_rows(self, chunk: Chunk) -> Chunk:
        """Adds the keys with their digests. A chunk of rows has the values, and lists only the faulty rows' keys."""
        request = self._request
        if request.mode == Mode.ROWS:
            listed = [key for key, entry in self._entries.items() if isinstance(entry, str)]
            by_column = list(zip(*self._rows_to_send(), strict=True))
            values = tuple(by_column[position] for position in self._columns) if by_column else ()
            chunk = chunk._replace(columns=self._columns, values=values)
        elif self._spans:
            listed = list(self._entries)
        else:
            listed = [key for key in {*self._spellings.values()} if not self._is_left_to_target(key)]
        if request.detail:
            chunk = chunk._replace(detail=request.detail, column_digests=tuple(map(self._column_digests, listed)))
        return chunk._replace(keys=tuple(listed), digests=tuple(map(self._digest, listed)))

    def _rows_to_send(self) -> list[Row]:
        rows = [entry for entry in self._entries.values() if isinstance(entry, tuple)]
        if not self._request.only_values:
            return rows
        initial = self.source.initial
        return [row for row in rows if any(row[position] != initial[position] for position in self._request.columns)]

    def _column_digests(self, key: Row) -> bytes:
        row = self._entries.get(key)
        return b"".join(chunks.column_digests(self.source.plan, row)) if isinstance(row, tuple) else b""

    def _blocks(self, span: KeyRange, keys: Sequence[Row]) -> Iterator[Block]:
        """Divides a key range into blocks of `step` rows, each with its digest."""
        starts = range(0, len(keys) or 1, self._request.block_rows)
        ends = [span.after, *(self.source.sort_key(keys[start - 1]) for start in starts[1:]), span.through]
        for start, (after, through) in zip(starts, pairwise(ends), strict=True):
            digests = [
                digest_as_int(self._digest(key) or FAULTY_DIGEST)
                for key in keys[start : start + self._request.block_rows]
            ]
            yield Block(KeyRange(after, through), len(digests), reduce(xor, digests, 0))
