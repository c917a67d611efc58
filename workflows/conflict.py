"""Takes one conflict through its states: waits for its evidence, a person and the ship, and escalates when overdue."""

from temporalio import workflow

from workflows.lifecycle import Lifecycle
from workflows.signatures import ADVANCE_CONFLICT


@workflow.defn
class Conflict(Lifecycle):
    @workflow.run
    async def run(self, conflict: str) -> str:
        return await self.follow(ADVANCE_CONFLICT, conflict)
