"""One typed function for each query in operator_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple

from hawser.core.link.backlog_stats import Direction
from hawser.core.operator.alerts import Alert, Notification, Trouble
from hawser.core.operator.overview import Sample
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query
from hawser.store.snapshots.snapshot_queries import SnapshotRow


class RuleTotal(NamedTuple):
    """A count for one rule."""

    rule: str
    total: int


class FollowUpCount(NamedTuple):
    """How many transactions of some ships may have led to more work."""

    total: int
    shore_emits: bool
    """Whether the shore makes commands for any of these ships."""


class UnansweredCommand(NamedTuple):
    """A command that has no result."""

    node: str
    seq: int


class BusyConflicts(NamedTuple):
    """The number of a node's conflicts that are under way, and the oldest of them."""

    node: str
    total: int
    first_id: int
    first_summary: str


class FleetNodeRow(NamedTuple):
    """What the fleet overview needs to filter and sort one node."""

    id: str
    attributes: dict[str, str]
    paused: bool
    revoked: bool
    retired: bool
    last_seen: datetime | None
    enrolled: bool
    now: datetime
    online: bool
    alert_kinds: list[str]
    alert_count: int
    awaiting_conflicts: int
    """The number of conflicts that wait for a person."""


class NodeBacklogCount(NamedTuple):
    """The number of a node's changes or commands that have no result."""

    node: str
    direction: Direction
    pending_events: int


class ClaimedPeriod(NamedTuple):
    """The times of a periodic task's previous run and of this one."""

    previous: datetime
    now: datetime


class ShipRuleProgress(NamedTuple):
    """How far a ship has got with one rule's commands, and which inbox shard applies the ship's changes."""

    node: str
    shard: int
    received: int
    """The seq up to which the ship has acknowledged the rule's commands."""


class InboxEntryToSearch(NamedTuple):
    """A batch of a ship's changes in the inbox."""

    node: str
    epoch: int
    through: int
    """The seq up to which the rule's changes have results."""
    body: bytes | None


class AlertConditionRow(NamedTuple):
    """An alert condition that holds now, with the parts of its message. Each kind uses only some of the parts."""

    kind: str
    node: str | None
    rule: str | None
    text: str | None
    """A reason, a key of `FAULT_REASONS`, or the role whose certificate expires."""
    problems: list[dict[str, Any]] | None
    rejected: int
    at: datetime | None
    """When the ship was last seen, or when the certificate expires."""


class RuleMetricsRow(NamedTuple):
    """One rule's figures in one direction, over all nodes."""

    rule: str
    direction: Direction
    pending_events: int
    applied: int
    rejected: int
    conflicted: int
    merged: int
    expired: int
    last_applied: float | None
    """A Unix time."""
    checkpoint: int | None


class RuleLatency(NamedTuple):
    """One rule's recent seconds from commit to applied, in one direction."""

    rule: str
    direction: Direction
    latency_p95: float


class RuleRolloutCount(NamedTuple):
    """A rule's published version, and the number of nodes that do not run it yet."""

    rule: str
    version: int
    nodes_behind: int


class NodeMetricsRow(NamedTuple):
    """One node's figures. `online` is 0 or 1, and `last_seen` is a Unix time."""

    id: str
    online: int
    last_seen: float | None
    checkpoint: int
    delivery_checkpoint: int
    retries: int


class AlertCount(NamedTuple):
    """The number of active alerts of one kind and rule. `rule_label` is empty for alerts of no rule."""

    kind: str
    rule_label: str
    total: int


class ShoreMetricsRow(NamedTuple):
    """The shore's own figures. `review_age` is in seconds, and `certificate_expiry` is a Unix time."""

    review_age: float
    certificate_expiry: float | None
    undelivered: int


class RaisedBarrier(NamedTuple):
    """A node's new barrier."""

    node: str
    barrier: int


class NodeStatusRow(NamedTuple):
    """What the shore has stored about one node. A field that `Node` also has means the same there."""

    id: str
    attributes: dict[str, str]
    epoch: int
    revoked: bool
    retired: bool
    fault: str | None
    rotation_pending: bool
    last_seen: datetime | None
    heartbeat: dict[str, Any] | None
    reported_at: datetime | None
    settings: dict[str, Any]
    settings_version: int
    paused: bool
    config_revision: int
    enrolled: bool
    rules_pending: bool
    commands_received: int
    delivery_checkpoint: int
    online: bool
    short_of_barrier: list[str]
    """The rules that have a change without a result before the ship's last barrier."""
    now: datetime


class FlowStatusRow(NamedTuple):
    """What the shore has stored about one rule on one node in one direction. `Flow` describes most of the fields."""

    assignment: int
    node: str
    rule: str
    version: int
    state: Literal["waiting", "active", "refused", "ended"]
    """The assignment's state."""
    direction: Direction
    start_position: str | None
    two_way: bool
    blocked: str | None
    """Why the source cannot capture the rule."""
    problems: list[dict[str, Any]] | None
    """Why the node has refused the version that it should run."""
    pending_events: int
    backlog: dict[str, Any]
    """The `Backlog` that the ship last reported."""
    merged: int
    expired: int
    outside_events: int
    outside_bytes: int
    through: int
    """The seq up to which the flow has its results."""
    applied: int
    rejected: int
    resent: int
    conflicted: int
    last_applied_at: datetime | None
    last_rejection: str | None
    open_conflicts: int
    latency_ms: int | None
    retries: int
    last_error: str | None
    last_error_at: datetime | None
    failure: str | None
    """The last error of the shore's applier, if it is still failing."""


class RuleDefinitionRow(NamedTuple):
    """One version of a rule, as JSON."""

    rule: str
    version: int
    definition: dict[str, Any]


@query
async def count_kept_back_on_shore(session: Session) -> list[RuleTotal]: ...
@query
async def count_follow_ups(session: Session, nodes: Sequence[str]) -> FollowUpCount: ...
@query
async def first_unanswered_commands(
    session: Session, nodes: Sequence[str], last_seq: int
) -> list[UnansweredCommand]: ...
@query
async def last_conflict_id(session: Session) -> int: ...
@query
async def busy_conflicts(session: Session, nodes: Sequence[str], last_id: int) -> list[BusyConflicts]: ...
@query
async def fleet_nodes(session: Session, offline_after: timedelta) -> list[FleetNodeRow]: ...
@query
async def most_severe_alerts(
    session: Session, nodes: Sequence[str], kinds: Sequence[str], limit: int
) -> list[Trouble]: ...
@query
async def backlogs_of_nodes(session: Session, nodes: Sequence[str]) -> list[NodeBacklogCount]: ...
@query
async def time_since_alert_review(session: Session) -> timedelta: ...
@query
async def claim_period(
    session: Session, task: Literal["alerts", "samples", "keys", "outside parents"], period: timedelta
) -> ClaimedPeriod | None: ...
@query
async def add_samples(session: Session, previous: datetime, retention: timedelta) -> None: ...
@query
async def delete_expired_samples(session: Session) -> None: ...
@query
async def node_samples(session: Session, node: str, span: timedelta, min_retention: timedelta) -> list[Sample]: ...
@query
async def ship_progress(session: Session, rule: str, nodes: Sequence[str], shards: int) -> list[ShipRuleProgress]: ...
@query
async def inbox_of_rule(
    session: Session, rule: str, node: str | None, parked_stream: str, limit_bytes: int
) -> list[InboxEntryToSearch]: ...
@query
async def ships_with_possible_backlog(
    session: Session, rule: str, node: str | None, offline_after: timedelta
) -> list[str]: ...
@query
async def alerts_beside_status(
    session: Session, nodes: Sequence[str], with_shore: bool, kinds: Sequence[str]
) -> list[Alert]: ...
@query
async def claim_due_alerts(session: Session, longest_wait: timedelta, limit: int) -> list[Notification]: ...
@query
async def mark_alert_notified(session: Session, alert: int, was_active: bool, repeat_after: timedelta) -> None: ...
@query
async def delete_old_alerts(session: Session, retention: timedelta) -> None: ...
@query
async def current_alert_conditions(
    session: Session, silent_after: timedelta, certificate_notice: timedelta, min_failures: int, parked_prefix: str
) -> list[AlertConditionRow]: ...
@query
async def rule_metrics(session: Session) -> list[RuleMetricsRow]: ...
@query
async def rule_latencies(session: Session) -> list[RuleLatency]: ...
@query
async def rule_retries(session: Session, parked_prefix: str) -> list[RuleTotal]: ...
@query
async def rule_rollouts(session: Session) -> list[RuleRolloutCount]: ...
@query
async def rule_conflicts(session: Session) -> list[RuleTotal]: ...
@query
async def node_metrics(session: Session, offline_after: timedelta) -> list[NodeMetricsRow]: ...
@query
async def node_backlogs(session: Session) -> list[NodeBacklogCount]: ...
@query
async def alert_counts(session: Session) -> list[AlertCount]: ...
@query
async def shore_metrics(session: Session) -> ShoreMetricsRow: ...
@query
async def renumbering_barriers(session: Session, nodes: Sequence[str]) -> list[RaisedBarrier]: ...
@query
async def raise_barriers(session: Session, node: str | None) -> list[RaisedBarrier]: ...
@query
async def retire_node(session: Session, node: str, abandoned_commands: dict[str, int]) -> None: ...
@query
async def end_assignments(session: Session, node: str) -> None: ...
@query
async def node_statuses(
    session: Session, nodes: Sequence[str] | None, offline_after: timedelta
) -> list[NodeStatusRow]: ...
@query
async def flow_statuses(session: Session, nodes: Sequence[str]) -> list[FlowStatusRow]: ...
@query
async def rule_definitions(
    session: Session, rules: Sequence[str], versions: Sequence[int]
) -> list[RuleDefinitionRow]: ...
@query
async def failed_loads(session: Session, nodes: Sequence[str]) -> list[SnapshotRow]: ...
@query
async def busy_snapshots(session: Session, nodes: Sequence[str]) -> list[SnapshotRow]: ...
