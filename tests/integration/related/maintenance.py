"""An application in which only equipment and people say whose they are. The other tables follow the equipment."""

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE

SHIPS = (SHIP, OTHER_SHIP)
TABLES = {
    "x_person": "id INT PRIMARY KEY, vessel VARCHAR(9), name VARCHAR(20)",
    "x_unit": "id INT PRIMARY KEY, vessel VARCHAR(9), name VARCHAR(20)",
    "x_job": "id INT PRIMARY KEY, unit INT, person INT, title VARCHAR(20),"
    " FOREIGN KEY (unit) REFERENCES x_unit (id), FOREIGN KEY (person) REFERENCES x_person (id)",
    "x_step": "id INT PRIMARY KEY, job INT, note VARCHAR(20),"
    " FOREIGN KEY (job) REFERENCES x_job (id) ON DELETE CASCADE",
    "x_photo": "id INT PRIMARY KEY, step INT, content LONGBLOB,"
    " FOREIGN KEY (step) REFERENCES x_step (id) ON DELETE CASCADE",
}
PARENTS = {"x_job": ("unit", "x_unit"), "x_step": ("job", "x_job"), "x_photo": ("step", "x_step")}
ROWS = f"""
INSERT INTO x_person VALUES (1, '{SHIP}', 'fitter'), (2, '{OTHER_SHIP}', 'oiler');
INSERT INTO x_unit VALUES (1, '{SHIP}', 'pump'), (2, '{OTHER_SHIP}', 'crane'), (3, '{SHIP}', 'winch');
INSERT INTO x_job VALUES (1, 1, 1, 'service'), (2, 2, 2, 'grease'), (3, 3, NULL, 'paint');
INSERT INTO x_step VALUES (1, 1, 'seal'), (2, 2, 'wire'), (3, 3, 'prime');
INSERT INTO x_photo VALUES (1, 1, 'worn'), (2, 2, 'rusty')"""


def move(unit, ship):
    return f"UPDATE x_unit SET vessel = '{ship}' WHERE id = {unit}"


def rules(world, **overrides):
    """Returns the rules: people and equipment go down, and the rest both ways. `overrides` are settings by table."""
    both = BOTH | {"conflict": "shore_wins", "allow_cascade": True, "initial_load": "shore"}
    down = {"direction": "down", "filter": {"vessel": "$node.id"}, "initial_load": None}
    settings = {"x_person": down, "x_unit": down}
    settings |= {table: both | {"follows": {"column": own, "rule": rule}} for table, (own, rule) in PARENTS.items()}
    return [
        world.rule(table, **{"nodes": list(SHIPS)} | settings[table] | overrides.get(table, {})) for table in TABLES
    ]


def create(world):
    for site in (SHORE, *SHIPS):
        world.sql(site, ";".join(f"CREATE TABLE {table} ({columns})" for table, columns in TABLES.items()))


def start(world, **overrides):
    """Creates the tables, loads ROWS from the shore, and returns what publishing the rules has printed."""
    create(world)
    world.sql(SHORE, ROWS)
    return world.publish(*rules(world, **overrides))


def ids(world, site, table):
    return [number for (number,) in world.sql(site, f"SELECT id FROM {table} ORDER BY id")]


def owned(table, ship):
    """Returns the SQL condition for a ship's rows, as a join would give them."""
    if table not in PARENTS:
        return f"vessel = '{ship}'"
    column, parent = PARENTS[table]
    return f"{column} IN (SELECT id FROM {parent} WHERE {owned(parent, ship)})"


def open_conflicts(world):
    """Returns the open conflicts, by table and key."""
    return {
        (table, int(conflict["key"])): conflict
        for table in TABLES
        for conflict in world.conflicts(rule=table)
        if not conflict["closed_at"]
    }


def assert_each_ship_has_its_own(world, tables=TABLES, rejected=()):
    """Waits for sync, and asserts that each ship has just its own rows, with no conflict and no other rejection."""
    world.wait()
    assert open_conflicts(world) == {}
    results = ((table, *result) for table in TABLES for result in world.results(rule=table))
    assert sorted((table, int(key)) for table, key, result in results if "REJECTED" in result) == sorted(rejected)
    for table in tables:
        for ship in SHIPS:
            own = world.sql(SHORE, f"SELECT * FROM {table} WHERE {owned(table, ship)} ORDER BY id")
            assert (table, ship, world.sql(ship, f"SELECT * FROM {table} ORDER BY id")) == (table, ship, own)
