"""What the shore does when a rule's source table is altered, or written in a way that the capture cannot follow.

A blocked source keeps only the keys of its changes. A catch-up sends those rows once it resumes.
"""

from __future__ import annotations

from collections.abc import Collection
from datetime import UTC, datetime, timedelta

from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.messages.control import DROPPED, NoticeKind, NoticeMessage
from hawser.core.rows.values import Row
from hawser.core.rules.rules import End
from hawser.core.snapshots.healing import Healing
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord, SnapshotStatus
from hawser.store.db.database import Session
from hawser.store.repairs import halts, healing, repair_queries
from hawser.store.snapshots import chunk_requests, snapshot_queries, snapshots

# A session that keeps writing statements to other tables must not keep the link busy.
_BETWEEN_VERIFICATIONS = timedelta(hours=1)


async def take_notice(session: Session, node: str, rule: str, source: End, since: int, notice: NoticeMessage) -> None:
    if notice.kind in (NoticeKind.GAP, NoticeKind.RESTORED):
        cause, restored = f"On {node}, {notice.reason}", notice.kind == NoticeKind.RESTORED
        await healing.after_gap(session, node, source, Healing(cause=cause, restored=restored), told_by=rule)
        return
    if notice.replaced:
        await _note_replaced(session, node, rule, source, since, notice.replaced_columns)
    jobs = await snapshots.unfinished(session, node, rule)
    if notice.kind == NoticeKind.CHANGED:
        await _verify(session, node, rule, source, jobs)
    elif notice.kind == NoticeKind.RESUMED:
        for job in jobs:
            if job.state == SnapshotStatus.FAILED:
                job.go_on(datetime.now(UTC))
                await snapshots.save_and_signal(session, job, "resumed")
    elif notice.kind in (NoticeKind.BROKEN, NoticeKind.HALTED) and await open_catch_up(
        session, node, rule, source, since
    ):
        await _block(session, node, rule, source, notice)


async def _note_replaced(session: Session, node: str, rule: str, end: End, since: int, columns: list[str]) -> None:
    """A column that was dropped and added again has lost its values on that end, and only the other end has them.

    A two-way rule fills it from there. A one-way rule never writes its source, so it only guards the target's values.
    """
    if not await open_catch_up(session, node, rule, end, since):
        return
    (assignment,) = await snapshot_queries.running_assignments(session, node, rule)
    refill = snapshots.new(assignment, Purpose.LOAD, "shore" if end == "ship" else "ship")
    refill.added, refill.only_values, refill.since = columns, True, min(refill.since, since)
    for job in await snapshots.unfinished(session, node, rule):
        if job.purpose in (Purpose.CATCH_UP, Purpose.RESEND, Purpose.REPAIR) and job.source == end:
            await snapshots.start_over(session, job)
            job.lost = [] if refill.two_way else sorted({*job.lost, *columns})
            await snapshots.save_and_signal(session, job, "interrupted")
    if refill.two_way:
        await snapshots.add(session, [refill])


async def open_catch_up(session: Session, node: str, rule: str, source: End, since: int) -> bool:
    """False if the rule no longer runs that way."""
    jobs = await snapshots.unfinished(session, node, rule)
    if any((job.purpose, job.source) == (Purpose.CATCH_UP, source) for job in jobs):
        return True
    if (assignment := await snapshots.running_assignment(session, node, rule)) is None:
        return False
    job = snapshots.new(assignment, Purpose.CATCH_UP, source)
    job.since = min(job.since, since)
    await snapshots.add(session, [job])
    return True


async def _block(session: Session, node: str, rule: str, source: End, notice: NoticeMessage) -> None:
    is_halt, where = notice.kind == NoticeKind.HALTED, node if source == "ship" else "the shore"
    for job in await snapshots.unfinished(session, node, rule):
        if (job.purpose, job.source) == (Purpose.CATCH_UP, source):
            await snapshots.start_over(session, job)
            if is_halt:
                await halts.halt(session, job, f"On {where}, {notice.reason}.", can_heal=DROPPED not in notice.reason)
            await snapshots.save_and_signal(session, job, "interrupted")
        elif is_halt:
            await snapshots.interrupt(session, job, f"Meanwhile {notice.reason}")


async def _verify(session: Session, node: str, rule: str, source: End, jobs: Collection[SnapshotRecord]) -> None:
    if any(job.phase is None and job.is_whole and job.assignment for job in jobs):
        return
    if assignment := await snapshots.running_assignment(session, node, rule):
        job = snapshots.new(assignment, Purpose.VERIFY, source)
        if last := await repair_queries.last_automatic_verification(session, node, rule, AUTOMATIC):
            job.retry_at, job.reason = last + _BETWEEN_VERIFICATIONS, "Waiting: the last one was under an hour ago."
        await snapshots.add(session, [job])


async def keep(session: Session, node: str | None, rule: str, source: End, keys: Collection[Row]) -> None:
    """With no node, they are the shore's, for any ship that selects them."""
    await repair_queries.seek(
        session, rule, source, Purpose.CATCH_UP, node or "", chunk_requests.packed(keys), [None] * len(keys)
    )
    await _take_keys_again(session, node, rule, source)


async def catch_up_anew(session: Session, node: str, rule: str, source: End, since: int) -> None:
    """For keys that are kept while the rule is not blocked."""
    await open_catch_up(session, node, rule, source, since)
    await _take_keys_again(session, node, rule, source)


async def _take_keys_again(session: Session, node: str | None, rule: str, source: End) -> None:
    """A catch-up that has taken its keys makes another pass. To start over would never end while keys keep coming."""
    for job in map(snapshots.from_row, await repair_queries.catch_ups_to_tell(session, node, rule, source)):
        if job.probes_for or job.phase not in (None, Phase.RESUMING):
            job.has_new_keys = True
            await halts.probe(session, job)
            await snapshots.save(session, job)


async def resume_shore(session: Session, node: str, rule: str) -> None:
    for job in await snapshots.unfinished(session, node, rule):
        if job.keeps:
            job.keeps = False
            await snapshots.save(session, job)
