"""Calls between a ship and the shore are lost, late, repeated or damaged, or the two ends' clocks differ."""

import asyncio
import gc
import inspect
import itertools
import time
from contextlib import aclosing
from datetime import timedelta
from zlib import crc32

import pytest

from hawser.clock import Clock
from hawser.core.messages import wire
from hawser.settings import ShipSettings
from ship_agent.link.http import Link, LinkError, RefusedError
from ship_agent.link.poller import Poller
from ship_agent.storage import encoded_batches
from ship_agent.storage.records import Health, HeartbeatNumbering
from tests.integration.harness.in_process import THREE_CHANGES, THREE_EFFECTS, assert_applied_once, replace_client
from tests.integration.harness.world import OTHER_SHIP, SHIP, eventually


@pytest.fixture
def ship(world):
    """The first ship's client, run in this process, with one rule."""
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)")
    yield from replace_client(world)


async def test_a_batch_that_is_sent_twice_out_of_order_or_split_differently_takes_effect_once(world, ship):
    batch = await ship.batch()

    def part(start, end):
        after = tuple((change.assignment, change.seq) for change in batch.changes[:start][-1:])
        return batch._replace(changes=batch.changes[start:end], after=after)

    assert await ship.send(part(2, 3)) == 0
    assert await ship.send(part(0, 1)) == 1
    assert await asyncio.gather(ship.send(batch), ship.send(batch), ship.send(part(0, 2))) == [3] * 3
    eventually(lambda: len(world.events()) == 3)
    assert await ship.send(batch) == 3
    await asyncio.to_thread(assert_applied_once, world)


async def test_fragments_that_overlap_repeat_or_are_damaged_still_make_one_batch(world, ship):
    batch = await ship.batch()
    body, first = wire.encode(batch), batch.changes[0]

    async def send_fragment(start, end, content=body):
        place = f"assignment={first.assignment}&seq={first.seq}&crc={crc32(body)}&offset={start}&total={len(body)}"
        answer = await ship.post(f"batches?{place}", content[start:end])
        return answer.received or answer.stored_bytes

    assert [await send_fragment(0, 20, bytes(20)), await send_fragment(20, None)] == [20, 0]
    assert [
        await send_fragment(30, None),
        await send_fragment(0, 10),
        await send_fragment(0, 10),
        await send_fragment(5, 25),
    ] == [0, 10, 10, 25]
    assert [await send_fragment(20, 40), await send_fragment(0, 10)] == [{ship.rule: ship.start + 3}] * 2
    assert world.inside.postgres("SELECT FROM pieces WHERE node = $1", SHIP) == []
    await asyncio.to_thread(assert_applied_once, world)


@pytest.mark.parametrize("compression", ["zstd", "lz4", "none"])
async def test_a_lost_acknowledgement_makes_the_ship_send_again(world, ship, compression):
    bodies, acknowledged = [], asyncio.Event()

    class LosingLink(Link):
        """Loses the first two acknowledgements of a batch, and delays poll responses until the third has arrived."""

        async def listen(self, request, on_head):
            response = await super().listen(request, on_head)
            if bodies:
                await acknowledged.wait()
            return response

        async def call(self, path, body, answer):
            response = await super().call(path, body, answer)
            if path == "batches":
                bodies.append(body)
                if len(bodies) < 3:
                    raise LinkError("lost")
                acknowledged.set()
            return response

    world.write(f"BEGIN; {THREE_CHANGES}; COMMIT")
    async with ship.running(LosingLink, compression=compression):
        await asyncio.wait_for(acknowledged.wait(), 90)
        await asyncio.to_thread(world.wait)
    assert bodies == [wire.encode(wire.decode(bodies[0]), compression)] * 3
    await asyncio.to_thread(assert_applied_once, world)


async def test_a_poll_that_the_ships_own_heartbeats_overtake_is_repeated_and_is_not_a_failure(world, ship, caplog):
    refusals, reported, overtaken = [], asyncio.Event(), asyncio.Event()

    class SlowLink(Link):
        """Delays each poll until two heartbeats have been answered."""

        async def call(self, path, body, answer):
            response = await super().call(path, body, answer)
            if path == "report":
                (overtaken if reported.is_set() else reported).set()
            return response

        async def listen(self, request, on_head):
            await overtaken.wait()
            try:
                return await super().listen(request, on_head)
            except RefusedError as error:
                refusals.append(str(error))
                raise

    async with ship.running(SlowLink):
        # The ship sends a heartbeat when it starts, and again when it has a backlog.
        await reported.wait()
        world.write(THREE_CHANGES)
        await asyncio.to_thread(world.assert_equal)
    assert refusals[0] == "The shore refused: This call is older than the ship's last heartbeat."
    assert "listen failed" not in caplog.text
    assert world.effects() == THREE_EFFECTS


async def test_a_poll_that_the_heartbeats_of_a_cloned_ship_overtake_is_a_failure(world, ship):
    reported = ship.state.get(HeartbeatNumbering)
    ship.state.put(HeartbeatNumbering(acknowledged=reported.acknowledged - 2))
    try:
        async with aclosing(Link(ship.settings, ship.state)) as link:
            with pytest.raises(RefusedError, match="older than the ship's last heartbeat"):
                await Poller(ship.state, link, Clock()).poll(wait=False)
    finally:
        ship.state.put(reported)


async def test_an_overlapping_poll_acknowledges_nothing_of_an_earlier_response_that_is_then_lost(world, ship):
    lost, early = [], []

    class LosingLink(Link):
        """Loses four poll responses, each after the next poll has already been sent."""

        async def listen(self, request, on_head):
            early.append(request.in_transit)
            number = len(early)
            response = await super().listen(request, on_head)
            await asyncio.sleep(0.2)
            if any(early[number:]) and len(lost) < 4 and number % 3 == 0:
                lost.append(number)
                raise LinkError("lost")
            return response

    world.set_direction("down")
    async with ship.running():
        await asyncio.to_thread(world.create, "CREATE TABLE x_down (id INT PRIMARY KEY, noise BLOB)")
        await asyncio.to_thread(world.publish, world.rule("x_down"))
    world.fill("x_down", "n, RANDOM_BYTES(500)", 4000)
    eventually(lambda: world.flow("x_down")["pending_events"] == 4000)
    async with ship.running(LosingLink):
        await asyncio.to_thread(world.assert_equal, "x_down")
    assert (len(lost), world.flow("x_down")["applied"]) == (4, 4000)


async def test_a_throttled_ship_sends_a_slow_stream_of_changes_in_fewer_batches(world, ship):
    sizes, delays = [], set()

    class CountingLink(Link):
        """Records the size of each batch, and the delay that the shore asks for."""

        async def call(self, path, body, answer):
            response = await super().call(path, body, answer)
            if path == "batches":
                sizes.append(len(wire.decode(body).changes))
                delays.add(response.delay_ms)
            return response

    def trickle():
        for n in range(40):
            world.write(f"INSERT INTO x_t VALUES ({n}, 0)")
            time.sleep(0.1)
        world.assert_equal()

    world.sql(OTHER_SHIP, "CREATE TABLE x_other (id INT PRIMARY KEY)")
    world.create("CREATE TABLE x_other (id INT PRIMARY KEY)")
    world.publish(world.rule("x_other", nodes=[OTHER_SHIP]))
    others = (f"INSERT INTO x_other VALUES ({n})" for n in itertools.count())
    with world.shore_settings("batches_per_second = 0.2", "shore/gateway"), world.writing(OTHER_SHIP, others):
        before = world.count("x_other")
        eventually(lambda: world.count("x_other") > before)
        async with ship.running(CountingLink):
            await asyncio.to_thread(trickle)
    assert (5000 in delays, sum(sizes), len(sizes) < 8) == (True, 40, True)


class FastClock(Clock):
    """A clock on which, while `hurrying` is set, each sleep ends almost at once and moves the time ten minutes on."""

    def __init__(self):
        self.ahead, self.hurrying, self.sleeps = 0, True, []

    def now(self):
        return super().now() + timedelta(seconds=self.ahead)

    def monotonic(self):
        return super().monotonic() + self.ahead

    async def sleep(self, seconds, unless=None):
        self.sleeps.append(seconds)
        self.ahead += 600 * self.hurrying
        await super().sleep(0.02 if self.hurrying else min(seconds, 1), unless)


async def test_ac_002_nothing_is_lost_or_doubled_after_seven_days_without_a_link(world, ship):
    clock, retries = FastClock(), ship.state.get(Health).retries
    world.fleet.link(SHIP, up=False)
    default = ShipSettings.model_fields["backoff_max_seconds"].default
    async with ship.running(clock=clock, backoff_max_seconds=default):
        for day in range(7):
            world.write(f"INSERT INTO x_t VALUES ({day}, 0); UPDATE x_t SET n = 1 WHERE id = {day}")
            await asyncio.to_thread(
                eventually, lambda day=day: clock.ahead > (day + 1) * 86400 and world.inside.outbox_parts() > day
            )
        await asyncio.to_thread(eventually, lambda: world.ship_status()["pending_events"] == 14)
        world.inside.backdate_heartbeat(SHIP, days=7)
        assert world.node()["reason"] == "Offline: last seen 7 days ago."
        assert world.effects() == []
        assert 15 < max(clock.sleeps) <= 30
        clock.hurrying = False
        world.fleet.link(SHIP, up=True)
        await asyncio.to_thread(world.assert_equal)
    assert world.effects() == [(what, day) for day in range(7) for what in ("insert", "update")]
    assert world.flow()["retries"] > retries + 20
    assert "No answer from the shore" in world.flow()["last_error"]


async def test_a_dropped_connection_leaves_no_batch_in_memory(world, ship):
    def batches_in_memory():
        gc.collect()
        sending = [task for task in asyncio.all_tasks() if "_send" in repr(task)]
        return len(sending) + sum(type(item).__name__ in ("Batch", "_Flight") for item in gc.get_objects())

    failures, before = [], batches_in_memory()

    class DroppingLink(Link):
        async def call(self, path, body, answer):
            failures.append(path)
            raise LinkError("dropped")

    class WatchingClock(Clock):
        """Counts the batches in memory each time that the sender backs off."""

        async def sleep(self, seconds, unless=None):
            caller = inspect.currentframe().f_back
            await super().sleep(min(seconds, 0.1), unless)
            if caller.f_code.co_qualname == "Loop.run" and caller.f_locals["self"].name == "send":
                left.append(batches_in_memory() - before)

    left = []
    world.write(THREE_CHANGES)
    async with ship.running(DroppingLink, WatchingClock()):
        await asyncio.to_thread(eventually, lambda: len(left) > 3)
    assert "batches" in failures
    assert set(left) == {0}
    await asyncio.to_thread(assert_applied_once, world)


@pytest.mark.parametrize(("days", "words"), [(365, "ahead of"), pytest.param(-365, "behind", marks=pytest.mark.long)])
async def test_a_clock_that_jumps_by_a_year_raises_an_alert_on_both_ends_and_stops_nothing(world, ship, days, words):
    class WrongClock(Clock):
        def now(self):
            return super().now() + timedelta(days=days)

    jumped = f"SET timestamp = UNIX_TIMESTAMP() + {days} * 86400"
    async with ship.running(clock=WrongClock()):
        world.sql(SHIP, f"{jumped}; UPDATE hawser.marker SET n = n + 1 WHERE kind = 'pulse'", user="root")
        world.write(f"{jumped}; {THREE_CHANGES}")
        (alert,) = await asyncio.to_thread(eventually, lambda: len(world.effects()) == 3 and world.alerts("clock"))
    assert (alert["node"], words in alert["message"], words in world.ship("status")) == (SHIP, True, True)
    await asyncio.to_thread(assert_applied_once, world)
    eventually(lambda: not world.alerts("clock"))


async def test_a_shore_that_has_lost_one_acknowledged_batch_counts_as_restored_and_gets_its_rows_again(world, ship):
    world.stop("shore/worker")
    await ship.send(await ship.batch())
    with ship.state.transaction():
        encoded_batches.mark_received(ship.state, {ship.rule: ship.start + 3})
    world.inside.postgres("DELETE FROM inbox WHERE node = $1", SHIP)
    world.inside.postgres("UPDATE streams SET received = settled WHERE node = $1", SHIP)
    world.inside.postgres("UPDATE flows SET sent = through WHERE rule = $1", ship.rule)
    world.write("INSERT INTO x_t VALUES (2, 0)")
    await asyncio.to_thread(world.fleet.up)
    try:
        alerts = await asyncio.to_thread(eventually, lambda: world.alerts("shore_restored"))
    finally:
        await asyncio.to_thread(world.hawser, "shore", "recover")
    assert [alert["node"] for alert in alerts] == [SHIP]
    await asyncio.to_thread(world.assert_equal)
    await asyncio.to_thread(eventually, lambda: not world.alerts("shore_restored"))
    assert world.conflicts() == []
