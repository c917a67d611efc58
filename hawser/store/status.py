"""Where each node and each flow stands, with the reason in a sentence."""

from collections.abc import Mapping
from datetime import datetime

from asyncpg import Record

from hawser.core.errors import Problem
from hawser.core.operating import Flow, Node, Status
from hawser.core.protocol import CaptureStatus, Report
from hawser.core.units import counted, format_duration
from hawser.store.assignments import OFFLINE_AFTER
from hawser.store.database import Channel, Session

_NO_REPORT = Report(client_version="", capture=CaptureStatus())


def _report(row: Record) -> Report:
    return Report.model_validate(row["report"]) if row["report"] else _NO_REPORT


def _absence(row: Record) -> str | None:
    now: datetime = row["now"]
    if not row["enrolled"]:
        return "Revoked." if row["revoked"] else "Not enrolled yet."
    if row["last_seen"] is None:
        return "Enrolled, but its client has not called yet."
    return (
        None
        if row["online"]
        else f"Offline: last seen {format_duration((now - row['last_seen']).total_seconds())} ago."
    )


def _node(row: Record) -> Node:
    report = _report(row)
    return Node.model_validate(
        {
            **row,
            "rotation_pending": row["rotate"],
            "reason": _absence(row) or report.capture.reason,
            "client_version": report.client_version or None,
            "capture": report.capture,
            "source_position": report.capture.source_position,
            "consumer_offset": report.capture.consumer_offset,
        }
    )


def _flow(row: Record, node_row: Record, report: Report) -> Flow:
    capture = report.capture
    refusal = " ".join(str(Problem(**problem)) for problem in row["problems"] or ())
    stopped = capture.reason if capture.state in ("blocked", "failed") else None
    blocker = row["failure"] or row["blocked"] or (refusal if row["state"] == "refused" else None) or stopped
    reason = blocker or _absence(node_row) or capture.reason
    if not reason and row["state"] == "waiting":
        reason = f"Waiting for {row['node']} to check and activate this version."
    if not reason and refusal:
        reason = f"Still on version {row['version']}, because the node refused the next: {refusal}"
    return Flow.model_validate(
        {
            **row,
            "state": "blocked" if blocker else "initializing" if row["state"] == "waiting" else "active",
            "reason": reason,
            "pending_bytes": round(row["pending_events"] * row["change_bytes"]),
            "as_of": node_row["reported_at"],
            "checkpoint": node_row["checkpoint"],
            "source_position": capture.source_position,
            "consumer_offset": capture.consumer_offset,
            "latency_p95": None if row["latency_ms"] is None else row["latency_ms"] / 1000,
            "retries": row["retries"] + report.retries,
            "last_error": row["last_error"] or report.last_error,
        }
    )


async def nodes(session: Session, node: str | None = None) -> list[Node]:
    return [_node(row) for row in await session.all("node_statuses", node, OFFLINE_AFTER)]


async def read_status(session: Session, node: str | None) -> Status:
    flows = await session.all("flow_statuses", node)
    rows = {row["id"]: row for row in await session.all("node_statuses", node, OFFLINE_AFTER)}
    reports = {identifier: _report(row) for identifier, row in rows.items()}
    return Status(
        nodes=[_node(row) for row in rows.values()],
        flows=[_flow(row, rows[row["node"]], reports[row["node"]]) for row in flows],
    )


async def raise_barriers(session: Session, node: str | None) -> dict[str, int]:
    """Asks each node that has ever had a rule to write a marker behind all that it has committed."""
    barriers = {row["id"]: row["barrier"] for row in await session.all("raise_barriers", node)}
    await session.notify(Channel.NEWS, *barriers)
    return barriers


async def outstanding(session: Session, barriers: Mapping[str, int], explain: bool) -> dict[str, str]:
    """The nodes whose changes before their barrier do not all have a result, and what each waits for."""
    found = {}
    for row in await session.all("node_statuses", None, OFFLINE_AFTER):
        node, report = row["id"], _report(row)
        if report.barrier < barriers.get(node, 0):
            why = _absence(row) or report.capture.reason or "Its link or its capture is slow or down."
            found[node] = f"has not yet reported what it committed. {why}"
        elif node in barriers and row["checkpoint"] < report.barrier_seq:
            unsent = counted(max(0, report.barrier_seq - row["received"]), "change")
            found[node] = f"has results up to change {row['checkpoint']:,} of {report.barrier_seq:,}; {unsent} to send."
    for flow in (await read_status(session, None)).flows if found and explain else ():
        if flow.node in found and flow.pending_events:
            why = f" {flow.reason}" if flow.state == "blocked" else ""
            found[flow.node] += f'\n  Rule "{flow.rule}": {counted(flow.pending_events, "change")} pending.{why}'
    return found
