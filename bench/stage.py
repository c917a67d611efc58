"""A sandbox with the workload's table in sync, for benchmarks to act on."""

import asyncio
import subprocess
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import psutil

from bench.harness.workload import Workload
from hawser.core.base.errors import HawserError
from hawser.sandbox.fleet import Sandbox
from hawser.sandbox.install import connect_mysql, run_json
from hawser.sandbox.layout import SHORE, Layout
from hawser.sandbox.process import environment
from hawser.sandbox.servers import HAWSER
from hawser.sandbox.toolchain import fetch_mysql
from hawser.site.capture import kafka

SHIP = "ship-1"
CLIENT = f"{SHIP}/client"


class Figure(NamedTuple):
    name: str
    hawser: str
    peer: str
    target: str
    met: bool
    share: float | None = None
    """Of the peer's cost, for the chart."""


def cpu_seconds(pid: int) -> float:
    process, total = psutil.Process(pid), 0.0
    for each in (process, *process.children()):
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


async def queue_bounds(layout: Layout, site: str) -> tuple[int, int]:
    async with kafka.open_queue(f"127.0.0.1:{layout.port(f'{site}/kafka')}") as queue:
        return await queue.bounds()


def ends(workload: Workload) -> tuple[str, str]:
    """Its source and its target."""
    return (SHIP, SHORE) if workload.direction == "up" else (SHORE, SHIP)


class Stage:
    def __init__(self, fleet: Sandbox) -> None:
        self.fleet, self.layout = fleet, fleet.layout

    @cached_property
    def workload(self) -> Workload:
        return self.sync(Workload())

    @cached_property
    def workload_down(self) -> Workload:
        return self.sync(Workload("task", "down"))

    def sync(self, workload: Workload) -> Workload:
        """With its first rows."""
        self.fleet.link(SHIP, rate=None, rtt=0)
        for site in (SHIP, SHORE):
            self.sql(site, workload.ddl)
        self.publish(workload.rules([row[0] for row in self.sql(SHIP, f"SHOW COLUMNS FROM {workload.table}")]))
        self.hawser("wait")
        self.write((workload.insert() for _ in range(30_000)), ends(workload)[0])
        self.hawser("wait")
        return workload

    def hawser(self, *arguments: str) -> Any:
        return run_json(self.layout, [*HAWSER, *arguments])

    def publish(self, rules: str) -> None:
        (self.layout.folder / "rules.yaml").write_text(rules)
        self.hawser("rules", "apply", str(self.layout.folder / "rules.yaml"), "--publish", "--wait")

    def sql(self, site: str, sql: str) -> list[tuple[Any, ...]]:
        with connect_mysql(self.layout, site, "root") as connection, connection.cursor() as cursor:
            cursor.execute(sql)
            rows = list(cursor.fetchall())
            while cursor.nextset():
                rows = list(cursor.fetchall())
            return rows

    def write(self, statements: Iterable[str], site: str = SHIP) -> None:
        """Each is a transaction. Making the backlog is not measured, so the source skips its flushes meanwhile."""
        self.sql(site, "SET GLOBAL sync_binlog = 0, GLOBAL innodb_flush_log_at_trx_commit = 2")
        remaining = iter(statements)
        while some := list(islice(remaining, 2000)):
            self.sql(site, ";".join(some))
        self.sql(site, "SET GLOBAL sync_binlog = DEFAULT, GLOBAL innodb_flush_log_at_trx_commit = DEFAULT")

    def await_last_row(self, site: str, workload: Workload) -> None:
        deadline = time.monotonic() + 1200
        with connect_mysql(self.layout, site) as connection, connection.cursor() as cursor:
            while not cursor.execute(f"SELECT 1 FROM {workload.table} WHERE id = %s", [workload.keys[-1]]):
                if time.monotonic() > deadline:
                    raise HawserError(f"The last row never reached {site}.")
                time.sleep(0.05)

    def _program(self, name: str, site: str, *arguments: str, **pipes: Any) -> "subprocess.Popen[bytes]":
        """One of MySQL's clients."""
        address = ["-uroot", "-h127.0.0.1", f"-P{self.layout.port(f'{site}/mysql')}"]
        command = [str(fetch_mysql(self.fleet.layout.mysql_series(site)) / name), "--no-defaults", *address, *arguments]
        return subprocess.Popen(command, env=environment({"MYSQL_PWD": self.layout.secret(f"{site}/root")}), **pipes)

    def dump(self, source: str, what: Sequence[str], target: str, database: str) -> None:
        """mysqldump | mysql"""
        with self._program("mysqldump", source, "--single-transaction", *what, stdout=subprocess.PIPE) as dump:
            if self._program("mysql", target, database, stdin=dump.stdout).wait() or dump.wait():
                raise HawserError("mysqldump or mysql failed.")

    def require_equal(self, site: str, table: str = "job") -> None:
        if self.sql(site, f"CHECKSUM TABLE {table}") != self.sql(SHIP, f"CHECKSUM TABLE {table}"):
            raise HawserError(f"The table on {site} differs from the ship's.")

    def client_memory(self, during: str) -> Figure:
        peak = self.fleet.process(CLIENT).peak_memory_bytes() / 2**20
        return Figure(f"Ship client's peak memory, {during}", f"{peak:.0f} MiB", "", "at most 100 MiB", peak <= 100)

    def queue_bounds(self) -> tuple[int, int]:
        """Of the ship's Kafka."""
        return asyncio.run(queue_bounds(self.layout, SHIP))

    def link_bytes(self) -> int:
        link = self.fleet.link(SHIP)
        return link.bytes_up + link.bytes_down

    def cpu_seconds(self) -> dict[str, float]:
        return {name: cpu_seconds(pid) for name, pid in self.fleet.pids().items() if pid}
