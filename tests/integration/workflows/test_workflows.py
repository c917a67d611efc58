"""Tests the workflows on a real Temporal: what an operator sees and does there, and that sync survives it."""

import asyncio
import re
from contextlib import ExitStack
from uuid import uuid4

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import WorkflowExecutionStatus
from temporalio.common import WorkflowIDConflictPolicy

from tests.integration.conflicts.test_conflicts import LAST_WRITE, TABLE, clash, seed, values
from tests.integration.harness.world import BOTH, SHIP, SHORE, eventually
from tests.integration.workflows import histories
from workflows.signatures import APPLY, LIFECYCLE_QUEUE, TASK_QUEUE, PumpRun


def with_workflow(world, workflow, call):
    """Calls `call` with the Temporal handle of the workflow with this id, and returns its result."""
    return world.inside.temporal(lambda client: call(client.get_workflow_handle(workflow)))


def test_a_conflict_is_found_by_node_rule_and_state_says_what_it_waits_for_and_escalates(world):
    (conflict,) = clash(world, conflict={"strategy": "manual", "escalate_after": "5s"})
    name, rule = f"conflict/{conflict['id']}", world.named("x_t")
    query = f"HawserNode = '{SHIP}' AND HawserRule = '{rule}' AND HawserState = 'AWAITING_MANUAL'"
    assert eventually(lambda: world.inside.running(query)) == [name]

    (alert,) = eventually(lambda: [alert for alert in world.alerts("conflict_overdue") if alert["rule"] == rule])
    assert (alert["node"], f"conflicts show {conflict['id']}" in alert["message"]) == (SHIP, True)
    assert rule in world.hawser("alerts", "list")
    sentence = "Overdue. Waiting for a person. The rule leaves its conflicts to a person."
    eventually(lambda: world.inside.details(name) == sentence)

    status = with_workflow(world, name, lambda workflow: workflow.query("status"))
    assert (status["state"], status["waiting_for"], status["counts"]) == ("AWAITING_MANUAL", sentence, {"revision": 1})

    # Nothing sent from Temporal can decide.
    for signal, arguments in (("operator_acted", [{"take": "ship"}]), ("resolve", [{"take": "ship"}])):
        with_workflow(
            world, name, lambda workflow, signal=signal, arguments=arguments: workflow.signal(signal, args=arguments)
        )
    with world.offline():
        world.resolve(conflict, "--take", "shore")
        eventually(lambda: world.inside.details(name) == f"Overdue. Waiting for {SHIP} to apply the verdict.")
    assert with_workflow(world, name, lambda workflow: workflow.result()) == "CONFIRMED"
    assert values(world) == ["shore", "shore"]
    assert rule not in [alert["rule"] for alert in world.alerts("conflict_overdue")]


@pytest.mark.long
def test_a_workflow_with_a_long_history_continues_as_new_and_goes_on(world):
    (conflict,) = clash(world)
    name = f"conflict/{conflict['id']}"
    eventually(lambda: world.inside.running(f"WorkflowId = '{name}' AND HawserState = 'AWAITING_MANUAL'"))

    async def signal_until_new_run(workflow):
        """Sends signals until Temporal suggests a new run, at 4,096 events. Returns the first run's id."""
        first = await workflow.describe()
        for _ in range(90):
            await asyncio.gather(*(workflow.signal("evidence_changed") for _ in range(50)))
            if (await workflow.describe()).run_id != first.run_id:
                break
        return first.run_id

    first = with_workflow(world, name, signal_until_new_run)
    latest = eventually(
        lambda: (run := with_workflow(world, name, lambda workflow: workflow.describe())).run_id != first and run
    )
    ended = world.inside.temporal(lambda client: client.get_workflow_handle(name, run_id=first).describe())
    assert ended.status == WorkflowExecutionStatus.CONTINUED_AS_NEW
    assert latest.history_length < 4096 <= ended.history_length
    status = with_workflow(world, name, lambda workflow: workflow.query("status"))
    assert [line.split()[1] for line in status["transitions"]] == ["DETECTED:", "AWAITING_MANUAL:"]
    world.resolve(conflict, "--take", "ship")
    assert with_workflow(world, name, lambda workflow: workflow.result()) == "CONFIRMED"
    assert values(world) == ["ship", "ship"]


@pytest.mark.long
def test_a_workflow_that_is_terminated_cancelled_or_reset_loses_nothing(world):
    conflicts = clash(world, range(3))
    terminated, cancelled, reset = (f"conflict/{conflict['id']}" for conflict in conflicts)
    with world.offline():
        world.sql(SHORE, "INSERT INTO x_t (id, v) VALUES (3, 'ship')")
        # The run that followed the earlier commands may still be listed, or about to end. This one waits for the ship.
        eventually(lambda: world.events("--key", 3))
        eventually(lambda: world.inside.postgres("SELECT 1 FROM deliveries WHERE node = $1 AND followed", SHIP))
        names = (terminated, cancelled, reset, f"delivery/{SHIP}", "pump/queue")

        def open_runs():
            found = {name: with_workflow(world, name, lambda workflow: workflow.describe()) for name in names}
            return {name: run.run_id for name, run in found.items() if not run.close_time}

        before = eventually(lambda: len(found := open_runs()) == len(names) and found)
        for name in (terminated, f"delivery/{SHIP}", "pump/queue"):
            with_workflow(world, name, lambda workflow: workflow.terminate())
        with_workflow(world, cancelled, lambda workflow: workflow.cancel())
        history = with_workflow(world, reset, lambda workflow: workflow.fetch_history())
        request = ResetWorkflowExecutionRequest(
            namespace="default",
            workflow_execution=WorkflowExecution(workflow_id=reset),
            workflow_task_finish_event_id=next(
                event.event_id for event in history.events if event.HasField("workflow_task_completed_event_attributes")
            ),
            request_id=str(uuid4()),
        )
        world.inside.temporal(lambda client: client.workflow_service.reset_workflow_execution(request))
        eventually(lambda: len(set(open_runs().values()) - set(before.values())) == len(names))
        assert world.conflicts() == conflicts
    world.hawser("conflicts", "resolve", "--rule", "x_t", "--take", "ship", "--reason", "The crew knows.")
    world.wait()
    assert values(world) == ["ship,ship,ship,ship"] * 2
    assert [conflict["state"] for conflict in world.conflicts()] == ["CONFIRMED"] * 3
    assert world.audit().count(("admin", "conflict.decide")) == 3


@pytest.mark.light
def test_a_run_of_another_revision_starts_again_and_another_programs_workflow_is_left_alone(world):
    (conflict,) = clash(world)
    name, foreign = f"conflict/{conflict['id']}", world.named("x_billing")
    eventually(lambda: world.inside.running(f"WorkflowId = '{name}' AND HawserState = 'AWAITING_MANUAL'"))

    async def start_on_other_queues(client):
        await client.start_workflow("Conflict", 1, id=foreign, task_queue="billing")
        replacing = WorkflowIDConflictPolicy.TERMINATE_EXISTING
        await client.start_workflow("Conflict", 1, id=name, task_queue="hawser-999", id_conflict_policy=replacing)

    world.inside.temporal(start_on_other_queues)
    eventually(lambda: with_workflow(world, name, lambda workflow: workflow.describe()).task_queue == LIFECYCLE_QUEUE)
    assert with_workflow(world, foreign, lambda workflow: workflow.describe()).status == WorkflowExecutionStatus.RUNNING
    with_workflow(world, foreign, lambda workflow: workflow.terminate())
    world.resolve(conflict, "--take", "ship")
    assert with_workflow(world, name, lambda workflow: workflow.result()) == "CONFIRMED"
    history = with_workflow(world, name, lambda workflow: workflow.fetch_history())
    assert histories.states(history) == ["DETECTED", "AWAITING_MANUAL", "DECIDED", "NOTIFIED", "CONFIRMED"]


def test_histories_hold_each_transition_and_its_cause_but_no_row_value_and_they_replay(world):
    """With HAWSER_RECORD_HISTORIES set, this test also records the histories in tests/histories."""
    table = TABLE.replace("id INT", "id VARCHAR(9)")
    world.create(table)
    world.sql(SHORE, "INSERT INTO x_t (id) VALUES ('hush-1'), ('hush-2')")
    rules = world.rule_file(world.rule(**BOTH | {"conflict": LAST_WRITE, "initial_load": "shore"}))
    publication = world.json("rules", "apply", rules, "--publish", "--wait")["publication"]
    world.sql(SHORE, "INSERT INTO x_t (id) VALUES ('hush-3')")
    world.wait()
    with world.offline():
        for site, year in ((SHIP, 2021), (SHORE, 2022)):
            world.sql(site, f"UPDATE x_t SET v = 'hush {site}', at = IF(id = 'hush-1', '{year}-01-01', NULL)")
    world.wait()
    automatic, expired, cancelled = sorted(world.conflicts(), key=lambda conflict: conflict["key"])
    # The verdict fails in MySQL, with an error that quotes a value.
    world.sql(SHORE, "ALTER TABLE x_t ADD CONSTRAINT x_own CHECK (v <> 'hush ship-1')")
    world.hawser("conflicts", "resolve", expired["id"], "--take", "ship", "--reason", "It says hush.")
    world.hawser("conflicts", "cancel", cancelled["id"], "--reason", "It says hush.")
    world.wait()
    successor = world.conflicts()[-1]
    assert (successor["supersedes"], "check constraint" in successor["summary"]) == (expired["id"], True)

    workflows = {
        "Publication": f"publication/{publication}",
        "Delivery": f"delivery/{SHIP}",
        "Snapshot": f"snapshot/{world.loads()[0]['id']}",
        "Conflict-automatic": f"conflict/{automatic['id']}",
        "Conflict-expired": f"conflict/{expired['id']}",
        "Conflict-cancelled": f"conflict/{cancelled['id']}",
    }
    eventually(
        lambda: world.inside.running(f"WorkflowId = 'conflict/{successor['id']}' AND HawserState = 'AWAITING_MANUAL'")
    )
    for workflow in workflows.values():
        with_workflow(world, workflow, lambda workflow: workflow.result())
    workflows["Conflict-waiting"] = f"conflict/{successor['id']}"
    fetched = {
        name: with_workflow(world, workflow_id, lambda workflow: workflow.fetch_history())
        for name, workflow_id in workflows.items()
    }

    async def run_one_short_pump(client):
        pump = await client.start_workflow("Pump", PumpRun(APPLY, seconds=1), id="pump/short", task_queue=TASK_QUEUE)
        first = client.get_workflow_handle(pump.id, run_id=pump.first_execution_run_id)
        async for _ in first.fetch_history_events(wait_new_event=True):
            pass
        await client.get_workflow_handle(pump.id).terminate()
        return await first.fetch_history()

    fetched["Pump"] = world.inside.temporal(run_one_short_pump)
    pumps = [
        with_workflow(world, name, lambda workflow: workflow.fetch_history())
        for name in world.inside.running("WorkflowType = 'Pump'")
    ]
    stored = b"".join(event.SerializeToString() for history in (*fetched.values(), *pumps) for event in history.events)
    assert b"Waiting for a person" in stored
    assert b"hush" not in stored
    assert world.hawser("workflows", "replay", *workflows.values(), "pump/queue").count("replays.") == 8
    assert "no history" in world.hawser("workflows", "replay", "conflict/0", status=2)

    def states_with_actors(name):
        """Returns each state with who moved the workflow there. Every entry must also give its time."""
        entries = histories.transitions(fetched[name])
        return [(state, re.match(r"[\d-]+ [\d:]+ UTC, by (.*?)\.", text)[1]) for state, text in entries]

    opening = [("DETECTED", "hawser"), ("AUTO_ARBITRATING", "hawser")]
    to_a_person = [*opening, ("AWAITING_MANUAL", "hawser")]
    confirmed = [("DECIDED", "hawser"), ("NOTIFIED", "hawser"), ("CONFIRMED", SHIP)]
    assert states_with_actors("Conflict-automatic") == [*opening, *confirmed]
    assert states_with_actors("Conflict-expired") == [
        *to_a_person,
        ("DECIDED", "admin"),
        ("NOTIFIED", "hawser"),
        ("EXPIRED", "hawser"),
    ]
    assert states_with_actors("Conflict-cancelled") == [*to_a_person, ("CANCELLED", "admin")]
    assert "Took shore" in dict(histories.transitions(fetched["Conflict-automatic"]))["DECIDED"]
    assert "Took ship" in dict(histories.transitions(fetched["Conflict-expired"]))["DECIDED"]
    assert "operator_acted" in histories.signals(fetched["Conflict-cancelled"])
    assert states_with_actors("Publication") == [
        ("offering", "admin"),
        ("distributing", "hawser"),
        ("active", "the last node's answer"),
    ]
    phases = [f"running ({phase})" for phase in ("comparing", "filled", "linking")]
    assert histories.states(fetched["Snapshot"]) == ["waiting", *phases, "done"]
    delivery = states_with_actors("Delivery")
    assert (delivery[0], delivery[-2:]) == (("emitted", "the shore"), [("received", SHIP), ("delivered", SHIP)])
    for name, history in fetched.items():
        histories.record(f"real/{name}", history)


def test_a_load_shows_who_paused_it_and_a_failed_step_is_a_failure_in_its_history(world):
    world.create(TABLE)
    world.fill("x_t", "n, 'A', NULL", 3, SHIP)
    starting = f"NEW.rule = '{world.named('x_t')}' AND NEW.state = 'running'"
    with world.inside.postgres_failing("UPDATE", "snapshots", starting) as has_failed:
        world.hawser("rules", "apply", world.rule_file(world.rule(initial_load="ship")), "--publish")
        eventually(has_failed)
        name = f"snapshot/{world.loads()[0]['id']}"
        status = eventually(
            lambda: (
                (reply := with_workflow(world, name, lambda workflow: workflow.query("status")))["failure"] and reply
            )
        )
        assert (status["state"], status["next_timer"].startswith("Back-off")) == ("waiting", True)
        world.hawser("loads", "pause", "--rule", "x_t")
    world.hawser("loads", "resume", "--rule", "x_t")
    assert with_workflow(world, name, lambda workflow: workflow.result()) == "done"

    history = with_workflow(world, name, lambda workflow: workflow.fetch_history())
    by_person = [state for state, text in histories.transitions(history) if "by admin" in text]
    assert (by_person, {"paused", "resumed"} <= set(histories.signals(history))) == (["paused", "waiting"], True)
    failures = {(step, failure) for step, _, failure in histories.steps(history) if failure}
    assert failures == {("start_phase", "The shore's PostgreSQL does not answer (DiskFullError). Try again later.")}
    assert world.count() == 3
    histories.record("real/Snapshot-paused", history)


@pytest.mark.long
def test_ac_008_a_kill_in_each_state_causes_no_second_conflict_task_or_write(world):
    seed(world, [1, 2], LAST_WRITE)
    for site in (SHIP, SHORE):
        world.count_effects(site)

    def crash():
        for name in ("shore/worker", "shore/gateway", f"{SHIP}/client"):
            world.fleet.kill(name)
        world.fleet.up()

    def states():
        return [conflict["state"] for conflict in world.conflicts("--key", "1")]

    with ExitStack() as cleanup:

        def block_write(event, condition):
            """Makes one write to the conflict fail until the returned stack is closed.

            The conflict stays in its state meanwhile, with everything before that write done.
            """
            stack = cleanup.enter_context(ExitStack())
            when = f"NEW.rule = '{world.named('x_t')}' AND NEW.key_text = '1' AND {condition}"
            return stack, stack.enter_context(world.inside.postgres_failing(event, "conflicts", when))

        def crash_before(step, expected_states):
            """Waits until the step's write has failed, kills and restarts the processes, and then allows the write."""
            stack, has_failed = blocks[step]
            eventually(has_failed)
            assert states() == expected_states
            crash()
            stack.close()

        steps = ("AUTO_ARBITRATING", "AWAITING_MANUAL", "NOTIFIED", "EXPIRED", "CONFIRMED")
        blocks = {state: block_write("UPDATE", f"NEW.state = '{state}'") for state in steps}
        blocks |= {"opening": block_write("INSERT", "true"), "sending": block_write("UPDATE", "NEW.sent")}
        with world.offline():
            world.sql(SHIP, "UPDATE x_t SET v = 'ship', at = NULL")
            world.sql(SHORE, "UPDATE x_t SET v = 'shore'")
        crash_before("opening", [])
        crash_before("AUTO_ARBITRATING", ["DETECTED"])
        crash_before("AWAITING_MANUAL", ["AUTO_ARBITRATING"])
        world.wait()
        crash()
        world.hawser("conflicts", "cancel", world.conflicts("--key", "2")[0]["id"])
        world.resolve(world.conflicts("--key", "1")[0], "--take", "ship")
        world.sql(SHORE, "UPDATE x_t SET v = 'later' WHERE id = 1")
        crash_before("NOTIFIED", ["DECIDED"])
        crash_before("EXPIRED", ["NOTIFIED"])
        world.wait()
        world.resolve(world.conflicts()[-1], "--take", "shore", "--column", "at=ship")
        crash_before("sending", ["EXPIRED", "NOTIFIED"])
        crash_before("CONFIRMED", ["EXPIRED", "NOTIFIED"])
    world.wait()
    crash()
    world.wait()
    assert (states(), [conflict["state"] for conflict in world.conflicts("--key", "2")]) == (
        ["EXPIRED", "CONFIRMED"],
        ["CANCELLED"],
    )
    assert values(world) == ["later,ship", "later,shore"]
    assert world.effects(SHIP) == world.effects(SHORE) == [("update", 1)]
    assert sum(action.startswith("conflict.") for _, action in world.audit()) == 3
    eventually(lambda: not world.inside.running(f"HawserRule = '{world.named('x_t')}'"))
