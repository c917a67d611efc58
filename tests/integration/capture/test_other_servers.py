"""A ship whose MySQL differs from the shore's: release 8.4, table names in lower case as on Windows, and GTIDs."""

import pytest

from hawser.sandbox.sandbox import Sandbox
from tests.integration.capture.test_values import write_every_value
from tests.integration.conftest import MYSQL_OPTIONS
from tests.integration.harness.columns import FAMILIES
from tests.integration.harness.disasters import await_healing
from tests.integration.harness.replica import REPLICA, await_replica, promote, replica_of
from tests.integration.harness.world import BOTH, SHIP, SHORE, World, eventually

pytestmark = pytest.mark.long
OPTIONS = [*MYSQL_OPTIONS, "lower_case_table_names=1", "gtid_mode=ON", "enforce_gtid_consistency=ON"]


@pytest.fixture(scope="module")
def mixed_fleet(scratch):
    """A sandbox of this module's own, whose ship runs MySQL 8.4."""
    fleet = Sandbox(scratch / "mixed")
    try:
        fleet.up(mysql_options=OPTIONS, mysql_series={SHIP: "8.4"})
        yield fleet
    finally:
        fleet.down(wipe=True)


@pytest.fixture
def world(mixed_fleet, tmp_path):
    """The test's handle on `mixed_fleet`, in place of the shared sandbox."""
    world = World(mixed_fleet, tmp_path)
    yield world
    world.restore()


def test_names_in_mixed_case_sync_both_ways_with_their_foreign_keys(world):
    assert [world.sql(site, "SELECT LEFT(@@version, 3)") for site in (SHIP, SHORE)] == [[("8.4",)], [("8.0",)]]
    world.create(
        "CREATE TABLE x_Order (id INT PRIMARY KEY, n INT);"
        "CREATE TABLE x_Line (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES x_Order (id))"
    )
    world.publish(*(world.rule(name, name=name.lower(), **BOTH) for name in ("x_Order", "x_Line")))
    world.sql(SHIP, "INSERT INTO x_Order VALUES (1, 0); INSERT INTO x_LINE VALUES (1, 1)")
    world.sql(SHORE, "INSERT INTO x_ORDER VALUES (2, 0)")
    world.assert_equal("x_order", "x_line")
    with world.offline():
        world.sql(SHIP, "INSERT INTO x_Order VALUES (3, 1); INSERT INTO x_Line VALUES (3, 3)")
        world.sql(SHORE, "INSERT INTO x_Order VALUES (3, 2); INSERT INTO x_Line VALUES (4, 3)")
    world.wait()
    assert [world.sql(site, "SELECT id FROM x_Line WHERE p = 3") for site in (SHIP, SHORE)] == [[(3,)], [(4,)]]
    world.sql(SHIP, "TRUNCATE x_LINE")
    eventually(lambda: world.alerts("rule_halted", "x_line"))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_type_syncs_both_ways_at_its_extreme_values(world, family):
    kinds = FAMILIES[family]
    columns = ", ".join(f"c{at} {kind}" for at, kind in enumerate(kinds))
    world.sync(f"CREATE TABLE x_t (id INT PRIMARY KEY, {columns})", **BOTH)
    for direction in ("up", "down"):
        world.set_direction(direction)
        write_every_value(world, kinds, together=True)


def test_ddl_under_a_tagged_gtid_is_not_taken_for_an_uncaptured_write(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)")
    world.write("INSERT INTO x_t VALUES (1, 1)")
    tagged = "SET gtid_next = 'AUTOMATIC:upgrade'; ALTER TABLE x_t ADD c INT FIRST; INSERT INTO x_t VALUES (9, 2, 2)"
    world.sql(SHIP, tagged, user="root")
    world.wait()
    assert world.read("SELECT * FROM x_t") == [(1, 1), (2, 2)]


def test_a_database_with_existing_tables_can_be_added_to_the_capture(world):
    for site in (SHIP, SHORE):
        ddl = "CREATE DATABASE crew; GRANT ALL ON crew.* TO app, hawser; CREATE TABLE crew.t (id INT PRIMARY KEY)"
        world.sql(site, ddl, user="root")
    world.write("INSERT INTO crew.t VALUES (1)")
    rule = world.rule(table="crew.t", columns=["id"], initial_load="ship")
    assert "HAWSER_DATABASES" in world.publish(rule, status=2)
    with world.without(f"{SHIP}/capture"):
        local = world.layout.folder / SHIP / "capture/connector.local.properties"
        local.write_text("database.include.list=fleet,crew,hawser\n")
    world.write("INSERT INTO crew.t VALUES (2)")
    eventually(lambda: world.count("crew.t") == 2)
    world.sql(SHIP, "DROP DATABASE crew", user="root")
    assert "dropped with its database" in eventually(lambda: world.alerts("rule_halted", "x_t"))[0]["message"]


def test_a_database_that_mysql_leaves_out_of_its_binlog_is_reported_and_heals_once_that_is_cured(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)")
    with world.without(f"{SHIP}/mysql"):
        world.layout.mysql_options.append("binlog_ignore_db=fleet")
    world.write("INSERT INTO x_t VALUES (1, 1)")
    eventually(
        lambda: any("leaves fleet out of its binlog" in alert["message"] for alert in world.alerts("capture_stalled"))
    )
    assert (world.flow()["state"], "binlog-ignore-db" in world.ship("doctor", status=1)) == ("blocked", True)
    root = "mysql://{user}:{password}@{host}:{port}".format(**world.layout.mysql_account(SHIP, "root"))
    assert "leaves fleet out of its binlog" in world.hawser("doctor", "--mysql", root, status=1)
    with world.without(f"{SHIP}/mysql"):
        world.layout.mysql_options.pop()
    await_healing(world)
    assert world.read("SELECT * FROM x_t") == [(1, 1)]


def test_the_capture_follows_a_promoted_replica_with_no_gap(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)")
    world.count_effects()
    with replica_of(world, SHIP, takes_over=True) as replica:
        world.write("INSERT INTO x_t VALUES (1, 0)")
        world.wait()
        world.fleet.kill(f"{SHIP}/capture")
        world.write("INSERT INTO x_t VALUES (2, 0)")
        await_replica(world, SHIP)
        world.stop(f"{SHIP}/client")
        executed = world.sql(SHIP, "SELECT @@gtid_executed")[0][0]
        assert world.sql(REPLICA, "SELECT WAIT_FOR_EXECUTED_GTID_SET(%s, 60)", [executed]) == [(0,)]
        promote(world, SHIP, replica)
    world.write("INSERT INTO x_t VALUES (3, 0)")
    for kind in ("capture", "client"):
        world.fleet.start(f"{SHIP}/{kind}")
    world.write("INSERT INTO x_t VALUES (4, 0)")
    world.wait()
    assert (world.effects(), world.loads("--all")) == ([("insert", key) for key in (1, 2, 3, 4)], [])
