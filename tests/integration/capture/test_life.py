"""Routine work by applications and their administrators ends with equal rows, and needs no operator."""

from contextlib import contextmanager

import pytest

from tests.integration.harness.world import BOTH, SHIP, eventually

pytestmark = pytest.mark.usefixtures("either_way")
WORDS = "CREATE TABLE x_t (id VARCHAR(9) PRIMARY KEY, private VARCHAR(9), a VARCHAR(9), b VARCHAR(9))"
LISTED = ["id", "a", "b"]


@contextmanager
def row_metadata(world, value):
    """Sets the source's `binlog_row_metadata` for the block."""
    world.sql(world.source, f"SET GLOBAL binlog_row_metadata = {value}", user="root")
    try:
        yield
    finally:
        world.sql(world.source, "SET GLOBAL binlog_row_metadata = FULL", user="root")


@pytest.fixture(params=["FULL", "MINIMAL"])
def either_metadata(world, either_way, request):
    """Runs the test with a binlog that names its columns (FULL), and with one that does not (MINIMAL)."""
    with row_metadata(world, request.param):
        yield


def intake_process(world):
    """Returns the name of the process that reads the source's Kafka."""
    return f"{SHIP}/client" if world.source == SHIP else "shore/worker"


def assert_no_rejection_or_conflict(world, rule="x_t"):
    assert (world.rejections(rule), world.conflicts(rule=rule)) == ({}, [])


ALTERS = {
    "after_a_new_name": "ALTER TABLE x_t ADD extra VARCHAR(9) AFTER note, CHANGE private note VARCHAR(9)",
    "reordered": "ALTER TABLE x_t MODIFY b VARCHAR(9) FIRST, ADD c CHAR(9) AFTER b, MODIFY private CHAR(9) AFTER a",
    "names_swapped": "ALTER TABLE x_t ADD c VARCHAR(9) FIRST;"
    "ALTER TABLE x_t RENAME COLUMN c TO private, RENAME COLUMN private TO c",
    "ansi": 'SET sql_mode = \'ANSI\'; CREATE TABLE "x_other" ("say ""so""" CHAR(1) DEFAULT \'a\', "r" REAL);'
    'ALTER TABLE "x_t" ADD "c`" VARCHAR(9) AFTER "id"; ALTER TABLE x_t MODIFY `c``` VARCHAR(9) FIRST',
}


@pytest.mark.parametrize("alter", ALTERS)
@pytest.mark.thorough("down-(?!FULL-after_a_new_name)")
def test_no_ddl_moves_a_value_into_another_column(world, either_metadata, alter):
    world.sync(WORDS, columns=LISTED)
    world.write("INSERT INTO x_t VALUES (1, 'secret', 'a1', 'b1')")
    world.wait()
    world.write(ALTERS[alter])
    others = [f"`{name.replace('`', '``')}`" for name, _ in world.columns("x_t") if name not in LISTED]
    world.write(
        f"INSERT INTO x_t (id, a, b, {', '.join(others)}) VALUES (2, 'a2', 'b2'{', 66' * len(others)});"
        "UPDATE x_t SET a = 'a3' WHERE id = '1'"
    )
    world.wait()
    assert world.read("SELECT * FROM x_t") == [("1", None, "a3", "b1"), ("2", None, "a2", "b2")]
    assert [key for key, _ in sorted(world.results())] == ["1", "1", "2"]
    assert_no_rejection_or_conflict(world)


@pytest.mark.thorough("down")
def test_rows_written_between_two_alters_arrive_correctly_when_the_binlog_names_no_columns(world):
    world.sync(WORDS, columns=LISTED)
    with row_metadata(world, "MINIMAL"), world.without(intake_process(world)):
        world.write(
            "ALTER TABLE x_t MODIFY private VARCHAR(9) FIRST; INSERT INTO x_t VALUES ('secret', 1, 'a1', 'b1');"
            "ALTER TABLE x_t MODIFY private VARCHAR(9) AFTER b; INSERT INTO x_t VALUES (2, 'a2', 'b2', 'secret')"
        )
    world.wait()
    assert world.read("SELECT * FROM x_t") == [("1", None, "a1", "b1"), ("2", None, "a2", "b2")]
    assert "secret" not in str(world.events())
    assert_no_rejection_or_conflict(world)


@pytest.mark.thorough("down")
def test_ddl_from_a_gbk_session_renames_columns_and_adds_labels(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, 状态 ENUM('开') CHARSET gbk)")
    ddl = world.named("ALTER TABLE x_t CHANGE 状态 情况 ENUM('关', '开') CHARSET gbk")
    for site in (world.target, world.source):
        with world.cursor(site) as cursor:
            cursor.execute("SET NAMES gbk")
            cursor.connection.query(ddl.encode("gbk"))
    world.write("INSERT INTO x_t VALUES (1, '关'), (2, '开')")
    world.wait()
    assert world.read("SELECT * FROM x_t") == [(1, "关"), (2, "开")]


@pytest.mark.parametrize("image", ["MINIMAL", "NOBLOB"])
@pytest.mark.parametrize("settings", [{}, BOTH], ids=["one_way", "two_way"])
@pytest.mark.thorough("NOBLOB", "down-two_way")
def test_a_session_that_logs_only_some_columns_loses_nothing(world, image, settings):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, a INT, b INT DEFAULT 7, c TEXT)", **settings)
    world.write("INSERT INTO x_t VALUES (1, 1, 1, 'c'), (2, 2, 2, 'c'), (3, 3, 3, 'c'), (4, 4, 4, 'c')")
    world.wait()
    world.sql(world.source, f"SET binlog_row_image = {image}; UPDATE x_t SET a = 8 WHERE id = 1", user="root")
    world.assert_equal()
    with world.offline():
        world.sql(
            world.source,
            f"SET binlog_row_image = {image}; UPDATE x_t SET a = 9 WHERE id = 1; DELETE FROM x_t WHERE id = 2;"
            "UPDATE x_t SET id = 5 WHERE id = 3; INSERT INTO x_t (id) VALUES (6)",
            user="root",
        )
        world.write("UPDATE x_t SET b = 9 WHERE id IN (1, 4)")
    world.assert_equal()
    assert world.read("SELECT id, a, b FROM x_t") == [(1, 9, 9), (4, 4, 9), (5, 3, 3), (6, None, 7)]


@pytest.mark.parametrize("settings", [{}, BOTH], ids=["one_way", "two_way"])
@pytest.mark.thorough("down-one_way")
def test_an_import_with_foreign_keys_off_needs_no_parent_and_cascades_into_nothing(world, settings):
    world.create(
        "CREATE TABLE x_p (id INT PRIMARY KEY, n INT);"
        "CREATE TABLE x_t (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES x_p (id) ON DELETE CASCADE)"
    )
    world.publish(*(world.rule(table, allow_cascade=True, **settings) for table in ("x_p", "x_t")))
    world.write("SET foreign_key_checks = 0; INSERT INTO x_t VALUES (10, 1), (11, 2), (12, 3)")
    world.assert_equal("x_t")
    world.write(
        "SET foreign_key_checks = 0; INSERT INTO x_p VALUES (1, 0), (2, 0), (3, 0);"
        "DELETE FROM x_p WHERE id = 1; INSERT INTO x_p VALUES (1, 1); UPDATE x_p SET id = 4 WHERE id = 3;"
        "SET foreign_key_checks = 1; DELETE FROM x_p WHERE id = 2"
    )
    world.assert_equal("x_p", "x_t")
    assert world.read("SELECT * FROM x_t ORDER BY id") == [(10, 1), (12, 3)]


@pytest.mark.thorough("down")
def test_an_empty_enum_label_from_a_non_strict_session_arrives_and_other_bad_values_are_still_rejected(world):
    ddl = "CREATE TABLE x_t (id INT PRIMARY KEY, state ENUM('open', 'done') NOT NULL, n INT, UNIQUE (state, n))"
    world.load(ddl, "SET sql_mode = ''; INSERT INTO x_t VALUES (1, 'misspelt', 1), (2, 'open', 1)")
    world.write(
        "SET sql_mode = ''; INSERT INTO x_t VALUES (3, 'misspelt', 5), (4, 'done', 5); UPDATE x_t SET n = n + 1;"
        "UPDATE x_t SET state = 'misspelt', n = 9 WHERE id = 4"
    )
    world.assert_equal()
    world.write("ALTER TABLE x_t MODIFY n BIGINT; SET sql_mode = ''; INSERT INTO x_t VALUES (5, '?', 1 << 40)")
    assert "out of range" in eventually(world.rejections)["5"]
    assert world.count() == 4


@pytest.mark.thorough("down")
def test_a_partition_that_is_exchanged_for_a_synced_table_is_noticed(world):
    world.load("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)", "INSERT INTO x_t VALUES (1, 1)")
    world.write(
        "CREATE TABLE x_s (id INT PRIMARY KEY, n INT) PARTITION BY HASH (id);"
        "INSERT INTO x_s VALUES (7, 7); ALTER TABLE x_s EXCHANGE PARTITION p0 WITH TABLE x_t"
    )
    (alert,) = eventually(
        lambda: [alert for alert in world.alerts("rule_halted", "x_t") if "Deleting 1 row" in alert["message"]]
    )
    assert ("EXCHANGE PARTITION" in alert["message"], world.read("SELECT * FROM x_t")) == (True, [(1, 1)])
    world.verify("--repair", "--allow-deletes")
    world.assert_equal()


@pytest.mark.thorough("down")
def test_a_manual_edit_on_the_target_is_found_by_the_default_periodic_verification(world):
    world.load("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)", "INSERT INTO x_t VALUES (1, 1)")
    world.sql(world.target, "UPDATE x_t SET n = 2")
    earlier = "UPDATE snapshots SET finished_at = finished_at - interval '11 days' WHERE rule = $1"
    world.inside.postgres(earlier, world.named("x_t"))
    assert "1 row" in eventually(lambda: world.alerts("drift", "x_t"))[0]["message"]


def test_a_commit_time_has_its_milliseconds(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY)")
    world.write(";".join(f"INSERT INTO x_t VALUES ({key}); DO SLEEP(0.002)" for key in range(5)))
    world.wait()
    assert len({event["committed_at"] for event in world.events()}) == 5
