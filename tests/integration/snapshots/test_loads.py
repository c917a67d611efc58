"""Rows that existed before a rule arrive by its initial load, while the application keeps writing."""

from itertools import count
from random import Random

import pytest

from tests.integration.capture.test_values import LAX
from tests.integration.harness.columns import FAMILIES, KEYS
from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, both_ways, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, n INT NOT NULL, note VARCHAR(200))"
# Values for `World.fill`. The keys are even, which leaves room for inserts between them.
ROW = "n * 2, 0, CONCAT(SHA2(n, 256), MD5(n))"
LOAD = {"initial_load": None}


def churn(rows, seed=1):
    """Yields random statements without end: inserts between the rows of ROW, updates, deletes, and changes of key."""
    random = Random(seed)
    for at in count():
        one, other = random.randrange(2 * rows), random.randrange(2 * rows)
        yield random.choice(
            [
                f"INSERT INTO x_t VALUES ({one}, {at}, 'new')",
                f"UPDATE x_t SET n = n + 1 WHERE id BETWEEN {one} AND {one + 10}",
                f"DELETE FROM x_t WHERE id = {one}",
                f"UPDATE x_t SET id = {other} WHERE id = {one}",
            ]
        )


def start_slow_load(world, rows, *others, **settings):
    """Publishes a rule over a slow link, and returns its load once some rows have been written."""
    world.create(TABLE)
    world.fill("x_t", ROW, rows)
    world.fleet.link(SHIP, rate=200 << 10)
    world.hawser("rules", "apply", world.rule_file(world.rule(**LOAD | settings), *others), "--publish")
    return eventually(lambda: next((load for load in world.loads() if load["rows_written"]), None))


@both_ways
def test_a_load_under_writes_has_no_gap_and_no_conflict(world):
    world.create(TABLE)
    world.fill("x_t", ROW, 30_000)
    with world.writing(world.source, churn(30_000)) as written:
        output = world.publish(world.rule(**LOAD))
    assert (written() > 20, "Loaded " in output, world.flow()["state"]) == (True, True, "active")
    world.assert_equal()
    (load,) = world.loads()
    assert (load["state"], load["unmended"], load["rows_written"] > 25_000) == ("done", 0, True)


@pytest.mark.long
@both_ways
@pytest.mark.thorough("down")
def test_a_load_shows_its_progress_pauses_and_lets_other_rules_flow(world):
    world.create(TABLE.replace("x_t", "x_other"))
    load = start_slow_load(world, 40_000, world.rule("x_other"))
    flow = world.flow()
    assert (flow["state"], flow["load"]["id"], flow["load"]["rows_total"]) == ("initializing", load["id"], 40_000)
    assert (flow["start_position"], ":" in flow["start_position"]) == (load["start_position"], True)
    assert min(load["rows_per_second"], load["seconds_left"]) > 0
    assert "of about 40,000 rows" in world.hawser("status", "--node", SHIP)

    world.write("INSERT INTO x_other VALUES (1, 1, 'meanwhile')")
    eventually(lambda: world.read("SELECT * FROM x_other"))
    world.hawser("loads", "pause", "x_t")
    world.fleet.link(SHIP, rate=None)
    # The first wait lets the chunks that were under way arrive.
    world.wait()
    eventually(
        lambda: not world.inside.postgres("SELECT FROM asks WHERE snapshot = $1 AND number IS NOT NULL", load["id"])
    )
    paused_at = world.read("SELECT COUNT(*) FROM x_t")
    world.write("UPDATE x_t SET n = 7 WHERE id = 0")
    world.wait()
    assert (world.flow()["state"], world.read("SELECT COUNT(*) FROM x_t")) == ("paused", paused_at)
    assert (paused_at[0][0] < 40_000, world.read("SELECT n FROM x_t WHERE id = 0")) == (True, [(7,)])
    assert "Paused at" in world.publish(world.rule(**LOAD), status=1)

    world.hawser("loads", "resume", load["id"])
    assert "no paused load" in world.hawser("loads", "resume", load["id"], status=2)
    world.assert_equal()
    assert world.audit()[-3:] == [("admin", "load.pause"), ("admin", "rule.publish"), ("admin", "load.resume")]


@pytest.mark.long
@both_ways
@pytest.mark.thorough("down")
def test_after_kills_and_outages_a_load_resumes_at_its_last_chunk(world):
    start_slow_load(world, 60_000)
    done = 0
    with world.writing(world.source, churn(60_000)):
        for name in (f"{SHIP}/client", "shore/worker", f"{world.source}/capture", "shore/postgres", None):
            world.fleet.kill(name) if name else world.fleet.link(SHIP, up=False)
            world.fleet.start(name) if name else world.fleet.link(SHIP, up=True)
            (load,) = eventually(lambda: world.json("loads", "list", "--rule", "x_t", status=None))
            assert (load["state"], load["rows_done"] >= done) == ("running", True)
            done = eventually(lambda: (now := world.loads()[0]["rows_done"]) > load["rows_done"] and now)  # noqa: B023
            world.fleet.link(SHIP, rate=(60 << 10) if name else None)
    world.assert_equal()
    (load,) = world.loads()
    assert (load["state"], load["rows_done"] < 62_000) == ("done", True)


@both_ways
def test_every_type_is_loaded_exactly_and_then_compares_equal(world):
    tables = {f"x_t{at}": kinds for at, kinds in enumerate(FAMILIES.values())}
    for table, kinds in tables.items():
        columns = ", ".join(f"c{at} {kind}" for at, kind in enumerate(kinds))
        world.create(f"CREATE TABLE {table} (id INT PRIMARY KEY, {columns})")
        cells = [[*values, "NULL"] for values in kinds.values()]
        for row in range(max(map(len, cells))):
            values = ", ".join(f"c{at} = {values[row % len(values)]}" for at, values in enumerate(cells))
            world.write(f"{LAX} INSERT {table} SET id = {row}, {values}")
    world.publish(*(world.rule(table, **LOAD) for table in tables))
    world.assert_equal(*tables)
    for table in tables:
        (load,) = world.loads(rule=table)
        assert load["rows_written"] == len(world.dump(world.target, table)) > 1
        assert world.verify(rule=table) == {}
        # A change's baseline must match the row that was loaded.
        world.write(f"DELETE FROM {table}")
    world.assert_equal(*tables)


@pytest.mark.long
@both_ways
@pytest.mark.thorough("down")
def test_keys_of_every_type_are_paged(world):
    """Each table has more rows than a block, so that a key of each type is the end of a range."""
    tables = {f"x_t{at}": kind for at, kind in enumerate(KEYS)}
    for table, kind in tables.items():
        world.create(f"CREATE TABLE {table} (n INT, part INT, k {kind}, PRIMARY KEY (k, part))")
        for value in KEYS[kind]:
            numbers = "WITH RECURSIVE s (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM s WHERE n < 699)"
            world.write(f"{LAX} INSERT INTO {table} {numbers} SELECT 0, n, {value} FROM s")
    world.publish(*(world.rule(table, **LOAD) for table in tables))
    world.assert_equal(*tables)
    for table in tables:
        world.read(f"UPDATE {table} SET n = 1 WHERE part = 350")
    report = world.json("verify", "--node", SHIP, "--repair", "--from", "ship" if world.source == SHIP else "shore")
    assert (report["missing"], report["extra"], report["different"]) == (0, 0, 3 * len(tables))
    world.assert_equal(*tables)


def test_a_load_respects_filters_and_mappings_and_each_ship_gets_its_own_rows(world):
    on_ship = "CREATE TABLE x_t (id INT PRIMARY KEY, state CHAR(1), title VARCHAR(20), private TEXT)"
    world.create(on_ship, "CREATE TABLE x_t (vessel VARCHAR(9), id INT, status VARCHAR(9), PRIMARY KEY (vessel, id))")
    world.sql(OTHER_SHIP, on_ship)
    for ship in (SHIP, OTHER_SHIP):
        world.fill("x_t", "n, ELT(1 + n % 3, 'o', 'd', 'x'), IF(n % 2, 'odd', NULL), 'secret'", 3000, ship)
    state = {"ship": "state", "shore": "status", "transform": {"map": {"o": "open", "d": "done"}}}
    columns = ["id", {"shore": "vessel", "value": "$node.id"}, state]
    where = {"state": {"in": ["o", "d"]}, "title": {"is_null": False}}
    world.publish(world.rule(nodes=[SHIP, OTHER_SHIP], columns=columns, filter=where, **LOAD))
    assert world.read("SELECT vessel, status, COUNT(*), MIN(id) FROM x_t GROUP BY 1, 2 ORDER BY 1, 2") == [
        (ship, status, 500, first) for ship in (SHIP, OTHER_SHIP) for status, first in (("done", 1), ("open", 3))
    ]
    assert [world.verify(node=ship) for ship in (SHIP, OTHER_SHIP)] == [{}, {}]

    world.set_direction("down")
    for site in (SHORE, SHIP, OTHER_SHIP):
        world.sql(site, "CREATE TABLE x_down (id INT PRIMARY KEY, vessel VARCHAR(9))")
    world.fill("x_down", "n, CONCAT('ship-', n % 3)", 3000)
    world.publish(world.rule("x_down", nodes=[SHIP, OTHER_SHIP], filter={"vessel": "$node.id"}, **LOAD))
    for ship in (SHIP, OTHER_SHIP):
        assert world.sql(ship, "SELECT vessel, COUNT(*) FROM x_down GROUP BY 1") == [(ship, 1000)]


@both_ways
def test_the_targets_capture_skips_the_rows_that_a_load_writes(world):
    world.create(TABLE)
    world.fill("x_t", ROW, 5000)
    world.wait()
    _, before = world.inside.queue_bounds(world.target)
    world.publish(world.rule(**LOAD))
    world.assert_equal()
    assert world.inside.queue_bounds(world.target)[1] - before < 1000


def test_rows_loaded_from_one_ship_and_those_of_their_triggers_reach_another(world):
    for table in ("x_t", "x_logged", "x_log"):
        for site in (SHIP, SHORE, OTHER_SHIP):
            world.sql(site, TABLE.replace("x_t", table))
    world.read("CREATE TRIGGER x_on AFTER INSERT ON x_logged FOR EACH ROW INSERT INTO x_log VALUES (NEW.id, 0, '')")
    world.write("INSERT INTO x_t VALUES (1, 1, ''); INSERT INTO x_logged VALUES (2, 2, '')")
    down = {"direction": "down", "nodes": [OTHER_SHIP]}
    world.publish(world.rule(name="x_onward", **down), world.rule("x_log", **down))
    world.publish(world.rule(**LOAD), world.rule("x_logged", **LOAD))
    world.wait()
    assert world.sql(OTHER_SHIP, "SELECT id FROM x_t UNION ALL SELECT id FROM x_log") == [(1,), (2,)]


FAMILY = """
CREATE TABLE x_team (id INT PRIMARY KEY, lead_id INT);
CREATE TABLE x_crew (id INT PRIMARY KEY, team_id INT NOT NULL, boss_id INT,
  FOREIGN KEY (team_id) REFERENCES x_team (id), FOREIGN KEY (boss_id) REFERENCES x_crew (id));
ALTER TABLE x_team ADD FOREIGN KEY (lead_id) REFERENCES x_crew (id);
CREATE TABLE x_duty (id INT PRIMARY KEY, crew_id INT NOT NULL,
  FOREIGN KEY (crew_id) REFERENCES x_crew (id) ON DELETE CASCADE)
"""


@both_ways
def test_parents_go_first_and_cycles_and_self_references_load(world):
    world.create(FAMILY)
    world.fill("x_team", "n, NULL", 10)
    world.fill("x_crew", "n, n % 10, NULL", 6000)
    world.fill("x_duty", "n, 5999 - n", 6000)
    world.write("UPDATE x_team SET lead_id = 5000 + id; UPDATE x_crew SET boss_id = 5999 - id % 7")
    tables = ("x_duty", "x_crew", "x_team")
    with world.writing(world.source, (f"INSERT INTO x_duty VALUES ({6000 + at}, {5999 - at % 99})" for at in count())):
        world.publish(*(world.rule(table, **LOAD) for table in tables))
    world.assert_equal(*tables)
    assert {world.flow(table)["state"] for table in tables} == {"active"}
    # With checks on, a child that came before its parent would have been refused, and then repaired.
    assert world.loads(rule="x_duty")[0]["missing"] == 0


def test_a_load_that_leaves_an_orphan_fails_until_that_is_cured(world):
    ddl = "CREATE TABLE x_t (id INT PRIMARY KEY, up_id INT, shown BOOL, FOREIGN KEY (up_id) REFERENCES x_t (id))"
    world.create(ddl)
    world.write("INSERT INTO x_t VALUES (2, NULL, FALSE), (1, 2, TRUE)")
    assert "1 row whose foreign key has no parent" in world.publish(world.rule(filter={"shown": 1}, **LOAD), status=1)
    assert world.flow()["state"] in ("blocked", "initializing")
    outcome = world.json("wait", status=1)
    assert (outcome["done"], outcome["outstanding"], list(outcome["failed"])) == (False, {}, [SHIP])
    assert "1 row whose foreign key has no parent" in outcome["failed"][SHIP]
    assert world.named('"x_t_ibfk_1" of fleet.x_t (up_id) finds no row') in outcome["failed"][SHIP]
    assert "Its row has the key 1, and up_id = 2" in world.loads()[0]["summary"]
    world.hawser("wait", "--node", OTHER_SHIP)
    world.write("UPDATE x_t SET shown = TRUE")
    eventually(lambda: world.count() == 2)
    world.hawser("loads", "retry", "--rule", "x_t")
    eventually(lambda: world.flow()["state"] == "active")
    world.assert_equal()


@pytest.mark.long
def test_a_ship_seeded_from_a_dump_costs_under_a_hundredth_of_a_load(world):
    world.set_direction("down")
    costs = {}
    for table in ("x_full", "x_seeded"):
        world.create(TABLE.replace("x_t", table))
        for site in (SHORE, SHIP) if table == "x_seeded" else (SHORE,):
            world.fill(table, ROW, 100_000, site)
        world.wait()
        before = world.link_bytes()
        world.publish(world.rule(table, **LOAD))
        costs[table] = world.link_bytes() - before
    assert costs["x_seeded"] < costs["x_full"] / 100, costs
    assert [(load["rows_done"], load["rows_written"]) for load in world.loads(rule="x_seeded")] == [(100_000, 0)]
    world.assert_equal("x_full", "x_seeded")


@both_ways
def test_a_load_repairs_rows_that_differ_and_reports_rows_that_only_the_target_has(world):
    world.create(TABLE)
    for site in (SHIP, SHORE):
        world.fill("x_t", ROW, 5000, site)
    world.read("UPDATE x_t SET n = 9 WHERE id = 4000; DELETE FROM x_t WHERE id = 10; INSERT INTO x_t VALUES (7, 0, '')")
    assert "The target has 1 row that the source lacks." in world.publish(world.rule(**LOAD))
    (load,) = world.loads()
    assert (load["rows_written"], load["extra"], world.flow()["state"]) == (2, 1, "active")
    (listed,) = world.json("loads", "show", load["id"])["keys"]
    assert (listed["key"], listed["kind"], listed["mended"]) == ("7", "extra", False)
    assert (len(world.alerts("drift", "x_t")), world.verify(status=1)) == (1, {"extra": ["7"]})
    assert world.conflicts() == []


@pytest.mark.long
@pytest.mark.parametrize("source", ["shore", "ship"])
def test_on_a_two_way_rule_rows_that_differ_are_conflicts_and_writes_on_both_ends_are_not(world, source):
    world.set_direction("down" if source == "shore" else "up")
    world.create(TABLE)
    world.fill("x_t", ROW, 20_000)
    world.read("INSERT INTO x_t VALUES (-1, 1, 'target'), (-2, 0, 'same')")
    world.write("INSERT INTO x_t VALUES (-1, 2, 'source'), (-2, 0, 'same')")
    world.fleet.link(SHIP, rate=400 << 10)
    world.hawser("rules", "apply", world.rule_file(world.rule(**BOTH | {"initial_load": source})), "--publish")
    eventually(lambda: [load for load in world.loads() if load["state"] != "waiting"])
    with (
        world.writing(world.source, churn(20_000)),
        world.writing(world.target, (f"INSERT INTO x_t VALUES ({100_000 + at}, 0, 'own')" for at in count())),
    ):
        eventually(lambda: world.loads()[0]["state"] == "done")
    world.wait()
    (conflict,) = world.conflicts()
    assert (conflict["key"], conflict["state"]) == ("-1", "AWAITING_MANUAL")
    assert (world.read("SELECT note FROM x_t WHERE id = -1"), world.alerts("drift", "x_t")) == ([("target",)], [])
    world.resolve(conflict, "--take", "ship")
    world.wait()
    assert world.dump(SHIP) == world.dump(SHORE)


@pytest.mark.parametrize("source", ["shore", "ship"])
def test_a_two_way_load_does_not_restore_a_row_that_is_inserted_and_deleted_just_before_the_loads_insert(world, source):
    world.set_direction("down" if source == "shore" else "up")
    world.create(TABLE)
    world.write("INSERT INTO x_t VALUES (1, 0, 'same'), (2, 0, 'other')")
    with world.racing_write(world.target, "INSERT INTO x_t VALUES (1, 0, 'same'); DELETE FROM x_t WHERE id = 1"):
        world.hawser("rules", "apply", world.rule_file(world.rule(**BOTH | {"initial_load": source})), "--publish")
    assert [world.sql(site, "SELECT id FROM x_t") for site in (SHIP, SHORE)] == [[(2,)], [(2,)]]
    assert ([load["rows_written"] for load in world.loads()], world.conflicts()) == ([1], [])


@both_ways
def test_a_row_that_cannot_be_loaded_is_rejected_and_the_rest_arrive(world):
    checked = TABLE.replace("NOT NULL", "NOT NULL CHECK (n < 5)")
    rows = "INSERT INTO x_t VALUES (1, 1, ''), (2, 9, ''), (3, 1, REPEAT('x', 200)), (4, 1, '')"
    assert "still differ in 2 rows" in world.load(TABLE, rows, checked, max_field_size="100B")
    world.wait()
    assert world.read("SELECT id FROM x_t") == [(1,), (4,)]
    reasons = world.rejections()
    assert ("check constraint" in reasons["2"], "max_field_size" in reasons["3"]) == (True, True)


def test_a_ship_that_is_enrolled_later_loads_by_itself(world):
    world.set_direction("down")
    world.sql(OTHER_SHIP, TABLE)
    with world.unenrolled(OTHER_SHIP):
        world.load(TABLE, "INSERT INTO x_t VALUES (1, 1, 'early')", nodes=None)
        world.write("INSERT INTO x_t VALUES (2, 2, 'later')")
    eventually(lambda: world.flow(node=OTHER_SHIP)["state"] == "active")
    world.wait()
    assert world.sql(OTHER_SHIP, "SELECT note FROM x_t") == [("early",), ("later",)]
