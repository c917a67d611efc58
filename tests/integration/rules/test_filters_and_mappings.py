"""A rule's filter selects the rows to sync, and its mappings and transforms give them the target's form."""

import pytest

from tests.integration.harness.world import OTHER_SHIP, SHIP
from tests.integration.rules.tables import PLAIN


def test_rows_enter_and_leave_a_filter(world):
    world.sync(PLAIN, columns=["id", "title"], filter={"status": {"in": ["open", "done"]}})
    world.write(
        "INSERT INTO x_t VALUES (1, 'in', 'open'), (2, 'enters', 'draft'), (3, 'leaves', 'done'), (4, 'out', NULL)"
    )
    world.write("UPDATE x_t SET status = ELT(id, 'done', 'open', 'void', 'void'); DELETE FROM x_t WHERE id = 4")
    world.wait()
    assert world.read("SELECT id, title FROM x_t") == [(1, "in"), (2, "enters")]
    assert [(event["operation"], event["key"]) for event in world.events()] == [
        ("insert", "1"),
        ("insert", "3"),
        ("insert", "2"),
        ("delete", "3"),
    ]


@pytest.mark.usefixtures("either_way")
def test_with_on_leave_keep_a_row_stays_on_the_target_and_is_updated_when_it_matches_again(world):
    world.sync(PLAIN, filter={"status": "open"}, on_leave="keep")
    world.write("INSERT INTO x_t VALUES (1, 'a', 'open'), (2, 'a', 'open'), (3, 'a', 'open'), (4, 'a', 'open')")
    world.write(
        "UPDATE x_t SET status = 'closed' WHERE id < 4; UPDATE x_t SET title = 'b'; DELETE FROM x_t WHERE id > 2"
    )
    world.wait()
    world.read("UPDATE x_t SET title = 'shore' WHERE id = 2")
    world.write("UPDATE x_t SET status = 'open'")
    world.wait()
    assert world.read("SELECT id, title FROM x_t") == [(1, "b"), (2, "shore"), (3, "a")]
    assert (world.rejections(), [conflict["key"] for conflict in world.conflicts()]) == ({}, ["2"])


@pytest.mark.usefixtures("either_way")
def test_a_row_moves_between_two_rules_of_one_table(world):
    world.create(PLAIN)
    world.publish(world.rule(filter={"status": "open"}), world.rule(name="x_u", filter={"status": {"ne": "open"}}))
    world.write(
        "INSERT INTO x_t VALUES (1, '', 'open'), (2, '', 'done'); UPDATE x_t SET status = ELT(id, 'done', 'open')"
    )
    world.assert_equal()
    assert world.rejections("x_u") == {}


# Each SQL condition, with the filter that must select the same rows.
FILTERS = {
    "ci = 'ETE'": {"ci": "ETE"},
    "cs = 'ete'": {"cs": "ete"},
    "padded = 'a'": {"padded": "a"},
    "ci < 'F' AND ci >= 'a'": {"ci": {"lt": "F", "ge": "a"}},
    "g > '啊'": {"g": {"gt": "啊"}},
    "e IN ('OPEN')": {"e": ["OPEN"]},
    "n > 9": {"n": {"gt": "9"}},
    "d = 1.5": {"d": "1.500"},
    "f = CAST(0.1 AS FLOAT)": {"f": 0.1},
    "at <= '2024-01-02'": {"at": {"le": "2024-01-02"}},
    "t < '9:00'": {"t": {"lt": "9:00"}},
    "b = x'6100'": {"b": "a"},
    "NOT (ci = 'ete')": {"not": {"ci": "ete"}},
    "n IS NULL OR NOT (n <> 10 AND d IS NOT NULL)": {
        "any": [{"n": {"is_null": True}}, {"not": {"n": {"ne": 10}, "d": {"is_null": False}}}]
    },
}


@pytest.mark.usefixtures("either_way")
def test_filters_select_what_mysql_would(world):
    columns = (
        "id INT PRIMARY KEY, ci VARCHAR(9), cs VARCHAR(9) COLLATE utf8mb4_bin,"
        " padded VARCHAR(9) COLLATE utf8mb4_general_ci,"
        " g VARCHAR(9) CHARSET gbk, e ENUM('open', 'done'), n INT, d DECIMAL(4,2), f FLOAT,"
        " at DATETIME(3), t TIME, b BINARY(2)"
    )
    tables = {f"x_t{number}": where for number, where in enumerate(FILTERS)}
    world.create(";".join(f"CREATE TABLE {table} ({columns})" for table in tables))
    world.publish(*(world.rule(table, filter=FILTERS[where]) for table, where in tables.items()))
    for table in tables:
        world.write(
            f"INSERT INTO {table} VALUES (1, 'été', 'ete', 'A  ', '船', 'open', 10, 1.5, 0.1,"
            " '2024-01-02', '-100:00', 'a'),"
            " (2, 'Zed', 'ETE', 'b', 'a', 'done', 9, 15, 0.2, '2024-01-02 00:00:00.001', '100:00', 'A'),"
            " (3, 'ete ', 'ete ', 'a\\t', '啊', 'done', -11, 1.05, 0, '0001-01-01', '9:00', 'a ');"
            f"INSERT INTO {table} (id) VALUES (4)"
        )
    world.wait()
    for table, where in tables.items():
        expected = world.write(f"SELECT id FROM {table} WHERE {where}")
        assert 0 < len(expected) < 4
        assert (where, world.read(f"SELECT id FROM {table}"), world.rejections(table)) == (where, expected, {})


def test_a_filter_and_a_key_that_depend_on_the_ships_column_types_stop_neither_end(world):
    world.sync(
        "CREATE TABLE x_t (k ENUM('a', '🚢') PRIMARY KEY, at TIMESTAMP)",
        "CREATE TABLE x_t (k VARCHAR(9) PRIMARY KEY, at DATETIME)",
        filter={"at": {"ge": "2026-01-01 00:00:00+08:00"}},
    )
    world.write("SET time_zone = '+00:00'; INSERT INTO x_t VALUES ('🚢', '2026-01-01'), ('a', '2025-12-31 16:00')")
    world.wait()
    assert (world.read("SELECT k FROM x_t"), list(world.rejections())) == ([("a",)], ["2"])


def test_two_ships_fill_one_table_under_their_own_names(world):
    ddl = "CREATE TABLE x_t (id INT AUTO_INCREMENT PRIMARY KEY, zone VARCHAR(9), rpm INT)"
    world.create(
        ddl, "CREATE TABLE x_t (vessel VARCHAR(9), id INT, imo INT NOT NULL, rpm INT, PRIMARY KEY (vessel, id))"
    )
    world.sql(OTHER_SHIP, ddl)
    imo, zone = world.named("x_imo"), world.named("x_zone")
    columns = ["id", {"shore": "vessel", "value": "$node.id"}, {"shore": "imo", "value": f"$node.{imo}"}, "rpm"]
    rule = world.rule(nodes=None, columns=columns, filter={"zone": f"$node.{zone}"})
    world.hawser("nodes", "set", SHIP, "--attr", f"{imo}=9001", "--attr", f"{zone}=north")
    assert f"hawser nodes set {OTHER_SHIP} --attr {imo}=VALUE" in world.publish(rule, status=2)
    world.hawser("nodes", "set", OTHER_SHIP, "--attr", f"{imo}=9002", "--attr", f"{zone}=南", "--wait")
    for ship in (SHIP, OTHER_SHIP):
        world.sql(ship, "INSERT INTO x_t (zone, rpm) VALUES ('north', 1), ('南', 2), ('north', 3), ('南', 4)")
        world.sql(ship, "DELETE FROM x_t WHERE id > 2; UPDATE x_t SET rpm = rpm * 10")
    world.wait()
    assert world.read("SELECT * FROM x_t") == [(SHIP, 1, 9001, 10), (OTHER_SHIP, 2, 9002, 20)]
    assert [event["key"] for event in world.events("--key", "1")] == [f"{SHIP},1"] * 2
    assert len(world.events("--key", f"{OTHER_SHIP},2", "--node", OTHER_SHIP)) == 2


def test_the_filter_sees_the_ships_values_and_transforms_come_last(world):
    world.sync(
        "CREATE TABLE x_t (id INT PRIMARY KEY, state CHAR(1), code VARCHAR(9), local DATETIME,"
        " typed VARCHAR(10), day DATE)",
        "CREATE TABLE x_t (no INT PRIMARY KEY, state ENUM('open', 'done'), code CHAR(9),"
        " utc DATETIME, typed DATE, day CHAR(10))",
        filter={"state": {"ne": "x"}},
        columns=[
            {"ship": "id", "shore": "no"},
            {"ship": "state", "shore": "state", "transform": {"map": {"o": "open", "d": "done"}}},
            {"ship": "code", "shore": "code", "transform": {"trim": True, "case": "upper"}},
            {"ship": "local", "shore": "utc", "transform": {"timezone": {"from": "Europe/Oslo", "to": "UTC"}}},
            {"ship": "typed", "shore": "typed", "transform": {"date_format": {"from": "%d/%m/%Y"}}},
            {"ship": "day", "shore": "day", "transform": {"date_format": {"to": "%Y.%m.%d"}}},
        ],
    )
    world.write(
        "INSERT INTO x_t VALUES (1, 'o', ' ab ', '2024-07-01 12:00', '31/01/2024', '0900-02-03');"
        "INSERT INTO x_t (id, state, local, typed) VALUES (2, 'x', NULL, NULL), (3, 'Q', NULL, NULL),"
        " (4, 'o', '2024-10-27 02:30', NULL), (5, 'o', NULL, 'soon'), (6, 'd', NULL, NULL);"
        "UPDATE x_t SET state = 'd' WHERE id = 1; UPDATE x_t SET state = 'Q' WHERE id = 6"
    )
    world.wait()
    assert world.rejections() == {
        "3": 'column "state" holds a value that its map does not list',
        "4": 'column "local" holds a time that daylight saving skips or repeats in Europe/Oslo',
        "5": 'column "typed" holds something that its transform cannot read as a date',
        "6": 'column "state" holds a value that its map does not list',
    }
    # Once the crew corrects a row it arrives, whether or not the shore had an earlier form of it.
    world.write("UPDATE x_t SET state = 'o' WHERE id IN (3, 6)")
    world.wait()
    assert world.read("SELECT CONCAT_WS('|', no, state, code, utc, typed, day) FROM x_t") == [
        ("1|done|AB|2024-07-01 10:00:00|2024-01-31|0900.02.03",),
        ("3|open",),
        ("6|open",),
    ]
