"""Settings of a rule that do not go together."""

from collections.abc import Iterator

from hawser.core.errors import RulePath, suggest
from hawser.core.filters import conditions
from hawser.core.rules import Rule
from hawser.core.schema import Kind, Table

Finding = tuple[RulePath, str]


def setting_findings(rule: Rule, shore_table: Table) -> Iterator[Finding]:
    yield from _two_way_findings(rule) if rule.two_way else _one_way_findings(rule)
    listed = [name for item in rule.columns if (name := item.name_on(rule.source))]
    if rule.business_time and not rule.listed(rule.business_time):
        advice = suggest(rule.business_time, listed, "List it under columns.")
        yield ("business_time",), f'takes its business time from "{rule.business_time}", which is not listed. {advice}'
    name, where = rule.policy.column, ("conflict", "column")
    if rule.policy.strategy != "last_write_wins":
        if name:
            yield where, f"names a conflict column, which {rule.policy.strategy} does not use. Remove it."
    elif not name:
        yield where, "needs the column that holds the time of a write: {strategy: last_write_wins, column: updated_at}."
    elif not (item := rule.listed(name)):
        yield where, f'compares "{name}", which is not listed. {suggest(name, listed, "List it under columns.")}'
    elif (column := shore_table[item.target]).kind not in (Kind.DATE, Kind.DATETIME) or column.generated:
        kind = "generated" if column.generated else column
        yield where, f'compares "{name}", which is {kind}. Name a DATETIME or TIMESTAMP that each write sets.'


def _one_way_findings(rule: Rule) -> Iterator[Finding]:
    if rule.initial_load not in (None, "none", rule.source):
        message = f"goes {rule.direction}, so it cannot start from the {rule.initial_load}'s rows."
        yield ("initial_load",), f"{message} Use initial_load: none."
    if rule.conflict and rule.on_drift == "overwrite":
        yield ("conflict",), "has on_drift: overwrite, so it never has a conflict to decide. Keep one of the two."


def _two_way_findings(rule: Rule) -> Iterator[Finding]:
    if not rule.conflict:
        advice = "Add conflict: manual, shore_wins or {strategy: last_write_wins, column: updated_at}."
        yield ("direction",), f'goes both ways, so it needs "conflict". {advice}'
    if not rule.initial_load:
        yield (
            ("direction",),
            'goes both ways, so it needs "initial_load". Say whose rows start it: shore, ship or none.',
        )
    if rule.on_drift == "overwrite":
        yield ("on_drift",), "goes both ways, so neither end may simply overwrite the other. Remove on_drift."
    for condition in conditions(rule.row_filter):
        item = rule.listed(condition.column)
        if not item or not item.ship or item.transform:
            message = f'goes both ways, so both ends must be able to test "{condition.column}".'
            yield condition.path, f"{message} List it under columns, with no transform."
