"""Changes from the shore to the ships: their commands and results, and which ship gets which row."""

import asyncio
import itertools

import pytest

from hawser.core.link.protocol import Identity, PollRequest
from hawser.store.db.database import Database
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import commands
from hawser.store.nodes import config
from tests.integration.harness.calling import client
from tests.integration.harness.world import BOTH, OTHER_SHIP, SHIP, SHORE, eventually

PLAIN = "CREATE TABLE x_t (id INT PRIMARY KEY, n INT)"
OWNED = "CREATE TABLE x_t (id INT PRIMARY KEY, vessel VARCHAR(9), note VARCHAR(20))"
SHIPS = [SHIP, OTHER_SHIP]


@pytest.fixture(autouse=True)
def down(world):
    world.set_direction("down")


def stored_commands(world):
    """Returns how many pages of commands the shore stores for the rule."""
    sql = "SELECT count(*) FROM commands WHERE audience IN (SELECT audience FROM members WHERE rule = $1)"
    return world.inside.postgres(sql, world.named("x_t"))[0][0]


def test_a_change_is_forwarded_and_its_command_gets_one_of_four_results(world):
    world.sync(PLAIN, "CREATE TABLE x_t (id INT PRIMARY KEY, n INT, CONSTRAINT x_small CHECK (n < 10))")
    world.count_effects()
    world.read("INSERT INTO x_t VALUES (2, 0), (3, 9)")
    with world.offline():
        world.write("INSERT INTO x_t VALUES (1, 0), (2, 0), (3, 0), (4, 10)")
        forwarded = eventually(world.events)
        assert [(event["result"], event["direction"], event["origin"], event["node"]) for event in forwarded] == [
            ("FORWARDED", "down", SHORE, SHIP)
        ] * 4
        assert world.flow()["pending_events"] == 4
        assert SHIP in world.hawser("wait", "--timeout", 1, status=1)
    world.wait()
    assert world.results() == [
        ("1", "COMMAND_APPLIED"),
        ("2", "COMMAND_ALREADY_APPLIED"),
        ("3", "COMMAND_CONFLICT_REPORTED"),
        ("4", "COMMAND_REJECTED"),
    ]
    assert (world.read("SELECT * FROM x_t"), world.effects()) == ([(1, 0), (2, 0), (3, 9)], [("insert", 1)])
    assert "check constraint" in world.rejections()["4"]
    flow = world.flow()
    assert [flow[name] for name in ("pending_events", "applied", "conflicted", "rejected")] == [0, 2, 1, 1]
    command = world.events("--id", f"{forwarded[2]['id']}@{SHIP}")[-1]
    assert (command["result"], command["conflict"]) == ("COMMAND_CONFLICT_REPORTED", world.conflicts()[0]["id"])

    last = int(forwarded[-1]["id"].rpartition("/")[2])
    eventually(lambda: world.node()["delivery_checkpoint"] >= last and not stored_commands(world))
    assert world.node()["commands_received"] >= last


def test_a_ship_stores_and_acknowledges_commands_that_it_cannot_apply_yet(world):
    world.create(f"{PLAIN}; CREATE TABLE x_other (id INT PRIMARY KEY)")
    world.count_effects()
    world.publish(world.rule(), world.rule("x_other"))
    world.read("RENAME TABLE x_t TO x_away")
    world.write("INSERT INTO x_t VALUES (1, 0); UPDATE x_t SET n = 1; INSERT INTO x_other VALUES (1)")
    eventually(lambda: world.results(rule="x_other") and "doesn't exist" in (world.flow()["reason"] or ""))
    first, second = (int(event["id"].rpartition("/")[2]) for event in world.events())
    node = world.node()
    assert node["delivery_checkpoint"] < first < second < node["commands_received"]
    assert (world.flow()["state"], world.ship_status()["pending_commands"]) == ("blocked", 2)

    # The ship needs no link to apply them, and loses none of them in a crash.
    with world.offline():
        world.fleet.kill(f"{SHIP}/client")
        world.read("RENAME TABLE x_away TO x_t")
        world.fleet.start(f"{SHIP}/client")
        eventually(lambda: world.read("SELECT n FROM x_t") == [(1,)])
    world.assert_equal()
    assert world.effects() == [("insert", 1), ("update", 1)]


def test_each_ship_gets_its_own_rows_and_a_row_moves_between_ships(world):
    world.sync_fleet(OWNED, filter={"vessel": "$node.id"})
    world.write(
        f"INSERT INTO x_t VALUES (1, '{SHIP}', 'moves'), (2, 'SHIP-2', 'stays'), (3, 'ship-9', ''), (4, NULL, '')"
    )
    world.wait()
    assert [world.sql(ship, "SELECT id FROM x_t") for ship in SHIPS] == [[(1,)], [(2,)]]
    world.write(f"UPDATE x_t SET vessel = '{OTHER_SHIP}' WHERE id = 1")
    world.wait()
    assert [world.sql(ship, "SELECT id FROM x_t") for ship in SHIPS] == [[], [(1,), (2,)]]
    assert [
        (event["node"], event["operation"]) for event in world.events("--key", "1", "--result", "COMMAND_APPLIED")
    ] == [
        (SHIP, "insert"),
        (SHIP, "delete"),
        (OTHER_SHIP, "insert"),
    ]


def test_a_fixed_value_selects_each_ships_rows_and_transforms_apply_from_shore_to_ship(world):
    world.write("CREATE TABLE x_t (vessel VARCHAR(9), id INT, state CHAR(4), private INT, PRIMARY KEY (vessel, id))")
    for ship in SHIPS:
        world.sql(ship, "CREATE TABLE x_t (no INT PRIMARY KEY, code INT, private INT)")
    state = {"ship": "code", "shore": "state", "transform": {"map": {"open": 1, "done": 2}}}
    columns = [{"ship": "no", "shore": "id"}, {"shore": "vessel", "value": "$node.id"}, state]
    world.publish(world.rule(nodes=SHIPS, columns=columns))
    world.write(
        f"INSERT INTO x_t VALUES ('{SHIP}', 1, 'open', 7), ('{OTHER_SHIP}', 1, 'open', 7), ('{SHIP}', 2, 'odd', 7)"
    )
    world.write(f"UPDATE x_t SET state = 'done' WHERE vessel = '{OTHER_SHIP}'")
    world.wait()
    assert [world.sql(ship, "SELECT * FROM x_t") for ship in SHIPS] == [[(1, 1, None)], [(1, 2, None)]]
    assert world.rejections() == {f"{SHIP},2": 'column "state" holds a value that its map does not list'}


def test_ac_004_a_ships_change_reaches_the_other_ships_and_never_returns(world):
    world.sync_fleet(PLAIN, **BOTH)
    for site in (SHORE, *SHIPS):
        world.count_effects(site)
    world.sql(SHIP, "INSERT INTO x_t VALUES (1, 0), (2, 0); UPDATE x_t SET n = 1 WHERE id = 1")
    world.wait()
    world.sql(OTHER_SHIP, "DELETE FROM x_t WHERE id = 2")
    world.wait()
    first, second = [("insert", 1), ("insert", 2), ("update", 1)], [("delete", 2)]
    assert [world.effects(site) for site in (SHORE, *SHIPS)] == [first + second, second, first]
    assert [(event["origin"], event["node"]) for event in world.events("--result", "COMMAND_APPLIED")] == [
        *[(SHIP, OTHER_SHIP)] * 3,
        (OTHER_SHIP, SHIP),
    ]
    assert (len(world.events("--result", "APPLIED")), world.conflicts()) == (4, [])
    assert {world.flow(node=ship, direction=way)["pending_events"] for ship in SHIPS for way in ("up", "down")} == {0}


def test_a_write_outside_a_ships_scope_is_rejected_and_reveals_nothing(world):
    world.sync_fleet(OWNED, filter={"vessel": "$node.id"}, **BOTH)
    world.write(f"INSERT INTO x_t VALUES (1, '{OTHER_SHIP}', 'hush'), (2, '{SHIP}', ''), (3, '{SHIP}', '')")
    world.wait()
    world.read(
        f"INSERT INTO x_t VALUES (1, '{SHIP}', 'mine'); DELETE FROM x_t WHERE id = 1;"
        "UPDATE x_t SET id = 1 WHERE id = 2;"
        f"UPDATE x_t SET vessel = '{OTHER_SHIP}' WHERE id = 3; INSERT INTO x_t VALUES (4, '{OTHER_SHIP}', 'planted')"
    )
    world.wait()
    assert [(event["key"], event["reason"]) for event in world.events("--result", "REJECTED")] == [
        (key, "the row is outside what the rule lets this node write") for key in "11234"
    ]
    assert world.write("SELECT * FROM x_t") == [(1, OTHER_SHIP, "hush"), (2, SHIP, ""), (3, SHIP, "")]
    assert (world.sql(OTHER_SHIP, "SELECT id FROM x_t"), world.conflicts()) == ([(1,)], [])
    assert world.read("SELECT id FROM x_t WHERE note = 'hush'") == []
    assert [key for key, _ in world.results("--node", SHIP, "--result", "COMMAND_APPLIED")] == ["2", "3"]


async def test_a_child_that_is_emitted_while_a_batch_is_built_does_not_overtake_its_parent(world, monkeypatch):
    world.create("CREATE TABLE x_up (id INT PRIMARY KEY)")
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY, up INT, FOREIGN KEY (up) REFERENCES x_up (id))")
    await asyncio.to_thread(world.publish, world.rule("x_up"), world.rule())

    async def emit(sql, count):
        world.write(sql)
        await asyncio.to_thread(eventually, lambda: len(world.events()) == count)

    read_config = config.read

    async def interrupted(*arguments):
        """Emits a parent and its child in the middle of the shore's reading for a batch."""
        await emit("INSERT INTO x_up VALUES (1); INSERT INTO x_t VALUES (2, 1)", 2)
        return await read_config(*arguments)

    ship = Identity(node=SHIP, epoch=world.node()["epoch"])
    world.fleet.kill(f"{SHIP}/client")
    await emit("INSERT INTO x_t VALUES (1, NULL)", 1)
    async with Database.open(world.layout.description()["postgres_dsn"]) as database, database.session() as session:
        monkeypatch.setattr(config, "read", interrupted)
        assert (await commands.offer(session, PlanCache(), ship, PollRequest(limit_bytes=1 << 16))).fragments
    world.fleet.start(f"{SHIP}/client")
    await asyncio.to_thread(world.assert_equal, "x_up", "x_t")


def test_a_change_that_the_shore_cannot_read_is_rejected_with_an_alert(world):
    world.sync(
        "CREATE TABLE x_t (id INT PRIMARY KEY, note LONGTEXT)", columns=["id"], filter={"note": {"ne": "private"}}
    )
    world.write("INSERT INTO x_t VALUES (1, REPEAT('x', 9 << 20))")
    world.wait()
    assert world.results() == [("1", "REJECTED")]
    assert len(world.alerts("shore_change_rejected", "x_t")) == 1
    world.write("DELETE FROM x_t; INSERT INTO x_t VALUES (1, 'short')")
    world.wait()
    world.hawser("events", "resend", "--rule", "x_t")
    assert (world.read("SELECT id FROM x_t"), world.alerts("shore_change_rejected", "x_t")) == ([(1,)], [])


@pytest.mark.long
@pytest.mark.light
def test_a_ship_that_is_offline_for_months_delays_no_other_ship_and_loses_nothing(world):
    world.sync_fleet(PLAIN)
    world.count_effects(OTHER_SHIP)
    with world.offline(OTHER_SHIP):
        world.fill("x_t", "n, 0", 3000)
        world.write("UPDATE x_t SET n = 1 WHERE id < 10")
        world.hawser("wait", "--node", SHIP)
        assert world.dump(SHIP) == world.dump(SHORE)
        _, end = world.inside.queue_bounds(SHORE)
        eventually(lambda: world.inside.queue_bounds(SHORE)[0] >= end)

        world.inside.backdate_heartbeat(OTHER_SHIP, days=200)
        world.inside.postgres("UPDATE commands SET emitted_at = now() - interval '200 days'")
        eventually(lambda: world.inside.running(f"HawserNode = '{OTHER_SHIP}' AND WorkflowType = 'Delivery'"))
        world.inside.temporal(
            lambda client: client.get_workflow_handle(f"delivery/{OTHER_SHIP}").signal("results_recorded")
        )
        eventually(lambda: OTHER_SHIP in [alert["node"] for alert in world.alerts("delivery_overdue")])
        assert f"Waiting for {OTHER_SHIP} to fetch its commands" in world.inside.details(f"delivery/{OTHER_SHIP}")
        assert world.flow(node=OTHER_SHIP)["pending_events"] == 3010
    world.wait()
    assert (world.dump(OTHER_SHIP), len(world.effects(OTHER_SHIP))) == (world.dump(SHORE), 3010)
    eventually(lambda: not stored_commands(world) and not world.alerts("delivery_overdue"))


@pytest.mark.long
def test_a_change_for_a_thousand_ships_is_stored_once(world):
    names = [world.named(f"x_{number}") for number in range(999)]
    world.create(f"{PLAIN}; {OWNED.replace('x_t', 'x_owned').replace('(9)', '(20)')}")
    try:
        with client(world, "api", world.layout.description()["token"]) as api:
            for name in names:
                api.post("/v1/nodes", json={"id": name}).raise_for_status()
        owned = world.rule("x_owned", nodes=[SHIP, *names], filter={"vessel": "$node.id"})
        world.publish(world.rule(nodes=[SHIP, *names]), owned)
        world.write(f"INSERT INTO x_t VALUES (1, 0); INSERT INTO x_owned VALUES (1, '{SHIP}', ''), (2, 'x_7', '')")
        world.hawser("wait", "--node", SHIP)
        assert (world.read("SELECT id FROM x_t"), world.read("SELECT id FROM x_owned")) == ([(1,)], [(1,)])
        assert stored_commands(world) == 1
        assert world.inside.postgres("SELECT count(*) FROM results WHERE rule = $1", world.named("x_t")) == [(1,)]
        pending = [(flow["rule"], flow["node"]) for flow in world.json("status")["flows"] if flow["pending_events"]]
        assert {(world.named("x_t"), name) for name in names} | {(world.named("x_owned"), names[7])} == {
            flow for flow in pending if world.prefix in flow[0]
        }
    finally:
        # Nodes cannot be removed, and these nodes would slow every later test.
        for rule in ("x_t", "x_owned"):
            world.hawser("rules", "retire", rule)
        eventually(lambda: not world.inside.postgres("SELECT 1 FROM due_to_switch UNION SELECT 1 FROM due_to_emit"))
        world.inside.postgres(
            "WITH m AS (DELETE FROM members WHERE node = ANY($1)), d AS (DELETE FROM deliveries WHERE node = ANY($1)),"
            " a AS (DELETE FROM assignments WHERE node = ANY($1)),"
            " o AS (DELETE FROM workflow_outbox WHERE subject = ANY($1)) DELETE FROM nodes WHERE id = ANY($1)",
            names,
        )


@pytest.mark.long
def test_a_row_from_a_ship_that_starts_a_rule_before_the_shore_reaches_the_other_ships(world):
    world.set_direction("up")
    world.create(PLAIN)
    world.sql(OTHER_SHIP, PLAIN)
    active = "SELECT FROM assignments WHERE (node, rule, state) = ($1, $2, 'active')"
    with world.cursor(SHORE, "root") as cursor:
        cursor.execute("BEGIN")
        cursor.execute("SELECT 1 FROM hawser.marker WHERE kind = 'activation' FOR SHARE")
        world.hawser("rules", "apply", world.rule_file(world.rule(nodes=SHIPS, **BOTH)), "--publish")
        eventually(lambda: world.inside.postgres(active, SHIP, world.named("x_t")))
        world.write("INSERT INTO x_t VALUES (1, 1)")
        eventually(lambda: world.count() or "start of this rule" in str(world.flow()))
    world.wait()
    assert world.sql(OTHER_SHIP, "SELECT * FROM x_t") == [(1, 1)]


def test_the_shore_does_not_capture_rows_that_only_come_up_and_a_new_rule_down_still_misses_none(world):
    world.set_direction("up")
    world.sql(OTHER_SHIP, PLAIN)
    world.sync(PLAIN)
    world.wait()
    before = world.inside.queue_bounds(SHORE)[1]
    world.fill("x_t", "n, 0", 1000)
    world.write("UPDATE x_t SET n = 1; DELETE FROM x_t WHERE id >= 500")
    world.assert_equal()
    assert world.inside.queue_bounds(SHORE)[1] - before < 200

    # Each statement writes different rows, so a later statement cannot hide a missed one.
    sets = (
        f"INSERT INTO x_t SELECT id + {1000 * n}, n FROM x_t WHERE id < 30; DO SLEEP(0.05)" for n in itertools.count(1)
    )
    with world.writing(SHIP, sets) as written:
        eventually(lambda: world.count() > 500)
        world.publish(world.rule(name="x_on", direction="down", nodes=[OTHER_SHIP], initial_load=None))
        so_far = written()
        eventually(lambda: written() > so_far + 10)
    world.assert_equal()
    assert world.dump(OTHER_SHIP) == world.dump(SHIP)
