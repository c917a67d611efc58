"""What it means to go from one version of a rule to another: what differs, and what must be loaded."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import orjson

from hawser.core.rows.schema import Column, Table
from hawser.core.rules.dataset import is_within
from hawser.core.rules.filters import Condition, Filter
from hawser.core.rules.rules import ColumnRule, End, Rule, resolve


class Candidate(NamedTuple):
    """A version, and the shore's table that it was checked against."""

    rule: Rule
    shore_table: Table

    def find_column(self, ship_name: str) -> Column | None:
        """The shore's column that stands for one in a filter, as a guide to its type."""
        for item in self.rule.columns if self.rule.source == "ship" else ():
            if (item.ship or "").lower() == ship_name.lower():
                return None if item.transform else self.shore_table.find(item.target)
        return self.shore_table.find(ship_name)


class Running(NamedTuple):
    """A version, and a node's values for its `$node.` references."""

    rule: Rule
    bindings: Mapping[str, str] = {}

    def literal(self, text: str) -> str:
        try:
            return resolve(text, self.bindings)
        except KeyError:
            return text


class Needs(NamedTuple):
    source: End
    new_rows: bool
    added: list[str]
    """Columns to fill in the rows that the target has, by the shore's names."""


def needs(new: Running, old: Running | None, shore_table: Table | None = None) -> Needs | None:
    """A node that skips versions does the loads of each, which together are enough."""
    rule = new.rule
    source: End = rule.source
    if rule.two_way:
        source = "ship" if rule.initial_load == "ship" else "shore"
    if old and not (old.rule.table == rule.table and old.rule.sent_by(source)):
        old = None
    covered = old and selects_within(new, old, source) and is_within(rule.dataset_window, old.rule.dataset_window)
    new_rows = rule.initial_load != "none" and not covered
    # With a wider `max_field_size` nothing is added: `events resend` brings the rows that were too large.
    listed = (item for item in rule.columns if item.ship or source == "ship")
    added = [item.target for item in listed if old and not _was_listed(item, old.rule, shore_table)]
    return Needs(source, new_rows, added) if new_rows or added else None


def _was_listed(item: ColumnRule, old: Rule, shore_table: Table | None) -> bool:
    """A column that has only been renamed keeps its values."""
    former = shore_table[item.target].former_names if shore_table else ()
    renamed = (each for each in old.columns if each.target.lower() in former)
    return item in old.columns or any((it.value, it.transform) == (item.value, item.transform) for it in renamed)


def selects_within(one: Running, other: Running, end: End) -> bool:
    """Whether `other` surely selects every row that `one` does. A fixed value counts as a condition."""

    def form(node: Filter, running: Running) -> tuple[object, frozenset[object]]:
        if not isinstance(node, Condition):
            return (node.operator, *(form(part, running) for part in node.parts)), frozenset()
        operator = "eq" if node.operator == "in" else node.operator
        return (node.column.lower(), operator), frozenset(map(running.literal, node.literals))

    def parts(running: Running) -> list[tuple[object, frozenset[object]]]:
        rule = running.rule
        fixed = [Condition(item.target, "eq", (item.value,), ()) for item in rule.columns if item.value is not None]
        return [form(part, running) for part in (*rule.filter_on(end).parts, *fixed)]

    mine = parts(one)
    return all(any(test == wanted and values <= allowed for test, values in mine) for wanted, allowed in parts(other))


def differences(old: Rule, new: Rule, literals: bool = True) -> Iterator[str]:
    """One line for each setting or column. A filter's literals can be the values of a sensitive column."""
    before, after = old.as_written(), new.as_written()

    def shown(value: object) -> str:
        return value if isinstance(value, str) else "(default)" if value is None else orjson.dumps(value).decode()

    for key in dict.fromkeys((*before, *after)):
        was, now = before.get(key), after.get(key)
        if key == "columns" and isinstance(was, list) and isinstance(now, list):
            yield from (f"- column {shown(item)}" for item in was if item not in now)
            yield from (f"+ column {shown(item)}" for item in now if item not in was)
        elif was != now:
            yield f"~ {key}: {shown(was)} -> {shown(now)}" if literals or key != "filter" else "~ filter"


def consequences(old: Rule | None, new: Rule, shore_table: Table | None = None) -> Iterator[str]:
    """In sentences, what publishing `new` does to the rows that exist."""
    running = Running(new)
    if wanted := needs(running, Running(old) if old else None, shore_table):
        whose = "each ship's" if wanted.source == "ship" else "the shore's"
        if wanted.new_rows:
            yield f"Loads {whose} rows of {new.table_on(wanted.source)} that the other end lacks or has differently."
        if wanted.added and new.two_way:
            yield f"Fills {', '.join(wanted.added)} in each row from the end that has given it a value."
        elif wanted.added:
            yield f"Fills {', '.join(wanted.added)} from {whose} rows."
    elif old and old.nodes is not None and not set(new.nodes or [""]) <= set(old.nodes) and new.initial_load != "none":
        yield "Loads its rows on the nodes that it adds."
    else:
        yield "Loads nothing."
    if old and old.table == new.table and not selects_within(Running(old), running, new.source):
        yield (
            "Rows that it no longer selects stay on the target as they are. They are not deleted, and no longer "
            "kept up."
        )
    if (window := new.dataset_window) and window != (old and old.dataset_window):
        fate = "are DELETED there" if window.on_slide == "delete" else "stay there, and are no longer kept up"
        yield f"The target's rows outside the dataset window {fate}."
