"""Where each node and each flow stands, with the reason in a sentence."""

from datetime import datetime

from asyncpg import Record

from hawser.core.errors import Problem
from hawser.core.operating import Flow, Node, Status
from hawser.core.protocol import CaptureStatus, Report
from hawser.core.units import format_duration
from hawser.store.assignments import OFFLINE_AFTER
from hawser.store.database import Session
from hawser.store.emission import capture_status

_NO_REPORT = Report(client_version="", capture=CaptureStatus())


def last_report(row: Record) -> Report:
    return Report.model_validate(row["report"]) if row["report"] else _NO_REPORT


def absence(row: Record) -> str | None:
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
    report = last_report(row)
    return Node.model_validate(
        {
            **row,
            "rotation_pending": row["rotate"],
            "reason": absence(row) or report.capture.reason,
            "client_version": report.client_version or None,
            "capture": report.capture,
            "source_position": report.capture.source_position,
            "consumer_offset": report.capture.consumer_offset,
        }
    )


def _flow(row: Record, node_row: Record, report: Report, shore: CaptureStatus) -> Flow:
    up = row["direction"] == "up"
    capture = report.capture if up else shore
    refusal = " ".join(str(Problem(**problem)) for problem in row["problems"] or ())
    stopped = capture.reason if capture.state in ("blocked", "failed") else None
    held = None if up and row["two_way"] else report.held.get(row["rule"])
    blocker = row["failure"] or row["blocked"] or (refusal if row["state"] == "refused" else None) or held or stopped
    reason = blocker or absence(node_row) or capture.reason or report.capture.reason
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
            "as_of": node_row["reported_at" if up else "now"],
            "checkpoint": node_row["checkpoint"] if up else row["through"],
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
    reports = {identifier: last_report(row) for identifier, row in rows.items()}
    shore = await capture_status(session)
    return Status(
        shore=shore,
        nodes=[_node(row) for row in rows.values()],
        flows=[_flow(row, rows[row["node"]], reports[row["node"]], shore) for row in flows],
    )
