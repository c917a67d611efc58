"""Takes a ship out of the fleet for good, and accounts for what it leaves unfinished."""

from hawser.core.base.errors import InvalidInputError, StaleRequestError
from hawser.core.conflicts.states import State
from hawser.core.link.backlog_stats import Direction
from hawser.core.operator.operating import Flow, Retirement, RetirementWish
from hawser.store.conflicts import conflict_queries, conflicts
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.signals import signal_conflicts, signal_deliveries
from hawser.store.nodes import identity, node_queries
from hawser.store.operator import operator_queries, status
from hawser.store.rules import assignments, rule_queries

_NEXT_STATE = {
    State.AUTO_ARBITRATING: State.AWAITING_MANUAL,
    State.DECIDED: State.EXPIRED,
    State.NOTIFIED: State.EXPIRED,
}
"""The next state on the way to closing a conflict, for each state that does not go straight to CANCELLED."""


async def retire(session: Session, node: str, request: RetirementWish, person: str) -> Retirement:
    """Retires a ship, unless this is a dry run, and returns what it leaves unfinished.

    Raises if there is unfinished work and the request does not abandon it.
    """
    await identity.require_node(session, node)
    await rule_queries.lock_rules(session)
    if (await node_queries.lock_recovery_state(session, node)).retired:
        raise InvalidInputError(f"{node} is retired already.")
    current = await status.read_status(session, [node])
    open_conflicts = await conflict_queries.open_conflicts_of(session, node)
    account = Retirement(
        id=node,
        changes=_pending_by_rule(current.flows, "up"),
        commands=_pending_by_rule(current.flows, "down"),
        conflicts=len(open_conflicts),
        online=current.nodes[0].online,
        last_seen=current.nodes[0].last_seen,
    )
    if request.dry_run:
        return account
    if await node_queries.has_inbox(session, node):
        raise StaleRequestError(f"The shore is still applying changes of {node}. See: hawser status --node {node}")
    if not (request.abandon or account.is_clear):
        raise StaleRequestError(f"{account} Run `hawser wait --node {node}` first, or give that up with --abandon.")
    for identifier in open_conflicts:
        await _abandon_conflict(session, identifier, person)
    await operator_queries.retire_node(session, node, account.commands)
    await identity.revoke(session, node, person)
    await assignments.offer(session, node)
    await operator_queries.end_assignments(session, node)
    await journal.set_alerts(session, node, "", [])
    await signal_conflicts(session, "operator_acted", open_conflicts)
    await signal_deliveries(session, "results_recorded", [node])
    await db_queries.audit(session, person, "node.retire", node, None, f"node {node}", f"{request.reason} {account}")
    return account


def _pending_by_rule(flows: list[Flow], direction: Direction) -> dict[str, int]:
    return {flow.rule: flow.pending_events for flow in flows if flow.pending_events and flow.direction == direction}


async def _abandon_conflict(session: Session, identifier: int, person: str) -> None:
    """Closes a conflict as cancelled or expired, and records that the two ends' rows may still differ."""
    conflict = await conflicts.read(session, PlanCache(), identifier)
    while conflict.state not in (State.CANCELLED, State.EXPIRED):
        conflict.move(_NEXT_STATE.get(conflict.state, State.CANCELLED))
    conflict.decided_by = conflict.decided_by or person
    conflict.reason = "Its ship was retired."
    conflict.diverged = True
    await conflicts.save(session, conflict)
