"""Lets the conflicts of child rows go on once a verdict on their parent's key clash has kept the ship's record."""

from hawser.core.conflicts.record import ConflictRecord
from hawser.store.conflicts import conflict_queries, conflicts
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.signals import signal_conflicts


def has_changed_parent(conflict: ConflictRecord) -> bool:
    """Returns whether the verdict has given the ship's record a new key, or the key that another ship's record had."""
    evidence, verdict = conflict.evidence, conflict.verdict
    took_ship = verdict is not None and verdict.ruling.taken == "ship"
    return bool(conflict.new_key) or (took_ship and evidence.two_inserts and evidence.outside_scope)


async def release_children(session: Session, plans: PlanCache, parent: ConflictRecord) -> None:
    """Has each postponed change that once referred to the parent's key judged again, by what it refers to now."""
    table = str(parent.plan.rule.shore_table)
    released = []
    for child in await conflicts.read_all(
        session, plans, await conflict_queries.postponed_near(session, parent.node, table)
    ):
        if (postponed := child.evidence.postponed) and parent.identity in postponed.parents:
            child.evidence = child.evidence.with_unknown_parents()
            child.reconsider()
            await conflicts.save(session, child)
            released.append(child.id)
    await signal_conflicts(session, "unblocked", released)
