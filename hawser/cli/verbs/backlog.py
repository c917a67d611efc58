"""`hawser backlog`: expires old unsent changes, and lists the expiries."""

from __future__ import annotations

import sys
from collections.abc import Sequence

import click

from hawser.cli.client import Api
from hawser.cli.output import echo, limit_option, print_table, row_limit
from hawser.cli.polling import polls, timeout_option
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
    request = Expiring.model_construct(rule=name or rule or "", node=node, dry_run=dry_run)
    expiries = api.call("POST", "/expiries", list[Expiry], request)
    counting: list[int] = []
    for _ in polls(timeout):
        counting = [expiry.id for expiry in expiries if expiry.state == "counting" and expiry.online][:MAX_IDS]
        if not counting:
            break
        expiries = _refreshed(api, expiries, counting)
    if as_json:
        print_json(expiries)
    else:
        _print_list(expiries)
    sys.exit(1 if counting else 0)


def _refreshed(api: Api, expiries: Sequence[Expiry], ids: Sequence[int]) -> list[Expiry]:
    """Returns the expiries, after fetching those with the given ids again."""
    fetched = api.call("GET", "/expiries", list[Expiry], query={"id": ids, "limit": len(ids)})
    by_id = {expiry.id: expiry for expiry in fetched}
    return [by_id.get(expiry.id, expiry) for expiry in expiries]


@backlog.command("list")
@click.option("--rule")
@click.option("--node")
@limit_option
@json_option
def list_expiries(limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List expiries, oldest first."""
    expiries = Api().list_newest("/expiries", list[Expiry], row_limit(limit, as_json), filters)
    if as_json:
        print_json(expiries)
    elif not expiries:
        echo("No expiry matches.")
    else:
        _print_list(expiries)


def _print_list(expiries: Sequence[Expiry]) -> None:
    print_table(
        ("ID", "RULE", "NODE", "BEFORE", "CHANGES", "SIZE", "STATE", "OWNER"),
        [
            (
                str(expiry.id),
                expiry.rule,
                expiry.node,
                expiry.cutoff,
                expiry.changes,
                expiry.size_bytes and format_size(expiry.size_bytes),
                expiry.state,
                expiry.owner,
            )
            for expiry in expiries
        ],
        [_NOTES.get(expiry.state) for expiry in expiries],
    )
