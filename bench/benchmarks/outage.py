"""A long outage: a backlog of 10 GiB is built with the link down, watched on a satellite link, and then drained."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from math import ceil
from pathlib import Path
from random import Random
from typing import Any

from bench.benchmarks.latency import LINK_RATE, RTT_SECONDS
from bench.harness.neighbour import Neighbour
from bench.harness.testbed import CLIENT, SHIP, Figure, Testbed
from bench.harness.workload import log_text
from hawser.core.base.errors import HawserError
from hawser.core.base.units import format_duration, format_size
from hawser.sandbox.install import connect_mysql, run_json
from hawser.sandbox.layout import SHORE
from hawser.sandbox.sandbox import Sandbox
from hawser.sandbox.servers import HAWSER_SHIP

_ROW_BYTES = 32 << 10
_ROWS_A_TRANSACTION = 2048
_IMAGES_PER_ROW = 3
"""Each row is inserted and then rewritten, and an update's record holds the old row too."""
_QUIET_SECONDS = 20
_SLOW_SECONDS = 90
_TIMEOUT_SECONDS = 3600
_RULES = "rules: [{name: logs, table: fleet.log, direction: up, priority: normal, columns: [id, text]}]"
_SHIP_PROCESSES = (f"{SHIP}/kafka", f"{SHIP}/capture", CLIENT)


def _disk_bytes(folder: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in folder.rglob("*") if file.is_file())


def _estimate_figure(name: str, estimated: int, actual: int) -> Figure:
    """Returns a figure that compares a size in Hawser's status with the actual size."""
    error = abs(estimated / actual - 1)
    return Figure(name, f"{format_size(estimated)}, {error:.1%} off", format_size(actual), "within 5%", error <= 0.05)


class _Outage:
    """The benchmark's steps: `prepare`, `build`, `send` and `reconcile`. Each yields its figures."""

    def __init__(self, testbed: Testbed, neighbour: Neighbour, gib: float) -> None:
        self._testbed = testbed
        self._sandbox = testbed.sandbox
        self._neighbour = neighbour
        transactions = ceil(gib * 2**30 / (_IMAGES_PER_ROW * _ROWS_A_TRANSACTION * _ROW_BYTES))
        self._rows = transactions * _ROWS_A_TRANSACTION
        self._free_bytes = [shutil.disk_usage(testbed.layout.folder).free]

    def _ship_status(self) -> Any:
        layout = self._testbed.layout
        return run_json(layout, [*HAWSER_SHIP, "status", "--config", layout.config(SHIP)])

    def _flow_on_shore(self) -> Any:
        return self._testbed.hawser("status")["flows"][0]

    def _wait_until(self, is_done: Callable[[], object]) -> float:
        """Waits for a condition while it samples the free disk space, and returns the seconds that it took."""
        started = time.monotonic()
        while not is_done():
            self._free_bytes.append(shutil.disk_usage(self._testbed.layout.folder).free)
            if time.monotonic() - started > _TIMEOUT_SECONDS:
                raise HawserError(f"The backlog has not got on after {_TIMEOUT_SECONDS} s.")
            time.sleep(5)
        return time.monotonic() - started

    @contextmanager
    def _phase(self, name: str, figures: list[Figure]) -> Iterator[None]:
        """Measures the ship's processes and the neighbour's latency during the block, and appends to `figures`."""
        before, started = self._testbed.cpu_seconds(), time.monotonic()
        with self._neighbour.during(name):
            yield
        after, seconds = self._testbed.cpu_seconds(), time.monotonic() - started
        for process_name in _SHIP_PROCESSES:
            process = self._sandbox.process(process_name)
            used = after[process_name] - before[process_name]
            cpu = f"{used:.0f} CPU s, {used / seconds:.1%} of a core"
            sizes = f"peak {process.peak_memory_bytes() >> 20} MiB, disk {format_size(_disk_bytes(process.folder))}"
            figures.append(Figure(f"  {process_name}, {name}", f"{cpu}; {sizes}"))

    def prepare(self) -> Iterator[Figure]:
        """Creates the tables and the rule, and measures the neighbour alone and beside an idle Hawser."""
        testbed = self._testbed
        random = Random(1)
        figures: list[Figure] = []
        for site in (SHIP, SHORE):
            testbed.sql(site, "CREATE TABLE log (id INT PRIMARY KEY, text MEDIUMTEXT)")
        testbed.sql(SHIP, "CREATE DATABASE stock; CREATE TABLE stock.log LIKE log")
        with connect_mysql(testbed.layout, SHIP, "root") as connection, connection.cursor() as cursor:
            texts = [(at, log_text(random, _ROW_BYTES)) for at in range(_ROWS_A_TRANSACTION)]
            cursor.executemany("INSERT INTO stock.log VALUES (%s, %s)", texts)
        testbed.publish(_RULES)
        testbed.hawser("wait")
        for process_name in reversed(_SHIP_PROCESSES):
            self._sandbox.kill(process_name)
        with self._neighbour.during("alone"):
            time.sleep(_QUIET_SECONDS)
        for process_name in _SHIP_PROCESSES:
            self._sandbox.start(process_name)
        testbed.hawser("wait")
        with self._phase("idle", figures):
            time.sleep(_QUIET_SECONDS)
        yield from figures

    def _statements(self) -> Iterator[str]:
        """Yields the transactions that insert every row, and then those that rewrite every row."""
        count = _ROWS_A_TRANSACTION
        for first in range(0, self._rows, count):
            yield f"INSERT INTO log SELECT id + {first}, text FROM stock.log"
        for first in range(0, self._rows, count):
            yield (
                f"UPDATE stock.log new STRAIGHT_JOIN log old ON old.id = {first} + (new.id + {count // 2}) % {count}"
                " SET old.text = new.text"
            )

    def build(self) -> Iterator[Figure]:
        """Writes the backlog while the link is down, and checks the sizes that the ship's status estimates."""
        testbed = self._testbed
        figures: list[Figure] = []
        peaks: list[int] = []
        self._sandbox.link(SHIP, up=False)
        started = time.monotonic()

        def has_all() -> bool:
            peaks.append(self._sandbox.process(CLIENT).peak_memory_bytes() >> 20)
            return bool(self._ship_status()["pending_events"] == 2 * self._rows)

        with self._phase("building", figures):
            for statement in self._statements():
                testbed.sql(SHIP, statement)
                peaks.append(self._sandbox.process(CLIENT).peak_memory_bytes() >> 20)
            self._wait_until(has_all)
        yield Figure(f"Building {2 * self._rows:,} changes", f"{time.monotonic() - started:.0f} s")
        yield from figures
        early, last = peaks[len(peaks) // 10], peaks[-1]
        yield Figure(
            "The client's peak memory", f"{last} MiB", f"after a tenth: {early} MiB", "flat", last < 1.1 * early
        )
        testbed.sql(SHIP, "PURGE BINARY LOGS BEFORE NOW()")
        time.sleep(10)
        status = self._ship_status()
        text_bytes = self._rows * _ROW_BYTES
        yield _estimate_figure("Status: pending", status["pending_bytes"], 2 * text_bytes)
        yield _estimate_figure(
            "Status: in Kafka", status["queue_bytes"] - status["pending_bytes"], _IMAGES_PER_ROW * text_bytes
        )

    def send(self) -> Iterator[Figure]:
        """Checks the ETA on a satellite link and after a cut, and then drains the backlog with no limit."""
        sandbox = self._sandbox
        figures: list[Figure] = []
        sandbox.link(SHIP, up=True, rate=LINK_RATE, rtt=RTT_SECONDS)
        self._wait_until(lambda: self._ship_status()["link_error"] is None)
        started = time.time()
        sent = sandbox.link(SHIP).bytes_up
        time.sleep(_SLOW_SECONDS)
        flow = self._flow_on_shore()
        now = time.time()
        sent_now = sandbox.link(SHIP).bytes_up
        rate = (sent_now - sent) / (now - started)
        if not flow["eta"]:
            raise HawserError(f"There is no ETA. {flow['eta_basis']}")
        sandbox.link(SHIP, up=False)
        on_ship = self._wait_until(lambda: self._ship_status()["flows"][0]["eta"] is None)
        on_shore = on_ship + self._wait_until(lambda: self._flow_on_shore()["eta"] is None)
        delays = f"after {on_ship:.0f} s on the ship, {on_shore:.0f} s on the shore"
        yield Figure("The link drops: the ETA is null", delays)

        sandbox.link(SHIP, up=True, rate=None, rtt=0)
        with self._phase("draining", figures):
            seconds = self._wait_until(lambda: not self._ship_status()["pending_events"])
        left = sandbox.link(SHIP).bytes_up - sent_now
        yield Figure("Draining the rest, unlimited", f"{seconds:.0f} s")
        yield from figures
        yield self._testbed.client_memory("in all of this")
        yield _estimate_figure("Status: left to send, compressed", flow["compressed_bytes"], left)
        early, late = (datetime.fromisoformat(bound).timestamp() - now for bound in flow["eta"])
        yield Figure(
            f"The ETA after {_SLOW_SECONDS} s on 128 KiB/s",
            f"{format_duration(early)} to {format_duration(late)}",
            f"what was left, at the observed {format_size(rate)}/s: {format_duration(left / rate)}",
            "it holds",
            early <= left / rate <= late,
        )

    def reconcile(self) -> Iterator[Figure]:
        """Checks that the rows and the counts agree on both ends."""
        testbed = self._testbed
        _, end = testbed.queue_bounds()
        testbed.hawser("wait")
        testbed.require_equal(SHORE, "log")
        self._wait_until(lambda: self._ship_status()["capture"]["consumer_offset"] >= end)
        ship, flow = self._ship_status(), self._flow_on_shore()
        offset = ship["capture"]["consumer_offset"]
        yield Figure(
            "Reconciled",
            f"offset {offset:,}, checkpoint {ship['checkpoint']:,}, {flow['applied']:,} applied",
            f"Kafka's end {end:,}, {ship['captured']:,} captured, {2 * self._rows:,} written",
            "they agree, and so do the rows",
            (ship["checkpoint"], flow["applied"]) == (ship["captured"], 2 * self._rows),
        )
        used = self._free_bytes[0] - min(self._free_bytes)
        yield Figure("Disk for both ends, at most", format_size(used), "", "40 GiB", used <= 40 << 30)
        p95s = ", ".join(f"{phase} {seconds * 1000:.1f} ms" for phase, seconds in self._neighbour.p95_seconds.items())
        yield Figure("Another Kafka broker's P95", p95s)


def outage(sandbox: Sandbox, gib: float) -> Iterator[Figure]:
    """Runs the benchmark in a sandbox of its own, with a backlog of `gib` GiB."""
    neighbour = Neighbour(sandbox)
    try:
        sandbox.up()
        neighbour.start()
        run = _Outage(Testbed(sandbox), neighbour, gib)
        for step in (run.prepare, run.build, run.send, run.reconcile):
            yield from step()
    finally:
        neighbour.stop()
        sandbox.down(wipe=True)
