"""Keeps a conflict waiting while another conflict, or a catch-up of a related rule, may change its outcome."""

from datetime import datetime

from hawser.core.apply.cascades import cascading_rules
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.conflicts.ruling import BOTH, Ruling, arbitrate
from hawser.core.snapshots.record import Purpose, SnapshotRecord
from hawser.store.conflicts import conflict_queries
from hawser.store.conflicts.conflicts import OUTSIDE_PARENT, UNSURE_PARENT, related
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.snapshots import snapshots


async def review_related_conflicts(session: Session, conflict: ConflictRecord) -> None:
    """Blocks a postponed change behind a related conflict, or leaves it to a person if its parent has lost in one."""
    node, postponed = conflict.node, conflict.evidence.postponed
    conflict.blocked_by = await related(session, conflict, waiting=conflict.id)
    if postponed and postponed.parents and not conflict.evidence.obstacle:
        parents, end, rule = postponed.parents, postponed.end, conflict.plan.rule.name
        if lost := await conflict_queries.lost_parent(
            session, node, parents, conflict.since, end, postponed.ship_seq, rule
        ):
            why = f"It belongs to the {end}'s record in conflict {lost}, which that verdict did not keep."
            if (await conflict_queries.taken_in(session, lost)) == BOTH:
                why = f"It belongs to the ship's record in conflict {lost}, and has not yet followed it to its new key."
            conflict.evidence = conflict.evidence._replace(obstacle=why)
        elif not conflict.blocked_by and await conflict_queries.has_collision(session, node, parents, [], None):
            conflict.evidence = conflict.evidence._replace(obstacle=UNSURE_PARENT)
    if conflict.evidence.obstacle and not await _meets_another_ships_parent(session, conflict):
        conflict.blocked_by = None


async def _meets_another_ships_parent(session: Session, conflict: ConflictRecord) -> bool:
    """Tells whether a child's parent is outside the scope only because another ship's record has the same key.

    A person who took the child before the parent's verdict would attach it to that other record.
    """
    postponed = conflict.evidence.postponed
    if not (conflict.blocked_by and postponed and conflict.evidence.obstacle == OUTSIDE_PARENT):
        return False
    return await conflict_queries.has_collision(session, conflict.node, postponed.parents, [], None)


async def review_parent_collisions(session: Session, conflict: ConflictRecord) -> None:
    """Holds back a verdict that keeps both records while the ship has another record under a parent's key.

    The shore's record would otherwise become a child of that one on the ship.
    """
    node, parents = conflict.node, conflict.evidence.shore_parents
    conflict.blocked_by = None
    if parents and await conflict_queries.has_collision(session, node, parents, [], None):
        conflict.blocked_by = await conflict_queries.related_conflict(
            session, node, conflict.identity, conflict.id, [], False, parents
        )


async def review_catch_ups(session: Session, plans: PlanCache, conflict: ConflictRecord, now_utc: datetime) -> None:
    """Waits for related catch-ups. A child whose parent they have not shown to be one record then goes to a person."""
    conflict.backlog_arrived = not await _awaits_catch_up(session, plans, conflict, now_utc)
    evidence, postponed = conflict.evidence, conflict.evidence.postponed
    is_due = conflict.backlog_arrived and evidence.uncaptured_on and not (conflict.blocked_by or evidence.obstacle)
    parents = postponed.parents if is_due and postponed and postponed.end == "ship" else ()
    # A comparison leaves out a row whose write is still on its way, so only the ship's answer can show a collision.
    if parents and await conflict_queries.has_unanswered_write(session, conflict.node, parents):
        conflict.evidence = evidence._replace(obstacle=UNSURE_PARENT)


async def _awaits_catch_up(session: Session, plans: PlanCache, conflict: ConflictRecord, now_utc: datetime) -> bool:
    """Tells whether a catch-up must end first.

    That of a parent may show that the parent is another record. During that of a child, a delete would only expire.
    """
    table, postponed = conflict.plan.assignment.target, conflict.evidence.postponed
    if not (conflict.plan.rule.two_way and table.related and conflict.has_evidence):
        return False
    catch_ups = await _running_catch_ups(session, conflict.node)
    parents = set(map(str, table.parents)) if postponed and postponed.has_parents else set()
    if any(snapshot.two_way and snapshot.shore_table in parents for snapshot in catch_ups):
        return True
    if not (catch_ups and _would_delete(conflict, now_utc)):
        return False
    below = cascading_rules(conflict.plan, await plans.running(session, conflict.node))
    return any(snapshot.rule in below for snapshot in catch_ups)


async def _running_catch_ups(session: Session, node: str) -> list[SnapshotRecord]:
    return [snapshot for snapshot in await snapshots.unfinished(session, node) if snapshot.purpose == Purpose.CATCH_UP]


def _would_delete(conflict: ConflictRecord, now_utc: datetime) -> bool:
    ruling = arbitrate(conflict.plan, conflict.evidence, now_utc)
    return isinstance(ruling, Ruling) and (ruling.row is None or conflict.evidence.outside_scope)
