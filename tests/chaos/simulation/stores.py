"""The ship's SQLite and the shore's PostgreSQL in the simulation.

Much of the protocol is SQL, so these are the real engines, in memory and on the virtual clock. Time stands still during
a query, and only one transaction runs at a time. That is what makes a seed repeat exactly.
"""

import asyncio
import re
import sqlite3
import time
from contextlib import asynccontextmanager
from functools import cache
from importlib import import_module
from inspect import iscoroutinefunction
from pathlib import Path
from types import NoneType
from typing import get_args, get_type_hints

import asyncpg

from hawser.core.base.named_sql import FetchMode, NamedQuery
from hawser.store.db import database
from hawser.store.db.database import Database, Session, StoreUnavailableError
from hawser.store.db.vault import Vault
from ship_agent.storage.state import ShipState
from tests import ROOT
from tests.chaos.simulation.world import current_process

CLOCK_STEP_SECONDS = 0.2
"""How far PostgreSQL's clock may be behind the virtual clock."""
_CLOCK = """
CREATE FUNCTION public.{}() RETURNS timestamptz STABLE LANGUAGE sql
RETURN to_timestamp(current_setting('sim.now')::float8);
"""
_SETTINGS = {"search_path": "public, pg_catalog", "plan_cache_mode": "force_generic_plan", "jit": "off", "sim.now": "0"}


@cache
def _is_write(sql):
    return bool(re.search(r"\b(INSERT|REPLACE|SAVEPOINT|(?<!FOR )(?<!KEY )UPDATE|DELETE)\b", sql))


class DiskError(sqlite3.OperationalError):
    """An injected failure of a ship's disk."""


class ShipDisk:
    """A ship's SQLite database, which outlives the ship client's processes. `state` reads it without faults."""

    def __init__(self):
        self.connection = sqlite3.connect(":memory:", isolation_level=None)
        self.state = self._state(self.connection)
        self.state._migrate(Path(), allowed=True)

    def _state(self, connection):
        state = ShipState.__new__(ShipState)
        state._db = connection
        return state

    def open(self):
        """Returns the state for the current process of the ship client. Faults may be injected at its commits."""
        return self._state(_ShipConnection(self.connection))


class _ShipConnection:
    """One process's SQLite connection. It injects faults around commits, and rolls back when the process dies."""

    def __init__(self, connection):
        self._connection, self._process = connection, current_process.get()
        self.blobopen, self.executescript = connection.blobopen, connection.executescript
        self._process.on_death.append(connection.rollback)

    @property
    def in_transaction(self):
        return self._process.alive and self._connection.in_transaction

    def execute(self, sql, arguments=()):
        self._process.require_alive()
        if sql != "COMMIT" and (self._connection.in_transaction or not _is_write(sql)):
            return self._connection.execute(sql, arguments)
        self._process.world.around_commit("SQLite", "before", DiskError("disk I/O error"))
        cursor = self._connection.execute(sql, arguments)
        self._process.world.around_commit("SQLite", "after")
        return cursor


class Postgres:
    """One connection to the real PostgreSQL. Each seed finds the database as the migrations left it."""

    def __init__(self, dsn, name):
        self._loop, self._clock = asyncio.new_event_loop(), 0
        keep_all = {"statement_cache_size": 10_000, "max_cached_statement_lifetime": 0}
        connecting = asyncpg.connect(dsn, database=name, server_settings=_SETTINGS, ssl=False, **keep_all)
        self.connection = self._loop.run_until_complete(connecting)
        self.connection._transport.pause_reading()
        self._socket = self.connection._transport._sock
        self._socket.setblocking(True)
        self.run_blocking(database._prepare(self.connection))
        self.script(_CLOCK.format("now") + _CLOCK.format("clock_timestamp"))
        for migration in database._MIGRATIONS:
            # Other sessions decide when an ordinary table's dead rows are pruned, and so where its next rows lie.
            self.script(migration.read_text("utf-8").replace("CREATE TABLE", "CREATE TEMPORARY TABLE"))
        self.script("ALTER FUNCTION chain_audit SET search_path = public, pg_catalog")
        tables, sequences = (
            [name for (name,) in self.run_blocking(self.connection.fetch(sql))]
            for sql in (
                "SELECT tablename FROM pg_tables WHERE schemaname LIKE 'pg_temp%'",
                "SELECT sequencename FROM pg_sequences",
            )
        )
        self._reset = [
            f"TRUNCATE {', '.join(tables)}",
            *(f"SELECT setval('{sequence}', 1, false)" for sequence in sequences),
        ]
        self._reset += re.findall(
            r"(?m)^INSERT INTO .*(?=;)", "".join(path.read_text() for path in database._MIGRATIONS)
        )

    def run_blocking(self, coroutine):
        """Runs an asyncpg coroutine to its end by blocking on the socket, so that no other task runs meanwhile."""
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
        self.run_blocking(self.connection.execute(sql))

    def reset(self):
        """Puts the database back as the migrations left it, for the next seed."""
        self._loop.run_until_complete(asyncio.sleep(0))
        self._clock = 0
        self.script(f"SET sim.now = 0; {'; '.join(self._reset)}")

    def sync_clock(self):
        """Sets PostgreSQL's clock to the virtual time, if it is more than `CLOCK_STEP_SECONDS` behind."""
        if (now := time.time()) - self._clock > CLOCK_STEP_SECONDS:
            self._clock = now
            self.script(f"SET sim.now = {now}")


class ShoreDatabase(Database):
    """Replaces Hawser's `Database`. All sessions share one connection, and LISTEN and NOTIFY are simulated."""

    def __init__(self, world, postgres):
        self.world, self.postgres, self.down_until, self.listeners = world, postgres, 0, []
        self.transaction_owner = None
        """The connection whose transaction is open, if any."""

    @asynccontextmanager
    async def session(self):
        yield Session(_ShoreConnection(self), Vault())

    async def listen(self, channel, wake, lock=None):
        self.listeners.append((current_process.get(), channel, wake))
        wake(None)

    def deliver(self, channel, subjects):
        """Delivers notifications to the channel's live listeners, each after a short random delay."""
        for process, wanted, wake in self.listeners:
            for subject in subjects if process.alive and wanted == channel else ():
                asyncio.get_running_loop().call_later(self.world.random.expovariate(500), wake, subject)


@cache
def _columns_declared_not_null():
    """Returns, by each query's SQL, its name and the positions of the columns that its function types as never None."""
    declared = {}
    for file in (ROOT / "hawser/store").glob("*/*_queries.py"):
        module = import_module(f"hawser.store.{file.parent.name}.{file.stem}")
        for query in (NamedQuery(it.__wrapped__) for it in vars(module).values() if iscoroutinefunction(it)):
            if hasattr(query.row_type, "_fields"):
                types = get_type_hints(query.row_type).values()
            else:
                is_plain = query.row_type and not hasattr(query.row_type, "model_fields")
                types = [query.row_type] if is_plain and query.fetch_mode is not FetchMode.AT_MOST_ONE else []
            declared[query.sql] = query.name, [at for at, kind in enumerate(types) if NoneType not in get_args(kind)]
    return declared


def _check_nulls(sql, rows):
    """PostgreSQL does not say which columns of a query can be NULL, so the simulation checks the rows that it sees."""
    name, positions = _columns_declared_not_null().get(sql, (None, ()))
    nulls = {list(row.keys())[at] for row in rows for at in positions if row[at] is None}
    assert not nulls, f"the query {name} returns NULL in {nulls}"


class _ShoreConnection:
    """Replaces an asyncpg connection for one session. It injects outages, and faults around commits."""

    def __init__(self, store):
        self._store, self._postgres, self._process = store, store.postgres, current_process.get()
        self._notifications, self._has_written = [], False

    async def _wait_for_server(self):
        """Waits as a call to the server would, and raises if PostgreSQL is down for this process."""
        await self._process.pause()
        assert self._store.transaction_owner is None, "a transaction has waited for something"
        if self._process.is_hawsers and self._store.world.now() < self._store.down_until:
            raise StoreUnavailableError(OSError())
        self._postgres.sync_clock()

    def _around_commit(self, side):
        if self._has_written:
            self._store.world.around_commit("PostgreSQL", side, StoreUnavailableError(OSError()))

    @asynccontextmanager
    async def transaction(self):
        await self._wait_for_server()
        self._store.transaction_owner, self._notifications, self._has_written = self, [], False
        ending = "ROLLBACK"
        try:
            yield
            self._around_commit("before")
            ending = "COMMIT"
        finally:
            self._store.transaction_owner = None
            if self._has_written:
                self._postgres.script(ending)
        for notification in self._notifications:
            self._store.deliver(*notification)
        self._around_commit("after")

    async def _call(self, method, sql, *arguments):
        """Runs one query. A real transaction begins only at the first write."""
        autocommits = self._store.transaction_owner is not self
        if autocommits:
            await self._wait_for_server()
            self._has_written = _is_write(sql)
            self._around_commit("before")
        elif _is_write(sql) and not self._has_written:
            self._postgres.script("BEGIN")
            self._has_written = True
        answer = self._postgres.run_blocking(getattr(self._postgres.connection, method)(sql, *arguments))
        if autocommits:
            self._around_commit("after")
        _check_nulls(sql, answer if isinstance(answer, list) else [answer] if method == "fetchrow" and answer else [])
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
        elif self._store.transaction_owner is self:
            self._notifications.append(arguments)
        else:
            self._store.deliver(*arguments)
