"""Queues and issues a running snapshot's chunk requests, and records the comparisons that answer them.

A request is queued, then issued with a number, and finished once its chunk is read and its comparison has arrived.
Each comparison issues the next requests here, so Temporal's work does not grow with the number of rows.
"""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgpack

from hawser.core.apply.tolerance import DISPUTED
from hawser.core.base.errors import RowFaultError
from hawser.core.base.pacing import ChunkSize
from hawser.core.messages import chunks
from hawser.core.messages.chunks import BLOCK_ROWS, ChunkRequest, Comparison, Detail, Difference, Mismatch, Mode
from hawser.core.messages.control import SnapshotPayload
from hawser.core.rows.values import Row
from hawser.core.rules.rules import End
from hawser.core.snapshots import range_diff
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord, SnapshotStatus
from hawser.store.db import journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.signals import signal_snapshots
from hawser.store.snapshots import snapshot_queries, snapshots
from hawser.store.snapshots.snapshot_queries import DifferenceDetail, NewChunkRequest

_MAX_IN_FLIGHT = 12
"""The most issued and unfinished requests of one node. Each of its snapshots may have one, even above this limit."""


def pack_keys(keys: Iterable[Row]) -> list[bytes]:
    """Returns the keys in the form in which PostgreSQL stores them."""
    return list(map(msgpack.packb, keys))


def unpack_row(key: bytes) -> Row:
    return tuple(msgpack.unpackb(key))


async def queue(
    session: Session, snapshot: SnapshotRecord, requests: Iterable[ChunkRequest], source: End | None = None
) -> None:
    """Stores requests for `issue` to send later. By default they are for the snapshot's own source."""
    source = source or snapshot.source
    rows = [
        NewChunkRequest(snapshot.id, snapshot.node, source, request.block_rows == BLOCK_ROWS, chunks.pack(request))
        for request in requests
    ]
    if rows:
        await snapshot_queries.add_chunk_requests(session, rows)


async def issue(session: Session, snapshot: SnapshotRecord) -> bool:
    """Issues as many requests as the node has room for. Returns False once the phase has none left."""
    counts = await snapshot_queries.count_chunk_requests(session, snapshot.node, snapshot.id)
    room = max(1, _MAX_IN_FLIGHT - counts.others_in_flight) - counts.in_flight
    if snapshot.state != SnapshotStatus.RUNNING or room <= 0:
        return True
    if snapshot.phase in (Phase.REPAIRING, Phase.LINKING):
        for _ in range(room - counts.queued):
            if not await _queue_repair(session, snapshot):
                break
    rows = await snapshot_queries.next_chunk_requests(session, snapshot.id, room)
    for row in rows:
        request = _completed(chunks.unpack(ChunkRequest, row.body), row.number, snapshot)
        await snapshot_queries.issue_chunk_request(session, row.id, row.number, chunks.pack(request))
        await session.notify(Channel.POLLS if row.source == "ship" else Channel.CHUNK_REQUESTS, snapshot.node)
    return bool(counts.unfinished or rows)


def _completed(request: ChunkRequest, number: int, snapshot: SnapshotRecord) -> ChunkRequest:
    """Returns a queued request with the fields that are set when it is issued."""
    return request._replace(
        number=number,
        assignment=snapshot.assignment or 0,
        limit_bytes=snapshot.limit_bytes,
        columns=tuple(snapshot.columns) if request.mode == Mode.ROWS else (),
        extras=snapshot.extras,
        locks=snapshot.locks,
        since_seconds=snapshot.since_seconds,
        only_values=snapshot.only_values,
        detail=int(_wanted_detail(snapshot) if request.keys else Detail.NONE),
    )


def _wanted_detail(snapshot: SnapshotRecord) -> Detail:
    if snapshot.is_repair:
        return Detail.VALUES
    return Detail.COLUMNS if snapshot.purpose == Purpose.VERIFY else Detail.NONE


async def _queue_repair(session: Session, snapshot: SnapshotRecord) -> bool:
    """Queues one request to repair the next differences that are due. Returns False if none is due."""
    due = await snapshot_queries.take_due_differences(
        session, snapshot.id, range_diff.KEYS_PER_REQUEST, snapshot.assignment
    )
    if not due:
        return False
    if snapshot.healing and snapshot.shore_table not in snapshot.parents:
        # Deletes go first, because a row that is gone may have left its unique key to another.
        due.sort(key=lambda row: row.mismatch != Mismatch.EXTRA)
    # Neither end of a two-way rule is right just because it is the load's source, so rows that differ become conflicts.
    is_two_way_load = snapshot.two_way and snapshot.purpose == Purpose.LOAD and snapshot.phase == Phase.REPAIRING
    request = ChunkRequest(
        Mode.REPAIR,
        keys=tuple(unpack_row(row.key) for row in due),
        baselines=tuple(
            DISPUTED if row.disputed or snapshot.disputes or (is_two_way_load and row.baseline) else row.baseline
            for row in due
        ),
        deletes=snapshot.deletes or snapshot.phase == Phase.LINKING,
    )
    await queue(session, snapshot, [request])
    return True


async def mark_read(session: Session, node: str | None, number: int) -> None:
    """Records that a request's chunk has become a command, or has been settled.

    The comparison alone does not finish a request: the shore's comparison can come through its binlog before the
    conflicts of the same transaction are open.
    """
    row = await snapshot_queries.mark_request_read(session, node, number)
    if row and row.answered:
        await _issue_or_end_phase(session, await snapshots.read(session, row.snapshot))


async def record_comparison(session: Session, node: str, payload: SnapshotPayload) -> None:
    """Records a target's comparison, and issues the next requests. A comparison that no request awaits is ignored."""
    answered = await snapshot_queries.mark_request_answered(session, node, payload.request)
    if answered is None:
        return
    snapshot = await snapshots.read(session, answered.snapshot)
    request = chunks.unpack(ChunkRequest, answered.body)
    now = datetime.now(UTC)
    try:
        comparison = chunks.unpack(Comparison, payload.packed)
    except RowFaultError as fault:
        comparison = Comparison(chunks.failed_coverage(str(fault)))
    if failure := comparison.coverage.failure:
        await snapshot_queries.requeue_chunk_request(session, answered.id)
        if snapshot.state != SnapshotStatus.FAILED:
            snapshot.fail(failure[0].upper() + failure[1:], now)
            await snapshots.save_and_signal(session, snapshot, "chunk_failed")
        return
    _adapt_chunk_size(snapshot, comparison.coverage.size_bytes, answered.seconds)
    snapshot.record_progress(now)
    _count_rows(snapshot, request, comparison)
    await _record_findings(session, snapshot, request, comparison)
    await snapshots.save(session, snapshot)
    await _issue_or_end_phase(session, snapshot)


async def _issue_or_end_phase(session: Session, snapshot: SnapshotRecord) -> None:
    if not await issue(session, snapshot):
        await signal_snapshots(session, "phase_finished", [snapshot.id])


def _adapt_chunk_size(snapshot: SnapshotRecord, size_bytes: int, seconds: float) -> None:
    """Sets the size limit of the next chunks. A chunk below a quarter of the limit never counts as slow."""
    size = ChunkSize(snapshot.limit_bytes)
    size.answered(size_bytes, seconds if size_bytes >= snapshot.limit_bytes // 4 else 0)
    snapshot.limit_bytes = size.limit_bytes


def _count_rows(snapshot: SnapshotRecord, request: ChunkRequest, comparison: Comparison) -> None:
    """Adds the comparison's rows to the snapshot's progress."""
    coverage = comparison.coverage
    snapshot.rows_total = max(0, snapshot.rows_total + coverage.table_rows - coverage.filtered_out)
    snapshot.rows_done += comparison.equal if request.block_rows > 1 else comparison.rows
    snapshot.rows_outside = coverage.outside or snapshot.rows_outside
    if request.mode == Mode.TRIM:
        snapshot.rows_trimmed += comparison.written
    else:
        snapshot.rows_written += comparison.written


async def _record_findings(
    session: Session, snapshot: SnapshotRecord, request: ChunkRequest, comparison: Comparison
) -> None:
    """Stores what the comparison has found, and queues the requests that follow from it."""
    snapshot.broken_key = comparison.broken_key.replace("\0", "\\0") or snapshot.broken_key
    await journal.note_altered_value(session, snapshot.node, snapshot.rule, comparison.altered)
    if request.mode == Mode.ORPHANS:
        extras = await snapshot_queries.count_extras_among(session, snapshot.id, pack_keys(comparison.suspects))
        snapshot.orphans = len(comparison.suspects) - extras
        if snapshot.phase == Phase.RELINKING:
            return
    if request.mode == Mode.REPAIR:
        await _record_repairs(session, snapshot, request, comparison)
    are_orphans = snapshot.phase == Phase.LINKING and request.mode == Mode.CHECK
    await _add_differences(session, snapshot, comparison.differences, are_orphans)
    if comparison.edited and snapshot.healing:
        await snapshot_queries.dispute_keys(session, snapshot.id, pack_keys(comparison.edited))
    await _record_target_values(session, snapshot, comparison)
    await queue(session, snapshot, _next_requests(snapshot, request, comparison))


async def _record_repairs(
    session: Session, snapshot: SnapshotRecord, request: ChunkRequest, comparison: Comparison
) -> None:
    """Marks as repaired the keys that the source has sent, and whose rows no longer differ."""
    sent = set(request.keys[: comparison.coverage.done])
    repaired = sent.difference(difference.key for difference in comparison.differences)
    await snapshot_queries.mark_repaired(session, snapshot.id, pack_keys(repaired))
    snapshot.rows_written += len(repaired)
    snapshot.unmended = max(0, snapshot.unmended - len(repaired))


async def _add_differences(
    session: Session, snapshot: SnapshotRecord, differences: Sequence[Difference], are_orphans: bool
) -> None:
    """Stores the differences. Those of orphans are due for repair at once, unless they were stored before.

    An extra orphan that the survey did not find extra was written by the load itself: a cascade on the source has
    removed it since.
    """
    if by_key := {difference.key: difference for difference in differences}:
        keys, mismatches, baselines = zip(*by_key.values(), strict=True)
        due = [are_orphans and (mismatch != Mismatch.EXTRA or snapshot.extras) for mismatch in mismatches]
        await snapshot_queries.add_differences(session, snapshot.id, pack_keys(keys), mismatches, baselines, due)


async def _record_target_values(session: Session, snapshot: SnapshotRecord, comparison: Comparison) -> None:
    """Stores the columns in which each row differs, and the target's values. Skips entries that do not fit the plan."""
    if not (comparison.target_values and snapshot.assignment):
        return
    plan = await PlanCache().one(session, snapshot.assignment)
    details = []
    for key, positions, values in comparison.target_values:
        if max(positions, default=0) < len(plan.columns) and len(values or positions) == len(positions):
            stored = session.vault.encrypt(msgpack.packb(values), plan.sensitive) if values else None
            names = [plan.columns[position].name for position in positions]
            details.append(DifferenceDetail(snapshot.id, msgpack.packb(key), names, stored))
    await snapshot_queries.describe_differences(session, details)


def _next_requests(snapshot: SnapshotRecord, request: ChunkRequest, comparison: Comparison) -> list[ChunkRequest]:
    """Returns the part of the request that the source has not read, and the requests that narrow down differences."""
    if snapshot.only_values and request.mode != Mode.ORPHANS:
        comparison = comparison._replace(suspects=())
    remainder = range_diff.remainder_of(request, comparison)
    follow_ups = range_diff.follow_ups(request, comparison, snapshot.purpose == Purpose.LOAD, bool(snapshot.added))
    return [remainder, *follow_ups] if remainder else list(follow_ups)
