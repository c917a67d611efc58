"""Causes outages, binlog gaps and restores on a site, and waits for Hawser to heal them."""

import shutil
import subprocess
from contextlib import contextmanager

from tests.integration.harness.world import eventually


@contextmanager
def stopped(world, *names):
    """Kills the processes for the block, and then starts them in reverse order."""
    for name in names:
        world.fleet.kill(name)
    yield
    for name in reversed(names):
        world.fleet.start(name)


@contextmanager
def gap(world, site):
    """Causes a gap: the block's writes are purged from the site's binlog before the capture has read them."""
    with stopped(world, f"{site}/capture"):
        yield
        newest = world.sql(site, "FLUSH BINARY LOGS; SHOW BINARY LOGS", user="root")[-1][0]
        eventually(lambda: len(world.sql(site, f"PURGE BINARY LOGS TO '{newest}'; SHOW BINARY LOGS", user="root")) == 1)


@contextmanager
def restored(world, name, *bystanders):
    """Restores a server from a backup: after the block, its data are as they were before the block.

    The `bystanders` are processes that are stopped too while the data are copied and replaced.
    """
    data, copy = (world.layout.folder / name / part for part in ("data", "copy"))
    with stopped(world, *bystanders, name):
        subprocess.run(["cp", "-a", data, copy], check=True)
    yield
    with stopped(world, *bystanders, name):
        shutil.rmtree(data)
        copy.rename(data)


def await_gap_noticed(world, rule="x_t"):
    """Waits until the shore has started a snapshot to heal the rule."""
    eventually(lambda: any(load["cause"] for load in world.loads("--all", rule=rule)), 150)


def await_healing(world, rule="x_t", node=None):
    """Waits until a catch-up has healed the rule, and returns the finished catch-ups."""

    def healed():
        healings = [load for load in world.loads("--all", rule=rule) if load["cause"] and node in (None, load["node"])]
        return [load for load in healings if load["purpose"] == "catch_up" and load["finished_at"]]

    eventually(healed, 150)
    world.wait()
    return healed()
