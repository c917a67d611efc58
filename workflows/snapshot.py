"""Takes one initial load, verification or repair through its phases, with pauses and retries, however long it takes."""

from __future__ import annotations

from temporalio import workflow

from workflows.lifecycle import Lifecycle
from workflows.signatures import ADVANCE_SNAPSHOT


@workflow.defn
class Snapshot(Lifecycle):
    @workflow.run
    async def run(self, snapshot: str) -> str:
        return await self.follow(ADVANCE_SNAPSHOT, snapshot)
