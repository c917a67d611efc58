"""Orders, counts and records expiries.

The source of a backlog counts the changes that an order covers, the shore puts that count on record, and only then are
those changes left unsent. The counting itself is in hawser/core/capture/expiry.py.
"""

from __future__ import annotations

import time

from hawser.core.base.errors import InvalidInputError
from hawser.core.base.units import format_size, parse_seconds, plural
from hawser.core.capture.emission import size_bytes
from hawser.core.capture.expiry import add_to_count
from hawser.core.link.backlog_stats import Direction
from hawser.core.link.node_config import ExpiryOrder
from hawser.core.link.protocol import ExpiryCount
from hawser.core.operator.operating import Expiring, Expiry, ExpiryQuery
from hawser.core.rules.dataset import format_moment
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import batch_builder, downlink_queries
from hawser.store.rules.assignments import OFFLINE_AFTER


async def orders(session: Session, node: str, direction: Direction) -> list[ExpiryOrder]:
    """Returns the unfinished orders for one direction of a ship's link, oldest first."""
    return await downlink_queries.expiry_orders(session, node, direction)


async def find(session: Session, query: ExpiryQuery) -> list[Expiry]:
    """Returns the expiries that match an operator's query, newest first."""
    return await downlink_queries.list_expiries(
        session, query.node, query.rule, query.id or None, OFFLINE_AFTER, query.before, query.limit
    )


async def order(session: Session, plans: PlanCache, request: Expiring, person: str) -> list[Expiry]:
    """Orders an expiry under the published version's policy, for each of the requested ships, and returns the orders.

    The shore counts its own backlog at once. A ship counts its backlog when it is next in touch.
    """
    identifiers = []
    for node, assignment in await downlink_queries.expirable(session, request.node, request.rule):
        plan = await plans.one(session, assignment)
        if (policy := plan.rule.expiry) is None:
            raise InvalidInputError(
                f'The published version of rule "{request.rule}" has no expiry policy. Add one, such as '
                "expiry: {column: taken_at, after: 30d, target: keep, owner: NAME}, and have it approved and published."
            )
        column_type = plan.columns[plan.position(policy.column) or 0].type
        cutoff = format_moment(time.time() - parse_seconds(policy.after), column_type, policy.timezone)
        identifier = await downlink_queries.add_expiry(
            session,
            node=node,
            rule=request.rule,
            version=plan.assignment.version,
            direction=plan.rule.direction,
            column=policy.column,
            cutoff=cutoff,
            keeps_deletes=policy.target == "apply_deletes",
            dry_run=request.dry_run,
            owner=policy.owner,
            actor=person,
        )
        identifiers.append(identifier)
        if plan.rule.direction == "down":
            await confirm(session, node, identifier, await _count_latest_order(session, plans, node))
        else:
            await _announce_to_ship(session, node)
    if not identifiers:
        raise InvalidInputError(f'Rule "{request.rule}" is not published for {request.node or "any node"}.')
    return (await find(session, ExpiryQuery.model_construct(id=identifiers, limit=len(identifiers))))[::-1]


async def _count_latest_order(session: Session, plans: PlanCache, node: str) -> ExpiryCount:
    """Counts the ship's unsent commands that its latest shore-to-ship order covers."""
    latest, count = (await orders(session, node, "down"))[-1], ExpiryCount(through=0, changes=0, size_bytes=0)
    async for parts in batch_builder.unsent_pages(session, node, [latest.rule]):
        for row, changes in parts:
            add_to_count(count, latest, await plans.one(session, row.assignment), changes, size_bytes)
    return count


async def confirm(session: Session, node: str, identifier: int, count: ExpiryCount) -> None:
    """Puts an order's count on record, after which its changes expire. A repeated count is ignored."""
    row = await downlink_queries.count_expiry(session, node, identifier, count.through, count.changes, count.size_bytes)
    if row is None:
        return
    if not row.dry_run:
        detail = (
            f"{plural(count.changes, 'change')} ({format_size(count.size_bytes)}) from before {row.cutoff} "
            f"will not be delivered, under the policy of version {row.version}, whose owner is {row.owner}."
        )
        await db_queries.audit(session, row.actor, "backlog.expire", node, row.rule, f"expiry {identifier}", detail)
        if count.changes:
            await journal.set_alert(session, "backlog_expiry", node, row.rule, detail)
    if row.direction == "up":
        await _announce_to_ship(session, node)


async def _announce_to_ship(session: Session, node: str) -> None:
    """Raises the revision of the node config, which has the ship's orders, so that its next poll fetches it."""
    await downlink_queries.raise_config_revision(session, node)
    await session.notify(Channel.POLLS, node)


async def review(session: Session) -> None:
    """Finishes the expiries whose changes all have results, and clears their alerts."""
    for node, rule in await downlink_queries.finish_expiries(session):
        await journal.set_alert(session, "backlog_expiry", node, rule, None)
