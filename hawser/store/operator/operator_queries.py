"""One typed function for each query in operator_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class CountShoresKeptRow(NamedTuple):
    rule: str
    count: int


class FollowUpsRow(NamedTuple):
    count: int
    emits: bool


class UnansweredRow(NamedTuple):
    node: str
    seq: int


class BusyConflictsRow(NamedTuple):
    node: str
    count: int
    id: int
    summary: str


class FleetRow(NamedTuple):
    id: str
    attributes: Any
    paused: bool
    revoked: bool
    last_seen: datetime | None
    enrolled: bool
    now: datetime
    online: bool
    kinds: list[str]
    alerts: int
    awaiting: int


class GravestAlertsRow(NamedTuple):
    kind: str
    node: str
    rule: str
    message: str
    rank: int


class PendingOfNodesRow(NamedTuple):
    node: str
    direction: str
    sum: int


class TakeTurnRow(NamedTuple):
    at: datetime
    column1: datetime


class SamplesRow(NamedTuple):
    at: datetime
    direction: str
    pending_events: int
    latency_p95: Decimal
    changes_per_second: Decimal


class RowShipsRow(NamedTuple):
    node: str
    shard: int
    received: int


class InboxOfRuleRow(NamedTuple):
    node: str
    epoch: int
    through: int
    body: bytes


class UnseenBacklogsRow(NamedTuple):
    node: str


class AlertsBesideStatusRow(NamedTuple):
    id: int
    kind: str
    node: str
    rule: str
    message: str
    raised_at: datetime
    cleared_at: datetime | None
    tell_at: datetime | None
    told: int
    tries: int
    active: bool


class ClaimAlertsRow(NamedTuple):
    id: int
    kind: str
    node: str
    rule: str
    message: str
    raised_at: datetime
    cleared_at: datetime | None
    tell_at: datetime | None
    told: int
    tries: int
    active: bool
    event: str


class StandingTroublesRow(NamedTuple):
    kind: str
    node: str
    rule: str
    text: str
    problems: Any
    count: int
    at: datetime


class RuleMetricsRow(NamedTuple):
    rule: str
    direction: str
    pending_events: int
    applied: int
    rejected: int
    conflicted: int
    merged: int
    expired: int
    last_applied: float
    checkpoint: int


class RuleLatenciesRow(NamedTuple):
    rule: str
    direction: str
    column2: float


class RuleRetriesRow(NamedTuple):
    substr: str
    sum: int


class RuleRolloutsRow(NamedTuple):
    rule: str
    version: int
    count: int


class RuleConflictsRow(NamedTuple):
    rule: str
    count: int


class NodeMetricsRow(NamedTuple):
    id: str
    online: int
    last_seen: float | None
    checkpoint: int
    delivery_checkpoint: int
    retries: int


class NodeBacklogsRow(NamedTuple):
    node: str
    direction: str
    sum: int


class AlertCountsRow(NamedTuple):
    kind: str
    coalesce: str
    count: int


class ShoreMetricsRow(NamedTuple):
    review_age: float
    certificate_expiry: float
    undelivered: int


class RaiseBarriersRow(NamedTuple):
    id: str
    barrier: int


class CallerRow(NamedTuple):
    name: str
    roles: list[str]
    token: int
    expires_at: datetime
    root: int | None
    ended: str


class PeopleRow(NamedTuple):
    name: str
    roles: list[str]
    tokens: Any


class AddTokenRow(NamedTuple):
    id: int
    expires_at: datetime


class SaidToShipRow(NamedTuple):
    coalesce: int
    column1: int
    column2: int
    rules_revision: int
    governance: int
    barrier: int


class RecoverRow(NamedTuple):
    code_expires_at: datetime | None
    by_itself: bool


class ShoreForUpdateRow(NamedTuple):
    pass


class CurrentStreamsRow(NamedTuple):
    node: str
    epoch: int
    name: str
    received: int
    settled: int


class ForgetStreamRow(NamedTuple):
    id: str
    p2: int
    p3: str


class ExpectForgottenRow(NamedTuple):
    id: str


class NodeStatusesRow(NamedTuple):
    id: str
    attributes: Any
    epoch: int
    revoked: bool
    retired: bool
    fault: str | None
    rotate: bool
    last_seen: datetime | None
    report: Any | None
    reported_at: datetime | None
    settings: Any
    settings_version: int
    paused: bool
    governance: int
    enrolled: bool
    rules_pending: bool
    commands_received: int
    delivery_checkpoint: int
    online: bool
    short_of_barrier: list[str]
    now: datetime


class FlowStatusesRow(NamedTuple):
    id: int
    node: str
    rule: str
    version: int
    state: str
    direction: str
    start_position: str
    two_way: bool
    blocked: str | None
    problems: Any
    pending_events: int
    backlog: Any
    merged: int
    expired: int
    outside_events: int
    outside_bytes: int
    through: int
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


class RunningDefinitionsRow(NamedTuple):
    rule: str
    version: int
    definition: Any


class BusySnapshotsRow(NamedTuple):
    id: int
    node: str
    rule: str
    purpose: str
    source: str
    since: int
    actor: str
    state: str
    followed: bool
    keeps: bool
    assignment: int
    waits_for: int | None
    created_at: datetime
    finished_at: datetime
    job: Any


@query
async def count_shores_kept(session: Session) -> list[CountShoresKeptRow]: ...
@query
async def follow_ups(session: Session, nodes: Sequence[str]) -> list[FollowUpsRow]: ...
@query
async def unanswered(session: Session, nodes: Sequence[str], command: int) -> list[UnansweredRow]: ...
@query
async def last_conflict(session: Session) -> int: ...
@query
async def busy_conflicts(session: Session, nodes: Sequence[str], last: int) -> list[BusyConflictsRow]: ...
@query
async def fleet(session: Session, offline_after: timedelta) -> list[FleetRow]: ...
@query
async def gravest_alerts(
    session: Session, names: Sequence[str], by_gravity: Sequence[str], shown_troubles: int
) -> list[GravestAlertsRow]: ...
@query
async def pending_of_nodes(session: Session, names: Sequence[str]) -> list[PendingOfNodesRow]: ...
@query
async def since_review(session: Session) -> timedelta | None: ...
@query
async def take_turn(session: Session, name: str, every: timedelta) -> list[TakeTurnRow]: ...
@query
async def add_samples(session: Session, last: datetime, kept: timedelta) -> None: ...
@query
async def drop_samples(session: Session) -> None: ...
@query
async def samples(session: Session, node: str, span: timedelta, tier: timedelta) -> list[SamplesRow]: ...
@query
async def row_ships(session: Session, rule: str, nodes: Sequence[str], shards: int) -> list[RowShipsRow]: ...
@query
async def inbox_of_rule(
    session: Session, rule: str, node: str | None, p3: str, searched_bytes: int
) -> list[InboxOfRuleRow]: ...
@query
async def unseen_backlogs(
    session: Session, rule: str, node: str | None, offline_after: timedelta
) -> list[UnseenBacklogsRow]: ...
@query
async def restore_seen(session: Session, seq: int) -> None: ...
@query
async def accept_store_clock(session: Session) -> None: ...
@query
async def alerts_beside_status(
    session: Session, names: Sequence[str], p2: bool, alerts_beside: Sequence[str]
) -> list[AlertsBesideStatusRow]: ...
@query
async def claim_alerts(session: Session, longest_wait: timedelta, at_once: int) -> list[ClaimAlertsRow]: ...
@query
async def confirm_alert(session: Session, id: int, active: bool, repeat_after: timedelta) -> None: ...
@query
async def drop_old_alerts(session: Session, cleared_kept: timedelta) -> None: ...
@query
async def standing_troubles(
    session: Session, silent_after: timedelta, certificate_notice: timedelta, failures_in_a_row: int, parked_prefix: str
) -> list[StandingTroublesRow]: ...
@query
async def rule_metrics(session: Session) -> list[RuleMetricsRow]: ...
@query
async def rule_latencies(session: Session) -> list[RuleLatenciesRow]: ...
@query
async def rule_retries(session: Session, parked_prefix: str) -> list[RuleRetriesRow]: ...
@query
async def rule_rollouts(session: Session) -> list[RuleRolloutsRow]: ...
@query
async def rule_conflicts(session: Session) -> list[RuleConflictsRow]: ...
@query
async def node_metrics(session: Session, offline_after: timedelta) -> list[NodeMetricsRow]: ...
@query
async def node_backlogs(session: Session) -> list[NodeBacklogsRow]: ...
@query
async def alert_counts(session: Session) -> list[AlertCountsRow]: ...
@query
async def shore_metrics(session: Session) -> list[ShoreMetricsRow]: ...
@query
async def raise_barriers(session: Session, node: str | None) -> list[RaiseBarriersRow]: ...
@query
async def lock_people(session: Session) -> None: ...
@query
async def caller(session: Session, hash: bytes, kind: Sequence[str]) -> CallerRow | None: ...
@query
async def has_administrator(session: Session) -> bool: ...
@query
async def make_administrator(session: Session, p1: str) -> None: ...
@query
async def people(session: Session, name: str | None, after: str | None, limit: int) -> list[PeopleRow]: ...
@query
async def add_person(session: Session, name: str, p2: Sequence[str]) -> str | None: ...
@query
async def set_roles(session: Session, name: str, roles: Sequence[str]) -> None: ...
@query
async def remove_person(session: Session, name: str) -> None: ...
@query
async def add_token(session: Session, name: str, hash: bytes, lifetime: timedelta) -> list[AddTokenRow]: ...
@query
async def derive_token(
    session: Session, token: int, p2: str, p3: bytes, session_lifetime: timedelta
) -> datetime | None: ...
@query
async def drop_derived(session: Session, token: int) -> None: ...
@query
async def revoke_tokens(session: Session, name: str, token: int | None) -> None: ...
@query
async def set_fault(session: Session, node: str, fault: str, recovering: str) -> None: ...
@query
async def mark_forgotten(session: Session, node: str) -> None: ...
@query
async def said_to_ship(session: Session, node: str, epoch: int) -> SaidToShipRow | None: ...
@query
async def may_start_epoch(session: Session, node: str) -> bool: ...
@query
async def recover(session: Session, node: str, code_hash: bytes, code_lifetime: timedelta) -> list[RecoverRow]: ...
@query
async def shore_for_update(session: Session) -> list[ShoreForUpdateRow]: ...
@query
async def current_streams(session: Session) -> list[CurrentStreamsRow]: ...
@query
async def restart_shore(session: Session, cursor: Any) -> None: ...
@query
async def skip_ids(session: Session, unused_ids: int) -> None: ...
@bulk_query
async def forget_stream(session: Session, rows: Iterable[ForgetStreamRow]) -> None: ...
@query
async def expect_forgotten(session: Session) -> list[ExpectForgottenRow]: ...
@query
async def retire_node(session: Session, node: str, commands: Any) -> None: ...
@query
async def end_assignments(session: Session, node: str) -> None: ...
@query
async def node_statuses(
    session: Session, names: Sequence[str] | None, offline_after: timedelta
) -> list[NodeStatusesRow]: ...
@query
async def flow_statuses(session: Session, names: Sequence[str]) -> list[FlowStatusesRow]: ...
@query
async def running_definitions(
    session: Session, p1: Sequence[str], p2: Sequence[int]
) -> list[RunningDefinitionsRow]: ...
@query
async def busy_snapshots(session: Session, nodes: Sequence[str]) -> list[BusySnapshotsRow]: ...
