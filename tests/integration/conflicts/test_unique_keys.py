"""Two rows with the same value in a unique key are one conflict, and no edit to either row is lost."""

import pytest

from tests.integration.conflicts.test_merging import write_offline
from tests.integration.conflicts.work_orders import ENDS, open_conflicts
from tests.integration.harness.world import BOTH, SHIP, SHORE, eventually

STOCK = "CREATE TABLE x_t (id INT PRIMARY KEY, vessel INT, part INT, quantity INT, UNIQUE (vessel, part))"
COUNTED = BOTH | {"conflict": {"strategy": "shore_wins", "additive": "quantity"}}


def insert_duplicate_stocks(world):
    """Inserts the same part under a different id on each end, and returns the conflict."""
    world.sync(STOCK, **COUNTED)
    write_offline(world, (SHIP, "INSERT INTO x_t VALUES (1, 1, 1, 3)"), (SHORE, "INSERT INTO x_t VALUES (2, 1, 1, 5)"))
    (conflict,) = world.conflicts()
    return conflict


def settled_stocks(world):
    """Waits for sync, asserts that the ends are equal with no open conflict and no rejection, and returns the rows."""
    world.wait()
    assert world.dump(SHIP) == world.dump(SHORE)
    assert [conflict["id"] for conflict in world.conflicts() if not conflict["closed_at"]] == []
    assert [result for _, result in world.results() if "REJECTED" in result] == []
    return world.sql(SHIP, "SELECT id, part, quantity FROM x_t ORDER BY id")


@pytest.mark.parametrize(("take", "row"), [("ship", (1, 1, 4)), ("shore", (2, 1, 6)), ("merged", (2, 1, 10))])
def test_two_rows_with_one_unique_key_are_one_conflict_that_can_be_decided(world, take, row):
    conflict = insert_duplicate_stocks(world)
    for site in ENDS:
        world.sql(site, "UPDATE x_t SET quantity = quantity + 1")
    world.wait()
    shown = world.json("conflicts", "show", conflict["id"])
    assert (len(world.conflicts()), shown["state"], shown["differing"]) == (1, "AWAITING_MANUAL", ["id", "quantity"])
    assert [(shown[end]["row"]["id"], shown[end]["row"]["quantity"]) for end in ENDS.values()] == [
        ("1", "4"),
        ("2", "6"),
    ]
    world.resolve(conflict, "--take", take)
    assert settled_stocks(world) == [row]
    for site in ENDS:
        world.sql(site, "UPDATE x_t SET quantity = quantity + 1")
        world.wait()
    assert (settled_stocks(world), len(world.conflicts())) == ([(*row[:2], row[2] + 2)], 1)


@pytest.mark.parametrize(
    ("site", "write", "rows"),
    [
        (SHIP, "DELETE FROM x_t", [(2, 1, 5)]),
        (SHORE, "UPDATE x_t SET part = 9", [(1, 1, 3), (2, 9, 5)]),
    ],
    ids=["deleted", "changed"],
)
def test_two_rows_that_no_longer_share_a_unique_key_settle_by_themselves(world, site, write, rows):
    insert_duplicate_stocks(world)
    world.sql(site, write)
    eventually(lambda: all(conflict["closed_at"] for conflict in world.conflicts()))
    assert settled_stocks(world) == rows


def test_a_load_pairs_two_rows_that_had_one_unique_key_from_the_start(world):
    for site, row in ((SHIP, "1, 1, 1, 3"), (SHORE, "2, 1, 1, 5")):
        world.sql(site, f"{STOCK}; INSERT INTO x_t VALUES ({row})")
    world.publish(world.rule(**COUNTED | {"initial_load": "shore"}))
    world.wait()
    (conflict,) = world.conflicts()
    assert world.alerts("drift", "x_t") == []
    world.resolve(conflict, "--take", "merged")
    assert settled_stocks(world) == [(2, 1, 8)]


def test_two_updates_to_one_unique_value_can_be_decided(world):
    world.sync(STOCK, **COUNTED)
    world.sql(SHORE, "INSERT INTO x_t VALUES (1, 1, 1, 0), (2, 1, 2, 0)")
    world.wait()
    write_offline(
        world, (SHIP, "UPDATE x_t SET part = 9 WHERE id = 1"), (SHORE, "UPDATE x_t SET part = 9 WHERE id = 2")
    )
    world.resolve(open_conflicts(world, "x_t")[1], "--take", "ship", "--set", "part=8")
    world.wait()
    for conflict in open_conflicts(world, "x_t").values():
        world.resolve(conflict, "--take", "shore")
    assert settled_stocks(world) == [(1, 8, 0), (2, 9, 0)]
