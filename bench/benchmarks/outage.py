"""A backlog of 10 GiB: built with the link down, watched on a satellite link, and then drained."""

import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from random import Random
from typing import Any

from bench.harness.neighbour import Neighbour
from bench.harness.workload import log_text
from bench.latency import LINK_RATE, RTT_SECONDS
from bench.stage import CLIENT, SHIP, Figure, Stage
from hawser.core.base.errors import HawserError
from hawser.core.base.units import format_duration, format_size
from hawser.sandbox.fleet import Sandbox
from hawser.sandbox.install import connect_mysql, run_json
from hawser.sandbox.layout import SHORE
from hawser.sandbox.servers import HAWSER_SHIP

_ROW_BYTES = 32 << 10
_ROWS_A_TRANSACTION = 2048
_IMAGES = 3
"""Each row is inserted and then rewritten, and an update's record holds the old row too."""
_QUIET_SECONDS = 20
_SLOW_SECONDS = 90
_PATIENCE_SECONDS = 3600
_RULES = "rules: [{name: logs, table: fleet.log, direction: up, priority: normal, columns: [id, text]}]"
_PARTS = (f"{SHIP}/kafka", f"{SHIP}/capture", CLIENT)


def _disk_bytes(folder: Path) -> int:
    return sum(file.stat().st_blocks * 512 for file in folder.rglob("*") if file.is_file())


def _estimate(name: str, told: int, true: int) -> Figure:
    error = abs(told / true - 1)
    return Figure(name, f"{format_size(told)}, {error:.1%} off", format_size(true), "within 5%", error <= 0.05)


class _Outage:
    def __init__(self, stage: Stage, neighbour: Neighbour, gib: float) -> None:
        self._stage, self._fleet, self._neighbour = stage, stage.fleet, neighbour
        self._rounds = -int(-gib * 2**30 // (_IMAGES * _ROWS_A_TRANSACTION * _ROW_BYTES))
        self._rows = self._rounds * _ROWS_A_TRANSACTION
        self._free_bytes = [shutil.disk_usage(stage.layout.folder).free]

    def _ship(self) -> Any:
        layout = self._stage.layout
        return run_json(layout, [*HAWSER_SHIP, "status", "--config", layout.config(SHIP)])

    def _flow_on_shore(self) -> Any:
        return self._stage.hawser("status")["flows"][0]

    def _until(self, is_done: Callable[[], object]) -> float:
        """Gives the seconds that it took."""
        started = time.monotonic()
        while not is_done():
            self._free_bytes.append(shutil.disk_usage(self._stage.layout.folder).free)
            if time.monotonic() - started > _PATIENCE_SECONDS:
                raise HawserError(f"The backlog has not got on after {_PATIENCE_SECONDS} s.")
            time.sleep(5)
        return time.monotonic() - started

    @contextmanager
    def _phase(self, name: str, figures: list[Figure]) -> Iterator[None]:
        before, started = self._stage.cpu_seconds(), time.monotonic()
        with self._neighbour.during(name):
            yield
        after, seconds = self._stage.cpu_seconds(), time.monotonic() - started
        for part in _PARTS:
            process, used = self._fleet.process(part), after[part] - before[part]
            cpu = f"{used:.0f} CPU s, {used / seconds:.1%} of a core"
            sizes = f"peak {process.peak_memory_bytes() >> 20} MiB, disk {format_size(_disk_bytes(process.folder))}"
            figures.append(Figure(f"  {part}, {name}", f"{cpu}; {sizes}", "", "", True))

    def prepare(self) -> Iterator[Figure]:
        stage, random, figures = self._stage, Random(1), list[Figure]()
        for site in (SHIP, SHORE):
            stage.sql(site, "CREATE TABLE log (id INT PRIMARY KEY, text MEDIUMTEXT)")
        stage.sql(SHIP, "CREATE DATABASE stock; CREATE TABLE stock.log LIKE log")
        with connect_mysql(stage.layout, SHIP, "root") as connection, connection.cursor() as cursor:
            texts = [(at, log_text(random, _ROW_BYTES)) for at in range(_ROWS_A_TRANSACTION)]
            cursor.executemany("INSERT INTO stock.log VALUES (%s, %s)", texts)
        stage.publish(_RULES)
        stage.hawser("wait")
        for part in reversed(_PARTS):
            self._fleet.kill(part)
        with self._neighbour.during("alone"):
            time.sleep(_QUIET_SECONDS)
        for part in _PARTS:
            self._fleet.start(part)
        stage.hawser("wait")
        with self._phase("idle", figures):
            time.sleep(_QUIET_SECONDS)
        yield from figures

    def _write(self) -> Iterator[str]:
        count = _ROWS_A_TRANSACTION
        for first in range(0, self._rows, count):
            yield f"INSERT INTO log SELECT id + {first}, text FROM stock.log"
        for first in range(0, self._rows, count):
            yield (
                f"UPDATE stock.log new STRAIGHT_JOIN log old ON old.id = {first} + (new.id + {count // 2}) % {count}"
                " SET old.text = new.text"
            )

    def build(self) -> Iterator[Figure]:
        stage, figures, peaks = self._stage, list[Figure](), list[int]()
        self._fleet.link(SHIP, up=False)
        started = time.monotonic()

        def has_all() -> bool:
            peaks.append(self._fleet.process(CLIENT).peak_memory_bytes() >> 20)
            return bool(self._ship()["pending_events"] == 2 * self._rows)

        with self._phase("building", figures):
            for statement in self._write():
                stage.sql(SHIP, statement)
                peaks.append(self._fleet.process(CLIENT).peak_memory_bytes() >> 20)
            self._until(has_all)
        yield Figure(f"Building {2 * self._rows:,} changes", f"{time.monotonic() - started:.0f} s", "", "", True)
        yield from figures
        early, last = peaks[len(peaks) // 10], peaks[-1]
        yield Figure(
            "The client's peak memory", f"{last} MiB", f"after a tenth: {early} MiB", "flat", last < 1.1 * early
        )
        stage.sql(SHIP, "PURGE BINARY LOGS BEFORE NOW()")
        time.sleep(10)
        status, text_bytes = self._ship(), self._rows * _ROW_BYTES
        yield _estimate("Status: pending", status["pending_bytes"], 2 * text_bytes)
        yield _estimate("Status: in Kafka", status["queue_bytes"] - status["pending_bytes"], _IMAGES * text_bytes)

    def send(self) -> Iterator[Figure]:
        fleet, figures = self._fleet, list[Figure]()
        fleet.link(SHIP, up=True, rate=LINK_RATE, rtt=RTT_SECONDS)
        self._until(lambda: self._ship()["link_error"] is None)
        started, sent = time.time(), fleet.link(SHIP).bytes_up
        time.sleep(_SLOW_SECONDS)
        flow, now, sent_now = self._flow_on_shore(), time.time(), fleet.link(SHIP).bytes_up
        rate = (sent_now - sent) / (now - started)
        if not flow["eta"]:
            raise HawserError(f"There is no ETA. {flow['eta_basis']}")
        fleet.link(SHIP, up=False)
        on_ship = self._until(lambda: self._ship()["flows"][0]["eta"] is None)
        on_shore = on_ship + self._until(lambda: self._flow_on_shore()["eta"] is None)
        told = f"after {on_ship:.0f} s on the ship, {on_shore:.0f} s on the shore"
        yield Figure("The link drops: the ETA is null", told, "", "", True)

        fleet.link(SHIP, up=True, rate=None, rtt=0)
        with self._phase("draining", figures):
            seconds = self._until(lambda: not self._ship()["pending_events"])
        left = fleet.link(SHIP).bytes_up - sent_now
        yield Figure("Draining the rest, unlimited", f"{seconds:.0f} s", "", "", True)
        yield from figures
        yield self._stage.client_memory("in all of this")
        yield _estimate("Status: left to send, compressed", flow["compressed_bytes"], left)
        early, late = (datetime.fromisoformat(each).timestamp() - now for each in flow["eta"])
        yield Figure(
            f"The ETA after {_SLOW_SECONDS} s on 128 KiB/s",
            f"{format_duration(early)} to {format_duration(late)}",
            f"what was left, at the observed {format_size(rate)}/s: {format_duration(left / rate)}",
            "it holds",
            early <= left / rate <= late,
        )

    def reconcile(self) -> Iterator[Figure]:
        stage = self._stage
        _, end = stage.queue_bounds()
        stage.hawser("wait")
        stage.require_equal(SHORE, "log")
        self._until(lambda: self._ship()["capture"]["consumer_offset"] >= end)
        ship, flow = self._ship(), self._flow_on_shore()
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
        yield Figure("Another Kafka broker's P95", p95s, "", "", True)


def outage(fleet: Sandbox, gib: float) -> Iterator[Figure]:
    """In a sandbox of its own."""
    neighbour = Neighbour(fleet)
    try:
        fleet.up()
        neighbour.start()
        run = _Outage(Stage(fleet), neighbour, gib)
        for step in (run.prepare, run.build, run.send, run.reconcile):
            yield from step()
    finally:
        neighbour.stop()
        fleet.down(wipe=True)
