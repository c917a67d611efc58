"""Runs the real ship client inside the test's process, so that a fault can happen at an exact point."""

import asyncio
from contextlib import aclosing, asynccontextmanager

from hawser.clock import Clock
from hawser.core.capture.cursor import Cursor
from hawser.core.link.protocol import Acknowledgement
from hawser.core.messages import wire
from hawser.settings import ShipSettings
from hawser.site.capture import debezium, kafka
from hawser.site.capture.watermarks import WatermarkReader
from hawser.site.mysql.connection import MySQLPool
from ship_agent.client import ShipClient
from ship_agent.link.http import Link
from ship_agent.storage import encoded_batches
from ship_agent.storage.state import ShipState
from ship_agent.sync.intake import ShipIntake
from tests.integration.harness.world import SHIP, eventually

THREE_CHANGES = "INSERT INTO x_t VALUES (1, 0); UPDATE x_t SET n = 1 WHERE id = 1; UPDATE x_t SET n = 0 WHERE id = 1"
THREE_EFFECTS = [("insert", 1), ("update", 1), ("update", 1)]


class Ship:
    """Replaces the sandbox's client on the first ship, and uses the same state file.

    `start` is the last `seq` that the ship had captured when it was replaced.
    """

    def __init__(self, world):
        self.world = world
        self.settings = ShipSettings.load(world.layout.config(SHIP))
        self.state = ShipState(self.settings.state_dir)
        self.pool = MySQLPool(self.settings.mysql_dsn.get_secret_value())
        self.rule = world.named("x_t")
        self.start = self.state.get(Cursor).seq

    def intake(self):
        watermarks = WatermarkReader(self.pool, "ship", self.state.renames)
        return ShipIntake(self.state, self.pool, watermarks, lambda: kafka.open_queue(self.settings.kafka))

    async def take_in(self, records, intake=None):
        """Processes the records that follow the stored cursor, with a new intake unless one is given."""
        await (intake or self.intake()).process(self.state.get(Cursor), records)

    async def records(self, changes):
        """Reads Kafka from the stored cursor until it has that many changes of `x_t`, and their transaction's end."""

        def is_change(record):
            event = debezium.parse(record.value)
            return isinstance(event, debezium.RowEvent) and event.table.table == self.rule

        records = []
        async with kafka.open_queue(self.settings.kafka) as queue:
            while sum(map(is_change, records)) < changes or b'"END"' not in records[-1].value:
                records += await queue.read(records[-1].offset + 1 if records else self.state.get(Cursor).offset, 1)
        return records

    async def batch(self):
        """Writes THREE_CHANGES, takes them into the outbox, and returns them as a batch that is not yet sent."""
        self.world.write(THREE_CHANGES)
        await self.take_in(await self.records(3))
        encoded = encoded_batches.build(self.state, [self.rule], False, 1 << 20, None, "zstd")
        return wire.decode(self.state.read_fragment(encoded.number, 0, encoded.size_bytes))

    async def post(self, path, body):
        async with aclosing(Link(self.settings, self.state)) as link:
            return await link.call(path, body, Acknowledgement)

    async def send(self, batch):
        """Sends a batch, and returns how far the shore now has the rule's changes, counted from `start`."""
        return max(0, (await self.post("batches", wire.encode(batch))).received[self.rule] - self.start)

    @asynccontextmanager
    async def running(self, link_type=Link, clock=None, **settings):
        """Runs the whole client for the block. A test can pass its own subclass of `Link` or `Clock`."""
        settings = self.settings.model_copy(update=settings)
        async with aclosing(link_type(settings, self.state)) as link:
            task = asyncio.create_task(ShipClient(settings, self.state, link, clock or Clock()).run())
            try:
                yield
            finally:
                task.cancel()
                await asyncio.gather(task, return_exceptions=True)

    def fail_commits(self):
        """Makes each transaction that writes a state record fail at COMMIT itself, by a deferred constraint."""
        self.state._db.executescript(
            "PRAGMA foreign_keys = ON; CREATE TEMP TABLE parent (id INTEGER PRIMARY KEY);"
            "CREATE TEMP TABLE orphan (up REFERENCES parent DEFERRABLE INITIALLY DEFERRED);"
            "CREATE TEMP TRIGGER fail AFTER INSERT ON facts BEGIN INSERT INTO orphan VALUES (1); END"
        )

    def allow_commits(self):
        self.state._db.execute("DROP TRIGGER fail")


def replace_client(world):
    """Waits until the sandbox's client has nothing pending, kills it, and yields a `Ship` in its place."""
    world.count_effects()
    world.wait()
    eventually(lambda: not world.ship_status()["pending_events"])
    world.fleet.kill(f"{SHIP}/client")
    ship = Ship(world)
    yield ship
    ship.state.close()


def assert_applied_once(world):
    """Starts the stopped processes, and asserts that each of THREE_CHANGES is applied exactly once."""
    world.fleet.up()
    world.assert_equal()
    assert world.effects() == THREE_EFFECTS
    assert [event["result"] for event in world.events()] == ["APPLIED"] * 3
