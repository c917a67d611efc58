"""The workload for the row checker: unrelated rows with one value each, under every kind of rule."""

import itertools
import time
from random import Random

from hawser.site.mysql.connection import MySQLError
from tests.chaos import checker, records
from tests.chaos.history import SHORE, Row, Table, Write
from tests.chaos.simulation.catalog import Schema
from tests.chaos.simulation.stores import CLOCK_STEP_SECONDS
from tests.chaos.simulation.workload import Workload

_SCHEMA = Schema({"id": "int", "vessel": "int", "value": "int", "noise": "varbinary", "extra": "int"})


class RowsWorkload(Workload):
    """Inserts, updates, moves and deletes a few rows in up to three tables, and publishes new rule versions.

    The column `noise` makes rows larger. A later version of a rule may add the column `extra`.
    """

    def __init__(self, world, postgres):
        random = world.random
        tables = [
            Table("shared", "both", private=False, loads=random.random() < 0.3),
            Table("orders", "both", private=True, loads=random.random() < 0.3),
            Table("readings", "up", private=True, loads=random.random() < 0.5, coalesces=random.random() < 0.5),
            Table(
                "notices",
                "down",
                private=random.random() < 0.5,
                loads=random.random() < 0.5,
                coalesces=random.random() < 0.5,
            ),
        ]
        tables = sorted(random.sample(tables, random.choice([1, 2, 2, 3])))
        super().__init__(world, postgres, tables, {table.name: _SCHEMA for table in tables})
        self.writes = self.history.writes
        self._unique_values = itertools.count(100)
        self._tables_listing_extra = set()
        self._keys_per_vessel, self._noise_bytes = random.choice([1, 2, 4]), random.choice([0, 0, 20, 1500])
        # With few values, a row comes back to what it was, and its digest hides that it was written.
        self._repeats_values = random.random() < 0.4
        self._pace_seconds *= (1 + self._repeats_values) / 2

    def check(self):
        return checker.check(self.history)

    def _record_write(self, site, process, operation):
        table, before, after = operation.table.name.removeprefix("fleet."), operation.before, operation.after
        images = [row and Row(row["vessel"], row["value"]) for row in (before, after)]
        # A write in which a load only fills in the added column `extra` is not recorded.
        if not (process.is_hawsers and images[0] == images[1] and before["extra"] != after["extra"]):
            (key,), under_rule = operation.key, (site, table) in self._under_rule
            self.history.writes.append(Write(site, table, key, *images, process.is_hawsers, time.time(), under_rule))
            self._world.note(f"{process.name} writes {table} {key} on {site}: {images[0]} > {images[1]}")

    async def _prepare(self):
        for table in self.history.tables:
            if not table.loads:
                continue
            sites = [SHORE] if table.direction == "both" else self._writers(table)
            for site in sites * 4:
                await self._transact(site, lambda mysql, site=site, table=table: self._change_row(mysql, site, table))
        await self._publish(self.history.tables)

    def _writers(self, table):
        """Returns the sites whose applications write to the table."""
        return [SHORE] * (table.direction != "up") + self.history.ships * (table.direction != "down")

    async def _write(self, site):
        """Writes to a table whose rule is active on the site, or whose initial load will carry the row."""
        tables = [
            table
            for table in self.history.tables
            if site in self._writers(table)
            and ((site, table.name) in self._under_rule or (table.loads and (site == SHORE or table.direction == "up")))
        ]
        if tables:
            await self._transact(site, lambda mysql: self._change_row(mysql, site, self._random.choice(tables)))

    async def _change_row(self, mysql, site, table):
        """Inserts, deletes, moves to another ship, or updates one random row."""
        random, ships, name = self._random, self.history.ships, f"fleet.{table.name}"
        vessel = (random.randrange(len(ships)) if site == SHORE else ships.index(site)) + 1 if table.private else 0
        key = 10 * vessel + random.randrange(self._keys_per_vessel)
        value = random.randrange(2) if self._repeats_values else next(self._unique_values)
        stored = await mysql.texts(f"SELECT vessel, value FROM {name} WHERE id = {key} FOR UPDATE")
        noise = f"x'{Random(value).randbytes(self._noise_bytes).hex()}'"
        if not stored:
            values = f"({key}, {vessel}, {value}, {noise}, {value + 1})"
            await mysql.rows(f"INSERT INTO {name} (id, vessel, value, noise, extra) VALUES {values}")
        elif random.random() < 0.15:
            await mysql.rows(f"DELETE FROM {name} WHERE id = {key}")
        elif site == SHORE and table.private and random.random() < 0.15:
            await mysql.rows(f"UPDATE {name} SET vessel = {int(stored[0][0]) % len(ships) + 1} WHERE id = {key}")
        elif value != int(stored[0][1]):
            await mysql.rows(
                f"UPDATE {name} SET value = {value}, noise = {noise}, extra = {value + 1} WHERE id = {key}"
            )

    def _rule(self, table):
        random = self._random
        rule = {"name": table.name, "table": f"fleet.{table.name}", "direction": table.direction}
        rule["priority"] = random.choice(["high", "normal", "low"])
        rule["columns"] = ["id", "vessel", "value", "noise", *["extra"] * (table.name in self._tables_listing_extra)]
        rule["initial_load"] = "none" if not table.loads else "ship" if table.direction == "up" else "shore"
        rule |= {"filter": {"vessel": "$node.vessel"}} if table.private else {}
        rule |= {"conflict": random.choice(["manual", "shore_wins"])} if table.direction == "both" else {}
        return rule | ({"coalesce": random.random() < 0.8} if table.coalesces else {})

    async def _publish_again(self):
        table, before = self._random.choice(self.history.tables), set(self._tables_listing_extra)
        if table.direction != "both" and table.loads and self._random.random() < 0.5:
            self._tables_listing_extra.add(table.name)
        try:
            await self._publish([table])
        except MySQLError:
            self._tables_listing_extra = before

    async def _choose_decision(self, conflict):
        return {"take": self._random.choice(["ship", "shore"])}

    async def _read_outcome(self, session):
        history, names = self.history, [table.name for table in self.history.tables]
        history.conflicts = await records.read_conflicts(session, names, CLOCK_STEP_SECONDS)
        for site, server in self.fleet.servers.items():
            for name in names:
                for row in filter(None, server.tables[f"fleet.{name}"].committed.values()):
                    extra = row["extra"] if name in self._tables_listing_extra else None
                    history.rows[site, name, row["id"]] = row["vessel"], row["value"], extra, row["noise"]
