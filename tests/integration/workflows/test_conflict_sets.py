"""A storm of conflicts is decided in sets, each conflict once, and one that is stuck holds up no other."""

import pytest

from tests.integration.conflicts.test_conflicts import LAST_WRITE, TABLE
from tests.integration.harness.world import BOTH, SHIP, SHORE, eventually
from tests.integration.workflows import histories

OWN_WORKFLOWS = 20


def clash_offline(world, rows, ship_time="'2022-01-01'", **policy):
    """Both ends change every row. The link stays down, and the ship's change is the later one for even keys."""
    world.sync(TABLE, **BOTH | {"conflict": LAST_WRITE | policy})
    world.fill("x_t", "n, 'A', '2020-01-01'", rows, SHORE)
    world.wait()
    for site in (SHIP, SHORE):
        world.count_effects(site)
    world.fleet.link(SHIP, up=False)
    world.sql(SHIP, f"UPDATE x_t SET v = 'hush ship', at = {ship_time}")
    world.sql(SHORE, "UPDATE x_t SET v = 'hush shore', at = IF(id % 2, '2023-01-01', '2021-01-01')")


def history(world, workflow):
    return world.inside.temporal(lambda client: client.get_workflow_handle(workflow).fetch_history())


def assert_later_writes_won_once(world, keys):
    expected = [(key, "hush shore" if key % 2 else "hush ship") for key in keys]
    for site, written in ((SHIP, 1), (SHORE, 0)):
        assert [row for row in world.sql(site, "SELECT id, v FROM x_t ORDER BY id") if row[0] in keys] == expected
        assert sorted(world.effects(site)) == [("update", key) for key in keys if key % 2 == written]


def test_a_storm_is_decided_in_sets_and_only_a_conflict_for_a_person_gets_a_workflow(world):
    rows, manual = 330, (100, 301)
    clash_offline(world, rows, ship_time=f"IF(id IN {manual}, NULL, '2022-01-01')")
    world.fleet.link(SHIP, up=True)
    world.wait()

    conflicts, set_id = world.conflicts(), f"conflict_set/{SHIP}/{world.named('x_t')}"
    waiting = [conflict for conflict in conflicts if conflict["state"] != "CONFIRMED"]
    assert (len(conflicts), sorted(int(conflict["key"]) for conflict in waiting)) == (rows, list(manual))
    assert_later_writes_won_once(world, [key for key in range(rows) if key not in manual])
    assert world.audit().count(("hawser", "conflict.decide")) == rows - len(manual)
    in_set = [conflict for conflict in conflicts if conflict["workflow"] == set_id]
    assert len(in_set) == rows - OWN_WORKFLOWS - len(manual)
    assert {tuple(conflict["states"]) for conflict in in_set} == {
        ("DETECTED", "AUTO_ARBITRATING", "DECIDED", "NOTIFIED", "CONFIRMED")
    }
    assert set_id in world.hawser("where", "x_t", in_set[0]["key"], "--json")

    own = sorted(conflict["workflow"] for conflict in waiting)
    eventually(lambda: sorted(world.inside.running(f"HawserRule = '{world.named('x_t')}'")) == own)
    assert histories.states(history(world, own[0])) == ["DETECTED", "AUTO_ARBITRATING", "AWAITING_MANUAL"]
    assert world.sql(SHORE, "SELECT stream FROM hawser.ledger WHERE stream IN %s", [ledger_rows(in_set)], "root") == []

    storm = history(world, set_id)
    told = " ".join(text for _, text in histories.transitions(storm))
    assert ("CONFIRMED, took ship, by hawser" in told, "CONFIRMED, took shore, by hawser" in told) == (True, True)
    assert len(histories.steps(storm)) < rows / 3
    assert b"hush" not in b"".join(event.SerializeToString() for event in storm.events)
    histories.record("real/ConflictSet", storm)


def ledger_rows(conflicts):
    return [f"verdict:{conflict['id']}" for conflict in conflicts]


@pytest.mark.long
def test_a_verdict_that_waits_for_a_lock_leaves_its_set_and_a_crash_in_a_set_doubles_no_write(world):
    rows, stuck = 60, 40
    clash_offline(world, rows)
    world.sql(
        SHORE,
        "CREATE TABLE x_lock (n INT PRIMARY KEY); INSERT INTO x_lock VALUES (0);"
        f"CREATE TRIGGER x_locking BEFORE UPDATE ON x_t FOR EACH ROW UPDATE x_lock SET n = n WHERE NEW.id = {stuck}",
    )
    with world.cursor(SHORE) as holder:
        holder.execute("BEGIN")
        holder.execute(world.named("SELECT * FROM x_lock FOR UPDATE"))
        # The set's verdicts commit in MySQL, and the worker dies before PostgreSQL has recorded that.
        recording = f"NEW.rule = '{world.named('x_t')}' AND NEW.in_set AND NEW.sent"
        with world.inside.postgres_failing("UPDATE", "conflicts", recording) as has_failed:
            world.fleet.link(SHIP, up=True)
            eventually(has_failed)
            world.fleet.kill("shore/worker")
        world.fleet.up()
        eventually(lambda: len(world.conflicts("--state", "CONFIRMED")) == rows - 1)
        (waiting,) = world.conflicts("--key", stuck)
        assert (waiting["state"], waiting["workflow"]) == ("NOTIFIED", f"conflict/{waiting['id']}")
        # Its first failure may have been another, since the new worker's intake starts late.
        eventually(lambda: f"Its row has the key {stuck}." in world.conflicts("--key", stuck)[0]["summary"])
    world.wait()
    assert [conflict["state"] for conflict in world.conflicts()] == ["CONFIRMED"] * rows
    assert_later_writes_won_once(world, range(rows))


@pytest.mark.long
@pytest.mark.light
def test_conflicts_in_a_set_escalate_while_their_ship_cannot_apply_the_verdicts(world):
    rows = 30
    clash_offline(world, rows, escalate_after="8s")
    pause = "IF @hawser_applying THEN DO GET_LOCK('x_gate', 120), RELEASE_LOCK('x_gate'); END IF"
    world.sql(SHIP, f"CREATE TRIGGER x_pause BEFORE UPDATE ON x_t FOR EACH ROW {pause}")
    with world.cursor(SHIP) as gate:
        gate.execute(world.named("DO GET_LOCK('x_gate', 0)"))
        world.fleet.link(SHIP, up=True)
        (overdue,) = eventually(lambda: [it for it in world.conflicts("--key", rows - 1) if it["overdue"]])
        assert (overdue["state"], overdue["workflow"].partition("/")[0]) == ("NOTIFIED", "conflict_set")
        assert world.alerts("conflict_overdue", "x_t")
    world.wait()
    assert world.alerts("conflict_overdue", "x_t") == []
    assert_later_writes_won_once(world, range(rows))
