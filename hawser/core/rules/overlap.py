"""Whether two filters could select one row. When in doubt, they could."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, permutations, product
from math import isfinite
from typing import NamedTuple

from hawser.core.rows.schema import Column
from hawser.core.rows.values import parse_value
from hawser.core.rules.filters import COLLATED_KINDS, Condition, Filter, Group, ordered
from hawser.core.rules.rules import NODE_PREFIX

_MAX_CASES = 2000
_NEGATED = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "is_null": "not_null"}
# How a value may stand to the literal: below, equal or above.
_SIGNS = {"lt": {-1}, "le": {-1, 0}, "eq": {0}, "ne": {-1, 1}, "ge": {0, 1}, "gt": {1}}

FindColumn = Callable[[str], Column | None]


class _Atom(NamedTuple):
    column: str
    operator: str
    literals: tuple[str, ...]
    """Several only for eq, which any of them satisfies, and ne, which none may."""


def could_overlap(one: Filter, other: Filter, find_column: FindColumn) -> bool:
    return any(_possible(case, find_column) for case in _cases(Group("all", (one, other)), negated=False))


def _cases(node: Filter, negated: bool) -> list[tuple[_Atom, ...]]:
    """The filter as alternatives, each a list of what must hold. Past the limit, one that always holds."""
    if isinstance(node, Condition):
        operator = "eq" if node.operator == "in" else node.operator
        return [(_Atom(node.column.lower(), _NEGATED[operator] if negated else operator, node.literals),)]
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
    return not any(
        one.column == other.column and _contradict(one, other, find_column(one.column))
        for one, other in permutations(case, 2)
    )


def _contradict(one: _Atom, other: _Atom, column: Column | None) -> bool:
    """Called for both orders of each pair."""
    if not one.literals or not other.literals:
        return one.operator == "is_null" != other.operator
    if one.operator == "ne":
        return False
    if other.operator == "ne":
        return one.operator == "eq" and set(one.literals) <= set(other.literals)
    exclusive = not _SIGNS[one.operator] & _SIGNS[other.operator]
    if one.literals == other.literals:
        return exclusive
    if any(text.startswith(NODE_PREFIX) for text in (*one.literals, *other.literals)):
        return False
    both_equal = one.operator == other.operator == "eq"
    if column is None or column.kind in COLLATED_KINDS:
        return both_equal and set(map(_loose, one.literals)).isdisjoint(map(_loose, other.literals))
    try:
        low, high = ({ordered(column, parse_value(text, column)) for text in atom.literals} for atom in (one, other))
    except ValueError:
        return False
    if both_equal:
        return low.isdisjoint(high)
    facing_away = 1 not in _SIGNS[one.operator] and -1 not in _SIGNS[other.operator]
    return facing_away and bool(max(low) < min(high) or (max(low) == min(high) and exclusive))


def _loose(text: str) -> str | float:
    """Equal for any two spellings that a collation or a numeric type might take for one value."""
    with suppress(ValueError):
        # Python also reads words such as Nan and Inf as numbers, which MySQL does not.
        if isfinite(number := float({"true": "1", "false": "0"}.get(text.lower(), text))):
            return number
    letters = unicodedata.normalize("NFKD", text.casefold())
    return "".join(letter for letter in letters if not unicodedata.combining(letter)).rstrip()
