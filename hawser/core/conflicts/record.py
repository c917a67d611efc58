"""One conflict as the shore keeps it, and the steps that need nothing but its record."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Self

import msgpack

from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.base.transitions import Transition
from hawser.core.base.units import parse_seconds
from hawser.core.conflicts.evidence import Evidence
from hawser.core.conflicts.states import TRANSITIONS, Ruling, State, arbitrate, is_open, needs_no_person
from hawser.core.messages import control
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan

AUTOMATIC = "hawser"
"""The actor of what no person did."""
_FORMAT = RecordFormat("A verdict", 1)


class Verdict(NamedTuple):
    """Fixed when it is decided, with all that it rests on."""

    ruling: Ruling
    decided_by: str
    revision: int
    evidence: Evidence
    epoch: int
    assignment: int = 0
    """Its rows have that version's columns. Release 0.1.0 did not record this."""

    def pack(self) -> bytes:
        return _FORMAT.pack(*self[:3], self.evidence.pack(), *self[4:])

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        ruling, decided_by, revision, evidence, *rest = _FORMAT.unpack(packed)
        return from_fields(cls, [from_fields(Ruling, ruling), decided_by, revision, Evidence.unpack(evidence), *rest])


@dataclass
class ConflictRecord:
    id: int
    node: str
    epoch: int
    plan: Plan
    identity: bytes
    key: Row
    since: datetime
    evidence: Evidence
    states: list[State]
    revision: int = 1
    arrived: bool = False
    """The backlog that the ship had at the time of detection, and whatever a catch-up must bring first."""
    deferrals: int = 0
    blocked_by: int | None = None
    verdict: Verdict | None = None
    sent: bool = False
    """The verdict has passed the shore."""
    reason: str | None = None
    """Why it is where it is."""
    decided_by: str | None = None
    overdue: bool = False
    diverged: bool = False
    failure: str | None = None
    """Why its last step failed."""
    entered_at: dict[str, datetime] = field(default_factory=dict)
    """When it entered each state that has been saved."""
    in_set: bool = False
    """It is decided together with others of its rule and node, and has no workflow of its own."""

    @property
    def state(self) -> State:
        return self.states[-1]

    def move(self, state: State) -> None:
        if state not in TRANSITIONS[self.state]:
            raise ValueError(f"A conflict does not go from {self.state} to {state}")
        self.states.append(state)
        self.in_set &= state != State.AWAITING_MANUAL

    @property
    def transitions(self) -> list[Transition]:
        """Lists each state that it has entered, with the time and with who or what moved it there."""
        return [
            Transition(number, state, self._mover(state), self.entered_at.get(state), self._transition_note(state))
            for number, state in enumerate(self.states, 1)
        ]

    def _mover(self, state: State) -> str:
        if state in (State.DECIDED, State.CANCELLED) and self.decided_by:
            return self.decided_by
        return self.node if state == State.CONFIRMED and self.plan.rule.written_on("ship") else AUTOMATIC

    def _transition_note(self, state: State) -> str:
        """A person's reason can quote a row, so only Hawser's own reasons are repeated."""
        match state:
            case State.AUTO_ARBITRATING:
                return f"The rule's strategy is {self.plan.rule.policy.strategy}."
            case State.DECIDED if self.verdict:
                reason = self.verdict.ruling.reason if self.verdict.decided_by == AUTOMATIC else ""
                return f"Took {self.verdict.ruling.taken}, at revision {self.verdict.revision}. {reason}"
            case State.AWAITING_MANUAL | State.CONFIRMED | State.EXPIRED | State.CANCELLED if state == self.state:
                return self._standing()
        return ""

    @property
    def shore_key(self) -> Row:
        return self.evidence.rival.key if self.evidence.rival else self.key

    @property
    def shore_identity(self) -> bytes:
        return self.evidence.rival.identity if self.evidence.rival else self.identity

    @property
    def undecided(self) -> bool:
        return self.state in (State.DETECTED, State.AWAITING_MANUAL)

    @property
    def has_evidence(self) -> bool:
        evidence = self.evidence
        return bool(evidence.shore and (evidence.ship or evidence.obstacle))

    @property
    def revision_passed(self) -> bool:
        return self.verdict is None or self.verdict.revision != self.revision

    def escalate_in_seconds(self, now: datetime) -> float | None:
        """Returns the time until it is overdue, which is 0 if that is due, or None if it has escalated or closed."""
        if self.overdue or not is_open(self.state):
            return None
        return max(0, parse_seconds(self.plan.rule.policy.escalate_after) - (now - self.since).total_seconds())

    def adopt(self, plan: Plan) -> bool:
        """Goes on under a later version of its rule. Gives whether its evidence had to be converted, which is news."""
        if plan.assignment.id <= self.plan.assignment.id:
            return False
        converts, former, self.plan = plan.columns != self.plan.columns, self.plan, plan
        if converts:
            self.evidence, self.revision = self.evidence.converted(former, plan), self.revision + 1
        return converts

    def decide(self, ruling: Ruling, actor: str) -> None:
        self.move(State.DECIDED)
        self.verdict = Verdict(ruling, actor, self.revision, self.evidence, self.epoch, self.plan.assignment.id)
        self.evidence = self.evidence._replace(edits=tuple(it._replace(decided=True) for it in self.evidence.edits))
        self.decided_by, self.reason = actor, ruling.reason

    def step(self, now_utc: datetime) -> bool:
        """Makes the one transition that is due without a person or a table, and tells whether there was one."""
        evidence, plan, before = self.evidence, self.plan, self.state
        match self.state:
            case State.DETECTED if self.has_evidence and not self.blocked_by:
                if evidence.obstacle or evidence.rival or not needs_no_person(plan, evidence):
                    self._arbitrate(now_utc)
                elif self.arrived:
                    self.move(State.AUTO_ARBITRATING)
            case State.AUTO_ARBITRATING:
                self._arbitrate(now_utc)
            case State.AWAITING_MANUAL if evidence.all_equal(plan) or evidence.postponed:
                if isinstance(ruling := arbitrate(plan, evidence, now_utc), Ruling):
                    self.decide(ruling, AUTOMATIC)
            case State.DECIDED:
                self.move(State.NOTIFIED)
        return self.state != before

    def _arbitrate(self, now_utc: datetime) -> None:
        if isinstance(ruling := arbitrate(self.plan, self.evidence, now_utc), Ruling):
            self.decide(ruling, AUTOMATIC)
        else:
            self.move(State.AWAITING_MANUAL)
            self.reason = ruling

    def verdict_message(self, verdict: Verdict) -> Change:
        """As it is applied on the shore."""
        plan, evidence = self.plan, verdict.evidence
        ship, shore = (plan.baseline(version and version.row) for version in (evidence.ship, evidence.shore))
        key, ship_key = (evidence.rival.key, msgpack.packb(self.key)) if evidence.rival else (self.key, b"")
        about = control.VerdictMessage(self.id, verdict.epoch, ship, evidence.ship_seq, ship_key)
        letter = control.control_message(plan.assignment.id, Operation.VERDICT, key, about, verdict.ruling.row)
        return letter._replace(seq=1, baseline=shore, seen=evidence.shore_seq)

    def confirm(self, verdict: Verdict) -> None:
        """A one-way rule never writes its source, so a verdict for the target leaves the ends apart."""
        self.move(State.CONFIRMED)
        rule, baseline = self.plan.rule, self.plan.baseline
        source = verdict.evidence.last_written(self.plan, rule.source)
        self.diverged = not rule.two_way and baseline(source and source.row) != baseline(verdict.ruling.row)

    @property
    def summary(self) -> str:
        """It goes into workflow histories, so it holds neither a value nor a person's words."""
        return ("Overdue. " if self.overdue and is_open(self.state) else "") + self._standing()

    def _standing(self) -> str:
        match self.state:
            case State.DETECTED if not self.has_evidence:
                return (
                    f"Waiting for {self.node} to send its row." if self.evidence.shore else "Reading the shore's row."
                )
            case State.DETECTED if self.blocked_by:
                return f"Waiting for conflict {self.blocked_by}, over a row that this one may depend on."
            case State.DETECTED:
                return f"Waiting for the rest of the backlog of {self.node}, which includes catch-ups of related rules."
            case State.AUTO_ARBITRATING:
                return f"Deciding by {self.plan.rule.policy.strategy}."
            case State.AWAITING_MANUAL:
                return f"Waiting for a person. {self.reason}"
            case State.DECIDED | State.NOTIFIED:
                return f"Waiting for {self.node if self.sent else 'the shore'} to apply the verdict."
            case State.CONFIRMED:
                return "Settled, and the ends stay different: the rule goes one way." if self.diverged else "Settled."
            case State.EXPIRED if self.diverged:
                return "Its ship was retired before the verdict was confirmed, so the ends may differ."
            case State.EXPIRED:
                return "The verdict was no longer safe, and a successor has taken over."
            case State.CANCELLED:
                return "Cancelled. Neither row was changed, so the ends may differ."
