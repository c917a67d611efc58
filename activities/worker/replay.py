"""Runs this release's workflow code over recorded histories."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.json_format import ParseError
from temporalio.client import WorkflowHistory
from temporalio.service import RPCError
from temporalio.worker import Replayer

from activities.worker import temporal
from activities.worker.worker import RUNNER, WORKFLOWS
from hawser.core.base.errors import InvalidInputError
from hawser.settings import ShoreSettings


async def replay_all(names: Sequence[str], config: Path | None) -> dict[str, str | None]:
    """Replays each history, named by a JSON file or a workflow id. Returns why each failed, or None if it passed."""
    replayer = Replayer(workflows=WORKFLOWS, workflow_runner=RUNNER)
    failures = {}
    for name in names:
        if name.lower().endswith(".json"):
            history = await asyncio.to_thread(_read_history, Path(name))
        else:
            history = await _fetch_history(name, config)
        failure = (await replayer.replay_workflow(history, raise_on_replay_failure=False)).replay_failure
        failures[name] = str(failure) if failure else None
    return failures


def _read_history(path: Path) -> WorkflowHistory:
    try:
        history = WorkflowHistory.from_json(path.stem, path.read_text("utf-8-sig"))
        _ = history.run_id  # Raises unless the history begins with the start of a workflow.
    except (OSError, ValueError, TypeError, RuntimeError, ParseError) as error:
        raise InvalidInputError(f"Cannot read a workflow's history in {path}: {error}") from None
    return history


async def _fetch_history(workflow: str, config: Path | None) -> WorkflowHistory:
    client = await temporal.connect(ShoreSettings.load(config))
    try:
        return await client.get_workflow_handle(workflow).fetch_history()
    except RPCError as error:
        raise InvalidInputError(
            f'Temporal has no history for "{workflow}": {error.message}. A file must end in .json.'
        ) from None
