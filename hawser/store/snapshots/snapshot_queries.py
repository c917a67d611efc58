"""One typed function for each query in snapshot_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from hawser.core.rules.rules import End
from hawser.core.snapshots.record import Purpose
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query

# Chunk requests.


class NewChunkRequest(NamedTuple):
    """A packed chunk request to queue."""

    snapshot: int
    node: str
    source: End
    onward: bool
    """Whether the request goes on through the table. Such a request is issued after all the others."""
    body: bytes


class ChunkRequestCounts(NamedTuple):
    """The numbers of unfinished chunk requests, as one snapshot sees them."""

    unfinished: int
    queued: int
    in_flight: int
    others_in_flight: int
    """The issued requests of the node's other snapshots."""


class QueuedChunkRequest(NamedTuple):
    """A packed chunk request that is about to be issued, and the number that it gets."""

    id: int
    source: End
    body: bytes
    number: int


class ReadChunkRequest(NamedTuple):
    """A chunk request that was just marked as read. `answered` says whether its comparison has arrived too."""

    snapshot: int
    answered: bool


class AnsweredChunkRequest(NamedTuple):
    """A packed chunk request whose comparison has just arrived, `seconds` after the request was issued."""

    id: int
    snapshot: int
    body: bytes
    seconds: float


@bulk_query
async def add_chunk_requests(session: Session, rows: Iterable[NewChunkRequest]) -> None: ...
@query
async def count_chunk_requests(session: Session, node: str, snapshot: int) -> ChunkRequestCounts: ...
@query
async def next_chunk_requests(session: Session, snapshot: int, limit: int) -> list[QueuedChunkRequest]: ...
@query
async def issue_chunk_request(session: Session, request: int, number: int, body: bytes) -> None: ...
@query
async def chunk_requests_for_shore(session: Session, limit: int) -> list[bytes]: ...
@query
async def mark_request_read(session: Session, node: str | None, number: int) -> ReadChunkRequest | None: ...
@query
async def mark_request_answered(session: Session, node: str, number: int) -> AnsweredChunkRequest | None: ...
@query
async def requeue_chunk_request(session: Session, request: int) -> None: ...


# Differences, and the keys and changes that wait for a snapshot.


class DifferenceDetail(NamedTuple):
    """The columns in which the row of a packed key differs."""

    snapshot: int
    key: bytes
    columns: list[str]
    target_values: bytes | None
    """The target's values in those columns, packed and perhaps encrypted. None if the target did not send them."""


class DueDifference(NamedTuple):
    """A difference that is about to be repaired, with its packed key."""

    key: bytes
    baseline: bytes | None
    disputed: bool
    mismatch: int


class DifferenceCounts(NamedTuple):
    """The numbers of rows that a snapshot has found to differ."""

    missing: int
    extra: int
    different: int
    unmended: int
    """The rows that have not been repaired."""
    unexplained: int
    """The rows that have not been repaired, and that no conflict explains."""


class SoughtKey(NamedTuple):
    """A packed key that a catch-up or a resend must repair."""

    key: bytes
    key_hash: bytes


@query
async def add_differences(
    session: Session,
    snapshot: int,
    keys: Sequence[bytes],
    mismatches: Sequence[int],
    baselines: Sequence[bytes | None],
    due: Sequence[bool],
) -> None: ...
@bulk_query
async def describe_differences(session: Session, rows: Iterable[DifferenceDetail]) -> None: ...
@query
async def lost_columns(session: Session, node: str, rule: str) -> list[str]: ...
@query
async def mark_repaired(session: Session, snapshot: int, keys: Sequence[bytes]) -> None: ...
@query
async def take_due_differences(
    session: Session, snapshot: int, limit: int, assignment: int | None
) -> list[DueDifference]: ...
@query
async def count_extras_among(session: Session, snapshot: int, keys: Sequence[bytes]) -> int: ...
@query
async def forget_extras(session: Session, snapshot: int) -> None: ...
@query
async def count_differences(session: Session, snapshot: int) -> DifferenceCounts: ...
@query
async def sought_keys(
    session: Session, rule: str, source: End, purpose: Purpose, node: str, after_hash: bytes, limit: int
) -> list[SoughtKey]: ...
@query
async def settle_kept(
    session: Session, snapshot: int, node: str, rule: str, refusal: str | None, kept_reason: str, from_ship: bool
) -> None: ...
@query
async def settle_shores_kept(session: Session, rule: str, refusal: str | None) -> None: ...
@query
async def mark_detected_due(session: Session, node: str) -> list[int]: ...
@query
async def has_unapplied_changes(session: Session, node: str, rule: str) -> bool: ...
@query
async def dispute_keys(session: Session, snapshot: int, keys: Sequence[bytes]) -> None: ...


# Snapshots, and the assignments that they run under.


class SnapshotRow(BaseModel):
    """A row of the table `snapshots`, which `snapshots.from_row` turns into a `SnapshotRecord`."""

    id: int
    node: str
    rule: str
    purpose: str
    source: End
    since: int
    actor: str
    state: str
    followed: bool
    keeps: bool
    assignment: int | None
    waits_for: int | None
    created_at: datetime
    finished_at: datetime | None
    job: dict[str, Any]
    """The whole record as JSON. The other columns override its fields of the same name."""


class RunnableAssignment(NamedTuple):
    """An assignment that both ends run, and the binlog position at which its changes start on each."""

    id: int
    ship_position: str | None
    shore_position: str | None


class RunningAssignment(NamedTuple):
    """The assignment of a rule that a node runs or is about to run, with its rule version as JSON."""

    id: int
    node: str
    rule: str
    state: Literal["waiting", "active", "refused"]
    definition: dict[str, Any]
    target: dict[str, Any]
    """The shore's table, as it was when the version was stored."""


@query
async def add_snapshots(session: Session, records: list[dict[str, Any]]) -> list[int]: ...
@query
async def save_snapshot(session: Session, snapshot: int, record: dict[str, Any]) -> None: ...
@query
async def snapshot(session: Session, snapshot: int) -> SnapshotRow | None: ...
@query
async def lock_node_of_snapshot(session: Session, snapshot: int) -> None: ...
@query
async def unfinished_snapshots(session: Session, node: str, rule: str | None) -> list[SnapshotRow]: ...
@query
async def runnable(session: Session, node: str, rule: str, since: int) -> RunnableAssignment | None: ...
@query
async def wake_snapshots(session: Session, nodes: Sequence[str] | None) -> list[int]: ...
@query
async def snapshots_of_stopped(session: Session, still_emitting: Sequence[int]) -> list[SnapshotRow]: ...
@query
async def waiting_snapshots(session: Session, node: str, awaited: int) -> list[int]: ...
@query
async def forget_progress(session: Session, snapshot: int) -> None: ...
@query
async def end_snapshot(
    session: Session, snapshot: int, node: str, rule: str, source: End, purpose: Purpose
) -> None: ...
@query
async def others_have_sent(session: Session, node: str, rule: str) -> bool: ...
@query
async def has_sibling(session: Session, node: str, rule: str, end: End, table: str) -> bool: ...
@query
async def running_assignments(session: Session, node: str | None, rule: str | None) -> list[RunningAssignment]: ...
@query
async def last_slide(session: Session, node: str, rule: str) -> datetime | None: ...
