"""Checks that the settings of a rule go together, and that they name suitable columns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hawser.core.base.errors import RulePath, suggest
from hawser.core.rows.schema import NUMBER_KINDS, Kind, Table, quote
from hawser.core.rules.filters import conditions
from hawser.core.rules.rules import MERGE_KEYS, ConflictPolicy, End, Rule


class Flaw(NamedTuple):
    """A `Problem` without its rule's name: the place in the rule, and a message that continues `rule "name" ...`."""

    path: RulePath
    message: str


def setting_flaws(rule: Rule, shore_table: Table) -> Iterator[Flaw]:
    """Yields the flaws in a rule's settings. The caller has checked that its listed columns exist on the shore."""
    yield from _two_way_flaws(rule) if rule.two_way else _one_way_flaws(rule)
    if rule.business_time and not rule.listed(rule.business_time):
        advice = _listing_advice(rule, rule.business_time)
        yield Flaw(
            ("business_time",), f'takes its business time from "{rule.business_time}", which is not listed. {advice}'
        )
    yield from _skipping_flaws(rule)
    yield from _date_column_flaws(rule, shore_table)
    yield from _merge_flaws(rule, shore_table) if rule.two_way else _unused_merge_flaws(rule.policy)
    yield from _conflict_column_flaws(rule, shore_table)


def _listing_advice(rule: Rule, name: str) -> str:
    """Returns advice for a column name that the rule uses and does not list."""
    listed = filter(None, (item.name_on(rule.source) for item in rule.columns))
    return suggest(name, listed, "List it under columns.")


def _conflict_column_flaws(rule: Rule, shore_table: Table) -> Iterator[Flaw]:
    """Checks the column that last_write_wins compares."""
    name, where = rule.policy.column, ("conflict", "column")
    if rule.policy.strategy != "last_write_wins":
        if name:
            yield Flaw(where, f"names a conflict column, which {rule.policy.strategy} does not use. Remove it.")
    elif not name:
        advice = "{strategy: last_write_wins, column: updated_at}"
        yield Flaw(where, f"needs the column that holds the time of a write: {advice}.")
    elif not (item := rule.listed(name)):
        yield Flaw(where, f'compares "{name}", which is not listed. {_listing_advice(rule, name)}')
    elif (column := shore_table[item.target]).kind not in (Kind.DATE, Kind.DATETIME) or column.generated:
        kind = "generated" if column.generated else column
        yield Flaw(where, f'compares "{name}", which is {kind}. Name a DATETIME or TIMESTAMP that each write sets.')


def _unused_merge_flaws(policy: ConflictPolicy) -> Iterator[Flaw]:
    for key in MERGE_KEYS:
        if getattr(policy, key):
            yield Flaw(("conflict", key), f"goes one way, so its rows are never merged. Remove {key}.")


def _merge_flaws(rule: Rule, shore_table: Table) -> Iterator[Flaw]:
    """Checks the columns that a two-way rule names under `additive`, `absolute` and `together`."""
    if any(len(group) < 2 for group in rule.policy.together or ()):
        yield Flaw(("conflict", "together"), "needs at least two columns in each group: together: [[price, currency]].")
    keys_by_column: defaultdict[str, list[str]] = defaultdict(list)
    for key, names in _merge_columns(rule.policy).items():
        for name in names:
            if why := _merge_column_flaw(rule, shore_table, key, name, keys_by_column):
                yield Flaw(("conflict", key), f'has "{name}" under {key}, {why}')


def _merge_columns(policy: ConflictPolicy) -> dict[str, Sequence[str]]:
    """Returns the column names under each merge key."""
    together = [name for group in policy.together or () for name in group]
    return {"additive": policy.additive or (), "absolute": policy.absolute or (), "together": together}


def _merge_column_flaw(
    rule: Rule, shore_table: Table, key: str, name: str, keys_by_column: defaultdict[str, list[str]]
) -> str | None:
    """Returns why a column cannot be under a merge key, or None. Adds the key to the column's keys so far."""
    item = rule.listed(name)
    if not item or not item.ship:
        return f"but does not list it. {_listing_advice(rule, name)}"
    column = shore_table[item.target]
    keys = keys_by_column[column.name]
    keys.append(key)
    if len(keys) > 1 and sorted(keys) != ["absolute", "together"]:
        return f"and already under {keys[-2]}. Keep one."
    if key != "absolute" and (column.name in shore_table.key or column.generated):
        return f"which is generated or part of the {'key' if rule.key else 'primary key'}. Take it out."
    if key == "additive" and (column.kind not in NUMBER_KINDS or item.transform):
        return f"which is {'transformed' if item.transform else column}. Name a plain number."
    return None


def _skipping_flaws(rule: Rule) -> Iterator[Flaw]:
    """Checks the settings that let Hawser merge or skip changes against the settings that need every change."""
    for key in ("coalesce", "dataset_window", "expiry"):
        if getattr(rule, key) and rule.two_way:
            yield Flaw((key,), f"goes both ways, so each end must see every change of the other. Remove {key}.")
    if rule.coalesce and not rule.two_way and rule.conflict and rule.conflict.strategy == "manual":
        yield Flaw(("coalesce",), "leaves conflicts to a person (manual), who needs every change. Remove coalesce.")
    if rule.coalesce and rule.audit == "each_change":
        yield Flaw(("coalesce",), "has audit: each_change, so no change may be merged. Remove coalesce.")


def _date_column_flaws(rule: Rule, shore_table: Table) -> Iterator[Flaw]:
    """Checks the date columns that `dataset_window` and `expiry` name."""
    for key, setting in (("dataset_window", rule.dataset_window), ("expiry", rule.expiry)):
        if setting is None:
            continue
        where = (key, "column")
        subject = f'has its {key} on "{setting.column}"'
        item = rule.listed(setting.column)
        if not item or not item.ship:
            yield Flaw(where, f"{subject}, which is not listed. {_listing_advice(rule, setting.column)}")
        elif item.transform or (column := shore_table[item.target]).generated:
            yield Flaw(where, f"{subject}, which is transformed or generated. Name a column that arrives as it is.")
        elif column.kind not in (Kind.DATE, Kind.DATETIME):
            yield Flaw(where, f"{subject}, which is {column}. Name a DATE, DATETIME or TIMESTAMP.")
        elif key == "expiry" and item != rule.listed(rule.time_column or ""):
            yield Flaw(where, f'{subject}, but its business time in "{rule.time_column}". Make them one.')
        elif key == "dataset_window":
            yield from index_flaws(rule, shore_table, "shore", "the shore")


def index_flaws(rule: Rule, table: Table, end: End, site: str) -> Iterator[Flaw]:
    """Checks that the column of the rule's dataset window has an index in one end's table."""
    item = rule.window_column
    if item and (name := table[item.name_on(end) or ""].name) not in table.indexed:
        fix = f"CREATE INDEX {quote(f'by_{name}')} ON {table.name.sql} ({quote(name)})"
        yield Flaw(
            ("dataset_window", "column"),
            f'has its dataset_window on "{name}", which has no index on {site}. Run: {fix}',
        )


def _one_way_flaws(rule: Rule) -> Iterator[Flaw]:
    if rule.initial_load not in (None, "none", rule.source):
        message = f"goes {rule.direction}, so it cannot start from the {rule.initial_load}'s rows."
        yield Flaw(("initial_load",), f"{message} Use initial_load: none.")
    if rule.conflict and rule.on_drift == "overwrite":
        yield Flaw(("conflict",), "has on_drift: overwrite, so it never has a conflict to decide. Keep one of the two.")


def _two_way_flaws(rule: Rule) -> Iterator[Flaw]:
    if not rule.conflict:
        advice = "Add conflict: manual, shore_wins or {strategy: last_write_wins, column: updated_at}."
        yield Flaw(("direction",), f'goes both ways, so it needs "conflict". {advice}')
    if not rule.initial_load:
        yield Flaw(
            ("direction",),
            'goes both ways, so it needs "initial_load". Say whose rows start it: shore, ship or none.',
        )
    if rule.on_drift == "overwrite":
        yield Flaw(("on_drift",), "goes both ways, so neither end may simply overwrite the other. Remove on_drift.")
    for condition in conditions(rule.row_filter):
        item = rule.listed(condition.column)
        if not item or not item.ship or item.transform:
            message = f'goes both ways, so both ends must be able to test "{condition.column}".'
            yield Flaw(condition.path, f"{message} List it under columns, with no transform.")
