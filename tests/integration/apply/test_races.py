"""Each test forces a rare order of events on the real servers."""

import asyncio
from contextlib import closing

import asyncpg

from activities.worker.worker import lifecycle_steps
from hawser.core.conflicts.states import State
from hawser.core.operator.arbitration import Decision
from hawser.settings import ShoreSettings
from hawser.site.mysql.connection import MySQLPool
from hawser.store.conflicts import arbitration
from hawser.store.db.database import Database
from hawser.store.db.plans import PlanCache
from tests.integration.harness.world import BOTH, SHIP, SHORE, eventually
from workflows.conflict import ExpectedConflict


def publish_without_waiting(world, rule):
    world.hawser("rules", "apply", world.rule_file(rule), "--publish")


def query_rule(world, sql):
    """Queries the shore's PostgreSQL, with the name of the test's rule as $1."""
    return world.inside.postgres(sql, world.named("x_t"))


def test_a_load_starts_over_when_the_shore_switches_away_from_its_version_and_back(world):
    """The shore drops the load's chunk requests at the switch, and is back before the load's workflow notices."""
    world.set_direction("down")
    world.create("CREATE TABLE x_t (id INT PRIMARY KEY, only_ashore INT)", "CREATE TABLE x_t (id INT PRIMARY KEY)")
    world.write("INSERT INTO x_t VALUES (1, 0), (2, 0)")
    first = world.rule(columns=["id"], initial_load="shore")
    second = first | {"columns": ["id", "only_ashore"]}
    world.wait()

    def watermarks():
        return world.sql(SHORE, "SELECT n FROM hawser.marker WHERE kind = 'watermark'", user="root")

    # The ship starts version 1, but the shore does not learn of that yet.
    with world.cursor(SHIP, "root") as ship:
        ship.execute("BEGIN")
        ship.execute("SELECT 1 FROM hawser.marker WHERE kind = 'activation' FOR SHARE")
        publish_without_waiting(world, first)
        waiting = "SELECT 1 FROM information_schema.processlist WHERE info LIKE 'SELECT note FROM %activation%'"
        eventually(lambda: world.sql(SHIP, waiting, user="root"))
        world.fleet.link(SHIP, up=False)
    eventually(lambda: world.named("x_t") in str(world.ship_status()["flows"]))
    emitting = "SELECT id FROM emitting JOIN assignments ON id = assignment WHERE rule = $1"
    ((assignment,),) = eventually(lambda: query_rule(world, emitting))

    # The shore writes the marker at which it switches to version 2, and its intake is stuck just before the marker.
    with world.inside.postgres_failing("DELETE", "emitting", f"OLD.assignment = {assignment}") as is_stuck:
        publish_without_waiting(world, second)
        eventually(is_stuck)
        before = watermarks()
        # The ship refuses version 2. Both ends now seem to run version 1, so the load reads its first chunk.
        world.fleet.link(SHIP, up=True)
        eventually(lambda: watermarks() != before)

    eventually(lambda: world.count() == 2)
    eventually(lambda: [load["version"] for load in world.loads("--all") if load["state"] == "done"] == [1])
    world.await_healthy_shore()


def test_two_snapshots_of_a_rule_that_both_start_over_do_not_wait_for_each_other(world):
    """The earlier snapshot starts over first, and waits for the later one. Then the later one starts over too."""
    world.create(
        "CREATE TABLE x_t (id INT PRIMARY KEY, up_id INT, shown BOOL, FOREIGN KEY (up_id) REFERENCES x_t (id))"
    )
    world.write("INSERT INTO x_t VALUES (2, NULL, FALSE), (1, 2, TRUE)")
    rule = world.rule(filter={"shown": 1}, initial_load="ship")
    # The load fails on a row with no parent, and so lets a later snapshot of its rule begin.
    assert "has no parent" in world.publish(rule, status=1)

    def snapshots_where(condition):
        return query_rule(world, f"SELECT FROM snapshots WHERE rule = $1 AND {condition}")

    is_verification = f"NEW.rule = '{world.named('x_t')}' AND NEW.purpose = 'verify'"
    ends_or_starts_over = "(NEW.finished_at IS NOT NULL OR NEW.assignment <> OLD.assignment)"
    with world.inside.postgres_failing("UPDATE", "snapshots", f"{is_verification} AND {ends_or_starts_over}"):
        world.hawser("verify", "x_t", "--timeout", 0.01, status=None)
        eventually(lambda: snapshots_where("purpose = 'verify' AND job->>'phase' IS NOT NULL"))
        publish_without_waiting(world, rule | {"priority": "high"})
        eventually(lambda: snapshots_where("purpose = 'load' AND waits_for IS NOT NULL"))
        world.write("UPDATE x_t SET shown = TRUE")

    eventually(lambda: not snapshots_where("finished_at IS NULL"))
    assert len(snapshots_where("state = 'done'")) == 2
    world.assert_equal()


async def test_a_step_that_an_abandoned_attempt_has_already_taken_changes_nothing_and_returns_the_stored_state(world):
    """Temporal has given up on one attempt of a step and started the next, and both run."""
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY, v VARCHAR(20))", **BOTH)
    world.count_effects(SHORE)
    with world.offline():
        for site in (SHIP, SHORE):
            world.sql(site, f"INSERT INTO x_t VALUES (1, '{site}')")
    (conflict,) = eventually(lambda: world.conflicts("--state", "AWAITING_MANUAL"))
    world.wait()
    settings, identifier = ShoreSettings.load(world.layout.config(SHORE)), conflict["id"]

    async with Database.open(world.layout.description()["postgres_dsn"]) as database:
        async with database.transaction() as session:
            decision = Decision(take="ship", reason="Looked at.")
            await arbitration.decide(session, PlanCache(), identifier, arbitration.resolve, decision, "admin")
            # Both attempts run here, so the sandbox's worker must not be signalled to make a third.
            unsignal = "DELETE FROM workflow_outbox WHERE (kind, subject) = ('conflict', $1)"
            await session._connection.execute(unsignal, str(identifier))
        with closing(MySQLPool(settings.mysql_dsn.get_secret_value())) as pool, world.offline():
            steps = lifecycle_steps(settings, database, pool)
            for step, state in (("release_verdict", State.DECIDED), ("apply_verdict", State.NOTIFIED)):
                attempts = [steps[step](ExpectedConflict(identifier, state)) for _ in range(2)]
                views = await asyncio.gather(*attempts)
                assert [view.state for view in views] == [State.NOTIFIED] * 2
            assert [view.applied_on_shore for view in views] == [True] * 2

    assert (world.sql(SHORE, "SELECT v FROM x_t"), world.effects(SHORE)) == ([(SHIP,)], [("update", 1)])
    await asyncio.to_thread(eventually, lambda: world.conflicts("--state", "CONFIRMED"))


async def test_a_result_that_arrives_while_an_earlier_signal_is_being_sent_moves_the_checkpoint(world):
    """The Delivery workflow has already acted on a signal, but the dispatcher has not yet deleted that signal."""
    workflow, signals = f"delivery/{SHIP}", "SELECT FROM workflow_outbox WHERE subject = $1"

    def emit(key):
        world.write(f"INSERT INTO x_t VALUES ({key})")
        return int(eventually(lambda: world.events("--key", key))[0]["id"].rpartition("/")[2])

    def has_seen(seq):
        return world.inside.running(f"WorkflowId = '{workflow}'") and f"is {seq:,}." in world.inside.details(workflow)

    world.set_direction("down")
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY)")
    eventually(lambda: world.inside.postgres("SELECT FROM deliveries WHERE node = $1 AND NOT followed", SHIP))
    world.fleet.link(SHIP, up=False)
    first = emit(1)
    eventually(lambda: has_seen(first) and not world.inside.postgres(signals, SHIP))
    last = emit(2)

    holder = await asyncpg.connect(world.layout.description()["postgres_dsn"])
    try:
        await holder.execute("INSERT INTO workflow_outbox VALUES (DEFAULT, 'delivery', $1, now() + '50s')", SHIP)
        # This lock lets the signal be made due and sent, but not deleted.
        await holder.execute("BEGIN")
        await holder.execute(f"{signals} FOR KEY SHARE", SHIP)
        world.inside.postgres("UPDATE workflow_outbox SET not_before = now() WHERE subject = $1", SHIP)
        eventually(lambda: has_seen(last))
        world.fleet.link(SHIP, up=True)
        eventually(lambda: world.results() == [("1", "COMMAND_APPLIED"), ("2", "COMMAND_APPLIED")])
    finally:
        await holder.close()

    eventually(lambda: world.node()["delivery_checkpoint"] >= last)
