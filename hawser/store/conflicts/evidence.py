"""Takes what a ship's changes and reports say into the evidence of its conflicts."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from hawser.core.apply.streams import Stream
from hawser.core.apply.tolerance import DISPUTED
from hawser.core.base.errors import NotFoundError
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
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.db.signals import ConflictSignal, signal_conflicts
from hawser.store.snapshots import snapshots


@dataclass
class Lookups:
    """What MySQL has said about the keys of some changes. Both are by assignment and key."""

    identities: dict[tuple[int, Row], bytes] = field(default_factory=dict)
    rivals: dict[tuple[int, Row], Rival] = field(default_factory=dict)


@dataclass
class EvidenceRecorder:
    """For one transaction. Each method gives the conflict that took the evidence, if one did."""

    session: Session
    plans: Plans
    stream: Stream
    lookups: Lookups
    _barrier: int | None = None
    _unseen_writes: dict[str, UncapturedOn | None] = field(default_factory=dict)
    _signals: defaultdict[ConflictSignal, list[int]] = field(default_factory=lambda: defaultdict(list))

    @property
    def identities(self) -> Mapping[tuple[int, Row], bytes]:
        return self.lookups.identities

    async def change(self, plan: Plan, change: Change, fate: ApplyStatus, reason: str) -> int | None:
        """One that was set aside. If it moves a row, it is evidence for both keys."""
        node, found = self.stream.origin, None
        keys = {self.identities[change.assignment, key]: key for key in plan.keys(change)}
        for identity, key in keys.items():
            case, last = await self._open_case(plan, identity), identity == next(reversed(keys))
            case = case or await self._case_for_change(plan, change, fate, identity, key, len(keys) == 1)
            if case is None:
                continue
            known = case.evidence.ship
            written: ObservedRow | None = ObservedRow(None, node, change.committed_ms, change.seq)
            if last and written:
                patches = known and known.row and plan.baseline(known.row) == change.baseline
                row = plan.result(change, known.row if known and patches else None)
                written = written._replace(row=row) if patches or plan.is_whole(change) else None
            is_healing = change.baseline == DISPUTED and await self._unseen(plan)
            if (change.operation == Operation.WHOLE or is_healing) and written:
                if known and plan.baseline(known.row) == plan.baseline(written.row):
                    return case.id
                written = written._replace(written_ms=None)
            if plan.rule.two_way and written:
                # A load's dispute is no write, and a row that moves to this key is new here.
                baseline = plan.baseline(written.row) if change.baseline == DISPUTED else change.baseline
                baseline = baseline if identity == next(iter(keys)) else None
                case.evidence = case.evidence.with_edit(plan, baseline, change.seen, written.row)
            written = written and written._replace(row=convert_row(written.row, plan, case.plan, known and known.row))
            case.evidence = case.evidence.with_change(plan, written, change.seq)._replace(cause=_cause(fate, reason))
            if change.operation == Operation.DELETE:
                case.evidence = case.evidence.with_delete("ship")
            if is_healing:
                case.evidence = case.evidence.with_uncaptured(UncapturedOn.UNKNOWN)
            found = await self._keep(case, is_new=True)
        return found

    async def _case_for_change(
        self, plan: Plan, change: Change, fate: ApplyStatus, identity: bytes, key: Row, has_one_key: bool
    ) -> ConflictRecord | None:
        if change.operation == Operation.WHOLE and control.read(FetchMessage, change).status in SET_ASIDE:
            # The whole row was fetched for a conflict that has been closed since, or never opened.
            return None
        rival = self.lookups.rivals.get((change.assignment, key))
        if rival and await self._is_taken(rival):
            rival = None
        postponed = PostponedChange("ship", change.baseline, fate == ApplyStatus.DUPLICATE, ship_seq=change.seq)
        waits = fate in POSTPONING and has_one_key and not rival
        evidence = Evidence(
            two_inserts=change.operation == Operation.INSERT, postponed=postponed if waits else None, rival=rival
        )
        case = conflicts.new(self.stream.origin, self.stream.epoch, plan, identity, key, evidence)
        return case if fate == ApplyStatus.CLASH or await self._may_wait(case, "ship", change.operation) else None

    async def _is_taken(self, rival: Rival) -> bool:
        last = await self._latest(rival.identity)
        paired = await conflict_queries.conflict_of_rival(self.session, self.stream.origin, rival.identity)
        return bool(paired or (last and is_open(last.state)))

    async def _may_wait(self, case: ConflictRecord, origin: End, operation: int) -> bool:
        """Whether a change that another row has stopped becomes a conflict, and is not rejected.

        On a one-way rule it also does if the shore sends that other row. A rejection would keep nothing of a ship's
        row whose parent the shore has deleted, and a parent may leave a ship just before its children do.
        """
        if case.plan.rule.two_way or await conflicts.related(self.session, case):
            return True
        table = case.plan.assignment.target
        children = set(table.related) - {table.name, *table.parents} if operation == Operation.DELETE else ()
        others = table.parents if origin == "ship" else children
        running = await self.plans.running(self.session, case.node) if others else []
        return any(each.rule.sent_by("shore") and each.rule.shore_table in others for each in running)

    async def row_in_the_way(self, plan: Plan, letter: Change) -> None:
        """A row of the ship has the unique key of one that the shore has inserted. No change may have brought it."""
        place = letter.assignment, letter.key
        if (rival := self.lookups.rivals.get(place)) is None or await self._is_taken(rival):
            return
        if await self._open_case(plan, self.identities[place]) is None:
            row = letter._replace(columns=plan.beyond_key, values=letter.values[plan.key_width :], details=())
            await self.change(plan, row._replace(operation=Operation.INSERT), ApplyStatus.DUPLICATE, "")

    async def unreadable(self, plan: Plan, whole: Change, reason: str) -> None:
        """The ship's row was asked for, and cannot be sent."""
        identity = self.identities.get((whole.assignment, whole.key))
        if identity and (case := await self._open_case(plan, identity)) and not case.evidence.ship:
            case.evidence = case.evidence._replace(obstacle=f"The ship's row cannot be read: {reason}.")
            await self._keep(case, is_new=True)

    async def report(self, plan: Plan, letter: Change, answer: AnswerMessage) -> int | None:
        """A command that the ship set aside."""
        node, identity = self.stream.origin, self.identities[letter.assignment, letter.key]
        found = ObservedRow(letter.values or None, node)
        refused = (
            ObservedRow(control.refused_row(letter), SHORE, answer.committed_ms, answer.seq)
            if answer.has_refused
            else None
        )
        if paired := await conflict_queries.conflict_of_rival(self.session, node, identity):
            if found.row is None:
                return int(paired)
            await conflicts.unpair(self.session, await conflicts.read(self.session, self.plans, paired))
        if (case := await self._open_case(plan, identity)) is None:
            last = await self._latest(identity)
            if last and last.state == State.CANCELLED and last.plan.columns == plan.columns:
                _, is_new = last.evidence.with_answer(plan, found, refused, letter.seq)
                if answer.seq <= last.evidence.shore_seq and not is_new:
                    return last.id
            waits = answer.status in POSTPONING
            postponed = PostponedChange(
                "shore", plan.baseline(found.row), answer.status == ApplyStatus.DUPLICATE, ship_seq=letter.seq
            )
            evidence = Evidence(
                two_inserts=answer.operation == Operation.INSERT, postponed=postponed if waits else None
            )
            case = conflicts.new(node, self.stream.epoch, plan, identity, letter.key, evidence)
            if waits and not await self._may_wait(case, "shore", answer.operation):
                return None
        evidence = case.evidence._replace(cause=_cause(answer.status, answer.reason) or case.evidence.cause)
        if answer.operation == Operation.INSERT and found.row and not evidence.shore_refused and plan.rule.two_way:
            # It does not matter that a change of the ship has opened the conflict before this report arrived.
            evidence = evidence._replace(two_inserts=True)
        if answer.operation == Operation.DELETE:
            evidence = evidence.with_delete("shore")
        if plan.rule.two_way and not evidence.edits and not evidence.ship_refused:
            evidence = evidence.with_edit(plan, plan.baseline(found.row), answer.seq - 1, found.row)
        if plan.columns != case.plan.columns:
            found, refused = (
                found._replace(row=convert_row(found.row, plan, case.plan, evidence.ship and evidence.ship.row)),
                None,
            )
        case.evidence, is_new = evidence.with_answer(case.plan, found, refused, letter.seq)
        if not plan.rule.two_way and case.id:
            # A one-way rule does not track its writes, so only this tells that the shore's row may have changed.
            self._signals["evidence_changed"].append(case.id)
        return await self._keep(case, is_new)

    async def verdict_result(self, letter: Change, answer: AnswerMessage) -> int | None:
        try:
            case = await conflicts.read(self.session, self.plans, answer.subject)
        except NotFoundError:
            return None
        if case.node != self.stream.origin:
            return None
        if case.state != State.NOTIFIED or not case.verdict:
            return case.id
        applied = answer.status in (ApplyStatus.APPLIED, ApplyStatus.ALREADY)
        # The ship may have answered in the columns of a later version.
        case.adopt(plan := await self.plans.one(self.session, letter.assignment))
        if answer.status != ApplyStatus.REJECTED and plan.columns == case.plan.columns:
            found = ObservedRow(case.verdict.ruling.row if applied else letter.values or None, case.node)
            case.evidence, _ = case.evidence.with_answer(case.plan, found, None, letter.seq)
        if applied:
            await conflicts.conclude(self.session, self.plans, case)
        else:
            await conflicts.expire(
                self.session, self.plans, case, True, answer.reason or None, answer.status == ApplyStatus.UNLINKED
            )
        self._signals["verdict_answered"].append(case.id)
        return case.id

    async def send_signals(self) -> None:
        """Signals the workflows of the conflicts that have got evidence, all at once. Call it before the commit."""
        while self._signals:
            await signal_conflicts(self.session, *self._signals.popitem())

    async def _latest(self, identity: bytes) -> ConflictRecord | None:
        identifier = await conflict_queries.latest_conflict(self.session, self.stream.origin, identity)
        return await conflicts.read(self.session, self.plans, identifier) if identifier else None

    async def _open_case(self, plan: Plan, identity: bytes) -> ConflictRecord | None:
        case = await self._latest(identity)
        if case is None or not is_open(case.state):
            return None
        if case.adopt(plan):
            self._signals["evidence_changed"].append(case.id)
        return case

    async def _unseen(self, plan: Plan) -> UncapturedOn | None:
        if plan.rule.name not in self._unseen_writes:
            found = await snapshots.unseen_writes(self.session, self.stream.origin, plan.rule.name)
            self._unseen_writes[plan.rule.name] = found
        return self._unseen_writes[plan.rule.name]

    async def _keep(self, case: ConflictRecord, is_new: bool) -> int:
        if not case.id:
            case.evidence = case.evidence.opened_with(await self._unseen(case.plan))
            self._barrier = self._barrier or await conflicts.raise_barrier(self.session, case.node)
            await conflicts.add(self.session, case, self._barrier, signal=False)
            self._signals["evidence_changed"].append(case.id)
            return case.id
        case.revision += is_new
        await conflicts.save(self.session, case)
        if is_new:
            self._signals["evidence_changed"].append(case.id)
        return case.id


def _cause(fate: int, reason: str) -> str | None:
    return reason if fate == ApplyStatus.CLASH and reason else None
