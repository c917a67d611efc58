"""`hawser audit`: lists, verifies and exports the audit trail."""

import csv
import re
import sys
from collections.abc import Iterator
from io import TextIOWrapper
from typing import BinaryIO

import click

from hawser.cli.client import Api
from hawser.cli.output import echo, limit_option, print_table, row_limit
from hawser.core.operator.audit import AuditEntry, ChainHead, check_chain
from hawser.terminal import json_option, print_json


@click.group()
def audit() -> None:
    pass


@audit.command("list")
@click.option("--rule")
@click.option("--node")
@click.option("--actor")
@click.option("--action", help="An action or its prefix, such as rule or conflict.decide.")
@limit_option
@json_option
def list_audit(limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List entries, oldest first."""
    entries = Api().list_newest("/audit", list[AuditEntry], row_limit(limit, as_json), filters)
    if as_json:
        print_json(entries)
    elif not entries:
        echo("No entry matches.")
    else:
        print_table(
            ("AT (UTC)", "ACTOR", "ACTION", "SUBJECT", "RULE", "NODE"),
            [(f"{e.at:%Y-%m-%d %H:%M:%S}", e.actor, e.action, e.subject, e.rule, e.node) for e in entries],
            [entry.detail for entry in entries],
        )


def _all_entries() -> Iterator[AuditEntry]:
    return Api().iter_all("/audit", list[AuditEntry], lambda entry: entry.id, {"after": 0})


def _parse_head(_context: click.Context, _option: click.Parameter, text: str | None) -> ChainHead | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,18}):([0-9a-f]{64})", text.strip().lower())):
        raise click.BadParameter("write it as `hawser audit export` printed it: an entry's id, a colon, and its hash")
    return ChainHead(int(match[1]), match[2])


@audit.command()
@click.option(
    "--head",
    metavar="ID:HASH",
    callback=_parse_head,
    help="The head that an earlier export printed. With it, entries removed from the end are noticed too.",
)
@json_option
def verify(head: ChainHead | None, as_json: bool) -> None:
    """Check the hash chain here, entry by entry. Exits with 1 if one was edited or removed."""
    check = check_chain(_all_entries(), head)
    if as_json:
        print_json({"intact": not check.faults, **dict(check)})
    else:
        echo("\n".join(check.faults) or f"All {check.entries:,} entries are intact. The head is {check.head}")
    sys.exit(1 if check.faults else 0)


def _escape_formula(cell: object) -> object:
    """Prefixes an apostrophe to a cell that starts like a formula, which a spreadsheet would run."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r\n']|\s*[=+\-@＝＋－＠]", cell) else cell


@audit.command()
@click.option("--format", "file_format", type=click.Choice(["jsonl", "csv"], case_sensitive=False), default="jsonl")
@click.option("--output", type=click.File("wb"), default="-", help="Default: standard output.")
def export(file_format: str, output: BinaryIO) -> None:
    """Write the whole audit trail, oldest first. Keep the head that this prints, for `verify --head`."""
    head = ChainHead()
    # Without its byte order mark, Excel reads a CSV file in the local code page.
    text = TextIOWrapper(output, "utf-8-sig" if file_format == "csv" else "utf-8", newline="")
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    if file_format == "csv":
        writer.writerow(AuditEntry.model_fields)
    for entry in _all_entries():
        if file_format == "csv":
            writer.writerow(map(_escape_formula, entry.model_dump(mode="json").values()))
        else:
            text.write(f"{entry.model_dump_json()}\n")
        head = ChainHead(entry.id, entry.hash)
    text.detach().flush()
    echo(f"The head is {head}", err=True)
