"""Compares two versions of a rule: which settings differ, and which rows and columns the new version must load."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import orjson

from hawser.core.rows.schema import Column, Table
from hawser.core.rules.dataset import is_within
from hawser.core.rules.filters import Condition, Filter
from hawser.core.rules.related.chain import ParentChains
from hawser.core.rules.rules import ColumnRule, End, Rule, resolve


class CandidateVersion(NamedTuple):
    """A rule version, with the shore's table that it is checked against."""

    rule: Rule
    shore_table: Table

    def find_column(self, name: str) -> Column | None:
        """Returns the shore's column for a name in the filter, as a guide to its type. None if it is transformed."""
        if self.rule.source == "ship":
            for item in self.rule.columns:
                if (item.ship or "").lower() == name.lower():
                    return None if item.transform else self.shore_table.find(item.target)
        return self.shore_table.find(name)


class BoundVersion(NamedTuple):
    """A rule version, with one node's values for its `$node.` references."""

    rule: Rule
    bindings: Mapping[str, str] = {}
    parents: ParentChains = ParentChains()

    def literal(self, text: str) -> str:
        """Returns a literal of the rule for this node. A reference that has no value stays as it is written."""
        try:
            return resolve(text, self.bindings)
        except KeyError:
            return text


class RequiredLoad(NamedTuple):
    """The load that a new version needs."""

    source: End
    """The end whose rows are loaded."""
    new_rows: bool
    """Whether the version may select rows that the target does not have yet."""
    added: list[str]
    """The shore's names of the columns to fill in the rows that the target already has."""


def required_load(new: BoundVersion, old: BoundVersion | None, shore_table: Table | None = None) -> RequiredLoad | None:
    """Returns the load that a node needs to go from `old` to `new`, or None if it needs none.

    A node that skips versions does the loads of each of them, which together are enough.
    """
    rule = new.rule
    source = _load_source(rule)
    if old and old.rule.table == rule.table and old.rule.sent_by(source):
        has_rows = selects_within(new, old, source) and is_within(rule.dataset_window, old.rule.dataset_window)
        added = _added_columns(rule, old.rule, source, shore_table)
    else:
        has_rows, added = False, []
    # A wider `max_field_size` loads nothing: `hawser events resend` brings the rows that were too large.
    new_rows = rule.initial_load != "none" and not has_rows
    return RequiredLoad(source, new_rows, added) if new_rows or added else None


def _load_source(rule: Rule) -> End:
    if rule.two_way:
        return "ship" if rule.initial_load == "ship" else "shore"
    return rule.source


def _added_columns(new: Rule, old: Rule, source: End, shore_table: Table | None) -> list[str]:
    # A fixed value has no column on the ship, so a load from the shore has nothing to fill with it.
    loaded = (item for item in new.columns if item.ship or source == "ship")
    return [item.target for item in loaded if not _was_listed(item, old, shore_table)]


def _was_listed(item: ColumnRule, old: Rule, shore_table: Table | None) -> bool:
    """Returns whether the old version already synced a column. A column that was only renamed keeps its values."""
    former = shore_table[item.target].former_names if shore_table else ()
    return item in old.columns or any(
        earlier.target.lower() in former and (earlier.value, earlier.transform) == (item.value, item.transform)
        for earlier in old.columns
    )


class _Requirement(NamedTuple):
    """One top-level part of a filter, in a form that can be compared between versions."""

    shape: object
    """A condition's column and operator, or the whole of a group."""
    values: frozenset[str]
    """A condition's values. Empty for a group, which therefore only matches an equal group."""


def selects_within(inner: BoundVersion, outer: BoundVersion, end: End) -> bool:
    """Returns whether `outer` is certain to select every row that `inner` does. A fixed value counts as a condition."""
    required = _requirements(inner, end)
    return all(
        any(own.shape == other.shape and own.values <= other.values for own in required)
        for other in _requirements(outer, end)
    )


def _requirements(version: BoundVersion, end: End) -> list[_Requirement]:
    def requirement(tree: Filter) -> _Requirement:
        if not isinstance(tree, Condition):
            return _Requirement((tree.operator, *map(requirement, tree.parts)), frozenset())
        operator = "eq" if tree.operator == "in" else tree.operator
        return _Requirement((tree.column.lower(), operator), frozenset(map(version.literal, tree.literals)))

    rule = version.rule
    requirements = [requirement(part) for part in (*rule.filter_on(end).parts, *rule.fixed_conditions())]
    if rule.follows:
        requirements.append(_Requirement((rule.follows.rule, rule.followed_columns), frozenset()))
    path: tuple[object, ...] = ()
    for link in version.parents.on(end).links:
        path += (link.table, link.columns)
        requirements += [own._replace(shape=(path, own.shape)) for own in map(requirement, link.conditions.parts)]
    return requirements


def differences(old: Rule, new: Rule, literals: bool = True) -> Iterator[str]:
    """Yields a line for each setting or column that differs.

    Without `literals`, the filter's values are left out, because they can be the values of a sensitive column.
    """
    before, after = old.as_written(), new.as_written()
    for key in dict.fromkeys((*before, *after)):
        was, now = before.get(key), after.get(key)
        if key == "columns" and isinstance(was, list) and isinstance(now, list):
            yield from (f"- column {_setting_text(item)}" for item in was if item not in now)
            yield from (f"+ column {_setting_text(item)}" for item in now if item not in was)
        elif was != now:
            yield (
                f"~ {key}: {_setting_text(was)} -> {_setting_text(now)}" if literals or key != "filter" else "~ filter"
            )


def _setting_text(value: object) -> str:
    if value is None:
        return "(default)"
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def consequences(old: Rule | None, new: Rule, shore_table: Table | None = None) -> Iterator[str]:
    """Yields sentences that tell the author what publishing `new` does to the rows that already exist."""
    if load := required_load(BoundVersion(new), BoundVersion(old) if old else None, shore_table):
        yield from _describe_load(new, load)
    elif old and _adds_nodes(old, new) and new.initial_load != "none":
        yield "Loads its rows on the nodes that it adds."
    else:
        yield "Loads nothing."
    if old and old.table == new.table and not selects_within(BoundVersion(old), BoundVersion(new), new.source):
        yield (
            "Rows that it no longer selects stay on the target as they are. They are not deleted, and no longer "
            "kept up."
        )
    window = new.dataset_window
    if window and (old is None or window != old.dataset_window):
        outcome = "are DELETED there" if window.on_slide == "delete" else "stay there, and are no longer kept up"
        yield f"The target's rows outside the dataset window {outcome}."


def _describe_load(rule: Rule, load: RequiredLoad) -> Iterator[str]:
    whose = "each ship's" if load.source == "ship" else "the shore's"
    if load.new_rows:
        yield f"Loads {whose} rows of {rule.table_on(load.source)} that the other end lacks or has differently."
    if load.added and rule.two_way:
        yield f"Fills {', '.join(load.added)} in each row from the end that has given it a value."
    elif load.added:
        yield f"Fills {', '.join(load.added)} from {whose} rows."


def _adds_nodes(old: Rule, new: Rule) -> bool:
    if old.nodes is None:
        return False
    return not new.nodes or not set(new.nodes) <= set(old.nodes)
