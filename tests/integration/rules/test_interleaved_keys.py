"""With `keys: interleaved`, sites generate different keys, and each says so when it might not."""

import json

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually

SITES = (SHORE, SHIP, OTHER_SHIP)
OWN_ROWS = BOTH | {"nodes": [SHIP, OTHER_SHIP], "filter": {"vessel": "$node.id"}, "keys": "interleaved"}


def create(world, table, kind="BIGINT", more=""):
    for site in SITES:
        world.sql(site, f"CREATE TABLE {table} (id {kind} AUTO_INCREMENT PRIMARY KEY, vessel CHAR(9) NOT NULL{more})")


def messages(world, kind, node):
    return " ".join(alert["message"] for alert in world.alerts(kind) if alert["node"] == node)


def test_each_site_must_have_its_offset_and_then_generates_no_key_that_another_has_or_had(world):
    # The check keeps Hawser from raising the counter by an insert, and the ships have no row of x_u to update.
    create(world, "x_t", more=", CHECK (vessel <> '')")
    create(world, "x_u", "INT")
    create(world, "x_small", "MEDIUMINT")
    for table in ("x_t", "x_u"):
        world.fill(table, "n + 1, 'ship-9'", 4100, SHORE)
    for site in (SHIP, OTHER_SHIP):
        world.sql(site, f"INSERT INTO x_t VALUES (-1, '{site}')")
    rules = [world.rule(table, **OWN_ROWS) for table in ("x_t", "x_u")]
    assert "cannot be published yet" in world.hawser("rules", "apply", world.rule_file(*rules), "--dry-run")
    assert "hawser nodes keys shore" in world.publish(*rules, status=2)
    offsets = world.interleave(SHORE, SHIP)
    assert "room for only 4,194 keys" in world.publish(world.rule("x_small", **OWN_ROWS), status=2)
    assert world.named("--   fleet.x_small.id (MEDIUMINT) has room for 4,194") in world.hawser("nodes", "keys", SHIP)
    refusal = world.publish(*rules, status=2)
    assert f"hawser nodes keys {OTHER_SHIP}" in refusal
    assert "(INT) on the shore has room for only 1,073,741 keys" in refusal
    offsets |= world.interleave(OTHER_SHIP)
    world.publish(*rules)
    assert len(set(offsets.values())) == 3
    persisted = "SELECT variable_value FROM performance_schema.persisted_variables WHERE variable_name LIKE 'auto_inc%'"
    assert set(world.sql(SHIP, persisted, user="root")) == {("2000",), (str(offsets[SHIP]),)}

    for _ in range(2):
        with world.offline(SHIP, OTHER_SHIP):
            for site in SITES:
                row = f"(vessel) VALUES ('{SHIP if site == SHORE else site}')"
                world.sql(site, f"INSERT INTO x_t {row}; INSERT INTO x_u {row}")
        world.wait()
    for table in ("x_t", "x_u"):
        new = world.sql(SHORE, f"SELECT id % 2000, COUNT(*) FROM {table} WHERE id > 4100 GROUP BY 1")
        assert (dict(new), world.conflicts(rule=table)) == (dict.fromkeys(offsets.values(), 2), [])
    assert world.alerts("keys_not_apart") == []
    # The step also holds for a table that no rule syncs.
    eventually(lambda: world.named("x_small.id (MEDIUMINT), about 4,000") in messages(world, "keys_running_out", SHIP))
    for site in SITES:
        world.sql(site, "DROP TABLE x_small")


def test_lost_settings_stray_keys_and_a_filling_column_are_reported_and_stop_no_change(world):
    create(world, "x_t", "INT")
    world.interleave()
    world.publish(world.rule(**OWN_ROWS))
    world.sql(SHIP, "SET GLOBAL auto_increment_increment = 1, GLOBAL auto_increment_offset = 1", user="root")
    world.sql(SHIP, f"INSERT INTO x_t (vessel) VALUES ('{SHIP}')")
    # This row goes to no ship, but its key is taken.
    world.sql(SHORE, "SET auto_increment_offset = 900; INSERT INTO x_t (vessel) VALUES ('none')")
    world.sql(OTHER_SHIP, "ALTER TABLE x_t AUTO_INCREMENT = 1200000000")
    eventually(lambda: f"hawser nodes keys {SHIP}" in messages(world, "keys_not_apart", SHIP))
    eventually(lambda: "A session on the shore" in messages(world, "keys_not_apart", None))
    eventually(lambda: "t.id (INT), about 400,000 keys left" in messages(world, "keys_running_out", OTHER_SHIP))
    status = world.hawser("status", "--problems", status=1)
    assert all(text in status for text in ("auto_increment_increment = 1", "A session on the shore", "running out"))
    assert "SET PERSIST auto_increment_increment = 2000" in world.ship("status")
    for findings in (json.loads(world.ship("doctor", "--json", status=1)), world.json("doctor", status=1)):
        assert any((found["check"], found["level"]) == ("keys", "error") and found["fix"] for found in findings)
    assert world.sql(SHORE, f"SELECT id FROM x_t WHERE vessel = '{SHIP}'") == [(1,)]

    world.interleave(SHIP)
    eventually(lambda: not messages(world, "keys_not_apart", SHIP))
    world.sql(SHIP, f"INSERT INTO x_t VALUES (7000, '{SHIP}')")
    eventually(lambda: f"A session on {SHIP}" in messages(world, "keys_not_apart", SHIP))
    world.hawser("rules", "retire", "x_t", "--wait")
    world.sql(OTHER_SHIP, "DROP TABLE x_t")
    eventually(lambda: not (world.alerts("keys_not_apart") or world.alerts("keys_running_out")))


def test_a_stored_version_with_only_the_sentence_keeps_running_and_a_new_one_is_refused(world):
    create(world, "x_t")
    rule = world.rule(**BOTH, keys_kept_apart="Each site has a range.")
    # Release 0.1.0 stored such versions.
    world.hawser("rules", "apply", world.rule_file(rule | {"direction": "up"}))
    world.inside.postgres(
        """UPDATE rule_versions SET checks_keys = false, definition = definition || '{"direction": "both"}'
        WHERE rule = $1""",
        world.named("x_t"),
    )
    assert f"Active on {SHIP}." in world.publish(rule)
    assert "keys_kept_apart is not enough" in world.publish(rule | {"priority": "low"}, status=2)
    assert len(world.json("rules", "show", "x_t")["versions"]) == 1
