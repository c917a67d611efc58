"""A commit fails, in each store that has a cursor.

The retry must carry every change, only a commit may end a pending change, and the failure must leave nothing behind in
memory.
"""

import asyncio
import sqlite3
from contextlib import aclosing, asynccontextmanager

import pytest

from activities.sync.apply import ShoreApplyStep
from hawser.clock import Clock
from hawser.core.apply.streams import MAIN_STREAM, Stream
from hawser.core.capture.cursor import Cursor
from hawser.settings import ShoreSettings
from hawser.site.capture import kafka
from hawser.site.mysql.connection import MySQLPool
from hawser.store.db.database import Database
from ship_agent.link.http import Link, RefusedError
from ship_agent.link.poller import Poller
from ship_agent.storage import encoded_batches
from ship_agent.storage.records import Credentials
from tests.integration.harness.in_process import THREE_CHANGES, THREE_EFFECTS, assert_applied_once, replace_client
from tests.integration.harness.world import SHIP, SHORE, eventually


@pytest.fixture
def ship(world):
    """The first ship's client, run in this process, with one rule."""
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)")
    yield from replace_client(world)


async def test_sqlite_a_failed_intake_commit_is_replayed_whole_by_the_same_objects(world, ship):
    world.write(THREE_CHANGES)
    await ship.records(3)
    intake, cursor = ship.intake(), ship.state.get(Cursor)
    async with kafka.open_queue(ship.settings.kafka) as queue:
        ship.fail_commits()
        memories = []
        for _ in range(3):
            with pytest.raises(sqlite3.IntegrityError):
                await ship.take_in(await queue.read(ship.state.get(Cursor).offset, 5), intake)
            memories.append(repr(vars(intake)))
            assert (ship.state.get(Cursor), world.inside.outbox_parts()) == (cursor, 0)
        assert memories[0] == memories[2]
        ship.allow_commits()
        while ship.state.get(Cursor).boundary < ship.start + 3:
            await ship.take_in(await queue.read(ship.state.get(Cursor).offset, 5), intake)
    packer = encoded_batches.pack(ship.state, {ship.rule: ship.start}, 1 << 20)
    assert [change.values for change in packer.changes(list_skipped=True)] == [(0,), (1,), (0,)]
    await asyncio.to_thread(assert_applied_once, world)


async def test_sqlite_a_change_stays_pending_until_its_result_is_committed(world, ship):
    await ship.send(await ship.batch())
    eventually(lambda: len(world.events()) == 3)
    async with aclosing(Link(ship.settings, ship.state)) as link:
        poller = Poller(ship.state, link, Clock())
        ship.fail_commits()
        with pytest.raises(sqlite3.IntegrityError):
            await poller.poll(wait=True)
        assert (world.ship_status()["pending_events"], world.ship_status()["checkpoint"]) == (3, ship.start)
        ship.allow_commits()
        await poller.poll(wait=True)
    assert (world.ship_status()["pending_events"], world.inside.outbox_parts()) == (0, 0)


async def test_postgresql_a_batch_whose_commit_failed_is_not_acknowledged_or_remembered(world, ship):
    batch = await ship.batch()
    with world.inside.postgres_failing("INSERT", "inbox"):
        for _ in range(2):
            with pytest.raises(RefusedError):
                await ship.send(batch)
        assert world.inside.postgres("SELECT FROM flows WHERE rule = $1 AND sent > $2", ship.rule, ship.start) == []
    assert await ship.send(batch) == 3
    await asyncio.to_thread(assert_applied_once, world)


@asynccontextmanager
async def worker(world):
    """Yields the shore's applier, run in this process."""
    settings = ShoreSettings.load(world.layout.config(SHORE))
    async with Database.open(settings.postgres_dsn.get_secret_value()) as database:
        pool = MySQLPool(settings.mysql_dsn.get_secret_value())
        yield ShoreApplyStep(database, pool, 1)
        pool.close()


async def test_postgresql_results_that_failed_to_commit_are_read_back_from_the_ledger(world, ship):
    world.stop("shore/worker")
    world.read("INSERT INTO x_t VALUES (2, 9)")
    world.write("INSERT INTO x_t VALUES (2, 0)")
    await ship.take_in(await ship.records(1))
    batch, stream = await ship.batch(), Stream(SHIP, ship.state.get(Credentials).epoch, MAIN_STREAM)
    await ship.send(batch._replace(changes=batch.changes[:3]))
    async with worker(world) as applier:
        with world.inside.postgres_failing("INSERT", "results"):
            await applier.run_or_back_off(stream)
            assert (world.effects(), world.events(), world.node()["checkpoint"]) == (THREE_EFFECTS[:2], [], ship.start)
        # If the retry decided again, the conflicting insert would now succeed. It also finds more changes than before.
        world.read("DELETE FROM x_t WHERE id = 2")
        await ship.send(batch)
        await applier.run_or_back_off(stream)
    assert [event["result"] for event in world.events()] == ["CONFLICT_RECORDED", "APPLIED", "APPLIED"]
    await asyncio.to_thread(world.fleet.up)
    await asyncio.to_thread(world.wait)
    assert world.effects() == THREE_EFFECTS


async def test_mysql_a_failed_transaction_is_replayed_whole_and_two_competing_workers_apply_it_once(world, ship):
    world.stop("shore/worker")
    batch = await ship.batch()
    await ship.send(batch)
    stream = Stream(SHIP, batch.epoch, MAIN_STREAM)
    # The ledger's last write fails, after every row has been written.
    fail = "IF NEW.seq <> OLD.seq THEN SIGNAL SQLSTATE '45000' SET MYSQL_ERRNO = 1114; END IF"
    async with worker(world) as applier, worker(world) as rival:
        world.sql(SHORE, f"CREATE TRIGGER hawser.fail BEFORE UPDATE ON hawser.ledger FOR EACH ROW {fail}", user="root")
        try:
            await applier.run_or_back_off(stream)
        finally:
            world.sql(SHORE, "DROP TRIGGER hawser.fail", user="root")
        assert (world.effects(), world.events(), world.node()["checkpoint"]) == ([], [], ship.start)
        assert "1114" in world.flow()["reason"]
        await asyncio.gather(applier.run_or_back_off(stream), rival.run_or_back_off(stream))
    assert world.effects() == THREE_EFFECTS
    await asyncio.to_thread(assert_applied_once, world)
