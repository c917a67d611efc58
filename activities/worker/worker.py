"""The worker role: runs workflows and activities."""

import asyncio
import logging
from datetime import timedelta

from temporalio.worker import PollerBehaviorSimpleMaximum, Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from activities.lifecycles.conflict import Arbitrating
from activities.lifecycles.delivery import Delivering
from activities.lifecycles.publication import Publishing
from activities.lifecycles.snapshot import Snapshotting
from activities.sync.apply import Applying
from activities.sync.emit import Emitting
from activities.worker import temporal
from activities.worker.dispatch import Dispatcher
from activities.worker.monitoring import Watching
from hawser.core.base.pacing import FINISHING_SECONDS
from hawser.settings import ShoreSettings
from hawser.site.mysql.connection import MySQLPool
from hawser.store.db.database import Channel, Database
from workflows.conflict import Conflict
from workflows.delivery import Delivery
from workflows.publication import Publication
from workflows.pump import Pump
from workflows.signatures import LIFECYCLE_QUEUE, TASK_QUEUE
from workflows.snapshot import Snapshot

log = logging.getLogger(__name__)
WORKFLOWS = (Pump, Publication, Conflict, Delivery, Snapshot)
_LIFECYCLES_AT_ONCE = 8
_STICKY_TIMEOUT = timedelta(seconds=2)


async def run_worker(settings: ShoreSettings, database: Database, stopping: asyncio.Event) -> None:
    client = await temporal.connect(settings)
    pool, publishing = MySQLPool(settings.mysql_dsn.get_secret_value()), Publishing(database)
    applying, emitting = Applying(database, pool, settings.backoff_max_seconds), Emitting(database, pool, settings)
    # The workflows keep nothing at module level, so they need not be imported anew for each run.
    runner = SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("workflows"))
    pumps = Worker(
        client,
        task_queue=TASK_QUEUE,
        workflows=[Pump, Publication],
        activities=[applying.apply, emitting.emit, publishing.offer, publishing.count_answers],
        workflow_runner=runner,
        # With one poll each, the workers take the pumps in turn.
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        disable_eager_activity_execution=True,
        max_heartbeat_throttle_interval=timedelta(seconds=3),
        sticky_queue_schedule_to_start_timeout=_STICKY_TIMEOUT,
        graceful_shutdown_timeout=timedelta(seconds=FINISHING_SECONDS),
    )
    lifecycles = Worker(
        client,
        task_queue=LIFECYCLE_QUEUE,
        workflows=[Conflict, Delivery, Snapshot],
        activities=[
            Arbitrating(database, pool, settings.backoff_max_seconds).advance,
            Delivering(database, settings.delivery_overdue_seconds).advance,
            Snapshotting(database).advance,
        ],
        workflow_runner=runner,
        no_remote_activities=True,
        max_concurrent_workflow_tasks=_LIFECYCLES_AT_ONCE,
        sticky_queue_schedule_to_start_timeout=_STICKY_TIMEOUT,
        graceful_shutdown_timeout=timedelta(seconds=FINISHING_SECONDS),
    )
    async with pumps, lifecycles, asyncio.TaskGroup() as tasks:
        log.info("the worker has started")
        loops = [
            database.listen(Channel.INBOX, applying.wake),
            database.listen(Channel.RULES, emitting.wake),
            database.listen(Channel.CHUNK_REQUESTS, emitting.wake_reader),
            Dispatcher(client, database).run(),
            Watching(database, settings).run(),
        ]
        running = list(map(tasks.create_task, loops))
        await stopping.wait()
        for task in running:
            task.cancel()
