"""Where each node and each flow stands, with the reason in a sentence."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from asyncpg import Record

from hawser.core.base.errors import Problem
from hawser.core.link.backlog_stats import BacklogStats, Direction
from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import Backlog, CaptureStatus, Heartbeat
from hawser.core.link.quotas import rule_alarms
from hawser.core.link.restore_detection import FAULT_REASONS
from hawser.core.operator.alerts import Alert
from hawser.core.operator.loads import Snapshot
from hawser.core.operator.operating import Flow, Node, Status, StatusQuery
from hawser.core.rules.rules import Rule
from hawser.core.snapshots.record import Purpose
from hawser.store.db.database import Session
from hawser.store.downlink import backlogs
from hawser.store.downlink.emission import capture_status
from hawser.store.nodes import identity
from hawser.store.operator import operator_queries
from hawser.store.rules import loads
from hawser.store.rules.assignments import OFFLINE_AFTER, absence

_ALERTS_BESIDE = (
    "drift",
    "dataset_window",
    "delivery_overdue",
    "shore_quota_warning",
    "state_copied",
    "shore_restored",
)
_NO_REPORT = Heartbeat(client_version="", capture=CaptureStatus())


def last_report(row: Record) -> Heartbeat:
    return Heartbeat.model_validate(row["report"]) if row["report"] else _NO_REPORT


def _checkpoint(row: Record, report: Heartbeat) -> int:
    """Only the ship knows which of its changes are still to come, unless all before its barrier have their results."""
    return max(report.checkpoint, 0 if row["short_of_barrier"] else report.barrier_seq)


def _node(row: Record) -> Node:
    report = last_report(row)
    return Node.model_validate(
        {
            **row,
            "rotation_pending": row["rotate"],
            "reason": FAULT_REASONS.get(row["fault"]) or absence(row) or report.capture.reason,
            "checkpoint": _checkpoint(row, report),
            "received": max(report.received, _checkpoint(row, report)),
            "settings_pending": report.config_revision != row["governance"],
            "alerts": [alarm.message for alarm in report.alarms],
            "queue_bytes": report.queue_bytes,
            "free_disk_bytes": report.free_disk_bytes,
            "client_version": report.client_version or None,
            "capture": report.capture,
            "source_position": report.capture.source_position,
            "consumer_offset": report.capture.consumer_offset,
        }
    )


def _backlog(row: Record, on_shore: Backlog | None, kept: int) -> Backlog:
    """The count is of this moment, and the bytes are at the mean of the last sample."""
    sample = Backlog.model_validate(row["backlog"]) if row["direction"] == "up" else on_shore or Backlog()
    pending = row["pending_events"] + kept
    share = pending / sample.pending_events if sample.pending_events else 0
    fresh = {"pending_events": pending, "merged": row["merged"], "expired": row["expired"]}
    fresh |= {name: round(getattr(sample, name) * share) for name in ("pending_bytes", "queue_bytes")}
    fresh |= {name: row[name] for name in ("outside_events", "outside_bytes") if row["direction"] == "down"}
    fresh |= {} if pending else dict.fromkeys(("oldest_business_time", "newest_business_time"))
    return sample.model_copy(update=fresh)


def _outlook(
    direction: Direction,
    node_row: Record,
    report: Heartbeat,
    rules: Mapping[str, Rule],
    backlogs: Mapping[str, Backlog],
) -> BacklogStats:
    up = direction == "up"
    alarms = [alarm for name, rule in rules.items() for alarm in rule_alarms(rule, backlogs[name].queue_bytes, "shore")]
    return BacklogStats(
        direction,
        rules,
        backlogs,
        NodeConfig(settings=node_row["settings"], paused=node_row["paused"]),
        report.throughput_up if up else report.throughput_down,
        node_row["now"],
        node_row["reported_at" if up else "now"],
        offline=not node_row["online"],
        alarms=report.alarms if up else alarms,
        paused_by_quota=report.paused_by_quota,
    )


def _flow(
    row: Record,
    node_row: Record,
    report: Heartbeat,
    shore: CaptureStatus,
    jobs: Sequence[Snapshot],
    outlook: BacklogStats,
) -> Flow:
    up = row["direction"] == "up"
    capture = report.capture if up else shore
    load = next((job for job in jobs if job.purpose == Purpose.LOAD and job.since <= row["id"]), None)
    catch_up = next(
        (job for job in jobs if job.purpose == Purpose.CATCH_UP and job.direction == row["direction"]), None
    )
    refusal = " ".join(str(Problem(**problem)) for problem in row["problems"] or ())
    stopped = capture.reason if capture.state in ("blocked", "failed") else None
    stopped = FAULT_REASONS.get(node_row["fault"]) or stopped
    held = None if up and row["two_way"] else report.parked.get(row["rule"])
    blocker = row["failure"] or row["blocked"] or (refusal if row["state"] == "refused" else None) or held or stopped
    blocker = (catch_up and catch_up.halt) or blocker or (load.summary if load and load.state == "failed" else None)
    figures, paused = outlook.figures(row["rule"], blocked=bool(blocker)), outlook.pause_reason(row["rule"])
    blocker = blocker or outlook.quota_reason(row["rule"])
    reason = blocker or paused or absence(node_row) or capture.reason or report.capture.reason
    state = "initializing" if load or row["state"] == "waiting" else "active"
    state = "blocked" if blocker else "paused" if paused else state
    if load and load.state == "paused" and not blocker:
        state, reason = "paused", f"Its load is paused. To go on: hawser loads resume {load.id}"
    if not reason and row["state"] == "waiting":
        reason = f"Waiting for {row['node']} to check and activate this version."
    reason = reason or outlook.window_reason(row["rule"])
    if not reason and (job := load or catch_up):
        reason = job.summary if load or job.cause else f"Catching up on what was kept back. {job.summary}"
    if not reason and refusal:
        reason = f"Still on version {row['version']}, because the node refused the next: {refusal}"
    return Flow.model_validate(
        {
            **row,
            **dict(figures),
            "state": state,
            "load": load,
            "reason": reason,
            "checkpoint": _checkpoint(node_row, report) if up else row["through"],
            "source_position": capture.source_position,
            "consumer_offset": capture.consumer_offset,
            "latency_p95": None if row["latency_ms"] is None else row["latency_ms"] / 1000,
            "retries": row["retries"] + report.retries,
            "last_error": report.last_error if _ship_failed_last(row, report) else row["last_error"],
        }
    )


async def nodes(session: Session, names: Sequence[str]) -> list[Node]:
    return [_node(row) for row in await operator_queries.node_statuses(session, names, OFFLINE_AFTER)]


async def read_page(session: Session, query: StatusQuery) -> Status:
    names = [query.node] if query.node else await identity.node_ids(session, query.after, query.limit)
    found = await read_status(session, names)
    found.next = names[-1] if not query.node and len(names) == query.limit else None
    rows = await operator_queries.alerts_beside_status(session, names, not query.after, _ALERTS_BESIDE)
    found.alerts = [Alert.model_validate(dict(row)) for row in rows if row.kind != "shore_capture"]
    if query.problems:
        found.nodes = [it for it in found.nodes if not it.revoked and (it.reason or it.alerts or it.capture.notices)]
        found.flows = [
            it for it in found.flows if it.state == "blocked" or it.rejected > it.resent or it.open_conflicts
        ]
    return found


async def read_status(session: Session, names: Sequence[str]) -> Status:
    flows, node = await operator_queries.flow_statuses(session, names), names[0] if len(names) == 1 else None
    rows = {row.id: row for row in await operator_queries.node_statuses(session, names, OFFLINE_AFTER)}
    reports = {identifier: last_report(row) for identifier, row in rows.items()}
    shore = await capture_status(session)
    jobs, kept = defaultdict(list), dict(map(tuple, await operator_queries.count_shores_kept(session)))
    for job in await loads.current(session, node):
        jobs[job.node, job.rule].append(job)
    versions = list({(row.rule, row["version"]) for row in flows})
    definitions = await operator_queries.running_definitions(
        session, [each[0] for each in versions], [each[1] for each in versions]
    )
    rules = {(name, version): Rule.model_validate(definition) for name, version, definition in definitions}
    on_shore = await backlogs.on_shore(session, node)
    ways: defaultdict[tuple[str, Direction], tuple[dict[str, Rule], dict[str, Backlog]]] = defaultdict(lambda: ({}, {}))
    for row in flows:
        place, (own_rules, own_backlogs) = (row.node, row["rule"]), ways[row["node"], row["direction"]]
        keeps = row.direction == "down" and any(job.purpose == Purpose.CATCH_UP for job in jobs[place])
        own_rules[row.rule] = rules[row["rule"], row["version"]]
        own_backlogs[row.rule] = _backlog(row, on_shore.get(place), kept.get(row["rule"], 0) * keeps)
    outlooks = {(each, way): _outlook(way, rows[each], reports[each], *found) for (each, way), found in ways.items()}
    return Status(
        shore=shore,
        nodes=[_node(row) for row in rows.values()],
        flows=[
            _flow(row, rows[each], reports[each], shore, jobs[each, row.rule], outlooks[each, row["direction"]])
            for row in flows
            for each in [row.node]
        ],
    )


def _ship_failed_last(row: Record, report: Heartbeat) -> bool:
    here, there = row["last_error_at"], report.last_error_at
    return here is None or (there is not None and there > here)
