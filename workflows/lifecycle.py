"""What Conflict, Delivery and Snapshot share: take the facts as far as they go, show where they stand, wait."""

from contextlib import suppress
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from workflows.signatures import NODE, RULE, STATE, Standing


class Lifecycle:
    def __init__(self) -> None:
        self._look = False

    @workflow.signal
    def look(self) -> None:
        """Only says that the database may have something new."""
        self._look = True

    async def follow(self, activity: str, subject: str) -> str:
        """Gives the last state."""
        indexed = None
        while not workflow.info().is_continue_as_new_suggested():
            self._look = False
            # A local activity costs the server a fraction of what a scheduled one does.
            standing: Standing = await workflow.execute_local_activity(
                activity,
                subject,
                result_type=Standing,
                start_to_close_timeout=timedelta(minutes=2),
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=10)),
            )
            workflow.set_current_details(standing.sentence)
            if indexed != (indexed := (standing.node, standing.rules, standing.state)):
                node, rules, state = indexed
                workflow.upsert_search_attributes([NODE.value_set(node), RULE.value_set(rules), STATE.value_set(state)])
            if standing.look_in_seconds is None and not self._look:
                return standing.state
            with suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._look, timeout=standing.look_in_seconds)
        return workflow.continue_as_new(subject)
