"""A trigger that both ends have does not act twice, or start a false conflict, unnoticed."""

from hawser.core.apply.triggers import GUARD
from tests.integration.conflicts.test_merging import write_offline
from tests.integration.harness.world import BOTH, SHIP, SHORE, both_ways, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, status VARCHAR(9), version CHAR(36), local INT)"
AUDIT = "INSERT INTO x_audit VALUES (UUID(), NEW.status)"
LISTED = ["id", "status", "version"]


def test_the_author_and_the_approver_learn_which_triggers_act_twice_and_the_line_cures_that(world):
    world.create(
        f"{TABLE}; CREATE TABLE x_audit (id CHAR(36) PRIMARY KEY, status VARCHAR(9));"
        f"CREATE TRIGGER x_auditing AFTER UPDATE ON x_t FOR EACH ROW {AUDIT};"
        "CREATE TRIGGER x_harmless BEFORE UPDATE ON x_t FOR EACH ROW SET NEW.local = 1"
    )
    world.sql(SHIP, "CREATE TRIGGER x_on_board BEFORE UPDATE ON x_t FOR EACH ROW SET NEW.version = UUID()")
    file = world.rule_file(world.rule(columns=LISTED, **BOTH), world.rule("x_audit"))

    def named_in(output):
        return [name for name in ("auditing", "harmless", "on_board") if world.named(f'"x_{name}"') in output]

    dry_run = world.hawser("rules", "apply", file, "--dry-run")
    assert (named_in(dry_run), GUARD in dry_run, "rules.yaml:3: warning:" in dry_run) == (["auditing"], True, True)
    proposal = world.json("rules", "apply", file)["proposal"]
    assert named_in(world.hawser("rules", "review", proposal)) == ["auditing"]
    published = world.hawser("rules", "publish", "--proposal", proposal, "--wait")
    assert (named_in(published), published.count(f"This is so on {SHIP}.")) == (["auditing", "on_board"], 2)

    guarded = f"CREATE TRIGGER x_auditing AFTER UPDATE ON x_t FOR EACH ROW {GUARD} {AUDIT}; END IF"
    world.create(f"DROP TRIGGER x_auditing; {guarded}")
    assert named_in(world.hawser("rules", "apply", file, "--dry-run")) == []
    world.write("INSERT INTO x_t (id) VALUES (1); UPDATE x_t SET status = 'approved'")
    world.assert_equal("x_audit")
    assert world.count("x_audit") == 1
    eventually(lambda: named_in(world.hawser("rules", "rollout", "x_t")) == ["on_board"])


@both_ways
def test_a_trigger_that_changes_a_synced_value_is_named(world):
    world.create(f"{TABLE}; CREATE TRIGGER x_stamp BEFORE UPDATE ON x_t FOR EACH ROW SET NEW.version = UUID()")
    world.publish(world.rule(columns=LISTED, **BOTH | {"conflict": "shore_wins"}))
    world.write("INSERT INTO x_t (id) VALUES (1), (2), (3); UPDATE x_t SET status = 'a' WHERE id < 3")
    world.wait()
    stamp = world.named('"x_stamp"')
    assert sorted(event["key"] for event in world.events() if stamp in (event["reason"] or "")) == ["1", "2"]
    (alert,) = world.alerts("trigger_changed_row", "x_t")
    assert [words in alert["message"] for words in (stamp, '"version"', GUARD)] == [True] * 3
    world.write("UPDATE x_t SET status = 'b' WHERE id = 1")
    world.wait()
    (conflict,) = world.conflicts()
    assert stamp in conflict["summary"]

    world.create("DROP TRIGGER x_stamp")
    world.resolve(conflict, "--take", "ship")
    world.wait()
    world.verify("--repair", "--from", "ship")
    assert (world.verify(), world.alerts("trigger_changed_row", "x_t")) == ({}, [])


def test_a_load_names_a_trigger_that_changes_its_rows(world):
    stamp = "CREATE TRIGGER x_stamp BEFORE INSERT ON x_t FOR EACH ROW SET NEW.version = UUID()"
    world.load(TABLE, "INSERT INTO x_t (id) VALUES (1)", f"{TABLE}; {stamp}")
    assert [world.named('"x_stamp"') in alert["message"] for alert in world.alerts("trigger_changed_row", "x_t")] == [
        True
    ]


def test_a_verdict_fires_no_trigger_on_an_end_whose_row_it_does_not_change(world):
    """The capture and a SELECT spell one JSON value differently, which must not count as a change."""
    world.sync(
        "CREATE TABLE x_t (id INT PRIMARY KEY, n INT, doc JSON, price DECIMAL(5, 2), at TIMESTAMP(6) NOT NULL"
        " DEFAULT CURRENT_TIMESTAMP(6) ON UPDATE CURRENT_TIMESTAMP(6))",
        **BOTH,
    )
    world.fill("x_t", """n, 0, '{"b": 1.50, "a": [1e2, "é"]}', 1.5, NOW()""", 4)
    world.wait()
    for site in (SHIP, SHORE):
        world.count_effects(site)
    edits = "UPDATE x_t SET n = {} WHERE id IN (1, 2)"
    write_offline(world, (SHIP, edits.format(1)), (SHORE, edits.format(2)))
    conflicts = {conflict["key"]: conflict for conflict in world.conflicts()}
    world.resolve(conflicts["1"], "--take", "ship")
    world.resolve(conflicts["2"], "--take", "shore")
    world.wait()
    assert {conflict["state"] for conflict in world.conflicts()} == {"CONFIRMED"}
    assert (world.effects(SHORE), world.effects(SHIP)) == ([("update", 1)], [("update", 2)])
