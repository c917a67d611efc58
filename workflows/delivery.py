"""Follows one ship's commands until each has its result, however long it is away."""

from temporalio import workflow

from workflows.lifecycle import Lifecycle
from workflows.signatures import ADVANCE_DELIVERY


@workflow.defn
class Delivery(Lifecycle):
    @workflow.run
    async def run(self, node: str) -> str:
        return await self.follow(ADVANCE_DELIVERY, node)
