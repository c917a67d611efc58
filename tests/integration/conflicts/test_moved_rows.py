"""No edit is lost when the shore moves rows to another ship while their first ship still works on them."""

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
from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE


def test_a_row_that_leaves_a_ship_and_returns_clashes_in_no_column_that_the_shore_left_alone(world):
    sync_work_orders(world, "shore_wins")
    back = MOVE.replace(OTHER_SHIP, SHIP).replace("id < 3", "id = 1")
    write_offline(world, (SHORE, f"{MOVE}; {back}"), (SHIP, "UPDATE x_order SET title = 'ship'"))
    assert [column_by_id(world, site, "x_order", "title") for site in ENDS] == [{1: "ship"}] * 2


@pytest.mark.parametrize("strategy", ["manual", "shore_wins"])
def test_a_ships_edits_under_equipment_that_has_moved_to_another_ship_become_conflicts(world, strategy):
    sync_work_orders(world, strategy)
    write_offline(
        world,
        (SHORE, MOVE + "; UPDATE x_line SET note = 'private' WHERE id = 2"),
        (SHIP, f"UPDATE x_line SET note = 'fitted' WHERE id = 1; INSERT INTO x_line VALUES (3, '{SHIP}', 1, 'new')"),
        (SHIP, f"INSERT INTO x_photo VALUES (3, '{SHIP}', 2, 'jpeg')"),
    )
    lines, photos = open_conflicts(world, "x_line"), open_conflicts(world, "x_photo")
    shown = [world.json("conflicts", "show", conflict["id"]) for conflict in (lines[1], lines[3], photos[3])]
    assert [conflict["state"] for conflict in shown] == ["AWAITING_MANUAL"] * 3
    assert [list(conflict["ship"]["row"].values())[3] for conflict in shown] == [
        "fitted",
        "new",
        f"0x{b'jpeg'.hex().upper()}",
    ]
    assert (shown[0]["outside_scope"], shown[0]["changed_by"]) == (True, {"vessel": "shore", "note": "ship"})
    assert column_by_id(world, SHORE, "x_line", "note") == {1: "seal", 2: "private"}

    world.resolve(lines[1], "--take", "merged")
    for conflict in (lines[3], photos[3]):
        world.resolve(conflict, "--take", "ship", "--set", f"vessel={OTHER_SHIP}")
    assert_settled(world)
    assert column_by_id(world, OTHER_SHIP, "x_line", "note") == {1: "fitted", 2: "private", 3: "new"}
    assert column_by_id(world, OTHER_SHIP, "x_photo", "content") == {1: b"old", 3: b"jpeg"}
    assert world.sql(SHIP, "SELECT * FROM x_equipment") == []


def test_an_edit_stays_in_the_evidence_when_a_cascade_removes_its_row_which_returns_and_is_edited_again(world):
    sync_work_orders(world)
    write_offline(world, (SHORE, MOVE), (SHIP, "UPDATE x_line SET note = 'fitted' WHERE id = 1"))
    assert column_by_id(world, SHIP, "x_line", "note") == {1: "fitted"}
    world.sql(SHORE, MOVE.replace(OTHER_SHIP, SHIP) + "; DELETE FROM x_order")
    world.wait()
    assert column_by_id(world, SHIP, "x_line", "note") == {}
    world.sql(SHORE, f"INSERT INTO x_order VALUES (1, '{SHIP}', 1, ''); INSERT INTO x_line VALUES (1, '{SHIP}', 1, '')")
    world.wait()
    world.sql(SHIP, "UPDATE x_line SET note = 'checked' WHERE id = 1")
    world.wait()
    conflict = open_conflicts(world, "x_line")[1]
    shown = world.json("conflicts", "show", conflict["id"])
    assert [side["row"]["note"] for side in (shown["ship"], *shown["earlier"])] == ["checked", "fitted"]
    assert "fitted" in world.hawser("conflicts", "show", conflict["id"])
    world.resolve(conflict, "--take", "ship", "--set", "note=fitted, checked")
    assert_settled(world)
    assert column_by_id(world, SHORE, "x_line", "note")[1] == "fitted, checked"


@pytest.mark.parametrize("writer", [SHORE, OTHER_SHIP])
def test_a_conflict_shows_later_writes_to_its_row_after_the_row_has_left_the_ship(world, writer):
    sync_work_orders(world)
    write_offline(world, (SHORE, MOVE), (SHIP, "UPDATE x_line SET note = 'fitted' WHERE id = 1"))
    conflict = open_conflicts(world, "x_line")[1]
    world.sql(writer, "UPDATE x_line SET note = 'other' WHERE id = 1; UPDATE x_line SET note = 'seal' WHERE id = 1")
    world.wait()
    assert "Look again" in world.resolve(conflict, "--take", "merged", "--revision", conflict["revision"], status=1)
    world.sql(writer, "UPDATE x_line SET note = 'later' WHERE id = 1")
    world.wait()
    shown = world.json("conflicts", "show", conflict["id"])["shore"]
    assert (shown["row"]["note"], shown["writer"]) == ("later", writer)
    world.resolve(conflict, "--take", "shore")
    assert_settled(world)


def test_a_line_does_not_stay_behind_when_a_verdict_gives_its_order_to_another_ship(world):
    sync_work_orders(world)
    order = f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, ''); INSERT INTO x_line VALUES (10, '{SHIP}', 7, 'new')"
    write_offline(world, (SHORE, MOVE), (SHIP, order))
    for table, key in (("x_order", 7), ("x_line", 10)):
        conflict = open_conflicts(world, table)[key]
        assert conflict["state"] == "AWAITING_MANUAL"
        world.resolve(conflict, "--take", "ship", "--set", f"vessel={OTHER_SHIP}")
        world.wait()
    assert_settled(world)
    assert column_by_id(world, OTHER_SHIP, "x_line", "note")[10] == "new"


def test_a_line_does_not_join_an_order_that_took_the_key_while_its_own_was_waiting(world):
    sync_work_orders(world)
    write_offline(world, (SHORE, MOVE), (SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship')"))
    world.sql(
        SHORE, f"INSERT INTO x_equipment VALUES (3, '{SHIP}', ''); INSERT INTO x_order VALUES (7, '{SHIP}', 3, 'shore')"
    )
    world.sql(SHIP, f"INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')")
    world.wait()
    world.resolve(open_conflicts(world, "x_order")[7], "--take", "shore")
    world.wait()
    assert world.sql(SHORE, "SELECT id FROM x_line WHERE work = 7") == []
    assert "did not keep" in open_conflicts(world, "x_line")[10]["summary"]


def test_a_line_does_not_join_an_order_that_takes_the_key_between_the_check_and_the_lines_insert(world):
    sync_work_orders(world)
    write_offline(world, (SHORE, MOVE), (SHIP, f"INSERT INTO x_order VALUES (7, '{SHIP}', 1, 'ship')"))
    order = f"INSERT INTO x_equipment VALUES (3, '{SHIP}', ''); INSERT INTO x_order VALUES (7, '{SHIP}', 3, 'shore')"
    with world.racing_write(SHORE, order, "INSERT ON x_line"):
        world.sql(SHIP, f"INSERT INTO x_line VALUES (10, '{SHIP}', 7, '')")
    assert (world.sql(SHORE, "SELECT id FROM x_line WHERE work = 7"), list(open_conflicts(world, "x_line"))) == (
        [],
        [10],
    )
