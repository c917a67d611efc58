"""The model of a MySQL server. It runs the SQL that Hawser sends, with locks, keys, snapshots and a binlog."""

import asyncio
import re
import time
from typing import NamedTuple

from hawser.site.mysql.connection import MySQL, MySQLError
from tests.chaos.simulation.catalog import Table, describe
from tests.chaos.simulation.expressions import evaluate
from tests.chaos.simulation.key_counters import run_counter_statement
from tests.chaos.simulation.world import current_process

# MySQL's error codes.
_UNKNOWN_COLUMN = 1054
_DUPLICATE_KEY = 1062
_ACCESS_DENIED = 1142
_LOCK_WAIT_TIMEOUT = 1205
_ROW_IS_REFERENCED = 1451
_PARENT_IS_MISSING = 1452
_CANNOT_CONNECT = 2003
_CONNECTION_LOST = 2013

_LOCK_WAIT_SECONDS = 3


class Operation(NamedTuple):
    """One row operation of a transaction."""

    table: Table
    key: tuple
    before: dict | None
    after: dict | None
    cascaded: bool
    """Whether a cascade made the operation. If so, it is not in the binlog."""
    unchecked: bool
    """Whether the session's foreign key checks were off."""


class Server:
    """One site's MySQL server, with the business tables and Hawser's ledger and markers."""

    def __init__(self, world, name, schemas, on_commit):
        """`on_commit` is called with the connection, the time on this site, and the transaction's row operations."""
        self.world, self.name, self.on_commit = world, name, on_commit
        self.tables = {
            f"fleet.{table}": Table(f"fleet.{table}", list(schema.key), dict.fromkeys(schema.columns), schema)
            for table, schema in schemas.items()
        }
        ledger = {"n": 0, "seq": 0, "outcome": None, "letters": None}
        self.tables["hawser.ledger"] = Table("hawser.ledger", ["origin", "epoch", "stream"], ledger)
        markers = self.tables["hawser.marker"] = Table("hawser.marker", ["kind"], {})
        for kind in ("pulse", "barrier", "fence", "activation", "watermark"):
            markers.committed[kind,] = markers.latest[kind,] = {"kind": kind, "n": 0, "note": ""}
        self.connections, self.down_until, self.clock_ahead_seconds = {}, 0, 0
        self.step, self.offset = 1, 1

    def crash(self, seconds):
        """Closes every connection, and refuses new ones for `seconds`."""
        self.down_until = self.world.now() + seconds
        for connection in list(self.connections):
            connection.close()

    async def alter(self, name, added, renamed):
        """Alters a table, once the transactions that have used it have ended."""
        table = self.tables[name]
        while table.users:
            await next(iter(table.users)).ended.wait()
        table.alter(added, renamed)

    async def connect(self):
        await current_process.get().pause()
        if self.world.now() < self.down_until:
            raise MySQLError(self.name, _CANNOT_CONNECT, "it is down")
        return Connection(self)


class Connection(MySQL):
    """A connection to a simulated server. It replaces only the part of Hawser's `MySQL` that does I/O."""

    def __init__(self, server):
        self.server, self.process, self.max_packet_bytes, self.folds_names = server, current_process.get(), 0, False
        self.in_transaction, self._log, self._savepoints, self._locks, self._last_id = False, [], {}, [], 0
        self.ended, self._used_tables, self._checks_foreign_keys = asyncio.Event(), [], True
        self._snapshot = None
        """The rows that the transaction reads, by table. If it is None, the transaction is READ COMMITTED."""
        server.connections[self] = None
        self.process.on_death.append(self.close)

    def close(self):
        self._rollback()
        self.server.connections.pop(self, None)

    def _error(self, code):
        return MySQLError(self.server.name, code, "as simulated")

    def _require_connection(self):
        self.process.require_alive()
        if self not in self.server.connections:
            raise self._error(_CONNECTION_LOST)

    async def rows(self, sql):
        """Runs the statements in `sql`, and returns the first one's rows, with values as bytes."""
        await self.process.pause()
        answers = []
        for statement in sql.split(";"):
            self._require_connection()
            start = len(self._log)
            try:
                answers.append(await self._run(statement.strip()) or [])
            except MySQLError:
                self._undo(start) if self.in_transaction else self._rollback()
                raise
            if not self.in_transaction:
                self._commit()
        return [
            tuple(value if value is None or type(value) is bytes else str(value).encode() for value in row)
            for row in answers[0]
        ]

    async def _run(self, sql):
        """Runs one statement, and returns its rows, or None if it has none."""
        if self._run_session_statement(sql):
            return None
        if sql == "SELECT LAST_INSERT_ID()":
            return [(self._last_id,)]
        if (answer := describe(self.server.tables, sql)) is not None:
            return answer
        if (answer := run_counter_statement(self.server, sql)) is not None:
            return answer
        if match := re.fullmatch(r"SELECT COUNT\(\*\) FROM \((.*)\) AS t", sql):
            return [(len(await self._run(match[1])),)]
        return await self._run_table_statement(sql)

    def _run_session_statement(self, sql):
        """Runs the statement if it controls the transaction or the session, and returns whether it was one."""
        if sql in ("BEGIN", "COMMIT"):
            self.in_transaction = sql == "BEGIN"
        elif sql == "START TRANSACTION WITH CONSISTENT SNAPSHOT":
            self.in_transaction = True
            self._snapshot = {name: dict(table.committed) for name, table in self.server.tables.items()}
        elif sql == "ROLLBACK":
            self._rollback()
        elif sql.startswith("SAVEPOINT "):
            self._savepoints[sql.split()[-1]] = len(self._log)
        elif sql.startswith("ROLLBACK TO "):
            self._undo(self._savepoints[sql.split()[-1]])
        elif sql.startswith("SET foreign_key_checks"):
            self._checks_foreign_keys = sql.endswith("1")
        else:
            return sql.startswith(("SET auto_increment_increment", "SET TRANSACTION ISOLATION LEVEL"))
        return True

    async def _run_table_statement(self, sql):
        """Runs a SELECT, INSERT, UPDATE or DELETE, and takes the table's metadata lock."""
        for pattern, run in _STATEMENTS:
            if match := pattern.fullmatch(sql):
                table = self.server.tables[match["table"].replace("`", "")]
                if table.denied and self.process.is_hawsers:
                    raise self._error(_ACCESS_DENIED)
                if self not in table.users:
                    table.users[self] = None
                    self._used_tables.append(table)
                try:
                    return await run(self, table, match)
                except NameError:
                    raise self._error(_UNKNOWN_COLUMN) from None
        raise NotImplementedError(sql)

    async def _select(self, table, sql):
        rows = await self._find(table, sql["where"], bool(sql["lock"]))
        start = int(sql["offset"] or 0)
        return [evaluate(f"{sql['list']},", row) for _, row in rows[start : start + int(sql["limit"] or len(rows))]]

    async def _insert(self, table, sql):
        names = re.findall(r"\w+", sql["names"])
        for values in evaluate(f"{sql['values']},", {}):
            row = table.defaults | dict(zip(names, values, strict=True))
            await self._lock(table, key := tuple(row[name] for name in table.key))
            if (existing := table.latest.get(key)) and not sql["duplicate"]:
                raise self._error(_DUPLICATE_KEY)
            if existing and (assigned := re.findall(r"VALUES\(`(\w+)`\)", sql["duplicate"])):
                row = existing | {name: row[name] for name in assigned}
            elif existing:
                row = existing | {"n": existing["n"] + 1}
            await self._check_keys(table, key, row)
            self._write(table, key, row)

    async def _update(self, table, sql):
        assignments = [assignment.replace("`", "").split("=") for assignment in sql["set"].split(",")]
        for key, row in await self._find(table, sql["where"], locking=True):
            row = row | {name.strip(): evaluate(value, row) for name, value in assignments}
            await self._check_keys(table, key, row)
            if (new_key := tuple(row[name] for name in table.key)) != key:
                await self._lock(table, new_key)
                if table.latest.get(new_key):
                    raise self._error(_DUPLICATE_KEY)
                self._write(table, key, None)
            self._write(table, new_key, row)
            self._last_id = row.get("n")

    async def _delete(self, table, sql):
        for key, _ in await self._find(table, sql["where"], locking=True):
            await self._remove(table, key, cascaded=False)

    async def _remove(self, table, key, cascaded):
        """Deletes a row, and cascades to its children. Raises if a child's foreign key does not cascade."""
        for child in self.server.tables.values() if self._checks_foreign_keys else ():
            for parent in (parent for parent in child.schema.parents if f"fleet.{parent.table}" == table.name):
                for child_key, _ in await self._find(child, f"{parent.column}={key[0]}", locking=True):
                    if not parent.cascades:
                        raise self._error(_ROW_IS_REFERENCED)
                    await self._remove(child, child_key, cascaded=True)
        self._write(table, key, None, cascaded)

    async def _check_keys(self, table, key, row):
        """Raises if the row breaks its unique key or foreign key.

        It first waits for any transaction that is writing the row's parent, or a row with the same unique key.
        """
        unique, before = table.schema.unique, table.latest.get(key) or {}
        if any(row[name] != before.get(name) for name in unique):
            # The index entry has its own lock, so that the second of two writers of one value sees the first's row.
            await self._lock(table, ("unique", *(row[name] for name in unique)))
            alike = await self._find(table, " AND ".join(f"{name}={row[name]}" for name in unique), locking=True)
            if any(other != key for other, _ in alike):
                raise self._error(_DUPLICATE_KEY)
        for parent in table.schema.parents if self._checks_foreign_keys else ():
            parents, value = self.server.tables[f"fleet.{parent.table}"], row[parent.column]
            is_new = value not in (None, before.get(parent.column))
            if is_new and not await self._find(parents, f"id={value}", locking=True):
                raise self._error(_PARENT_IS_MISSING)

    async def _find(self, table, where, locking):
        """Returns the matching (key, row) pairs. A missing row is not locked, unless a transaction is inserting it."""

        def matches(row):
            return row and evaluate(where or "TRUE", row, self._rows_of)

        found = []
        for key in sorted(table.latest):
            if locking and (matches(table.latest[key]) or (key in table.locks and matches(table.committed.get(key)))):
                await self._lock(table, key)
            row = self._read(table, key)
            found += [(key, row)] if matches(row) else []
        return found

    def _read(self, table, key):
        """Returns the row as this transaction sees it, or None."""
        if table.locks.get(key) is self:
            return table.latest.get(key)
        return (self._snapshot[table.name] if self._snapshot else table.committed).get(key)

    def _rows_of(self, name):
        """Returns the rows that a subquery sees. As in a SELECT of MySQL, it takes no locks."""
        table = self.server.tables[name]
        return filter(None, (self._read(table, key) for key in table.latest))

    async def _lock(self, table, key):
        while (holder := table.locks.get(key)) not in (None, self):
            try:
                await asyncio.wait_for(holder.ended.wait(), _LOCK_WAIT_SECONDS)
            except TimeoutError:
                raise self._error(_LOCK_WAIT_TIMEOUT) from None
            self._require_connection()
        if not holder:
            table.locks[key] = self
            self._locks.append((table, key))

    def _write(self, table, key, row, cascaded=False):
        if row != (before := table.latest.get(key)):
            self._log.append(Operation(table, key, before, row, cascaded, not self._checks_foreign_keys))
            table.latest[key] = row
            if row and table.schema.generates_keys:
                table.counter = max(table.counter, key[0] + 1)

    def _undo(self, length):
        """Undoes the transaction's row operations after the first `length`."""
        while len(self._log) > length:
            table, key, before, *_ = self._log.pop()
            table.latest[key] = before

    def _rollback(self):
        """Undoes whatever is not committed, and releases the transaction's locks."""
        self._undo(0)
        self.in_transaction, self._snapshot = False, None
        if self._used_tables:
            for table, key in self._locks:
                del table.locks[key]
            for table in self._used_tables:
                del table.users[self]
            self.ended.set()
            self._locks, self._used_tables, self.ended = [], [], asyncio.Event()

    def _commit(self):
        """Commits the transaction. A fault may be injected just before or just after."""
        if not (log := self._log):
            return self._rollback()
        try:
            self.server.world.around_commit("MySQL", "before", self._error(_CONNECTION_LOST))
            for table, key, _, row, *_ in log:
                table.committed[key] = row
            self._log, at = [], time.time() + self.server.clock_ahead_seconds
            self.server.on_commit(self, at, log)
        finally:
            self._rollback()
        return self.server.world.around_commit("MySQL", "after", self._error(_CONNECTION_LOST))


_STATEMENTS = [
    (re.compile(pattern.replace("TABLE", r"(?P<table>\S+)")), run)
    for pattern, run in (
        (
            r"SELECT (?P<list>.+?) FROM TABLE(?: WHERE (?P<where>.+?))?(?: ORDER BY [`\w,]+)?"
            r"(?: LIMIT (?:(?P<offset>\d+),)?(?P<limit>\d+))?(?P<lock> FOR UPDATE| FOR SHARE)?",
            Connection._select,
        ),
        (r"INSERT INTO TABLE \((?P<names>.+?)\) VALUES (?P<values>.+?)(?P<duplicate> ON DUP.*)?", Connection._insert),
        (r"UPDATE TABLE SET (?P<set>.+?) WHERE (?P<where>.+)", Connection._update),
        (r"DELETE FROM TABLE WHERE (?P<where>.+)", Connection._delete),
    )
]
