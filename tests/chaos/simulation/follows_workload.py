"""The workload for the scope checker: tables that follow a parent, moves, and rows that are referred to."""

import itertools
from contextlib import suppress
from unittest.mock import patch

from hawser.core.base.errors import InvalidInputError
from hawser.core.operator.loads import SnapshotQuery, Verification
from hawser.site.mysql.connection import MySQLError
from hawser.store.conflicts import arbitration
from hawser.store.db.plans import PlanCache
from hawser.store.rules import loads
from tests.chaos import checker, column_checker, records, scope_checker
from tests.chaos.history import SHORE, Table
from tests.chaos.scope_checker import PARENTS
from tests.chaos.simulation.catalog import Parent, Schema
from tests.chaos.simulation.workload import Workload

FALSE_DIFFERENCE = "verification differs"
_FEATURES = ("deletes", "new parents", "late loads", "verifications", "paged moves", "gaps")
_TWO_WAY_TABLES = ["", "line tag", "job line tag", "job line tag", "person unit job line tag"]


def _schema(columns, *parents, **keys):
    return Schema(dict.fromkeys([*columns.split(), "note", "size"], "int"), parents=parents, **keys)


def _schemas(cascades):
    under_job = Parent("job", "job", cascades)
    return {
        "person": _schema("id vessel"),
        "unit": _schema("id vessel"),
        "job": _schema("id unit person", Parent("unit", "unit", False), Parent("person", "person", False)),
        "line": _schema("id job", under_job),
        "tag": _schema("label job", under_job, key=("label", "job")),
    }


class FollowsWorkload(Workload):
    """Works on jobs with their lines and tags, while the shore moves units and people between the ships.

    The seed chooses which rules are two-way, their strategy, whether a job's delete cascades, and some of `_FEATURES`.
    A tag has no primary key, so its rule has a `key`.
    """

    def __init__(self, world, postgres):
        random = world.random
        self._schemas = _schemas(cascades=random.random() < 0.7)
        self._two_way = two_way = random.choice(_TWO_WAY_TABLES).split()
        tables = [Table(name, "both" if name in two_way else "down", True, loads=True) for name in self._schemas]
        super().__init__(world, postgres, tables, self._schemas)
        self._features = {feature for feature in _FEATURES if random.random() < 0.4}
        self._strategy, self._unique_values = random.choice(["manual", "shore_wins"]), itertools.count(1000)
        self._fault_kinds += ["capture"] * 2 + ["gap"] * 4 * ("gaps" in self._features)
        self._rows = column_checker.ColumnHistory(self.history.ships, private=True)
        self.writes, self._differences = self._rows.writes, []

    def joined(self):
        stack = super().joined()
        if "paged moves" in self._features:
            # The tables are so small that each move would otherwise fit into one step of intake.
            stack.enter_context(patch("hawser.site.capture.following.carrying.WHOLE_TRANSACTION_CHANGES", 2))
        return stack

    def check(self):
        broken = scope_checker.check(self._rows, self.history.results) + checker.check_transport(self.history)
        return broken + self._differences

    def _record_write(self, site, process, operation):
        table, key = operation.table.name.removeprefix("fleet."), operation.key[0]
        before, after = operation.before, operation.after
        self.writes.append(
            column_checker.Write(site, table, key, before, after, process.is_hawsers, operation.cascaded)
        )
        self._world.note(f"{process.name} writes {table} {key} on {site}: {before} > {after}")

    async def _prepare(self):
        """Gives each ship two families of rows. The one whose keys are the vessel's number is left alone."""
        mysql = await self.fleet.servers[SHORE].connect()
        for vessel in range(1, len(self.history.ships) + 1):
            for key in (vessel, next(self._unique_values)):
                await self._insert(mysql, "person", key, vessel=vessel)
                await self._insert(mysql, "unit", key, vessel=vessel)
                await self._insert(mysql, "job", key, unit=key, person=key)
                await self._insert(mysql, "line", key, job=key)
                await self._insert(mysql, "tag", key, job=key)
            await self._insert(mysql, "unit", next(self._unique_values), vessel=vessel)
        mysql.close()
        await self._publish(self.history.tables)
        if "late loads" not in self._features:
            await self._settle()
        self._world.note(f"features: {sorted(self._features)}")

    def _rule(self, table):
        name, schema = table.name, self._schemas[table.name]
        rule = {"name": name, "table": f"fleet.{name}", "direction": table.direction, "columns": list(schema.columns)}
        rule |= {"priority": self._random.choice(["high", "normal", "normal", "low"]), "initial_load": "shore"}
        if parent := PARENTS.get(name):
            rule["follows"] = {"column": parent, "rule": parent}
        else:
            rule["filter"] = {"vessel": "$node.vessel"}
        rule |= {} if schema.has_primary_key else {"key": list(schema.key)}
        return rule | {"allow_cascade": True} | ({"conflict": self._strategy} if table.direction == "both" else {})

    async def _publish_again(self):
        """Publishes a rule again, or verifies it."""
        table = self._random.choice(self.history.tables)
        with suppress(MySQLError, InvalidInputError):
            if "verifications" in self._features and self._random.random() < 0.7:
                await self._verify(table.name)
            else:
                await self._publish([table])

    async def _verify(self, rule):
        """Starts a verification of the rule on each ship, and returns their ids."""
        async with self.fleet.database.transaction() as session:
            return [snapshot.id for snapshot in await loads.verify(session, Verification(rule=rule), "admin")]

    async def _write(self, site):
        """Writes on the shore, or on a ship that runs all the rules."""
        if site == SHORE or all((site, name) in self._under_rule for name in self._schemas):
            await self._transact(site, lambda mysql: self._change(mysql, site))

    async def _change(self, mysql, site):
        """Makes one random change, in a table that the site may write."""
        actions = ["edit person", "edit unit", "edit job", "edit job", "edit line", "edit line", "edit tag"]
        actions += ["add job", "add line", "add line", "add tag", "assign job", "assign job"]
        actions += ["delete line", "delete tag"] * ("deletes" in self._features)
        # A job's delete also cascades into the lines that a load has yet to bring to its ship.
        actions += ["delete job"] * (
            "deletes" in self._features and (site == SHORE or "late loads" not in self._features)
        )
        actions += ["reparent job", "reparent line"] * 2 * ("new parents" in self._features)
        actions += ["move unit", "move unit", "move person"] * 3 * (site == SHORE)
        writable = {table.name for table in self.history.tables if site == SHORE or table.direction == "both"}
        if not (actions := [action.split() for action in actions if action.split()[1] in writable]):
            return
        verb, name = self._random.choice(actions)
        if verb == "add":
            await self._add(mysql, name)
        elif row := await self._lock_random_row(mysql, name):
            where = f"WHERE {self._key_of(name)} = {row[self._key_of(name)]}"
            if verb == "delete":
                await mysql.rows(f"DELETE FROM fleet.{name} {where}")
            elif values := await self._new_values(mysql, verb, name, row):
                await mysql.rows(f"UPDATE fleet.{name} SET {','.join(map('='.join, values.items()))} {where}")

    async def _new_values(self, mysql, verb, name, row):
        """Returns an update's values as SQL, by column. Any update may also edit a tracked column."""
        random = self._random
        edit = {random.choice(["note", "size"]): str(next(self._unique_values))}
        if verb == "edit":
            return edit
        edit = edit if random.random() < 0.3 else {}
        if verb == "move":
            return edit | {"vessel": str(row["vessel"] % len(self.history.ships) + 1)}
        if verb == "assign":
            return edit | {"person": await self._random_person(mysql)}
        parent = await self._lock_random_row(mysql, PARENTS[name])
        return parent and edit | {PARENTS[name]: str(parent["id"])}

    async def _add(self, mysql, name):
        if parent := await self._lock_random_row(mysql, PARENTS[name]):
            values = {"person": await self._random_person(mysql)} if name == "job" else {}
            await self._insert(mysql, name, next(self._unique_values), **values, **{PARENTS[name]: parent["id"]})

    async def _random_person(self, mysql):
        """Returns NULL, or the id of any person that the site has. On the shore that may be another ship's."""
        person = self._random.random() < 0.7 and await self._lock_random_row(mysql, "person")
        return str(person["id"]) if person else "NULL"

    def _key_of(self, name):
        return self._schemas[name].key[0]

    async def _lock_random_row(self, mysql, name):
        """Locks and returns a random row that is not to be left alone, or None."""
        column = self._key_of(name)
        keys = await mysql.texts(f"SELECT {column} FROM fleet.{name} WHERE {column} >= 1000")
        key = self._random.choice(keys)[0] if keys else 0
        names = list(self._schemas[name].columns)
        found = await mysql.rows(f"SELECT {','.join(names)} FROM fleet.{name} WHERE {column} = {key} FOR UPDATE")
        return {name: value and int(value) for name, value in zip(names, found[0], strict=True)} if found else None

    async def _insert(self, mysql, name, key, **values):
        values |= {self._key_of(name): key, "note": next(self._unique_values)}
        await mysql.rows(
            f"INSERT INTO fleet.{name} ({','.join(values)}) VALUES ({','.join(map(str, values.values()))})"
        )

    async def _choose_decision(self, conflict):
        """Returns a random decision. Under a one-way rule, only the shore's row would make the ends equal."""
        if conflict.rule not in self._two_way:
            return {"take": "shore"}
        async with self.fleet.database.transaction() as session:
            shown = await arbitration.show(session, PlanCache(), conflict.id, None)
        take = self._random.choice(["ship", "shore", *["merged"] * bool(shown.merged and shown.ancestor)])
        clashing = shown.clashing if take == "merged" else ()
        return {"take": take, "columns": {name: self._random.choice(["ship", "shore"]) for name in clashing}}

    async def _after_settling(self):
        """Sends each ship one more command in each table, and verifies one rule.

        A ship deletes a retained row only when it next applies a command to a table that refers to it.
        """
        mysql = await self.fleet.servers[SHORE].connect()
        for name, vessel in itertools.product(PARENTS, range(1, len(self.history.ships) + 1)):
            await mysql.rows(
                f"UPDATE fleet.{name} SET note={next(self._unique_values)} WHERE {self._key_of(name)} = {vessel}"
            )
        mysql.close()
        await self._settle()
        if "verifications" in self._features:
            identifiers = await self._verify(self._random.choice(list(self._schemas)))
            await self._settle()
            async with self.fleet.database.session() as session:
                for found in await loads.with_ids(session, identifiers):
                    if found.state != "done" or found.missing or found.extra or found.different:
                        self._differences.append((FALSE_DIFFERENCE, f"{found.rule} on {found.node}: {found.summary}"))

    async def _read_outcome(self, session):
        self.history.conflicts = self._rows.conflicts = await records.read_evidence(session, list(self._schemas))
        for conflict in self._rows.conflicts:
            self._world.note(f"at the end: {conflict.table} {conflict.key}, {conflict}")
        for found in await loads.find(session, SnapshotQuery()):
            times = " to ".join(f"{at:%M:%S}" for at in (found.created_at, found.finished_at) if at)
            self._world.note(
                f"{found.purpose} {found.direction} of {found.rule} on {found.node}, {times}: {found.summary}"
            )
        for site, server in self.fleet.servers.items():
            for name in self._schemas:
                rows = server.tables[f"fleet.{name}"].committed
                self._rows.rows[site, name] = {key[0]: row for key, row in rows.items() if row}
