"""The Conflict workflow takes one conflict from DETECTED to CONFIRMED, EXPIRED or CANCELLED.

`hawser.core.conflicts.states` has the table of transitions. People (through the API) and the ship's answers (through
the applier) also move a conflict, so each step returns the stored list of transitions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio import workflow
from temporalio.common import RawValue

from hawser.core.base.transitions import Transition
from hawser.core.conflicts.states import State, is_open
from workflows.steps import Step, StepFailedError
from workflows.timeline import Timeline, WorkflowStatus
from workflows.waiting import REREAD, RETRY_LIMIT_SECONDS, Timer, Waiter


@dataclass(frozen=True)
class ExpectedConflict:
    """A step makes no transition unless the conflict is still in this state."""

    id: int
    state: State


@dataclass(frozen=True)
class ConflictView:
    """A conflict as PostgreSQL has it, without its rows."""

    id: int
    node: str
    rule: str
    state: State
    summary: str
    transitions: list[Transition]
    revision: int
    needs_shore_row: bool
    """The shore's row may differ from the evidence."""
    applied_on_shore: bool
    escalate_in_seconds: float | None
    """None once it is overdue or closed."""
    is_failing: bool
    """PostgreSQL still shows operators the failure of an earlier step."""
    retry_limit_seconds: float


READ_CONFLICT = Step("read_conflict", int, ConflictView)
ESCALATE = Step("escalate", ExpectedConflict, ConflictView)
READ_SHORE_ROW = Step("read_shore_row", ExpectedConflict, ConflictView)
ARBITRATE = Step("arbitrate", ExpectedConflict, ConflictView)
RELEASE_VERDICT = Step("release_verdict", ExpectedConflict, ConflictView)
APPLY_VERDICT = Step("apply_verdict", ExpectedConflict, ConflictView)
CLOSE_CONFLICT = Step("close_conflict", ExpectedConflict, ConflictView)
CLEAR_FAILURE = Step("clear_failure", ExpectedConflict, ConflictView)


@workflow.defn(name="Conflict")
class ConflictWorkflow:
    """Its id is `conflict/ID`, and its result is the last state."""

    _conflict: ConflictView

    def __init__(self) -> None:
        self._timeline, self._waiter = Timeline(), Waiter()

    @workflow.run
    async def run(self, conflict_id: int) -> str:
        retry_limit_seconds = RETRY_LIMIT_SECONDS
        while True:
            self._waiter.before_reading()
            try:
                self._follow(await READ_CONFLICT(conflict_id, "Read the conflict from PostgreSQL"))
                retry_limit_seconds = self._conflict.retry_limit_seconds
                await self._advance()
            except StepFailedError as error:
                self._timeline.show_failure(error)
                await self._waiter.wait(self._waiter.back_off(retry_limit_seconds))
            else:
                if not is_open(self._conflict.state) and not self._waiter.is_signalled:
                    return self._conflict.state
                await self._waiter.wait(self._next_timer())
            self._timeline.continue_as_new_if_long(conflict_id)

    async def _advance(self) -> None:
        """Takes the conflict from state to state, until it has to wait for evidence, a person or the ship."""
        if self._conflict.escalate_in_seconds == 0:
            await self._take(ESCALATE, "Escalate: it is open for longer than escalate_after")
        state = None
        while state != self._conflict.state:
            state = self._conflict.state
            await self._take_steps_of(state)
        if self._conflict.is_failing:
            await self._take(CLEAR_FAILURE, "Clear the failure that operators were shown")

    async def _take_steps_of(self, state: State) -> None:
        match state:
            case State.DETECTED | State.AWAITING_MANUAL:
                if self._conflict.needs_shore_row:
                    await self._take(READ_SHORE_ROW, "Read the shore's row into the evidence")
                await self._take(ARBITRATE, "Check whether the evidence lets it go on")
            case State.AUTO_ARBITRATING:
                await self._take(ARBITRATE, "Decide by the rule's strategy")
            case State.DECIDED:
                await self._take(RELEASE_VERDICT, "Mark the verdict as ready to apply")
            case State.NOTIFIED:
                if not self._conflict.applied_on_shore:
                    await self._take(APPLY_VERDICT, "Apply the verdict on the shore, and send it to the ship")
            case State.CONFIRMED | State.EXPIRED | State.CANCELLED:
                await self._take(CLOSE_CONFLICT, "Delete the verdict's ledger row, if there is one")

    def _next_timer(self) -> Timer:
        seconds = self._conflict.escalate_in_seconds
        return REREAD if seconds is None else Timer("escalate_after", seconds)

    async def _take(self, step: Step[ExpectedConflict, ConflictView], summary: str) -> None:
        expected = ExpectedConflict(self._conflict.id, self._conflict.state)
        self._follow(await step(expected, f"{expected.state}: {summary}"))

    def _follow(self, conflict: ConflictView) -> None:
        self._conflict = conflict
        self._timeline.index(conflict.node, [conflict.rule])
        self._timeline.follow(conflict.transitions)
        self._timeline.show(conflict.summary, {"revision": conflict.revision})

    @workflow.signal
    def evidence_changed(self) -> None:
        """The conflict has opened, or an end has written its row again."""
        self._waiter.wake()

    @workflow.signal
    def operator_acted(self) -> None:
        """A person has decided or cancelled it, or retired its ship."""
        self._waiter.wake()

    @workflow.signal
    def verdict_answered(self) -> None:
        """The ship has applied or refused the verdict."""
        self._waiter.wake()

    @workflow.signal
    def unblocked(self) -> None:
        """The backlog, the catch-up or the other conflict that it waited for has ended."""
        self._waiter.wake()

    @workflow.signal
    def left_set(self) -> None:
        """A ConflictSet has handed it over, because it needs a person or its step has failed."""
        self._waiter.wake()

    @workflow.signal(dynamic=True)
    def other_signal(self, _name: str, _arguments: Sequence[RawValue]) -> None:
        self._waiter.wake()

    @workflow.query
    def status(self) -> WorkflowStatus:
        return self._timeline.status(self._waiter)
