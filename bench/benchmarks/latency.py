"""The time from a commit until the row is visible on the other end of a satellite link, beside the link's own delay."""

import statistics
import time
from collections.abc import Callable, Iterator

from bench.harness.testbed import CLIENT, SHIP, Figure, Testbed, source_and_target
from bench.harness.workload import Workload
from hawser.core.base.errors import HawserError
from hawser.sandbox.install import connect_mysql

RTT_SECONDS = 0.6
LINK_RATE = 128 << 10
_PER_SECOND = 20
_CHANGES = 600


class LatencyProbe:
    """Inserts rows at a steady rate, and times each row until the other end has it."""

    def __init__(self, testbed: Testbed, workload: Workload) -> None:
        self._workload = workload
        self._source, self._target = (
            connect_mysql(testbed.layout, site).cursor() for site in source_and_target(workload)
        )

    def finds_on_source(self, sql: str) -> bool:
        """Returns whether a query finds a row on the source."""
        return bool(self._source.execute(sql))

    def p95(self, go_on: Callable[[int], bool]) -> float:
        """Returns the 95th percentile of the delays, in seconds.

        It writes while `go_on(rows written so far)` is true.
        """
        committed: dict[object, float] = {}
        delays: list[float] = []
        started = time.monotonic()
        writing = True
        while writing or committed:
            written = len(delays) + len(committed)
            elapsed = time.monotonic() - started
            if elapsed > 1800:
                raise HawserError("The benchmark has not ended after half an hour.")
            if writing and written < elapsed * _PER_SECOND:
                writing = go_on(written)
                if writing:
                    self._source.execute(self._workload.insert())
                    committed[self._workload.keys[-1]] = time.monotonic()
            if committed:
                self._target.execute(f"SELECT id FROM {self._workload.table} WHERE id IN %s", [list(committed)])
                delays += [time.monotonic() - committed.pop(key) for (key,) in self._target.fetchall()]
            time.sleep(0.01)
        return statistics.quantiles(delays, n=20)[-1]


def latency(testbed: Testbed) -> Iterator[Figure]:
    for workload in (testbed.workload, testbed.workload_down):
        testbed.sandbox.link(SHIP, rate=LINK_RATE, rtt=RTT_SECONDS)
        started = time.monotonic()
        cpu_before = testbed.cpu_seconds()[CLIENT]
        p95 = LatencyProbe(testbed, workload).p95(lambda written: written < _CHANGES)
        one_way = RTT_SECONDS / 2
        share = (testbed.cpu_seconds()[CLIENT] - cpu_before) / (time.monotonic() - started)
        load = f"{workload.direction}, at {_PER_SECOND} changes a second"
        yield Figure(
            f"Commit to visible, P95, {load}",
            f"{p95:.2f} s, {p95 / one_way:.1f} times the link",
            f"the link, one way: {one_way:.2f} s",
            "at most 1.5 s",
            p95 <= 1.5,
        )
        yield Figure(f"Ship client's CPU, {load}", f"{share:.1%} of a core", "", "under 5%", share < 0.05)
    yield testbed.client_memory("so far")
