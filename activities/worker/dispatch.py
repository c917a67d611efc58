"""Starts and signals the workflows that PostgreSQL says should run, at a pace that leaves room for sync."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from activities.worker.repeating import repeat
from hawser.store.db import db_queries
from hawser.store.db.database import AdvisoryLock, Channel, Database
from hawser.store.db.signals import restart_workflow, signal_deliveries
from hawser.store.downlink import backlogs, downlink_queries, expiring
from hawser.store.rules import loads
from hawser.store.uplink.inbox import SHARDS
from workflows.signatures import (
    APPLY,
    EMIT,
    LIFECYCLE_QUEUE,
    TASK_QUEUE,
    WORKFLOW_REVISION,
    PumpRun,
    is_of_other_revision,
)

_SIGNALS_PER_SECOND = 20
_WORKFLOWS_AT_ONCE = 10
_SWEEP_SECONDS = 15
_POLL_SECONDS = 2
_RPC_TIMEOUT = timedelta(seconds=10)
_NUMBERED_KINDS = ("conflict", "publication", "snapshot")


class Dispatcher:
    """One worker's link from PostgreSQL to Temporal. Every worker runs one, and a repeated signal does no harm."""

    def __init__(self, client: Client, database: Database) -> None:
        self._client, self._database, self._has_signals = client, database, asyncio.Event()
        self._revision_lock = AdvisoryLock("hawser workflow revision")

    async def run(self) -> None:
        listening = self._database.listen(Channel.WORKFLOWS, lambda _: self._has_signals.set(), self._revision_lock)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(listening)
            tasks.create_task(repeat("start workflows", self._sweep, 0))
            tasks.create_task(repeat("follow deliveries", self._follow_deliveries, _POLL_SECONDS))
            tasks.create_task(repeat("review schedules and quotas", self._review, _SWEEP_SECONDS))
            tasks.create_task(repeat("signal workflows", self._send_signals, 0))

    async def _send_signals(self) -> None:
        """Sends the due signals of a few workflows, or waits for some. Those with the same name become one."""
        self._has_signals.clear()
        async with self._database.session() as session:
            rows = await db_queries.due_signals(session, _WORKFLOWS_AT_ONCE)
        if not rows:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_signals.wait(), _POLL_SECONDS)
            return
        pause = asyncio.sleep(len(rows) / _SIGNALS_PER_SECOND)
        sending = (self._signal(row.kind, row.subject, row.signals) for row in rows)
        *failures, _ = await asyncio.gather(*sending, pause, return_exceptions=True)
        outcomes = [(each, failure) for row, failure in zip(rows, failures, strict=True) for each in row.ids]
        async with self._database.session() as session:
            # A signal is deleted only once Temporal has it. One that has failed lets the others pass.
            await db_queries.drop_signals(session, [signal for signal, failure in outcomes if not failure])
            if failure := next(filter(None, failures), None):
                await db_queries.delay_signals(session, [signal for signal, failure in outcomes if failure])
                raise failure

    async def _signal(self, kind: str, subject: str, signals: Sequence[str]) -> None:
        for signal in signals:
            await self._client.start_workflow(
                kind.title().replace("_", ""),
                int(subject) if kind in _NUMBERED_KINDS else subject,
                id=f"{kind}/{subject}",
                task_queue=TASK_QUEUE if kind == "publication" else LIFECYCLE_QUEUE,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                start_signal=signal,
                rpc_timeout=_RPC_TIMEOUT,
            )

    async def _follow_deliveries(self) -> None:
        async with self._database.transaction() as session:
            nodes = await downlink_queries.follow_deliveries(session)
            await signal_deliveries(session, "commands_emitted", nodes)

    async def _review(self) -> None:
        for review in (loads.start_on_schedule, backlogs.review_quotas, expiring.review):
            async with self._database.transaction() as session:
                await review(session)

    async def _sweep(self) -> None:
        """Starts again from PostgreSQL each workflow that was terminated, lost, or started by another revision."""
        self._revision_lock.acquired.clear()
        await self._start_pumps()
        async with self._database.session() as session:
            unfinished = await db_queries.unfinished_workflows(session)
        running = await self._running_workflows()
        async with self._database.session() as session:
            for kind, subject in unfinished:
                if f"{kind}/{subject}" not in running:
                    await restart_workflow(session, kind, subject)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._revision_lock.acquired.wait(), _SWEEP_SECONDS)

    async def _start_pumps(self) -> None:
        shifts = {f"pump/inbox-{shard}": PumpRun(APPLY, shard, SHARDS) for shard in range(SHARDS)}
        for name, shift in (*shifts.items(), ("pump/queue", PumpRun(EMIT))):
            if self._revision_lock.is_held:
                await self._terminate_if_of_other_revision(name)
            await self._client.start_workflow(
                "Pump",
                shift,
                id=name,
                task_queue=TASK_QUEUE,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                rpc_timeout=_RPC_TIMEOUT,
            )

    async def _running_workflows(self) -> set[str]:
        """Returns the ids of the open runs. The worker with the lock first terminates those of other revisions.

        Only one worker does that, so that two revisions do not terminate each other's runs during an upgrade.
        """
        running = set()
        async for run in self._client.list_workflows("ExecutionStatus = 'Running'", rpc_timeout=_RPC_TIMEOUT):
            if self._revision_lock.is_held and is_of_other_revision(run.task_queue):
                await self._terminate_if_of_other_revision(run.id)
            else:
                running.add(run.id)
        return running

    async def _terminate_if_of_other_revision(self, workflow_id: str) -> None:
        """Asks for the latest run, since Temporal's list of workflows can be some seconds behind."""
        try:
            run = await self._client.get_workflow_handle(workflow_id).describe(rpc_timeout=_RPC_TIMEOUT)
            if not run.close_time and is_of_other_revision(run.task_queue):
                reason = f"Hawser starts it again from PostgreSQL, under workflow revision {WORKFLOW_REVISION}."
                handle = self._client.get_workflow_handle(workflow_id, run_id=run.run_id)
                await handle.terminate(reason=reason, rpc_timeout=_RPC_TIMEOUT)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
