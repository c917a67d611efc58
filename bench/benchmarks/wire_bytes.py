"""The bytes on the wire for three shapes of row, in a backlog and one at a time, beside the peers' formats."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing

from bench.harness import peer_formats
from bench.harness.backlog import CHANGES, DrainResult, PeerSizes, build_backlog, drain_backlog, write_on_ship
from bench.harness.testbed import CLIENT, SHIP, Figure, Testbed
from bench.harness.workload import ChineseWorkload, SensorWorkload, Workload
from hawser.core.link.eta import SAMPLE_SECONDS
from hawser.sandbox.layout import SHORE

_SINGLE_INSERTS = 30
_APART_SECONDS = 1.5


def backlog_figure(shape: str, backlog: PeerSizes, drained: DrainResult) -> Figure:
    share = drained.wire_bytes / backlog.csv_bytes
    json = f"; Debezium's JSON: {backlog.json_bytes / CHANGES:.1f}" if backlog.json_bytes else ""
    return Figure(
        f"Wire bytes a change in a backlog: {shape}",
        f"{drained.wire_bytes / CHANGES:.1f}, {share:.2f} of the CSV",
        f"CSV: {backlog.csv_bytes / CHANGES:.1f}{json}",
        "at most 0.5 of the CSV",
        share <= 0.5,
        share,
    )


def _metered_bytes(testbed: Testbed, workload: Workload) -> int:
    """Returns the bytes that the ship's own meter has counted for the workload's batches."""
    time.sleep(SAMPLE_SECONDS + 1)
    (file,) = testbed.sandbox.process(CLIENT).folder.rglob("state.sqlite")
    with closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as state:
        return int(state.execute("SELECT sum(up) FROM usage WHERE rule = ?", [f"{workload.table}s"]).fetchone()[0])


def _single_insert_figure(testbed: Testbed, shape: str, workload: Workload) -> Figure:
    """Measures inserts that travel alone.

    The peers' figures include no HTTP, TLS or results, so they compare with the batch alone.
    """
    metered_before = _metered_bytes(testbed, workload)
    wire_before = testbed.link_bytes()
    csv_bytes = json_bytes = 0
    for _ in range(_SINGLE_INSERTS):
        json_bytes += peer_formats.json_bytes(write_on_ship(testbed, workload, 1))
        csv_bytes += peer_formats.csv_bytes(workload)
        testbed.await_last_row(SHORE, workload)
        time.sleep(_APART_SECONDS)
    wire_bytes = testbed.link_bytes() - wire_before
    batch_bytes = _metered_bytes(testbed, workload) - metered_before
    return Figure(
        f"Bytes for a single insert: {shape}",
        f"{batch_bytes / _SINGLE_INSERTS:.0f} in its batch, {wire_bytes / _SINGLE_INSERTS:,.0f} on the wire",
        f"CSV: {csv_bytes / _SINGLE_INSERTS:.0f}; Debezium's JSON: {json_bytes / _SINGLE_INSERTS:.0f}",
    )


def wire_bytes(testbed: Testbed) -> Iterator[Figure]:
    """Measures each shape of row, except a backlog of jobs, which the benchmark `drain` measures."""
    testbed.sandbox.link(SHIP, rate=None, rtt=0)
    yield _single_insert_figure(testbed, "jobs", testbed.workload)
    for shape, workload in (("sensor readings", SensorWorkload("reading")), ("Chinese jobs", ChineseWorkload("chore"))):
        backlog = build_backlog(testbed, testbed.sync(workload))
        yield backlog_figure(shape, backlog, drain_backlog(testbed, workload))
        yield _single_insert_figure(testbed, shape, workload)
