"""Expiries: a backlog is counted, that count goes on record, and only then are its old changes left unsent."""

from __future__ import annotations

import time
from collections.abc import Sequence

from hawser.core.base.errors import InvalidInputError
from hawser.core.base.units import format_size, parse_seconds, plural
from hawser.core.capture.batching import expires
from hawser.core.capture.emission import size_bytes
from hawser.core.link.node_config import ExpiryOrder
from hawser.core.link.protocol import ExpiryCount
from hawser.core.operator.operating import Expiring, Expiry, ExpiryQuery
from hawser.core.rules.dataset import format_moment
from hawser.store.db import journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import Plans
from hawser.store.downlink import batch_builder
from hawser.store.rules.assignments import OFFLINE_AFTER


async def orders(session: Session, node: str, direction: str) -> list[ExpiryOrder]:
    return [ExpiryOrder.model_validate(dict(row)) for row in await session.all("expiry_orders", node, direction)]


async def find(session: Session, query: ExpiryQuery) -> list[Expiry]:
    rows = await session.all(
        "list_expiries", query.node, query.rule, query.id or None, OFFLINE_AFTER, query.before, query.limit
    )
    return [Expiry.model_validate(dict(row)) for row in rows]


async def order(session: Session, plans: Plans, wish: Expiring, person: str) -> list[Expiry]:
    """Under the published version's policy. A ship counts its own backlog, when it is next in touch."""
    identifiers = []
    for node, assignment in await session.all("expirable", wish.node, wish.rule):
        plan = await plans.one(session, assignment)
        if (policy := plan.rule.expiry) is None:
            raise InvalidInputError(
                f'The published version of rule "{wish.rule}" has no expiry policy. Add one, such as '
                "expiry: {column: taken_at, after: 30d, target: keep, owner: NAME}, and have it approved and published."
            )
        kind = plan.columns[plan.position(policy.column) or 0].type
        cutoff = format_moment(time.time() - parse_seconds(policy.after), kind, policy.timezone)
        what = node, wish.rule, plan.assignment.version, plan.rule.direction, policy.column, cutoff
        how = policy.target == "apply_deletes", wish.dry_run, policy.owner, person
        identifiers.append(identifier := await session.value("add_expiry", *what, *how))
        if plan.rule.direction == "down":
            await confirm(
                session, node, identifier, await _count(session, plans, node, (await orders(session, node, "down"))[-1])
            )
        else:
            await _tell(session, node)
    if not identifiers:
        raise InvalidInputError(f'Rule "{wish.rule}" is not published for {wish.node or "any node"}.')
    return (await find(session, ExpiryQuery.model_construct(id=identifiers, limit=len(identifiers))))[::-1]


async def _count(session: Session, plans: Plans, node: str, expiry: ExpiryOrder) -> ExpiryCount:
    count = ExpiryCount(through=0, changes=0, size_bytes=0)
    async for parts in batch_builder.unsent_pages(session, node, [expiry.rule]):
        for row, changes in parts:
            plan = await plans.one(session, row["assignment"])
            old: Sequence[int] = [size_bytes(change) for change in changes if expires(expiry, plan, change)]
            count.through = max(count.through, changes[-1].seq)
            count.changes, count.size_bytes = count.changes + len(old), count.size_bytes + sum(old)
    return count


async def confirm(session: Session, node: str, identifier: int, count: ExpiryCount) -> None:
    if (
        row := await session.one("count_expiry", node, identifier, count.through, count.changes, count.size_bytes)
    ) is None:
        return
    if not row["dry_run"]:
        detail = (
            f"{plural(count.changes, 'change')} ({format_size(count.size_bytes)}) from before {row['cutoff']} "
            f"will not be delivered, under the policy of version {row['version']}, whose owner is {row['owner']}."
        )
        await session.run("audit", row["actor"], "backlog.expire", node, row["rule"], f"expiry {identifier}", detail)
        if count.changes:
            await journal.set_alert(session, "backlog_expiry", node, row["rule"], detail)
    if row["direction"] == "up":
        await _tell(session, node)


async def _tell(session: Session, node: str) -> None:
    await session.run("raise_governance", node)
    await session.notify(Channel.POLLS, node)


async def review(session: Session) -> None:
    for node, rule in await session.all("finish_expiries"):
        await journal.set_alert(session, "backlog_expiry", node, rule, None)
