"""Looks up one row: its changes, commands and conflicts, and the flows that may still hold more of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hawser.core.apply.streams import PARKED_PREFIX, Stream
from hawser.core.conflicts.states import State
from hawser.core.messages import wire
from hawser.core.messages.control import is_control_message
from hawser.core.operator.arbitration import Conflict, ConflictQuery
from hawser.core.operator.operating import Event, EventQuery, Flow
from hawser.core.operator.overview import LABEL_BY_RESULT, Label, RowQuery, Whereabout, Whereabouts
from hawser.store.conflicts import arbitration
from hawser.store.db import events
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.results import ChangeReceipt
from hawser.store.operator import operator_queries, status
from hawser.store.operator.operator_queries import ShipRuleProgress
from hawser.store.rules.assignments import OFFLINE_AFTER
from hawser.store.uplink.inbox import SHARDS

_MAX_SEARCHED_BYTES = 32 << 20
_MAX_EXPLAINED_NODES = 3
"""How many nodes get a reason for their unfinished changes, and how many for unseen ones. Each costs a whole status."""
_UNDECIDED = (State.DETECTED, State.AUTO_ARBITRATING, State.AWAITING_MANUAL)


@dataclass(frozen=True)
class _EventLocator:
    """Works out the stage that each of a row's changes and commands has reached, and the workflow that handles it."""

    ships: Mapping[str | None, ShipRuleProgress]
    flow_reasons: Mapping[tuple[str | None, str], str | None]
    """The status reason of the rule's flows, by node and direction."""
    conflict_workflows: Mapping[int, str]
    undecided_conflicts: set[int]

    def locate(self, event: Event) -> Whereabout:
        reason = event.reason
        if not event.result:
            reason = reason or self.flow_reasons.get((event.node, event.direction))
        fields = {**dict(event), "reason": reason}
        return Whereabout(**fields, label=self._label(event), workflow=self._workflow(event))

    def _label(self, event: Event) -> Label:
        if event.conflict in self.undecided_conflicts:
            return Label.AWAITING_VERDICT
        if event.result:
            return LABEL_BY_RESULT[event.result]
        _, _, seq = events.parse_id(event.id, None)
        ship = self.ships.get(event.node)
        arrived = event.direction == "up" or (_is_command(event) and ship and seq <= ship.received)
        return Label.RECEIVED if arrived else Label.TO_SEND

    def _workflow(self, event: Event) -> str:
        if event.conflict:
            return self.conflict_workflows.get(event.conflict, f"conflict/{event.conflict}")
        if _is_command(event):
            return f"delivery/{event.node}"
        ship = self.ships.get(event.node)
        return f"pump/inbox-{ship.shard}" if ship and event.direction == "up" else "pump/queue"


def _is_command(event: Event) -> bool:
    return "@" in event.id


async def find(session: Session, plans: PlanCache, query: RowQuery) -> Whereabouts:
    """Returns everything that the shore knows about one row. Only the first page has the changes in the inbox."""
    # The inbox is read before the results, so that a change that moves meanwhile is seen twice rather than never.
    in_inbox, unsearched = ([], set[str]()) if query.page else await _search_inbox(session, plans, query)
    page = await events.find(session, plans, EventQuery(**dict(query)), unfinished=True)
    page_ids = {event.id for event in page.events}
    row_events = [*(event for event in in_inbox if event.id not in page_ids), *page.events]
    conflicts = await arbitration.find(session, ConflictQuery(rule=query.rule, node=query.node, key=query.key))

    nodes = _nodes_of(row_events)
    ships = await operator_queries.ship_progress(session, query.rule, nodes, SHARDS)
    waiting = _nodes_of([event for event in row_events if not event.result])
    unseen = await _nodes_with_unseen_changes(session, query, nodes, unsearched)
    flows = await _flows(session, query.rule, [*waiting[:_MAX_EXPLAINED_NODES], *unseen[:_MAX_EXPLAINED_NODES]])
    locator = _EventLocator(
        ships={ship.node: ship for ship in ships},
        flow_reasons={(flow.node, flow.direction): flow.reason for flow in flows},
        conflict_workflows={conflict.id: conflict.workflow for conflict in conflicts if conflict.workflow},
        undecided_conflicts=_undecided(conflicts),
    )
    return Whereabouts(
        events=[locator.locate(event) for event in row_events],
        next_page=page.next_page,
        conflicts=conflicts,
        unseen=[flow for flow in flows if flow.direction == "up" and flow.node in unseen],
        more_unseen=len(unseen[_MAX_EXPLAINED_NODES:]),
    )


def _nodes_of(row_events: Sequence[Event]) -> list[str]:
    return sorted({event.node for event in row_events if event.node})


def _undecided(newest_first: Sequence[Conflict]) -> set[int]:
    """Returns the ids of the conflicts whose evidence awaits a verdict. An expired one passes it to its successor."""
    undecided: set[int] = set()
    for conflict in newest_first:
        if conflict.state in _UNDECIDED or conflict.superseded_by in undecided:
            undecided.add(conflict.id)
    return undecided


async def _search_inbox(session: Session, plans: PlanCache, query: RowQuery) -> tuple[list[Event], set[str]]:
    """Returns the row's changes that wait in the inbox, and the nodes that have too much there to search it all."""
    row_events: list[Event] = []
    unsearched: set[str] = set()
    parked_stream = PARKED_PREFIX + query.rule
    entries = await operator_queries.inbox_of_rule(session, query.rule, query.node, parked_stream, _MAX_SEARCHED_BYTES)
    for entry in entries:
        if entry.body is None:
            unsearched.add(entry.node)
            continue
        changes = [change for change in wire.decode(entry.body).changes if change.seq > entry.through]
        plans_by_assignment = await plans.get(session, {change.assignment for change in changes})
        stream = Stream(entry.node, entry.epoch, "")
        for change in changes:
            plan = plans_by_assignment[change.assignment]
            if (
                plan.rule.name == query.rule
                and not is_control_message(change)
                and plan.has_key(plan.keys(change), query.key)
            ):
                receipt = ChangeReceipt.of(plan, change)
                row_events.append(events.make_event(plan, stream, receipt, events.EventOutcome(), entry.node))
    return row_events, unsearched


async def _nodes_with_unseen_changes(
    session: Session, query: RowQuery, nodes_with_row: Sequence[str], unsearched: set[str]
) -> list[str]:
    """Returns the nodes that may have changes of the row that the shore cannot see.

    The likeliest come first: the nodes that the key names, and then the nodes that have had the row.
    """
    with_backlog = await operator_queries.ships_with_possible_backlog(session, query.rule, query.node, OFFLINE_AFTER)
    key_parts = query.key.casefold().split(",")
    nodes = {*with_backlog, *unsearched}
    return sorted(nodes, key=lambda node: (node.casefold() not in key_parts, node not in nodes_with_row, node))


async def _flows(session: Session, rule: str, nodes: Sequence[str]) -> list[Flow]:
    """Returns the rule's flows on these nodes, in the order of the nodes."""
    flows = (await status.read_status(session, nodes)).flows if nodes else []
    return sorted((flow for flow in flows if flow.rule == rule), key=lambda flow: nodes.index(flow.node))
