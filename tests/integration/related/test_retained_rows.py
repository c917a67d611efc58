"""Work on retained rows is never overlooked, and a row with the id alone arrives in every way that others do."""

import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE
from tests.integration.related.maintenance import assert_each_ship_has_its_own, ids, move, open_conflicts, start

TWO_WAY = BOTH | {"initial_load": "shore"}
UNLOGGED = "SET sql_log_bin = 0;"


@pytest.mark.long
def test_work_on_retained_rows_is_found_and_they_go_even_if_their_parent_returns(world):
    start(world, x_unit=TWO_WAY)
    world.sql(SHIP, f"{UNLOGGED} INSERT INTO x_step VALUES (4, 1, 'unseen')", user="root")
    world.sql(SHORE, move(1, OTHER_SHIP))
    world.wait()
    assert ids(world, SHIP, "x_job") == [1, 3]
    assert world.verify("--from", "ship", rule="x_step", status=1) == {"missing": ["4"]}
    assert world.verify("--from", "ship", rule="x_job") == {}

    world.sql(SHIP, "UPDATE x_unit SET name = 'old pump' WHERE id = 1")
    world.wait()
    world.resolve(open_conflicts(world)["x_unit", 1], "--take", "ship")
    world.wait()
    assert world.sql(OTHER_SHIP, "SELECT name FROM x_unit WHERE id = 1") == [("old pump",)]

    # The unit comes back without its job, which the ship still has under it.
    world.sql(SHORE, f"UPDATE x_job SET unit = 2 WHERE id = 1; {move(1, SHIP)}")
    world.wait()
    world.sql(SHIP, f"{UNLOGGED} DELETE FROM x_step WHERE id = 4", user="root")
    world.sql(SHORE, "UPDATE x_step SET note = 'painted' WHERE id = 3")
    assert_each_ship_has_its_own(world)

    # A job gets another ship's person: by a change that crosses an edit of its unit, and by a repair.
    with world.offline(SHIP):
        world.sql(SHIP, "UPDATE x_unit SET name = 'windlass' WHERE id = 3")
        world.sql(SHORE, "INSERT INTO x_job VALUES (5, 3, 2, 'lent')")
    world.sql(SHORE, f"{UNLOGGED} UPDATE x_job SET person = 2 WHERE id = 3", user="root")
    world.verify("--repair", "--from", "shore", rule="x_job")
    assert_each_ship_has_its_own(world)
    assert world.conflicts(rule="x_job") == []
