"""Sample columns, tables, rules and changes for the tests that run in memory."""

import re

from hawser.core.rows.schema import Column, Table, TableName
from hawser.core.rules.mapping import Mapper, selects
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.rules import Rule


def column(definition, name="c", **more):
    """Returns a column whose type is written as in CREATE TABLE, such as `decimal(5,2) unsigned` or `enum(a,b)`."""
    type, arguments, unsigned = re.fullmatch(r"(\w+)(?:\((.*)\))?( unsigned)?", definition).groups()
    parts = arguments.split(",") if arguments else []
    if type in ("enum", "set"):
        sizes = {"labels": tuple(parts)}
    else:
        sizes = dict(zip(["scale"] if "time" in type else ["length", "scale"], map(int, parts), strict=False))
    text = {"charset": "utf8mb4", "charset_width": 4} if type.endswith(("char", "text")) else {}
    return Column(name, type, unsigned=bool(unsigned), **sizes | text | more)


def table(name="job", key=("id",), **definitions):
    """Returns a table in the database `fleet`. Each keyword is a column's name, and its value the column's type."""
    return Table(
        TableName("fleet", name), tuple(column(text, column_name) for column_name, text in definitions.items()), key
    )


JOB = table(id="int", title="varchar(20)", hours="int", due="datetime", pay="int")
LISTED = ["id", "title", "hours"]
BOTH = {"direction": "both", "conflict": "manual", "initial_load": "shore"}


def rule(**settings):
    defaults = {"name": "jobs", "table": "fleet.job", "direction": "up", "priority": "normal", "columns": LISTED}
    return Rule.model_validate(defaults | settings)


def plan(target=JOB, node="ship-1", **settings):
    return Plan(Assignment(id=1, version=1, rule=rule(**settings), target=target, bindings={"id": node}))


class Source:
    """A ship that turns its writes into changes. Its rule must not filter on text, which only MySQL can compare."""

    def __init__(self, plan, source_table=JOB):
        self.mapper, self.stale, self.seq = Mapper(plan, source_table, "ship"), {}, 0

    def write(self, before, after, **options):
        """Returns the change for a write, if any. A row has the listed columns, then those only the filter names."""
        selected = [selects(self.mapper.filter, row, {}) for row in (before, after)]
        draft, stale = self.mapper.draft(before, after, *selected, lambda key: self.stale.pop(key, None), **options)
        if stale:
            self.stale[stale.key] = stale.baseline
        if draft is None:
            return None
        self.seq += 1
        return draft.to_change(self.seq, 1, (1, self.seq, 0), 0)
