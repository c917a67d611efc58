"""hawser audit"""

import csv
import re
import sys
from collections.abc import Iterator
from io import TextIOWrapper
from typing import BinaryIO

import click

from hawser.cli.client import Api
from hawser.cli.output import SHOWN, limit_option, print_table, say
from hawser.core.operator.audit import AuditEntry, Head, check_chain
from hawser.terminal import json_option, print_json


@click.group()
def audit() -> None:
    pass


@audit.command("list")
@click.option("--rule")
@click.option("--node")
@click.option("--actor")
@click.option("--action", help="Or its start, such as rule or conflict.decide.")
@limit_option
@json_option
def list_audit(limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List entries, oldest first."""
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


def _entries() -> Iterator[AuditEntry]:
    return Api().every("/audit", list[AuditEntry], lambda entry: entry.id, {"after": 0})


def _head(_context: click.Context, _option: click.Parameter, text: str | None) -> Head | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,18}):([0-9a-f]{64})", text.strip().lower())):
        raise click.BadParameter("write it as `hawser audit export` printed it: an entry's id, a colon, and its hash")
    return Head(int(match[1]), match[2])


@audit.command()
@click.option("--head", metavar="ID:HASH", callback=_head, help="From an earlier export. It shows a cut tail too.")
@json_option
def verify(head: Head | None, as_json: bool) -> None:
    """Check the hash chain here, entry by entry. Exits with 1 if one was edited or removed."""
    found = check_chain(_entries(), head)
    if as_json:
        print_json({"intact": not found.faults, **dict(found)})
    else:
        say("\n".join(found.faults) or f"All {found.entries:,} entries are intact. The head is {found.head}")
    sys.exit(1 if found.faults else 0)


def _as_text(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r\n']|\s*[=+\-@＝＋－＠]", cell) else cell


@audit.command()
@click.option("--format", "form", type=click.Choice(["jsonl", "csv"], case_sensitive=False), default="jsonl")
@click.option("--output", type=click.File("wb"), default="-", help="Default: standard output.")
def export(form: str, output: BinaryIO) -> None:
    """Write the whole trail, oldest first. Keep the head that it names, for `verify --head`."""
    head = Head()
    # Without its byte order mark, Excel takes a CSV file for the local code page.
    text = TextIOWrapper(output, "utf-8-sig" if form == "csv" else "utf-8", newline="")
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    if form == "csv":
        writer.writerow(AuditEntry.model_fields)
    for entry in _entries():
        if form == "csv":
            writer.writerow(map(_as_text, entry.model_dump(mode="json").values()))
        else:
            text.write(f"{entry.model_dump_json()}\n")
        head = Head(entry.id, entry.hash)
    text.detach().flush()
    say(f"The head is {head}", err=True)
