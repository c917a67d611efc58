"""Hawser notices each disaster, and the runbook in docs/recovery.md recovers from it."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest
import trustme

from hawser.sandbox.process import child_environment
from hawser.sandbox.servers import HAWSER_SHIP
from tests.integration.harness.calling import client
from tests.integration.harness.disasters import await_healing, restored, stopped
from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually

pytestmark = [pytest.mark.long, pytest.mark.light]
# The ship that the disasters happen to, and its client.
VICTIM, CLIENT = OTHER_SHIP, f"{OTHER_SHIP}/client"


@pytest.fixture
def world(world):
    """The shared sandbox, with a two-way rule on both ships and one synced row."""
    world.sync_fleet("CREATE TABLE x_t (id INT PRIMARY KEY, n INT)", **BOTH)
    insert(world, VICTIM, 1)
    world.wait()
    return world


def insert(world, site, key):
    world.sql(site, f"INSERT INTO x_t VALUES ({key}, 0)")


def keys(world, site):
    return [key for (key,) in world.sql(site, "SELECT id FROM x_t ORDER BY id")]


def folder(world, name):
    return world.layout.folder / name


def await_blocked(world, words, direction="up"):
    """Waits until the reason of VICTIM's flow contains the words, and asserts that the flow is blocked."""
    flow = eventually(lambda: words in ((now := world.flow(node=VICTIM, direction=direction))["reason"] or "") and now)
    assert flow["state"] == "blocked"


def assert_other_ship_syncs(world, key=50):
    insert(world, SHIP, key)
    eventually(lambda: key in keys(world, SHORE))


def assert_recovered(world, expected):
    """Asserts that all sites have the expected keys, that changes flow both ways, and that no alert is left."""
    for site, key in ((VICTIM, 98), (SHORE, 99)):
        insert(world, site, key)
    world.wait()
    assert [keys(world, site) for site in world.layout.sites] == [[*expected, 98, 99]] * 3
    assert {conflict["state"] for conflict in world.conflicts()} <= {"CONFIRMED"}
    kinds = ("capture_stalled", "shore_capture", "state_copied", "shore_restored")
    eventually(lambda: not any(map(world.alerts, kinds)) and not world.alerts("drift", "x_t"))


def resolve_after_healing(world, end, keys):
    """Asserts that healing leaves a conflict for each key, as either end may be right, and takes the rows of `end`."""
    await_healing(world, node=VICTIM)
    assert sorted(int(conflict["key"]) for conflict in world.conflicts("--node", VICTIM)) == keys
    world.hawser("conflicts", "resolve", "--rule", "x_t", "--node", VICTIM, "--take", end, "--reason", "Looked at.")


def recover_on_board(world, code):
    """Runs `hawser-ship recover` on VICTIM with the code, while its client is stopped."""
    world.fleet.kill(CLIENT)
    world.ship("recover", code, config=world.layout.config(VICTIM))
    world.fleet.start(CLIENT)


def lose_offsets(world, site):
    """Erases the capture's stored offsets. Hawser is stopped too, so that no pulse is missing."""
    with stopped(world, "shore/worker" if site == SHORE else CLIENT, f"{site}/capture"):
        insert(world, site, 2)
        folder(world, f"{site}/capture/offsets").write_bytes(b"")


def lose_kafka(world, site):
    """Erases Kafka's data while it holds a change that the capture has passed and Hawser has not read."""
    with stopped(world, "shore/worker" if site == SHORE else CLIENT):
        offsets = folder(world, f"{site}/capture/offsets")
        for key in (2, -2):
            before = offsets.read_bytes()
            insert(world, site, key)
            eventually(lambda before=before: offsets.read_bytes() not in (before, b""))
        world.sql(site, "DELETE FROM x_t WHERE id = -2")
        with stopped(world, f"{site}/capture", f"{site}/kafka"):
            shutil.rmtree(folder(world, f"{site}/kafka/data"))


def recover(world, site):
    world.hawser(*(["shore", "recover"] if site == SHORE else ["nodes", "recover", VICTIM, "--wait"]))


@pytest.mark.parametrize("site", [VICTIM, SHORE])
@pytest.mark.parametrize("disaster", [lose_offsets, lose_kafka])
@pytest.mark.thorough("lose_offsets-shore", "lose_kafka-ship")
def test_after_lost_offsets_or_a_lost_kafka_the_capture_rereads_the_binlog_from_the_cursor(world, disaster, site):
    disaster(world, site)
    assert_recovered(world, [1, 2])
    assert world.loads("--all") == []


@pytest.mark.parametrize("damage", ["lost", "corrupt"])
def test_a_ship_recovers_from_a_lost_or_corrupt_state_file(world, damage):
    state, config = folder(world, CLIENT) / "state.sqlite", world.layout.config(VICTIM)
    with world.offline(VICTIM):
        insert(world, VICTIM, 2)
        insert(world, SHORE, 3)
        world.fleet.kill(CLIENT)
    # A page that is still in the write-ahead log would hide the damage.
    with closing(sqlite3.connect(state)) as file:
        assert file.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone() == (0, 0, 0)
    size = state.stat().st_size
    state.unlink() if damage == "lost" else state.write_bytes(state.read_bytes()[:4096] + b"\xff" * (size - 4096))
    assert "hawser-ship recover CODE" in world.ship("run", config=config, status=1)
    assert "wrong, used or expired" in world.ship("recover", "0" * 32, config=config, status=1)
    recover_on_board(world, world.json("nodes", "recover", VICTIM)["code"])
    assert_recovered(world, [1, 2, 3])
    assert world.conflicts() == []


def test_a_ship_whose_state_is_restored_from_an_old_copy_is_blocked_until_it_is_recovered(world, tmp_path):
    with stopped(world, CLIENT):
        shutil.copytree(folder(world, CLIENT), tmp_path / "copy")
    for key in (2, 3):
        insert(world, VICTIM, key)
        world.wait()
    with world.offline(VICTIM), stopped(world, CLIENT):
        for file in folder(world, CLIENT).glob("state.sqlite*"):
            file.unlink()
        shutil.copytree(tmp_path / "copy", folder(world, CLIENT), dirs_exist_ok=True)
        # The ship writes more changes than it has lost, so that its `seq` alone would not show the restore.
        world.fill("x_t", "n + 4, 0", 20, VICTIM)
    assert "old copy" in eventually(lambda: world.alerts("state_copied"))[0]["message"]
    await_blocked(world, "old copy")
    assert_other_ship_syncs(world)
    assert keys(world, SHORE) == [1, 2, 3, 50]
    recover(world, VICTIM)
    resolve_after_healing(world, "ship", [*range(4, 24)])
    assert_recovered(world, [*range(1, 24), 50])


def test_two_ships_that_start_from_one_disk_image_are_noticed_and_one_is_recovered(world, tmp_path):
    with stopped(world, CLIENT):
        shutil.copytree(folder(world, CLIENT), tmp_path / "twin")
    command = [*HAWSER_SHIP, "run", "--config", world.layout.config(VICTIM)]
    with subprocess.Popen(command, env=child_environment({"HAWSER_STATE_DIR": str(tmp_path / "twin")})) as twin:
        try:

            def is_noticed():
                world.hawser("wait", "--node", VICTIM, "--timeout", 1, status=None)
                return any("Two ships" in alert["message"] for alert in world.alerts("state_copied"))

            eventually(is_noticed)
            recovery = world.json("nodes", "recover", VICTIM)
            assert (recovery["by_itself"], world.node(VICTIM)["revoked"]) == (False, True)
        finally:
            twin.terminate()
    insert(world, VICTIM, 2)
    recover_on_board(world, recovery["code"])
    resolve_after_healing(world, "ship", [2])
    assert_recovered(world, [1, 2])


def test_a_ship_with_a_full_disk_says_so_and_loses_nothing(world):
    client = world.fleet.process(CLIENT).find()
    unlimited = client.rlimit(psutil.RLIMIT_FSIZE)
    client.rlimit(psutil.RLIMIT_FSIZE, (0, unlimited[1]))
    try:
        insert(world, VICTIM, 2)
        insert(world, SHORE, 3)
        await_blocked(world, "Is its disk full?")
        assert_other_ship_syncs(world)
        with stopped(world, f"{VICTIM}/kafka"):
            insert(world, VICTIM, 4)
    finally:
        client.rlimit(psutil.RLIMIT_FSIZE, unlimited)
    assert_recovered(world, [1, 2, 3, 4, 50])


def test_a_restore_of_postgresql_is_noticed_and_recovered_with_no_event_id_reused(world):
    epochs = {ship: world.node(ship)["epoch"] for ship in (SHIP, VICTIM)}
    with world.offline(SHIP), restored(world, "shore/postgres", "shore/worker"):
        insert(world, SHIP, 2)
        for site, key in ((VICTIM, 3), (SHORE, 4), (VICTIM, 5)):
            insert(world, site, key)
            world.hawser("wait", "--node", VICTIM)
        keys_by_id = {event["id"]: event["key"] for event in world.events()}
    eventually(lambda: {alert["node"] for alert in world.alerts("shore_restored")} == {None, VICTIM})
    insert(world, VICTIM, 6)
    await_blocked(world, "lacks what it had acknowledged")
    eventually(lambda: 2 in keys(world, SHORE))
    assert "hawser shore recover" in world.hawser("nodes", "recover", VICTIM, status=2)
    recover(world, SHORE)
    eventually(lambda: world.node(VICTIM)["epoch"] > epochs[VICTIM] and not world.node(VICTIM)["rules_pending"])
    await_healing(world, node=VICTIM)
    for conflict in world.conflicts("--state", "AWAITING_MANUAL"):
        world.resolve(conflict, "--take", "ship" if conflict["key"] == "6" else "shore")
    assert_recovered(world, [1, 2, 3, 4, 5, 6])
    assert world.node(SHIP)["epoch"] == epochs[SHIP]
    assert [event for event in world.events() if keys_by_id.get(event["id"], event["key"]) != event["key"]] == []


def test_a_restore_of_postgresql_that_loses_one_action_is_noticed_with_no_ship_and_no_worker(world):
    ticks = "SELECT MAX(n) FROM hawser.marker WHERE kind = %s"
    ((name,),) = world.inside.postgres("SELECT name FROM store_clock")
    with world.offline(SHIP, VICTIM), world.without("shore/worker"), restored(world, "shore/postgres"):
        ((before,),) = world.inside.postgres("SELECT ticks FROM store_clock")
        eventually(lambda: world.json("users", "add", "x_person", "--role=arbiter", status=None))
        eventually(lambda: world.sql(SHORE, ticks, [name], user="root")[0][0] > before)
    assert [alert["node"] for alert in eventually(lambda: world.alerts("shore_restored"))] == [None]
    recover(world, SHORE)
    assert_recovered(world, [1])


@pytest.mark.parametrize("heard", ["results", "received", "commands", "governance"])
@pytest.mark.thorough("commands", "governance")
def test_a_poll_that_knows_more_than_the_shore_has_stored_shows_a_restore(world, token, heard):
    try:
        answer = client(world, "gateway", token).post("/news", json={"wait": False, "reports": 0, heard: 1})
        assert "has been restored" in answer.json()["error"]
    finally:
        world.inside.postgres("UPDATE nodes SET fault = NULL WHERE id = $1", world.named("x_node"))


def test_workflows_are_started_again_after_temporal_loses_its_state(world):
    with world.offline(VICTIM):
        for site, value in ((VICTIM, 1), (SHORE, 2)):
            world.sql(site, f"UPDATE x_t SET n = {value}")
    world.wait()
    (conflict,) = world.conflicts()
    with stopped(world, "shore/temporal"):
        for file in folder(world, "shore/temporal").glob("temporal.sqlite*"):
            file.unlink()
    assert "shore init" in world.hawser("doctor", "--config", world.layout.config(SHORE), status=1)
    world.hawser("shore", "init", "--config", world.layout.config(SHORE))
    eventually(lambda: world.inside.running(f"WorkflowId = 'conflict/{conflict['id']}'"))
    world.resolve(conflict, "--take", "ship")
    world.wait()
    assert [world.sql(site, "SELECT n FROM x_t") for site in world.layout.sites] == [[(1,)]] * 3
    assert [conflict["state"] for conflict in world.conflicts()] == ["CONFIRMED"]


def test_sync_goes_on_after_the_shores_clock_comes_back_from_a_year_ahead(world):
    far = "now() + interval '1 year'"
    world.inside.postgres(f"UPDATE streams SET retry_at = {far}")
    world.inside.postgres(f"UPDATE turns SET at = {far}")
    world.inside.postgres(
        f"INSERT INTO workflow_outbox (kind, subject, not_before) VALUES ('delivery', $1, {far})", VICTIM
    )
    assert_recovered(world, [1])
    times = "SELECT at FROM turns UNION ALL SELECT not_before FROM workflow_outbox"
    eventually(lambda: not world.inside.postgres(f"SELECT FROM ({times}) t WHERE at > now() + interval '1 day'"))


def test_the_certificate_and_the_token_are_replaced_while_the_ship_is_away(world):
    config, authority = world.layout.config(VICTIM), trustme.CA()
    server, trusted = world.layout.ca_file.with_name("server.pem"), world.layout.ca_file
    before = {file: file.read_bytes() for file in (server, trusted)}
    try:
        with world.offline(VICTIM), stopped(world, "shore/gateway"):
            insert(world, VICTIM, 2)
            world.hawser("nodes", "rotate", VICTIM)
            server.write_bytes(authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.bytes())
        eventually(lambda: "its ca_file" in world.ship("status", config=config))
        with stopped(world, CLIENT):
            trusted.write_bytes(before[trusted] + authority.cert_pem.bytes())
        world.hawser("wait", "--node", VICTIM)
        assert keys(world, SHORE) == [1, 2]
        eventually(lambda: not world.node(VICTIM)["rotation_pending"])
    finally:
        with stopped(world, "shore/gateway"):
            for file, content in before.items():
                file.write_bytes(content)
    assert_recovered(world, [1, 2])


def test_a_sold_ship_is_retired_and_its_backlog_is_accounted_for(world):
    sold, rule = world.named("x_sold"), world.named("x_t")
    world.hawser("rules", "retire", rule, "--wait")
    recover_on_board(world, world.json("nodes", "add", sold)["code"])
    try:
        eventually(lambda: world.node(sold)["capture"]["baseline"] == "established")
        world.publish(world.rule(**BOTH, nodes=[SHIP, sold]))
        with world.offline(VICTIM):
            for site, value in ((VICTIM, 1), (SHORE, 2)):
                world.sql(site, f"UPDATE x_t SET n = {value}")
        world.hawser("wait", "--node", sold)
        world.hawser("nodes", "pause", sold, "--wait")
        world.fill("x_t", "n + 10, 0", 3, VICTIM)
        world.fill("x_t", "n + 20, 0", 2, SHORE)
        left = {"changes": {rule: 3}, "commands": {rule: 2}, "conflicts": 1}
        eventually(lambda: left.items() <= world.json("nodes", "retire", sold, "--dry-run").items())
        assert "--abandon" in world.hawser("nodes", "retire", sold, status=1)
        assert left.items() <= world.json("nodes", "retire", sold, "--abandon", "--reason", "Sold.").items()
        eventually(lambda: "revoked" in world.ship("status", config=world.layout.config(VICTIM)))
    finally:
        recover_on_board(world, world.json("nodes", "recover", VICTIM)["code"])
    given_up = world.events("--node", sold, "--result", "EXPIRED_APPROVED")
    assert sorted((event["key"], event["reason"]) for event in given_up) == [
        (key, "its ship was retired") for key in ("20", "21")
    ]
    assert [conflict["state"] for conflict in world.conflicts()] == ["CANCELLED"]
    assert "Sold. " in world.json("audit", "list", "--node", sold, "--action", "node.retire")[0]["detail"]
    assert "3 changes" in world.hawser("audit", "list", "--node", sold, "--action", "node.retire")
    assert "is retired" in world.hawser("nodes", "add", sold, status=2)
    insert(world, SHORE, 30)
    world.wait()
    assert (keys(world, SHIP), world.json("status", "--node", sold)["flows"]) == ([1, 20, 21, 30], [])
    stored = "SELECT FROM commands JOIN members USING (audience) WHERE node = $1"
    eventually(lambda: not world.inside.postgres(stored, sold))
