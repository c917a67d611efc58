"""Reads rows as they were at a place in the binlog: from a snapshot of MySQL, with the later writes undone.

The snapshot is taken between two fences. So it has every write of intake's current step, and whatever else it has is
in the history up to the second fence. The one thing that cannot be undone is a cascade, which the binlog lacks: a row
that a cascade has deleted is missing from the past too, unless some later write shows it.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hawser.core.base.errors import HawserError
from hawser.core.rows.schema import Column, TableName
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import Unavailable
from hawser.site.capture.debezium import Image
from hawser.site.capture.following.history import BinlogPlace, Lookup, WriteHistory
from hawser.site.capture.translator import decode_images
from hawser.site.mysql.connection import MySQL, MySQLError, MySQLPool
from hawser.site.mysql.markers import write_fence
from hawser.site.mysql.paging import pager_by, rows_by_value
from hawser.site.mysql.text import comparable

_SNAPSHOT = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; START TRANSACTION WITH CONSISTENT SNAPSHOT"

Wanted = tuple[Row, BinlogPlace]
"""A value to look up, and the place just after which its rows are wanted."""


class UnknownPastError(Exception):
    """The past of a table cannot be told, because of DDL, a gap, or a write that was not captured whole."""


@contextmanager
def unreadable_as_unknown() -> Iterator[None]:
    """Turns a failure that concerns one table, such as DDL's lock, into UnknownPastError, so that the others go on."""
    try:
        yield
    except MySQLError as error:
        if error.is_transient:
            raise
        raise UnknownPastError from None


class PastRow(NamedTuple):
    """A row as it was."""

    row: Row
    is_deleted_later: bool
    is_gone: bool
    """Whether it had just been deleted, or had given its value up. Its children may have been left behind."""


class _RowState(NamedTuple):
    """What the history says of a row: that it is as in the snapshot, or that it was as in `image`, or was missing."""

    image: Image | None = None
    is_unchanged: bool = False
    is_deleted_later: bool = False
    is_gone: bool = False


class PastReader:
    """The past of one intake step. It takes its snapshot at the first read, and the caller ends that with `close`."""

    def __init__(
        self, pool: MySQLPool, mysql: MySQL, history: WriteHistory, read_ahead: Callable[[int], Awaitable[None]]
    ) -> None:
        """`read_ahead` extends the history up to the fence with that count."""
        self.pool, self.mysql, self._history, self._read_ahead = pool, mysql, history, read_ahead
        self._has_snapshot = False

    async def require(self, tables: Collection[TableName]) -> None:
        """Takes the snapshot if there is none yet. Raises unless the past of those tables can be told."""
        if not self._has_snapshot:
            await self._take_snapshot()
        if not self._history.knows(tables):
            raise UnknownPastError

    async def _take_snapshot(self) -> None:
        """Any failure ends the step. It concerns no one table, and the present must not pass for the past."""
        try:
            # The binlog shows a transaction just before other sessions can see it, and they commit in that order.
            await write_fence(self.pool)
            await self.mysql.rows(_SNAPSHOT)
            await self._read_ahead(await write_fence(self.pool))
        except MySQLError as error:
            raise HawserError(f"The parents of some rows cannot be read yet. {error}") from None
        self._has_snapshot = True

    async def close(self) -> None:
        if self._has_snapshot:
            await self.mysql.rows("ROLLBACK")

    async def rows(self, by: Lookup, columns: Sequence[Column], wanted: Sequence[Wanted]) -> list[PastRow | None]:
        """Returns the one row that had each value in unique columns. `columns` start with those."""
        if not wanted:
            return []
        await self.require([by.table.name])
        stored = await rows_by_value(self.mysql, by.table, columns, by.columns, {value for value, _ in wanted})
        return await self._undo(by, columns, wanted, stored)

    async def pages(
        self, by: Lookup, columns: Sequence[Column], wanted: Sequence[Wanted]
    ) -> AsyncGenerator[list[PastRow | None], None]:
        """Yields what `rows` returns in pages of a bounded size, for rows that may be large."""
        await self.require([by.table.name])
        start, pager = 0, pager_by(by.table, columns, by.columns)
        async for end, stored in pager.lookups(self.mysql, [value for value, _ in wanted]):
            yield await self._undo(by, columns, wanted[start:end], stored)
            start = end

    async def _undo(
        self, by: Lookup, columns: Sequence[Column], wanted: Sequence[Wanted], stored: Sequence[Row]
    ) -> list[PastRow | None]:
        width = len(by.columns)
        values = [*(value for value, _ in wanted), *(row[:width] for row in stored)]
        forms = await comparable(self.mysql, by.columns, values)
        current = {forms[row[:width]]: row for row in stored}
        states = [self._state(by, forms[value], place, forms[value] in current) for value, place in wanted]
        decoded = await decode_images(self.pool, columns, [state.image for state in states])
        rows = (
            current[forms[value]] if state.is_unchanged else row
            for (value, _), state, row in zip(wanted, states, decoded, strict=True)
        )
        return [
            PastRow(row, state.is_deleted_later, state.is_gone) if row else None
            for row, state in zip(rows, states, strict=True)
        ]

    def _state(self, by: Lookup, value: Row, place: BinlogPlace, exists_now: bool) -> _RowState:
        history = self._history
        if (later := history.first_after(by, value, place)) is None and exists_now:
            return _RowState(is_unchanged=True)
        if later and later.before:
            # If the row only gets the value later, it is the same record: the new key cascades into its children.
            return _RowState(later.before, is_deleted_later=history.is_deleted_after(by, value, place, exists_now))
        earlier = history.last_before(by, value, place)
        given_up = earlier.before if earlier and not earlier.has_value else None
        return _RowState(given_up, is_deleted_later=True, is_gone=True)

    async def are_deleted_later(self, by: Lookup, wanted: Sequence[Wanted]) -> list[bool]:
        """Returns whether the row that had each value has been deleted since, also if by a cascade."""
        return [not found or found.is_deleted_later for found in await self.rows(by, by.columns, wanted)]

    async def children(self, by: Lookup, columns: Sequence[Column], wanted: Sequence[Wanted]) -> list[list[Row]]:
        """Returns the rows that had each value. `columns` start with the lookup's `identifying` ones."""
        if not wanted:
            return []
        await self.require([by.table.name])
        width, key_width, values = len(columns), len(by.identifying), {value for value, _ in wanted}
        stored = await rows_by_value(self.mysql, by.table, (*columns, *by.columns), by.columns, values)
        forms = await comparable(self.mysql, by.columns, [*values, *(row[width:] for row in stored)])
        current: defaultdict[Row, dict[Row, Row]] = defaultdict(dict)
        for row in stored:
            current[forms[row[width:]]][row[:key_width]] = row[:width]
        found = []
        for value, place in wanted:
            rows = dict(current[forms[value]])
            for write in self._history.latest_first(by, forms[value], place):
                if write.has_value:
                    (key,) = await decode_images(self.pool, by.identifying, [write.after])
                    rows.pop(key or (), None)
                if write.had_value and (before := (await decode_images(self.pool, columns, [write.before]))[0]):
                    rows[before[:key_width]] = before
            found.append(list(rows.values()))
        return found


def require_readable(rows: Collection[Row | None]) -> None:
    """Raises if the capture could not deliver a value of one of the rows."""
    if any(row and Unavailable in map(type, row) for row in rows):
        raise UnknownPastError
