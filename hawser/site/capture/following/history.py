"""Indexes the writes to related tables from intake's cursor onwards, by reading ahead in Kafka.

The index is a temporary SQLite database, so that a long lag takes disk and not memory. SQLite puts its file in the
folder SQLITE_TMPDIR or TMPDIR. It is only a cache of Kafka: after any disturbance it is dropped, and read again.
"""

import sqlite3
import struct
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgpack
import orjson

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.rows.schema import Column, Table, TableName
from hawser.core.rows.values import Row
from hawser.site.capture.debezium import Image, RowEvent
from hawser.site.capture.kafka import CaptureQueue, KafkaRecord
from hawser.site.capture.scan import CapturedWrite, ScanStep, scan
from hawser.site.capture.table_changes import TableChange
from hawser.site.capture.translator import decode_images
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.markers import PULSE_SECONDS
from hawser.site.mysql.text import comparable

BinlogPlace = tuple[int, ...]
"""A `RowEvent.place`."""

_MIN_RECORDS_KEPT = 10_000
_SCHEMA = """
PRAGMA journal_mode = OFF;
CREATE TABLE writes (place BLOB PRIMARY KEY, images BLOB NOT NULL);
CREATE TABLE entries (
  lookup INTEGER, value BLOB, place BLOB, was INTEGER, is_now INTEGER, PRIMARY KEY (lookup, value, place)
) WITHOUT ROWID;
CREATE INDEX losing ON entries (lookup, value, place) WHERE NOT is_now;
"""
_FIND = "SELECT was, is_now, images FROM entries JOIN writes USING (place) WHERE (lookup, value) = (?, ?) AND place "


@dataclass(frozen=True, eq=False)
class Lookup:
    """A way to find a table's rows: by the values of some columns."""

    table: Table
    columns: tuple[Column, ...]
    identifying: tuple[Column, ...] = ()
    """The columns that tell those rows apart, if several can have one value."""
    read: tuple[Column, ...] = ()
    """The other columns that are read from those rows. The history keeps no further values."""

    @cached_property
    def name(self) -> tuple[str, ...]:
        return (*self.table.name, *(column.name for column in self.columns))


class IndexedWrite(NamedTuple):
    """A write that a lookup of one value has found."""

    had_value: bool
    has_value: bool
    """Whether the row had that value before the write, and whether it has it after."""
    before: Image | None
    after: Image | None
    """It has only the lookups' `columns` and `identifying` columns, since no row is rebuilt from it."""


class WriteHistory:
    """The writes from the start of one intake step up to a fence, for one set of routes."""

    def __init__(self, pool: MySQLPool, tables: Mapping[TableName, Table], lookups: Collection[Lookup]) -> None:
        """`tables` are all the tables that intake reads."""
        self._pool, self._tables = pool, tables
        self._lookups = list({lookup.name: lookup for lookup in lookups}.values())
        self._numbers = {lookup.name: number for number, lookup in enumerate(self._lookups)}
        self._related = {lookup.table.name for lookup in lookups}
        self._kept_before: defaultdict[TableName, set[str]] = defaultdict(set)
        self._kept_after: defaultdict[TableName, set[str]] = defaultdict(set)
        """The names of the columns that the index has of a row before a write, and after it."""
        for lookup in lookups:
            names = {column.name for column in (*lookup.columns, *lookup.identifying)}
            self._kept_after[lookup.table.name] |= names
            self._kept_before[lookup.table.name] |= names.union(column.name for column in lookup.read)
        self._database = sqlite3.connect("")
        self._database.executescript(_SCHEMA)
        self._ahead: Cursor | None = None
        """The place up to which the records have been indexed."""
        self._first_offset = self._step_offset = 0
        """The Kafka offsets at which the index begins, and at which intake's current step begins."""
        self._is_broken = False
        self._reshaped: set[TableName] = set()
        """The tables whose later rows may have another shape than the routes know."""
        self._unknown_until: dict[TableName, int] = {}
        """For a table of which the index may lack writes, as around DDL, the offset at which that ends."""

    def close(self) -> None:
        self._database.close()

    async def begin(self, step: ScanStep, offset: int, cursor: Cursor) -> None:
        """Makes sure that the index has the step, which goes from that offset to the cursor.

        It starts anew once most of it lies behind intake, so its size follows the lag.
        """
        ahead, self._step_offset = self._ahead, offset
        if ahead and ahead.position >= cursor.position and (ahead.offset or 0) >= (cursor.offset or 0):
            behind = offset - self._first_offset
            if 0 <= behind <= max(_MIN_RECORDS_KEPT, (ahead.offset or 0) - offset):
                return
        self._database.executescript("DELETE FROM writes; DELETE FROM entries")
        self._ahead, self._first_offset, self._is_broken, self._unknown_until = None, offset, False, {}
        self._reshaped.clear()
        await self._add(step, ahead := cursor.model_copy(deep=True))
        self._ahead = ahead

    async def extend(self, queue: CaptureQueue, fence: int) -> None:
        """Reads on until the fence with that count. Raises if the capture delivers nothing for a while."""
        while self._ahead and self._ahead.fence < fence and not self._is_broken:
            if not (records := await queue.read(self._ahead.offset or 0, 2 * PULSE_SECONDS)):
                raise HawserError("The capture is behind, so the parents of some rows are not known yet")
            # If this fails halfway, the index starts anew.
            ahead, self._ahead = self._ahead, None
            while records and (step := self._scan(ahead, records)):
                await self._add(step, ahead)
                records = records[step.record_count :]
            self._ahead, self._is_broken = ahead, bool(records)

    def _scan(self, ahead: Cursor, records: Sequence[KafkaRecord]) -> ScanStep | None:
        """Returns the next step, or None at a gap or at whatever else only intake can get past."""
        before = ahead.position
        try:
            step = scan(ahead, records, self._tables)
        except HawserError:
            return None
        return None if ahead.position < before or (step.unverified and not step.record_count) else step

    async def _add(self, step: ScanStep, ahead: Cursor) -> None:
        events: defaultdict[TableName, list[RowEvent]] = defaultdict(list)
        for item in step.items:
            if isinstance(item, CapturedWrite) and item.event.table in self._related:
                events[item.event.table].append(item.event)
        unknown = {table for table, own in events.items() if any(event.partial for event in own)}
        unknown.update(events.keys() & self._reshaped)
        for table in events.keys() - unknown:
            await self._index(table, events[table])
        if isinstance(change := step.stop_event, TableChange):
            mentioned = {table for table in self._related if change.ddl.mentions(ahead.on_server(table))}
            self._reshaped.update(mentioned, change.tables)
            unknown.update(mentioned, change.tables, change.halts, change.suspects)
        elif step.unverified and step.unverified.table in ahead.altered:
            self._reshaped.add(step.unverified.table)
        # An uncaptured write ends a step before its record, so the next offset counts too.
        self._unknown_until |= dict.fromkeys(unknown, (ahead.offset or 0) + 1)

    async def _index(self, table: TableName, events: Sequence[RowEvent]) -> None:
        images = [image for event in events for image in (event.before, event.after)]
        entries: list[tuple[int, bytes, bytes, bool, bool]] = []
        for number, lookup in enumerate(self._lookups):
            if lookup.table.name == table:
                values = await decode_images(self._pool, lookup.columns, images)
                async with self._pool.connection() as mysql:
                    forms = await comparable(mysql, lookup.columns, filter(None, values))
                entries += _entries(number, events, [value and forms[value] for value in values])
        before, after = self._kept_before[table], self._kept_after[table]
        rows = (
            (_pack_place(event.place), orjson.dumps((_only(before, event.before), _only(after, event.after))))
            for event in events
        )
        with self._database:
            self._database.executemany("INSERT INTO writes VALUES (?, ?)", rows)
            self._database.executemany("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", entries)

    def latest_first(self, lookup: Lookup, value: Row, place: BinlogPlace) -> Iterator[IndexedWrite]:
        """Yields the writes after that place whose row had or got the value. The value is in its `comparable` form."""
        return self._find("> ? ORDER BY place DESC", lookup, value, place)

    def first_after(self, lookup: Lookup, value: Row, place: BinlogPlace) -> IndexedWrite | None:
        return next(self._find("> ? ORDER BY place LIMIT 1", lookup, value, place), None)

    def is_deleted_after(self, lookup: Lookup, value: Row, place: BinlogPlace, exists_now: bool) -> bool:
        """Returns whether the row with a unique value is deleted after that place, rather than kept or renumbered."""
        losing = next(self._find("> ? AND NOT is_now ORDER BY place LIMIT 1", lookup, value, place), None)
        return losing.after is None if losing else not exists_now

    def last_before(self, lookup: Lookup, value: Row, place: BinlogPlace) -> IndexedWrite | None:
        """Returns the last such write before that place, if the index goes back so far."""
        return next(self._find("< ? ORDER BY place DESC LIMIT 1", lookup, value, place), None)

    def _find(self, order: str, lookup: Lookup, value: Row, place: BinlogPlace) -> Iterator[IndexedWrite]:
        arguments = self._numbers[lookup.name], msgpack.packb(value), _pack_place(place)
        with closing(self._database.execute(_FIND + order, arguments)) as found:
            for had_value, has_value, images in found:
                yield IndexedWrite(bool(had_value), bool(has_value), *orjson.loads(images))

    def knows(self, tables: Collection[TableName]) -> bool:
        """Returns whether the index has every write to these tables since the start of intake's current step."""
        return not self._is_broken and all(self._unknown_until.get(table, 0) <= self._step_offset for table in tables)


def _entries(
    lookup: int, events: Sequence[RowEvent], values: Sequence[Row | None]
) -> Iterator[tuple[int, bytes, bytes, bool, bool]]:
    """Yields the index's entries for the events. `values` has each event's value before, and then after."""
    for event, old, new in zip(events, values[::2], values[1::2], strict=True):
        for value in {old, new} - {None}:
            yield lookup, msgpack.packb(value), _pack_place(event.place), value == old, value == new


def _only(names: Collection[str], image: Image | None) -> Image | None:
    return image and {name: image[name] for name in names if name in image}


def _pack_place(place: BinlogPlace) -> bytes:
    """Packs a place so that SQLite sorts the bytes in the binlog's order."""
    return struct.pack(">4Q", *place)
