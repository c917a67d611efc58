"""`hawser status`: shows the state of each node and each flow.

It reads the API's response as plain JSON, because importing the models would double the time that it takes to start.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from hawser.cli.connection import Connection
from hawser.cli.output import echo, print_table
from hawser.core.base.units import format_size, plural
from hawser.core.operator.status_text import describe_alert, describe_backlog
from hawser.terminal import json_option, print_json

if TYPE_CHECKING:
    from hawser.core.operator.operating import Flow, Node, Status

_LISTS = ("nodes", "flows", "alerts")


@click.command()
@click.option("--node", help="Only this node.")
@click.option("--problems", is_flag=True, help="Only what needs attention. Exits with 1 if there is any.")
@json_option
def status(node: str | None, problems: bool, as_json: bool) -> None:
    response = _fetch(node, problems)
    current = _as_status(response)
    has_problems = bool(current.nodes or current.flows or current.alerts or _shore_note(current))
    if as_json:
        print_json(response)
    elif problems and not has_problems:
        echo("No problems.")
    else:
        _print_status(current, problems)
    if problems and has_problems:
        sys.exit(1)


def _fetch(node: str | None, problems: bool) -> dict[str, Any]:
    """Fetches every page of the status, and returns them joined into one."""
    api = Connection()
    query = {"node": node, "problems": problems}
    response = api.request("GET", "/status", _read_page, query=query)
    while response["next"]:
        page = api.request("GET", "/status", _read_page, query=query | {"after": response["next"]})
        for name in _LISTS:
            response[name] += page[name]
        response["next"] = page["next"]
    return response


def _read_page(content: bytes) -> dict[str, Any]:
    page = json.loads(content)
    if not isinstance(page, dict) or not page.keys() >= {"shore", "next", *_LISTS}:
        raise ValueError("not a status")
    return page


def _as_status(response: dict[str, Any]) -> Status:
    """Wraps the JSON in objects with the fields of `Status`, but no methods.

    Only the times that are shown are parsed.
    """
    current: Status = json.loads(json.dumps(response), object_hook=lambda fields: SimpleNamespace(**fields))
    for node in current.nodes:
        node.last_seen = node.last_seen and _parse_time(node.last_seen)
    for flow in current.flows:
        flow.as_of = flow.as_of and _parse_time(flow.as_of)
        flow.last_applied_at = flow.last_applied_at and _parse_time(flow.last_applied_at)
        flow.eta = flow.eta and (_parse_time(flow.eta[0]), _parse_time(flow.eta[1]))
    return current


def _parse_time(text: object) -> datetime:
    return datetime.fromisoformat(str(text))


def _shore_note(current: Status) -> str:
    return "\n".join(filter(None, (current.shore.reason, *current.shore.notices)))


def _node_note(node: Node) -> str:
    return "\n".join(filter(None, (node.reason, *node.alerts, *node.capture.notices)))


def _flow_note(flow: Flow) -> str:
    lines = [flow.reason]
    if flow.load and flow.start_position:
        lines.append(f"Its changes start at {flow.start_position}.")
    lines += describe_backlog(flow, datetime.now(UTC))
    if flow.rejected > flow.resent:
        result = "REJECTED" if flow.direction == "up" else "COMMAND_REJECTED"
        lines.append(
            f"{plural(flow.rejected - flow.resent, 'change')} rejected, the last because {flow.last_rejection}.\n"
            f"See: hawser events list --rule {flow.rule} --result {result}"
        )
    if flow.open_conflicts:
        lines.append(
            f"{plural(flow.open_conflicts, 'open conflict')}. "
            f"See: hawser conflicts list --rule {flow.rule} --node {flow.node}"
        )
    return "\n".join(filter(None, lines))


def _print_status(current: Status, problems: bool) -> None:
    if note := _shore_note(current):
        echo(f"On the shore: {note}\n")
    if current.alerts:
        echo("".join(f"{describe_alert(alert)}\n" for alert in current.alerts))
    if current.nodes:
        _print_nodes(current.nodes)
        echo("")
    if current.flows:
        _print_flows(current.flows)
    elif not problems:
        no_rules = "No rules yet: hawser rules apply FILE --publish --wait"
        echo(no_rules if current.nodes else "No nodes yet: hawser nodes add")


def _print_nodes(nodes: Sequence[Node]) -> None:
    print_table(
        ("NODE", "LINK", "LAST SEEN", "CAPTURE", "BASELINE", "SOURCE POSITION", "CONSUMER OFFSET", "CHECKPOINT"),
        [
            (
                node.id,
                "online" if node.online else "offline",
                node.last_seen,
                node.capture.state,
                node.capture.baseline,
                node.source_position,
                node.consumer_offset,
                node.checkpoint,
            )
            for node in nodes
        ],
        map(_node_note, nodes),
    )


def _print_flows(flows: Sequence[Flow]) -> None:
    print_table(
        ("NODE", "RULE", "WAY", "PRIORITY", "VERSION", "STATE", "PENDING", "APPLIED", "LAST APPLIED", "P95", "RETRIES"),
        [
            (
                flow.node,
                flow.rule,
                flow.direction,
                flow.priority,
                flow.version,
                flow.state,
                flow.pending_events and f"{flow.pending_events:,} ({format_size(flow.pending_bytes)})",
                flow.applied,
                flow.last_applied_at,
                None if flow.latency_p95 is None else f"{flow.latency_p95:.1f} s",
                flow.retries,
            )
            for flow in flows
        ],
        map(_flow_note, flows),
    )
