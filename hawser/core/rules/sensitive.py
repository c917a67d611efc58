"""Columns that should not leave their site unnoticed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hawser.core.base.errors import Problem, suggest
from hawser.core.rows.schema import TableName
from hawser.core.rules.rules import Rule

PATTERNS = (
    *("password", "passwd", "secret", "token", "api_key", "private_key", "passport", "id_card", "card_number", "cvv"),
    *("密码", "身份证", "护照"),
)
MASK = "••••"


def _plain(name: str) -> str:
    """So that apiKey and API-KEY count too."""
    return re.sub(r"[\s_-]", "", name.casefold())


class Policy(NamedTuple):
    patterns: Sequence[str] = PATTERNS
    columns: Sequence[str] = ()
    """As column, table.column or database.table.column."""

    def marks(self, table: TableName, name: str) -> bool:
        spellings = {".".join((*table, name)[start:]).casefold() for start in range(3)}
        if any(each.strip().casefold() in spellings for each in self.columns):
            return True
        words = _plain(name)
        # Run together, a pattern must start where a word does.
        starts = {len(_plain(name[: at.start()])) for at in re.finditer(r"^|(?<=[\s_-])|(?<=[a-z])(?=[A-Z])", name)}
        return any(
            pattern.casefold() in name.casefold() or any(words.startswith(_plain(pattern), start) for start in starts)
            for pattern in self.patterns
        )

    def problems(self, rule: Rule) -> Iterator[Problem]:
        listed = [name for item in rule.columns for name in (item.ship, item.shore) if name]
        for at, name in enumerate(rule.sensitive):
            if not (item := rule.listed(name)):
                message = f'calls "{name}" sensitive, but does not list it. {suggest(name, listed, "Take it out.")}'
                yield Problem(rule.name, ("sensitive", at), message)
            elif item == rule.listed(rule.time_column or ""):
                message = f'calls "{name}" sensitive, but takes its business time from it, which the status shows.'
                yield Problem(rule.name, ("sensitive", at), message)
        named = [rule.listed(name) for name in rule.sensitive]
        for at, item in enumerate(rule.columns):
            ends = ((rule.ship_table, item.ship), (rule.shore_table, item.shore))
            found = next((name for table, name in ends if name and self.marks(table, name)), None)
            if found and item.value is None and item not in named:
                message = f'lists "{found}", which is sensitive. Take it out, or name it under sensitive: for approval.'
                yield Problem(rule.name, ("columns", at), message)
