"""Drafts a rule file for the shore's live tables, for `hawser rules draft`.

What it cannot decide for the user, it leaves out and explains in a comment. It writes the YAML as lines of text,
because a YAML library cannot write comments.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain, count
from textwrap import wrap
from typing import NamedTuple

import yaml

from hawser.core.base.errors import InvalidInputError, RulesRefusedError, suggest
from hawser.core.operator.operating import DraftRequest, RuleDraft
from hawser.core.rows.schema import Column, Table, TableName
from hawser.core.rules import counters
from hawser.core.rules.checks import check_on_shore, check_overlap
from hawser.core.rules.parsing import parse_rules
from hawser.core.rules.rules import MAX_RULES, Rule
from hawser.core.rules.sensitive import SensitivePolicy

_OVERSIZED = ("tinyblob", "blob", "mediumblob", "longblob", "mediumtext", "longtext")


class DraftContext(NamedTuple):
    """What a draft needs to know about the shore, apart from the tables' definitions."""

    has_rows: bool
    """Whether any of the chosen tables has rows."""
    ships: Sequence[str]
    rules: Sequence[Rule]
    """The published rules."""
    uncaptured: Collection[str]
    """The databases that the shore does not capture."""
    policy: SensitivePolicy
    counter_patterns: Sequence[str] = counters.PATTERNS


def choose_tables(wanted: Sequence[str], visible: Sequence[TableName]) -> list[TableName]:
    """Returns the tables that the user named, each as db.table, db.*, a database or a bare table name."""
    chosen: list[TableName] = []
    for text in wanted:
        chosen += _matching_tables(text, visible)
    chosen = list(dict.fromkeys(chosen))
    if len(chosen) > MAX_RULES:
        raise InvalidInputError(f"A rule file holds at most {MAX_RULES:,} rules. Name fewer tables.")
    return chosen


def _matching_tables(text: str, visible: Sequence[TableName]) -> list[TableName]:
    """Returns the tables that one name stands for. Letter case is ignored only if nothing matches exactly."""
    spellings = [
        (name, {str(name), name.sql, f"{name.database}.*", name.database, name.table}) for name in sorted(visible)
    ]
    matches = [name for name, texts in spellings if text in texts]
    matches = matches or [name for name, texts in spellings if text.lower() in map(str.lower, texts)]
    if not matches:
        advice = suggest(text, map(str, visible), "Create it, or grant Hawser's account access to it.")
        raise InvalidInputError(f'The shore has no table "{text}". {advice}')
    if len({name.database for name in matches}) > 1:
        raise InvalidInputError(f'"{text}" could be {" or ".join(map(str, matches[:5]))}. Name its database.')
    return matches


def draft_rule_file(request: DraftRequest, tables: Mapping[TableName, Table], shore: DraftContext) -> RuleDraft:
    """Returns a valid rule file for the tables that can be synced, and the reasons why the others cannot."""
    heading = []
    if not request.direction:
        direction, why = ("down", "have rows") if shore.has_rows else ("up", "are empty")
        heading.append(f"# These go {direction}, because the shore's tables {why}. --direction chooses otherwise.")
        request = request.model_copy(update={"direction": direction})
    entries: dict[TableName, list[str]] = {}
    left_out: dict[str, str] = {}
    rule_names = {rule.name: rule.shore_table for rule in shore.rules}
    for table in _parents_first(tables):
        name = _rule_name(table.name, rule_names)
        rule_names[name] = table.name
        lines = list(_rule_lines(name, table, request, shore))
        if refusal := _refusal(lines, table, shore):
            left_out[str(table.name)] = refusal
        else:
            entries[table.name] = lines
    notes = [f"{name} cannot be synced: {why}" for name, why in left_out.items()]
    if not entries:
        raise InvalidInputError("\n".join(notes))
    for note in notes:
        heading += _comment(note)
    return RuleDraft(text="\n".join([*heading, *_rules_section(entries, tables, shore), ""]), left_out=left_out)


def _rules_section(
    entries: Mapping[TableName, list[str]], tables: Mapping[TableName, Table], shore: DraftContext
) -> Iterator[str]:
    """Yields the drafted rules, with a warning above each one whose table has a parent that no rule syncs."""
    yield "rules:"
    synced = {*entries, *(rule.shore_table for rule in shore.rules)}
    for name, lines in entries.items():
        if unsynced := ", ".join(str(parent) for parent in tables[name].parents if parent not in synced):
            yield from _comment(f"It refers to {unsynced}, whose rows both ends must get in another way.", "  ")
        yield from lines


def _parents_first(tables: Mapping[TableName, Table]) -> Iterator[Table]:
    """Yields the tables with parents before their children. In a cycle, the first table left goes next."""
    left = dict(tables)
    while left:
        ready = [name for name, table in left.items() if left.keys().isdisjoint(set(table.parents) - {name})]
        yield from map(left.pop, ready or [next(iter(left))])


def _rule_name(table: TableName, taken: Mapping[str, TableName]) -> str:
    """Returns the name of the table's existing rule, or else a free name that is made from the table's name."""
    for name, other in taken.items():
        if other == table:
            return name
    stem = re.sub(r"[^\w.-]+", "-", table.table).lstrip(".-")[:58] or "table"
    numbered = (f"{stem}-{number}" for number in count(2))
    return next(name for name in chain([stem], numbered) if name not in taken)


def _rule_lines(name: str, table: Table, request: DraftRequest, shore: DraftContext) -> Iterator[str]:
    needs_backticks = re.search(r"[.`]", "".join(table.name))
    yield f"  - name: {_scalar(name)}"
    yield f"    table: {_scalar(table.name.sql if needs_backticks else str(table.name))}"
    yield f"    direction: {request.direction}"
    yield "    priority: normal"
    yield from _node_lines(table, request, shore)
    if request.direction == "both":
        yield from _conflict_lines(table, shore)
        yield f"    initial_load: {'shore' if shore.has_rows else 'ship'}"
    yield from _column_lines(table, shore)


def _node_lines(table: Table, request: DraftRequest, shore: DraftContext) -> Iterator[str]:
    """Yields `nodes` and `keys_kept_apart`, which keep ships from making the same AUTO_INCREMENT keys."""
    ships_make_keys = request.direction != "down" and any(table[part].auto_increment for part in table.key)
    if request.nodes:
        yield f"    nodes: [{', '.join(map(_scalar, request.nodes))}]"
    elif ships_make_keys and request.direction == "up" and len(shore.ships) == 1 and not request.keys_kept_apart:
        yield f"    nodes: [{_scalar(shore.ships[0])}]  # A second ship would make the same AUTO_INCREMENT keys."
    if ships_make_keys and request.keys_kept_apart:
        yield f"    keys_kept_apart: {_scalar(request.keys_kept_apart)}"


def _column_lines(table: Table, shore: DraftContext) -> Iterator[str]:
    """Yields `columns` and `sensitive`. A column that is better left out is a comment, unless the target needs it."""
    yield "    columns:"
    needed = [column for column in table.columns if column.required or column.name in table.key]
    for column in table.columns:
        why = _reason_to_omit(table, column, shore)
        if not why:
            yield f"      - {_scalar(column.name)}"
        elif column in needed:
            yield f"      - {_scalar(column.name)}  # APPROVE: {why}, but the target needs it"
        else:
            yield f"      # - {_scalar(column.name)}  # {why}"
    if sensitive := [_scalar(column.name) for column in needed if shore.policy.is_sensitive(table.name, column.name)]:
        yield f"    sensitive: [{', '.join(sensitive)}]"


def _conflict_lines(table: Table, shore: DraftContext) -> Iterator[str]:
    """Yields the `conflict` key. It is manual, so a column wrongly drafted as a counter changes no value by itself."""
    listed = [column.name for column in table.columns if column.required or not _reason_to_omit(table, column, shore)]
    names = [name for name in listed if counters.may_be_counter(table, table[name], shore.counter_patterns)]
    if not names:
        yield "    conflict: manual"
        return
    yield "    conflict:"
    yield "      strategy: manual"
    yield f"      additive: [{', '.join(map(_scalar, names))}]  # CHECK: move to absolute any that is not a counter."


def _reason_to_omit(table: Table, column: Column, shore: DraftContext) -> str | None:
    if shore.policy.is_sensitive(table.name, column.name):
        return "sensitive"
    if column.type in _OVERSIZED:
        return f"oversized ({column})"
    return "generated" if column.generated else None


def _refusal(lines: Sequence[str], table: Table, shore: DraftContext) -> str | None:
    """Returns why a table cannot be synced with the drafted lines, or None if they pass the shore's checks."""
    if table.engine == "a view":
        return "it is a view."
    if table.engine != "InnoDB":
        return f"it is a {table.engine} table, with no transactions."
    if not table.key:
        return "it has no primary key. Add one."
    try:
        (rule,) = parse_rules(yaml.load("\n".join(["rules:", *lines]), yaml.BaseLoader))
        problems = [*check_on_shore(rule, table), *check_overlap(rule, shore.rules, table.find)]
    except RulesRefusedError as error:
        return f"its rule {error.problems[0].message}"
    if rule.sent_by("shore") and table.name.database in shore.uncaptured:
        return "the shore does not capture its database. Add that to HAWSER_DATABASES."
    why = next((f"its rule {problem.message}" for problem in problems if not problem.warning), None)
    return f"{why} See --node and --keys-kept-apart." if why and "keys_kept_apart" in why else why


def _scalar(text: str) -> str:
    """Returns text as a YAML scalar on one line, quoted if a YAML reader could take it for anything but text."""
    style = None if text.isprintable() else '"'
    return yaml.safe_dump([text], default_flow_style=True, default_style=style, allow_unicode=True, width=2**30)[1:-2]


def _comment(text: str, indent: str = "") -> list[str]:
    """Returns text as wrapped YAML comment lines."""
    printable = "".join(char if char.isprintable() else "?" for char in text)
    return wrap(printable, 120, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#   ")
