"""A step: a named, typed activity of a lifecycle, which fails as a failure in the workflow's history."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Generic, TypeVar

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError, FailureError, is_cancelled_exception

Argument = TypeVar("Argument")
Result = TypeVar("Result")


class StepFailedError(Exception):
    """A step has failed. The workflow backs off, reads PostgreSQL again, and chooses its next step anew."""


@dataclass(frozen=True)
class Step(Generic[Argument, Result]):
    """The signature of one activity. A workflow awaits it, and `activities.lifecycles` implements it."""

    name: str
    argument_type: type[Argument]
    result_type: type[Result]

    async def __call__(self, argument: Argument, summary: str) -> Result:
        """Runs the activity once. A failure that no retry can cure, such as a missing subject, fails the workflow."""
        try:
            # A local activity costs the server a fraction of what a scheduled one does.
            result: Result = await workflow.execute_local_activity(
                self.name,
                argument,
                result_type=self.result_type,
                summary=summary,
                start_to_close_timeout=timedelta(minutes=2),
                retry_policy=RetryPolicy(maximum_attempts=1),
            )
        except FailureError as error:
            cause = error.cause if isinstance(error.cause, FailureError) else error
            if is_cancelled_exception(error) or (isinstance(cause, ApplicationError) and cause.non_retryable):
                raise
            raise StepFailedError(f"The step {self.name} failed: {cause.message}") from None
        return result
