"""One typed function for each query in snapshot_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class AddAskRow(NamedTuple):
    snapshot: int
    node: str
    source: str
    onward: bool
    body: bytes


class CountAsksRow(NamedTuple):
    left: int
    queued: int
    own: int
    others: int


class NextAsksRow(NamedTuple):
    id: int
    source: str
    body: bytes
    number: int


class AsksForShoreRow(NamedTuple):
    body: bytes


class MarkAskReadRow(NamedTuple):
    snapshot: int
    answered: bool


class AnswerAskRow(NamedTuple):
    id: int
    snapshot: int
    body: bytes
    seconds: float


class DescribeDifferenceRow(NamedTuple):
    snapshot: int
    p2: bytes
    columns: Sequence[str]
    held: bytes


class LostColumnsRow(NamedTuple):
    jsonb_array_elements_text: str


class TakeDueDifferencesRow(NamedTuple):
    key: bytes
    baseline: bytes
    disputed: bool
    mismatch: int


class CountDifferencesRow(NamedTuple):
    missing: int
    extra: int
    different: int
    unmended: int
    unexplained: int


class SoughtKeysRow(NamedTuple):
    key: bytes
    key_hash: bytes


class MarkDetectedDueRow(NamedTuple):
    id: int


class AddSnapshotsRow(NamedTuple):
    id: int


class SnapshotRow(NamedTuple):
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


class UnfinishedSnapshotsRow(NamedTuple):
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


class RunnableRow(NamedTuple):
    id: int
    node: str
    rule: str
    ship_position: str
    shore_position: str


class WakeSnapshotsRow(NamedTuple):
    id: int


class SnapshotsOfStoppedRow(NamedTuple):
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


class WaitingSnapshotsRow(NamedTuple):
    id: int


class RunningAssignmentsRow(NamedTuple):
    id: int
    node: str
    rule: str
    state: str
    definition: Any
    target: Any


@bulk_query
async def add_ask(session: Session, rows: Iterable[AddAskRow]) -> None: ...
@query
async def count_asks(session: Session, node: str, id: int) -> list[CountAsksRow]: ...
@query
async def next_asks(session: Session, id: int, room: int) -> list[NextAsksRow]: ...
@query
async def issue_ask(session: Session, identifier: int, number: int, body: bytes) -> None: ...
@query
async def asks_for_shore(session: Session, chunk_requests_at_once: int) -> list[AsksForShoreRow]: ...
@query
async def mark_ask_read(session: Session, node: str | None, number: int) -> MarkAskReadRow | None: ...
@query
async def answer_ask(session: Session, node: str, request: int) -> AnswerAskRow | None: ...
@query
async def queue_ask_again(session: Session, id: int) -> None: ...
@query
async def add_differences(
    session: Session,
    id: int,
    p2: Sequence[bytes],
    mismatches: Sequence[int],
    baselines: Sequence[bytes],
    due: Sequence[bool],
) -> None: ...
@bulk_query
async def describe_difference(session: Session, rows: Iterable[DescribeDifferenceRow]) -> None: ...
@query
async def lost_columns(session: Session, node: str, rule: str) -> list[LostColumnsRow]: ...
@query
async def mark_mended(session: Session, id: int, p2: Sequence[bytes]) -> None: ...
@query
async def take_due_differences(
    session: Session, id: int, keys_per_request: int, assignment: int
) -> list[TakeDueDifferencesRow]: ...
@query
async def count_known_extras(session: Session, id: int, p2: Sequence[bytes]) -> int: ...
@query
async def forget_extras(session: Session, id: int) -> None: ...
@query
async def count_differences(session: Session, id: int) -> list[CountDifferencesRow]: ...
@query
async def sought_keys(
    session: Session, p1: str, p2: str, p3: str, node: str, last_hash: bytes, keys_at_once: int
) -> list[SoughtKeysRow]: ...
@query
async def settle_kept(
    session: Session, id: int, node: str, rule: str, refusal: str | None, key_only: str, p6: bool
) -> None: ...
@query
async def settle_shores_kept(session: Session, rule: str, refusal: str | None) -> None: ...
@query
async def mark_detected_due(session: Session, node: str) -> list[MarkDetectedDueRow]: ...
@query
async def has_unapplied_changes(session: Session, node: str, rule: str) -> bool: ...
@query
async def dispute_keys(session: Session, id: int, keys: Sequence[bytes]) -> None: ...
@query
async def add_snapshots(session: Session, p1: Any) -> list[AddSnapshotsRow]: ...
@query
async def save_snapshot(session: Session, id: int, p2: Any) -> None: ...
@query
async def snapshot(session: Session, identifier: int) -> SnapshotRow | None: ...
@query
async def lock_node_of_snapshot(session: Session, identifier: int) -> None: ...
@query
async def unfinished_snapshots(session: Session, node: str, rule: str | None) -> list[UnfinishedSnapshotsRow]: ...
@query
async def runnable(session: Session, node: str, rule: str, since: int) -> RunnableRow | None: ...
@query
async def wake_snapshots(session: Session, node: Sequence[str] | None) -> list[WakeSnapshotsRow]: ...
@query
async def snapshots_of_stopped(session: Session, emitting: Sequence[int]) -> list[SnapshotsOfStoppedRow]: ...
@query
async def waiting_snapshots(session: Session, node: str, id: int) -> list[WaitingSnapshotsRow]: ...
@query
async def forget_progress(session: Session, id: int) -> None: ...
@query
async def end_snapshot(session: Session, id: int, node: str, rule: str, source: str, purpose: str) -> None: ...
@query
async def others_have_sent(session: Session, node: str, rule: str) -> bool: ...
@query
async def has_sibling(session: Session, node: str, rule: str, end: str, table: str) -> bool: ...
@query
async def running_assignments(session: Session, node: str | None, rule: str | None) -> list[RunningAssignmentsRow]: ...
@query
async def last_slide(session: Session, node: str, rule: str) -> datetime | None: ...
