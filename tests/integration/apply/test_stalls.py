"""Work that is stuck says why, and delays nothing else."""

import pytest

from tests.integration.conflicts.test_conflicts import clash
from tests.integration.harness.calling import client
from tests.integration.harness.world import SHIP, SHORE, both_ways, eventually

pytestmark = [pytest.mark.long, pytest.mark.light]
TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, n INT)"


def test_a_verdict_that_waits_for_a_lock_names_its_row_everywhere_but_in_temporal(world):
    (conflict,) = clash(world)
    world.sql(
        SHORE,
        "CREATE TABLE x_count (n INT PRIMARY KEY); INSERT INTO x_count VALUES (0);"
        "CREATE TRIGGER x_counting BEFORE UPDATE ON x_t FOR EACH ROW UPDATE x_count SET n = n + 1",
    )
    with world.cursor(SHORE) as holder:
        holder.execute("BEGIN")
        holder.execute(world.named("SELECT * FROM x_count FOR UPDATE"))
        world.resolve(conflict, "--take", "ship")
        eventually(lambda: "Its row has the key 1." in world.conflicts()[0]["summary"])
        details = eventually(lambda: "lock" in (text := world.inside.details(f"conflict/{conflict['id']}")) and text)
        assert "key" not in details
        world.inside.postgres("UPDATE conflicts SET failing_since = failing_since - interval '1 minute'")
        assert f"Conflict {conflict['id']} " in eventually(lambda: world.alerts("rule_blocked", "x_t"))[0]["message"]
    world.wait()
    assert [(conflict["state"], conflict["summary"]) for conflict in world.conflicts()] == [("CONFIRMED", "Settled.")]


def test_signals_that_keep_failing_delay_no_other_workflow(world):
    """Signals to publications are sent first, and these signals name no real publication."""
    world.inside.postgres(
        "INSERT INTO workflow_outbox (kind, subject) SELECT 'publication', 'x' || generate_series(1, 12)"
    )
    try:
        assert [conflict["state"] for conflict in clash(world, conflict="shore_wins")] == ["CONFIRMED"]
    finally:
        world.inside.postgres("DELETE FROM workflow_outbox WHERE starts_with(subject, 'x')")


def test_a_superseded_publication_does_not_report_the_outcome_of_the_later_one(world):
    world.create(TABLE)
    with world.offline():
        world.hawser("rules", "apply", world.rule_file(world.rule(columns=["id"])), "--publish")
        ((first,),) = world.inside.postgres("SELECT max(id) FROM publications")
        world.hawser("rules", "apply", world.rule_file(world.rule()), "--publish")
    publication = client(world, "api", world.add_user("x_viewer", "viewer")).get(f"/v1/publications/{first}").json()
    assert (publication["overtaken"], publication["nodes"]) == ([world.named("x_t")], [])


@both_ways
@pytest.mark.thorough("down")
def test_a_source_that_cannot_read_chunks_says_so(world):
    world.sync(TABLE)
    refusal = "IF NEW.kind = 'watermark' THEN SIGNAL SQLSTATE '45000'; END IF"
    trigger = f"CREATE TRIGGER hawser.x_refuse BEFORE UPDATE ON hawser.marker FOR EACH ROW {refusal}"
    world.sql(world.source, trigger, user="root")
    try:
        world.hawser("verify", "x_t", "--timeout", 0, status=1)
        eventually(lambda: "error 1644" in (world.flow()["reason"] or ""))
    finally:
        world.sql(world.source, "DROP TRIGGER hawser.x_refuse", user="root")
    eventually(lambda: world.flow()["state"] == "active")


def test_a_row_that_fits_no_partition_is_rejected_and_the_others_are_applied(world):
    world.sync(TABLE, f"{TABLE} PARTITION BY RANGE (id) (PARTITION p VALUES LESS THAN (5))")
    world.write("INSERT INTO x_t VALUES (9, 0), (1, 0)")
    world.wait()
    assert ("no partition" in world.rejections()["9"], world.read("SELECT id FROM x_t")) == (True, [(1,)])


def test_an_incident_in_the_binlog_starts_a_verification(world):
    """MySQL logs an incident when it can neither log a write nor roll it back."""
    world.sync(TABLE)
    sizes = "SET GLOBAL binlog_stmt_cache_size = {0}, GLOBAL max_binlog_stmt_cache_size = {0}"
    world.write("CREATE TABLE x_log (words TEXT) ENGINE = MyISAM")
    world.sql(SHIP, sizes.format(4096), user="root")
    try:
        with pytest.raises(Exception, match="max_binlog_stmt_cache_size"):
            world.write("INSERT INTO x_log VALUES (REPEAT('a', 60000))")
    finally:
        world.sql(SHIP, f"{sizes.format('DEFAULT')}; DROP TABLE x_log", user="root")
    eventually(lambda: [load["purpose"] for load in world.loads("--all")] == ["verify"])


@pytest.mark.thorough
def test_rows_beyond_the_first_4_gib_of_a_binlog_file_arrive_once(world):
    """Each update logs the large value twice, so 520 updates make one transaction of over 4 GiB."""
    world.sync(TABLE)
    world.count_effects()
    world.sql(SHIP, "CREATE DATABASE x_big; CREATE TABLE x_big.t (n INT PRIMARY KEY, m INT, b LONGBLOB)", user="root")
    try:
        with world.cursor(SHIP, "root") as cursor:
            cursor.execute(world.named("INSERT INTO x_big.t VALUES (1, 0, REPEAT('a', 4 << 20))"))
            cursor.execute("BEGIN")
            for key in range(520):
                cursor.execute(world.named("UPDATE x_big.t SET m = m + 1"))
                cursor.execute(world.named(f"INSERT INTO x_t VALUES ({key}, 0)"))
            cursor.execute("COMMIT")
        assert max(size for _, size, _ in world.sql(SHIP, "SHOW BINARY LOGS", user="root")) > 1 << 32
        world.hawser("wait", "--timeout", 600)
        assert world.effects() == [("insert", key) for key in range(520)]
    finally:
        world.sql(SHIP, "DROP DATABASE x_big; PURGE BINARY LOGS BEFORE NOW()", user="root")
