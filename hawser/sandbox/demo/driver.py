"""Runs the demo's commands and SQL on the sandbox, and prints them as a user would type them."""

import os
import shlex
import subprocess
from typing import Any

import click

from hawser.core.base.errors import HawserError
from hawser.sandbox.install import connect_mysql, run_json
from hawser.sandbox.process import child_environment
from hawser.sandbox.sandbox import Sandbox
from hawser.sandbox.servers import HAWSER

Rows = list[tuple[Any, ...]]


class DemoDriver:
    """Does to the sandbox only what a user can do: it runs the `hawser` command, and SQL on each site."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.layout = sandbox.layout
        self.command = os.environ.get("HAWSER_COMMAND", "hawser")
        """The `hawser` command as the user types it."""

    def print_heading(self, text: str) -> None:
        click.secho(f"\n{text}", bold=True)

    def hawser(self, *arguments: str) -> None:
        """Prints a `hawser` command, and runs it."""
        click.secho(f"$ {self.command} {shlex.join(arguments)}", dim=True)
        if subprocess.call([*HAWSER, *arguments], env=child_environment({"HAWSER_SANDBOX": str(self.layout.folder)})):
            raise HawserError("The demo stops here, because that command failed.")

    def json(self, *arguments: str) -> Any:
        """Runs a `hawser` command without showing it, and returns its parsed output."""
        return run_json(self.layout, [*HAWSER, *arguments])

    def sql(self, site: str, statement: str, user: str = "app") -> Rows:
        """Runs one statement without showing it, and returns its rows."""
        with connect_mysql(self.layout, site, user) as connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return list(cursor.fetchall())

    def value(self, site: str, query: str) -> Any:
        """Returns the first value that a query gives, or None if it gives no row."""
        rows = self.sql(site, query)
        return rows[0][0] if rows else None

    def write(self, site: str, statement: str, shown: bool = True) -> int:
        """Runs a statement as the application, and returns the key that MySQL generated for it, if any."""
        if shown:
            click.echo(f"{site:>6}> {statement}")
        with connect_mysql(self.layout, site) as connection, connection.cursor() as cursor:
            cursor.execute(statement)
            return int(cursor.lastrowid)

    def check(self, claim: str, found: object, expected: object) -> None:
        """Prints a claim if what was read from the databases bears it out, and otherwise stops the demo."""
        if found != expected:
            raise HawserError(
                f'The demo stops here, because this does not hold: "{claim}"\n'
                f"It expected {expected}, and found {found}. To see why: {self.command} status"
            )
        click.secho(f"Checked: {claim}", fg="green")
