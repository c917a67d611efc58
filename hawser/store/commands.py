"""Commands on their way to a ship: what it is offered, and how far its delivery has come."""

from bisect import bisect_left
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

from hawser.core import wire
from hawser.core.changes import SHORE_EPOCH, Batch, Change, Operation
from hawser.core.emission import PAGE_CHANGES
from hawser.core.pacing import MAX_BATCH_BYTES
from hawser.core.protocol import Identity
from hawser.store.database import Session

# More than one page can have, so that the next page is always in sight.
_ROWS = PAGE_CHANGES + 100


class Offer(NamedTuple):
    through: int
    more: bool
    body: bytes


async def offer(session: Session, ship: Identity, after_seq: int, limit_bytes: int) -> Offer | None:
    """Whole pages, at least one, in the ship's own assignments and with the `seen` that holds for it."""
    rows = await session.all("next_commands", ship.node, after_seq, _ROWS)
    pages = [list(page) for _, page in groupby(rows, itemgetter("page"))]
    taken, size, boundary = 0, 0, 0
    for page, following in zip(pages[: -1 if len(rows) >= _ROWS else None], [*pages[1:], None], strict=False):
        size += sum(row["size_bytes"] for row in page)
        if taken and size > min(limit_bytes, MAX_BATCH_BYTES):
            break
        taken += 1
        if following is None or following[0]["opens"] != page[0]["opens"]:
            boundary = page[0]["page"]
    if not taken:
        return None
    rows = [row for page in pages[:taken] for row in page]
    members = {row["audience"]: row for row in rows}
    by_rule: dict[str, list[Change]] = {}
    for audience, body in await session.all("command_bodies", *zip(*(row[:3] for row in rows), strict=True)):
        member = members[audience]
        by_rule.setdefault(member["rule"], []).extend(
            change._replace(assignment=member["assignment"])
            for change in wire.decode(body).changes
            if change.seq > member["through"]
        )
    changes = sorted([each for rule, run in by_rule.items() for each in await _with_seen(session, ship, rule, run)])
    if not changes:
        return None
    boundary = max((change.seq for change in changes if change.seq <= boundary), default=0)
    return Offer(rows[-1]["page"], taken < len(pages), wire.encode(Batch(SHORE_EPOCH, boundary, changes)))


async def _with_seen(session: Session, ship: Identity, rule: str, changes: list[Change]) -> list[Change]:
    seqs = [change.seq for change in changes]
    history = await session.all("seen_between", ship.node, ship.epoch, rule, min(seqs), max(seqs))
    if not history:
        return changes
    marks, seens = [row["shore_seq"] for row in history], [0, *(row["ship_seq"] for row in history)]
    return [
        each if each.operation == Operation.VERDICT else each._replace(seen=seens[bisect_left(marks, each.seq)])
        for each in changes
    ]
