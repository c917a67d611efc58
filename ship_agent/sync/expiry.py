"""Counts what an expiry would take, for the shore to put on record."""

from __future__ import annotations

import asyncio

import msgpack

from hawser.core.capture.batching import expires
from hawser.core.link.node_config import ExpiryOrder, NodeConfig
from hawser.core.link.protocol import ExpiryCount
from ship_agent.storage import outbox, plans, queries
from ship_agent.storage.records import ExpiryCounts
from ship_agent.storage.state import ShipState


async def count_expiries(state: ShipState) -> bool:
    """Gives whether it has a new count."""
    before = state.get(ExpiryCounts).expiries
    orders = [order for order in state.get(NodeConfig).expiries if order.through is None]
    counts = {order.id: before.get(order.id) or await _count(state, order) for order in orders}
    if counts != before:
        state.put(ExpiryCounts(expiries=counts))
    return bool(counts.keys() - before.keys())


async def _count(state: ShipState, order: ExpiryOrder) -> ExpiryCount:
    flow = outbox.flows(state).get(order.rule, queries.OutboxFlow(order.rule))
    count, seq = ExpiryCount(through=flow.last_seq, changes=0, size_bytes=0), flow.encoded
    while (part := queries.next_part(state, order.rule, seq)) and part.last_seq <= count.through:
        seq, plan = part.last_seq, plans.plan(state, part.assignment)
        sizes = [len(msgpack.packb(each)) for each in outbox.read_part(state, seq) if expires(order, plan, each)]
        count.changes, count.size_bytes = count.changes + len(sizes), count.size_bytes + sum(sizes)
        await asyncio.sleep(0)
    return count
