"""A chaos run on real servers: three sites write under a two-way rule, while processes and links fail."""

import asyncio
import itertools
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial
from random import Random

import httpx
import psutil
import pymysql

from hawser.core.base.errors import HawserError
from hawser.store.db.database import Database
from ship_agent.storage import outbox
from ship_agent.storage.state import ShipState
from tests.chaos import records
from tests.chaos.history import SHORE, Checkpoint, History, Row, Table, Write
from tests.integration.harness.calling import client
from tests.integration.harness.world import BOTH, eventually

_SHARED_KEYS = 6
_LOG = """CREATE TABLE x_log (
  n INT AUTO_INCREMENT PRIMARY KEY, id INT, old INT, new INT, by_hawser BOOL, at DOUBLE
)"""
_IMAGES = {
    "INSERT": "NEW.id, NULL, NEW.value",
    "UPDATE": "NEW.id, OLD.value, NEW.value",
    "DELETE": "OLD.id, OLD.value, NULL",
}


class ChaosRun:
    """One chaos run on a sandbox. The seed fixes its choices, but not their timing.

    Triggers log each row operation to the table `x_log`, from which the history is read.
    """

    def __init__(self, world, seed):
        self._world, self._seed = world, seed
        self._stopped = threading.Event()
        self._unique_values = itertools.count(100)
        self._sites, self._rule = world.layout.sites, world.named("x_t")
        self._sandbox_description = world.layout.description()
        self.history = History(world.layout.ships, [Table(self._rule, "both", private=False)])
        for site in self._sites:
            world.sql(site, f"CREATE TABLE x_t (id INT PRIMARY KEY, vessel INT, value INT); {_LOG}")
            for verb, images in _IMAGES.items():
                entry = f"NULL, {images}, @hawser_applying IS NOT NULL, UNIX_TIMESTAMP(SYSDATE(6))"
                world.sql(
                    site, f"CREATE TRIGGER x_{verb} AFTER {verb} ON x_t FOR EACH ROW INSERT INTO x_log VALUES ({entry})"
                )
        world.publish(
            world.rule(**BOTH | {"nodes": self.history.ships, "conflict": ("manual", "shore_wins")[seed % 2]})
        )

    @contextmanager
    def writes_and_faults(self, soaking=False):
        """Runs the writers, the arbiter and the faults in threads, until the block ends.

        A soak test leaves out the freezes and the samples of checkpoints.
        """
        # Each name is part of the seed of its thread's random numbers.
        actors = {f"write {site}": (partial(self._write, site), 0.15) for site in self._sites}
        actors |= {"arbitrate": (self._arbitrate, 2), "flap": (self._flap_link, 5)}
        if not soaking:
            actors |= {"freeze": (self._freeze_worker, 15), "look": (self._sample_checkpoints, 10)}
        with ThreadPoolExecutor(len(actors)) as pool:
            futures = [pool.submit(self._repeat, name, *actor) for name, actor in actors.items()]
            try:
                yield
            finally:
                self._stopped.set()
        for future in futures:
            future.result()

    def _repeat(self, name, act, every_seconds):
        """Calls `act` at random intervals until the run stops, ignoring the errors that the faults cause."""
        random = Random(f"{self._seed} {name}")
        while not self._stopped.wait(random.uniform(0, 2 * every_seconds)):
            with suppress(pymysql.OperationalError, pymysql.IntegrityError, httpx.TransportError):
                act(random)

    def kill_everything(self):
        """Stalls one ship's link, and then kills and restarts every process, in the seed's order."""
        random, fleet = Random(self._seed), self._world.fleet
        names = list(fleet.pids())
        random.shuffle(names)
        fleet.link(random.choice(self.history.ships), stall=True)
        for name in names:
            fleet.kill(name)
            time.sleep(random.uniform(0, 1))
            fleet.start(name)
            time.sleep(random.uniform(0, 2))

    def _write(self, site, random):
        """Commits one transaction on the site, mostly to the site's own keys and sometimes to shared ones."""
        with self._world.cursor(site) as cursor:
            cursor.execute("BEGIN")
            for _ in range(random.choice([1, 1, 5])):
                private_key = 1000 * (1 + self._sites.index(site)) + random.randrange(20)
                key = random.randrange(_SHARED_KEYS) if random.random() < 0.05 else private_key
                # The shared row with key 0 alternates between two values, so it often returns to an earlier state.
                value, table = next(self._unique_values) if key else random.randrange(2), self._rule
                cursor.execute(f"SELECT value FROM {table} WHERE id = {key} FOR UPDATE")
                if (stored := cursor.fetchone()) is None:
                    cursor.execute(f"INSERT INTO {table} VALUES ({key}, 0, {value})")
                elif random.random() < 0.1:
                    cursor.execute(f"DELETE FROM {table} WHERE id = {key}")
                elif stored != (value,):
                    cursor.execute(f"UPDATE {table} SET value = {value} WHERE id = {key}")
            cursor.execute("COMMIT")

    def _arbitrate(self, random):
        """Resolves each conflict that waits for a person, through the operator API."""
        with client(self._world, "api", self._sandbox_description["token"]) as api:
            decision = {"rule": self._rule, "take": random.choice(["ship", "shore"]), "reason": "Looked at."}
            queue = api.get("/v1/conflicts", params={"rule": self._rule, "state": "AWAITING_MANUAL"})
            for conflict in queue.json() if queue.is_success else ():
                api.post(f"/v1/conflicts/{conflict['id']}/resolve", json=decision | {"revision": conflict["revision"]})

    def _flap_link(self, random):
        """Cuts one ship's link for a moment and changes its latency. Then it may stall a link, or end a stall."""
        ship = random.choice(self.history.ships)
        self._world.fleet.link(ship, up=False, rtt=random.choice([0, 0.2, 0.6]))
        self._stopped.wait(random.uniform(0, 3))
        self._world.fleet.link(ship, up=True)
        self._world.fleet.link(random.choice(self.history.ships), stall=random.random() < 0.3)

    def _freeze_worker(self, random):
        """Suspends the shore's worker, sometimes for longer than Temporal waits for its heartbeat."""
        with suppress(psutil.NoSuchProcess):
            if worker := self._world.fleet.process("shore/worker").find():
                worker.send_signal(signal.SIGSTOP)
                self._stopped.wait(random.choice([2, 12]))
                worker.send_signal(signal.SIGCONT)

    def _query_shore(self, query):
        """Calls the async function `query` with a session of the shore's PostgreSQL, and returns its result."""

        async def run():
            async with (
                Database.open(self._sandbox_description["postgres_dsn"]) as database,
                database.session() as session,
            ):
                return await query(session)

        return asyncio.run(run())

    def _sample_checkpoints(self, _):
        """Adds each checkpoint to the history, with the results that exist just afterwards."""

        async def sample(session):
            positions = list(await session._connection.fetch("SELECT node, 'down', checkpoint FROM deliveries"))
            for ship in self.history.ships:
                with closing(ShipState(self._world.layout.folder / ship / "client")) as state:
                    state._db.execute("BEGIN")
                    positions.append((ship, "up", outbox.positions(state)[1]))
            finished = frozenset(result.id for result in await records.read_results(session, self._rule))
            self.history.checkpoints += [Checkpoint(*position, finished) for position in positions]

        with suppress(HawserError, sqlite3.OperationalError):
            self._query_shore(sample)

    def settle(self):
        """Restores the links, waits until everything is synced and resolved, and returns the complete history."""
        world, history = self._world, self.history
        for ship in history.ships:
            # Cutting the link closes any half-open connection, which would only make the run wait for a timeout.
            world.fleet.link(ship, up=False)
            world.fleet.link(ship, up=True, rtt=0)

        def is_settled():
            self._arbitrate(Random(self._seed))
            world.wait()
            return not world.conflicts("--state", "AWAITING_MANUAL")

        eventually(is_settled, 300)
        history.results = self._query_shore(lambda session: records.read_results(session, self._rule))
        history.conflicts = self._query_shore(lambda session: records.read_conflicts(session, [self._rule]))
        for site in self._sites:
            for key, *values, by_hawser, at in world.sql(
                site, "SELECT id, old, new, by_hawser, at FROM x_log ORDER BY n"
            ):
                images = [None if value is None else Row(0, value) for value in values]
                history.writes.append(Write(site, self._rule, key, *images, bool(by_hawser), at))
            history.rows |= {(site, self._rule, key): tuple(row) for key, *row in world.sql(site, "SELECT * FROM x_t")}
        assert {write.site for write in history.writes if write.by_hawser} == {SHORE, *history.ships}
        return history


def run_chaos(world, seed):
    """Makes one chaos run, in which every process is killed once, and returns its history."""
    run = ChaosRun(world, seed)
    with run.writes_and_faults():
        run.kill_everything()
    return run.settle()
