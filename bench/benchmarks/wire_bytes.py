"""Wire bytes for three shapes of row, as a backlog and one at a time, beside the peers' formats."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing

from bench.harness import peer_formats
from bench.harness.backlog import CHANGES, Drained, PeerBacklog, build, drain_backlog, write_on_ship
from bench.harness.workload import ChineseWorkload, SensorWorkload, Workload
from bench.stage import CLIENT, SHIP, Figure, Stage
from hawser.core.link.eta import SAMPLE_SECONDS
from hawser.sandbox.layout import SHORE

_SINGLES = 30
_APART_SECONDS = 1.5


def backlog_bytes(shape: str, backlog: PeerBacklog, drained: Drained) -> Figure:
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


def _batch_bytes(stage: Stage, workload: Workload) -> int:
    """By the ship's own meter."""
    time.sleep(SAMPLE_SECONDS + 1)
    (file,) = stage.fleet.process(CLIENT).folder.rglob("state.sqlite")
    with closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as state:
        return int(state.execute("SELECT sum(up) FROM usage WHERE rule = ?", [f"{workload.table}s"]).fetchone()[0])


def _single_bytes(stage: Stage, shape: str, workload: Workload) -> Figure:
    """Inserts. The peers' figures have no HTTP, TLS or results, so they compare with the batch alone."""
    batch_bytes, wire_bytes, csv_bytes, json_bytes = _batch_bytes(stage, workload), stage.link_bytes(), 0, 0
    for _ in range(_SINGLES):
        json_bytes += peer_formats.json_bytes(write_on_ship(stage, workload, 1))
        csv_bytes += peer_formats.csv_bytes(workload)
        stage.await_last_row(SHORE, workload)
        time.sleep(_APART_SECONDS)
    wire_bytes, batch_bytes = stage.link_bytes() - wire_bytes, _batch_bytes(stage, workload) - batch_bytes
    return Figure(
        f"Bytes for a single insert: {shape}",
        f"{batch_bytes / _SINGLES:.0f} in its batch, {wire_bytes / _SINGLES:,.0f} on the wire",
        f"CSV: {csv_bytes / _SINGLES:.0f}; Debezium's JSON: {json_bytes / _SINGLES:.0f}",
        "",
        True,
    )


def wire_bytes(stage: Stage) -> Iterator[Figure]:
    """The backlog of jobs is measured with the drain."""
    stage.fleet.link(SHIP, rate=None, rtt=0)
    yield _single_bytes(stage, "jobs", stage.workload)
    for shape, workload in (("sensor readings", SensorWorkload("reading")), ("Chinese jobs", ChineseWorkload("chore"))):
        backlog = build(stage, stage.sync(workload))
        yield backlog_bytes(shape, backlog, drain_backlog(stage, workload))
        yield _single_bytes(stage, shape, workload)
