"""PostgreSQL as a business database: what Debezium's connector gives of the things that Hawser rests on."""

import asyncio
import signal
from collections import Counter
from dataclasses import replace
from itertools import count, groupby
from pathlib import Path
from typing import Any

import asyncpg
import orjson

from bench.stage import Figure
from hawser.core.base.errors import HawserError
from hawser.core.base.units import format_size
from hawser.sandbox.fleet import Sandbox
from hawser.sandbox.process import Launch
from hawser.sandbox.servers import Server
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
_LARGE = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 1000) n)"
_NOISE = "INSERT INTO other SELECT repeat('x', 1000) FROM generate_series(1, 100000)"
_KEPT = "SELECT pg_current_wal_lsn() - restart_lsn FROM pg_replication_slots"
_WRITES, _WRITES_A_TRANSACTION = 50_000, 100
_Record = dict[str, Any]


def _finding(question: str, answer: str, as_mysql: bool) -> Figure:
    return Figure(question, answer, "As with MySQL" if as_mysql else "Unlike MySQL", "", True)


class _Experiment:
    def __init__(self, fleet: Sandbox, database: "asyncpg.Connection[asyncpg.Record]") -> None:
        self._fleet, self._database, self._capture = fleet, database, fleet.process("shore/capture")
        self._kafka, self._offset, self._fences = f"127.0.0.1:{fleet.layout.port('shore/kafka')}", 0, count(1)

    def start(self) -> None:
        layout, tools, folder = self._fleet.layout, self._fleet.tools, self._capture.folder
        jars = fetch_jars((CDC / "pom.xml").read_bytes().replace(b"connector-mysql", b"connector-postgres"))
        folder.mkdir(exist_ok=True)
        worker = (CDC / "connect.properties").read_text().replace("$listen_host", "127.0.0.1")
        for name, process in (("$kafka_port", "shore/kafka"), ("$connect_port", "shore/capture")):
            worker = worker.replace(name, str(layout.port(process)))
        (folder / "worker").write_text(worker)
        (folder / "connector").write_text(f"{_CONNECTOR}database.port={layout.port('shore/postgres')}")
        java = [str(tools.java), f"@{CDC / 'jvm.options'}", "-Xmx1g", "-cp", f"{jars}/*"]
        self._capture.start(
            Launch(
                [*java, "org.apache.kafka.connect.cli.ConnectStandalone", "worker", "connector"], "Processing messages"
            )
        )

    async def captured(self, *statements: str) -> list[_Record]:
        """All that the capture gives up to a marker behind these."""
        fence, records = next(self._fences), list[_Record]()
        for sql in (*statements, f"UPDATE marker SET n = {fence} WHERE id = 0"):
            await self._database.execute(sql)
        async with asyncio.timeout(180):
            while not await kafka.topic_settings(self._kafka):  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            async with kafka.open_queue(self._kafka) as queue:
                while True:
                    for record in await queue.read(self._offset, 1):
                        self._offset, value = record.offset + 1, orjson.loads(record.value)
                        if value.get("after") == {"id": 0, "n": fence}:
                            return records
                        records.append(value)

    async def rows(self, *statements: str) -> list[_Record]:
        return [each for each in await self.captured(*statements) if "op" in each]

    async def images(self) -> list[Figure]:
        found = []
        for table, identity in (("plain", "the default replica identity"), ("whole", "REPLICA IDENTITY FULL")):
            steps = f"INSERT INTO {table} VALUES (1, 1, {_LARGE})", f"UPDATE {table} SET n = 2", f"DELETE FROM {table}"
            insert, update, delete = await self.rows(*steps)
            has = {
                "a delete has its row": delete["before"] == insert["after"] | {"n": 2},
                "an update has the row before": update["before"] == insert["after"],
                "an update has its unchanged large field": update["after"]["note"] == insert["after"]["note"],
            }
            found += [_finding(f"With {identity}, {what}", "yes" if it else "no", it) for what, it in has.items()]
        seen = await self.captured("ALTER TABLE whole ADD COLUMN more int", "ALTER TABLE whole DROP COLUMN more")
        told = any("status" not in each for each in seen)
        return [*found, _finding("DDL is in the stream", "yes" if told else "no", told)]

    async def transactions(self, dsn: str) -> list[Figure]:
        """One begins first, with a marker, and commits last."""
        other = await asyncpg.connect(dsn)
        await other.execute("BEGIN; UPDATE marker SET n = 1 WHERE id = 1; INSERT INTO whole VALUES (10)")
        await self._database.execute("INSERT INTO whole VALUES (20), (21)")
        await other.execute("INSERT INTO whole VALUES (11); COMMIT; BEGIN; INSERT INTO whole VALUES (30); ROLLBACK")
        await other.close()
        records = await self.captured()
        rows, story = [it for it in records if "op" in it], [it.get("status") or it["after"]["id"] for it in records]
        ordered = story[story.index(20) - 1 : -1] == ["BEGIN", 20, 21, "END", "BEGIN", 1, 10, 11, "END"]
        groups = [[it["after"]["id"] for it in group] for _, group in groupby(rows, lambda it: it["source"]["txId"])]
        marked, positions = [1, 10, 11] in groups, [it["source"]["lsn"] for it in rows]
        rises = positions == sorted(positions)
        return [
            _finding("Transactions come whole, in commit order", "yes" if ordered else f"no: {story}", ordered),
            _finding("A marker leads its transaction's rows", "yes" if marked else f"no: {groups}", marked),
            _finding("A row's position only rises", "yes" if rises else "no", rises),
        ]

    async def restart(self) -> list[Figure]:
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
        rows = [it for it in await self.rows() if it["source"]["table"] == "whole"]
        times = Counter(it["after"]["id"] for it in rows)
        named = len({(it["after"]["id"], it["source"]["lsn"]) for it in rows}) == len(times)
        lost, repeated = _WRITES - len(times), len(rows) - len(times)
        return [
            _finding(f"Killed in {_WRITES:,} inserts", f"{lost:,} lost, {repeated:,} repeated", not lost),
            _finding("A repeat has the same position", "yes" if named else "no", named),
        ]

    async def _kept_bytes(self) -> str:
        return format_size(int(await self._database.fetchval(_KEPT)))

    async def slot(self) -> list[Figure]:
        self._capture.stop(signal.SIGKILL)
        await self._database.execute(f"{_NOISE}; CHECKPOINT")
        found = [
            _finding("WAL kept for a stopped capture, after 95 MiB of other rows", await self._kept_bytes(), False)
        ]
        self.start()
        for _ in range(6):
            await self.captured("CHECKPOINT")
            await asyncio.sleep(3)
        found.append(_finding("The same, once it runs and markers flow", await self._kept_bytes(), True))
        self._capture.stop(signal.SIGKILL)
        for sql in (
            "ALTER SYSTEM SET max_slot_wal_keep_size = '32MB'",
            "SELECT pg_reload_conf()",
            _NOISE,
            "CHECKPOINT",
        ):
            await self._database.execute(sql)
        state = await self._database.fetchval("SELECT wal_status FROM pg_replication_slots")
        return [*found, _finding("The slot, past max_slot_wal_keep_size", state, state == "lost")]


async def _try_all(fleet: Sandbox) -> list[Figure]:
    database = await asyncpg.connect(dsn := fleet.layout.postgres_dsn("postgres", "postgres"))
    try:
        await database.execute(_SCHEMA)
        (it := _Experiment(fleet, database)).start()
        return [*await it.images(), *await it.transactions(dsn), *await it.restart(), *await it.slot()]
    except TimeoutError:
        raise HawserError(
            f"The capture fell silent: {fleet.process('shore/capture').log.read_text()[-3000:]}"
        ) from None
    finally:
        await database.close()


def postgres(folder: Path) -> list[Figure]:
    fleet = Sandbox(folder)
    fleet.layout.grow(1)
    try:
        launch = Server(fleet.layout, fleet.tools, server := fleet.process("shore/postgres")).launch()
        server.start(replace(launch, command=[*launch.command, "--wal_level=logical"]))
        fleet.start("shore/kafka")
        return asyncio.run(_try_all(fleet))
    finally:
        fleet.down(wipe=True)
