"""hawser alerts"""

import click

from hawser.cli.client import Api
from hawser.cli.output import SHOWN, limit_option, print_table, say
from hawser.core.operator.alerts import Alert
from hawser.terminal import json_option, print_json


@click.group()
def alerts() -> None:
    pass


@alerts.command("list")
@click.option("--rule")
@click.option("--node")
@click.option("--kind")
@click.option("--active", flag_value="true", default=None, help="Leave out those that have cleared.")
@limit_option
@json_option
def list_alerts(limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List alerts, active and cleared, oldest first."""
    found = Api().newest("/alerts", list[Alert], limit or (None if as_json else SHOWN), filters)
    if as_json:
        print_json(found)
    elif not found:
        say("No alert matches.")
    else:
        print_table(
            ("KIND", "STATE", "NODE", "RULE", "RAISED"),
            [(a.kind, "active" if a.active else "cleared", a.node, a.rule, a.raised_at) for a in found],
            [alert.message + f"\nNext: {alert.next_step}" * alert.active for alert in found],
        )
