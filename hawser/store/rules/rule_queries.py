"""One typed function for each query in rule_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class ListReplacedRow(NamedTuple):
    id: int
    assignment: int
    key: bytes
    deleted: bool
    columns: list[str]
    held: bytes


class ListDifferencesRow(NamedTuple):
    id: int
    key: bytes
    mismatch: int
    mended: bool


class LatestVersionsRow(NamedTuple):
    rule: str
    version: int
    definition: Any
    target: Any
    author: str
    created_at: datetime
    approver: str
    published_version: int
    state: str


class VersionsOfRow(NamedTuple):
    rule: str
    version: int
    definition: Any
    target: Any
    author: str
    created_at: datetime
    approver: str
    published_version: int
    state: str


class PublishedVersionsRow(NamedTuple):
    rule: str
    version: int
    definition: Any
    target: Any
    author: str
    created_at: datetime


class PublicationRow(NamedTuple):
    id: int
    versions: Any
    approver: str
    created_at: datetime
    offered: bool
    finished: bool


class OpenPublicationsRow(NamedTuple):
    id: int


class LockNodesRow(NamedTuple):
    id: str
    attributes: Any
    retired: bool
    coalesce: int


class VersionsHadRow(NamedTuple):
    rule: str
    version: int
    column2: bool


class AddWithheldRow(NamedTuple):
    node: str
    rule: str
    version: int
    features: Any
    problems: Any


class WantedAssignmentsRow(NamedTuple):
    id: int
    node: str
    rule: str
    version: int
    bindings: Any
    state: str
    never_ran: bool


class VersionRow(NamedTuple):
    rule: str
    version: int
    definition: Any
    target: Any
    author: str
    created_at: datetime


class AssignRow(NamedTuple):
    id: int
    node: str
    rule: str
    version: int
    bindings: Any


class OfferRow(NamedTuple):
    rules_revision: int
    wanted: list[int]
    unknown: list[int]


class RolloutRow(NamedTuple):
    node: str
    rule: str
    wanted_version: int
    active_version: int
    start_position: str
    state: str
    problems: Any
    needs_newer_client: Any
    client_version: str
    online: bool
    enrolled: bool
    revoked: bool
    last_seen: datetime | None
    now: datetime
    trouble: str


class PublishedNumbersRow(NamedTuple):
    rule: str
    version: int


class RolloutCountsRow(NamedTuple):
    state: str
    count: int


class ScheduledRulesRow(NamedTuple):
    rule: str
    every: str


class DueToVerifyRow(NamedTuple):
    node: str


class WindowedRulesRow(NamedTuple):
    rule: str
    dataset_window: Any


class DueToSlideRow(NamedTuple):
    node: str


class ListSnapshotsRow(NamedTuple):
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
    version: int
    online: bool
    paused: bool
    settings: Any
    definition: Any


@query
async def list_replaced(session: Session, identifier: int, limit: int, after: int) -> list[ListReplacedRow]: ...
@query
async def list_differences(session: Session, identifier: int, limit: int, after: int) -> list[ListDifferencesRow]: ...
@query
async def lock_rules(session: Session) -> None: ...
@query
async def latest_versions(session: Session, after: str | None, limit: int) -> list[LatestVersionsRow]: ...
@query
async def has_rule(session: Session, name: str) -> bool: ...
@query
async def versions_of(session: Session, name: str) -> list[VersionsOfRow]: ...
@query
async def approve(session: Session, name: str, version: int, person: str) -> bool | None: ...
@query
async def published_versions(session: Session) -> list[PublishedVersionsRow]: ...
@query
async def add_version(session: Session, name: str, version: int, definition: Any, target: Any, author: str) -> None: ...
@query
async def publish(session: Session, name: str, version: int) -> None: ...
@query
async def retire(session: Session, name: str) -> None: ...
@query
async def add_publication(session: Session, versions: Any, name: str) -> int | None: ...
@query
async def publication(session: Session, publication: int) -> PublicationRow | None: ...
@query
async def mark_offered(session: Session, publication: int) -> None: ...
@query
async def mark_finished(session: Session, publication: int) -> None: ...
@query
async def open_publications(session: Session) -> list[OpenPublicationsRow]: ...
@query
async def shore_has_switched(session: Session, rule: Sequence[str] | None) -> bool: ...
@query
async def lock_nodes(session: Session, node: str | None) -> list[LockNodesRow]: ...
@query
async def set_client_level(session: Session, node: str, level: int) -> None: ...
@query
async def versions_had(session: Session, node: str) -> list[VersionsHadRow]: ...
@query
async def drop_withheld(session: Session, only_node: str | None) -> None: ...
@bulk_query
async def add_withheld(session: Session, rows: Iterable[AddWithheldRow]) -> None: ...
@query
async def wanted_assignments(session: Session, only_node: str | None) -> list[WantedAssignmentsRow]: ...
@query
async def version(session: Session, rule: str, number: int) -> list[VersionRow]: ...
@query
async def withdraw(session: Session, id: Sequence[int]) -> None: ...
@query
async def ask_again(session: Session, id: Sequence[int]) -> None: ...
@query
async def assign(session: Session, new: Any) -> list[AssignRow]: ...
@query
async def raise_revisions(session: Session, changed: Sequence[str]) -> None: ...
@query
async def offer(session: Session, node: str, last_assignment: int, level: int) -> OfferRow | None: ...
@query
async def save_answer(session: Session, node: str, blocked: Any, p3: bool) -> None: ...
@query
async def rollout(
    session: Session, rules: Sequence[str], offline_after: timedelta, node: str | None, p4: int, p5: bool
) -> list[RolloutRow]: ...
@query
async def published_numbers(session: Session, rule: Sequence[str]) -> list[PublishedNumbersRow]: ...
@query
async def rollout_counts(session: Session, name: str) -> list[RolloutCountsRow]: ...
@query
async def later_assignment_id(session: Session, node: str, name: str, id: int, only_active: bool) -> int | None: ...
@query
async def scheduled_rules(session: Session) -> list[ScheduledRulesRow]: ...
@query
async def due_to_verify(session: Session, rule: str, period: timedelta) -> list[DueToVerifyRow]: ...
@query
async def windowed_rules(session: Session) -> list[WindowedRulesRow]: ...
@query
async def due_to_slide(session: Session, rule: str, period: timedelta) -> list[DueToSlideRow]: ...
@query
async def list_snapshots(
    session: Session,
    offline_after: timedelta,
    identifiers: Sequence[int] | None,
    node: str | None,
    rules: Sequence[str] | None,
    purpose: str | None,
    finished_since: datetime | None,
    id: int | None,
    p8: int,
) -> list[ListSnapshotsRow]: ...
