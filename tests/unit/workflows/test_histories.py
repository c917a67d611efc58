"""The recorded histories replay, cover every transition of docs/workflows.md, and catch a changed workflow."""

import ast
import inspect
import json
import re
import sys
from collections import defaultdict
from itertools import pairwise
from types import ModuleType
from typing import get_args

import pytest
from click.testing import CliRunner
from temporalio import workflow
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

from activities.worker.worker import WORKFLOWS
from hawser.cli.main import main
from hawser.store.db import signals
from tests import ROOT
from tests.integration.workflows import histories
from workflows.signatures import LIFECYCLE_QUEUE, TASK_QUEUE, is_of_other_revision
from workflows.steps import Step

PATHS = sorted(histories.HISTORIES.rglob("*.json"))
CLASSES = {kind.__name__.removesuffix("Workflow"): kind for kind in WORKFLOWS}
LIFECYCLES = [kind for kind in CLASSES if kind != "Pump"]


def replay(*paths):
    return CliRunner().invoke(main, ["workflows", "replay", *map(str, paths)], catch_exceptions=False)


def recorded(kind):
    """Returns the histories of one workflow type, the scripted ones first."""
    paths = sorted((path for path in PATHS if path.stem.partition("-")[0] == kind), reverse=True)
    return [WorkflowHistory.from_json(path.stem, path.read_text()) for path in paths]


def test_the_recorded_histories_replay_and_each_workflow_has_one_from_the_real_steps():
    assert {path.stem.partition("-")[0] for path in PATHS if path.parent.name == "real"} == CLASSES.keys()
    result = replay(*PATHS)
    assert (result.exit_code, result.stdout.count("replays.")) == (0, len(PATHS)), result.output


@pytest.mark.parametrize("kind", LIFECYCLES)
def test_the_histories_have_exactly_the_transitions_of_the_manuals_diagram(kind):
    section = (ROOT / "docs/workflows.md").read_text().partition(f"\n## {kind}\n")[2].partition("\n## ")[0]
    documented = set(re.findall(r"^  (\w+) --> (\w+)", section, re.MULTILINE))
    paths = ([state.partition(" ")[0] for state in histories.states(history)] for history in recorded(kind))
    assert documented
    assert {(before, after) for path in paths for before, after in pairwise(path) if before != after} == documented


@pytest.mark.parametrize("kind", LIFECYCLES)
def test_the_histories_take_every_step(kind):
    steps = {step.name for step in vars(inspect.getmodule(CLASSES[kind])).values() if isinstance(step, Step)}
    assert {name for history in recorded(kind) for name, _, _ in histories.steps(history)} == steps


def step_names(tree, module):
    """Returns the nodes that name a step inside the workflow's class, in the order of the source."""
    (body,) = (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name.endswith("Workflow"))
    names = (node for node in ast.walk(body) if isinstance(node, ast.Name))
    return sorted((it for it in names if isinstance(vars(module).get(it.id), Step)), key=lambda it: it.lineno)


def mutants(kind):
    """Yields the workflow's source with each step dropped, and with each two neighbouring steps swapped."""
    module = inspect.getmodule(CLASSES[kind])
    source = inspect.getsource(module)
    for at in range(len(step_names(ast.parse(source), module))):
        tree = ast.parse(source)
        step = step_names(tree, module)[at]
        name, step.id = step.id, f"dropped({step.id})"
        yield f"without {name} of line {step.lineno}", ast.unparse(tree)

        tree = ast.parse(source)
        first, second = (step_names(tree, module) * 2)[at : at + 2]
        if first.id != second.id:
            first.id, second.id = second.id, first.id
            yield f"with {first.id} and {second.id} swapped at line {first.lineno}", ast.unparse(tree)


def dropping(history):
    """Returns a wrapper that skips a step, and gives the workflow the result that the step has in the history.

    So the workflow goes on as it did, and only the missing step can fail the replay.
    """
    results = defaultdict(list)
    for event in history.events:
        if "result" in (details := event.marker_recorded_event_attributes.details):
            results[json.loads(details["data"].payloads[0].data)["activity_type"]] += details["result"].payloads

    def dropped(step):
        async def skip(_argument, _summary):
            return workflow.payload_converter().from_payload(results[step.name].pop(0), step.result_type)

        return skip

    return dropped


async def fails_to_replay(kind, source, monkeypatch):
    """Tells whether Temporal finds that the code no longer takes the steps of one of the recorded histories."""
    module = ModuleType("mutant")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(source, vars(module))
    replayer = Replayer(workflows=[vars(module)[f"{kind}Workflow"]], workflow_runner=UnsandboxedWorkflowRunner())
    for history in recorded(kind):
        module.dropped = dropping(history)
        failure = (await replayer.replay_workflow(history, raise_on_replay_failure=False)).replay_failure
        # If another step's recorded result has another type, Temporal notices that before it compares their names.
        if isinstance(failure, workflow.NondeterminismError) or "Failed decoding arguments" in str(failure):
            return True
    return False


@pytest.mark.parametrize("kind", LIFECYCLES)
async def test_dropping_any_step_or_swapping_two_fails_the_replay(kind, monkeypatch):
    assert not await fails_to_replay(kind, inspect.getsource(inspect.getmodule(CLASSES[kind])), monkeypatch)
    outcomes = {change: await fails_to_replay(kind, source, monkeypatch) for change, source in mutants(kind)}
    assert len(outcomes) >= 8
    assert [change for change, fails in outcomes.items() if not fails] == []


def test_the_command_reports_a_history_that_the_code_would_not_make(tmp_path):
    history = (histories.HISTORIES / "real/Pump.json").read_text()
    (tmp_path / "other.json").write_text(history.replace('"name":"apply"', '"name":"another_activity"'))
    result = replay(tmp_path / "other.json")
    assert (result.exit_code, "does not replay" in result.stdout) == (1, True)


def test_a_file_that_is_no_history_is_named(tmp_path):
    for text in ("", "[]", "{}", '{"events": 7}'):
        (tmp_path / "odd.json").write_text(text)
        result = replay(tmp_path / "odd.json")
        assert (result.exit_code, "odd.json" in result.stderr) == (2, True)


@pytest.mark.parametrize("kind", ["Conflict", "Snapshot", "Publication", "Delivery"])
def test_each_signal_that_the_store_sends_has_a_handler_of_its_name(kind):
    handlers = {name for name, it in vars(CLASSES[kind]).items() if hasattr(it, "__temporal_signal_definition")}
    assert handlers - {"other_signal"} == set(get_args(getattr(signals, f"{kind}Signal")))


def test_only_hawsers_own_task_queues_are_taken_for_another_revisions():
    ours, others = ("hawser", "hawser-lifecycles", "hawser-999"), (TASK_QUEUE, LIFECYCLE_QUEUE, "billing", "hawser-x")
    assert [queue for queue in (*ours, *others) if is_of_other_revision(queue)] == list(ours)
