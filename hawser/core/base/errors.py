"""The failures that Hawser explains to people. No message here ever holds a row value."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

# Where something stands in a rule, such as ("columns", 2, "transform").
RulePath = tuple[str | int, ...]


class HawserError(Exception):
    """Says what failed, where, and what to do next."""


class InvalidInputError(HawserError):
    """What the caller gave cannot be used."""


class NotFoundError(InvalidInputError):
    pass


class ForbiddenError(HawserError):
    """The caller is known, and may not do this."""


class OvertakenError(HawserError):
    """Something happened since the caller looked."""


class UnfitTableError(HawserError):
    """A table has changed so that it no longer suits a version of its rule."""


class RowFaultError(Exception):
    """A fault in one row. Its change is REJECTED with this reason, and the rest goes on."""


class RuleSyntaxError(ValueError):
    def __init__(self, path: RulePath, message: str) -> None:
        super().__init__(message)
        self.path = path


@dataclass(frozen=True)
class Problem:
    """Something wrong with a rule. The message continues the words `rule "name" `."""

    rule: str
    path: RulePath
    message: str
    warning: bool = False

    def __str__(self) -> str:
        subject = f'rule "{self.rule}" ' if self.rule else ""
        return f"{'warning: ' if self.warning else ''}{subject}{self.message}"


class RulesRefusedError(InvalidInputError):
    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(map(str, self.problems)))


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """A sentence that names the nearest spelling."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), by_folded, n=1)
    return f'Did you mean "{by_folded[nearest[0]]}"?' if nearest else otherwise


def full_stop(text: str) -> str:
    return text if text.endswith((".", "?")) else f"{text}."
