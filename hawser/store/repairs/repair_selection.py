"""Chooses which of a snapshot's differences it mends, and says what that replaces."""

from collections.abc import Sequence

from hawser.core.apply.tolerance import added_positions
from hawser.core.messages.chunks import Mismatch
from hawser.core.rules.conversion import initial_value
from hawser.core.rules.plan import Plan
from hawser.core.snapshots.healing import MAX_CONFLICTS, Healing, are_too_many_deletes
from hawser.core.snapshots.record import Purpose, SnapshotRecord, repair_effect
from hawser.store.conflicts import conflict_queries
from hawser.store.db import results
from hawser.store.db.database import Session
from hawser.store.repairs import repair_queries, resending
from hawser.store.snapshots import chunk_requests, snapshot_queries

_KEYS_AT_ONCE = 5000


async def describe(session: Session, job: SnapshotRecord) -> None:
    """Once it has compared its rows."""
    job.differing = dict(map(tuple, await repair_queries.count_differing_columns(session, job.id, False)))
    if job.purpose == Purpose.VERIFY:
        job.effect = repair_effect(job, job.differing, job.different, job.extra)


async def start_round(session: Session, job: SnapshotRecord, plan: Plan, first: bool) -> None:
    """The first round's effect commits with its asks, so that is on record before anything is written."""
    kinds = [
        *[Mismatch.DIFFERENT] * (job.purpose != Purpose.SLIDE and not job.only_missing),
        *[Mismatch.MISSING] * (not job.columns),
        *[Mismatch.EXTRA] * job.deletes,
    ]
    guarded = job.lost if job.purpose == Purpose.REPAIR and not job.deletes else []
    # No verdict brings a new column, so its first round also goes to the rows that are in conflict.
    # A healing's does too, since their evidence may lack what was written in the gap.
    in_conflict_too = first and job.two_way and bool(job.added or job.healing)
    await repair_queries.start_round(session, job.id, kinds, job.seeks, guarded, in_conflict_too, job.fills_columns)
    if job.seeks:
        # A load of new columns leaves some rows to this job, and may have ended since.
        rows = (
            await conflict_queries.unfilled_columns(session, job.node, job.rule, job.created_at) if job.two_way else []
        )
        unfilled = [name for (name,) in rows]
        await repair_queries.dispute_differences(session, job.id, job.two_way, [*job.lost, *unfilled])
        if positions := added_positions(plan, unfilled):
            await _dispute_deletes_of_entries(session, job, plan, positions)
    if job.healing:
        await _keep_to_proof(session, job, job.healing, plan)
        await _hold_back(session, job, job.healing, first)
    if first and (job.purpose in (Purpose.REPAIR, Purpose.RESEND) or job.healing):
        ((replaced, deleted),) = await repair_queries.count_due(session, job.id)
        columns = dict(map(tuple, await repair_queries.count_differing_columns(session, job.id, True)))
        job.effect = repair_effect(job, columns, replaced, deleted)
    if job.healing and not job.healing.deletes_due:
        await repair_queries.postpone_deletes(session, job.id)


async def _dispute_deletes_of_entries(
    session: Session, job: SnapshotRecord, plan: Plan, positions: Sequence[int]
) -> None:
    """A value in a new column has made no change, so the source may have deleted its row without having seen it."""
    initial, after = {plan.columns[at].name: initial_value(plan.columns[at]) for at in positions}, 0
    while rows := await repair_queries.due_deletes(session, job.id, after, _KEYS_AT_ONCE):
        keys = []
        for _, key, columns, held in rows:
            values = (
                dict(zip(columns, chunk_requests.unpacked(session.vault.decrypt(held)), strict=True)) if held else {}
            )
            if any(name not in values or values[name] != value for name, value in initial.items()):
                keys.append(key)
        await snapshot_queries.dispute_keys(session, job.id, keys)
        after = rows[-1].id


async def _keep_to_proof(session: Session, job: SnapshotRecord, healing: Healing, plan: Plan) -> None:
    """A healing sends a row only if the ends were equal there, and only its source can have written since."""
    if healing.restored:
        await repair_queries.doubt_restored_rows(session, job.id, job.two_way)
    last = await repair_queries.last_whole_comparison(session, job.id)
    await repair_queries.leave_older_differences(session, job.id, last)
    if last is None:
        await _doubt_unsynced_rows(session, job, healing, plan)
    if job.two_way:
        await repair_queries.dispute_rows_in_conflict(session, job.id)
        async for keys in resending.rejected_keys(session, job.node, job.rule, job.target):
            await snapshot_queries.dispute_keys(session, job.id, chunk_requests.packed(keys))


async def _doubt_unsynced_rows(session: Session, job: SnapshotRecord, healing: Healing, plan: Plan) -> None:
    """With no load and no comparison behind it, a row was equal only if it has been synced."""
    after = 0
    while rows := await repair_queries.due_differences(session, job.id, after, _KEYS_AT_ONCE, healing.of_target):
        hashes = [results.key_hash(max(plan.key_spellings(chunk_requests.unpacked(key)), key=len)) for _, key in rows]
        await repair_queries.doubt_unsynced_rows(session, job.id, [row.id for row in rows], hashes)
        after = rows[-1].id


async def _hold_back(session: Session, job: SnapshotRecord, healing: Healing, first: bool) -> None:
    """Leaves to a person the deletes, and the conflicts, that are too many."""
    if first:
        ((deletes, conflicts),) = await repair_queries.count_due_for_healing(session, job.id)
        rows = job.rows_done - job.missing + job.extra
        healing.waiting_deletes = deletes if are_too_many_deletes(deletes, rows) else 0
        healing.waiting_conflicts = conflicts if conflicts > MAX_CONFLICTS else 0
    await repair_queries.hold_back_differences(
        session, job.id, bool(healing.waiting_deletes), bool(healing.waiting_conflicts)
    )
