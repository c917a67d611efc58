"""Takes what a ship's changes and reports say into the evidence of its conflicts."""

from collections.abc import Mapping
from dataclasses import dataclass

from hawser.core import letters
from hawser.core.case import Case
from hawser.core.changes import SHORE, Change, Fate, Operation
from hawser.core.conflicts import State, is_open
from hawser.core.errors import NotFoundError
from hawser.core.evidence import Evidence, Postponed, Version
from hawser.core.letters import Answer, Fetch
from hawser.core.plan import Plan
from hawser.core.streams import Stream
from hawser.core.values import Row
from hawser.store import conflicts, journal
from hawser.store.assignments import Plans
from hawser.store.database import Session

Identities = Mapping[tuple[int, Row], bytes]
"""By assignment and key."""


@dataclass
class Testimony:
    """For one transaction. Each method gives the conflict that took the evidence, if one did."""

    session: Session
    plans: Plans
    stream: Stream
    identities: Identities
    _barrier: int | None = None

    async def change(self, plan: Plan, change: Change, fate: Fate) -> int | None:
        """One that was set aside. If it moves a row, it is evidence for both keys."""
        node, found = self.stream.origin, None
        keys = {self.identities[change.assignment, key]: key for key in plan.keys(change)}
        for identity, key in keys.items():
            case, last = await self._open_case(plan, identity), identity == next(reversed(keys))
            if case is None:
                # The whole row was fetched for a conflict that has been closed since, or never opened.
                if change.operation == Operation.WHOLE and letters.read(Fetch, change).fate in (
                    Fate.CLASH,
                    Fate.UNLINKED,
                ):
                    continue
                if fate == Fate.UNLINKED and not await conflicts.related(self.session, node, plan, identity):
                    continue
                postponed = Postponed("ship", change.baseline) if fate == Fate.UNLINKED and len(keys) == 1 else None
                evidence = Evidence(two_inserts=change.operation == Operation.INSERT, postponed=postponed)
                case = conflicts.new(node, self.stream.epoch, plan, identity, key, evidence)
            known = case.evidence.ship
            written: Version | None = Version(None, node, change.committed_ms, change.seq)
            if last and written:
                patches = known and known.row and plan.baseline(known.row) == change.baseline
                row = plan.result(change, known.row if known and patches else None)
                written = written._replace(row=row) if patches or plan.is_whole(change) else None
            if change.operation == Operation.WHOLE and written:
                if known and plan.baseline(known.row) == plan.baseline(written.row):
                    return case.id
                written = written._replace(written_ms=None)
            case.evidence = case.evidence.with_change(plan, written, change.seq)
            found = await self._keep(case, is_new=True)
        return found

    async def unreadable(self, plan: Plan, whole: Change, reason: str) -> None:
        """The ship's row was asked for, and cannot be sent."""
        identity = self.identities.get((whole.assignment, whole.key))
        if identity and (case := await self._open_case(plan, identity)) and not case.evidence.ship:
            case.evidence = case.evidence._replace(obstacle=f"The ship's row cannot be read: {reason}.")
            await self._keep(case, is_new=True)

    async def report(self, plan: Plan, letter: Change, answer: Answer) -> int | None:
        """A command that the ship set aside."""
        node, identity = self.stream.origin, self.identities[letter.assignment, letter.key]
        found = Version(letter.values or None, node)
        refused = (
            Version(letters.refused_row(letter), SHORE, answer.committed_ms, answer.seq) if answer.has_refused else None
        )
        if (case := await self._open_case(plan, identity)) is None:
            last = await self._latest(identity)
            if last and last.state == State.CANCELLED and last.plan.columns == plan.columns:
                _, is_new = last.evidence.with_report(plan, found, refused, letter.seq)
                if answer.seq <= last.evidence.shore_seq and not is_new:
                    return last.id
            unlinked = answer.fate == Fate.UNLINKED
            if unlinked and not await conflicts.related(self.session, node, plan, identity):
                return None
            postponed = Postponed("shore", plan.baseline(found.row)) if unlinked else None
            evidence = Evidence(two_inserts=answer.operation == Operation.INSERT, postponed=postponed)
            case = conflicts.new(node, self.stream.epoch, plan, identity, letter.key, evidence)
        case.evidence, is_new = case.evidence.with_report(plan, found, refused, letter.seq)
        return await self._keep(case, is_new)

    async def verdict_result(self, letter: Change, answer: Answer) -> int | None:
        try:
            case = await conflicts.read(self.session, self.plans, answer.subject)
        except NotFoundError:
            return None
        if case.node != self.stream.origin:
            return None
        if case.state != State.NOTIFIED or not case.verdict:
            return case.id
        applied = answer.fate in (Fate.APPLIED, Fate.ALREADY)
        if (
            answer.fate != Fate.REJECTED
            and (await self.plans.one(self.session, letter.assignment)).columns == case.plan.columns
        ):
            found = Version(case.verdict.ruling.row if applied else letter.values or None, case.node)
            case.evidence, _ = case.evidence.with_report(case.plan, found, None, letter.seq)
        if applied:
            await conflicts.conclude(self.session, case)
        else:
            await conflicts.expire(self.session, case, answer.reason or None, unlinked=answer.fate == Fate.UNLINKED)
        await journal.signal(self.session, "conflict", [case.id])
        return case.id

    async def _latest(self, identity: bytes) -> Case | None:
        identifier = await self.session.value("latest_conflict", self.stream.origin, identity)
        return await conflicts.read(self.session, self.plans, identifier) if identifier else None

    async def _open_case(self, plan: Plan, identity: bytes) -> Case | None:
        case = await self._latest(identity)
        if case is None or not is_open(case.state):
            return None
        if case.plan.columns != plan.columns:
            # Rows of another version of the rule cannot be compared with these.
            case.plan, case.evidence = plan, Evidence(two_inserts=case.evidence.two_inserts)
        elif plan.assignment.id > case.plan.assignment.id:
            case.plan = plan
        return case

    async def _keep(self, case: Case, is_new: bool) -> int:
        if not case.id:
            self._barrier = self._barrier or await conflicts.raise_barrier(self.session, case.node)
            await conflicts.add(self.session, case, self._barrier)
            return case.id
        case.revision += is_new
        await conflicts.save(self.session, case)
        if is_new:
            await journal.signal(self.session, "conflict", [case.id])
        return case.id
