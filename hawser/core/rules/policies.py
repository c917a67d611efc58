"""Settings of a rule that do not go together."""

from collections import defaultdict
from collections.abc import Iterator

from hawser.core.base.errors import RulePath, suggest
from hawser.core.rows.schema import NUMBER_KINDS, Kind, Table, quote
from hawser.core.rules.filters import conditions
from hawser.core.rules.rules import MERGE_KEYS, End, Rule

Flaw = tuple[RulePath, str]


def setting_flaws(rule: Rule, shore_table: Table) -> Iterator[Flaw]:
    yield from _two_way_flaws(rule) if rule.two_way else _one_way_flaws(rule)
    listed = [name for item in rule.columns if (name := item.name_on(rule.source))]
    if rule.business_time and not rule.listed(rule.business_time):
        advice = suggest(rule.business_time, listed, "List it under columns.")
        yield ("business_time",), f'takes its business time from "{rule.business_time}", which is not listed. {advice}'
    yield from _shortcut_flaws(rule, shore_table)
    yield from _merge_flaws(rule, shore_table)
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


def _merge_flaws(rule: Rule, shore_table: Table) -> Iterator[Flaw]:
    policy, listed = rule.policy, [item.ship for item in rule.columns if item.ship]
    if not rule.two_way:
        for key in (key for key in MERGE_KEYS if getattr(policy, key)):
            yield ("conflict", key), f"goes one way, so its rows are never merged. Remove {key}."
        return
    if any(len(group) < 2 for group in policy.together or ()):
        yield ("conflict", "together"), "needs at least two columns in each group: together: [[price, currency]]."
    uses = [(key, name) for key in ("additive", "absolute") for name in getattr(policy, key) or ()]
    uses += [("together", name) for group in policy.together or () for name in group]
    keys_by_column: defaultdict[str, list[str]] = defaultdict(list)
    for key, name in uses:
        where, subject = ("conflict", key), f'has "{name}" under {key}'
        if not (item := rule.listed(name)) or not item.ship:
            yield where, f"{subject}, but does not list it. {suggest(name, listed, 'List it under columns.')}"
            continue
        column = shore_table[item.target]
        keys = keys_by_column[column.name]
        if keys and sorted((*keys, key)) != ["absolute", "together"]:
            yield where, f"{subject}, and already under {keys[-1]}. Keep one."
        elif key != "absolute" and (column.name in shore_table.key or column.generated):
            yield where, f"{subject}, which is generated or part of the primary key. Take it out."
        elif key == "additive" and (column.kind not in NUMBER_KINDS or item.transform):
            yield where, f"{subject}, which is {'transformed' if item.transform else column}. Name a plain number."
        keys.append(key)


def _shortcut_flaws(rule: Rule, shore_table: Table) -> Iterator[Flaw]:
    """The settings under which a change may not travel as it was made."""
    for key in ("coalesce", "dataset_window", "expiry"):
        if getattr(rule, key) and rule.two_way:
            yield (key,), f"goes both ways, so each end must see every change of the other. Remove {key}."
    if rule.coalesce and not rule.two_way and rule.conflict and rule.conflict.strategy == "manual":
        yield ("coalesce",), "leaves conflicts to a person (manual), who needs every change. Remove coalesce."
    if rule.coalesce and rule.audit == "each_change":
        yield ("coalesce",), "has audit: each_change, so no change may be merged. Remove coalesce."
    listed = [name for item in rule.columns if (name := item.name_on(rule.source))]
    for key, setting in (("dataset_window", rule.dataset_window), ("expiry", rule.expiry)):
        if setting is None:
            continue
        where, item, subject = (key, "column"), rule.listed(setting.column), f'has its {key} on "{setting.column}"'
        if not item or not item.ship:
            yield where, f"{subject}, which is not listed. {suggest(setting.column, listed, 'List it under columns.')}"
        elif item.transform or (column := shore_table[item.target]).generated:
            yield where, f"{subject}, which is transformed or generated. Name a column that arrives as it is."
        elif column.kind not in (Kind.DATE, Kind.DATETIME):
            yield where, f"{subject}, which is {column}. Name a DATE, DATETIME or TIMESTAMP."
        elif key == "expiry" and item != rule.listed(rule.time_column or ""):
            yield where, f'{subject}, but its business time in "{rule.time_column}". Make them one.'
        elif key == "dataset_window":
            yield from index_flaws(rule, shore_table, "shore", "the shore")


def index_flaws(rule: Rule, table: Table, end: End, site: str) -> Iterator[Flaw]:
    item = rule.dataset_window and rule.listed(rule.dataset_window.column)
    if item and (name := table[item.name_on(end) or ""].name) not in table.indexed:
        fix = f"CREATE INDEX {quote(f'by_{name}')} ON {table.name.sql} ({quote(name)})"
        yield (
            ("dataset_window", "column"),
            f'has its dataset_window on "{name}", which has no index on {site}. Run: {fix}',
        )


def _one_way_flaws(rule: Rule) -> Iterator[Flaw]:
    if rule.initial_load not in (None, "none", rule.source):
        message = f"goes {rule.direction}, so it cannot start from the {rule.initial_load}'s rows."
        yield ("initial_load",), f"{message} Use initial_load: none."
    if rule.conflict and rule.on_drift == "overwrite":
        yield ("conflict",), "has on_drift: overwrite, so it never has a conflict to decide. Keep one of the two."


def _two_way_flaws(rule: Rule) -> Iterator[Flaw]:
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
