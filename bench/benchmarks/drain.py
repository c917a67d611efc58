"""How fast a backlog drains, beside a MySQL replica that catches up on the same binlog."""

import signal
import time
from collections.abc import Iterator

from bench.benchmarks.wire_bytes import backlog_figure
from bench.harness.backlog import CHANGES, build_backlog, drain_backlog
from bench.harness.testbed import CLIENT, SHIP, Figure, Testbed
from hawser.sandbox.servers import ServerRecipe

_REPLICA = "replica"


def _seed_replica(testbed: Testbed) -> None:
    """Copies the ship's data to the replica. The ship client must be stopped, so that nothing writes meanwhile."""
    layout = testbed.layout
    testbed.dump(SHIP, ["fleet"], _REPLICA, "fleet")
    file, position, *_ = testbed.sql(SHIP, "SHOW BINARY LOGS")[-1]
    testbed.sql(
        _REPLICA,
        f"SET GLOBAL server_id = 2; CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_USER = 'root',"
        f" SOURCE_PORT = {layout.port(f'{SHIP}/mysql')}, SOURCE_PASSWORD = '{layout.secret(f'{SHIP}/root')}',"
        f" SOURCE_LOG_FILE = '{file}', SOURCE_LOG_POS = {position}, GET_SOURCE_PUBLIC_KEY = 1",
    )


def drain(testbed: Testbed) -> Iterator[Figure]:
    sandbox = testbed.sandbox
    replica = sandbox.process(f"{_REPLICA}/mysql")
    up, down = testbed.workload, testbed.workload_down
    sandbox.link(SHIP, rate=None, rtt=0)
    sandbox.kill(CLIENT)
    replica.start(ServerRecipe(testbed.layout, sandbox.tools, replica).prepare_launch())
    try:
        _seed_replica(testbed)
        backlog = build_backlog(testbed, up)
        started = time.monotonic()
        testbed.sql(_REPLICA, "START REPLICA")
        testbed.await_last_row(_REPLICA, up)
        peer_seconds = time.monotonic() - started
        testbed.require_equal(_REPLICA)
    finally:
        replica.stop(signal.SIGKILL)
    for workload in (up, down):
        if workload is down:
            backlog = build_backlog(testbed, workload)
        drained = drain_backlog(testbed, workload)
        yield Figure(
            f"Draining {CHANGES:,} changes {workload.direction}",
            f"{drained.seconds:.1f} s, {peer_seconds / drained.seconds:.1f} times as fast",
            f"MySQL replica: {peer_seconds:.1f} s",
            "at least 5 times" if workload is up else "",
            workload is down or peer_seconds >= 5 * drained.seconds,
            drained.seconds / peer_seconds,
        )
        yield Figure("  CPU seconds for that", drained.busiest)
        yield backlog_figure(f"jobs, {workload.direction}", backlog, drained)
        yield testbed.client_memory(f"draining {workload.direction}")
