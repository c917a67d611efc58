"""A cascading delete never destroys an edit that the deleting end had not seen."""

import pytest

from tests.integration.conflicts.test_merging import apart
from tests.integration.conflicts.work_orders import ENDS, TABLES, assert_settled, column, start, waiting
from tests.integration.harness.world import SHIP, SHORE, eventually


@pytest.mark.parametrize(("deleter", "editor"), [(SHORE, SHIP), (SHIP, SHORE)])
def test_a_delete_does_not_cascade_into_an_edit_that_its_origin_had_not_seen(world, deleter, editor):
    start(world)
    apart(world, (deleter, "DELETE FROM x_order"), (editor, "UPDATE x_photo SET content = 'new'"))
    assert column(world, editor, "x_photo", "content") == {1: b"new"}
    order, photo = waiting(world, "x_order")[1], waiting(world, "x_photo")[1]
    assert (order["state"], "would cascade" in order["summary"]) == ("AWAITING_MANUAL", True)
    assert world.named("in: x_line, x_photo.") in world.hawser("conflicts", "show", order["id"])

    # The lines that nobody edited come back with their order.
    world.resolve(order, "--take", ENDS[editor])
    world.wait()
    world.resolve(photo, "--take", ENDS[editor])
    assert_settled(world)
    assert (column(world, deleter, "x_photo", "content"), len(world.dump(deleter, "x_line"))) == ({1: b"new"}, 2)


def test_the_lines_come_back_with_their_order_although_its_first_verdict_expires_on_the_ship(world):
    start(world)
    apart(world, (SHORE, "DELETE FROM x_order"), (SHIP, "UPDATE x_order SET title = 'first'"))
    with world.offline():
        world.resolve(waiting(world, "x_order")[1], "--take", "ship")
        eventually(lambda: world.sql(SHORE, "SELECT id FROM x_order"))
        world.sql(SHIP, "UPDATE x_order SET title = 'second'")
    world.wait()
    world.resolve(waiting(world, "x_order")[1], "--take", "ship")
    assert_settled(world)
    assert column(world, SHORE, "x_line", "note") == {1: "seal", 2: "oil"}


@pytest.mark.parametrize("deleter", ENDS)
def test_the_lines_that_an_import_has_dropped_are_conflicts_if_the_other_end_had_edited_their_order(world, deleter):
    start(world)
    (editor,) = set(ENDS) - {deleter}
    again = (
        f"DELETE FROM x_order; INSERT INTO x_order VALUES (1, '{SHIP}', 1, 'imported');"
        f" INSERT INTO x_line VALUES (2, '{SHIP}', 1, 'oil'); INSERT INTO x_photo VALUES (1, '{SHIP}', 2, 'old')"
    )
    apart(world, (deleter, again), (editor, "UPDATE x_order SET title = 'edited'"))
    world.resolve(waiting(world, "x_order")[1], "--take", ENDS[deleter])
    world.wait()
    world.resolve(eventually(lambda: waiting(world, "x_line").get(1)), "--take", ENDS[deleter])
    assert_settled(world)
    assert column(world, editor, "x_line", "note") == {2: "oil"}


def test_a_line_that_both_ends_edited_and_then_deleted_with_its_order_can_be_decided(world):
    start(world)
    apart(world, *((site, f"UPDATE x_line SET note = '{site}' WHERE id = 1") for site in ENDS))
    apart(world, *((site, "DELETE FROM x_order") for site in ENDS))
    line = waiting(world, "x_line")[1]
    assert world.json("conflicts", "show", line["id"])["shore"]["row"] is None
    world.resolve(line, "--take", "shore")
    assert_settled(world)


def test_a_person_can_let_the_delete_stand(world):
    start(world)
    apart(world, (SHORE, "DELETE FROM x_order"), (SHIP, "UPDATE x_line SET note = 'new' WHERE id = 1"))
    for table in ("x_order", "x_line"):
        world.resolve(waiting(world, table)[1], "--take", "shore")
        world.wait()
    assert_settled(world)
    assert world.dump(SHIP, "x_line") == []


@pytest.mark.parametrize(("deleter", "editor"), [(SHORE, SHIP), (SHIP, SHORE)])
def test_a_delete_cascades_freely_into_the_edits_that_its_origin_had_seen(world, deleter, editor):
    """The link goes down at once, so the editor may not have heard that its edit was seen."""
    start(world)
    world.sql(editor, "UPDATE x_photo SET content = 'new'")
    eventually(lambda: column(world, deleter, "x_photo", "content") == {1: b"new"})
    apart(world, (deleter, "DELETE FROM x_order"))
    assert_settled(world)
    assert [world.conflicts(rule=table) for table in TABLES] == [[]] * len(TABLES)


def test_a_row_that_only_goes_up_is_held_if_the_shore_has_deleted_its_parent(world):
    start(world, x_photo={"direction": "up"})
    apart(
        world, (SHORE, "DELETE FROM x_line WHERE id = 1"), (SHIP, f"INSERT INTO x_photo VALUES (5, '{SHIP}', 1, 'j')")
    )
    assert world.json("conflicts", "show", world.conflicts(rule="x_photo")[0]["id"])["ship"]["row"]["content"] == "0x6A"
