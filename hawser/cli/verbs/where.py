"""`hawser where`: shows the changes, commands and conflicts of one row."""

import click

from hawser.cli.client import Api
from hawser.cli.output import echo, print_table
from hawser.core.base.units import plural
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
    history = api.call("GET", "/whereabouts", Whereabouts, query=query)
    while history.next_page:
        older = api.call("GET", "/whereabouts", Whereabouts, query=query | {"page": history.next_page})
        history.events = [*history.events, *older.events]
        history.next_page = older.next_page
    if as_json:
        print_json(history)
        return
    for flow in history.unseen:
        backlog = f"{plural(flow.pending_events, 'change')} pending when it last reported"
        echo(f"{flow.node} may hold a change to it, to be sent: {backlog}. {flow.reason or ''}".strip())
    if history.more_unseen:
        echo(f"So may {plural(history.more_unseen, 'more node')}. Name one with --node.")
    for conflict in history.conflicts:
        echo(f"Conflict {conflict.id} on {conflict.node} is {conflict.state}. {conflict.summary}")
    if history.events:
        print_table(
            ("ID", "WAY", "OPERATION", "WHERE", "COMMITTED"),
            [(e.id, e.direction, e.operation, e.label.replace("_", " "), e.committed_at) for e in history.events],
            [event.reason for event in history.events],
        )
    else:
        echo("The shore has seen no change to this key. An initial load and a row outside the filter leave none.")
