"""The Snapshot workflow takes one initial load, verification, repair, resend, catch-up or slide through its phases.

`hawser.core.snapshots.phases` says which phase follows which. Within a phase, chunk requests and their answers move
outside Temporal, so a history does not grow with the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from temporalio import workflow
from temporalio.common import RawValue

from hawser.core.base.transitions import Transition
from hawser.core.snapshots.record import Phase, SnapshotStatus
from workflows.steps import Step, StepFailedError
from workflows.timeline import Timeline, WorkflowStatus
from workflows.waiting import REREAD, Timer, Waiter

_PROGRESS_SECONDS = 60.0


@dataclass(frozen=True)
class ExpectedSnapshot:
    """A step changes the snapshot only if it is still in this phase, and starts no other phase than `next_phase`."""

    id: int
    phase: Phase | None
    next_phase: Phase | None


@dataclass(frozen=True)
class SnapshotView:
    """A snapshot as PostgreSQL has it."""

    id: int
    node: str
    rule: str
    state: SnapshotStatus
    phase: Phase | None
    next_phase: Phase | None
    """None if the present phase is the last."""
    summary: str
    transitions: list[Transition]
    counts: dict[str, int]
    is_finished: bool
    can_move: bool
    """Both ends run its rule version, and it waits for no person and no retry."""
    must_wait: bool
    """The step has found another snapshot ahead of it, or chunk requests with no answer."""
    retry_in_seconds: float | None
    quiet_seconds: float
    """The time since its last progress."""


READ_SNAPSHOT = Step("read_snapshot", int, SnapshotView)
BIND_VERSION = Step("bind_version", ExpectedSnapshot, SnapshotView)
RETRY_SNAPSHOT = Step("retry_snapshot", ExpectedSnapshot, SnapshotView)
CHECK_PRECEDENCE = Step("check_precedence", ExpectedSnapshot, SnapshotView)
REQUEST_CHUNKS = Step("request_chunks", ExpectedSnapshot, SnapshotView)
COUNT_DIFFERENCES = Step("count_differences", ExpectedSnapshot, SnapshotView)
START_PHASE = Step("start_phase", ExpectedSnapshot, SnapshotView)
FINISH_SNAPSHOT = Step("finish_snapshot", ExpectedSnapshot, SnapshotView)


@workflow.defn(name="Snapshot")
class SnapshotWorkflow:
    """Its id is `snapshot/ID`, and its result is the last state: done, cancelled, or failed for good."""

    _snapshot: SnapshotView

    def __init__(self) -> None:
        self._timeline, self._waiter = Timeline(), Waiter()

    @workflow.run
    async def run(self, snapshot_id: int) -> str:
        while True:
            self._waiter.before_reading()
            try:
                self._follow(await READ_SNAPSHOT(snapshot_id, "Read the snapshot from PostgreSQL"))
                if not self._snapshot.is_finished:
                    await self._advance()
            except StepFailedError as error:
                self._timeline.show_failure(error)
                await self._waiter.wait(self._waiter.back_off())
            else:
                if self._snapshot.is_finished and not self._waiter.is_signalled:
                    return self._snapshot.state
                await self._waiter.wait(self._next_timer())
            self._timeline.continue_as_new_if_long(snapshot_id)

    async def _advance(self) -> None:
        """Takes the snapshot from phase to phase, until it has to wait."""
        await self._take(BIND_VERSION, "Bind it to the rule version that both ends run")
        if self._snapshot.retry_in_seconds == 0:
            await self._take(RETRY_SNAPSHOT, "Try it again")
        while self._snapshot.can_move:
            if self._snapshot.phase in (None, Phase.FILLED):
                await self._take(CHECK_PRECEDENCE, "Check whether another snapshot must go first")
            else:
                await self._take(REQUEST_CHUNKS, f"Request the next chunks for {self._snapshot.phase}")
            if self._snapshot.must_wait:
                return
            if self._snapshot.phase in (Phase.COMPARING, Phase.REPAIRING):
                await self._take(COUNT_DIFFERENCES, "Count the rows that differ")
            if self._snapshot.next_phase:
                await self._take(START_PHASE, f"Start the phase {self._snapshot.next_phase}")
            else:
                await self._take(FINISH_SNAPSHOT, "Finish it, and release those that wait for it")

    def _next_timer(self) -> Timer:
        snapshot = self._snapshot
        match snapshot.state:
            case SnapshotStatus.FAILED if snapshot.retry_in_seconds is not None:
                # The stored time of the retry doubles from 5 seconds up to an hour.
                return Timer("Retry after a failure", snapshot.retry_in_seconds)
            case SnapshotStatus.WAITING if snapshot.retry_in_seconds is not None:
                return Timer("Pause before another pass", snapshot.retry_in_seconds)
            case SnapshotStatus.RUNNING:
                # The longer its ship is silent, the less often it looks.
                return Timer("Show progress", max(_PROGRESS_SECONDS, snapshot.quiet_seconds))
            case _:
                return REREAD

    async def _take(self, step: Step[ExpectedSnapshot, SnapshotView], summary: str) -> None:
        snapshot = self._snapshot
        expected = ExpectedSnapshot(snapshot.id, snapshot.phase, snapshot.next_phase)
        self._follow(await step(expected, f"{snapshot.state}: {summary}"))

    def _follow(self, snapshot: SnapshotView) -> None:
        self._snapshot = snapshot
        self._timeline.index(snapshot.node, [snapshot.rule])
        self._timeline.follow(snapshot.transitions)
        self._timeline.show(snapshot.summary, snapshot.counts)

    @workflow.signal
    def rule_changed(self) -> None:
        """An end has switched to another version of the rule, or to its first."""
        self._waiter.wake()

    @workflow.signal
    def phase_finished(self) -> None:
        """The phase's last chunk request has its answer."""
        self._waiter.wake()

    @workflow.signal
    def chunk_failed(self) -> None:
        """An end could not read or write a chunk."""
        self._waiter.wake()

    @workflow.signal
    def paused(self) -> None:
        """A person has paused it."""
        self._waiter.wake()

    @workflow.signal
    def resumed(self) -> None:
        """A person has resumed or retried it, or its source can read the table again."""
        self._waiter.wake()

    @workflow.signal
    def unblocked(self) -> None:
        """The snapshot or the halt that it waited for has ended."""
        self._waiter.wake()

    @workflow.signal
    def interrupted(self) -> None:
        """What it has compared no longer holds, so it starts over or fails."""
        self._waiter.wake()

    @workflow.signal
    def cancelled(self) -> None:
        """It is no longer needed."""
        self._waiter.wake()

    @workflow.signal(dynamic=True)
    def other_signal(self, _name: str, _arguments: Sequence[RawValue]) -> None:
        self._waiter.wake()

    @workflow.query
    def status(self) -> WorkflowStatus:
        return self._timeline.status(self._waiter)
