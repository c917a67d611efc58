"""How well a backlog uses a satellite link, with and without cuts of the link."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from bench.benchmarks.latency import LINK_RATE, RTT_SECONDS
from bench.harness.backlog import CHANGES, DrainResult, build_backlog, drain_backlog
from bench.harness.testbed import SHIP, Figure, Testbed
from bench.harness.workload import Workload

_DROP_SECONDS = 20


class _LinkSample(NamedTuple):
    """How many bytes had crossed the link, in the backlog's direction, at one time."""

    at: float
    sent: int


def _drain_and_sample(testbed: Testbed, workload: Workload, drops: bool) -> tuple[DrainResult, list[_LinkSample]]:
    """Drains the backlog while it samples the link. With `drops`, it also cuts the link at intervals."""
    sandbox = testbed.sandbox
    samples = []
    with ThreadPoolExecutor(1) as pool:
        draining = pool.submit(drain_backlog, testbed, workload)
        dropped_at = time.monotonic()
        while wait([draining], 0.2).not_done:
            link = sandbox.link(SHIP)
            sent = link.bytes_up if workload.direction == "up" else link.bytes_down
            samples.append(_LinkSample(time.monotonic(), sent))
            if drops and time.monotonic() - dropped_at > _DROP_SECONDS:
                sandbox.link(SHIP, up=False)
                sandbox.link(SHIP, up=True)
                dropped_at = time.monotonic()
    return draining.result(), samples


def _utilisation(samples: list[_LinkSample]) -> float:
    """Returns the share of the link's rate that was used, between the first and the last hundredth of the bytes."""
    start = samples[0].sent
    total = samples[-1].sent - start
    first = next(sample for sample in samples if sample.sent >= start + 0.01 * total)
    last = next(sample for sample in samples if sample.sent >= start + 0.99 * total)
    return (last.sent - first.sent) / (last.at - first.at) / LINK_RATE


def satellite(testbed: Testbed) -> Iterator[Figure]:
    for workload in (testbed.workload, testbed.workload_down):
        for drops in (False, True):
            build_backlog(testbed, workload)
            testbed.sandbox.link(SHIP, rate=LINK_RATE, rtt=RTT_SECONDS)
            drained, samples = _drain_and_sample(testbed, workload, drops)
            used = _utilisation(samples)
            cuts = f", cut every {_DROP_SECONDS} s" if drops else ""
            yield Figure(
                f"That backlog {workload.direction} on 128 KiB/s{cuts}",
                f"{drained.seconds:.0f} s, {used:.0%} used, {drained.wire_bytes / CHANGES:.0f} bytes a change",
                f"those bytes at the link's rate: {drained.wire_bytes / LINK_RATE:.0f} s",
                "it arrives whole" if drops else "at least 90% used",
                drops or used >= 0.9,
            )
        yield testbed.client_memory(f"on that link, {workload.direction}")
