"""The Pump workflow keeps one long activity running. Rows move inside it, and never through Temporal."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from workflows.signatures import APPLY, STATE, PumpRun

HEARTBEAT_TIMEOUT = timedelta(seconds=10)


@workflow.defn(name="Pump")
class PumpWorkflow:
    """Its id is `pump/inbox-N` for a shard of the `apply` activity, and `pump/queue` for `emit`."""

    @workflow.run
    async def run(self, shift: PumpRun) -> None:
        workflow.upsert_search_attributes([STATE.value_set("running")])
        workflow.set_current_details(
            f"Applying the ships' changes in inbox shard {shift.shard} of {shift.shards} as they arrive."
            if shift.activity == APPLY
            else "Making commands of the shore's changes as they are captured."
        )
        await workflow.execute_activity(
            shift.activity,
            shift,
            summary=f"Move rows for {shift.seconds:,} seconds",
            start_to_close_timeout=timedelta(seconds=2 * shift.seconds + 600),
            heartbeat_timeout=HEARTBEAT_TIMEOUT,
            retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=2)),
        )
        workflow.continue_as_new(shift)
