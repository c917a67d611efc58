"""Tries PostgreSQL as a business database: which of Hawser's needs does Debezium's PostgreSQL connector meet?"""

import asyncio
import signal
from collections import Counter
from dataclasses import replace
from itertools import count, groupby
from pathlib import Path
from typing import Any

import asyncpg
import orjson

from bench.harness.testbed import Figure
from hawser.core.base.errors import HawserError
from hawser.core.base.units import format_size
from hawser.sandbox.process import LaunchSpec
from hawser.sandbox.sandbox import Sandbox
from hawser.sandbox.servers import ServerRecipe
from hawser.sandbox.toolchain import CDC, fetch_jars
from hawser.site.capture import kafka

_SCHEMA = """
CREATE TABLE plain (id int PRIMARY KEY, n int, note text);
CREATE TABLE whole (id int PRIMARY KEY, n int, note text);
CREATE TABLE marker (id int PRIMARY KEY, n int);
CREATE TABLE other (noise text);
ALTER TABLE whole REPLICA IDENTITY FULL;
INSERT INTO marker VALUES (0, 0), (1, 0);
CREATE ROLE capture LOGIN REPLICATION PASSWORD 'capture';
GRANT SELECT ON plain, whole, marker TO capture;
CREATE PUBLICATION dbz_publication FOR TABLE plain, whole, marker;
"""
_CONNECTOR = """
name=postgres
connector.class=io.debezium.connector.postgresql.PostgresConnector
database.hostname=127.0.0.1
database.user=capture
database.password=capture
database.dbname=postgres
topic.prefix=hawser
plugin.name=pgoutput
publication.autocreate.mode=disabled
snapshot.mode=no_data
provide.transaction.metadata=true
tombstones.on.delete=false
poll.interval.ms=100
status.update.interval.ms=1000
transforms=route
transforms.route.type=org.apache.kafka.connect.transforms.RegexRouter
transforms.route.regex=.*
transforms.route.replacement=hawser-changes
"""
_LARGE_VALUE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 1000) n)"
_NOISE = "INSERT INTO other SELECT repeat('x', 1000) FROM generate_series(1, 100000)"
_WAL_KEPT = "SELECT pg_current_wal_lsn() - restart_lsn FROM pg_replication_slots"
_WRITES, _WRITES_A_TRANSACTION = 50_000, 100
_Record = dict[str, Any]


def _finding(question: str, answer: str, as_mysql: bool) -> Figure:
    """Returns a figure that answers a question, and says whether MySQL behaves the same."""
    return Figure(question, answer, "As with MySQL" if as_mysql else "Unlike MySQL")


def _yes_or_no(question: str, holds: bool, otherwise: str = "no") -> Figure:
    """Returns a finding about a property that MySQL has."""
    return _finding(question, "yes" if holds else otherwise, holds)


class _Experiment:
    """Runs Debezium on PostgreSQL. Each `check_` method tries one property, and returns its findings."""

    def __init__(self, sandbox: Sandbox, database: "asyncpg.Connection[asyncpg.Record]") -> None:
        self._sandbox = sandbox
        self._database = database
        self._capture = sandbox.process("shore/capture")
        self._kafka = f"127.0.0.1:{sandbox.layout.port('shore/kafka')}"
        self._offset = 0
        self._fences = count(1)

    def start(self) -> None:
        """Starts the capture, with Debezium's PostgreSQL connector."""
        layout, tools, folder = self._sandbox.layout, self._sandbox.tools, self._capture.folder
        jars = fetch_jars((CDC / "pom.xml").read_bytes().replace(b"connector-mysql", b"connector-postgres"))
        folder.mkdir(exist_ok=True)
        worker = (CDC / "connect.properties").read_text().replace("$listen_host", "127.0.0.1")
        for name, process in (("$kafka_port", "shore/kafka"), ("$connect_port", "shore/capture")):
            worker = worker.replace(name, str(layout.port(process)))
        (folder / "worker").write_text(worker)
        (folder / "connector").write_text(f"{_CONNECTOR}database.port={layout.port('shore/postgres')}")
        java = [str(tools.java), f"@{CDC / 'jvm.options'}", "-Xmx1g", "-cp", f"{jars}/*"]
        self._capture.start(
            LaunchSpec(
                [*java, "org.apache.kafka.connect.cli.ConnectStandalone", "worker", "connector"], "Processing messages"
            )
        )

    async def captured(self, *statements: str) -> list[_Record]:
        """Runs the statements and writes a marker, and returns all the records that are captured before that marker."""
        fence = next(self._fences)
        records: list[_Record] = []
        for sql in (*statements, f"UPDATE marker SET n = {fence} WHERE id = 0"):
            await self._database.execute(sql)
        async with asyncio.timeout(180):
            while not await kafka.topic_settings(self._kafka):  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            async with kafka.open_queue(self._kafka) as queue:
                while True:
                    for record in await queue.read(self._offset, 1):
                        self._offset = record.offset + 1
                        value = orjson.loads(record.value)
                        if value.get("after") == {"id": 0, "n": fence}:
                            return records
                        records.append(value)

    async def rows(self, *statements: str) -> list[_Record]:
        """Like `captured`, but returns only the records of rows."""
        return [record for record in await self.captured(*statements) if "op" in record]

    async def check_row_images(self) -> list[Figure]:
        findings = []
        for table, identity in (("plain", "the default replica identity"), ("whole", "REPLICA IDENTITY FULL")):
            steps = (
                f"INSERT INTO {table} VALUES (1, 1, {_LARGE_VALUE})",
                f"UPDATE {table} SET n = 2",
                f"DELETE FROM {table}",
            )
            insert, update, delete = await self.rows(*steps)
            properties = {
                "a delete has its row": delete["before"] == insert["after"] | {"n": 2},
                "an update has the row before": update["before"] == insert["after"],
                "an update has its unchanged large field": update["after"]["note"] == insert["after"]["note"],
            }
            findings += [_yes_or_no(f"With {identity}, {what}", holds) for what, holds in properties.items()]
        seen = await self.captured("ALTER TABLE whole ADD COLUMN more int", "ALTER TABLE whole DROP COLUMN more")
        has_ddl = any("status" not in record for record in seen)
        return [*findings, _yes_or_no("DDL is in the stream", has_ddl)]

    async def check_transactions(self, dsn: str) -> list[Figure]:
        """Checks the order of two transactions. The one that begins first, with a marker, commits last."""
        other = await asyncpg.connect(dsn)
        await other.execute("BEGIN; UPDATE marker SET n = 1 WHERE id = 1; INSERT INTO whole VALUES (10)")
        await self._database.execute("INSERT INTO whole VALUES (20), (21)")
        await other.execute("INSERT INTO whole VALUES (11); COMMIT; BEGIN; INSERT INTO whole VALUES (30); ROLLBACK")
        await other.close()
        records = await self.captured()
        rows = [record for record in records if "op" in record]
        events = [record.get("status") or record["after"]["id"] for record in records]
        ordered = events[events.index(20) - 1 : -1] == ["BEGIN", 20, 21, "END", "BEGIN", 1, 10, 11, "END"]
        by_transaction = groupby(rows, lambda row: row["source"]["txId"])
        groups = [[row["after"]["id"] for row in group] for _, group in by_transaction]
        positions = [row["source"]["lsn"] for row in rows]
        return [
            _yes_or_no("Transactions come whole, in commit order", ordered, f"no: {events}"),
            _yes_or_no("A marker leads its transaction's rows", [1, 10, 11] in groups, f"no: {groups}"),
            _yes_or_no("A row's position only rises", positions == sorted(positions)),
        ]

    async def check_restart(self) -> list[Figure]:
        """Kills the capture in the middle of many inserts, and counts the rows that are lost or repeated."""
        first = 1000
        for start in range(first, first + _WRITES, _WRITES_A_TRANSACTION):
            await self._database.execute(
                f"INSERT INTO whole SELECT generate_series({start}, {start + _WRITES_A_TRANSACTION - 1})"
            )
            if start == first + _WRITES // 2:
                async with kafka.open_queue(self._kafka) as queue:
                    while (await queue.bounds())[1] < self._offset + _WRITES // 10:  # noqa: ASYNC110
                        await asyncio.sleep(0.02)
                self._capture.stop(signal.SIGKILL)
        self.start()
        rows = [row for row in await self.rows() if row["source"]["table"] == "whole"]
        times_seen = Counter(row["after"]["id"] for row in rows)
        same_position = len({(row["after"]["id"], row["source"]["lsn"]) for row in rows}) == len(times_seen)
        lost, repeated = _WRITES - len(times_seen), len(rows) - len(times_seen)
        return [
            _finding(f"Killed in {_WRITES:,} inserts", f"{lost:,} lost, {repeated:,} repeated", not lost),
            _yes_or_no("A repeat has the same position", same_position),
        ]

    async def _wal_kept(self) -> str:
        return format_size(int(await self._database.fetchval(_WAL_KEPT)))

    async def check_slot(self) -> list[Figure]:
        """Checks how much WAL the replication slot keeps, and what happens when the slot passes its limit."""
        self._capture.stop(signal.SIGKILL)
        await self._database.execute(f"{_NOISE}; CHECKPOINT")
        findings = [
            _finding("WAL kept for a stopped capture, after 95 MiB of other rows", await self._wal_kept(), False)
        ]
        self.start()
        for _ in range(6):
            await self.captured("CHECKPOINT")
            await asyncio.sleep(3)
        findings.append(_finding("The same, once it runs and markers flow", await self._wal_kept(), True))
        self._capture.stop(signal.SIGKILL)
        for sql in (
            "ALTER SYSTEM SET max_slot_wal_keep_size = '32MB'",
            "SELECT pg_reload_conf()",
            _NOISE,
            "CHECKPOINT",
        ):
            await self._database.execute(sql)
        state = await self._database.fetchval("SELECT wal_status FROM pg_replication_slots")
        return [*findings, _finding("The slot, past max_slot_wal_keep_size", state, state == "lost")]


async def _try_all(sandbox: Sandbox) -> list[Figure]:
    dsn = sandbox.layout.postgres_dsn("postgres", "postgres")
    database = await asyncpg.connect(dsn)
    try:
        await database.execute(_SCHEMA)
        experiment = _Experiment(sandbox, database)
        experiment.start()
        return [
            *await experiment.check_row_images(),
            *await experiment.check_transactions(dsn),
            *await experiment.check_restart(),
            *await experiment.check_slot(),
        ]
    except TimeoutError:
        raise HawserError(
            f"The capture fell silent: {sandbox.process('shore/capture').log.read_text()[-3000:]}"
        ) from None
    finally:
        await database.close()


def postgres(folder: Path) -> list[Figure]:
    sandbox = Sandbox(folder)
    sandbox.layout.ensure_ships(1)
    try:
        server = sandbox.process("shore/postgres")
        launch = ServerRecipe(sandbox.layout, sandbox.tools, server).prepare_launch()
        server.start(replace(launch, command=[*launch.command, "--wal_level=logical"]))
        sandbox.start("shore/kafka")
        return asyncio.run(_try_all(sandbox))
    finally:
        sandbox.down(wipe=True)
