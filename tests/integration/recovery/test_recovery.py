"""Disasters: Hawser notices each, and the runbook in docs/recovery.md mends it."""

import shutil
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest
import trustme

from hawser.sandbox.process import environment
from hawser.sandbox.servers import HAWSER_SHIP
from tests.integration.harness.calling import client
from tests.integration.harness.disasters import await_healing, restored, stopped
from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually

pytestmark = [pytest.mark.long, pytest.mark.light]
VICTIM, CLIENT = OTHER_SHIP, f"{OTHER_SHIP}/client"


@pytest.fixture
def world(world):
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


def says(world, words, direction="up"):
    flow = eventually(lambda: words in ((it := world.flow(node=VICTIM, direction=direction))["reason"] or "") and it)
    assert flow["state"] == "blocked"


def others_go_on(world, key=50):
    insert(world, SHIP, key)
    eventually(lambda: key in keys(world, SHORE))


def is_whole_again(world, expected):
    """And changes flow both ways, with no alert left."""
    for site, key in ((VICTIM, 98), (SHORE, 99)):
        insert(world, site, key)
    world.wait()
    assert [keys(world, site) for site in world.layout.sites] == [[*expected, 98, 99]] * 3
    assert {each["state"] for each in world.conflicts()} <= {"CONFIRMED"}
    kinds = ("capture_stalled", "shore_capture", "state_copied", "shore_restored")
    eventually(lambda: not any(map(world.alerts, kinds)) and not world.alerts("drift", "x_t"))


def take(world, end, keys):
    """Either end may be right about those rows, so a person decides."""
    await_healing(world, node=VICTIM)
    assert sorted(int(each["key"]) for each in world.conflicts("--node", VICTIM)) == keys
    world.hawser("conflicts", "resolve", "--rule", "x_t", "--node", VICTIM, "--take", end, "--reason", "Looked at.")


def recover_on_board(world, code):
    world.fleet.kill(CLIENT)
    world.ship("recover", code, config=world.layout.config(VICTIM))
    world.fleet.start(CLIENT)


def lose_offsets(world, site):
    """While Hawser is down too, so that no pulse is missing."""
    with stopped(world, "shore/worker" if site == SHORE else CLIENT, f"{site}/capture"):
        insert(world, site, 2)
        folder(world, f"{site}/capture/offsets").write_bytes(b"")


def lose_kafka(world, site):
    """With a change in it that the capture has passed, and that Hawser has not read."""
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
def test_the_capture_goes_back_to_the_cursor_while_the_binlog_is_whole(world, disaster, site):
    disaster(world, site)
    is_whole_again(world, [1, 2])
    assert world.loads("--all") == []


@pytest.mark.parametrize("damage", ["lost", "corrupt"])
def test_the_ships_state_is(world, damage):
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
    is_whole_again(world, [1, 2, 3])
    assert world.conflicts() == []


def test_the_ships_state_is_restored_from_an_old_copy(world, tmp_path):
    with stopped(world, CLIENT):
        shutil.copytree(folder(world, CLIENT), tmp_path / "copy")
    for key in (2, 3):
        insert(world, VICTIM, key)
        world.wait()
    with world.offline(VICTIM), stopped(world, CLIENT):
        for file in folder(world, CLIENT).glob("state.sqlite*"):
            file.unlink()
        shutil.copytree(tmp_path / "copy", folder(world, CLIENT), dirs_exist_ok=True)
        # More than it has lost, so that its numbers alone would not give it away.
        world.fill("x_t", "n + 4, 0", 20, VICTIM)
    assert "old copy" in eventually(lambda: world.alerts("state_copied"))[0]["message"]
    says(world, "old copy")
    others_go_on(world)
    assert keys(world, SHORE) == [1, 2, 3, 50]
    recover(world, VICTIM)
    take(world, "ship", [*range(4, 24)])
    is_whole_again(world, [*range(1, 24), 50])


def test_two_ships_start_from_one_disk_image(world, tmp_path):
    with stopped(world, CLIENT):
        shutil.copytree(folder(world, CLIENT), tmp_path / "twin")
    command = [*HAWSER_SHIP, "run", "--config", world.layout.config(VICTIM)]
    with subprocess.Popen(command, env=environment({"HAWSER_STATE_DIR": str(tmp_path / "twin")})) as twin:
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
    take(world, "ship", [2])
    is_whole_again(world, [1, 2])


def test_the_ships_disk_is_full(world):
    client = world.fleet.process(CLIENT).find()
    unlimited = client.rlimit(psutil.RLIMIT_FSIZE)
    client.rlimit(psutil.RLIMIT_FSIZE, (0, unlimited[1]))
    try:
        insert(world, VICTIM, 2)
        insert(world, SHORE, 3)
        says(world, "Is its disk full?")
        others_go_on(world)
        with stopped(world, f"{VICTIM}/kafka"):
            insert(world, VICTIM, 4)
    finally:
        client.rlimit(psutil.RLIMIT_FSIZE, unlimited)
    is_whole_again(world, [1, 2, 3, 4, 50])


def test_postgresql_is_restored_to_an_earlier_time(world):
    epochs = {ship: world.node(ship)["epoch"] for ship in (SHIP, VICTIM)}
    with world.offline(SHIP), restored(world, "shore/postgres", "shore/worker"):
        insert(world, SHIP, 2)
        for site, key in ((VICTIM, 3), (SHORE, 4), (VICTIM, 5)):
            insert(world, site, key)
            world.hawser("wait", "--node", VICTIM)
        meant = {event["id"]: event["key"] for event in world.events()}
    eventually(lambda: {alert["node"] for alert in world.alerts("shore_restored")} == {None, VICTIM})
    insert(world, VICTIM, 6)
    says(world, "lacks what it had acknowledged")
    eventually(lambda: 2 in keys(world, SHORE))
    assert "hawser shore recover" in world.hawser("nodes", "recover", VICTIM, status=2)
    recover(world, SHORE)
    eventually(lambda: world.node(VICTIM)["epoch"] > epochs[VICTIM] and not world.node(VICTIM)["rules_pending"])
    await_healing(world, node=VICTIM)
    for conflict in world.conflicts("--state", "AWAITING_MANUAL"):
        world.resolve(conflict, "--take", "ship" if conflict["key"] == "6" else "shore")
    is_whole_again(world, [1, 2, 3, 4, 5, 6])
    assert world.node(SHIP)["epoch"] == epochs[SHIP]
    assert [event for event in world.events() if meant.get(event["id"], event["key"]) != event["key"]] == []


def test_a_restore_of_postgresql_that_loses_one_action_is_noticed_with_no_ship_and_no_worker(world):
    ticks = "SELECT MAX(n) FROM hawser.marker WHERE kind = %s"
    ((name,),) = world.inside.postgres("SELECT name FROM store_clock")
    with world.offline(SHIP, VICTIM), world.without("shore/worker"), restored(world, "shore/postgres"):
        ((before,),) = world.inside.postgres("SELECT ticks FROM store_clock")
        eventually(lambda: world.json("users", "add", "x_person", "--role=arbiter", status=None))
        eventually(lambda: world.sql(SHORE, ticks, [name], user="root")[0][0] > before)
    assert [alert["node"] for alert in eventually(lambda: world.alerts("shore_restored"))] == [None]
    recover(world, SHORE)
    is_whole_again(world, [1])


@pytest.mark.parametrize("heard", ["results", "received", "commands", "governance"])
@pytest.mark.thorough("commands", "governance")
def test_a_ship_that_has_heard_more_since_its_last_report_shows_a_restore(world, token, heard):
    try:
        answer = client(world, "gateway", token).post("/news", json={"wait": False, "reports": 0, heard: 1})
        assert "has been restored" in answer.json()["error"]
    finally:
        world.inside.postgres("UPDATE nodes SET fault = NULL WHERE id = $1", world.named("x_node"))


def test_temporal_loses_its_state(world):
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
    assert [each["state"] for each in world.conflicts()] == ["CONFIRMED"]


def test_the_shores_clock_comes_back_from_a_year_ahead(world):
    far = "now() + interval '1 year'"
    world.inside.postgres(f"UPDATE streams SET retry_at = {far}")
    world.inside.postgres(f"UPDATE turns SET at = {far}")
    world.inside.postgres(
        f"INSERT INTO workflow_outbox (kind, subject, not_before) VALUES ('delivery', $1, {far})", VICTIM
    )
    is_whole_again(world, [1])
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
    is_whole_again(world, [1, 2])


def test_a_ship_is_sold_and_its_backlog_accounted_for(world):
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
