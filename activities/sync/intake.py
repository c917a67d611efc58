"""Turns the shore's captured records into commands.

Commands and cursor commit together, and each step starts from the stored cursor. So a step that fails leaves no trace.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import deepcopy

from activities.sync.routes import BlockedRoute, Route, Routes, load_routes, note_target_edits, turn
from hawser.core.apply import cascades
from hawser.core.apply.tolerance import DISPUTED
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor, SeqAllocator
from hawser.core.capture.emission import Command, Emission, ReplacedRow, StaleCopies, fan_out, row_bytes, size_bytes
from hawser.core.capture.recipients import Recipient, RecipientGroup
from hawser.core.messages import control
from hawser.core.rows.changes import OUTSIDE_WINDOW, SHORE, SHORE_EPOCH, Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import ChangeDraft, operation_of
from hawser.core.rules.plan import Plan
from hawser.shore import restore_recovery
from hawser.site.capture.connect import ConnectClient
from hawser.site.capture.debezium import RowEvent
from hawser.site.capture.gaps import Gap, skip_gap
from hawser.site.capture.kafka import CaptureQueue, KafkaRecord
from hawser.site.capture.scan import Boundary, CapturedMessage, CapturedWrite, ScanStep, Watermark
from hawser.site.capture.scanner import OpenQueue, Scanner
from hawser.site.capture.translator import DecodedRows
from hawser.site.capture.watermarks import ChunkReply, WatermarkReader
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.text import identify
from hawser.store.db.database import Channel, Database, Session
from hawser.store.db.plans import Plans
from hawser.store.downlink import emission, unread_messages
from hawser.store.repairs import blocking, healing
from hawser.store.snapshots import chunk_requests
from hawser.tracing import TracedBatch, is_tracing, trace_intake

_UNREADABLE = "a column that the filter tests could not be captured, so it is not known whose row this is"


class _Drafter:
    """Goes through one route's events."""

    def __init__(
        self,
        route: Route,
        reading: DecodedRows,
        copies: StaleCopies,
        loading: Collection[str],
        disputes: Mapping[bytes, Collection[str]],
    ) -> None:
        self.identities, self._route, self._images = reading.identities, route, iter(reading.images)
        self._select = route.parties.selector(reading.passing)
        self._copies, self._stored_copies = copies, deepcopy(copies)
        self._loading = route.parties.groups_of(loading)
        self._disputes = disputes
        self._event: tuple[Row | None, Row | None] = None, None

    def next_drafts(self, committed_ms: int) -> Iterator[tuple[RecipientGroup | None, ChangeDraft]]:
        before, after = images = self._event = next(self._images)
        mapper, parties = self._route.translator.mapper, self._route.parties
        if parties.can_read(before) and parties.can_read(after):
            was, now = self._select(before), self._select(after)
            yield from fan_out(mapper, parties, images, was, now, self._copies, self._loading, committed_ms)
        else:
            yield None, ChangeDraft(operation_of(before, after), mapper.key(before or after or ()), fault=_UNREADABLE)

    def replaced_rows(self, command: Command) -> Iterator[ReplacedRow]:
        """For a command of the last event. A row that leaves or enters a ship's filter is only changed here."""
        plan, change, mapper = command.plan, command.change, self._route.translator.mapper
        keys = plan.keys(change)
        before = mapper.target_row(self._event[0])[0]
        after = mapper.target_row(self._event[1])[0] if change.operation == Operation.DELETE else plan.result(change)
        for key in filter(self.identities.__contains__, keys):
            old, new = before if key == keys[0] else None, after if key == keys[-1] else None
            yield ReplacedRow(self.identities[key], command, old, plan.changed(old, new))

    def disputed_by(self, origin: str) -> Iterator[tuple[bytes, Recipient]]:
        """Gives each other ship that has a conflict over the row that the last event has changed."""
        mapper, parties = self._route.translator.mapper, self._route.parties
        if not self._disputes or mapper.target_row(self._event[0]) == mapper.target_row(self._event[1]):
            return
        for identity in dict.fromkeys(self.identities.get(mapper.key(row), b"") for row in self._event if row):
            for member in parties.members(set(self._disputes.get(identity, ())) - {origin}):
                yield identity, member

    def changed_copies(self) -> dict[tuple[str, Row], dict[str, bytes]]:
        rule = self._route.plan.rule.name
        return {(rule, key): held for key, held in self._copies.items() if held != self._stored_copies.get(key, {})}


class _Emitter:
    """For one step."""

    def __init__(self, cursor: Cursor) -> None:
        self.emission, self.numbering = Emission(), SeqAllocator(cursor.seq, cursor.boundary, cursor.open_bytes)
        self._written_in_dispute: set[tuple[bytes, str]] = set()

    def write(self, written: CapturedWrite, routes: Routes, drafters: Mapping[Route, _Drafter]) -> None:
        event, origin = written.event, written.origin or SHORE
        drafts = [
            (route, audience, draft)
            for route in routes.by_table[event.table]
            for audience, draft in (
                drafters[route].next_drafts(event.committed_ms)
                if isinstance(route, Route) and not event.partial
                else [(None, draft) for draft in route.keeper.drafts(event)]
            )
            if audience is None or audience.reaches_beyond(origin)
        ]
        if len(drafts) > 1:
            # A row that moves between two rules leaves the one before it enters the other.
            drafts.sort(key=lambda each: each[2].operation != Operation.DELETE)
        for route, audience, draft in drafts:
            if audience and draft.fault == OUTSIDE_WINDOW:
                self.emission.outside.append((audience, row_bytes(draft.values)))
                continue
            change = Change(self.numbering.next_seq(), 0, *draft[:5], event.position, event.committed_ms, *draft[5:])
            change = cascades.without_checks(change) if event.unchecked else change
            if isinstance(route, BlockedRoute) or event.partial:
                self.emission.kept.append((route.plan, change))
            elif audience:
                command = self._add(change, route.plan, audience, origin, drafters[route].identities)
                if route.plan.rule.two_way and not change.fault:
                    self.emission.replaced += drafters[route].replaced_rows(command)
            else:
                self.emission.rejections.append((route.plan, change))
        for route in (each for each in routes.by_table[event.table] if isinstance(each, Route) and not event.partial):
            if disputes := list(drafters[route].disputed_by(origin)):
                told = {it.node for own, audience, _ in drafts if own is route and audience for it in audience.members}
                self._written_in_dispute.update((identity, member.node) for identity, member in disputes)
                # The row has left that ship's scope. Its conflict must show the write, and its verdict respect it.
                for identity, member in (each for each in disputes if each[1].node not in told):
                    audience = RecipientGroup(route.plan.rule.name, [member])
                    self.emission.own_writes[identity, audience.id, origin] = (
                        self.numbering.next_seq(),
                        event.committed_ms,
                    )
                    self.emission.without_command.append(audience)

    def reply(self, reply: ChunkReply, node: str, cursor: Cursor) -> None:
        audience = RecipientGroup(reply.plan.rule.name, [Recipient(node, reply.request.assignment)])
        for change in reply.changes(self.numbering, cursor):
            self._add(change, reply.plan, audience, SHORE, {})
        self.numbering.advance_boundary(transaction_ends=True)

    def post(self, posted: CapturedMessage, plan: Plan, identities: Mapping[Row, bytes]) -> None:
        letter, rule = posted.message, plan.rule.name
        if letter.operation == Operation.PROGRESS:
            progress = control.read(control.ProgressMessage, letter)
            self.emission.seen[posted.peer, posted.epoch, rule, self.numbering.seq] = progress.seq
        elif letter.operation == Operation.COMPARISON:
            self.emission.comparisons.append((posted.peer, control.read(control.SnapshotPayload, letter)))
        else:
            if _is_verdict_for_no_row(letter) and (identities.get(letter.key), posted.peer) in self._written_in_dispute:
                letter = letter._replace(baseline=DISPUTED)
            audience = RecipientGroup(rule, [Recipient(posted.peer, letter.assignment)])
            self._add(letter._replace(seq=self.numbering.next_seq()), plan, audience, SHORE, identities)

    def _add(
        self, change: Change, plan: Plan, audience: RecipientGroup, origin: str, identities: Mapping[Row, bytes]
    ) -> Command:
        command = Command(change, plan, audience, origin, self.numbering.boundary, size_bytes(change))
        self.emission.commands.append(command)
        self.numbering.open_bytes += command.size_bytes
        if identities and (plan.rule.two_way or change.operation == Operation.DELETE):
            for key in filter(identities.__contains__, plan.keys(change)):
                self.emission.own_writes[identities[key], audience.id, origin] = change.seq, change.committed_ms
        return command


class Intake:
    def __init__(self, database: Database, pool: MySQLPool, watermarks: WatermarkReader, open_queue: OpenQueue) -> None:
        self._database, self._pool, self._watermarks, self._plans = database, pool, watermarks, Plans()
        self._routes, self._scanner = (-1, Routes()), Scanner(pool, open_queue)

    async def take(self, before: Cursor, moves: int, records: Sequence[KafkaRecord]) -> Cursor:
        """Gives the cursor that it leaves. It stops early if another worker has moved that."""
        while records:
            cursor, routes = before.model_copy(deep=True), await self._current_routes(before)
            step = await self._scanner.step(cursor, records, routes.tables)
            replies = await self._watermarks.follow(step, records[0].offset, cursor.offset or 0)
            if not await self._store(before, moves, cursor, step, replies or ()):
                break
            if replies is not None:
                self._watermarks.close()
            before, moves, records = cursor, moves + 1, records[step.record_count :]
        return before

    async def go_past_gap(self, connect: ConnectClient, queue: CaptureQueue, why: HawserError) -> None:
        """Goes on at the binlog's end, and starts to heal every rule."""
        async with self._database.session() as session, self._pool.connection() as mysql:
            before, moves = await emission.read_cursor(session)
            await restore_recovery.check_ledger(session, mysql)
        cursor, routes = before.model_copy(deep=True), await self._current_routes(before)
        gap = await skip_gap(connect, queue, self._pool, cursor, routes.tables, why)
        async with self._database.session() as session, self._pool.connection() as mysql:
            await restore_recovery.advance_ledgers(session, mysql)
            lost = await unread_messages.committed(session, gap.offsets)
        step = gap.step([CapturedMessage(letter, stream.origin, stream.epoch) for letter, stream in lost], cursor)
        await self._store(before, moves, cursor, step, (), gap)

    async def _current_routes(self, cursor: Cursor) -> Routes:
        if self._routes[0] != cursor.rules_generation:
            async with self._database.session() as session:
                self._routes = cursor.rules_generation, await load_routes(session, self._plans)
        return self._routes[1]

    async def _store(
        self,
        before: Cursor,
        moves: int,
        cursor: Cursor,
        step: ScanStep,
        replies: Sequence[ChunkReply],
        gap: Gap | None = None,
    ) -> bool:
        """Commits a step with its cursor, unless another worker has moved that."""
        routes, point = self._routes[1], None if isinstance(step.stop_event, Watermark) else step.stop_event
        made = await self._emit(cursor, step, routes, replies)
        cursor.rules_generation += bool(point) or any(it.resumes and routes.is_blocked(it.plan) for it in replies)
        async with self._database.transaction() as session:
            if not await session.value("move_cursor", moves, cursor.model_dump(mode="json")):
                return False
            if point or made.kept:
                await session.run("lock_nodes", None)
            await _open_catch_ups(session, step, routes)
            await _note_replies(session, made, replies, routes)
            await _void_overtaken_verdicts(session, made.commands)
            stored = await emission.save(session, made, before, cursor, int(time.time() * 1000))
            await unread_messages.forget(
                session, ((it.peer, it.message) for it in step.items if isinstance(it, CapturedMessage))
            )
            await note_target_edits(session, self._plans, step.other_writes)
            if point:
                await turn(session, self._plans, point)
            if gap:
                await _heal(session, cursor, gap)
        for part in stored if is_tracing() else ():
            trace_intake(TracedBatch(SHORE, SHORE_EPOCH, part[0].change.seq, len(part)), part[0].change.committed_ms)
        return True

    async def _emit(self, cursor: Cursor, step: ScanStep, routes: Routes, replies: Sequence[ChunkReply]) -> Emission:
        events: defaultdict[Route, list[RowEvent]] = defaultdict(list)
        for item in step.items:
            for route in routes.by_table[item.event.table] if isinstance(item, CapturedWrite) else ():
                if isinstance(route, Route) and isinstance(item, CapturedWrite) and not item.event.partial:
                    events[route].append(item.event)
        drafters = {route: await self._drafter(route, rows) for route, rows in events.items()}
        posted = await self._read_letters([item.message for item in step.items if isinstance(item, CapturedMessage)])
        emitter = _Emitter(cursor)
        for item in step.items:
            emitter.numbering.advance_boundary(item is Boundary.TRANSACTION_END)
            if isinstance(item, CapturedWrite):
                emitter.write(item, routes, drafters)
            elif isinstance(item, CapturedMessage) and item.message.assignment in posted:
                emitter.post(item, *posted[item.message.assignment])
        for reply in replies:
            if node := routes.nodes.get(reply.request.assignment):
                emitter.reply(reply, node, cursor)
        emitter.numbering.save(cursor)
        for drafter in drafters.values():
            emitter.emission.stale_copies |= drafter.changed_copies()
        return emitter.emission

    async def _drafter(self, route: Route, events: Sequence[RowEvent]) -> _Drafter:
        reading, rule, copies = await route.translator.read(self._pool, events), route.plan.rule.name, StaleCopies()
        written = list(set(reading.identities.values())) if route.plan.rule.two_way else []
        async with self._database.session() as session:
            ((has_stale, loading, pairs),) = await session.all("rule_on_shore", rule, written)
            if has_stale:
                keys = {route.translator.mapper.key(row) for images in reading.images for row in images if row}
                copies = await emission.stale_copies(session, rule, keys)
        disputes = defaultdict(list)
        for identity, node in pairs:
            disputes[identity].append(node)
        return _Drafter(route, reading, copies, set(loading), disputes)

    async def _read_letters(self, post: Sequence[Change]) -> dict[int, tuple[Plan, dict[Row, bytes]]]:
        """Their plans and key identities, by assignment. Against its ship, a verdict is the shore's own write."""
        if not post:
            return {}
        async with self._database.session() as session:
            plans = await self._plans.get(session, {letter.assignment for letter in post})
        keys: defaultdict[int, list[Row]] = defaultdict(list)
        for letter in post:
            if letter.operation == Operation.VERDICT:
                keys[letter.assignment].append(letter.key)
        async with self._pool.connection() as mysql:
            return {
                each: (plan, await identify(mysql, plan, keys[each]) if plan.rule.two_way else {})
                for each, plan in plans.items()
            }


async def _heal(session: Session, cursor: Cursor, gap: Gap) -> None:
    # The gap may have swallowed the marker at which rules were to switch.
    await session.run("stage", None)
    await session.notify(Channel.RULES, "")
    await session.run("restore_seen", cursor.seq)
    await healing.after_shore_gap(session, gap.reason, gap.restored)


def _is_verdict_for_no_row(letter: Change) -> bool:
    """MySQL cannot lock a missing row, so an insert of its key can commit just before such a verdict does.

    The ship then gets the insert first, and the verdict would delete the new row. Only the binlog's order shows this.
    Intake gives that verdict a baseline which no row has, so that it expires on the ship.
    """
    return letter.operation == Operation.VERDICT and not letter.values


async def _void_overtaken_verdicts(session: Session, commands: list[Command]) -> None:
    """Finds the inserts of earlier steps. The emitter has found those of this one."""
    verdicts = ((at, each.change) for at, each in enumerate(commands) if _is_verdict_for_no_row(each.change))
    places = {control.read(control.VerdictMessage, letter).conflict: at for at, letter in verdicts}
    for (conflict,) in await session.all("written_since_evidence", list(places)) if places else ():
        command = commands[places[conflict]]
        commands[places[conflict]] = command._replace(change=command.change._replace(baseline=DISPUTED))


async def _open_catch_ups(session: Session, step: ScanStep, routes: Routes) -> None:
    """Of a row that was logged in part only the key is kept, as if its rule had been blocked for that moment."""
    tables = {item.event.table for item in step.items if isinstance(item, CapturedWrite) and item.event.partial}
    for route in (each for table in tables for each in routes.by_table[table] if isinstance(each, Route)):
        for member in route.members:
            await blocking.catch_up_anew(session, member.node, route.plan.rule.name, "shore", member.assignment)


async def _note_replies(session: Session, made: Emission, replies: Sequence[ChunkReply], routes: Routes) -> None:
    """First it locks the nodes whose snapshots this step moves."""
    nodes = {node for node, _ in made.comparisons} | {routes.nodes.get(reply.request.assignment) for reply in replies}
    if nodes:
        await session.run("lock_named_nodes", list(nodes))
    for reply in replies:
        node = routes.nodes.get(reply.request.assignment)
        await chunk_requests.note_read(session, node, reply.request.number)
        if node and reply.resumes:
            await blocking.resume_shore(session, node, reply.plan.rule.name)
