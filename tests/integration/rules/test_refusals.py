"""A rule that could not sync safely is refused, with its file, its line, the cause and the fix."""

import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE
from tests.integration.rules.tables import PLAIN

AUTO_KEYED = "id INT AUTO_INCREMENT PRIMARY KEY, n INT"
NOTED = {"keys_kept_apart": "Each site has a range."}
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
    "counter on every ship": (AUTO_KEYED, KEYED, {"nodes": None}, 3, 'AUTO_INCREMENT key "id" on ship-1'),
    "counter on the shore": (KEYED, AUTO_KEYED, {"nodes": [SHIP, OTHER_SHIP]}, 3, "keys: interleaved"),
    "sentence alone": (AUTO_KEYED, AUTO_KEYED, BOTH | NOTED, 3, "keys_kept_apart is not enough"),
    "sentence alone on the ships": (AUTO_KEYED, KEYED, NOTED | {"nodes": None}, 3, 'key "id" on ship-1'),
    "counter both ways": (AUTO_KEYED, AUTO_KEYED, BOTH, 3, 'AUTO_INCREMENT key "id"'),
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


def test_a_two_way_rule_may_allow_cascades(world):
    output = world.sync(f"CREATE TABLE x_t ({CASCADING})", allow_cascade=True, **BOTH)
    assert "warning" not in output
    assert f"Active on {SHIP}." in output


def test_an_auto_increment_key_is_allowed_where_keys_cannot_clash(world):
    world.create(f"CREATE TABLE x_t ({AUTO_KEYED}); CREATE TABLE x_u ({KEYED})")
    apart = world.rule("x_u", nodes=[SHIP, "ship-9"], keys_kept_apart="The application gives each ship a range.")
    assert f"Active on {SHIP}." in world.publish(world.rule(), apart)


def test_a_file_is_stored_whole_or_not_at_all_and_rules_may_not_overlap(world):
    world.create(f"{PLAIN}; CREATE TABLE x_u (id INT PRIMARY KEY)")
    world.publish(world.rule(filter={"status": "open"}))
    output = world.publish(world.rule("x_u"), world.rule(name="x_again", filter={"status": "OPEN"}), status=2)
    assert world.named('rules.yaml:21: rule "x_again" and rule "x_t" could both handle one row') in output
    assert [rule["name"] for rule in world.json("rules", "list") if world.prefix in rule["name"]] == [
        world.named("x_t")
    ]


def test_a_database_that_is_not_captured_is_refused(world):
    ddl = "CREATE DATABASE x_db; CREATE TABLE x_db.t (id INT PRIMARY KEY); GRANT SELECT ON x_db.* TO hawser"
    for site in (SHIP, SHORE):
        world.sql(site, ddl, user="root")
    assert "HAWSER_DATABASES" in world.publish(world.rule(columns=["id"]) | {"table": "x_db.t"}, status=2)
