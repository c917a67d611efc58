"""Columns, a table, rules and changes for the tests that work in memory."""

import re

from hawser.core.rows.changes import Change
from hawser.core.rows.schema import Column, Table, TableName
from hawser.core.rules.mapping import Mapper, selects
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.rules import Rule


def column(definition, name="c", **more):
    """Reads a type as CREATE TABLE has it, such as `decimal(5,2) unsigned` or `enum(a,b)`."""
    type, arguments, unsigned = re.fullmatch(r"(\w+)(?:\((.*)\))?( unsigned)?", definition).groups()
    parts = arguments.split(",") if arguments else []
    if type in ("enum", "set"):
        sizes = {"labels": tuple(parts)}
    else:
        sizes = dict(zip(["scale"] if "time" in type else ["length", "scale"], map(int, parts), strict=False))
    text = {"charset": "utf8mb4", "charset_width": 4} if type.endswith(("char", "text")) else {}
    return Column(name, type, unsigned=bool(unsigned), **sizes | text | more)


def table(name="job", key=("id",), **definitions):
    return Table(TableName("fleet", name), tuple(column(text, each) for each, text in definitions.items()), key)


JOB = table(id="int", title="varchar(20)", hours="int", due="datetime", pay="int")
LISTED = ["id", "title", "hours"]
BOTH = {"direction": "both", "conflict": "manual", "initial_load": "shore"}


def rule(**settings):
    defaults = {"name": "jobs", "table": "fleet.job", "direction": "up", "priority": "normal", "columns": LISTED}
    return Rule.model_validate(defaults | settings)


def plan(target=JOB, node="ship-1", **settings):
    return Plan(Assignment(id=1, version=1, rule=rule(**settings), target=target, bindings={"id": node}))


class Source:
    """A ship that makes changes of its writes. No filter here may test text, which only MySQL can compare."""

    def __init__(self, plan, source_table=JOB):
        self.mapper, self.stale, self.seq = Mapper(plan, source_table, "ship"), {}, 0

    def write(self, before, after, **options):
        """Takes rows of the listed columns, followed by those that only the filter names."""
        inside = [selects(self.mapper.filter, row, {}) for row in (before, after)]
        draft, stale = self.mapper.draft(before, after, *inside, lambda key: self.stale.pop(key, None), **options)
        if stale:
            self.stale[stale.key] = stale.baseline
        if draft is None:
            return None
        self.seq += 1
        return Change(self.seq, 1, position=(1, self.seq, 0), committed_ms=0, **draft._asdict())
