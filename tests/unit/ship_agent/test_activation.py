"""A ship that refuses one version also refuses those that could not run without it."""

from hawser.core.rules.plan import Assignment
from ship_agent.sync.activation import _refuse_dependents
from tests.unit.core.rules.family import TABLES, family

SHIP_TABLES = {table.name: table for table in TABLES.values()}


def assignment(number, name, /, **settings):
    rule, table = family(**{name: settings})[name]
    return Assignment(id=number, version=1, rule=rule, target=table, bindings={"vessel": "1"})


def test_the_rules_below_a_version_that_overlaps_a_refused_rules_earlier_one_are_refused_too():
    earlier = assignment(1, "unit", name="spares")
    new = [assignment(2, "unit", name="spares", filter={"state": 0}), assignment(3, "unit", filter={"state": 1})]
    new += [assignment(4, "step"), assignment(5, "job"), assignment(6, "person")]
    refused = {2: []}
    assert _refuse_dependents(new, {"spares": earlier}, SHIP_TABLES, refused) == [earlier]
    assert sorted(refused) == [2, 3, 4, 5]
    assert str(*refused[4]) == 'rule "step" follows rule "job", which the ship has refused.'
