"""The fixtures that the integration tests share, and the order in which the tests run."""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from bench.harness.standalone_api import open_standalone_api
from hawser.sandbox.layout import PORTS
from hawser.sandbox.sandbox import Sandbox
from tests.integration.harness import containers
from tests.integration.harness.calling import client, enrolment
from tests.integration.harness.world import World

MEMORY_FOLDER = Path("/dev/shm")
FILES_BYTES, SERVERS_BYTES = 6 << 30, 6 << 30
# On two cores, MySQL's threads spend more on waking and awaiting each other than on their work.
MYSQL_OPTIONS = ["innodb_log_writer_threads=OFF", "innodb_spin_wait_delay=0", "innodb_sync_spin_loops=0"]
MYSQL_OPTIONS += ["innodb_purge_threads=1", "innodb_read_io_threads=1", "innodb_write_io_threads=1"]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Orders the tests for two workers, each of which starts on one half of the list.

    Tests with servers of their own lead the first half, so that no worker runs them beside its shared sandbox. Those
    tests and the build of the images keep the processors busy, so the `light` tests lead the second half.
    """
    light = [item for item in items if item.get_closest_marker("light")]
    rest = [item for item in items if not item.get_closest_marker("light")]
    rest.sort(key=lambda item: ("fleet" in item.fixturenames, "dist" in item.fixturenames))
    half = max(len(items) // 2, sum("fleet" not in item.fixturenames for item in items))
    items[:] = [*rest[:half], *light, *rest[half:]]


def memory_has_room():
    """Returns whether memory can hold the sandboxes' files and their servers. A container's limit counts both."""
    available = psutil.virtual_memory().available
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            available = min(available, int(Path("/sys/fs/cgroup", limit).read_text()))
    return (
        os.access(MEMORY_FOLDER, os.W_OK)
        and shutil.disk_usage(MEMORY_FOLDER).free >= FILES_BYTES
        and available >= FILES_BYTES + SERVERS_BYTES
    )


@pytest.fixture(scope="session")
def scratch(tmp_path_factory):
    """A folder for sandboxes, in memory if there is room.

    Tests kill processes and never the machine, so they need no disk.
    """
    if memory_has_room():
        with tempfile.TemporaryDirectory(prefix="hawser-tests-", dir=MEMORY_FOLDER) as folder:
            yield Path(folder)
    else:
        yield tmp_path_factory.mktemp("scratch")


@pytest.fixture(scope="session", autouse=True)
def image_build(request, tmp_path_factory, worker_id):
    """Builds the container images in the background, once for all workers, if a selected test needs them."""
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
    """The folder with the built images and the ship's bundle, as `./dev images` leaves it. Waits for the build."""
    return image_build.result()


@pytest.fixture(scope="session")
def fleet(scratch, worker_id):
    """The sandbox that all of a worker's tests share: a shore and two ships.

    If HAWSER_TEST_SANDBOX names a folder, the sandbox is kept there and is left running afterwards.
    """
    kept = os.environ.get("HAWSER_TEST_SANDBOX")
    # Each worker has its own ports, so that no other sandbox takes the port of a process that a test has killed.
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
    """The test's handle on the shared sandbox. Afterwards the sandbox is made ready for the next test."""
    world = World(fleet, tmp_path)
    yield world
    world.restore()


@pytest.fixture
def token(world):
    """Enrols the node `x_node`, which has no client, and yields its token, so that a test can call the gateway."""
    request = enrolment(world.json("nodes", "add", "x_node")["code"])
    client(world, "gateway").post("/enroll", json=request).raise_for_status()
    yield request["token"]
    world.hawser("nodes", "revoke", "x_node")


@pytest.fixture
def office(fleet):
    """A second api role on an empty PostgreSQL database of its own.

    It is for a test that edits Hawser's records, or that needs the default settings.
    """
    with open_standalone_api(fleet.layout) as office:
        yield office


@pytest.fixture
def office_world(office, tmp_path, fleet):
    """A `World` whose `hawser` command calls the `office` fixture's api role, and not the sandbox's."""
    office_world = World(fleet, tmp_path)
    office_world.env |= {
        "HAWSER_URL": office.url,
        "HAWSER_TOKEN": office.token,
        "HAWSER_CA_FILE": str(fleet.layout.ca_file),
    }
    office_world.env |= {"no_proxy": "127.0.0.1"}
    return office_world


@pytest.fixture(params=["up", pytest.param("down", marks=pytest.mark.long)])
def either_way(world, request):
    """Runs the test twice: with rules that go up (ship to shore), and with rules that go down."""
    world.set_direction(request.param)
