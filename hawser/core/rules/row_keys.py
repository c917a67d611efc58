"""Finds the index that identifies a rule's rows in a table: the primary key, or the unique index that `key` names.

With `key`, a primary key that the rule does not list is the site's own. Its values differ from site to site, so no
synced column may refer to it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from hawser.core.base.errors import Problem, suggest
from hawser.core.rows.schema import ForeignKey, Table, quote
from hawser.core.rules.filters import Condition
from hawser.core.rules.policies import Flaw
from hawser.core.rules.rules import ColumnRule, End, Rule


def keyed(rule: Rule, table: Table, end: End) -> Table:
    """Returns one end's table with the rule's index as its key, and its primary key as one of its other unique keys.

    The key is empty if the table has no such index. The shore's index has exactly the columns of `key`. A ship's may
    have fewer, such as only the ship's own id, because rows that differ in those columns also differ in the whole key.
    """
    if not rule.key:
        return table
    columns = [table.find(name) for name in _key_names(rule, end)]
    wanted = {column.name for column in columns if column}
    usable = [
        index
        for index in _identifying_indexes(table)
        if wanted.issuperset(index) and (end == "ship" or len(index) == len(columns))
    ]
    key = max(usable, key=len, default=())
    if key == table.key:
        return table
    return replace(
        table,
        key=key,
        unique_keys=tuple(index for index in dict.fromkeys((table.key, *table.unique_keys)) if index not in ((), key)),
        constrained=tuple(dict.fromkeys((*table.constrained, *table.key))),
    )


def _key_names(rule: Rule, end: End) -> list[str]:
    """Returns one end's names for the columns of `key`. A ship has no column for a fixed value."""
    return [name for item in map(rule.key_column, rule.key or ()) if item and (name := item.name_on(end))]


def _identifying_indexes(table: Table) -> Iterator[tuple[str, ...]]:
    """Yields the primary key, and each unique index of whole columns that are NOT NULL and not generated."""
    if table.key:
        yield table.key
    for index in table.unique_keys:
        if all(column and not column.nullable and not column.generated for column in map(table.find, index)):
            yield index


def key_advice(table: Table) -> str:
    """Returns a sentence that offers one of the table's unique indexes as a rule's `key`, or "" if it has none."""
    index = next((index for index in _identifying_indexes(table) if index != table.key), None)
    return f"To identify its rows by a unique index, add key: [{', '.join(index)}]." if index else ""


def key_flaws(rule: Rule, table: Table, end: End, site: str) -> Iterator[Flaw]:
    """Checks that `key` names listed columns, and that the table has an index for them. It has all listed columns."""
    items = list(map(rule.key_column, rule.key or ()))
    for place, (name, item) in enumerate(zip(rule.key or (), items, strict=True)):
        if item is None:
            advice = suggest(name, (listed.target for listed in rule.columns), "List it under columns.")
            yield Flaw(("key", place), f'has "{name}" in its key, but does not list it. {advice}')
        elif item in items[:place]:
            yield Flaw(("key", place), f'has "{name}" in its key twice. Keep one.')
    if not items or None in items or any(items.count(item) > 1 for item in items):
        return
    if not _key_names(rule, "ship"):
        yield Flaw(("key",), "has only fixed values in its key, so all of a ship's rows would become one. Add its id.")
    elif not keyed(rule, table, end).key:
        yield Flaw(("key",), f"has the key ({', '.join(rule.key or ())}), but {_missing_index(rule, table, end, site)}")


def _missing_index(rule: Rule, table: Table, end: End, site: str) -> str:
    """Says why a table has no index for the rule's key, and what to do."""
    columns = [table[name] for name in _key_names(rule, end)]
    for column in columns:
        if column.generated:
            return f'"{column.name}" of {table.name} is generated on {site}. Name the columns that it is made from.'
        if column.nullable:
            return (
                f'"{column.name}" of {table.name} may be NULL on {site}, and a unique index lets rows with a NULL '
                "repeat. Make the column NOT NULL."
            )
    names = ", ".join(quote(column.name) for column in columns)
    return (
        f"{table.name} on {site} has no unique index of just those whole columns. "
        f"Change the key, or run: ALTER TABLE {table.name.sql} ADD UNIQUE ({names})"
    )


def lost_key(rule: Rule, table: Table) -> str | None:
    """Returns why the shore's table can no longer identify the rows of a rule with `key`, or None if it can."""
    if not rule.key or keyed(rule, table, "shore").key:
        return None
    return (
        f"The shore's {table.name} no longer has a unique index of the NOT NULL columns {', '.join(rule.key)}. "
        "Add it again, or publish the rule with another key"
    )


def has_one_value(rule: Rule, item: ColumnRule) -> bool:
    """Returns whether the filter gives all of one ship's rows the same value in a listed column."""
    return any(
        isinstance(part, Condition) and part.operator == "eq" and rule.listed(part.column) == item
        for part in rule.row_filter.parts
    )


def own_key_problems(rule: Rule, table: Table, others: Iterable[Rule], end: End, site: str) -> Iterator[Problem]:
    """Yields a problem for each synced foreign key, from or to the rule's table, that points to a site's own key."""
    others = [other for other in others if other.name != rule.name and _share_a_node(rule, other)]
    for key in dict.fromkeys((*table.foreign_keys, *table.referrers)):
        for child, parent in _rules_across(key, rule, others, end):
            for column, referenced in zip(key.columns, key.referenced, strict=True):
                if parent.key and _carries(child, column, end) and not _lists(parent, referenced, end):
                    yield Problem(
                        rule.name,
                        ("key",) if rule is parent else ("columns",),
                        f'would attach rows to the wrong parent: rule "{child.name}" syncs "{column}" of {key.child}, '
                        f'which on {site} refers to "{referenced}" of {key.parent}. Rule "{parent.name}" does not '
                        f"list that column, so each site has its own values in it. Make the foreign key refer to "
                        f'({", ".join(_key_names(parent, end))}), or sync "{referenced}" with keys: interleaved.',
                    )


def _rules_across(key: ForeignKey, rule: Rule, others: Sequence[Rule], end: End) -> Iterator[tuple[Rule, Rule]]:
    """Yields each pair of a rule on the foreign key's child and a rule on its parent, of which one is `rule`."""
    for child, parent in ((rule, rule), *((rule, other) for other in others), *((other, rule) for other in others)):
        if (child.table_on(end).folded, parent.table_on(end).folded) == (key.child.folded, key.parent.folded):
            yield child, parent


def _share_a_node(one: Rule, other: Rule) -> bool:
    return one.nodes is None or any(map(other.covers, one.nodes))


def _lists(rule: Rule, name: str, end: End) -> bool:
    return any((item.name_on(end) or "").lower() == name.lower() for item in rule.columns)


def _carries(rule: Rule, name: str, end: End) -> bool:
    """Returns whether a column's values go from one end to the other. A fixed value does not."""
    return any(item.ship and (item.name_on(end) or "").lower() == name.lower() for item in rule.columns)
