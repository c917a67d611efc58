"""A rule goes through versions: approval, rollback, backfill, and a rollout to one ship at a time."""

import pytest

from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, both_ways, eventually

TABLE = "CREATE TABLE x_t (id INT PRIMARY KEY, kind INT, note VARCHAR(20), extra VARCHAR(20))"
ROWS = "INSERT INTO x_t VALUES (1, 1, 'a', 'A'), (2, 2, 'b', 'B'), (3, 3, 'c', 'C')"
NARROW = ["id", "kind", "note"]
LOAD = {"initial_load": None}


def states(world):
    return [version["state"] for version in world.json("rules", "show", "x_t")["versions"]]


def rollout(world):
    return {node["node"]: node for node in world.json("rules", "rollout", "x_t")}


def test_a_version_goes_from_draft_to_retired_and_each_step_is_audited(world):
    world.create(TABLE)
    world.hawser("rules", "apply", world.rule_file(world.rule(columns=NARROW)))
    assert states(world) == ["draft"]
    world.hawser("rules", "approve", "x_t")
    assert (states(world), rollout(world)) == (["approved"], {})
    world.hawser("rules", "publish", "x_t", "--wait")
    assert "no version before 1" in world.hawser("rules", "rollback", "x_t", status=2)
    world.publish(world.rule())
    assert (states(world), rollout(world)[SHIP]["active_version"]) == (["retired", "published"], 2)

    world.hawser("rules", "rollback", "x_t", "--wait")
    assert (states(world), rollout(world)[SHIP]["active_version"]) == (["published", "retired"], 1)
    world.write(ROWS)
    world.wait()
    assert world.read("SELECT DISTINCT extra FROM x_t") == [(None,)]
    assert "Fills extra" in world.hawser("rules", "rollback", "x_t", "--to", 2, "--wait")
    world.assert_equal()
    world.hawser("rules", "retire", "x_t", "--wait")
    assert states(world) == ["retired", "retired"]
    steps = ["store", "approve", "publish"] * 2 + ["rollback", "rollback", "retire"]
    assert world.audit() == [("admin", f"rule.{step}") for step in steps]


@both_ways
def test_a_dry_run_says_what_differs_and_a_wider_version_backfills(world):
    world.load(TABLE, ROWS, columns=NARROW, filter={"kind": [1]})
    assert world.read("SELECT * FROM x_t") == [(1, 1, "a", None)]
    wider = world.rule(filter={"kind": [1, 2]}, **LOAD)
    output = world.hawser("rules", "apply", world.rule_file(wider), "--dry-run")
    for line in ("would become version 2", "+ column extra", "~ filter:", "Loads ", "Fills extra"):
        assert line in output
    assert (states(world), "stay on the target" in output) == (["published"], False)
    world.publish(wider)
    assert world.read("SELECT * FROM x_t") == [(1, 1, "a", "A"), (2, 2, "b", "B")]

    output = world.publish(world.rule(filter={"kind": 2}, **LOAD))
    assert ("Loads nothing" in output, "stay on the target as they are" in output) == (True, True)
    world.write("UPDATE x_t SET note = 'z'")
    world.wait()
    assert (world.read("SELECT id, note FROM x_t"), world.verify()) == ([(1, "a"), (2, "z")], {})
    assert (len(world.loads()), world.conflicts()) == (2, [])


@both_ways
def test_a_ship_that_missed_several_versions_catches_up(world):
    world.load(TABLE, ROWS, columns=["id", "kind"], filter={"kind": [1]})
    with world.offline():
        for settings in ({"columns": NARROW, "filter": {"kind": [1]}}, {"columns": NARROW}, {}):
            world.write(
                "UPDATE x_t SET note = CONCAT(note, '+'); INSERT INTO x_t SELECT MAX(id) + 1, 1, 'n', 'N' FROM x_t"
            )
            world.hawser("rules", "apply", world.rule_file(world.rule(**settings, **LOAD)), "--publish")
            version = len(states(world))
            eventually(lambda: rollout(world)[SHIP]["wanted_version"] == version)  # noqa: B023
        assert (rollout(world)[SHIP]["active_version"], rollout(world)[SHIP]["reason"][:16]) == (1, "Has not answered")
        world.write("DELETE FROM x_t WHERE id = 1")
    world.assert_equal()
    assert rollout(world)[SHIP]["active_version"] == 4
    assert {event["rule_version"] for event in world.events("--key", 4)} == {1}


@pytest.mark.parametrize("way", ["up", "down", "both"])
@pytest.mark.thorough("down")
def test_an_application_is_upgraded_across_the_fleet(world, way):
    """The shore gains a column, and each ship takes the new version once it has it too."""
    world.set_direction("up" if way == "up" else "down")
    ddl = "CREATE TABLE x_t (id INT PRIMARY KEY, vessel VARCHAR(9), note VARCHAR(20))"
    settings = {"nodes": [SHIP, OTHER_SHIP], "filter": {"vessel": "$node.id"}} | (BOTH if way == "both" else {})
    world.sql(OTHER_SHIP, ddl)
    world.sync(ddl, **settings)
    writers = {ship: ship if way == "up" else SHORE for ship in (SHIP, OTHER_SHIP)}
    for at, (ship, site) in enumerate(writers.items()):
        world.sql(site, f"INSERT INTO x_t VALUES ({at}, '{ship}', 'old')")
    world.wait()

    upgrade = "ALTER TABLE x_t ADD grade INT NOT NULL DEFAULT 0"
    world.sql(SHORE, upgrade + ("" if way == "up" else "; UPDATE x_t SET grade = 7"))
    second = world.rule(columns=["id", "vessel", "note", "grade"], **settings)
    assert 'column "grade"' in world.publish(second, status=2)
    assert {(node["state"], node["active_version"]) for node in rollout(world).values()} == {("refused", 1)}
    assert "does not have" in world.hawser("rules", "rollout", "x_t")

    for ship, site in writers.items():
        world.sql(ship, upgrade + ("; UPDATE x_t SET grade = 7" if way == "up" else ""))
        world.sql(ship if way == "both" else site, f"UPDATE x_t SET note = 'new' WHERE vessel = '{ship}'")
        eventually(lambda: rollout(world)[ship]["active_version"] == 2)  # noqa: B023
        world.sql(writers[OTHER_SHIP], f"UPDATE x_t SET note = CONCAT(note, '!') WHERE vessel = '{OTHER_SHIP}'")
        world.wait()
        assert world.sql(ship, "SELECT grade FROM x_t") == [(7,)]
        if ship == SHIP:
            assert world.sql(OTHER_SHIP, "SELECT note FROM x_t") == [("old!",)]
    assert world.sql(SHORE, "SELECT note, grade FROM x_t") == [("new", 7), ("new!", 7)]
    assert (world.conflicts(), world.verify(), world.verify(node=OTHER_SHIP)) == ([], {}, {})
