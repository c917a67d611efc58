"""The ConflictSet workflow decides a storm of conflicts on one rule and ship, many in each step.

The conflicts go through the same states as in the Conflict workflow. One that needs a person, or whose step fails,
leaves the set and gets a Conflict workflow of its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from temporalio import workflow
from temporalio.common import RawValue

from hawser.core.conflicts.record import AUTOMATIC
from workflows.steps import Step, StepFailedError
from workflows.timeline import Timeline, WorkflowStatus
from workflows.waiting import REREAD, RETRY_LIMIT_SECONDS, Timer, Waiter

_PAUSE_SECONDS = 0.2
"""The wait after a set that was not full, which lets the next one fill."""
_LEAST_ESCALATION_SECONDS = 10


class SetState(StrEnum):
    """The states of the workflow itself."""

    DECIDING = "deciding"
    WAITING = "waiting"
    """Each of its open conflicts waits for the ship, a catch-up or another conflict."""
    SETTLED = "settled"


@dataclass(frozen=True)
class ConflictSetView:
    """The conflicts of one rule and ship that have no workflow of their own, and the next ones that need a step."""

    node: str
    rule: str
    open_by_state: dict[str, int]
    undecided: list[int]
    decided: list[int]
    """Their verdicts are still to be applied on the shore."""
    others: list[int]
    """They wait for the ship and may be overdue, or they have closed."""
    is_full: bool
    """More conflicts need a step than these lists hold."""
    escalate_in_seconds: float | None
    retry_limit_seconds: float


@dataclass(frozen=True)
class SetResult:
    """What one step has made of its conflicts."""

    outcomes: list[str]
    """For each state and winner, how many conflicts are there now, and their ids."""
    decided: list[int]


READ_CONFLICT_SET = Step("read_conflict_set", str, ConflictSetView)
RECHECK_CONFLICTS = Step("recheck_conflicts", str, int)
READ_SHORE_ROWS = Step("read_shore_rows", list[int], list[int])
ARBITRATE_SET = Step("arbitrate_set", list[int], SetResult)
APPLY_VERDICTS = Step("apply_verdicts", list[int], SetResult)
CLOSE_CONFLICTS = Step("close_conflicts", list[int], SetResult)


@workflow.defn(name="ConflictSet")
class ConflictSetWorkflow:
    """Its id is `conflict_set/NODE/RULE`."""

    def __init__(self) -> None:
        self._timeline, self._waiter = Timeline(), Waiter()

    @workflow.run
    async def run(self, subject: str) -> str:
        retry_limit_seconds, timer_has_fired = RETRY_LIMIT_SECONDS, False
        while True:
            self._waiter.before_reading()
            try:
                if timer_has_fired:
                    await RECHECK_CONFLICTS(subject, "Find the conflicts that are overdue, or may go on")
                    timer_has_fired = False
                conflicts = await READ_CONFLICT_SET(subject, "Read the next set of conflicts from PostgreSQL")
                retry_limit_seconds = conflicts.retry_limit_seconds
                match self._follow(conflicts):
                    case SetState.DECIDING:
                        await self._decide(conflicts)
                    case SetState.WAITING:
                        await self._waiter.wait(_next_timer(conflicts))
                        timer_has_fired = not self._waiter.is_signalled
                    case SetState.SETTLED if not self._waiter.is_signalled:
                        return SetState.SETTLED
            except StepFailedError as error:
                self._timeline.show_failure(error)
                # A storm sends signals all the time, and they would cut each back-off short.
                await self._waiter.wait(self._waiter.back_off(retry_limit_seconds), ignore_signals=True)
            self._timeline.continue_as_new_if_long(subject)

    async def _decide(self, conflicts: ConflictSetView) -> None:
        """Takes one set of conflicts as far as the shore can take them without the ship."""
        decided = conflicts.decided
        if conflicts.undecided:
            read = await READ_SHORE_ROWS(conflicts.undecided, f"Read the shore's rows: {len(conflicts.undecided)}")
            result = await ARBITRATE_SET(read, f"Decide by the rule's strategy: {len(read)}")
            self._note(result)
            decided = sorted(decided + result.decided)
        if decided:
            self._note(await APPLY_VERDICTS(decided, f"Apply verdicts on the shore, and send them: {len(decided)}"))
        if conflicts.others:
            self._note(await CLOSE_CONFLICTS(conflicts.others, f"Close or escalate: {len(conflicts.others)}"))
        if not conflicts.is_full:
            await workflow.sleep(_PAUSE_SECONDS, summary="Let the next set fill")

    def _follow(self, conflicts: ConflictSetView) -> SetState:
        open_count = sum(conflicts.open_by_state.values())
        if conflicts.undecided or conflicts.decided or conflicts.others:
            state, summary = SetState.DECIDING, f"Deciding conflicts in sets. Open: {open_count:,}."
        elif open_count:
            state = SetState.WAITING
            summary = f"Waiting for {conflicts.node}, or for related catch-ups and conflicts. Open: {open_count:,}."
        else:
            state, summary = SetState.SETTLED, "Each conflict has closed, or has a workflow of its own."
        self._timeline.index(conflicts.node, [conflicts.rule])
        self._timeline.enter(state, AUTOMATIC)
        self._timeline.show(summary, conflicts.open_by_state)
        return state

    def _note(self, result: SetResult) -> None:
        if result.outcomes:
            self._timeline.note(SetState.DECIDING, AUTOMATIC, note=" ".join(result.outcomes))

    @workflow.signal
    def evidence_changed(self) -> None:
        """A conflict has opened, or an end has written one of their rows again."""
        self._waiter.wake()

    @workflow.signal
    def verdict_answered(self) -> None:
        """The ship has applied or refused a verdict."""
        self._waiter.wake()

    @workflow.signal
    def unblocked(self) -> None:
        """A backlog, a catch-up or another conflict that some waited for has ended."""
        self._waiter.wake()

    @workflow.signal
    def operator_acted(self) -> None:
        """A person has taken a conflict out of the set, or retired the ship."""
        self._waiter.wake()

    @workflow.signal(dynamic=True)
    def other_signal(self, _name: str, _arguments: Sequence[RawValue]) -> None:
        self._waiter.wake()

    @workflow.query
    def status(self) -> WorkflowStatus:
        return self._timeline.status(self._waiter)


def _next_timer(conflicts: ConflictSetView) -> Timer:
    seconds = conflicts.escalate_in_seconds
    return REREAD if seconds is None else Timer("escalate_after", max(_LEAST_ESCALATION_SECONDS, seconds))
