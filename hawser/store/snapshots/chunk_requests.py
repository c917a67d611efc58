"""A running snapshot's asks. Each comparison issues the next ones, so Temporal's work does not grow with the rows."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import UTC, datetime

import msgpack

from hawser.core.apply.tolerance import DISPUTED
from hawser.core.base.errors import RowFaultError
from hawser.core.base.pacing import ChunkSize
from hawser.core.messages import chunks
from hawser.core.messages.chunks import BLOCK_ROWS, ChunkRequest, Comparison, Detail, Mismatch, Mode
from hawser.core.messages.control import SnapshotPayload
from hawser.core.rows.values import Row
from hawser.core.rules.rules import End
from hawser.core.snapshots import range_diff
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord, SnapshotStatus
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import Plans
from hawser.store.db.signals import signal_snapshots
from hawser.store.snapshots import snapshot_queries, snapshots

_IN_FLIGHT = 12
"""For a node. Each of its snapshots may have one in any case."""


def packed(keys: Iterable[Row]) -> list[bytes]:
    return list(map(msgpack.packb, keys))


def unpacked(key: bytes) -> Row:
    return tuple(msgpack.unpackb(key))


async def queue(session: Session, job: SnapshotRecord, asks: Iterable[ChunkRequest], source: End | None = None) -> None:
    rows = [(job.id, job.node, source or job.source, ask.block_rows == BLOCK_ROWS, chunks.pack(ask)) for ask in asks]
    if rows:
        await snapshot_queries.add_ask(session, rows)


async def issue(session: Session, job: SnapshotRecord) -> bool:
    """As many as there is room for. Gives whether the phase has any left."""
    ((left, queued, own, others),) = await snapshot_queries.count_asks(session, job.node, job.id)
    room = max(1, _IN_FLIGHT - others) - own
    if job.state != SnapshotStatus.RUNNING or room <= 0:
        return True
    if job.phase in (Phase.MENDING, Phase.LINKING):
        for _ in range(room - queued):
            if not await _queue_repairs(session, job):
                break
    rows = await snapshot_queries.next_asks(session, job.id, room)
    for identifier, source, body, number in rows:
        ask = chunks.unpack(ChunkRequest, body)
        ask = ask._replace(
            number=number,
            assignment=job.assignment or 0,
            limit_bytes=job.limit_bytes,
            columns=tuple(job.columns) if ask.mode == Mode.ROWS else (),
            extras=job.extras,
            locks=job.locks,
            since_seconds=job.since_seconds,
            only_values=job.only_values,
            detail=_detail(job) if ask.keys else Detail.NONE,
        )
        await snapshot_queries.issue_ask(session, identifier, number, chunks.pack(ask))
        await session.notify(Channel.POLLS if source == "ship" else Channel.CHUNK_REQUESTS, job.node)
    return bool(left or rows)


def _detail(job: SnapshotRecord) -> int:
    return int(Detail.VALUES if job.mends else Detail.COLUMNS if job.purpose == Purpose.VERIFY else Detail.NONE)


async def _queue_repairs(session: Session, job: SnapshotRecord) -> bool:
    """Taking the rows also keeps the values that their repairs replace."""
    if not (
        rows := await snapshot_queries.take_due_differences(
            session, job.id, range_diff.KEYS_PER_REQUEST, job.assignment
        )
    ):
        return False
    if job.healing and job.shore_table not in job.parents:
        # A row that is gone may have left its unique key to another.
        rows.sort(key=lambda row: row.mismatch != Mismatch.EXTRA)
    # Neither end of a two-way rule is right just because it starts the load.
    loads = job.two_way and job.purpose == Purpose.LOAD and job.phase == Phase.MENDING
    ask = ChunkRequest(
        Mode.REPAIR,
        keys=tuple(unpacked(key) for key, *_ in rows),
        baselines=tuple(
            DISPUTED if disputed or job.disputes or (loads and baseline) else baseline
            for _, baseline, disputed, _ in rows
        ),
        deletes=job.deletes or job.phase == Phase.LINKING,
    )
    await queue(session, job, [ask])
    return True


async def note_read(session: Session, node: str | None, number: int) -> None:
    """The shore's comparison can come through its binlog before the conflicts of the same transaction are open."""
    row = await snapshot_queries.mark_ask_read(session, node, number)
    if row and row.answered:
        await _go_on(session, await snapshots.read(session, row.snapshot))


async def take_comparison(session: Session, node: str, parcel: SnapshotPayload) -> None:
    if (row := await snapshot_queries.answer_ask(session, node, parcel.request)) is None:
        return
    job, ask, now = (
        await snapshots.read(session, row.snapshot),
        chunks.unpack(ChunkRequest, row.body),
        datetime.now(UTC),
    )
    try:
        comparison = chunks.unpack(Comparison, parcel.packed)
    except RowFaultError as fault:
        comparison = Comparison(chunks.failed_coverage(str(fault)))
    if failure := comparison.coverage.failure:
        await snapshot_queries.queue_ask_again(session, row.id)
        if job.state != SnapshotStatus.FAILED:
            job.fail(failure[0].upper() + failure[1:], now)
            await snapshots.save_and_signal(session, job, "chunk_failed")
        return
    size = ChunkSize(job.limit_bytes)
    size.answered(
        comparison.coverage.size_bytes, row.seconds if comparison.coverage.size_bytes >= job.limit_bytes // 4 else 0
    )
    job.limit_bytes = size.limit_bytes
    job.progressed(now)
    await _record(session, job, ask, comparison)
    await snapshots.save(session, job)
    await _go_on(session, job)


async def _go_on(session: Session, job: SnapshotRecord) -> None:
    if not await issue(session, job):
        await signal_snapshots(session, "phase_finished", [job.id])


async def _record(session: Session, job: SnapshotRecord, ask: ChunkRequest, comparison: Comparison) -> None:
    coverage = comparison.coverage
    job.rows_total = max(0, job.rows_total + coverage.table_rows - coverage.filtered_out)
    job.rows_done += comparison.equal if ask.block_rows > 1 else comparison.rows
    job.rows_outside = coverage.outside or job.rows_outside
    if ask.mode == Mode.TRIM:
        job.rows_trimmed += comparison.written
    else:
        job.rows_written += comparison.written
    if ask.mode == Mode.ORPHANS:
        known = await snapshot_queries.count_known_extras(session, job.id, packed(comparison.suspects))
        job.orphans = len(comparison.suspects) - known
        if job.phase == Phase.RELINKING:
            return
    if ask.mode == Mode.REPAIR:
        mended = set(ask.keys[: coverage.done]).difference(each.key for each in comparison.differences)
        await snapshot_queries.mark_mended(session, job.id, packed(mended))
        job.rows_written += len(mended)
        job.unmended = max(0, job.unmended - len(mended))
    await _add_differences(session, job, comparison, job.phase == Phase.LINKING and ask.mode == Mode.CHECK)
    if job.only_values and ask.mode != Mode.ORPHANS:
        comparison = comparison._replace(suspects=())
    rest = range_diff.remainder_of(ask, comparison)
    more = range_diff.follow_ups(ask, comparison, job.purpose == Purpose.LOAD, bool(job.added))
    await queue(session, job, [*filter(None, [rest]), *more])


async def _add_differences(session: Session, job: SnapshotRecord, comparison: Comparison, orphans: bool) -> None:
    """An orphan that the survey did not find extra is the load's own: a cascade on the source has since removed it."""
    if by_key := {each.key: each for each in comparison.differences}:
        keys, mismatches, baselines = zip(*by_key.values(), strict=True)
        due = [orphans and (mismatch != Mismatch.EXTRA or job.extras) for mismatch in mismatches]
        await snapshot_queries.add_differences(session, job.id, packed(keys), mismatches, baselines, due)
    if comparison.edited and job.healing:
        await snapshot_queries.dispute_keys(session, job.id, packed(comparison.edited))
    if comparison.target_values and job.assignment:
        plan, rows = await Plans().one(session, job.assignment), []
        for key, columns, values in comparison.target_values:
            if max(columns, default=0) < len(plan.columns) and len(values or columns) == len(columns):
                held = values and session.vault.encrypt(msgpack.packb(values), plan.sensitive)
                rows.append((job.id, msgpack.packb(key), [plan.columns[at].name for at in columns], held or None))
        await snapshot_queries.describe_difference(session, rows)
