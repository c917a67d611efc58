"""Finds the columns of a two-way rule that are named like counters, so that its author says whether they are.

A verdict that kept one end's value of a counter would lose the other end's additions and withdrawals.
"""

import re
from collections.abc import Iterator, Sequence

from hawser.core.base.errors import Problem
from hawser.core.rows.schema import NUMBER_KINDS, Column, Table
from hawser.core.rules.rules import Rule

PATTERNS = ("quantity", "qty", "stock", "balance", "count", "total", "hours", "数量", "库存", "余额")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def _words(text: str) -> str:
    return f" {' '.join(_WORD.findall(text)).lower()} "


def may_be_counter(table: Table, column: Column, patterns: Sequence[str], name: str = "") -> bool:
    """Goes by the column's name, or by `name` if that is given. A key, such as `stock_id`, counts nothing.

    A pattern in Latin letters must be a whole word of the name, so that `account` and `discount` do not count.
    """
    name, keys = name or column.name, {*table.key, *(part for key in table.foreign_keys for part in key.columns)}
    if column.kind not in NUMBER_KINDS or column.generated or column.name in keys or _words(name).endswith(" id "):
        return False
    return any(
        _words(pattern) in _words(name) if pattern.isascii() else pattern.casefold() in name.casefold()
        for pattern in patterns
    )


def counter_problems(rule: Rule, shore_table: Table, patterns: Sequence[str]) -> Iterator[Problem]:
    declared = [rule.listed(name) for name in (*(rule.policy.additive or ()), *(rule.policy.absolute or ()))]
    for at, item in enumerate(rule.columns if rule.two_way else ()):
        name, column = item.ship, shore_table[item.target]
        if (
            not name
            or item in declared
            or not any(may_be_counter(shore_table, column, patterns, it) for it in (name, ""))
        ):
            continue
        message = (
            f'goes both ways, and "{name}" is named like a counter. If both ends\' additions must count, '
            f"add additive: [{name}] under conflict. If a write replaces its value, add absolute: [{name}]."
        )
        yield Problem(rule.name, ("columns", at), message)
