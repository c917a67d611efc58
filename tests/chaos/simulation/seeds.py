"""Runs seeds, each from nothing, in processes of their own."""

import asyncio
import gc
import logging
import os
import tempfile
import traceback
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from signal import SIGINT
from typing import NamedTuple
from unittest.mock import patch

import asyncpg
import fastapi.dependencies.models
import time_machine

from hawser.sandbox.layout import Layout
from hawser.sandbox.process import Process as ServerProcess
from hawser.sandbox.servers import ServerRecipe
from hawser.sandbox.toolchain import fetch_toolchain
from ship_agent.link.sender import Sender
from ship_agent.storage import plans
from tests.chaos.simulation.application import ApplicationVoyage
from tests.chaos.simulation.mutants import MUTANTS
from tests.chaos.simulation.rows import RowsVoyage
from tests.chaos.simulation.stores import DiskError, Postgres
from tests.chaos.simulation.voyage import UnsettledError
from tests.chaos.simulation.world import EPOCH, Loop, Process, World, current

UNSETTLED, UNEXPECTED = "not settled by the deadline", "unexpected error"
FALSE_ALARM = "false alarm"
_NOT_NEEDED = (
    "fsync",
    "synchronous_commit",
    "full_page_writes",
    "autovacuum",
    "track_activities",
    "track_counts",
    "update_process_title",
)
_postgres = None


class Outcome(NamedTuple):
    seed: int
    broken: list[tuple[str, str]]
    trace: str
    """A digest of all that happened, and when."""
    counts: Counter
    places: set[str]
    """Each side of each place where Hawser has committed."""
    crashed: set[str]

    def __str__(self):
        lines = [f"Seed {self.seed} fails. To see it again: ./dev simulate --seed {self.seed}"]
        return "\n  ".join([*lines, *(f"{promise}: {detail}" for promise, detail in self.broken[:10])])


class _Log(logging.Handler):
    """Hawser outlives an error that it did not expect, and logs it."""

    def __init__(self, world, verbose):
        super().__init__()
        self._world, self._verbose = world, verbose

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], DiskError):
            self._world.errors.append(record.exc_info[1])
        if self._verbose:
            print(f"{'':9} log: {record.getMessage()}")


def _noting_false_alarms(alarms):
    """No seed restores the shore's store, so no ship may conclude that it has lost anything.

    The log would not show each such conclusion, since it leaves out most failures of a series.
    """
    recover = Sender._give_up_on

    def noting(sender, *arguments):
        alarms.append((FALSE_ALARM, f"{current.get().name} says that the shore lacks changes that it had acknowledged"))
        recover(sender, *arguments)

    return patch.object(Sender, "_give_up_on", noting)


async def _sail(seed, verbose):
    world = World(seed, verbose)
    voyage, broken, alarms = (ApplicationVoyage if seed % 2 else RowsVoyage)(world, _postgres), [], []
    log = patch.object(logging.root, "handlers", [_Log(world, verbose)])
    with voyage.fleet.joined(), log, _noting_false_alarms(alarms):
        try:
            await Process(world, "people", is_hawsers=False).spawn(voyage.sail())
            broken = voyage.check()
        except UnsettledError as error:
            broken = [(UNSETTLED, str(error))]
        except Exception as error:
            world.errors.append(error)
        broken = [(UNEXPECTED, "".join(traceback.format_exception(error))) for error in world.errors[:1]] + broken
        broken += alarms
        for process in world.processes.values():
            process.kill()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=1)
    history = voyage.history
    counts = world.faults + Counter(f"{each.state.lower()} conflict" for each in history.conflicts)
    counts += Counter("effect" if write.by_hawser else "write" for write in voyage.writes)
    return Outcome(seed, broken, world.trace.hexdigest(), counts, world.places, world.crashed)


def _run_seed(seed, mutant, verbose):
    _postgres.reset()
    # These caches would keep the last seeds' worlds alive.
    plans.clear_cache()
    for each in vars(fastapi.dependencies.models).values():
        if hasattr(each, "cache_clear"):
            each.cache_clear()
    # When the collector runs must not matter.
    gc.collect()
    with MUTANTS[mutant]() if mutant else nullcontext(), time_machine.travel(EPOCH, tick=False) as clock:
        loop = Loop(clock.move_to)
        try:
            return loop.run_until_complete(_sail(seed, verbose))
        finally:
            loop.close()


def _prepare(dsn, cores):
    global _postgres
    name = f"simulation_{os.getpid()}"

    async def create():
        connection = await asyncpg.connect(dsn)
        await connection.execute(f"CREATE DATABASE {name}")
        await connection.close()

    asyncio.run(create())
    _postgres = Postgres(dsn, name)
    # The two take turns, which is faster on one core as on two.
    core = cores.get()
    for pid in (0, _postgres.connection.get_server_pid()):
        os.sched_setaffinity(pid, [core])
    logging.root.addHandler(logging.NullHandler())
    # A process that dies leaves calls that it had not begun.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    gc.disable()
    gc.freeze()


class Simulator(NamedTuple):
    pool: ProcessPoolExecutor
    dsn: str

    def __call__(self, seed, mutant=None, verbose=False):
        """Starts a seed, and gives the future of its outcome."""
        return self.pool.submit(_run_seed, seed, mutant, verbose)


@contextmanager
def simulator(processes=None):
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="hawser-simulation-", dir=memory) as folder:
        layout, server = Layout(Path(folder)), ServerProcess(Path(folder), "shore/postgres")
        launch = ServerRecipe(layout, fetch_toolchain(), server).prepare_launch()
        sockets = server.folder / "data"
        options = [f"{each}=off" for each in _NOT_NEEDED]
        options += ["max_wal_size=64MB", "min_wal_size=32MB", f"unix_socket_directories={sockets}"]
        password, port = layout.secret("postgres/postgres"), layout.port("shore/postgres")
        dsn = f"postgresql://postgres:{password}@/postgres?host={sockets}&port={port}"
        server.start(replace(launch, command=[*launch.command, *(f"--{each}" for each in options)]))
        context, usable = get_context("spawn"), sorted(os.sched_getaffinity(0))[-(processes or 0) :]
        cores = context.SimpleQueue()
        for core in usable:
            cores.put(core)
        pool = ProcessPoolExecutor(len(usable), context, _prepare, [dsn, cores])
        try:
            # Python's order of a set of strings is otherwise another in each process.
            with patch.dict(os.environ, PYTHONHASHSEED="0"):
                yield Simulator(pool, dsn)
        finally:
            pool.shutdown(cancel_futures=True)
            server.stop(SIGINT)
