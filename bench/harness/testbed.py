"""The testbed that benchmarks act on, and the figures that they report."""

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
from hawser.sandbox.install import connect_mysql, run_json
from hawser.sandbox.layout import SHORE, Layout
from hawser.sandbox.process import child_environment
from hawser.sandbox.sandbox import Sandbox
from hawser.sandbox.servers import HAWSER
from hawser.sandbox.toolchain import fetch_mysql
from hawser.site.capture import kafka

SHIP = "ship-1"
CLIENT = f"{SHIP}/client"


class Figure(NamedTuple):
    """One measured result, beside its peer and its target."""

    name: str
    hawser: str
    """What was measured for Hawser, in words."""
    peer: str = ""
    target: str = ""
    met: bool = True
    """False only if there is a target and it was missed."""
    share: float | None = None
    """Hawser's cost as a share of the peer's, for the chart."""


def cpu_seconds(pid: int) -> float:
    """Returns the CPU time that a process and its children have used."""
    process = psutil.Process(pid)
    total = 0.0
    for member in (process, *process.children()):
        with suppress(psutil.NoSuchProcess):
            total += sum(member.cpu_times()[:4])
    return total


async def queue_bounds(layout: Layout, site: str) -> tuple[int, int]:
    """Returns the first offset and the end offset of a site's Kafka topic."""
    async with kafka.open_queue(f"127.0.0.1:{layout.port(f'{site}/kafka')}") as queue:
        return await queue.bounds()


def source_and_target(workload: Workload) -> tuple[str, str]:
    """Returns the sites that are the workload's source and its target."""
    return (SHIP, SHORE) if workload.direction == "up" else (SHORE, SHIP)


class Testbed:
    """A running sandbox with one ship, and the operations that benchmarks perform on it."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.layout = sandbox.layout

    @cached_property
    def workload(self) -> Workload:
        """The workload that goes up. The first use creates its table and syncs its first rows."""
        return self.sync(Workload())

    @cached_property
    def workload_down(self) -> Workload:
        return self.sync(Workload("task", "down"))

    def sync(self, workload: Workload) -> Workload:
        """Creates the workload's table on both ends, publishes its rule, and syncs its first rows."""
        self.sandbox.link(SHIP, rate=None, rtt=0)
        for site in (SHIP, SHORE):
            self.sql(site, workload.ddl)
        self.publish(workload.rules([row[0] for row in self.sql(SHIP, f"SHOW COLUMNS FROM {workload.table}")]))
        self.hawser("wait")
        self.write((workload.insert() for _ in range(30_000)), source_and_target(workload)[0])
        self.hawser("wait")
        return workload

    def hawser(self, *arguments: str) -> Any:
        """Runs a `hawser` command, and returns its JSON output."""
        return run_json(self.layout, [*HAWSER, *arguments])

    def publish(self, rules: str) -> None:
        (self.layout.folder / "rules.yaml").write_text(rules)
        self.hawser("rules", "apply", str(self.layout.folder / "rules.yaml"), "--publish", "--wait")

    def sql(self, site: str, sql: str) -> list[tuple[Any, ...]]:
        """Runs statements on a site as root, and returns the rows of the last one."""
        with connect_mysql(self.layout, site, "root") as connection, connection.cursor() as cursor:
            cursor.execute(sql)
            rows = list(cursor.fetchall())
            while cursor.nextset():
                rows = list(cursor.fetchall())
            return rows

    def write(self, statements: Iterable[str], site: str = SHIP) -> None:
        """Runs each statement as a transaction. This is not measured, so the source skips its flushes meanwhile."""
        self.sql(site, "SET GLOBAL sync_binlog = 0, GLOBAL innodb_flush_log_at_trx_commit = 2")
        remaining = iter(statements)
        while batch := list(islice(remaining, 2000)):
            self.sql(site, ";".join(batch))
        self.sql(site, "SET GLOBAL sync_binlog = DEFAULT, GLOBAL innodb_flush_log_at_trx_commit = DEFAULT")

    def await_last_row(self, site: str, workload: Workload) -> None:
        deadline = time.monotonic() + 1200
        with connect_mysql(self.layout, site) as connection, connection.cursor() as cursor:
            while not cursor.execute(f"SELECT 1 FROM {workload.table} WHERE id = %s", [workload.keys[-1]]):
                if time.monotonic() > deadline:
                    raise HawserError(f"The last row never reached {site}.")
                time.sleep(0.05)

    def _start_mysql_client(self, name: str, site: str, *arguments: str, **pipes: Any) -> "subprocess.Popen[bytes]":
        address = ["-uroot", "-h127.0.0.1", f"-P{self.layout.port(f'{site}/mysql')}"]
        command = [str(fetch_mysql(self.layout.mysql_series(site)) / name), "--no-defaults", *address, *arguments]
        return subprocess.Popen(
            command, env=child_environment({"MYSQL_PWD": self.layout.secret(f"{site}/root")}), **pipes
        )

    def dump(self, source: str, what: Sequence[str], target: str, database: str) -> None:
        """Pipes `mysqldump` on the source into `mysql` on the target."""
        with self._start_mysql_client(
            "mysqldump", source, "--single-transaction", *what, stdout=subprocess.PIPE
        ) as dump:
            if self._start_mysql_client("mysql", target, database, stdin=dump.stdout).wait() or dump.wait():
                raise HawserError("mysqldump or mysql failed.")

    def require_equal(self, site: str, table: str = "job") -> None:
        if self.sql(site, f"CHECKSUM TABLE {table}") != self.sql(SHIP, f"CHECKSUM TABLE {table}"):
            raise HawserError(f"The table on {site} differs from the ship's.")

    def client_memory(self, during: str) -> Figure:
        """Returns the figure for the ship client's peak memory so far."""
        peak = self.sandbox.process(CLIENT).peak_memory_bytes() / 2**20
        return Figure(f"Ship client's peak memory, {during}", f"{peak:.0f} MiB", "", "at most 100 MiB", peak <= 100)

    def queue_bounds(self) -> tuple[int, int]:
        """Returns the first offset and the end offset of the ship's Kafka topic."""
        return asyncio.run(queue_bounds(self.layout, SHIP))

    def link_bytes(self) -> int:
        link = self.sandbox.link(SHIP)
        return link.bytes_up + link.bytes_down

    def cpu_seconds(self) -> dict[str, float]:
        return {name: cpu_seconds(pid) for name, pid in self.sandbox.pids().items() if pid}
