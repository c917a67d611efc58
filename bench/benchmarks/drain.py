"""How fast a backlog drains, beside a MySQL replica that catches up on the same binlog."""

import signal
import time
from collections.abc import Iterator

from bench.benchmarks.wire_bytes import backlog_bytes
from bench.harness.backlog import CHANGES, build, drain_backlog
from bench.stage import CLIENT, SHIP, Figure, Stage
from hawser.sandbox.servers import Server

_REPLICA = "replica"


def _seed_replica(stage: Stage) -> None:
    """With the ship client stopped, nothing writes on the ship."""
    layout = stage.layout
    stage.dump(SHIP, ["fleet"], _REPLICA, "fleet")
    file, position, *_ = stage.sql(SHIP, "SHOW BINARY LOGS")[-1]
    stage.sql(
        _REPLICA,
        f"SET GLOBAL server_id = 2; CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_USER = 'root',"
        f" SOURCE_PORT = {layout.port(f'{SHIP}/mysql')}, SOURCE_PASSWORD = '{layout.secret(f'{SHIP}/root')}',"
        f" SOURCE_LOG_FILE = '{file}', SOURCE_LOG_POS = {position}, GET_SOURCE_PUBLIC_KEY = 1",
    )


def drain(stage: Stage) -> Iterator[Figure]:
    fleet, replica = stage.fleet, stage.fleet.process(f"{_REPLICA}/mysql")
    up, down = stage.workload, stage.workload_down
    fleet.link(SHIP, rate=None, rtt=0)
    fleet.kill(CLIENT)
    replica.start(Server(stage.layout, fleet.tools, replica).launch())
    try:
        _seed_replica(stage)
        backlog = build(stage, up)
        started = time.monotonic()
        stage.sql(_REPLICA, "START REPLICA")
        stage.await_last_row(_REPLICA, up)
        peer_seconds = time.monotonic() - started
        stage.require_equal(_REPLICA)
    finally:
        replica.stop(signal.SIGKILL)
    for workload in (up, down):
        backlog = backlog if workload is up else build(stage, workload)
        drained = drain_backlog(stage, workload)
        yield Figure(
            f"Draining {CHANGES:,} changes {workload.direction}",
            f"{drained.seconds:.1f} s, {peer_seconds / drained.seconds:.1f} times as fast",
            f"MySQL replica: {peer_seconds:.1f} s",
            "at least 5 times" if workload is up else "",
            workload is down or peer_seconds >= 5 * drained.seconds,
            drained.seconds / peer_seconds,
        )
        yield Figure("  CPU seconds for that", drained.busiest, "", "", True)
        yield backlog_bytes(f"jobs, {workload.direction}", backlog, drained)
        yield stage.client_memory(f"draining {workload.direction}")
