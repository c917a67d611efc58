"""Counts the changes in the outbox that each new expiry order covers, for the shore to put on record."""

import asyncio

import msgpack

from hawser.core.capture.expiry import add_to_count
from hawser.core.link.node_config import ExpiryOrder, NodeConfig
from hawser.core.link.protocol import ExpiryCount
from ship_agent.storage import outbox, plans, queries
from ship_agent.storage.records import ExpiryCounts
from ship_agent.storage.state import ShipState


async def count_expiries(state: ShipState) -> bool:
    """Stores a count for each order that the shore has none for. Returns whether any of the counts is new."""
    before = state.get(ExpiryCounts).expiries
    orders = [order for order in state.get(NodeConfig).expiries if order.through is None]
    counts = {order.id: before.get(order.id) or await _count(state, order) for order in orders}
    if counts != before:
        state.put(ExpiryCounts(expiries=counts))
    return bool(counts.keys() - before.keys())


async def _count(state: ShipState, order: ExpiryOrder) -> ExpiryCount:
    """Counts among the changes that are in no encoded batch yet. The other loops run after each part."""
    flow = outbox.flows(state).get(order.rule, queries.OutboxFlow(order.rule))
    count, seq = ExpiryCount(through=flow.last_seq, changes=0, size_bytes=0), flow.encoded
    while (part := queries.next_part(state, order.rule, seq)) and part.last_seq <= flow.last_seq:
        seq, plan = part.last_seq, plans.plan(state, part.assignment)
        add_to_count(count, order, plan, outbox.read_part(state, seq), lambda change: len(msgpack.packb(change)))
        await asyncio.sleep(0)
    return count
