"""Chooses the commands that a ship gets in a poll response, as fragments of encoded batches.

A batch is built only when a poll has room for it, and is stored until the ship has acknowledged it. A response has
commands of one priority, so that an urgent command does not wait for less urgent ones in the same response.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import DownloadFragment, Identity, PollRequest
from hawser.core.link.scheduler import MAX_FRAGMENT_BYTES, WEIGHTS, Lane, batch_target_bytes
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import Priority
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import batch_queries, expiring
from hawser.store.downlink.batch_builder import BatchBuilder
from hawser.store.downlink.batch_queries import BuiltBatch, UnsentHead
from hawser.store.nodes import config, node_queries

_RESPONSE_SECONDS = 2
"""How long a response may take at the ship's rate limit. An urgent command waits for the response under way."""
_FRAGMENT_OVERHEAD_BYTES = 100
"""What a fragment's description adds to the response."""


@dataclass
class OfferedFragments:
    """The commands for one poll response, and what remains on the shore after it."""

    fragments: list[DownloadFragment] = field(default_factory=list)
    body: bytes = b""
    """The bytes of all the fragments, in order."""
    more: list[Priority] = field(default_factory=list)
    """The priorities that have further commands ready."""
    waiting: set[str] = field(default_factory=set)
    """The rules of which the ship lacked a command when it polled."""
    unsent: set[str] = field(default_factory=set)
    """The rules that still have commands in no encoded batch."""
    opens_at: datetime | None = None
    """When a transfer window of the waiting rules next opens or closes."""


async def offer(session: Session, plans: PlanCache, ship: Identity, request: PollRequest) -> OfferedFragments:
    """Returns the fragments for the response to a poll, and builds the batches that they need."""
    node = ship.node
    if not (
        await batch_queries.unsent_heads(session, node, None) or await batch_queries.encoded_batches(session, node)
    ):
        return OfferedFragments()
    async with session.transaction():
        await node_queries.lock_node(session, node)
        # Intake goes on meanwhile, so all reads stop at one boundary. Otherwise a later page of one rule could pass an
        # earlier page of a rule that had no commands at the first read.
        boundary = await batch_queries.shore_boundary(session)
        heads = await batch_queries.unsent_heads(session, node, boundary)
        batches = await batch_queries.encoded_batches(session, node)
        rules = {*(head.rule for head in heads), *(rule for batch in batches for rule in batch.rules)}
        assignments = await batch_queries.current_assignments(session, node, list(rules), request.level)
        chooser = _FragmentChooser(
            session,
            node,
            request,
            plans={assignment.rule: await plans.one(session, assignment.id) for assignment in assignments},
            unreadable={assignment.rule for assignment in assignments if assignment.unreadable},
            node_config=await config.read(session, node),
            builder=BatchBuilder(session, plans, ship, await expiring.orders(session, node, "down"), boundary),
            heads=heads,
            batches=[batch for batch in batches if request.in_transit.get(batch.id, 0) < batch.size_bytes],
        )
        return await chooser.choose()


@dataclass
class _FragmentChooser:
    """Fills one poll response. The caller holds the node's lock."""

    session: Session
    node: str
    request: PollRequest
    plans: Mapping[str, Plan]
    """The plan of each rule that has commands for the ship."""
    unreadable: Collection[str]
    """The rules whose commands were made before the ship's client was rolled back, and wait for its upgrade."""
    node_config: NodeConfig
    builder: BatchBuilder
    heads: list[UnsentHead]
    batches: list[BuiltBatch]
    """The encoded batches whose last fragment is neither in transit nor in this response, oldest first."""
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    async def choose(self) -> OfferedFragments:
        """Takes fragments of the first priority in the ship's order that has any, until the response is full."""
        offered = OfferedFragments(waiting=set(self.plans))
        room_bytes = limit_bytes = self._limit_bytes()
        batches, heads, priorities = self._ready()
        priority = next((wanted for wanted in self.request.order if wanted in priorities), None)
        while room_bytes > 0 and priority is not None and priority in priorities:
            batch = next((batch for batch in batches if self._priority(batch.rules) == priority), None)
            batch = batch or await self._build(heads, priority, batch_target_bytes(limit_bytes))
            if batch is None:
                break
            fragment, body = await self._take_fragment(batch, priority, room_bytes)
            offered.fragments.append(fragment)
            offered.body += body
            room_bytes -= len(body) + _FRAGMENT_OVERHEAD_BYTES
            batches, heads, priorities = self._ready()
        offered.more = sorted(priorities)
        offered.unsent = {head.rule for head in self.heads}
        offered.opens_at = self._next_window_change()
        return offered

    def _limit_bytes(self) -> int:
        rate_limit = self.node_config.settings.down_limit
        paced_bytes = _RESPONSE_SECONDS * rate_limit if rate_limit else MAX_FRAGMENT_BYTES
        return min(self.request.limit_bytes, MAX_FRAGMENT_BYTES, paced_bytes)

    def _lane(self, rule: str) -> Lane:
        return Lane.of(self.plans[rule].rule, self.node_config.settings)

    def _priority(self, rules: Collection[str]) -> Priority:
        return max((self._lane(rule).priority for rule in rules), key=WEIGHTS.__getitem__)

    def _may_send(self, rules: Collection[str], light: bool) -> bool:
        """Returns whether a batch of these rules may be sent now. A light batch ignores windows and quotas."""
        is_open = all(
            rule not in self.request.paused_by_quota and self._lane(rule).gate.is_open(self.now) for rule in rules
        )
        return (light or is_open) and not self.node_config.paused and not any(rule in self.unreadable for rule in rules)

    def _ready(self) -> tuple[list[BuiltBatch], list[UnsentHead], set[Priority]]:
        """Returns the batches and the heads that may be sent now, and their priorities.

        A rule's commands go in order, so only its oldest batch is ready, or its head if it has no batch.
        """
        rules_with_batch: set[str] = set()
        batches = []
        for batch in self.batches:
            if rules_with_batch.isdisjoint(batch.rules) and self._may_send(batch.rules, batch.light):
                batches.append(batch)
            rules_with_batch.update(batch.rules)
        heads = [
            head for head in self.heads if head.rule not in rules_with_batch and self._may_send([head.rule], head.light)
        ]
        priorities = {self._priority(batch.rules) for batch in batches}
        return batches, heads, priorities.union(self._lane(head.rule).priority for head in heads)

    async def _build(self, ready: Sequence[UnsentHead], priority: Priority, limit_bytes: int) -> BuiltBatch | None:
        """Builds a batch for the lane of this priority that has the oldest command."""
        rules = [head.rule for head in sorted(ready, key=lambda head: head.page)]
        first = next(rule for rule in rules if self._lane(rule).priority == priority)
        light = not self._may_send([first], light=False)
        lane = [rule for rule in rules if self._lane(rule) == self._lane(first) and self._may_send([rule], light=False)]
        others = {rule: plan for rule, plan in self.plans.items() if rule not in self.unreadable}
        if batch := await self.builder.build([first] if light else lane, light, limit_bytes, others):
            self.batches.append(batch)
            self.heads = await batch_queries.unsent_heads(self.session, self.node, self.builder.boundary)
        return batch

    async def _take_fragment(
        self, batch: BuiltBatch, priority: Priority, max_bytes: int
    ) -> tuple[DownloadFragment, bytes]:
        """Reads the next bytes of a batch that the ship lacks. A batch leaves `batches` with its last fragment."""
        offset = self.request.in_transit.get(batch.id) or self.request.partial_batches.get(batch.id, 0)
        body = await batch_queries.batch_fragment(self.session, batch.id, min(offset, batch.size_bytes), max_bytes)
        is_last = offset + len(body) == batch.size_bytes
        if is_last:
            self.batches.remove(batch)
        fragment = DownloadFragment(
            batch=batch.id, priority=priority, offset=offset, size_bytes=len(body), is_last=is_last
        )
        return fragment, body

    def _next_window_change(self) -> datetime | None:
        gates = {self._lane(rule).gate for rule in self.plans}
        return min(filter(None, (gate.next_change(self.now) for gate in gates)), default=None)
