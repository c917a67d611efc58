"""Takes a ship out of the fleet for good, and accounts for what it leaves unfinished."""

from hawser.core.base.errors import InvalidInputError, StaleRequestError
from hawser.core.conflicts.states import State
from hawser.core.operator.operating import Retirement, RetirementWish
from hawser.store.conflicts import conflict_queries, conflicts
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.db.signals import signal_conflicts, signal_deliveries
from hawser.store.nodes import identity, node_queries
from hawser.store.operator import operator_queries, status
from hawser.store.rules import assignments, rule_queries

_WAY_OUT = {
    State.AUTO_ARBITRATING: State.AWAITING_MANUAL,
    State.DECIDED: State.EXPIRED,
    State.NOTIFIED: State.EXPIRED,
}


async def retire(session: Session, node: str, wish: RetirementWish, person: str) -> Retirement:
    await identity.require_node(session, node)
    await rule_queries.lock_rules(session)
    if (await node_queries.lock_lineage(session, node))[0].retired:
        raise InvalidInputError(f"{node} is retired already.")
    found = await status.read_status(session, [node])
    open_conflicts = [identifier for (identifier,) in await conflict_queries.open_conflicts_of(session, node)]
    account = Retirement(
        id=node,
        changes={it.rule: it.pending_events for it in found.flows if it.pending_events and it.direction == "up"},
        commands={it.rule: it.pending_events for it in found.flows if it.pending_events and it.direction == "down"},
        conflicts=len(open_conflicts),
        online=found.nodes[0].online,
        last_seen=found.nodes[0].last_seen,
    )
    if wish.dry_run:
        return account
    if await node_queries.has_inbox(session, node):
        raise StaleRequestError(f"The shore is still applying changes of {node}. See: hawser status --node {node}")
    if not (wish.abandon or account.is_clear):
        raise StaleRequestError(f"{account} Run `hawser wait --node {node}` first, or give that up with --abandon.")
    for identifier in open_conflicts:
        case = await conflicts.read(session, Plans(), identifier)
        while case.state not in (State.CANCELLED, State.EXPIRED):
            case.move(_WAY_OUT.get(case.state, State.CANCELLED))
        case.decided_by, case.reason, case.diverged = case.decided_by or person, "Its ship was retired.", True
        await conflicts.save(session, case)
    await operator_queries.retire_node(session, node, account.commands)
    await identity.revoke(session, node, person)
    await assignments.offer(session, node)
    await operator_queries.end_assignments(session, node)
    await journal.set_alerts(session, node, "", [])
    await signal_conflicts(session, "operator_acted", open_conflicts)
    await signal_deliveries(session, "results_recorded", [node])
    await db_queries.audit(session, person, "node.retire", node, None, f"node {node}", f"{wish.reason} {account}")
    return account
