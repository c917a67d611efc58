"""A one-way change meets a target row that someone else has changed or removed."""

import time

import pytest

from tests.integration.harness.world import eventually

pytestmark = pytest.mark.usefixtures("either_way")
TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, a INT, b INT)"


def sync_over_drift(world, **settings):
    """Changes the target's rows by hand, and then syncs a change to each of them.

    On the target, rows 1 and 2 are edited, 3 and 4 are deleted, 5 and 8 already have the coming values, 6 is untouched,
    and the key 7 is taken by another row.
    """
    world.sync(TABLE, **settings)
    world.fill("x_t", "n + 1, 0, 0", 6)
    world.wait()
    world.read(
        "UPDATE x_t SET b = 9 WHERE id < 3; DELETE FROM x_t WHERE id IN (3, 4); UPDATE x_t SET a = 1 WHERE id = 5;"
        "INSERT INTO x_t VALUES (7, 9, 9), (8, 0, 0)"
    )
    world.write(
        "BEGIN; UPDATE x_t SET a = 1 WHERE id IN (1, 3, 5, 6); DELETE FROM x_t WHERE id IN (2, 4);"
        "INSERT INTO x_t VALUES (7, 0, 0), (8, 0, 0); COMMIT"
    )
    world.wait()


def test_drift_is_a_conflict_and_a_missing_row_is_fetched_whole(world):
    sync_over_drift(world)
    rows = [(1, 0, 9), (2, 0, 9), (3, 1, 0), (5, 1, 0), (6, 1, 0), (7, 9, 9), (8, 0, 0)]
    assert world.read("SELECT * FROM x_t") == rows
    results = {key: result.removeprefix("COMMAND_").removeprefix("ALREADY_") for key, result in world.results()}
    assert {key for key, result in results.items() if result == "APPLIED"} == set("34568")
    assert world.flow()["pending_events"] == 0
    conflicts = {conflict["key"]: conflict for conflict in world.conflicts()}
    assert {key: conflict["state"] for key, conflict in conflicts.items()} == dict.fromkeys("127", "AWAITING_MANUAL")

    source, target = ("shore", "ship") if world.direction == "down" else ("ship", "shore")
    shown = world.json("conflicts", "show", conflicts["1"]["id"])
    assert (shown[source]["row"], shown[target]["row"]) == (
        {"id": "1", "a": "1", "b": "0"},
        {"id": "1", "a": "0", "b": "9"},
    )
    for key, side in (("1", source), ("2", source), ("7", target)):
        world.resolve(conflicts[key], "--take", side)
    world.wait()
    # A one-way rule never writes its source.
    assert world.read("SELECT * FROM x_t WHERE id IN (1, 2, 7)") == [(1, 1, 0), (7, 9, 9)]
    assert world.write("SELECT * FROM x_t WHERE id IN (1, 2, 7)") == [(1, 1, 0), (7, 0, 0)]
    assert {conflict["key"]: (conflict["state"], conflict["diverged"]) for conflict in world.conflicts()} == {
        "1": ("CONFIRMED", False),
        "2": ("CONFIRMED", False),
        "7": ("CONFIRMED", True),
    }
    world.write("UPDATE x_t SET a = 2 WHERE id = 1")
    world.wait()
    assert (world.read("SELECT a FROM x_t WHERE id = 1"), len(world.conflicts())) == ([(2,)], 3)


def test_a_rule_may_overwrite_drift(world):
    sync_over_drift(world, on_drift="overwrite")
    world.assert_equal()
    assert world.flow()["pending_events"] == 0


def test_all_changes_to_a_missing_row_get_a_result_once_the_row_is_fetched(world):
    world.sync(TABLE)
    world.write("INSERT INTO x_t VALUES (1, 0, 0), (2, 0, 0), (3, 0, 0)")
    world.wait()
    world.read("DELETE FROM x_t")
    world.write(
        "UPDATE x_t SET a = 1; UPDATE x_t SET b = 1; DELETE FROM x_t WHERE id = 2; UPDATE x_t SET id = 4 WHERE id = 3"
    )
    world.assert_equal()
    assert (len(world.results()), world.flow()["pending_events"]) == (11, 0)


@pytest.mark.long
def test_no_checkpoint_passes_a_change_that_waits_for_its_whole_row(world):
    def checkpoints():
        own = world.ship_status()["checkpoint"] if world.direction == "up" else world.node()["delivery_checkpoint"]
        return own, world.flow()["checkpoint"]

    world.sync(TABLE)
    world.write("INSERT INTO x_t VALUES (1, 0, 0)")
    world.wait()
    world.read("DELETE FROM x_t")
    with world.offline():
        world.write("BEGIN; UPDATE x_t SET a = 1; INSERT INTO x_t VALUES (2, 0, 0); COMMIT")
        eventually(lambda: (world.ship_flow if world.direction == "up" else world.flow)()["pending_events"] == 2)
        world.fleet.kill(f"{world.source}/capture")
    eventually(lambda: world.flow()["applied"] == 2)
    # This is longer than a Delivery workflow takes to learn of a result.
    time.sleep(8)
    waiting = checkpoints()
    world.fleet.start(f"{world.source}/capture")
    world.wait()
    world.assert_equal()
    (seq,) = {
        int(event["id"].partition("@")[0].split("/")[2]) for event in world.events() if event["operation"] == "update"
    }
    assert max(waiting) < seq
    eventually(lambda: min(checkpoints()) > seq)
