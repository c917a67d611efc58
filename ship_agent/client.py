"""The running ship client: a few loops over one state, each of which outlives its own failures."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from random import Random

from hawser import __version__
from hawser.core import chunks
from hawser.core.cursor import Cursor
from hawser.core.errors import HawserError
from hawser.core.pacing import BatchSize, backoff_seconds, worth_logging
from hawser.core.protocol import HEARTBEAT_SECONDS, Backlog, CaptureStatus, Identity, Report, RulesAnswer
from hawser.core.units import format_duration
from hawser.logs import describe
from hawser.settings import ShipSettings
from hawser.site import kafka
from hawser.site.connect import Connect
from hawser.site.markers import PULSE_SECONDS, Marker, write_marker
from hawser.site.mysql import MySQLPool
from hawser.site.scan import CaptureGapError
from hawser.site.watermarks import Watermarks
from ship_agent import mailbox, news, outbox
from ship_agent.activation import activate
from ship_agent.applying import Applying
from ship_agent.clock import Clock
from ship_agent.facts import ActiveRules, Health, Offer, Progress
from ship_agent.intake import Intake
from ship_agent.link import Link, LinkError
from ship_agent.sender import Sender
from ship_agent.state import State

log = logging.getLogger(__name__)
_TIDY_SECONDS = 5
_STALLED_SECONDS = 6 * PULSE_SECONDS
_BLOCKING = (CaptureGapError, kafka.QueueGapError)


class ShipClient:
    def __init__(self, settings: ShipSettings, state: State, link: Link, clock: Clock) -> None:
        self._settings, self._state, self._link, self._clock = settings, state, link, clock
        self._pool = MySQLPool(settings.mysql_dsn.get_secret_value())
        self._connect = Connect(settings.capture_url)
        self._sender = Sender(state, link, clock, settings.compression, self._on_contact)
        self._random = Random()
        self._applying = Applying(state, self._pool, clock, self._backoff_seconds)
        self._commands_size, self._commands_due = BatchSize(), asyncio.Event()
        self._watermarks, self._asks_due = Watermarks(self._pool, "ship"), asyncio.Event()
        self._health = state.get(Health)
        self._failures: dict[str, int] = {}
        self._errors: dict[str, Exception] = {}
        self._captured_at: float | None = None
        self._started_at = clock.monotonic()
        self._marker_due, self._rules_due, self._report_due = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._link_back = {name: asyncio.Event() for name in ("send", "listen", "report")}

    async def run(self) -> None:
        loops = {
            "intake": self._take_in,
            "apply": self._apply,
            "chunks": self._read,
            "markers": self._mark,
            "rules": self._keep_rules,
            "capture": self._watch_capture,
            "health": self._save_health,
            "tidy": self._tidy,
            "send": self._sender.run,
            "listen": self._listen,
            "report": self._report,
        }
        log.info("the ship client has started")
        try:
            async with asyncio.TaskGroup() as tasks:
                for name, loop in loops.items():
                    tasks.create_task(self._keep_going(name, loop))
        finally:
            self._pool.close()

    async def _keep_going(self, name: str, loop: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await loop()
            except Exception as error:
                failures = self._failures[name] = self._failures.get(name, 0) + 1
                # A copy, since the error itself holds the failed batch through its traceback.
                self._errors[name] = (type(error) if isinstance(error, _BLOCKING) else HawserError)(describe(error))
                if isinstance(error, LinkError):
                    self._health.retries += 1
                    self._health.link_error = self._health.last_error = str(error)
                if worth_logging(failures):
                    unexpected = not isinstance(error, HawserError)
                    log.warning("%s failed (%d in a row): %s", name, failures, describe(error), exc_info=unexpected)
            wake = self._link_back.get(name, asyncio.Event())
            wake.clear()
            await self._clock.sleep(self._backoff_seconds(failures), wake)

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
        intake = Intake(self._state, self._pool, self._watermarks)
        async with kafka.open_queue(self._settings.kafka) as queue:
            first, _ = await queue.bounds()
            while True:
                before = self._state.get(Cursor)
                if records := await queue.read(first if before.offset is None else before.offset, 2 * PULSE_SECONDS):
                    await intake.take(records)
                    self._on_intake(before, self._state.get(Cursor))
                    # Reading ahead never waits, so the other loops need their turn.
                    await asyncio.sleep(0)
                else:
                    await queue.bounds()
                self._worked("intake")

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
            held = mailbox.held(self._state)
            idle_seconds = await self._applying.take_turns()
            self._worked("apply")
            if mailbox.held(self._state) != held:
                self._report_due.set()
            await self._clock.sleep(idle_seconds, self._commands_due)

    async def _read(self) -> None:
        while True:
            if asks := [chunks.unpack(chunks.Ask, body) for (body,) in self._state.run("asks").fetchall()]:
                await self._watermarks.read([(ask, mailbox.plan(self._state, ask.assignment)) for ask in asks])
                self._worked("chunks")
            else:
                await self._clock.sleep(HEARTBEAT_SECONDS, self._asks_due)

    async def _mark(self) -> None:
        while True:
            barrier = self._state.get(Offer).barrier
            async with self._pool.connection() as mysql:
                await write_marker(mysql, Marker.PULSE)
                if barrier != self._state.get(Cursor).barrier:
                    await write_marker(mysql, Marker.BARRIER, str(barrier))
            self._worked("markers")
            await self._clock.sleep(PULSE_SECONDS, self._marker_due)

    async def _keep_rules(self) -> None:
        while True:
            await activate(self._state, self._pool, self._connect)
            self._worked("rules")
            await self._clock.sleep(10, self._rules_due)

    def _silent_seconds(self) -> float:
        return self._clock.monotonic() - (self._captured_at or self._started_at)

    async def _watch_capture(self) -> None:
        while True:
            # Pulses show that the capture works. Only their absence is a reason to ask it.
            if self._silent_seconds() > 2 * PULSE_SECONDS and (failure := await self._connect.failure()):
                await self._connect.restart()
                raise HawserError(failure)
            if self._silent_seconds() <= 2 * PULSE_SECONDS:
                self._worked("capture")
            await self._clock.sleep(PULSE_SECONDS)

    async def _save_health(self) -> None:
        while True:
            self._health.as_of, self._health.capture = self._clock.now(), self._capture_status()
            self._state.put(self._health)
            await self._clock.sleep(PULSE_SECONDS)

    def _capture_status(self) -> CaptureStatus:
        status = self._state.get(Cursor).status("streaming" if self._captured_at else "starting")
        errors = [
            self._errors[name] for name in ("intake", "markers", "capture", "rules", "apply") if name in self._errors
        ]
        if self._state.get(Progress).overtaken:
            errors = [CaptureGapError(news.OVERTAKEN)]
        if errors and isinstance(errors[0], _BLOCKING):
            status.state, status.reason = "blocked", f"{errors[0]} See docs/operating.md, Gaps in the capture."
        elif errors:
            status.state, status.reason = "failed", str(errors[0])[:1000]
        elif self._silent_seconds() > _STALLED_SECONDS:
            status.state, status.reason = "stalled", f"Nothing captured for {format_duration(self._silent_seconds())}."
        return status

    async def _tidy(self) -> None:
        trimmed = 0
        while True:
            await self._clock.sleep(_TIDY_SECONDS)
            self._state.give_back_space()
            if (offset := outbox.unneeded_before(self._state)) > trimmed:
                await kafka.trim(self._settings.kafka, offset)
                trimmed = offset
            self._worked("tidy")

    async def _listen(self) -> None:
        wait = False
        while True:
            known, started = news.known(self._state, wait, self._commands_size.limit_bytes), self._clock.monotonic()
            try:
                answer, commands = await self._link.listen(known)
            except LinkError:
                self._commands_size.failed()
                raise
            news.store(self._state, answer, commands)
            if commands:
                self._commands_due.set()
            if answer.asks:
                self._asks_due.set()
            if answer.more:
                self._commands_size.answered(known.limit_bytes, self._clock.monotonic() - started)
            if answer.rotate:
                await self._link.rotate()
            self._on_contact("listen")
            if answer.rules:
                self._rules_due.set()
            if answer.barrier != known.barrier:
                self._marker_due.set()
            wait = True

    async def _report(self) -> None:
        told_rules: RulesAnswer | None = None
        told_backlogs: dict[str, Backlog] = {}
        told_essentials, told_at = None, 0.0
        while True:
            cursor, active, backlogs = (
                self._state.get(Cursor),
                self._state.get(ActiveRules),
                outbox.backlogs(self._state),
            )
            positions = {identifier: rule.position for identifier, rule in active.rules.items()}
            rules = RulesAnswer(
                revision=active.revision, active=positions, refused=active.refused, blocked=active.blocked
            )
            capture = self._capture_status()
            held = mailbox.held(self._state)
            essentials = (rules, backlogs, held, cursor.barrier, capture.state, capture.notices, self._health.retries)
            if essentials != told_essentials or self._clock.monotonic() - told_at >= HEARTBEAT_SECONDS:
                report = Report(
                    client_version=__version__,
                    capture=capture,
                    barrier=cursor.barrier,
                    barrier_seq=cursor.barrier_seq,
                    retries=self._health.retries,
                    last_error=self._health.last_error,
                    held=held,
                    rules=None if rules == told_rules else rules,
                    backlogs={rule: each for rule, each in backlogs.items() if told_backlogs.get(rule) != each},
                )
                await self._link.call("report", report, Identity)
                self._on_contact("report")
                told_rules, told_backlogs, told_essentials, told_at = (
                    rules,
                    backlogs,
                    essentials,
                    self._clock.monotonic(),
                )
            await self._clock.sleep(PULSE_SECONDS, self._report_due)
