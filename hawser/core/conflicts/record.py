"""The shore's record of one conflict, and the state transitions that need nothing but that record."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, Self

import msgpack

from hawser.core.apply.streams import without_key
from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.base.transitions import Transition
from hawser.core.base.units import parse_seconds
from hawser.core.conflicts.evidence import Evidence
from hawser.core.conflicts.ruling import Ruling, arbitrate, may_be_automatic
from hawser.core.conflicts.states import TRANSITIONS, State, is_open
from hawser.core.messages import control
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan

AUTOMATIC = "hawser"
"""The actor that is recorded for whatever Hawser does by itself."""
_FORMAT = RecordFormat("A verdict", 1)


class Verdict(NamedTuple):
    """A ruling, with who made it and the evidence that it rests on. It never changes once it is made."""

    ruling: Ruling
    decided_by: str
    revision: int
    """The conflict's revision when it was decided."""
    evidence: Evidence
    epoch: int
    assignment: int = 0
    """The assignment whose columns the rows have, or 0 in a verdict of release 0.1.0, which did not record it."""

    def pack(self) -> bytes:
        return _FORMAT.pack(*self[:3], self.evidence.pack(), *self[4:])

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        ruling, decided_by, revision, evidence, *others = _FORMAT.unpack(packed)
        return from_fields(cls, [from_fields(Ruling, ruling), decided_by, revision, Evidence.unpack(evidence), *others])


@dataclass
class ConflictRecord:
    """One conflict between a ship and the shore over one key, with its evidence, its states and its verdict."""

    id: int
    node: str
    epoch: int
    plan: Plan
    identity: bytes
    key: Row
    since: datetime
    """When the conflict was detected. A successor keeps the time of the conflict that it replaces."""
    evidence: Evidence
    states: list[State]
    """Every state that the conflict has entered, in order."""
    revision: int = 1
    """A number that rises whenever the evidence shows something new."""
    backlog_arrived: bool = False
    """Whether the ship's backlog at the time of detection has arrived, and whatever a catch-up must bring first."""
    deferrals: int = 0
    """How often an earlier verdict failed on a foreign key, and was put off for a conflict over a related row."""
    blocked_by: int | None = None
    """The conflict to wait for, which is over a row that this one may depend on."""
    verdict: Verdict | None = None
    applied_on_shore: bool = False
    """Whether the shore has applied the verdict, so that only the ship's confirmation is outstanding."""
    reason: str | None = None
    """Why the conflict is in its present state."""
    decided_by: str | None = None
    overdue: bool = False
    """Whether the conflict has been escalated, after being open for the rule's `escalate_after`."""
    diverged: bool = False
    """Whether the ends may still differ after the conflict has closed."""
    failure: str | None = None
    """Why the last step failed, if it did."""
    entered_at: dict[str, datetime] = field(default_factory=dict)
    """When the conflict entered each state that has been saved."""
    in_set: bool = False
    """Whether the conflict is decided together with others of its rule and node, and has no workflow of its own."""

    @property
    def state(self) -> State:
        return self.states[-1]

    def move(self, state: State) -> None:
        """Enters a state, or raises if `TRANSITIONS` forbids it. A conflict that needs a person leaves its set."""
        if state not in TRANSITIONS[self.state]:
            raise ValueError(f"A conflict does not go from {self.state} to {state}")
        self.states.append(state)
        if state == State.AWAITING_MANUAL:
            self.in_set = False

    @property
    def transitions(self) -> list[Transition]:
        """Lists each state that the conflict has entered, with the time and with who or what moved it there."""
        return [
            Transition(number, state, self._actor_of(state), self.entered_at.get(state), self._transition_note(state))
            for number, state in enumerate(self.states, 1)
        ]

    def _actor_of(self, state: State) -> str:
        if state in (State.DECIDED, State.CANCELLED) and self.decided_by:
            return self.decided_by
        return self.node if state == State.CONFIRMED and self.plan.rule.written_on("ship") else AUTOMATIC

    def _transition_note(self, state: State) -> str:
        """Returns the note on entering a state. It repeats only Hawser's own reasons, as a person's can quote a row."""
        match state:
            case State.AUTO_ARBITRATING:
                return f"The rule's strategy is {self.plan.rule.policy.strategy}."
            case State.DECIDED if self.verdict:
                reason = self.verdict.ruling.reason if self.verdict.decided_by == AUTOMATIC else ""
                return f"Took {self.verdict.ruling.taken}, at revision {self.verdict.revision}. {reason}"
            case State.AWAITING_MANUAL | State.CONFIRMED | State.EXPIRED | State.CANCELLED if state == self.state:
                return self._describe_state()
        return ""

    @property
    def shore_key(self) -> Row:
        """The key of the shore's row. It differs from `key` if the two rows collide on a unique key."""
        return self.evidence.rival.key if self.evidence.rival else self.key

    @property
    def shore_identity(self) -> bytes:
        return self.evidence.rival.identity if self.evidence.rival else self.identity

    @property
    def undecided(self) -> bool:
        return self.state in (State.DETECTED, State.AWAITING_MANUAL)

    @property
    def has_evidence(self) -> bool:
        """Whether the shore's row has been read, and the ship's row has arrived or an obstacle takes its place."""
        evidence = self.evidence
        return bool(evidence.shore and (evidence.ship or evidence.obstacle))

    @property
    def is_verdict_outdated(self) -> bool:
        """Whether there is no verdict, or the evidence has changed since the verdict was made."""
        if self.verdict and self.new_key and self.verdict.assignment == self.plan.assignment.id:
            # The ship's later writes move with its record, and the shore's are checked when the verdict is applied.
            return False
        return self.verdict is None or self.verdict.revision != self.revision

    @property
    def new_key(self) -> Row | None:
        """The key to which the verdict moves the ship's record, if it keeps both records."""
        return self.verdict.ruling.new_key if self.verdict else None

    def escalate_in_seconds(self, now: datetime) -> float | None:
        """Returns the time until escalation: 0 if it is due, or None if the conflict has escalated or closed."""
        if self.overdue or not is_open(self.state):
            return None
        return max(0, parse_seconds(self.plan.rule.policy.escalate_after) - (now - self.since).total_seconds())

    def adopt_plan(self, plan: Plan) -> bool:
        """Switches to the plan if it is a later version of the rule.

        Returns whether the evidence had to be converted to other columns, which raises the revision.
        """
        if plan.assignment.id <= self.plan.assignment.id:
            return False
        former = self.plan
        self.plan = plan
        if plan.columns == former.columns:
            return False
        self.evidence = self.evidence.converted(former, plan)
        self.revision += 1
        return True

    def decide(self, ruling: Ruling, actor: str) -> None:
        """Makes the ruling the conflict's verdict, and marks the ship's edits so far as decided."""
        self.move(State.DECIDED)
        self.verdict = Verdict(ruling, actor, self.revision, self.evidence, self.epoch, self.plan.assignment.id)
        edits = tuple(edit._replace(decided=True) for edit in self.evidence.edits)
        self.evidence = self.evidence._replace(edits=edits)
        self.decided_by = actor
        self.reason = ruling.reason

    def decide_by_hand(self, ruling: Ruling, person: str) -> None:
        """Makes a person's ruling the verdict, also if the conflict has not yet been left to a person."""
        if self.state == State.DETECTED:
            self.move(State.AWAITING_MANUAL)
        self.decide(ruling, person)

    def advance(self, now_utc: datetime) -> bool:
        """Makes the next transition if it needs neither a person nor a database. Returns whether it made one."""
        evidence, plan = self.evidence, self.plan
        before = self.state
        match self.state:
            case State.DETECTED if self.has_evidence and not self.blocked_by:
                if evidence.obstacle or evidence.rival or not may_be_automatic(plan, evidence):
                    self._arbitrate(now_utc)
                elif self.backlog_arrived:
                    self.move(State.AUTO_ARBITRATING)
            case State.AUTO_ARBITRATING:
                self._arbitrate(now_utc)
            case State.AWAITING_MANUAL if evidence.all_equal(plan) or evidence.postponed or self.reason is None:
                self._arbitrate_again(now_utc)
            case State.DECIDED if not self.blocked_by:
                self.move(State.NOTIFIED)
        return self.state != before

    def reconsider(self) -> None:
        """Withdraws the reason why a person must decide, after a record that this one depends on has got a new key."""
        if self.state == State.AWAITING_MANUAL:
            self.reason = None

    def _arbitrate_again(self, now_utc: datetime) -> None:
        """Decides a conflict that waits for a person, if it no longer needs one."""
        ruling = arbitrate(self.plan, self.evidence, now_utc)
        if isinstance(ruling, Ruling) and not self.blocked_by:
            self.decide(ruling, AUTOMATIC)
        elif isinstance(ruling, str) and self.evidence.shore and (self.reason is None or self.evidence.parent_resets):
            self.reason = ruling

    def _arbitrate(self, now_utc: datetime) -> None:
        if isinstance(ruling := arbitrate(self.plan, self.evidence, now_utc), Ruling):
            self.decide(ruling, AUTOMATIC)
        else:
            self.move(State.AWAITING_MANUAL)
            self.reason = ruling

    def verdict_message(self, verdict: Verdict) -> Change:
        """Returns the verdict as a control message, in the form in which the shore applies it."""
        plan, evidence = self.plan, verdict.evidence
        ship, shore = (plan.baseline(version and version.row) for version in (evidence.ship, evidence.shore))
        key, ship_key = (evidence.rival.key, msgpack.packb(self.key)) if evidence.rival else (self.key, b"")
        body = control.VerdictMessage(self.id, verdict.epoch, ship, evidence.ship_seq, ship_key)
        if new_key := verdict.ruling.new_key:
            latest = plan.baseline(self.evidence.ship and self.evidence.ship.row)
            body = body._replace(ship_baseline=latest, new_key=msgpack.packb(new_key))
        message = control.control_message(plan.assignment.id, Operation.VERDICT, key, body, verdict.ruling.row)
        return message._replace(seq=1, baseline=shore, seen=evidence.shore_seq)

    def confirm(self, verdict: Verdict) -> None:
        """Closes the conflict as confirmed.

        A one-way rule never writes to its source, so a verdict for the target's row leaves the ends different.
        """
        self.move(State.CONFIRMED)
        rule, baseline = self.plan.rule, self.plan.baseline
        source = verdict.evidence.last_written(self.plan, rule.source)
        self.diverged = not rule.two_way and baseline(source and source.row) != baseline(verdict.ruling.row)

    @property
    def summary(self) -> str:
        """The status for users. It goes into workflow histories, so it has no row value and no person's words."""
        return ("Overdue. " if self.overdue and is_open(self.state) else "") + self._describe_state()

    @property
    def summary_with_key(self) -> str:
        """The status for the API. While a related row stops the write, it also names that constraint and key."""
        summary, refusal = self.summary, self.evidence.refusal
        if not (refusal and self.undecided):
            return summary
        if (keyless := without_key(refusal)) in summary:
            return summary.replace(keyless, refusal)
        return f"{summary} The change was set aside: {refusal}."

    def _describe_state(self) -> str:
        match self.state:
            case State.DETECTED:
                return self._describe_wait_before_arbitration()
            case State.AUTO_ARBITRATING:
                return f"Deciding by {self.plan.rule.policy.strategy}."
            case State.AWAITING_MANUAL | State.DECIDED if self.blocked_by:
                return self._describe_blocker()
            case State.AWAITING_MANUAL:
                return f"Waiting for a person. {self.reason}" if self.reason else "Checking whether it can go on."
            case State.DECIDED | State.NOTIFIED:
                return f"Waiting for {self.node if self.applied_on_shore else 'the shore'} to apply the verdict."
            case State.CONFIRMED:
                return "Settled, and the ends stay different: the rule goes one way." if self.diverged else "Settled."
            case State.EXPIRED if self.diverged:
                return "Its ship was retired before the verdict was confirmed, so the ends may differ."
            case State.EXPIRED:
                return "The verdict was no longer safe, and a successor has taken over."
            case State.CANCELLED:
                return "Cancelled. Neither row was changed, so the ends may differ."

    def _describe_blocker(self) -> str:
        return f"Waiting for conflict {self.blocked_by}, over a row that this one may depend on."

    def _describe_wait_before_arbitration(self) -> str:
        if not self.has_evidence:
            return f"Waiting for {self.node} to send its row." if self.evidence.shore else "Reading the shore's row."
        if self.blocked_by:
            return self._describe_blocker()
        return f"Waiting for the rest of the backlog of {self.node}, which includes catch-ups of related rules."
