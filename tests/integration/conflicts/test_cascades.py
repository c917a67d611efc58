"""A cascading delete never destroys an edit that the deleting end had not seen."""

import pytest

from tests.integration.conflicts.test_merging import write_offline
from tests.integration.conflicts.work_orders import (
    ENDS,
    TABLES,
    assert_settled,
    column_by_id,
    open_conflicts,
    sync_work_orders,
)
from tests.integration.harness.world import SHIP, SHORE, eventually


@pytest.mark.parametrize(("deleter", "editor"), [(SHORE, SHIP), (SHIP, SHORE)])
def test_a_delete_does_not_cascade_into_an_edit_that_its_origin_had_not_seen(world, deleter, editor):
    sync_work_orders(world)
    write_offline(world, (deleter, "DELETE FROM x_order"), (editor, "UPDATE x_photo SET content = 'new'"))
    assert column_by_id(world, editor, "x_photo", "content") == {1: b"new"}
    order, photo = open_conflicts(world, "x_order")[1], open_conflicts(world, "x_photo")[1]
    assert (order["state"], "would cascade" in order["summary"]) == ("AWAITING_MANUAL", True)
    assert world.named("in: x_line, x_photo.") in world.hawser("conflicts", "show", order["id"])

    # The lines that nobody edited come back with their order.
    world.resolve(order, "--take", ENDS[editor])
    world.wait()
    world.resolve(photo, "--take", ENDS[editor])
    assert_settled(world)
    assert (column_by_id(world, deleter, "x_photo", "content"), len(world.dump(deleter, "x_line"))) == ({1: b"new"}, 2)


def test_deleted_lines_are_restored_with_their_order_although_its_first_verdict_expires_on_the_ship(world):
    sync_work_orders(world)
    write_offline(world, (SHORE, "DELETE FROM x_order"), (SHIP, "UPDATE x_order SET title = 'first'"))
    with world.offline():
        world.resolve(open_conflicts(world, "x_order")[1], "--take", "ship")
        eventually(lambda: world.sql(SHORE, "SELECT id FROM x_order"))
        world.sql(SHIP, "UPDATE x_order SET title = 'second'")
    world.wait()
    world.resolve(open_conflicts(world, "x_order")[1], "--take", "ship")
    assert_settled(world)
    assert column_by_id(world, SHORE, "x_line", "note") == {1: "seal", 2: "oil"}


@pytest.mark.parametrize("deleter", ENDS)
def test_the_lines_that_an_import_has_dropped_are_conflicts_if_the_other_end_had_edited_their_order(world, deleter):
    sync_work_orders(world)
    (editor,) = set(ENDS) - {deleter}
    again = (
        f"DELETE FROM x_order; INSERT INTO x_order VALUES (1, '{SHIP}', 1, 'imported');"
        f" INSERT INTO x_line VALUES (2, '{SHIP}', 1, 'oil'); INSERT INTO x_photo VALUES (1, '{SHIP}', 2, 'old')"
    )
    write_offline(world, (deleter, again), (editor, "UPDATE x_order SET title = 'edited'"))
    world.resolve(open_conflicts(world, "x_order")[1], "--take", ENDS[deleter])
    world.wait()
    world.resolve(eventually(lambda: open_conflicts(world, "x_line").get(1)), "--take", ENDS[deleter])
    assert_settled(world)
    assert column_by_id(world, editor, "x_line", "note") == {2: "oil"}


def test_a_line_that_both_ends_edited_and_then_deleted_with_its_order_can_be_decided(world):
    sync_work_orders(world)
    write_offline(world, *((site, f"UPDATE x_line SET note = '{site}' WHERE id = 1") for site in ENDS))
    write_offline(world, *((site, "DELETE FROM x_order") for site in ENDS))
    line = open_conflicts(world, "x_line")[1]
    assert world.json("conflicts", "show", line["id"])["shore"]["row"] is None
    world.resolve(line, "--take", "shore")
    assert_settled(world)


def test_a_person_can_let_a_cascading_delete_stand(world):
    sync_work_orders(world)
    write_offline(world, (SHORE, "DELETE FROM x_order"), (SHIP, "UPDATE x_line SET note = 'new' WHERE id = 1"))
    for table in ("x_order", "x_line"):
        world.resolve(open_conflicts(world, table)[1], "--take", "shore")
        world.wait()
    assert_settled(world)
    assert world.dump(SHIP, "x_line") == []


@pytest.mark.parametrize(("deleter", "editor"), [(SHORE, SHIP), (SHIP, SHORE)])
def test_a_delete_cascades_freely_into_the_edits_that_its_origin_had_seen(world, deleter, editor):
    """The link goes down at once, so the editor may not know yet that its edit was seen."""
    sync_work_orders(world)
    world.sql(editor, "UPDATE x_photo SET content = 'new'")
    eventually(lambda: column_by_id(world, deleter, "x_photo", "content") == {1: b"new"})
    write_offline(world, (deleter, "DELETE FROM x_order"))
    assert_settled(world)
    assert [world.conflicts(rule=table) for table in TABLES] == [[]] * len(TABLES)


def test_a_row_that_only_goes_up_is_a_conflict_if_the_shore_has_deleted_its_parent(world):
    sync_work_orders(world, x_photo={"direction": "up"})
    write_offline(
        world, (SHORE, "DELETE FROM x_line WHERE id = 1"), (SHIP, f"INSERT INTO x_photo VALUES (5, '{SHIP}', 1, 'j')")
    )
    assert world.json("conflicts", "show", world.conflicts(rule="x_photo")[0]["id"])["ship"]["row"]["content"] == "0x6A"
