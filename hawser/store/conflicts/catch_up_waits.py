"""Keeps an automatic verdict waiting while a catch-up of a related rule may still bring what it depends on."""

from datetime import datetime

from hawser.core.apply.cascades import cascading_rules
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.conflicts.states import Ruling, arbitrate
from hawser.core.snapshots.record import Purpose
from hawser.store.conflicts import conflict_queries
from hawser.store.conflicts.conflicts import UNSURE_PARENT
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.snapshots import snapshots


async def review_catch_ups(session: Session, plans: Plans, case: ConflictRecord, now_utc: datetime) -> None:
    """Goes on waiting, or gives a person the child whose parent no healing has shown to be one record."""
    case.arrived = not await _awaits_catch_up(session, plans, case, now_utc)
    evidence, postponed = case.evidence, case.evidence.postponed
    is_due = case.arrived and evidence.uncaptured_on and not (case.blocked_by or evidence.obstacle)
    parents = postponed.parents if is_due and postponed and postponed.end == "ship" else ()
    # A comparison leaves out a row whose write is still on its way, so only the ship's answer can show a collision.
    if parents and await conflict_queries.has_unanswered_write(session, case.node, parents):
        case.evidence = evidence._replace(obstacle=UNSURE_PARENT)


async def _awaits_catch_up(session: Session, plans: Plans, case: ConflictRecord, now_utc: datetime) -> bool:
    """A parent's catch-up may show that it is another record. During a child's, a delete would only expire."""
    table, postponed = case.plan.assignment.target, case.evidence.postponed
    if not (case.plan.rule.two_way and table.related and case.has_evidence):
        return False
    jobs = [job for job in await snapshots.unfinished(session, case.node) if job.purpose == Purpose.CATCH_UP]
    parents = set(map(str, table.parents)) if postponed and postponed.has_parents else set()
    if any(job.two_way and job.shore_table in parents for job in jobs):
        return True
    if not (jobs and _would_delete(case, now_utc)):
        return False
    below = cascading_rules(case.plan, await plans.running(session, case.node))
    return any(job.rule in below for job in jobs)


def _would_delete(case: ConflictRecord, now_utc: datetime) -> bool:
    ruling = arbitrate(case.plan, case.evidence, now_utc)
    return isinstance(ruling, Ruling) and (ruling.row is None or case.evidence.outside_scope)
