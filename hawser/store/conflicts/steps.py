"""The steps of a conflict that need only PostgreSQL. The caller holds the node's lock."""

from collections.abc import Sequence
from datetime import datetime

from hawser.core.conflicts.record import ConflictRecord
from hawser.core.conflicts.states import State
from hawser.store.conflicts import ancestors, conflicts
from hawser.store.conflicts.waits import review_catch_ups, review_parent_collisions, review_related_conflicts
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache


async def escalate(session: Session, candidates: Sequence[ConflictRecord], now: datetime) -> None:
    """Marks those of one rule's conflicts that have become overdue, and raises the rule's alert."""
    overdue = [conflict for conflict in candidates if conflict.escalate_in_seconds(now) == 0]
    for conflict in overdue:
        conflict.overdue = True
        await conflicts.save(session, conflict)
    if overdue:
        await conflicts.review_overdue(session, overdue[0])


async def advance(
    session: Session, plans: PlanCache, conflict: ConflictRecord, now: datetime, all_steps: bool = False
) -> None:
    """Makes the next transition that needs no person and no MySQL, or all such transitions, if any is due."""
    state, summary, had_verdict = conflict.state, conflict.summary, conflict.verdict is not None
    was_released = state == State.AWAITING_MANUAL and conflict.evidence.parent_resets
    if (state == State.DETECTED and conflict.deferrals) or was_released:
        await review_related_conflicts(session, conflict)
    elif state == State.DECIDED and conflict.new_key:
        await review_parent_collisions(session, conflict)
    await ancestors.find_ancestor(session, plans, conflict)
    if state == State.DETECTED and conflict.backlog_arrived:
        await review_catch_ups(session, plans, conflict, now)
    while conflict.advance(now) and all_steps:
        pass
    if (conflict.state, conflict.summary) != (state, summary):
        await conflicts.save(session, conflict)
    if conflict.verdict and not had_verdict:
        await conflicts.audit(session, conflict)
