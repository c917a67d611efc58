"""Calls that are lost, late, repeated or damaged, and the clocks of the two ends."""

import asyncio
import gc
import inspect
import itertools
import time
from contextlib import aclosing
from datetime import timedelta
from zlib import crc32

import pytest

from hawser.core.messages import wire
from hawser.settings import ShipSettings
from ship_agent.link.clock import Clock
from ship_agent.link.http import Link, LinkError, RefusedError
from ship_agent.link.poller import Poller
from ship_agent.storage import encoded_batches
from ship_agent.storage.records import Health, Reported
from tests.integration.harness.in_process import THEIR_EFFECTS, THREE_CHANGES, finish, take_the_clients_place
from tests.integration.harness.world import OTHER_SHIP, SHIP, eventually


@pytest.fixture
def ship(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)")
    yield from take_the_clients_place(world)


async def test_a_batch_sent_twice_out_of_order_or_cut_anew_takes_effect_once(world, ship):
    batch = await ship.batch()

    def part(start, end):
        after = tuple((change.assignment, change.seq) for change in batch.changes[:start][-1:])
        return batch._replace(changes=batch.changes[start:end], after=after)

    assert await ship.send(part(2, 3)) == 0
    assert await ship.send(part(0, 1)) == 1
    assert await asyncio.gather(ship.send(batch), ship.send(batch), ship.send(part(0, 2))) == [3] * 3
    eventually(lambda: len(world.events()) == 3)
    assert await ship.send(batch) == 3
    await asyncio.to_thread(finish, world)


async def test_pieces_that_overlap_repeat_or_are_damaged_make_one_parcel(world, ship):
    batch = await ship.batch()
    body, first = wire.encode(batch), batch.changes[0]

    async def piece(start, end, content=body):
        place = f"assignment={first.assignment}&seq={first.seq}&crc={crc32(body)}&offset={start}&total={len(body)}"
        answer = await ship.post(f"batches?{place}", content[start:end])
        return answer.received or answer.have

    assert [await piece(0, 20, bytes(20)), await piece(20, None)] == [20, 0]
    assert [await piece(30, None), await piece(0, 10), await piece(0, 10), await piece(5, 25)] == [0, 10, 10, 25]
    assert [await piece(20, 40), await piece(0, 10)] == [{ship.rule: ship.start + 3}] * 2
    assert world.inside.postgres("SELECT FROM pieces WHERE node = $1", SHIP) == []
    await asyncio.to_thread(finish, world)


@pytest.mark.parametrize("compression", ["zstd", "lz4", "none"])
async def test_a_lost_acknowledgement_makes_the_ship_send_again(world, ship, compression):
    bodies, acknowledged = [], asyncio.Event()

    class Deaf(Link):
        async def listen(self, known, on_head):
            heard = await super().listen(known, on_head)
            if bodies:
                await acknowledged.wait()
            return heard

        async def call(self, path, body, answer):
            heard = await super().call(path, body, answer)
            if path == "batches":
                bodies.append(body)
                if len(bodies) < 3:
                    raise LinkError("lost")
                acknowledged.set()
            return heard

    world.write(f"BEGIN; {THREE_CHANGES}; COMMIT")
    async with ship.running(Deaf, compression=compression):
        await asyncio.wait_for(acknowledged.wait(), 90)
        await asyncio.to_thread(world.wait)
    assert bodies == [wire.encode(wire.decode(bodies[0]), compression)] * 3
    await asyncio.to_thread(finish, world)


async def test_a_poll_that_the_ships_own_reports_overtake_is_made_anew_and_is_no_failure(world, ship, caplog):
    refusals, reported, overtaken = [], asyncio.Event(), asyncio.Event()

    class Slow(Link):
        async def call(self, path, body, answer):
            heard = await super().call(path, body, answer)
            if path == "report":
                (overtaken if reported.is_set() else reported).set()
            return heard

        async def listen(self, known, on_head):
            await overtaken.wait()
            try:
                return await super().listen(known, on_head)
            except RefusedError as error:
                refusals.append(str(error))
                raise

    async with ship.running(Slow):
        # The ship reports when it starts, and again when it has a backlog.
        await reported.wait()
        world.write(THREE_CHANGES)
        await asyncio.to_thread(world.assert_equal)
    assert refusals[0] == "The shore refused: This call is older than the ship's last report."
    assert "listen failed" not in caplog.text
    assert world.effects() == THEIR_EFFECTS


async def test_a_poll_that_another_copys_reports_overtake_is_a_failure(world, ship):
    reported = ship.state.get(Reported)
    ship.state.put(Reported(acknowledged=reported.acknowledged - 2))
    try:
        async with aclosing(Link(ship.settings, ship.state)) as link:
            with pytest.raises(RefusedError, match="older than the ship's last report"):
                await Poller(ship.state, link, Clock()).listen(wait=False)
    finally:
        ship.state.put(reported)


async def test_a_poll_that_left_early_acknowledges_nothing_of_an_answer_that_is_then_lost(world, ship):
    lost, early = [], []

    class Unlucky(Link):
        async def listen(self, known, on_head):
            early.append(known.coming)
            number = len(early)
            heard = await super().listen(known, on_head)
            await asyncio.sleep(0.2)
            if any(early[number:]) and len(lost) < 4 and number % 3 == 0:
                lost.append(number)
                raise LinkError("lost")
            return heard

    world.go("down")
    async with ship.running():
        await asyncio.to_thread(world.create, "CREATE TABLE x_down (id INT PRIMARY KEY, noise BLOB)")
        await asyncio.to_thread(world.publish, world.rule("x_down"))
    world.fill("x_down", "n, RANDOM_BYTES(500)", 4000)
    eventually(lambda: world.flow("x_down")["pending_events"] == 4000)
    async with ship.running(Unlucky):
        await asyncio.to_thread(world.assert_equal, "x_down")
    assert (len(lost), world.flow("x_down")["applied"]) == (4, 4000)


async def test_a_busy_shore_gets_a_trickle_in_fewer_batches(world, ship):
    sizes, rests = [], set()

    class Counting(Link):
        async def call(self, path, body, answer):
            heard = await super().call(path, body, answer)
            if path == "batches":
                sizes.append(len(wire.decode(body).changes))
                rests.add(heard.delay_ms)
            return heard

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
        async with ship.running(Counting):
            await asyncio.to_thread(trickle)
    assert (5000 in rests, sum(sizes), len(sizes) < 8) == (True, 40, True)


class HurriedClock(Clock):
    """While it hurries, every sleep is over at once, and much more time than it asked for has passed."""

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


async def test_ac_002_seven_days_without_a_link(world, ship):
    clock, retries = HurriedClock(), ship.state.get(Health).retries
    world.fleet.link(SHIP, up=False)
    default = ShipSettings.model_fields["backoff_max_seconds"].default
    async with ship.running(clock=clock, backoff_max_seconds=default):
        for day in range(7):
            world.write(f"INSERT INTO x_t VALUES ({day}, 0); UPDATE x_t SET n = 1 WHERE id = {day}")
            await asyncio.to_thread(
                eventually, lambda day=day: clock.ahead > (day + 1) * 86400 and world.inside.outbox_parts() > day
            )
        await asyncio.to_thread(eventually, lambda: world.ship_status()["pending_events"] == 14)
        world.inside.age(SHIP, days=7)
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

    class Dropping(Link):
        async def call(self, path, body, answer):
            failures.append(path)
            raise LinkError("dropped")

    class Watching(Clock):
        """Looks while the sender backs off."""

        async def sleep(self, seconds, unless=None):
            caller = inspect.currentframe().f_back
            await super().sleep(min(seconds, 0.1), unless)
            if (caller.f_code.co_name, caller.f_locals.get("name")) == ("_keep_going", "send"):
                left.append(batches_in_memory() - before)

    left = []
    world.write(THREE_CHANGES)
    async with ship.running(Dropping, Watching()):
        await asyncio.to_thread(eventually, lambda: len(left) > 3)
    assert "batches" in failures
    assert set(left) == {0}
    await asyncio.to_thread(finish, world)


@pytest.mark.parametrize(("days", "words"), [(365, "ahead of"), pytest.param(-365, "behind", marks=pytest.mark.long)])
async def test_a_clock_that_jumps_by_a_year_raises_an_alert_on_both_ends_and_stops_nothing(world, ship, days, words):
    class Off(Clock):
        def now(self):
            return super().now() + timedelta(days=days)

    jumped = f"SET timestamp = UNIX_TIMESTAMP() + {days} * 86400"
    async with ship.running(clock=Off()):
        world.sql(SHIP, f"{jumped}; UPDATE hawser.marker SET n = n + 1 WHERE kind = 'pulse'", user="root")
        world.write(f"{jumped}; {THREE_CHANGES}")
        (alert,) = await asyncio.to_thread(eventually, lambda: len(world.effects()) == 3 and world.alerts("clock"))
    assert (alert["node"], words in alert["message"], words in world.ship("status")) == (SHIP, True, True)
    await asyncio.to_thread(finish, world)
    eventually(lambda: not world.alerts("clock"))


async def test_a_shore_that_has_lost_only_a_batch_counts_as_restored_and_gets_its_rows(world, ship):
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
