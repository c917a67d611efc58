"""hawser backlog"""

from __future__ import annotations

import sys
from collections.abc import Sequence

import click

from hawser.cli.client import Api
from hawser.cli.output import SHOWN, limit_option, print_table, say
from hawser.cli.verbs.wait import polls, timeout_option
from hawser.core.base.fields import MAX_IDS
from hawser.core.base.units import format_size
from hawser.core.operator.operating import Expiring, Expiry
from hawser.terminal import json_option, print_json

_NOTES = {
    "counting": "The ship counts its backlog at its next contact, before it sends any of it.",
    "counted": "Only counted. Nothing has expired.",
    "ordered": "These end as EXPIRED_APPROVED when the rule next transfers.",
}


@click.group()
def backlog() -> None:
    pass


@backlog.command()
@click.argument("name", metavar="[RULE]", required=False)
@click.option("--rule", help="The same as RULE.")
@click.option("--node", help="Default: every node that runs the rule.")
@click.option("--dry-run", is_flag=True, help="Only count.")
@timeout_option
@json_option
def expire(name: str | None, rule: str | None, node: str | None, dry_run: bool, timeout: float, as_json: bool) -> None:
    """Count the unsent changes that the rule's expiry policy covers, and end them undelivered."""
    if not (name or rule):
        raise click.UsageError("Name a rule.")
    api = Api()
    found = api.call(
        "POST", "/expiries", list[Expiry], Expiring.model_construct(rule=name or rule or "", node=node, dry_run=dry_run)
    )
    late: list[int] = []
    for _ in polls(timeout):
        if not (late := [each.id for each in found if each.state == "counting" and each.online][:MAX_IDS]):
            break
        now = {
            each.id: each for each in api.call("GET", "/expiries", list[Expiry], query={"id": late, "limit": len(late)})
        }
        found = [now.get(each.id, each) for each in found]
    print_json(found) if as_json else _print_list(found)
    sys.exit(1 if late else 0)


@backlog.command("list")
@click.option("--rule")
@click.option("--node")
@limit_option
@json_option
def list_expiries(limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List expiries, oldest first."""
    found = Api().newest("/expiries", list[Expiry], limit or (None if as_json else SHOWN), filters)
    print_json(found) if as_json else _print_list(found) if found else say("No expiry matches.")


def _print_list(found: Sequence[Expiry]) -> None:
    print_table(
        ("ID", "RULE", "NODE", "BEFORE", "CHANGES", "SIZE", "STATE", "OWNER"),
        [
            (
                str(it.id),
                it.rule,
                it.node,
                it.cutoff,
                it.changes,
                it.size_bytes and format_size(it.size_bytes),
                it.state,
                it.owner,
            )
            for it in found
        ],
        [_NOTES.get(each.state) for each in found],
    )
