"""Hawser's own stores. Much of the protocol is SQL, so they are the real engines, in memory and on the virtual clock.

Time stands still during a query, and a transaction runs alone. That is what makes a seed repeat.
"""

import asyncio
import re
import sqlite3
import time
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import asyncpg

from hawser.store.db import database
from hawser.store.db.database import Database, Session, StoreUnavailableError
from hawser.store.db.vault import Vault
from ship_agent.storage.state import ShipState
from tests.chaos.simulation.world import current

CLOCK_STEP_SECONDS = 0.2
"""PostgreSQL's clock may be this far behind."""
_CLOCK = """
CREATE FUNCTION public.{}() RETURNS timestamptz STABLE LANGUAGE sql
RETURN to_timestamp(current_setting('sim.now')::float8);
"""
_SETTINGS = {"search_path": "public, pg_catalog", "plan_cache_mode": "force_generic_plan", "jit": "off", "sim.now": "0"}


@cache
def _writes(sql):
    return bool(re.search(r"\b(INSERT|REPLACE|SAVEPOINT|(?<!FOR )(?<!KEY )UPDATE|DELETE)\b", sql))


class DiskError(sqlite3.OperationalError):
    pass


class ShipDisk:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:", isolation_level=None)
        self.state = self._state(self.connection)
        self.state._migrate(Path(), allowed=True)

    def _state(self, connection):
        state = ShipState.__new__(ShipState)
        state._db = connection
        return state

    def open(self):
        """For one life of the ship client. `state` is for looking from outside."""
        return self._state(_ShipConnection(self.connection))


class _ShipConnection:
    def __init__(self, connection):
        self._connection, self._process = connection, current.get()
        self.blobopen, self.executescript = connection.blobopen, connection.executescript
        self._process.on_death.append(connection.rollback)

    @property
    def in_transaction(self):
        return self._process.alive and self._connection.in_transaction

    def execute(self, sql, arguments=()):
        self._process.require_life()
        if sql != "COMMIT" and (self._connection.in_transaction or not _writes(sql)):
            return self._connection.execute(sql, arguments)
        self._process.world.around_commit("SQLite", "before", DiskError("disk I/O error"))
        cursor = self._connection.execute(sql, arguments)
        self._process.world.around_commit("SQLite", "after")
        return cursor


class Postgres:
    """One connection to an empty database, which each seed finds as the migrations left it."""

    def __init__(self, dsn, name):
        self._loop, self._clock = asyncio.new_event_loop(), 0
        keep_all = {"statement_cache_size": 10_000, "max_cached_statement_lifetime": 0}
        connecting = asyncpg.connect(dsn, database=name, server_settings=_SETTINGS, ssl=False, **keep_all)
        self.connection = self._loop.run_until_complete(connecting)
        self.connection._transport.pause_reading()
        self._socket = self.connection._transport._sock
        self._socket.setblocking(True)
        self.finish(database._prepare(self.connection))
        self.script(_CLOCK.format("now") + _CLOCK.format("clock_timestamp"))
        for migration in database._MIGRATIONS:
            # Other sessions decide when an ordinary table's dead rows are pruned, and so where its next rows lie.
            self.script(migration.read_text("utf-8").replace("CREATE TABLE", "CREATE TEMPORARY TABLE"))
        self.script("ALTER FUNCTION chain_audit SET search_path = public, pg_catalog")
        tables, sequences = (
            [name for (name,) in self.finish(self.connection.fetch(sql))]
            for sql in (
                "SELECT tablename FROM pg_tables WHERE schemaname LIKE 'pg_temp%'",
                "SELECT sequencename FROM pg_sequences",
            )
        )
        self._reset = [f"TRUNCATE {', '.join(tables)}", *(f"SELECT setval('{it}', 1, false)" for it in sequences)]
        self._reset += re.findall(r"(?m)^INSERT INTO .*(?=;)", "".join(it.read_text() for it in database._MIGRATIONS))

    def finish(self, coroutine):
        """Blocks until the server has answered, so that no loop turns meanwhile."""
        try:
            while True:
                answer = coroutine.send(None)
                while not answer.done():
                    received = self._socket.recv(1 << 16)
                    assert received, "PostgreSQL has gone"
                    self.connection._protocol.data_received(received)
        except StopIteration as end:
            return end.value

    def script(self, sql):
        self.finish(self.connection.execute(sql))

    def reset(self):
        self._loop.run_until_complete(asyncio.sleep(0))
        self._clock = 0
        self.script(f"SET sim.now = 0; {'; '.join(self._reset)}")

    def wind_clock(self):
        if (now := time.time()) - self._clock > CLOCK_STEP_SECONDS:
            self._clock = now
            self.script(f"SET sim.now = {now}")


class ShoreDatabase(Database):
    def __init__(self, world, postgres):
        self.world, self.postgres, self.down_until, self.listeners = world, postgres, 0, []
        self.busy = None

    @asynccontextmanager
    async def session(self):
        yield Session(_ShoreConnection(self), Vault())

    async def listen(self, channel, wake, lock=None):
        self.listeners.append((current.get(), channel, wake))
        wake(None)

    def deliver(self, channel, subjects):
        for process, wanted, wake in self.listeners:
            for subject in subjects if process.alive and wanted == channel else ():
                asyncio.get_running_loop().call_later(self.world.random.expovariate(500), wake, subject)


class _ShoreConnection:
    def __init__(self, store):
        self._store, self._postgres, self._process = store, store.postgres, current.get()
        self._notifications, self._has_written = [], False

    async def _take_turn(self):
        await self._process.pause()
        assert self._store.busy is None, "a transaction has waited for something"
        if self._process.is_hawsers and self._store.world.now() < self._store.down_until:
            raise StoreUnavailableError(OSError())
        self._postgres.wind_clock()

    def _around_commit(self, side):
        if self._has_written:
            self._store.world.around_commit("PostgreSQL", side, StoreUnavailableError(OSError()))

    @asynccontextmanager
    async def transaction(self):
        await self._take_turn()
        self._store.busy, self._notifications, self._has_written = self, [], False
        ending = "ROLLBACK"
        try:
            yield
            self._around_commit("before")
            ending = "COMMIT"
        finally:
            self._store.busy = None
            if self._has_written:
                self._postgres.script(ending)
        for notification in self._notifications:
            self._store.deliver(*notification)
        self._around_commit("after")

    async def _call(self, method, sql, *arguments):
        alone = self._store.busy is not self
        if alone:
            await self._take_turn()
            self._has_written = _writes(sql)
            self._around_commit("before")
        elif _writes(sql) and not self._has_written:
            self._postgres.script("BEGIN")
            self._has_written = True
        answer = self._postgres.finish(getattr(self._postgres.connection, method)(sql, *arguments))
        if alone:
            self._around_commit("after")
        return answer

    def fetch(self, *query):
        return self._call("fetch", *query)

    def fetchrow(self, *query):
        return self._call("fetchrow", *query)

    def fetchval(self, *query):
        return self._call("fetchval", *query)

    async def executemany(self, sql, rows):
        if rows := list(rows):
            await self._call("executemany", sql, rows)

    async def execute(self, sql, *arguments):
        if "pg_notify" not in sql:
            await self._call("fetch", sql, *arguments)
        elif self._store.busy is self:
            self._notifications.append(arguments)
        else:
            self._store.deliver(*arguments)
