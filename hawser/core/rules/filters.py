"""Parses a rule's row filter, and evaluates it as MySQL would evaluate the same WHERE clause.

A filter is parsed into a tree of conditions, and is then bound to real columns. Evaluation has SQL's three values: a
comparison with NULL is unknown (None). Only MySQL can compare text by its collation, so the caller asks MySQL first
which values pass, and hands the answers in as `PassingValues`.
"""

import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from hawser.core.base.errors import RulePath, RuleSyntaxError, suggest
from hawser.core.rows.schema import Column, Kind, unquote
from hawser.core.rows.values import Value, time_microseconds

MAX_DEPTH = 16
MAX_LITERALS = 10_000
COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
OPERATORS = (*COMPARISONS, "in", "is_null")
COLLATED_KINDS = (Kind.TEXT, Kind.ENUM, Kind.SET)


@dataclass(frozen=True)
class Condition:
    """One comparison of a column with values that are still text. `path` is its place in the rule."""

    column: str
    operator: str
    literals: tuple[str, ...]
    path: RulePath


@dataclass(frozen=True)
class ConditionGroup:
    """A combination of conditions: `all` of its parts, `any` of them, or `not` all of them."""

    operator: str
    parts: "tuple[Condition | ConditionGroup, ...]"


Filter = Condition | ConditionGroup


def parse_filter(source: object, path: RulePath = ("filter",), depth: int = 0) -> ConditionGroup:
    """Parses a filter as a rule file has it. A RuleSyntaxError says what is wrong, and where."""
    if depth > MAX_DEPTH:
        raise RuleSyntaxError(path, f"nests deeper than {MAX_DEPTH} levels. Flatten it")
    if isinstance(source, list):
        return ConditionGroup(
            "all", tuple(parse_filter(item, (*path, index), depth + 1) for index, item in enumerate(source))
        )
    if not isinstance(source, dict) or (depth and not source):
        raise RuleSyntaxError(path, "needs conditions here, such as {status: open}")
    parts: list[Filter] = []
    for key, item in source.items():
        if key.lower() in ("all", "any", "not"):
            inner = parse_filter(item, (*path, key), depth + 1)
            if not inner.parts:
                raise RuleSyntaxError((*path, key), f'has nothing under "{key}". Add a condition')
            parts.append(ConditionGroup(key.lower(), inner.parts))
        else:
            parts.extend(_parse_conditions(unquote(key), item, (*path, key)))
    return ConditionGroup("all", tuple(parts))


def _parse_conditions(column: str, source: object, path: RulePath) -> Iterator[Filter]:
    """Parses what stands under one column's name. A bare value means `eq`, and a bare list means `in`."""
    if not isinstance(source, dict):
        source = {"in" if isinstance(source, list) else "eq": source}
    if not source:
        raise RuleSyntaxError(path, f'has no condition for "{column}". Add one, such as {{eq: 1}}')
    for written, operand in source.items():
        name, where = written.lower(), (*path, written)
        if name not in OPERATORS:
            advice = suggest(name, OPERATORS, f"Use one of {', '.join(OPERATORS)}.")
            raise RuleSyntaxError(where, f'has the unknown operator "{written}". {advice}')
        yield (
            _parse_is_null(column, operand, where)
            if name == "is_null"
            else _parse_comparison(column, name, operand, where)
        )


def _parse_is_null(column: str, operand: object, path: RulePath) -> Filter:
    answer = str(operand).lower()
    if answer not in ("true", "false", "yes", "no"):
        raise RuleSyntaxError(path, "needs true or false for is_null")
    is_null = Condition(column, "is_null", (), path)
    return is_null if answer in ("true", "yes") else ConditionGroup("not", (is_null,))


def _parse_comparison(column: str, name: str, operand: object, path: RulePath) -> Condition:
    literals = operand if name == "in" and isinstance(operand, list) else [operand]
    if None in literals:
        raise RuleSyntaxError(path, f'compares "{column}" with null, which never holds. Use {{is_null: true}}')
    if not 0 < len(literals) <= MAX_LITERALS or any(isinstance(item, list | dict) for item in literals):
        wanted = f"a list of 1 to {MAX_LITERALS:,} values" if name == "in" else "one value"
        raise RuleSyntaxError(path, f'needs {wanted} for "{name}"')
    return Condition(column, name, tuple(map(str, literals)), path)


def conditions(tree: Filter) -> Iterator[Condition]:
    """Yields every condition in a filter, at any depth."""
    if isinstance(tree, Condition):
        yield tree
    else:
        for part in tree.parts:
            yield from conditions(part)


def sort_key(column: Column, value: Value) -> Any:
    """Returns a value in a form that Python orders as MySQL does. It is not for text, whose collation decides."""
    if column.kind is Kind.DECIMAL:
        return Decimal(str(value))
    return time_microseconds(str(value)) if column.kind is Kind.TIME else value


@dataclass(frozen=True, eq=False)
class ColumnTest:
    """A condition that is bound to a column, and to that column's position in the rows that are tested."""

    column: Column
    position: int
    operator: str
    literals: tuple[Value, ...]

    @property
    def collated(self) -> bool:
        """Whether the result depends on the column's collation, so that only MySQL can work it out."""
        return self.column.kind in COLLATED_KINDS and self.operator != "is_null"


PassingValues = Mapping[ColumnTest, Collection[Value]]
"""For each collated test, the values that pass it, as MySQL has answered."""
Predicate = Callable[[tuple[Value, ...], PassingValues], bool | None]
"""Evaluates a part of a filter for one row: true, false, or None for unknown."""


@dataclass(frozen=True)
class RowFilter:
    """A filter that is bound to columns, and ready to test rows."""

    tests: tuple[ColumnTest, ...]
    predicate: Predicate

    def selects(self, row: tuple[Value, ...], passing: PassingValues) -> bool:
        """Returns whether the row passes. As in a WHERE clause, an unknown result does not pass."""
        return self.predicate(row, passing) is True


def bind_filter(root: Filter, bind: Callable[[Condition], ColumnTest | None]) -> RowFilter:
    """Binds each condition of a filter with `bind`. If that returns None, the condition never excludes a row."""
    tests: list[ColumnTest] = []

    def build(tree: Filter, assumed: bool) -> Predicate:
        """`assumed` is the result of an unbound condition: the one that lets the row pass, so each `not` flips it."""
        if isinstance(tree, ConditionGroup):
            inner = not assumed if tree.operator == "not" else assumed
            return _combine(tree.operator, [build(part, inner) for part in tree.parts])
        if (test := bind(tree)) is None:
            return lambda _row, _passing: assumed
        tests.append(test)
        return _predicate(test)

    predicate = build(root, True)
    return RowFilter(tuple(tests), predicate)


def _combine(name: str, parts: list[Predicate]) -> Predicate:
    """Returns the predicate of a group, in SQL's three-valued logic."""
    # One true part decides `any`, and one false part decides `all`, even if other parts are unknown.
    decisive = name == "any"
    negated = name == "not"

    def evaluate(row: tuple[Value, ...], passing: PassingValues) -> bool | None:
        answers = [part(row, passing) for part in parts]
        if decisive in answers:
            result = decisive
        elif None in answers:
            return None
        else:
            result = not decisive
        return not result if negated else result

    return evaluate


def _predicate(test: ColumnTest) -> Predicate:
    position, column = test.position, test.column
    if test.operator == "is_null":
        return lambda row, _passing: row[position] is None
    if test.collated:
        return lambda row, passing: None if row[position] is None else row[position] in passing[test]
    literals = [sort_key(column, literal) for literal in test.literals]
    compare = COMPARISONS.get(test.operator, lambda value, choices: value in choices)
    operand = frozenset(literals) if test.operator == "in" else literals[0]
    return lambda row, _passing: None if row[position] is None else compare(sort_key(column, row[position]), operand)
