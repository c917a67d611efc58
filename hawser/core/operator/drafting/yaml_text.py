"""Writes YAML as lines of text, because a YAML library cannot write comments."""

from collections.abc import Iterable
from textwrap import wrap

import yaml


def scalar(text: str) -> str:
    """Returns text as a YAML scalar on one line, quoted if a YAML reader could take it for anything but text."""
    style = None if text.isprintable() else '"'
    return yaml.safe_dump([text], default_flow_style=True, default_style=style, allow_unicode=True, width=2**30)[1:-2]


def sequence(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(scalar, texts))}]"


def on_one_line(text: str) -> str:
    """Returns text without the characters that could end a comment."""
    return "".join(char if char.isprintable() else "?" for char in text)


def comment(text: str, indent: str = "") -> list[str]:
    """Returns text as wrapped YAML comment lines."""
    return wrap(
        on_one_line(text),
        120,
        initial_indent=f"{indent}# ",
        subsequent_indent=f"{indent}#   ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def explained(line: str, reason: str, indent: str = "    ") -> list[str]:
    """Returns a key of a rule, with its reason as a comment above it."""
    return [*comment(reason, indent), f"{indent}{line}"]
