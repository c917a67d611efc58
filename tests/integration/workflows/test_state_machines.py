"""Each workflow takes the steps that its stored state calls for, on the real Temporal server.

The steps' answers are scripted, since real servers reach some transitions only after hours or in a disaster.
test_workflows.py has the runs with the real steps.
"""

import asyncio
from uuid import uuid4

import pytest
from temporalio.client import Client
from temporalio.worker import Worker

from activities.lifecycles.definitions import activities_of, implements
from activities.worker.worker import RUNNER, WORKFLOWS
from tests.integration.workflows import histories
from tests.integration.workflows.scripts import SCRIPTS, SUBJECTS


def scripted_activities(steps, remaining):
    """Returns activities that answer with the script's next entry, and fail if that is for another step."""

    def activity(step):
        async def answer(_self, _argument):
            expected, result = remaining.pop(0)
            assert step == expected
            if isinstance(result, Exception):
                raise result
            return result

        return implements(step)(answer)

    return list(activities_of(type("Scripted", (), {step.name: activity(step) for step in steps})()).values())


async def run_script(client, kind, script):
    """Runs one workflow to its end, and returns its history."""
    name, remaining = f"scripted/{uuid4()}", list(script)
    activities = scripted_activities({entry[0] for entry in script if not isinstance(entry, str)}, remaining)
    async with Worker(client, task_queue=name, workflows=WORKFLOWS, activities=activities, workflow_runner=RUNNER):
        workflow = await client.start_workflow(kind, SUBJECTS[kind], id=name, task_queue=name)
        while remaining:
            status = await workflow.query("status")
            assert "AssertionError" not in (status["failure"] or ""), status
            if remaining and isinstance(remaining[0], str) and (await workflow.query("status"))["next_timer"]:
                await workflow.signal(remaining.pop(0))
            await asyncio.sleep(0.1)
        await workflow.result()
    return await workflow.fetch_history()


@pytest.mark.light
@pytest.mark.timeout(120)
@pytest.mark.parametrize("kind", SCRIPTS)
async def test_each_scripted_run_takes_its_steps_in_order_and_shows_its_failures(fleet, kind):
    client = await Client.connect(fleet.layout.description()["temporal_address"])
    for name, script in SCRIPTS[kind].items():
        history = await run_script(client, kind, script)
        expected = [entry for entry in script if not isinstance(entry, str)]
        assert [(step, failure) for step, _, failure in histories.steps(history)] == [
            (step.name, f"{result}." if isinstance(result, Exception) else None) for step, result in expected
        ]
        assert all(summary for _, summary, _ in histories.steps(history))
        assert histories.signals(history) == [entry for entry in script if isinstance(entry, str)]
        histories.record(f"scripted/{kind}-{name}", history)
