"""Values arrive byte for byte. An update or a delete also shows that both ends compute the same baseline."""

from contextlib import suppress

import pymysql
import pytest

from tests.integration.harness.columns import FAMILIES, KEYS

# Lets a session write invalid dates and a zero AUTO_INCREMENT key, in a time zone other than UTC.
LAX = "SET sql_mode = 'ALLOW_INVALID_DATES,NO_AUTO_VALUE_ON_ZERO', time_zone = '+08:00';"
pytestmark = pytest.mark.usefixtures("either_way")
both_paces = pytest.mark.parametrize(
    "together", [pytest.param(True, id="as a backlog"), pytest.param(False, id="one by one", marks=pytest.mark.long)]
)


def write_every_value(world, kinds, together=False):
    """Inserts, updates and deletes rows with each value of each column type, and compares the ends after each step.

    With `together`, the writes of a step are one transaction.
    """
    rows = max(len(values) for values in kinds.values()) + 1
    cells = [[*values, "NULL"] for values in kinds.values()]
    for shift in (0, 1):
        script = []
        for row in range(rows):
            assignments = ", ".join(f"c{at} = {values[(row + shift) % len(values)]}" for at, values in enumerate(cells))
            script.append(
                f"UPDATE x_t SET {assignments} WHERE id = {row}"
                if shift
                else f"INSERT x_t SET id = {row}, {assignments}"
            )
        for sql in [f"BEGIN; {';'.join(script)}; COMMIT"] if together else script:
            world.write(LAX + sql)
        world.assert_equal()
        assert len(world.dump(world.target)) == rows
    world.write("DELETE FROM x_t")
    world.assert_equal()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_type_syncs_at_its_extreme_values(world, family):
    kinds = FAMILIES[family]
    world.sync(f"CREATE TABLE x_t (id INT PRIMARY KEY, {', '.join(f'c{at} {kind}' for at, kind in enumerate(kinds))})")
    write_every_value(world, kinds)
    # From here on, the source knows the types from the capture's reading of the DDL, not from the catalog.
    # The capture misreads the short forms ASCII and UNICODE, so the ALTER leaves those columns out.
    # They show that a column which the DDL does not name keeps its known type.
    named = [f"MODIFY c{at} {kind}" for at, kind in enumerate(kinds) if not kind.endswith(("ASCII", "UNICODE"))]
    world.write(f"ALTER TABLE x_t {', '.join(named)}")
    write_every_value(world, kinds, together=True)


@pytest.mark.parametrize("unlisted", ["", ", own INT DEFAULT 1"])
def test_updates_of_the_same_columns_share_a_statement_and_leave_other_columns_alone(world, unlisted):
    ddl = "CREATE TABLE x_t (id INT PRIMARY KEY, n INT, note TEXT, at TIMESTAMP NULL ON UPDATE NOW(){})"
    world.sync(ddl.format(""), ddl.format(unlisted))
    world.fill("x_t", "n, 0, 'kept', NULL", 500)
    world.wait()
    if unlisted:
        world.read("UPDATE x_t SET own = 7, at = at")

    def updates():
        return int(world.read("SHOW GLOBAL STATUS LIKE 'Com_update'")[0][1])

    before = updates()
    world.write("UPDATE x_t SET n = id + 1, at = at")
    world.wait()
    assert (updates() - before >= 500) == bool(unlisted)
    rest = f"note, at{', own' * bool(unlisted)}"
    assert world.read(f"SELECT DISTINCT n - id, {rest} FROM x_t") == [(1, "kept", None, *[7] * bool(unlisted))]


@pytest.mark.long
def test_every_character_of_every_character_set_arrives(world):
    charsets = [name for (name,) in world.write("SELECT character_set_name FROM information_schema.character_sets")]
    charsets.remove("binary")
    assert len(charsets) == 40
    world.sync(f"CREATE TABLE x_t (id INT PRIMARY KEY, n INT, {', '.join(f'{n} TEXT CHARSET {n}' for n in charsets)})")
    world.write("CREATE TABLE x_codes (code INT PRIMARY KEY)")
    world.write("INSERT INTO x_codes VALUES " + ",".join(f"({code})" for code in (*range(2**16), 0x1F6A2, 0x8FB0A1)))
    for row, name in enumerate(charsets):
        # In a Unicode set a character is a code point. In another set it is any bytes that the set reads as one.
        character = f"CONVERT(CHAR(code USING {'utf32' if name.startswith(('utf', 'ucs')) else name}) USING {name})"
        surrogates = "code BETWEEN 0xD800 AND 0xDFFF OR code > 0x10FFFF" if name.startswith(("utf", "ucs")) else "FALSE"
        valid = f"CHAR_LENGTH({character}) = 1 AND NOT ({surrogates})"
        world.write(
            f"{LAX} SET group_concat_max_len = 65535; INSERT INTO x_t (id, {name})"
            f" SELECT {row} * 100000 + code DIV 128, GROUP_CONCAT({character} SEPARATOR '') FROM x_codes WHERE {valid}"
            " GROUP BY 1"
        )
        assert world.write(f"SELECT SUM(CHAR_LENGTH({name})) FROM x_t")[0][0] >= 128
    world.write("UPDATE x_t SET n = 1")
    world.assert_equal()


@pytest.mark.long
def test_keys_of_every_type_sync(world):
    tables = {f"x_t{at}": kind for at, kind in enumerate(KEYS)} | {f"x_pair{at}": kind for at, kind in enumerate(KEYS)}
    for table, kind in tables.items():
        key = "k, part" if "pair" in table else "k"
        world.create(f"CREATE TABLE {table} (n INT, part INT DEFAULT 7, k {kind}, PRIMARY KEY ({key}))")
    world.publish(*map(world.rule, tables))
    for table, kind in tables.items():
        world.write(f"{LAX} INSERT INTO {table} (n, k) VALUES (1, {KEYS[kind][0]}), (2, {KEYS[kind][1]})")
    world.assert_equal(*tables)
    for step in ("UPDATE {0} SET n = n + 10", "UPDATE {0} SET k = {1} WHERE n = 11", "DELETE FROM {0} WHERE n = 12"):
        for table, kind in tables.items():
            world.write(LAX + step.format(table, KEYS[kind][2]))
        world.assert_equal(*tables)
    assert {len(world.dump(world.target, table)) for table in tables} == {1}


# For each unusual table or order of writes: the table's DDL, and the statements to run on it.
SCRIPTS = {
    "a key whose spelling changes": (
        "CREATE TABLE x_t (k VARCHAR(9) COLLATE utf8mb4_0900_ai_ci PRIMARY KEY, n INT)",
        "INSERT INTO x_t VALUES ('valve', 1), ('été', 1); DELETE FROM x_t WHERE k = 'VALVE';"
        "INSERT INTO x_t VALUES ('VALVE', 2); UPDATE x_t SET k = 'Valve', n = 3 WHERE k = 'valve';"
        "REPLACE INTO x_t VALUES ('ETE', 4)",
    ),
    "a key on a prefix": (
        "CREATE TABLE x_t (k TEXT, n INT, PRIMARY KEY (k(3)))",
        "INSERT INTO x_t VALUES (REPEAT('a', 5000), 1), ('bbbb', 1); UPDATE x_t SET n = 2;"
        "UPDATE x_t SET k = 'bbbc' WHERE k = 'bbbb'",
    ),
    "keys that shift along": (
        "CREATE TABLE x_t (id INT PRIMARY KEY, n INT)",
        "INSERT INTO x_t VALUES (1, 1), (2, 2), (3, 3); UPDATE x_t SET id = id + 1 ORDER BY id DESC;"
        "INSERT INTO x_t VALUES (1, 9)",
    ),
    "unique values that swap": (
        "CREATE TABLE x_t (id INT PRIMARY KEY, cabin INT UNIQUE)",
        "INSERT INTO x_t VALUES (1, 5), (2, 6); BEGIN; UPDATE x_t SET cabin = NULL WHERE id = 2;"
        "UPDATE x_t SET cabin = 6 WHERE id = 1; UPDATE x_t SET cabin = 5 WHERE id = 2; COMMIT;"
        "DELETE FROM x_t WHERE id = 1; INSERT INTO x_t VALUES (3, 6); REPLACE INTO x_t VALUES (4, 5)",
    ),
    "columns that MySQL fills": (
        "CREATE TABLE x_t (id INT AUTO_INCREMENT PRIMARY KEY, n INT, v INT AS (n + 1) VIRTUAL, s INT AS (n * 2) STORED,"
        " hidden INT INVISIBLE DEFAULT 4, u CHAR(36) DEFAULT (UUID()),"
        " at TIMESTAMP DEFAULT CURRENT_TIMESTAMP ON UPDATE CURRENT_TIMESTAMP)",
        f"{LAX} SET timestamp = 1600000000; INSERT INTO x_t (id, n) VALUES (0, 1), (NULL, 2);"
        "UPDATE x_t SET n = n + 5; UPDATE x_t SET hidden = 8",
    ),
    "a generated key": (
        "CREATE TABLE x_t (n INT NOT NULL, id INT AS (n * 2) STORED PRIMARY KEY, m INT)",
        "INSERT INTO x_t (n) VALUES (1), (2); UPDATE x_t SET n = 7 WHERE n = 1; UPDATE x_t SET m = 1",
    ),
    "a table that is all key": (
        "CREATE TABLE x_t (a INT, b INT, PRIMARY KEY (b, a))",
        "INSERT INTO x_t VALUES (1, 2), (2, 1), (3, 3); DELETE FROM x_t WHERE a = 2; UPDATE x_t SET a = 9 WHERE a = 3",
    ),
    "work that is rolled back": (
        "CREATE TABLE x_t (id INT PRIMARY KEY)",
        "BEGIN; INSERT INTO x_t VALUES (1); SAVEPOINT s; INSERT INTO x_t VALUES (2); ROLLBACK TO s; COMMIT;"
        "BEGIN; INSERT INTO x_t VALUES (3); ROLLBACK",
    ),
    "a tree that cascades into itself": (
        "CREATE TABLE x_t (id INT PRIMARY KEY, up INT, n INT, FOREIGN KEY (up) REFERENCES x_t (id) ON DELETE CASCADE)",
        "INSERT INTO x_t VALUES (9, NULL, 0), (5, 9, 0), (1, 5, 0), (7, NULL, 0); UPDATE x_t SET n = 1;"
        "DELETE FROM x_t WHERE id = 9; INSERT INTO x_t VALUES (1, 7, 2)",
    ),
    "a partitioned table": (
        "CREATE TABLE x_t (id INT PRIMARY KEY, n INT) PARTITION BY HASH (id) PARTITIONS 3",
        "INSERT INTO x_t VALUES (1, 1), (2, 2); UPDATE x_t SET id = 3 WHERE id = 1",
    ),
}


@both_paces
@pytest.mark.parametrize("name", SCRIPTS)
def test_unusual_tables_and_orders_of_writes_end_equal(world, name, together):
    ddl, script = SCRIPTS[name]
    world.sync(ddl)
    run_script(world, script, together)
    world.assert_equal()
    assert world.dump(world.target)


def run_script(world, script, together):
    """Runs the script on the source: all at once if `together`, or else with a wait for sync after each statement."""
    if together:
        # The changes of one transaction reach the applier in one apply batch.
        world.write(script if "BEGIN" in script else f"BEGIN; {script}; COMMIT")
        return
    with world.cursor(world.source) as cursor:
        for statement in world.named(script).split(";"):
            cursor.execute(statement)
            world.wait()


@both_paces
def test_foreign_keys_sync_with_each_referential_action(world, together):
    actions = {"x_cascade": "CASCADE", "x_nulled": "SET NULL", "x_restrict": "RESTRICT", "x_noaction": "NO ACTION"}
    world.create("CREATE TABLE x_parent (id INT PRIMARY KEY, n INT)")
    for table, action in actions.items():
        reference = f"FOREIGN KEY (up) REFERENCES x_parent (id) ON DELETE {action} ON UPDATE {action}"
        world.create(f"CREATE TABLE {table} (id INT PRIMARY KEY, up INT, n INT, {reference})")
    world.create(
        "CREATE TABLE x_leaf (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES x_cascade (id) ON DELETE CASCADE)"
    )
    tables = ["x_leaf", *actions, "x_parent"]
    world.publish(*map(world.rule, tables))
    script = (
        "INSERT INTO x_parent VALUES (1, 0), (2, 0), (3, 0); INSERT INTO x_cascade VALUES (1, 1, 0), (2, 2, 0);"
        "INSERT INTO x_nulled VALUES (1, 1, 0), (2, 2, 0); INSERT INTO x_leaf VALUES (1, 1), (2, 2);"
        "INSERT INTO x_restrict VALUES (1, 3, 0); INSERT INTO x_noaction VALUES (1, 3, 0);"
        "UPDATE x_parent SET id = 20 WHERE id = 2; DELETE FROM x_parent WHERE id = 1;"
        "UPDATE x_cascade SET n = 1; UPDATE x_nulled SET n = 1; INSERT INTO x_leaf VALUES (1, 2);"
        "DELETE FROM x_restrict; UPDATE x_noaction SET up = 20; DELETE FROM x_parent WHERE id = 3"
    )
    run_script(world, script, together)
    world.assert_equal(*tables)
    assert world.read("SELECT id, up, n FROM x_cascade") == [(2, 20, 1)]
    assert world.read("SELECT up FROM x_nulled") == [(None,), (None,)]


@pytest.mark.parametrize("table", ["x_工单 表", "x_a.b", "x_`'\"%s\\", "x_Select-1$"])
def test_any_legal_table_or_column_name_syncs(world, table):
    names = ["order", "a b", "a_b", "船.名", "`", "'; --", "%s", "1", "null", "op", '"', "a\\b"]
    quoted = ["`" + name.replace("`", "``") + "`" for name in (table, *names)]
    world.create(f"CREATE TABLE {quoted[0]} ({' INT, '.join(quoted[1:])} INT, PRIMARY KEY ({quoted[5]}))")
    world.publish(world.rule(table, name="x_t", filter={"'; --": {"ge": 0}}))
    world.write(f"INSERT INTO {quoted[0]} VALUES {tuple(range(len(names)))}; UPDATE {quoted[0]} SET {quoted[4]} = 99")
    world.write(f"ALTER TABLE {quoted[0]} MODIFY {quoted[4]} INT; UPDATE {quoted[0]} SET {quoted[5]} = 98")
    world.assert_equal(table, rule="x_t")
    assert world.read(f"SELECT {quoted[4]}, {quoted[5]} FROM {quoted[0]}") == [(99, 98)]


def test_the_servers_own_time_zones_and_modes_do_not_matter(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, at TIMESTAMP(6), local DATETIME, note CHAR(9))")
    modes = "ANSI,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH,TRADITIONAL"
    try:
        world.sql(world.source, "SET GLOBAL time_zone = '-09:30'", user="root")
        world.sql(world.target, f"SET GLOBAL time_zone = '+13:45', GLOBAL sql_mode = '{modes}'", user="root")
        # New connections take the new defaults.
        for (identifier,) in world.sql(
            world.target, "SELECT id FROM information_schema.processlist WHERE user = 'hawser'", user="root"
        ):
            # An idle connection may have timed out meanwhile.
            with suppress(pymysql.OperationalError):
                world.sql(world.target, f"KILL {identifier}", user="root")
        world.write(r"INSERT INTO x_t VALUES (1, NOW(6), NOW(), 'a\\''\"'); UPDATE x_t SET id = 2")
        world.wait()
    finally:
        for site in (world.source, world.target):
            world.sql(site, "SET GLOBAL time_zone = 'SYSTEM', GLOBAL sql_mode = DEFAULT", user="root")
    world.assert_equal()
    assert len(world.dump(world.target)) == 1


def test_fields_up_to_the_limit_arrive_and_larger_ones_are_rejected(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, b LONGBLOB, t LONGTEXT, j JSON)")
    world.write(
        "INSERT INTO x_t VALUES (1, REPEAT(RANDOM_BYTES(1024), 1024), REPEAT('🚢', 262144),"
        " JSON_QUOTE(REPEAT('x', 1048574)));"
        "UPDATE x_t SET t = REPEAT('\\0', 1048576)"
    )
    world.assert_equal()
    world.write(
        "INSERT INTO x_t (id, b) VALUES (2, REPEAT('s', 1048577)); INSERT INTO x_t (id,"
        " t) VALUES (3, REPEAT('🚢', 262145));"
        "INSERT INTO x_t (id) VALUES (4)"
    )
    world.wait()
    assert world.rejections() == {
        "2": """column "b" holds 1,048,577 bytes, over the rule's max_field_size of 1 MiB""",
        "3": """column "t" holds 1,048,580 bytes, over the rule's max_field_size of 1 MiB""",
    }
    assert world.read("SELECT id FROM x_t") == [(1,), (4,)]


def test_a_rule_may_raise_the_field_limit(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, b LONGBLOB)", max_field_size="8 mib")
    world.write("INSERT INTO x_t VALUES (1, REPEAT(RANDOM_BYTES(1024), 8192)); UPDATE x_t SET b = REVERSE(b)")
    world.assert_equal()
    assert world.read("SELECT LENGTH(b) FROM x_t") == [(8 << 20,)]


def test_wider_columns_on_the_target_hold_the_same_values(world):
    world.sync(
        "CREATE TABLE x_t (id INT PRIMARY KEY, n INT, d DECIMAL(4,1), f FLOAT, day DATE,"
        " at TIMESTAMP, g VARCHAR(4) CHARSET gbk,"
        " e ENUM('a', 'b'), s SET('a', 'b'), label ENUM('x', 'y'))",
        "CREATE TABLE x_t (id DECIMAL(12,2) PRIMARY KEY, n BIGINT, d DECIMAL(9,4), f DOUBLE,"
        " day DATETIME(3), at DATETIME(6),"
        " g TEXT, e ENUM('c', 'b', 'a'), s SET('b', 'c', 'a'), label VARCHAR(3), extra INT DEFAULT 7)",
    )
    world.write(
        "SET time_zone = '+08:00'; INSERT INTO x_t VALUES (10, 0, 1.5, 0.5, '2024-01-02',"
        " '2024-01-02 08:00', '船', 'a', 'a,b', 'y');"
        "INSERT INTO x_t (id, g) VALUES (11, x'A140')"
    )
    world.wait()
    world.write("UPDATE x_t SET n = 1 WHERE id = 10")
    world.wait()
    assert world.read("SELECT CONCAT_WS('|', id, n, d, f, day, at, g, e, s, label, extra) FROM x_t") == [
        ("10.00|1|1.5000|0.5|2024-01-02 00:00:00.000|2024-01-02 00:00:00.000000|船|a|b,a|y|7",)
    ]
    assert world.rejections() == {"11": 'column "g" holds something that has no exact form as Unicode text'}
