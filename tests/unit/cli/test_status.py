"""`hawser status`, against a stand-in for the API that answers with the API's own models."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner

from bench.harness.stand_in_api import stand_in_api
from hawser.cli.main import main
from hawser.core.base.errors import Problem
from hawser.core.link.node_config import NodeSettings
from hawser.core.link.protocol import CaptureStatus
from hawser.core.operator.alerts import Alert, Trouble
from hawser.core.operator.operating import Failure, Flow, Node, Status
from hawser.core.operator.status_text import describe_alert
from hawser.core.rules.dataset import Bounds

FIRST_PAGE = "/v1/status?problems=false"
EMPTY = {int: 0, bool: False, str: ""}


def filled(model, **fields):
    """Builds a model. Required fields that are not given are zero, false, empty or null."""
    required = {name: EMPTY.get(field.annotation) for name, field in model.model_fields.items() if field.is_required()}
    return model(**required | fields)


def node(id, **fields):
    return filled(Node, id=id, attributes={}, settings=NodeSettings(), alerts=[], capture=CaptureStatus(), **fields)


def page(**fields):
    return 200, Status(**{"shore": CaptureStatus(), "nodes": [], "flows": []} | fields).model_dump_json()


@pytest.fixture
def status(tmp_path):
    def run(answers, *options, **overrides):
        with stand_in_api(tmp_path, answers) as variables:
            return CliRunner().invoke(main, ["status", *options], env=variables | overrides, catch_exceptions=False)

    return run


def test_status_puts_the_times_figures_and_alerts_into_words(status):
    now, hour = datetime.now(UTC), timedelta(hours=1)
    times = {"as_of": now - 4 * hour, "last_applied_at": now - 5 * hour, "eta": (now + 6 * hour, now + 7 * hour)}
    figures = {"pending_events": 41208, "pending_bytes": 2 << 20, "rejected": 3, "resent": 1, "open_conflicts": 1}
    flow = filled(Flow, node="s1", rule="jobs", state="active", dataset_window=Bounds("a", "b"), **times, **figures)
    alert = filled(Alert, kind="clock", node="s1", message="It is slow.", raised_at=now)
    answer = page(nodes=[node("s1", last_seen=now - 3 * hour)], flows=[flow], alerts=[alert])
    output = status({FIRST_PAGE: answer}).output
    expected = ["Clock is off (s1): It is slow. Set the ship's clock.", "offline  3 h ago", "41,208 (2 MiB)"]
    expected += ["sampled 4 h ago", "5 h ago", "ETA: 6 h to 7 h", "window a to b", "2 changes rejected", "1 open conf"]
    assert [text for text in expected if text not in output] == []


def test_json_joins_the_pages_into_one_status(status):
    answers = {FIRST_PAGE: page(nodes=[node("a")], next="a"), f"{FIRST_PAGE}&after=a": page(nodes=[node("b")])}
    assert json.loads(status(answers, "--json").stdout) == json.loads(page(nodes=[node("a"), node("b")])[1])


@pytest.mark.parametrize(("reason", "code", "text"), [(None, 0, "No problems."), ("Stalled.", 1, "On the shore: Stal")])
def test_asking_for_problems_exits_with_1_only_if_there_is_one(status, reason, code, text):
    result = status({"/v1/status?problems=true": page(shore=CaptureStatus(reason=reason))}, "--problems")
    assert (result.exit_code, result.output.startswith(text)) == (code, True)


def test_control_characters_in_a_reason_are_escaped(status):
    assert r"\x1b[2J" in status({FIRST_PAGE: page(nodes=[node("a", reason="\x1b[2J")])}).output


@pytest.mark.parametrize(
    ("code", "body", "exit_code", "message"),
    [
        (404, Failure(error="No such node.").model_dump_json(), 2, "No such node."),
        (403, Failure(error="Not yours.").model_dump_json(), 1, "Not yours."),
        (422, Failure(error="", problems=[Problem("r", (), "is odd.")]).model_dump_json(), 2, 'rule "r" is odd.'),
        (502, "<html>", 1, "HTTP 502, and no answer of Hawser's"),
        (200, "<html>", 1, "HTTP 200, and no answer of Hawser's"),
        (200, '{"status": "ok"}', 1, "HTTP 200, and no answer of Hawser's"),
    ],
    ids=["unknown", "forbidden", "problems", "proxy", "page", "other JSON"],
)
def test_a_failure_is_explained_and_exits_with_2_only_for_invalid_input(status, code, body, exit_code, message):
    result = status({FIRST_PAGE: (code, body)})
    assert (result.exit_code, message in result.stderr) == (exit_code, True)


def test_a_server_is_trusted_only_by_the_current_content_of_the_ca_file(status, tmp_path):
    # Each call has a new certificate authority, in the same file.
    assert [status({FIRST_PAGE: page()}).exit_code for _ in range(2)] == [0, 0]
    earlier = (tmp_path / "ca.pem").rename(tmp_path / "earlier.pem")
    assert "CERTIFICATE_VERIFY_FAILED" in status({FIRST_PAGE: page()}, HAWSER_CA_FILE=str(earlier)).stderr


def test_a_missing_ca_file_is_invalid_input(status, tmp_path):
    result = status({}, HAWSER_CA_FILE=str(tmp_path / "none.pem"))
    assert (result.exit_code, "HAWSER_CA_FILE" in result.stderr) == (2, True)


def test_https_proxy_is_used(tmp_path):
    with stand_in_api(tmp_path, {FIRST_PAGE: page()}) as variables:
        # The stand-in is its own proxy, and answers CONNECT with "501 Unsupported method".
        variables |= {"https_proxy": variables["HAWSER_URL"], "SSL_CERT_FILE": variables["HAWSER_CA_FILE"]}
        result = CliRunner().invoke(main, "status", env=variables | {"no_proxy": ""})
    assert "501 Unsupported method ('CONNECT')" in result.stderr


def test_with_no_address_and_no_sandbox_it_says_how_to_get_a_shore(status, tmp_path):
    assert "hawser sandbox up" in status({}, HAWSER_URL=None, HAWSER_SANDBOX=str(tmp_path)).stderr


def test_an_alerts_next_step_is_no_part_of_a_command_that_ends_its_message():
    alert = Trouble(kind="drift", message="See: hawser loads show 30")
    assert f"show 30. {alert.next_step}" in describe_alert(alert)
