"""Where one row is: its changes, commands and conflicts, and the flows that may still hold more of them."""

from collections.abc import Sequence

from hawser.core.apply.streams import PARKED_PREFIX, Stream
from hawser.core.conflicts.states import State
from hawser.core.messages import wire
from hawser.core.messages.control import is_control_message
from hawser.core.operator.arbitration import ConflictQuery
from hawser.core.operator.operating import Event, EventQuery, Flow
from hawser.core.operator.overview import LABEL_BY_RESULT, Label, RowQuery, Whereabout, Whereabouts
from hawser.store.conflicts import arbitration
from hawser.store.db import events
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.db.results import ChangeReceipt
from hawser.store.operator import operator_queries, status
from hawser.store.rules.assignments import OFFLINE_AFTER
from hawser.store.uplink.inbox import SHARDS

_SEARCHED_BYTES = 32 << 20
_UNSEEN_NODES = 3
"""Explained at once, since each costs a whole status."""
_UNDECIDED = (State.DETECTED, State.AUTO_ARBITRATING, State.AWAITING_MANUAL)


async def find(session: Session, plans: Plans, query: RowQuery) -> Whereabouts:
    # In the order that a change moves in, so that one that moves meanwhile is seen twice rather than never.
    received, unsearched = ([], set[str]()) if query.page else await _in_inbox(session, plans, query)
    page = await events.find(session, plans, EventQuery(**dict(query)), unfinished=True)
    finished = {each.id for each in page.events}
    found = [*(each for each in received if each.id not in finished), *page.events]
    conflicts = await arbitration.find(session, ConflictQuery(rule=query.rule, node=query.node, key=query.key))
    conflict_workflows = {conflict.id: conflict.workflow for conflict in conflicts}
    undecided: set[int] = set()
    for each in conflicts:
        # Newest first. The evidence of an expired one has gone to its successor.
        if each.state in _UNDECIDED or each.superseded_by in undecided:
            undecided.add(each.id)
    nodes = list({each.node for each in found if each.node})
    ships = {row.node: row for row in await operator_queries.row_ships(session, query.rule, nodes, SHARDS)}
    waiting = sorted({each.node for each in found if each.node and not each.result})
    unseen = await _unseen(session, query, nodes, unsearched)
    flows = await _flows(session, query.rule, [*waiting[:_UNSEEN_NODES], *unseen[:_UNSEEN_NODES]])
    reasons = {(flow.node, flow.direction): flow.reason for flow in flows}

    def placed(event: Event) -> Whereabout:
        ship, is_command, reason = ships.get(event.node), "@" in event.id, event.reason
        if event.result:
            label = LABEL_BY_RESULT[event.result]
        else:
            _, _, seq = events.parse_id(event.id, None)
            arrived = event.direction == "up" or (is_command and ship and seq <= ship.received)
            label = Label.RECEIVED if arrived else Label.TO_SEND
            reason = reason or reasons.get((event.node or "", event.direction))
        if event.conflict in undecided:
            label = Label.AWAITING_VERDICT
        workflow = f"pump/inbox-{ship.shard}" if ship and event.direction == "up" else "pump/queue"
        if event.conflict:
            workflow = conflict_workflows.get(event.conflict, f"conflict/{event.conflict}")
        elif is_command:
            workflow = f"delivery/{event.node}"
        return Whereabout(**{**dict(event), "reason": reason}, label=label, workflow=workflow)

    return Whereabouts(
        events=list(map(placed, found)),
        next_page=page.next_page,
        conflicts=conflicts,
        unseen=[flow for flow in flows if flow.direction == "up" and flow.node in unseen],
        more_unseen=len(unseen[_UNSEEN_NODES:]),
    )


async def _in_inbox(session: Session, plans: Plans, query: RowQuery) -> tuple[list[Event], set[str]]:
    """The changes that the shore has stored and not yet processed, and the nodes that have too many to search."""
    found, unsearched = [], set()
    for row in await operator_queries.inbox_of_rule(
        session, query.rule, query.node, PARKED_PREFIX + query.rule, _SEARCHED_BYTES
    ):
        if row.body is None:
            unsearched.add(row["node"])
            continue
        changes = [each for each in wire.decode(row.body).changes if each.seq > row["through"]]
        named = await plans.get(session, {each.assignment for each in changes})
        for change in changes:
            plan = named[change.assignment]
            if (
                plan.rule.name == query.rule
                and not is_control_message(change)
                and plan.has_key(plan.keys(change), query.key)
            ):
                run_of, receipt = Stream(row.node, row["epoch"], ""), ChangeReceipt.of(plan, change)
                found.append(events.describe(plan, run_of, receipt, events.Ending(), row.node))
    return found, unsearched


async def _unseen(session: Session, query: RowQuery, known: Sequence[str], unsearched: set[str]) -> list[str]:
    """First the nodes that the key names, or that have had the row."""
    rows = await operator_queries.unseen_backlogs(session, query.rule, query.node, OFFLINE_AFTER)
    named, nodes = query.key.casefold().split(","), {*(node for (node,) in rows), *unsearched}
    return sorted(nodes, key=lambda node: (node.casefold() not in named, node not in known, node))


async def _flows(session: Session, rule: str, nodes: Sequence[str]) -> list[Flow]:
    flows = (await status.read_status(session, nodes)).flows if nodes else []
    return sorted((flow for flow in flows if flow.rule == rule), key=lambda flow: nodes.index(flow.node))
