"""A ship encodes its batches again when the shore has lost a batch that it had acknowledged, and only then."""

import asyncio
import sqlite3
from contextlib import aclosing

import pytest

from hawser.clock import Clock
from hawser.core.capture.cursor import Cursor
from hawser.core.messages import wire
from hawser.site.capture import kafka
from ship_agent.link.http import Link, LinkError
from ship_agent.link.sender import Sender
from ship_agent.storage import encoded_batches, outbox
from ship_agent.storage.records import EncodedBatches
from tests.integration.harness.in_process import replace_client
from tests.integration.harness.world import SHIP

TABLES = ("x_t", "x_u")


@pytest.fixture
def ship(world):
    """The first ship's client, run in this process, with two rules."""
    for table in TABLES:
        world.create(f"CREATE TABLE {table} (id INT PRIMARY KEY)")
    world.publish(*map(world.rule, TABLES))
    yield from replace_client(world)


async def build_batch(ship, table, key, follows=None):
    """Inserts a row, and stores its change as an encoded batch."""
    ship.world.write(f"INSERT INTO {table} VALUES ({key})")
    rule, before = ship.world.named(table), ship.state.get(Cursor).seq
    async with kafka.open_queue(ship.settings.kafka) as queue:
        intake = ship.intake()
        while (cursor := ship.state.get(Cursor)).boundary <= before:
            if records := await queue.read(cursor.offset, 1):
                await ship.take_in(records, intake)
    return encoded_batches.build(ship.state, [rule], False, 1 << 20, follows, "zstd")


async def send_all(ship, link_type=Link):
    """Runs the sender alone, so that only acknowledgements tell it what the shore has."""
    async with aclosing(link_type(ship.settings, ship.state)) as link, asyncio.timeout(90):
        sender = Sender(ship.state, link, Clock(), "zstd", lambda: None)
        sender.has_current_config = True
        sending = asyncio.create_task(sender.run())
        try:
            while not sending.done() and not encoded_batches.all_sent(ship.state):
                await asyncio.wait([sending], timeout=0.02)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            await asyncio.gather(sending, return_exceptions=True)


def restart_client_and_compare(world):
    world.fleet.start(f"{SHIP}/client")
    world.assert_equal(*TABLES)


async def test_a_batch_is_not_encoded_again_when_only_its_acknowledgement_is_lost(world, ship):
    first = await build_batch(ship, "x_t", 1)
    second = await build_batch(ship, "x_u", 1, follows=first)
    first_body, second_waits, sent = ship.state.read_fragment(first.number, 0, first.size_bytes), asyncio.Event(), []

    class ReorderingLink(Link):
        """Lets the second batch overtake the first. The first arrives twice, and only the later response returns."""

        async def call(self, path, body, answer):
            sent.append(len(body))
            if body == first_body:
                await second_waits.wait()
                await super().call(path, body, answer)
            response = await super().call(path, body, answer)
            second_waits.set()
            return response

    await send_all(ship, ReorderingLink)
    assert sent == [first.size_bytes, second.size_bytes, 1]
    await asyncio.to_thread(restart_client_and_compare, world)


async def test_a_ship_that_dies_before_and_after_it_rewinds_still_sends_each_lost_change_once(world, ship):
    lost = await build_batch(ship, "x_t", 1)
    # This is the ship's state once a shore has acknowledged the batch and then lost it.
    with ship.state.transaction():
        encoded_batches.mark_received(ship.state, lost.last_seqs)
    later = await build_batch(ship, "x_t", 2)

    # A deferred constraint fails the rewind at its COMMIT, which leaves the disk as a crash just before it does.
    ship.state._db.executescript(
        "PRAGMA foreign_keys = ON; CREATE TEMP TABLE parent (id INTEGER PRIMARY KEY);"
        "CREATE TEMP TABLE orphan (up REFERENCES parent DEFERRABLE INITIALLY DEFERRED);"
        "CREATE TEMP TRIGGER fail AFTER UPDATE ON flows WHEN NEW.sealed < OLD.sealed"
        " BEGIN INSERT INTO orphan VALUES (1); END"
    )
    with pytest.raises(sqlite3.IntegrityError):
        await send_all(ship)
    assert [batch.crc for batch in ship.state.get(EncodedBatches).batches] == [later.crc]
    assert wire.decode(ship.state.read_fragment(later.number, 0, later.size_bytes)).changes[0].seq == later.seq
    assert outbox.flows(ship.state)[ship.rule].received == lost.seq

    ship.allow_commits()
    with pytest.raises(LinkError, match="lacks changes that it had acknowledged"):
        await send_all(ship)
    assert (ship.state.get(EncodedBatches).batches, outbox.flows(ship.state)[ship.rule].encoded) == ([], 0)

    # Another process goes on from what the rewind has committed.
    await asyncio.to_thread(restart_client_and_compare, world)
    assert world.effects() == [("insert", 1), ("insert", 2)]
