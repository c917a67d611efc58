"""Rate limits, priorities, transfer windows and pauses, on the emulated link. Their speed is measured in bench/."""

import csv
import time
from datetime import UTC, datetime, timedelta
from io import StringIO
from random import Random
from zoneinfo import ZoneInfo

import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, both_ways, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, noise MEDIUMBLOB)"
URGENT = TABLE.replace("x_t", "x_urgent")
# Values for `World.fill`: 200 bytes a row that do not compress.
NOISE = "n, RANDOM_BYTES(200)"


def two_rules(world, **settings):
    """Publishes `x_t` with these settings, by default at low priority, and `x_urgent` at high priority."""
    world.create(f"{TABLE}; {URGENT}")
    world.publish(world.rule(**{"priority": "low"} | settings), world.rule("x_urgent", priority="high"))


def limit(world, rate):
    """Sets the first ship's rate limit in the current direction."""
    world.set_node(f"--{world.direction}-limit", rate)


def window(hours_from_now, zone="UTC"):
    """Returns a transfer window of two hours that starts that many hours from now."""
    start = datetime.now(ZoneInfo(zone)) + timedelta(hours=hours_from_now)
    return f"{start:%H:%M}-{start + timedelta(hours=2):%H:%M}"


def assert_rate_is_kept(world, rate, until):
    """Samples the bytes sent until `until` returns true, and asserts that they keep to the rate.

    Any interval may carry two seconds' worth more. It is timed from before its first sample to after its last.
    """
    samples = []
    while not until() or len(samples) < 10:
        samples.append((time.monotonic(), world.sent(), time.monotonic()))
        time.sleep(0.1)
    for at, (start, before, _) in enumerate(samples):
        assert all(after - before <= rate * (end - start + 2) for _, after, end in samples[at:])


@both_ways
def test_ac_011_the_rate_limit_holds_high_priority_overtakes_and_low_priority_is_neither_starved_nor_lost(world):
    two_rules(world)
    world.count_effects()
    limit(world, "128 kib/s")
    world.fleet.link(SHIP, rtt=0.2)
    with world.paused():
        for part in range(30):
            world.fill("x_t", f"{part * 200} + {NOISE}", 200)
        # The shore knows of a ship's backlog only from its next heartbeat.
        eventually(lambda: world.flow()["pending_events"] == 6000)
    world.fill("x_urgent", NOISE, 1)
    eventually(lambda: world.count("x_urgent"))
    assert world.count() < 6000
    assert world.flow()["pending_events"] > 0
    assert_rate_is_kept(world, 128 << 10, lambda: world.count() == 6000)
    world.assert_equal("x_t", "x_urgent")
    assert world.effects() == [("insert", at) for at in range(6000)]

    with world.paused():
        for part in range(30):
            world.fill("x_urgent", f"{1 + part * 300} + {NOISE}", 300)
        world.write("INSERT INTO x_t VALUES (-1, '')")
    eventually(lambda: world.count() > 6000)
    assert world.count("x_urgent") < 9000
    limit(world, "off")
    world.assert_equal("x_t", "x_urgent")


@pytest.mark.long
@both_ways
@pytest.mark.thorough("down")
def test_a_large_row_travels_in_fragments_resumes_after_an_outage_and_can_be_overtaken(world):
    two_rules(world)
    limit(world, "64KiB/s")
    before, size = world.sent(), 800 << 10
    world.write("INSERT INTO x_t VALUES (1, %s)", [Random(1).randbytes(size)])
    eventually(lambda: world.sent() > before + size * 0.3)
    with world.offline():
        world.fill("x_urgent", NOISE, 1)
    eventually(lambda: world.count("x_urgent"))
    assert world.count() == 0
    eventually(lambda: world.sent() > before + size * 0.7)
    world.fleet.kill(f"{SHIP}/client")
    world.fleet.start(f"{SHIP}/client")
    world.assert_equal()
    assert world.sent() - before < size * 1.45


@pytest.mark.long
def test_limits_are_versioned_and_are_enforced_while_the_shore_is_down(world):
    start = world.node()["settings_version"]
    world.set_node("--up-limit", "1KiB/s", "--timezone", "asia/singapore")
    node = world.set_node("--up-limit", "64KiB/s", "--down-limit", "32KiB/s")
    assert (node["settings_version"], node["settings"]["down_limit"]) == (start + 2, 32 << 10)
    assert world.set_node("--up-limit", "64KiB/s")["settings_version"] == start + 2
    assert "up 1 KiB/s, down unlimited, time zone Asia/Singapore" in world.hawser("nodes", "rollback", SHIP, "--wait")
    assert [entry["action"] for entry in world.json("audit", "list", "--node", SHIP)[-2:]] == [
        "node.set",
        "node.rollback",
    ]
    assert "down 32 KiB/s" in world.hawser("nodes", "show", SHIP)
    for option, words in (("--up-limit=64kb/s", "bits or bytes"), ("--timezone=Mars", "not a time zone")):
        assert words in world.hawser("nodes", "set", SHIP, option, status=2)

    # Every attempt costs a TLS handshake, and is then refused.
    world.fleet.kill("shore/postgres")
    world.fleet.kill(f"{SHIP}/client")
    world.fleet.start(f"{SHIP}/client")
    before = world.sent()
    assert_rate_is_kept(world, 1 << 10, lambda: world.sent() > before + 6000)
    assert world.ship_status()["settings"]["up_limit"] == 1 << 10
    world.fleet.start("shore/postgres")
    assert "up unlimited, down unlimited, time zone UTC" in world.hawser("nodes", "rollback", SHIP, "--wait")
    world.await_healthy_shore()


@both_ways
def test_a_pause_stops_transfer_and_not_capture(world):
    world.sync(TABLE)
    with world.paused():
        world.fill("x_t", NOISE, 10)
        flow = eventually(lambda: (flow := world.flow())["pending_events"] == 10 and flow)
        assert (flow["state"], flow["eta"], world.ship_flow()["state"]) == ("paused", None, "paused")
        eventually(lambda: "paused" in world.hawser("wait", "--timeout", 2, status=1))
        assert (world.count(), world.node()["online"]) == (0, True)
    world.assert_equal()


@both_ways
def test_a_window_follows_the_nodes_zone_and_is_bypassed_only_explicitly(world):
    night = window(-1, "Asia/Shanghai")
    world.create(f"{TABLE}; {URGENT}; {TABLE.replace('x_t', 'x_free')}")
    world.publish(
        world.rule(priority="high", transfer_window=[night], initial_load=None),
        world.rule("x_urgent", priority="high", transfer_window=[night], bypass_window=True),
        world.rule("x_free", priority="high"),
    )
    assert world.flow()["state"] == "active"
    world.write(
        "BEGIN; INSERT x_t VALUES (1, ''); INSERT x_urgent VALUES (1, ''); INSERT x_free VALUES (1, ''); COMMIT"
    )
    eventually(lambda: world.count("x_urgent") and world.count("x_free") and world.flow()["pending_events"])
    assert (world.count(), f"opens {night[:5]} UTC, in " in world.flow()["reason"]) == (0, True)
    assert "Waiting for the transfer window" in world.ship("status")
    world.set_node("--timezone", "Asia/Shanghai")
    world.assert_equal()

    world.set_node("--transfer-window", window(5, "Asia/Shanghai"))
    world.write("BEGIN; INSERT x_free VALUES (2, ''); INSERT x_urgent VALUES (2, ''); COMMIT")
    eventually(lambda: world.count("x_urgent") == 2)
    assert world.count("x_free") == 1
    world.set_node("--transfer-window", "off")
    world.assert_equal("x_free")


@pytest.mark.long
@pytest.mark.light
def test_a_transfer_window_opens_by_itself_in_both_directions(world):
    world.create(f"{TABLE}; {URGENT}")
    opens = (datetime.now(UTC) + timedelta(seconds=75)).replace(second=0, microsecond=0)
    soon = [f"{opens:%H:%M}-{opens + timedelta(hours=1):%H:%M}"]
    world.publish(world.rule(transfer_window=soon), world.rule("x_urgent", direction="down", transfer_window=soon))
    world.fill("x_t", NOISE, 1)
    world.fill("x_urgent", NOISE, 1, SHORE)

    def arrived():
        rows = world.count() + len(world.sql(SHIP, "SELECT id FROM x_urgent"))
        assert not rows or datetime.now(UTC) >= opens
        return rows == 2

    eventually(arrived, 200)


@both_ways
def test_a_load_waits_for_its_window_and_a_new_version_releases_the_backlog_in_order(world):
    assert "Waiting for the transfer window" in world.load(
        TABLE, "INSERT INTO x_t VALUES (-1, '')", priority="low", transfer_window=[window(3)]
    )
    world.count_effects()
    world.fill("x_t", NOISE, 700)
    eventually(lambda: world.flow()["pending_events"] == 700)
    assert world.count() == 0
    with world.writing(world.source, (f"INSERT INTO x_t VALUES ({at}, '')" for at in range(700, 5000))):
        world.publish(world.rule(priority="high", initial_load=None))
    world.assert_equal()
    inserted = [key for _, key in world.effects() if key >= 0]
    assert inserted == sorted(inserted)


FAMILY = """
CREATE TABLE x_t (id INT PRIMARY KEY);
CREATE TABLE x_child (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES x_t (id) ON DELETE CASCADE)
"""


@both_ways
def test_an_urgent_child_waits_only_for_a_parent_that_it_needs(world):
    world.create(FAMILY)
    child = world.rule("x_child", priority="high", bypass_window=True)
    world.publish(world.rule(priority="low"), child)
    world.write("INSERT INTO x_t VALUES (1), (2)")
    world.wait()
    world.set_node("--transfer-window", window(3))
    world.write("INSERT INTO x_t VALUES (3); INSERT INTO x_child VALUES (1, 1)")
    eventually(lambda: world.count("x_child"))
    world.write("INSERT INTO x_child VALUES (2, 3); INSERT INTO x_child VALUES (3, 1)")
    eventually(lambda: f'earlier changes of rule "{world.named("x_t")}"' in (world.flow("x_child")["reason"] or ""))
    assert (world.count(), world.count("x_child")) == (2, 1)
    world.set_node("--transfer-window", "off")
    world.assert_equal("x_t", "x_child")

    # If it went first, the child would find its old parent, and then be deleted with it.
    world.set_node("--transfer-window", window(3))
    world.write("DELETE FROM x_t WHERE id = 2; INSERT INTO x_t VALUES (2); INSERT INTO x_child VALUES (4, 2)")
    eventually(lambda: world.flow("x_child")["state"] == "blocked")
    world.set_node("--transfer-window", "off")
    world.assert_equal("x_t", "x_child")


@both_ways
def test_an_urgent_delete_waits_for_the_rows_that_would_stop_its_cascade(world):
    world.create(
        f"{FAMILY}; CREATE TABLE x_leaf (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES x_child (id))"
    )
    urgent = [world.rule(table, priority="high", bypass_window=True) for table in ("x_t", "x_child")]
    world.publish(*urgent, world.rule("x_leaf", priority="low"))
    world.write("INSERT INTO x_t VALUES (1); INSERT INTO x_child VALUES (1, 1); INSERT INTO x_leaf VALUES (1, 1)")
    world.wait()
    world.set_node("--transfer-window", window(3))
    world.write("DELETE FROM x_leaf; DELETE FROM x_t")
    eventually(lambda: world.rejections() or world.named("x_leaf") in (world.flow()["reason"] or ""))
    world.set_node("--transfer-window", "off")
    world.assert_equal("x_t", "x_child", "x_leaf")


@both_ways
def test_two_priorities_on_one_table_keep_the_order_of_a_row_that_moves_between_them(world):
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY, level INT)")
    urgent = world.rule(name="x_urgent", priority="high", bypass_window=True, filter={"level": 1})
    world.publish(world.rule(priority="low", filter={"level": 0}), urgent)
    world.set_node("--transfer-window", window(3))
    world.write("INSERT INTO x_t VALUES (1, 0); INSERT INTO x_t VALUES (2, 1)")
    assert eventually(lambda: world.read("SELECT id FROM x_t")) == [(2,)]
    world.write("UPDATE x_t SET level = 1 WHERE id = 1")
    eventually(lambda: world.flow("x_urgent")["state"] == "blocked")
    world.set_node("--transfer-window", "off")
    world.assert_equal()
    assert world.conflicts(rule="x_urgent") == []


def test_commands_get_their_results_behind_a_backlog_on_the_way_up(world):
    world.create(f"{TABLE}; {URGENT}")
    world.publish(world.rule(), world.rule("x_urgent", direction="down"))
    limit(world, "32KiB/s")
    with world.paused():
        for part in range(50):
            world.fill("x_t", f"{part * 200} + {NOISE}", 200)
        eventually(lambda: world.ship_flow()["pending_events"] == 10_000)
    world.fill("x_urgent", NOISE, 1, SHORE)
    eventually(lambda: world.results(rule="x_urgent"))
    assert world.count() < 9000
    limit(world, "off")
    world.assert_equal()


def test_a_conflict_is_settled_while_another_rule_waits_for_its_window(world):
    world.create(f"{TABLE}; {URGENT}")
    world.publish(world.rule(transfer_window=[window(3)]), world.rule("x_urgent", **BOTH | {"conflict": "shore_wins"}))
    world.write("INSERT INTO x_urgent VALUES (1, '')")
    world.wait()
    with world.offline():
        world.write("INSERT INTO x_t VALUES (1, ''); UPDATE x_urgent SET noise = 'ship'")
        world.read("UPDATE x_urgent SET noise = 'shore'")
    eventually(lambda: [conflict["state"] for conflict in world.conflicts(rule="x_urgent")] == ["CONFIRMED"])
    assert world.count() == 0
    world.publish(world.rule())
    world.assert_equal()


def test_usage_agrees_with_the_link_emulator(world):
    def usage():
        entries = world.json("usage", "--node", SHIP)
        return [sum(entry[way] for entry in entries) for way in ("bytes_up", "bytes_down")]

    def bytes_of(rule, way):
        rows = csv.DictReader(StringIO(world.hawser("usage", "--node", SHIP, "--csv")))
        return sum(int(row[way]) for row in rows if row["rule"] == world.named(rule))

    def agrees():
        link = world.fleet.link(SHIP)
        counted = link.bytes_up - start.bytes_up, link.bytes_down - start.bytes_down
        return all(
            abs(now - then - real) < 0.02 * real for now, then, real in zip(usage(), before, counted, strict=True)
        )

    world.create(f"{TABLE}; {URGENT}")
    world.publish(world.rule(), world.rule("x_urgent", direction="down"))
    world.wait()
    start, before = world.fleet.link(SHIP), usage()
    world.fill("x_t", NOISE, 5000)
    world.fill("x_urgent", NOISE, 3000, SHORE)
    world.wait()
    eventually(agrees)
    for rule, way, size in (("x_t", "bytes_up", 1_000_000), ("x_urgent", "bytes_down", 600_000)):
        eventually(lambda rule=rule, way=way, size=size: size < bytes_of(rule, way) < 1.2 * size)
    assert "(overhead)" in world.hawser("usage")


@pytest.mark.long
@pytest.mark.light
def test_an_idle_ship_costs_under_two_mib_a_day_and_a_silent_one_shows_as_offline(world):
    """The first ship is the idle one. The other ship goes silent meanwhile, so that one wait serves both checks."""
    two_rules(world, transfer_window=[window(3)])
    world.fill("x_t", NOISE, 10)
    eventually(lambda: world.ship_flow()["pending_events"] == 10)
    with world.offline(OTHER_SHIP):
        silent_since = time.monotonic()
        # Wait until the backlog no longer counts as growing.
        time.sleep(45)
        started, before = time.monotonic(), world.link_bytes()
        time.sleep(silent_since + 120 - time.monotonic())
        assert (world.node(OTHER_SHIP)["online"], world.node()["online"]) == (False, True)
    time.sleep(max(0, started + 102 - time.monotonic()))
    assert (world.link_bytes() - before) / (time.monotonic() - started) * 86400 < 2 << 20
    world.publish(world.rule())
    world.assert_equal()
