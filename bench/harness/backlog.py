"""Builds a backlog while the ship client is stopped, and drains it: at once, or over a satellite link."""

import asyncio
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

from bench.harness import peer_formats
from bench.harness.workload import Workload
from bench.latency import LINK_RATE, RTT_SECONDS
from bench.stage import CLIENT, SHIP, Figure, Stage, ends
from hawser.core.base.errors import HawserError
from hawser.sandbox.layout import SHORE
from hawser.site.capture import kafka

CHANGES = 100_000
_DROP_SECONDS = 20


class PeerBacklog(NamedTuple):
    """In the peers' formats."""

    csv_bytes: int
    json_bytes: int | None


class Drained(NamedTuple):
    seconds: float
    wire_bytes: int
    cpu_seconds: dict[str, float]

    @property
    def busiest(self) -> str:
        ranked = sorted(self.cpu_seconds.items(), key=lambda item: -item[1])
        return ", ".join(f"{name} {seconds:.1f}" for name, seconds in ranked[:6])


async def _records(address: str, table: str, count: int, write: Callable[[], None]) -> list[bytes]:
    records, named = list[bytes](), f'"table":"{table}"'.encode()
    async with kafka.open_queue(address) as queue:
        _, offset = await queue.bounds()
        await asyncio.to_thread(write)
        while len(records) < count:
            if not (read := await queue.read(offset, 60)):
                raise HawserError("The ship's capture has stopped.")
            records += [each.value for each in read if named in each.value]
            offset = read[-1].offset + 1
    return records


def write_on_ship(stage: Stage, workload: Workload, count: int) -> list[bytes]:
    """Gives Debezium's records of the changes."""
    address = f"127.0.0.1:{stage.layout.port(f'{SHIP}/kafka')}"
    return asyncio.run(_records(address, workload.table, count, lambda: stage.write(workload.changes(count))))


def build(stage: Stage, workload: Workload) -> PeerBacklog:
    """It waits in the ship's Kafka, or on the shore as commands."""
    stage.fleet.kill(CLIENT)
    if workload.direction == "up":
        json_bytes = peer_formats.json_bytes(write_on_ship(stage, workload, CHANGES))
        return PeerBacklog(peer_formats.csv_bytes(workload), json_bytes)
    stage.write(workload.changes(CHANGES), SHORE)
    while _pending(stage, workload) < CHANGES:
        time.sleep(2)
    return PeerBacklog(peer_formats.csv_bytes(workload), None)


def _pending(stage: Stage, workload: Workload) -> int:
    return sum(it["pending_events"] for it in stage.hawser("status")["flows"] if it["rule"] == f"{workload.table}s")


def drain_backlog(stage: Stage, workload: Workload) -> Drained:
    """Timed from the client's start until the last row is visible. The bytes include those of the results."""
    wire_bytes, cpu, started = stage.link_bytes(), stage.cpu_seconds(), time.monotonic()
    stage.fleet.start(CLIENT)
    stage.await_last_row(ends(workload)[1], workload)
    seconds = time.monotonic() - started
    cpu = {name: used - cpu.get(name, 0) for name, used in stage.cpu_seconds().items()}
    stage.hawser("wait", "--timeout", "600")
    stage.require_equal(SHORE, workload.table)
    return Drained(seconds, stage.link_bytes() - wire_bytes, cpu)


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
