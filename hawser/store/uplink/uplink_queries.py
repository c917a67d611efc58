"""One typed function for each query in uplink_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

from hawser.core.link.protocol import Rejection
from hawser.core.rows.changes import Result
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class SeqOfRule(NamedTuple):
    """A place among a ship's changes under one rule."""

    rule: str
    seq: int


class ReportedUsage(NamedTuple):
    """The bytes that a ship has reported for one day and rule."""

    node: str
    day: date
    rule: str
    epoch: int
    up: int
    down: int


class LockedStream(NamedTuple):
    """The offsets up to which a stream's changes have been stored, and up to which they have results."""

    received: int
    settled: int


class FragmentRange(NamedTuple):
    """The place of a stored fragment in its encoded batch."""

    offset: int
    size_bytes: int


class FragmentBody(NamedTuple):
    """A stored fragment's bytes, and their offset in its encoded batch."""

    offset: int
    body: bytes


class WaitingBatch(NamedTuple):
    """A whole batch that has arrived before an earlier one. Its first seq and its CRC-32 identify it."""

    seq: int
    crc: int
    needs: dict[str, int]
    """By rule, the seq up to which the shore must first have the ship's changes."""


class FragmentTotals(NamedTuple):
    """How many of a ship's batches are incomplete or waiting, and the space that they take."""

    batches: int
    size_bytes: int


class InboxBatchSize(NamedTuple):
    """Where a batch in the inbox ends, and its size when decoded."""

    last_offset: int
    size_bytes: int


class StreamToApply(NamedTuple):
    """A stream that has changes to apply, and the time until it may be tried."""

    node: str
    epoch: int
    name: str
    in_seconds: float


class InboxStreamState(NamedTuple):
    """A stream's offsets and failures, with the rules that its changes may have to wait for."""

    received: int
    settled: int
    failures: int
    parked: list[list[int]]
    """The assignment and the seq of the oldest change of each other parked rule."""
    overtaken: list[list[int]]
    """The assignment of each overtaken rule, followed by the three seqs of `OvertakenRule`."""


class InboxBatchBody(NamedTuple):
    """Where a batch in the inbox starts, and its encoded bytes."""

    first_offset: int
    body: bytes


class SavedHeartbeat(NamedTuple):
    """What else the shore needs to know about a ship to store its heartbeat."""

    rules_revision: int
    has_alerts: bool


class PollState(NamedTuple):
    """What the shore has for a ship, to compare with its poll request. See `PollResponse` for the fields."""

    rules_revision: int
    config_revision: int
    barrier: int
    rotate: bool
    revoked: bool
    results: int
    rejected: int
    down_limit: int | None
    has_snapshots: bool


class RuleResults(NamedTuple):
    """The seq up to which a rule's changes have results, and the totals of its skipped changes in both directions."""

    rule: str
    through: int
    merged: int
    expired: int


class AllowedSkips(NamedTuple):
    """The ids of the assignments and the expiry orders that a ship may name for a rule's skipped changes."""

    assignments: list[int]
    expiries: list[int]


class FlowIncrement(NamedTuple):
    """What one transaction adds to the figures of a flow: one rule on one node, in one direction."""

    node: str
    rule: str
    direction: str
    through: int
    applied: int
    rejected: int
    conflicted: int
    last_applied_at: datetime | None
    last_rejection: str | None
    latencies_ms: Sequence[int]
    merged: int
    expired: int


@query
async def chunk_requests_for_ship(session: Session, node: str, after_number: int) -> list[bytes]: ...
@query
async def latest_seen(session: Session, node: str, epoch: int) -> list[SeqOfRule]: ...
@query
async def signal_delivery(session: Session, node: str, follow_ups: int) -> None: ...
@query
async def set_conflict_backlogs(session: Session, node: str, barrier: int, barrier_seqs: Mapping[str, int]) -> None: ...
@bulk_query
async def save_usage(session: Session, rows: Iterable[ReportedUsage]) -> None: ...
@query
async def lock_stream(session: Session, node: str, epoch: int, stream: str) -> LockedStream | None: ...
@query
async def store_batch(
    session: Session,
    node: str,
    epoch: int,
    stream: str,
    first_offset: int,
    last_offset: int,
    size_bytes: int,
    assignment: int,
    body: bytes,
) -> None: ...
@query
async def received_marks(session: Session, node: str) -> list[SeqOfRule]: ...
@query
async def mark_overtaken(
    session: Session, node: str, rule: str, assignment: int, last_seq: int, last_freeing_seq: int
) -> None: ...
@query
async def store_fragment(
    session: Session,
    node: str,
    seq: int,
    crc: int,
    offset: int,
    rule: str,
    needs: Mapping[str, int] | None,
    body: bytes,
) -> None: ...
@query
async def fragment_ranges(session: Session, node: str, seq: int, crc: int) -> list[FragmentRange]: ...
@query
async def pop_fragments(session: Session, node: str, seq: int, crc: int) -> list[FragmentBody]: ...
@query
async def waiting_batches(session: Session, node: str) -> list[WaitingBatch]: ...
@query
async def trim_and_count_fragments(session: Session, node: str) -> FragmentTotals: ...
@query
async def batch_sizes(
    session: Session, node: str, epoch: int, stream: str, after_offset: int, last_offset: int
) -> list[InboxBatchSize]: ...
@query
async def due_streams(session: Session, shard: int, shards: int) -> list[StreamToApply]: ...
@query
async def stream_state(session: Session, node: str, epoch: int, stream: str) -> InboxStreamState | None: ...
@query
async def batch_bodies(
    session: Session, node: str, epoch: int, stream: str, after_offset: int, last_offset: int
) -> list[InboxBatchBody]: ...
@query
async def settle_stream(session: Session, node: str, epoch: int, stream: str, offset: int) -> None: ...
@query
async def trim_inbox(session: Session, node: str, epoch: int, stream: str, last_offset: int) -> None: ...
@query
async def record_failure(
    session: Session, node: str, epoch: int, stream: str, reason: str, delay: timedelta
) -> None: ...
@query
async def retry_other_streams(session: Session, node: str, epoch: int, stream: str) -> None: ...
@query
async def save_heartbeat(
    session: Session, node: str, heartbeat: Mapping[str, Any], same_notices: bool, heartbeat_number: Mapping[str, Any]
) -> SavedHeartbeat: ...
@query
async def update_last_seen(session: Session, node: str) -> None: ...
@query
async def save_backlogs(session: Session, node: str, backlogs: Mapping[str, Mapping[str, Any]]) -> None: ...
@query
async def poll_state(session: Session, node: str) -> PollState | None: ...
@query
async def results_since(session: Session, node: str, epoch: int, revision: int) -> list[RuleResults]: ...
@query
async def latest_rejections(session: Session, node: str, epoch: int, limit: int) -> list[Rejection]: ...
@query
async def acknowledge_batches(
    session: Session, node: str, batches: Sequence[int], stored_bytes: Sequence[int]
) -> None: ...
@query
async def allowed_skips(session: Session, node: str, rule: str) -> AllowedSkips: ...
@query
async def finish_fetches(
    session: Session,
    node: str,
    identity: bytes | None,
    last_seq: int,
    result: Result | None,
    reason: str | None,
    conflict: int | None,
) -> int: ...
@bulk_query
async def add_to_flows(session: Session, rows: Iterable[FlowIncrement]) -> None: ...
@query
async def count_own_assignments(session: Session, node: str, assignments: Sequence[int]) -> int: ...
