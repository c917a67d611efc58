"""The model of a site's binlog, of the capture that lags behind it and repeats records, and of its Kafka queue."""

import asyncio
from base64 import b64encode
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import orjson

from hawser.core.base.errors import HawserError
from hawser.site.capture.kafka import CaptureQueue, QueueGapError
from tests.chaos.simulation.world import current_process

_TABLE_MAP_TYPES = {
    "int": {"type": "LONG", "size": 0},
    "bigint": {"type": "LONGLONG", "size": 0},
    "datetime": {"type": "DATETIME_V2", "size": 0},
    "varbinary": {"type": "VARCHAR", "size": 2000, "collation": 63},
}


class QueueRecord(NamedTuple):
    """A Kafka record, with the fields that Hawser reads."""

    offset: int
    value: bytes
    headers: tuple = ()


class Capture:
    """One site's binlog, capture and queue. It replaces both Hawser's `CaptureQueue` and Kafka Connect."""

    def __init__(self, world):
        self._world, self._binlog, self._read_position, self._logged = world, [], 0, asyncio.Event()
        self._records, self._first_offset, self._arrived = [], 0, asyncio.Event()
        self._lag_seconds, self._stalled_until = world.random.choice([0.01, 0.1, 0.5]), 0
        self.business_positions, self._mapped_tables = set(), set()
        self._transaction_starts, self._purged_before, self._is_stopped = set(), 0, False
        self._reopening = None
        """How the capture will reopen the binlog: "again" at a given position, "fresh" at its end, or None."""

    def _next_position(self):
        return {"file": "binlog.1", "pos": len(self._binlog) + 1, "row": 0, "index": len(self._binlog)}

    def log_ddl(self, ddl):
        statement = self._next_position() | {"gtid": None, "db": "fleet", "sql": ddl, "sql_mode": 0}
        self._binlog.append(orjson.dumps({"statement": statement}))
        self._mapped_tables.clear()
        self._logged.set()

    def _log_table_map(self, table):
        columns = [
            _TABLE_MAP_TYPES[kind] | {"nullable": name not in table.key, "unsigned": False}
            for name, kind in table.schema.columns.items()
        ]
        names = list(table.schema.columns)
        key = [names.index("id")] if table.schema.has_primary_key else []
        described = {"db": "fleet", "table": table.name.split(".")[1], "names": names, "key": key}
        self._binlog.append(orjson.dumps({"table_map": self._next_position() | described | {"columns": columns}}))
        self._mapped_tables.add(table.name)

    def log(self, at, operations):
        """Appends a committed transaction to the binlog. As in MySQL, the writes of a cascade are left out."""
        transaction = str(len(self._binlog))
        self._transaction_starts.add(len(self._binlog))
        for written, _, before, after, _, unchecked in (each for each in operations if not each.cascaded):
            database, table = written.name.split(".")
            if database == "fleet" and written.name not in self._mapped_tables:
                self._log_table_map(written)
            event = {"op": "u", "transaction": {"id": transaction}, "before": before, "after": after}
            event["source"] = source = self._next_position() | {"db": database, "table": table, "ts_ms": int(at * 1000)}
            source["unchecked"] = unchecked
            self._binlog.append(orjson.dumps(event, default=lambda raw: f"\x01b{b64encode(raw).decode()}"))
            if database == "fleet":
                self.business_positions.add(f"000001:{source['pos']}:0")
        self._binlog.append(orjson.dumps({"status": "END", "id": transaction}))
        self._logged.set()

    def restart(self, seconds):
        """Stalls the capture for `seconds`, and rewinds it to an offset that it saved earlier, so records repeat."""
        self._stalled_until = self._world.now() + seconds
        self._read_position = max(self._purged_before, self._read_position - self._world.random.randrange(30))
        self._logged.set()

    def lose_binlog(self, seconds):
        """Causes a gap: the capture is down for `seconds`, and then finds the binlog purged up to that moment."""
        self._stalled_until, self._reopening = self._world.now() + seconds, "fresh"
        self._logged.set()

    async def call(self, method, path, body):
        """Answers a request as Kafka Connect's REST API does."""
        if path in ("stop", "resume"):
            self._is_stopped = path == "stop"
            self._logged.set()
        elif path == "offsets":
            position = body["offsets"][0]["offset"]["pos"] if body else -1
            is_available = position >= self._purged_before and self._reopening != "fresh"
            self._read_position, self._reopening = (
                (position, "again") if is_available else (self._read_position, "fresh")
            )
        state = {"connector": {"state": "STOPPED" if self._is_stopped else "RUNNING"}, "tasks": []}
        return {"database.include.list": "fleet", "topic.prefix": "hawser"} | state

    def _open(self):
        """Reopens the binlog, and puts the record that announces this into the queue."""
        if is_fresh := self._reopening == "fresh":
            self._read_position = self._purged_before = len(self._binlog)
            self._mapped_tables.clear()
        opened = {"file": "binlog.1", "server": 1, "created_ms": 1, "first": True, "fresh": is_fresh, "by_gtid": False}
        self._records.append(QueueRecord(len(self._records), orjson.dumps({"binlog": opened})))
        self._reopening = None

    async def run(self):
        """Copies the binlog to the queue, with a lag, and sometimes only in part."""
        while True:
            await self._logged.wait()
            await asyncio.sleep(
                self._world.random.uniform(0, self._lag_seconds if self._world.injects_faults else 0.01)
            )
            await asyncio.sleep(self._stalled_until - self._world.now())
            if self._is_stopped:
                self._logged.clear()
                continue
            if self._reopening:
                self._open()
            end = len(self._binlog)
            end = self._world.random.randint(self._read_position, end) if self._world.chance(0.2) else end
            for position in range(self._read_position, end):
                headers = [("hawser.restart", b"binlog.1\0%d\0" % position)] * (position in self._transaction_starts)
                self._records.append(QueueRecord(len(self._records), self._binlog[position], tuple(headers)))
            self._read_position = end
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
        await current_process.get().pause()
        return self._first_offset, self.end

    start = CaptureQueue.start

    async def read(self, offset, timeout_seconds):
        """Returns records from `offset`. While faults are injected, it may fail, or return only a few."""
        if offset == self.end:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await self._arrived.wait()
        await current_process.get().pause()
        if self._world.chance(0.01):
            raise HawserError("Kafka does not answer")
        if not self._first_offset <= offset <= self.end:
            raise QueueGapError(f"Kafka no longer holds offset {offset}, which has not been read.")
        return self._records[offset : offset + (self._world.random.randint(1, 5) if self._world.chance(0.1) else 999)]

    async def trim(self, before_offset):
        await current_process.get().pause()
        self._first_offset = max(self._first_offset, before_offset)
