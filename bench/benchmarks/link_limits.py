"""How well Hawser keeps to a rate limit, two priorities, a transfer window and a quota, on one emulated link."""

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

from bench.benchmarks.latency import LINK_RATE, RTT_SECONDS
from bench.harness.testbed import SHIP, Figure, Testbed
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
    """How many bytes had crossed the link in one direction at one time."""

    at: float
    sent: int


def _share_of_limit(first: _Sample, last: _Sample) -> float:
    return (last.sent - first.sent) / (last.at - first.at) / _LIMIT


def _busiest_five_minutes(samples: Sequence[_Sample]) -> float:
    """Returns the highest share of the limit that was used over any five minutes."""
    shares = []
    for first in samples:
        end = bisect_left(samples, first.at + 300, key=lambda sample: sample.at)
        if end < len(samples):
            shares.append(_share_of_limit(first, samples[end]))
    return max(shares)


def _largest_burst_seconds(samples: Sequence[_Sample]) -> float:
    """Returns how far the link ever ran ahead of the limit within 100 samples, in seconds' worth of bytes."""
    return max(
        (last.sent - first.sent) / _LIMIT - (last.at - first.at)
        for index, first in enumerate(samples)
        for last in samples[index : index + 100]
    )


class _OneDirection:
    """The benchmark in one direction. The two directions run at the same time."""

    def __init__(self, testbed: Testbed, direction: str) -> None:
        self._testbed = testbed
        self._direction = direction
        self._rule = f"bulk-{direction}"
        self._source, self._target = (SHIP, SHORE) if direction == "up" else (SHORE, SHIP)
        self._samples: list[_Sample] = []
        self._delays: list[float] = []
        self._done = Event()

    def publish_rules(self, window: str) -> None:
        for site in (SHIP, SHORE):
            for name in ("bulk", "urgent"):
                self._testbed.sql(site, f"CREATE TABLE {name}_{self._direction} (id INT PRIMARY KEY, noise BLOB)")
        self._testbed.publish(_RULES.format(way=self._direction, window=window))

    def _count(self, name: str) -> int:
        return int(self._testbed.sql(self._target, f"SELECT COUNT(*) FROM {name}_{self._direction}")[0][0])

    def _flow(self) -> Any:
        return next(flow for flow in self._testbed.hawser("status")["flows"] if flow["rule"] == self._rule)

    def _watch_link(self) -> None:
        while not self._done.wait(0.1):
            link = self._testbed.sandbox.link(SHIP)
            self._samples.append(_Sample(time.time(), link.bytes_up if self._direction == "up" else link.bytes_down))

    def _probe(self) -> None:
        """Inserts an urgent row at intervals, and records how long each takes to arrive."""
        while not self._done.wait(_PROBE_SECONDS):
            started = time.monotonic()
            self._testbed.sql(
                self._source, f"INSERT INTO urgent_{self._direction} VALUES ({len(self._delays)}, 'Help')"
            )
            while self._count("urgent") == len(self._delays):
                time.sleep(0.1)
            self._delays.append(time.monotonic() - started)

    def _build_backlog(self) -> float:
        """Writes the bulk rows, and returns the seconds from the last write until the hard quota's alert."""
        for start in range(0, _ROWS, _ROWS_A_TRANSACTION):
            rows = ",".join(f"({start + at}, RANDOM_BYTES(200))" for at in range(_ROWS_A_TRANSACTION))
            self._testbed.sql(self._source, f"INSERT INTO bulk_{self._direction} VALUES {rows}")
        written = time.monotonic()
        while len(self._testbed.hawser("alerts", "list", "--rule", self._rule)) < 2:
            time.sleep(1)
        return time.monotonic() - written

    def run(self, opens: float) -> list[Figure]:
        """Builds a backlog, and watches it drain from the time `opens`, at which its transfer window opens."""
        alert_seconds = self._build_backlog()
        time.sleep(max(0, opens - time.time() - 2))
        if self._count("bulk"):
            raise HawserError("Rows arrived outside their window.")
        backlog_sizes: list[str] = []
        etas: list[list[float]] = []
        with ThreadPoolExecutor(2) as pool, ExitStack() as at_end:
            at_end.callback(self._done.set)
            tasks = [pool.submit(self._watch_link), pool.submit(self._probe)]
            while self._count("bulk") < _ROWS:
                if time.time() >= opens + 60 * len(backlog_sizes):
                    flow = self._flow()
                    backlog_sizes.append(format_size(flow["pending_bytes"]))
                    if flow["eta"]:
                        etas.append([datetime.fromisoformat(bound).timestamp() for bound in flow["eta"]])
                time.sleep(1)
            finished = time.time()
        for task in tasks:
            task.result()
        return self._figures(opens, finished, alert_seconds, backlog_sizes, etas)

    def _figures(
        self,
        opens: float,
        finished: float,
        alert_seconds: float,
        backlog_sizes: Sequence[str],
        etas: Sequence[Sequence[float]],
    ) -> list[Figure]:
        direction, delays = self._direction, self._delays
        samples = [sample for sample in self._samples if sample.at >= opens]
        used = _share_of_limit(samples[0], samples[-1])
        busiest = _busiest_five_minutes(samples)
        burst = _largest_burst_seconds(self._samples)
        correct = sum(early <= finished <= late for early, late in etas)
        limit = f"The limit: {format_size(_LIMIT)}/s"
        delay = f"The link, one way: {RTT_SECONDS / 2} s"
        return [
            Figure(f"{direction}: the busiest five minutes", f"{busiest:.1%}", limit, "at most 100%", busiest <= 1),
            Figure(f"{direction}: the largest burst", f"{burst:.1f} s' worth", limit, "at most 2 s", burst <= 2),
            Figure(f"{direction}: use by a backlog", f"{used:.1%}", limit, "at least 90%", used >= 0.9),
            Figure(
                f"{direction}: an urgent row",
                f"median {median(delays):.1f} s, at most {max(delays):.1f} s",
                delay,
                "5 s",
                max(delays) <= 5,
            ),
            Figure(
                f"{direction}: the quota's alerts",
                f"{alert_seconds:.0f} s after the last write",
                "",
                "60 s",
                alert_seconds <= 60,
            ),
            Figure(
                f"{direction}: the backlog each minute: {', '.join(backlog_sizes)}",
                f"gone in {finished - opens:.0f} s",
                "",
                f"{correct} of {len(etas)} ETAs held",
                correct >= 0.9 * len(etas) > 0,
            ),
        ]


def link(testbed: Testbed) -> list[Figure]:
    opens = (datetime.now(UTC) + timedelta(seconds=110)).replace(second=0, microsecond=0)
    directions = [_OneDirection(testbed, "up"), _OneDirection(testbed, "down")]
    for direction in directions:
        direction.publish_rules(f"{opens:%H:%M}-{opens + timedelta(hours=2):%H:%M}")
    testbed.sandbox.link(SHIP, rate=LINK_RATE, rtt=RTT_SECONDS)
    testbed.hawser("nodes", "set", SHIP, f"--up-limit={_LIMIT}B/s", f"--down-limit={_LIMIT}B/s", "--wait")
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda direction: direction.run(opens.timestamp()), directions)
        figures = [figure for result in results for figure in result]
    testbed.hawser("nodes", "rollback", SHIP, "--wait")
    testbed.hawser("wait")
    for table in ("bulk_up", "bulk_down", "urgent_up", "urgent_down"):
        testbed.require_equal(SHORE, table)
    return figures
