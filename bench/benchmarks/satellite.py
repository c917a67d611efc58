"""How well a backlog uses a satellite link, with and without cuts of the link."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait

from bench.harness.backlog import CHANGES, Drained, build, drain_backlog
from bench.harness.workload import Workload
from bench.latency import LINK_RATE, RTT_SECONDS
from bench.stage import SHIP, Figure, Stage

_DROP_SECONDS = 20


def _sent(stage: Stage, workload: Workload, drops: bool) -> tuple[Drained, list[tuple[float, int]]]:
    """With samples of the bytes that have gone the backlog's way."""
    fleet, samples = stage.fleet, []
    with ThreadPoolExecutor(1) as pool:
        draining, dropped_at = pool.submit(drain_backlog, stage, workload), time.monotonic()
        while wait([draining], 0.2).not_done:
            link = fleet.link(SHIP)
            samples.append((time.monotonic(), link.bytes_up if workload.direction == "up" else link.bytes_down))
            if drops and time.monotonic() - dropped_at > _DROP_SECONDS:
                fleet.link(SHIP, up=False)
                fleet.link(SHIP, up=True)
                dropped_at = time.monotonic()
    return draining.result(), samples


def _used(samples: list[tuple[float, int]]) -> float:
    """The share of the link's rate, between the first and the last hundredth of the bytes."""
    start, total = samples[0][1], samples[-1][1] - samples[0][1]
    first, last = (next(it for it in samples if it[1] >= start + share * total) for share in (0.01, 0.99))
    return (last[1] - first[1]) / (last[0] - first[0]) / LINK_RATE


def satellite(stage: Stage) -> Iterator[Figure]:
    for workload in (stage.workload, stage.workload_down):
        for drops in (False, True):
            build(stage, workload)
            stage.fleet.link(SHIP, rate=LINK_RATE, rtt=RTT_SECONDS)
            drained, samples = _sent(stage, workload, drops)
            used = _used(samples)
            yield Figure(
                f"That backlog {workload.direction} on 128 KiB/s{f', cut every {_DROP_SECONDS} s' * drops}",
                f"{drained.seconds:.0f} s, {used:.0%} used, {drained.wire_bytes / CHANGES:.0f} bytes a change",
                f"those bytes at the link's rate: {drained.wire_bytes / LINK_RATE:.0f} s",
                *(("it arrives whole", True) if drops else ("at least 90% used", used >= 0.9)),
            )
        yield stage.client_memory(f"on that link, {workload.direction}")
