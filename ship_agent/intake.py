"""Turns captured records into changes in the outbox.

Changes and cursor commit together, and each step starts from the stored cursor. So nothing in memory can run ahead
of the disk: a step that fails leaves no trace, and its records are read again.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgpack

from hawser.core.changes import WHOLE_TRANSACTION_BYTES, WHOLE_TRANSACTION_CHANGES, Change, Operation
from hawser.core.errors import HawserError
from hawser.core.filters import Passing
from hawser.core.mapping import Draft
from hawser.core.units import format_size
from hawser.core.values import Row
from hawser.site import debezium
from hawser.site.debezium import Altered, Committed, RowEvent
from hawser.site.kafka import Record
from hawser.site.markers import MARKERS, Marker
from hawser.site.mysql import MySQLPool
from ship_agent.facts import ActiveRules, Cursor, Staged
from ship_agent.outbox import OutboxWriter
from ship_agent.routes import BrokenRoute, Route, Routes, load_routes, unfit
from ship_agent.state import State

_MAX_NOTICES = 10
_Read = dict[Route | BrokenRoute, tuple[list[Row | None], Passing]]
Drafter = Callable[[RowEvent], Draft | None]


class CaptureGapError(HawserError):
    pass


@dataclass
class _Step:
    """Records up to and including the first that changes the rules or a table's shape."""

    cursor: Cursor
    events: list[RowEvent | Committed] = field(default_factory=list)
    turning_point: Altered | RowEvent | None = None
    records: int = 0


class Intake:
    def __init__(self, state: State, pool: MySQLPool) -> None:
        self._state, self._pool = state, pool
        self._routes: tuple[int, Routes] = (-1, {})

    async def take(self, records: Sequence[Record]) -> None:
        while records:
            cursor = self._state.get(Cursor)
            if self._routes[0] != cursor.rules_generation:
                self._routes = cursor.rules_generation, load_routes(self._state)
            step = self._scan(cursor, records)
            read = await self._read(step.events)
            with self._state.transaction():
                drafters = {route: self._drafter(route, read) for route in read}
                self._write(step, drafters, records[0].offset)
                if step.turning_point:
                    self._turn(cursor, step.turning_point)
                self._state.put(cursor)
            records = records[step.records :]

    def _scan(self, cursor: Cursor, records: Sequence[Record]) -> _Step:
        step = _Step(cursor)
        position, routes = cursor.position, self._routes[1]
        for record in records:
            event = debezium.parse(record.value)
            if isinstance(event, RowEvent):
                is_marker = event.table == MARKERS and event.after is not None
                if is_marker and (gap := _gap(cursor, event, position)):
                    if step.records:
                        break
                    raise CaptureGapError(gap)
                # After a restart, the capture repeats what it sent since it last saved its offset.
                if event.position > position:
                    position, cursor.committed_ms = event.position, event.committed_ms
                    cursor.baseline_position = cursor.baseline_position or position
                    step.events.append(event)
                    if is_marker and _read_marker(cursor, event) == Marker.ACTIVATION:
                        step.turning_point = event
                    elif debezium.OVERSIZE_HINT in record.value:
                        _notice_oversize(cursor, event)
            elif isinstance(event, Committed):
                step.events.append(event)
            elif event and event.position >= position and not routes.keys().isdisjoint(event.tables):
                step.turning_point = event
            step.records += 1
            if step.turning_point:
                break
        cursor.position, cursor.offset = position, records[step.records - 1].offset + 1
        return step

    async def _read(self, events: Sequence[RowEvent | Committed]) -> _Read:
        """All that needs MySQL happens here, before the transaction."""
        by_route: defaultdict[Route | BrokenRoute, list[RowEvent]] = defaultdict(list)
        for event in events:
            if isinstance(event, RowEvent) and (event.before or event.after):
                for route in self._routes[1].get(event.table, ()):
                    by_route[route].append(event)
        return {
            route: await route.translator.read(self._pool, rows) if isinstance(route, Route) else ([], {})
            for route, rows in by_route.items()
        }

    def _drafter(self, route: Route | BrokenRoute, read: _Read) -> Drafter:
        if isinstance(route, BrokenRoute):
            return lambda event: _refusal(route, event)
        state, mapper = self._state, route.translator.mapper
        images, passing = iter(read[route][0]), read[route][1]
        any_stale = bool(state.run("has_stale", route.rule).fetchone())

        def take_stale(key: Row) -> bytes | None:
            found = state.run("take_stale", route.rule, msgpack.packb(key)).fetchall() if any_stale else None
            return found[0][0] if found else None

        def draft(_event: RowEvent) -> Draft | None:
            nonlocal any_stale
            change, stale = mapper.draft(next(images), next(images), passing, take_stale)
            if stale:
                any_stale = True
                state.run("put_stale", route.rule, msgpack.packb(stale.key), stale.baseline)
            return change

        return draft

    def _write(self, step: _Step, drafters: dict[Route | BrokenRoute, Drafter], queue_offset: int) -> None:
        cursor, outbox = step.cursor, OutboxWriter(self._state, queue_offset)
        seq, boundary, transaction, open_bytes = cursor.seq, cursor.boundary, cursor.transaction, cursor.open_bytes
        for event in step.events:
            # A repeated END of an earlier transaction must not end this one.
            ends = (event.transaction == transaction) == isinstance(event, Committed)
            too_large = seq - boundary >= WHOLE_TRANSACTION_CHANGES or open_bytes >= WHOLE_TRANSACTION_BYTES
            if seq > boundary and (ends or too_large):
                outbox.mark_boundary(seq)
                boundary, open_bytes = seq, 0
            if isinstance(event, Committed):
                continue
            transaction = event.transaction
            routes = self._routes[1].get(event.table, ())
            if event.table == MARKERS and event.after and debezium.marker(event.after)[0] == Marker.BARRIER:
                cursor.barrier_seq = seq
            if routes and not (event.before or event.after):
                _notice(cursor, event, f"{event.table} was truncated. That is not synced: the shore keeps its rows")
                continue
            drafts = [(route, draft) for route in routes if (draft := drafters[route](event))]
            if len(drafts) > 1:
                # A row that moves between two rules leaves the one before it enters the other.
                drafts.sort(key=lambda pair: pair[1].operation != Operation.DELETE)
            for route, draft in drafts:
                seq += 1
                change = Change(seq, route.assignment, *draft[:5], event.position, event.committed_ms, *draft[5:])
                open_bytes += outbox.add(route.rule, change)
        outbox.flush()
        cursor.seq, cursor.boundary, cursor.transaction, cursor.open_bytes = seq, boundary, transaction, open_bytes

    def _turn(self, cursor: Cursor, event: Altered | RowEvent) -> None:
        active = self._state.get(ActiveRules)
        if isinstance(event, Altered):
            for rule in active.rules.values():
                if rule.source.name in event.tables:
                    rule.source = debezium.reshape(rule.source, event)
        else:
            staged = self._state.get(Staged)
            if not staged.note or staged.note != debezium.marker(event.after or {})[2]:
                return
            for rule in staged.rules.rules.values():
                rule.position = str(event.position)
            rules = {identifier: active.rules.get(identifier, rule) for identifier, rule in staged.rules.rules.items()}
            active = staged.rules.model_copy(update={"rules": rules})
            self._state.put(Staged())
        reasons = {key: unfit(self._state.assignment(key), rule.source) for key, rule in active.rules.items()}
        active.blocked = {key: reason for key, reason in reasons.items() if reason}
        self._state.put(active)
        cursor.rules_generation += 1


def _gap(cursor: Cursor, event: RowEvent, position: tuple[int, ...]) -> str | None:
    kind, count, _ = debezium.marker(event.after or {})
    if kind != Marker.PULSE or not cursor.pulse:
        return None
    if event.position <= position and event.committed_ms > cursor.pulse_ms:
        return f"The binlog went back to {event.position}. Was MySQL restored or its binlog reset?"
    if event.position > position and count != cursor.pulse + 1:
        return f"The capture missed part of the binlog before {event.position}. Were its offsets lost?"
    return None


def _read_marker(cursor: Cursor, event: RowEvent) -> str:
    kind, count, note = debezium.marker(event.after or {})
    if kind == Marker.PULSE:
        cursor.pulse, cursor.pulse_ms = count, max(cursor.pulse_ms, event.committed_ms)
    elif kind == Marker.BARRIER and note.isdigit():
        cursor.barrier = int(note)
    return kind


def _refusal(route: BrokenRoute, event: RowEvent) -> Draft:
    operation = Operation.DELETE if not event.after else Operation.UPDATE if event.before else Operation.INSERT
    key = route.key.decode(event.before or event.after) or ()
    return Draft(operation, tuple(part if not isinstance(part, tuple) else None for part in key), fault=route.reason)


def _notice_oversize(cursor: Cursor, event: RowEvent) -> None:
    if columns := debezium.oversize_columns(event):
        named = ", ".join(f'"{name}" ({format_size(size)})' for name, size in list(columns.items())[:5])
        outcome = "The capture went on without it. A rule that lists it has that change REJECTED"
        _notice(cursor, event, f"A row of {event.table} is too large for Kafka because of {named}. {outcome}")


def _notice(cursor: Cursor, event: RowEvent, text: str) -> None:
    """The latest of each table."""
    when = datetime.fromtimestamp(event.committed_ms / 1000, UTC)
    others = [item for item in cursor.notices.items() if item[0] != str(event.table)]
    latest = (str(event.table), f"{text} ({when:%Y-%m-%d %H:%M} UTC, binlog {event.position}).")
    cursor.notices = dict([*others, latest][-_MAX_NOTICES:])
