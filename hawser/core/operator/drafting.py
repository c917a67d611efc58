"""Writes a rule file for live tables. What it cannot decide for the user, it leaves out and explains."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from textwrap import wrap
from typing import NamedTuple

import yaml

from hawser.core.base.errors import InvalidInputError, RulesRefusedError, suggest
from hawser.core.operator.operating import DraftRequest, RuleDraft
from hawser.core.rows.schema import Column, Table, TableName, quote
from hawser.core.rules import counters
from hawser.core.rules.checks import check_on_shore, check_overlap
from hawser.core.rules.parsing import parse_rules
from hawser.core.rules.rules import MAX_RULES, Rule
from hawser.core.rules.sensitive import Policy

_OVERSIZED = ("tinyblob", "blob", "mediumblob", "longblob", "mediumtext", "longtext")


class Shore(NamedTuple):
    """What a draft needs to know beside the tables."""

    has_rows: bool
    ships: Sequence[str]
    rules: Sequence[Rule]
    """The published ones."""
    uncaptured: Collection[str]
    """Databases."""
    policy: Policy
    counter_patterns: Sequence[str] = counters.PATTERNS


def choose_tables(wanted: Sequence[str], visible: Sequence[TableName]) -> list[TableName]:
    chosen: list[TableName] = []
    for text in wanted:
        spellings = [
            (name, {str(name), name.sql, f"{name.database}.*", name.database, name.table}) for name in sorted(visible)
        ]
        found = [name for name, each in spellings if text in each]
        found = found or [name for name, each in spellings if text.lower() in map(str.lower, each)]
        if not found:
            advice = suggest(text, map(str, visible), "Create it, or grant Hawser's account access to it.")
            raise InvalidInputError(f'The shore has no table "{text}". {advice}')
        if len({name.database for name in found}) > 1:
            raise InvalidInputError(f'"{text}" could be {" or ".join(map(str, found[:5]))}. Name its database.')
        chosen += found
    if len(chosen := list(dict.fromkeys(chosen))) > MAX_RULES:
        raise InvalidInputError(f"A rule file holds at most {MAX_RULES:,} rules. Name fewer tables.")
    return chosen


def draft(request: DraftRequest, tables: Mapping[TableName, Table], shore: Shore) -> RuleDraft:
    direction = request.direction or ("down" if shore.has_rows else "up")
    why_so = f"the shore's tables {'have rows' if shore.has_rows else 'are empty'}"
    heading = [] if request.direction else [f"# These go {direction}, because {why_so}. --direction chooses otherwise."]
    request = request.model_copy(update={"direction": direction})
    entries: dict[TableName, list[str]] = {}
    left_out, names = {}, {rule.name: rule.shore_table for rule in shore.rules}
    for table in _parents_first(tables):
        name = _name(table.name, names)
        names[name] = table.name
        lines = list(_entry(name, table, request, shore))
        if why := _refusal(lines, table, shore):
            left_out[str(table.name)] = why
        else:
            entries[table.name] = lines
    notes = [f"{name} cannot be synced: {why}" for name, why in left_out.items()]
    if not entries:
        raise InvalidInputError("\n".join(notes))
    text = [*(line for note in notes for line in _comment(note)), "rules:"]
    synced = {*entries, *(rule.shore_table for rule in shore.rules)}
    for drafted, lines in entries.items():
        if absent := [str(parent) for parent in tables[drafted].parents if parent not in synced]:
            text += _comment(f"It refers to {', '.join(absent)}, whose rows both ends must get in another way.", "  ")
        text += lines
    return RuleDraft(text="\n".join([*heading, *text, ""]), left_out=left_out)


def _parents_first(tables: Mapping[TableName, Table]) -> Iterator[Table]:
    left = dict(tables)
    while left:
        ready = [name for name, table in left.items() if left.keys().isdisjoint(set(table.parents) - {name})]
        yield from map(left.pop, ready or [next(iter(left))])


def _name(table: TableName, taken: Mapping[str, TableName]) -> str:
    """That of the table's rule, if it has one."""
    if own := [name for name, other in taken.items() if other == table]:
        return own[0]
    stem = re.sub(r"[^\w.-]+", "-", table.table).lstrip(".-")[:58] or "table"
    return next(name for at in range(1, len(taken) + 2) if (name := stem if at == 1 else f"{stem}-{at}") not in taken)


def _entry(name: str, table: Table, request: DraftRequest, shore: Shore) -> Iterator[str]:
    database, plain = table.name.database, not re.search(r"[.`]", "".join(table.name))
    yield f"  - name: {_scalar(name)}"
    yield f"    table: {_scalar(str(table.name) if plain else f'{quote(database)}.{quote(table.name.table)}')}"
    yield f"    direction: {request.direction}"
    yield "    priority: normal"
    counts = request.direction != "down" and any(table[part].auto_increment for part in table.key)
    if request.nodes:
        yield f"    nodes: [{', '.join(map(_scalar, request.nodes))}]"
    elif counts and request.direction == "up" and len(shore.ships) == 1 and not request.keys_kept_apart:
        yield f"    nodes: [{_scalar(shore.ships[0])}]  # A second ship would make the same AUTO_INCREMENT keys."
    if counts and request.keys_kept_apart:
        yield f"    keys_kept_apart: {_scalar(request.keys_kept_apart)}"
    if request.direction == "both":
        yield from _conflict(table, shore)
        yield f"    initial_load: {'shore' if shore.has_rows else 'ship'}"
    yield "    columns:"
    needed = [column for column in table.columns if column.required or column.name in table.key]
    for column in table.columns:
        why = _doubt(table, column, shore)
        if why and column not in needed:
            yield f"      # - {_scalar(column.name)}  # {why}"
        else:
            yield f"      - {_scalar(column.name)}{f'  # APPROVE: {why}, but the target needs it' if why else ''}"
    if flagged := [_scalar(column.name) for column in needed if shore.policy.marks(table.name, column.name)]:
        yield f"    sensitive: [{', '.join(flagged)}]"


def _conflict(table: Table, shore: Shore) -> Iterator[str]:
    """A person decides, so a column that is wrongly drafted as a counter changes no value by itself."""
    listed = [column.name for column in table.columns if column.required or not _doubt(table, column, shore)]
    names = [name for name in listed if counters.may_be_counter(table, table[name], shore.counter_patterns)]
    if not names:
        yield "    conflict: manual"
        return
    yield "    conflict:"
    yield "      strategy: manual"
    yield f"      additive: [{', '.join(map(_scalar, names))}]  # CHECK: move to absolute any that is not a counter."


def _doubt(table: Table, column: Column, shore: Shore) -> str | None:
    return "sensitive" if shore.policy.marks(table.name, column.name) else _objection(column)


def _objection(column: Column) -> str | None:
    return f"oversized ({column})" if column.type in _OVERSIZED else "generated" if column.generated else None


def _refusal(lines: Sequence[str], table: Table, shore: Shore) -> str | None:
    if table.engine != "InnoDB":
        return f"it is {table.engine if table.engine == 'a view' else f'a {table.engine} table, with no transactions'}."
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
    return why and why + " See --node and --keys-kept-apart." * ("keys_kept_apart" in why)


def _scalar(text: str) -> str:
    """On one line, and text to any reader of YAML."""
    style = None if text.isprintable() else '"'
    return yaml.safe_dump([text], default_flow_style=True, default_style=style, allow_unicode=True, width=2**30)[1:-2]


def _comment(text: str, indent: str = "") -> list[str]:
    legible = "".join(letter if letter.isprintable() else "?" for letter in text)
    return wrap(legible, 120, initial_indent=f"{indent}# ", subsequent_indent=f"{indent}#   ")
