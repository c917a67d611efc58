"""DDL is not synced, and some writes cannot be captured. Neither leaves the target wrong without a warning."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.integration.harness.disasters import await_healing
from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually
from tests.integration.snapshots.test_loads import ROW, TABLE, churn

pytestmark = pytest.mark.usefixtures("either_way")
ROWS = "INSERT INTO x_t VALUES (1, 1, 'a'), (2, 2, 'b'), (3, 3, 'c')"


def await_blocked(world, **which):
    """Waits until the flow is blocked, and returns its status."""
    return eventually(lambda: (flow := world.flow(**which))["state"] == "blocked" and flow)


def assert_same_rows(world):
    """Waits for sync, and asserts that the listed columns are equal and the rule is active with nothing pending."""
    world.wait()
    rows = [world.sql(site, "SELECT id, n, note FROM x_t") for site in (SHIP, SHORE)]
    assert (rows[0] == rows[1], world.conflicts(), world.rejections()) == (True, [], {})
    assert (world.flow()["state"], world.flow()["pending_events"]) == ("active", 0)


def swap_like_pt_osc(world, site):
    """Adds a column with the statements that pt-online-schema-change runs."""
    copy = "REPLACE INTO x_new (id, n, note) VALUES (NEW.id, NEW.n, NEW.note)"
    world.sql(
        site,
        "CREATE TABLE x_new LIKE x_t; ALTER TABLE x_new ADD added INT FIRST;"
        "CREATE TRIGGER x_del AFTER DELETE ON x_t FOR EACH ROW DELETE IGNORE FROM x_new WHERE id <=> OLD.id;"
        "CREATE TRIGGER x_upd AFTER UPDATE ON x_t FOR EACH ROW"
        f" BEGIN DELETE IGNORE FROM x_new WHERE !(OLD.id <=> NEW.id) AND id <=> OLD.id; {copy}; END;"
        f"CREATE TRIGGER x_ins AFTER INSERT ON x_t FOR EACH ROW {copy};"
        "LOCK TABLES x_t WRITE, x_new WRITE; INSERT IGNORE INTO x_new (id, n, note) SELECT * FROM x_t; UNLOCK TABLES;"
        "RENAME TABLE x_t TO x_old, x_new TO x_t; DROP TABLE x_old",
    )


def swap_like_gh_ost(world, site):
    """Adds a column with gh-ost's cut-over: a RENAME waits behind a lock and a sentry table, and then goes first."""
    world.sql(
        site, "CREATE TABLE x_gho LIKE x_t; ALTER TABLE x_gho ADD added INT AFTER id; CREATE TABLE x_del (id INT)"
    )
    rename = "RENAME /* gh-ost */ TABLE `fleet`.x_t TO `fleet`.x_del, `fleet`.x_gho TO `fleet`.x_t"
    with world.cursor(site) as locker, ThreadPoolExecutor(1) as pool:
        locker.execute(world.named("LOCK TABLES x_t WRITE, x_del WRITE"))
        locker.execute(world.named("SELECT * FROM x_t"))
        with world.cursor(site) as copier:
            copier.executemany(world.named("INSERT INTO x_gho (id, n, note) VALUES (%s, %s, %s)"), locker.fetchall())
        renaming = pool.submit(world.sql, site, rename)
        waiting = "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'RENAME%' AND state LIKE '%lock%'"
        eventually(lambda: world.sql(site, waiting))
        locker.execute(world.named("DROP TABLE x_del"))
        # gh-ost also waits for the RENAME here, so that no write gets in before it.
        eventually(lambda: locker.execute(waiting))
        locker.execute("UNLOCK TABLES")
        renaming.result()


def add_column_and_index(world, site):
    world.sql(site, "ALTER TABLE x_t ADD added INT FIRST; CREATE INDEX by_n ON x_t (n); ALTER TABLE x_t FORCE")


@pytest.mark.parametrize("alter", [add_column_and_index, swap_like_pt_osc, swap_like_gh_ost])
@pytest.mark.thorough("down")
def test_harmless_ddl_on_either_end_does_not_disturb_sync(world, alter):
    world.sync(TABLE)
    world.fill("x_t", ROW, 200)
    writes = (sql.replace("x_t VALUES", "x_t (id, n, note) VALUES") for sql in churn(200))
    for site in (world.source, world.target):
        with world.writing(world.source, writes) as written:
            eventually(lambda: written() > 5)
            if alter is not swap_like_gh_ost:
                alter(world, site)
        if alter is swap_like_gh_ost:
            world.wait()
            alter(world, site)
        world.write("UPDATE x_t SET n = n + 1")
        assert_same_rows(world)
    eventually(lambda: all(load["state"] == "done" for load in world.loads("--all")))
    assert {alert["kind"] for alert in world.json("alerts", "list", "--rule", "x_t")} <= {"rule_blocked"}


def test_a_swap_that_loses_rows_raises_an_alert(world):
    world.load(TABLE, ROWS)
    world.write("CREATE TABLE x_new LIKE x_t; RENAME TABLE x_t TO x_old, x_new TO x_t")
    assert "3 rows" in eventually(lambda: world.alerts("drift", "x_t"))[0]["message"]


# For each harmful change of a column: the ALTER clause that makes it, and the one that cures it.
BREAKS = {
    "dropped": ("DROP note", "ADD note VARCHAR(200)"),
    "narrowed": ("MODIFY note VARCHAR(5)", "MODIFY note VARCHAR(200)"),
    "retyped": ("MODIFY note BLOB", "MODIFY note VARCHAR(200)"),
}


@pytest.mark.parametrize(
    ("end", "how"),
    [
        ("target", "dropped"),
        ("target", "narrowed"),
        ("source", "dropped"),
        ("source", "retyped"),
    ],
)
@pytest.mark.thorough("down-(?!source-dropped|target-dropped)")
def test_a_listed_column_that_becomes_incompatible_blocks_its_rule_until_it_is_cured(world, end, how):
    site, (harm, cure) = getattr(world, end), BREAKS[how]
    world.create(TABLE.replace("x_t", "x_other"))
    world.publish(world.rule("x_other"))
    world.load(TABLE, "INSERT INTO x_t (id, n) VALUES (1, 1), (2, 2), (3, 3)")
    world.sql(site, f"ALTER TABLE x_t {harm}")
    world.write(
        "INSERT INTO x_t (id, n) VALUES (4, 4); UPDATE x_t SET n = 9 WHERE id = 1; DELETE FROM x_t WHERE id = 2;"
        "UPDATE x_t SET id = 5 WHERE id = 3; INSERT INTO x_other VALUES (1, 1, '')"
    )
    assert "note" in await_blocked(world)["reason"]
    eventually(lambda: world.read("SELECT * FROM x_other") and world.flow()["pending_events"] >= 4)
    assert world.read("SELECT id, n FROM x_t") == [(1, 1), (2, 2), (3, 3)]
    eventually(lambda: world.named("x_t") in world.hawser("wait", "--timeout", 2, status=1))

    world.sql(site, f"ALTER TABLE x_t {cure}")
    world.write("UPDATE x_t SET note = 'after' WHERE id IN (1, 4)")
    world.wait()
    eventually(lambda: world.flow()["state"] == "active")
    assert_same_rows(world)
    assert {event["key"] for event in world.events()} >= {"1", "2", "3", "4"}


def test_publishing_a_version_without_the_dropped_column_unblocks_the_rule(world):
    world.load(TABLE, ROWS)
    world.write("ALTER TABLE x_t DROP note; UPDATE x_t SET n = 9; DELETE FROM x_t WHERE id = 2")
    await_blocked(world)
    world.publish(world.rule(initial_load=None))
    world.wait()
    assert (world.read("SELECT id, n FROM x_t"), world.conflicts()) == ([(1, 9), (3, 9)], [])


def test_a_backlog_that_spans_an_alter_is_read_with_the_column_types_at_each_write(world):
    target = "CREATE TABLE x_t (id INT PRIMARY KEY, n BIGINT, e VARCHAR(9), t VARCHAR(9))"
    ddl = "CREATE TABLE x_t (id INT PRIMARY KEY, n INT, e ENUM('a', 'b'), t VARCHAR(9) CHARSET latin1)"
    world.sync(ddl, target)
    reader = f"{SHIP}/client" if world.source == SHIP else "shore/worker"
    world.fleet.kill(reader)
    world.write(
        "INSERT INTO x_t VALUES (1, -1, 'a', 'é'); UPDATE x_t SET n = 1;"
        "ALTER TABLE x_t MODIFY n INT UNSIGNED AFTER t, MODIFY e ENUM('b', 'a');"
        "INSERT INTO x_t (id, n, e, t) VALUES (2, 4294967295, 'a', 'è'); UPDATE x_t SET e = 'b' WHERE id = 1"
    )
    world.fleet.start(reader)
    world.wait()
    assert world.read("SELECT * FROM x_t") == [(1, 1, "b", "é"), (2, 4294967295, "a", "è")]


DOCUMENTS = "CREATE TABLE x_t (id INT PRIMARY KEY, n INT, note JSON)"
# Writes that the capture cannot follow, by a word that Hawser's report of each must contain.
UNCAPTURED_WRITES = {
    "truncated": "TRUNCATE x_t",
    "dropped": f"DROP TABLE x_t; {DOCUMENTS}",
    "XA": "XA START 'x_a'; UPDATE x_t SET n = 666; XA END 'x_a'; XA PREPARE 'x_a'; XA ROLLBACK 'x_a';"
    "XA START 'x_b'; DELETE FROM x_t WHERE id = 1; XA END 'x_b'; XA PREPARE 'x_b'; XA COMMIT 'x_b'",
    "binlog_format": "SET binlog_format = STATEMENT; UPDATE x_t SET n = 77 WHERE id = 1",
    "PARTIAL_JSON": "SET binlog_row_value_options = PARTIAL_JSON;"
    "UPDATE x_t SET note = JSON_REPLACE(note, '$.a', 2) WHERE id = 1",
    "compression": "SET binlog_transaction_compression = ON; UPDATE x_t SET n = 77",
}
EMPTYING_WRITES = ("truncated", "dropped")


def write_uncaptured(world, cause):
    """Loads a table, makes one of UNCAPTURED_WRITES and some ordinary writes, and returns the target's earlier rows."""
    world.create(TABLE.replace("x_t", "x_other"))
    world.publish(world.rule("x_other"))
    document = "JSON_OBJECT('a', 1, 'b', REPEAT('b', 900))"
    world.load(DOCUMENTS, f"INSERT INTO x_t VALUES (1, 1, {document}), (2, 2, NULL), (4, 4, NULL)")
    before = world.dump(world.target)
    world.sql(world.source, UNCAPTURED_WRITES[cause], user="root")
    world.write("INSERT INTO x_t VALUES (3, 3, NULL); INSERT INTO x_other VALUES (1, 1, '')")
    return before


@pytest.mark.parametrize("cause", EMPTYING_WRITES)
@pytest.mark.thorough("down-dropped")
def test_a_table_that_is_emptied_halts_its_rule_until_a_repair(world, cause):
    before, words = write_uncaptured(world, cause), "Deleting 3 rows" if cause == "truncated" else "To go on"
    (alert,) = eventually(lambda: [alert for alert in world.alerts("rule_halted", "x_t") if words in alert["message"]])
    assert (cause in alert["message"], "--repair" in alert["message"]) == (True, True)
    eventually(lambda: world.read("SELECT * FROM x_other"))
    assert (await_blocked(world)["reason"], world.dump(world.target)) == (alert["message"], before)

    assert world.verify(status=1)["missing"] == ["3"]
    assert world.flow()["state"] == "blocked"
    world.verify("--repair", "--allow-deletes")
    world.write("UPDATE x_t SET n = n + 1")
    assert_same_rows(world)
    assert world.alerts("rule_halted", "x_t") == []


@pytest.mark.parametrize("cause", [cause for cause in UNCAPTURED_WRITES if cause not in EMPTYING_WRITES])
@pytest.mark.thorough("down-(?!binlog_format)")
def test_an_uncaptured_write_heals_by_itself(world, cause):
    write_uncaptured(world, cause)
    assert cause in await_healing(world)[0]["cause"]
    assert_same_rows(world)
    assert (world.alerts("rule_halted", "x_t"), world.alerts("drift", "x_t")) == ([], [])


def test_a_table_that_is_truncated_and_then_filled_again_heals_by_itself(world):
    world.load(TABLE, ROWS)
    world.write("TRUNCATE x_t")
    eventually(lambda: any("Deleting 3 rows" in alert["message"] for alert in world.alerts("rule_halted", "x_t")))
    world.write("INSERT INTO x_t (id, n) VALUES (1, 7), (2, 7), (9, 7)")
    await_healing(world)
    assert_same_rows(world)
    assert world.alerts("rule_halted", "x_t") == []


def test_a_statement_that_writes_through_a_trigger_is_found_by_a_verification(world):
    world.load(TABLE, ROWS)
    world.write(
        "CREATE TABLE x_in (id INT); CREATE TRIGGER x_on AFTER INSERT ON x_in FOR EACH ROW UPDATE x_t SET n = 0"
    )
    world.sql(world.source, "SET binlog_format = STATEMENT; INSERT INTO x_in VALUES (1)", user="root")
    assert "3 rows" in eventually(lambda: world.alerts("drift", "x_t"))[0]["message"]


def test_a_truncated_two_way_table_is_refilled_from_the_other_end_and_each_ship_resumes_alone(world):
    world.sync_fleet(TABLE, **BOTH)
    world.write(ROWS)
    world.wait()
    world.write("TRUNCATE x_t")
    halted = [SHIP] if world.source == SHIP else [SHIP, OTHER_SHIP]
    eventually(lambda: sorted(alert["node"] for alert in world.alerts("rule_halted", "x_t")) == halted)
    world.verify("--repair", "--from", "shore" if world.source == SHIP else "ship")
    assert [alert["node"] for alert in world.alerts("rule_halted", "x_t")] == halted[1:]
    assert world.verify(node=OTHER_SHIP) == {}
    world.write("UPDATE x_t SET n = 9")
    assert_same_rows(world)
    assert world.sql(OTHER_SHIP, "SELECT id, n FROM x_t") == [(1, 9), (2, 9), (3, 9)]
