"""hawser status"""

import sys
from datetime import UTC, datetime

import click

from cli.client import Api
from cli.output import print_table, say
from hawser.core.operating import Flow, Node, Status
from hawser.core.outlook import describe
from hawser.core.units import counted, format_size
from hawser.terminal import json_option, print_json


@click.command()
@click.option("--node", help="Only this node.")
@click.option("--problems", is_flag=True, help="Only what needs attention. Exits with 1 if there is any.")
@json_option
def status(node: str | None, problems: bool, as_json: bool) -> None:
    """Show each node and each flow."""
    api, query = Api(), {"node": node, "problems": problems}
    found = api.call("GET", "/status", Status, query=query)
    while found.next:
        page = api.call("GET", "/status", Status, query=query | {"after": found.next})
        found.nodes += page.nodes
        found.flows += page.flows
        found.alerts += page.alerts
        found.next = page.next
    troubled = bool(found.nodes or found.flows or found.alerts or _shore_note(found))
    if as_json:
        print_json(found)
    elif problems and not troubled:
        say("No problems.")
    else:
        _print_status(found, problems)
    if problems and troubled:
        sys.exit(1)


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
        say("".join(f"{alert}\n" for alert in found.alerts))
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
