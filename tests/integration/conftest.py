import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from bench.office import open_office
from hawser.sandbox.fleet import Sandbox
from hawser.sandbox.layout import PORTS
from tests.integration.harness import containers
from tests.integration.harness.calling import client, enrolment
from tests.integration.harness.world import World

MEMORY = Path("/dev/shm")
FILES_BYTES, SERVERS_BYTES = 6 << 30, 6 << 30
# On two cores, MySQL's threads spend more on waking and awaiting each other than on their work.
MYSQL_OPTIONS = ["innodb_log_writer_threads=OFF", "innodb_spin_wait_delay=0", "innodb_sync_spin_loops=0"]
MYSQL_OPTIONS += ["innodb_purge_threads=1", "innodb_read_io_threads=1", "innodb_write_io_threads=1"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Orders the tests for two workers, each of which starts on one half of the list.

    Those with servers of their own lead the first half, so that no worker runs them beside its shared sandbox. They and
    the images' build keep the processors busy, so the light tests lead the second half.
    """
    light = [item for item in items if item.get_closest_marker("light")]
    rest = [item for item in items if not item.get_closest_marker("light")]
    rest.sort(key=lambda item: ("fleet" in item.fixturenames, "dist" in item.fixturenames))
    half = max(len(items) // 2, sum("fleet" not in item.fixturenames for item in items))
    items[:] = [*rest[:half], *light, *rest[half:]]


def memory_has_room():
    """For the sandboxes' files beside their servers. A container's limit counts both."""
    available = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            available = min(available, int(Path("/sys/fs/cgroup", limit).read_text()))
    return (
        os.access(MEMORY, os.W_OK)
        and shutil.disk_usage(MEMORY).free >= FILES_BYTES
        and available >= FILES_BYTES + SERVERS_BYTES
    )


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """For sandboxes: in memory if it has room. Tests kill processes, never the machine, so they need no disk."""
    if memory_has_room():
        with tempfile.TemporaryDirectory(prefix="hawser-tests-", dir=MEMORY) as folder:
            yield Path(folder)
    else:
        yield tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="session", autouse=True)
def image_build(request, tmp_path_factory, worker_id):
    """Builds the images once for all workers, beside the first tests, if a later one needs them."""
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "dist"

    def build():
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                containers.build(draft := folder.with_suffix(".new"))
                draft.rename(folder)
        return folder

    with ThreadPoolExecutor(1) as pool:
        yield pool.submit(build) if any("dist" in item.fixturenames for item in request.session.items) else None


@pytest.fixture
def dist(image_build):
    """The folder that `./dev images` has filled."""
    return image_build.result()


@pytest.fixture(scope="session")
def fleet(scratch, worker_id):
    """One sandbox for all of a worker's tests. One that HAWSER_TEST_SANDBOX names is left running afterwards."""
    kept = os.environ.get("HAWSER_TEST_SANDBOX")
    # No other sandbox may take the port of a process that a test has killed.
    first_port = PORTS.stop + 500 * (0 if worker_id == "master" else 1 + int(worker_id.removeprefix("gw")))
    fleet = Sandbox(Path(kept).resolve() if kept else scratch / "sandbox 沙盒", range(first_port, first_port + 500))
    try:
        fleet.up(ships=2, mysql_options=MYSQL_OPTIONS)
        yield fleet
    finally:
        if not kept:
            fleet.down(wipe=True)


@pytest.fixture
def world(fleet, tmp_path):
    world = World(fleet, tmp_path)
    yield world
    world.restore()


@pytest.fixture
def token(world):
    """Of a node that speaks the protocol by hand."""
    request = enrolment(world.json("nodes", "add", "x_node")["code"])
    client(world, "gateway").post("/enroll", json=request).raise_for_status()
    yield request["token"]
    world.hawser("nodes", "revoke", "x_node")


@pytest.fixture
def office(fleet):
    """Empty records of its own behind an api role, for a test that edits them, or that needs the default settings."""
    with open_office(fleet.layout) as office:
        yield office


@pytest.fixture
def desk(office, tmp_path, fleet):
    """A world whose `hawser` command talks to the office."""
    desk = World(fleet, tmp_path)
    desk.env |= {"HAWSER_URL": office.url, "HAWSER_TOKEN": office.token, "HAWSER_CA_FILE": str(fleet.layout.ca_file)}
    desk.env |= {"no_proxy": "127.0.0.1"}
    return desk


@pytest.fixture(params=["up", pytest.param("down", marks=pytest.mark.long)])
def either_way(world, request):
    world.go(request.param)
