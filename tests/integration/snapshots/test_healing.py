"""After a gap or a restore, the capture goes on by itself, each end's edits survive, and only clashes need a person."""

import json

import pytest

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.settings import ShipSettings
from hawser.site.capture.connect import ConnectClient
from hawser.site.capture.gaps import skip_gap
from hawser.site.capture.kafka import open_queue
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.markers import write_fence
from tests.integration.harness.disasters import await_gap_noticed, await_healing, gap, restored, stopped
from tests.integration.harness.replica import REPLICA, await_replica, promote, replica_of
from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE, eventually

pytestmark = [pytest.mark.long, pytest.mark.light]
# The ship that the faults happen to.
VICTIM = OTHER_SHIP
SHORE_WINS = {"direction": "both", "conflict": "shore_wins", "initial_load": "shore", "nodes": [VICTIM]}
TABLE = "CREATE TABLE {} (id INT PRIMARY KEY, a INT, b INT)"


def rows(world, site, table="x_t"):
    """Returns the other values of each of the table's rows on the site, by key."""
    return {key: tuple(rest) for key, *rest in world.sql(site, f"SELECT * FROM {table}")}


def create(world, *tables):
    """Creates tables on every site. Each argument is either DDL, or a name for a table like TABLE."""
    for site in world.layout.sites:
        world.sql(site, ";".join(ddl if " " in ddl else TABLE.format(ddl) for ddl in tables))


def keys_awaiting_person(world, rule="x_t"):
    return sorted(conflict["key"] for conflict in world.conflicts("--state", "AWAITING_MANUAL", rule=rule))


def one_way(world, table, source, **settings):
    """Returns a one-way rule from `source` between VICTIM and the shore, by default with an initial load."""
    direction = "down" if source == SHORE else "up"
    return world.rule(table, **{"direction": direction, "nodes": [VICTIM], "initial_load": None} | settings)


@pytest.fixture(params=[VICTIM, SHORE])
def ends(request):
    """The site that the fault happens to, and the site at the other end. Runs the test for the ship and the shore."""
    return request.param, SHORE if request.param == VICTIM else VICTIM


def test_a_gap_heals_by_itself_and_leaves_only_clashes_and_mass_deletes_to_a_person(world, ends):
    here, there = ends
    child = "CREATE TABLE x_child (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES x_t (id))"
    create(world, "x_t", child, "x_out", "x_in", "x_purged", "x_history")
    world.fill("x_t", "n + 1, 0, 0", 10, SHORE)
    world.fill("x_child", "n + 1, n + 1", 4, SHORE)
    for table in ("x_out", "x_purged"):
        world.fill(table, "n + 1, 0, 0", 6, here)
    world.fill("x_history", "n + 1, 0, 0", 1, there)
    two_way = [world.rule(table, **SHORE_WINS) for table in ("x_t", "x_child")]
    outgoing = [one_way(world, "x_out", here), one_way(world, "x_purged", here)]
    world.publish(
        *two_way, *outgoing, one_way(world, "x_in", there), one_way(world, "x_history", here, initial_load="none")
    )
    world.sql(here, "INSERT INTO x_history VALUES (2, 0, 0), (3, 0, 0), (4, 0, 0)")
    world.sql(there, "UPDATE x_out SET a = 99 WHERE id = 6")
    world.wait()

    with gap(world, here):
        world.sql(
            here,
            "UPDATE x_t SET a = 1 WHERE id IN (1, 4, 5, 8); INSERT INTO x_t VALUES (11, 1, 1);"
            "INSERT INTO x_child VALUES (11, 11); DELETE FROM x_child WHERE p = 2; DELETE FROM x_t WHERE id IN (2, 6);"
            "UPDATE x_out SET a = 1 WHERE id = 1; DELETE FROM x_out WHERE id = 2; INSERT INTO x_out VALUES (7, 1, 1);"
            "DELETE FROM x_purged WHERE id > 1; UPDATE x_purged SET a = 1; DELETE FROM x_history WHERE id = 2",
        )
        # The link is up, so these are applied in the gap, and their answers are lost in it.
        world.sql(
            there,
            "UPDATE x_t SET b = 2 WHERE id IN (3, 4, 6); UPDATE x_t SET a = 2 WHERE id IN (5, 7);"
            "INSERT INTO x_in VALUES (1, 2, 2)",
        )
        eventually(lambda: rows(world, here, "x_in") and rows(world, here)[7] == (2, 0))
        world.sql(here, "UPDATE x_t SET a = 3 WHERE id = 7")
        world.fleet.link(VICTIM, up=False)
    if here == VICTIM:
        assert_capture_resumes_offline(world)
    else:
        await_gap_noticed(world)
    world.sql(here, "UPDATE x_t SET b = 1 WHERE id = 8")
    world.fleet.link(VICTIM, up=True)

    (healing,) = await_healing(world)
    assert "purged a binlog" in healing["cause"]
    assert [keys_awaiting_person(world, rule) for rule in ("x_t", "x_child", "x_out")] == [["5", "6"], [], ["6"]]
    both = {1: (1, 0), 3: (0, 2), 4: (1, 2), 7: (3, 0), 8: (1, 1), 9: (0, 0), 10: (0, 0), 11: (1, 1)}
    assert (rows(world, here), rows(world, there)) == (both | {5: (1, 0)}, both | {5: (2, 0), 6: (0, 2)})
    assert rows(world, there, "x_child") == {1: (1,), 3: (3,), 4: (4,), 11: (11,)}
    assert rows(world, there, "x_out") == rows(world, here, "x_out") | {6: (99, 0)}
    assert sorted(rows(world, there, "x_history")) == [1, 3, 4]
    assert [result.removeprefix("COMMAND_") for _, result in world.results(rule="x_in")] == ["APPLIED"]
    assert {("hawser", "healing.start"), ("hawser", "healing.finish")} <= set(world.audit())
    assert (world.alerts("drift", "x_t"), world.flow(node=VICTIM)["pending_events"]) == ([], 0)

    eventually(lambda: not world.inside.postgres("SELECT FROM unread_letters"))

    assert rows(world, there, "x_purged") == {1: (1, 0)} | dict.fromkeys(range(2, 7), (0, 0))
    assert "Deleting 5 rows" in world.alerts("drift", "x_purged")[0]["message"]
    world.verify("--repair", "--allow-deletes", rule="x_purged", node=VICTIM)
    assert (rows(world, there, "x_purged"), world.alerts("drift", "x_purged")) == ({1: (1, 0)}, [])


def assert_capture_resumes_offline(world):
    """Asserts that VICTIM, while it is offline, passes the gap, says so, and captures new changes."""
    config = world.layout.config(VICTIM)
    eventually(lambda: "gone on after a gap" in world.ship("status", config=config), 150)
    assert "gone on after a gap" in world.ship("doctor", config=config, status=None)

    def pending():
        flows = json.loads(world.ship("status", "--json", config=config))["flows"]
        return sum(flow["pending_events"] for flow in flows if flow["rule"] == world.named("x_out"))

    world.sql(VICTIM, "INSERT INTO x_out VALUES (8, 1, 1)")
    eventually(lambda: pending() == 1)


async def test_a_fence_that_is_written_while_the_capture_is_being_moved_counts_as_passed(world):
    settings, cursor, fences = ShipSettings.load(world.layout.config(VICTIM)), Cursor(), []
    pool = MySQLPool(settings.mysql_dsn.get_secret_value())

    class Overtaken(ConnectClient):
        """Writes a fence just before the capture resumes."""

        async def resume(self):
            fences.append(await write_fence(pool))
            await super().resume()

    with stopped(world, f"{VICTIM}/client"):
        async with open_queue(settings.kafka) as queue:
            await skip_gap(Overtaken(settings.capture_url), queue, pool, cursor, [], HawserError("A gap."))
    pool.close()
    assert [cursor.fence] == fences
    world.wait()


def test_a_recovery_by_a_person_keeps_what_the_crew_wrote_in_a_gap(world):
    create(world, "x_t")
    world.fill("x_t", "n + 1, 0, 0", 4, SHORE)
    world.publish(world.rule(**SHORE_WINS))
    epoch = world.node(VICTIM)["epoch"]
    with world.offline(VICTIM), gap(world, VICTIM):
        world.sql(VICTIM, "UPDATE x_t SET a = 1 WHERE id = 1; DELETE FROM x_t WHERE id = 2")
        world.sql(SHORE, "UPDATE x_t SET a = 2 WHERE id = 3")
        world.hawser("nodes", "recover", VICTIM)
    eventually(lambda: world.node(VICTIM)["epoch"] > epoch, 150)
    await_healing(world)
    assert [rows(world, site) for site in (VICTIM, SHORE)] == [{1: (1, 0), 3: (2, 0), 4: (0, 0)}] * 2
    assert keys_awaiting_person(world) == []


@pytest.mark.thorough("shore")
def test_a_database_that_was_restored_replaces_nothing_on_the_other_end(world, ends):
    here, there = ends
    create(world, "x_t", "x_out", "x_in")
    world.fill("x_t", "n + 1, 0, 0", 4, SHORE)
    world.fill("x_out", "n + 1, 0, 0", 4, here)
    world.fill("x_in", "n + 1, 0, 0", 4, there)
    world.publish(world.rule(**SHORE_WINS), one_way(world, "x_out", here), one_way(world, "x_in", there))
    edits = "UPDATE {0} SET a = 1 WHERE id = 1; DELETE FROM {0} WHERE id = 2; INSERT INTO {0} VALUES (5, 1, 1)"
    later = {1: (1, 0), 3: (0, 0), 4: (0, 0), 5: (1, 1)}
    with restored(world, f"{here}/mysql"):
        world.sql(here, ";".join(map(edits.format, ("x_t", "x_out"))))
        world.sql(there, edits.format("x_in"))
        world.wait()
    world.sql(here, "UPDATE x_t SET b = 3 WHERE id = 1")

    (healing,) = await_healing(world)
    assert "as after a restore" in healing["cause"]
    assert (keys_awaiting_person(world), rows(world, there), rows(world, here)[1]) == (["1", "2", "5"], later, (0, 3))
    assert (rows(world, here, "x_in"), rows(world, there, "x_out")) == (later, later | {2: (0, 0)})
    assert "2 rows" in world.alerts("drift", "x_out")[0]["message"]
    take = "ship" if here == SHORE else "shore"
    world.hawser("conflicts", "resolve", "--rule", "x_t", "--take", take, "--reason", "Restored.")
    world.sql(there, "INSERT INTO x_in VALUES (6, 0, 0)")
    world.wait()
    assert (rows(world, here), 6 in rows(world, here, "x_in"), world.alerts("drift", "x_t")) == (later, True, [])


def test_the_gap_from_a_replica_that_is_promoted_without_gtids_heals(world):
    create(world, "x_t")
    world.fill("x_t", "n + 1, 0, 0", 3, SHORE)
    world.publish(world.rule(**SHORE_WINS))
    with replica_of(world, VICTIM, takes_over=True) as replica:
        world.wait()
        await_replica(world, VICTIM)
        with stopped(world, f"{VICTIM}/client", f"{VICTIM}/capture"):
            world.sql(VICTIM, "UPDATE x_t SET a = 1 WHERE id = 1")
            eventually(lambda: rows(world, REPLICA)[1] == (1, 0))
            promote(world, VICTIM, replica)
            world.sql(VICTIM, "DELETE FROM x_t WHERE id = 2")
    assert "restore" not in await_healing(world)[0]["cause"]
    assert (rows(world, SHORE), world.conflicts()) == ({1: (1, 0), 3: (0, 0)}, [])


def test_a_session_that_keeps_logging_only_some_columns_does_not_starve_its_rule(world):
    world.sync(TABLE.format("x_t"))
    world.write("INSERT INTO x_t VALUES (1, 0, 0)")
    with world.cursor(SHIP, "root") as cursor:
        cursor.execute("SET binlog_row_image = MINIMAL")

        def has_arrived():
            cursor.execute(world.named("UPDATE x_t SET a = a + 1"))
            return rows(world, SHORE).get(1, (0, 0))[0] > 0

        eventually(has_arrived)
    world.assert_equal()
