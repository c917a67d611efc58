"""Rows that come late, from a gap or a blocked rule, stay with their own parents, and are not left behind."""

import pytest

from tests.integration.conflicts.test_merging import apart
from tests.integration.conflicts.work_orders import ENDS, MOVE, assert_settled, column, start, waiting
from tests.integration.harness.disasters import await_gap_noticed, await_healing, gap
from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE, eventually

EITHER_END = pytest.mark.parametrize(("here", "there"), [(SHIP, SHORE), (SHORE, SHIP)])


def order(key, site):
    return f"INSERT INTO x_order VALUES ({key}, '{SHIP}', 1, '{site}');"


def line(key, work):
    return f"INSERT INTO x_line (id, vessel, work) VALUES ({key}, '{SHIP}', {work});"


def lines(world, site, work):
    return sorted(key for key, parent in column(world, site, "x_line", "work").items() if parent == work)


def await_capture(world, site):
    if site == SHORE:
        await_gap_noticed(world, "x_line")
    else:
        eventually(lambda: "gone on after a gap" in world.ship("status"), 150)


def decidable(world, table):
    return {int(each["key"]): each for each in world.conflicts("--state", "AWAITING_MANUAL", rule=table)}


@pytest.mark.long
@pytest.mark.light
@EITHER_END
def test_lines_do_not_join_another_order_if_one_of_the_two_was_inserted_in_a_gap(world, here, there):
    start(world)
    with world.offline():
        with gap(world, here):
            world.sql(here, order(7, here) + line(10, 7) + line(11, 1))
        world.sql(there, order(7, there) + line(20, 7) + line(21, 1))
        await_capture(world, here)
        world.sql(here, line(12, 7) + line(13, 1))
    await_healing(world, "x_line", SHIP)
    assert [lines(world, site, 7) for site in (here, there)] == [[10, 12], [20]]
    assert [lines(world, site, 1) for site in ENDS] == [[1, 2, 11, 13, 21]] * 2

    world.resolve(decidable(world, "x_order")[7], "--take", ENDS[there])
    world.wait()
    assert (lines(world, there, 7), sorted(decidable(world, "x_line"))) == ([20], [10, 12])


@pytest.mark.long
@pytest.mark.light
@EITHER_END
def test_a_line_under_an_order_that_the_other_end_has_edited_arrives_after_a_gap_with_no_person(world, here, there):
    start(world)
    with world.offline():
        with gap(world, here):
            world.sql(here, line(10, 1))
        world.sql(there, "UPDATE x_order SET title = 'edited'")
        await_capture(world, here)
        world.sql(here, line(11, 1))
    await_healing(world, "x_line", SHIP)
    assert_settled(world)
    assert lines(world, there, 1) == [1, 2, 10, 11]


@pytest.mark.long
@pytest.mark.light
def test_a_new_line_is_held_if_its_order_has_moved_to_another_ship_in_a_gap(world):
    start(world)
    with world.offline():
        with gap(world, SHORE):
            world.sql(SHORE, MOVE)
        world.sql(SHIP, line(10, 1))
        await_gap_noticed(world, "x_line")
    await_healing(world, "x_line", SHIP)
    assert (lines(world, SHORE, 1), 10 in decidable(world, "x_line")) == ([1, 2], True)


@EITHER_END
def test_a_line_that_is_kept_back_until_after_the_verdict_does_not_join_the_order_that_won(world, here, there):
    start(world)
    world.sql(here, "ALTER TABLE x_line DROP note")
    eventually(lambda: world.alerts("rule_blocked", "x_line"))
    with world.offline():
        world.sql(here, order(7, here) + line(10, 7) + line(11, 1))
        world.sql(there, order(7, there))
    world.resolve(eventually(lambda: decidable(world, "x_order"))[7], "--take", ENDS[there])
    eventually(lambda: not waiting(world, "x_order"))
    world.sql(here, "ALTER TABLE x_line ADD note VARCHAR(20)")
    eventually(lambda: 11 in lines(world, there, 1))
    world.wait()
    assert (lines(world, there, 7), "did not keep" in waiting(world, "x_line")[10]["summary"]) == ([], True)

    world.resolve(waiting(world, "x_line")[10], "--take", ENDS[there])
    world.sql(here, line(12, 7))
    assert_settled(world)
    assert (lines(world, there, 7), world.conflicts("--key", 12, rule="x_line")) == ([12], [])


def test_a_line_that_has_passed_its_kept_order_is_a_conflict_once_a_verdict_gives_that_to_another_ship(world):
    start(world)
    world.sql(SHIP, f"ALTER TABLE x_order DROP title; INSERT INTO x_order VALUES (7, '{SHIP}', 1)")
    eventually(lambda: world.alerts("rule_blocked", "x_order"))
    world.sql(SHIP, line(10, 7))
    eventually(lambda: lines(world, SHORE, 7))
    world.sql(SHORE, f"UPDATE x_equipment SET vessel = '{OTHER_SHIP}' WHERE id = 1")
    world.sql(SHIP, "ALTER TABLE x_order ADD title VARCHAR(20)")
    moved = ("--set", f"vessel={OTHER_SHIP}")
    world.resolve(eventually(lambda: decidable(world, "x_order").get(7)), "--take", "ship", *moved)
    world.resolve(eventually(lambda: decidable(world, "x_line").get(10)), "--take", "shore", *moved)
    eventually(lambda: lines(world, OTHER_SHIP, 7) == [10])


def test_an_automatic_delete_waits_for_the_lines_that_a_ship_has_kept_back_and_is_not_tried_again_and_again(world):
    start(world, "shore_wins")
    world.sql(SHIP, "ALTER TABLE x_line DROP note")
    eventually(lambda: world.alerts("rule_blocked", "x_line"))
    with world.offline():
        world.sql(SHORE, "DELETE FROM x_order")
        world.sql(SHIP, "UPDATE x_order SET title = 'edited'")
    eventually(lambda: waiting(world, "x_order"))
    for name in ("first", "second", "third"):
        world.sql(SHORE, f"UPDATE x_equipment SET name = '{name}'")
        eventually(lambda name=name: column(world, SHIP, "x_equipment", "name") == {1: name})
    assert [each["state"] for each in world.conflicts(rule="x_order")] == ["DETECTED"]
    world.sql(SHIP, "ALTER TABLE x_line ADD note VARCHAR(20)")
    eventually(lambda: column(world, SHIP, "x_order", "title") == {})


def repairs(world):
    return [each for each in world.loads("--all", rule="x_line") if each["purpose"] == "repair"]


def test_the_lines_come_back_with_their_order_although_their_repair_fails_at_first(world):
    start(world)
    apart(world, (SHIP, "DELETE FROM x_order"), (SHORE, "UPDATE x_order SET title = 'edited'"))
    with world.offline():
        world.resolve(waiting(world, "x_order")[1], "--take", "shore")
        eventually(lambda: "ship-1 to apply" in waiting(world, "x_order")[1]["summary"])
        world.sql(SHORE, "ALTER TABLE x_line RENAME TO x_away")
    eventually(lambda: any(each["state"] == "failed" for each in repairs(world)))
    world.sql(SHORE, "ALTER TABLE x_away RENAME TO x_line")
    eventually(lambda: lines(world, SHIP, 1) == [1, 2])


def test_the_repair_that_brings_lines_back_does_not_end_a_halt_that_waits_for_a_person(world):
    start(world)
    apart(world, (SHIP, "DELETE FROM x_order"), (SHORE, "UPDATE x_order SET title = 'edited'"))
    world.sql(SHORE, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, '');" + line(10, 7))
    world.sql(SHORE, f"INSERT INTO x_photo VALUES (2, '{SHIP}', 10, '')")
    world.wait()
    world.sql(SHORE, "TRUNCATE x_photo")
    eventually(lambda: any("left to a person" in each["message"] for each in world.alerts("rule_halted", "x_photo")))
    world.resolve(waiting(world, "x_order")[1], "--take", "shore")
    eventually(
        lambda: [
            it for it in world.loads("--all", rule="x_photo") if (it["purpose"], it["state"]) == ("repair", "done")
        ]
    )
    assert SHIP in [each["node"] for each in world.alerts("rule_halted", "x_photo")]
