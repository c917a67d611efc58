"""Prints text and tables for people to read, and defines the options that several verbs share."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click
from rich.cells import cell_len

from hawser.core.base.units import format_duration
from hawser.terminal import print_json, printable

_CELL_CHARACTERS = 48
DEFAULT_LIMIT = 50
reason_option = click.option("--reason", default="No reason was given.", help="For the audit trail.")
limit_option = click.option(
    "--limit",
    type=click.IntRange(min=1),
    help=f"List only this many, the newest. Default: {DEFAULT_LIMIT}; all with --json.",
)


def row_limit(limit: int | None, as_json: bool) -> int | None:
    """Returns how many items to list for a given `--limit`. None means all of them."""
    return limit or (None if as_json else DEFAULT_LIMIT)


def echo(text: str, err: bool = False) -> None:
    """Prints text with its control characters escaped."""
    click.echo(printable(text), err=err)


def print_result(result: object, as_json: bool, text: str) -> None:
    """Prints `result` as JSON if `as_json` is set, and otherwise `text`."""
    if as_json:
        print_json(result)
    else:
        echo(text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], notes: Iterable[str | None] = ()) -> None:
    """Prints aligned columns, and cuts nothing off. A row's note, such as a reason, goes on its own lines below it."""
    lines = [list(headers), *([_format_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    line_notes = iter([None, *notes])
    for line in lines:
        padded = (text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True))
        click.secho("  ".join(padded).rstrip(), bold=True if line is lines[0] else None)
        for note in (next(line_notes, None) or "").splitlines():
            click.secho(f"  {printable(note)}", fg="yellow")


def _format_cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{format_duration((datetime.now(UTC) - value).total_seconds())} ago"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None or value == "" else printable(str(value)).replace("\n", "\\n")


def value_cell(text: str | None) -> str:
    """Formats the value of a MySQL column for a table's cell. A long value is shortened."""
    if text is None:
        return "NULL"
    # Quotes show what would otherwise look like nothing, or like NULL.
    text = f'"{text}"' if text != text.strip() or text in ("", "NULL", "-") else text
    return text if len(text) <= _CELL_CHARACTERS else f"{text[: _CELL_CHARACTERS - 16]}... ({len(text):,} long)"
