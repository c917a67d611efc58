"""Chooses which of its commands a ship gets next."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime

from asyncpg import Record

from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import DownloadFragment, Identity, PollRequest
from hawser.core.link.scheduler import MAX_FRAGMENT_BYTES, WEIGHTS, Lane, batch_target_bytes
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import Priority
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.downlink import downlink_queries, expiring
from hawser.store.downlink.batch_builder import BatchBuilder, BuiltBatch
from hawser.store.nodes import config, node_queries

_ANSWER_SECONDS = 2
"""At the ship's limit. An urgent command waits for the answer that is under way."""


@dataclass
class OfferedFragments:
    fragments: list[DownloadFragment] = field(default_factory=list)
    body: bytes = b""
    more: list[Priority] = field(default_factory=list)
    waiting: set[str] = field(default_factory=set)
    """The rules of which the ship lacked a command when it asked."""
    unsent: set[str] = field(default_factory=set)
    """Those of which some are in no parcel."""
    opens_at: datetime | None = None


async def offer(session: Session, plans: Plans, ship: Identity, known: PollRequest) -> OfferedFragments:
    if not (
        await downlink_queries.unsent_heads(session, ship.node, None)
        or await downlink_queries.parcels(session, ship.node)
    ):
        return OfferedFragments()
    async with session.transaction():
        await node_queries.lock_node(session, ship.node)
        # Intake goes on meanwhile. A later page of one rule must not pass an earlier one of a rule that had none.
        boundary = await downlink_queries.shore_boundary(session)
        heads = await downlink_queries.unsent_heads(session, ship.node, boundary)
        parcels = [BuiltBatch(*row) for row in await downlink_queries.parcels(session, ship.node)]
        rules = {*(row.rule for row in heads), *(rule for parcel in parcels for rule in parcel.rules)}
        rows = await downlink_queries.current_assignments(session, ship.node, list(rules), known.level)
        current = {row.rule: await plans.one(session, row["id"]) for row in rows}
        unreadable = {row.rule for row in rows if row["unreadable"]}
        governance = await config.read(session, ship.node)
        sealer = BatchBuilder(session, plans, ship, await expiring.orders(session, ship.node, "down"), boundary)
        unsent = [each for each in parcels if known.in_transit.get(each.id, 0) < each.size_bytes]
        return await _Choice(session, ship.node, sealer, known, governance, current, unreadable, unsent).make(heads)


@dataclass
class _Choice:
    session: Session
    node: str
    sealer: BatchBuilder
    known: PollRequest
    governance: NodeConfig
    plans: Mapping[str, Plan]
    unreadable: Collection[str]
    """The rules whose commands were made before the ship's client was rolled back, and wait for its upgrade."""
    parcels: list[BuiltBatch]
    """Those that this answer does not complete."""
    now: datetime = field(default_factory=lambda: datetime.now(UTC))

    def _lane(self, rule: str) -> Lane:
        return Lane.of(self.plans[rule].rule, self.governance.settings)

    def _may_go(self, rules: Collection[str], light: bool) -> bool:
        is_open = all(
            rule not in self.known.paused_by_quota and self._lane(rule).gate.is_open(self.now) for rule in rules
        )
        return (light or is_open) and not self.governance.paused and not any(rule in self.unreadable for rule in rules)

    def _priority(self, rules: Collection[str]) -> Priority:
        return max((self._lane(rule).priority for rule in rules), key=WEIGHTS.__getitem__)

    def _ready(self, heads: list[Record]) -> tuple[list[BuiltBatch], list[Record]]:
        """A rule's parcels go in order."""
        taken: set[str] = set()
        parcels = []
        for parcel in self.parcels:
            if taken.isdisjoint(parcel.rules) and self._may_go(parcel.rules, parcel.light):
                parcels.append(parcel)
            taken.update(parcel.rules)
        return parcels, [row for row in heads if row["rule"] not in taken and self._may_go([row["rule"]], row["light"])]

    async def make(self, heads: list[Record]) -> OfferedFragments:
        """Of one priority, so that an urgent command does not wait for the rest of its answer."""
        limit = self.governance.settings.down_limit
        room = asked = min(
            self.known.limit_bytes, MAX_FRAGMENT_BYTES, _ANSWER_SECONDS * limit if limit else MAX_FRAGMENT_BYTES
        )
        found, wanted = OfferedFragments(waiting=set(self.plans)), self.known.order
        while True:
            parcels, ready = self._ready(heads)
            offered = {
                *(self._priority(each.rules) for each in parcels),
                *(self._lane(row["rule"]).priority for row in ready),
            }
            if room <= 0 or not (wanted := [each for each in wanted if each in offered][:1]):
                break
            parcel = next((each for each in parcels if self._priority(each.rules) == wanted[0]), None)
            if parcel is None:
                if (parcel := await self._seal(ready, wanted[0], batch_target_bytes(asked))) is None:
                    break
                heads = await downlink_queries.unsent_heads(self.session, self.node, self.sealer.boundary)
            offset = self.known.in_transit.get(parcel.id) or self.known.partial_batches.get(parcel.id, 0)
            piece = await downlink_queries.parcel_slice(self.session, parcel.id, min(offset, parcel.size_bytes), room)
            is_last = offset + len(piece) == parcel.size_bytes
            found.fragments.append(
                DownloadFragment(
                    batch=parcel.id, priority=wanted[0], offset=offset, size_bytes=len(piece), is_last=is_last
                )
            )
            found.body += piece
            # Each parcel costs the ship a line of the answer.
            room -= len(piece) + 100
            if is_last:
                self.parcels.remove(parcel)
        found.more, found.unsent = sorted(offered), {row["rule"] for row in heads}
        gates = {self._lane(rule).gate for rule in self.plans}
        found.opens_at = min(filter(None, (gate.next_change(self.now) for gate in gates)), default=None)
        return found

    async def _seal(self, ready: list[Record], priority: Priority, limit_bytes: int) -> BuiltBatch | None:
        """For the lane of that priority that has the oldest command."""
        names = [row["rule"] for row in sorted(ready, key=lambda row: row["page"])]
        first = next(rule for rule in names if self._lane(rule).priority == priority)
        light = not self._may_go([first], light=False)
        lane = [rule for rule in names if self._lane(rule) == self._lane(first) and self._may_go([rule], light=False)]
        others = {rule: plan for rule, plan in self.plans.items() if rule not in self.unreadable}
        if parcel := await self.sealer.build([first] if light else lane, light, limit_bytes, others):
            self.parcels.append(parcel)
        return parcel
