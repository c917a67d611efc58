"""The workload for the record checker: interleaved keys, sessions that ignore them, and an arbiter who keeps both."""

import asyncio
import itertools
from collections import defaultdict
from contextlib import suppress

from hawser.core.rules.parsing import parse_rules
from hawser.core.rules.versions import CandidateVersion
from hawser.shore import shore_keys
from hawser.site.mysql.catalog import read_tables
from hawser.site.mysql.connection import MySQLError, MySQLPool
from hawser.store.rules import key_queries
from tests.chaos import checker, column_checker, record_checker, records
from tests.chaos.history import SHORE, Table
from tests.chaos.record_checker import PARENTS
from tests.chaos.simulation.catalog import Parent, Schema
from tests.chaos.simulation.key_counters import generate_key
from tests.chaos.simulation.workload import Workload

_NAMES = ("job", "line", "photo")


def _schema(name, cascades):
    parent = PARENTS.get(name)
    columns = dict.fromkeys(["id", "vessel", "born", "note", *([parent, "meant"] if parent else ())], "bigint")
    return Schema(columns, parents=(Parent(parent, parent, cascades),) if parent else (), generates_keys=True)


class KeysWorkload(Workload):
    """Inserts and edits jobs, their lines and the lines' photos, and gives some of them keys that others use too.

    The seed chooses whether each ship has only its own rows, how often keys are stray, and which foreign keys cascade.
    """

    def __init__(self, world, postgres):
        random = world.random
        private = random.random() < 0.5
        tables = [Table(name, "both", private, loads=True) for name in _NAMES]
        super().__init__(world, postgres, tables, {name: _schema(name, random.random() < 0.5) for name in _NAMES})
        self._stray_share, self._unique_values = random.choice([0, 0.5, 0.9, 0.9]), itertools.count(1000)
        self._stray_keys, self._authors = defaultdict(lambda: itertools.count(10)), {}
        self._rows = column_checker.ColumnHistory(self.history.ships, private)
        self.writes = self._rows.writes

    def check(self):
        broken = record_checker.check(self._rows, self.history.results) + checker.check_transport(self.history)
        clashes = [it for it in self._rows.conflicts if it.ship and it.shore and it.ship["born"] != it.shore["born"]]
        return broken + [
            ("interleaved keys clashed", f"{it.table} {it.key}") for it in clashes if not self._stray_share
        ]

    def _record_write(self, site, process, operation):
        table, (key,) = operation.table.name.removeprefix("fleet."), operation.key
        self.writes.append(
            column_checker.Write(site, table, key, operation.before, operation.after, process.is_hawsers)
        )
        self._world.note(f"{process.name} writes {table} {key} on {site}: {operation.before} > {operation.after}")

    async def _prepare(self):
        """Gives each site its step and offset. The shore also has older jobs, whose keys are in the ships' shares."""
        await asyncio.sleep(1)
        async with self.fleet.database.session() as session:
            shares = {ship: await key_queries.key_share(session, ship) for ship in self.history.ships}
        for site, share in (shares | {SHORE: shore_keys.SHORE_SHARE}).items():
            self.fleet.servers[site].step, self.fleet.servers[site].offset = share.step, share.offset
        async with MySQLPool(SHORE).connection() as mysql:
            for key in range(1, 5):
                await self._insert(mysql, SHORE, "job", id=key, vessel=1)
            rules = parse_rules({"rules": list(map(self._rule, self.history.tables))})
            shapes = await read_tables(mysql, [rule.shore_table for rule in rules])
            candidates = [CandidateVersion(rule, shapes[rule.shore_table]) for rule in rules]
            async with self.fleet.database.transaction() as session:
                with self._world.time_stopped():
                    await shore_keys.record_floors(session, mysql, candidates)
        await self._publish(self.history.tables)
        await self._settle()

    def _rule(self, table):
        columns = list(self.fleet.servers[SHORE].tables[f"fleet.{table.name}"].schema.columns)
        rule = {"name": table.name, "table": f"fleet.{table.name}", "direction": "both", "columns": columns}
        rule |= {"priority": self._random.choice(["high", "normal", "normal", "low"]), "keys": "interleaved"}
        rule |= {"filter": {"vessel": "$node.vessel"}} if table.private else {}
        return rule | {"conflict": "manual", "initial_load": "shore", "allow_cascade": True}

    async def _publish_again(self):
        with suppress(MySQLError):
            await self._publish([self._random.choice(self.history.tables)])

    async def _write(self, site):
        await self._transact(site, lambda mysql: self._change(mysql, site))

    async def _change(self, mysql, site):
        random, ships = self._random, self.history.ships
        name = random.choice(_NAMES)
        if random.random() < 0.3:
            if (row := await self._lock_recent_row(mysql, name)) and self._authors[row["born"]] == site:
                await mysql.rows(f"UPDATE fleet.{name} SET note={next(self._unique_values)} WHERE id = {row['id']}")
            return
        values = {"vessel": random.randint(1, len(ships)) if site == SHORE else ships.index(site) + 1}
        if name in PARENTS:
            if not (parent := await self._lock_recent_row(mysql, PARENTS[name])):
                return
            values = {"vessel": parent["vessel"], PARENTS[name]: parent["id"], "meant": parent["born"]}
        is_stray, table = random.random() < self._stray_share, mysql.server.tables[f"fleet.{name}"]
        key = next(self._stray_keys[site, name]) if is_stray else generate_key(mysql.server, table)
        await self._insert(mysql, site, name, id=key, **values)

    async def _lock_recent_row(self, mysql, name):
        """Locks and returns one of the table's latest rows, or None if it has none."""
        rows = await mysql.texts(f"SELECT born, id FROM fleet.{name}")
        key = int(self._random.choice(sorted(rows)[-3:])[1]) if rows else 0
        found = await mysql.rows(f"SELECT id FROM fleet.{name} WHERE id = {key} FOR UPDATE")
        return mysql.server.tables[f"fleet.{name}"].latest[key,] if found else None

    async def _insert(self, mysql, site, name, **values):
        values |= {"born": next(self._unique_values), "note": next(self._unique_values)}
        self._authors[values["born"]] = site
        await mysql.rows(
            f"INSERT INTO fleet.{name} ({','.join(values)}) VALUES ({','.join(map(str, values.values()))})"
        )

    async def _choose_decision(self, conflict):
        """Keeps both records. Any other conflict must settle by itself, and Hawser refuses this decision for it."""
        return {"keep_both": True}

    async def _read_outcome(self, session):
        self.history.conflicts = self._rows.conflicts = await records.read_evidence(session, _NAMES)
        for site, server in self.fleet.servers.items():
            for name in _NAMES:
                rows = filter(None, server.tables[f"fleet.{name}"].committed.values())
                self._rows.rows[site, name] = {row["id"]: row for row in rows}
