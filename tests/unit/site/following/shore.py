"""A model of the shore's MySQL, binlog and Kafka, with the real intake reading from it.

The tables are those of `family`, and all their values are integers. So SQLite can answer the queries of a snapshot.
"""

import sqlite3
from contextlib import asynccontextmanager
from copy import deepcopy
from types import SimpleNamespace

import orjson

from hawser.core.capture.cursor import Cursor
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.related.chain import resolve_chains
from hawser.site.capture.intake import Intake
from hawser.site.capture.routes import Routes
from hawser.site.capture.scan import CapturedWrite
from tests.chaos.simulation.capture import QueueRecord
from tests.unit.core.rules.family import TABLES, family, stored

SHIPS = (1, 2, 3)
PARENTS = {"job": "unit", "step": "job"}
"""Each following table's parent table, which is also the name of the column that refers to it."""
OPEN = 1
RULES = stored(family(job={"filter": {"state": OPEN}}, step={"columns": ["id", "job", "note"]}))


def has(rows, ship, name, row):
    """Returns whether a row is in a ship's scope, as a join of the tables in `rows` would tell."""
    if name == "unit":
        return row["vessel"] == ship
    parent = rows[PARENTS[name]].get(row[PARENTS[name]])
    return parent is not None and row.get("state", OPEN) == OPEN and has(rows, ship, PARENTS[name], parent)


def rows_of(rows, ship):
    return {name: {key: row for key, row in own.items() if has(rows, ship, name, row)} for name, own in rows.items()}


def delete_with_cascade(rows, name, key):
    del rows[name][key]
    for child in (child for child, parent in PARENTS.items() if parent == name):
        for row in [row for row in rows[child].values() if row[name] == key]:
            delete_with_cascade(rows, child, row["id"])


class ModelShore:
    """The tables and their binlog. It is also intake's pool of connections, and its queue."""

    folds_names = False

    def __init__(self):
        self.rows = {"unit": {}, "job": {}, "step": {}}
        self.records, self.rows_after = [], {}
        """The binlog, and the tables as they were after each of its writes, by the write's offset."""
        self.meanwhile = lambda sql: None
        """Runs before each statement of intake."""
        self.rows_read = self._fence = 0
        self._snapshot = None

    def write(self, name, key, values=None, **flags):
        """Inserts a row, sets some of its values, or with no values deletes it. `flags` go into the binlog."""
        before = self.rows[name].get(key)
        blank = {column.name: 0 for column in TABLES[name].columns} | {"id": key}
        after = None if values is None else (before or blank) | values
        if after:
            self.rows[name][key] = after
        elif flags.get("unchecked"):
            del self.rows[name][key]
        else:
            delete_with_cascade(self.rows, name, key)
        self.rows_after[self._log("fleet", name, before, after, flags)] = deepcopy(self.rows)

    def _log(self, database, name, before, after, flags):
        offset = len(self.records)
        source = {"file": "binlog.1", "pos": offset + 1, "index": 0, "ts_ms": 1, "db": database, "table": name}
        event = {"op": "u", "source": source | flags, "transaction": {"id": str(offset)}}
        self.records.append(QueueRecord(offset, orjson.dumps(event | {"before": before, "after": after})))
        return offset + 1

    async def read(self, offset, timeout_seconds):
        return self.records[offset : offset + 7]

    @asynccontextmanager
    async def open_queue(self):
        yield self

    @asynccontextmanager
    async def connection(self):
        yield SimpleNamespace(rows=self._run, texts=self._last_fence, folds_names=False)

    async def _last_fence(self, sql):
        return [[str(self._fence)]]

    async def _run(self, sql):
        self.meanwhile(sql)
        if sql.startswith("UPDATE"):
            self._fence += 1
            self._log("hawser", "marker", None, {"kind": "fence", "n": self._fence, "note": ""}, {})
        elif sql.endswith("SNAPSHOT"):
            self._take_snapshot()
        elif sql == "ROLLBACK":
            self._snapshot.close()
        else:
            found = self._snapshot.execute(sql.replace("`fleet`.", "")).fetchall()
            self.rows_read += len(found)
            return [tuple(None if cell is None else b"%d" % cell for cell in row) for row in found]
        return []

    def _take_snapshot(self):
        self._snapshot = sqlite3.connect(":memory:")
        for name, rows in self.rows.items():
            columns = [column.name for column in TABLES[name].columns]
            self._snapshot.execute(f"CREATE TABLE {name} ({','.join(columns)})")
            marks = ",".join(f":{column}" for column in columns)
            self._snapshot.executemany(f"INSERT INTO {name} VALUES ({marks})", rows.values())


class _NoWatermarks:
    async def follow(self, step, start, end):
        return None


class RecordingIntake(Intake):
    """Intake up to the point at which each write has its scopes. A commit keeps the events, and the cursor as JSON."""

    def __init__(self, shore, rules=RULES):
        super().__init__(shore, _NoWatermarks(), shore.open_queue)
        self._shore, self._rules, self._stored = shore, rules, Cursor(offset=0).model_dump_json()
        self.events, self.step_sizes = [], []
        self.before_commit = lambda: None

    @property
    def cursor(self):
        return Cursor.model_validate_json(self._stored)

    async def read(self, count):
        """Processes that many records. Returns False if there are none."""
        offset = self.cursor.offset
        await self.process(self.cursor, records := self._shore.records[offset : offset + count])
        return bool(records)

    async def catch_up(self):
        while await self.read(1000):
            pass
        await self.aclose()

    async def _load_routes(self, cursor):
        routes = Routes("shore")
        for name in self._shore.rows:
            (rule, target), parents = self._rules[name], resolve_chains(name, self._rules)
            made = Assignment(id=1, version=1, rule=rule, target=target, bindings={"vessel": "1"}, parents=parents)
            routes.add(Plan(made), TABLES[name], None, [{"vessel": str(ship)} for ship in SHIPS])
        return routes

    async def _commit(self, step, routes):
        self.before_commit()
        events = [item.event for item in step.scan.items if isinstance(item, CapturedWrite)]
        self.events += events
        self.step_sizes.append(len(events))
        self._stored = step.cursor.model_dump_json()
        return True

    async def _check_before_gap(self, cursor, cause):
        raise AssertionError("the model has no gaps")

    async def _recover_messages(self, gap):
        raise AssertionError("the model has no gaps")


def as_sent(event, ship):
    """Returns an event's row before and after as a ship gets it. Either is None where it is outside the scope."""
    if event.table.table == "unit":
        return [row if row and row["vessel"] == ship else None for row in (event.before, event.after)]
    (scopes,), group = event.scopes.values(), f'{{"vessel":"{ship}"}}'
    return [
        dict(row) if row and group in scope and row.get("state", OPEN) == OPEN else None
        for row, scope in zip((event.before, event.after), scopes, strict=True)
    ]
