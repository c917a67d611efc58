"""Adds to an intake step what its following rules need: each write's scopes, and the rows that its moves take along.

A write whose scope cannot be told is marked as logged in part. So only its key is kept, and a catch-up sends the row.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from hawser.core.base.errors import UnfitTableError
from hawser.core.capture.cursor import Cursor, UnfinishedMove
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.filters import conditions
from hawser.site.capture.debezium import RowEvent
from hawser.site.capture.following.carrying import Carrier, Dependent
from hawser.site.capture.following.history import BinlogPlace, Lookup, WriteHistory
from hawser.site.capture.following.moves import find_moves
from hawser.site.capture.following.past import PastReader, UnknownPastError, unreadable_as_unknown
from hawser.site.capture.following.scopes import NOWHERE, TrackedChain
from hawser.site.capture.kafka import CaptureQueue
from hawser.site.capture.routes import Route, Routes
from hawser.site.capture.scan import CapturedWrite, ScanStep, StepItem
from hawser.site.capture.scanner import OpenQueue
from hawser.site.capture.table_changes import TableChange
from hawser.site.capture.translator import decode_images
from hawser.site.mysql.connection import MySQLPool


class Follower:
    """Serves one set of routes. It does nothing, and costs nothing, unless one of them has parents to look up."""

    def __init__(self, pool: MySQLPool, routes: Routes, open_queue: OpenQueue) -> None:
        self._pool, self._routes, self._open_queue = pool, routes, open_queue
        self._chains: defaultdict[TableName, list[TrackedChain]] = defaultdict(list)
        self._unfit: set[TableName] = set()
        """The following tables whose chain no longer suits the tables."""
        self._below: defaultdict[TableName, set[TableName]] = defaultdict(set)
        for name, own in sorted(routes.by_table.items()):
            for digest in sorted({route.chain.name for route in own if route.chain.tracked}):
                self._track(routes.tables[name], [route for route in own if route.chain.name == digest])
        chains = [chain for own in self._chains.values() for chain in own]
        self._dependents: defaultdict[TableName, list[Dependent]] = defaultdict(list)
        for index, chain in enumerate(chains):
            for depth, level in enumerate(chain.levels):
                self._dependents[level.parent.table.name].append(
                    Dependent(depth * len(chains) + index + 1, chain, depth)
                )
        self._history = WriteHistory(pool, routes.tables, [lookup for chain in chains for lookup in chain.lookups])
        self._stack = AsyncExitStack()
        self._stack.callback(self._history.close)
        self._queue: CaptureQueue | None = None
        self._carrier = Carrier(self._below)

    def _track(self, table: Table, routes: Sequence[Route]) -> None:
        chain, end = routes[0].chain, self._routes.end
        for link in chain.links[: chain.tracked]:
            self._below[link.table].add(table.name)
        plans = [route.plan for route in self._routes.by_table[table.name]]
        names = [name for plan in plans for item in plan.rule.columns if (name := item.name_on(end))]
        names += [test.column for plan in plans for test in conditions(plan.rule.filter_on(end))]
        plan, ships = routes[0].plan, [bindings for route in routes for bindings in route.bindings]
        try:
            key = tuple(table[name] for item in plan.column_rules[: plan.key_width] if (name := item.name_on(end)))
            read = tuple(dict.fromkeys(column for column in map(table.find, names) if column and column not in key))
            tracked = TrackedChain(chain, Lookup(table, key, read=read), self._routes.tables, ships)
        except (KeyError, UnfitTableError):
            self._unfit.add(table.name)
            return
        for route in routes:
            for node, bindings in self._routes.bindings_by_rule[route.rule].items():
                tracked.scope_of_ship[node] = frozenset([chain.group_name(bindings)])
        self._chains[table.name].append(tracked)

    async def aclose(self) -> None:
        await self._stack.aclose()

    async def expand(self, step: ScanStep, offset: int, cursor: Cursor) -> UnfinishedMove | None:
        """Changes the items of the step, which goes from that Kafka offset to the cursor.

        If a move makes the step too large, the items end within that move, and this returns how far it has come.
        """
        if not self._below:
            return None
        self._spread_uncaptured_writes(step)
        writes: defaultdict[TableName, list[RowEvent]] = defaultdict(list)
        origins: dict[BinlogPlace, str] = {}
        for item in step.items:
            if isinstance(item, CapturedWrite) and (self._routes.relays or not item.origin):
                writes[item.event.table].append(item.event)
                if item.origin and item.event.table in self._below:
                    origins[item.event.place] = item.origin
        if not any(table in self._below or table in self._chains or table in self._unfit for table in writes):
            return None
        original = replace(step)
        unchecked = (table for table in writes if any(event.unchecked and event.before for event in writes[table]))
        cursor.orphaning = sorted(self._below.keys() & {*cursor.orphaning, *unchecked})

        async def read_ahead(fence: int) -> None:
            await self._history.begin(original, offset, cursor)
            self._queue = self._queue or await self._stack.enter_async_context(self._open_queue())
            await self._history.extend(self._queue, fence)

        async with self._pool.connection() as mysql:
            past = PastReader(self._pool, mysql, self._history, read_ahead)
            events = {event.place: event for table in writes for event in await self._with_scopes(past, writes[table])}
            moves = {
                dependent: await find_moves(
                    past, dependent.chain, dependent.depth, writes[table], origins, table in cursor.orphaning
                )
                for table in writes
                for dependent in self._dependents[table]
            }
            for place in {place for own in moves.values() for place in own.deleted_later}:
                events[place] = events[place]._replace(is_deleted_later=True)
            step.items = [_with_event(item, events) for item in step.items]
            unknown = {place for own in moves.values() for place in own.unknown}
            above_unfit = (table for table in writes if not self._unfit.isdisjoint(self._below.get(table, ())))
            unknown.update(event.place for table in above_unfit for event in writes[table] if event.after)
            unfinished = await self._carrier.carry(past, step, moves, unknown, cursor.unfinished_move)
            await past.close()
        return unfinished

    def _spread_uncaptured_writes(self, step: ScanStep) -> None:
        """Treats an uncaptured write to a parent as one to the tables below, whose rows it may have moved."""
        if isinstance(change := step.stop_event, TableChange):
            halts = {
                table: f"follows {parent}, which {how}"
                for parent, how in change.halts.items()
                for table in self._below.get(parent, ())
            }
            suspects = {table for parent in change.suspects for table in self._below.get(parent, ())}
            step.stop_event = replace(change, halts={**halts, **change.halts}, suspects=[*suspects, *change.suspects])

    async def _with_scopes(self, past: PastReader, events: list[RowEvent]) -> list[RowEvent]:
        """Returns one table's events, each with the scopes that its parents had before and after it."""
        table = events[0].table
        with suppress(UnknownPastError), unreadable_as_unknown():
            if table in self._unfit:
                raise UnknownPastError
            for chain in self._chains.get(table, ()):
                events = await _with_scopes_of_chain(past, chain, events)
            return events
        return [event._replace(partial=True) for event in events]


def _with_event(item: StepItem, events: Mapping[BinlogPlace, RowEvent]) -> StepItem:
    return item._replace(event=events.get(item.event.place, item.event)) if isinstance(item, CapturedWrite) else item


async def _with_scopes_of_chain(past: PastReader, chain: TrackedChain, events: Sequence[RowEvent]) -> list[RowEvent]:
    images = [None if event.partial else image for event in events for image in (event.before, event.after)]
    values = await decode_images(past.pool, chain.levels[0].children.columns, images)
    writes = list(zip(events, values[::2], values[1::2], strict=True))
    has = [(new, event.place) for event, _, new in writes if new]
    had = [(old, event.place) for event, old, new in writes if old and old != new]
    scopes = dict(zip(has, await chain.scopes_under(past, 0, has), strict=True))
    scopes |= zip(had, await chain.scopes_under(past, 0, had, with_gone=True), strict=True)
    annotated = []
    for event, old, new in writes:
        before, after = (scopes[value, event.place] if value else NOWHERE for value in (old, new))
        # A row with no parent is sent nowhere. But some ship may have it from before, and must learn that it has gone.
        is_unknown = before is None and old != new
        own = {chain.name: (before or NOWHERE, after or NOWHERE)}
        annotated.append(event._replace(scopes={**event.scopes, **own}, partial=event.partial or is_unknown))
    return annotated
