"""A business server in memory: the SQL that Hawser sends, with locks, keys, READ COMMITTED and a binlog."""

import asyncio
import re
import time
from functools import lru_cache
from typing import NamedTuple

from hawser.site.mysql.connection import MySQL, MySQLError
from tests.chaos.simulation.catalog import Table, describe
from tests.chaos.simulation.world import current

_LOCK_WAIT_SECONDS = 3
_WORDS = {"=": "==", "AND": " and ", "OR": " or ", "TRUE": "True", "NULL": "None", "`": "", "LAST_INSERT_ID": ""}


@lru_cache(maxsize=10_000)
def _expression(sql):
    """As Python."""

    def translate(match):
        return f"bytes.fromhex({match[1]})" if match[1] else _WORDS.get(match[0], match[0])

    sql = re.sub(r" IN \((.*?)\)", r" in (\1,)", sql)
    return compile(re.sub(r"x('\w*')|'[^']*'|[<>]?=|`|[A-Z_]+", translate, sql).strip(), "sql", "eval")


def _evaluate(sql, row):
    return eval(_expression(sql), {}, row)


class Operation(NamedTuple):
    table: Table
    key: tuple
    before: dict | None
    after: dict | None
    cascaded: bool
    """It is not in the binlog."""


class Server:
    def __init__(self, world, name, schemas, on_commit):
        """`on_commit` gets the connection, the time on this site, and the transaction's row operations."""
        self.world, self.name, self.on_commit = world, name, on_commit
        self.tables = {
            f"fleet.{each}": Table(f"fleet.{each}", ["id"], dict.fromkeys(it.columns), it)
            for each, it in schemas.items()
        }
        ledger = {"n": 0, "seq": 0, "outcome": None, "letters": None}
        self.tables["hawser.ledger"] = Table("hawser.ledger", ["origin", "epoch", "stream"], ledger)
        markers = self.tables["hawser.marker"] = Table("hawser.marker", ["kind"], {})
        for kind in ("pulse", "barrier", "fence", "activation", "watermark"):
            markers.committed[kind,] = markers.latest[kind,] = {"kind": kind, "n": 0, "note": ""}
        self.connections, self.down_until, self.clock_ahead_seconds = {}, 0, 0

    def crash(self, seconds):
        self.down_until = self.world.now() + seconds
        for connection in list(self.connections):
            connection.close()

    async def alter(self, name, added, renamed):
        """Waits for the transactions that have used the table."""
        table = self.tables[name]
        while table.users:
            await next(iter(table.users)).ended.wait()
        table.alter(added, renamed)

    async def connect(self):
        await current.get().pause()
        if self.world.now() < self.down_until:
            raise MySQLError(self.name, 2003, "it is down")
        return Connection(self)


class Connection(MySQL):
    def __init__(self, server):
        self.server, self.process, self.max_packet_bytes, self.folds_names = server, current.get(), 0, False
        self.in_transaction, self._log, self._savepoints, self._locks, self._last_id = False, [], {}, [], 0
        self.ended, self._used, self._checks_parents = asyncio.Event(), [], True
        server.connections[self] = None
        self.process.on_death.append(self.close)

    def close(self):
        self._rollback()
        self.server.connections.pop(self, None)

    def _error(self, code):
        return MySQLError(self.server.name, code, "as simulated")

    def _require_connection(self):
        self.process.require_life()
        if self not in self.server.connections:
            raise self._error(2013)

    async def rows(self, sql):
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
        return [tuple(it if it is None or type(it) is bytes else str(it).encode() for it in row) for row in answers[0]]

    async def _run(self, sql):
        if sql in ("BEGIN", "COMMIT"):
            self.in_transaction = sql == "BEGIN"
        elif sql == "ROLLBACK":
            self._rollback()
        elif sql.startswith("SAVEPOINT "):
            self._savepoints[sql.split()[-1]] = len(self._log)
        elif sql.startswith("ROLLBACK TO "):
            self._undo(self._savepoints[sql.split()[-1]])
        elif sql == "SELECT LAST_INSERT_ID()":
            return [(self._last_id,)]
        elif sql.startswith("SET foreign_key_checks"):
            self._checks_parents = sql.endswith("1")
        elif (answer := describe(self.server.tables, sql)) is not None:
            return answer
        elif match := re.fullmatch(r"SELECT COUNT\(\*\) FROM \((.*)\) AS t", sql):
            return [(len(await self._run(match[1])),)]
        else:
            for pattern, run in _STATEMENTS:
                if match := pattern.fullmatch(sql):
                    table = self.server.tables[match["table"].replace("`", "")]
                    if table.denied and self.process.is_hawsers:
                        raise self._error(1142)
                    if self not in table.users:
                        table.users[self] = self._used.append(table)
                    try:
                        return await run(self, table, match)
                    except NameError:
                        raise self._error(1054) from None
            raise NotImplementedError(sql)
        return None

    async def _select(self, table, sql):
        rows = await self._find(table, sql["where"], bool(sql["lock"]))
        start = int(sql["offset"] or 0)
        return [_evaluate(f"{sql['list']},", row) for _, row in rows[start : start + int(sql["limit"] or len(rows))]]

    async def _insert(self, table, sql):
        names = re.findall(r"\w+", sql["names"])
        for values in _evaluate(f"{sql['values']},", {}):
            row = table.defaults | dict(zip(names, values, strict=True))
            await self._lock(table, key := tuple(row[name] for name in table.key))
            if (found := table.latest.get(key)) and not sql["duplicate"]:
                raise self._error(1062)
            if found and (assigned := re.findall(r"VALUES\(`(\w+)`\)", sql["duplicate"])):
                row = found | {name: row[name] for name in assigned}
            elif found:
                row = found | {"n": found["n"] + 1}
            await self._check_keys(table, key, row)
            self._write(table, key, row)

    async def _update(self, table, sql):
        assignments = [each.replace("`", "").split("=") for each in sql["set"].split(",")]
        for key, row in await self._find(table, sql["where"], locking=True):
            row = row | {name.strip(): _evaluate(value, row) for name, value in assignments}
            await self._check_keys(table, key, row)
            if (moved := tuple(row[name] for name in table.key)) != key:
                await self._lock(table, moved)
                if table.latest.get(moved):
                    raise self._error(1062)
                self._write(table, key, None)
            self._write(table, moved, row)
            self._last_id = row.get("n")

    async def _delete(self, table, sql):
        for key, _ in await self._find(table, sql["where"], locking=True):
            await self._remove(table, key, cascaded=False)

    async def _remove(self, table, key, cascaded):
        for child in self.server.tables.values():
            if (parent := child.schema.parent) and f"fleet.{parent.table}" == table.name:
                for below, _ in await self._find(child, f"{parent.column}={key[0]}", locking=True):
                    if not parent.cascades:
                        raise self._error(1451)
                    await self._remove(child, below, cascaded=True)
        self._write(table, key, None, cascaded)

    async def _check_keys(self, table, key, row):
        """Waits for a transaction that is writing the row's parent, or a row with its unique key."""
        unique, parent, before = table.schema.unique, table.schema.parent, table.latest.get(key) or {}
        if any(row[name] != before.get(name) for name in unique):
            # The index entry has a lock of its own, so that of two that wait for one value, the second meets the first.
            await self._lock(table, ("unique", *(row[name] for name in unique)))
            alike = await self._find(table, " AND ".join(f"{name}={row[name]}" for name in unique), locking=True)
            if any(other != key for other, _ in alike):
                raise self._error(1062)
        if parent and self._checks_parents and row[parent.column] != before.get(parent.column):
            parents = self.server.tables[f"fleet.{parent.table}"]
            if not await self._find(parents, f"id={row[parent.column]}", locking=True):
                raise self._error(1452)

    async def _find(self, table, where, locking):
        """A row that is missing is not locked, unless a transaction is inserting it."""

        def matches(row):
            return row and _evaluate(where or "TRUE", row | orphan(row))

        def orphan(row):
            """Stands for the one subquery that Hawser sends."""
            parent = table.schema.parent
            return (
                {"orphan": not self.server.tables[f"fleet.{parent.table}"].latest.get((row[parent.column],))}
                if parent
                else {}
            )

        where = where and re.sub(r"\(\S+ IS NOT NULL AND NOT EXISTS \(.*\)\)", "orphan", where)

        found = []
        for key in sorted(table.latest):
            if locking and (matches(table.latest[key]) or (key in table.locks and matches(table.committed.get(key)))):
                await self._lock(table, key)
            row = (table.latest if table.locks.get(key) is self else table.committed).get(key)
            found += [(key, row)] if matches(row) else []
        return found

    async def _lock(self, table, key):
        while (holder := table.locks.get(key)) not in (None, self):
            try:
                await asyncio.wait_for(holder.ended.wait(), _LOCK_WAIT_SECONDS)
            except TimeoutError:
                raise self._error(1205) from None
            self._require_connection()
        if not holder:
            table.locks[key] = self
            self._locks.append((table, key))

    def _write(self, table, key, row, cascaded=False):
        if row != (before := table.latest.get(key)):
            self._log.append(Operation(table, key, before, row, cascaded))
            table.latest[key] = row

    def _undo(self, length):
        while len(self._log) > length:
            table, key, before, *_ = self._log.pop()
            table.latest[key] = before

    def _rollback(self):
        self._undo(0)
        self.in_transaction = False
        if self._used:
            for table, key in self._locks:
                del table.locks[key]
            for table in self._used:
                del table.users[self]
            self.ended.set()
            self._locks, self._used, self.ended = [], [], asyncio.Event()

    def _commit(self):
        if not (log := self._log):
            return self._rollback()
        try:
            self.server.world.around_commit("MySQL", "before", self._error(2013))
            for table, key, _, row, _ in log:
                table.committed[key] = row
            self._log, at = [], time.time() + self.server.clock_ahead_seconds
            self.server.on_commit(self, at, log)
        finally:
            self._rollback()
        return self.server.world.around_commit("MySQL", "after", self._error(2013))


_STATEMENTS = [
    (re.compile(pattern.replace("TABLE", r"(?P<table>\S+)")), run)
    for pattern, run in (
        (
            r"SELECT (?P<list>.+?) FROM TABLE(?: WHERE (?P<where>.+?))?(?: ORDER BY `id`)?"
            r"(?: LIMIT (?:(?P<offset>\d+),)?(?P<limit>\d+))?(?P<lock> FOR UPDATE| FOR SHARE)?",
            Connection._select,
        ),
        (r"INSERT INTO TABLE \((?P<names>.+?)\) VALUES (?P<values>.+?)(?P<duplicate> ON DUP.*)?", Connection._insert),
        (r"UPDATE TABLE SET (?P<set>.+?) WHERE (?P<where>.+)", Connection._update),
        (r"DELETE FROM TABLE WHERE (?P<where>.+)", Connection._delete),
    )
]
