"""From commit to visible on a satellite link, beside the link's own delay."""

import statistics
import time
from collections.abc import Callable

from bench.stage import SHIP, Figure, Stage
from hawser.core.errors import HawserError
from sandbox.install import connect_mysql
from sandbox.layout import SHORE

RTT_SECONDS = 0.6
_PER_SECOND = 20
_CHANGES = 600


class Probe:
    """Inserts on the ship at a steady rate, and times each row until the shore has it."""

    def __init__(self, stage: Stage) -> None:
        self._workload = stage.workload
        self._ship, self._shore = (connect_mysql(stage.layout, site).cursor() for site in (SHIP, SHORE))

    def on_ship(self, sql: str) -> bool:
        return bool(self._ship.execute(sql))

    def p95(self, go_on: Callable[[int], bool]) -> float:
        """`go_on` gets the number of rows written."""
        committed: dict[str, float] = {}
        delays: list[float] = []
        started, writing = time.monotonic(), True
        while writing or committed:
            written, elapsed = len(delays) + len(committed), time.monotonic() - started
            if elapsed > 1800:
                raise HawserError("The benchmark has not ended after half an hour.")
            if writing and written < elapsed * _PER_SECOND and (writing := go_on(written)):
                self._ship.execute(self._workload.insert())
                committed[self._workload.keys[-1]] = time.monotonic()
            if committed:
                self._shore.execute("SELECT id FROM job WHERE id IN %s", [list(committed)])
                delays += [time.monotonic() - committed.pop(key) for (key,) in self._shore.fetchall()]
            time.sleep(0.01)
        return statistics.quantiles(delays, n=20)[-1]


def latency(stage: Stage) -> list[Figure]:
    stage.fleet.link(SHIP, rate=128 << 10, rtt=RTT_SECONDS)
    p95, one_way = Probe(stage).p95(lambda written: written < _CHANGES), RTT_SECONDS / 2
    return [
        Figure(
            f"Commit to visible, P95, at {_PER_SECOND} changes a second on 600 ms and 128 KiB/s",
            f"{p95:.2f} s, {p95 / one_way:.1f} times the link",
            f"the link, one way: {one_way:.2f} s",
            "under 10 s",
            p95 < 10,
        ),
        stage.client_memory("so far"),
    ]
