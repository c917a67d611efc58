"""The verb `grants`, which the `hawser` and `hawser-ship` commands share."""

from typing import Literal

import click

from hawser.terminal import json_option, print_json


def grants_command(default_site: str) -> click.Command:
    sites = click.Choice(["shore", "ship"], case_sensitive=False)

    @click.command()
    @click.option("--site", type=sites, default=default_site, show_default=True)
    @click.option(
        "--database", "databases", multiple=True, default=["fleet"], show_default=True, help="A business database."
    )
    @click.option("--host", default="%", show_default=True, help="Where the accounts may connect from.")
    @json_option
    def grants(site: Literal["shore", "ship"], databases: tuple[str, ...], host: str, as_json: bool) -> None:
        """Print the SQL for Hawser's schema and least-privilege accounts."""
        from hawser.site.mysql.grants import grants_sql

        sql = grants_sql(site, databases, host)
        if as_json:
            print_json({"sql": sql})
        else:
            click.echo(sql)

    return grants
