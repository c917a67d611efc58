"""Columns whose names say that they should not leave their site unnoticed."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hawser.core.errors import Problem, suggest
from hawser.core.rules import Rule

PATTERNS = (
    *("password", "passwd", "secret", "token", "api_key", "private_key", "passport", "id_card", "card_number", "cvv"),
    *("密码", "身份证", "护照"),
)


def _plain(name: str) -> str:
    """So that apiKey and API-KEY count too."""
    return re.sub(r"[\s_-]", "", name.casefold())


def is_sensitive(name: str) -> bool:
    words = _plain(name)
    # Run together, a pattern must start where a word does.
    starts = {len(_plain(name[: at.start()])) for at in re.finditer(r"^|(?<=[\s_-])|(?<=[a-z])(?=[A-Z])", name)}
    return any(
        pattern in name.casefold() or any(words.startswith(_plain(pattern), start) for start in starts)
        for pattern in PATTERNS
    )


def sensitive_problems(rule: Rule) -> Iterator[Problem]:
    listed = [name for item in rule.columns for name in (item.ship, item.shore) if name]
    for at, name in enumerate(rule.sensitive):
        if not rule.listed(name):
            advice = suggest(name, listed, "Take it out.")
            yield Problem(rule.name, ("sensitive", at), f'calls "{name}" sensitive, but does not list it. {advice}')
    approved = [rule.listed(name) for name in rule.sensitive]
    for at, item in enumerate(rule.columns):
        found = next((name for name in (item.ship, item.shore) if name and is_sensitive(name)), None)
        if found and item.ship and item not in approved:
            message = f'lists "{found}", which looks sensitive. Take it out, or name it under sensitive:.'
            yield Problem(rule.name, ("columns", at), message, warning=True)
