"""Runs seeds of the simulation in a pool of processes. Each seed starts with empty databases."""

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
from tests.chaos.simulation.application_workload import ApplicationWorkload
from tests.chaos.simulation.follows_workload import FollowsWorkload
from tests.chaos.simulation.keys_workload import KeysWorkload
from tests.chaos.simulation.mutants import MUTANTS
from tests.chaos.simulation.rows_workload import RowsWorkload
from tests.chaos.simulation.stores import DiskError, Postgres
from tests.chaos.simulation.workload import UnsettledError
from tests.chaos.simulation.world import EPOCH, Process, VirtualTimeLoop, World, current_process

UNSETTLED, UNEXPECTED = "not settled by the deadline", "unexpected error"
FALSE_ALARM = "false alarm"
WORKLOADS = (
    *(RowsWorkload, ApplicationWorkload, RowsWorkload, FollowsWorkload),
    *(RowsWorkload, ApplicationWorkload, KeysWorkload, FollowsWorkload),
)
"""The workloads, which the seeds take in turn."""
_DISABLED_POSTGRES_SETTINGS = (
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
    """What happened in the run of one seed."""

    seed: int
    broken: list[tuple[str, str]]
    """Each broken promise, with where it was broken."""
    trace: str
    """A digest of all that happened, and when."""
    counts: Counter
    """The numbers of faults, conflicts and writes, by kind."""
    places: set[str]
    """The places before and after a commit that the run reached."""
    crashed: set[str]
    """The places at which a process crashed."""

    def __str__(self):
        lines = [f"Seed {self.seed} fails. To see it again: ./dev simulate --seed {self.seed}"]
        return "\n  ".join([*lines, *(f"{promise}: {detail}" for promise, detail in self.broken[:10])])


class _ErrorCollector(logging.Handler):
    """Collects the unexpected errors that Hawser logs and survives, so that they fail the seed."""

    def __init__(self, world, verbose):
        super().__init__()
        self._world, self._verbose = world, verbose

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], DiskError):
            self._world.errors.append(record.exc_info[1])
        if self._verbose:
            print(f"{'':9} log: {record.getMessage()}")


def _noting_false_alarms(alarms):
    """Returns a patch that adds to `alarms` whenever a ship concludes that the shore has lost changes.

    No seed restores the shore's PostgreSQL, so that conclusion is always wrong. The log would not show each one, since
    it leaves out most failures of a series.
    """
    recover = Sender._give_up_on

    def noting(sender, *arguments):
        alarms.append(
            (FALSE_ALARM, f"{current_process.get().name} says that the shore lacks changes that it had acknowledged")
        )
        recover(sender, *arguments)

    return patch.object(Sender, "_give_up_on", noting)


async def _simulate(seed, verbose):
    """Runs the seed's workload, checks it, ends all of its tasks, and returns the outcome."""
    world = World(seed, verbose)
    workload = WORKLOADS[seed % len(WORKLOADS)](world, _postgres)
    broken, alarms = [], []
    log = patch.object(logging.root, "handlers", [_ErrorCollector(world, verbose)])
    with workload.joined(), log, _noting_false_alarms(alarms):
        try:
            await Process(world, "people", is_hawsers=False).spawn(workload.run())
            broken = workload.check()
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
    history = workload.history
    counts = world.faults + Counter(f"{conflict.state.lower()} conflict" for conflict in history.conflicts)
    counts += Counter("effect" if write.by_hawser else "write" for write in workload.writes)
    return Outcome(seed, broken, world.trace.hexdigest(), counts, world.places, world.crashed)


def _run_seed(seed, mutant, verbose):
    """Resets what the previous seed left in this process, and runs one seed on a new virtual clock."""
    _postgres.reset()
    # These caches would keep the last seeds' worlds alive.
    plans.clear_cache()
    for value in vars(fastapi.dependencies.models).values():
        if hasattr(value, "cache_clear"):
            value.cache_clear()
    # Garbage is collected only between seeds, so that the collector's timing cannot affect a run.
    gc.collect()
    with MUTANTS[mutant]() if mutant else nullcontext(), time_machine.travel(EPOCH, tick=False) as clock:
        loop = VirtualTimeLoop(clock.move_to)
        try:
            return loop.run_until_complete(_simulate(seed, verbose))
        finally:
            loop.close()


def _start_pool_process(dsn, cores):
    """Sets up a new process of the pool, with its own PostgreSQL database and its own core."""
    global _postgres
    name = f"simulation_{os.getpid()}"

    async def create():
        connection = await asyncpg.connect(dsn)
        await connection.execute(f"CREATE DATABASE {name}")
        await connection.close()

    asyncio.run(create())
    _postgres = Postgres(dsn, name)
    # This process and its PostgreSQL backend never run at the same time, so they are faster on one core than on two.
    core = cores.get()
    for pid in (0, _postgres.connection.get_server_pid()):
        os.sched_setaffinity(pid, [core])
    logging.root.addHandler(logging.NullHandler())
    # A simulated process that dies leaves coroutines that it had not started.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    gc.disable()
    gc.freeze()


class Simulator(NamedTuple):
    """A pool of processes that run seeds, and the address of the PostgreSQL server that they share."""

    pool: ProcessPoolExecutor
    dsn: str

    def __call__(self, seed, mutant=None, verbose=False):
        """Starts a seed, and returns the future of its outcome."""
        return self.pool.submit(_run_seed, seed, mutant, verbose)


@contextmanager
def simulator(processes=None):
    """Starts a temporary PostgreSQL server and a pool of processes, and yields their `Simulator`."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="hawser-simulation-", dir=memory) as folder:
        layout, server = Layout(Path(folder)), ServerProcess(Path(folder), "shore/postgres")
        launch = ServerRecipe(layout, fetch_toolchain(), server).prepare_launch()
        sockets = server.folder / "data"
        options = [f"{setting}=off" for setting in _DISABLED_POSTGRES_SETTINGS]
        options += ["max_wal_size=64MB", "min_wal_size=32MB", f"unix_socket_directories={sockets}"]
        password, port = layout.secret("postgres/postgres"), layout.port("shore/postgres")
        dsn = f"postgresql://postgres:{password}@/postgres?host={sockets}&port={port}"
        server.start(replace(launch, command=[*launch.command, *(f"--{option}" for option in options)]))
        context, usable = get_context("spawn"), sorted(os.sched_getaffinity(0))[-(processes or 0) :]
        cores = context.SimpleQueue()
        for core in usable:
            cores.put(core)
        pool = ProcessPoolExecutor(len(usable), context, _start_pool_process, [dsn, cores])
        try:
            # Without a fixed hash seed, a set of strings has a different order in each process.
            with patch.dict(os.environ, PYTHONHASHSEED="0"):
                yield Simulator(pool, dsn)
        finally:
            pool.shutdown(cancel_futures=True)
            server.stop(SIGINT)
