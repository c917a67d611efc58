"""Finds the columns of a two-way rule that are named like counters, so that the rule's author must say if they are.

A verdict that kept one end's value of a counter would lose the other end's additions and withdrawals.
"""

import re
from collections.abc import Iterator, Sequence

from hawser.core.base.errors import Problem
from hawser.core.rows.schema import NUMBER_KINDS, Column, Table
from hawser.core.rules.row_keys import keyed
from hawser.core.rules.rules import Rule

PATTERNS = ("quantity", "qty", "stock", "balance", "count", "total", "hours", "数量", "库存", "余额")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def _words(text: str) -> str:
    """Returns the Latin words of a name in lower case, with a space on each side: "stockQty" becomes " stock qty "."""
    return f" {' '.join(_WORD.findall(text)).lower()} "


def may_be_counter(table: Table, column: Column, patterns: Sequence[str], name: str = "") -> bool:
    """Returns whether a number column is named like a counter. `name`, if given, is used in place of its own name.

    A key, such as `stock_id`, is never a counter. A Latin pattern must be a whole word of the name, so that "count"
    does not match `account` or `discount`.
    """
    name = name or column.name
    keys = {*table.key, *(part for key in table.foreign_keys for part in key.columns)}
    if column.kind not in NUMBER_KINDS or column.generated or column.name in keys or _words(name).endswith(" id "):
        return False
    return any(
        _words(pattern) in _words(name) if pattern.isascii() else pattern.casefold() in name.casefold()
        for pattern in patterns
    )


def counter_problems(rule: Rule, shore_table: Table, patterns: Sequence[str]) -> Iterator[Problem]:
    """Yields a problem for each column that may be a counter, and that the rule calls neither additive nor absolute."""
    if not rule.two_way:
        return
    shore_table = keyed(rule, shore_table, "shore")
    declared = [rule.listed(name) for name in (*(rule.policy.additive or ()), *(rule.policy.absolute or ()))]
    for index, item in enumerate(rule.columns):
        name, column = item.ship, shore_table[item.target]
        if not name or item in declared:
            continue
        if not (may_be_counter(shore_table, column, patterns, name) or may_be_counter(shore_table, column, patterns)):
            continue
        message = (
            f'goes both ways, and "{name}" is named like a counter. If both ends\' additions must count, '
            f"add additive: [{name}] under conflict. If a write replaces its value, add absolute: [{name}]."
        )
        yield Problem(rule.name, ("columns", index), message)
