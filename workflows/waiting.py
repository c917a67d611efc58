"""How a lifecycle waits between its steps: for any signal, or for a named timer."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from temporalio import workflow

RETRY_LIMIT_SECONDS = 10.0


class Timer(NamedTuple):
    """A timer, with the name under which Temporal's UI shows it."""

    name: str
    seconds: float


REREAD = Timer("Hourly re-read of PostgreSQL", 3600)
"""No workflow waits longer than this, so a lost signal only delays it."""


class Waiter:
    """Remembers the signals that have come since the workflow last read PostgreSQL, and its failures in a row."""

    def __init__(self) -> None:
        self.is_signalled = False
        self.timer: Timer | None = None
        self.timer_due_at: datetime | None = None
        self._failures = 0
        self._is_backing_off = False

    def wake(self) -> None:
        self.is_signalled = True

    def back_off(self, limit_seconds: float = RETRY_LIMIT_SECONDS) -> Timer:
        """Counts a failed step, and returns a timer that doubles with each failure in a row."""
        self._failures, self._is_backing_off = self._failures + 1, True
        return Timer(f"Back-off after failure {self._failures}", min(limit_seconds, 2 ** min(self._failures - 1, 20)))

    def before_reading(self) -> None:
        """Forgets the signals so far, since the read that follows sees whatever caused them."""
        self._failures = self._failures if self._is_backing_off else 0
        self.is_signalled = self._is_backing_off = False

    async def wait(self, timer: Timer, ignore_signals: bool = False) -> None:
        """Returns when a signal has come, or the timer fires."""
        timer = REREAD if timer.seconds >= REREAD.seconds else timer
        delay = timedelta(seconds=max(1, timer.seconds))
        self.timer, self.timer_due_at = timer, workflow.now() + delay
        if ignore_signals:
            await workflow.sleep(delay, summary=timer.name)
        elif not self.is_signalled:
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self.is_signalled, timeout=delay, timeout_summary=timer.name)
        self.timer = self.timer_due_at = None
