"""Completes a verdict's row: with the columns that are newer than it, and with descendants that one end lacks."""

from hawser.core.apply.cascades import cascading_rules
from hawser.core.conflicts.evidence import ObservedRow
from hawser.core.conflicts.record import ConflictRecord, Verdict
from hawser.core.rules.conversion import shared_positions
from hawser.core.rules.rules import End
from hawser.core.rules.versions import RequiredLoad
from hawser.core.snapshots.record import Purpose
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.snapshots import snapshots


async def complete(session: Session, plans: Plans, case: ConflictRecord, verdict: Verdict) -> None:
    if not verdict.ruling.row:
        await _check_orphans(session, plans, case, verdict)
        return
    await _fill_newer_columns(session, plans, case, verdict)
    evidence = verdict.evidence
    ends: tuple[tuple[End, End, ObservedRow | None], ...] = (
        ("ship", "shore", evidence.shore),
        ("shore", "ship", evidence.ship),
    )
    for source, target, theirs in ends:
        has_row = bool(theirs and theirs.row)
        if target in case.evidence.deleted_on or not (has_row or evidence.postponed):
            # An end that has inserted the key again may have meant its old descendants to go.
            await _restore_descendants(session, plans, case, source, has_row and verdict.ruling.taken != source)
    if _may_have_moved_new_row(case, verdict):
        # Its children may have reached the shore before it. The ship has lost them, so each becomes a conflict.
        await _restore_descendants(session, plans, case, "shore", disputes=False)


def _may_have_moved_new_row(case: ConflictRecord, verdict: Verdict) -> bool:
    """Whether a person has set values in a row that only the ship had, which can give it to another ship."""
    ship, shore = verdict.evidence.ship, verdict.evidence.shore
    is_new = bool(ship and ship.row) and not (shore and shore.row)
    return is_new and bool(case.plan.rule.node_references) and verdict.ruling.row != (ship and ship.row)


async def _check_orphans(session: Session, plans: Plans, case: ConflictRecord, verdict: Verdict) -> None:
    """After a gap, the end that never had the row may have taken its children, since a healing was to bring it."""
    evidence = verdict.evidence
    source: End = "ship" if evidence.ship and evidence.ship.row else "shore"
    for plan in await plans.running(session, case.node) if evidence.uncaptured_on else ():
        if case.plan.rule.shore_table in plan.assignment.target.parents and plan.rule.sent_by(source):
            await snapshots.check_orphans(session, case.node, plan.rule.name, source)


async def _fill_newer_columns(session: Session, plans: Plans, case: ConflictRecord, verdict: Verdict) -> None:
    """The load of a column that the verdict's version lacks may have passed this key, or left it to the conflict."""
    if (assignment := await snapshots.running_assignment(session, case.node, case.plan.rule.name)) is None:
        return
    plan = await plans.one(session, assignment["id"])
    had = shared_positions(await plans.one(session, verdict.assignment or case.plan.assignment.id), plan).values()
    added = [column.name for at, column in enumerate(plan.columns) if at not in had]
    if not added:
        return
    waiting = [job for job in await snapshots.unfinished(session, case.node, plan.rule.name) if job.phase is None]
    if not any(job.only_values == plan.rule.two_way and set(added) <= set(job.added) for job in waiting):
        source: End = "shore" if plan.rule.two_way else plan.rule.source
        await snapshots.add(session, snapshots.loads_for(assignment, RequiredLoad(source, False, added)))


async def _restore_descendants(
    session: Session, plans: Plans, case: ConflictRecord, source: End, disputes: bool
) -> None:
    """A cascade is not in the binlog, so the source still has those rows. A repair sends the missing ones."""
    names = cascading_rules(case.plan, await plans.running(session, case.node)) if case.plan.rule.two_way else []
    waiting = await snapshots.unfinished(session, case.node) if names else []
    alike = (job for job in waiting if job.only_missing and (job.source, job.disputes) == (source, disputes))
    due = {job.rule for job in alike if job.phase is None}
    jobs = []
    for rule in names:
        if rule not in due and (assignment := await snapshots.running_assignment(session, case.node, rule)):
            jobs.append(snapshots.new(assignment, Purpose.REPAIR, source))
            jobs[-1].only_missing, jobs[-1].disputes = True, disputes
    await snapshots.add(session, jobs)
