"""What the `hawser` and `hawser-ship` commands share: flags, output and exit status."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from hawser.core.base.errors import HawserError, InvalidInputError
from hawser.core.base.findings import Finding

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
config_option = click.option(
    "--config", type=click.Path(path_type=Path), envvar="HAWSER_CONFIG", help="A TOML file of settings."
)


class CommandGroup(click.Group):
    """A command group that prints a HawserError and exits: with 2 if the input was invalid, and otherwise with 1."""

    def invoke(self, ctx: click.Context) -> Any:
        # Importing httpx also imports its own command line, with rich and pygments, unless that import fails.
        sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
        try:
            return super().invoke(ctx)
        except HawserError as error:
            click.echo(printable(str(error)), err=True)
            sys.exit(2 if isinstance(error, InvalidInputError) else 1)


def printable(text: str) -> str:
    """Escapes control characters other than newline.

    Keys and names come from users, and must not control the terminal.
    """
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def print_json(value: object) -> None:
    from pydantic_core import to_json

    click.echo(to_json(value, indent=2))


def print_findings(findings: Sequence[Finding], as_json: bool) -> None:
    """Prints the findings of `doctor`, and exits with 1 if any is an error."""
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            colour = {"ok": "green", "warning": "yellow", "error": "red"}[finding.level]
            click.echo(click.style(f"{finding.level:8}", colour) + printable(finding.message))
            if finding.fix:
                click.echo(f"{'':8}Fix: {printable(finding.fix)}")
    if any(finding.level == "error" for finding in findings):
        sys.exit(1)
