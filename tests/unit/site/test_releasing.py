"""A ship deletes a retained row once nothing refers to it, at a cost that does not grow with the retained rows."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from hawser.core.apply.replies import ApplyNote
from hawser.core.rows.changes import ApplyStatus, Operation
from hawser.core.rows.leaving import RETAINED, pack_update
from hawser.core.rules.mapping import ChangeDraft
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.related.chain import resolve_chains
from hawser.site.apply import releasing
from hawser.site.apply.retention import Retention
from hawser.site.apply.writes import BoundChange
from hawser.site.mysql.statements import TargetTable
from ship_agent.storage.retained_rows import StoredRetainedRows
from ship_agent.storage.state import ShipState
from tests.unit.core.rules.family import TABLES, family, stored

RULES, PAGE = stored(family()), 4
KEYS = [key for table in TABLES.values() for key in table.foreign_keys]


def with_relations(table):
    referrers = tuple(key for key in KEYS if key.parent == table.name)
    return replace(table, referrers=referrers, parents=tuple(key.parent for key in table.foreign_keys))


def bound(name):
    (rule, target), parents = RULES[name], resolve_chains(name, RULES)
    plan = Plan(Assignment(id=1, version=1, rule=rule, target=target, bindings={"vessel": "1"}, parents=parents))
    above = [TABLES[link.table.table] for link in parents.ship.links]
    return TargetTable(plan, with_relations(TABLES[name]), "ship", above)


class ModelShip:
    """Ship 1, whose tables have only integers, so that SQLite can stand in for its MySQL. It also binds the plans."""

    def __init__(self, state):
        self.mysql, self.store, self.queries = self, StoredRetainedRows(state), 0
        self._targets = {name: bound(name) for name in TABLES}
        self._database = sqlite3.connect(":memory:")
        for name, table in TABLES.items():
            self._database.execute(f"CREATE TABLE {name} ({','.join(column.name for column in table.columns)})")

    async def bind(self, plan):
        return self._targets[plan.rule.name]

    async def rows(self, sql):
        self.queries += 1
        found = self.sql(sql.replace("`fleet`.", "").removesuffix(" FOR UPDATE"))
        return [tuple(None if cell is None else b"%d" % cell for cell in row) for row in found]

    async def run(self, statements):
        for statement in statements:
            await self.rows(statement)

    def sql(self, sql):
        return self._database.execute(sql).fetchall()

    def ids(self, name):
        return [key for (key,) in self.sql(f"SELECT id FROM {name} ORDER BY id")]

    async def apply(self, *commands):
        """Applies commands in one transaction. Each is a table, a key, and "leave", "delete" or "return"."""
        changes, notes = [], {}
        for seq, (name, key, verb) in enumerate(commands):
            leaving = pack_update((key, 2), [1] if name == "unit" else []) if verb == "leave" else None
            operation = Operation.INSERT if verb == "return" else Operation.DELETE
            change = ChangeDraft(operation, (key,), leaving=leaving).to_change(seq, 1, (), 0)
            changes.append(BoundChange(self._targets[name], change))
        releaser = releasing.Releaser(self, self.store, [target.plan for target in self._targets.values()])
        await releaser.before(changes)
        for target, change in (each for each in changes if each.change.operation == Operation.DELETE):
            rows = await target.lock(self, [change.key])
            if rows and await Retention(self, self.store).retains(target, change, rows[0]):
                notes[change.seq] = ApplyNote(ApplyStatus.APPLIED, RETAINED)
            else:
                await self.rows(target.delete([change.key]))
        await releaser.after(changes, notes)

    async def retain(self, keys):
        """Adds a unit, a job and a step under each key. The unit and the job then leave, and are retained."""
        for key in keys:
            self.sql(f"INSERT INTO unit VALUES ({key}, 1, 0, 0)")
            self.sql(f"INSERT INTO job VALUES ({key}, {key}, NULL, 0, 0)")
            self.sql(f"INSERT INTO step VALUES ({key}, {key}, 0)")
        await self.apply(*((name, key, "leave") for name in ("job", "unit") for key in keys))


@pytest.fixture
def ship(tmp_path, monkeypatch):
    monkeypatch.setattr(releasing, "_KEYS_PER_QUERY", PAGE)
    with closing(ShipState(tmp_path, create=True)) as state:
        yield ModelShip(state)


async def test_the_last_referring_row_takes_the_retained_rows_above_it_along_however_many_others_there_are(ship):
    queries = []
    for keys in (range(10, 20), range(20, 80)):
        await ship.retain(keys)
        ship.queries = 0
        await ship.apply(("step", keys[-1], "delete"))
        queries.append(ship.queries)
    assert ship.ids("unit") == ship.ids("job") == [*range(10, 19), *range(20, 79)]
    assert queries[1] <= queries[0] < 20


async def test_a_row_that_is_retained_and_released_in_one_transaction_is_deleted(ship):
    await ship.retain([1])
    ship.sql("INSERT INTO unit VALUES (2, 1, 0, 0)")
    ship.sql("INSERT INTO job VALUES (2, 2, NULL, 0, 0)")
    await ship.apply(("unit", 2, "leave"), ("job", 2, "delete"))
    assert ship.ids("unit") == [1]


async def test_rows_that_the_ship_has_released_itself_are_deleted_in_turn_unless_they_are_edited(ship):
    await ship.retain(range(3 * PAGE))
    ship.sql("DELETE FROM step")
    ship.sql("UPDATE job SET note = 1 WHERE id = 5")
    for _ in range(6):
        await ship.apply(("step", 99, "delete"), ("job", 99, "delete"))
    assert (ship.ids("unit"), ship.ids("job")) == ([5], [5])
    assert (ship.store.keys("unit"), ship.store.keys("job"), ship.store.rules()) == ([(5,)], [(5,)], ["job", "unit"])


async def test_a_row_that_returns_before_its_parent_is_not_deleted(ship):
    await ship.retain([1])
    await ship.apply(("step", 1, "delete"), ("job", 1, "return"))
    assert (ship.ids("unit"), ship.ids("job")) == ([1], [1])


async def test_the_records_of_a_retired_rule_and_of_a_version_with_another_key_are_forgotten(ship):
    for rule, key in (("retired", (1,)), ("job", ()), ("job", (1, 2)), ("job", ("a",))):
        ship.store.put(rule, key, {})
    await ship.apply(("step", 1, "delete"))
    assert ship.store.rules() == []
