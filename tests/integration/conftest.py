import os
from pathlib import Path

import pytest

from sandbox.fleet import Fleet
from tests.integration.world import World


@pytest.fixture(scope="session")
def fleet(tmp_path_factory):
    """One sandbox for all tests. One that HAWSER_TEST_SANDBOX names is left running, for the next run."""
    kept = os.environ.get("HAWSER_TEST_SANDBOX")
    fleet = Fleet(Path(kept).resolve() if kept else tmp_path_factory.mktemp("sandbox 沙盒"))
    try:
        fleet.up(ships=2)
        yield fleet
    finally:
        if not kept:
            fleet.down(wipe=True)


@pytest.fixture
def world(fleet, tmp_path):
    world = World(fleet, tmp_path)
    yield world
    world.restore()
