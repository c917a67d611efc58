"""The ship's own view of its sync. It needs no link, and no running client."""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime

from pydantic import BaseModel

from hawser import __version__
from hawser.core.base.units import counted, format_duration, format_size
from hawser.core.capture.cursor import Cursor
from hawser.core.link.backlog_stats import BacklogStats, Direction, Figures
from hawser.core.link.eta import Pace
from hawser.core.link.node_config import NodeConfig, NodeSettings
from hawser.core.link.protocol import Alarm, Backlog, CaptureStatus
from hawser.core.operator.status_text import describe
from hawser.core.rows.changes import change_id
from ship_agent.link import gauges
from ship_agent.storage import inbox, outbox, plans, queries
from ship_agent.storage.records import ActiveRules, Credentials, Health, Progress, Readings, ShoreBacklogs, Snapshots
from ship_agent.storage.state import ShipState

AFTER_GAP = (
    "The capture has gone on after a gap in MySQL's binlog. What was written in the gap is not counted as pending: "
    "the shore finds it by comparing the rows, once the link allows."
)


class RuleStatus(Figures):
    rule: str
    version: int
    direction: str
    state: str
    reason: str | None


class RejectedChange(BaseModel):
    id: str
    rule: str
    reason: str


class ShipStatus(BaseModel):
    node: str
    epoch: int
    client_version: str
    running: bool
    as_of: datetime | None
    last_contact: datetime | None
    link_error: str | None
    retries: int
    capture: CaptureStatus
    captured: int
    received: int
    checkpoint: int
    pending_events: int
    pending_bytes: int
    pending_commands: int
    rejected: int
    latest_rejections: list[RejectedChange]
    settings: NodeSettings
    paused: bool
    queue_bytes: int
    free_disk_bytes: int | None
    alerts: list[Alarm]
    flows: list[RuleStatus]


def _backlogs_down(state: ShipState) -> dict[str, Backlog]:
    """What the shore last said that it holds, and what the mailbox does."""
    found = state.get(ShoreBacklogs).backlogs
    for rule, count, size_bytes in queries.inbox_backlogs(state):
        backlog = found.setdefault(rule, Backlog())
        backlog.pending_events += count
        backlog.pending_bytes += size_bytes
    for rule, flow in outbox.flows(state).items():
        backlog = found.setdefault(rule, Backlog())
        backlog.merged, backlog.expired = flow.merged, flow.expired
    return found


def _flows(state: ShipState, running: bool, now: datetime) -> Iterator[RuleStatus]:
    active, health, readings = state.get(ActiveRules), state.get(Health), state.get(Readings)
    held, loading, unheard = inbox.parked_rules(state), state.get(Snapshots).loading, outbox.unheard_gaps(state)
    rules = {name: plan.rule for name, plan in plans.current(state).items()}
    ways: dict[Direction, tuple[dict[str, Backlog], Pace, datetime | None]] = {
        "up": (gauges.backlogs(state), readings.pace_up, now),
        "down": (_backlogs_down(state), readings.pace_down, state.get(ShoreBacklogs).as_of or health.last_contact),
    }
    for direction, (backlogs, pace, as_of) in ways.items():
        # Even the answers to commands leave through the capture.
        stopped = health.capture.reason if health.capture.state in ("blocked", "failed", "stalled") else None
        offline = not running or bool(health.link_error)
        outlook = BacklogStats(
            direction,
            rules,
            backlogs,
            state.get(NodeConfig),
            pace,
            now,
            as_of,
            offline,
            readings.alarms,
            readings.giving_way,
        )
        for identifier in (*active.rules, *active.refused):
            assignment = state.assignment(identifier)
            name = assignment.rule.name
            if assignment.rule.direction not in (direction, "both"):
                continue
            refusal = " ".join(map(str, active.refused.get(identifier, ())))
            blocker = refusal or active.blocked.get(identifier) or held.get(name)
            figures = (replace(outlook, backlogs={}) if refusal else outlook).figures(name, bool(blocker))
            blocker, paused = blocker or outlook.over_quota(name) or stopped, outlook.paused(name)
            loads = any(each.rule == name and each.since <= identifier and not each.behind for each in loading)
            yield RuleStatus(
                **dict(figures),
                rule=name,
                version=assignment.version,
                direction=direction,
                state="blocked" if blocker else "paused" if paused else "initializing" if loads else "active",
                reason=blocker or paused or (AFTER_GAP if name in unheard else outlook.waiting(name)),
            )


def read_status(state: ShipState, running: bool, now: datetime) -> ShipStatus:
    credentials, health, progress = state.get(Credentials), state.get(Health), state.get(Progress)
    governance, readings, backlogs = state.get(NodeConfig), state.get(Readings), outbox.flows(state)
    received, checkpoint = outbox.positions(state)
    return ShipStatus(
        node=credentials.node,
        epoch=credentials.epoch,
        client_version=__version__,
        running=running,
        as_of=health.as_of,
        last_contact=health.last_contact,
        link_error=health.link_error,
        retries=health.retries,
        capture=health.capture,
        captured=state.get(Cursor).seq,
        received=received,
        checkpoint=checkpoint,
        pending_events=sum(backlog.pending_events for backlog in backlogs.values()),
        pending_bytes=sum(backlog.pending_bytes for backlog in backlogs.values()),
        pending_commands=sum(count for _, count, _ in queries.inbox_backlogs(state)),
        rejected=progress.rejected,
        latest_rejections=[
            RejectedChange(id=change_id(credentials.node, credentials.epoch, seq), rule=rule, reason=reason)
            for seq, rule, reason in queries.latest_rejections(state)
        ],
        settings=governance.settings,
        paused=governance.paused,
        queue_bytes=gauges.queue_bytes(state),
        free_disk_bytes=readings.free_disk_bytes,
        alerts=readings.alarms,
        flows=sorted(_flows(state, running, now), key=lambda flow: (flow.rule, flow.version)),
    )


def describe_status(status: ShipStatus, now: datetime) -> str:
    contact = status.last_contact and f"{format_duration((now - status.last_contact).total_seconds())} ago"
    capture = status.capture
    lines = [
        f"Node     {status.node}, client {status.client_version}, {'running' if status.running else 'NOT RUNNING'}",
        f"Link     last contact {contact or 'never'}. {status.link_error or ''}",
        f"Settings {status.settings}",
        f"Capture  {capture.state}, baseline {capture.baseline}, source position {capture.source_position or '-'}, "
        f"consumer offset {capture.consumer_offset}. {capture.reason or ''}",
        *(f"         {notice}" for notice in capture.notices),
        f"Changes  {status.captured:,} captured, {status.received:,} received by the shore, "
        f"platform checkpoint {status.checkpoint:,}",
        f"Commands {status.pending_commands:,} stored and not yet applied",
        f"Queue    {format_size(status.queue_bytes)} in the outbox and Kafka; "
        f"{format_size(status.free_disk_bytes or 0)} of disk free",
        *(f"ALERT    {f'{alert.rule}: ' if alert.rule else ''}{alert.message}" for alert in status.alerts),
    ]
    for flow in status.flows:
        pending = f"{counted(flow.pending_events, 'change')} ({format_size(flow.pending_bytes)}) pending"
        lines.append(
            f"Rule     {flow.rule} v{flow.version} {flow.direction}, {flow.priority}: {flow.state}, {pending}."
        )
        lines += [f"         {line}" for line in (flow.reason, *describe(flow, now)) if line]
    lines += [f"Rejected {change.id} ({change.rule}): {change.reason}" for change in status.latest_rejections]
    return "\n".join(line.rstrip() for line in lines)
