"""A ship's heartbeat, and the news that waits for it."""

from zlib import crc32

from pydantic_core import to_json

from hawser.core.protocol import MAX_REJECTIONS, Identity, Known, News, Rejection, Report
from hawser.store import assignments, commands, conflicts, snapshots
from hawser.store.database import Session
from hawser.store.identity import NotAuthorisedError


async def save_report(session: Session, node: str, report: Report) -> None:
    revision = await session.value("save_report", node, report.model_dump(mode="json", exclude={"rules", "backlogs"}))
    await session.run("note_backlog", node, report.barrier, report.barrier_seq)
    await conflicts.note_arrivals(session, node)
    if report.rules:
        await assignments.save_answer(session, node, report.rules, revision)
    if backlogs := report.backlogs.values():
        change_bytes = [backlog.pending_bytes / (backlog.pending_events or 1) for backlog in backlogs]
        await session.run(
            "save_backlogs", node, list(report.backlogs), [each.captured for each in backlogs], change_bytes
        )


async def read_news(session: Session, ship: Identity, known: Known) -> tuple[News, bytes, bool]:
    """The news, the commands that go with it, and whether any of it is new to the ship."""
    # In this order: `seen` must not be newer than the commands, nor the commands newer than the rules and loads.
    seen = dict(map(tuple, await session.all("latest_seen", ship.node, ship.epoch))) if known.remembers else {}
    offer = None if known.commands is None else await commands.offer(session, ship, known.commands, known.limit_bytes)
    row = await session.one("news", ship.node)
    if row is None or row["revoked"]:
        raise NotAuthorisedError("This ship's token has been revoked.")
    news = News(checkpoint=row["checkpoint"], barrier=row["barrier"], rotate=row["rotate"])
    if offer:
        news.commands, news.more = offer.through, offer.more
    else:
        news.seen = seen
    if news.checkpoint > known.checkpoint:
        span = known.checkpoint, news.checkpoint
        rows = await session.all("rejections_between", ship.node, ship.epoch, *span, MAX_REJECTIONS)
        news.rejections = [Rejection.model_validate(dict(each)) for each in rows]
        if len(rows) == MAX_REJECTIONS:
            news.checkpoint = rows[-1]["seq"]
    if row["rules_revision"] != known.rules_revision:
        news.rules = await assignments.read_offer(session, ship.node, known.last_assignment)
    if known.asks is not None:
        await _add_snapshots(session, ship.node, known, news, row["has_snapshots"])
    is_new = (
        news.asks
        or news.loading is not None
        or offer
        or news.checkpoint > known.checkpoint
        or news.rules
        or news.rotate
        or news.barrier != known.barrier
    )
    return news, offer.body if offer else b"", bool(is_new)


async def _add_snapshots(session: Session, node: str, known: Known, news: News, has_any: bool) -> None:
    loading = []
    if has_any:
        news.asks = [body for (body,) in await session.all("asks_for_ship", node, known.asks)]
        loading = await snapshots.loading(session, node)
    if (tag := crc32(to_json(loading)) + 1 if loading else 0) != known.loading:
        news.loading, news.loading_tag = loading, tag
