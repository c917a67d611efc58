"""The activities of the Snapshot workflow. Each is one transaction under the node's lock."""

from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from activities.lifecycles.definitions import implements
from activities.lifecycles.snapshot_steps import SnapshotSteps
from hawser.core.snapshots import status_text
from hawser.core.snapshots.phases import next_phase
from hawser.core.snapshots.record import SnapshotRecord
from hawser.store.db.database import Database, Session
from hawser.store.db.plans import PlanCache
from hawser.store.snapshots import snapshots
from workflows.snapshot import (
    BIND_VERSION,
    CHECK_PRECEDENCE,
    COUNT_DIFFERENCES,
    FINISH_SNAPSHOT,
    READ_SNAPSHOT,
    REQUEST_CHUNKS,
    RETRY_SNAPSHOT,
    START_PHASE,
    ExpectedSnapshot,
    SnapshotView,
)


class SnapshotActivities:
    """A step first repeats the checks of the steps before it, since anything can happen between two transactions."""

    def __init__(self, database: Database) -> None:
        self._database, self._plans = database, PlanCache()

    @implements(READ_SNAPSHOT)
    async def read_snapshot(self, snapshot_id: int) -> SnapshotView:
        async with self._database.session() as session:
            return await self._view(session, await snapshots.read(session, snapshot_id))

    @implements(BIND_VERSION)
    async def bind_version(self, expected: ExpectedSnapshot) -> SnapshotView:
        return await self._take(expected, None)

    @implements(RETRY_SNAPSHOT)
    async def retry_snapshot(self, expected: ExpectedSnapshot) -> SnapshotView:
        return await self._take(expected, SnapshotSteps.retry_if_due)

    @implements(CHECK_PRECEDENCE)
    async def check_precedence(self, expected: ExpectedSnapshot) -> SnapshotView:
        return await self._take(expected, SnapshotSteps.may_leave_phase)

    @implements(REQUEST_CHUNKS)
    async def request_chunks(self, expected: ExpectedSnapshot) -> SnapshotView:
        return await self._take(expected, SnapshotSteps.may_leave_phase)

    @implements(COUNT_DIFFERENCES)
    async def count_differences(self, expected: ExpectedSnapshot) -> SnapshotView:
        return await self._take(expected, SnapshotSteps.end_phase)

    @implements(START_PHASE)
    async def start_phase(self, expected: ExpectedSnapshot) -> SnapshotView:
        return await self._take(expected, lambda steps: steps.go_to(expected.next_phase))

    @implements(FINISH_SNAPSHOT)
    async def finish_snapshot(self, expected: ExpectedSnapshot) -> SnapshotView:
        return await self._take(expected, lambda steps: steps.go_to(None))

    async def _take(
        self, expected: ExpectedSnapshot, step: Callable[[SnapshotSteps], Awaitable[object]] | None
    ) -> SnapshotView:
        """Binds the snapshot to its version, takes the step if it is still in the expected phase, and saves it."""
        async with self._database.transaction() as session:
            snapshot = await snapshots.lock(session, expected.id)
            if snapshot.finished_at:
                return await self._view(session, snapshot)
            steps = await SnapshotSteps.bind(session, self._plans, snapshot)
            if steps and step and snapshot.phase == expected.phase:
                await step(steps)
            await (steps.save() if steps else SnapshotSteps.save_unbound(session, snapshot))
            return await self._view(session, snapshot, must_wait=bool(steps and steps.must_wait))

    async def _view(self, session: Session, snapshot: SnapshotRecord, must_wait: bool = False) -> SnapshotView:
        now = datetime.now(UTC)
        plan = await self._plans.one(session, snapshot.assignment) if snapshot.assignment else None
        return SnapshotView(
            id=snapshot.id,
            node=snapshot.node,
            rule=snapshot.rule,
            state=snapshot.state,
            phase=snapshot.phase,
            next_phase=next_phase(snapshot, trims=bool(plan and plan.trims)),
            summary=status_text.summary(snapshot),
            transitions=snapshot.transitions,
            counts=snapshot.model_dump(include={"rows_done", "rows_total", "rows_written", "failures"}),
            is_finished=snapshot.finished_at is not None,
            can_move=snapshot.can_move,
            must_wait=must_wait,
            retry_in_seconds=snapshot.retry_in_seconds(now) if plan else None,
            quiet_seconds=(now - (snapshot.progress_at or now)).total_seconds(),
        )
