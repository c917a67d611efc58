"""What can happen to a site's servers and their files."""

import shutil
import subprocess
from contextlib import contextmanager

from tests.integration.harness.world import eventually


@contextmanager
def stopped(world, *names):
    for name in names:
        world.fleet.kill(name)
    yield
    for name in reversed(names):
        world.fleet.start(name)


@contextmanager
def gap(world, site):
    """What is written meanwhile is purged from the binlog before the capture has read it."""
    with stopped(world, f"{site}/capture"):
        yield
        newest = world.sql(site, "FLUSH BINARY LOGS; SHOW BINARY LOGS", user="root")[-1][0]
        eventually(lambda: len(world.sql(site, f"PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS", user="root")) == 1)


@contextmanager
def restored(world, name, *bystanders):
    """Its data go back to what they were on entry."""
    data, copy = (world.layout.folder / name / each for each in ("data", "copy"))
    with stopped(world, *bystanders, name):
        subprocess.run(["cp", "-a", data, copy], check=True)
    yield
    with stopped(world, *bystanders, name):
        shutil.rmtree(data)
        copy.rename(data)


def await_gap_noticed(world, rule="x_t"):
    eventually(lambda: any(each["cause"] for each in world.loads("--all", rule=rule)), 150)


def await_healing(world, rule="x_t", node=None):
    """Gives the catch-ups that have healed the rule."""

    def healed():
        found = [each for each in world.loads("--all", rule=rule) if each["cause"] and node in (None, each["node"])]
        return [each for each in found if each["purpose"] == "catch_up" and each["finished_at"]]

    eventually(healed, 150)
    world.wait()
    return healed()
