"""With `follows`, a child goes wherever its parent goes: in changes, loads and verification, and in each direction."""

import pytest

from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE
from tests.integration.related.maintenance import (
    SHIPS,
    TABLES,
    assert_each_ship_has_its_own,
    create,
    ids,
    move,
    open_conflicts,
    rules,
    start,
)


def test_children_are_loaded_synced_verified_and_repaired_within_their_parents_scope(world):
    start(world)
    assert_each_ship_has_its_own(world)
    world.sql(SHIP, "INSERT INTO x_job VALUES (4, 3, 1, 'new'); INSERT INTO x_step VALUES (4, 4, 'new')")
    world.sql(OTHER_SHIP, "UPDATE x_photo SET content = 'clean'")
    world.sql(SHORE, "INSERT INTO x_photo VALUES (5, 3, 'plan'); INSERT INTO x_job VALUES (6, NULL, NULL, 'nobody')")
    # A child that changes parent takes its own children along.
    world.sql(SHORE, "UPDATE x_job SET unit = 2 WHERE id = 3")
    assert_each_ship_has_its_own(world)
    assert ids(world, OTHER_SHIP, "x_photo") == [2, 5]

    world.sql(SHIP, "SET sql_log_bin = 0; DELETE FROM x_photo; INSERT INTO x_photo VALUES (9, 4, 'stray')", user="root")
    assert world.verify(rule="x_photo", status=1) == {"missing": ["1"], "extra": ["9"]}
    world.verify("--repair", "--from", "shore", "--allow-deletes", rule="x_photo")
    assert world.verify("--repair", "--from", "ship", "--allow-deletes", rule="x_photo") == {}
    assert ids(world, SHORE, "x_photo") == [1, 2, 5]

    # The ship writes under another ship's parent, and to another ship's row.
    stolen = "INSERT INTO x_step VALUES (7, 2, 'mine'), (2, 1, 'mine'); UPDATE x_job SET unit = 2 WHERE id = 4"
    world.sql(SHIP, f"SET foreign_key_checks = 0; {stolen}")
    world.wait()
    assert world.sql(SHORE, "SELECT id, note FROM x_step WHERE id IN (2, 7)") == [(2, "wire")]
    reasons = [*world.rejections("x_step").items(), *world.rejections("x_job").items()]
    assert sorted((key, "outside what the rule" in reason) for key, reason in reasons) == [
        (key, True) for key in ("2", "4", "7")
    ]
    assert (ids(world, OTHER_SHIP, "x_step"), open_conflicts(world)) == ([2, 3], {})


def test_changes_and_moves_read_no_more_rows_in_large_tables_than_in_small_ones(world):
    start(world)

    def rows_read():
        status = "SHOW GLOBAL STATUS LIKE 'Innodb_rows_read'"
        return [int(world.sql(site, status)[0][1]) for site in (SHORE, SHIP)]

    def cost(key):
        before = rows_read()
        world.sql(SHIP, f"INSERT INTO x_photo VALUES ({key}, 1, ''); UPDATE x_step SET note = '{key}' WHERE id = 1")
        world.sql(SHORE, f"UPDATE x_photo SET content = '{key}' WHERE id = 1")
        world.wait()
        world.sql(SHORE, f"DELETE FROM x_photo WHERE id = {key}; {move(1, OTHER_SHIP)}; {move(1, SHIP)}")
        world.wait()
        return [after - earlier for after, earlier in zip(rows_read(), before, strict=True)]

    small = cost(8)
    numbers = "WITH RECURSIVE t (n) AS (SELECT 10 UNION ALL SELECT n + 1 FROM t WHERE n < 10009) SELECT"
    values = {"x_unit": f"'{SHIP}', ''", "x_job": "n, NULL, ''", "x_step": "n, ''", "x_photo": "n, ''"}
    filling = "".join(f"; INSERT INTO {table} {numbers} n, {row} FROM t" for table, row in values.items())
    for site in (SHORE, SHIP):
        world.sql(site, f"SET sql_log_bin = 0, cte_max_recursion_depth = 10001{filling}", user="root")
    # One scan of one table would read 10,000 rows.
    assert all(large < few + 2000 for large, few in zip(cost(9), small, strict=True))
    assert ids(world, OTHER_SHIP, "x_photo") == [2]


def test_a_childs_scope_is_that_of_its_commit_while_the_capture_lags(world):
    start(world)
    for ship in SHIPS:
        world.sql(ship, "CREATE TABLE x_seen (note VARCHAR(20))")
        for event in ("INSERT", "UPDATE"):
            world.sql(
                ship, f"CREATE TRIGGER x_{event} AFTER {event} ON x_step FOR EACH ROW INSERT x_seen SET note = NEW.note"
            )
    with world.without("shore/worker"):
        for statement in (
            "INSERT INTO x_step VALUES (10, 1, 'first only'); DELETE FROM x_step WHERE id = 10",
            "UPDATE x_step SET note = 'at the move' WHERE id = 1",
            move(1, OTHER_SHIP),
            "UPDATE x_step SET note = 'second only' WHERE id = 1; UPDATE x_step SET note = 'back' WHERE id = 1",
            move(1, SHIP),
            # The parents of these writes have gone by the time that intake reads them, some by a cascade.
            "UPDATE x_photo SET content = 'doomed' WHERE id = 2; UPDATE x_job SET unit = 1 WHERE id = 2",
            "DELETE FROM x_job WHERE id = 2; DELETE FROM x_unit WHERE id = 2",
            "DELETE FROM x_step WHERE id = 3; DELETE FROM x_job WHERE id = 3; DELETE FROM x_unit WHERE id = 3",
            f"INSERT INTO x_unit VALUES (3, '{OTHER_SHIP}', 'reused'); INSERT INTO x_job VALUES (3, 3, 2, 'reused')",
            # An import brings the children first.
            "SET foreign_key_checks = 0; INSERT INTO x_step VALUES (20, 20, 'import');"
            f"INSERT INTO x_job VALUES (20, 20, 2, ''); INSERT INTO x_unit VALUES (20, '{OTHER_SHIP}', '')",
        ):
            world.sql(SHORE, statement)
    assert_each_ship_has_its_own(world)
    seen = {ship: [note for (note,) in world.sql(ship, "SELECT note FROM x_seen")] for ship in SHIPS}
    assert seen == {
        SHIP: ["first only", "at the move", "back"],
        OTHER_SHIP: ["at the move", "second only", "back", "import"],
    }
    assert [load for table in TABLES for load in world.loads("--all", rule=table) if load["purpose"] != "load"] == []


def test_a_move_that_the_capture_cannot_place_is_caught_up(world):
    start(world)
    # A healing deletes rows by itself only if they are a minority of their table.
    for unit, ship in ((11, SHIP), (12, OTHER_SHIP)):
        world.sql(SHORE, f"INSERT x_unit VALUES ({unit}, '{ship}', ''); INSERT x_job VALUES ({unit}, {unit}, NULL, '')")
        world.sql(SHORE, f"INSERT x_step VALUES ({unit}, {unit}, ''); INSERT x_photo VALUES ({unit}, {unit}, '')")
    world.wait()
    with world.without("shore/worker"):
        world.sql(SHORE, f"UPDATE x_step SET note = 'before'; {move(1, OTHER_SHIP)}")
        world.sql(SHORE, "ALTER TABLE x_job ADD extra INT FIRST; ALTER TABLE x_job DROP extra")
        world.sql(SHORE, f"SET binlog_row_image = MINIMAL; {move(2, SHIP)}", user="root")
    assert_each_ship_has_its_own(world)


def test_a_parents_wider_filter_loads_its_descendants_and_a_parent_is_not_retired_alone(world):
    start(world, x_unit={"filter": {"vessel": "$node.id", "name": {"ne": "winch"}}})
    assert ids(world, SHIP, "x_step") == [1]
    (unit,) = (rule for rule in rules(world) if rule["name"] == "x_unit")
    world.publish(unit)
    assert_each_ship_has_its_own(world)
    assert "would not be running" in world.hawser("rules", "retire", "x_job", status=2)


def test_a_ship_sends_children_once_their_parent_passes_its_filter(world):
    """Each ship numbers from 1, the keys are text of either case, and the shore answers under the ship's parent."""
    order = "(no VARCHAR(9), state VARCHAR(9), {0} PRIMARY KEY ({1} no))"
    child = "(id INT, no VARCHAR(9), {0} PRIMARY KEY ({1} id), FOREIGN KEY ({1} no) REFERENCES x_order ({1} no))"
    for site in (SHORE, *SHIPS):
        parts = ("vessel VARCHAR(9),", "vessel,") if site == SHORE else ("", "")
        for table, columns in (("x_order", order), ("x_item", child), ("x_reply", child)):
            world.sql(site, f"CREATE TABLE {table} {columns.format(*parts)}")
    world.sql(SHIP, "INSERT x_order VALUES ('a', 'sent'), ('b', 'draft'); INSERT x_item VALUES (1, 'A'), (2, 'B')")
    vessel = {"shore": "vessel", "value": "$node.id"}
    common = {"nodes": list(SHIPS), "initial_load": None}
    children = common | {"columns": ["id", "no", vessel], "follows": {"columns": ["vessel", "no"], "rule": "x_order"}}
    world.publish(
        world.rule("x_order", columns=["no", "state", vessel], filter={"state": "sent"}, **common),
        world.rule("x_item", **children),
        world.rule("x_reply", direction="down", **children),
    )
    items = "SELECT vessel, id FROM x_item ORDER BY 1, 2"
    assert world.sql(SHORE, items) == [(SHIP, 1)]
    with world.without(f"{SHIP}/client"):
        world.sql(SHIP, "INSERT x_item VALUES (3, 'b'), (4, 'b'); DELETE FROM x_item WHERE id = 4")
        world.sql(SHIP, "UPDATE x_order SET state = IF(no = 'a', 'draft', 'sent'); INSERT x_item VALUES (5, 'a')")
    world.sql(OTHER_SHIP, "INSERT x_order VALUES ('b', 'sent'); INSERT x_item VALUES (2, 'b')")
    world.wait()
    world.sql(SHORE, f"INSERT x_reply VALUES (1, 'B', '{OTHER_SHIP}')")
    world.wait()
    assert world.sql(SHORE, items) == [(SHIP, 2), (SHIP, 3), (OTHER_SHIP, 2)]
    assert [key for key, _ in world.results(rule="x_item") if key.endswith(("4", "5"))] == []
    assert [ids(world, ship, "x_reply") for ship in SHIPS] == [[], [1]]
    world.sql(SHORE, f"INSERT x_item VALUES (9, 'b', '{SHIP}')")
    assert world.verify(rule="x_item", status=1) == {"extra": [f"{SHIP},9"]}


@pytest.mark.light
def test_a_follows_that_cannot_work_is_refused_in_the_dry_run(world):
    create(world)
    for overrides, complaint in (
        ({"x_step": {"follows": {"column": "job", "rule": "x_jobs"}}}, 'Did you mean "x_job"'),
        ({"x_step": {"follows": {"column": "note", "rule": "x_job"}}}, "has no such foreign key"),
        ({"x_step": {"follows": {"column": "job", "rule": "x_unit"}}}, "does not refer to its table"),
    ):
        output = world.hawser("rules", "apply", world.rule_file(*rules(world, **overrides)), "--dry-run", status=2)
        assert world.named(complaint) in output
        assert "rules.yaml:" in output
