"""Scans the captured records, and keeps each source table's shape true for the rows that follow.

With binlog_row_metadata=FULL, the binlog's table maps name each row's columns. Without it, the names come from MySQL's
catalog, which is used only where the records show that no DDL lies between the row and the reading.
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
from hawser.site.capture.debezium import BinlogOpened, RowEvent, Statement
from hawser.site.capture.kafka import Queue, Record
from hawser.site.capture.scan import Step, Undescribed, Watermark, scan
from hawser.site.capture.table_changes import TableChange
from hawser.site.capture.table_maps import TableMapReader, as_mapped, has_types
from hawser.site.mysql.catalog import hold_shapes
from hawser.site.mysql.connection import MySQLError, MySQLPool
from hawser.site.mysql.ddl import Ddl
from hawser.site.mysql.markers import PULSE_SECONDS, Marker, write_marker

OpenQueue = Callable[[], AbstractAsyncContextManager[Queue]]
_READ_AGAIN_SECONDS = 30
_MAX_READINGS = 20


class _LookAhead(NamedTuple):
    """The tables as of a marker, and the DDL that lies between the cursor and that marker."""

    tables: dict[TableName, Table]
    statements: list[tuple[Position, Ddl]]
    end_offset: int


async def learn_naming(pool: MySQLPool, cursor: Cursor) -> bool:
    """Gives whether the cursor did not know it yet."""
    if is_new := cursor.folds_names is None:
        async with pool.connection() as mysql:
            cursor.folds_names = mysql.folds_names
    return is_new


class Scanner:
    def __init__(self, pool: MySQLPool, open_queue: OpenQueue) -> None:
        self._pool, self._open_queue, self._maps = pool, open_queue, TableMapReader(pool)
        self._readings: dict[str, tuple[Collection[TableName], dict[TableName, Table]]] = {}
        """The tables that were asked for and those that were found, by the note of the marker at which they hold."""
        self._read_again_at = 0.0
        self._ahead = _LookAhead({}, [], 0)

    async def step(self, cursor: Cursor, records: Sequence[Record], tables: Mapping[TableName, Table]) -> Step:
        """Moves the cursor past the step. Only writes to `tables` are kept, which are given as of the cursor."""
        await learn_naming(self._pool, cursor)
        step = scan(cursor, records, tables)
        point = step.turning_point
        if step.undescribed:
            step.turning_point = await self._describe(cursor, step.undescribed, tables)
        elif isinstance(point, Watermark) and point.note in self._readings:
            asked, found = self._readings[point.note]
            cursor.altered, self._read_again_at = [name for name in cursor.altered if name not in asked], 0
            step.turning_point = TableChange({name: table for name, table in found.items() if name in tables})
        if cursor.altered and time.monotonic() >= self._read_again_at:
            # A long ALTER may hold the table, and must not stop the others.
            self._read_again_at = time.monotonic() + _READ_AGAIN_SECONDS
            with suppress(MySQLError):
                await self._read_catalog(list(cursor.altered))
        return step

    async def _read_catalog(self, names: Collection[TableName]) -> str:
        """Gives the note of a marker. The tables' locks last until that commits, so their shapes hold there."""
        note = f"shapes {uuid4().hex}"
        async with self._pool.connection() as mysql:
            await mysql.rows("BEGIN")
            self._readings[note] = names, await hold_shapes(mysql, names)
            await write_marker(mysql, Marker.WATERMARK, note)
            await mysql.rows("COMMIT")
        self._readings = dict(list(self._readings.items())[-_MAX_READINGS:])
        return note

    async def _describe(
        self, cursor: Cursor, point: Undescribed, tables: Mapping[TableName, Table]
    ) -> TableChange | None:
        known, columns = tables[point.table], await self._maps.columns(point.table_map) if point.table_map else None
        if columns and point.table_map and point.table_map.names:
            table = as_mapped(known, point.table_map, columns)
        elif columns and point.table not in cursor.altered and has_types(known, columns):
            table = known
        else:
            table = await self._from_catalog(cursor, point, columns) or replace(known, outdated=True)
            cursor.altered = [name for name in cursor.altered if name != point.table]
        is_news = table != known
        if table.outdated or (is_news and point.table_map and point.table_map.names):
            # The catalog has what a map lacks.
            cursor.altered = sorted({*cursor.altered, point.table})
        return TableChange({point.table: table}) if is_news else None

    async def _from_catalog(self, cursor: Cursor, point: Undescribed, columns: list[Column] | None) -> Table | None:
        """Gives None if the table may have been altered again since that point."""
        if (cursor.offset or 0) >= self._ahead.end_offset or point.table not in self._ahead.tables:
            self._ahead = await self._look_ahead(cursor, {*cursor.altered, point.table})
        table, name = self._ahead.tables.get(point.table), cursor.on_server(point.table)
        if any(position > point.position and ddl.mentions(name) for position, ddl in self._ahead.statements):
            return None
        return table if table and (columns is None or has_types(table, columns)) else None

    async def _look_ahead(self, cursor: Cursor, names: Collection[TableName]) -> _LookAhead:
        note, offset, statements = await self._read_catalog(names), cursor.offset or 0, []
        async with self._open_queue() as queue:
            while records := await queue.read(offset, 2 * PULSE_SECONDS):
                for record in records:
                    event, offset = debezium.parse(record.value), record.offset + 1
                    if isinstance(event, Statement):
                        statements.append((event.position, event.read(bool(cursor.folds_names))))
                    elif isinstance(event, BinlogOpened) and event.is_fresh:
                        # What came between is not known.
                        return _LookAhead({}, [], 0)
                    elif isinstance(event, RowEvent) and event.after and event.after.get("note") == note:
                        return _LookAhead(self._readings[note][1], statements, offset)
        raise HawserError("The capture is behind, so the columns of a table that was altered are not known yet")
