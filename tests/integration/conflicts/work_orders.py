"""The set-up that the tests of related rows share: equipment has orders, an order has lines, and a line has photos."""

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE

TABLES = {
    "x_equipment": "id INT PRIMARY KEY, vessel VARCHAR(9), name VARCHAR(20)",
    "x_order": "id INT PRIMARY KEY, vessel VARCHAR(9), equipment INT, title VARCHAR(20),"
    " FOREIGN KEY (equipment) REFERENCES x_equipment (id)",
    "x_line": "id INT PRIMARY KEY, vessel VARCHAR(9), work INT, note VARCHAR(20),"
    " FOREIGN KEY (work) REFERENCES x_order (id) ON DELETE CASCADE",
    "x_photo": "id INT PRIMARY KEY, vessel VARCHAR(9), line INT, content BLOB,"
    " FOREIGN KEY (line) REFERENCES x_line (id) ON DELETE CASCADE",
}
ROWS = f"""
INSERT INTO x_equipment VALUES (1, '{SHIP}', 'pump'), (2, '{OTHER_SHIP}', 'crane');
INSERT INTO x_order VALUES (1, '{SHIP}', 1, 'service');
INSERT INTO x_line VALUES (1, '{SHIP}', 1, 'seal'), (2, '{SHIP}', 1, 'oil');
INSERT INTO x_photo VALUES (1, '{SHIP}', 2, 'old')"""
# Moves the first ship's equipment, with all the rows under it, to the other ship.
MOVE = "BEGIN;" + "".join(f"UPDATE {table} SET vessel = '{OTHER_SHIP}' WHERE id < 3;" for table in TABLES) + "COMMIT"
# Each site's name as `hawser conflicts resolve --take` spells it.
ENDS = {SHIP: "ship", SHORE: "shore"}


def sync_work_orders(world, conflict="manual", **overrides):
    """Creates the tables on all sites, publishes their rules, and syncs ROWS. Each ship gets only its own rows.

    Equipment only goes down, and the other tables go both ways. `overrides` replaces the settings of a table's rule.
    """
    for table, columns in TABLES.items():
        for site in (SHORE, SHIP, OTHER_SHIP):
            world.sql(site, f"CREATE TABLE {table} ({columns})")
    common = {"nodes": [SHIP, OTHER_SHIP], "filter": {"vessel": "$node.id"}}
    both = BOTH | {"conflict": conflict, "allow_cascade": True}
    settings = dict.fromkeys(TABLES, both) | {"x_equipment": {"direction": "down"}} | overrides
    world.publish(*(world.rule(table, **common, **settings[table]) for table in TABLES))
    world.sql(SHORE, ROWS)
    world.wait()


def open_conflicts(world, table):
    """Returns the table's open conflicts, by key."""
    return {int(conflict["key"]): conflict for conflict in world.conflicts(rule=table) if not conflict["closed_at"]}


def column_by_id(world, site, table, name):
    """Returns one column's value in each of the table's rows on the site, by the row's id."""
    return dict(world.sql(site, f"SELECT id, {name} FROM {table}"))


def assert_settled(world):
    """Waits for sync, and asserts that no conflict is open, nothing was rejected, and each ship has its own rows."""
    world.wait()
    for table in TABLES:
        assert open_conflicts(world, table) == {}
        assert [result for _, result in world.results(rule=table) if "REJECTED" in result] == []
        for ship in (SHIP, OTHER_SHIP):
            own = world.sql(SHORE, f"SELECT * FROM {table} WHERE vessel = %s", [ship])
            assert world.sql(ship, f"SELECT * FROM {table}") == own
