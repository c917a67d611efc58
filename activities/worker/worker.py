"""The worker role: runs workflows and activities."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio.worker import PollerBehaviorSimpleMaximum, Worker
from temporalio.worker.workflow_sandbox import SandboxedWorkflowRunner, SandboxRestrictions

from activities.lifecycles.conflict import ConflictActivities
from activities.lifecycles.conflict_set import ConflictSetActivities
from activities.lifecycles.conflict_steps import ConflictSteps
from activities.lifecycles.definitions import activities_of
from activities.lifecycles.delivery import DeliveryActivities
from activities.lifecycles.publication import PublicationActivities
from activities.lifecycles.snapshot import SnapshotActivities
from activities.sync.apply import ApplyActivity
from activities.sync.emit import ShoreCapture
from activities.worker import temporal
from activities.worker.dispatch import Dispatcher
from activities.worker.monitoring import Monitor
from activities.worker.repeating import repeat
from hawser.core.base.pacing import SHUTDOWN_GRACE_SECONDS
from hawser.settings import ShoreSettings
from hawser.shore import outside_parents
from hawser.shore.outside_parents import OutsideParentWatcher
from hawser.shore.shore_keys import review_shore
from hawser.site.capture import key_checks
from hawser.site.mysql.connection import MySQLPool
from hawser.store.db.database import Channel, Database
from workflows.conflict import ConflictWorkflow
from workflows.conflict_set import ConflictSetWorkflow
from workflows.delivery import DeliveryWorkflow
from workflows.publication import PublicationWorkflow
from workflows.pump import PumpWorkflow
from workflows.signatures import LIFECYCLE_QUEUE, TASK_QUEUE
from workflows.snapshot import SnapshotWorkflow

log = logging.getLogger(__name__)
_LIFECYCLES = (ConflictWorkflow, ConflictSetWorkflow, DeliveryWorkflow, SnapshotWorkflow)
WORKFLOWS = (PumpWorkflow, PublicationWorkflow, *_LIFECYCLES)
# The workflows keep nothing at module level, so they need not be imported anew for each run.
RUNNER = SandboxedWorkflowRunner(SandboxRestrictions.default.with_passthrough_modules("workflows"))
_LIFECYCLES_AT_ONCE = 8
_STICKY_TIMEOUT = timedelta(seconds=2)


def lifecycle_steps(
    settings: ShoreSettings, database: Database, pool: MySQLPool
) -> dict[str, Callable[[Any], Awaitable[Any]]]:
    """Returns the activity of every step of the lifecycle workflows, by its name."""
    conflict_steps = ConflictSteps(database, pool)
    return activities_of(
        ConflictActivities(conflict_steps, settings.backoff_max_seconds),
        ConflictSetActivities(conflict_steps, settings.backoff_max_seconds),
        DeliveryActivities(database, settings.delivery_overdue_seconds),
        PublicationActivities(database),
        SnapshotActivities(database),
    )


async def run_worker(settings: ShoreSettings, database: Database, stopping: asyncio.Event) -> None:
    client = await temporal.connect(settings)
    pool = MySQLPool(settings.mysql_dsn.get_secret_value())
    steps = list(lifecycle_steps(settings, database, pool).values())
    applying, emitting = (
        ApplyActivity(database, pool, settings.backoff_max_seconds),
        ShoreCapture(database, pool, settings),
    )
    pumps = Worker(
        client,
        task_queue=TASK_QUEUE,
        workflows=[PumpWorkflow, PublicationWorkflow],
        activities=[applying.apply, emitting.emit, *steps],
        workflow_runner=RUNNER,
        # With one poll each, the workers take the pumps in turn.
        activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
        disable_eager_activity_execution=True,
        max_heartbeat_throttle_interval=timedelta(seconds=3),
        sticky_queue_schedule_to_start_timeout=_STICKY_TIMEOUT,
        graceful_shutdown_timeout=timedelta(seconds=SHUTDOWN_GRACE_SECONDS),
    )
    lifecycles = Worker(
        client,
        task_queue=LIFECYCLE_QUEUE,
        workflows=_LIFECYCLES,
        activities=steps,
        workflow_runner=RUNNER,
        no_remote_activities=True,
        max_concurrent_workflow_tasks=_LIFECYCLES_AT_ONCE,
        sticky_queue_schedule_to_start_timeout=_STICKY_TIMEOUT,
        graceful_shutdown_timeout=timedelta(seconds=SHUTDOWN_GRACE_SECONDS),
    )
    async with pumps, lifecycles, asyncio.TaskGroup() as tasks:
        log.info("the worker has started")
        loops = [
            database.listen(Channel.INBOX, applying.wake),
            database.listen(Channel.RULES, emitting.wake),
            database.listen(Channel.CHUNK_REQUESTS, emitting.wake_reader),
            Dispatcher(client, database).run(),
            Monitor(database, settings).run(),
            repeat("check the shore's keys", partial(review_shore, database, pool), key_checks.CHECK_SECONDS),
            repeat("watch outside parents", OutsideParentWatcher(database, pool).check, outside_parents.CHECK_SECONDS),
        ]
        running = list(map(tasks.create_task, loops))
        await stopping.wait()
        for task in running:
            task.cancel()
