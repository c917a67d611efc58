"""Starts the snapshots that a verdict makes necessary: for newer columns, and for descendants that one end lacks."""

from hawser.core.apply.cascades import cascading_rules
from hawser.core.conflicts.evidence import ObservedRow
from hawser.core.conflicts.record import ConflictRecord, Verdict
from hawser.core.rules.conversion import shared_positions
from hawser.core.rules.rules import End
from hawser.core.rules.versions import RequiredLoad
from hawser.core.snapshots.record import Purpose
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.snapshots import snapshots


async def complete(session: Session, plans: PlanCache, conflict: ConflictRecord, verdict: Verdict) -> None:
    """Starts whatever must follow a verdict that has been applied."""
    if not verdict.ruling.row:
        await _check_orphans(session, plans, conflict, verdict)
        return
    await _fill_newer_columns(session, plans, conflict, verdict)
    evidence = verdict.evidence
    ends: tuple[tuple[End, End, ObservedRow | None], ...] = (
        ("ship", "shore", evidence.shore),
        ("shore", "ship", evidence.ship),
    )
    for source, target, theirs in ends:
        has_row = bool(theirs and theirs.row)
        if target in conflict.evidence.deleted_on or not (has_row or evidence.postponed):
            # An end that has inserted the key again may have meant its old descendants to go.
            await _restore_descendants(session, plans, conflict, source, has_row and verdict.ruling.taken != source)
    if _may_have_moved_new_row(conflict, verdict):
        # Its children may have reached the shore before it. The ship has lost them, so each becomes a conflict.
        await _restore_descendants(session, plans, conflict, "shore", disputes=False)


def _may_have_moved_new_row(conflict: ConflictRecord, verdict: Verdict) -> bool:
    """Tells whether a person has set values in a row that only the ship had, which can give it to another ship."""
    ship, shore = verdict.evidence.ship, verdict.evidence.shore
    is_new = bool(ship and ship.row) and not (shore and shore.row)
    return is_new and conflict.plan.selects_by_node and verdict.ruling.row != (ship and ship.row)


async def _check_orphans(session: Session, plans: PlanCache, conflict: ConflictRecord, verdict: Verdict) -> None:
    """Looks for the children of a deleted row. After a gap, the end that never had the row may have applied them.

    It did so because a healing was to bring their parent.
    """
    evidence = verdict.evidence
    source: End = "ship" if evidence.ship and evidence.ship.row else "shore"
    for plan in await plans.running(session, conflict.node) if evidence.uncaptured_on else ():
        if conflict.plan.rule.shore_table in plan.assignment.target.parents and plan.rule.sent_by(source):
            await snapshots.check_orphans(session, conflict.node, plan.rule.name, source)


async def _fill_newer_columns(session: Session, plans: PlanCache, conflict: ConflictRecord, verdict: Verdict) -> None:
    """Loads the columns that the verdict's version lacks. Their earlier load may have left this row to its conflict."""
    if (assignment := await snapshots.running_assignment(session, conflict.node, conflict.plan.rule.name)) is None:
        return
    plan = await plans.one(session, assignment.id)
    had = shared_positions(await plans.one(session, verdict.assignment or conflict.plan.assignment.id), plan).values()
    added = [column.name for at, column in enumerate(plan.columns) if at not in had]
    if not added:
        return
    waiting = [
        snapshot
        for snapshot in await snapshots.unfinished(session, conflict.node, plan.rule.name)
        if snapshot.phase is None
    ]
    if not any(snapshot.only_values == plan.rule.two_way and set(added) <= set(snapshot.added) for snapshot in waiting):
        source: End = "shore" if plan.rule.two_way else plan.rule.source
        await snapshots.add(session, snapshots.loads_for(assignment, RequiredLoad(source, False, added)))


async def _restore_descendants(
    session: Session, plans: PlanCache, conflict: ConflictRecord, source: End, disputes: bool
) -> None:
    """Starts repairs that send back the rows that a cascade, which no binlog has, deleted on the other end."""
    names = (
        cascading_rules(conflict.plan, await plans.running(session, conflict.node))
        if conflict.plan.rule.two_way
        else []
    )
    waiting = await snapshots.unfinished(session, conflict.node) if names else []
    alike = (
        snapshot
        for snapshot in waiting
        if snapshot.only_missing and (snapshot.source, snapshot.disputes) == (source, disputes)
    )
    due = {snapshot.rule for snapshot in alike if snapshot.phase is None}
    repairs = []
    for rule in names:
        if rule not in due and (assignment := await snapshots.running_assignment(session, conflict.node, rule)):
            repairs.append(snapshots.new(assignment, Purpose.REPAIR, source))
            repairs[-1].only_missing, repairs[-1].disputes = True, disputes
    await snapshots.add(session, repairs)
