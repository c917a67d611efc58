"""The worker role: runs workflows and activities, and starts whatever PostgreSQL says should be running."""

import asyncio
import logging
from contextlib import suppress
from datetime import timedelta

from temporalio.client import Client
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError
from temporalio.worker import Worker

from activities import temporal
from activities.apply import Applying
from activities.publishing import Publishing
from activities.trimming import Trimming
from hawser.core.errors import HawserError
from hawser.core.pacing import worth_logging
from hawser.logs import describe
from hawser.settings import ShoreSettings
from hawser.site.mysql import MySQLPool
from hawser.store.database import Channel, Database
from workflows.publication import Publication
from workflows.pump import Pump
from workflows.signatures import APPLY, TASK_QUEUE, TRIM_QUEUE, Shift

log = logging.getLogger(__name__)
SHARDS = 4
_REVIEW_SECONDS = 30
_RPC_TIMEOUT = timedelta(seconds=10)


async def run_worker(settings: ShoreSettings) -> None:
    client = await temporal.connect(settings)
    async with Database.open(settings.postgres_dsn.get_secret_value()) as database:
        applying = Applying(database, MySQLPool(settings.mysql_dsn.get_secret_value()), settings.backoff_max_seconds)
        publishing = Publishing(database)
        worker = Worker(
            client,
            task_queue=TASK_QUEUE,
            workflows=[Pump, Publication],
            activities=[
                applying.apply,
                publishing.offer,
                publishing.count_answers,
                Trimming(settings.kafka).trim_queue,
            ],
            max_heartbeat_throttle_interval=timedelta(seconds=3),
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        )
        signalled = asyncio.Event()
        async with worker, asyncio.TaskGroup() as tasks:
            log.info("the worker has started")
            tasks.create_task(database.listen(Channel.INBOX, applying.wake))
            tasks.create_task(database.listen(Channel.WORKFLOWS, lambda _: signalled.set()))
            tasks.create_task(_dispatch(client, database, signalled))


async def _dispatch(client: Client, database: Database, signalled: asyncio.Event) -> None:
    now = asyncio.get_running_loop().time
    review_at, failures = 0.0, 0
    while True:
        signalled.clear()
        try:
            if now() >= review_at:
                await _start_missing(client, database)
                review_at = now() + _REVIEW_SECONDS
            # The rows are gone only once Temporal has the signals.
            async with database.transaction() as session:
                for publication in {row["publication"] for row in await session.all("take_signals")}:
                    await _start_publication(client, publication, "look")
            failures = 0
        except (HawserError, RPCError) as error:
            failures += 1
            if worth_logging(failures):
                log.warning("cannot start or signal workflows (%d in a row): %s", failures, describe(error))
        # Signals that come meanwhile become one.
        await asyncio.sleep(0.2)
        with suppress(TimeoutError):
            async with asyncio.timeout(1 if failures else 5):
                await signalled.wait()


async def _start_missing(client: Client, database: Database) -> None:
    """A workflow that was terminated, or lost with Temporal's state, starts again from PostgreSQL."""
    shifts = {f"pump/inbox-{shard}": Shift(APPLY, shard, SHARDS) for shard in range(SHARDS)}
    for name, shift in (*shifts.items(), ("pump/queue", Shift(TRIM_QUEUE))):
        await client.start_workflow(
            Pump.run,
            shift,
            id=name,
            task_queue=TASK_QUEUE,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
            rpc_timeout=_RPC_TIMEOUT,
        )
    async with database.session() as session:
        unfinished = await session.all("open_publications")
    for (publication,) in unfinished:
        await _start_publication(client, publication, None)


async def _start_publication(client: Client, publication: int, signal: str | None) -> None:
    await client.start_workflow(
        Publication.run,
        publication,
        id=f"publication/{publication}",
        task_queue=TASK_QUEUE,
        id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        start_signal=signal,
        rpc_timeout=_RPC_TIMEOUT,
    )
