"""Quotas on a backlog, and the size, age and ETA that the status shows for it."""

from datetime import UTC, datetime

import msgpack
import pytest

from hawser.core.capture.emission import size_bytes
from hawser.core.messages import wire
from tests.integration.harness.world import SHIP, both_ways, eventually
from tests.integration.link.test_link import NOISE, TABLE, URGENT, limit, two_rules, window

pytestmark = pytest.mark.light
UNCONFIRMED_SECONDS = 15
MARKERS_BYTES = 64 << 10


def await_trimmed_kafka(world):
    """Waits until the ship has trimmed what earlier tests left in its Kafka, since a quota would count that too."""
    _, end = world.inside.queue_bounds()
    eventually(lambda: world.inside.queue_bounds()[0] >= end and world.ship_status()["queue_bytes"] < MARKERS_BYTES)


@both_ways
@pytest.mark.thorough("down")
def test_ac_012_outside_its_window_a_backlog_raises_both_alerts_and_is_kept(world):
    two_rules(world, transfer_window=[window(3)], quota={"warn": "200KiB", "hard": "4MiB"})
    await_trimmed_kafka(world)
    prefix = "shore_" * (world.direction == "down")
    world.fill("x_t", NOISE, 1000)
    (warning,) = eventually(lambda: world.alerts(f"{prefix}quota_warning", "x_t"))
    assert (warning["node"], "200 KiB" in warning["message"], world.flow()["state"]) == (SHIP, True, "active")
    world.fill("x_t", f"1000 + {NOISE}", 16_000)
    eventually(lambda: world.alerts(f"{prefix}quota_hard", "x_t"))
    flow = eventually(lambda: (flow := world.flow())["pending_events"] == 17_000 and flow)
    assert (flow["state"], "hard quota of 4 MiB" in flow["reason"]) == ("blocked", True)
    world.fill("x_urgent", NOISE, 1)
    eventually(lambda: world.count("x_urgent"))
    assert (world.count(), world.flow("x_urgent")["state"]) == (0, "active")

    world.publish(world.rule(quota={"warn": "200KiB", "hard": "4MiB"}))
    world.assert_equal()
    eventually(lambda: not [alert for alert in world.json("alerts", "list", "--rule", "x_t") if alert["active"]])
    assert world.flow()["state"] == "active"


def test_an_offline_ship_counts_kafka_towards_its_quota_and_trims_only_kafkas_copy_of_the_backlog(world):
    world.sync(TABLE)
    await_trimmed_kafka(world)
    world.set_node("--quota-warn", "1MiB", "--quota-hard", "3MiB")

    def kinds():
        return [alert["kind"] for alert in world.ship_status()["alerts"]]

    with world.offline():
        # The outbox alone stays under the quota. A client that saw only a part would trim Kafka before any alert.
        world.fleet.kill(f"{SHIP}/client")
        _, start = world.inside.queue_bounds()
        world.fill("x_t", NOISE, 2000)
        eventually(lambda: world.inside.queue_bounds()[1] >= start + 2000)
        world.fleet.start(f"{SHIP}/client")
        eventually(lambda: kinds() == ["quota_warning"])
        end = world.inside.queue_bounds()[1]
        eventually(lambda: world.inside.queue_bounds()[0] >= end and not kinds())
        world.fill("x_t", f"2000 + {NOISE}", 12_000)
        eventually(lambda: world.ship_status()["pending_events"] == 14_000 and "quota_hard" in kinds())
        assert ("ALERT" in world.ship("status"), world.ship_flow()["state"]) == (True, "blocked")
    world.assert_equal()
    eventually(lambda: not kinds())


def test_too_little_free_disk_blocks_the_ship(world):
    world.sync(TABLE)
    world.set_node("--min-free-disk", "1000TiB")
    eventually(lambda: world.alerts("disk_quota_hard") and world.alerts("disk_quota_warning"))
    assert (world.flow()["state"], "free disk" in world.hawser("status", "--problems", status=1)) == ("blocked", True)
    world.hawser("nodes", "rollback", SHIP)
    eventually(lambda: not world.alerts("disk_quota_hard"))


def test_a_hard_quota_pauses_low_priority_rules_or_refuses_new_rules_as_configured(world):
    world.create(f"{TABLE}; {URGENT}; {TABLE.replace('x_t', 'x_new')}")
    closed = {"priority": "high", "transfer_window": [window(3)]}
    world.publish(
        world.rule(priority="low"), world.rule("x_urgent", quota={"hard": "1KiB", "action": "pause_low"}, **closed)
    )
    world.fill("x_urgent", NOISE, 100)
    eventually(lambda: world.flow()["state"] == "paused")
    world.fill("x_t", NOISE, 1)
    eventually(lambda: world.flow()["pending_events"])
    assert (world.count(), "over its hard quota" in world.flow()["reason"]) == (0, True)

    world.publish(world.rule("x_urgent", quota={"hard": "1KiB", "action": "refuse_rules"}, **closed))
    eventually(world.count)
    assert "takes no new rule" in world.publish(world.rule("x_new"), status=2)
    world.publish(world.rule("x_urgent"))
    eventually(lambda: world.flow("x_new")["state"] == "active")
    world.assert_equal("x_t", "x_urgent")


@both_ways
def test_backlog_figures_agree_with_a_recount_and_say_how_old_they_are(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, at DATE, note TEXT)", business_time="at", priority="low")
    with world.paused():
        first = world.inside.queue_bounds(world.source)[1]
        world.fill("x_t", "n, '2026-01-01' + INTERVAL n % 30 DAY, REPEAT(MD5(n), 3)", 6000)
        flow = eventually(
            lambda: (flow := world.flow())["pending_events"] == 6000 > flow["compressed_bytes"] / 60 and flow
        )
        assert world.inside.queue_bounds(world.source)[1] - first == pytest.approx(6000, rel=0.05)
        if world.direction == "up":
            sizes = [len(msgpack.packb(change)) for change in world.inside.outbox_changes()]
        else:
            bodies = world.inside.postgres(
                "SELECT body FROM commands JOIN members USING (audience) WHERE rule = $1", world.named("x_t")
            )
            sizes = [size_bytes(change) for (body,) in bodies for change in wire.decode(body).changes]
        assert (len(sizes), flow["pending_bytes"]) == (6000, pytest.approx(sum(sizes), rel=0.05))
        assert (flow["oldest_business_time"], flow["newest_business_time"]) == ("2026-01-01", "2026-01-30")
        assert (flow["priority"], flow["queue_bytes"] >= flow["pending_bytes"]) == ("low", True)
        # A change of its settings makes the ship poll again.
        world.set_node("--timezone", "Asia/Tokyo")
        own = eventually(lambda: (own := world.ship_flow())["pending_events"] == 6000 and own)
        assert (own["pending_bytes"], own["newest_business_time"]) == (flow["pending_bytes"], "2026-01-30")
        assert "Business time 2026-01-01 to 2026-01-30" in world.hawser("status", "--node", SHIP)
        with world.offline():
            world.inside.backdate_heartbeat(SHIP, days=3)
            assert "the ship is offline" in world.flow()["eta_basis"]
            assert world.direction == "down" or "The figures are 3 days old" in world.flow()["eta_basis"]
        before = world.sent()
    world.assert_equal()
    assert flow["compressed_bytes"] == pytest.approx(world.sent() - before, rel=0.25)


@pytest.mark.long
@both_ways
@pytest.mark.thorough("down")
def test_the_eta_is_a_range_under_the_limit_and_null_while_the_backlog_grows(world):
    world.sync(TABLE)
    limit(world, "32KiB/s")
    for part in range(100):
        world.fill("x_t", f"{part * 200} + {NOISE}", 200)
    assert world.flow()["eta"] is None
    flow = eventually(lambda: (flow := world.flow())["eta"] and flow, 150)
    early, late = ((datetime.fromisoformat(bound) - datetime.now(UTC)).total_seconds() for bound in flow["eta"])
    assert flow["compressed_bytes"] / (1.3 * (32 << 10)) - UNCONFIRMED_SECONDS < early < late
    assert ("confirmed over" in flow["eta_basis"], "limit 32 KiB/s" in flow["eta_basis"]) == (True, True)
    assert (flow["throughput"] > 0, "ETA: " in world.hawser("status", "--node", SHIP)) == (True, True)
    eventually(lambda: world.ship_flow()["eta"])
    inserts = (
        f"INSERT INTO x_t VALUES ({-at}, CONCAT({', '.join(['RANDOM_BYTES(1000)'] * 10)}))" for at in range(1, 9999)
    )
    with world.writing(world.source, inserts):
        eventually(lambda: "the backlog grows" in world.flow()["eta_basis"])
        assert world.flow()["eta"] is None
    limit(world, "off")
    world.assert_equal()
