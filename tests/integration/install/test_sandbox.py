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
from tests.integration.harness.world import OTHER_SHIP, SHIP, SHORE, eventually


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

    def hawser(*arguments, status=0):
        return run("env/bin/hawser", *arguments, status=status)

    def sql(site, statements):
        return [line.split("\t") for line in hawser("sandbox", "sql", site, "-N", "-e", statements).splitlines()]

    wheel = Wheel(ROOT, tmp_path)
    wheel.install()
    assert "enroll" in run("env/bin/hawser-ship", "--help")
    assert "only hawser-ship" in run("env/bin/hawser", status=1)
    assert not list(tmp_path.glob("env/lib/*/site-packages/temporalio"))

    wheel.install("[all]")
    try:
        first = hawser("demo")
        described = (sandbox / "sandbox.json").read_text()
        pids = [entry["pid"] for entry in json.loads(hawser("sandbox", "ps", "--json"))]
        # The second run must cope with what a user leaves: a retired rule's conflict, a cut link and unsent changes.
        for rule in ("job_note", "job"):
            hawser("rules", "retire", rule, "--wait")
        hawser("sandbox", "link", SHIP, "down")
        sql(SHIP, "UPDATE spare SET quantity = 0; INSERT INTO job (machine_id, title) VALUES (1, 'unsent')")
        hawser("sandbox", "down")
        assert not [pid for pid in pids if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]
        shown = hawser("demo")
        assert (sandbox / "sandbox.json").read_text() == described
        for output in (first, shown):
            assert re.search(r"ahead of [1-9][\d,]+ older readings", output)
            assert "12,000 written, 12,000 applied, 12,000 new rows" in output

        jobs = "SELECT name, title, status, (SELECT COUNT(*) FROM job_note WHERE job_id = job.id) FROM job"
        jobs += " JOIN machine ON machine.id = machine_id ORDER BY name, title; SELECT name, quantity FROM spare"
        assert sql(SHIP, jobs) == [
            ["Main engine", "Change all fuel filters", "started", "0"],
            ["Main engine", "Stop the fuel leak", "open", "0"],
            ["Main engine", "Take an oil sample", "open", "0"],
            ["Main engine", "Test the injectors", "done", "0"],
            ["Fuel filter", "12"],
        ]
        assert sql(OTHER_SHIP, jobs) == [
            ["Deck crane", "更换钢丝绳", "open", "0"],
            ["Portable pump", "Clean the strainer", "open", "1"],
            ["Portable pump", "Replace the shaft seal", "open", "1"],
            ["Wire rope", "2"],
        ]

        reading = re.search(r"engine_reading (\d+) is on ship-1, and not on the shore", shown)[1]
        assert "rpm_in_range" in hawser("where", "engine_reading", reading)
        (page,) = re.findall(r"(https://\S+/console/)#/sign-in", shown)
        trust = ssl.create_default_context(cafile=json.loads(described)["ca_file"])
        assert "Where is my row?" in httpx.get(f"{page}zh.json", verify=trust, trust_env=False, timeout=60).text

        def open_conflicts():
            return [it["state"] for it in json.loads(hawser("conflicts", "list", "--json")) if not it["closed_at"]]

        assert open_conflicts() == ["AWAITING_MANUAL"]
        _, *decision = shlex.split(shown.partition("To keep the crew's value:\n")[2].splitlines()[0])
        hawser(*decision)
        hawser("wait")
        assert open_conflicts() == []
        assert sql(SHORE, "SELECT status FROM job WHERE title = 'Test the injectors'") == [["done"]]

        # The demo deletes no row of a table that it has not made.
        sql(OTHER_SHIP, "ALTER TABLE spare COMMENT 'mine'")
        assert "a table fleet.spare on ship-2 that is not the demo's" in hawser("demo", status=1)
        assert sql(OTHER_SHIP, "SELECT name FROM spare") == [["Wire rope"]]
    finally:
        hawser("sandbox", "down", "--wipe")
    assert [path.name for path in sandbox.iterdir() if path.name != "lock"] == []
