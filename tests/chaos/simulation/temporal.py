"""Temporal's part: it runs Hawser's own workflows, and tries an activity again when its worker dies or falls silent."""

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
_KINDS = {kind.__name__.removesuffix("Workflow"): kind for kind in WORKFLOWS}


class _ContinueAsNew(BaseException):
    pass


class Temporal:
    """Stands for the client, and for the modules `temporalio.workflow` and `temporalio.activity`."""

    def __init__(self, world):
        self._world, self._runs, self._server = world, {}, Process(world, "temporal", is_hawsers=False)
        self.workers = {}
        """Each process, with its activities by name."""

    def lose_state(self):
        for run in self._runs.values():
            run.task.cancel()
        self._runs = {}

    async def start_workflow(self, kind, argument, id, start_signal=None, **_):
        await self._server.pause()
        if id not in self._runs:
            run = self._runs[id] = SimpleNamespace(workflow=_KINDS[kind](), signalled=asyncio.Event())
            run.task = self._server.spawn(self._follow(id, run, argument))
        if start_signal:
            workflow = self._runs[id].workflow
            getattr(workflow, start_signal, lambda: workflow.other_signal(start_signal, []))()
            self._runs[id].signalled.set()

    async def list_workflows(self, *_, **__):
        for identifier in list(self._runs):
            yield SimpleNamespace(id=identifier)

    async def _follow(self, identifier, run, argument):
        _run.set(run)
        while self._runs.get(identifier) is run:
            try:
                await run.workflow.run(argument)
                del self._runs[identifier]
            except _ContinueAsNew:
                run.workflow = type(run.workflow)()

    async def execute_activity(self, name, argument, heartbeat_timeout=None, retry_policy=None, **_):
        """Tries again if the worker is lost. A step's own failure goes to the workflow."""
        patience = heartbeat_timeout.total_seconds() if heartbeat_timeout else 15
        while True:
            if ready := [it for it in self.workers if it.alive and it.frozen_until <= self._world.now()]:
                worker = self._world.random.choice(ready)
                task = await self._try(worker, self.workers[worker][name](argument), patience)
                if task.done() and not task.cancelled() and (not task.exception() or retry_policy.maximum_attempts):
                    return task.result()
            await asyncio.sleep(1)

    execute_local_activity = execute_activity

    async def _try(self, worker, activity, patience):
        """Returns the activity's task when it has ended or fallen silent. In the latter case it runs on."""
        attempt = SimpleNamespace(worker=worker, heard_at=self._world.now(), wanted=True)
        _attempt.set(attempt)
        attempt.task = task = worker.spawn(activity)
        task.add_done_callback(self._note_unexpected_error)
        try:
            while not task.done() and (left := attempt.heard_at + patience - self._world.now()) > 1e-6:
                await asyncio.wait([task], timeout=left)
        finally:
            attempt.wanted = False
        return task

    def _note_unexpected_error(self, task):
        error = None if task.cancelled() else task.exception()
        # A step hides the text of an unexpected error behind errors of its own.
        while isinstance(error, ApplicationError | ConflictFailedError):
            error = error.__context__
        if error and not isinstance(error, HawserError):
            self._world.errors.append(error)

    def heartbeat(self):
        attempt = _attempt.get()
        if attempt.worker.frozen_until <= self._world.now():
            attempt.heard_at = self._world.now()
            if not attempt.wanted and self._world.random.random() < 0.3:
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

    async def wait_condition(self, holds, timeout, timeout_summary):
        signalled = _run.get().signalled
        async with asyncio.timeout(timeout.total_seconds()):
            while not holds():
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
