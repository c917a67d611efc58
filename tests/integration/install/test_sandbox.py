"""The sandbox's own commands, and Hawser as a wheel outside the checkout."""

import json
import os
import re
import shlex
import socket
import ssl
import subprocess
import sys
import time

import httpx
import psutil
import pytest

from tests.integration.harness import releases
from tests.integration.harness.calling import client
from tests.integration.harness.releases import ROOT, Wheel
from tests.integration.harness.world import SHIP, eventually


def test_ps_lists_each_servers_own_pid_and_all_listen_on_loopback_only(world):
    processes = world.json("sandbox", "ps")
    shore = ["mysql", "kafka", "capture", "postgres", "temporal", "gateway", "api", "worker"]
    ships = [f"ship-{number}/{kind}" for number in (1, 2) for kind in ("mysql", "kafka", "capture", "client")]
    assert [process["name"] for process in processes] == [*(f"shore/{kind}" for kind in shore), *ships]
    programs = {"mysql": "mysqld", "kafka": "java", "capture": "java", "postgres": "postgres", "temporal": "temporal"}
    addresses = set()
    for entry in processes:
        process = psutil.Process(entry["pid"])
        assert entry["running"]
        assert process.name().startswith(programs.get(entry["name"].partition("/")[2], "python"))
        addresses |= {connection.laddr.ip for connection in process.net_connections() if connection.status == "LISTEN"}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}


def test_up_is_harmless_when_running_and_a_killed_process_stays_down(world):
    pids, published = world.fleet.pids(), world.layout.description_file.read_text()
    world.hawser("sandbox", "up")
    assert world.fleet.pids() == pids
    world.hawser("sandbox", "link", SHIP, "down")
    world.hawser("sandbox", "kill", f"{SHIP}/client")
    assert {"name": f"{SHIP}/client", "pid": None, "running": False} in world.json("sandbox", "ps")
    assert "NOT RUNNING" in world.ship("status")
    world.hawser("sandbox", "start", f"{SHIP}/client")
    assert world.ship_status()["running"]
    assert "Another ship client is running" in world.ship("run", status=1)
    assert world.layout.description_file.read_text() == published
    assert 'Did you mean "ship-1/kafka"?' in world.hawser("sandbox", "kill", "ship-1/kafak", status=2)
    assert httpx.get(json.loads(published)["temporal_ui_url"], trust_env=False, timeout=60).is_success


def test_a_ship_keeps_running_its_last_rules_with_no_shore(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY)")
    world.fleet.link(SHIP, up=False)
    world.fleet.kill(f"{SHIP}/client")
    world.write("INSERT INTO x_t VALUES (1)")
    world.fleet.start(f"{SHIP}/client")
    world.write("INSERT INTO x_t VALUES (2)")
    eventually(lambda: world.named("x_t v1 up, normal: active, 2 changes") in world.ship("status"))
    world.fleet.link(SHIP, up=True)
    world.assert_equal()


def test_the_emulated_link_counts_bytes_adds_delay_and_limits_the_rate(world):
    before = world.json("sandbox", "link", SHIP, "--rate", "64 kib/s", "--rtt", "300ms")
    assert (before["up"], before["rate"], before["rtt"]) == (True, 65536, 0.3)
    gateway = client(world, "gateway")
    gateway.base_url = world.layout.url(f"{SHIP}/link")
    # A slow machine can only make these times longer.
    assert gateway.get("/healthz").elapsed.total_seconds() >= 0.9
    started = time.monotonic()
    assert gateway.post("/ship/v1/enroll", content=bytes(128 << 10)).status_code == 422
    assert time.monotonic() - started >= 2.2
    after = world.json("sandbox", "link", SHIP, "down")
    assert after["bytes_up"] - before["bytes_up"] > 128 << 10
    assert after["bytes_down"] > before["bytes_down"]
    assert "bits or bytes" in world.hawser("sandbox", "link", SHIP, "--rate", "128Kb/s", status=2)


def test_sql_opens_a_prompt_on_a_site(world):
    command = [sys.executable, "-m", "hawser.cli", "sandbox", "sql", SHIP]
    variables = os.environ | {"HAWSER_SANDBOX": str(world.layout.folder)}
    done = subprocess.run(
        command, input="SELECT DATABASE(), @@port, '船'", env=variables, capture_output=True, text=True
    )
    assert done.stdout.splitlines()[-1] == f"fleet\t{world.layout.port(f'{SHIP}/mysql')}\t船"


def test_a_server_that_fails_to_start_shows_the_end_of_its_log(world):
    world.fleet.kill("shore/api")
    with socket.create_server(("127.0.0.1", world.layout.port("shore/api"))):
        output = world.hawser("sandbox", "start", "shore/api", status=1)
    assert "shore/api exited with status" in output
    assert "Cannot listen on port" in output.splitlines()[-1]
    assert "address already in use" in output.splitlines()[-1]


@pytest.mark.long
def test_a_wheel_runs_the_demo_outside_the_checkout_beside_another_sandbox(tmp_path, scratch, worker_id, request):
    # The demo runs beside the shared sandbox. In a parallel run, the other worker has already started one.
    if worker_id == "master":
        request.getfixturevalue("fleet")
    sandbox = scratch / "demo"

    def run(*command, status=0):
        variables = os.environ | {"HAWSER_SANDBOX": str(sandbox)}
        return releases.run(*command, status=status, cwd=tmp_path, env=variables)

    wheel = Wheel(ROOT, tmp_path)
    wheel.install()
    assert "enroll" in run("env/bin/hawser-ship", "--help")
    assert "only hawser-ship" in run("env/bin/hawser", status=1)
    assert not list(tmp_path.glob("env/lib/*/site-packages/temporalio"))

    wheel.install("[all]")
    try:
        assert "Both ends are equal." in run("env/bin/hawser", "demo")
        described = (sandbox / "sandbox.json").read_text()
        pids = [entry["pid"] for entry in json.loads(run("env/bin/hawser", "sandbox", "ps", "--json"))]
        run("env/bin/hawser", "sandbox", "down")
        assert not [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]
        shown = run("env/bin/hawser", "demo")
        assert "Both ends are equal." in shown
        assert re.search(r"ahead of [1-9][\d,]+ older readings", shown)
        assert shown.count("the berth is P12.") == 2
        assert (sandbox / "sandbox.json").read_text() == described

        reading = re.search(r"engine reading (\d+) has not arrived", shown)[1]
        assert "plausible_rpm" in run("env/bin/hawser", "where", "engine-readings", reading)
        (page,) = re.findall(r"(https://\S+/console/)#/sign-in", shown)
        trust = ssl.create_default_context(cafile=json.loads(described)["ca_file"])
        assert "Where is my row?" in httpx.get(f"{page}zh.json", verify=trust, trust_env=False, timeout=60).text

        def states():
            return sorted(
                conflict["state"] for conflict in json.loads(run("env/bin/hawser", "conflicts", "list", "--json"))
            )

        assert states() == ["AWAITING_MANUAL", *["CONFIRMED"] * 3]
        _, *decision = shlex.split(shown.partition("To keep both edits:\n")[2].splitlines()[0])
        run("env/bin/hawser", *decision)
        run("env/bin/hawser", "wait")
        assert states() == ["CONFIRMED"] * 4
    finally:
        run("env/bin/hawser", "sandbox", "down", "--wipe")
    assert [path.name for path in sandbox.iterdir() if path.name != "lock"] == []
