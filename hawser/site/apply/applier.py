"""Applies a batch of one stream's changes in one target transaction, which also updates the stream's ledger row.

An attempt locks the ledger row, binds each change to its table, and applies the changes in sets (`write_sets`), or one
by one where a set does not work (`writes`). Chunks go to `comparing`. If a change must wait, the attempt is rolled
back, that change's rule is parked, and a new attempt applies the rest.
"""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from hawser.core.apply.cascades import is_unchecked
from hawser.core.apply.detector import ConflictDetector
from hawser.core.apply.replies import ApplyNote, replies
from hawser.core.apply.streams import (
    MAIN_STREAM,
    PARKED_PREFIX,
    STILL_PARKED,
    VERDICT_PREFIX,
    ApplyBatch,
    ApplyOutcome,
    OldestParked,
    ParkedRule,
    with_key,
)
from hawser.core.base.errors import HawserError, RowFaultError, UnfitTableError
from hawser.core.messages import chunks, control
from hawser.core.rows.changes import BEFORE_PARENT, KEY_ONLY, SUPERSEDED, ApplyStatus, Change, Operation
from hawser.core.rows.leaving import WITHOUT_PARENT
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.site.apply.comparing import ChunkComparer
from hawser.site.apply.intake_check import IntakeCheck
from hawser.site.apply.missing_parents import outside_parents
from hawser.site.apply.ordering import MustWaitError, OrderGuard
from hawser.site.apply.peer_state import PeerState, PeerStateCache
from hawser.site.apply.references import RuleKey
from hawser.site.apply.relations import RelationGuard
from hawser.site.apply.releasing import Releaser
from hawser.site.apply.renumbering import apply_with_renumbering
from hawser.site.apply.write_sets import UnsuitableSetError, WriteSet
from hawser.site.apply.writes import BoundChange
from hawser.site.mysql.connection import MySQL, MySQLError
from hawser.site.mysql.ledger import Ledger, StreamLedger
from hawser.site.mysql.shapes import CachedShape, ReadRenames, TableBinder
from hawser.site.mysql.source import SourceTable
from hawser.site.mysql.statements import TargetTable

_SET_SIZE = 1000


class Applier:
    """Applies a peer's changes on one end. Between transactions it keeps only a cache of table shapes, and a timer."""

    def __init__(self, end: End, renames: ReadRenames) -> None:
        self._end: End = end
        self._renames = renames
        self._shapes: dict[TableName, CachedShape] = {}
        self._intake_check = IntakeCheck(end)

    def shapes(self, mysql: MySQL) -> TableBinder:
        return TableBinder(mysql, self._end, self._shapes, self._renames)

    async def apply(
        self, mysql: MySQL, batch: ApplyBatch, peer_state: PeerState, ledger: Ledger | None = None
    ) -> ApplyOutcome:
        """Applies a batch, and returns the outcome.

        The ledger is by default the stream's own row. If it is not at the batch's `after_offset`, nothing is applied,
        and its last outcome is returned.

        A rule is parked if it has parked changes already, or if it meets a failure that can be cured. The main stream
        goes on past a parked change, and any other stream stops there.
        """
        stream, ledger = batch.stream, ledger or StreamLedger(batch.stream)
        parked = {item.rule: STILL_PARKED for item in batch.parked} if stream.name == MAIN_STREAM else {}
        rechecked: set[RuleKey] = set()
        await self._intake_check.before(batch, peer_state)
        while True:
            last = await ledger.lock(mysql)
            if last.offset != batch.after_offset:
                await mysql.rows("ROLLBACK")
                return last
            attempt = _Attempt(mysql, self.shapes(mysql), batch, peer_state, parked, batch.parked, rechecked)
            try:
                if not await attempt.run():
                    await mysql.rows("ROLLBACK")
                    continue
            except MustWaitError as error:
                await mysql.rows("ROLLBACK")
                parked[error.rule] = error.parked
                continue
            stops = [rule.seq - 1 for rule in parked.values() if stream.name != MAIN_STREAM]
            exceptions = {seq: (int(note.status), note.reason) for seq, note in attempt.notes.items()}
            outcome = ApplyOutcome(min(stops, default=batch.last_offset), int(time.time() * 1000), exceptions, parked)
            if outcome.offset > last.offset:
                messages = list(replies(self._end, batch.plans, attempt.changes, attempt.notes, outcome.applied_ms))
                await peer_state.keep_messages(batch, outcome.offset, messages)
                await ledger.commit(mysql, outcome, messages)
            else:
                await mysql.rows("ROLLBACK")
            return outcome


def _must_wait_for_intake(bound: BoundChange, peer: PeerStateCache) -> bool:
    """Returns whether the row's digest alone could miss a write of this end that the capture has not reported yet."""
    plan, operation = bound.target.plan, bound.change.operation
    if not plan.rule.two_way or operation == Operation.CHUNK:
        return False
    if operation == Operation.VERDICT:
        return True
    tolerance = peer.tolerance(plan)
    return tolerance is not None and (tolerance.receives or bool(tolerance.added))


@dataclass
class _Attempt:
    """One attempt at a transaction. If it fails, all that it has recorded is dropped with it."""

    mysql: MySQL
    shapes: TableBinder
    batch: ApplyBatch
    peer_state: PeerState
    parked: Mapping[str, ParkedRule]
    oldest_parked: Sequence[OldestParked]
    rechecked: set[RuleKey]
    """The children whose newly inserted parents have ended an earlier attempt. No child ends more than one."""
    changes: list[Change] = field(default_factory=list)
    """The changes of the batch that are not parked."""
    notes: dict[int, ApplyNote] = field(default_factory=dict)
    """What became of each change, by seq. A row change that was simply applied has no entry."""
    _detectors: dict[int, ConflictDetector] = field(default_factory=dict)
    _superseded: set[int] = field(default_factory=set)
    """The assignments that no longer suit their table, and that a later version has replaced."""

    async def run(self) -> bool:
        """Applies the changes. Returns False if a concurrent write or a gap makes another attempt necessary."""
        bound_changes = await self._bind_changes()
        row_changes = [(target.plan, change) for target, change in bound_changes if change.operation != Operation.CHUNK]
        loads = await self.peer_state.running_loads() if bound_changes else ()
        peer = PeerStateCache(self.mysql, self.peer_state, self.shapes.end, loads, row_changes)
        await self._lock_first_parked_row(bound_changes)
        awaiting_intake = [bound for bound in bound_changes if _must_wait_for_intake(bound, peer)]
        all_locked = await self._lock_all(awaiting_intake)
        await self._refresh_peer_state(awaiting_intake, peer)
        if awaiting_intake and loads and await self.peer_state.running_loads() != loads:
            # Intake may have caught up by skipping a gap.
            return False
        await self._prepare_relations(bound_changes)
        await self._apply_and_release(bound_changes, peer)
        written = self._checked_writes(bound_changes)
        if children := self._relations.children_of_unchecked_parents(written) - self.rechecked:
            self.rechecked.update(children)
            return False
        return all_locked or await self._are_still_uncontested(awaiting_intake, peer)

    async def _bind_changes(self) -> list[BoundChange]:
        """Validates the changes, and answers those that only read a source. Returns those that go to a target."""
        bound_changes, reads = [], {}
        for change in self._select_unparked():
            try:
                if isinstance(table := await self._admit(change), TargetTable):
                    bound_changes.append(BoundChange(table, change))
                elif table:
                    # Of several fetches of one row, the last answers all.
                    reads[change.assignment, change.key] = table, change
            except RowFaultError as fault:
                self.notes[change.seq] = ApplyNote(ApplyStatus.REJECTED, str(fault))
            except HawserError as error:
                raise self._parking_error(change, error) from None
        for source, change in reads.values():
            await self._read_source(source, change)
        return bound_changes

    async def _lock_first_parked_row(self, bound_changes: Sequence[BoundChange]) -> None:
        """Locks a parked stream's first row before any other.

        Another session may still hold that row, and the applier must not hold other rows while it waits.
        """
        if self.batch.stream.name.startswith(PARKED_PREFIX) and bound_changes:
            target, change = bound_changes[0]
            if change.operation != Operation.CHUNK:
                await self._lock(target, [change])

    async def _apply_all(self, bound_changes: Sequence[BoundChange], peer: PeerStateCache) -> None:
        for is_chunk, run in groupby(bound_changes, lambda bound: bound.change.operation == Operation.CHUNK):
            if is_chunk:
                for bound in run:
                    self.notes[bound.change.seq] = await self._compare(bound, peer)
            else:
                for group in self._split_into_sets(run):
                    await self._apply_group(group, peer)

    async def _apply_and_release(self, bound_changes: Sequence[BoundChange], peer: PeerStateCache) -> None:
        """Applies the changes. A ship also deletes the rows that it has retained, and that nothing refers to now."""
        store = self.peer_state.retained_rows
        releaser = store and Releaser(self.shapes, store, await self.peer_state.running_plans())
        if releaser:
            await releaser.before(bound_changes)
        await self._apply_all(bound_changes, peer)
        if releaser and (retention := self._relations.retention):
            retention.note_returns((target.plan, change) for target, change in bound_changes)
            await releaser.after(bound_changes, self.notes)

    async def _are_still_uncontested(self, bound_changes: Sequence[BoundChange], peer: PeerStateCache) -> bool:
        """Returns whether the changes that were uncontested still are, now that all their rows are locked.

        A missing row had no lock until its insert, so the application may have inserted and deleted it meanwhile.
        """
        uncontested = [bound for bound in bound_changes if not peer.contested(bound.target.plan, bound.change)]
        await self._refresh_peer_state(uncontested, peer)
        return not any(peer.contested(target.plan, change) for target, change in uncontested)

    def _checked_writes(self, bound_changes: Sequence[BoundChange]) -> Iterator[RuleKey]:
        """Yields the keys of the changes that were applied with foreign key checks on."""
        for target, change in bound_changes:
            note = self.notes.get(change.seq)
            if not note or (note.status == ApplyStatus.APPLIED and not note.reason):
                yield from ((target.plan.rule.name, key) for key in target.plan.keys(change))

    @cached_property
    def _relations(self) -> RelationGuard:
        return RelationGuard(self.shapes, self.peer_state, self.batch.automatic_verdict)

    @cached_property
    def _order(self) -> OrderGuard:
        return OrderGuard(self.batch, self.oldest_parked, self.changes)

    async def _prepare_relations(self, bound_changes: Sequence[BoundChange]) -> None:
        """Does the checks of related rows that concern the whole batch, before any change is written."""
        notes = self.notes
        deferred = (
            change
            for change in self.changes
            if change.seq in notes and notes[change.seq].reason in (KEY_ONLY, SUPERSEDED)
        )
        for assignment, changes in groupby(deferred, lambda change: change.assignment):
            await self._relations.record_deferred_inserts(self._detectors[assignment], changes)
        try:
            await self._order.check_parents(bound_changes, self._relations)
        except (HawserError, RowFaultError) as error:
            child = next(change for target, change in bound_changes if target.table.parents)
            raise self._parking_error(child, error if isinstance(error, HawserError) else HawserError(error)) from None
        await self._prepare_cascades(bound_changes)

    async def _prepare_cascades(self, bound_changes: Sequence[BoundChange]) -> None:
        """Locks the descendants of all deletes at once, to save time. A failure here recurs at its own change."""
        deletes: defaultdict[TargetTable, list[Row]] = defaultdict(list)
        for target, change in bound_changes:
            if change.operation == Operation.DELETE and target.table.cascades_to:
                deletes[target].append(change.key)
        try:
            if sum(map(len, deletes.values())) > 1:
                written = {(target.plan.rule.name, change.key) for target, change in bound_changes}
                await self._relations.lock_descendants(deletes, written)
        except (RowFaultError, HawserError) as error:
            if isinstance(error, MySQLError) and error.is_transient:
                raise

    def _select_unparked(self) -> list[Change]:
        """Collects and returns the changes that are not parked, and notes the oldest of each parked rule."""
        oldest = {item.rule: item for item in self.oldest_parked}
        for change in self.batch.changes:
            rule = self.batch.plans[change.assignment].rule
            if rule.name not in self.parked or change.seq < self.parked[rule.name].seq:
                self.changes.append(change)
            elif rule.name not in oldest:
                oldest[rule.name] = OldestParked(rule.name, rule.table_on(self.shapes.end), change.seq)
        self.oldest_parked = list(oldest.values())
        return self.changes

    async def _admit(self, change: Change) -> TargetTable | SourceTable | None:
        """Validates a change and returns its bound table, or None for a message that the shore only records."""
        plan, stream = self.batch.plans[change.assignment], self.batch.stream
        if change.assignment not in self._detectors:
            self.peer_state.require_ready(plan)
            self._detectors[change.assignment] = ConflictDetector(plan, self.shapes.end)
        if not stream.name.startswith(VERDICT_PREFIX):
            self._detectors[change.assignment].validate(change)
        if change.operation == Operation.VERDICT and control.read(control.VerdictMessage, change).epoch != stream.epoch:
            raise RowFaultError("the verdict is from before the ship's state was rebuilt")
        if change.assignment in self._superseded and not control.is_control_message(change):
            raise RowFaultError(SUPERSEDED)
        needs_no_table = change.operation >= Operation.ANSWER and change.operation != Operation.CHUNK
        try:
            return None if needs_no_table else await self.shapes.bind(plan)
        except UnfitTableError:
            if not await self._is_superseded(plan):
                raise
        raise RowFaultError(SUPERSEDED)

    async def _is_superseded(self, plan: Plan) -> bool:
        """Returns whether a later version of the rule runs on the same table. Raises if that version is unfit too.

        The table may never suit the plan's own version again, so its changes must not wait for that.
        """
        if plan.assignment.id not in self._superseded:
            same = (plan.rule.name, plan.rule.table, plan.rule.direction)
            later = [
                other
                for other in await self.peer_state.running_plans()
                if other.assignment.id > plan.assignment.id
                and (other.rule.name, other.rule.table, other.rule.direction) == same
            ]
            if not later:
                return False
            await self.shapes.bind(later[0])
            self._superseded.add(plan.assignment.id)
        return True

    async def _read_source(self, source: SourceTable, change: Change) -> None:
        """Reads a one-way rule's source, which is never written, to answer a fetch or check a verdict's baseline."""
        try:
            row, fault = await source.read(self.mysql, change.key)
        except HawserError as error:
            row, fault = None, self._row_fault_or_raise(change, error)
        if change.operation == Operation.FETCH:
            self.notes[change.seq] = ApplyNote(ApplyStatus.APPLIED, fault or "", rows=[(change.key, row)])
        else:
            fresh = not fault and self.batch.plans[change.assignment].baseline(row) == change.baseline
            self.notes[change.seq] = ApplyNote(ApplyStatus.APPLIED if fresh else ApplyStatus.EXPIRED)

    async def _compare(self, bound: BoundChange, peer: PeerStateCache) -> ApplyNote:
        target, change = bound
        self._order.check_parked(bound, (target.table.name, *target.table.related))
        self._order.check_overtaken(bound, (target.table.name, *target.table.parents))
        try:
            chunk = chunks.unpack(chunks.Chunk, control.read(control.SnapshotPayload, change).packed)
            comparison = await ChunkComparer(self.shapes, target, chunk, change.seen, peer).compare()
            return ApplyNote(ApplyStatus.APPLIED, comparison=comparison)
        except RowFaultError as fault:
            return ApplyNote(ApplyStatus.REJECTED, str(fault))
        except HawserError as error:
            return ApplyNote(ApplyStatus.REJECTED, self._row_fault_or_raise(change, error))

    async def _refresh_peer_state(self, bound_changes: Sequence[BoundChange], peer: PeerStateCache) -> None:
        """Waits for intake if any change is given, and then reads the peer state.

        The caller has locked the rows of those changes, so no write to them can be unknown afterwards.
        """
        try:
            if bound_changes:
                await self.peer_state.wait_for_intake()
        except HawserError as error:
            raise self._parking_error(bound_changes[0].change, error) from None
        await peer.refresh()

    async def _lock_all(self, bound_changes: Sequence[BoundChange]) -> bool:
        """Locks the rows of the changes. Returns whether every change has a row."""
        have_rows = []
        for target, run in groupby(bound_changes, lambda bound: bound.target):
            changes = [bound.change for bound in run]
            for start in range(0, len(changes), _SET_SIZE):
                have_rows.append(await self._lock(target, changes[start : start + _SET_SIZE]))
        return all(have_rows)

    async def _lock(self, target: TargetTable, changes: Sequence[Change]) -> bool:
        """Locks the rows of one table's changes. Returns whether every change has a row: a faulty key has none."""
        keys = list(dict.fromkeys(change.key for change in changes))
        try:
            return len(await target.lock(self.mysql, keys)) == len(keys)
        except (RowFaultError, HawserError) as error:
            has_several = len(changes) > 1
            concerns_one_row = isinstance(error, MySQLError) and (
                error.row_fault or (error.is_lock_wait and has_several)
            )
            if isinstance(error, HawserError) and not concerns_one_row:
                raise self._parking_error(changes[0], error) from None
            if has_several:
                # Locking the rows one by one shows which is the cause.
                for change in changes:
                    await self._lock(target, [change])
            return False

    def _split_into_sets(self, bound_changes: Iterable[BoundChange]) -> Iterator[list[BoundChange]]:
        """Checks the order of the changes, and groups them into sets whose rows can be read ahead together.

        A set ends where a row that was read ahead could have been changed by a cascade, a trigger or another rule
        version. It also ends when it is full, and where the foreign key checks switch.
        """
        group: list[BoundChange] = []
        cascaded: set[TableName] = set()
        writers: dict[TableName, TargetTable] = {}
        for bound in bound_changes:
            table = bound.target.table
            self._order.check(bound)
            previous = group[-1].target.table if group else table
            if (
                len(group) == _SET_SIZE
                or table.name in cascaded
                or (group and is_unchecked(group[-1].change) != is_unchecked(bound.change))
                or (previous.triggers and previous.name != table.name)
                or writers.get(table.name, bound.target) is not bound.target
            ):
                yield group
                group, cascaded, writers = [], set(), {}
            if bound.target.touches_children(bound.change):
                cascaded.update(table.cascades_to)
            writers[table.name] = bound.target
            group.append(bound)
        if group:
            yield group

    async def _apply_group(self, group: Sequence[BoundChange], peer: PeerStateCache) -> None:
        """Applies changes as one set if that works, and otherwise one by one in source order."""
        if len(group) > 1:
            await self.mysql.rows("SAVEPOINT hawser_set")
            try:
                self.notes.update(await WriteSet(self.mysql, group, peer, self._relations).apply())
                return
            except (UnsuitableSetError, RowFaultError, HawserError) as error:
                if isinstance(error, MySQLError) and error.is_transient:
                    raise
                await self.mysql.rows("ROLLBACK TO hawser_set")
        for bound in group:
            target, change = bound
            note = await self._apply_one(bound, peer)
            await self._relations.record_status(target, change, note.status)
            if note.status != ApplyStatus.APPLIED or note.reason or note.fetch or control.is_control_message(change):
                # Only a ship sends its rows as evidence.
                self.notes[change.seq] = note if self.shapes.end == "ship" else note._replace(rows=())

    async def _apply_one(self, bound: BoundChange, peer: PeerStateCache) -> ApplyNote:
        """Applies one change. If it fails and an earlier change of a related rule is outstanding, it waits instead."""
        try:
            note = await apply_with_renumbering(self.shapes, self.batch.stream, bound, peer, self._relations)
        except RowFaultError as fault:
            note = ApplyNote(ApplyStatus.REJECTED, str(fault))
        except HawserError as error:
            return ApplyNote(ApplyStatus.REJECTED, self._row_fault_or_raise(bound.change, error))
        lacks_parent = note.reason == WITHOUT_PARENT
        if lacks_parent or note.status not in (ApplyStatus.APPLIED, ApplyStatus.ALREADY):
            self._order.check_parked(bound, bound.target.table.related)
        if lacks_parent or note.status == ApplyStatus.UNLINKED:
            self._order.check_overtaken(bound, bound.target.table.related)
        if note.reason in (WITHOUT_PARENT, BEFORE_PARENT) and self.shapes.end == "ship":
            key, running = bound.target.plan.keys(bound.change)[-1], await self.peer_state.running_plans()
            return note._replace(outside_parents=await outside_parents(self.shapes, bound.target, key, running))
        return note

    def _row_fault_or_raise(self, change: Change, error: HawserError) -> str:
        """Returns why MySQL has refused a change's row. Raises the parking error if the cause is not in the row."""
        if isinstance(error, MySQLError) and error.row_fault:
            return error.row_fault
        raise self._parking_error(change, error) from None

    def _parking_error(self, change: Change, error: HawserError) -> Exception:
        """Returns the error that parks a change's rule. A transient MySQL error is returned as it is."""
        if isinstance(error, MySQLError) and error.is_transient:
            return error
        plan, reason = self.batch.plans[change.assignment], str(error)
        if isinstance(error, MySQLError) and error.is_lock_wait and change.key:
            where = f"{plan.rule.table_on(self.shapes.end)} on the {self.shapes.end}"
            reason = with_key(
                f"Another session holds a lock that a change to {where} needs", plan.display_key(change.key)
            )
        return MustWaitError(plan.rule.name, ParkedRule(change.seq, reason))
