"""Tables and rules in which only a unit says whose it is. A job follows its unit, and a step its job."""

from dataclasses import replace

from hawser.core.rows.schema import ForeignKey, TableName
from hawser.core.rules.plan import mapped_part
from tests.unit.samples import rule, table


def child(name, parents, key=("id",), **more):
    """Returns a table with an id. `parents` has the table that each further column refers to."""
    made = table(name, key, id="int", **dict.fromkeys(parents, "int"), **more)
    keys = (ForeignKey(made.name, (own,), TableName("fleet", parent), ("id",)) for own, parent in parents.items())
    return replace(made, foreign_keys=tuple(keys))


TABLES = {
    "person": table("person", id="int", vessel="int"),
    "unit": table("unit", id="int", vessel="int", state="int", note="int"),
    "job": child("job", {"unit": "unit", "person": "person"}, state="int", note="int"),
    "step": child("step", {"job": "job"}, note="int"),
}
BY_SHIP = {"filter": {"vessel": "$node.vessel"}}
_SETTINGS = {
    "person": BY_SHIP,
    "unit": BY_SHIP,
    "job": {"follows": {"column": "unit", "rule": "unit"}},
    "step": {"follows": {"column": "job", "rule": "job"}},
}


def family(tables=None, **overrides):
    """Returns each rule with the shore's table, by name. The rules go down. `overrides` are settings by rule."""
    rules = {}
    for name, own in (TABLES | (tables or {})).items():
        columns = [column.name for column in own.columns]
        settings = {"name": name, "table": str(own.name), "direction": "down", "columns": columns}
        rules[name] = rule(**settings | _SETTINGS.get(name, {}) | overrides.get(name, {})), own
    return rules


def stored(rules):
    """Returns the rules with only as much of each table as a stored version has."""
    return {name: (own, mapped_part(own, whole)) for name, (own, whole) in rules.items()}
