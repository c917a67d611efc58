"""Row filters: their grammar, and their meaning, which is that of a WHERE clause."""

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
    column: str
    operator: str
    literals: tuple[str, ...]
    path: RulePath


@dataclass(frozen=True)
class Group:
    """`all` or `any` of its parts, or `not` all of them."""

    operator: str
    parts: "tuple[Condition | Group, ...]"


Filter = Condition | Group


def parse_filter(source: object, path: RulePath = ("filter",), depth: int = 0) -> Group:
    if depth > MAX_DEPTH:
        raise RuleSyntaxError(path, f"nests deeper than {MAX_DEPTH} levels. Flatten it")
    if isinstance(source, list):
        return Group("all", tuple(parse_filter(item, (*path, at), depth + 1) for at, item in enumerate(source)))
    if not isinstance(source, dict) or (depth and not source):
        raise RuleSyntaxError(path, "needs conditions here, such as {status: open}")
    parts: list[Filter] = []
    for key, item in source.items():
        if key.lower() in ("all", "any", "not"):
            inner = parse_filter(item, (*path, key), depth + 1)
            if not inner.parts:
                raise RuleSyntaxError((*path, key), f'has nothing under "{key}". Add a condition')
            parts.append(Group(key.lower(), inner.parts))
        else:
            parts.extend(_parse_conditions(unquote(key), item, (*path, key)))
    return Group("all", tuple(parts))


def _parse_conditions(column: str, source: object, path: RulePath) -> Iterator[Filter]:
    if not isinstance(source, dict):
        source = {"in" if isinstance(source, list) else "eq": source}
    if not source:
        raise RuleSyntaxError(path, f'has no condition for "{column}". Add one, such as {{eq: 1}}')
    for written, operand in source.items():
        name, where = written.lower(), (*path, written)
        if name not in OPERATORS:
            advice = suggest(name, OPERATORS, f"Use one of {', '.join(OPERATORS)}.")
            raise RuleSyntaxError(where, f'has the unknown operator "{written}". {advice}')
        if name == "is_null":
            answer = str(operand).lower()
            if answer not in ("true", "false", "yes", "no"):
                raise RuleSyntaxError(where, "needs true or false for is_null")
            test = Condition(column, name, (), where)
            yield test if answer in ("true", "yes") else Group("not", (test,))
            continue
        literals = operand if name == "in" and isinstance(operand, list) else [operand]
        if None in literals:
            raise RuleSyntaxError(where, f'compares "{column}" with null, which never holds. Use {{is_null: true}}')
        if not 0 < len(literals) <= MAX_LITERALS or any(isinstance(item, list | dict) for item in literals):
            wanted = f"a list of 1 to {MAX_LITERALS:,} values" if name == "in" else "one value"
            raise RuleSyntaxError(where, f'needs {wanted} for "{name}"')
        yield Condition(column, name, tuple(map(str, literals)), where)


def conditions(node: Filter) -> Iterator[Condition]:
    if isinstance(node, Condition):
        yield node
    else:
        for part in node.parts:
            yield from conditions(part)


def ordered(column: Column, value: Value) -> Any:
    """A value in a form that Python orders as MySQL does. Not for text, whose order is its collation's."""
    if column.kind is Kind.DECIMAL:
        return Decimal(str(value))
    return time_microseconds(str(value)) if column.kind is Kind.TIME else value


@dataclass(frozen=True, eq=False)
class Test:
    """A condition, bound to a column and to that column's position in the rows that it will see."""

    column: Column
    position: int
    operator: str
    literals: tuple[Value, ...]

    @property
    def collated(self) -> bool:
        return self.column.kind in COLLATED_KINDS and self.operator != "is_null"


# For each collated test, the values that pass it. Only MySQL knows.
Passing = Mapping[Test, Collection[Value]]
Predicate = Callable[[tuple[Value, ...], Passing], bool | None]


@dataclass(frozen=True)
class RowFilter:
    tests: tuple[Test, ...]
    predicate: Predicate

    def selects(self, row: tuple[Value, ...], passing: Passing) -> bool:
        return self.predicate(row, passing) is True


def bind_filter(root: Filter, bind: Callable[[Condition], Test | None]) -> RowFilter:
    """A condition that `bind` gives no test for counts in the row's favour."""
    tests: list[Test] = []

    def build(node: Filter, favourable: bool) -> Predicate:
        if isinstance(node, Group):
            return _combine(node.operator, [build(part, favourable != (node.operator == "not")) for part in node.parts])
        if (test := bind(node)) is None:
            return lambda _row, _passing: favourable
        tests.append(test)
        return _predicate(test)

    predicate = build(root, True)
    return RowFilter(tuple(tests), predicate)


def _combine(name: str, parts: list[Predicate]) -> Predicate:
    decisive = name == "any"

    def holds(row: tuple[Value, ...], passing: Passing) -> bool | None:
        answers = [part(row, passing) for part in parts]
        if decisive not in answers and None in answers:
            return None
        return (decisive if decisive in answers else not decisive) != (name == "not")

    return holds


def _predicate(test: Test) -> Predicate:
    position, column = test.position, test.column
    if test.operator == "is_null":
        return lambda row, _passing: row[position] is None
    if test.collated:
        return lambda row, passing: None if row[position] is None else row[position] in passing[test]
    literals = [ordered(column, literal) for literal in test.literals]
    compare = COMPARISONS.get(test.operator, lambda value, choices: value in choices)
    operand = frozenset(literals) if test.operator == "in" else literals[0]
    return lambda row, _passing: None if row[position] is None else compare(ordered(column, row[position]), operand)
