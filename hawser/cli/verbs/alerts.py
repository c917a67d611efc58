"""`hawser alerts`: lists the alerts."""

import click

from hawser.cli.client import Api
from hawser.cli.output import echo, limit_option, print_table, row_limit
from hawser.core.operator.alerts import Alert
from hawser.terminal import json_option, print_json


@click.group()
def alerts() -> None:
    pass


@alerts.command("list")
@click.option("--rule")
@click.option("--node")
@click.option("--kind")
@click.option("--active", flag_value="true", default=None, help="Leave out the alerts that have cleared.")
@limit_option
@json_option
def list_alerts(limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List alerts, active and cleared, oldest first."""
    listed = Api().list_newest("/alerts", list[Alert], row_limit(limit, as_json), filters)
    if as_json:
        print_json(listed)
    elif not listed:
        echo("No alert matches.")
    else:
        print_table(
            ("KIND", "STATE", "NODE", "RULE", "RAISED"),
            [(a.kind, "active" if a.active else "cleared", a.node, a.rule, a.raised_at) for a in listed],
            [f"{alert.message}\nNext: {alert.next_step}" if alert.active else alert.message for alert in listed],
        )
