"""A source's answer to one ask: the rows that it read, brought up to the high watermark, and made into a chunk."""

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
    FAULTY,
    Block,
    Chunk,
    ChunkRequest,
    Coverage,
    KeyRange,
    Mode,
    fold,
)
from hawser.core.rows.changes import Operation
from hawser.core.rows.values import Row
from hawser.core.rules.dataset import Bounds, spelled
from hawser.core.rules.mapping import Draft, selects, value_bytes
from hawser.site.capture.translator import Reading
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.source import Source
from hawser.site.mysql.text import respelled

_SURVEY_ROWS = 20_000
_SURVEY_BYTES = 32 << 20
_BLIND_BLOCKS = 50
_COUNTED_ROWS = 100_000_000
_DIGEST_BYTES = 16

Entry = Row | bytes | str
"""A row or only its digest, or why it cannot be sent."""


class ChunkReader:
    def __init__(self, source: Source, ask: ChunkRequest) -> None:
        plan, window = source.plan, source.plan.window(time.time())
        if window and plan.rule.dataset_window and ask.since_seconds and ask.mode == Mode.SURVEY:
            since = spelled(
                ask.since_seconds, plan.columns[plan.window_position].type, plan.rule.dataset_window.timezone
            )
            window = Bounds(since, window.end) if since > window.start else window
        self.source, self._ask, self._window, self._pager = source, ask, window, source.pager(ask.locks, window)
        self._sends_rows = ask.mode in (Mode.ROWS, Mode.REPAIR)
        self._whole = self._sends_rows or bool(ask.detail)
        self._columns = (*range(source.plan.key_width), *(ask.columns or source.plan.beyond_key))
        self._entries: dict[Row, Entry] = {}
        self._spans: list[tuple[KeyRange, list[Row]]] = []
        self._blind_blocks: list[Block] = []
        self._spellings: dict[Row, Row] = {}
        """The keys that were asked for, and how the source spells them."""
        self._outside: set[Row] = set()
        self._appeared: set[Row] = set()
        self._done = self._rows_outside = self._table_rows = self._passed_over = self._read_bytes = self.size_bytes = 0
        self._resume: Row | None = None

    @property
    def rows(self) -> int:
        return len(self._entries)

    async def read(self, mysql: MySQL) -> None:
        """As much as the ask's limit allows, and at least one row."""
        ask, source = self._ask, self.source
        if not source.order:
            raise HawserError(f"The primary key of {source.table.name} is no longer the rule's")
        if not all(source.detector.accepts_key(source.order, end) for span in ask.spans for end in span if end):
            raise HawserError("The two ends' keys are of types that cannot be compared")
        if ask.step == BLOCK_ROWS and ask.spans == (KeyRange(),):
            self._table_rows = await self._pager.count(mysql, KeyRange(), _COUNTED_ROWS)
            if self._window and not ask.since_seconds:
                every = await source.pager(locks=False).count(mysql, KeyRange(), _COUNTED_ROWS)
                self._rows_outside = max(0, every - self._table_rows)
        if ask.mode == Mode.TRIM:
            self._spans, self._done = [(span, []) for span in ask.spans], len(ask.spans)
        elif ask.step == BLOCK_ROWS and ask.blind and source.narrows_fully:
            await self._split(mysql, ask.spans[0])
        elif ask.spans:
            for span in ask.spans:
                if self._is_full() or not await self._read_span(mysql, span):
                    break
                self._done += 1
        else:
            await self._read_keys(mysql)

    def _is_full(self) -> bool:
        return (
            self.size_bytes >= self._ask.limit_bytes or self.rows >= _SURVEY_ROWS or self._read_bytes >= _SURVEY_BYTES
        )

    def _in_window(self, stored: Row) -> bool:
        return self._window is None or self._window.holds(stored[self.source.mapper.window_position])

    def _is_kept(self, stored: Row) -> bool:
        """Whether the target is meant to keep its copy, if the rule does not select this row."""
        return self.source.plan.rule.on_leave == "keep" or not self._in_window(stored)

    def _entry(self, stored: Row) -> tuple[Row, Entry]:
        mapper = self.source.mapper
        row, fault = mapper.image(stored)
        if row is None:
            return mapper.key(stored), fault or ""
        return row[: mapper.plan.key_width], row if self._whole else mapper.plan.digest(row)

    def _entries_of(self, stored: Sequence[Row]) -> Mapping[Row, Entry]:
        plan = self.source.plan
        if (rows := self.source.mapper.plain_images(stored)) is None:
            return dict(map(self._entry, stored))
        return {row[: plan.key_width]: row if self._whole else plan.digest(row) for row in rows}

    def _weigh(self, rows: Sequence[Row]) -> float:
        """Gives what a row adds to the chunk, on average."""
        size = len(msgpack.packb(rows))
        self._read_bytes += size
        if self._sends_rows:
            share = len(self._columns) / len(self.source.plan.columns)
            return size * share / len(rows)
        digests = _DIGEST_BYTES + COLUMN_DIGEST_BYTES * len(self._columns) * bool(self._ask.detail)
        return (digests + sum(map(value_bytes, self.source.mapper.key(rows[0])))) / (self._ask.step or 1)

    async def _read_span(self, mysql: MySQL, span: KeyRange) -> bool:
        """Gives whether it reached the end. It stops only at a row that is selected: another's key is private."""
        keys: list[Row] = []
        async for page, last in self._pager.pages(mysql, span):
            rows = await self.source.selected(mysql, page)
            self._passed_over += len(page) - len(rows)
            if not rows:
                continue
            each = self._weigh(rows)
            taken = rows[: max(1, int((self._ask.limit_bytes - self.size_bytes) / each) + 1)]
            entries = self._entries_of(taken)
            self._entries |= entries
            keys += entries
            self.size_bytes += round(each * len(taken))
            if len(taken) < len(rows) or (self._is_full() and not last):
                self._resume = self.source.bound(keys[-1])
                span = span._replace(through=self._resume)
                break
        self._spans.append((span, keys))
        return self._resume is None

    async def _split(self, mysql: MySQL, span: KeyRange) -> None:
        """Cuts blocks with no digests."""
        for _ in range(_BLIND_BLOCKS):
            if not (rows := await self._pager.first(mysql, span, offset=BLOCK_ROWS - 1)):
                self._blind_blocks.append(Block(span, await self._pager.count(mysql, span, BLOCK_ROWS)))
                self._done, self._resume = 1, None
                return
            self._resume = self.source.bound(self.source.mapper.key(rows[0]))
            self._blind_blocks.append(Block(span._replace(through=self._resume), BLOCK_ROWS))
            span = span._replace(after=self._resume)

    async def _read_keys(self, mysql: MySQL) -> None:
        source, asked = self.source, self._ask.keys
        # A key that the source's columns cannot hold has no row here.
        usable = [
            at
            for at, key in enumerate(asked)
            if len(key) == source.plan.key_width and source.detector.accepts_key(source.order, source.bound(key))
        ]
        self._done = len(asked)
        async for count, page in self._pager.lookups(mysql, [source.bound(asked[at]) for at in usable]):
            if rows := await source.selected(mysql, list(filter(self._in_window, page))):
                self.size_bytes += round(self._weigh(rows) * len(rows))
                self._entries |= self._entries_of(rows)
            self._outside.update(map(source.mapper.key, filter(self._is_kept, page)))
            if self._is_full() and count < len(usable):
                self._done = usable[count]
                break
        found = await respelled(mysql, source.plan, asked[: self._done], self._entries)
        self._spellings = {key: found.get(key, key) for key in asked[: self._done]}

    def patch(self, reading: Reading) -> None:
        """Takes in the writes between the watermarks. The read may have seen any of them, so the last one stands."""
        mapper, asked = self.source.mapper, set(self._spellings.values())
        latest: dict[Row, Entry | None] = {}
        appeared = set()
        for before, after in reading.images:
            was_in = before and self._in_window(before) and selects(mapper.filter, before, reading.passing)
            old = mapper.key(before) if before and was_in else None
            if old:
                latest[old] = None
            if after and self._in_window(after) and selects(mapper.filter, after, reading.passing):
                key, latest[key] = self._entry(after)
                if key != old:
                    appeared.add(key)
            elif after and self._is_kept(after):
                self._outside.add(mapper.key(after))
        for key, entry in latest.items():
            if entry is None:
                self._entries.pop(key, None)
            elif key in self._entries or key in asked:
                self._entries[key] = entry
            elif key in appeared and self._spans:
                self._appeared.add(key)

    def _digest(self, key: Row) -> bytes | None:
        entry = self._entries.get(key)
        if isinstance(entry, tuple):
            return self.source.plan.digest(entry)
        return FAULTY if isinstance(entry, str) else entry

    def _is_settled(self, key: Row) -> bool:
        """A row that has left the filter is no longer compared, if the target is meant to keep it."""
        return key in self._outside and key not in self._entries

    def repairs(self) -> Iterator[Draft]:
        plan = self.source.plan
        for asked, baseline in zip(self._ask.keys[: self._done], self._ask.baselines, strict=False):
            key = self._spellings[asked]
            match self._entries.get(key):
                case str(fault):
                    yield Draft(Operation.UPDATE if baseline else Operation.INSERT, key, fault=fault)
                case tuple(row) if baseline is None:
                    yield Draft(Operation.INSERT, key, plan.beyond_key, row[plan.key_width :])
                case tuple(row):
                    yield Draft(Operation.UPDATE, key, tuple(range(len(row))), row, baseline)
                case None if baseline is not None and self._ask.deletes and not self._is_settled(key):
                    yield Draft(Operation.DELETE, key, baseline=baseline)

    def chunk(self) -> Chunk:
        ask, entries = self._ask, self._entries
        passed_over = self._passed_over * (ask.step == BLOCK_ROWS)
        coverage = Coverage(
            self._done, self._resume, self._table_rows, passed_over, self.size_bytes, None, self._rows_outside
        )
        spans = [(span, [key for key in keys if key in entries]) for span, keys in self._spans]
        chunk = Chunk(
            ask.mode, coverage, self.source.order, skip=tuple(self._appeared), extras=ask.extras, step=ask.step
        )
        chunk = chunk._replace(window=astuple(self._window) if self._window else None)
        if ask.step > 1:
            return chunk._replace(blocks=(*self._blind_blocks, *(it for each in spans for it in self._blocks(*each))))
        chunk = chunk._replace(blocks=tuple(Block(span, len(keys)) for span, keys in spans))
        listed = list(entries) if spans else [key for key in {*self._spellings.values()} if not self._is_settled(key)]
        if ask.mode == Mode.ROWS:
            listed = [key for key, entry in entries.items() if isinstance(entry, str)]
            values = list(zip(*self._rows_to_send(), strict=True))
            chunk = chunk._replace(columns=self._columns, values=tuple(values[at] for at in self._columns if values))
        if ask.detail:
            chunk = chunk._replace(detail=ask.detail, column_digests=tuple(map(self._column_digests, listed)))
        return chunk._replace(keys=tuple(listed), digests=tuple(map(self._digest, listed)))

    def _rows_to_send(self) -> list[Row]:
        rows = [entry for entry in self._entries.values() if isinstance(entry, tuple)]
        if not self._ask.only_values:
            return rows
        initial = self.source.initial
        return [row for row in rows if any(row[at] != initial[at] for at in self._ask.columns)]

    def _column_digests(self, key: Row) -> bytes:
        row = self._entries.get(key)
        return b"".join(chunks.column_digests(self.source.plan, row)) if isinstance(row, tuple) else b""

    def _blocks(self, span: KeyRange, keys: Sequence[Row]) -> Iterator[Block]:
        starts = range(0, len(keys) or 1, self._ask.step)
        ends = [span.after, *(self.source.bound(keys[start - 1]) for start in starts[1:]), span.through]
        for start, (after, through) in zip(starts, pairwise(ends), strict=True):
            digests = [fold(self._digest(key) or FAULTY) for key in keys[start : start + self._ask.step]]
            yield Block(KeyRange(after, through), len(digests), reduce(xor, digests, 0))
