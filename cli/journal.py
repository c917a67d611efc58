"""hawser audit, and hawser alerts"""

import click

from cli.client import Api
from cli.output import SHOWN, limit_option, print_table, say
from hawser.core.operating import Alert, AuditEntry
from hawser.terminal import json_option, print_json


@click.group()
def audit() -> None:
    """See who decided what."""


@audit.command("list")
@click.option("--rule")
@click.option("--node")
@limit_option
@json_option
def list_audit(limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List decisions, automatic ones too, oldest first."""
    found = Api().newest("/audit", list[AuditEntry], limit or (None if as_json else SHOWN), filters)
    if as_json:
        print_json(found)
    elif not found:
        say("No entry matches.")
    else:
        print_table(
            ("AT (UTC)", "ACTOR", "ACTION", "SUBJECT", "RULE", "NODE"),
            [(f"{e.at:%Y-%m-%d %H:%M:%S}", e.actor, e.action, e.subject, e.rule, e.node) for e in found],
            [entry.detail for entry in found],
        )


@click.group()
def alerts() -> None:
    """See what needs attention."""


@alerts.command("list")
@click.option("--rule")
@click.option("--node")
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
            [alert.message for alert in found],
        )
