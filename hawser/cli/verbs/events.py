"""hawser events"""

import sys

import click

from hawser.cli.client import Api
from hawser.cli.output import SHOWN, limit_option, print_table, say
from hawser.cli.progress import follow, patience_option, standing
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
    limit = limit or (None if as_json else SHOWN)
    found: list[Event] = []
    page = None
    while True:
        size = min(MAX_PAGE, limit - len(found)) if limit else MAX_PAGE
        answer = api.call("GET", "/events", EventPage, query={**filters, "id": identifier, "limit": size, "page": page})
        found += answer.events
        if not (page := answer.next_page) or (limit and len(found) >= limit):
            break
    found.reverse()
    if as_json:
        print_json(found)
    elif not found:
        say("No change with a result matches. `hawser status` shows what is still pending.")
    else:
        print_table(
            ("ID", "RULE", "VERSION", "OPERATION", "KEY", "RESULT", "COMMITTED"),
            [(e.id, e.rule, e.rule_version, e.operation, e.key, e.result, e.committed_at) for e in found],
            [_note(event) for event in found],
        )
        if page:
            say(f"These are the newest {limit}. --limit shows more.", err=True)


@events.command()
@click.argument("identifier", metavar="[ID]", required=False)
@click.option("--rule")
@click.option("--node")
@click.option("--key")
@click.option("--id", "named", help="The same as ID.")
@patience_option
@json_option
def resend(
    identifier: str | None, named: str | None, timeout: float | None, as_json: bool, **filters: str | None
) -> None:
    """Send the current rows of rejected changes, once their cause is cured. Exits with 1 unless they all arrive."""
    api, wish = Api(), Resending.model_construct(None, id=identifier or named, **filters)
    found = follow(api, "Resending", api.call("POST", "/events/resend", list[Snapshot], wish), timeout)
    if as_json:
        print_json(found)
    else:
        say("\n".join(map(standing, found)) or "No rejected change matches that has not been resent.")
    sys.exit(1 if any(each.unmended or each.state != "done" for each in found) else 0)


def _note(event: Event) -> str:
    return "\n".join(
        filter(None, (event.reason, f"See: hawser conflicts show {event.conflict}" if event.conflict else None))
    )
