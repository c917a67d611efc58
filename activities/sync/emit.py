"""The `emit` activity: runs the loops of the shore's capture. See hawser/site/capture/supervisor.py."""

import asyncio

from temporalio import activity

from activities.sync.intake import ShoreIntake
from activities.sync.routes import ShoreRuleStager
from hawser.core.base.errors import full_stop
from hawser.core.base.units import format_duration
from hawser.core.capture.cursor import Cursor
from hawser.core.link.quotas import binlog_alarms
from hawser.core.messages import chunks
from hawser.core.rules.plan import Plan
from hawser.retry import Loop, RetryPolicy, exponential_backoff, first_failure, running
from hawser.settings import ShoreSettings
from hawser.shore import restore_recovery
from hawser.shore.shore_evidence import shore_renames
from hawser.site.capture import kafka
from hawser.site.capture.scanner import OpenQueue
from hawser.site.capture.supervisor import CaptureSupervisor
from hawser.site.capture.watermarks import WatermarkReader
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.markers import STALLED_SECONDS
from hawser.store.db import journal
from hawser.store.db.database import Database
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import downlink_queries, emission
from hawser.store.rules import rule_queries
from hawser.store.snapshots import snapshot_queries
from workflows.signatures import EMIT, PumpRun

_TIDY_SECONDS = 20
_CHUNK_REQUESTS_AT_ONCE = 50
_STALL_REASON = f"Nothing captured on the shore for over {format_duration(STALLED_SECONDS)}."


class ShoreCapture(CaptureSupervisor):
    """The shore's capture, with its cursor and its health in PostgreSQL."""

    def __init__(self, database: Database, pool: MySQLPool, settings: ShoreSettings) -> None:
        policy = RetryPolicy(exponential_backoff(settings.backoff_max_seconds), log_text="the shore's {} failed")
        watermarks = WatermarkReader(pool, "shore", shore_renames(database.session))
        super().__init__(settings, pool, watermarks, policy, poll_seconds=30)
        self._database, self._plans = database, PlanCache()
        self._health = Loop("health", self._save_health, policy, pause_seconds=2)

    def wake(self, _subject: str | None) -> None:
        self.rules.wake.set()

    def wake_reader(self, _node: str | None) -> None:
        self.chunks.wake.set()

    @activity.defn(name=EMIT)
    async def emit(self, run: PumpRun) -> None:
        """Runs the loops until the run's time is over, or the worker shuts down."""
        self._progressed_at, self.has_progressed = self._clock.monotonic(), False
        async with running([*self.loops, self._health]):
            for _ in range(run.seconds):
                if activity.is_worker_shutdown():
                    break
                activity.heartbeat()
                await asyncio.sleep(1)

    def _new_intake(self, open_queue: OpenQueue) -> ShoreIntake:
        return ShoreIntake(self._database, self._pool, self._watermarks, open_queue)

    async def _read_cursor(self) -> Cursor:
        async with self._database.session() as session:
            cursor, moves = await emission.read_cursor(session)
        return cursor.model_copy(update={"moves": moves})

    def _has_recovered(self, cursor: Cursor) -> bool:
        return cursor.moves > 0

    async def _store_rewound(self, cursor: Cursor) -> None:
        """Stores nothing if another worker has moved the cursor meanwhile. The capture then only repeats itself."""
        async with self._database.session() as session:
            await downlink_queries.move_cursor(session, cursor.moves, cursor.model_dump(mode="json"))

    async def _after_pulse(self, mysql: MySQL) -> None:
        async with self._database.session() as session:
            await restore_recovery.tick(session, mysql)

    async def _stager_if_due(self) -> ShoreRuleStager | None:
        async with self._database.session() as session:
            return None if await rule_queries.shore_has_switched(session, None) else ShoreRuleStager(self._database)

    async def _chunk_requests(self) -> list[tuple[chunks.ChunkRequest, Plan]]:
        async with self._database.session() as session:
            bodies = await snapshot_queries.chunk_requests_for_shore(session, _CHUNK_REQUESTS_AT_ONCE)
            requests = [chunks.unpack(chunks.ChunkRequest, body) for body in bodies]
            plans = await self._plans.get(session, {request.assignment for request in requests})
        return [(request, plans[request.assignment]) for request in requests]

    async def _tidy(self) -> None:
        """Trims all that intake has read. That is safe in PostgreSQL, so no ship's absence holds Kafka back."""
        await asyncio.sleep(_TIDY_SECONDS)
        async with self._database.session() as session:
            await downlink_queries.compact_seen(session)
        if (offset := (await self._read_cursor()).offset) and not self.intake.failure:
            await kafka.trim(self._kafka, offset)

    async def _save_health(self) -> None:
        """Stores the capture's state, and updates its alerts. A run that is starting keeps the stored state."""
        async with self._database.transaction() as session:
            stored = await downlink_queries.shore_intake_state(session)
            cursor, _ = await emission.read_cursor(session)
            if failure := first_failure(self.loops):
                failure = failure._replace(reason=full_stop(failure.reason))
            status = self._status(cursor, failure, "hawser shore recover", _STALL_REASON)
            state = stored.state if status.state == "starting" else status.state
            if status.state != "starting" and (stored.state, stored.reason) != (state, status.reason):
                await downlink_queries.set_shore_state(session, state, status.reason)
                await journal.set_alert(session, "shore_capture", None, None, status.reason)
            alarm = next(binlog_alarms(self._retention_seconds, self._behind_seconds(cursor, state)), None)
            await journal.set_alert(session, "binlog_expiring", None, None, alarm.message if alarm else None)
