"""Joins a workflow's step to the method that implements it, and keeps row values out of its failures."""

import inspect
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from hawser.core.apply.streams import without_key
from hawser.core.base.errors import HawserError, NotFoundError, full_stop
from hawser.core.base.pacing import worth_logging
from hawser.logs import describe_error
from workflows.steps import Argument, Result, Step

log = logging.getLogger(__name__)
Owner = TypeVar("Owner")
Method = Callable[[Owner, Argument], Awaitable[Result]]


def implements(
    step: Step[Argument, Result],
) -> Callable[[Method[Owner, Argument, Result]], Method[Owner, Argument, Result]]:
    """Makes a method the activity of a step. An exception's own text can quote a row, so a safe one replaces it."""

    def decorate(method: Method[Owner, Argument, Result]) -> Method[Owner, Argument, Result]:
        failures = 0

        async def run(self: Owner, argument: Argument) -> Result:
            nonlocal failures
            try:
                result = await method(self, argument)
            except Exception as error:
                failures += 1
                message = full_stop(without_key(describe_error(error)))
                if worth_logging(failures):
                    unexpected = not isinstance(error.__cause__ or error, HawserError)
                    log.warning("%s fails (%d in a row): %s", step.name, failures, message, exc_info=unexpected)
                # Temporal's own log would have every failure of a long outage, unless it is marked as benign.
                raise ApplicationError(
                    message,
                    type=type(error).__name__,
                    non_retryable=isinstance(error, NotFoundError),
                    category=ApplicationErrorCategory.BENIGN,
                ) from None
            failures = 0
            return result

        # Temporal decodes the argument by this annotation.
        run.__annotations__ = {"argument": step.argument_type, "return": step.result_type}
        run.__dict__["step"] = step
        return activity.defn(name=step.name)(run)

    return decorate


def activities_of(*owners: object) -> dict[str, Callable[[Any], Awaitable[Any]]]:
    """Returns the methods of these objects that implement steps, by the step's name."""
    methods = (method for owner in owners for _, method in inspect.getmembers(owner, inspect.ismethod))
    return {method.__dict__["step"].name: method for method in methods if "step" in method.__dict__}
