"""Builds encoded batches from the pages of a ship's commands. The caller holds the lock on the node's row.

These are the calls to PostgreSQL. The logic that a ship shares is in hawser/core/capture/batching.py.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing
from itertools import groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

from hawser.core.apply import cascades
from hawser.core.capture.batching import BatchPacker
from hawser.core.link.node_config import ExpiryOrder
from hawser.core.link.protocol import Identity
from hawser.core.messages import wire
from hawser.core.rows.changes import SHORE_EPOCH, Batch, Change, Operation, OvertakenChanges
from hawser.core.rules.plan import Plan
from hawser.store.db import results
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.results import SHORE_RESULTS_EPOCH
from hawser.store.downlink import batch_queries, downlink_queries
from hawser.store.downlink.batch_queries import BuiltBatch, LapsedKey, NewLapsedBaseline, UnsentPart

_ROWS_AT_ONCE = 500
_BYTES_AT_ONCE = 256 << 10
_MIN_RATIO_SAMPLE_BYTES = 16 << 10
"""A smaller batch says little of how well a backlog will compress."""


class Part(NamedTuple):
    """One recipient group's part of a page: its row, and its unsent commands under the ship's own assignment."""

    row: UnsentPart
    changes: list[Change]


async def unsent_pages(
    session: Session, node: str, rules: Collection[str], boundary: int | None = None
) -> AsyncGenerator[list[Part], None]:
    """Yields the parts of each page that has unsent commands of these rules, up to `boundary` or else the shore's."""
    last_page = 0
    while rows := await batch_queries.unsent_parts(session, node, list(rules), last_page, _ROWS_AT_ONCE, boundary):
        last_page = rows[-1].page
        for group in _split_by_size(rows):
            bodies = await batch_queries.command_bodies(
                session,
                [row.recipient_group for row in group],
                [row.page for row in group],
                [row.origin for row in group],
            )
            for _, pairs in groupby(zip(group, bodies, strict=True), lambda pair: pair[0].page):
                yield [_decode_part(row, body) for row, body in pairs]


def _split_by_size(rows: Sequence[UnsentPart]) -> Iterator[list[UnsentPart]]:
    """Splits the rows of parts into groups of whole pages, whose bodies are small enough to fetch at once."""
    group: list[UnsentPart] = []
    size_bytes = 0
    for _, page in groupby(rows, attrgetter("page")):
        group += (page_rows := list(page))
        size_bytes += sum(row.size_bytes for row in page_rows)
        if size_bytes >= _BYTES_AT_ONCE or group[-1] is rows[-1]:
            yield group
            group, size_bytes = [], 0


def _decode_part(row: UnsentPart, body: bytes) -> Part:
    unsent = (change for change in wire.decode(body).changes if change.seq > row.sent)
    return Part(row, [change._replace(assignment=row.assignment) for change in unsent])


class BatchBuilder:
    """Builds the batches for one poll of one ship, from the pages up to `boundary`."""

    def __init__(
        self, session: Session, plans: PlanCache, ship: Identity, orders: Sequence[ExpiryOrder], boundary: int
    ) -> None:
        self.boundary = boundary
        self._session, self._plans, self._ship, self._orders = session, plans, ship, orders

    async def build(
        self, rules: Collection[str], light: bool, limit_bytes: int, others: Mapping[str, Plan]
    ) -> BuiltBatch | None:
        """Encodes the next whole transactions of these rules as one batch, and stores it. Returns None if it is empty.

        `others` are the rules that have commands for the ship too, which the batch may overtake.
        """
        session, node, packer = self._session, self._ship.node, BatchPacker(limit_bytes, self._orders, light)
        sent_seqs = await self._pack(packer, rules)
        if not sent_seqs:
            return None
        changes = await self._add_seen(packer.changes(list_skipped=False), packer.plans)
        batch_rules, last_seq = list(packer.last_seqs), changes[-1].seq
        await batch_queries.mark_sent(session, node, "down", batch_rules, list(packer.last_seqs.values()))
        overtaken = await self._overtaken(packer, others, last_seq)
        body = wire.encode(Batch(SHORE_EPOCH, changes, packer.required_seqs(sent_seqs), tuple(overtaken)))
        await self._record(packer, len(body))
        identifier = await batch_queries.add_encoded_batch(session, node, batch_rules, light, last_seq, body)
        return BuiltBatch(identifier, batch_rules, light, len(body))

    async def _overtaken(
        self, packer: BatchPacker, others: Mapping[str, Plan], last_seq: int
    ) -> list[OvertakenChanges]:
        """Returns the earlier, unfinished commands of related rules, which may arrive after this batch."""
        overtaken = []
        for other in filter(packer.may_overtake, others.values()):
            seqs = await batch_queries.overtaken_commands(
                self._session, self._ship.node, other.rule.name, last_seq, packer.last_page
            )
            if seqs.last_seq:
                overtaken.append(OvertakenChanges(other.assignment.id, seqs.last_seq, seqs.last_freeing_seq or 0))
        return overtaken

    async def _pack(self, packer: BatchPacker, rules: Collection[str]) -> dict[str, int]:
        """Adds pages until the packer refuses one. Returns the last seq that each of their rules had sent before."""
        lapsed_rules = set(await batch_queries.lapsed_rules(self._session, self._ship.node, list(rules)))
        sent_seqs: dict[str, int] = {}
        async with aclosing(unsent_pages(self._session, self._ship.node, rules, self.boundary)) as pages:
            async for parts in pages:
                first_row = parts[0].row
                if not packer.admit(first_row.page, first_row.opens, all(row.light for row, _ in parts)):
                    break
                sent_seqs |= {row.rule: row.sent for row, _ in parts}
                await self._add_page(packer, parts, lapsed_rules)
        return sent_seqs

    async def _add_page(self, packer: BatchPacker, parts: Sequence[Part], lapsed_rules: Collection[str]) -> None:
        """Merges a page's parts by seq, since one rule's commands in it can be for several recipient groups."""
        mean_bytes = sum(row.size_bytes for row, _ in parts) / sum(len(changes) for _, changes in parts)
        merged = sorted((change for _, changes in parts for change in changes), key=itemgetter(0))
        for assignment, group in groupby(merged, lambda change: change.assignment):
            plan, changes = await self._plans.one(self._session, assignment), list(group)
            if plan.rule.name in lapsed_rules:
                keys = packer.unknown_keys(plan, changes)
                baselines = await batch_queries.lapsed(self._session, self._ship.node, plan.rule.name, list(keys))
                packer.lapsed |= {keys[key_digest]: baseline for key_digest, baseline in baselines}
            packer.add(plan, changes, round(mean_bytes * len(changes)))

    async def _add_seen(self, changes: list[Change], plans: Mapping[int, Plan]) -> list[Change]:
        """Fills in `seen` and `seen_below`, which the stored commands lack because they differ from ship to ship."""
        below = await self._related_rules(changes, plans)
        rules = sorted({plan.rule.name for plan in plans.values() if plan.rule.two_way}.union(*below.values()))
        histories = {rule: await self._seen_history(rule, changes) for rule in rules}
        for index, change in enumerate(changes) if histories else ():
            plan = plans[change.assignment]
            if plan.rule.two_way and change.operation != Operation.VERDICT:
                change = changes[index] = change._replace(seen=histories[plan.rule.name](change.seq))
            if (related := below.get((change.assignment, change.operation))) and cascades.needs_related_seen(
                plan, change
            ):
                seen_below = {rule: histories[rule](change.seq) for rule in related}
                changes[index] = cascades.with_seen_below(change, seen_below)
        return changes

    async def _related_rules(
        self, changes: Sequence[Change], plans: Mapping[int, Plan]
    ) -> dict[tuple[int, int], list[str]]:
        """Returns the two-way rules whose `seen` these changes carry, by the changes' assignment and operation."""
        kinds = {
            (change.assignment, change.operation)
            for change in changes
            if cascades.needs_related_seen(plans[change.assignment], change)
        }
        running = await self._plans.running(self._session, self._ship.node) if kinds else []
        two_way = [plan for plan in running if plan.rule.two_way]
        return {kind: cascades.related_rules(plans[kind[0]], kind[1], two_way) for kind in kinds}

    async def _seen_history(self, rule: str, changes: Sequence[Change]) -> Callable[[int], int]:
        """Returns a function that finds the rule's `seen` at the seq of any of these changes."""
        ship, first_seq, last_seq = self._ship, changes[0].seq, changes[-1].seq
        rows = await downlink_queries.seen_between(self._session, ship.node, ship.epoch, rule, first_seq, last_seq)
        shore_seqs, ship_seqs = [row.shore_seq for row in rows], [0, *(row.ship_seq for row in rows)]
        return lambda seq: ship_seqs[bisect_left(shore_seqs, seq)]

    async def _record(self, packer: BatchPacker, encoded_bytes: int) -> None:
        """Stores the batch's skipped changes, its compression ratio, and the baselines of the lapsed rows."""
        session, node, skipped = self._session, self._ship.node, packer.skipped()
        ratio = (
            encoded_bytes / read_bytes if (read_bytes := packer.read_bytes.total()) >= _MIN_RATIO_SAMPLE_BYTES else None
        )
        for rule in packer.last_seqs if ratio else skipped:
            merged, expired = (
                await results.add_skipped(session, node, SHORE_RESULTS_EPOCH, rule, skipped[rule])
                if rule in skipped
                else (0, 0)
            )
            await batch_queries.count_packed(session, node, rule, merged, expired, ratio)
        if lapsed := packer.lapsed_rows():
            behind = [NewLapsedBaseline(node, row.rule, row.key_digest, row.baseline) for row in lapsed if row.baseline]
            await batch_queries.put_lapsed(session, behind)
            caught_up = [LapsedKey(node, row.rule, row.key_digest) for row in lapsed if not row.baseline]
            await batch_queries.drop_lapsed(session, caught_up)
