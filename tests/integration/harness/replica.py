"""A native MySQL replica of one of a sandbox's sites."""

import shutil
import signal
from contextlib import contextmanager, nullcontext

from hawser.sandbox.servers import ServerRecipe
from tests.integration.harness.world import eventually

REPLICA = "replica"


@contextmanager
def _other_server_id(layout):
    """Makes a MySQL server that is started in the block use a different server id from the usual one."""
    layout.mysql_options.append("server_id=2")
    try:
        yield
    finally:
        layout.mysql_options.pop()
        # Choosing the replica's port has saved the option too.
        layout._save()


@contextmanager
def replica_of(world, site, takes_over=False):
    """Runs a replica of the site's MySQL, and yields its process. `world.sql` reaches it as the site REPLICA.

    The replica starts from a copy of the site's data, so it has the same accounts. The server that will remain, which
    is the replica if it `takes_over`, has the sandbox's usual server id.
    """
    fleet, layout = world.fleet, world.layout
    source, process = fleet.process(f"{site}/mysql"), fleet.process(f"{REPLICA}/mysql")
    layout.store_values({f"{REPLICA}/{user}": layout.secret(f"{site}/{user}") for user in ("root", "app")})
    source.stop(signal.SIGTERM)
    shutil.copytree(
        source.folder / "data", process.folder / "data", ignore=shutil.ignore_patterns("auto.cnf", "*.sock*")
    )
    with _other_server_id(layout) if takes_over else nullcontext():
        fleet.start(source.name)
    # The start has opened a new binlog, which has all that the copy lacks.
    first_file = world.sql(site, "SHOW BINARY LOGS", user="root")[-1][0]
    layout._saved.mysql_series[REPLICA] = layout.mysql_series(site)
    with nullcontext() if takes_over else _other_server_id(layout):
        process.start(ServerRecipe(layout, fleet.tools, process).prepare_launch())
    try:
        account = layout.mysql_account(site, "hawser_capture")
        has_gtids = world.sql(site, "SELECT @@gtid_mode") == [("ON",)]
        start = "SOURCE_AUTO_POSITION = 1" if has_gtids else f"SOURCE_LOG_FILE = '{first_file}', SOURCE_LOG_POS = 4"
        world.sql(
            REPLICA,
            "FLUSH BINARY LOGS; FLUSH BINARY LOGS;"
            f"CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = %(port)s, SOURCE_SSL = 1, {start};"
            "START REPLICA USER = %(user)s PASSWORD = %(password)s",
            account,
            user="root",
        )
        yield process
    finally:
        process.stop(signal.SIGKILL)
        shutil.rmtree(process.folder, ignore_errors=True)


def promote(world, site, replica):
    """Kills the site's MySQL, and restarts it with the replica's data, so that the replica takes over its address."""
    mysql = world.fleet.process(f"{site}/mysql")
    mysql.stop(signal.SIGKILL)
    world.sql(REPLICA, "STOP REPLICA; RESET REPLICA ALL", user="root")
    replica.stop(signal.SIGTERM)
    (mysql.folder / "data").rename(replica.folder / "old")
    (replica.folder / "data").rename(mysql.folder / "data")
    world.fleet.start(mysql.name)


def await_replica(world, site):
    """Waits until the replica has Hawser's next pulse, and so everything that the site has committed until now."""
    pulse = "SELECT n FROM hawser.marker WHERE kind = 'pulse'"
    ((count,),) = world.sql(site, pulse, user="root")
    eventually(lambda: world.sql(REPLICA, pulse, user="root")[0][0] > count)
