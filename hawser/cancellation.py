"""Distinguishes the cancellation of a task from a `CancelledError` that escapes from a library's own task."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager


class StrayCancellationError(Exception):
    """A call raised `CancelledError`, although nobody had cancelled the task that made it."""


@contextmanager
def stray_cancellation_as_error() -> Iterator[None]:
    """Turns a `CancelledError` into an ordinary error, unless this task has been cancelled.

    A loop that outlives its failures needs this. `except Exception` lets a `CancelledError` pass, and a task group
    ignores a task that ends with one. The loop would be gone, with no line in the log, while its process runs on.
    """
    try:
        yield
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        raise StrayCancellationError().with_traceback(error.__traceback__) from None
