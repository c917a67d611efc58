"""The errors that Hawser explains to people. No error message ever contains a row's value."""

from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

RulePath = tuple[str | int, ...]
"""The keys and list indexes that lead to a place in a rule, such as ("columns", 2, "transform")."""


class HawserError(Exception):
    """An error whose message is for a user. It says what failed, where, and what to do next."""


class InvalidInputError(HawserError):
    """The caller's input cannot be used."""


class NotFoundError(InvalidInputError):
    """The caller named something that does not exist."""


class ForbiddenError(HawserError):
    """The caller is authenticated, but is not allowed to do this."""


class StaleRequestError(HawserError):
    """The request does not suit the current state, usually because the state changed after the caller read it."""


class UnfitTableError(HawserError):
    """A table has changed so that it no longer suits a version of its rule."""


class RowFaultError(Exception):
    """One row cannot be synced. Its change is REJECTED with this message as the reason, and other rows go on."""


class RuleSyntaxError(ValueError):
    """A mistake at `path` in a rule. It is a ValueError, so that pydantic collects it with its own errors."""

    def __init__(self, path: RulePath, message: str) -> None:
        super().__init__(message)
        self.path = path


@dataclass(frozen=True)
class Problem:
    """An error or a warning about a rule. `path` says where in the rule. `message` continues `rule "name" ...`."""

    rule: str
    path: RulePath
    message: str
    warning: bool = False

    def __str__(self) -> str:
        subject = f'rule "{self.rule}" ' if self.rule else ""
        return f"{'warning: ' if self.warning else ''}{subject}{self.message}"


class RulesRefusedError(InvalidInputError):
    """One or more rules were refused. `problems` lists the reasons."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__("\n".join(map(str, self.problems)))


def suggest(word: str, choices: Iterable[str], otherwise: str = "") -> str:
    """Returns "Did you mean ...?" with the choice that is closest to `word`, or `otherwise` if none is close."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), by_folded, n=1)
    return f'Did you mean "{by_folded[nearest[0]]}"?' if nearest else otherwise


def full_stop(text: str) -> str:
    """Returns the text with a full stop at its end, unless it already ends a sentence."""
    return text if text.endswith((".", "?")) else f"{text}."
