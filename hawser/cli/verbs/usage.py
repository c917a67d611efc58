"""hawser usage"""

from __future__ import annotations

import csv
import sys
from datetime import datetime

import click

from hawser.cli.client import Api
from hawser.cli.output import print_table, say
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
    found = list(
        Api().every("/usage", list[UsageEntry], lambda it: f"{it.day},{it.node},{it.rule or ''}", filters | days)
    )
    if as_json:
        print_json(found)
    elif as_csv:
        # A name starts with a letter or a digit, so no cell can be a formula.
        writer = csv.DictWriter(sys.stdout, list(UsageEntry.model_fields))
        writer.writeheader()
        writer.writerows(each.model_dump() for each in found)
    elif not found:
        say("No usage has been reported for those days.")
    else:
        rows = [(each.day, each.node, each.rule or "(overhead)", each.bytes_up, each.bytes_down) for each in found]
        total = ("Total", " ", " ", sum(each.bytes_up for each in found), sum(each.bytes_down for each in found))
        print_table(
            ("DAY", "NODE", "RULE", "UP", "DOWN"), [(*row[:3], *map(format_size, row[3:])) for row in (*rows, total)]
        )
