"""Builds a backlog while the ship client is stopped, and measures how it drains."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from bench.harness import peer_formats
from bench.harness.testbed import CLIENT, SHIP, Testbed, source_and_target
from bench.harness.workload import Workload
from hawser.core.base.errors import HawserError
from hawser.sandbox.layout import SHORE
from hawser.site.capture import kafka

CHANGES = 100_000


class PeerSizes(NamedTuple):
    """The size of a backlog in the peers' formats."""

    csv_bytes: int
    json_bytes: int | None
    """The size of Debezium's records. It is measured only for a backlog that goes up."""


class DrainResult(NamedTuple):
    """What it took to drain a backlog."""

    seconds: float
    wire_bytes: int
    cpu_seconds: dict[str, float]
    """The CPU time of each process, by its name."""

    @property
    def busiest(self) -> str:
        """The six processes that used the most CPU, with their seconds."""
        ranked = sorted(self.cpu_seconds.items(), key=lambda item: -item[1])
        return ", ".join(f"{name} {seconds:.1f}" for name, seconds in ranked[:6])


async def _capture_records(address: str, table: str, count: int, write: Callable[[], None]) -> list[bytes]:
    """Calls `write`, and returns the next `count` records for the table from Kafka."""
    records: list[bytes] = []
    named = f'"table":"{table}"'.encode()
    async with kafka.open_queue(address) as queue:
        _, offset = await queue.bounds()
        await asyncio.to_thread(write)
        while len(records) < count:
            read = await queue.read(offset, 60)
            if not read:
                raise HawserError("The ship's capture has stopped.")
            records += [record.value for record in read if named in record.value]
            offset = read[-1].offset + 1
    return records


def write_on_ship(testbed: Testbed, workload: Workload, count: int) -> list[bytes]:
    """Writes `count` changes on the ship, and returns Debezium's records of them."""
    address = f"127.0.0.1:{testbed.layout.port(f'{SHIP}/kafka')}"
    return asyncio.run(_capture_records(address, workload.table, count, lambda: testbed.write(workload.changes(count))))


def build_backlog(testbed: Testbed, workload: Workload) -> PeerSizes:
    """Stops the ship client and writes `CHANGES` changes, which wait in the ship's Kafka or on the shore."""
    testbed.sandbox.kill(CLIENT)
    if workload.direction == "up":
        json_bytes = peer_formats.json_bytes(write_on_ship(testbed, workload, CHANGES))
        return PeerSizes(peer_formats.csv_bytes(workload), json_bytes)
    testbed.write(workload.changes(CHANGES), SHORE)
    while _pending_changes(testbed, workload) < CHANGES:
        time.sleep(2)
    return PeerSizes(peer_formats.csv_bytes(workload), None)


def _pending_changes(testbed: Testbed, workload: Workload) -> int:
    return sum(
        flow["pending_events"] for flow in testbed.hawser("status")["flows"] if flow["rule"] == f"{workload.table}s"
    )


def drain_backlog(testbed: Testbed, workload: Workload) -> DrainResult:
    """Starts the ship client, and times it until the last row is visible. The bytes include those of the results."""
    bytes_before = testbed.link_bytes()
    cpu_before = testbed.cpu_seconds()
    started = time.monotonic()
    testbed.sandbox.start(CLIENT)
    testbed.await_last_row(source_and_target(workload)[1], workload)
    seconds = time.monotonic() - started
    cpu = {name: used - cpu_before.get(name, 0) for name, used in testbed.cpu_seconds().items()}
    testbed.hawser("wait", "--timeout", "600")
    testbed.require_equal(SHORE, workload.table)
    return DrainResult(seconds, testbed.link_bytes() - bytes_before, cpu)
