"""Queries live in .sql files, each under a line `-- name: the_name`."""

import re


def parse_queries(text: str) -> dict[str, str]:
    _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))
