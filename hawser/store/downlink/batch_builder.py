"""Packs a ship's commands into parcels. Whoever does holds the lock on the node's row."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping, Sequence
from contextlib import aclosing
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from asyncpg import Record

from hawser.core.apply import cascades
from hawser.core.apply.streams import last_seqs
from hawser.core.capture.batching import BatchPacker, order_matters, required_seqs
from hawser.core.link.node_config import ExpiryOrder
from hawser.core.link.protocol import Identity
from hawser.core.messages import wire
from hawser.core.rows.changes import SHORE_EPOCH, Batch, Change, Operation, OvertakenChanges
from hawser.core.rows.values import digest
from hawser.core.rules.plan import Plan
from hawser.store.db import results
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.db.results import SHORE_RUN

_ROWS_AT_ONCE = 500
_BYTES_AT_ONCE = 256 << 10
_TELLING_BYTES = 16 << 10
"""A smaller parcel says little of how well a backlog will compress."""


class Part(NamedTuple):
    """Of a page, in the ship's own assignment."""

    row: Record
    changes: list[Change]


class BuiltBatch(NamedTuple):
    id: int
    rules: Sequence[str]
    light: bool
    size_bytes: int


async def unsent_pages(
    session: Session, node: str, rules: Collection[str], boundary: int | None = None
) -> AsyncGenerator[list[Part], None]:
    page = 0
    while rows := await session.all("next_commands", node, list(rules), page, _ROWS_AT_ONCE, boundary):
        page = rows[-1]["page"]
        for some in _modest(rows):
            bodies = await session.all("command_bodies", *zip(*(row[:3] for row in some), strict=True))
            for _, pairs in groupby(zip(some, bodies, strict=True), lambda pair: pair[0]["page"]):
                yield [_part(row, body) for row, (body,) in pairs]


def _modest(rows: Sequence[Record]) -> Iterator[list[Record]]:
    some: list[Record] = []
    size = 0
    for _, page in groupby(rows, itemgetter("page")):
        some += (own := list(page))
        size += sum(row["size_bytes"] for row in own)
        if size >= _BYTES_AT_ONCE or some[-1] is rows[-1]:
            yield some
            some, size = [], 0


def _part(row: Record, body: bytes) -> Part:
    changes = wire.decode(body).changes
    return Part(row, [each._replace(assignment=row["assignment"]) for each in changes if each.seq > row["sent"]])


class BatchBuilder:
    def __init__(
        self, session: Session, plans: Plans, ship: Identity, orders: Sequence[ExpiryOrder], boundary: int
    ) -> None:
        self.boundary = boundary
        self._session, self._plans, self._ship, self._orders = session, plans, ship, orders

    async def build(
        self, rules: Collection[str], light: bool, limit_bytes: int, others: Mapping[str, Plan]
    ) -> BuiltBatch | None:
        """Whole transactions. `others` are the rules that have commands for the ship too."""
        session, node, packer, marks = (
            self._session,
            self._ship.node,
            BatchPacker(limit_bytes, self._orders),
            dict[str, int](),
        )
        lapsed = {rule for (rule,) in await session.all("lapsed_rules", node, list(rules))}
        opens, last_page = None, 0
        async with aclosing(unsent_pages(session, node, rules, self.boundary)) as pages:
            async for parts in pages:
                if (packer.is_full and parts[0].row["opens"] != opens) or (
                    light and not all(it.row["light"] for it in parts)
                ):
                    break
                opens, last_page = parts[0].row["opens"], parts[0].row["page"]
                marks |= {row["rule"]: row["sent"] for row, _ in parts}
                await self._add(packer, parts, lapsed)
        if not marks:
            return None
        changes = await self._with_seen(packer.changes(list_skipped=False), packer.plans)
        ends = last_seqs(changes, packer.plans)
        await session.run("mark_sent", node, "down", list(ends), list(ends.values()))
        overtaken = [
            OvertakenChanges(other.assignment.id, *row)
            for name, other in others.items()
            if name not in ends and any(order_matters(other, plan) for plan in packer.plans.values())
            for row in await session.all("overtaken_commands", node, name, changes[-1].seq, last_page)
            if row["last_seq"]
        ]
        body = wire.encode(
            Batch(SHORE_EPOCH, changes, tuple(required_seqs(packer.plans, marks).items()), tuple(overtaken))
        )
        await self._record(packer, ends, len(body))
        identifier = await session.value("add_parcel", node, list(ends), light, changes[-1].seq, body)
        return BuiltBatch(identifier, list(ends), light, len(body))

    async def _add(self, packer: BatchPacker, parts: Sequence[Part], lapsed: Collection[str]) -> None:
        """A rule's commands in one page can be for several audiences."""
        each_bytes = sum(row["size_bytes"] for row, _ in parts) / sum(len(changes) for _, changes in parts)
        merged = sorted((change for _, changes in parts for change in changes), key=itemgetter(0))
        for assignment, group in groupby(merged, lambda change: change.assignment):
            plan, changes = await self._plans.one(self._session, assignment), list(group)
            if plan.rule.name in lapsed:
                places = packer.unknown_keys(plan, changes)
                found = await self._session.all("lapsed", self._ship.node, plan.rule.name, list(places))
                packer.lapsed |= {places[key_hash]: baseline for key_hash, baseline in found}
            packer.add(plan, changes, round(each_bytes * len(changes)))

    async def _with_seen(self, changes: list[Change], plans: Mapping[int, Plan]) -> list[Change]:
        """The `seen` that holds for this ship."""
        deleting = {each.assignment for each in changes if cascades.may_cascade(plans[each.assignment], each)}
        running = await self._plans.running(self._session, self._ship.node) if deleting else []
        below = {identifier: cascades.rules_below(plans[identifier], running) for identifier in deleting}
        histories, span = {}, (changes[0].seq, changes[-1].seq)
        for rule in sorted({plan.rule.name for plan in plans.values() if plan.rule.two_way}.union(*below.values())):
            rows = await self._session.all("seen_between", self._ship.node, self._ship.epoch, rule, *span)
            histories[rule] = [row["shore_seq"] for row in rows], [0, *(row["ship_seq"] for row in rows)]

        def seen(rule: str, change: Change) -> int:
            marks, seens = histories[rule]
            return int(seens[bisect_left(marks, change.seq)])

        for at, change in enumerate(changes) if histories else ():
            plan = plans[change.assignment]
            if plan.rule.two_way and change.operation != Operation.VERDICT:
                change = changes[at] = change._replace(seen=seen(plan.rule.name, change))
            if below.get(change.assignment) and cascades.may_cascade(plan, change):
                changes[at] = cascades.with_seen_below(
                    change, {it: seen(it, change) for it in below[change.assignment]}
                )
        return changes

    async def _record(self, packer: BatchPacker, rules: Collection[str], size_bytes: int) -> None:
        session, node, spared = self._session, self._ship.node, packer.skipped()
        ratio = size_bytes / packer.read_bytes if packer.read_bytes >= _TELLING_BYTES else None
        for rule in rules if ratio else spared:
            counts = (
                await results.add_skipped(session, node, SHORE_RUN, rule, spared[rule]) if rule in spared else (0, 0)
            )
            await session.run("count_packed", node, rule, *counts, ratio)
        if packer.lapsed:
            rows = [(node, rule, digest(key), baseline) for (rule, key), baseline in packer.lapsed.items()]
            await session.run_many("put_lapsed", [row for row in rows if row[3]])
            await session.run_many("drop_lapsed", [row[:3] for row in rows if not row[3]])
