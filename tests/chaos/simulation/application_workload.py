"""The workload for the column checker: an ordinary application.

It has related tables, counters, unique keys, cascades, moves between ships, and a schema migration.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from datetime import UTC, datetime

from hawser.site.mysql.connection import MySQLError
from hawser.store.conflicts import arbitration
from hawser.store.db.plans import PlanCache
from ship_agent.storage.records import ActiveRules, LatestOffer
from tests.chaos import checker, column_checker, records
from tests.chaos.history import SHORE, Table
from tests.chaos.simulation.catalog import Parent, Schema
from tests.chaos.simulation.workload import Workload


def _schema(int_columns, **keys):
    return Schema(dict.fromkeys(["id", "vessel", *int_columns.split()], "int") | {"edited": "datetime"}, **keys)


# Equipment has jobs, and a job has lines. A job's `born` is unique, so it tells two jobs with the same key apart.
# A line's `meant` is the `born` of the job that the line was written under.
SCHEMAS = {
    "equipment": _schema("name"),
    "job": _schema("equipment born title due", parents=(Parent("equipment", "equipment", cascades=False),)),
    "line": _schema("job meant note size", parents=(Parent("job", "job", cascades=True),)),
    "stock": _schema("part quantity note", unique=("vessel", "part")),
}
_MIGRATION = {"added": {"grade": 0}, "renamed": {"due": "due_date"}}
_FEATURES = ("collisions", "deletes", "moves", "migration")


class ApplicationWorkload(Workload):
    """Works either on equipment with its jobs and their lines, or on counters of stock.

    The seed chooses the tables, the conflict strategy, some of `_FEATURES`, and whether the captures have gaps.
    """

    def __init__(self, world, postgres):
        random = world.random
        names = random.choice([["equipment", "job", "line"]] * 3 + [["stock"]] * 2)
        private = names != ["stock"] or random.random() < 0.3
        tables = [Table(name, "down" if name == "equipment" else "both", private, loads=True) for name in names]
        super().__init__(world, postgres, tables, {name: SCHEMAS[name] for name in names})
        self._features = {feature for feature in _FEATURES if "job" in names and random.random() < 0.5}
        self._strategy = random.choice(["manual", "shore_wins", "last_write_wins"])
        self._unique_values = itertools.count(1000)
        if random.random() < 0.5:
            self._fault_kinds += ["gap"] * 8
            if "collisions" in self._features:
                # A key that both ends insert, each in a gap, is not known to collide until the rows are compared.
                self._sites_with_gaps = random.choice([[SHORE], self.history.ships])
        self._migrated, self._last_jobs, self._flags_at_leaving = set(), defaultdict(int), {}
        self._column_history = column_checker.ColumnHistory(self.history.ships, private)
        self.writes = self._column_history.writes

    def check(self):
        if self._world.faults["gap"] and "migration" in self._features:
            # A rename in a gap blocks the rule, and a checkpoint passes the changes whose keys wait for the catch-up.
            self.history.checkpoints.clear()
        return column_checker.check(self._column_history, self.history.results) + checker.check_transport(self.history)

    def _record_write(self, site, process, operation):
        table, (key,) = operation.table.name.removeprefix("fleet."), operation.key
        before, after = map(_with_original_names, (operation.before, operation.after))
        write = column_checker.Write(site, table, key, before, after, process.is_hawsers, operation.cascaded)
        if table == "job" and (not after or site not in (SHORE, f"ship-{after['vessel']}")):
            # A retained row is deleted later than it leaves, and the version that counts is the one when it left.
            flags = self._flags_at_leaving.pop((site, table, key), None) or {
                "unlisted": not self._lists_grade(site, lambda state: state.get(LatestOffer).wanted),
                "unsynced": not self._lists_grade(site, lambda state: state.get(ActiveRules).rules),
            }
            if after:
                self._flags_at_leaving[site, table, key] = flags
            elif "grade" in before:
                write = write._replace(**flags)
        else:
            self._flags_at_leaving.pop((site, table, key), None)
        self._column_history.writes.append(write)
        if table == "job":
            self._last_jobs[site, key // 100] = max(key % 100, self._last_jobs[site, key // 100])
        shown = [row and {name: value for name, value in row.items() if name != "edited"} for row in (before, after)]
        self._world.note(f"{process.name} writes {table} {key} on {site}: {shown[0]} > {shown[1]}")

    def _lists_grade(self, site, versions):
        """Returns whether a rule lists `grade` on the ship, or, for the shore, on every ship.

        `versions` picks the assignments to search from a ship's state.
        """
        states = [disk.state for ship, disk in self.fleet.disks.items() if site in (ship, SHORE)]
        return all(
            any(state.assignment(assignment_id).rule.listed("grade") for assignment_id in versions(state))
            for state in states
        )

    async def _prepare(self):
        mysql = await self.fleet.servers[SHORE].connect()
        for vessel in range(1, len(self.history.ships) + 1):
            if "fleet.stock" in mysql.server.tables:
                await self._change_stock(mysql, vessel)
                continue
            await self._insert(mysql, "equipment", id=vessel, vessel=vessel, name=next(self._unique_values))
            await self._add_job(mysql, SHORE)
            await self._add_line(mysql)
        mysql.close()
        await self._publish(self.history.tables)
        # The application is installed on a ship once its rows are there.
        await self._settle()
        self._world.note(f"features: {sorted(self._features)}")

    def _rule(self, table):
        rule = {"name": table.name, "table": f"fleet.{table.name}", "direction": table.direction}
        rule["priority"] = self._random.choice(["high", "normal", "normal", "normal", "low"])
        rule["columns"] = list(self.fleet.servers[SHORE].tables[f"fleet.{table.name}"].schema.columns)
        rule |= {"filter": {"vessel": "$node.vessel"}} if table.private else {}
        if table.direction == "both":
            conflict = {"strategy": self._strategy} | ({"column": "edited"} if "last" in self._strategy else {})
            conflict |= {"additive": ["quantity"]} if table.name == "stock" else {}
            rule |= {"conflict": conflict, "initial_load": "shore", "allow_cascade": True}
        return rule

    async def _publish_again(self):
        try:
            await self._publish([self._random.choice(self.history.tables)])
        except MySQLError:
            self._world.note("the shore's MySQL is down, so nothing is published")

    async def _migrate(self, site):
        """Runs the migration on the site, if the run has one and the site has not had it."""
        if "migration" in self._features and site not in self._migrated:
            self._migrated.add(site)
            server = self.fleet.servers[site]
            await server.alter("fleet.job", **_MIGRATION)
            ddl = "ALTER TABLE job ADD grade INT DEFAULT 0, RENAME COLUMN due TO due_date"
            self.fleet.captures[site].log_ddl(ddl)
            self._world.note(f"{site} is migrated")

    async def _after_faults(self):
        """Migrates the remaining sites, and publishes the rule with the new columns."""
        if "migration" in self._features:
            for site in self.fleet.servers:
                await self._migrate(site)
            # The shore's capture may or may not have seen the rename by then.
            outage_seconds = max(0, self.fleet.servers[SHORE].down_until - self._world.now())
            await asyncio.sleep(outage_seconds + self._random.choice([0, 2, 2]))
            await self._publish([table for table in self.history.tables if table.name == "job"])

    async def _write(self, site):
        if self._random.random() < 0.15:
            await self._migrate(site)
        await self._transact(site, lambda mysql: self._change(mysql, site))

    async def _change(self, mysql, site):
        """Makes one random change. An action that is only a table's name updates one tracked column there."""
        random, ships = self._random, self.history.ships
        if "fleet.stock" in mysql.server.tables:
            return await self._change_stock(
                mysql, random.randint(1, len(ships)) if site == SHORE else ships.index(site) + 1
            )
        actions = ["job"] * 4 + ["line"] * 3 + ["add line", "add line", "add job"]
        actions += ["delete job", "delete line"] * ("deletes" in self._features)
        actions += ["add job"] * ("collisions" in self._features)
        actions += ["move"] * ("moves" in self._features and site == SHORE)
        match random.choice(actions).split():
            case ["add", "job"]:
                return await self._add_job(mysql, site)
            case ["add", "line"]:
                return await self._add_line(mysql)
            case ["move"]:
                return await self._move(mysql)
            case ["delete", table]:
                return await mysql.rows(
                    f"DELETE FROM fleet.{table} WHERE id = {(await self._lock_random_row(mysql, table)).get('id')}"
                )
            case [table]:
                row = await self._lock_random_row(mysql, table)
                names = [name for name in row if _with_original_names({name: 0}).keys() <= column_checker.TRACKED]
                return row and await self._update(
                    mysql, table, row, **{random.choice(names): next(self._unique_values)}
                )

    async def _lock_random_row(self, mysql, name, where="TRUE"):
        """Locks and returns a random row, or an empty dict if there is none.

        It prefers the table's first few rows, so that the sites often write the same one.
        """
        keys = await mysql.texts(f"SELECT id FROM fleet.{name} WHERE {where}")
        key = int(self._random.choice(keys[:3] if self._random.random() < 0.7 else keys)[0]) if keys else 0
        found = await mysql.rows(f"SELECT id FROM fleet.{name} WHERE id = {key} FOR UPDATE")
        return mysql.server.tables[f"fleet.{name}"].latest[key,] if found else {}

    def _now_literal(self, mysql):
        """Returns the time on the server's own clock, as SQL."""
        moment = datetime.fromtimestamp(int(time.time() + mysql.server.clock_ahead_seconds), UTC)
        return f"'{moment:%Y-%m-%d %H:%M:%S}'"

    async def _insert(self, mysql, table, **values):
        values["edited"] = self._now_literal(mysql)
        await mysql.rows(
            f"INSERT INTO fleet.{table} ({','.join(values)}) VALUES ({','.join(map(str, values.values()))})"
        )

    async def _update(self, mysql, table, row, **values):
        assignments = ",".join(
            f"{name}={value}" for name, value in (values | {"edited": self._now_literal(mysql)}).items()
        )
        await mysql.rows(f"UPDATE fleet.{table} SET {assignments} WHERE id = {row['id']}")

    async def _add_job(self, mysql, site):
        """Inserts a job.

        With collisions, the shore and a ship each count on from that ship's last job that they had.
        """
        if equipment := await self._lock_random_row(mysql, "equipment"):
            vessel, born = self._vessel_of_child(mysql, equipment), next(self._unique_values)
            key = 100 * vessel + self._last_jobs[site, vessel] + 1 if "collisions" in self._features else born
            await self._insert(
                mysql,
                "job",
                id=key,
                vessel=vessel,
                equipment=equipment["id"],
                born=born,
                title=next(self._unique_values),
            )
            if key != born and mysql.in_transaction and self._last_jobs[site, vessel] >= key % 100:
                # That key came and went while the insert waited, and AUTO_INCREMENT would not give it out again.
                await mysql.rows("ROLLBACK")
                await mysql.rows("BEGIN")

    async def _add_line(self, mysql):
        if job := await self._lock_random_row(mysql, "job"):
            key, note = next(self._unique_values), next(self._unique_values)
            vessel = self._vessel_of_child(mysql, job)
            await self._insert(mysql, "line", id=key, vessel=vessel, job=job["id"], meant=job["born"], note=note)

    def _vessel_of_child(self, mysql, parent):
        """Returns the vessel that a new row gets. A ship writes its own, also under a parent that it only retains."""
        site = mysql.server.name
        return parent["vessel"] if site == SHORE else self.history.ships.index(site) + 1

    async def _move(self, mysql):
        """Moves equipment to another ship, with its jobs and their lines."""
        equipment = await self._lock_random_row(mysql, "equipment")
        vessel = equipment["vessel"] % len(self.history.ships) + 1
        await mysql.rows(f"UPDATE fleet.equipment SET vessel={vessel} WHERE id = {equipment['id']}")
        await self._move_jobs(mysql, equipment["id"], vessel)

    async def _move_jobs(self, mysql, equipment, vessel):
        await mysql.rows(f"UPDATE fleet.job SET vessel={vessel} WHERE equipment = {equipment}")
        for (job,) in await mysql.texts(f"SELECT id FROM fleet.job WHERE equipment = {equipment}"):
            await mysql.rows(f"UPDATE fleet.line SET vessel={vessel} WHERE job = {job}")

    async def _move_stray_jobs(self, key):
        """Moves the equipment's jobs to the ship that now has the equipment.

        The arbiter may have put a job on a ship just as its equipment left. That ship then cannot delete the equipment.
        """
        tables = self.fleet.servers[SHORE].tables
        vessel, jobs = tables["fleet.equipment"].committed[key,]["vessel"], tables["fleet.job"].committed.values()
        if any(job and job["equipment"] == key and job["vessel"] != vessel for job in jobs):
            await self._transact(SHORE, lambda mysql: self._move_jobs(mysql, key, vessel))

    async def _change_stock(self, mysql, vessel):
        """Inserts a stock, edits its note, or changes its quantity by a step."""
        vessel = vessel if self._column_history.private else 0
        part = self._random.randrange(2)
        # Small steps often leave equal rows on both ends. After a gap, two such steps cannot be told from one step that
        # was synced, so a run with gaps makes every step different.
        step = next(self._unique_values) ** 2 if "gap" in self._fault_kinds else self._random.choice([1, 1, -1, 5])
        if not (row := await self._lock_random_row(mysql, "stock", f"vessel={vessel} AND part={part}")):
            key, note = next(self._unique_values), next(self._unique_values)
            await self._insert(mysql, "stock", id=key, vessel=vessel, part=part, quantity=step, note=note)
        elif self._random.random() < 0.2:
            await self._update(mysql, "stock", row, note=next(self._unique_values))
        else:
            await mysql.rows(f"UPDATE fleet.stock SET quantity={row['quantity'] + step} WHERE id = {row['id']}")

    async def _choose_decision(self, conflict):
        """Returns a random decision that always merges a stock if it can, and keeps each row on its parent's ship."""
        async with self.fleet.database.transaction() as session:
            shown = await arbitration.show(session, PlanCache(), conflict.id, None)
        if (
            conflict.rule == "equipment"
            and "could not be applied" in conflict.summary
            and not self._world.injects_faults
        ):
            await self._move_stray_jobs(int(conflict.key))
        take = self._random.choice(_sides_to_take(conflict.rule, shown))
        choice = {"take": take}
        if take == "merged":
            clashing = [name for name in shown.clashing if name != "vessel"]
            choice["columns"] = {name: self._random.choice(["ship", "shore"]) for name in clashing}
        return choice | self._keep_on_parents_ship(conflict.rule, shown, take)

    def _keep_on_parents_ship(self, table, shown, take):
        """Returns the part of a decision that sets the row's vessel to its parent's, if that is needed."""
        parent, side = next(iter(SCHEMAS[table].parents), None), getattr(shown, take)
        if not (parent and side and side.row):
            return {}
        parents = self.fleet.servers[SHORE].tables[f"fleet.{parent.table}"].committed
        parent_row = parents.get((int(side.row[parent.column]),))
        vessel = str(parent_row["vessel"]) if parent_row else side.row["vessel"]
        if vessel != side.row["vessel"] or (take == "merged" and "vessel" in shown.clashing):
            return {"values": {"vessel": vessel}}
        return {}

    async def _read_outcome(self, session):
        names = [table.name for table in self.history.tables]
        self.history.conflicts = conflicts = await records.read_evidence(session, names)
        self._column_history.conflicts = [
            conflict._replace(
                ship=_with_original_names(conflict.ship),
                shore=_with_original_names(conflict.shore),
                row=_with_original_names(conflict.row),
                earlier=tuple(map(_with_original_names, conflict.earlier)),
            )
            for conflict in conflicts
        ]
        for conflict in self._column_history.conflicts:
            self._world.note(f"at the end: {conflict.table} {conflict.key}, {conflict}")
        for site, server in self.fleet.servers.items():
            for name in names:
                rows = filter(None, server.tables[f"fleet.{name}"].committed.values())
                self._column_history.rows[site, name] = {row["id"]: _with_original_names(row) for row in rows}


def _sides_to_take(table, shown):
    """Returns the values of `take` that the arbiter chooses among."""
    if shown.merged and table == "stock":
        return ["merged"]
    sides = ["shore"] if table == "equipment" else ["ship", "shore"]
    return ["merged", *sides] if shown.merged and shown.ancestor else sides


def _with_original_names(row):
    """Returns the row with the column names from before the migration, which are the ones that the checker knows."""
    original = {new: old for old, new in _MIGRATION["renamed"].items()}
    return row and {original.get(name, name): value for name, value in row.items()}
