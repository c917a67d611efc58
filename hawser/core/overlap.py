"""Whether two filters could select one row. When in doubt, they could."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import NamedTuple

from hawser.core.filters import COLLATED_KINDS, Condition, Filter, Group, ordered
from hawser.core.rules import NODE_PREFIX
from hawser.core.schema import Column
from hawser.core.values import parse_value

_MAX_CASES = 2000
_NEGATED = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "is_null": "not_null"}
# How a value may stand to the literal: below, equal or above.
_SIGNS = {"lt": {-1}, "le": {-1, 0}, "eq": {0}, "ne": {-1, 1}, "ge": {0, 1}, "gt": {1}}

FindColumn = Callable[[str], Column | None]


class _Atom(NamedTuple):
    column: str
    operator: str
    literal: str = ""


def could_overlap(one: Filter, other: Filter, find_column: FindColumn) -> bool:
    cases = _cases(Group("all", (one, other)), negated=False)
    return len(cases) > _MAX_CASES or any(_possible(case, find_column) for case in cases)


def _cases(node: Filter, negated: bool) -> list[tuple[_Atom, ...]]:
    """The filter as alternatives, each a list of what must hold. Past the limit, one that always holds."""
    if isinstance(node, Condition):
        column = node.column.lower()
        operator = "eq" if node.operator == "in" else node.operator
        atoms = [_Atom(column, _NEGATED[operator] if negated else operator, text) for text in node.literals or [""]]
        return [tuple(atoms)] if negated else [(atom,) for atom in atoms]
    negated = negated != (node.operator == "not")
    parts = [_cases(part, negated) for part in node.parts]
    cases: Iterator[tuple[_Atom, ...]]
    if (node.operator == "any") != negated:
        cases = (case for part in parts for case in part)
    else:
        cases = (tuple(atom for case in combination for atom in case) for combination in product(*parts))
    bounded = list(islice(cases, _MAX_CASES + 1))
    return bounded if len(bounded) <= _MAX_CASES else [()]


def _possible(case: Sequence[_Atom], find_column: FindColumn) -> bool:
    # Two "ne" never contradict each other, and a negated list makes many.
    return not any(
        one.column == other.column and _contradict(one, other, find_column(one.column))
        for one in case
        if one.operator != "ne"
        for other in case
    )


def _contradict(one: _Atom, other: _Atom, column: Column | None) -> bool:
    operators = {one.operator, other.operator}
    if "is_null" in operators or "not_null" in operators:
        return "is_null" in operators and len(operators) == 2
    if one.literal == other.literal:
        return not _SIGNS[one.operator] & _SIGNS[other.operator]
    if one.literal.startswith(NODE_PREFIX) or other.literal.startswith(NODE_PREFIX):
        return False
    if column is None or column.kind in COLLATED_KINDS:
        return operators == {"eq"} and _loose(one.literal) != _loose(other.literal)
    try:
        first, second = (ordered(column, parse_value(atom.literal, column)) for atom in (one, other))
    except ValueError:
        return False
    if first == second:
        return not _SIGNS[one.operator] & _SIGNS[other.operator]
    low, high = (one, other) if first < second else (other, one)
    return 1 not in _SIGNS[low.operator] and -1 not in _SIGNS[high.operator]


def _loose(text: str) -> str | float:
    """Equal for any two spellings that a collation or a numeric type might take for one value."""
    try:
        return float({"true": "1", "false": "0"}.get(text.lower(), text))
    except ValueError:
        letters = unicodedata.normalize("NFKD", text.casefold())
        return "".join(letter for letter in letters if not unicodedata.combining(letter)).rstrip()
