"""The records of retained rows outlive rule versions, and a later version may identify its rows by another key."""

from contextlib import closing
from types import SimpleNamespace

from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.related.chain import resolve_chains
from hawser.site.apply.retention import retained_parents
from hawser.site.mysql.statements import TargetTable
from ship_agent.storage.retained_rows import StoredRetainedRows
from ship_agent.storage.state import ShipState
from tests.unit.core.rules.family import TABLES, family, stored

RULES = stored(family())


def plan(name):
    (rule, target), parents = RULES[name], resolve_chains(name, RULES)
    return Plan(Assignment(id=1, version=1, rule=rule, target=target, bindings={"vessel": "1"}, parents=parents))


async def bind(own):
    return TargetTable(own, TABLES[own.rule.name], "ship")


async def test_a_key_that_no_longer_suits_its_rule_is_forgotten_and_reaches_no_query(tmp_path):
    with closing(ShipState(tmp_path, create=True)) as state:
        store = StoredRetainedRows(state)
        for rule, key in (("unit", (7,)), ("unit", ()), ("unit", (1, 2)), ("job", ("a",))):
            store.put(rule, key, {})
        conditions = await retained_parents(SimpleNamespace(bind=bind), plan("step"), store, list(map(plan, TABLES)))
        assert (conditions, store.keys("unit"), store.keys("job")) == ({"unit": "`id`=7"}, [(7,)], [])
