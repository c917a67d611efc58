"""Tables and times for people, and the options that several verbs share."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import click
from rich.cells import cell_len

from hawser.core.base.units import format_duration
from hawser.terminal import printable

_CELL_CHARACTERS = 48
SHOWN = 50
reason_option = click.option("--reason", default="No reason was given.", help="For the audit trail.")
limit_option = click.option(
    "--limit", type=click.IntRange(min=1), help=f"Only the newest so many. Default: {SHOWN}; all with --json."
)


def say(text: str, err: bool = False) -> None:
    click.echo(printable(text), err=err)


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]], notes: Iterable[str | None] = ()) -> None:
    """Nothing is cut off. A row's note, such as a reason, goes on a line of its own below it."""
    lines = [list(heads), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    below = iter([None, *notes])
    for line in lines:
        padded = (text + " " * (width - cell_len(text)) for text, width in zip(line, widths, strict=True))
        click.secho("  ".join(padded).rstrip(), bold=line is lines[0] or None)
        for note in (next(below, None) or "").splitlines():
            click.secho(f"  {printable(note)}", fg="yellow")


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{format_duration((datetime.now(UTC) - value).total_seconds())} ago"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None or value == "" else printable(str(value)).replace("\n", "\\n")


def value_cell(text: str | None) -> str:
    if text is None:
        return "NULL"
    # Quotes show what would otherwise look like nothing, or like NULL.
    text = f'"{text}"' if text != text.strip() or text in ("", "NULL", "-") else text
    return text if len(text) <= _CELL_CHARACTERS else f"{text[: _CELL_CHARACTERS - 16]}... ({len(text):,} long)"
