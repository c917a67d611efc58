"""Opens conflicts, and adds to their evidence, from what a ship sends: its changes, and its answers to commands."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from hawser.core.apply.renumbering import SHARED_CHILD, is_renumbered, vacates_key
from hawser.core.apply.streams import Stream
from hawser.core.apply.tolerance import DISPUTED
from hawser.core.base.errors import NotFoundError
from hawser.core.capture.freed_keys import REUSED_PARENT
from hawser.core.conflicts.evidence import Evidence, ObservedRow, PostponedChange, Rival, UncapturedOn
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.conflicts.states import State, is_open
from hawser.core.messages import control
from hawser.core.messages.control import AnswerMessage, FetchMessage
from hawser.core.rows.changes import POSTPONING, SET_ASIDE, SHORE, ApplyStatus, Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.conversion import convert_row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.store.conflicts import conflict_queries, conflicts
from hawser.store.conflicts.followers import has_changed_parent, release_children
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.signals import ConflictSignal, signal_conflicts
from hawser.store.snapshots import snapshots


@dataclass
class Lookups:
    """What the shore's MySQL has said about the keys of some changes, by assignment and key."""

    identities: dict[tuple[int, Row], bytes] = field(default_factory=dict)
    rivals: dict[tuple[int, Row], Rival] = field(default_factory=dict)


@dataclass
class EvidenceRecorder:
    """Records one ship's evidence in one transaction, which holds the node's lock.

    A method that returns an id returns that of the conflict which got the evidence, or None if there is none.
    """

    session: Session
    plans: PlanCache
    stream: Stream
    lookups: Lookups
    _barrier: int | None = None
    _uncaptured_by_rule: dict[str, UncapturedOn | None] = field(default_factory=dict)
    _signals: defaultdict[ConflictSignal, list[int]] = field(default_factory=lambda: defaultdict(list))

    @property
    def identities(self) -> Mapping[tuple[int, Row], bytes]:
        return self.lookups.identities

    async def record_change(self, plan: Plan, change: Change, status: ApplyStatus, reason: str) -> int | None:
        """Records a change that the shore did not apply. One that moves a row is evidence for both of its keys."""
        conflict_id = None
        keys = {self.identities[change.assignment, key]: key for key in plan.keys(change)}
        for identity, key in keys.items():
            conflict = await self._open_conflict(plan, identity)
            conflict = conflict or await self._new_for_change(plan, change, status, identity, key, len(keys) == 1)
            if conflict is None:
                continue
            earlier = conflict.evidence.ship
            written = self._row_after(plan, change, earlier, is_last_key=identity == next(reversed(keys)))
            is_healing = bool(change.baseline == DISPUTED and await self._uncaptured(plan))
            if (change.operation == Operation.WHOLE or is_healing) and written:
                # This is a reading of the ship's row and no write, so it is new only if it differs.
                if earlier and plan.baseline(earlier.row) == plan.baseline(written.row):
                    return conflict.id
                written = written._replace(written_ms=None)
            evidence = _with_ship_row(conflict, plan, change, written, is_first_key=identity == next(iter(keys)))
            evidence = _with_refusal(evidence._replace(cause=_cause(status, reason)), status, reason)
            evidence = _with_renumbering(evidence, change, reason)
            if is_renumbered(change) and (evidence.postponed or evidence.vacated):
                conflict.reconsider()
            conflict.evidence = evidence.with_uncaptured(UncapturedOn.UNKNOWN) if is_healing else evidence
            conflict_id = await self._store(conflict, evidence_changed=True)
        return conflict_id

    def _row_after(
        self, plan: Plan, change: Change, earlier: ObservedRow | None, is_last_key: bool
    ) -> ObservedRow | None:
        """Returns what the change leaves on the ship under one of its keys, or None if it has too few columns."""
        no_row = ObservedRow(None, self.stream.origin, change.committed_ms, change.seq)
        if not is_last_key:
            return no_row
        if earlier and earlier.row and plan.baseline(earlier.row) == change.baseline:
            return no_row._replace(row=plan.result(change, earlier.row))
        return no_row._replace(row=plan.result(change, None)) if plan.is_whole(change) else None

    async def _new_for_change(
        self, plan: Plan, change: Change, status: ApplyStatus, identity: bytes, key: Row, has_one_key: bool
    ) -> ConflictRecord | None:
        """Returns a new conflict for the change, or None if the change is to be rejected instead."""
        if change.operation == Operation.WHOLE and control.read(FetchMessage, change).status in SET_ASIDE:
            # The whole row was fetched for a conflict that has been closed since, or never opened.
            return None
        rival = self.lookups.rivals.get((change.assignment, key))
        if rival and await self._is_taken(rival):
            rival = None
        postponed = PostponedChange("ship", change.baseline, status == ApplyStatus.DUPLICATE, ship_seq=change.seq)
        waits = status in POSTPONING and has_one_key and not rival
        is_new = change.operation == Operation.INSERT or (is_renumbered(change) and not vacates_key(change))
        evidence = Evidence(two_inserts=is_new, postponed=postponed if waits else None, rival=rival)
        conflict = conflicts.new(self.stream.origin, self.stream.epoch, plan, identity, key, evidence)
        return (
            conflict
            if status == ApplyStatus.CLASH or await self._may_wait(conflict, "ship", change.operation)
            else None
        )

    async def _is_taken(self, rival: Rival) -> bool:
        """Tells whether that row of the shore is in an open conflict already."""
        last = await self._latest(rival.identity)
        paired = await conflict_queries.conflict_of_rival(self.session, self.stream.origin, rival.identity)
        return bool(paired or (last and is_open(last.state)))

    async def _may_wait(self, conflict: ConflictRecord, origin: End, operation: int) -> bool:
        """Tells whether a change that failed because of another row becomes a conflict, and not a rejection.

        On a one-way rule it does if a related conflict is open, or if the shore sends the other row. A rejection would
        keep nothing of a ship's row whose parent the shore has deleted, and a parent may leave a ship just before its
        children do.
        """
        if conflict.plan.rule.two_way or await conflicts.related(self.session, conflict):
            return True
        table = conflict.plan.assignment.target
        children = set(table.related) - {table.name, *table.parents} if operation == Operation.DELETE else ()
        others = table.parents if origin == "ship" else children
        running = await self.plans.running(self.session, conflict.node) if others else []
        return any(each.rule.sent_by("shore") and each.rule.shore_table in others for each in running)

    async def record_rival(self, plan: Plan, message: Change) -> None:
        """Opens a conflict for a row of the ship that has the unique key of one that the shore has inserted.

        The ship has sent that row in an answer, because no change may ever bring it.
        """
        place = message.assignment, message.key
        if (rival := self.lookups.rivals.get(place)) is None or await self._is_taken(rival):
            return
        if await self._open_conflict(plan, self.identities[place]) is None:
            row = message._replace(columns=plan.beyond_key, values=message.values[plan.key_width :], details=())
            await self.record_change(plan, row._replace(operation=Operation.INSERT), ApplyStatus.DUPLICATE, "")

    async def record_unreadable(self, plan: Plan, whole: Change, reason: str) -> None:
        """Leaves the conflict to a person, because the ship cannot send the row that the shore has asked for."""
        identity = self.identities.get((whole.assignment, whole.key))
        if identity and (conflict := await self._open_conflict(plan, identity)) and not conflict.evidence.ship:
            conflict.evidence = conflict.evidence._replace(obstacle=f"The ship's row cannot be read: {reason}.")
            await self._store(conflict, evidence_changed=True)

    async def record_answer(self, plan: Plan, message: Change, answer: AnswerMessage) -> int | None:
        """Records the answer to a command that the ship did not apply, which carries the ship's row."""
        node, identity = self.stream.origin, self.identities[message.assignment, message.key]
        if paired := await conflict_queries.conflict_of_rival(self.session, node, identity):
            if not message.values:
                return paired
            await conflicts.unpair(self.session, await conflicts.read(self.session, self.plans, paired))
        if (conflict := await self._open_conflict(plan, identity)) is None:
            last = await self._latest(identity)
            if last and _was_cancelled_with(last, plan, message, answer):
                return last.id
            if (conflict := await self._new_for_answer(plan, message, answer, identity)) is None:
                return None
        conflict.evidence, evidence_changed = _with_answer(conflict, plan, message, answer)
        if not plan.rule.two_way and conflict.id:
            # A one-way rule does not track its writes, so only this tells that the shore's row may have changed.
            self._signals["evidence_changed"].append(conflict.id)
        return await self._store(conflict, evidence_changed)

    async def _new_for_answer(
        self, plan: Plan, message: Change, answer: AnswerMessage, identity: bytes
    ) -> ConflictRecord | None:
        """Returns a new conflict for the answer, or None if its command is to be rejected instead."""
        postponed = None
        if answer.status in POSTPONING:
            is_duplicate = answer.status == ApplyStatus.DUPLICATE
            baseline = plan.baseline(message.values or None)
            postponed = PostponedChange("shore", baseline, is_duplicate, ship_seq=message.seq)
        evidence = Evidence(two_inserts=answer.operation == Operation.INSERT, postponed=postponed)
        conflict = conflicts.new(self.stream.origin, self.stream.epoch, plan, identity, message.key, evidence)
        return conflict if not postponed or await self._may_wait(conflict, "shore", answer.operation) else None

    async def record_verdict_answer(self, message: Change, answer: AnswerMessage) -> int | None:
        """Confirms or expires a conflict, by the ship's answer to its verdict."""
        try:
            conflict = await conflicts.read(self.session, self.plans, answer.subject)
        except NotFoundError:
            return None
        if conflict.node != self.stream.origin:
            return None
        if conflict.state != State.NOTIFIED or not conflict.verdict:
            return conflict.id
        applied = answer.status in (ApplyStatus.APPLIED, ApplyStatus.ALREADY)
        # The ship may have answered in the columns of a later version.
        conflict.adopt_plan(plan := await self.plans.one(self.session, message.assignment))
        if answer.status != ApplyStatus.REJECTED and plan.columns == conflict.plan.columns:
            found = ObservedRow(conflict.verdict.ruling.row if applied else message.values or None, conflict.node)
            conflict.evidence, _ = conflict.evidence.with_answer(conflict.plan, found, None, message.seq)
        if applied:
            await conflicts.conclude(self.session, self.plans, conflict)
            if conflict.new_key:
                # The children's new keys are changes of other rules, which this answer may have overtaken.
                await conflict_queries.set_renumbering_barrier(self.session, conflict.node, await self._new_barrier())
            if has_changed_parent(conflict):
                await release_children(self.session, self.plans, conflict)
        else:
            await conflicts.expire(
                self.session, self.plans, conflict, True, answer.reason or None, answer.status == ApplyStatus.UNLINKED
            )
        self._signals["verdict_answered"].append(conflict.id)
        return conflict.id

    async def send_signals(self) -> None:
        """Signals the workflows of the conflicts that have got evidence, all at once. Call it before the commit."""
        while self._signals:
            await signal_conflicts(self.session, *self._signals.popitem())

    async def _latest(self, identity: bytes) -> ConflictRecord | None:
        identifier = await conflict_queries.latest_conflict(self.session, self.stream.origin, identity)
        return await conflicts.read(self.session, self.plans, identifier) if identifier else None

    async def _open_conflict(self, plan: Plan, identity: bytes) -> ConflictRecord | None:
        """Returns the key's open conflict, moved to this plan if that is a later version."""
        conflict = await self._latest(identity)
        if conflict is None or not is_open(conflict.state):
            return None
        if conflict.adopt_plan(plan):
            self._signals["evidence_changed"].append(conflict.id)
        return conflict

    async def _uncaptured(self, plan: Plan) -> UncapturedOn | None:
        if plan.rule.name not in self._uncaptured_by_rule:
            found = await snapshots.uncaptured_writes(self.session, self.stream.origin, plan.rule.name)
            self._uncaptured_by_rule[plan.rule.name] = found
        return self._uncaptured_by_rule[plan.rule.name]

    async def _new_barrier(self) -> int:
        """Returns a barrier that follows all that the ship has committed. One serves the whole transaction."""
        self._barrier = self._barrier or await conflicts.raise_barrier(self.session, self.stream.origin)
        return self._barrier

    async def _store(self, conflict: ConflictRecord, evidence_changed: bool) -> int:
        """Opens or saves the conflict. If `evidence_changed` is true, its revision is raised."""
        if not conflict.id:
            conflict.evidence = conflict.evidence.opened_with(await self._uncaptured(conflict.plan))
            await conflicts.add(self.session, conflict, await self._new_barrier(), signal=False)
            self._signals["evidence_changed"].append(conflict.id)
            return conflict.id
        conflict.revision += evidence_changed
        await conflicts.save(self.session, conflict)
        if evidence_changed:
            self._signals["evidence_changed"].append(conflict.id)
        return conflict.id


def _with_ship_row(
    conflict: ConflictRecord, plan: Plan, change: Change, written: ObservedRow | None, is_first_key: bool
) -> Evidence:
    """Returns the evidence with one more change of the ship, and with the row that the change has left there."""
    evidence, earlier = conflict.evidence, conflict.evidence.ship
    if plan.rule.two_way and written:
        # A load's dispute is no write, and a row that moves to this key is new here.
        baseline = plan.baseline(written.row) if change.baseline == DISPUTED else change.baseline
        evidence = evidence.with_edit(plan, baseline if is_first_key else None, change.seen, written.row)
    if written:
        written = written._replace(row=convert_row(written.row, plan, conflict.plan, earlier.row if earlier else None))
    evidence = evidence.with_change(plan, written, change.seq)
    return (
        evidence.with_delete("ship") if change.operation == Operation.DELETE and not vacates_key(change) else evidence
    )


def _with_renumbering(evidence: Evidence, change: Change, reason: str) -> Evidence:
    """Returns the evidence with what it means if the ship's change has followed a record to its new key."""
    evidence = evidence._replace(vacated=vacates_key(change))
    if not is_renumbered(change):
        return evidence
    if reason == SHARED_CHILD:
        return evidence._replace(obstacle=SHARED_CHILD)
    return (
        evidence._replace(obstacle=None).with_unknown_parents() if evidence.vacated else evidence.with_unknown_parents()
    )


def _command_row(message: Change, answer: AnswerMessage) -> ObservedRow | None:
    """Returns the row that the command would have written, if the answer carries it."""
    if not answer.has_command_row:
        return None
    return ObservedRow(control.command_row(message), SHORE, answer.committed_ms, answer.seq)


def _was_cancelled_with(last: ConflictRecord, plan: Plan, message: Change, answer: AnswerMessage) -> bool:
    """Tells whether a person has cancelled the key's last conflict, and this answer says nothing that it lacked."""
    if last.state != State.CANCELLED or last.plan.columns != plan.columns:
        return False
    ship_row = ObservedRow(message.values or None, last.node)
    _, evidence_changed = last.evidence.with_answer(plan, ship_row, _command_row(message, answer), message.seq)
    return answer.seq <= last.evidence.shore_seq and not evidence_changed


def _with_answer(conflict: ConflictRecord, plan: Plan, message: Change, answer: AnswerMessage) -> tuple[Evidence, bool]:
    """Returns the evidence with the ship's answer to a command, and whether that has brought anything new."""
    row, set_aside = message.values or None, _command_row(message, answer)
    evidence = conflict.evidence._replace(cause=_cause(answer.status, answer.reason) or conflict.evidence.cause)
    evidence = _with_refusal(evidence, answer.status, answer.reason)
    if answer.operation == Operation.INSERT and row and not evidence.set_aside_command and plan.rule.two_way:
        # It does not matter that a change of the ship has opened the conflict before this answer arrived.
        evidence = evidence._replace(two_inserts=True)
    if answer.operation == Operation.DELETE:
        evidence = evidence.with_delete("shore")
    if plan.rule.two_way and not evidence.edits and not evidence.set_aside_change:
        evidence = evidence.with_edit(plan, plan.baseline(row), answer.seq - 1, row)
    if plan.columns != conflict.plan.columns:
        row, set_aside = convert_row(row, plan, conflict.plan, evidence.ship.row if evidence.ship else None), None
    return evidence.with_answer(conflict.plan, ObservedRow(row, conflict.node), set_aside, message.seq)


def _with_refusal(evidence: Evidence, status: int, reason: str) -> Evidence:
    """Adds the applier's reason to the evidence, if a related row has stopped the write."""
    if reason == REUSED_PARENT:
        return evidence._replace(obstacle=reason)
    return evidence._replace(refusal=reason) if status == ApplyStatus.UNLINKED and reason else evidence


def _cause(status: int, reason: str) -> str | None:
    """Returns the applier's reason for a clash, which a person is shown."""
    return reason if status == ApplyStatus.CLASH and reason else None
