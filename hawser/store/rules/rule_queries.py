"""One typed function for each query in rule_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Literal, NamedTuple, TypedDict

from pydantic import BaseModel

from hawser.core.base.errors import Problem
from hawser.core.operator.foresight import EnrolledShip
from hawser.core.operator.publishing import RuleState
from hawser.core.snapshots.record import Purpose
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query
from hawser.store.snapshots.snapshot_queries import SnapshotRow

RolloutState = Literal["waiting", "active", "refused"]

# Rule versions and publications.


class StoredVersion(BaseModel):
    """A rule version, with the rule as JSON."""

    rule: str
    version: int
    definition: dict[str, Any]
    target: dict[str, Any]
    """The mapped columns of the shore's table, as they were when the version was stored."""
    author: str
    created_at: datetime


class VersionWithState(StoredVersion):
    """A rule version, and how far it has come towards publication."""

    approver: str | None
    published_version: int | None
    """The version of the same rule that is published now."""
    state: RuleState


class PublishedNumber(NamedTuple):
    """The number of a rule's published version."""

    rule: str
    version: int


class StoredPublication(NamedTuple):
    """Rule versions that were published together. A version of None retires its rule."""

    versions: dict[str, int | None]
    approver: str
    created_at: datetime
    offered: bool
    finished: bool


@query
async def lock_rules(session: Session) -> None: ...
@query
async def latest_versions(session: Session, after: str | None, limit: int | None) -> list[VersionWithState]: ...
@query
async def has_rule(session: Session, rule: str) -> bool: ...
@query
async def versions_of(session: Session, rule: str) -> list[VersionWithState]: ...
@query
async def version(session: Session, rule: str, version: int) -> StoredVersion: ...
@query
async def approve(session: Session, rule: str, version: int, approver: str) -> bool | None: ...
@query
async def published_versions(session: Session) -> list[StoredVersion]: ...
@query
async def published_numbers(session: Session, rules: Sequence[str]) -> list[PublishedNumber]: ...
@query
async def add_version(
    session: Session, rule: str, version: int, definition: dict[str, Any], target: dict[str, Any], author: str
) -> None: ...
@query
async def publish(session: Session, rule: str, version: int) -> None: ...
@query
async def retire(session: Session, rule: str) -> None: ...
@query
async def add_publication(session: Session, versions: Mapping[str, int | None], approver: str) -> int: ...
@query
async def publication(session: Session, publication: int) -> StoredPublication | None: ...
@query
async def mark_offered(session: Session, publication: int) -> None: ...
@query
async def mark_finished(session: Session, publication: int) -> None: ...
@query
async def open_publications(session: Session) -> list[int]: ...
@query
async def shore_has_switched(session: Session, rules: Sequence[str] | None) -> bool: ...


# Assignments.


class NodeProfile(NamedTuple):
    """The properties of a node that decide which rule versions it gets."""

    id: str
    attributes: dict[str, str]
    retired: bool
    client_level: int


class VersionOnNode(NamedTuple):
    """A rule version that a node runs (`active`), or has been offered."""

    rule: str
    version: int
    active: bool


class WithheldVersion(NamedTuple):
    """A published version that a node is not offered, because its client lacks `features`."""

    node: str
    rule: str
    version: int
    features: list[str]
    problems: list[Problem]


class WantedAssignment(NamedTuple):
    """An assignment that the shore wants its node to run."""

    id: int
    node: str
    rule: str
    version: int
    bindings: dict[str, str]
    parents: dict[str, Any]
    state: str
    never_ran: bool
    """Whether the node has refused it, and runs no other version of the rule."""


class NewAssignment(TypedDict):
    """An assignment to store, which the query takes as JSON. `level` is the client level that it needs."""

    node: str
    rule: str
    version: int
    bindings: dict[str, str]
    parents: dict[str, Any]
    level: int


class AddedAssignment(NamedTuple):
    """An assignment that has just been stored."""

    id: int
    node: str
    rule: str
    version: int
    bindings: dict[str, str]
    parents: dict[str, Any]


class OfferedIds(NamedTuple):
    """The ids of the assignments that a ship should run (`wanted`), and of those that it must be sent (`unknown`)."""

    rules_revision: int
    wanted: list[int]
    unknown: list[int]


class NodeRollout(NamedTuple):
    """The stored fields of a `RolloutEntry`, and the columns that explain why its node may not have answered."""

    node: str
    rule: str
    wanted_version: int | None
    active_version: int | None
    start_position: str | None
    state: RolloutState
    problems: list[dict[str, Any]]
    needs_newer_client: list[str]
    client_version: str | None
    online: bool
    enrolled: bool
    revoked: bool
    last_seen: datetime | None
    now: datetime
    capture_reason: str | None
    warnings: list[dict[str, Any]]


class RolloutCount(NamedTuple):
    """The number of nodes that are in one state of a rule's rollout."""

    state: RolloutState
    nodes: int


@query
async def lock_nodes(session: Session, node: str | None) -> list[NodeProfile]: ...
@query
async def enrolled_ships(session: Session) -> list[EnrolledShip]: ...
@query
async def set_client_level(session: Session, node: str, level: int) -> None: ...
@query
async def versions_on_node(session: Session, node: str) -> list[VersionOnNode]: ...
@query
async def drop_withheld(session: Session, node: str | None) -> None: ...
@bulk_query
async def add_withheld(session: Session, rows: Iterable[WithheldVersion]) -> None: ...
@query
async def wanted_assignments(session: Session, node: str | None) -> list[WantedAssignment]: ...
@query
async def withdraw(session: Session, assignments: Sequence[int]) -> None: ...
@query
async def clear_refusals(session: Session, assignments: Sequence[int]) -> None: ...
@query
async def add_assignments(session: Session, assignments: list[NewAssignment]) -> list[AddedAssignment]: ...
@query
async def raise_revisions(session: Session, nodes: Sequence[str]) -> None: ...
@query
async def offered_ids(session: Session, node: str, last_assignment: int, client_level: int) -> OfferedIds | None: ...
@query
async def save_answer(session: Session, node: str, answer: dict[str, Any], is_current: bool) -> None: ...
@query
async def rollout(
    session: Session,
    rules: Sequence[str],
    offline_after: timedelta,
    after_node: str | None = None,
    limit: int | None = None,
    only_behind: bool = False,
) -> list[NodeRollout]: ...
@query
async def rollout_counts(session: Session, rule: str) -> list[RolloutCount]: ...
@query
async def later_assignment_id(session: Session, node: str, rule: str, after: int, only_active: bool) -> int | None: ...


# Snapshots, as they are scheduled and as users see them.


class VerifySchedule(NamedTuple):
    """A published rule, and its `verify_every` if it sets one."""

    rule: str
    every: str | None


class WindowedRule(NamedTuple):
    """A published rule, and its dataset window as JSON."""

    rule: str
    dataset_window: dict[str, Any]


class ListedSnapshot(SnapshotRow):
    """A stored snapshot, with its rule version and the state of its node."""

    version: int
    online: bool
    paused: bool
    settings: dict[str, Any]
    definition: dict[str, Any] | None
    """The rule as JSON, or None if the snapshot has finished."""


class ListedDifference(NamedTuple):
    """A packed key whose row a snapshot has found to differ."""

    id: int
    key: bytes
    mismatch: int
    repaired: bool


class ReplacedValues(NamedTuple):
    """The values that a snapshot has set out to replace or delete in the row of a packed key."""

    id: int
    assignment: int
    key: bytes
    deleted: bool
    columns: list[str]
    target_values: bytes
    """The values of `columns`, packed and perhaps encrypted."""


@query
async def scheduled_rules(session: Session) -> list[VerifySchedule]: ...
@query
async def due_to_verify(session: Session, rule: str, period: timedelta) -> list[str]: ...
@query
async def windowed_rules(session: Session) -> list[WindowedRule]: ...
@query
async def due_to_slide(session: Session, rule: str, period: timedelta) -> list[str]: ...
@query
async def list_snapshots(
    session: Session,
    offline_after: timedelta,
    *,
    ids: Sequence[int] | None = None,
    node: str | None = None,
    rules: Sequence[str] | None = None,
    purpose: Purpose | None = None,
    finished_since: datetime | None = None,
    before: int | None = None,
    limit: int | None = None,
) -> list[ListedSnapshot]: ...
@query
async def list_differences(session: Session, snapshot: int, limit: int, after: int) -> list[ListedDifference]: ...
@query
async def list_replaced(session: Session, snapshot: int, limit: int, after: int) -> list[ReplacedValues]: ...
