"""The ship's own view of its sync. It needs no link, and no running client."""

from datetime import datetime

from pydantic import BaseModel

from hawser import __version__
from hawser.core.changes import change_id
from hawser.core.cursor import Cursor
from hawser.core.protocol import Backlog, CaptureStatus
from hawser.core.units import counted, format_duration, format_size
from ship_agent import mailbox, outbox
from ship_agent.facts import ActiveRules, Credentials, Health, Progress, Snapshots
from ship_agent.state import State


class RuleStatus(BaseModel):
    rule: str
    version: int
    direction: str
    state: str
    reason: str | None
    pending_events: int
    pending_bytes: int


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
    flows: list[RuleStatus]


def read_status(state: State, running: bool) -> ShipStatus:
    credentials, health, progress = state.get(Credentials), state.get(Health), state.get(Progress)
    active, backlogs = state.get(ActiveRules), outbox.backlogs(state)
    flows, held, loading = [], mailbox.held(state), state.get(Snapshots).loading
    for identifier in (*active.rules, *active.refused):
        assignment = state.assignment(identifier)
        refusal = " ".join(map(str, active.refused.get(identifier, ())))
        backlog = Backlog() if refusal else backlogs.get(assignment.rule.name, Backlog())
        reason = refusal or active.blocked.get(identifier) or held.get(assignment.rule.name)
        loads = any(
            each.rule == assignment.rule.name and each.since <= identifier and not each.behind for each in loading
        )
        flows.append(
            RuleStatus(
                rule=assignment.rule.name,
                version=assignment.version,
                direction=assignment.rule.direction,
                state="blocked" if reason else "initializing" if loads else "active",
                reason=reason,
                pending_events=backlog.pending_events,
                pending_bytes=backlog.pending_bytes,
            )
        )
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
        received=progress.received,
        checkpoint=progress.checkpoint,
        pending_events=sum(backlog.pending_events for backlog in backlogs.values()),
        pending_bytes=sum(backlog.pending_bytes for backlog in backlogs.values()),
        pending_commands=sum(count for _, count in state.run("count_commands")),
        rejected=progress.rejected,
        latest_rejections=[
            RejectedChange(id=change_id(credentials.node, credentials.epoch, seq), rule=rule, reason=reason)
            for seq, rule, reason in state.run("rejections")
        ],
        flows=sorted(flows, key=lambda flow: (flow.rule, flow.version)),
    )


def describe_status(status: ShipStatus, now: datetime) -> str:
    contact = status.last_contact and f"{format_duration((now - status.last_contact).total_seconds())} ago"
    capture = status.capture
    lines = [
        f"Node     {status.node}, client {status.client_version}, {'running' if status.running else 'NOT RUNNING'}",
        f"Link     last contact {contact or 'never'}. {status.link_error or ''}",
        f"Capture  {capture.state}, baseline {capture.baseline}, source position {capture.source_position or '-'}, "
        f"consumer offset {capture.consumer_offset}. {capture.reason or ''}",
        *(f"         {notice}" for notice in capture.notices),
        f"Changes  {status.captured:,} captured, {status.received:,} received by the shore, "
        f"platform checkpoint {status.checkpoint:,}",
        f"Commands {status.pending_commands:,} stored and not yet applied",
    ]
    for flow in status.flows:
        pending = f"{counted(flow.pending_events, 'change')} ({format_size(flow.pending_bytes)}) pending"
        lines.append(f"Rule     {flow.rule} v{flow.version}: {flow.state}, {pending}. {flow.reason or ''}")
    lines += [f"Rejected {change.id} ({change.rule}): {change.reason}" for change in status.latest_rejections]
    return "\n".join(line.rstrip() for line in lines)
