"""People look at conflicts and decide them."""

from concurrent.futures import ThreadPoolExecutor

from tests.integration.conflicts.test_conflicts import clash, values
from tests.integration.harness.calling import client
from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE


def audit(world):
    """Returns the actor, action, subject and detail of each audit entry about the rule's conflicts."""
    entries = world.json("audit", "list", "--rule", "x_t")
    return [
        (entry["actor"], entry["action"], entry["subject"], entry["detail"])
        for entry in entries
        if entry["action"].startswith("conflict")
    ]


def test_ac_006_a_person_sees_both_rows_and_takes_a_side_for_each_column(world):
    (conflict,) = clash(world)
    assert {name: conflict[name] for name in ("rule", "node", "key", "state", "supersedes")} == {
        "rule": world.named("x_t"),
        "node": SHIP,
        "key": "1",
        "state": "AWAITING_MANUAL",
        "supersedes": None,
    }
    assert values(world) == ["ship", "shore"]
    assert world.conflicts("--state", "awaiting_manual", "--node", SHIP) == [conflict]
    assert world.conflicts("--state", "CONFIRMED") == world.conflicts("--node", OTHER_SHIP) == []

    lines = [line.split() for line in world.hawser("conflicts", "show", conflict["id"]).splitlines()]
    for line in (["id", "1", "1", "1"], ["*", "v", "ship", "shore", "A"], ["(written", "by)", SHIP, SHORE]):
        assert line in [words[: len(line)] for words in lines]
    assert next(line for line in lines if line[:2] == ["(written", "at)"]).count("UTC") == 2

    assert "differ too: at" in world.resolve(conflict, "--column", "v=ship", status=2)
    assert 'has no column "vv"' in world.resolve(conflict, "--take", "ship", "--column", "vv=ship", status=2)
    assert "reason" in world.hawser("conflicts", "resolve", conflict["id"], "--take", "ship", "--reason", " ", status=2)
    assert "no conflict 0" in world.resolve({"id": 0}, "--take", "ship", status=2)
    world.resolve(conflict, "--column", "V=Ship", "--column", "at=shore")
    world.wait()
    assert [world.sql(site, "SELECT v, YEAR(at) FROM x_t") for site in (SHIP, SHORE)] == [[("ship", 2022)]] * 2
    detail = f"took columns at revision {conflict['revision']}: Looked at."
    assert audit(world) == [("admin", "conflict.decide", f"conflict {conflict['id']}", detail)]
    shown = world.json("conflicts", "show", conflict["id"])
    assert [shown[side]["row"]["v"] for side in ("ship", "shore", "verdict")] == ["ship", "shore", "ship"]


def test_a_decision_on_a_stale_revision_is_refused(world):
    (conflict,) = clash(world)
    world.sql(SHIP, "UPDATE x_t SET v = 'newer'")
    world.wait()
    seen = conflict["revision"]
    assert f"at revision {seen + 1}, not {seen}" in world.resolve(
        conflict, "--take", "ship", "--revision", seen, status=1
    )
    assert (audit(world), values(world)) == ([], ["newer", "shore"])
    world.resolve(conflict, "--take", "ship", "--revision", seen + 1)
    world.wait()
    assert values(world) == ["newer", "newer"]


def test_of_two_people_who_decide_at_once_one_wins_and_the_other_is_told(world):
    conflicts, token = clash(world, range(5)), world.add_user("x_desk", "arbiter")
    people = {"ship": world.named("x_desk"), "shore": "admin"}
    apis = {"ship": client(world, "api", token), "shore": client(world, "api", world.layout.description()["token"])}
    winners = {}
    with ThreadPoolExecutor(2) as pool:
        for conflict in conflicts:
            path = f"/v1/conflicts/{conflict['id']}/resolve"
            calls = {
                side: pool.submit(api.post, path, json={"take": side, "reason": "Mine."}) for side, api in apis.items()
            }
            won, lost = sorted(calls, key=lambda side: calls[side].result().status_code)
            assert (calls[won].result().status_code, calls[lost].result().status_code) == (200, 409)
            assert f"already been decided by {people[won]}" in calls[lost].result().json()["error"]
            winners[int(conflict["key"])] = won
    world.wait()
    assert values(world) == [",".join(winners[key] for key in range(5))] * 2
    assert [entry[0] for entry in audit(world)] == [people[side] for side in winners.values()]
    assert client(world, "api").post(path, json={"take": "ship", "reason": "None."}).status_code == 401


def test_bulk_resolution_has_a_dry_run_and_a_cancelled_conflict_stays_listed_as_diverged(world):
    cancelled, *others = clash(world, range(4))
    world.hawser("conflicts", "cancel", cancelled["id"])
    assert "already been cancelled by admin" in world.resolve(cancelled, "--take", "ship", status=1)

    bulk = ("conflicts", "resolve", "--rule", "x_t", "--node", SHIP, "--take", "shore", "--reason", "The office knows.")
    assert "Would resolve 3 conflicts" in world.hawser(*bulk, "--dry-run")
    assert world.json(*bulk, "--dry-run")["conflicts"] == others == world.conflicts("--state", "AWAITING_MANUAL")
    assert [entry[1] for entry in audit(world)] == ["conflict.cancel"]
    assert "Resolved 3 conflicts" in world.hawser(*bulk)
    world.wait()
    assert [entry[1] for entry in audit(world)] == ["conflict.cancel", *["conflict.decide"] * 3]
    assert [(conflict["state"], conflict["diverged"]) for conflict in world.conflicts()] == [
        ("CANCELLED", True),
        *[("CONFIRMED", False)] * 3,
    ]
    assert values(world) == ["ship,shore,shore,shore", "shore,shore,shore,shore"]

    # The next write finds the difference again, and resolving that conflict clears `diverged`.
    world.sql(SHIP, "UPDATE x_t SET v = 'again' WHERE id = 0")
    world.wait()
    world.hawser(*bulk)
    world.wait()
    assert (world.dump(SHIP), {conflict["diverged"] for conflict in world.conflicts()}) == (world.dump(SHORE), {False})
