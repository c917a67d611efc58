"""Starts and signals whatever PostgreSQL says should be running, at a pace that leaves room for sync."""

import asyncio
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy

from activities.worker.repeating import repeat
from hawser.store.db import journal
from hawser.store.db.database import Channel, Database
from hawser.store.downlink import backlogs, expiring
from hawser.store.rules import loads
from hawser.store.uplink.inbox import SHARDS
from workflows.signatures import APPLY, EMIT, LIFECYCLE_QUEUE, TASK_QUEUE, Shift

_SIGNALS_PER_SECOND = 20
_SIGNALS_AT_ONCE = 10
_REVIEW_SECONDS = 15
_LOOK_ANYWAY_SECONDS = 2
_RPC_TIMEOUT = timedelta(seconds=10)


class Dispatcher:
    def __init__(self, client: Client, database: Database) -> None:
        self._client, self._database, self._due = client, database, asyncio.Event()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._database.listen(Channel.WORKFLOWS, lambda _: self._due.set()))
            tasks.create_task(repeat("start workflows", self._start_missing, _REVIEW_SECONDS))
            tasks.create_task(repeat("follow deliveries", self._follow_deliveries, _LOOK_ANYWAY_SECONDS))
            tasks.create_task(repeat("review schedules and quotas", self._review, _REVIEW_SECONDS))
            tasks.create_task(repeat("signal workflows", self._signal, 0))

    async def _signal(self) -> None:
        self._due.clear()
        async with self._database.session() as session:
            rows = await session.all("due_signals", _SIGNALS_AT_ONCE)
        if not rows:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _LOOK_ANYWAY_SECONDS)
            return
        # Signals that come meanwhile become one.
        pause = asyncio.sleep(len(rows) / _SIGNALS_PER_SECOND)
        starts = (self._start(row["kind"], row["subject"]) for row in rows)
        *failures, _ = await asyncio.gather(*starts, pause, return_exceptions=True)
        ids = [(each, failure) for row, failure in zip(rows, failures, strict=True) for each in row["ids"]]
        async with self._database.session() as session:
            # The rows go only once Temporal has the signals. One that has failed lets the others pass.
            await session.run("drop_signals", [each for each, failure in ids if not failure])
            if failure := next(filter(None, failures), None):
                await session.run("delay_signals", [each for each, failure in ids if failure])
                raise failure

    async def _start(self, kind: str, subject: str) -> None:
        await self._client.start_workflow(
            kind.title(),
            int(subject) if kind == "publication" else subject,
            id=f"{kind}/{subject}",
            task_queue=TASK_QUEUE if kind == "publication" else LIFECYCLE_QUEUE,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            start_signal="look",
            rpc_timeout=_RPC_TIMEOUT,
        )

    async def _follow_deliveries(self) -> None:
        async with self._database.transaction() as session:
            await journal.signal(session, "delivery", [row["node"] for row in await session.all("follow_deliveries")])

    async def _review(self) -> None:
        for review in (loads.start_on_schedule, backlogs.review_quotas, expiring.review):
            async with self._database.transaction() as session:
                await review(session)

    async def _start_missing(self) -> None:
        """A workflow that was terminated, or lost with Temporal's state, starts again from PostgreSQL."""
        shifts = {f"pump/inbox-{shard}": Shift(APPLY, shard, SHARDS) for shard in range(SHARDS)}
        for name, shift in (*shifts.items(), ("pump/queue", Shift(EMIT))):
            await self._client.start_workflow(
                "Pump",
                shift,
                id=name,
                task_queue=TASK_QUEUE,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                rpc_timeout=_RPC_TIMEOUT,
            )
        async with self._database.session() as session:
            unfinished = {
                f"{kind}/{subject}": (kind, subject) for kind, subject in await session.all("unfinished_workflows")
            }
        if not unfinished:
            return
        async for running in self._client.list_workflows("ExecutionStatus = 'Running'", rpc_timeout=_RPC_TIMEOUT):
            unfinished.pop(running.id, None)
        async with self._database.session() as session:
            for kind, subject in unfinished.values():
                await journal.signal(session, kind, [subject])
