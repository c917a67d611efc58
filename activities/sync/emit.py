"""The `emit` activity: keeps the shore's capture in sight, and its intake running."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from random import Random

from temporalio import activity

from activities.sync.intake import Intake
from activities.sync.routes import stage
from hawser.cancellation import stray_cancellation_as_error
from hawser.core.base.errors import HawserError, full_stop
from hawser.core.base.pacing import backoff_seconds, worth_logging
from hawser.core.base.units import format_duration
from hawser.core.link.protocol import CaptureState
from hawser.core.link.quotas import binlog_alarms
from hawser.core.messages import chunks
from hawser.logs import describe_error
from hawser.settings import ShoreSettings
from hawser.shore import restore_recovery
from hawser.shore.shore_evidence import shore_renames
from hawser.site.capture import kafka
from hawser.site.capture.connect import ConnectClient
from hawser.site.capture.continuity import CaptureGapError
from hawser.site.capture.rewinding import REWIND_ERRORS, rewind
from hawser.site.capture.watermarks import WatermarkReader
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.markers import PULSE_SECONDS, STALLED_SECONDS, retention_seconds, write_pulse
from hawser.store.db import journal
from hawser.store.db.database import Database
from hawser.store.db.plans import Plans
from hawser.store.downlink import emission
from workflows.signatures import EMIT, PumpRun

log = logging.getLogger(__name__)
_TIDY_SECONDS = 20
_ASKS_AT_ONCE = 50


class Emitting:
    def __init__(self, database: Database, pool: MySQLPool, settings: ShoreSettings) -> None:
        self._database, self._pool, self._settings = database, pool, settings
        self._connect, self._random, self._rules_due = ConnectClient(settings.capture_url), Random(), asyncio.Event()
        self._troubles: dict[str, tuple[CaptureState, str, int]] = {}
        self._started_at, self._retention_seconds, self._read_all = 0.0, 0, False
        self._captured_at: float | None = None
        self._watermarks = WatermarkReader(pool, "shore", shore_renames(database.session))
        self._plans, self._asks_due = Plans(), asyncio.Event()

    def wake(self, _subject: str | None) -> None:
        self._rules_due.set()

    def wake_reader(self, _node: str | None) -> None:
        self._asks_due.set()

    @activity.defn(name=EMIT)
    async def emit(self, shift: PumpRun) -> None:
        self._started_at, self._captured_at = asyncio.get_running_loop().time(), None
        loops = {"intake": self._take_in, "markers": self._mark, "capture": self._watch, "rules": self._keep_rules}
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(self._keep_going(name, loop))
                for name, loop in (
                    *loops.items(),
                    ("chunks", self._read),
                    ("tidy", self._tidy),
                    ("health", self._save_health),
                )
            ]
            for _ in range(shift.seconds):
                if activity.is_worker_shutdown():
                    break
                activity.heartbeat()
                await asyncio.sleep(1)
            for task in tasks:
                task.cancel()

    async def _keep_going(self, name: str, turn: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                with stray_cancellation_as_error():
                    await turn()
                self._troubles.pop(name, None)
            except Exception as error:
                failures = self._troubles.get(name, ("", "", 0))[2] + 1
                reason = full_stop(describe_error(error))
                if isinstance(error, kafka.QueueGapError):
                    self._troubles[name] = "blocked", f"{reason} To go on: hawser shore recover", failures
                else:
                    self._troubles[name] = "failed", reason[:1000], failures
                if worth_logging(failures):
                    unexpected = not isinstance(error, HawserError)
                    log.warning("the shore's %s failed (%d in a row): %s", name, failures, reason, exc_info=unexpected)
                await asyncio.sleep(backoff_seconds(failures, self._settings.backoff_max_seconds, self._random))

    async def _take_in(self) -> None:
        open_queue = partial(kafka.open_queue, self._settings.kafka)
        intake = Intake(self._database, self._pool, self._watermarks, open_queue)
        async with open_queue() as queue:
            while True:
                try:
                    await self._take_or_rewind(intake, queue)
                except CaptureGapError as why:
                    async with self._connect.reposition_lock:
                        await intake.go_past_gap(self._connect, queue, why)
                self._troubles.pop("intake", None)

    async def _take_or_rewind(self, intake: Intake, queue: kafka.CaptureQueue) -> None:
        try:
            await self._take_records(intake, queue)
        except REWIND_ERRORS as why:
            await self._rewind(queue, why)

    async def _take_records(self, intake: Intake, queue: kafka.CaptureQueue) -> None:
        async with self._database.session() as session:
            cursor, moves = await emission.read_cursor(session)
        offset = await queue.start(recovered=moves > 0) if cursor.offset is None else cursor.offset
        if records := await queue.read(offset, 2 * PULSE_SECONDS):
            # A capture that fails and is restarted repeats itself, which is no progress.
            if (await intake.take(cursor, moves, records)).position != cursor.position:
                self._captured_at = asyncio.get_running_loop().time()
            self._read_all = records[-1].offset + 1 >= queue.end
            if not cursor.pulse:
                self._rules_due.set()

    async def _rewind(self, queue: kafka.CaptureQueue, why: HawserError) -> None:
        """If another has moved the cursor meanwhile, the capture only repeats itself."""
        async with self._connect.reposition_lock:
            async with self._database.session() as session:
                cursor, moves = await emission.read_cursor(session)
            if cursor.offset is not None:
                await rewind(self._connect, queue, cursor, why)
                async with self._database.session() as session:
                    await session.value("move_cursor", moves, cursor.model_dump(mode="json"))
                await self._connect.resume()

    async def _read(self) -> None:
        self._asks_due.clear()
        async with self._database.session() as session:
            asks = [
                chunks.unpack(chunks.ChunkRequest, body)
                for (body,) in await session.all("asks_for_shore", _ASKS_AT_ONCE)
            ]
            plans = await self._plans.get(session, {ask.assignment for ask in asks})
        if asks:
            await self._watermarks.read([(ask, plans[ask.assignment]) for ask in asks])
        else:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asks_due.wait(), 30)

    async def _mark(self) -> None:
        async with self._pool.connection() as mysql, self._database.session() as session:
            await write_pulse(mysql, (await emission.read_cursor(session))[0].pulse)
            await restore_recovery.tick(session, mysql)
            self._retention_seconds = await retention_seconds(mysql)
        await asyncio.sleep(PULSE_SECONDS)

    def _silent_seconds(self) -> float:
        return asyncio.get_running_loop().time() - (self._captured_at or self._started_at)

    async def _watch(self) -> None:
        # Pulses show that the capture works. Only their absence is a reason to ask it.
        if self._silent_seconds() > 2 * PULSE_SECONDS:
            await self._connect.restart_if_needed(self._pool, self._silent_seconds())
        self._troubles.pop("capture", None)
        await asyncio.sleep(PULSE_SECONDS)

    async def _keep_rules(self) -> None:
        self._rules_due.clear()
        await stage(self._database, self._pool)
        self._troubles.pop("rules", None)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._rules_due.wait(), 30)

    async def _tidy(self) -> None:
        """What has been read is safe in PostgreSQL, so no ship's absence holds Kafka back."""
        await asyncio.sleep(_TIDY_SECONDS)
        async with self._database.session() as session:
            await session.run("compact_seen")
            cursor, _ = await emission.read_cursor(session)
        if cursor.offset and "intake" not in self._troubles:
            await kafka.trim(self._settings.kafka, cursor.offset)

    async def _save_health(self) -> None:
        async with self._database.transaction() as session:
            (stored,) = await session.all("shore")
            cursor, _ = await emission.read_cursor(session)
            status = cursor.status(*(self._health() or (stored["state"], stored["reason"])))
            state, reason = status.state, status.reason
            if (stored["state"], stored["reason"]) != (state, reason):
                await session.run("set_shore_state", state, reason)
                await journal.set_alert(session, "shore_capture", None, None, reason)
            # While intake works through Kafka, its cursor says nothing of the capture.
            known = self._read_all or self._silent_seconds() > 2 * PULSE_SECONDS
            behind = time.time() - cursor.pulse_ms / 1000 if cursor.pulse_ms and known and state != "blocked" else 0
            alarm = next(binlog_alarms(self._retention_seconds, behind), None)
            await journal.set_alert(session, "binlog_expiring", None, None, alarm.message if alarm else None)
        await asyncio.sleep(2)

    def _health(self) -> tuple[CaptureState, str | None] | None:
        """Gives None while this run has seen nothing that says how the capture is."""
        for name in ("intake", "markers", "capture", "rules", "chunks", "tidy"):
            if name in self._troubles:
                return self._troubles[name][:2]
        if self._silent_seconds() > STALLED_SECONDS:
            return "stalled", f"Nothing captured on the shore for over {format_duration(STALLED_SECONDS)}."
        return ("streaming", None) if self._captured_at else None
