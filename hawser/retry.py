"""Loops that outlive their own failures. The ship client and the worker are each a few of these."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from random import Random
from typing import NamedTuple, NoReturn

from hawser.clock import Clock
from hawser.core.base.errors import HawserError
from hawser.core.base.pacing import backoff_seconds, worth_logging
from hawser.logs import describe_error

log = logging.getLogger(__name__)


def exponential_backoff(limit_seconds: float) -> Callable[[int], float]:
    """Returns a function from the number of failures in a row to the seconds before the next try."""
    return partial(backoff_seconds, limit_seconds=limit_seconds, random=Random())


class RetryPolicy(NamedTuple):
    """How a group of loops deals with failures."""

    backoff: Callable[[int], float]
    log_text: str = "{} failed"
    """The start of a failure's line in the log. The loop's name fills the braces."""
    on_error: Callable[[Exception], Exception] = lambda error: error
    """Sees each error, and returns the error to report. The log has the stack of any that is no `HawserError`."""
    clock: Clock = Clock()


class LoopFailure(NamedTuple):
    """A loop's last failure. It does not keep the error, whose traceback would keep the failed batch in memory."""

    kind: type[Exception]
    reason: str
    in_a_row: int = 1


class StrayCancellationError(Exception):
    """A step has raised `CancelledError`, although nobody had cancelled its task."""


class Loop:
    """Runs a step again and again, with a pause after each success and a back-off after each failure.

    The step may return the seconds to pause, in place of `pause_seconds`. A step that never returns, because it keeps a
    connection open, calls `record_success` itself.
    """

    def __init__(
        self, name: str, step: Callable[[], Awaitable[float | None]], policy: RetryPolicy, pause_seconds: float = 0
    ) -> None:
        self.name, self._step, self._policy, self._pause_seconds = name, step, policy, pause_seconds
        self.failure: LoopFailure | None = None
        self.wake = asyncio.Event()
        """Setting this ends the pause, or skips the next one."""
        self.retry_now = asyncio.Event()
        """Setting this ends the back-off that is under way."""

    async def run(self) -> None:
        """Runs until its task is cancelled."""
        while True:
            try:
                await self._repeat()
            except Exception as error:
                failures = self._record_failure(error)
            self.retry_now.clear()
            await self._policy.clock.sleep(self._policy.backoff(failures), self.retry_now)

    async def _repeat(self) -> NoReturn:
        """Repeats the step until it fails.

        A `CancelledError` that escapes from a library's own task becomes an ordinary error. `except Exception` would
        let it pass, and a task group ignores it, so the loop would be gone with no line in the log.
        """
        try:
            while True:
                seconds = await self._step()
                self.record_success()
                await self._policy.clock.sleep(self._pause_seconds if seconds is None else seconds, self.wake)
        except asyncio.CancelledError as error:
            if (task := asyncio.current_task()) is None or task.cancelling():
                raise
            raise StrayCancellationError().with_traceback(error.__traceback__) from None

    def record_success(self) -> None:
        if self.failure:
            log.info("%s works again after %d failures", self.name, self.failure.in_a_row)
        self.failure = None

    def _record_failure(self, error: Exception) -> int:
        """Returns how many failures in a row this makes."""
        error, failures = self._policy.on_error(error), self.failure.in_a_row + 1 if self.failure else 1
        self.failure = LoopFailure(type(error), describe_error(error), failures)
        if worth_logging(failures):
            what, unexpected = self._policy.log_text.format(self.name), not isinstance(error, HawserError)
            log.warning("%s (%d in a row): %s", what, failures, self.failure.reason, exc_info=unexpected)
        return failures


def first_failure(loops: Iterable[Loop]) -> LoopFailure | None:
    return next((loop.failure for loop in loops if loop.failure), None)


@asynccontextmanager
async def running(loops: Iterable[Loop]) -> AsyncIterator[None]:
    """Runs each loop in a task of its own, for as long as the block runs."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(loop.run()) for loop in loops]
        yield
        for task in tasks:
            task.cancel()
