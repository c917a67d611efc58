"""Turns captured records into changes in the outbox.

Changes and cursor commit together, and each step starts from the stored cursor. So nothing in memory can run ahead
of the disk: a step that fails leaves no trace, and its records are read again.
"""

from collections import defaultdict
from collections.abc import Sequence

import msgpack

from hawser.core import letters
from hawser.core.baseline import OUT_OF_SCOPE
from hawser.core.changes import Change, Operation
from hawser.core.checks import unfit_on_ship
from hawser.core.cursor import Cursor, Numbering
from hawser.core.mapping import Draft, selects
from hawser.core.values import Row
from hawser.site import debezium
from hawser.site.debezium import Altered, RowEvent
from hawser.site.kafka import Record
from hawser.site.mysql import MySQLPool
from hawser.site.scan import Activation, Mark, Posted, Step, Written, scan
from hawser.site.translator import Reading
from ship_agent.facts import ActiveRules, Credentials, Staged
from ship_agent.outbox import OutboxWriter
from ship_agent.routes import BrokenRoute, Route, Routes, load_routes
from ship_agent.state import State


class _Drafter:
    """Goes through one route's events, inside the step's transaction."""

    def __init__(self, state: State, route: Route, reading: Reading) -> None:
        self._state, self._rule, self._mapper, self._reading = state, route.rule, route.translator.mapper, reading
        self._images = iter(reading.images)
        self._any_stale = bool(state.run("has_stale", route.rule).fetchone())
        self._before: Row | None = None
        self._after: Row | None = None
        self._is_in = False

    def advance(self) -> bool:
        """Moves to the next event. Gives whether the rule selects the row that it leaves."""
        self._before, self._after = next(self._images)
        self._is_in = selects(self._mapper.filter, self._after, self._reading.passing)
        return self._is_in

    def draft(self, wanted: bool) -> Draft | None:
        """`wanted`: some rule selects the row."""
        mapper, passing, before, after = self._mapper, self._reading.passing, self._before, self._after
        trespass = not wanted and after is not None and not selects(mapper.own_rows, after, passing)
        was_in, refusal = selects(mapper.filter, before, passing), OUT_OF_SCOPE if trespass else ""
        draft, stale = mapper.draft(before, after, was_in, self._is_in, self._take_stale, refusal)
        if stale:
            self._any_stale = True
            self._state.run("put_stale", self._rule, msgpack.packb(stale.key), stale.baseline)
        return draft

    def _take_stale(self, key: Row) -> bytes | None:
        found = self._state.run("take_stale", self._rule, msgpack.packb(key)).fetchall() if self._any_stale else None
        return found[0][0] if found else None

    def remember(self, change: Change) -> None:
        if identities := self._reading.identities:
            for key in filter(identities.__contains__, self._mapper.plan.keys(change)):
                self._state.run("put_own_write", identities[key], self._rule, change.seq)


class Intake:
    def __init__(self, state: State, pool: MySQLPool) -> None:
        self._state, self._pool = state, pool
        self._routes: tuple[int, Routes] = (-1, {})

    async def take(self, records: Sequence[Record]) -> None:
        while records:
            cursor = self._state.get(Cursor)
            if self._routes[0] != cursor.rules_generation:
                self._routes = cursor.rules_generation, load_routes(self._state)
            step = scan(cursor, records, self._routes[1])
            readings = await self._read(step)
            with self._state.transaction():
                drafters = {route: _Drafter(self._state, route, reading) for route, reading in readings.items()}
                self._write(cursor, step, drafters, OutboxWriter(self._state, records[0].offset))
                if step.turning_point:
                    self._turn(cursor, step.turning_point)
                self._state.put(cursor)
            records = records[step.records :]

    async def _read(self, step: Step) -> dict[Route, Reading]:
        """All that needs MySQL happens here, before the transaction."""
        by_route: defaultdict[Route, list[RowEvent]] = defaultdict(list)
        for item in step.items:
            if isinstance(item, Written) and not item.origin:
                for route in self._routes[1][item.event.table]:
                    if isinstance(route, Route):
                        by_route[route].append(item.event)
        return {route: await route.translator.read(self._pool, events) for route, events in by_route.items()}

    def _write(self, cursor: Cursor, step: Step, drafters: dict[Route, _Drafter], outbox: OutboxWriter) -> None:
        numbering, epoch = Numbering(cursor.seq, cursor.boundary, cursor.open_bytes), self._state.get(Credentials).epoch
        for item in step.items:
            if numbering.closes(item is Mark.END):
                outbox.mark_boundary(numbering.seq)
            if isinstance(item, Written) and not item.origin:
                event = item.event
                for route, draft in self._drafts(event, drafters):
                    origin = event.position, event.committed_ms, draft.business_time, draft.fault
                    change = Change(
                        numbering.take(), route.assignment, *draft[:5], *origin, cursor.seen.get(route.rule, 0)
                    )
                    numbering.open_bytes += outbox.add(route.rule, change)
                    if isinstance(route, Route):
                        drafters[route].remember(change)
            elif isinstance(item, Posted) and item.epoch == epoch:
                numbering.open_bytes += outbox.add(None, item.letter._replace(seq=numbering.take()))
                if item.letter.operation == Operation.PROGRESS:
                    progress = letters.read(letters.Progress, item.letter)
                    if self._state.assignment(item.letter.assignment).rule.two_way:
                        cursor.seen[progress.rule] = max(progress.seq, cursor.seen.get(progress.rule, 0))
            elif item is Mark.BARRIER:
                cursor.barrier_seq = numbering.seq
        outbox.flush()
        numbering.save(cursor)

    def _drafts(self, event: RowEvent, drafters: dict[Route, _Drafter]) -> list[tuple[Route | BrokenRoute, Draft]]:
        routes = self._routes[1][event.table]
        wanted = True in [drafters[route].advance() for route in routes if isinstance(route, Route)]
        drafts = [
            (route, draft)
            for route in routes
            if (
                draft := drafters[route].draft(wanted)
                if isinstance(route, Route)
                else route.key.refusal(event, route.reason)
            )
        ]
        if len(drafts) > 1:
            # A row that moves between two rules leaves the one before it enters the other.
            drafts.sort(key=lambda pair: pair[1].operation != Operation.DELETE)
        return drafts

    def _turn(self, cursor: Cursor, event: Altered | Activation) -> None:
        active = self._state.get(ActiveRules)
        if isinstance(event, Altered):
            for rule in active.rules.values():
                if rule.source.name in event.tables:
                    rule.source = debezium.reshape(rule.source, event)
        else:
            staged = self._state.get(Staged)
            if not staged.note or staged.note != event.note:
                return
            for rule in staged.rules.rules.values():
                rule.position = event.position
            rules = {identifier: active.rules.get(identifier, rule) for identifier, rule in staged.rules.rules.items()}
            active = staged.rules.model_copy(update={"rules": rules})
            self._state.put(Staged())
        active.blocked = {
            key: reason
            for key, rule in active.rules.items()
            if (assignment := self._state.assignment(key)).rule.sent_by("ship")
            and (reason := unfit_on_ship(assignment, rule.source))
        }
        self._state.put(active)
        cursor.rules_generation += 1
