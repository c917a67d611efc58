"""One UPDATE moves a parent to another ship with all below it, and no row that is referred to gets in the way."""

import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually
from tests.integration.related.maintenance import (
    ROWS,
    SHIPS,
    TABLES,
    assert_each_ship_has_its_own,
    ids,
    move,
    open_conflicts,
    rules,
    start,
)

BELOW_PEOPLE = [table for table in TABLES if table != "x_person"]


def test_one_update_moves_equipment_with_its_descendants_while_either_ship_is_offline(world):
    published = start(world, x_photo={"priority": "high"}, x_unit={"priority": "low"})
    assert "references: {person: id_only}" in published
    with world.offline(SHIP):
        world.sql(SHORE, move(1, OTHER_SHIP))
        eventually(lambda: ids(world, OTHER_SHIP, "x_photo") == [1, 2])
        world.sql(OTHER_SHIP, "UPDATE x_job SET title = 'taken over' WHERE id = 1")
    assert_each_ship_has_its_own(world)
    # The job's assignee has stayed behind, and the job has arrived with the id alone.
    assert world.sql(SHORE, "SELECT person, title FROM x_job WHERE id = 1") == [(1, "taken over")]
    with world.offline(SHIP):
        world.sql(SHORE, f"{move(1, SHIP)}; {move(2, SHIP)}; {move(3, OTHER_SHIP)}; {move(1, OTHER_SHIP)}")
        world.sql(SHORE, "UPDATE x_step SET note = 'later'")
    assert_each_ship_has_its_own(world)
    assert [world.verify(rule=table, node=ship) for table in ("x_job", "x_photo") for ship in SHIPS] == [{}] * 4


def test_work_on_moved_equipment_becomes_conflicts_and_the_ship_lets_go_after_the_verdicts(world):
    start(world)
    with world.offline(SHIP):
        world.sql(SHORE, f"{move(1, OTHER_SHIP)}; UPDATE x_job SET title = 'private' WHERE id = 1")
        world.sql(SHIP, "UPDATE x_step SET note = 'fitted' WHERE id = 1; INSERT INTO x_photo VALUES (3, 1, 'after')")
        world.sql(SHIP, "INSERT INTO x_job VALUES (4, 1, 1, 'leak'); INSERT INTO x_step VALUES (4, 4, 'gasket')")
    world.wait()
    conflicts = open_conflicts(world)
    assert sorted(conflicts) == [("x_job", 4), ("x_photo", 3), ("x_step", 1), ("x_step", 4)]
    assert world.sql(SHIP, "SELECT vessel FROM x_unit WHERE id = 1") == [(OTHER_SHIP,)]
    assert world.sql(SHIP, "SELECT title FROM x_job WHERE id = 1") == [("service",)]
    # The crew can still see the retained job, and goes on working.
    world.sql(SHIP, "UPDATE x_job SET person = NULL WHERE id = 1; INSERT INTO x_step VALUES (5, 1, 'later')")
    world.wait()
    world.resolve(open_conflicts(world)["x_job", 1], "--take", "shore", "--set", "person=NULL")
    world.wait()
    assert world.sql(SHORE, "SELECT person, title FROM x_job WHERE id = 1") == [(None, "private")]
    world.resolve(conflicts["x_step", 1], "--take", "merged")
    for row in (("x_photo", 3), ("x_job", 4), ("x_step", 4), ("x_step", 5)):
        world.wait()
        world.resolve(open_conflicts(world)[row], "--take", "ship")
    assert_each_ship_has_its_own(world)
    steps = dict(world.sql(OTHER_SHIP, "SELECT id, note FROM x_step"))
    assert steps == {1: "fitted", 2: "wire", 4: "gasket", 5: "later"}
    assert ids(world, OTHER_SHIP, "x_photo") == [1, 2, 3]


@pytest.mark.parametrize("people", [{}, pytest.param(BOTH | {"initial_load": "shore"}, marks=pytest.mark.long)])
def test_a_person_who_moves_on_stays_while_a_job_refers_to_them(world, people):
    start(world, x_person=people)

    def person(site):
        world.wait()
        return world.sql(site, "SELECT vessel, name FROM x_person WHERE id = 1")

    with world.offline(SHIP):
        world.sql(SHORE, f"UPDATE x_person SET vessel = '{OTHER_SHIP}' WHERE id = 1")
        world.sql(SHORE, "UPDATE x_person SET name = 'promoted' WHERE id = 1")
        world.sql(SHIP, "UPDATE x_job SET person = 1 WHERE id = 3")
    assert (person(SHIP), person(OTHER_SHIP)) == ([(OTHER_SHIP, "fitter")], [(OTHER_SHIP, "promoted")])
    assert_each_ship_has_its_own(world, BELOW_PEOPLE)
    assert "stays there while other rows refer to it" in world.hawser("where", "x_person", "1")
    assert world.verify(rule="x_person") == {}

    world.sql(SHORE, f"UPDATE x_person SET vessel = '{SHIP}' WHERE id = 1")
    assert (person(SHIP), person(OTHER_SHIP)) == ([(SHIP, "promoted")], [])
    # Back in the scope, the row is compared like any other.
    unlogged = "SET sql_log_bin = 0, foreign_key_checks = 0; UPDATE x_person SET id ="
    world.sql(SHORE, f"{unlogged} 9 WHERE id = 1", user="root")
    assert world.verify(rule="x_person", status=1) == {"missing": ["9"], "extra": ["1"]}
    world.sql(SHORE, f"{unlogged} 1 WHERE id = 9", user="root")
    assert world.verify(rule="x_person") == {}
    world.sql(SHORE, "UPDATE x_person SET vessel = NULL WHERE id = 1; UPDATE x_job SET person = NULL WHERE id = 1")
    assert person(SHIP) == [(None, "promoted")]
    world.sql(SHORE, "DELETE FROM x_job WHERE id = 3")
    assert_each_ship_has_its_own(world)


@pytest.mark.parametrize("action", ["SET NULL", pytest.param("CASCADE", marks=pytest.mark.thorough)])
def test_deleting_a_person_reaches_the_jobs_on_ships_that_do_not_get_the_delete(world, action):
    for site in (SHORE, *SHIPS):
        tables = ";".join(f"CREATE TABLE {table} ({columns})" for table, columns in TABLES.items())
        world.sql(site, tables.replace("x_person (id)", f"x_person (id) ON DELETE {action}"))
    world.sql(SHORE, ROWS)
    world.sql(SHORE, "INSERT INTO x_job (id, unit) VALUES (4, 2), (5, 2), (6, 3), (7, 3)")
    world.sql(SHORE, "INSERT INTO x_step (id, job) VALUES (4, 4), (5, 5), (6, 6), (7, 7)")
    world.sql(SHORE, "INSERT INTO x_photo (id, step) VALUES (4, 4), (5, 5), (6, 6), (7, 7)")
    world.publish(*rules(world))
    # The second ship retains person 2, and will get job 1 with the id alone when its person is already gone.
    world.sql(SHORE, f"UPDATE x_person SET vessel = '{SHIP}' WHERE id = 2")
    world.wait()
    with world.offline(OTHER_SHIP):
        world.sql(SHORE, move(1, OTHER_SHIP))
        eventually(lambda: ids(world, SHIP, "x_unit") == [3])
        world.sql(SHORE, "DELETE FROM x_person WHERE id = 1")
    eventually(lambda: ids(world, OTHER_SHIP, "x_unit") == [1, 2])
    world.wait()
    eventually(lambda: world.sql(OTHER_SHIP, "SELECT person FROM x_job WHERE person") == [(2,)])
    world.sql(SHORE, "DELETE FROM x_person WHERE id = 2")
    eventually(lambda: world.sql(OTHER_SHIP, "SELECT person FROM x_job WHERE person") == [])
    assert_each_ship_has_its_own(world)


def test_the_policy_refuse_keeps_a_job_from_a_ship_that_lacks_its_assignee(world):
    assert "id_only" not in start(world, x_job={"references": {"person": "refuse"}})
    world.sql(SHORE, "INSERT INTO x_job VALUES (4, 2, 1, 'lent')")
    world.wait()
    assert ids(world, OTHER_SHIP, "x_job") == [2]
    assert "x_person" in world.hawser("conflicts", "show", open_conflicts(world)["x_job", 4]["id"]).replace(
        world.prefix, "x_"
    )


@pytest.mark.long
def test_a_move_of_more_than_one_step_survives_a_kill_and_takes_effect_once(world):
    start(world)
    world.fill("x_step", "n + 10, 1, ''", 11_000, SHORE)
    world.fill("x_photo", "n + 10, n + 10, REPEAT(MD5(n), 20000)", 30, SHORE)
    world.wait()
    world.sql(SHORE, f"{move(1, OTHER_SHIP)}; UPDATE x_step SET note = 'later' WHERE id IN (10, 11009)")
    eventually(
        lambda: (
            world.inside.postgres("SELECT cursor->>'unfinished_move' FROM shore")[0][0]
            or len(ids(world, OTHER_SHIP, "x_job")) > 1
        )
    )
    world.fleet.kill("shore/worker")
    world.fleet.start("shore/worker")
    world.wait()
    counts = "SELECT COUNT(*), SUM(note = 'later'), (SELECT SUM(LENGTH(content)) FROM x_photo) FROM x_step"
    assert [world.sql(ship, counts) for ship in SHIPS] == [[(1, 0, None)], [(11_002, 2, 30 * 640_000 + 9)]]
    flow = world.flow("x_step", OTHER_SHIP, "down")
    assert (flow["applied"], flow["conflicted"], flow["rejected"]) == (11_003, 0, 0)
