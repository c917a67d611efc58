"""The core of the simulation: a virtual clock, processes that can die or freeze, and seeded faults at each commit."""

import asyncio
import itertools
import sys
from collections import Counter
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from hashlib import sha256
from random import Random
from types import SimpleNamespace

EPOCH = 1_800_000_000
current_process = ContextVar("process")
"""The simulated process that the running code belongs to."""
_STORAGE_FILES = (
    "contextlib.py",
    "stores.py",
    "state.py",
    "sqlite_query.py",
    "postgres_query.py",
    "database.py",
    "mysql.py",
    "markers.py",
)
"""The place of a commit is the nearest calling function outside these files."""


class NumberedTask(asyncio.Task):
    """A task that hashes by its serial number, so that a set of tasks has the same order in every run."""

    def __init__(self, number, coroutine, **options):
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self._number


class VirtualTimeLoop(asyncio.BaseEventLoop):
    """An event loop on a virtual clock. Instead of waiting for its next timer, it moves the clock there."""

    def __init__(self, set_clock):
        super().__init__()
        self._now, self._set_clock, self._selector = 1000.0, set_clock, SimpleNamespace(select=self._advance_clock)
        self._numbers = itertools.count()
        self.set_task_factory(self._make_task)
        set_clock(EPOCH + self._now)

    def time(self):
        return self._now

    def _advance_clock(self, seconds):
        assert seconds is not None, "everything waits for something else"
        if seconds:
            self._now += seconds
            self._set_clock(EPOCH + self._now)

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    def _make_task(self, _, coroutine, **options):
        """Creates a task that belongs to the current process, and that is cancelled when the process dies."""
        task = NumberedTask(next(self._numbers), coroutine, loop=self, **options)
        if process := current_process.get(None):
            process.tasks[task] = None
            task.add_done_callback(process.tasks.pop)
            if not process.alive:
                task.cancel()
        return task


class Process:
    """One simulated process, from its start to its death. Once it is dead, no store serves it.

    Only Hawser's own processes (`is_hawsers`) are crashed at commits. The others stand for people and for Temporal.
    """

    def __init__(self, world, name, is_hawsers=True):
        self.world, self.name, self.is_hawsers, self.alive = world, name, is_hawsers, True
        self.tasks, self.on_death, self.frozen_until = {}, [], 0

    def spawn(self, coroutine):
        """Runs the coroutine as a task of this process."""
        context = copy_context()
        context.run(current_process.set, self)
        return context.run(asyncio.create_task, coroutine)

    def kill(self):
        """Ends the process: releases its connections and cancels its tasks."""
        if self.alive:
            self.alive = False
            for release in self.on_death:
                release()
            for task in self.tasks:
                task.cancel()

    def require_alive(self):
        if not self.alive:
            raise asyncio.CancelledError

    async def pause(self):
        """Waits for as long as a call to a server takes, and for as long as the process is frozen."""
        self.require_alive()
        if self.world.is_time_stopped:
            return
        await asyncio.sleep(self.world.random.expovariate(500))
        if (frozen := self.frozen_until - self.world.now()) > 0:
            await asyncio.sleep(frozen)


class World:
    """What all parts of one run share: the random numbers, the clock, the processes, and the record of faults."""

    def __init__(self, seed, verbose):
        self.random, self.now, self._verbose = Random(seed), asyncio.get_running_loop().time, verbose
        self.injects_faults, self.trace, self.errors = False, sha256(), []
        self.faults = Counter()
        self.places = set()
        """The places before and after a commit that the run has reached."""
        self.crashed = set()
        """The places at which a process has crashed."""
        self._failure_chances, self._share_of_failing_places = {}, self.random.choice([0, 0.05, 0.15, 0.4])
        self.processes, self.is_time_stopped = {}, False

    @contextmanager
    def time_stopped(self):
        """Lets the block call MySQL inside a transaction of PostgreSQL, whose model runs only one at a time."""
        self.is_time_stopped = True
        try:
            yield
        finally:
            self.is_time_stopped = False

    def note(self, text):
        """Adds an event and its time to the trace, which is a digest of the whole run."""
        self.trace.update((line := f"{self.now() - 1000:9.4f} {text}").encode())
        if self._verbose:
            print(line)

    def fault(self, kind, detail=""):
        """Counts a fault, and adds it to the trace."""
        self.faults[kind] += 1
        self.note(f"FAULT {kind} {detail}")

    def chance(self, probability):
        """Returns True with this probability while faults are injected, and otherwise False."""
        return self.injects_faults and self.random.random() < probability

    async def keep_running(self, name, main):
        """Runs `main` as a process, and starts it again whenever it is killed, as a service manager does."""
        while True:
            process = self.processes[name] = Process(self, name)
            await asyncio.wait([task := process.spawn(main())])
            if process.alive:
                task.result()
                raise AssertionError(f"{name} has ended by itself")
            await asyncio.sleep(self.random.uniform(0.1, 3))

    def around_commit(self, store, side, failure=None):
        """May kill the calling process, or raise `failure`. A store calls this before and after each commit.

        Each seed picks a few places in Hawser's code to fail at. A place fails less often after each failure.
        """
        process = current_process.get()
        if not (self.injects_faults and process.is_hawsers):
            return
        frame = sys._getframe(1)
        while frame.f_code.co_filename.endswith(_STORAGE_FILES):
            frame = frame.f_back
        place = f"{side} {store} commits in {frame.f_globals['__name__']}.{frame.f_code.co_name}"
        self.places.add(place)
        if place not in self._failure_chances:
            self._failure_chances[place] = (
                self.random.uniform(0.05, 0.6) if self.chance(self._share_of_failing_places) else 0
            )
        if self._failure_chances[place] and self.chance(self._failure_chances[place]):
            self._failure_chances[place] /= 4
            if failure and self.chance(0.4):
                self.fault("failed commit", f"{process.name} {place}")
                raise failure
            self.crashed.add(place)
            self.fault("crash", f"{process.name} {place}")
            process.kill()
            process.require_alive()
