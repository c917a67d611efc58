"""From commit to visible on a satellite link, beside the link's own delay."""

import statistics
import time

from bench.stage import SHIP, Figure, Stage
from hawser.core.errors import HawserError
from sandbox.install import connect_mysql
from sandbox.layout import SHORE

_RTT_SECONDS = 0.6
_PER_SECOND = 20
_CHANGES = 600


def latency(stage: Stage) -> list[Figure]:
    stage.fleet.link(SHIP, rate=128 << 10, rtt=_RTT_SECONDS)
    committed: dict[str, float] = {}
    delays: list[float] = []
    with connect_mysql(stage.layout, SHIP).cursor() as ship, connect_mysql(stage.layout, SHORE).cursor() as shore:
        started = time.monotonic()
        while len(delays) < _CHANGES:
            written, elapsed = len(delays) + len(committed), time.monotonic() - started
            if elapsed > 600:
                raise HawserError("Some rows never reached the shore.")
            if written < min(_CHANGES, elapsed * _PER_SECOND):
                ship.execute(stage.workload.insert())
                committed[stage.workload.keys[-1]] = time.monotonic()
            if committed:
                shore.execute("SELECT id FROM job WHERE id IN %s", [list(committed)])
                delays += [time.monotonic() - committed.pop(key) for (key,) in shore.fetchall()]
            time.sleep(0.01)
    p95, one_way = statistics.quantiles(delays, n=20)[-1], _RTT_SECONDS / 2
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
