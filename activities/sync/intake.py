"""The shore's part of intake: turns writes into commands for the ships. See hawser/site/capture/intake.py."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from functools import cache, partial

from activities.sync.routes import ShoreRoutes, record_target_edits, running_versions, unstage, update_rules
from hawser.core.apply.tolerance import DISPUTED
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.capture.emission import (
    Command,
    Emission,
    ReplacedRow,
    SeenPoint,
    StaleCopies,
    fan_out,
    row_bytes,
    size_bytes,
)
from hawser.core.capture.recipients import FilterGroups, Recipient, RecipientGroup
from hawser.core.messages import control
from hawser.core.rows.changes import KEY_ONLY, OUTSIDE_WINDOW, SHORE, SHORE_EPOCH, Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import ChangeDraft, operation_of
from hawser.core.rules.plan import Plan
from hawser.shore import restore_recovery
from hawser.site.capture.gaps import Gap
from hawser.site.capture.intake import ChangeWriter, Intake, IntakeStep, RoutedDraft
from hawser.site.capture.routes import Route
from hawser.site.capture.scan import CapturedMessage, CapturedWrite
from hawser.site.capture.scanner import OpenQueue
from hawser.site.capture.translator import DecodedRows
from hawser.site.capture.watermarks import WatermarkReader
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.text import identify
from hawser.store.db.database import Database, Session
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import downlink_queries, emission, unread_messages
from hawser.store.nodes import node_queries
from hawser.store.operator import recovery_queries
from hawser.store.repairs import blocking, healing
from hawser.store.rules import rule_queries
from hawser.store.snapshots import chunk_requests
from hawser.tracing import TracedBatch, is_tracing, trace_intake

_UNREADABLE = "a column that the filter tests could not be captured, so it is not known whose row this is"
_MessagePlans = Mapping[int, tuple[Plan, Mapping[Row, bytes]]]
"""For each assignment that has control messages in a step: its plan, and the identities of its verdicts' keys."""


class ShoreIntake(Intake[ShoreRoutes]):
    """Commits each step to PostgreSQL. Two workers may run it at once, and then only one of them commits a step."""

    def __init__(self, database: Database, pool: MySQLPool, watermarks: WatermarkReader, open_queue: OpenQueue) -> None:
        super().__init__(pool, watermarks, open_queue)
        self._database, self._plans = database, PlanCache()

    async def _load_routes(self, cursor: Cursor) -> ShoreRoutes:
        async with self._database.session() as session:
            return ShoreRoutes(await running_versions(session, self._plans))

    async def _commit(self, step: IntakeStep, routes: ShoreRoutes) -> bool:
        messages = [(item.peer, item.message) for item in step.scan.items if isinstance(item, CapturedMessage)]
        drafters = {route: await self._drafter(rows, routes.ships[route]) for route, rows in step.rows.items()}
        writer = _CommandWriter(step, routes, drafters, await self._message_plans([message for _, message in messages]))
        writer.write()
        async with self._database.transaction() as session:
            if not await downlink_queries.move_cursor(session, step.before.moves, step.cursor.model_dump(mode="json")):
                return False
            parts = await _save_emission(session, step, routes, writer.emission)
            await unread_messages.forget(session, messages)
            await record_target_edits(session, self._plans, step.scan.other_writes)
            if step.route_change:
                await update_rules(session, self._plans, step.route_change)
            if step.gap:
                # The gap may have swallowed the marker at which rules were to switch.
                await unstage(session)
                await recovery_queries.restore_seen(session, step.cursor.seq)
                await healing.after_shore_gap(session, step.gap.reason, step.gap.restored)
        step.cursor.moves += 1
        for part in parts if is_tracing() else ():
            trace_intake(TracedBatch(SHORE, SHORE_EPOCH, part[0].change.seq, len(part)), part[0].change.committed_ms)
        return True

    async def _drafter(self, rows: DecodedRows, ships: FilterGroups) -> "_CommandDrafter":
        """Reads what PostgreSQL knows about one route's rows."""
        rule, copies = rows.mapper.plan.rule, StaleCopies()
        identities = list(set(rows.identities.values())) if rule.two_way else []
        async with self._database.session() as session:
            state = await downlink_queries.rule_intake_state(session, rule.name, identities)
            if state.has_stale:
                keys = {rows.mapper.key(row) for images in rows.images for row in images if row}
                copies = await emission.stale_copies(session, rule.name, keys)
        return _CommandDrafter(rows, ships, copies, set(state.loading_nodes), state.open_conflicts)

    async def _message_plans(self, messages: Sequence[Change]) -> _MessagePlans:
        """Verdicts need identities because, to its ship, a verdict is the shore's own write."""
        if not messages:
            return {}
        async with self._database.session() as session:
            plans = await self._plans.get(session, {message.assignment for message in messages})
        keys: defaultdict[int, list[Row]] = defaultdict(list)
        for verdict in (message for message in messages if message.operation == Operation.VERDICT):
            keys[verdict.assignment].append(verdict.key)
        async with self._pool.connection() as mysql:
            return {
                assignment: (plan, await identify(mysql, plan, keys[assignment]) if plan.rule.two_way else {})
                for assignment, plan in plans.items()
            }

    async def _check_before_gap(self, cursor: Cursor, cause: HawserError) -> None:
        async with self._database.session() as session, self._pool.connection() as mysql:
            await restore_recovery.check_ledger(session, mysql)

    async def _recover_messages(self, gap: Gap) -> list[CapturedMessage]:
        """Also advances a restored ledger past the changes that have their results."""
        async with self._database.session() as session, self._pool.connection() as mysql:
            await restore_recovery.advance_ledgers(session, mysql)
            lost = await unread_messages.committed(session, gap.offsets)
        return [CapturedMessage(message, stream.origin, stream.epoch) for message, stream in lost]


class _CommandDrafter:
    """Goes through one route's decoded rows, and drafts each for the groups of ships that need it."""

    def __init__(
        self,
        rows: DecodedRows,
        ships: FilterGroups,
        copies: StaleCopies,
        loading_nodes: Collection[str],
        conflicts: Iterable[tuple[bytes, str]],
    ) -> None:
        """`conflicts` has the identity and the ship of each open conflict over one of the rows."""
        self._mapper, self.identities = rows.mapper, rows.identities
        self._writes = zip(rows.events, rows.images, strict=True)
        self._groups_in = cache(partial(ships.groups_in, rows.mapper.chain))
        self._ships, self._select, self._loading = ships, ships.selector(rows.passing), ships.groups_of(loading_nodes)
        self._copies, self._stored_copies = copies, deepcopy(copies)
        self.nodes_in_conflict: defaultdict[bytes, set[str]] = defaultdict(set)
        for identity, node in conflicts:
            self.nodes_in_conflict[identity].add(node)

    def next_drafts(self) -> Iterable[tuple[RecipientGroup | None, ChangeDraft]]:
        """Moves to the next write, and returns each of its forms with the ships that get it."""
        event, self._write = next(self._writes)
        (before, after), mapper, ships = self._write, self._mapper, self._ships
        scopes = event.scopes.get(mapper.chain.name)
        if event.is_carried and not scopes:
            return ()
        if not (ships.can_read(before) and ships.can_read(after)):
            return [
                (None, ChangeDraft(operation_of(before, after), mapper.key(before or after or ()), fault=_UNREADABLE))
            ]
        was_in, is_in = self._select(before), self._select(after)
        if scopes:
            was_in, is_in = was_in & self._groups_in(scopes[0]), is_in & self._groups_in(scopes[1])
        drafts = fan_out(
            mapper, ships, self._write, was_in, is_in, self._copies, self._loading, event.committed_ms, event.is_carried
        )
        return ((group, draft._replace(leaving=None)) for group, draft in drafts) if event.is_deleted_later else drafts

    def replaced_rows(self, command: Command) -> Iterator[ReplacedRow]:
        """Yields the shore's rows that a command of the current write replaces.

        A row that leaves or enters a ship's filter is deleted or inserted there, but on the shore it is only updated.
        """
        plan, change, keys = command.plan, command.change, command.plan.keys(command.change)
        before = self._mapper.target_row(self._write[0])[0]
        is_delete = change.operation == Operation.DELETE
        after = self._mapper.target_row(self._write[1])[0] if is_delete else plan.result(change)
        for key in filter(self.identities.__contains__, keys):
            old, new = before if key == keys[0] else None, after if key == keys[-1] else None
            yield ReplacedRow(self.identities[key], command, old, plan.changed(old, new))

    def ships_in_conflict(self, origin: str) -> Iterator[tuple[bytes, Recipient]]:
        """Yields each ship but the origin that has a conflict over a row that the current write has changed."""
        if self._mapper.target_row(self._write[0]) != self._mapper.target_row(self._write[1]):
            for identity in dict.fromkeys(
                self.identities.get(self._mapper.key(row), b"") for row in self._write if row
            ):
                nodes = self.nodes_in_conflict.get(identity, set()) - {origin}
                yield from ((identity, ship) for ship in self._ships.members(nodes))

    def changed_copies(self) -> dict[tuple[str, Row], dict[str, bytes]]:
        """Returns this route's entries for `Emission.stale_copies`."""
        rule, stored = self._mapper.plan.rule.name, self._stored_copies
        return {(rule, key): digests for key, digests in self._copies.items() if digests != stored.get(key, {})}


class _CommandWriter(ChangeWriter):
    """Collects one step's commands, and all that goes with them, in an `Emission`."""

    _routes: ShoreRoutes

    def __init__(
        self, step: IntakeStep, routes: ShoreRoutes, drafters: Mapping[Route, _CommandDrafter], plans: _MessagePlans
    ) -> None:
        super().__init__(step, routes)
        self.emission, self._drafters, self._message_plans = Emission(), drafters, plans
        self._written_in_conflict: set[tuple[bytes, str]] = set()
        """The identity and the ship of each open conflict whose row this step has written so far."""

    def _draft(self, route: Route, write: CapturedWrite) -> Iterator[RoutedDraft]:
        for recipients, draft in self._drafters[route].next_drafts():
            if recipients and not recipients.reaches_beyond(write.origin or SHORE):
                continue
            if recipients and draft.fault == OUTSIDE_WINDOW:
                self.emission.outside.append((recipients, row_bytes(draft.values)))
            else:
                yield route, recipients, draft

    def _add_change(
        self, change: Change, route: Route, recipients: RecipientGroup | None, write: CapturedWrite
    ) -> None:
        if recipients is None:
            (self.emission.kept if change.fault == KEY_ONLY else self.emission.rejections).append((route.plan, change))
            return
        drafter = self._drafters[route]
        command = self._add_command(change, route.plan, recipients, write.origin or SHORE, drafter.identities)
        self.emission.key_writes += [(each, command) for each in self._key_writes(change, route, write)]
        if route.plan.rule.two_way and not change.fault:
            self.emission.replaced += drafter.replaced_rows(command)

    def _add_write(self, write: CapturedWrite) -> list[RoutedDraft]:
        drafts = super()._add_write(write)
        for route in self._routes.by_table[write.event.table]:
            if route.decoder and not write.event.partial and self._drafters[route].nodes_in_conflict:
                self._record_write_in_conflict(
                    route, write, [group for own, group, _ in drafts if own is route and group]
                )
        return drafts

    def _record_write_in_conflict(self, route: Route, write: CapturedWrite, recipients: list[RecipientGroup]) -> None:
        """Notes a write to a row that is in open conflicts. `recipients` are the ships that get a command for it."""
        origin, committed_ms = write.origin or SHORE, write.event.committed_ms
        for identity, ship in self._drafters[route].ships_in_conflict(origin):
            self._written_in_conflict.add((identity, ship.node))
            if not any(ship in group.members for group in recipients):
                # The row has left that ship's scope. Its conflict must show the write, and its verdict respect it.
                self.emission.without_command.append(alone := RecipientGroup(route.rule, [ship]))
                self.emission.own_writes[identity, alone.id, origin] = self._numbering.next_seq(), committed_ms

    def _add_message(self, captured: CapturedMessage) -> None:
        message, node, epoch = captured
        if message.assignment not in self._message_plans:
            return
        plan, identities = self._message_plans[message.assignment]
        if message.operation == Operation.PROGRESS:
            point = SeenPoint(node, epoch, plan.rule.name, self._numbering.seq)
            self.emission.seen[point] = control.read(control.ProgressMessage, message).seq
        elif message.operation == Operation.COMPARISON:
            self.emission.comparisons.append((node, control.read(control.SnapshotPayload, message)))
        else:
            if _is_verdict_for_no_row(message) and (identities.get(message.key), node) in self._written_in_conflict:
                message = message._replace(baseline=DISPUTED)
            recipients = RecipientGroup(plan.rule.name, [Recipient(node, message.assignment)])
            self._add_command(message._replace(seq=self._numbering.next_seq()), plan, recipients, SHORE, identities)

    def _finish(self) -> None:
        for reply in self._step.replies:
            if node := self._routes.nodes.get(reply.request.assignment):
                recipients = RecipientGroup(reply.plan.rule.name, [Recipient(node, reply.request.assignment)])
                for change in reply.changes(self._numbering, self._cursor):
                    self._add_command(change, reply.plan, recipients, SHORE, {})
                self._numbering.advance_boundary(transaction_ends=True)
            if reply.resumes and self._routes.is_blocked(reply.plan):
                self._cursor.rules_generation += 1
        for drafter in self._drafters.values():
            self.emission.stale_copies |= drafter.changed_copies()

    def _add_command(
        self, change: Change, plan: Plan, recipients: RecipientGroup, origin: str, identities: Mapping[Row, bytes]
    ) -> Command:
        command = Command(change, plan, recipients, origin, self._numbering.boundary, size_bytes(change))
        self.emission.commands.append(command)
        self._numbering.open_bytes += command.size_bytes
        if identities and (plan.rule.two_way or change.operation == Operation.DELETE):
            for key in filter(identities.__contains__, plan.keys(change)):
                self.emission.own_writes[identities[key], recipients.id, origin] = change.seq, change.committed_ms
        return command


async def _save_emission(
    session: Session, step: IntakeStep, routes: ShoreRoutes, made: Emission
) -> list[list[Command]]:
    """Takes the nodes' locks that the step needs, and stores what it has made. Returns the stored parts of pages."""
    if step.route_change or made.kept:
        await rule_queries.lock_nodes(session, None)
    await _start_catch_ups(session, step, routes)
    # The replies and the comparisons advance the snapshots of these nodes.
    nodes = [routes.nodes.get(reply.request.assignment) for reply in step.replies]
    if nodes or made.comparisons:
        await node_queries.lock_named_nodes(
            session, list({*filter(None, nodes), *(node for node, _ in made.comparisons)})
        )
    for node, reply in zip(nodes, step.replies, strict=True):
        await chunk_requests.mark_read(session, node, reply.request.number)
        if node and reply.resumes:
            await blocking.resume_shore(session, node, reply.plan.rule.name)
    await _void_overtaken_verdicts(session, made.commands)
    return await emission.save(session, made, step.before, step.cursor, int(time.time() * 1000))


async def _start_catch_ups(session: Session, step: IntakeStep, routes: ShoreRoutes) -> None:
    """Starts a catch-up for each rule with a row that was logged in part, as if it had been blocked for that moment."""
    events = [item.event for item in step.scan.items if isinstance(item, CapturedWrite) and item.event.partial]
    for table in sorted({event.table for event in events}):
        has_unknown_move = any(event.is_carried and event.table == table for event in events)
        for route in routes.by_table[table]:
            for ship in routes.ships[route].all_members if route.decoder else ():
                await blocking.ensure_catch_up_pass(session, ship.node, route.rule, "shore", ship.assignment)
            for node in routes.nodes_of[route.rule] if has_unknown_move else ():
                await blocking.heal_unknown_move(session, node, route.rule, "shore")


def _is_verdict_for_no_row(message: Change) -> bool:
    """Returns whether the message is a verdict that the row must not exist.

    MySQL cannot lock a missing row, so an insert of its key can commit just before such a verdict does. The ship then
    gets the insert first, and the verdict would delete the new row. Only the binlog's order shows this. Intake gives
    that verdict a baseline which no row has, so that it expires on the ship.
    """
    return message.operation == Operation.VERDICT and not message.values


async def _void_overtaken_verdicts(session: Session, commands: list[Command]) -> None:
    """Voids the verdicts for no row whose key an earlier step has written. The writer checks this step's writes."""
    index_by_conflict = {
        control.read(control.VerdictMessage, command.change).conflict: index
        for index, command in enumerate(commands)
        if _is_verdict_for_no_row(command.change)
    }
    for conflict in (
        await downlink_queries.written_since_evidence(session, list(index_by_conflict)) if index_by_conflict else ()
    ):
        command = commands[index := index_by_conflict[conflict]]
        commands[index] = command._replace(change=command.change._replace(baseline=DISPUTED))
