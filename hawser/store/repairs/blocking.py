"""What the shore does when a rule's source table is altered, or written in a way that the capture cannot follow.

A blocked source keeps only the keys of its changes. A catch-up sends those rows once the source resumes. Wherever it
appears, `since` is the earliest assignment that a new snapshot may run under.
"""

from __future__ import annotations

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.messages.control import DROPPED, NoticeKind, NoticeMessage
from hawser.core.rows.values import Row
from hawser.core.rules.conversion import shared_positions
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.core.snapshots import status_text
from hawser.core.snapshots.healing import Healing, with_timestamp
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord, SnapshotStatus
from hawser.store.db.database import Session
from hawser.store.repairs import halts, healing, repair_queries
from hawser.store.repairs.repair_queries import ANY_SHIP
from hawser.store.snapshots import chunk_requests, snapshot_queries, snapshots

# A MySQL session that keeps writing statements to other tables must not keep the link busy.
_BETWEEN_VERIFICATIONS = timedelta(hours=1)


async def handle_notice(session: Session, node: str, rule: str, source: End, since: int, notice: NoticeMessage) -> None:
    """Starts, interrupts or resumes a rule's snapshots, according to what has happened to its table on the source."""
    if notice.kind in (NoticeKind.GAP, NoticeKind.RESTORED):
        gap = Healing(cause=f"On {node}, {notice.reason}", restored=notice.kind == NoticeKind.RESTORED)
        await healing.after_gap(session, node, source, gap, reporting_rule=rule)
        return
    if notice.replaced:
        await _handle_replaced_columns(session, node, rule, source, since, notice.replaced_columns)
    unfinished = await snapshots.unfinished(session, node, rule)
    if notice.kind == NoticeKind.CHANGED:
        await _start_verification(session, node, rule, source, unfinished)
    elif notice.kind == NoticeKind.RESUMED:
        for snapshot in unfinished:
            if snapshot.state == SnapshotStatus.FAILED:
                snapshot.resume(datetime.now(UTC))
                await snapshots.save_and_signal(session, snapshot, "resumed")
    elif notice.kind in (NoticeKind.BROKEN, NoticeKind.HALTED) and await open_catch_up(
        session, node, rule, source, since
    ):
        await _block(session, node, rule, source, notice)


async def _handle_replaced_columns(
    session: Session, node: str, rule: str, end: End, since: int, columns: list[str]
) -> None:
    """Protects the values of columns that were dropped and added again on one end. Only the other end still has them.

    A two-way rule loads them from there. A one-way rule never writes its source, so it only guards the target's values.
    """
    if not await open_catch_up(session, node, rule, end, since):
        return
    (assignment,) = await snapshot_queries.running_assignments(session, node, rule)
    refill = snapshots.new(assignment, Purpose.LOAD, "shore" if end == "ship" else "ship")
    refill.added = columns
    refill.only_values = True
    refill.since = min(refill.since, since)
    for snapshot in await snapshots.unfinished(session, node, rule):
        if snapshot.purpose in (Purpose.CATCH_UP, Purpose.RESEND, Purpose.REPAIR) and snapshot.source == end:
            await snapshots.start_over(session, snapshot)
            snapshot.lost = [] if refill.two_way else sorted({*snapshot.lost, *columns})
            await snapshots.save_and_signal(session, snapshot, "interrupted")
    if refill.two_way:
        await snapshots.add(session, [refill])


async def open_catch_up(session: Session, node: str, rule: str, source: End, since: int) -> bool:
    """Adds a catch-up from that source, unless the rule has one. Returns False if the node no longer runs the rule."""
    unfinished = await snapshots.unfinished(session, node, rule)
    if any((snapshot.purpose, snapshot.source) == (Purpose.CATCH_UP, source) for snapshot in unfinished):
        return True
    if (assignment := await snapshots.running_assignment(session, node, rule)) is None:
        return False
    catch_up = snapshots.new(assignment, Purpose.CATCH_UP, source)
    catch_up.since = min(catch_up.since, since)
    await snapshots.add(session, [catch_up])
    return True


async def _block(session: Session, node: str, rule: str, source: End, notice: NoticeMessage) -> None:
    """Starts the source's catch-up over. A halt also halts that catch-up, and interrupts the rule's other snapshots."""
    is_halt = notice.kind == NoticeKind.HALTED
    for snapshot in await snapshots.unfinished(session, node, rule):
        if (snapshot.purpose, snapshot.source) == (Purpose.CATCH_UP, source):
            await snapshots.start_over(session, snapshot)
            if is_halt:
                cause = f"On {status_text.name_of(snapshot, source)}, {notice.reason}."
                await halts.halt(session, snapshot, cause, can_heal=DROPPED not in notice.reason)
            await snapshots.save_and_signal(session, snapshot, "interrupted")
        elif is_halt:
            await snapshots.interrupt(session, snapshot, f"Meanwhile {notice.reason}")


async def _start_verification(
    session: Session, node: str, rule: str, source: End, unfinished: Collection[SnapshotRecord]
) -> None:
    """Adds a verification, unless a snapshot that will compare every row is about to start."""
    if any(snapshot.phase is None and snapshot.compares_everything and snapshot.assignment for snapshot in unfinished):
        return
    if assignment := await snapshots.running_assignment(session, node, rule):
        verification = snapshots.new(assignment, Purpose.VERIFY, source)
        if last_at := await repair_queries.last_automatic_verification(session, node, rule, AUTOMATIC):
            verification.retry_at = last_at + _BETWEEN_VERIFICATIONS
            verification.reason = "Waiting: the last automatic verification was under an hour ago."
        await snapshots.add(session, [verification])


async def keep_keys(session: Session, node: str | None, rule: str, source: End, keys: Collection[Row]) -> None:
    """Stores keys for the rule's catch-up. With no node, they are the shore's, for any ship that selects them."""
    await repair_queries.add_sought_keys(
        session, rule, source, Purpose.CATCH_UP, node or ANY_SHIP, chunk_requests.pack_keys(keys), [None] * len(keys)
    )
    await _request_another_pass(session, node, rule, source)


async def allow_for_new_key(session: Session, catch_up: SnapshotRecord, earliest: Plan, plan: Plan) -> None:
    """Lets a catch-up send any row that differs if the rule's key has changed, since the kept keys then find no row."""
    shared = shared_positions(earliest, plan)
    if earliest.key_width != plan.key_width or any(shared.get(part) != part for part in range(plan.key_width)):
        any_key = chunk_requests.pack_keys([()])
        await repair_queries.add_sought_keys(
            session, catch_up.rule, catch_up.source, Purpose.CATCH_UP, catch_up.node, any_key, [None]
        )


async def ensure_catch_up_pass(session: Session, node: str, rule: str, source: End, since: int) -> None:
    """Makes sure that a catch-up repairs the keys that were kept while the rule was not blocked."""
    await open_catch_up(session, node, rule, source, since)
    await _request_another_pass(session, node, rule, source)


async def heal_unknown_move(session: Session, node: str, rule: str, source: End) -> None:
    """Turns a rule's catch-up into a healing, after a parent's move whose rows intake could not name.

    Unlike a plain catch-up, a healing also deletes rows that it was not given the keys of.
    """
    for snapshot in await snapshots.unfinished(session, node, rule):
        if (snapshot.purpose, snapshot.source) == (Purpose.CATCH_UP, source) and not snapshot.healing:
            await snapshots.start_over(session, snapshot)
            cause = "a parent row may have moved, around DDL or in a write that was not logged whole."
            snapshot.healing = Healing(cause=f"On {status_text.name_of(snapshot, source)}, {with_timestamp(cause)}")
            await snapshots.save_and_signal(session, snapshot, "interrupted")
            await healing.seek_all_keys(session, [snapshot])


async def _request_another_pass(session: Session, node: str | None, rule: str, source: End) -> None:
    """Tells each catch-up that has already taken its keys, or that waits for a probe, that there are new keys.

    The catch-up then makes another pass. If it started over instead, it would never end while keys keep coming.
    """
    for row in await repair_queries.catch_ups_without_new_keys(session, node, rule, source):
        catch_up = snapshots.from_row(row)
        if catch_up.probes_for or catch_up.phase not in (None, Phase.RESUMING):
            catch_up.has_new_keys = True
            await halts.start_probe(session, catch_up)
            await snapshots.save(session, catch_up)


async def resume_shore(session: Session, node: str, rule: str) -> None:
    """Records that the shore no longer keeps the rule's changes back from that ship."""
    for snapshot in await snapshots.unfinished(session, node, rule):
        if snapshot.keeps:
            snapshot.keeps = False
            await snapshots.save(session, snapshot)
