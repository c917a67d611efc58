"""hawser where"""

import click

from hawser.cli.client import Api
from hawser.cli.output import print_table, say
from hawser.core.base.units import counted
from hawser.core.operator.overview import Whereabouts
from hawser.terminal import json_option, print_json


@click.command()
@click.argument("rule")
@click.argument("key")
@click.option("--node")
@json_option
def where(as_json: bool, **query: str | None) -> None:
    """The newest come first. A KEY is like 42 or ship-1,42."""
    api = Api()
    found = api.call("GET", "/whereabouts", Whereabouts, query=query)
    while found.next_page:
        older = api.call("GET", "/whereabouts", Whereabouts, query=query | {"page": found.next_page})
        found.events, found.next_page = [*found.events, *older.events], older.next_page
    if as_json:
        print_json(found)
        return
    for flow in found.unseen:
        backlog = f"{counted(flow.pending_events, 'change')} pending when it last reported"
        say(f"{flow.node} may hold a change to it, to be sent: {backlog}. {flow.reason or ''}".strip())
    if found.more_unseen:
        say(f"So may {counted(found.more_unseen, 'more node')}. Name one with --node.")
    for conflict in found.conflicts:
        say(f"Conflict {conflict.id} on {conflict.node} is {conflict.state}. {conflict.summary}")
    if found.events:
        print_table(
            ("ID", "WAY", "OPERATION", "WHERE", "COMMITTED"),
            [(e.id, e.direction, e.operation, e.label.replace("_", " "), e.committed_at) for e in found.events],
            [event.reason for event in found.events],
        )
    else:
        say("The shore has seen no change to this key. An initial load and a row outside the filter leave none.")
