"""A ship's heartbeat, and the news that waits for it."""

from datetime import datetime
from typing import NamedTuple
from zlib import crc32

from asyncpg import Record
from pydantic_core import to_json

from hawser.core.link.protocol import MAX_REJECTIONS, Heartbeat, Identity, PollRequest, PollResponse, Rejection
from hawser.store.conflicts import conflicts
from hawser.store.db import journal
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.downlink import backlogs, commands, expiring
from hawser.store.nodes import config
from hawser.store.nodes.identity import Calling, NotAuthorisedError
from hawser.store.rules import assignments
from hawser.store.snapshots import snapshots
from hawser.store.uplink import uplink_queries

_KEPT_APART = {"rules", "backlogs", "usage", "counted", "same_notices", "heartbeat_number"}


class Bulletin(NamedTuple):
    news: PollResponse
    body: bytes
    is_new: bool
    limit: int | None
    opens_at: datetime | None
    """When a transfer window next changes, if commands wait."""


async def save_report(session: Session, ship: Identity, report: Heartbeat) -> None:
    node = ship.node
    ((revision, has_alerts),) = await uplink_queries.save_report(
        session,
        node,
        report.model_dump(mode="json", exclude=_KEPT_APART),
        report.same_notices,
        report.heartbeat_number.model_dump(),
    )
    await uplink_queries.note_backlog(session, node, report.barrier, report.barrier_seqs)
    await conflicts.note_arrivals(session, node)
    if report.rules:
        await assignments.save_answer(session, node, report.rules, revision)
    if report.backlogs:
        await uplink_queries.save_backlogs(
            session, node, report.model_dump(mode="json", include={"backlogs"})["backlogs"]
        )
    if report.usage:
        await uplink_queries.save_usage(
            session, [(node, it.day, it.rule, ship.epoch, it.up, it.down) for it in report.usage]
        )
    if report.alarms or has_alerts:
        await journal.set_alarms(
            session, node, "^(clock|binlog_expiring|(disk_)?quota_.*)$", [(node, alarm) for alarm in report.alarms]
        )
    for identifier, count in report.counted.items():
        await expiring.confirm(session, node, identifier, count)


async def acknowledge(session: Session, ship: Calling, known: PollRequest) -> None:
    """Records what a poll says that the ship has, and what its client can run."""
    node = ship.node
    await uplink_queries.mark_seen(session, node)
    if known.acknowledged_heartbeats is not None and known.level != ship.client_level:
        await assignments.set_client_level(session, node, known.level)
    if known.partial_batches:
        await uplink_queries.acknowledge_parcels(
            session, node, list(known.partial_batches), list(known.partial_batches.values())
        )


async def read_poll_response(session: Session, plans: Plans, ship: Identity, known: PollRequest) -> Bulletin:
    # In this order: `seen` must not be newer than the commands, nor the commands newer than the rules and loads.
    seen = (
        dict(map(tuple, await uplink_queries.latest_seen(session, ship.node, ship.epoch))) if known.wants_seen else {}
    )
    offer = await commands.offer(session, plans, ship, known)
    row = await uplink_queries.news(session, ship.node)
    if row is None or row.revoked:
        raise NotAuthorisedError("This ship's token has been revoked.")
    news = PollResponse(barrier=row.barrier, rotate=row["rotate"], fragments=offer.fragments, more=offer.more)
    news.seen = {rule: seq for rule, seq in seen.items() if rule not in offer.waiting}
    await _add_results(session, ship, known, news, row)
    if row.rules_revision != known.rules_revision:
        news.rules = await assignments.read_offer(session, ship.node, known)
    if row.governance != known.config_revision:
        news.node_config = await config.read(session, ship.node)
        news.node_config.expiries = await expiring.orders(session, ship.node, "up")
    if known.last_chunk_request is not None:
        await _add_snapshots(session, ship.node, known, news, row.has_snapshots)
    news.backlogs = None if offer.unsent else {}
    told = (news.chunk_requests, news.fragments, news.finished, news.rules, news.node_config, news.rotate)
    is_new = any(told) or news.loading is not None or news.barrier != known.barrier
    return Bulletin(news, offer.body, is_new, row.down_limit, offer.opens_at)


async def add_backlogs(session: Session, node: str, news: PollResponse) -> None:
    """They are no reason to answer, so they are counted only for an answer that goes out."""
    news.backlogs = {rule: each for (_, rule), each in (await backlogs.on_shore(session, node, unsent=True)).items()}


async def _add_results(session: Session, ship: Identity, known: PollRequest, news: PollResponse, row: Record) -> None:
    if row["results"] != known.results:
        news.results, news.rejected = row["results"], row["rejected"]
        for rule, through, merged, expired in await uplink_queries.results_since(
            session, ship.node, ship.epoch, known.results
        ):
            news.finished[rule] = through
            if merged or expired:
                news.skipped[rule] = merged, expired
        if news.rejected != known.rejected:
            rows = await uplink_queries.latest_rejections(session, ship.node, ship.epoch, MAX_REJECTIONS)
            news.rejections = [Rejection.model_validate(dict(each)) for each in rows]


async def _add_snapshots(session: Session, node: str, known: PollRequest, news: PollResponse, has_any: bool) -> None:
    loading = []
    if has_any:
        news.chunk_requests = [
            body for (body,) in await uplink_queries.asks_for_ship(session, node, known.last_chunk_request)
        ]
        loading = await snapshots.loading(session, node)
    if (tag := crc32(to_json(loading)) + 1 if loading else 0) != known.loading:
        news.loading, news.loading_tag = loading, tag
