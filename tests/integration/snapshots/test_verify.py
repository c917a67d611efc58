"""A verification finds drift by comparing digests, and a repair corrects it through the applier."""

import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, both_ways, eventually
from tests.integration.snapshots.test_loads import ROW, TABLE, churn

DRIFT = (
    "DELETE FROM x_t WHERE id = 10; UPDATE x_t SET note = 'odd' WHERE id = 4000; INSERT INTO x_t VALUES (7001, 0, '')"
)
DIFFERENCES = {"missing": ["10"], "extra": ["7001"], "different": ["4000"]}


def seed(world, rows, **settings):
    """Fills both ends with the same rows, and publishes a rule with no initial load."""
    world.create(TABLE)
    for site in (SHIP, SHORE):
        world.fill("x_t", ROW, rows, site)
    world.publish(world.rule(**settings))


@both_ways
def test_verify_lists_the_keys_and_repair_deletes_only_when_allowed(world):
    seed(world, 5000)
    assert world.verify() == {}
    world.read(DRIFT)
    world.count_effects()
    assert world.verify(status=1) == DIFFERENCES
    text = world.hawser("verify", "x_t", "--node", SHIP, status=1)
    assert ("1 missing, 1 extra, 1 different" in text, "7001" in text, "--repair" in text) == (True, True, True)
    assert (world.effects(), "3 rows" in world.alerts("drift", "x_t")[0]["message"]) == ([], True)

    assert "needs --repair" in world.hawser("verify", "x_t", "--allow-deletes", status=2)
    other = "shore" if world.direction == "up" else "ship"
    assert f"goes {world.direction}" in world.hawser("verify", "x_t", "--repair", "--from", other, status=2)
    assert world.verify("--repair", status=1) == DIFFERENCES
    assert sorted(world.effects()) == [("insert", 10), ("update", 4000)]
    assert world.verify("--repair", "--allow-deletes") == {"extra": ["7001"]}
    world.assert_equal()
    assert (len(world.effects()), world.alerts("drift", "x_t")) == (3, [])
    assert {key for key, _ in world.results()} == {"10", "4000", "7001"}
    assert world.audit()[-2:] == [("admin", "verify.repair")] * 2


@pytest.mark.long
@both_ways
@pytest.mark.thorough("down")
def test_finding_and_repairing_three_rows_among_a_hundred_thousand_costs_under_200_kb(world):
    seed(world, 100_000)
    before = world.link_bytes()
    assert (world.verify(), world.link_bytes() - before < 25_000) == ({}, True)
    world.read(DRIFT.replace("4000", "150000"))
    world.wait()
    before = world.link_bytes()
    world.verify(status=1)
    differences = world.verify("--repair", "--allow-deletes")
    assert (world.link_bytes() - before < 200_000, differences) == (True, DIFFERENCES | {"different": ["150000"]})
    world.assert_equal()


@pytest.mark.parametrize("way", ["up", "down", "both"])
def test_under_live_writes_only_real_drift_is_found(world, way):
    world.set_direction("down" if way == "down" else "up")
    seed(world, 10_000, **BOTH if way == "both" else {})
    world.sql(SHORE if way != "down" else SHIP, "SET sql_log_bin = 0; INSERT INTO x_t VALUES (-1, 0, '')", user="root")
    world.fleet.link(SHIP, rtt=0.2)
    # On the two-way rule, the end that is compared is the one that writes.
    with world.writing(world.source, churn(10_000)) as written:
        differences = [world.verify(status=1) for _ in range(2)]
    assert (differences, written() > 50) == ([{"missing" if way == "both" else "extra": ["-1"]}] * 2, True)
    world.wait()
    assert world.conflicts() == []


def test_a_two_way_repair_needs_the_from_option_and_leaves_open_conflicts_alone(world):
    # With a sensitive column, the conflict's key is stored encrypted.
    seed(world, 100, **BOTH, sensitive=["note"])
    world.sql(SHIP, "SET sql_log_bin = 0; UPDATE x_t SET note = 'ship' WHERE id = 2", user="root")
    with world.offline():
        for site in (SHIP, SHORE):
            world.sql(site, f"UPDATE x_t SET note = '{site}' WHERE id = 4")
    world.wait()
    assert "--repair --from ship|shore" in world.hawser("verify", "x_t", "--node", SHIP, status=1)
    assert "--from ship or --from shore" in world.hawser("verify", "x_t", "--node", SHIP, "--repair", status=2)
    assert world.verify("--repair", "--from", "ship", status=1) == {"different": ["2", "4"]}
    assert world.sql(SHORE, "SELECT note FROM x_t WHERE id IN (2, 4)") == [("ship",), (SHORE,)]
    assert ([conflict["key"] for conflict in world.conflicts()], world.alerts("drift", "x_t")) == (["4"], [])


@pytest.mark.long
@pytest.mark.light
def test_a_write_to_the_target_after_it_was_compared_is_not_overwritten(world):
    seed(world, 10)
    world.read("UPDATE x_t SET note = 'drift' WHERE id = 2")
    world.fleet.link(SHIP, rtt=6)
    world.hawser("verify", "x_t", "--repair", "--timeout", 0, status=1)
    eventually(lambda: world.loads("--all")[-1]["different"])
    world.fleet.link(SHIP, up=False)
    world.read("UPDATE x_t SET note = 'later' WHERE id = 2")
    world.fleet.link(SHIP, up=True, rtt=0)
    world.wait()
    assert (world.read("SELECT note FROM x_t WHERE id = 2"), len(world.conflicts())) == ([("later",)], 1)


def test_other_ships_rows_in_a_shared_table_are_never_extra(world):
    world.sync_fleet(TABLE)
    world.write("INSERT INTO x_t VALUES (1, 0, '')")
    world.sql(OTHER_SHIP, "INSERT INTO x_t VALUES (2, 0, '')")
    world.wait()
    assert "were not sought" in world.hawser("verify", "x_t", "--repair", "--allow-deletes")
    assert world.read("SELECT id FROM x_t") == [(1,), (2,)]


@both_ways
def test_a_key_in_another_spelling_is_repaired(world):
    ddl = "CREATE TABLE x_t (k VARCHAR(9) COLLATE utf8mb4_0900_ai_ci PRIMARY KEY, n INT)"
    world.create(ddl)
    world.write("INSERT INTO x_t VALUES ('Abc', 1), ('é', 2)")
    world.read("INSERT INTO x_t VALUES ('aBC', 1), ('E', 3)")
    world.publish(world.rule())
    assert world.verify("--repair") == {"different": ["Abc", "é"]}
    world.assert_equal()


def test_a_rule_can_schedule_its_verification_and_drift_raises_an_alert(world):
    seed(world, 10, verify_every="1s")
    world.read("DELETE FROM x_t WHERE id = 2")
    (alert,) = eventually(lambda: world.alerts("drift", "x_t"))
    identifier = alert["message"].split()[-1]
    assert (alert["node"], world.json("loads", "show", identifier)["keys"][0]["key"]) == (SHIP, "2")


def test_a_verification_of_an_offline_ship_reports_no_counts_and_finishes_later(world):
    seed(world, 10)
    with world.offline():
        report = world.json("verify", "x_t", "--node", SHIP, "--timeout", 1, status=1)
    assert (report["done"], report["missing"]) == (False, None)
    eventually(lambda: world.loads("--all")[0]["state"] == "done")


@both_ways
def test_rejected_changes_are_resent_once_their_cause_is_cured(world):
    world.sync(TABLE, TABLE.replace("NOT NULL", "NOT NULL, CONSTRAINT x_small CHECK (n < 5)"))
    world.write(
        "INSERT INTO x_t VALUES (1, 1, ''), (2, 9, ''), (3, 1, ''), (4, 9, ''); UPDATE x_t SET n = 8 WHERE id = 3"
    )
    world.wait()
    world.read("UPDATE x_t SET note = 'drift' WHERE id = 1")
    assert sorted(world.rejections()) == ["2", "3", "4"]
    assert "still differ in 1 row" in world.hawser("events", "resend", "--rule", "x_t", "--key", 2, status=1)
    world.read("ALTER TABLE x_t DROP CHECK x_small")
    world.write("DELETE FROM x_t WHERE id = 4")
    assert "All are repaired" in world.hawser("events", "resend", "--rule", "x_t")
    assert world.read("SELECT * FROM x_t") == [(1, 1, "drift"), (2, 9, ""), (3, 8, "")]
    flow = world.flow()
    assert (flow["rejected"], flow["resent"], world.audit()[-1]) == (4, 4, ("admin", "events.resend"))
    assert "No rejected change" in world.hawser("events", "resend", "--rule", "x_t")
