"""Makes the output of `hawser-ship status` from the stored state. It needs no link, and no running client."""

from dataclasses import replace
from datetime import datetime

from pydantic import BaseModel

from hawser import __version__
from hawser.core.base.units import format_duration, format_size, plural
from hawser.core.capture.cursor import Cursor
from hawser.core.link.backlog_stats import BacklogFigures, BacklogStats, Direction
from hawser.core.link.key_report import KeyReport
from hawser.core.link.node_config import NodeConfig, NodeSettings
from hawser.core.link.protocol import Alarm, Backlog, CaptureStatus
from hawser.core.operator.status_text import describe_backlog
from hawser.core.rows.changes import change_id
from hawser.core.rules.plan import Assignment
from ship_agent.link import gauges
from ship_agent.storage import inbox, outbox, plans, queries
from ship_agent.storage.records import (
    ActiveRules,
    Credentials,
    GaugeReadings,
    Health,
    ResultProgress,
    ShipSnapshots,
    ShoreBacklogs,
)
from ship_agent.storage.state import ShipState

AFTER_GAP = (
    "The capture has gone on after a gap in MySQL's binlog. What was written in the gap is not counted as pending: "
    "the shore finds it by comparing the rows, once the link allows."
)


class RuleStatus(BacklogFigures):
    """The state and the figures of one rule version, in one direction."""

    rule: str
    version: int
    direction: str
    state: str
    reason: str | None


class RejectedChange(BaseModel):
    """A change of this ship that the shore rejected."""

    id: str
    rule: str
    reason: str


class ShipStatus(BaseModel):
    """What `hawser-ship status --json` prints."""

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
    """Returns each rule's backlog of commands: what the shore last said that it has, plus what is in the inbox."""
    backlogs = state.get(ShoreBacklogs).backlogs
    for stored in queries.inbox_backlogs(state):
        backlog = backlogs.setdefault(stored.rule, Backlog())
        backlog.pending_events += stored.commands
        backlog.pending_bytes += stored.size_bytes
    for flow in queries.outbox_flows(state):
        backlog = backlogs.setdefault(flow.rule, Backlog())
        backlog.merged, backlog.expired = flow.merged, flow.expired
    return backlogs


def _backlog_stats(state: ShipState, direction: Direction, running: bool, now: datetime) -> BacklogStats:
    health, readings = state.get(Health), state.get(GaugeReadings)
    is_up = direction == "up"
    return BacklogStats(
        direction=direction,
        rules={name: plan.rule for name, plan in plans.current(state).items()},
        backlogs=gauges.backlogs(state) if is_up else _backlogs_down(state),
        node_config=state.get(NodeConfig),
        throughput=readings.pace_up if is_up else readings.pace_down,
        now=now,
        as_of=now if is_up else state.get(ShoreBacklogs).as_of or health.last_contact,
        offline=not running or bool(health.link_error),
        alarms=readings.alarms,
        paused_by_quota=readings.giving_way,
    )


class _RuleStatusReader:
    """Works out each rule's status from the state records, which it reads once."""

    def __init__(self, state: ShipState) -> None:
        self._state = state
        self._active = state.get(ActiveRules)
        self._parked = inbox.parked_rules(state)
        self._loading = state.get(ShipSnapshots).loading
        self._rules_with_gap = outbox.rules_with_unreported_gap(state)
        capture = state.get(Health).capture
        # A capture that has stopped blocks both directions, since the answers to commands also leave through it.
        self._capture_failure = capture.reason if capture.state in ("blocked", "failed", "stalled") else None

    def read(self, stats: BacklogStats) -> list[RuleStatus]:
        """Returns the status of each active or refused assignment that runs in the direction of `stats`."""
        assignments = map(self._state.assignment, (*self._active.rules, *self._active.refused))
        return [
            self._status(assignment, stats)
            for assignment in assignments
            if assignment.rule.direction in (stats.direction, "both")
        ]

    def _status(self, assignment: Assignment, stats: BacklogStats) -> RuleStatus:
        rule = assignment.rule.name
        refusal = " ".join(map(str, self._active.refused.get(assignment.id, ())))
        rule_problem = refusal or self._active.blocked.get(assignment.id) or self._parked.get(rule)
        # A refused version has no backlog of its own.
        figures = (replace(stats, backlogs={}) if refusal else stats).figures(rule, bool(rule_problem))
        if reason := rule_problem or stats.quota_reason(rule) or self._capture_failure:
            rule_state = "blocked"
        elif reason := stats.pause_reason(rule):
            rule_state = "paused"
        else:
            rule_state = "initializing" if self._is_in_initial_load(assignment) else "active"
            reason = AFTER_GAP if rule in self._rules_with_gap else stats.window_reason(rule)
        return RuleStatus(
            **dict(figures),
            rule=rule,
            version=assignment.version,
            direction=stats.direction,
            state=rule_state,
            reason=reason,
        )

    def _is_in_initial_load(self, assignment: Assignment) -> bool:
        return any(
            load.rule == assignment.rule.name and load.applies_to(assignment.id) and not load.behind
            for load in self._loading
        )


def read_status(state: ShipState, running: bool, now: datetime) -> ShipStatus:
    """Reads the ship's status from its state. `running` says whether a client is running on that state."""
    credentials, health, progress = state.get(Credentials), state.get(Health), state.get(ResultProgress)
    config, readings = state.get(NodeConfig), state.get(GaugeReadings)
    flows, positions = queries.outbox_flows(state), outbox.positions(state)
    reader = _RuleStatusReader(state)
    rule_statuses = [
        *reader.read(_backlog_stats(state, "up", running, now)),
        *reader.read(_backlog_stats(state, "down", running, now)),
    ]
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
        received=positions.received,
        checkpoint=positions.checkpoint,
        pending_events=sum(flow.pending_events for flow in flows),
        pending_bytes=sum(flow.pending_bytes for flow in flows),
        pending_commands=sum(backlog.commands for backlog in queries.inbox_backlogs(state)),
        rejected=progress.rejected,
        latest_rejections=[
            RejectedChange(id=change_id(credentials.node, credentials.epoch, seq), rule=rule, reason=reason)
            for seq, rule, reason in queries.latest_rejections(state)
        ],
        settings=config.settings,
        paused=config.paused,
        queue_bytes=gauges.queue_bytes(state),
        free_disk_bytes=readings.free_disk_bytes,
        alerts=[*readings.alarms, *state.get(KeyReport).alarms],
        flows=sorted(rule_statuses, key=lambda status: (status.rule, status.version)),
    )


def describe_status(status: ShipStatus, now: datetime) -> str:
    """Returns the status as text for a person."""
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
        lines += _describe_rule(flow, now)
    lines += [f"Rejected {change.id} ({change.rule}): {change.reason}" for change in status.latest_rejections]
    return "\n".join(line.rstrip() for line in lines)


def _describe_rule(flow: RuleStatus, now: datetime) -> list[str]:
    pending = f"{plural(flow.pending_events, 'change')} ({format_size(flow.pending_bytes)}) pending"
    return [
        f"Rule     {flow.rule} v{flow.version} {flow.direction}, {flow.priority}: {flow.state}, {pending}.",
        *(f"         {line}" for line in (flow.reason, *describe_backlog(flow, now)) if line),
    ]
