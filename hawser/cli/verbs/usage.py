"""`hawser usage`: shows the bytes that have crossed the ships' links."""

from __future__ import annotations

import csv
import sys
from collections.abc import Sequence
from datetime import datetime

import click

from hawser.cli.client import Api
from hawser.cli.output import echo, print_table
from hawser.core.base.units import format_size
from hawser.core.operator.operating import UsageEntry
from hawser.terminal import json_option, print_json

_DAY = click.DateTime(["%Y-%m-%d"])


@click.command()
@click.option("--node")
@click.option("--rule")
@click.option("--since", type=_DAY, help="Default: a month ago.")
@click.option("--until", type=_DAY)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@json_option
def usage(since: datetime | None, until: datetime | None, as_csv: bool, as_json: bool, **filters: str | None) -> None:
    """Days are in UTC, and the figures go as far as the ships have reported them."""
    days = {name: f"{day.date()}" for name, day in (("since", since), ("until", until)) if day}
    entries = list(Api().iter_all("/usage", list[UsageEntry], _cursor, filters | days))
    if as_json:
        print_json(entries)
    elif as_csv:
        # A name starts with a letter or a digit, so no cell can be a formula.
        writer = csv.DictWriter(sys.stdout, list(UsageEntry.model_fields))
        writer.writeheader()
        writer.writerows(entry.model_dump() for entry in entries)
    elif not entries:
        echo("No usage has been reported for those days.")
    else:
        _print_usage(entries)


def _cursor(entry: UsageEntry) -> str:
    return f"{entry.day},{entry.node},{entry.rule or ''}"


def _print_usage(entries: Sequence[UsageEntry]) -> None:
    rows = [
        (entry.day, entry.node, entry.rule or "(overhead)", format_size(entry.bytes_up), format_size(entry.bytes_down))
        for entry in entries
    ]
    total_up = format_size(sum(entry.bytes_up for entry in entries))
    total_down = format_size(sum(entry.bytes_down for entry in entries))
    print_table(("DAY", "NODE", "RULE", "UP", "DOWN"), [*rows, ("Total", " ", " ", total_up, total_down)])
