"""Where each node and each flow stands, with the reason in a sentence."""

from collections import defaultdict
from collections.abc import Sequence

from asyncpg import Record

from hawser.core.errors import Problem
from hawser.core.loads import Snapshot
from hawser.core.operating import Flow, Node, Status
from hawser.core.protocol import CaptureStatus, Report
from hawser.core.snapshot import Purpose
from hawser.store import loads
from hawser.store.assignments import OFFLINE_AFTER, absence
from hawser.store.database import Session
from hawser.store.emission import capture_status

_NO_REPORT = Report(client_version="", capture=CaptureStatus())


def last_report(row: Record) -> Report:
    return Report.model_validate(row["report"]) if row["report"] else _NO_REPORT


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


def _flow(
    row: Record, node_row: Record, report: Report, shore: CaptureStatus, jobs: Sequence[Snapshot], kept: int
) -> Flow:
    up = row["direction"] == "up"
    capture = report.capture if up else shore
    load = next((job for job in jobs if job.purpose == Purpose.LOAD and job.since <= row["id"]), None)
    catch_up = next(
        (job for job in jobs if job.purpose == Purpose.CATCH_UP and job.direction == row["direction"]), None
    )
    pending = row["pending_events"] + (kept if catch_up and not up else 0)
    refusal = " ".join(str(Problem(**problem)) for problem in row["problems"] or ())
    stopped = capture.reason if capture.state in ("blocked", "failed") else None
    held = None if up and row["two_way"] else report.held.get(row["rule"])
    blocker = row["failure"] or row["blocked"] or (refusal if row["state"] == "refused" else None) or held or stopped
    blocker = (catch_up and catch_up.halt) or blocker or (load.summary if load and load.state == "failed" else None)
    reason = blocker or absence(node_row) or capture.reason or report.capture.reason
    state = "blocked" if blocker else "initializing" if load or row["state"] == "waiting" else "active"
    if load and load.state == "paused" and not blocker:
        state, reason = "paused", f"Its load is paused. To go on: hawser loads resume {load.id}"
    if not reason and row["state"] == "waiting":
        reason = f"Waiting for {row['node']} to check and activate this version."
    if not reason and (job := load or catch_up):
        reason = job.summary if load else f"Catching up on what was kept back. {job.summary}"
    if not reason and refusal:
        reason = f"Still on version {row['version']}, because the node refused the next: {refusal}"
    return Flow.model_validate(
        {
            **row,
            "state": state,
            "load": load,
            "pending_events": pending,
            "reason": reason,
            "pending_bytes": round(pending * row["change_bytes"]),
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
    jobs, kept = defaultdict(list), dict(map(tuple, await session.all("count_shores_kept")))
    for job in await loads.current(session, node):
        jobs[job.node, job.rule].append(job)
    return Status(
        shore=shore,
        nodes=[_node(row) for row in rows.values()],
        flows=[
            _flow(
                row,
                rows[row["node"]],
                reports[row["node"]],
                shore,
                jobs[row["node"], row["rule"]],
                kept.get(row["rule"], 0),
            )
            for row in flows
        ],
    )
