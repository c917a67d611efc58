"""The model of Temporal. It runs Hawser's real workflows, and retries an activity whose worker dies or falls silent."""

import asyncio
from contextvars import ContextVar
from datetime import UTC, datetime
from types import SimpleNamespace

from temporalio.exceptions import ApplicationError

from activities.worker.worker import WORKFLOWS
from hawser.core.base.errors import HawserError
from hawser.shore.shore_evidence import ConflictFailedError
from tests.chaos.simulation.world import Process

_run, _attempt = ContextVar("run"), ContextVar("attempt")
_WORKFLOW_TYPES = {kind.__name__.removesuffix("Workflow"): kind for kind in WORKFLOWS}


class _ContinueAsNew(BaseException):
    """Ends a workflow's run, so that a new run starts with the same argument."""


class Temporal:
    """Replaces Temporal's client, and the modules `temporalio.workflow` and `temporalio.activity`."""

    def __init__(self, world):
        self._world, self._runs, self._server = world, {}, Process(world, "temporal", is_hawsers=False)
        self.workers = {}
        """Each worker process, with its activities by name."""

    def lose_state(self):
        """Forgets every running workflow, as a server does that has lost its database."""
        for run in self._runs.values():
            run.task.cancel()
        self._runs = {}

    async def start_workflow(self, kind, argument, id, start_signal=None, **_):
        await self._server.pause()
        if id not in self._runs:
            run = self._runs[id] = SimpleNamespace(workflow=_WORKFLOW_TYPES[kind](), signalled=asyncio.Event())
            run.task = self._server.spawn(self._run_workflow(id, run, argument))
        if start_signal:
            workflow = self._runs[id].workflow
            getattr(workflow, start_signal, lambda: workflow.other_signal(start_signal, []))()
            self._runs[id].signalled.set()

    async def list_workflows(self, *_, **__):
        for identifier in list(self._runs):
            yield SimpleNamespace(id=identifier)

    async def _run_workflow(self, identifier, run, argument):
        """Runs a workflow to its end, through each continue-as-new."""
        _run.set(run)
        while self._runs.get(identifier) is run:
            try:
                await run.workflow.run(argument)
                del self._runs[identifier]
            except _ContinueAsNew:
                run.workflow = type(run.workflow)()

    async def execute_activity(self, name, argument, heartbeat_timeout=None, retry_policy=None, **_):
        """Runs an activity on a random worker, and retries if the worker is lost.

        The activity's own failure goes to the workflow if the retry policy limits the attempts.
        """
        timeout_seconds = heartbeat_timeout.total_seconds() if heartbeat_timeout else 15
        while True:
            if ready := [
                worker for worker in self.workers if worker.alive and worker.frozen_until <= self._world.now()
            ]:
                worker = self._world.random.choice(ready)
                task = await self._run_attempt(worker, self.workers[worker][name](argument), timeout_seconds)
                if task.done() and not task.cancelled() and (not task.exception() or retry_policy.maximum_attempts):
                    return task.result()
            await asyncio.sleep(1)

    execute_local_activity = execute_activity

    async def _run_attempt(self, worker, activity, timeout_seconds):
        """Returns the activity's task once it has ended or missed its heartbeat.

        In the latter case it keeps running.
        """
        attempt = SimpleNamespace(worker=worker, last_heartbeat_at=self._world.now(), is_awaited=True)
        _attempt.set(attempt)
        attempt.task = task = worker.spawn(activity)
        task.add_done_callback(self._note_unexpected_error)
        try:
            while not task.done() and (left := attempt.last_heartbeat_at + timeout_seconds - self._world.now()) > 1e-6:
                await asyncio.wait([task], timeout=left)
        finally:
            attempt.is_awaited = False
        return task

    def _note_unexpected_error(self, task):
        error = None if task.cancelled() else task.exception()
        # A step hides the text of an unexpected error behind errors of its own.
        while isinstance(error, ApplicationError | ConflictFailedError):
            error = error.__context__
        if error and not isinstance(error, HawserError):
            self._world.errors.append(error)

    def heartbeat(self):
        """Records a heartbeat, unless the worker is frozen. An abandoned attempt may be cancelled here."""
        attempt = _attempt.get()
        if attempt.worker.frozen_until <= self._world.now():
            attempt.last_heartbeat_at = self._world.now()
            if not attempt.is_awaited and self._world.random.random() < 0.3:
                attempt.task.cancel()

    def is_worker_shutdown(self):
        return False

    async def sleep(self, delay, summary):
        await asyncio.sleep(delay.total_seconds() if hasattr(delay, "days") else delay)

    def now(self):
        return datetime.now(UTC)

    def memo(self):
        return {}

    def upsert_memo(self, _):
        pass

    async def wait_condition(self, condition, timeout, timeout_summary):
        signalled = _run.get().signalled
        async with asyncio.timeout(timeout.total_seconds()):
            while not condition():
                signalled.clear()
                await signalled.wait()

    def continue_as_new(self, _, memo=None):
        raise _ContinueAsNew

    def info(self):
        return SimpleNamespace(is_continue_as_new_suggested=lambda: False, typed_search_attributes={})

    def set_current_details(self, _):
        pass

    def upsert_search_attributes(self, _):
        pass
