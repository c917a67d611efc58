"""One typed function for each query in uplink_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Sequence
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class AsksForShipRow(NamedTuple):
    body: bytes


class LatestSeenRow(NamedTuple):
    rule: str
    ship_seq: int


class SaveUsageRow(NamedTuple):
    p1: str
    p2: date
    p3: str
    p4: int
    p5: int
    p6: int


class LockStreamRow(NamedTuple):
    received: int
    settled: int


class ReceivedMarksRow(NamedTuple):
    rule: str
    sent: int


class PieceSpansRow(NamedTuple):
    offset: int
    length: int


class TakePiecesRow(NamedTuple):
    offset: int
    body: bytes


class WaitingParcelsRow(NamedTuple):
    seq: int
    crc: int
    needs: Any | None


class CountPiecesRow(NamedTuple):
    parcels: int
    size_bytes: int


class BatchesBeyondRow(NamedTuple):
    last_turn: int
    size_bytes: int


class DueStreamsRow(NamedTuple):
    node: str
    epoch: int
    name: str
    in_seconds: float


class StreamRow(NamedTuple):
    received: int
    settled: int
    failures: int
    held: list[int]
    behind: list[int]


class BodiesRow(NamedTuple):
    first_turn: int
    body: bytes


class SaveReportRow(NamedTuple):
    rules_revision: int
    has_alerts: bool


class NewsRow(NamedTuple):
    rules_revision: int
    governance: int
    barrier: int
    rotate: bool
    revoked: bool
    results: int
    rejected: int
    down_limit: int
    has_snapshots: bool


class ResultsSinceRow(NamedTuple):
    rule: str
    through: int
    merged: int
    expired: int


class LatestRejectionsRow(NamedTuple):
    seq: int
    rule: str
    reason: str | None


class MaySpareRow(NamedTuple):
    assignments: list[int]
    expiries: list[int]


class CountInFlowRow(NamedTuple):
    p1: str
    p2: str
    p3: str
    p4: int
    p5: int
    p6: int
    p7: int
    p8: datetime
    p9: str
    p10: Sequence[int]
    p11: int
    p12: int


@query
async def asks_for_ship(session: Session, node: str, last_chunk_request: int) -> list[AsksForShipRow]: ...
@query
async def latest_seen(session: Session, node: str, epoch: int) -> list[LatestSeenRow]: ...
@query
async def note_answers(session: Session, node: str, follows: int) -> None: ...
@query
async def note_backlog(session: Session, node: str, barrier: int, barrier_seqs: Any) -> None: ...
@bulk_query
async def save_usage(session: Session, rows: Iterable[SaveUsageRow]) -> None: ...
@query
async def lock_stream(session: Session, p1: str, p2: int, p3: str) -> LockStreamRow | None: ...
@query
async def store_batch(
    session: Session,
    node: str,
    epoch: int,
    name: str,
    p4: int,
    received: int,
    size_bytes: int,
    assignment: int,
    body: bytes,
) -> None: ...
@query
async def received_marks(session: Session, node: str) -> list[ReceivedMarksRow]: ...
@query
async def mark_overtaken(
    session: Session, node: str, name: str, overtaken_assignment: int, p4: int, p5: int
) -> None: ...
@query
async def store_piece(
    session: Session, node: str, seq: int, crc: int, offset: int, rule: str, needs: Any, body: bytes
) -> None: ...
@query
async def piece_spans(session: Session, node: str, seq: int, crc: int) -> list[PieceSpansRow]: ...
@query
async def take_pieces(session: Session, node: str, seq: int, crc: int) -> list[TakePiecesRow]: ...
@query
async def waiting_parcels(session: Session, node: str) -> list[WaitingParcelsRow]: ...
@query
async def count_pieces(session: Session, node: str) -> list[CountPiecesRow]: ...
@query
async def batches_beyond(
    session: Session, p1: str, p2: int, p3: str, settled: int, received: int
) -> list[BatchesBeyondRow]: ...
@query
async def due_streams(session: Session, shard: int, shards: int) -> list[DueStreamsRow]: ...
@query
async def stream(session: Session, node: str, p2: int, p3: str) -> StreamRow | None: ...
@query
async def bodies(session: Session, p1: str, p2: int, p3: str, after_offset: int, offset: int) -> list[BodiesRow]: ...
@query
async def settle_stream(session: Session, p1: str, p2: int, p3: str, offset: int) -> None: ...
@query
async def trim_inbox(session: Session, p1: str, p2: int, p3: str, offset: int) -> None: ...
@query
async def note_failure(session: Session, p1: str, p2: int, p3: str, reason: str, p5: timedelta) -> None: ...
@query
async def retry_held_streams(session: Session, node: str, epoch: int, p3: str) -> None: ...
@query
async def save_report(session: Session, node: str, p2: Any, same_notices: bool, stamp: Any) -> list[SaveReportRow]: ...
@query
async def mark_seen(session: Session, node: str) -> None: ...
@query
async def save_backlogs(session: Session, node: str, p2: Any) -> None: ...
@query
async def news(session: Session, node: str) -> NewsRow | None: ...
@query
async def results_since(session: Session, node: str, epoch: int, results: int) -> list[ResultsSinceRow]: ...
@query
async def latest_rejections(
    session: Session, node: str, epoch: int, max_rejections: int
) -> list[LatestRejectionsRow]: ...
@query
async def acknowledge_parcels(
    session: Session, node: str, partial_batches: Sequence[int], p3: Sequence[int]
) -> None: ...
@query
async def may_spare(session: Session, node: str, rule: str) -> list[MaySpareRow]: ...
@query
async def finish_fetches(
    session: Session, node: str, identity: bytes, seq: int, result: str, reason: str, conflict: int
) -> int | None: ...
@bulk_query
async def count_in_flow(session: Session, rows: Iterable[CountInFlowRow]) -> None: ...
@query
async def count_own_assignments(session: Session, node: str, assignments: Sequence[int]) -> int: ...
