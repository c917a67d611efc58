"""`hawser events`: lists changes and commands with their results, and resends rejected ones."""

import sys

import click

from hawser.cli.client import Api
from hawser.cli.output import echo, limit_option, print_result, print_table, row_limit
from hawser.cli.progress import describe_snapshot, follow_snapshots, progress_timeout_option
from hawser.core.base.fields import MAX_PAGE
from hawser.core.operator.loads import Resending, Snapshot
from hawser.core.operator.operating import Event, EventPage
from hawser.terminal import json_option, print_json


@click.group()
def events() -> None:
    pass


@events.command("list")
@click.option("--rule")
@click.option("--node")
@click.option("--key", help="Such as 42, ship-1,42 or 0xA1B2.")
@click.option("--id", "identifier", help="Such as ship-1/1/42, shore/1/7, or shore/1/7@ship-1 for its command.")
@click.option("--result", help="Such as APPLIED, REJECTED, FORWARDED or COMMAND_CONFLICT_REPORTED.")
@limit_option
@json_option
def list_events(identifier: str | None, limit: int | None, as_json: bool, **filters: str | None) -> None:
    """List changes and commands that have their result, oldest first."""
    api = Api()
    limit = row_limit(limit, as_json)
    listed: list[Event] = []
    page = None
    while True:
        size = min(MAX_PAGE, limit - len(listed)) if limit else MAX_PAGE
        response = api.call(
            "GET", "/events", EventPage, query={**filters, "id": identifier, "limit": size, "page": page}
        )
        listed += response.events
        page = response.next_page
        if not page or (limit and len(listed) >= limit):
            break
    listed.reverse()
    if as_json:
        print_json(listed)
    elif not listed:
        echo("No change with a result matches. `hawser status` shows what is still pending.")
    else:
        print_table(
            ("ID", "RULE", "VERSION", "OPERATION", "KEY", "RESULT", "COMMITTED"),
            [(e.id, e.rule, e.rule_version, e.operation, e.key, e.result, e.committed_at) for e in listed],
            [_note(event) for event in listed],
        )
        if page:
            echo(f"These are the newest {limit}. --limit shows more.", err=True)


@events.command()
@click.argument("identifier", metavar="[ID]", required=False)
@click.option("--rule")
@click.option("--node")
@click.option("--key")
@click.option("--id", "id_option", help="The same as ID.")
@progress_timeout_option
@json_option
def resend(
    identifier: str | None, id_option: str | None, timeout: float | None, as_json: bool, **filters: str | None
) -> None:
    """Send the current rows of rejected changes, once the cause is fixed. Exits with 1 unless they all arrive."""
    api = Api()
    request = Resending.model_construct(None, id=identifier or id_option, **filters)
    started = api.call("POST", "/events/resend", list[Snapshot], request)
    snapshots = follow_snapshots(api, "Resending", started, timeout)
    text = "\n".join(map(describe_snapshot, snapshots)) or "No rejected change matches that has not been resent."
    print_result(snapshots, as_json, text)
    sys.exit(1 if any(snapshot.unmended or snapshot.state != "done" for snapshot in snapshots) else 0)


def _note(event: Event) -> str:
    advice = f"See: hawser conflicts show {event.conflict}" if event.conflict else None
    return "\n".join(filter(None, (event.reason, advice)))
