"""Turns captured records into changes in the outbox.

Changes and cursor commit together, and each step starts from the stored cursor. So nothing in memory can run ahead
of the disk: a step that fails leaves no trace, and its records are read again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import msgpack

from hawser.core.apply import cascades
from hawser.core.apply.detector import OUT_OF_SCOPE
from hawser.core.apply.streams import Stream
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor, SeqAllocator
from hawser.core.messages import control
from hawser.core.messages.control import NoticeKind, NoticeMessage
from hawser.core.rows.changes import OUTSIDE_WINDOW, SHORE, Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import ChangeDraft, selects
from hawser.site.capture.connect import ConnectClient
from hawser.site.capture.debezium import RowEvent
from hawser.site.capture.gaps import Gap, skip_gap
from hawser.site.capture.kafka import CaptureQueue, KafkaRecord
from hawser.site.capture.scan import Boundary, CapturedMessage, CapturedWrite, ScanStep, StopEvent, Watermark
from hawser.site.capture.scanner import OpenQueue, Scanner, learn_name_folding
from hawser.site.capture.translator import DecodedRows
from hawser.site.capture.watermarks import ChunkReply, WatermarkReader
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.ledger import advance_ledger, read_offsets
from hawser.site.mysql.markers import record_restore
from ship_agent.storage import plans, queries, unread_messages
from ship_agent.storage.outbox import OutboxWriter
from ship_agent.storage.records import ActiveRules, Credentials, Inbox, ShipSnapshots, StagedRules
from ship_agent.storage.state import ShipState
from ship_agent.sync.routes import BlockedRoute, Route, Routes, load_routes, note_target_edits, resume, turn


class _Drafter:
    """Goes through one route's events, inside the step's transaction."""

    def __init__(self, state: ShipState, route: Route, reading: DecodedRows) -> None:
        self._state, self._rule, self._mapper, self._reading = state, route.rule, route.translator.mapper, reading
        self._images = iter(reading.images)
        self._any_stale = queries.has_stale_rows(state, route.rule)
        self._loading = any(each.rule == route.rule and not each.behind for each in state.get(ShipSnapshots).loading)
        self._before: Row | None = None
        self._after: Row | None = None
        self._is_in = False

    def advance(self) -> bool:
        """Moves to the next event. Gives whether the rule selects the row that it leaves."""
        self._before, self._after = next(self._images)
        self._is_in = selects(self._mapper.filter, self._after, self._reading.passing)
        return self._is_in

    def draft(self, wanted: bool, committed_ms: int) -> ChangeDraft | None:
        """`wanted`: some rule selects the row."""
        mapper, passing, before, after = self._mapper, self._reading.passing, self._before, self._after
        trespass = not wanted and after is not None and not selects(mapper.owner_filter, after, passing)
        was_in, refusal = selects(mapper.filter, before, passing), OUT_OF_SCOPE if trespass else ""
        draft, stale = mapper.draft(
            before, after, was_in, self._is_in, self._take_stale, refusal, self._loading, committed_ms
        )
        if stale:
            self._any_stale = True
            queries.put_stale_baseline(self._state, self._rule, msgpack.packb(stale.key), stale.baseline)
        return draft

    def _take_stale(self, key: Row) -> bytes | None:
        return queries.pop_stale_baseline(self._state, self._rule, msgpack.packb(key)) if self._any_stale else None

    def remember(self, change: Change) -> None:
        if identities := self._reading.identities:
            for key in filter(identities.__contains__, self._mapper.plan.keys(change)):
                queries.put_own_write(self._state, identities[key], self._rule, change.seq)


class Intake:
    def __init__(self, state: ShipState, pool: MySQLPool, watermarks: WatermarkReader, open_queue: OpenQueue) -> None:
        self._state, self._pool, self._watermarks, self._scanner = state, pool, watermarks, Scanner(pool, open_queue)
        self._routes = -1, Routes()
        self._below: dict[int, list[str]] = {}

    async def take(self, records: Sequence[KafkaRecord]) -> None:
        await self._learn_naming()
        while records:
            cursor = self._state.get(Cursor)
            step = await self._scanner.step(cursor, records, self._current_routes(cursor).tables)
            readings = await self._read(step)
            replies = await self._watermarks.follow(step, records[0].offset, cursor.offset or 0)
            with self._state.transaction():
                drafters = {route: _Drafter(self._state, route, reading) for route, reading in readings.items()}
                outbox = OutboxWriter(self._state, records[0].offset, cursor.read_bytes - step.size_bytes)
                self._store(cursor, step, drafters, outbox, replies or ())
            if replies is not None:
                self._watermarks.close()
            records = records[step.record_count :]

    async def go_past_gap(self, connect: ConnectClient, queue: CaptureQueue, why: HawserError) -> None:
        """Goes on at the binlog's end. The shore hears of the gap in order among the changes, and heals each rule."""
        state, cursor = self._state, self._state.get(Cursor)
        await self._advance_ledger()
        gap = await skip_gap(connect, queue, self._pool, cursor, self._current_routes(cursor).tables, why)
        with state.transaction():
            # The gap may have swallowed the marker at which rules were to switch.
            state.put(StagedRules())
            step = gap.step(unread_messages.committed(state, gap.offsets), cursor)
            self._store(cursor, step, {}, OutboxWriter(state, cursor.offset or 0, cursor.read_bytes), (), gap)

    async def _advance_ledger(self) -> None:
        """If MySQL was restored, it has forgotten commands that have been answered."""
        epoch, streams = self._state.get(Credentials).epoch, self._state.get(Inbox).streams
        async with self._pool.connection() as mysql:
            turns = await read_offsets(mysql)
            for name, stream in streams.items():
                if turns.get(Stream(SHORE, epoch, name), 0) < stream.settled:
                    await record_restore(mysql)
                    await advance_ledger(mysql, Stream(SHORE, epoch, name), stream.settled)

    def _current_routes(self, cursor: Cursor) -> Routes:
        if self._routes[0] != cursor.rules_generation:
            self._routes, self._below = (cursor.rules_generation, load_routes(self._state)), {}
        return self._routes[1]

    def _store(
        self,
        cursor: Cursor,
        step: ScanStep,
        drafters: dict[Route, _Drafter],
        outbox: OutboxWriter,
        replies: Sequence[ChunkReply],
        gap: Gap | None = None,
    ) -> None:
        """Inside a transaction."""
        numbering = SeqAllocator(cursor.seq, cursor.boundary, cursor.open_bytes)
        self._write(cursor, step, drafters, numbering, outbox)
        note_target_edits(self._state, self._routes[1], step.other_writes)
        at_turn = self._at_turn(cursor, step.stop_event, replies, numbering) if step.stop_event else ()
        for change in chain(at_turn, self._gap_notices(cursor, gap, numbering) if gap else ()):
            outbox.add(change, numbering.boundary)
            numbering.advance_boundary(transaction_ends=control.is_control_message(change))
        outbox.flush(numbering.boundary)
        numbering.save(cursor)
        self._state.put(cursor)

    def _gap_notices(self, cursor: Cursor, gap: Gap, numbering: SeqAllocator) -> Iterator[Change]:
        notice, cursor.gap_seqs = (
            NoticeMessage(int(NoticeKind.RESTORED if gap.restored else NoticeKind.GAP), gap.reason),
            {},
        )
        for assignment in self._state.get(ActiveRules).rules:
            rule = plans.plan(self._state, assignment).rule
            if rule.sent_by("ship") or gap.restored:
                yield (change := _notice(cursor, assignment, notice, numbering))
                cursor.gap_seqs[rule.name] = change.seq

    async def _learn_naming(self) -> None:
        """The state names each rule's table as the server does."""
        if self._routes[0] < 0 and await learn_name_folding(self._pool, cursor := self._state.get(Cursor)):
            self._state.put(cursor)
            plans.clear_cache()

    async def _read(self, step: ScanStep) -> dict[Route, DecodedRows]:
        """All that needs MySQL happens here, before the transaction."""
        by_route: defaultdict[Route, list[RowEvent]] = defaultdict(list)
        for item in step.items:
            if isinstance(item, CapturedWrite) and not item.origin and not item.event.partial:
                for route in self._routes[1].by_table[item.event.table]:
                    if isinstance(route, Route):
                        by_route[route].append(item.event)
        return {route: await route.translator.read(self._pool, events) for route, events in by_route.items()}

    def _write(
        self,
        cursor: Cursor,
        step: ScanStep,
        drafters: dict[Route, _Drafter],
        numbering: SeqAllocator,
        outbox: OutboxWriter,
    ) -> None:
        epoch = self._state.get(Credentials).epoch
        for item in step.items:
            numbering.advance_boundary(item is Boundary.TRANSACTION_END)
            if isinstance(item, CapturedWrite) and not item.origin:
                event = item.event
                for route, draft in self._drafts(event, drafters):
                    if draft.fault == OUTSIDE_WINDOW:
                        outbox.count_outside(route.rule, draft.values)
                        continue
                    origin = event.position, event.committed_ms, draft.business_time, draft.fault
                    change = Change(
                        numbering.next_seq(), route.assignment, *draft[:5], *origin, cursor.seen.get(route.rule, 0)
                    )
                    if event.unchecked:
                        change = cascades.without_checks(change)
                    elif draft.operation == Operation.DELETE and (below := self._rules_below(route.assignment)):
                        change = cascades.with_seen_below(change, {rule: cursor.seen.get(rule, 0) for rule in below})
                    numbering.open_bytes += outbox.add(change, numbering.boundary)
                    if isinstance(route, Route) and not event.partial:
                        drafters[route].remember(change)
            elif isinstance(item, CapturedMessage) and item.epoch == epoch:
                numbering.open_bytes += outbox.add(item.message._replace(seq=numbering.next_seq()), numbering.boundary)
                unread_messages.delete_copies_through(self._state, item.message)
                if item.message.operation == Operation.PROGRESS:
                    progress = control.read(control.ProgressMessage, item.message)
                    if self._state.assignment(item.message.assignment).rule.two_way:
                        cursor.seen[progress.rule] = max(progress.seq, cursor.seen.get(progress.rule, 0))
            elif item is Boundary.BARRIER:
                cursor.barrier_seq, cursor.barrier_seqs = numbering.seq, outbox.unfinished_last_seqs()

    def _rules_below(self, assignment: int) -> list[str]:
        if assignment not in self._below:
            plan = plans.plan(self._state, assignment)
            self._below[assignment] = cascades.rules_below(plan, plans.current(self._state).values())
        return self._below[assignment]

    def _drafts(
        self, event: RowEvent, drafters: dict[Route, _Drafter]
    ) -> list[tuple[Route | BlockedRoute, ChangeDraft]]:
        routes = self._routes[1].by_table[event.table]
        if event.partial:
            return [(route, draft) for route in routes for draft in route.keeper.drafts(event)]
        wanted = True in [drafters[route].advance() for route in routes if isinstance(route, Route)]
        drafts = [
            (route, draft)
            for route in routes
            for draft in (
                [drafters[route].draft(wanted, event.committed_ms)]
                if isinstance(route, Route)
                else route.keeper.drafts(event)
            )
            if draft
        ]
        if len(drafts) > 1:
            # A row that moves between two rules leaves the one before it enters the other.
            drafts.sort(key=lambda pair: pair[1].operation != Operation.DELETE)
        return drafts

    def _at_turn(
        self, cursor: Cursor, point: StopEvent, replies: Sequence[ChunkReply], numbering: SeqAllocator
    ) -> Iterator[Change]:
        """Notices, or the replies to asks."""
        if not isinstance(point, Watermark):
            cursor.rules_generation += 1
            for assignment, notice in turn(self._state, point).items():
                yield _notice(cursor, assignment, notice, numbering)
        active = self._state.get(ActiveRules).rules if replies else {}
        for reply in replies:
            queries.delete_chunk_request(self._state, reply.request.number)
            # The shore asks again under the version that has taken over.
            if reply.request.assignment in active:
                cursor.rules_generation += reply.resumes and resume(self._state, reply.request.assignment)
                rule = reply.plan.rule.name
                for change in reply.changes(numbering, cursor):
                    if not control.is_control_message(change) and not change.fault:
                        queries.pop_stale_baseline(self._state, rule, msgpack.packb(change.key))
                    yield change


def _notice(cursor: Cursor, assignment: int, notice: NoticeMessage, numbering: SeqAllocator) -> Change:
    letter = control.control_message(assignment, Operation.NOTICE, (), notice)
    return letter._replace(seq=numbering.next_seq(), position=cursor.position, committed_ms=cursor.committed_ms)
