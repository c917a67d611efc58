"""The running ship client: a few loops over one state, each of which outlives its own failures.

The capture's loops fill the outbox (see hawser/site/capture/supervisor.py). Three loops use the link: `send` uploads
the outbox, `listen` polls the shore, and `report` sends heartbeats. `apply` empties the inbox.
"""

import asyncio
import logging
from contextlib import closing
from functools import partial

from hawser.clock import Clock
from hawser.core.base.units import format_duration
from hawser.core.capture.cursor import Cursor
from hawser.core.link.eta import SAMPLE_SECONDS
from hawser.core.link.protocol import CaptureStatus, PollRequest, PollResponse
from hawser.core.messages import chunks
from hawser.core.messages.wire import BadBatchError
from hawser.core.rules.plan import Plan
from hawser.retry import Loop, LoopFailure, RetryPolicy, exponential_backoff, first_failure, running
from hawser.settings import ShipSettings
from hawser.site.apply.retention import source_with_retained_work
from hawser.site.capture import kafka, key_checks
from hawser.site.capture.continuity import CaptureGapError
from hawser.site.capture.scanner import OpenQueue
from hawser.site.capture.supervisor import CaptureSupervisor
from hawser.site.capture.watermarks import WatermarkReader
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.markers import PULSE_SECONDS, Marker, write_marker
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.source import SourceTable
from ship_agent.link import poll_response
from ship_agent.link.gauges import Gauges
from ship_agent.link.heartbeat import HeartbeatSender
from ship_agent.link.http import Link, LinkError
from ship_agent.link.poller import Poller
from ship_agent.link.sender import Sender
from ship_agent.storage import encoded_batches, inbox, plans, queries
from ship_agent.storage.records import ActiveRules, Credentials, Health, KafkaTrimPoint, LatestOffer, ResultProgress
from ship_agent.storage.retained_rows import StoredRetainedRows
from ship_agent.storage.state import ShipState, explain_sqlite_error
from ship_agent.sync import triggers
from ship_agent.sync.activation import ShipRuleStager
from ship_agent.sync.apply import ShipApplyStep
from ship_agent.sync.expiry import count_expiries
from ship_agent.sync.intake import ShipIntake
from ship_agent.sync.keys import review_keys

log = logging.getLogger(__name__)
_TIDY_SECONDS = 5
_POLL_SECONDS = 10
"""How often a loop checks the state for work, if nothing wakes it."""


async def _bind_source(state: ShipState, shapes: TableBinder, plan: Plan) -> SourceTable:
    running = [plans.plan(state, assignment) for assignment in state.get(ActiveRules).rules]
    return await source_with_retained_work(shapes, plan, StoredRetainedRows(state), running)


class ShipClient(CaptureSupervisor):
    """Supervises the ship's capture, adds the loops of the link and the applier, and lets each wake the others."""

    def __init__(self, settings: ShipSettings, state: ShipState, link: Link, clock: Clock) -> None:
        policy = RetryPolicy(exponential_backoff(settings.backoff_max_seconds), on_error=self._on_error, clock=clock)
        pool = MySQLPool(settings.mysql_dsn.get_secret_value())
        watermarks = WatermarkReader(pool, "ship", state.renames, partial(_bind_source, state))
        super().__init__(settings, pool, watermarks, policy, _POLL_SECONDS)
        self._state, self._link, self._health = state, link, state.get(Health)
        self._retention_seconds = self._health.retention_seconds
        self._sender = Sender(state, link, clock, settings.compression, lambda: self._on_contact(self._send_loop))
        self._poller, self._gauges = Poller(state, link, clock), Gauges(state, settings, clock)
        self._apply_step = ShipApplyStep(state, pool, clock, policy.backoff)
        self._apply_loop = Loop("apply", self._apply, policy)
        self._health_loop = Loop("health", self._save_health, policy, SAMPLE_SECONDS)
        self._expiry_loop = Loop("expiries", self._count_expiries, policy, _POLL_SECONDS)
        self._keys_loop = Loop("keys", self._review_keys, policy, key_checks.CHECK_SECONDS)
        self._triggers_loop = Loop("triggers", self._review_triggers, policy, triggers.CHECK_SECONDS)
        self._link_loops = self._send_loop, self._poll_loop, self._heartbeat_loop = (
            Loop("send", self._sender.run, policy),
            Loop("listen", self._poll, policy),
            Loop("report", self._send_heartbeats, policy),
        )
        self._recovery_due = asyncio.Event()

    async def run(self) -> None:
        """Runs until the shore wants a new epoch."""
        log.info("the ship client has started")
        with closing(self._pool):
            async with running(
                [
                    *self.loops,
                    self._apply_loop,
                    self._health_loop,
                    self._expiry_loop,
                    self._keys_loop,
                    self._triggers_loop,
                    *self._link_loops,
                ]
            ):
                await self._recovery_due.wait()

    async def try_out(self, timeout_seconds: float) -> CaptureStatus:
        """Reads the capture until it streams. It does no more, so that the state can be thrown away afterwards."""
        deadline = self._clock.monotonic() + timeout_seconds
        with closing(self._pool):
            async with running([self.intake, self.markers, self.watchdog]):
                while self._capture_status().state != "streaming" and self._clock.monotonic() < deadline:
                    await self._clock.sleep(0.2)
        return self._capture_status()

    # The capture.

    def _new_intake(self, open_queue: OpenQueue) -> ShipIntake:
        return ShipIntake(self._state, self._pool, self._watermarks, open_queue)

    async def _read_cursor(self) -> Cursor:
        return self._state.get(Cursor)

    def _has_recovered(self, cursor: Cursor) -> bool:
        return self._state.get(Credentials).epoch > 1

    async def _store_rewound(self, cursor: Cursor) -> None:
        with self._state.transaction():
            self._state.put(cursor)
            # Kafka may count its offsets from 0 again.
            self._state.put(KafkaTrimPoint(read_bytes=self._state.get(KafkaTrimPoint).read_bytes))

    async def _after_pulse(self, mysql: MySQL) -> None:
        if (barrier := self._state.get(LatestOffer).barrier) != self._state.get(Cursor).barrier:
            await write_marker(mysql, Marker.BARRIER, str(barrier))

    async def _stager_if_due(self) -> ShipRuleStager | None:
        """A version that was refused is always due, since its problem may have been cured."""
        active = self._state.get(ActiveRules)
        is_due = active.refused or active.revision != self._state.get(LatestOffer).revision
        if not is_due:
            return None
        # The heartbeat that reports a version as active must already have its warnings.
        await self._review_triggers()
        return ShipRuleStager(self._state, await self._connect.settings())

    async def _chunk_requests(self) -> list[tuple[chunks.ChunkRequest, Plan]]:
        requests = [chunks.unpack(chunks.ChunkRequest, body) for body in queries.oldest_chunk_requests(self._state)]
        return [(request, plans.plan(self._state, request.assignment)) for request in requests]

    async def _tidy(self) -> None:
        """Leaves in Kafka the records of the changes that have no result, as long as there is room."""
        await self._clock.sleep(_TIDY_SECONDS)
        self._state.release_free_pages()
        cursor, oldest = self._state.get(Cursor), queries.oldest_queue_position(self._state)
        offset, read_bytes = (
            oldest if oldest and not self._gauges.is_near_quota else (cursor.offset or 0, cursor.read_bytes)
        )
        # A change from before Kafka lost its records has an offset that means nothing now.
        if (offset := min(offset, cursor.offset or 0)) > self._state.get(KafkaTrimPoint).offset:
            await kafka.trim(self._kafka, offset)
            self._state.put(KafkaTrimPoint(offset=offset, read_bytes=read_bytes))

    def _record_progress(self, before: Cursor, after: Cursor) -> None:
        """Also wakes the loops that wait for intake."""
        has_switched = after.rules_generation != before.rules_generation
        has_started = after.position != before.position and not self.has_progressed
        if has_switched or has_started or after.barrier != before.barrier:
            self._heartbeat_loop.wake.set()
        if has_switched or not before.pulse:
            self._apply_step.retry_now()
            self._apply_loop.wake.set()
        self._sender.wake.set()
        super()._record_progress(before, after)

    def _capture_status(self) -> CaptureStatus:
        failure = first_failure([*self.loops, self._apply_loop])
        if self._state.get(ResultProgress).state_is_copy:
            failure = LoopFailure(CaptureGapError, poll_response.STATE_IS_COPY_MESSAGE)
        recover_command = f"hawser nodes recover {self._state.get(Credentials).node}"
        stall_reason = f"Nothing captured for {format_duration(self.silent_seconds)}."
        return self._status(self._state.get(Cursor), failure, recover_command, stall_reason)

    # The applier, health, expiries, keys and triggers.

    async def _apply(self) -> float:
        parked_before = inbox.parked_rules(self._state)
        idle_seconds = await self._apply_step.run_due_streams()
        if inbox.parked_rules(self._state) != parked_before:
            self._heartbeat_loop.wake.set()
        return idle_seconds

    async def _save_health(self) -> None:
        health = self._health
        health.as_of, health.capture = self._clock.now(), self._capture_status()
        health.behind_seconds = self._behind_seconds(self._state.get(Cursor), health.capture.state)
        health.retention_seconds = self._retention_seconds
        self._state.put(health)
        self._link.meter.save(self._state)
        if self._gauges.take_sample(self.queue_end, self._sender.has_current_config, self._poller.commands_ready):
            for wake in (self._heartbeat_loop.wake, self.rules.wake, self._sender.wake):
                wake.set()

    async def _count_expiries(self) -> None:
        if await count_expiries(self._state):
            self._heartbeat_loop.wake.set()

    async def _review_keys(self) -> None:
        if await review_keys(self._state, self._pool):
            self._heartbeat_loop.wake.set()

    async def _review_triggers(self) -> None:
        if await triggers.review_triggers(self._state, self._pool):
            self._heartbeat_loop.wake.set()

    # The link.

    async def _poll(self) -> None:
        try:
            while True:
                # A copy would take commands that belong to the ship that it was copied from.
                poll_response.raise_if_state_is_copy(self._state)
                request, response = await self._poller.poll(wait=self._sender.has_current_config)
                if response.rotate:
                    await self._link.rotate_token()
                self._on_contact(self._poll_loop)
                self._wake_after_poll(request, response)
                self._sender.has_current_config = True
        finally:
            self._sender.has_current_config = False
            await self._poller.cancel_open_polls()

    def _wake_after_poll(self, request: PollRequest, response: PollResponse) -> None:
        """Wakes each loop for which the response has brought work."""
        for has_work, wake in (
            (response.fragments, self._apply_loop.wake),
            (response.chunk_requests, self.chunks.wake),
            (response.rules, self.rules.wake),
            (response.node_config, self._expiry_loop.wake),
            (response.node_config, self._heartbeat_loop.wake),
            (response.barrier != request.barrier, self.markers.wake),
            (response.node_config or not request.wait, self._sender.wake),
        ):
            if has_work:
                wake.set()

    async def _send_heartbeats(self) -> None:
        heartbeats = HeartbeatSender(self._state, self._link, self._clock, self._health)
        while True:
            if await heartbeats.send_if_due(self._capture_status()):
                self._on_contact(self._heartbeat_loop)
                if (when := heartbeats.when_to_recover) == "now" or (when and encoded_batches.all_sent(self._state)):
                    self._recovery_due.set()
            await self._clock.sleep(PULSE_SECONDS, self._heartbeat_loop.wake)

    def _on_contact(self, loop: Loop) -> None:
        """Records that the shore has answered a call of one of the link's loops."""
        if loop.failure:
            # The link is back, so the other loops need not wait out their back-off.
            for wake in (*(other.retry_now for other in self._link_loops), self._heartbeat_loop.wake):
                wake.set()
        loop.record_success()
        self._health.last_contact = self._clock.now()
        if not first_failure(self._link_loops):
            self._health.link_error = None

    def _on_error(self, error: Exception) -> Exception:
        """Records a failure of the link in the ship's health. Returns any loop's error in words for the user."""
        if isinstance(error, LinkError | BadBatchError):
            self._health.retries += 1
            self._health.link_error = self._health.last_error = str(error)
            self._health.last_error_at = self._clock.now()
        return explain_sqlite_error(error)
