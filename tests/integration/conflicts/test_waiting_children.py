"""A child row waits for its own parent, and is never attached to another record that has the parent's key."""

import pytest

from tests.integration.conflicts.test_merging import write_offline
from tests.integration.conflicts.work_orders import ENDS, assert_settled, column_by_id, open_conflicts, sync_work_orders
from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually


@pytest.mark.parametrize(("winner", "loser"), [(SHIP, SHORE), (SHORE, SHIP)])
def test_the_lines_of_two_orders_with_one_key_wait_with_their_parent(world, winner, loser):
    sync_work_orders(world, "shore_wins")
    lines = {SHIP: 10, SHORE: 20}
    create = (
        "INSERT INTO x_order VALUES (7, 'ship-1', 1, '{0}'); INSERT INTO x_line VALUES ({1}, 'ship-1', 7, '{0}')"
    ).format
    write_offline(world, *((site, create(site, line)) for site, line in lines.items()))
    for site, line in lines.items():
        world.sql(site, f"INSERT INTO x_line VALUES ({line + 1}, 'ship-1', 7, '{site}'), ({line + 2}, 'ship-1', 1, '')")
    world.wait()
    for site, line in lines.items():
        assert world.sql(site, "SELECT id FROM x_line WHERE work = 7") == [(line,), (line + 1,)]
        assert world.sql(site, "SELECT id FROM x_line WHERE work = 1") == [(1,), (2,), (12,), (22,)]
    assert {conflict["state"] for conflict in open_conflicts(world, "x_line").values()} == {"DETECTED"}

    world.resolve(open_conflicts(world, "x_order")[7], "--take", ENDS[winner])
    world.wait()
    left = open_conflicts(world, "x_line")
    assert {key: conflict["state"] for key, conflict in left.items()} == {
        lines[loser] + at: "AWAITING_MANUAL" for at in (0, 1)
    }
    assert all("did not keep" in conflict["summary"] for conflict in left.values())
    world.hawser("conflicts", "resolve", "--rule", "x_line", "--take", ENDS[winner], "--reason", "Entered again.")
    world.wait()
    world.sql(SHORE, "INSERT INTO x_line VALUES (30, 'ship-1', 7, 'after')")
    assert_settled(world)
    assert world.sql(SHIP, "SELECT note FROM x_line WHERE work = 7") == [(winner,), (winner,), ("after",)]
    assert world.conflicts("--key", 30, rule="x_line") == []


def test_a_verdict_that_mixes_two_orders_leaves_the_lines_of_both_to_a_person(world):
    sync_work_orders(world)
    create = (
        "INSERT INTO x_order VALUES (7, 'ship-1', 1, '{0}'); INSERT INTO x_line VALUES ({1}, 'ship-1', 7, '')".format
    )
    write_offline(world, (SHIP, create(SHIP, 10)), (SHORE, create(SHORE, 20)))
    world.resolve(open_conflicts(world, "x_order")[7], "--take", "shore", "--set", "title=checked")
    world.wait()
    assert {key: conflict["state"] for key, conflict in open_conflicts(world, "x_line").items()} == dict.fromkeys(
        (10, 20), "AWAITING_MANUAL"
    )


def test_a_line_that_is_parked_until_after_the_verdict_does_not_join_the_order_that_won(world):
    sync_work_orders(world)
    world.sql(SHORE, "ALTER TABLE x_line ADD must INT NOT NULL")
    with world.offline():
        world.sql(SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'shore')")
        world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship')")
        world.sql(SHIP, f"INSERT INTO x_line VALUES (9, '{SHIP}', 1, ''), (10, '{SHIP}', 7, '')")
    (conflict,) = eventually(lambda: world.conflicts("--state", "AWAITING_MANUAL", rule="x_order"))
    world.resolve(conflict, "--take", "shore")
    eventually(lambda: not open_conflicts(world, "x_order"))
    world.sql(SHIP, f"INSERT INTO x_line VALUES (11, '{SHIP}', 7, '')")
    world.sql(SHORE, "ALTER TABLE x_line DROP must")
    eventually(lambda: (11,) in world.sql(SHORE, "SELECT id FROM x_line"))
    world.wait()
    assert world.sql(SHORE, "SELECT id FROM x_line WHERE work = 7") == [(11,)]
    assert "did not keep" in open_conflicts(world, "x_line")[10]["summary"]


def test_a_line_does_not_join_another_order_while_a_blocked_rule_keeps_its_own_order_back(world):
    sync_work_orders(world)
    world.sql(SHIP, "ALTER TABLE x_order DROP title")
    world.sql(SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'shore')")
    world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1); INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')")
    world.sql(SHIP, f"INSERT INTO x_line VALUES (11, '{SHIP}', 1, '')")
    eventually(lambda: 11 in column_by_id(world, SHORE, "x_line", "work"))
    assert column_by_id(world, SHORE, "x_line", "work") == {1: 1, 2: 1, 11: 1}
    eventually(
        lambda: any(
            "may be another record" in conflict["summary"] for conflict in open_conflicts(world, "x_line").values()
        )
    )
    world.sql(SHIP, "ALTER TABLE x_order ADD title VARCHAR(20)")
    eventually(lambda: 7 in open_conflicts(world, "x_order"))
    world.wait()


def test_a_line_is_no_orphan_if_the_shore_has_deleted_its_order_while_the_ship_keeps_orders_back(world):
    sync_work_orders(world)
    world.sql(SHIP, f"ALTER TABLE x_order DROP title; INSERT INTO x_order VALUES (7, '{SHIP}', 1)")
    eventually(lambda: world.alerts("rule_blocked", "x_order"))
    world.sql(SHORE, "DELETE FROM x_order")
    world.sql(SHIP, f"INSERT INTO x_line VALUES (10, '{SHIP}', 1, ''), (11, '{SHIP}', 7, '')")
    eventually(lambda: 11 in column_by_id(world, SHORE, "x_line", "work"))
    assert column_by_id(world, SHORE, "x_line", "work") == {11: 7}
    assert eventually(lambda: list(open_conflicts(world, "x_line"))) == [10]
    world.sql(SHIP, "ALTER TABLE x_order ADD title VARCHAR(20)")
    eventually(lambda: 7 in column_by_id(world, SHORE, "x_order", "title"))
    world.wait()


@pytest.mark.parametrize(("writer", "reader"), [(SHIP, SHORE), (SHORE, SHIP)])
def test_a_line_that_arrived_before_its_kept_back_order_is_deleted_with_that_order(world, writer, reader):
    sync_work_orders(world)
    world.sql(writer, f"ALTER TABLE x_order DROP title; INSERT INTO x_order VALUES (7, '{SHIP}', 1)")
    eventually(lambda: world.alerts("rule_blocked", "x_order"))
    world.sql(writer, f"INSERT INTO x_line VALUES (11, '{SHIP}', 7, '')")
    eventually(lambda: 11 in column_by_id(world, reader, "x_line", "work"))
    world.sql(writer, "DELETE FROM x_order WHERE id = 7; ALTER TABLE x_order ADD title VARCHAR(20)")
    eventually(lambda: 11 not in column_by_id(world, reader, "x_line", "work"))
    assert_settled(world)


def test_the_shores_line_waits_although_the_ships_report_of_it_overtakes_the_ships_order(world):
    sync_work_orders(world, "shore_wins")
    world.sql(SHORE, "ALTER TABLE x_order ADD must INT NOT NULL")
    with world.offline():
        world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship')")
        world.sql(SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'shore', 0)")
        world.sql(SHORE, f"INSERT INTO x_line VALUES (20, '{SHIP}', 7, '')")
    eventually(lambda: open_conflicts(world, "x_line"))
    with world.offline():
        for site in ENDS:
            world.sql(site, f"UPDATE x_line SET note = '{site}' WHERE id = 1")
    eventually(lambda: world.conflicts("--state", "CONFIRMED", "--key", 1, rule="x_line"))
    world.sql(SHORE, "ALTER TABLE x_order DROP must")
    eventually(lambda: open_conflicts(world, "x_order"))
    world.wait()
    assert (world.sql(SHIP, "SELECT id FROM x_line WHERE work = 7"), list(open_conflicts(world, "x_line"))) == (
        [],
        [20],
    )


def test_an_urgent_line_does_not_overtake_its_order_to_join_another_with_that_key(world):
    both = BOTH | {"allow_cascade": True}
    sync_work_orders(world, x_order=both | {"priority": "low"}, x_line=both | {"priority": "high"})
    write_offline(
        world,
        (SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'shore')"),
        (SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship'); INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')"),
        (SHORE, f"INSERT INTO x_line VALUES (20, '{SHIP}', 7, '')"),
    )
    assert [world.sql(site, "SELECT id FROM x_line WHERE work = 7") for site in ENDS] == [[(10,)], [(20,)]]


def test_a_ships_lines_do_not_join_another_ships_order_with_the_same_key(world):
    sync_work_orders(world)
    write_offline(
        world,
        (SHORE, f"INSERT INTO x_order VALUES (7, '{OTHER_SHIP}', 2, 'crane')"),
        (SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'pump'); INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')"),
    )
    world.sql(SHIP, f"INSERT INTO x_line VALUES (11, '{SHIP}', 7, '')")
    world.wait()
    assert world.sql(SHORE, "SELECT * FROM x_line WHERE work = 7") == []
    assert {key: conflict["state"] for key, conflict in open_conflicts(world, "x_line").items()} == dict.fromkeys(
        (10, 11), "AWAITING_MANUAL"
    )


def test_a_blocked_parent_rule_that_only_goes_down_does_not_stop_a_ships_children(world):
    sync_work_orders(world)
    world.sql(SHORE, "ALTER TABLE x_equipment DROP name")
    world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'new')")
    eventually(lambda: column_by_id(world, SHORE, "x_order", "title") == {1: "service", 7: "new"})


def test_an_ordinary_conflict_over_a_parent_holds_back_no_child(world):
    sync_work_orders(world)
    write_offline(world, *((site, f"UPDATE x_order SET title = '{site}'") for site in ENDS))
    for key, site in enumerate(ENDS, 10):
        world.sql(site, f"INSERT INTO x_line VALUES ({key}, '{SHIP}', 1, '')")
    world.wait()
    assert (world.dump(SHIP, "x_line"), world.conflicts(rule="x_line")) == (world.dump(SHORE, "x_line"), [])


@pytest.mark.parametrize(("reuser", "adder"), [(SHORE, SHIP), (SHIP, SHORE)])
def test_a_line_does_not_join_another_order_that_has_reused_the_key_of_its_own(world, reuser, adder):
    sync_work_orders(world, "shore_wins")
    order, line = (
        f"INTO x_order VALUES ({{}}, '{SHIP}', 1, '{{}}');",
        f"INSERT INTO x_line VALUES ({{}}, '{SHIP}', {{}}, '');",
    )
    world.sql(SHORE, "".join(f"INSERT {order.format(key, 'first')}" for key in (2, 3, 4, 5)))
    world.wait()
    reuse = (
        f"DELETE FROM x_order WHERE id = 1; INSERT {order.format(1, 'another')}"
        f"BEGIN; DELETE FROM x_order WHERE id = 2; INSERT {order.format(2, 'another')} COMMIT;"
        # These two are still the records that they were.
        f"REPLACE {order.format(3, 'edited')} DELETE FROM x_order WHERE id = 4; INSERT {order.format(4, 'first')}"
    )
    with world.offline():
        world.sql(adder, "".join(line.format(10 * key, key) for key in (1, 2, 3, 4)))
        world.sql(reuser, reuse)
    world.wait()
    assert world.sql(reuser, "SELECT id FROM x_line WHERE id >= 10") == [(30,), (40,)]
    waiting = open_conflicts(world, "x_line")
    assert {key: conflict["state"] for key, conflict in waiting.items()} == dict.fromkeys((10, 20), "AWAITING_MANUAL")

    # A line that is added after the new order has arrived is meant for it, however soon that is.
    world.sql(reuser, f"DELETE FROM x_order WHERE id = 5; INSERT {order.format(5, 'another')}")
    eventually(lambda: column_by_id(world, adder, "x_order", "title").get(5) == "another")
    world.sql(adder, line.format(50, 5))
    world.wait()
    assert (column_by_id(world, reuser, "x_line", "work")[50], world.conflicts("--key", 50, rule="x_line")) == (5, [])


def test_an_order_does_not_join_other_equipment_under_a_key_that_only_the_shore_writes(world):
    sync_work_orders(world, "shore_wins")
    with world.offline():
        world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'for the pump')")
        world.sql(SHORE, "DELETE FROM x_order; DELETE FROM x_equipment WHERE id = 1")
        world.sql(SHORE, f"INSERT INTO x_equipment VALUES (1, '{SHIP}', 'winch')")
    world.wait()
    assert world.sql(SHORE, "SELECT id FROM x_order") == []
    assert "used for another record" in open_conflicts(world, "x_order")[7]["summary"]


def test_a_line_does_not_join_the_order_that_a_verdict_on_another_ship_puts_under_its_key(world):
    sync_work_orders(world)
    with world.offline():
        world.sql(SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'pump')")
        world.sql(SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'crane')")
    world.wait()
    world.sql(SHORE, f"UPDATE x_order SET vessel = '{OTHER_SHIP}', equipment = 2 WHERE id = 7")
    world.wait()
    with world.offline(OTHER_SHIP):
        world.sql(OTHER_SHIP, f"INSERT INTO x_line VALUES (10, '{OTHER_SHIP}', 7, 'for the crane')")
        world.sql(SHORE, "DELETE FROM x_order WHERE id = 7")
        conflict = open_conflicts(world, "x_order")[7]
        eventually(lambda: world.json("conflicts", "show", conflict["id"])["shore"]["row"] is None)
        world.resolve(conflict, "--take", "ship", "--set", f"vessel={OTHER_SHIP}", "--set", "equipment=2")
        eventually(lambda: 7 in column_by_id(world, SHORE, "x_order", "title"))
    world.wait()
    assert world.sql(SHORE, "SELECT id FROM x_line WHERE work = 7") == []
    assert "used for another record" in open_conflicts(world, "x_line")[10]["summary"]
