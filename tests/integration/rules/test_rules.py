"""Rules: versions, publication, filters, mappings and refusals."""

import asyncpg
import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually

PLAIN = "CREATE TABLE x_t (id INT PRIMARY KEY, title VARCHAR(20), status VARCHAR(9))"


def test_ac_001_inserts_updates_and_deletes_each_take_effect_once(world):
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY, n INT, done_at DATETIME(3), private VARCHAR(20))")
    world.count_effects()
    output = world.publish(world.rule(columns=["id", "N", "done_at"], business_time="done_at"))
    assert "rules.yaml:3: warning:" in output
    assert world.named("triggers (x_insert, x_update, x_delete)") in output
    before = world.flow()["checkpoint"]
    world.write(
        "INSERT INTO x_t VALUES (1, 0, '2001-02-03 04:05:06.7', 'secret'), (2, 0, NULL, 'secret');"
        "UPDATE x_t SET n = 1 WHERE id = 1; UPDATE x_t SET n = 2 WHERE id = 1; UPDATE x_t SET private = 'unlisted';"
        "DELETE FROM x_t WHERE id = 2"
    )
    world.wait()
    assert world.read("SELECT id, n, private FROM x_t") == [(1, 2, None)]
    assert world.effects() == [("insert", 1), ("insert", 2), ("update", 1), ("update", 1), ("delete", 2)]

    flow, node, events = world.flow(), world.node(), world.events()
    assert (flow["state"], flow["pending_events"], flow["pending_bytes"], flow["applied"]) == ("active", 0, 0, 5)
    assert flow["checkpoint"] == before + 5
    assert flow["latency_p95"] >= 0
    assert node["capture"]["baseline"] == "established"
    assert node["capture"]["baseline_position"] not in (None, flow["source_position"])
    assert flow["consumer_offset"] > 5
    assert [event["id"] for event in events] == [f"{SHIP}/{node['epoch']}/{before + n}" for n in range(1, 6)]
    assert [(e["operation"], e["key"], e["result"], e["business_time"]) for e in events[:3]] == [
        ("insert", "1", "APPLIED", "2001-02-03 04:05:06.700000"),
        ("insert", "2", "APPLIED", None),
        ("update", "1", "APPLIED", "2001-02-03 04:05:06.700000"),
    ]
    update = events[2]
    assert (update["origin"], update["direction"], update["rule_version"]) == (SHIP, "up", 1)
    assert update["table"] == world.named("fleet.x_t")
    assert len({(e["source_position"]) for e in events}) == len({e["trace_id"] for e in events}) == 5
    assert update["baseline"] not in (None, events[3]["baseline"])
    assert world.events("--id", update["id"]) == [update]
    assert world.events("--key", "2") == [events[1], events[4]]
    assert world.events("--limit", "2") == events[3:]


def test_business_time_is_null_unless_the_rule_names_it(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, at DATETIME)")
    world.write("INSERT INTO x_t VALUES (1, NOW())")
    world.wait()
    assert [event["business_time"] for event in world.events()] == [None]


def test_versions_are_immutable_and_a_backlog_keeps_the_version_it_was_made_under(world):
    world.create(PLAIN)
    first = world.rule(initial_load="none")
    second = world.rule(initial_load="none", filter={"status": "open"}, priority="high")
    assert "would become version 1" in world.hawser("rules", "apply", world.rule_file(first), "--dry-run")
    world.hawser("rules", "show", "x_t", status=2)
    assert "stored as version 1" in world.publish(first)
    assert "unchanged at version 1" in world.publish(first)
    world.hawser("rules", "apply", world.rule_file(second))
    listed = next(rule for rule in world.json("rules", "list") if rule["name"] == world.named("x_t"))
    assert (listed["version"], listed["state"], listed["published_version"]) == (2, "draft", 1)

    world.fleet.link(SHIP, up=False)
    world.write("INSERT INTO x_t VALUES (1, 'old', 'done')")
    world.hawser("rules", "publish", "x_t")
    world.write("INSERT INTO x_t VALUES (2, 'no shore', 'done')")
    eventually(lambda: world.ship_status()["pending_events"] == 2)
    world.fleet.link(SHIP, up=True)
    world.publish(second)
    world.write("INSERT INTO x_t VALUES (3, 'new', 'done'), (4, 'new', 'open')")
    world.wait()
    assert [(event["key"], event["rule_version"]) for event in world.events()] == [("1", 1), ("2", 1), ("4", 2)]
    shown = world.json("rules", "show", "x_t")
    assert [version["definition"]["priority"] for version in shown["versions"]] == ["normal", "high"]
    assert [(node["node"], node["active_version"]) for node in shown["nodes"]] == [(SHIP, 2)]
    # What `show` prints is a rule file.
    (world.folder / "shown.yaml").write_text(world.hawser("rules", "show", "x_t").partition("VERSION")[0])
    assert "unchanged at version 2" in world.hawser("rules", "apply", world.folder / "shown.yaml")


def test_versions_switch_at_one_point_under_live_writes(world):
    world.sync(PLAIN, initial_load="none")
    world.write("INSERT INTO x_t (id) VALUES (0), (1)")
    world.hawser("rules", "apply", world.rule_file(world.rule(priority="low")), "--publish")
    written = 2
    switched = False
    with world.cursor(SHIP) as cursor:
        while not switched:
            switched = world.flow()["version"] == 2
            for _ in range(10):
                cursor.execute(world.named(f"INSERT INTO x_t (id) VALUES ({written}), ({written + 1})"))
                written += 2
    world.assert_equal()
    versions = [event["rule_version"] for event in world.events()]
    assert len(versions) == written
    assert versions == sorted(versions)
    assert set(versions) == {1, 2}
    assert versions.count(1) % 2 == 0


def test_forty_rules_are_one_publication_and_one_marker(world):
    tables = [f"x_t{number}" for number in range(40)]
    world.create(";".join(f"CREATE TABLE {table} (id INT PRIMARY KEY)" for table in tables))
    answer = world.json("rules", "apply", world.rule_file(*map(world.rule, tables)), "--publish", "--wait")
    assert [node["state"] for node in answer["nodes"]] == ["active"] * 40
    assert len({node["start_position"] for node in answer["nodes"]}) == 1

    outcome = world.inside.temporal(
        lambda client: client.get_workflow_handle(f"publication/{answer['publication']}").result()
    )
    assert outcome == {"active": 40, "refused": 0, "waiting": 0}


def test_a_node_that_is_away_is_named_and_takes_the_rule_when_it_returns(world):
    world.create(PLAIN)
    world.sql(OTHER_SHIP, PLAIN)
    world.fleet.kill(f"{OTHER_SHIP}/client")
    world.inside.age(OTHER_SHIP, days=1)
    output = world.publish(world.rule(nodes=None))
    assert f"Active on {SHIP}." in output
    assert f"Still to come, when they connect: {OTHER_SHIP}." in output
    assert world.flow(node=OTHER_SHIP)["state"] == "initializing"
    assert f"{OTHER_SHIP} has not yet reported" in world.hawser("wait", "--timeout", 1, status=1)
    world.hawser("wait", "--node", SHIP)
    world.fleet.start(f"{OTHER_SHIP}/client")
    eventually(lambda: world.flow(node=OTHER_SHIP)["state"] == "active")


def test_rows_enter_and_leave_a_filter(world):
    world.sync(PLAIN, columns=["id", "title"], filter={"status": {"in": ["open", "done"]}})
    world.write(
        "INSERT INTO x_t VALUES (1, 'in', 'open'), (2, 'enters', 'draft'), (3, 'leaves', 'done'), (4, 'out', NULL)"
    )
    world.write("UPDATE x_t SET status = ELT(id, 'done', 'open', 'void', 'void'); DELETE FROM x_t WHERE id = 4")
    world.wait()
    assert world.read("SELECT id, title FROM x_t") == [(1, "in"), (2, "enters")]
    assert [(e["operation"], e["key"]) for e in world.events()] == [
        ("insert", "1"),
        ("insert", "3"),
        ("insert", "2"),
        ("delete", "3"),
    ]


@pytest.mark.usefixtures("either_way")
def test_a_kept_row_stays_and_is_brought_up_to_date_when_it_returns(world):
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


def test_what_only_the_ships_types_can_read_does_not_stop_either_end(world):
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


COUNTER = "id INT AUTO_INCREMENT PRIMARY KEY, n INT"
KEYED = "id INT PRIMARY KEY, n INT"
CASCADING = f"{KEYED}, FOREIGN KEY (n) REFERENCES x_t (id) ON DELETE CASCADE"
# The ship's columns, the shore's, the rule's settings, the line of the file, and what the message says.
REFUSALS = {
    "unknown key": (KEYED, KEYED, {"filtre": {"n": 1}}, 11, 'unknown key "filtre". Did you mean "filter"?'),
    "unknown column": (KEYED, KEYED, {"columns": ["id", "nn"]}, 10, 'on the shore does not have. Did you mean "n"?'),
    "column not on the ship": (KEYED, f"{KEYED}, m INT", {"columns": ["id", "m"]}, 10, "on ship-1 does not have"),
    "unknown table": (KEYED, KEYED, {"table": "fleet.x_tt"}, 3, "the shore does not have. Did you mean"),
    "no key on the shore": (KEYED, "id INT, n INT", {}, 3, "no primary key on the shore. Add one."),
    "no key on the ship": ("id INT, n INT", KEYED, {}, 3, "no primary key on ship-1. Add one."),
    "truncation": (f"{KEYED}, s VARCHAR(9)", f"{KEYED}, s VARCHAR(8)", {}, 11, "VARCHAR(9) could be truncated. Change"),
    "precision": (f"{KEYED}, d DECIMAL(5,2)", f"{KEYED}, d DECIMAL(9,1)", {}, 11, "could lose precision. Change"),
    "required column": (KEYED, f"{KEYED}, m INT NOT NULL", {}, 8, 'does not fill "m"'),
    "counter on every ship": (COUNTER, KEYED, {"nodes": None}, 3, 'AUTO_INCREMENT key "id" on ship-1'),
    "counter on the shore": (KEYED, COUNTER, {"nodes": [SHIP, OTHER_SHIP]}, 3, "keys_kept_apart"),
    "counter both ways": (COUNTER, COUNTER, BOTH, 3, 'AUTO_INCREMENT key "id"'),
    "both without conflict": (KEYED, KEYED, BOTH | {"conflict": None}, 4, 'needs "conflict". Add'),
    "both without initial_load": (KEYED, KEYED, BOTH | {"initial_load": None}, 4, 'needs "initial_load". Say'),
    "last write of no time": (
        KEYED,
        KEYED,
        BOTH | {"conflict": {"strategy": "last_write_wins", "column": "n"}},
        13,
        "Name a DATETIME",
    ),
    "cascade on the shore": (KEYED, CASCADING, BOTH, 3, "on the shore a delete in"),
    "cascade on the ship": (CASCADING, KEYED, BOTH, 3, "on ship-1 a delete in"),
    "truncation on the way down": (f"{KEYED}, s CHAR(8)", f"{KEYED}, s CHAR(9)", BOTH, 11, "Change the ship's column"),
    "filter beyond the charset": (f"{KEYED}, s TEXT CHARSET latin1",) * 2
    + ({"filter": {"s": "船"}}, 12, "cannot hold"),
    "filter of another type": (KEYED, KEYED, {"filter": {"n": "many"}}, 12, "is not a whole number"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_give_file_line_cause_and_fix(world, name):
    on_ship, on_shore, settings, line, message = REFUSALS[name]
    world.create(f"CREATE TABLE x_t ({on_ship})", f"CREATE TABLE x_t ({on_shore})")
    lines = world.publish(world.rule(**settings), status=2).splitlines()
    assert [text for text in lines if world.named(f'rules.yaml:{line}: rule "x_t"') in text and message in text], lines


def test_a_two_way_rule_may_consent_to_cascades(world):
    output = world.sync(f"CREATE TABLE x_t ({CASCADING})", allow_cascade=True, **BOTH)
    assert "warning" not in output
    assert f"Active on {SHIP}." in output


def test_a_counter_is_allowed_where_keys_cannot_clash(world):
    world.create(f"CREATE TABLE x_t ({COUNTER}); CREATE TABLE x_u ({COUNTER})")
    apart = world.rule("x_u", nodes=[SHIP, "ship-9"], keys_kept_apart="auto_increment_offset differs")
    assert f"Active on {SHIP}." in world.publish(world.rule(), apart)


def test_a_file_is_stored_whole_or_not_at_all_and_rules_may_not_overlap(world):
    world.create(f"{PLAIN}; CREATE TABLE x_u (id INT PRIMARY KEY)")
    world.publish(world.rule(filter={"status": "open"}))
    output = world.publish(world.rule("x_u"), world.rule(name="x_again", filter={"status": "OPEN"}), status=2)
    assert world.named('rules.yaml:21: rule "x_again" and rule "x_t" could both handle one row') in output
    assert [rule["name"] for rule in world.json("rules", "list") if world.prefix in rule["name"]] == [
        world.named("x_t")
    ]


def test_initial_load_none_leaves_the_old_rows(world):
    world.create(PLAIN)
    world.write("INSERT INTO x_t (id) VALUES (1)")
    world.publish(world.rule(initial_load="none"))
    world.write("INSERT INTO x_t (id) VALUES (2)")
    world.wait()
    assert world.read("SELECT id FROM x_t") == [(2,)]


def test_a_refused_version_leaves_the_earlier_one_running_until_the_schema_allows(world):
    world.sync(PLAIN)
    world.read("ALTER TABLE x_t ADD extra INT")
    world.publish(world.rule(columns=["id", "title", "status", "extra"], initial_load="none"), status=2)
    world.write("INSERT INTO x_t (id) VALUES (1)")
    world.wait()
    assert (world.flow()["state"], world.flow()["version"], world.read("SELECT id FROM x_t")) == ("active", 1, [(1,)])
    assert "refused the next" in world.flow()["reason"]
    world.write("ALTER TABLE x_t ADD extra INT")
    eventually(lambda: world.flow()["version"] == 2)
    world.write("UPDATE x_t SET extra = 5")
    world.assert_equal()


def test_a_database_that_is_not_captured_is_refused(world):
    ddl = "CREATE DATABASE x_db; CREATE TABLE x_db.t (id INT PRIMARY KEY); GRANT SELECT ON x_db.* TO hawser"
    for site in (SHIP, SHORE):
        world.sql(site, ddl, user="root")
    assert "HAWSER_DATABASES" in world.publish(world.rule(columns=["id"]) | {"table": "x_db.t"}, status=2)


async def test_hawsers_own_account_cannot_rewrite_a_version(world):
    connection = await asyncpg.connect(world.layout.postgres_dsn("hawser"))
    try:
        for sql in (
            "UPDATE rule_versions SET author = ''",
            "DELETE FROM results",
            "DROP TABLE inbox",
            "CREATE TABLE t ()",
        ):
            with pytest.raises(asyncpg.InsufficientPrivilegeError):
                await connection.execute(sql)
    finally:
        await connection.close()
