"""Chaos on the real servers: three sites write under a two-way rule, while processes and links fail in seeded order."""

import asyncio
import itertools
import signal
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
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


class Storm:
    def __init__(self, world, seed):
        self._world, self._seed, self._calm, self._stamps = world, seed, threading.Event(), itertools.count(100)
        self._sites, self._rule, self._shore = world.layout.sites, world.named("x_t"), world.layout.description()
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
    def raging(self, soaking=False):
        """Meanwhile the crews write, an arbiter decides, and the links come and go."""
        habits = {f"write {site}": (lambda random, site=site: self._write(site, random), 0.15) for site in self._sites}
        habits |= {"arbitrate": (self._arbitrate, 2), "flap": (self._flap, 5)}
        habits |= {} if soaking else {"freeze": (self._freeze, 15), "look": (self._look_at_checkpoints, 10)}
        with ThreadPoolExecutor(len(habits)) as pool:
            running = [pool.submit(self._keep_doing, name, *habit) for name, habit in habits.items()]
            try:
                yield
            finally:
                self._calm.set()
        for habit in running:
            habit.result()

    def _keep_doing(self, name, act, every_seconds):
        random = Random(f"{self._seed} {name}")
        while not self._calm.wait(random.uniform(0, 2 * every_seconds)):
            with suppress(pymysql.OperationalError, pymysql.IntegrityError, httpx.TransportError):
                act(random)

    def kill_everything(self):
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
        with self._world.cursor(site) as cursor:
            cursor.execute("BEGIN")
            for _ in range(random.choice([1, 1, 5])):
                private = 1000 * (1 + self._sites.index(site)) + random.randrange(20)
                key = random.randrange(_SHARED_KEYS) if random.random() < 0.05 else private
                # One shared row keeps coming back to the same values.
                value, table = next(self._stamps) if key else random.randrange(2), self._rule
                cursor.execute(f"SELECT value FROM {table} WHERE id = {key} FOR UPDATE")
                if (found := cursor.fetchone()) is None:
                    cursor.execute(f"INSERT INTO {table} VALUES ({key}, 0, {value})")
                elif random.random() < 0.1:
                    cursor.execute(f"DELETE FROM {table} WHERE id = {key}")
                elif found != (value,):
                    cursor.execute(f"UPDATE {table} SET value = {value} WHERE id = {key}")
            cursor.execute("COMMIT")

    def _arbitrate(self, random):
        with client(self._world, "api", self._shore["token"]) as api:
            decision = {"rule": self._rule, "take": random.choice(["ship", "shore"]), "reason": "Looked at."}
            queue = api.get("/v1/conflicts", params={"rule": self._rule, "state": "AWAITING_MANUAL"})
            for conflict in queue.json() if queue.is_success else ():
                api.post(f"/v1/conflicts/{conflict['id']}/resolve", json=decision | {"revision": conflict["revision"]})

    def _flap(self, random):
        ship = random.choice(self.history.ships)
        self._world.fleet.link(ship, up=False, rtt=random.choice([0, 0.2, 0.6]))
        self._calm.wait(random.uniform(0, 3))
        self._world.fleet.link(ship, up=True)
        self._world.fleet.link(random.choice(self.history.ships), stall=random.random() < 0.3)

    def _freeze(self, random):
        """Sometimes for longer than Temporal waits for its heartbeat."""
        with suppress(psutil.NoSuchProcess):
            if worker := self._world.fleet.process("shore/worker").find():
                worker.send_signal(signal.SIGSTOP)
                self._calm.wait(random.choice([2, 12]))
                worker.send_signal(signal.SIGCONT)

    def _ask(self, question):
        async def ask():
            async with Database.open(self._shore["postgres_dsn"]) as database, database.session() as session:
                return await question(session)

        return asyncio.run(ask())

    def _look_at_checkpoints(self, _):
        async def look(session):
            marks = list(await session._connection.fetch("SELECT node, 'down', checkpoint FROM deliveries"))
            for ship in self.history.ships:
                with closing(ShipState(self._world.layout.folder / ship / "client")) as state:
                    state._db.execute("BEGIN")
                    marks.append((ship, "up", outbox.positions(state)[1]))
            finished = frozenset(result.id for result in await records.read_results(session, self._rule))
            self.history.checkpoints += [Checkpoint(*mark, finished) for mark in marks]

        with suppress(HawserError, sqlite3.OperationalError):
            self._ask(look)

    def settle(self):
        """Gives the history."""
        world, history = self._world, self.history
        for ship in history.ships:
            # A connection that is still half open would only cost its timeout.
            world.fleet.link(ship, up=False)
            world.fleet.link(ship, up=True, rtt=0)

        def is_settled():
            self._arbitrate(Random(self._seed))
            world.wait()
            return not world.conflicts("--state", "AWAITING_MANUAL")

        eventually(is_settled, 300)
        history.results = self._ask(lambda session: records.read_results(session, self._rule))
        history.conflicts = self._ask(lambda session: records.read_conflicts(session, [self._rule]))
        for site in self._sites:
            for key, *values, by_hawser, at in world.sql(
                site, "SELECT id, old, new, by_hawser, at FROM x_log ORDER BY n"
            ):
                images = [None if value is None else Row(0, value) for value in values]
                history.writes.append(Write(site, self._rule, key, *images, bool(by_hawser), at))
            history.rows |= {(site, self._rule, key): tuple(row) for key, *row in world.sql(site, "SELECT * FROM x_t")}
        assert {write.site for write in history.writes if write.by_hawser} == {SHORE, *history.ships}
        return history


def weather(world, seed):
    storm = Storm(world, seed)
    with storm.raging():
        storm.kill_everything()
    return storm.settle()
