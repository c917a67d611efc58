"""Scans the captured records, and keeps each source table's shape correct for the rows that follow.

With binlog_row_metadata=FULL, the binlog's table maps name each row's columns. Without it, the names come from MySQL's
catalog, which is used only if the records show no DDL between the row and the read of the catalog.
"""

import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import replace
from typing import NamedTuple
from uuid import uuid4

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.rows.changes import Position
from hawser.core.rows.schema import Column, Table, TableName
from hawser.site.capture import debezium
from hawser.site.capture.debezium import BinlogOpened, DdlEvent, RowEvent
from hawser.site.capture.kafka import CaptureQueue, KafkaRecord
from hawser.site.capture.scan import ScanStep, UnverifiedShape, Watermark, scan
from hawser.site.capture.table_changes import TableChange
from hawser.site.capture.table_maps import TableMapReader, has_same_types, with_mapped_shape
from hawser.site.mysql.catalog import lock_and_read_tables
from hawser.site.mysql.connection import MySQLError, MySQLPool
from hawser.site.mysql.ddl import Ddl
from hawser.site.mysql.markers import PULSE_SECONDS, Marker, write_marker

OpenQueue = Callable[[], AbstractAsyncContextManager[CaptureQueue]]
_READ_AGAIN_SECONDS = 30
_MAX_CATALOG_READS = 20


class _CatalogRead(NamedTuple):
    """The tables that were looked up in the catalog, and the shapes of those that were found."""

    names: Collection[TableName]
    tables: dict[TableName, Table]


class _LookAhead(NamedTuple):
    """The shapes of some tables as of a marker, and the DDL between the cursor and that marker."""

    tables: dict[TableName, Table]
    statements: list[tuple[Position, Ddl]]
    end_offset: int


async def learn_name_folding(pool: MySQLPool, cursor: Cursor) -> bool:
    """Records in the cursor whether MySQL folds table names to lower case. Returns whether that was unknown."""
    if is_new := cursor.folds_names is None:
        async with pool.connection() as mysql:
            cursor.folds_names = mysql.folds_names
    return is_new


class Scanner:
    """Runs `scan`, and asks MySQL for a table's shape whenever the records show that it may have changed."""

    def __init__(self, pool: MySQLPool, open_queue: OpenQueue) -> None:
        self._pool, self._open_queue = pool, open_queue
        self._maps = TableMapReader(pool)
        self._catalog_reads: dict[str, _CatalogRead] = {}
        """The latest reads of the catalog, by the note of the watermark at which each is valid."""
        self._read_again_at = 0.0
        self._ahead = _LookAhead({}, [], 0)

    async def step(self, cursor: Cursor, records: Sequence[KafkaRecord], tables: Mapping[TableName, Table]) -> ScanStep:
        """Returns the next step, and moves the cursor past it. `tables` has the source tables as of the cursor."""
        await learn_name_folding(self._pool, cursor)
        step = scan(cursor, records, tables)
        point = step.stop_event
        if step.unverified:
            step.stop_event = await self._verify_shape(cursor, step.unverified, tables[step.unverified.table])
        elif isinstance(point, Watermark) and point.note in self._catalog_reads:
            read = self._catalog_reads[point.note]
            cursor.altered = [name for name in cursor.altered if name not in read.names]
            self._read_again_at = 0
            step.stop_event = TableChange({name: table for name, table in read.tables.items() if name in tables})
        if cursor.altered and time.monotonic() >= self._read_again_at:
            # A long ALTER may keep a table locked. That must not stop the other tables, so the read is retried later.
            self._read_again_at = time.monotonic() + _READ_AGAIN_SECONDS
            with suppress(MySQLError):
                await self._read_catalog(list(cursor.altered))
        return step

    async def _read_catalog(self, names: Collection[TableName]) -> str:
        """Reads the tables' shapes, writes a watermark, and returns the watermark's note.

        The tables stay locked until the watermark commits, so the shapes are valid at its place in the binlog.
        """
        note = f"shapes {uuid4().hex}"
        async with self._pool.connection() as mysql:
            await mysql.rows("BEGIN")
            self._catalog_reads[note] = _CatalogRead(names, await lock_and_read_tables(mysql, names))
            await write_marker(mysql, Marker.WATERMARK, note)
            await mysql.rows("COMMIT")
        self._catalog_reads = dict(list(self._catalog_reads.items())[-_MAX_CATALOG_READS:])
        return note

    async def _verify_shape(self, cursor: Cursor, point: UnverifiedShape, previous: Table) -> TableChange | None:
        """Finds a table's shape at that point. Returns the change from its `previous` shape, if there is one."""
        table = await self._shape_at(cursor, point, previous)
        has_changed = table != previous
        if table.outdated or (has_changed and point.table_map and point.table_map.names):
            # The catalog must be read for what a table map lacks.
            cursor.altered = sorted({*cursor.altered, point.table})
        return TableChange({point.table: table}) if has_changed else None

    async def _shape_at(self, cursor: Cursor, point: UnverifiedShape, previous: Table) -> Table:
        """Returns the shape from the table map or else from the catalog. It is `outdated` if neither can tell."""
        columns = await self._maps.columns(point.table_map) if point.table_map else None
        if columns and point.table_map and point.table_map.names:
            return with_mapped_shape(previous, point.table_map, columns)
        if columns and point.table not in cursor.altered and has_same_types(previous, columns):
            return previous
        table = await self._from_catalog(cursor, point, columns) or replace(previous, outdated=True)
        cursor.altered = [name for name in cursor.altered if name != point.table]
        return table

    async def _from_catalog(self, cursor: Cursor, point: UnverifiedShape, columns: list[Column] | None) -> Table | None:
        """Returns a table's shape from the catalog, or None if the table may have been altered again since `point`."""
        if (cursor.offset or 0) >= self._ahead.end_offset or point.table not in self._ahead.tables:
            self._ahead = await self._look_ahead(cursor, {*cursor.altered, point.table})
        table, name = self._ahead.tables.get(point.table), cursor.on_server(point.table)
        if any(position > point.position and ddl.mentions(name) for position, ddl in self._ahead.statements):
            return None
        return table if table and (columns is None or has_same_types(table, columns)) else None

    async def _look_ahead(self, cursor: Cursor, names: Collection[TableName]) -> _LookAhead:
        """Reads the catalog, and collects the DDL in Kafka between the cursor and the watermark of that read."""
        note = await self._read_catalog(names)
        offset = cursor.offset or 0
        statements = []
        async with self._open_queue() as queue:
            while records := await queue.read(offset, 2 * PULSE_SECONDS):
                for record in records:
                    event, offset = debezium.parse(record.value), record.offset + 1
                    if isinstance(event, DdlEvent):
                        statements.append((event.position, event.read(bool(cursor.folds_names))))
                    elif isinstance(event, BinlogOpened) and event.is_fresh:
                        # The capture has skipped a part of the binlog, which may have had DDL.
                        return _LookAhead({}, [], 0)
                    elif isinstance(event, RowEvent) and event.after and event.after.get("note") == note:
                        return _LookAhead(self._catalog_reads[note].tables, statements, offset)
        raise HawserError("The capture is behind, so the columns of a table that was altered are not known yet")
