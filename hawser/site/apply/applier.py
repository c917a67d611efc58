"""Applies a stream's changes in one target transaction, with its ledger row."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

from hawser.core.apply.cascades import is_unchecked
from hawser.core.apply.detector import ConflictDetector
from hawser.core.apply.replies import Note, replies
from hawser.core.apply.streams import (
    MAIN,
    PARKED_PREFIX,
    VERDICT_PREFIX,
    ApplyBatch,
    Outcome,
    ParkedRule,
    Waiting,
    with_key,
)
from hawser.core.base.errors import HawserError, RowFaultError, UnfitTableError
from hawser.core.messages import chunks, control
from hawser.core.rows.changes import BEFORE_PARENT, KEPT, SUPERSEDED, ApplyStatus, Change, Operation
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.site.apply.comparing import Comparer
from hawser.site.apply.ordering import MustWaitError, Ordering
from hawser.site.apply.peer_state import PeerState, PeerStateCache
from hawser.site.apply.references import RuleKey
from hawser.site.apply.relations import Relations
from hawser.site.apply.write_sets import NotAsExpectedError, apply_set
from hawser.site.apply.writes import Work, apply_one
from hawser.site.mysql.connection import MySQL, MySQLError
from hawser.site.mysql.ledger import commit_ledger, lock_ledger
from hawser.site.mysql.shapes import ReadRenames, Shape, Shapes
from hawser.site.mysql.source import Source
from hawser.site.mysql.statements import Target

_SET_SIZE = 1000


class Applier:
    def __init__(self, end: End, renames: ReadRenames) -> None:
        self._end: End = end
        self._renames = renames
        self._shapes: dict[TableName, Shape] = {}

    def shapes(self, mysql: MySQL) -> Shapes:
        return Shapes(mysql, self._end, self._shapes, self._renames)

    async def apply(self, mysql: MySQL, load: ApplyBatch, past: PeerState) -> Outcome:
        """Applies the changes that follow `after_turn`, or gives the ledger's outcome if it stands elsewhere.

        A rule is held if it is `waiting`, or meets a failure that can be cured. The main stream goes on past it,
        and any other stops there.
        """
        stream = load.stream
        held = {item.rule: ParkedRule(0, "") for item in load.waiting} if stream.name == MAIN else {}
        rechecked: set[RuleKey] = set()
        while True:
            last = await lock_ledger(mysql, stream)
            if last.offset != load.after_offset:
                await mysql.rows("ROLLBACK")
                return last
            attempt = _Attempt(mysql, self.shapes(mysql), load, past, held, load.waiting, rechecked)
            try:
                if not await attempt.run():
                    await mysql.rows("ROLLBACK")
                    continue
            except MustWaitError as error:
                await mysql.rows("ROLLBACK")
                held[error.rule] = error.parked
                continue
            stops = [hold.seq - 1 for hold in held.values() if stream.name != MAIN]
            exceptions = {seq: (int(note.status), note.reason) for seq, note in attempt.notes.items()}
            outcome = Outcome(min(stops, default=load.last_offset), int(time.time() * 1000), exceptions, held)
            if outcome.offset > last.offset:
                post = list(replies(self._end, load.plans, attempt.taken, attempt.notes, outcome.applied_ms))
                await past.keep_messages(load, outcome.offset, post)
                await commit_ledger(mysql, stream, outcome, post)
            else:
                await mysql.rows("ROLLBACK")
            return outcome


def _rests_on_seen(work: Work, memory: PeerStateCache) -> bool:
    """Whether the row's digest alone could miss a write that the capture has not reported yet."""
    plan, operation = work.target.plan, work.change.operation
    if not plan.rule.two_way or operation in (Operation.CHUNK, Operation.VERDICT):
        return plan.rule.two_way and operation == Operation.VERDICT
    loading = memory.tolerance(plan)
    return loading is not None and (loading.receives or bool(loading.added))


@dataclass
class _Attempt:
    """One try at a transaction. If it fails, all that it noted goes with it."""

    mysql: MySQL
    shapes: Shapes
    load: ApplyBatch
    past: PeerState
    held: Mapping[str, ParkedRule]
    waiting: Sequence[Waiting]
    rechecked: set[RuleKey]
    """The children for whose new parents an earlier try was given up. No child ends more than one."""
    taken: list[Change] = field(default_factory=list)
    notes: dict[int, Note] = field(default_factory=dict)
    _judges: dict[int, ConflictDetector] = field(default_factory=dict)
    _superseded: set[int] = field(default_factory=set)

    async def run(self) -> bool:
        """False if it must be made again."""
        works, reads = [], {}
        for change in self._not_held():
            try:
                if isinstance(bound := await self._admit(change), Target):
                    works.append(Work(bound, change))
                elif bound:
                    # Of several fetches of one row, the last answers all.
                    reads[change.assignment, change.key] = bound, change
            except RowFaultError as fault:
                self.notes[change.seq] = Note(ApplyStatus.REJECTED, str(fault))
            except HawserError as error:
                raise self._blocked(change, error) from None
        for source, change in reads.values():
            await self._read(source, change)
        keyed = [(target.plan, change) for target, change in works if change.operation != Operation.CHUNK]
        loading = await self.past.loading() if works else ()
        memory = PeerStateCache(self.mysql, self.past, self.shapes.end, loading, keyed)
        if self.load.stream.name.startswith(PARKED_PREFIX) and works and works[0].change.operation != Operation.CHUNK:
            # Its row may still be locked, and no other row is to be held during the wait.
            await self._lock(works[0].target, [works[0].change])
        resting = [work for work in works if _rests_on_seen(work, memory)]
        all_locked = await self._lock_all(resting)
        await self._catch_up(resting, memory)
        if resting and loading and await self.past.loading() != loading:
            # Intake may have caught up by going past a gap.
            return False
        await self._prepare_relations(works)
        for is_chunk, run in groupby(works, lambda work: work.change.operation == Operation.CHUNK):
            if is_chunk:
                for work in run:
                    self.notes[work.change.seq] = await self._compare(work, memory)
            else:
                for group in self._sets(run):
                    await self._apply(group, memory)
        if children := self._relations.under_unchecked_parents(self._written(works)) - self.rechecked:
            self.rechecked.update(children)
            return False
        if all_locked:
            return True
        # Until its insert, a missing row had no lock. The application may have inserted and deleted it meanwhile.
        clear = [work for work in resting if not memory.contested(work.target.plan, work.change)]
        await self._catch_up(clear, memory)
        return not any(memory.contested(target.plan, change) for target, change in clear)

    def _written(self, works: Sequence[Work]) -> Iterator[RuleKey]:
        """Gives the keys of the changes that were applied with the foreign keys checked."""
        for target, change in works:
            note = self.notes.get(change.seq)
            if not note or (note.status == ApplyStatus.APPLIED and note.reason != BEFORE_PARENT):
                yield from ((target.plan.rule.name, key) for key in target.plan.keys(change))

    @cached_property
    def _relations(self) -> Relations:
        return Relations(self.shapes, self.past, self.load.automatic_verdict)

    @cached_property
    def _order(self) -> Ordering:
        return Ordering(self.load, self.waiting, self.taken)

    async def _prepare_relations(self, works: Sequence[Work]) -> None:
        left = (it for it in self.taken if it.seq in self.notes and self.notes[it.seq].reason in (KEPT, SUPERSEDED))
        for assignment, changes in groupby(left, lambda change: change.assignment):
            await self._relations.note_left_to_catch_up(self._judges[assignment], changes)
        try:
            await self._order.check_parents(works, self._relations)
        except (HawserError, RowFaultError) as error:
            child = next(change for target, change in works if target.table.parents)
            raise self._blocked(child, error if isinstance(error, HawserError) else HawserError(error)) from None
        await self._prepare_cascades(works)

    async def _prepare_cascades(self, works: Sequence[Work]) -> None:
        """This only saves time. Whatever fails here is met again at the change that it concerns."""
        deletes: defaultdict[Target, list[Row]] = defaultdict(list)
        for target, change in works:
            if change.operation == Operation.DELETE and target.table.cascades_to:
                deletes[target].append(change.key)
        try:
            if sum(map(len, deletes.values())) > 1:
                await self._relations.prepare(deletes, {(it.target.plan.rule.name, it.change.key) for it in works})
        except (RowFaultError, HawserError) as error:
            if isinstance(error, MySQLError) and error.passing:
                raise

    def _not_held(self) -> list[Change]:
        waiting = {item.rule: item for item in self.waiting}
        for change in self.load.changes:
            rule = self.load.plans[change.assignment].rule
            if rule.name not in self.held or change.seq < self.held[rule.name].seq:
                self.taken.append(change)
            elif rule.name not in waiting:
                waiting[rule.name] = Waiting(rule.name, rule.table_on(self.shapes.end), change.seq)
        self.waiting = list(waiting.values())
        return self.taken

    async def _admit(self, change: Change) -> Target | Source | None:
        """None for a letter that is only for the shore's records."""
        plan, stream = self.load.plans[change.assignment], self.load.stream
        if change.assignment not in self._judges:
            self.past.admit(plan)
            self._judges[change.assignment] = ConflictDetector(plan, self.shapes.end)
        if not stream.name.startswith(VERDICT_PREFIX):
            self._judges[change.assignment].admit(change)
        if change.operation == Operation.VERDICT and control.read(control.VerdictMessage, change).epoch != stream.epoch:
            raise RowFaultError("the verdict is from before the ship's state was rebuilt")
        if change.assignment in self._superseded and not control.is_control_message(change):
            raise RowFaultError(SUPERSEDED)
        for_records = change.operation >= Operation.ANSWER and change.operation != Operation.CHUNK
        try:
            return None if for_records else await self.shapes.bind(plan)
        except UnfitTableError:
            if not await self._is_superseded(plan):
                raise
        raise RowFaultError(SUPERSEDED)

    async def _is_superseded(self, plan: Plan) -> bool:
        """Whether a later version of the rule runs on the same table, and suits it. Its own may never do so again."""
        if plan.assignment.id not in self._superseded:
            later = (it for it in await self.past.plans() if it.assignment.id > plan.assignment.id)
            same = (plan.rule.name, plan.rule.table, plan.rule.direction)
            if not (running := [it for it in later if (it.rule.name, it.rule.table, it.rule.direction) == same]):
                return False
            await self.shapes.bind(running[0])
            self._superseded.add(plan.assignment.id)
        return True

    async def _read(self, source: Source, change: Change) -> None:
        """A one-way rule's source is never written. It answers a fetch, or shows that a verdict is still fresh."""
        try:
            row, fault = await source.read(self.mysql, change.key)
        except HawserError as error:
            if not isinstance(error, MySQLError) or not error.row_fault:
                raise self._blocked(change, error) from None
            row, fault = None, error.row_fault
        if change.operation == Operation.FETCH:
            self.notes[change.seq] = Note(ApplyStatus.APPLIED, fault or "", rows=[(change.key, row)])
        else:
            fresh = not fault and self.load.plans[change.assignment].baseline(row) == change.baseline
            self.notes[change.seq] = Note(ApplyStatus.APPLIED if fresh else ApplyStatus.EXPIRED)

    async def _compare(self, work: Work, memory: PeerStateCache) -> Note:
        target, change = work
        self._order.wait_for_parked(work, (target.table.name, *target.table.related))
        self._order.wait_for_overtaken(work, (target.table.name, *target.table.parents))
        try:
            chunk = chunks.unpack(chunks.Chunk, control.read(control.SnapshotPayload, change).packed)
            return Note(
                ApplyStatus.APPLIED, comparison=await Comparer(self.mysql, target, chunk, change.seen, memory).compare()
            )
        except RowFaultError as fault:
            return Note(ApplyStatus.REJECTED, str(fault))
        except HawserError as error:
            if not isinstance(error, MySQLError) or not error.row_fault:
                raise self._blocked(change, error) from None
            return Note(ApplyStatus.REJECTED, error.row_fault)

    async def _catch_up(self, works: Sequence[Work], memory: PeerStateCache) -> None:
        """With their rows locked and intake caught up, no write to them can be unknown."""
        try:
            if works:
                await self.past.catch_up()
        except HawserError as error:
            raise self._blocked(works[0].change, error) from None
        await memory.recall()

    async def _lock_all(self, works: Sequence[Work]) -> bool:
        """Gives whether each has a row."""
        found = []
        for target, run in groupby(works, lambda work: work.target):
            changes = [work.change for work in run]
            for start in range(0, len(changes), _SET_SIZE):
                found.append(await self._lock(target, changes[start : start + _SET_SIZE]))
        return all(found)

    async def _lock(self, target: Target, changes: Sequence[Change]) -> bool:
        """A faulty key has no row to lock."""
        keys = list(dict.fromkeys(change.key for change in changes))
        try:
            return len(await target.lock(self.mysql, keys)) == len(keys)
        except (RowFaultError, HawserError) as error:
            is_of_a_row = isinstance(error, MySQLError) and (error.row_fault or (error.is_lock_wait and changes[1:]))
            if isinstance(error, HawserError) and not is_of_a_row:
                raise self._blocked(changes[0], error) from None
            for change in changes if len(changes) > 1 else ():
                await self._lock(target, [change])
            return False

    def _sets(self, works: Iterable[Work]) -> Iterator[list[Work]]:
        """A set ends where a row that was read ahead could have changed unseen."""
        group: list[Work] = []
        cascaded: set[TableName] = set()
        writers: dict[TableName, Target] = {}
        for work in works:
            table, touches_children = work.target.table, work.target.touches_children(work.change)
            self._order.check(work)
            previous = group[-1].target.table if group else table
            if (
                len(group) == _SET_SIZE
                or table.name in cascaded
                or (group and is_unchecked(group[-1].change) != is_unchecked(work.change))
                or (previous.triggers and previous.name != table.name)
                or writers.get(table.name, work.target) is not work.target
            ):
                yield group
                group, cascaded, writers = [], set(), {}
            if touches_children:
                cascaded.update(table.cascades_to)
            writers[table.name] = work.target
            group.append(work)
        if group:
            yield group

    async def _apply(self, group: Sequence[Work], memory: PeerStateCache) -> None:
        if len(group) > 1:
            await self.mysql.rows("SAVEPOINT hawser_set")
            try:
                return self.notes.update(await apply_set(self.mysql, group, memory, self._relations))
            except (NotAsExpectedError, RowFaultError, HawserError) as error:
                if isinstance(error, MySQLError) and error.passing:
                    raise
                await self.mysql.rows("ROLLBACK TO hawser_set")
        for work in group:
            note = await self._apply_one(work, memory)
            await self._relations.note(*work, note.status)
            if (
                note.status != ApplyStatus.APPLIED
                or note.reason
                or note.fetch
                or control.is_control_message(work.change)
            ):
                # Only a ship sends its rows as evidence.
                self.notes[work.change.seq] = note if self.shapes.end == "ship" else note._replace(rows=())
        return None

    async def _apply_one(self, work: Work, memory: PeerStateCache) -> Note:
        try:
            note = await apply_one(self.mysql, work, memory, self._relations)
        except RowFaultError as fault:
            note = Note(ApplyStatus.REJECTED, str(fault))
        except HawserError as error:
            if not isinstance(error, MySQLError) or not error.row_fault:
                raise self._blocked(work.change, error) from None
            return Note(ApplyStatus.REJECTED, error.row_fault)
        if note.status not in (ApplyStatus.APPLIED, ApplyStatus.ALREADY):
            self._order.wait_for_parked(work, work.target.table.related)
        if note.status == ApplyStatus.UNLINKED:
            self._order.wait_for_overtaken(work, work.target.table.related)
        return note

    def _blocked(self, change: Change, error: HawserError) -> Exception:
        if isinstance(error, MySQLError) and error.passing:
            return error
        plan, reason = self.load.plans[change.assignment], str(error)
        if isinstance(error, MySQLError) and error.is_lock_wait and change.key:
            where = f"{plan.rule.table_on(self.shapes.end)} on the {self.shapes.end}"
            reason = with_key(
                f"Another session holds a lock that a change to {where} needs", plan.shown_key(change.key)
            )
        return MustWaitError(plan.rule.name, ParkedRule(change.seq, reason))
