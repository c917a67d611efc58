"""Finds sensitive columns, such as passwords, so that no rule syncs one without naming it under `sensitive`."""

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
_WORD_START = re.compile(r"^|(?<=[\s_-])|(?<=[a-z])(?=[A-Z])")


def _without_separators(name: str) -> str:
    """Returns a name in lower case and without separators, so that apiKey and API-KEY both match api_key."""
    return re.sub(r"[\s_-]", "", name.casefold())


class SensitivePolicy(NamedTuple):
    """The settings that say which columns are sensitive."""

    patterns: Sequence[str] = PATTERNS
    columns: Sequence[str] = ()
    """Sensitive columns by name, each as column, table.column or database.table.column."""

    def is_sensitive(self, table: TableName, name: str) -> bool:
        """Returns whether a column is sensitive: it is named in `columns`, or its name contains a pattern."""
        spellings = {".".join((*table, name)[start:]).casefold() for start in range(3)}
        if any(entry.strip().casefold() in spellings for entry in self.columns):
            return True
        words = _without_separators(name)
        # Without separators, a pattern must start where a word starts, so that `paidCard` does not match id_card.
        starts = {len(_without_separators(name[: match.start()])) for match in _WORD_START.finditer(name)}
        return any(
            pattern.casefold() in name.casefold()
            or any(words.startswith(_without_separators(pattern), start) for start in starts)
            for pattern in self.patterns
        )

    def problems(self, rule: Rule) -> Iterator[Problem]:
        """Yields the wrong names under the rule's `sensitive`, and the sensitive columns that are missing there."""
        yield from _misnamed(rule)
        declared = [rule.listed(name) for name in rule.sensitive]
        for index, item in enumerate(rule.columns):
            ends = ((rule.ship_table, item.ship), (rule.shore_table, item.shore))
            sensitive_name = next((name for table, name in ends if name and self.is_sensitive(table, name)), None)
            if sensitive_name and item.value is None and item not in declared:
                advice = "Take it out, or name it under sensitive: for approval."
                yield Problem(rule.name, ("columns", index), f'lists "{sensitive_name}", which is sensitive. {advice}')


def _misnamed(rule: Rule) -> Iterator[Problem]:
    """Yields a problem for each name under `sensitive` that is not listed, or that could not be masked."""
    listed = [name for item in rule.columns for name in (item.ship, item.shore) if name]
    for index, name in enumerate(rule.sensitive):
        if not (item := rule.listed(name)):
            message = f'calls "{name}" sensitive, but does not list it. {suggest(name, listed, "Take it out.")}'
            yield Problem(rule.name, ("sensitive", index), message)
        elif rule.time_column and item == rule.listed(rule.time_column):
            message = f'calls "{name}" sensitive, but takes its business time from it, which the status shows.'
            yield Problem(rule.name, ("sensitive", index), message)
