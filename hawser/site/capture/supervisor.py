"""The loops that keep a site's capture running, and what they show of its health.

- `intake` reads Kafka. If the capture has lost its place, it sends the capture back, or else skips the gap.
- `markers` writes a pulse every few seconds, so a capture that works is never silent.
- `capture` restarts a capture that has fallen silent.
- `rules` requests a switch when other rules are due.
- `chunks` reads the chunks that snapshots have requested.
- `tidy` trims Kafka.
"""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.link.protocol import CaptureState, CaptureStatus
from hawser.core.messages.chunks import ChunkRequest
from hawser.core.rules.plan import Plan
from hawser.retry import Loop, LoopFailure, RetryPolicy
from hawser.settings import SiteSettings
from hawser.site.capture import kafka
from hawser.site.capture.connect import CaptureFailedError, ConnectClient
from hawser.site.capture.continuity import CaptureGapError, RewindDueError
from hawser.site.capture.intake import Intake
from hawser.site.capture.routes import RuleStager, request_switch
from hawser.site.capture.scanner import OpenQueue
from hawser.site.capture.watermarks import WatermarkReader
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.markers import PULSE_SECONDS, STALLED_SECONDS, retention_seconds, write_pulse

log = logging.getLogger(__name__)
_SILENT_SECONDS = 2 * PULSE_SECONDS


class CaptureSupervisor(ABC):
    """Owns the capture's loops. Each end supplies the calls to its own storage, and runs `loops`."""

    def __init__(
        self,
        settings: SiteSettings,
        pool: MySQLPool,
        watermarks: WatermarkReader,
        policy: RetryPolicy,
        poll_seconds: float,
    ) -> None:
        """`poll_seconds` is how often it checks for new rules and chunk requests, if nothing wakes those loops."""
        self._kafka, self._connect = settings.kafka, ConnectClient(settings.capture_url)
        self._pool, self._watermarks, self._clock = pool, watermarks, policy.clock
        self.intake = Loop("intake", self._run_intake, policy)
        self.markers = Loop("markers", self._write_pulse, policy, PULSE_SECONDS)
        self.watchdog = Loop("capture", self._restart_if_silent, policy, PULSE_SECONDS)
        self.rules = Loop("rules", self._switch_rules, policy, poll_seconds)
        self.chunks = Loop("chunks", self._read_chunks, policy, poll_seconds)
        self.loops = [
            self.intake,
            self.markers,
            self.watchdog,
            self.rules,
            self.chunks,
            Loop("tidy", self._tidy, policy),
        ]
        self._progressed_at, self.has_progressed = self._clock.monotonic(), False
        """When intake last advanced in the binlog, or else when the loops started."""
        self.queue_end, self._has_read_all = 0, False
        """The next offset that Kafka will write, as last seen, and whether intake's last read has reached it."""
        self._retention_seconds: int | None = None

    async def _run_intake(self) -> None:
        open_queue = partial(kafka.open_queue, self._kafka)
        intake = self._new_intake(open_queue)
        async with open_queue() as queue, aclosing(intake):
            _, self.queue_end = await queue.bounds()
            while True:
                try:
                    await self._read_or_rewind(intake, queue)
                except CaptureGapError as cause:
                    async with self._connect.reposition_lock:
                        await intake.skip_gap(before := await self._read_cursor(), self._connect, queue, cause)
                    self.markers.wake.set()
                    self._record_progress(before, await self._read_cursor())
                self.intake.record_success()

    async def _read_or_rewind(self, intake: Intake[Any], queue: kafka.CaptureQueue) -> None:
        cursor = await self._read_cursor()
        if cursor.offset is None:
            cursor.offset = await queue.start(self._has_recovered(cursor))
        try:
            if records := await queue.read(cursor.offset, _SILENT_SECONDS):
                self.queue_end = queue.end
                self._record_progress(cursor, await intake.process(cursor, records))
                self._has_read_all = records[-1].offset + 1 >= queue.end
                # Records that were fetched ahead arrive without a wait, so the other loops might never get to run.
                await asyncio.sleep(0)
        except (RewindDueError, kafka.QueueLostError) as cause:
            async with self._connect.reposition_lock:
                await self._rewind(queue, cause)

    async def _rewind(self, queue: kafka.CaptureQueue, cause: HawserError) -> None:
        """Sends the capture back to the cursor when its offsets or Kafka's records are lost. The binlog may be whole.

        The cursor moves to Kafka's end, where the repeats will arrive. After a crash before the capture has resumed,
        intake meets the same error and rewinds again.
        """
        cursor = await self._read_cursor()
        if cursor.offset is None:
            return
        if cursor.restart is None:
            raise CaptureGapError(str(cause))
        log.warning("%s The capture starts again at %s:%d", cause, cursor.restart.file, cursor.restart.offset)
        await self._connect.stop_at(cursor.restart)
        _, cursor.offset = await queue.bounds()
        cursor.next_number, cursor.rewound = 0, True
        await self._store_rewound(cursor)
        await self._connect.resume()

    def _record_progress(self, before: Cursor, after: Cursor) -> None:
        # A capture that fails and is restarted repeats itself, which is no progress.
        if after.position != before.position:
            self._progressed_at, self.has_progressed = self._clock.monotonic(), True
        if after.rules_generation != before.rules_generation or not before.pulse:
            self.rules.wake.set()

    @property
    def silent_seconds(self) -> float:
        return self._clock.monotonic() - self._progressed_at

    async def _write_pulse(self) -> None:
        async with self._pool.connection() as mysql:
            await write_pulse(mysql, (await self._read_cursor()).pulse)
            await self._after_pulse(mysql)
            self._retention_seconds = await retention_seconds(mysql)

    async def _restart_if_silent(self) -> None:
        # Pulses show that the capture works. Only their absence is a reason to ask Kafka Connect.
        while self.silent_seconds > _SILENT_SECONDS:
            await self._connect.restart_if_needed(self._pool, self.silent_seconds)
            # After a failure, RUNNING may only be the start of the next. So that failure stands until a pulse arrives.
            if not (self.watchdog.failure and self.watchdog.failure.kind is CaptureFailedError):
                break
            await self._clock.sleep(PULSE_SECONDS)

    async def _switch_rules(self) -> None:
        # A marker from before the capture's own start would never arrive.
        if (await self._read_cursor()).pulse and (stager := await self._stager_if_due()):
            await request_switch(self._pool, stager)

    async def _read_chunks(self) -> float | None:
        if requests := await self._chunk_requests():
            await self._watermarks.read(requests)
        return 0 if requests else None

    def _status(
        self, cursor: Cursor, failure: LoopFailure | None, recover_command: str, stall_reason: str
    ) -> CaptureStatus:
        """Returns the capture's status, given the failure to show. It is "starting" until the loops have seen more."""
        status = cursor.status("streaming" if self.has_progressed else "starting")
        if failure and issubclass(failure.kind, CaptureGapError | kafka.QueueGapError):
            status.state, status.reason = "blocked", f"{failure.reason} To go on: {recover_command}"
        elif failure:
            status.state, status.reason = "failed", failure.reason[:1000]
        elif self.silent_seconds > STALLED_SECONDS and status.state != "failed":
            status.state, status.reason = "stalled", stall_reason
        return status

    def _behind_seconds(self, cursor: Cursor, state: CaptureState) -> float:
        """Returns how far the capture is behind MySQL, or 0 while intake's own lag or block hides that."""
        is_measurable = (self._has_read_all or self.silent_seconds > _SILENT_SECONDS) and state != "blocked"
        return self._clock.now().timestamp() - cursor.pulse_ms / 1000 if cursor.pulse_ms and is_measurable else 0

    @abstractmethod
    def _new_intake(self, open_queue: OpenQueue) -> Intake[Any]: ...

    @abstractmethod
    async def _read_cursor(self) -> Cursor: ...

    @abstractmethod
    def _has_recovered(self, cursor: Cursor) -> bool:
        """Returns whether a cursor that has read nothing yet comes from a recovery, rather than from a first start."""

    @abstractmethod
    async def _store_rewound(self, cursor: Cursor) -> None:
        """Stores a cursor that has moved to Kafka's end, and is otherwise as it was read."""

    @abstractmethod
    async def _after_pulse(self, mysql: MySQL) -> None:
        """Writes this end's other markers."""

    @abstractmethod
    async def _stager_if_due(self) -> RuleStager | None:
        """Returns the stager of the next rules, or None if the right ones are running."""

    @abstractmethod
    async def _chunk_requests(self) -> Sequence[tuple[ChunkRequest, Plan]]:
        """Returns the oldest chunk requests that this end has not read yet."""

    @abstractmethod
    async def _tidy(self) -> None:
        """Waits for a while, and then trims Kafka and the end's own storage."""
