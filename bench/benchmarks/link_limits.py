"""A limit, two priorities, a transfer window and a quota on one emulated link; and the ETA on simulated ones."""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from statistics import median
from threading import Event
from typing import Any, NamedTuple

from bench.latency import LINK_RATE, RTT_SECONDS
from bench.stage import SHIP, Figure, Stage
from hawser.core.base.errors import HawserError
from hawser.core.base.units import format_size
from hawser.sandbox.layout import SHORE

_LIMIT = 16 << 10
_ROWS, _ROWS_A_TRANSACTION = 27_000, 500
_PROBE_SECONDS = 8
_RULES = """\
rules:
  - {{name: bulk-{way}, table: fleet.bulk_{way}, direction: {way}, priority: low, columns: [id, noise],
     initial_load: none, transfer_window: ["{window}"], quota: {{warn: 1MiB, hard: 4MiB}}}}
  - {{name: urgent-{way}, table: fleet.urgent_{way}, direction: {way}, priority: high, columns: [id, noise],
     initial_load: none}}
"""


class _Sample(NamedTuple):
    at: float
    sent: int


class _Way:
    """One direction. Both run at once."""

    def __init__(self, stage: Stage, way: str) -> None:
        self._stage, self._way, self._rule = stage, way, f"bulk-{way}"
        self._source, self._target = (SHIP, SHORE) if way == "up" else (SHORE, SHIP)
        self._samples: list[_Sample] = []
        self._delays: list[float] = []
        self._done = Event()

    def prepare(self, window: str) -> None:
        for site in (SHIP, SHORE):
            for name in ("bulk", "urgent"):
                self._stage.sql(site, f"CREATE TABLE {name}_{self._way} (id INT PRIMARY KEY, noise BLOB)")
        self._stage.publish(_RULES.format(way=self._way, window=window))

    def _count(self, name: str) -> int:
        return int(self._stage.sql(self._target, f"SELECT COUNT(*) FROM {name}_{self._way}")[0][0])

    def _flow(self) -> Any:
        return next(flow for flow in self._stage.hawser("status")["flows"] if flow["rule"] == self._rule)

    def _watch_link(self) -> None:
        while not self._done.wait(0.1):
            link = self._stage.fleet.link(SHIP)
            self._samples.append(_Sample(time.time(), link.bytes_up if self._way == "up" else link.bytes_down))

    def _probe(self) -> None:
        while not self._done.wait(_PROBE_SECONDS):
            started = time.monotonic()
            self._stage.sql(self._source, f"INSERT INTO urgent_{self._way} VALUES ({len(self._delays)}, 'Help')")
            while self._count("urgent") == len(self._delays):
                time.sleep(0.1)
            self._delays.append(time.monotonic() - started)

    def _build_backlog(self) -> float:
        """Gives the seconds until the hard quota's alert."""
        for start in range(0, _ROWS, _ROWS_A_TRANSACTION):
            rows = ",".join(f"({start + at}, RANDOM_BYTES(200))" for at in range(_ROWS_A_TRANSACTION))
            self._stage.sql(self._source, f"INSERT INTO bulk_{self._way} VALUES {rows}")
        written = time.monotonic()
        while len(self._stage.hawser("alerts", "list", "--rule", self._rule)) < 2:
            time.sleep(1)
        return time.monotonic() - written

    def run(self, opens: float) -> list[Figure]:
        alert_seconds = self._build_backlog()
        time.sleep(max(0, opens - time.time() - 2))
        if self._count("bulk"):
            raise HawserError("Rows arrived outside their window.")
        curve, etas = list[str](), list[list[float]]()
        with ThreadPoolExecutor(2) as pool, ExitStack() as at_end:
            at_end.callback(self._done.set)
            tasks = [pool.submit(self._watch_link), pool.submit(self._probe)]
            while self._count("bulk") < _ROWS:
                if time.time() >= opens + 60 * len(curve):
                    curve.append(format_size((flow := self._flow())["pending_bytes"]))
                    etas += [[datetime.fromisoformat(each).timestamp() for each in flow["eta"]]] if flow["eta"] else []
                time.sleep(1)
            finished = time.time()
        for task in tasks:
            task.result()
        return self._figures(opens, finished, alert_seconds, curve, etas)

    def _figures(
        self, opens: float, finished: float, alert_seconds: float, curve: Sequence[str], etas: Sequence[Sequence[float]]
    ) -> list[Figure]:
        samples, way, delays = [each for each in self._samples if each.at >= opens], self._way, self._delays
        used = (samples[-1].sent - samples[0].sent) / (samples[-1].at - samples[0].at) / _LIMIT
        busiest = max(
            (samples[end].sent - first.sent) / (samples[end].at - first.at) / _LIMIT
            for first in samples
            if (end := bisect_left(samples, (first.at + 300,))) < len(samples)
        )
        burst = max(
            (last.sent - first.sent) / _LIMIT - (last.at - first.at)
            for at, first in enumerate(self._samples)
            for last in self._samples[at : at + 100]
        )
        held = sum(early <= finished <= late for early, late in etas)
        limit, delay = f"The limit: {format_size(_LIMIT)}/s", f"The link, one way: {RTT_SECONDS / 2} s"
        return [
            Figure(f"{way}: the busiest five minutes", f"{busiest:.1%}", limit, "at most 100%", busiest <= 1),
            Figure(f"{way}: the largest burst", f"{burst:.1f} s' worth", limit, "at most 2 s", burst <= 2),
            Figure(f"{way}: use by a backlog", f"{used:.1%}", limit, "at least 90%", used >= 0.9),
            Figure(
                f"{way}: an urgent row",
                f"median {median(delays):.1f} s, at most {max(delays):.1f} s",
                delay,
                "5 s",
                max(delays) <= 5,
            ),
            Figure(
                f"{way}: the quota's alerts",
                f"{alert_seconds:.0f} s after the last write",
                "",
                "60 s",
                alert_seconds <= 60,
            ),
            Figure(
                f"{way}: the backlog each minute: {', '.join(curve)}",
                f"gone in {finished - opens:.0f} s",
                "",
                f"{held} of {len(etas)} ETAs held",
                held >= 0.9 * len(etas) > 0,
            ),
        ]


def link(stage: Stage) -> list[Figure]:
    opens = (datetime.now(UTC) + timedelta(seconds=110)).replace(second=0, microsecond=0)
    ways = [_Way(stage, "up"), _Way(stage, "down")]
    for way in ways:
        way.prepare(f"{opens:%H:%M}-{opens + timedelta(hours=2):%H:%M}")
    stage.fleet.link(SHIP, rate=LINK_RATE, rtt=RTT_SECONDS)
    stage.hawser("nodes", "set", SHIP, f"--up-limit={_LIMIT}B/s", f"--down-limit={_LIMIT}B/s", "--wait")
    with ThreadPoolExecutor(2) as pool:
        figures = [figure for each in pool.map(lambda way: way.run(opens.timestamp()), ways) for figure in each]
    stage.hawser("nodes", "rollback", SHIP, "--wait")
    stage.hawser("wait")
    for table in ("bulk_up", "bulk_down", "urgent_up", "urgent_down"):
        stage.require_equal(SHORE, table)
    return figures
