"""Workflows that were running under an earlier release must go on under this one."""

import json

from click.testing import CliRunner

from activities.worker.worker import WORKFLOWS
from hawser.cli.main import main
from tests import ROOT

HISTORIES = sorted((ROOT / "tests/histories").rglob("*.json"))


def replay(*paths):
    return CliRunner().invoke(main, ["workflows", "replay", *map(str, paths)], catch_exceptions=False)


def test_recorded_histories_of_each_workflow_replay():
    started = [
        json.loads(path.read_text())["events"][0]["workflowExecutionStartedEventAttributes"] for path in HISTORIES
    ]
    assert {each["workflowType"]["name"] for each in started} == {workflow.__name__ for workflow in WORKFLOWS}
    result = replay(*HISTORIES)
    assert (result.exit_code, result.stdout.count("replays.")) == (0, len(HISTORIES)), result.output


def test_a_history_that_the_code_would_not_make_fails(tmp_path):
    (path,) = (path for path in HISTORIES if path.name == "publication.json")
    (tmp_path / "other.json").write_text(path.read_text().replace('"count_answers"', '"another_activity"'))
    result = replay(tmp_path / "other.json")
    assert (result.exit_code, "does not replay" in result.stdout) == (1, True)


def test_a_file_that_is_no_history_is_named(tmp_path):
    for text in ("", "[]", "{}", '{"events": 7}'):
        (tmp_path / "odd.json").write_text(text)
        result = replay(tmp_path / "odd.json")
        assert (result.exit_code, "odd.json" in result.stderr) == (2, True)
