"""A rule is stored as an immutable version, is published to its nodes, and syncs changes from then on."""

import asyncpg
import pytest

from tests.integration.harness.world import OTHER_SHIP, SHIP, eventually
from tests.integration.rules.tables import PLAIN


def test_ac_001_inserts_updates_and_deletes_each_take_effect_once(world):
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY, n INT, done_at DATETIME(3), private VARCHAR(20))")
    world.count_effects()
    output = world.publish(world.rule(columns=["id", "N", "done_at"], business_time="done_at"))
    # The triggers that count the effects test @hawser_applying.
    assert "trigger" not in output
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
    assert [(event["operation"], event["key"], event["result"], event["business_time"]) for event in events[:3]] == [
        ("insert", "1", "APPLIED", "2001-02-03 04:05:06.700000"),
        ("insert", "2", "APPLIED", None),
        ("update", "1", "APPLIED", "2001-02-03 04:05:06.700000"),
    ]
    update = events[2]
    assert (update["origin"], update["direction"], update["rule_version"]) == (SHIP, "up", 1)
    assert update["table"] == world.named("fleet.x_t")
    assert len({(event["source_position"]) for event in events}) == len({event["trace_id"] for event in events}) == 5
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


def test_an_offline_node_is_listed_as_pending_and_activates_the_rule_when_it_returns(world):
    world.create(PLAIN)
    world.sql(OTHER_SHIP, PLAIN)
    world.fleet.kill(f"{OTHER_SHIP}/client")
    world.inside.backdate_heartbeat(OTHER_SHIP, days=1)
    output = world.publish(world.rule(nodes=None))
    assert f"Active on {SHIP}." in output
    assert f"Still to come, when they connect: {OTHER_SHIP}." in output
    assert world.flow(node=OTHER_SHIP)["state"] == "initializing"
    assert f"{OTHER_SHIP} has not yet reported" in world.hawser("wait", "--timeout", 1, status=1)
    world.hawser("wait", "--node", SHIP)
    world.fleet.start(f"{OTHER_SHIP}/client")
    eventually(lambda: world.flow(node=OTHER_SHIP)["state"] == "active")


def test_initial_load_none_does_not_sync_existing_rows(world):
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
