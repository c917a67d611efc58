"""The ship's part of intake: turns its own writes into changes in the outbox. See hawser/site/capture/intake.py."""

from collections.abc import Sequence

import msgpack

from hawser.core.apply import cascades
from hawser.core.apply.detector import OUT_OF_SCOPE
from hawser.core.apply.renumbering import as_renumbered, vacates_key
from hawser.core.apply.streams import Stream
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.capture.recipients import RecipientGroup
from hawser.core.messages import control
from hawser.core.messages.control import NoticeKind, NoticeMessage
from hawser.core.rows.changes import KEY_ONLY, OUTSIDE_WINDOW, SHORE, Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import selects
from hawser.core.rules.plan import Plan
from hawser.site.capture.gaps import Gap
from hawser.site.capture.intake import ChangeWriter, Intake, IntakeStep, RoutedDraft
from hawser.site.capture.routes import Route
from hawser.site.capture.scan import CapturedMessage, CapturedWrite
from hawser.site.capture.scanner import OpenQueue, learn_name_folding
from hawser.site.capture.watermarks import ChunkReply, WatermarkReader
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.ledger import advance_ledger, read_offsets
from hawser.site.mysql.markers import record_restore
from ship_agent.storage import plans, queries, unread_messages
from ship_agent.storage.outbox import OutboxWriter
from ship_agent.storage.records import ActiveRules, Credentials, Inbox, LatestOffer, ShipSnapshots, StagedRules
from ship_agent.storage.retained_rows import StoredRetainedRows
from ship_agent.storage.state import ShipState
from ship_agent.sync.routes import ShipRoutes, end_halt, update_rules


class ShipIntake(Intake[ShipRoutes]):
    """Commits each step to the ship's SQLite."""

    def __init__(self, state: ShipState, pool: MySQLPool, watermarks: WatermarkReader, open_queue: OpenQueue) -> None:
        super().__init__(pool, watermarks, open_queue)
        self._state = state

    async def _load_routes(self, cursor: Cursor) -> ShipRoutes:
        # The state names each rule's table as the server does, so it must first know whether that folds names.
        if await learn_name_folding(self._pool, cursor):
            self._state.put(cursor)
            plans.clear_cache()
        return ShipRoutes(self._state)

    async def _commit(self, step: IntakeStep, routes: ShipRoutes) -> bool:
        routes.key_share = self._state.get(LatestOffer).key_share
        with self._state.transaction():
            if step.gap:
                # The gap may have swallowed the marker at which rules were to switch.
                self._state.put(StagedRules())
            _ShipChangeWriter(self._state, step, routes).write()
            routes.record_target_edits(step.scan.other_writes)
            self._state.put(step.cursor)
        return True

    async def _check_before_gap(self, cursor: Cursor, cause: HawserError) -> None:
        """Also advances a restored ledger past the commands that have been answered."""
        if cursor.restart is None:
            # Release 0.1.0 kept no copy of the answers that the gap has swallowed.
            raise cause
        epoch, streams = self._state.get(Credentials).epoch, self._state.get(Inbox).streams
        async with self._pool.connection() as mysql:
            offsets = await read_offsets(mysql)
            for name, progress in streams.items():
                if offsets.get(stream := Stream(SHORE, epoch, name), 0) < progress.settled:
                    await record_restore(mysql)
                    await advance_ledger(mysql, stream, progress.settled)

    async def _recover_messages(self, gap: Gap) -> list[CapturedMessage]:
        return unread_messages.committed(self._state, gap.offsets)


class _ShipChangeWriter(ChangeWriter):
    """Writes one step's changes to the outbox, inside the step's transaction."""

    def __init__(self, state: ShipState, step: IntakeStep, routes: ShipRoutes) -> None:
        super().__init__(step, routes)
        self._state, self._epoch, self._related_rules = state, state.get(Credentials).epoch, routes.related_rules
        start = step.cursor if step.gap else step.before
        self._outbox = OutboxWriter(state, start.offset or 0, start.read_bytes)
        self._retained = StoredRetainedRows(state)
        self._images = {route: enumerate(rows.images) for route, rows in step.rows.items()}
        self._loading_rules = {load.rule for load in state.get(ShipSnapshots).loading if not load.behind}
        self._stale_rules = {route.rule for route in step.rows if queries.has_stale_rows(state, route.rule)}
        """The rules of which the shore may have a stale copy of a row. Only their keys are looked up."""

    def _draft(self, route: Route, write: CapturedWrite) -> Sequence[RoutedDraft]:
        rule, rows = route.rule, self._step.rows[route]
        (index, (before, after)), mapper, passing = next(self._images[route]), rows.mapper, rows.passing
        if (selected := rows.selected(index)) is None:
            return ()

        def pop_stale(key: Row) -> bytes | None:
            return (
                queries.pop_stale_baseline(self._state, rule, msgpack.packb(key)) if rule in self._stale_rules else None
            )

        was_in, is_in = selected
        is_foreign = not is_in and after is not None and not selects(mapper.owner_filter, after, passing)
        refusal = OUT_OF_SCOPE if is_foreign and not self._any_rule_selects(write, index) else ""
        if refusal and before and not was_in and self._retained.digests(rule, mapper.key(before)) is not None:
            # The edit of a retained row is honest work, so the shore makes a conflict of it.
            was_in, is_in, refusal = True, True, ""
        is_loading, committed_ms = rule in self._loading_rules, write.event.committed_ms
        draft, stale = mapper.draft(before, after, was_in, is_in, pop_stale, refusal, is_loading, committed_ms)
        if stale:
            self._stale_rules.add(rule)
            queries.put_stale_baseline(self._state, rule, msgpack.packb(stale.key), stale.baseline)
        if draft and draft.fault == OUTSIDE_WINDOW:
            self._outbox.count_outside(rule, draft.values)
            return ()
        return [(route, None, draft)] if draft else ()

    def _any_rule_selects(self, write: CapturedWrite, index: int) -> bool:
        """Returns whether any rule selects the row that the write leaves. `index` is its place in the decoded rows."""
        decoded = filter(None, map(self._step.rows.get, self._routes.by_table[write.event.table]))
        return any(selects(rows.mapper.filter, rows.images[index][1], rows.passing) for rows in decoded)

    def _add_change(
        self, change: Change, route: Route, recipients: RecipientGroup | None, write: CapturedWrite
    ) -> None:
        change = self._with_seen(route.plan, change)
        change = as_renumbered(change) if write.renumbers else change
        self._numbering.open_bytes += self._outbox.add(change, self._numbering.boundary)
        # A key that the ship's record has left is the shore's from now on.
        if change.fault != KEY_ONLY and not vacates_key(change) and (identities := self._step.rows[route].identities):
            for key in filter(identities.__contains__, route.plan.keys(change)):
                queries.put_own_write(self._state, identities[key], route.rule, change.seq)
            for identity, seq, frees, digest, moved, statement in self._key_writes(change, route, write):
                if frees:
                    queries.free_key(self._state, identity, digest, moved, statement, route.rule)
                else:
                    queries.take_freed_key(self._state, digest, moved, statement, seq, identity)

    def _with_seen(self, plan: Plan, change: Change) -> Change:
        """Adds the `seen` of the rules that have the row's parents, or that its delete could cascade into."""
        if not cascades.needs_related_seen(plan, change):
            return change
        related = self._related_rules(plan.assignment.id, change.operation)
        return cascades.with_seen_below(change, {rule: self._cursor.seen.get(rule, 0) for rule in related})

    def _add_message(self, captured: CapturedMessage) -> None:
        if captured.epoch != self._epoch:
            return
        message, numbering, seen = captured.message, self._numbering, self._cursor.seen
        numbering.open_bytes += self._outbox.add(message._replace(seq=numbering.next_seq()), numbering.boundary)
        unread_messages.delete_copies_through(self._state, message)
        if message.operation == Operation.PROGRESS and plans.plan(self._state, message.assignment).tracks_writes:
            progress = control.read(control.ProgressMessage, message)
            seen[progress.rule] = max(progress.seq, seen.get(progress.rule, 0))

    def _mark_barrier(self) -> None:
        self._cursor.barrier_seq, self._cursor.barrier_seqs = self._numbering.seq, self._outbox.unfinished_last_seqs()

    def _finish(self) -> None:
        notices = update_rules(self._state, self._step.route_change) if self._step.route_change else {}
        for assignment, notice in notices.items():
            self._add_notice(assignment, notice)
        active = self._state.get(ActiveRules).rules if self._step.replies else {}
        for reply in self._step.replies:
            queries.delete_chunk_request(self._state, reply.request.number)
            # If another version has taken over, the shore repeats its request under that version.
            if reply.request.assignment in active:
                self._add_reply(reply)
        if self._step.gap:
            self._report_gap(self._step.gap)
        self._outbox.flush(self._numbering.boundary)

    def _add_reply(self, reply: ChunkReply) -> None:
        if reply.resumes and end_halt(self._state, reply.request.assignment):
            self._cursor.rules_generation += 1
        for change in reply.changes(self._numbering, self._cursor):
            # A repair's delete says nothing of what the ship has seen of the rows that it could cascade into.
            is_delete = change.operation == Operation.DELETE
            self._outbox.add(change if is_delete else self._with_seen(reply.plan, change), self._numbering.boundary)
            self._numbering.advance_boundary(transaction_ends=control.is_control_message(change))
            if not control.is_control_message(change) and not change.fault:
                queries.pop_stale_baseline(self._state, reply.plan.rule.name, msgpack.packb(change.key))

    def _report_gap(self, gap: Gap) -> None:
        """Tells the shore of the gap in order among the changes, under each rule that may have been affected."""
        notice = NoticeMessage(int(NoticeKind.RESTORED if gap.restored else NoticeKind.GAP), gap.reason)
        rules = {
            assignment: plans.plan(self._state, assignment).rule for assignment in self._state.get(ActiveRules).rules
        }
        self._cursor.gap_seqs = {
            rule.name: self._add_notice(assignment, notice)
            for assignment, rule in rules.items()
            if rule.sent_by("ship") or gap.restored
        }

    def _add_notice(self, assignment: int, notice: NoticeMessage) -> int:
        """Adds a notice as a transaction of its own, and returns its seq."""
        message = control.control_message(assignment, Operation.NOTICE, (), notice)._replace(
            seq=self._numbering.next_seq(), position=self._cursor.position, committed_ms=self._cursor.committed_ms
        )
        self._outbox.add(message, self._numbering.boundary)
        self._numbering.advance_boundary(transaction_ends=True)
        return message.seq
