"""A loop of the worker that outlives its own failures."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from temporalio.service import RPCError

from hawser.cancellation import stray_cancellation_as_error
from hawser.core.base.errors import HawserError
from hawser.core.base.pacing import worth_logging
from hawser.logs import describe_error

log = logging.getLogger(__name__)


async def repeat(purpose: str, turn: Callable[[], Awaitable[None]], every_seconds: float) -> None:
    failures = 0
    while True:
        try:
            with stray_cancellation_as_error():
                await turn()
            failures = 0
        except Exception as error:
            failures += 1
            if worth_logging(failures):
                unexpected = not isinstance(error, HawserError | RPCError)
                log.warning(
                    "cannot %s (%d in a row): %s", purpose, failures, describe_error(error), exc_info=unexpected
                )
        await asyncio.sleep(1 if failures else every_seconds)
