"""`hawser rules draft` writes a new user's first rules from a live schema."""

import pytest
import yaml

from tests.integration.harness.world import SHIP, SHORE


def related_tables(count):
    """Returns the DDL of tables that each refer to one or two earlier ones. The first refers to the last."""
    tables = ["CREATE TABLE x_t0 (id INT AUTO_INCREMENT PRIMARY KEY, a INT, b INT, name VARCHAR(40) NOT NULL)"]
    for at in range(1, count):
        keys = f"FOREIGN KEY (a) REFERENCES x_t{at // 2} (id), FOREIGN KEY (b) REFERENCES x_t{at - at % 3} (id)"
        tables.append(tables[0].replace("x_t0", f"x_t{at}")[:-1] + f", {keys})")
    return ";".join([*tables, f"ALTER TABLE x_t0 ADD FOREIGN KEY (a) REFERENCES x_t{count - 1} (id)"])


@pytest.mark.parametrize("way", ["down", "up"])
@pytest.mark.thorough("down")
def test_drafted_rules_are_applied_loaded_and_verified_equal(world, way):
    world.set_direction(way)
    tables = [f"x_t{at}" for at in range(12)]
    world.create(related_tables(12))
    for table in tables:
        world.fill(table, "n + 1, NULL, NULL, MD5(n)", 300)
    world.write(";".join(f"UPDATE {table} SET a = 301 - id, b = 1 + id % 7" for table in tables))
    # The sandbox has two ships, and only one has these tables.
    (world.folder / "rules.yaml").write_text(
        world.hawser("rules", "draft", *(f"fleet.{table}" for table in tables), "--node", SHIP)
    )
    assert "Loaded 3,600 rows" in world.hawser("rules", "apply", world.folder / "rules.yaml", "--publish", "--wait")
    report = world.json("verify", "--node", SHIP)
    assert (len(report["snapshots"]), report["missing"], report["extra"], report["different"]) == (12, 0, 0, 0)
    world.assert_equal(*tables)


def test_a_draft_of_dozens_of_tables_is_valid_and_says_what_it_left_out(world):
    database = world.named("x_db")
    odd = """
        CREATE TABLE nokey (n INT); CREATE TABLE old (id INT PRIMARY KEY) ENGINE = MyISAM; CREATE VIEW seen AS SELECT 1;
        CREATE TABLE `船员 #1: a.b` (`no` CHAR(9) PRIMARY KEY, `007` INT, `a, b` INT, `null` INT, 密码 TEXT, photo BLOB,
          passport_no CHAR(9), scan LONGBLOB NOT NULL, twice INT AS (`007` * 2))"""
    ((host,),) = world.sql(SHORE, "SELECT host FROM mysql.user WHERE user = 'hawser'", user="root")
    grant = f"GRANT SELECT ON {database}.* TO hawser@'{host}'"
    world.sql(SHORE, f"CREATE DATABASE {database}; USE {database}; {related_tables(36)}; {odd}; {grant}", user="root")
    try:
        assert "does not capture" in world.hawser("rules", "draft", database, "--direction", "down", status=2)
        draft = world.json("rules", "draft", f"{database}.*", "--keys-kept-apart", "Each ship: its own offset")
        (world.folder / "rules.yaml").write_text(draft["text"], "utf-8")
        assert len(world.json("rules", "apply", world.folder / "rules.yaml", "--dry-run")["rules"]) == 37
    finally:
        world.sql(
            SHORE,
            f"DROP DATABASE {database}; {grant.replace('GRANT', 'REVOKE').replace(' TO ', ' FROM ')}",
            user="root",
        )
    reasons = {name.partition(".")[2]: why for name, why in draft["left_out"].items()}
    assert reasons == {
        "nokey": "it has no primary key, and no unique index of NOT NULL columns. Add one.",
        "old": "it is a MyISAM table, with no transactions.",
        "seen": "it is a view.",
    }
    rules = yaml.safe_load(draft["text"])["rules"]
    (crew,) = (rule for rule in rules if "船员" in rule["name"])
    assert crew["columns"] == ["no", "007", "a, b", "null", "scan"]
    assert ({rule["direction"] for rule in rules}, draft["text"].count("APPROVE")) == ({"up"}, 1)
    assert "# - 密码  # sensitive" in draft["text"]


def test_a_two_way_rule_is_drafted_only_on_request_and_a_misspelt_table_gets_a_suggestion(world):
    world.create("CREATE TABLE x_orders (id CHAR(36) PRIMARY KEY, n INT)")
    text = world.hawser("rules", "draft", "x_orders", "--direction", "BOTH", "--node", SHIP)
    (world.folder / "rules.yaml").write_text(text)
    world.hawser("rules", "apply", world.folder / "rules.yaml", "--publish", "--wait")
    assert [world.flow("x_orders", direction=way)["state"] for way in ("up", "down")] == ["active"] * 2
    assert world.named('mean "fleet.x_orders"') in world.hawser("rules", "draft", "fleet.x_order", status=2)
