"""Decides whether two filters could select the same row. When in doubt, the answer is yes.

The two filters together are expanded into alternatives, each a list of comparisons that must all hold (disjunctive
normal form). The filters exclude each other if every alternative has two comparisons that contradict each other.
"""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, permutations, product
from math import isfinite
from typing import NamedTuple

from hawser.core.rows.schema import Column
from hawser.core.rows.values import parse_value
from hawser.core.rules.filters import COLLATED_KINDS, Condition, ConditionGroup, Filter, sort_key
from hawser.core.rules.rules import NODE_PREFIX

_MAX_ALTERNATIVES = 2000
_NEGATED = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt", "is_null": "not_null"}
# For each operator, where a value that passes may be: below (-1), equal to (0) or above (1) the literal.
_SIGNS = {"lt": {-1}, "le": {-1, 0}, "eq": {0}, "ne": {-1, 1}, "ge": {0, 1}, "gt": {1}}

FindColumn = Callable[[str], Column | None]
"""Returns the column that a filter's name stands for, or None if its type is not known."""


class _Comparison(NamedTuple):
    """One comparison in an alternative, with any `not` already applied to its operator."""

    column: str
    operator: str
    literals: tuple[str, ...]
    """Only eq and ne have several: the value must equal one of them for eq, and none of them for ne."""


def could_overlap(one: Filter, other: Filter, find_column: FindColumn) -> bool:
    return any(
        _is_possible(alternative, find_column)
        for alternative in _alternatives(ConditionGroup("all", (one, other)), negated=False)
    )


def _alternatives(tree: Filter, negated: bool) -> list[tuple[_Comparison, ...]]:
    """Expands a filter into alternatives. If there are too many, it returns a single one that always holds."""
    if isinstance(tree, Condition):
        operator = "eq" if tree.operator == "in" else tree.operator
        return [(_Comparison(tree.column.lower(), _NEGATED[operator] if negated else operator, tree.literals),)]
    if tree.operator == "not":
        negated = not negated
    parts = [_alternatives(part, negated) for part in tree.parts]
    alternatives: Iterator[tuple[_Comparison, ...]]
    # Negation turns `any` into `all`, and `all` into `any`.
    if (tree.operator == "any") != negated:
        alternatives = chain.from_iterable(parts)
    else:
        alternatives = (tuple(chain.from_iterable(combination)) for combination in product(*parts))
    bounded = list(islice(alternatives, _MAX_ALTERNATIVES + 1))
    return bounded if len(bounded) <= _MAX_ALTERNATIVES else [()]


def _is_possible(alternative: Sequence[_Comparison], find_column: FindColumn) -> bool:
    """Returns whether a row could satisfy an alternative: no two of its comparisons contradict each other."""
    return not any(
        one.column == other.column and _contradict(one, other, find_column(one.column))
        for one, other in permutations(alternative, 2)
    )


def _contradict(one: _Comparison, other: _Comparison, column: Column | None) -> bool:
    """Returns whether no value can pass both comparisons. The caller tries both orders, so this handles only one."""
    if not one.literals or not other.literals:
        return one.operator == "is_null" and other.operator != "is_null"
    if one.operator == "ne":
        return False
    if other.operator == "ne":
        return one.operator == "eq" and set(one.literals) <= set(other.literals)
    if one.literals == other.literals:
        return _SIGNS[one.operator].isdisjoint(_SIGNS[other.operator])
    if any(text.startswith(NODE_PREFIX) for text in (*one.literals, *other.literals)):
        return False
    if column is None or column.kind in COLLATED_KINDS:
        both_eq = one.operator == other.operator == "eq"
        return both_eq and set(map(_loose_form, one.literals)).isdisjoint(map(_loose_form, other.literals))
    return _contradict_by_value(one, other, column)


def _contradict_by_value(lower: _Comparison, upper: _Comparison, column: Column) -> bool:
    """Returns whether both want different values, or all that `lower` allows is below all that `upper` allows."""
    try:
        low = {sort_key(column, parse_value(text, column)) for text in lower.literals}
        high = {sort_key(column, parse_value(text, column)) for text in upper.literals}
    except ValueError:
        return False
    if lower.operator == upper.operator == "eq":
        return low.isdisjoint(high)
    lower_signs, upper_signs = _SIGNS[lower.operator], _SIGNS[upper.operator]
    if 1 in lower_signs or -1 in upper_signs:
        return False
    return bool(max(low) < min(high) or (max(low) == min(high) and lower_signs.isdisjoint(upper_signs)))


def _loose_form(text: str) -> str | float:
    """Returns a form that is equal for any two spellings that a collation or a number type might treat as one value."""
    with suppress(ValueError):
        # Python also reads words such as Nan and Inf as numbers, which MySQL does not.
        if isfinite(number := float({"true": "1", "false": "0"}.get(text.lower(), text))):
            return number
    decomposed = unicodedata.normalize("NFKD", text.casefold())
    return "".join(char for char in decomposed if not unicodedata.combining(char)).rstrip()
