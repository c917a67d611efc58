"""Temporal's part: it runs Hawser's own workflows, and tries an activity again when its worker dies or falls silent."""

import asyncio
from contextvars import ContextVar
from types import SimpleNamespace

from activities.worker.worker import WORKFLOWS
from hawser.core.base.errors import HawserError
from tests.chaos.simulation.world import Process

_run, _attempt = ContextVar("run"), ContextVar("attempt")
_KINDS = {kind.__name__: kind for kind in WORKFLOWS}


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
            getattr(self._runs[id].workflow, start_signal)()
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

    async def execute_activity(self, name, argument, heartbeat_timeout=None, **_):
        patience = heartbeat_timeout.total_seconds() if heartbeat_timeout else 15
        while True:
            if ready := [it for it in self.workers if it.alive and it.frozen_until <= self._world.now()]:
                worker = self._world.random.choice(ready)
                attempt = SimpleNamespace(worker=worker, heard_at=self._world.now(), wanted=True)
                _attempt.set(attempt)
                attempt.task = task = worker.spawn(self.workers[worker][name](argument))
                task.add_done_callback(self._look_at)
                try:
                    while not task.done() and (left := attempt.heard_at + patience - self._world.now()) > 1e-6:
                        await asyncio.wait([task], timeout=left)
                finally:
                    attempt.wanted = False
                if task.done() and not task.cancelled() and not task.exception():
                    return task.result()
            await asyncio.sleep(1)

    execute_local_activity = execute_activity

    def _look_at(self, task):
        error = None if task.cancelled() else task.exception()
        # The lifecycles hide an unexpected error's text behind a HawserError.
        if error and not isinstance(cause := error.__context__ or error, HawserError):
            self._world.errors.append(cause)

    def heartbeat(self):
        attempt = _attempt.get()
        if attempt.worker.frozen_until <= self._world.now():
            attempt.heard_at = self._world.now()
            if not attempt.wanted and self._world.random.random() < 0.3:
                attempt.task.cancel()

    def is_worker_shutdown(self):
        return False

    async def wait_condition(self, holds, timeout):
        signalled = _run.get().signalled
        async with asyncio.timeout(timeout.total_seconds() if hasattr(timeout, "days") else timeout):
            while not holds():
                signalled.clear()
                await signalled.wait()

    def continue_as_new(self, _):
        raise _ContinueAsNew

    def info(self):
        return SimpleNamespace(is_continue_as_new_suggested=lambda: False)

    def set_current_details(self, _):
        pass

    def upsert_search_attributes(self, _):
        pass
