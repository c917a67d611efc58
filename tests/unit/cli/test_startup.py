"""A command imports only the libraries that it needs. `./dev bench startup` measures what that saves."""

import os
import subprocess
import sys
from contextlib import closing

import pytest
from click.testing import CliRunner

from bench.harness.stand_in_api import stand_in_api
from hawser.cli.main import main
from hawser.core.link.protocol import CaptureStatus
from hawser.core.operator.operating import Status
from ship_agent.storage.records import Credentials
from ship_agent.storage.state import ShipState

VERBS = """alerts audit backlog conflicts console demo doctor events grants loads nodes rules sandbox serve shore status
usage users verify wait where workflows"""
SERVERS = {"aiokafka", "asyncpg", "fastapi", "opentelemetry", "temporalio", "uvicorn", "hawser.sandbox.sandbox"}
UNUSED = SERVERS | {"asyncmy", "pygments", "rich.console", "yaml"}
PROGRAM = """
import atexit, pkgutil, sys
atexit.register(lambda: print(*(name for name, module in sys.modules.items() if module)))
pkgutil.resolve_name(sys.argv.pop(1))()
"""
ENTRY_POINTS = {"hawser": "hawser.cli.__main__:run", "hawser-ship": "ship_agent.commands:main"}


def imported_by(line, variables=None, status=0):
    """Runs a command line in a new Python process, and returns the names of the modules that it imported."""
    program, *arguments = line.split()
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, ENTRY_POINTS[program], *arguments],
        env=os.environ | (variables or {}),
        capture_output=True,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stderr) == (status, False), done.stderr
    modules = set(done.stdout.splitlines()[-1].split())
    assert "click" in modules
    return modules


@pytest.mark.parametrize("line", ["hawser --help", "hawser-ship --help"])
def test_help_imports_no_library_but_click(line):
    assert imported_by(line) & {*UNUSED, "asyncio", "httpx", "pydantic", "pydantic_core", "rich"} == set()


@pytest.mark.parametrize(
    ("line", "also_unused"), [("hawser status", {"pydantic"}), ("hawser rules list", set()), ("hawser users", set())]
)
def test_a_verb_that_calls_the_api_imports_no_server_library(tmp_path, line, also_unused):
    answers = {f"/v1/{name}?limit=5000": (200, "[]") for name in ("rules", "users")}
    answers["/v1/status?problems=false"] = 200, Status(shore=CaptureStatus(), nodes=[], flows=[]).model_dump_json()
    with stand_in_api(tmp_path, answers) as variables:
        assert imported_by(line, variables) & (UNUSED | also_unused) == set()


def test_grants_imports_only_the_mysql_client():
    assert imported_by("hawser grants") & {*SERVERS, "httpx", "rich", "yaml"} == set()


def test_enrolling_imports_only_the_http_client(tmp_path):
    with stand_in_api(tmp_path, {}) as variables:
        variables |= {"HAWSER_GATEWAY_URL": variables["HAWSER_URL"], "HAWSER_STATE_DIR": str(tmp_path)}
        variables["HAWSER_MYSQL_DSN"] = "mysql://hawser@127.0.0.1"
        # The stand-in refuses the call.
        assert imported_by("hawser-ship enroll CODE", variables, status=1) & {*UNUSED, "httpcore"} == {"httpcore"}


def test_the_ships_status_imports_no_http_client_and_no_server_library(tmp_path):
    with closing(ShipState(tmp_path, create=True)) as state, state.transaction():
        state.put(Credentials(node="ship-1", token="t" * 32))
    variables = {"HAWSER_STATE_DIR": str(tmp_path), "HAWSER_MYSQL_DSN": "mysql://hawser@127.0.0.1"}
    variables["HAWSER_GATEWAY_URL"] = "https://127.0.0.1"
    assert imported_by("hawser-ship status", variables) & {*UNUSED, "httpx"} == set()


def test_help_lists_every_verb_with_the_sentence_that_starts_its_own_help():
    listing = CliRunner().invoke(main, ["--help"], terminal_width=80).output.partition("Commands:\n")[2]
    listed = dict(line.split(maxsplit=1) for line in listing.splitlines())
    assert list(listed) == VERBS.split()
    for verb, summary in listed.items():
        assert summary in CliRunner().invoke(main, [verb, "--help"], terminal_width=200).output


def test_a_verbs_help_is_its_summary_followed_by_its_docstring():
    text = CliRunner().invoke(main, ["verify", "--help"], terminal_width=200).output
    assert "on both ends. Exits with 1 unless they end equal.\n" in text
