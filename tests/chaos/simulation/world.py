"""Virtual time, processes that can die or freeze, and the seed's say over every commit."""

import asyncio
import itertools
import sys
from collections import Counter
from contextvars import ContextVar, copy_context
from hashlib import sha256
from random import Random
from types import SimpleNamespace

EPOCH = 1_800_000_000
current = ContextVar("process")
_PLUMBING = ("contextlib.py", "stores.py", "state.py", "sqlite_query.py", "database.py", "mysql.py", "markers.py")


class Task(asyncio.Task):
    """A set of these is in the same order in each run."""

    def __init__(self, number, coroutine, **options):
        self._number = number
        super().__init__(coroutine, **options)

    def __hash__(self):
        return self._number


class Loop(asyncio.BaseEventLoop):
    """Instead of waiting for its next timer, it moves the clock there."""

    def __init__(self, set_clock):
        super().__init__()
        self._now, self._set_clock, self._selector = 1000.0, set_clock, SimpleNamespace(select=self._skip)
        self._numbers = itertools.count()
        self.set_task_factory(self._make_task)
        set_clock(EPOCH + self._now)

    def time(self):
        return self._now

    def _skip(self, seconds):
        assert seconds is not None, "everything waits for something else"
        if seconds:
            self._now += seconds
            self._set_clock(EPOCH + self._now)

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    def _make_task(self, _, coroutine, **options):
        task = Task(next(self._numbers), coroutine, loop=self, **options)
        if process := current.get(None):
            process.tasks[task] = None
            task.add_done_callback(process.tasks.pop)
            if not process.alive:
                task.cancel()
        return task


class Process:
    """One life of a program. Once it is dead, no store serves it."""

    def __init__(self, world, name, is_hawsers=True):
        self.world, self.name, self.is_hawsers, self.alive = world, name, is_hawsers, True
        self.tasks, self.on_death, self.frozen_until = {}, [], 0

    def spawn(self, coroutine):
        context = copy_context()
        context.run(current.set, self)
        return context.run(asyncio.create_task, coroutine)

    def kill(self):
        if self.alive:
            self.alive = False
            for release in self.on_death:
                release()
            for task in self.tasks:
                task.cancel()

    def require_life(self):
        if not self.alive:
            raise asyncio.CancelledError

    async def pause(self):
        """What a call to a server takes."""
        self.require_life()
        await asyncio.sleep(self.world.random.expovariate(500))
        if (frozen := self.frozen_until - self.world.now()) > 0:
            await asyncio.sleep(frozen)


class World:
    def __init__(self, seed, verbose):
        self.random, self.now, self._verbose = Random(seed), asyncio.get_running_loop().time, verbose
        self.stormy, self.trace, self.errors = False, sha256(), []
        self.places, self.crashed, self.faults = set(), set(), Counter()
        self._risks, self._fragility = {}, self.random.choice([0, 0.05, 0.15, 0.4])
        self.processes = {}

    def note(self, text):
        self.trace.update((line := f"{self.now() - 1000:9.4f} {text}").encode())
        if self._verbose:
            print(line)

    def fault(self, kind, detail=""):
        self.faults[kind] += 1
        self.note(f"FAULT {kind} {detail}")

    def chance(self, probability):
        return self.stormy and self.random.random() < probability

    async def keep_running(self, name, main):
        """As a service manager does."""
        while True:
            process = self.processes[name] = Process(self, name)
            await asyncio.wait([task := process.spawn(main())])
            if process.alive:
                task.result()
                raise AssertionError(f"{name} has ended by itself")
            await asyncio.sleep(self.random.uniform(0.1, 3))

    def around_commit(self, store, side, failure=None):
        """The process may die here, or else see the failure. A seed picks on a few places, each less and less."""
        process = current.get()
        if not (self.stormy and process.is_hawsers):
            return
        frame = sys._getframe(1)
        while frame.f_code.co_filename.endswith(_PLUMBING):
            frame = frame.f_back
        place = f"{side} {store} commits in {frame.f_globals['__name__']}.{frame.f_code.co_name}"
        self.places.add(place)
        if place not in self._risks:
            self._risks[place] = self.random.uniform(0.05, 0.6) if self.chance(self._fragility) else 0
        if self._risks[place] and self.chance(self._risks[place]):
            self._risks[place] /= 4
            if failure and self.chance(0.4):
                self.fault("failed commit", f"{process.name} {place}")
                raise failure
            self.crashed.add(place)
            self.fault("crash", f"{process.name} {place}")
            process.kill()
            process.require_life()
