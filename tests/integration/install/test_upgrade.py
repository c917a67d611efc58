"""A fleet that the last release left in the middle of its work goes on under this release, and under the next."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from hawser import __version__
from hawser.sandbox.sandbox import Sandbox
from tests.integration.harness import releases
from tests.integration.harness.releases import NEXT_KEY, RELEASED_VERSION
from tests.integration.harness.world import BOTH, SHIP, SHORE, World, eventually
from tests.samples.record import record_samples

CLIENT, ROLES = f"{SHIP}/client", ("shore/gateway", "shore/api", "shore/worker")
MANUALS, ROUND = 6000, 20
# One round of writes is ROUND inserts, an update and a delete.
CHANGES = ROUND + 2
RULES = {
    "readings": {"direction": "up"},
    "notices": {"direction": "down"},
    "orders": BOTH | {"sensitive": ["id"]},
    "manuals": {"direction": "down", "initial_load": "shore"},
    "bulletins": {"direction": "down"},
}
WRITERS = {"readings": [SHIP], "notices": [SHORE], "orders": [SHIP, SHORE]}


def other(site):
    return SHORE if site == SHIP else SHIP


class Application:
    """An application that writes on both ends, and keeps a list of the row operations that Hawser must make for it."""

    def __init__(self, world):
        self.world, self._keys, self._due = world, count(100, ROUND), {SHIP: [], SHORE: []}
        for site in self._due:
            world.sql(site, "CREATE TABLE effects (n INT AUTO_INCREMENT PRIMARY KEY, what VARCHAR(40), id INT)")
            for table in RULES:
                world.sql(site, f"CREATE TABLE {table} (id INT PRIMARY KEY, note VARCHAR(99))")
                for what, row in (("insert", "NEW"), ("update", "NEW"), ("delete", "OLD")):
                    note = f"INSERT INTO effects (what, id) VALUES ('{what} {table}', {row}.id)"
                    trigger = f"CREATE TRIGGER {what}_{table} AFTER {what} ON {table} FOR EACH ROW"
                    world.sql(site, f"{trigger} IF @hawser_applying THEN {note}; END IF")

    def expect(self, site, what, keys):
        """Records that Hawser must make the operation `what` on the site, for each of the keys."""
        self._due[site] += [(what, key) for key in keys]

    def write(self, writers=WRITERS):
        """Makes one round of writes to each table, on each of the sites that `writers` names for it."""
        for table, sites in writers.items():
            for site in sites:
                first = next(self._keys)
                self.world.fill(table, f"{first} + n, '新 row'", ROUND, site)
                self.world.sql(site, f"UPDATE {table} SET note = 'edited' WHERE id = {first}")
                self.world.sql(site, f"DELETE FROM {table} WHERE id = {first + 1}")
                self.expect(other(site), f"insert {table}", range(first, first + ROUND))
                self.expect(other(site), f"update {table}", [first])
                self.expect(other(site), f"delete {table}", [first + 1])

    def lacks(self, site):
        """Returns the expected row operations that Hawser has not yet made on the site."""
        return set(self._due[site]) - set(self.world.sql(site, "SELECT what, id FROM effects"))

    def assert_exactly_once(self):
        for site, due in self._due.items():
            assert sorted(self.world.sql(site, "SELECT what, id FROM effects")) == sorted(due)
        for table in RULES:
            assert self.world.dump(SHIP, table) == self.world.dump(SHORE, table), table

    def assert_syncs(self):
        self.write()
        self.world.wait()
        self.assert_exactly_once()


@pytest.fixture
def world(scratch, tmp_path):
    """A `World` on a folder that has no sandbox in it yet."""
    fleet = Sandbox(scratch / "upgrade")
    yield World(fleet, tmp_path)
    fleet.layout.reload()
    fleet.down(wipe=True)


def publish(world, release, *names, wait=True, status=0, **settings):
    file = world.rule_file(*(world.rule(name, **RULES[name] | settings) for name in names))
    return release.hawser("rules", "apply", file, "--publish", *["--wait"] * wait, status=status)


def start_client(release):
    """Starts the release's client as hawser-ship.sh does, both for an upgrade and for a rollback."""
    assert "works on a copy" in release.ship(SHIP, "trial")
    release.hawser("sandbox", "start", CLIENT)


def ship_status(release):
    return json.loads(release.ship(SHIP, "status", "--json"))


def runs(world):
    """Returns the run id of each running workflow, by the workflow's id."""

    async def search(client):
        return {workflow.id: workflow.run_id async for workflow in client.list_workflows("ExecutionStatus = 'Running'")}

    return world.inside.temporal(search)


def assert_started_again(world, before, names):
    """Waits until each of these workflows, and each pump, has a new run, and none of the earlier runs is open."""
    expected = {*names, *(name for name in before if name.startswith("pump/"))}
    assert expected <= before.keys()
    eventually(lambda: expected <= (now := runs(world)).keys() and set(now.values()).isdisjoint(before.values()))


def leave_work_undone(world, released):
    """Leaves two conflicts, of which one is settled, a half-done load, and a backlog each way."""
    application = Application(world)
    publish(world, released, *WRITERS)
    world.sql(SHORE, "INSERT INTO orders VALUES (1, 'first'), (2, 'first')")
    application.expect(SHIP, "insert orders", [1, 2])
    application.assert_syncs()
    with world.offline():
        for site in (SHIP, SHORE):
            world.sql(site, f"UPDATE orders SET note = 'by {site}' WHERE id < 3")
    world.wait()
    (settled,) = world.conflicts("--key", 2, rule="orders")
    released.hawser("conflicts", "resolve", settled["id"], "--take", "shore", "--reason", "The office knows.")
    application.expect(SHIP, "update orders", [2])
    world.wait()

    world.fill("manuals", "n, SHA2(n, 256)", MANUALS, SHORE)
    application.expect(SHIP, "insert manuals", range(MANUALS))
    world.fleet.link(SHIP, rate=16 << 10)
    publish(world, released, "manuals", wait=False)
    eventually(lambda: any(load["rows_written"] for load in world.loads(rule="manuals")))
    world.fleet.link(SHIP, up=False, rate=None)
    application.write()
    eventually(lambda: ship_status(released)["pending_events"] == 2 * CHANGES)
    eventually(lambda: world.flow("notices", direction="down")["pending_events"] == CHANGES)
    assert 0 < world.sql(SHIP, "SELECT COUNT(*) FROM manuals")[0][0] < MANUALS
    return application


def upgrade_shore(world, application, released, this):
    """Upgrades the shore.

    The released roles first run on the migrated PostgreSQL, as they do while replicas are being replaced.
    """
    this.hawser("shore", "init", "--config", world.layout.config(SHORE))
    application.write({"notices": [SHORE]})
    eventually(lambda: world.flow("notices", direction="down")["pending_events"] == 2 * CHANGES)
    released.hawser("sandbox", "down")
    # `up` leaves a running process alone, so the ship keeps the released client.
    released.hawser("sandbox", "start", CLIENT)
    world.fleet.up()


def finish_work(world, application, running):
    """Asserts that the open workflows start again, that the load and the conflict go on, and finishes them."""
    (load,), (conflict,) = world.loads(rule="manuals"), world.conflicts("--key", 1, rule="orders")
    kept = (f"conflict/{conflict['id']}", f"snapshot/{load['id']}", f"delivery/{SHIP}")
    assert_started_again(world, running, kept)
    waiting = f"WorkflowId = '{kept[0]}' AND HawserState = 'AWAITING_MANUAL'"
    eventually(lambda: world.inside.running(waiting))
    assert (load["state"], conflict["state"]) == ("running", "AWAITING_MANUAL")
    world.fleet.link(SHIP, up=True)
    world.wait()
    shown = world.hawser("conflicts", "show", conflict["id"])
    assert (f"by {SHIP}" in shown, f"by {SHORE}" in shown) == (True, True)
    world.resolve(conflict, "--take", "ship")
    application.expect(SHORE, "update orders", [1])
    application.assert_syncs()
    assert world.sql(SHORE, "SELECT note FROM orders WHERE id < 3 ORDER BY id") == [(f"by {SHIP}",), (f"by {SHORE}",)]
    assert [(load["id"], load["state"]) for load in world.loads(rule="manuals")] == [(load["id"], "done")]
    assert [conflict["state"] for conflict in world.conflicts(rule="orders")] == ["CONFIRMED"] * 2
    eventually(lambda: runs(world).keys().isdisjoint(kept[:2]))


def change_client_with_work_undone(world, application, old, new):
    """Replaces the ship's client, and asserts that nothing is lost or doubled.

    The old client leaves changes in its outbox, and control messages in the binlog that it has not read.
    """
    capture = world.fleet.process(f"{SHIP}/capture").find()
    with world.cursor(SHIP) as locking:
        locking.execute("LOCK TABLES notices READ")
        application.write({"notices": [SHORE]})
        eventually(lambda: ship_status(old)["pending_commands"] == CHANGES and all_received(world))
        world.fleet.link(SHIP, up=False)
        application.write({"readings": [SHIP], "orders": [SHIP]})
        eventually(lambda: ship_status(old)["pending_events"] == 2 * CHANGES)
        capture.suspend()
    eventually(lambda: not application.lacks(SHIP))
    world.stop(CLIENT)
    capture.resume()
    start_client(new)
    assert ship_status(new)["pending_events"] == 2 * CHANGES
    world.fleet.link(SHIP, up=True)
    application.assert_syncs()


def all_received(world):
    """Returns whether the ship has acknowledged every command."""
    return world.node()["commands_received"] == world.inside.postgres("SELECT max(last_seq) FROM audiences")[0][0]


def rollout(release, rule):
    (entry,) = release.json("rules", "rollout", rule)
    return entry["state"], entry["active_version"], entry["wanted_version"], entry["needs_newer_client"]


def use_a_key_that_the_released_client_lacks(world, application, released, following):
    """Asserts that rules with a key of the next release wait until the ship's client knows that key.

    One rule is published while the shore believes that the client is new, and one after it has learnt that it is old.
    """
    for name in (*ROLES, CLIENT):
        world.stop(name)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: following.hawser("sandbox", "start", name), (*ROLES, CLIENT)))
    world.wait()
    world.fleet.link(SHIP, up=False)
    publish(world, following, "bulletins", wait=False, **{NEXT_KEY: "new"})
    emitting = "SELECT FROM emitting JOIN assignments a ON a.id = assignment WHERE rule = 'bulletins'"
    eventually(lambda: world.inside.postgres(emitting))
    application.write({"bulletins": [SHORE]})
    eventually(lambda: world.flow("bulletins", direction="down")["pending_events"] == CHANGES)
    world.stop(CLIENT)
    released.hawser("sandbox", "start", CLIENT)
    world.fleet.link(SHIP, up=True)
    eventually(lambda: rollout(following, "bulletins") == ("refused", None, 1, [NEXT_KEY]))

    advice = f'rule "notices" needs a newer client on {SHIP}, for {NEXT_KEY}. Upgrade that ship.'
    assert advice in publish(world, following, "notices", status=2, **{NEXT_KEY: "new"})
    assert rollout(following, "notices") == ("refused", 1, 2, [NEXT_KEY])
    eventually(lambda: world.node()["client_version"] == RELEASED_VERSION)
    shown = following.hawser("rules", "rollout", "notices")
    assert (advice in shown, RELEASED_VERSION in shown) == (True, True)
    application.write()
    eventually(lambda: not application.lacks(SHORE) and len(application.lacks(SHIP)) == CHANGES)
    assert {what.split()[1] for what, _ in application.lacks(SHIP)} == {"bulletins"}

    world.stop(CLIENT)
    following.hawser("sandbox", "start", CLIENT)
    eventually(lambda: rollout(following, "notices") == ("active", 2, 2, []))
    assert rollout(following, "bulletins") == ("active", 1, 1, [])
    application.assert_syncs()
    world.stop(CLIENT)
    assert "from a later release. Run that release." in released.ship(SHIP, "trial", status=1)


@pytest.mark.long
def test_a_fleet_of_the_last_release_is_upgraded_in_the_middle_of_its_work(world, tmp_path):
    sandbox = world.layout.folder
    released, this = releases.last_release(tmp_path / "last", sandbox), releases.this_release(sandbox)
    released.hawser("sandbox", "up")
    world.layout.reload()
    application = leave_work_undone(world, released)
    running, head = runs(world), released.json("audit", "verify")["head"]
    if os.environ.get("HAWSER_RECORD_SAMPLES"):
        record_samples(world, released)

    upgrade_shore(world, application, released, this)
    finish_work(world, application, running)
    assert world.node()["client_version"] == RELEASED_VERSION != __version__
    change_client_with_work_undone(world, application, released, this)
    assert world.node()["client_version"] == __version__
    change_client_with_work_undone(world, application, this, released)
    assert world.node()["client_version"] == RELEASED_VERSION

    for rule in (*WRITERS, "manuals"):
        assert (world.verify(rule=rule), world.events("--result", "REJECTED", rule=rule)) == ({}, [])
    assert len(world.conflicts(rule="orders")) == 2
    assert world.json("audit", "verify", "--head", head)["entries"] > int(head.partition(":")[0]) > 10

    following = releases.next_release(tmp_path / "next", sandbox)
    use_a_key_that_the_released_client_lacks(world, application, released, following)
