"""AC-019: three replicas of each role behind HAProxy, replaced, killed and scaled under steady traffic."""

import itertools
import signal
import socket
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest

from hawser.sandbox import install
from hawser.sandbox.process import LaunchSpec
from hawser.sandbox.servers import HAWSER
from infra.release.engines import install_missing
from tests.integration.harness.world import BOTH, SHIP, SHORE, eventually

ROLES = ("gateway", "api", "worker")
SLOTS = range(5)


class Shore:
    """Replicas of the shore's roles behind HAProxy, at the addresses of the sandbox's own roles."""

    def __init__(self, world):
        self._world, self.running = world, set()

    def _port(self, role, slot, kind):
        return self._world.layout.port(f"replica/{role}/{slot}/{kind}")

    def _process(self, *name):
        process = self._world.fleet.process("shore/replica-" + "-".join(map(str, name)))
        process.folder.mkdir(exist_ok=True)
        return process

    def balance(self):
        """Starts HAProxy, which balances as a Kubernetes service does: by connection, among the ready replicas."""
        install_missing("haproxy")
        lines = ["defaults", "mode tcp", "timeout connect 10s", "timeout client 5m", "timeout server 5m"]
        lines += ["timeout check 20s", "log stdout format raw local0", "retries 10", "option redispatch 1"]
        for role in ROLES[:2]:
            lines += [f"listen {role}", f"bind 127.0.0.1:{self._world.layout.port(f'shore/{role}')}"]
            lines += ["option httpchk GET /readyz"]
            for slot in SLOTS:
                check = f"check port {self._port(role, slot, 'health')} inter 200ms fall 1 rise 1"
                lines += [f"server {slot} 127.0.0.1:{self._port(role, slot, 'https')} {check}"]
        (balancer := self._process("balancer")).folder.joinpath("haproxy.cfg").write_text("\n".join([*lines, ""]))
        balancer.start(LaunchSpec(["haproxy", "-db", "-f", "haproxy.cfg"], "has no server available"))

    def check(self, role, slot, path):
        """Returns the HTTP status of a replica's health endpoint, or None if it does not answer."""
        try:
            return httpx.get(
                f"http://127.0.0.1:{self._port(role, slot, 'health')}/{path}", trust_env=False, timeout=60
            ).status_code
        except httpx.TransportError:
            return None

    def start(self, role, slot):
        port = self._port(role, slot, "https")
        settings = {"gateway_port": port, "api_port": port, "health_port": self._port(role, slot, "health")}
        variables = {f"HAWSER_{name.upper()}": str(value) for name, value in (settings | {"drain_seconds": 2}).items()}
        command = [*HAWSER, "serve", role, "--config", self._world.layout.config(SHORE)]
        self.running.add((role, slot))
        ready = "has started" if role == "worker" else "Uvicorn running on https"
        self._process(role, slot).start(LaunchSpec(command, ready, variables))
        eventually(lambda: self.check(role, slot, "readyz") == 200)

    def stop(self, role, slot, how=signal.SIGTERM):
        self._process(role, slot).stop(how)
        self.running.remove((role, slot))

    def each_role(self, act, *slots):
        """Calls `act` with each role and each of the slots. The roles run in parallel."""
        with ThreadPoolExecutor(len(ROLES)) as pool:
            list(pool.map(lambda role: [act(role, slot) for slot in slots], ROLES))

    def logs(self):
        return "".join(path.read_text() for path in self._world.layout.folder.glob("shore/replica-*-?/log"))

    def close(self):
        for role, slot in list(self.running):
            self.stop(role, slot, signal.SIGKILL)
        self._process("balancer").stop(signal.SIGKILL)


@pytest.fixture
def shore(world):
    """A `Shore` with no replica started yet, in place of the sandbox's own roles."""
    for role in ROLES:
        world.stop(f"shore/{role}")
    shore = Shore(world)
    try:
        shore.balance()
        yield shore
    finally:
        shore.close()


@contextmanager
def calling_the_api(world):
    """Keeps calling the API during the block, and fails if a call is not answered."""
    stop = threading.Event()

    def keep_calling():
        while not stop.wait(0.2):
            assert install.list_nodes(world.layout)

    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(keep_calling)
        try:
            yield
        finally:
            stop.set()
        caller.result()


@pytest.mark.long
def test_ac_019_replicas_are_replaced_killed_and_scaled_under_traffic(world, shore):
    shore.each_role(shore.start, 0, 1, 2)
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY)", **BOTH)
    signs = {SHIP: 1, SHORE: -1}
    for site in signs:
        world.count_effects(site)

    def inserts(sign):
        return (f"INSERT INTO x_t VALUES ({sign * n}); DO SLEEP(0.2)" for n in itertools.count(1))

    def sync_goes_on():
        for source, target in ((SHIP, SHORE), (SHORE, SHIP)):
            newest = f"SELECT COALESCE(MAX({signs[source]} * id), 0) FROM x_t"
            written = world.sql(source, newest)
            eventually(lambda: world.sql(target, newest) > written)  # noqa: B023

    with world.writing(SHIP, inserts(1)), world.writing(SHORE, inserts(-1)):
        with calling_the_api(world):
            for old, new in ((0, 3), (1, 0), (2, 1)):
                shore.each_role(shore.start, new)
                shore.each_role(shore.stop, old)
                sync_goes_on()
        assert "Traceback" not in shore.logs()
        # The oldest replicas have the pumps and the ship's connections.
        shore.each_role(lambda role, slot: shore.stop(role, slot, signal.SIGKILL), 3)
        sync_goes_on()
        with calling_the_api(world):
            shore.each_role(shore.start, 2, 4)
            sync_goes_on()
            shore.each_role(shore.stop, 0, 1)
            sync_goes_on()
    world.assert_equal()
    for site, sign in signs.items():
        theirs = world.sql(site, f"SELECT 'insert', id FROM x_t WHERE {sign} * id < 0")
        assert Counter(world.effects(site)) == Counter(theirs)


def test_a_role_that_is_told_to_stop_reports_not_ready_and_finishes_its_open_call(office):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    office.start({"health_port": port})
    eventually(lambda: "Uvicorn running on https" in office.process.log.read_text().rpartition(f":{port} ")[2])
    process = office.process.find()

    def slow_body():
        yield b'{"name": "late", '
        assert httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False, timeout=60).status_code == 200
        process.terminate()
        eventually(lambda: office.settings["api_port"] not in listening())
        assert httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False, timeout=60).status_code == 503
        assert httpx.get(f"http://127.0.0.1:{port}/healthz", trust_env=False, timeout=60).status_code == 200
        yield b'"roles": ["viewer"]}'

    def listening():
        return {connection.laddr.port for connection in process.net_connections() if connection.status == "LISTEN"}

    with office.client() as api:
        assert api.post("/v1/users", content=slow_body(), headers={"content-type": "application/json"}).is_success
        eventually(lambda: not office.process.find())
    assert ("late",) in office.sql("SELECT name FROM people")
