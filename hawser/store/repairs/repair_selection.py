"""Chooses which of a snapshot's differences it repairs, and describes what that replaces.

A snapshot repairs in rounds. A round first marks differences as due. It then disputes some, which makes each a conflict
instead of a repair, and skips others.
"""

from collections.abc import Sequence

from hawser.core.apply.tolerance import added_positions
from hawser.core.messages.chunks import Mismatch
from hawser.core.rules.conversion import initial_value
from hawser.core.rules.plan import Plan
from hawser.core.snapshots.healing import MAX_CONFLICTS, Healing, are_too_many_deletes
from hawser.core.snapshots.record import Purpose, SnapshotRecord
from hawser.core.snapshots.status_text import repair_effect
from hawser.store.conflicts import conflict_queries
from hawser.store.db import results
from hawser.store.db.database import Session
from hawser.store.repairs import repair_queries, resending
from hawser.store.snapshots import chunk_requests, snapshot_queries

_KEYS_AT_ONCE = 5000


async def summarise_differences(session: Session, snapshot: SnapshotRecord) -> None:
    """Notes which columns a finished comparison found to differ and, for a verification, what a repair would do."""
    snapshot.differing = dict(await repair_queries.count_differing_columns(session, snapshot.id, only_due=False))
    if snapshot.purpose == Purpose.VERIFY:
        snapshot.effect = repair_effect(snapshot, snapshot.differing, snapshot.different, snapshot.extra)


async def start_round(session: Session, snapshot: SnapshotRecord, plan: Plan, first: bool) -> None:
    """Chooses the differences for the snapshot's next round of repairs.

    The first round's `effect` commits with its chunk requests, so that it is on record before anything is written.
    """
    await _mark_due(session, snapshot, first)
    if snapshot.only_given_keys:
        await _dispute_unseen_writes(session, snapshot, plan)
    if snapshot.healing:
        await _limit_to_safe_repairs(session, snapshot, snapshot.healing, plan)
        await _leave_excess_to_a_person(session, snapshot, snapshot.healing, first)
    if first and (snapshot.purpose in (Purpose.REPAIR, Purpose.RESEND) or snapshot.healing):
        due = await repair_queries.count_due(session, snapshot.id)
        columns = dict(await repair_queries.count_differing_columns(session, snapshot.id, only_due=True))
        snapshot.effect = repair_effect(snapshot, columns, due.replaced, due.deleted)
    if snapshot.healing and not snapshot.healing.deletes_due:
        await repair_queries.postpone_deletes(session, snapshot.id)


async def _mark_due(session: Session, snapshot: SnapshotRecord, first: bool) -> None:
    """Marks as due the differences that the snapshot's purpose and options cover."""
    mismatches = []
    if snapshot.purpose != Purpose.SLIDE and not snapshot.only_missing:
        mismatches.append(Mismatch.DIFFERENT)
    if not snapshot.columns:
        mismatches.append(Mismatch.MISSING)
    if snapshot.deletes:
        mismatches.append(Mismatch.EXTRA)
    await repair_queries.mark_due(
        session,
        snapshot.id,
        mismatches,
        only_sought=snapshot.only_given_keys,
        guarded_columns=snapshot.lost if snapshot.purpose == Purpose.REPAIR and not snapshot.deletes else [],
        # No verdict brings a new column, so the first round of its load also goes to the rows that are in conflict.
        # A healing's does too, since their evidence may lack what was written in the gap.
        include_conflicts=first and snapshot.two_way and bool(snapshot.added or snapshot.healing),
        skip_catch_up_keys=snapshot.fills_columns,
    )


async def _dispute_unseen_writes(session: Session, snapshot: SnapshotRecord, plan: Plan) -> None:
    """Disputes the rows of a catch-up or a resend in which the target may have a write that the source has not seen."""
    unfilled = []
    if snapshot.two_way:
        # A load of new columns leaves some rows to this snapshot, and may have ended since.
        unfilled = await conflict_queries.unfilled_columns(session, snapshot.node, snapshot.rule, snapshot.created_at)
    await repair_queries.dispute_differences(session, snapshot.id, snapshot.two_way, [*snapshot.lost, *unfilled])
    if positions := added_positions(plan, unfilled):
        await _dispute_deletes_of_new_values(session, snapshot, plan, positions)


async def _dispute_deletes_of_new_values(
    session: Session, snapshot: SnapshotRecord, plan: Plan, positions: Sequence[int]
) -> None:
    """Disputes the deletes of the target's rows that may have a value in the new columns at those positions.

    Writing such a value made no change, so the source may have deleted the row without having seen it.
    """
    initial = {plan.columns[position].name: initial_value(plan.columns[position]) for position in positions}
    after_id = 0
    while rows := await repair_queries.due_deletes(session, snapshot.id, after_id, _KEYS_AT_ONCE):
        keys = []
        for row in rows:
            values = {}
            if row.target_values:
                unpacked = chunk_requests.unpack_row(session.vault.decrypt(row.target_values))
                values = dict(zip(row.columns or (), unpacked, strict=True))
            if any(name not in values or values[name] != value for name, value in initial.items()):
                keys.append(row.key)
        await snapshot_queries.dispute_keys(session, snapshot.id, keys)
        after_id = rows[-1].id


async def _limit_to_safe_repairs(session: Session, snapshot: SnapshotRecord, healing: Healing, plan: Plan) -> None:
    """Lets a healing repair a row only if the ends were equal there, and only its source can have written it since."""
    if healing.restored:
        await repair_queries.dispute_restored_rows(session, snapshot.id, snapshot.two_way)
    last_comparison = await repair_queries.last_whole_comparison(session, snapshot.id)
    await repair_queries.skip_older_differences(session, snapshot.id, last_comparison)
    if last_comparison is None:
        await _dispute_unsynced_rows(session, snapshot, healing, plan)
    if snapshot.two_way:
        await repair_queries.dispute_rows_in_conflict(session, snapshot.id)
        async for keys in resending.rejected_keys(session, snapshot.node, snapshot.rule, snapshot.target):
            await snapshot_queries.dispute_keys(session, snapshot.id, chunk_requests.pack_keys(keys))


async def _dispute_unsynced_rows(session: Session, snapshot: SnapshotRecord, healing: Healing, plan: Plan) -> None:
    """Disputes or skips the rows that were never synced, for a rule with no load or comparison to show them equal."""
    after_id = 0
    while rows := await repair_queries.due_differences(
        session, snapshot.id, after_id, _KEYS_AT_ONCE, include_missing=healing.of_target
    ):
        hashes = [
            results.key_hash(max(plan.key_spellings(chunk_requests.unpack_row(row.key)), key=len)) for row in rows
        ]
        await repair_queries.dispute_unsynced_rows(session, snapshot.id, [row.id for row in rows], hashes)
        after_id = rows[-1].id


async def _leave_excess_to_a_person(session: Session, snapshot: SnapshotRecord, healing: Healing, first: bool) -> None:
    """Skips all of a healing's deletes, or all of its conflicts, if its first round has too many of them."""
    if first:
        due = await repair_queries.count_due_for_healing(session, snapshot.id)
        target_rows = snapshot.rows_done - snapshot.missing + snapshot.extra
        healing.waiting_deletes = due.deletes if are_too_many_deletes(due.deletes, target_rows) else 0
        healing.waiting_conflicts = due.conflicts if due.conflicts > MAX_CONFLICTS else 0
    await repair_queries.skip_differences(
        session, snapshot.id, deletes=bool(healing.waiting_deletes), conflicts=bool(healing.waiting_conflicts)
    )
