"""The running ship client: a few loops over one state, each of which outlives its own failures."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from random import Random

from hawser.cancellation import stray_cancellation_as_error
from hawser.clock import Clock
from hawser.core.base.errors import HawserError
from hawser.core.base.pacing import backoff_seconds, worth_logging
from hawser.core.base.units import format_duration
from hawser.core.capture.cursor import Cursor
from hawser.core.link.eta import SAMPLE_SECONDS
from hawser.core.link.protocol import CaptureStatus
from hawser.core.messages import chunks
from hawser.core.messages.wire import BadBatchError
from hawser.logs import describe_error
from hawser.settings import ShipSettings
from hawser.site.capture import kafka
from hawser.site.capture.connect import CaptureFailedError, ConnectClient
from hawser.site.capture.continuity import CaptureGapError
from hawser.site.capture.rewinding import REWIND_ERRORS, rewind
from hawser.site.capture.watermarks import WatermarkReader
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.markers import (
    PULSE_SECONDS,
    STALLED_SECONDS,
    Marker,
    retention_seconds,
    write_marker,
    write_pulse,
)
from ship_agent.link import poll_response
from ship_agent.link.gauges import Gauges
from ship_agent.link.heartbeat import HeartbeatSender
from ship_agent.link.http import Link, LinkError
from ship_agent.link.poller import Poller
from ship_agent.link.sender import Sender
from ship_agent.storage import encoded_batches, inbox, plans, queries
from ship_agent.storage.records import Credentials, Health, KafkaTrimPoint, LatestOffer, ResultProgress
from ship_agent.storage.state import ShipState, explain_sqlite_error
from ship_agent.sync import expiry
from ship_agent.sync.activation import activate
from ship_agent.sync.apply import ShipApplyStep
from ship_agent.sync.intake import Intake

log = logging.getLogger(__name__)
_TIDY_SECONDS = 5
_LOOK_ANYWAY_SECONDS = 10
_Loop = Callable[[], Awaitable[None]]
_VITAL_LOOPS = ("intake", "markers", "capture", "rules", "apply", "chunks", "tidy")
_BLOCKING = (CaptureGapError, kafka.QueueGapError)


class ShipClient:
    def __init__(self, settings: ShipSettings, state: ShipState, link: Link, clock: Clock) -> None:
        self._settings, self._state, self._link, self._clock = settings, state, link, clock
        self._pool = MySQLPool(settings.mysql_dsn.get_secret_value())
        self._connect = ConnectClient(settings.capture_url)
        self._sender = Sender(state, link, clock, settings.compression, self._on_contact)
        self._random = Random()
        self._applying = ShipApplyStep(state, self._pool, clock, self._backoff_seconds)
        self._listener, self._commands_due = Poller(state, link, clock), asyncio.Event()
        self._gauges, self._expiries_due, self._queue_end = Gauges(state, settings, clock), asyncio.Event(), 0
        self._watermarks, self._asks_due = WatermarkReader(self._pool, "ship", state.renames), asyncio.Event()
        self._health = state.get(Health)
        self._failures: dict[str, int] = {}
        self._errors: dict[str, Exception] = {}
        self._captured_at: float | None = None
        self._started_at = clock.monotonic()
        self._marker_due, self._rules_due, self._report_due = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._recovery_due = asyncio.Event()
        self._link_back = {name: asyncio.Event() for name in ("send", "listen", "report")}

    async def run(self) -> None:
        """Returns when the shore wants a new epoch."""
        loops = {
            "intake": self._take_in,
            "apply": self._apply,
            "chunks": self._read,
            "markers": self._mark,
            "rules": self._keep_rules,
            "capture": self._watch_capture,
            "health": self._save_health,
            "tidy": self._tidy,
            "expiries": self._count_expiries,
            "send": self._sender.run,
            "listen": self._listen,
            "report": self._report,
        }
        log.info("the ship client has started")
        await self._run_until(self._recovery_due.wait, loops)

    async def try_out(self, timeout_seconds: float) -> CaptureStatus:
        """Reads the capture and no more, so that the state can be thrown away afterwards."""
        deadline = self._clock.monotonic() + timeout_seconds

        async def settled() -> None:
            while self._capture_status().state != "streaming" and self._clock.monotonic() < deadline:
                await self._clock.sleep(0.2)

        await self._run_until(settled, {"intake": self._take_in, "markers": self._mark, "capture": self._watch_capture})
        return self._capture_status()

    async def _run_until(self, end: Callable[[], Awaitable[object]], loops: Mapping[str, _Loop]) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(self._keep_going(name, loop)) for name, loop in loops.items()]
                await end()
                for task in running:
                    task.cancel()
        finally:
            self._pool.close()

    async def _keep_going(self, name: str, loop: _Loop) -> None:
        while True:
            try:
                with stray_cancellation_as_error():
                    await loop()
            except Exception as error:
                self._failed(name, explain_sqlite_error(error))
            wake = self._link_back.get(name, asyncio.Event())
            wake.clear()
            await self._clock.sleep(self._backoff_seconds(self._failures.get(name, 0)), wake)

    def _failed(self, name: str, error: Exception) -> None:
        failures = self._failures[name] = self._failures.get(name, 0) + 1
        # A copy, since the error itself holds the failed batch through its traceback.
        kind = type(error) if isinstance(error, (*_BLOCKING, CaptureFailedError)) else HawserError
        self._errors[name] = kind(describe_error(error))
        if isinstance(error, LinkError | BadBatchError):
            self._health.retries += 1
            self._health.link_error = self._health.last_error = str(error)
            self._health.last_error_at = self._clock.now()
        if worth_logging(failures):
            unexpected = not isinstance(error, HawserError)
            log.warning("%s failed (%d in a row): %s", name, failures, describe_error(error), exc_info=unexpected)

    def _backoff_seconds(self, failures: int) -> float:
        return backoff_seconds(failures, self._settings.backoff_max_seconds, self._random)

    def _worked(self, name: str) -> None:
        self._errors.pop(name, None)
        if failures := self._failures.pop(name, 0):
            log.info("%s works again after %d failures", name, failures)

    def _on_contact(self, name: str = "send") -> None:
        recovered = name in self._failures
        self._worked(name)
        self._health.last_contact = self._clock.now()
        if self._failures.keys().isdisjoint(self._link_back):
            self._health.link_error = None
        if recovered:
            # The link is back, so the others need not sit out their back-off.
            for wake in (*self._link_back.values(), self._report_due):
                wake.set()

    async def _take_in(self) -> None:
        open_queue = partial(kafka.open_queue, self._settings.kafka)
        intake = Intake(self._state, self._pool, self._watermarks, open_queue)
        async with open_queue() as queue:
            _, self._queue_end = await queue.bounds()
            first = await queue.start(recovered=self._state.get(Credentials).epoch > 1)
            while True:
                try:
                    await self._take_or_rewind(intake, queue, first)
                except CaptureGapError as why:
                    await self._go_past_gap(intake, queue, why)
                self._worked("intake")

    async def _take_or_rewind(self, intake: Intake, queue: kafka.CaptureQueue, first_offset: int) -> None:
        try:
            await self._take_records(intake, queue, first_offset)
        except REWIND_ERRORS as why:
            await self._rewind(queue, why)

    async def _go_past_gap(self, intake: Intake, queue: kafka.CaptureQueue, why: CaptureGapError) -> None:
        before = self._state.get(Cursor)
        if before.restart is None:
            # Release 0.1.0 kept no copy of the answers that the gap has swallowed.
            raise why
        async with self._connect.reposition_lock:
            await intake.go_past_gap(self._connect, queue, why)
        self._marker_due.set()
        self._on_intake(before, self._state.get(Cursor))

    async def _take_records(self, intake: Intake, queue: kafka.CaptureQueue, first_offset: int) -> None:
        before = self._state.get(Cursor)
        if records := await queue.read(first_offset if before.offset is None else before.offset, 2 * PULSE_SECONDS):
            self._queue_end = queue.end
            await intake.take(records)
            self._on_intake(before, self._state.get(Cursor))
            # Reading ahead never waits, so the other loops need their turn.
            await asyncio.sleep(0)

    async def _rewind(self, queue: kafka.CaptureQueue, why: HawserError) -> None:
        async with self._connect.reposition_lock:
            await rewind(self._connect, queue, cursor := self._state.get(Cursor), why)
            with self._state.transaction():
                self._state.put(cursor)
                # Kafka may count its offsets from 0 again.
                self._state.put(KafkaTrimPoint(read_bytes=self._state.get(KafkaTrimPoint).read_bytes))
            await self._connect.resume()

    def _on_intake(self, before: Cursor, after: Cursor) -> None:
        if (after.barrier, after.rules_generation) != (before.barrier, before.rules_generation):
            self._report_due.set()
        if after.rules_generation != before.rules_generation or not before.pulse:
            self._rules_due.set()
            self._applying.retry_now()
            self._commands_due.set()
        if after.position != before.position:
            if self._captured_at is None:
                self._report_due.set()
            self._captured_at = self._clock.monotonic()
        self._sender.wake.set()

    async def _apply(self) -> None:
        while True:
            held = inbox.parked_rules(self._state)
            idle_seconds = await self._applying.run_due_streams()
            self._worked("apply")
            if inbox.parked_rules(self._state) != held:
                self._report_due.set()
            await self._clock.sleep(idle_seconds, self._commands_due)

    async def _read(self) -> None:
        while True:
            bodies = queries.oldest_chunk_requests(self._state)
            if asks := [chunks.unpack(chunks.ChunkRequest, body) for body in bodies]:
                await self._watermarks.read([(ask, plans.plan(self._state, ask.assignment)) for ask in asks])
                self._worked("chunks")
            else:
                await self._clock.sleep(_LOOK_ANYWAY_SECONDS, self._asks_due)

    async def _mark(self) -> None:
        while True:
            barrier = self._state.get(LatestOffer).barrier
            async with self._pool.connection() as mysql:
                await write_pulse(mysql, self._state.get(Cursor).pulse)
                self._health.retention_seconds = await retention_seconds(mysql)
                if barrier != self._state.get(Cursor).barrier:
                    await write_marker(mysql, Marker.BARRIER, str(barrier))
            self._worked("markers")
            await self._clock.sleep(PULSE_SECONDS, self._marker_due)

    async def _keep_rules(self) -> None:
        while True:
            await activate(self._state, self._pool, self._connect)
            self._worked("rules")
            await self._clock.sleep(_LOOK_ANYWAY_SECONDS, self._rules_due)

    def _silent_seconds(self) -> float:
        return self._clock.monotonic() - (self._captured_at or self._started_at)

    async def _watch_capture(self) -> None:
        while True:
            # Pulses show that the capture works. Only their absence is a reason to ask it.
            if self._silent_seconds() > 2 * PULSE_SECONDS:
                await self._connect.restart_if_needed(self._pool, self._silent_seconds())
            # After a failure, RUNNING may only be the start of the next.
            has_failed = isinstance(self._errors.get("capture"), CaptureFailedError)
            if self._silent_seconds() <= 2 * PULSE_SECONDS or not has_failed:
                self._worked("capture")
            await self._clock.sleep(PULSE_SECONDS)

    async def _save_health(self) -> None:
        while True:
            self._health.as_of, self._health.capture = self._clock.now(), self._capture_status()
            self._health.behind_seconds = self._behind_seconds()
            self._state.put(self._health)
            self._link.meter.save(self._state)
            if self._gauges.take_sample(
                self._queue_end, self._sender.has_current_config, self._listener.commands_ready
            ):
                for wake in (self._report_due, self._rules_due, self._sender.wake):
                    wake.set()
            self._worked("health")
            await self._clock.sleep(SAMPLE_SECONDS)

    def _behind_seconds(self) -> float:
        """How far the capture is behind MySQL. While intake works through Kafka, its cursor does not tell."""
        cursor = self._state.get(Cursor)
        read_all = self._captured_at is not None and (cursor.offset or 0) >= self._queue_end
        known = read_all or (self._silent_seconds() > 2 * PULSE_SECONDS and self._health.capture.state != "blocked")
        return self._clock.now().timestamp() - cursor.pulse_ms / 1000 if cursor.pulse_ms and known else 0

    def _capture_status(self) -> CaptureStatus:
        status = self._state.get(Cursor).status("streaming" if self._captured_at else "starting")
        errors = [self._errors[name] for name in _VITAL_LOOPS if name in self._errors]
        if self._state.get(ResultProgress).state_is_copy:
            errors = [CaptureGapError(poll_response.STATE_IS_COPY_MESSAGE)]
        if errors and isinstance(errors[0], _BLOCKING):
            node = self._state.get(Credentials).node
            status.state, status.reason = "blocked", f"{errors[0]} To go on: hawser nodes recover {node}"
        elif errors:
            status.state, status.reason = "failed", str(errors[0])[:1000]
        elif self._silent_seconds() > STALLED_SECONDS and status.state != "failed":
            status.state, status.reason = "stalled", f"Nothing captured for {format_duration(self._silent_seconds())}."
        return status

    async def _tidy(self) -> None:
        """Kafka keeps the records of the changes that have no result, as long as there is room."""
        while True:
            await self._clock.sleep(_TIDY_SECONDS)
            self._state.release_free_pages()
            cursor, oldest = self._state.get(Cursor), queries.oldest_queue_position(self._state)
            offset, read_bytes = (
                oldest if oldest and not self._gauges.is_near_quota else (cursor.offset or 0, cursor.read_bytes)
            )
            # A change from before Kafka lost its records has an offset that means nothing now.
            if (offset := min(offset, cursor.offset or 0)) > self._state.get(KafkaTrimPoint).offset:
                await kafka.trim(self._settings.kafka, offset)
                self._state.put(KafkaTrimPoint(offset=offset, read_bytes=read_bytes))
            self._worked("tidy")

    async def _count_expiries(self) -> None:
        while True:
            if await expiry.count_expiries(self._state):
                self._report_due.set()
            await self._clock.sleep(_LOOK_ANYWAY_SECONDS, self._expiries_due)

    async def _listen(self) -> None:
        try:
            while True:
                # It would take commands that are another ship's.
                poll_response.raise_if_state_is_copy(self._state)
                known, answer = await self._listener.poll(wait=self._sender.has_current_config)
                if answer.rotate:
                    await self._link.rotate_token()
                self._on_contact("listen")
                for is_due, wakes in (
                    (answer.fragments, [self._commands_due]),
                    (answer.chunk_requests, [self._asks_due]),
                    (answer.rules, [self._rules_due]),
                    (answer.node_config, [self._expiries_due, self._report_due, self._sender.wake]),
                    (answer.barrier != known.barrier, [self._marker_due]),
                    (not known.wait, [self._sender.wake]),
                ):
                    for wake in wakes if is_due else ():
                        wake.set()
                self._sender.has_current_config = True
        finally:
            self._sender.has_current_config = False
            await self._listener.cancel_open_polls()

    async def _report(self) -> None:
        reporter = HeartbeatSender(self._state, self._link, self._clock, self._health)
        while True:
            if await reporter.send_if_due(self._capture_status()):
                self._on_contact("report")
                if reporter.when_to_recover == "now" or (
                    reporter.when_to_recover and encoded_batches.all_sent(self._state)
                ):
                    self._recovery_due.set()
            await self._clock.sleep(PULSE_SECONDS, self._report_due)
