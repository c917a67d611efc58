"""Rows that arrive late, after a gap or from a blocked rule, stay with their own parents and are not left behind."""

import pytest

from tests.integration.conflicts.test_merging import write_offline
from tests.integration.conflicts.work_orders import (
    ENDS,
    MOVE,
    assert_settled,
    column_by_id,
    open_conflicts,
    sync_work_orders,
)
from tests.integration.harness.disasters import await_gap_noticed, await_healing, gap
from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE, eventually

EITHER_END = pytest.mark.parametrize(("here", "there"), [(SHIP, SHORE), (SHORE, SHIP)])


def insert_order(key, site):
    """Returns the SQL that inserts an order, with the site's name as its title."""
    return f"INSERT INTO x_order VALUES ({key}, '{SHIP}', 1, '{site}');"


def insert_line(key, work):
    """Returns the SQL that inserts a line under the order `work`."""
    return f"INSERT INTO x_line (id, vessel, work) VALUES ({key}, '{SHIP}', {work});"


def lines_of(world, site, work):
    """Returns the ids of the lines that the site has under the order `work`."""
    return sorted(key for key, parent in column_by_id(world, site, "x_line", "work").items() if parent == work)


def await_capture(world, site):
    """Waits until the site's capture has gone on after a gap."""
    if site == SHORE:
        await_gap_noticed(world, "x_line")
    else:
        eventually(lambda: "gone on after a gap" in world.ship("status"), 150)


def awaiting_person(world, table):
    """Returns the table's conflicts that wait for a person, by key."""
    return {int(conflict["key"]): conflict for conflict in world.conflicts("--state", "AWAITING_MANUAL", rule=table)}


@pytest.mark.long
@pytest.mark.light
@EITHER_END
def test_lines_do_not_join_another_order_if_one_of_the_two_was_inserted_in_a_gap(world, here, there):
    sync_work_orders(world)
    with world.offline():
        with gap(world, here):
            world.sql(here, insert_order(7, here) + insert_line(10, 7) + insert_line(11, 1))
        world.sql(there, insert_order(7, there) + insert_line(20, 7) + insert_line(21, 1))
        await_capture(world, here)
        world.sql(here, insert_line(12, 7) + insert_line(13, 1))
    await_healing(world, "x_line", SHIP)
    assert [lines_of(world, site, 7) for site in (here, there)] == [[10, 12], [20]]
    assert [lines_of(world, site, 1) for site in ENDS] == [[1, 2, 11, 13, 21]] * 2

    world.resolve(awaiting_person(world, "x_order")[7], "--take", ENDS[there])
    world.wait()
    assert (lines_of(world, there, 7), sorted(awaiting_person(world, "x_line"))) == ([20], [10, 12])


@pytest.mark.long
@pytest.mark.light
@EITHER_END
def test_a_line_written_in_a_gap_under_an_order_that_the_other_end_has_edited_needs_no_person(world, here, there):
    sync_work_orders(world)
    with world.offline():
        with gap(world, here):
            world.sql(here, insert_line(10, 1))
        world.sql(there, "UPDATE x_order SET title = 'edited'")
        await_capture(world, here)
        world.sql(here, insert_line(11, 1))
    await_healing(world, "x_line", SHIP)
    assert_settled(world)
    assert lines_of(world, there, 1) == [1, 2, 10, 11]


@pytest.mark.long
@pytest.mark.light
def test_a_new_line_is_a_conflict_if_its_order_has_moved_to_another_ship_in_a_gap(world):
    sync_work_orders(world)
    with world.offline():
        with gap(world, SHORE):
            world.sql(SHORE, MOVE)
        world.sql(SHIP, insert_line(10, 1))
        await_gap_noticed(world, "x_line")
    await_healing(world, "x_line", SHIP)
    assert (lines_of(world, SHORE, 1), 10 in awaiting_person(world, "x_line")) == ([1, 2], True)


@EITHER_END
def test_a_line_that_is_kept_back_until_after_the_verdict_does_not_join_the_order_that_won(world, here, there):
    sync_work_orders(world)
    world.sql(here, "ALTER TABLE x_line DROP note")
    eventually(lambda: world.alerts("rule_blocked", "x_line"))
    with world.offline():
        world.sql(here, insert_order(7, here) + insert_line(10, 7) + insert_line(11, 1))
        world.sql(there, insert_order(7, there))
    world.resolve(eventually(lambda: awaiting_person(world, "x_order"))[7], "--take", ENDS[there])
    eventually(lambda: not open_conflicts(world, "x_order"))
    world.sql(here, "ALTER TABLE x_line ADD note VARCHAR(20)")
    eventually(lambda: 11 in lines_of(world, there, 1))
    world.wait()
    assert (lines_of(world, there, 7), "did not keep" in open_conflicts(world, "x_line")[10]["summary"]) == ([], True)

    world.resolve(open_conflicts(world, "x_line")[10], "--take", ENDS[there])
    world.sql(here, insert_line(12, 7))
    assert_settled(world)
    assert (lines_of(world, there, 7), world.conflicts("--key", 12, rule="x_line")) == ([12], [])


def dispute_overtaken_order(world):
    """Lets line 10 reach the shore before its order 7, whose equipment then moves. Returns the order's conflict."""
    sync_work_orders(world)
    world.sql(SHIP, f"ALTER TABLE x_order DROP title; INSERT INTO x_order VALUES (7, '{SHIP}', 1)")
    eventually(lambda: world.alerts("rule_blocked", "x_order"))
    world.sql(SHIP, insert_line(10, 7))
    eventually(lambda: lines_of(world, SHORE, 7))
    world.sql(SHORE, f"UPDATE x_equipment SET vessel = '{OTHER_SHIP}' WHERE id = 1")
    world.sql(SHIP, "ALTER TABLE x_order ADD title VARCHAR(20)")
    return eventually(lambda: awaiting_person(world, "x_order").get(7))


def test_a_line_that_overtook_its_kept_back_order_is_not_lost_when_a_verdict_moves_the_order_to_another_ship(world):
    world.resolve(dispute_overtaken_order(world), "--take", "ship", "--set", f"vessel={OTHER_SHIP}")
    world.wait()
    # By its own filter the line is still the first ship's, which therefore retains the order.
    assert [lines_of(world, site, 7) for site in (SHORE, SHIP, OTHER_SHIP)] == [[10], [10], []]
    assert world.sql(SHIP, "SELECT vessel FROM x_order WHERE id = 7") == [(OTHER_SHIP,)]
    world.sql(SHORE, f"UPDATE x_line SET vessel = '{OTHER_SHIP}' WHERE id = 10")
    world.wait()
    assert (lines_of(world, OTHER_SHIP, 7), world.sql(SHIP, "SELECT id FROM x_order WHERE id = 7")) == ([10], [])


@pytest.mark.long
@pytest.mark.light
def test_a_healing_does_not_bring_back_the_line_of_an_order_that_a_person_has_deleted(world):
    first = dispute_overtaken_order(world)
    with world.offline():
        with gap(world, SHORE):
            world.sql(SHORE, "UPDATE x_line SET note = 'in the gap' WHERE id = 1")
        await_gap_noticed(world, "x_line")
        world.hawser("loads", "pause", "x_line", "--node", SHIP)
        # The gap has outdated the evidence, and showing the conflict reads it again.
        world.hawser("conflicts", "show", first["id"])
        world.resolve(first, "--take", "shore")
    eventually(lambda: open_conflicts(world, "x_order").get(7, {}).get("id") != first["id"])
    assert lines_of(world, SHIP, 7) == [10]

    world.hawser("loads", "resume", "x_line", "--node", SHIP)
    await_healing(world, "x_line", SHIP)
    world.resolve(awaiting_person(world, "x_order")[7], "--take", "shore")
    world.wait()
    assert [lines_of(world, site, 7) for site in ENDS] == [[], []]


def test_an_automatic_delete_waits_without_retrying_for_the_lines_that_a_ship_has_kept_back(world):
    sync_work_orders(world, "shore_wins")
    world.sql(SHIP, "ALTER TABLE x_line DROP note")
    eventually(lambda: world.alerts("rule_blocked", "x_line"))
    with world.offline():
        world.sql(SHORE, "DELETE FROM x_order")
        world.sql(SHIP, "UPDATE x_order SET title = 'edited'")
    eventually(lambda: open_conflicts(world, "x_order"))
    for name in ("first", "second", "third"):
        world.sql(SHORE, f"UPDATE x_equipment SET name = '{name}'")
        eventually(lambda name=name: column_by_id(world, SHIP, "x_equipment", "name") == {1: name})
    assert [conflict["state"] for conflict in world.conflicts(rule="x_order")] == ["DETECTED"]
    world.sql(SHIP, "ALTER TABLE x_line ADD note VARCHAR(20)")
    eventually(lambda: column_by_id(world, SHIP, "x_order", "title") == {})


def repairs(world):
    return [load for load in world.loads("--all", rule="x_line") if load["purpose"] == "repair"]


def test_deleted_lines_are_restored_with_their_order_although_their_repair_fails_at_first(world):
    sync_work_orders(world)
    write_offline(world, (SHIP, "DELETE FROM x_order"), (SHORE, "UPDATE x_order SET title = 'edited'"))
    with world.offline():
        world.resolve(open_conflicts(world, "x_order")[1], "--take", "shore")
        eventually(lambda: "ship-1 to apply" in open_conflicts(world, "x_order")[1]["summary"])
        world.sql(SHORE, "ALTER TABLE x_line RENAME TO x_away")
    eventually(lambda: any(repair["state"] == "failed" for repair in repairs(world)))
    world.sql(SHORE, "ALTER TABLE x_away RENAME TO x_line")
    eventually(lambda: lines_of(world, SHIP, 1) == [1, 2])


def test_the_repair_that_restores_lines_does_not_end_a_halt_that_waits_for_a_person(world):
    sync_work_orders(world)
    write_offline(world, (SHIP, "DELETE FROM x_order"), (SHORE, "UPDATE x_order SET title = 'edited'"))
    world.sql(SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, '');" + insert_line(10, 7))
    world.sql(SHORE, f"INSERT INTO x_photo VALUES (2, '{SHIP}', 10, '')")
    world.wait()
    world.sql(SHORE, "TRUNCATE x_photo")
    eventually(lambda: any("left to a person" in alert["message"] for alert in world.alerts("rule_halted", "x_photo")))
    world.resolve(open_conflicts(world, "x_order")[1], "--take", "shore")
    eventually(
        lambda: [
            load
            for load in world.loads("--all", rule="x_photo")
            if (load["purpose"], load["state"]) == ("repair", "done")
        ]
    )
    assert SHIP in [alert["node"] for alert in world.alerts("rule_halted", "x_photo")]
