"""A site's binlog, the capture that lags behind it and repeats itself, and the queue that it fills."""

import asyncio
from base64 import b64encode
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import orjson

from hawser.core.base.errors import HawserError
from hawser.site.capture.kafka import CaptureQueue, QueueGapError
from tests.chaos.simulation.world import current

_MAPPED = {
    "int": {"type": "LONG", "size": 0},
    "bigint": {"type": "LONGLONG", "size": 0},
    "datetime": {"type": "DATETIME_V2", "size": 0},
    "varbinary": {"type": "VARCHAR", "size": 2000, "collation": 63},
}


class Record(NamedTuple):
    offset: int
    value: bytes
    headers: tuple = ()


class Capture:
    def __init__(self, world):
        self._world, self._binlog, self._read, self._logged = world, [], 0, asyncio.Event()
        self._records, self._first, self._arrived = [], 0, asyncio.Event()
        self._lag_seconds, self._stalled_until = world.random.choice([0.01, 0.1, 0.5]), 0
        self.business_positions, self._mapped = set(), set()
        self._transaction_starts, self._purged, self._is_stopped, self._opens = set(), 0, False, None

    def _place(self):
        return {"file": "binlog.1", "pos": len(self._binlog) + 1, "row": 0, "index": len(self._binlog)}

    def log_ddl(self, ddl):
        statement = self._place() | {"gtid": None, "db": "fleet", "sql": ddl, "sql_mode": 0}
        self._binlog.append(orjson.dumps({"statement": statement}))
        self._mapped.clear()
        self._logged.set()

    def _log_map(self, table):
        columns = [
            _MAPPED[kind] | {"nullable": name != "id", "unsigned": False} for name, kind in table.schema.columns.items()
        ]
        names = list(table.schema.columns)
        described = {"db": "fleet", "table": table.name.split(".")[1], "names": names, "key": [names.index("id")]}
        self._binlog.append(orjson.dumps({"table_map": self._place() | described | {"columns": columns}}))
        self._mapped.add(table.name)

    def log(self, at, operations):
        transaction = str(len(self._binlog))
        self._transaction_starts.add(len(self._binlog))
        for written, _, before, after, _ in (each for each in operations if not each.cascaded):
            database, table = written.name.split(".")
            if database == "fleet" and written.name not in self._mapped:
                self._log_map(written)
            event = {"op": "u", "transaction": {"id": transaction}, "before": before, "after": after}
            event["source"] = source = self._place() | {"db": database, "table": table, "ts_ms": int(at * 1000)}
            self._binlog.append(orjson.dumps(event, default=lambda raw: f"\x01b{b64encode(raw).decode()}"))
            if database == "fleet":
                self.business_positions.add(f"000001:{source['pos']}:0")
        self._binlog.append(orjson.dumps({"status": "END", "id": transaction}))
        self._logged.set()

    def restart(self, seconds):
        """From an offset that it saved a while ago."""
        self._stalled_until = self._world.now() + seconds
        self._read = max(self._purged, self._read - self._world.random.randrange(30))
        self._logged.set()

    def lose_binlog(self, seconds):
        """It is down for so long, and then finds that all up to that moment has been purged."""
        self._stalled_until, self._opens = self._world.now() + seconds, "fresh"
        self._logged.set()

    async def call(self, method, path, body):
        """Answers as Kafka Connect does."""
        if path in ("stop", "resume"):
            self._is_stopped = path == "stop"
            self._logged.set()
        elif path == "offsets":
            place = body["offsets"][0]["offset"]["pos"] if body else -1
            is_there = place >= self._purged and self._opens != "fresh"
            self._read, self._opens = (place, "again") if is_there else (self._read, "fresh")
        state = {"connector": {"state": "STOPPED" if self._is_stopped else "RUNNING"}, "tasks": []}
        return {"database.include.list": "fleet", "topic.prefix": "hawser"} | state

    def _open(self):
        if is_fresh := self._opens == "fresh":
            self._read = self._purged = len(self._binlog)
            self._mapped.clear()
        opened = {"file": "binlog.1", "server": 1, "created_ms": 1, "first": True, "fresh": is_fresh, "by_gtid": False}
        self._records.append(Record(len(self._records), orjson.dumps({"binlog": opened})))
        self._opens = None

    async def run(self):
        while True:
            await self._logged.wait()
            await asyncio.sleep(self._world.random.uniform(0, self._lag_seconds if self._world.stormy else 0.01))
            await asyncio.sleep(self._stalled_until - self._world.now())
            if self._is_stopped:
                self._logged.clear()
                continue
            if self._opens:
                self._open()
            end = len(self._binlog)
            end = self._world.random.randint(self._read, end) if self._world.chance(0.2) else end
            for at in range(self._read, end):
                headers = [("hawser.restart", b"binlog.1\0%d\0" % at)] * (at in self._transaction_starts)
                self._records.append(Record(len(self._records), self._binlog[at], tuple(headers)))
            self._read = end
            self._arrived.set()
            self._arrived = asyncio.Event()
            if end == len(self._binlog):
                self._logged.clear()

    @asynccontextmanager
    async def open_queue(self):
        yield self

    @property
    def end(self):
        return len(self._records)

    async def bounds(self):
        await current.get().pause()
        return self._first, self.end

    start = CaptureQueue.start

    async def read(self, offset, timeout_seconds):
        if offset == self.end:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await self._arrived.wait()
        await current.get().pause()
        if self._world.chance(0.01):
            raise HawserError("Kafka does not answer")
        if not self._first <= offset <= self.end:
            raise QueueGapError(f"Kafka no longer holds offset {offset}, which has not been read.")
        return self._records[offset : offset + (self._world.random.randint(1, 5) if self._world.chance(0.1) else 999)]

    async def trim(self, before_offset):
        await current.get().pause()
        self._first = max(self._first, before_offset)
