"""Builds a backlog while the ship client is stopped, and drains it: at once, or over a satellite link."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from bench.harness import peer_formats
from bench.harness.workload import Workload
from bench.stage import CLIENT, SHIP, Stage, ends
from hawser.core.base.errors import HawserError
from hawser.sandbox.layout import SHORE
from hawser.site.capture import kafka

CHANGES = 100_000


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
