"""How fast a backlog drains, beside a MySQL replica that catches up on the same binlog."""

import asyncio
import signal
import time

from bench.stage import CLIENT, SHIP, Figure, Stage
from hawser.site import kafka
from sandbox.layout import SHORE
from sandbox.servers import Server

_CHANGES = 100_000
_REPLICA = "replica"


def _seed_replica(stage: Stage) -> None:
    """With the ship client stopped, nothing writes on the ship."""
    layout = stage.layout
    stage.dump(SHIP, ["fleet"], _REPLICA, "fleet")
    file, position, *_ = stage.sql(SHIP, "SHOW MASTER STATUS")[0]
    stage.sql(
        _REPLICA,
        f"SET GLOBAL server_id = 2; CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_USER = 'root',"
        f" SOURCE_PORT = {layout.port(f'{SHIP}/mysql')}, SOURCE_PASSWORD = '{layout.secret(f'{SHIP}/root')}',"
        f" SOURCE_LOG_FILE = '{file}', SOURCE_LOG_POS = {position}, GET_SOURCE_PUBLIC_KEY = 1",
    )


async def _await_quiet_queues(stage: Stage) -> None:
    for site in (SHIP, SHORE):
        async with kafka.open_queue(f"127.0.0.1:{stage.layout.port(f'{site}/kafka')}") as queue:
            end = None
            while end != (end := (await queue.bounds())[1]):  # noqa: ASYNC110
                await asyncio.sleep(3)


def drain(stage: Stage) -> list[Figure]:
    fleet, replica = stage.fleet, stage.fleet.process(f"{_REPLICA}/mysql")
    fleet.link(SHIP, rate=None, rtt=0)
    fleet.kill(CLIENT)
    replica.start(Server(stage.layout, fleet.tools, replica).launch())
    try:
        _seed_replica(stage)
        stage.write(stage.workload.changes(_CHANGES))
        asyncio.run(_await_quiet_queues(stage))
        started = time.monotonic()
        stage.sql(_REPLICA, "START REPLICA")
        stage.await_row(_REPLICA, stage.workload.keys[-1])
        peer_seconds = time.monotonic() - started
        stage.require_equal(_REPLICA)
    finally:
        replica.stop(signal.SIGKILL)
    before = fleet.link(SHIP)
    started = time.monotonic()
    fleet.start(CLIENT)
    stage.await_row(SHORE, stage.workload.keys[-1])
    seconds = time.monotonic() - started
    stage.hawser("wait")
    stage.require_equal(SHORE)
    after = fleet.link(SHIP)
    wire_bytes = after.bytes_up + after.bytes_down - before.bytes_up - before.bytes_down
    return [
        Figure(
            f"Draining {_CHANGES:,} changes ({wire_bytes / _CHANGES:.0f} wire bytes each)",
            f"{seconds:.1f} s, {peer_seconds / seconds:.1f} times as fast",
            f"MySQL replica: {peer_seconds:.1f} s",
            "at least 2 times",
            peer_seconds >= 2 * seconds,
        ),
        stage.client_memory("draining"),
    ]
