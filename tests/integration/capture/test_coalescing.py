"""Unsent changes of one key are merged or cancel out, and each original change can still be looked up."""

from collections import Counter
from random import Random

import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, both_ways, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, n INT, note VARCHAR(50))"


def await_pending(world, count, rule="x_t"):
    eventually(lambda: world.flow(rule)["pending_events"] == count)


def final_events(world, *filters):
    """Returns the rule's events, except those that were only forwarded."""
    return [event for event in world.events(*filters) if event["result"] != "FORWARDED"]


@both_ways
def test_ac_013_updates_merge_an_insert_and_its_delete_cancel_out_and_each_change_has_a_result(world):
    world.sync(TABLE, TABLE.replace("n INT", "n INT CHECK (n < 100)"), coalesce=True)
    world.write("INSERT INTO x_t VALUES (1, 0, ''), (3, 0, '')")
    world.wait()
    world.count_effects()
    with world.paused():
        world.write(
            "UPDATE x_t SET n = 1 WHERE id = 1; INSERT INTO x_t VALUES (2, 0, 'brief');"
            "UPDATE x_t SET n = 1 WHERE id = 3; UPDATE x_t SET note = 'last' WHERE id = 1;"
            "UPDATE x_t SET n = 5 WHERE id = 2; DELETE FROM x_t WHERE id = 2;"
            "UPDATE x_t SET n = 100 WHERE id = 3; UPDATE x_t SET n = 2 WHERE id = 1"
        )
        await_pending(world, 8)
    world.wait()
    assert (world.read("SELECT * FROM x_t"), world.effects()) == ([(1, 2, "last"), (3, 0, "")], [("update", 1)])
    prefix = "COMMAND_" * (world.direction == "down")
    _, carried, *merged = final_events(world, "--key", 1)
    assert [(event["result"], event["absorbed_by"]) for event in merged] == [(f"{prefix}APPLIED", carried["id"])] * 2
    assert final_events(world, "--id", merged[0]["id"])[0]["reason"] == f"it was merged into {carried['id']}"
    assert [
        (event["operation"], event["result"], "cancelled out" in event["reason"])
        for event in final_events(world, "--key", 2)
    ] == [(operation, f"{prefix}APPLIED", True) for operation in ("insert", "update", "delete")]
    rejected = final_events(world, "--result", f"{prefix}REJECTED")
    assert [(event["key"], "check constraint" in event["reason"]) for event in rejected] == [("3", True)] * 2
    assert (world.flow()["pending_events"], world.flow()["merged"]) == (0, 6)


@pytest.mark.long
@both_ways
@pytest.mark.thorough("down")
def test_twenty_thousand_updates_of_twenty_rows_cost_under_60_kb(world):
    world.sync(TABLE, coalesce=True)
    world.fill("x_t", "n, 0, ''", 20)
    world.wait()
    random = Random(1)
    keys = [random.randrange(20) for _ in range(20_000)]
    with world.offline():
        for start in range(0, len(keys), 2000):
            updates = (
                f"UPDATE x_t SET n = n + 1, note = MD5(n) WHERE id = {key}" for key in keys[start : start + 2000]
            )
            world.write(";".join(updates))
        eventually(lambda: (world.ship_flow if world.direction == "up" else world.flow)()["pending_events"] == 20_000)
        before = world.link_bytes()
    world.assert_equal()
    assert world.link_bytes() - before < 60_000
    assert Counter(int(event["key"]) for event in final_events(world)) == Counter([*keys, *range(20)])


FAMILY = """
CREATE TABLE x_t (id INT PRIMARY KEY, code INT UNIQUE, n INT);
CREATE TABLE x_child (id INT PRIMARY KEY, up INT, n INT, FOREIGN KEY (up) REFERENCES x_t (id) ON DELETE SET NULL)
"""


@both_ways
def test_random_writes_break_no_unique_or_foreign_key(world):
    world.create(FAMILY)
    world.publish(world.rule(coalesce=True), world.rule("x_child", coalesce=True))
    random = Random(2)

    def statement():
        table, column = random.choice([("x_t", "code"), ("x_child", "up")])
        key, other = random.randrange(5), random.randrange(5)
        return random.choice(
            [
                f"INSERT IGNORE INTO {table} VALUES ({key}, {other}, 0)",
                f"UPDATE IGNORE {table} SET {column} = {other} WHERE id = {key}",
                f"UPDATE IGNORE {table} SET id = {other} WHERE id = {key}",
                f"DELETE FROM {table} WHERE id = {key}",
                *[f"UPDATE {table} SET n = n + 1 WHERE id = {key}"] * 3,
            ]
        )

    for _ in range(2):
        with world.offline():
            world.write(";".join(statement() for _ in range(1500)))
        world.assert_equal("x_t", "x_child")
    assert min(world.flow(rule)["merged"] for rule in ("x_t", "x_child")) > 0


@both_ways
def test_coalescing_is_refused_on_a_rule_that_needs_every_change(world):
    world.create(TABLE)
    for settings, words in (
        (BOTH, "goes both ways"),
        ({"conflict": "manual"}, "manual"),
        ({"audit": "each_change"}, "each_change"),
    ):
        assert words in world.publish(world.rule(coalesce=True, **settings), status=2)
    if world.direction == "down":
        world.read("CREATE UNIQUE INDEX by_n ON x_t (n)")
        assert "not on the shore" in world.publish(world.rule(coalesce=True), status=2)


def test_an_online_ship_gets_each_change_while_an_offline_ship_gets_them_merged(world):
    world.set_direction("down")
    world.sync_fleet(TABLE, coalesce=True)
    for site in (SHIP, OTHER_SHIP):
        world.count_effects(site)
    with world.offline():
        for sql in ("INSERT INTO x_t VALUES (1, 0, '')", "UPDATE x_t SET n = 1", "UPDATE x_t SET n = 2"):
            world.write(sql)
            world.hawser("wait", "--node", OTHER_SHIP)
    world.assert_equal()
    assert [len(world.effects(site)) for site in (SHIP, OTHER_SHIP)] == [1, 3]
