"""hawser status

It reads the API's answer as plain JSON, because importing the models would double the time that it takes to start.
"""

from __future__ import annotations

import json
import sys
from datetime import UTC, datetime
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import click

from hawser.cli.connection import Connection
from hawser.cli.output import print_table, say
from hawser.core.base.units import counted, format_size
from hawser.core.operator.status_text import describe, describe_alert
from hawser.terminal import json_option, print_json

if TYPE_CHECKING:
    from hawser.core.operator.operating import Flow, Node, Status

_LISTS = ("nodes", "flows", "alerts")


@click.command()
@click.option("--node", help="Only this node.")
@click.option("--problems", is_flag=True, help="Only what needs attention. Exits with 1 if there is any.")
@json_option
def status(node: str | None, problems: bool, as_json: bool) -> None:
    answer = _fetch(node, problems)
    found = _with_attributes(answer)
    troubled = bool(found.nodes or found.flows or found.alerts or _shore_note(found))
    if as_json:
        print_json(answer)
    elif problems and not troubled:
        say("No problems.")
    else:
        _print_status(found, problems)
    if problems and troubled:
        sys.exit(1)


def _fetch(node: str | None, problems: bool) -> dict[str, Any]:
    """Gives all the pages as one."""
    api, query = Connection(), {"node": node, "problems": problems}
    answer = api.request("GET", "/status", _read_page, query=query)
    while answer["next"]:
        page = api.request("GET", "/status", _read_page, query=query | {"after": answer["next"]})
        for name in _LISTS:
            answer[name] += page[name]
        answer["next"] = page["next"]
    return answer


def _read_page(content: bytes) -> dict[str, Any]:
    page = json.loads(content)
    if not isinstance(page, dict) or not page.keys() >= {"shore", "next", *_LISTS}:
        raise ValueError("not a status")
    return page


def _with_attributes(answer: dict[str, Any]) -> Status:
    """Gives objects with the fields of `Status`, and none of its methods. Only the times that are shown are parsed."""
    found: Status = json.loads(json.dumps(answer), object_hook=lambda fields: SimpleNamespace(**fields))
    for node in found.nodes:
        node.last_seen = node.last_seen and _time(node.last_seen)
    for flow in found.flows:
        flow.as_of = flow.as_of and _time(flow.as_of)
        flow.last_applied_at = flow.last_applied_at and _time(flow.last_applied_at)
        flow.eta = flow.eta and (_time(flow.eta[0]), _time(flow.eta[1]))
    return found


def _time(text: object) -> datetime:
    return datetime.fromisoformat(str(text))


def _shore_note(found: Status) -> str:
    return "\n".join(filter(None, (found.shore.reason, *found.shore.notices)))


def _node_note(node: Node) -> str:
    return "\n".join(filter(None, (node.reason, *node.alerts, *node.capture.notices)))


def _flow_note(flow: Flow) -> str:
    rejections = flow.rejected > flow.resent and (
        f"{counted(flow.rejected - flow.resent, 'change')} rejected, the last because {flow.last_rejection}.\n"
        f"See: hawser events list --rule {flow.rule} --result {'' if flow.direction == 'up' else 'COMMAND_'}REJECTED"
    )
    conflicts = flow.open_conflicts and (
        f"{counted(flow.open_conflicts, 'open conflict')}. "
        f"See: hawser conflicts list --rule {flow.rule} --node {flow.node}"
    )
    start = f"Its changes start at {flow.start_position}." if flow.load and flow.start_position else None
    return "\n".join(
        filter(None, (flow.reason, start, *describe(flow, datetime.now(UTC)), rejections or None, conflicts or None))
    )


def _print_status(found: Status, problems: bool) -> None:
    if note := _shore_note(found):
        say(f"On the shore: {note}\n")
    if found.alerts:
        say("".join(f"{describe_alert(alert)}\n" for alert in found.alerts))
    if found.nodes:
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
                for node in found.nodes
            ],
            map(_node_note, found.nodes),
        )
        say("")
    if found.flows:
        print_table(
            (
                "NODE",
                "RULE",
                "WAY",
                "PRIORITY",
                "VERSION",
                "STATE",
                "PENDING",
                "APPLIED",
                "LAST APPLIED",
                "P95",
                "RETRIES",
            ),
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
                for flow in found.flows
            ],
            map(_flow_note, found.flows),
        )
    elif not problems:
        say(
            "No rules yet: hawser rules apply FILE --publish --wait"
            if found.nodes
            else "No nodes yet: hawser nodes add"
        )
