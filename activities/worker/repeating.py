"""The retry policy of the worker's housekeeping loops."""

from collections.abc import Awaitable, Callable

from temporalio.service import RPCError

from hawser.core.base.errors import HawserError
from hawser.logs import describe_error
from hawser.retry import Loop, RetryPolicy

_POLICY = RetryPolicy(
    backoff=lambda _failures: 1,
    log_text="cannot {}",
    # An outage of Temporal is expected, so the log needs no stack for it.
    on_error=lambda error: HawserError(describe_error(error)) if isinstance(error, RPCError) else error,
)


async def repeat(purpose: str, step: Callable[[], Awaitable[None]], every_seconds: float) -> None:
    """Repeats the step for ever. After a failure, it tries again in a second."""
    await Loop(purpose, step, _POLICY, every_seconds).run()
