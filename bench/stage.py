"""A sandbox with the workload's table in sync, for benchmarks to act on."""

import subprocess
import time
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from bench.workload import RULES, TABLE, Workload
from hawser.core.errors import HawserError
from sandbox.fleet import Fleet
from sandbox.install import connect_mysql, run_json
from sandbox.layout import SHORE
from sandbox.process import environment
from sandbox.servers import HAWSER

SHIP = "ship-1"
CLIENT = f"{SHIP}/client"


class Figure(NamedTuple):
    name: str
    hawser: str
    peer: str
    target: str
    met: bool


class Stage:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet, self.layout, self.workload = fleet, fleet.layout, Workload()
        for site in (SHIP, SHORE):
            self.sql(site, TABLE)
        self.publish(RULES)
        self.write(self.workload.insert() for _ in range(30_000))
        self.hawser("wait")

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

    def write(self, statements: Iterable[str]) -> None:
        """Each is a transaction. Making the backlog is not measured, so the ship skips its flushes meanwhile."""
        self.sql(SHIP, "SET GLOBAL sync_binlog = 0, GLOBAL innodb_flush_log_at_trx_commit = 2")
        remaining = iter(statements)
        while some := list(islice(remaining, 2000)):
            self.sql(SHIP, ";".join(some))
        self.sql(SHIP, "SET GLOBAL sync_binlog = DEFAULT, GLOBAL innodb_flush_log_at_trx_commit = DEFAULT")

    def await_row(self, site: str, key: str) -> None:
        deadline = time.monotonic() + 1200
        with connect_mysql(self.layout, site) as connection, connection.cursor() as cursor:
            while not cursor.execute("SELECT 1 FROM job WHERE id = %s", [key]):
                if time.monotonic() > deadline:
                    raise HawserError(f"The last row never reached {site}.")
                time.sleep(0.05)

    def _program(self, name: str, site: str, *arguments: str, **pipes: Any) -> "subprocess.Popen[bytes]":
        """One of MySQL's clients."""
        address = ["-uroot", "-h127.0.0.1", f"-P{self.layout.port(f'{site}/mysql')}"]
        command = [str(self.fleet.tools.mysql_bin / name), "--no-defaults", *address, *arguments]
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
        return Figure(f"Ship client's peak memory, {during}", f"{peak:.0f} MiB", "", "under 128 MiB", peak < 128)
