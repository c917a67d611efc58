"""The shore's intake in PostgreSQL: its cursor, the rules that it runs, and the commands that it makes."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from hashlib import blake2b

import msgpack
from pydantic import BaseModel, TypeAdapter

from hawser.core.apply.streams import MAIN_STREAM, Stream
from hawser.core.capture.cursor import Cursor
from hawser.core.capture.emission import Command, Emission, StaleCopies
from hawser.core.capture.pages import pages, summarise
from hawser.core.capture.recipients import RecipientGroup
from hawser.core.link.protocol import CaptureStatus
from hawser.core.messages import wire
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import SHORE, SHORE_EPOCH, Batch, Change, Operation, Result
from hawser.core.rows.schema import Table, TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.renames import ColumnRenames
from hawser.store.conflicts import ancestors
from hawser.store.db import db_queries, journal, results
from hawser.store.db.database import Channel, Session
from hawser.store.db.results import SHORE_RUN
from hawser.store.db.signals import signal_conflicts
from hawser.store.downlink import downlink_queries
from hawser.store.repairs import blocking
from hawser.store.snapshots import chunk_requests

_TABLES = TypeAdapter(list[Table])
_MAX_NAMED_NODES = 20
_UNLISTED = (Operation.FETCH, Operation.WHOLE, Operation.CHUNK)


class StagedRoutes(BaseModel):
    """Takes effect when intake reaches the activation marker with this note."""

    note: str = ""
    assignments: list[int] = []
    sources: list[Table] = []


async def read_cursor(session: Session) -> tuple[Cursor, int]:
    """And the count of its moves, which the next must name."""
    (row,) = await downlink_queries.shore(session)
    return Cursor.model_validate(row.cursor), row["moves"]


async def capture_status(session: Session) -> CaptureStatus:
    (row,), (cursor, _) = await downlink_queries.shore(session), await read_cursor(session)
    return cursor.status(row.state, row["reason"])


async def read_rules(session: Session) -> tuple[dict[TableName, Table], StagedRoutes]:
    (row,) = await downlink_queries.shore_rules(session)
    return {table.name: table for table in _TABLES.validate_python(row.sources)}, StagedRoutes(**row["staged"] or {})


async def read_renames(session: Session) -> ColumnRenames:
    return ColumnRenames.model_validate(await downlink_queries.shore_renames(session))


async def set_sources(session: Session, sources: Collection[Table]) -> None:
    await downlink_queries.set_sources(session, _TABLES.dump_python(list(sources), mode="json"))


def _hashed(key: Row) -> bytes:
    return blake2b(msgpack.packb(key), digest_size=16).digest()


async def stale_copies(session: Session, rule: str, keys: Collection[Row]) -> StaleCopies:
    by_hash, copies = {_hashed(key): key for key in keys}, StaleCopies()
    for key_hash, party, baseline in await downlink_queries.stale_copies(session, rule, list(by_hash)):
        copies.setdefault(by_hash[key_hash], {})[party] = baseline
    return copies


async def save(
    session: Session, emission: Emission, before: Cursor, cursor: Cursor, now_ms: int
) -> list[list[Command]]:
    """Gives the commands as they were stored together."""
    stored = await _save_commands(session, emission.commands, cursor.boundary, now_ms)
    if emission.outside:
        await _count_outside(session, emission.outside)
    if emission.without_command:
        await _add_members(session, emission.without_command)
        await downlink_queries.grow_audience(
            session, [(each, 0, 0, 0, 0) for each in {it.id for it in emission.without_command}]
        )
    if emission.own_writes:
        rows = [(*place, *write) for place, write in emission.own_writes.items()]
        await downlink_queries.add_own_writes(session, *zip(*rows, strict=True))
        await ancestors.keep(session, emission.replaced)
        outdated = await downlink_queries.outdated_conflicts(
            session, [identity for identity, *_ in emission.own_writes]
        )
        await signal_conflicts(session, "evidence_changed", [row.id for row in outdated])
    if emission.seen:
        await downlink_queries.add_seen(session, [(*place, seq) for place, seq in emission.seen.items()])
    if emission.stale_copies:
        stale = [
            (rule, _hashed(key), list(held), list(held.values())) for (rule, key), held in emission.stale_copies.items()
        ]
        await downlink_queries.replace_stale(session, stale)
    for plan, changes in await _save_unsent(session, emission.rejections, Result.REJECTED, now_ms):
        lookup = f"hawser events list --rule {plan.rule.name} --result REJECTED"
        message = f"A change on the shore went to no ship: {changes[-1].fault}. See: {lookup}"
        await journal.set_alert(session, "shore_change_rejected", None, plan.rule.name, message)
    for plan, changes in await _save_unsent(session, emission.kept, None, now_ms):
        await blocking.keep(session, None, plan.rule.name, "shore", {change.key for change in changes})
    for node, parcel in emission.comparisons:
        await chunk_requests.take_comparison(session, node, parcel)
    if cursor.boundary > before.boundary:
        nodes = {
            member.node
            for audience in {command.recipients for command in emission.commands}
            for member in audience.members
        }
        # An earlier step may have begun the transaction, for other ships.
        everyone = before.seq > before.boundary or len(nodes) > _MAX_NAMED_NODES
        await session.notify(Channel.POLLS, *([""] if everyone else nodes))
    return stored


async def _save_commands(session: Session, commands: list[Command], boundary: int, now_ms: int) -> list[list[Command]]:
    if not commands:
        return []
    rows, stored = [], []
    for page in pages(commands, boundary):
        for (audience, origin), part in _by_audience(page).items():
            body = wire.encode(Batch(SHORE_EPOCH, [command.change for command in part]))
            rows.append((audience, page[-1].change.seq, origin, page[0].opens, *summarise(part[0].plan, part), body))
            stored.append(part)
    await downlink_queries.add_commands(session, rows)
    await _add_members(session, (command.recipients for command in commands))
    counts, own = Counter[int](), []
    for (audience, origin), part in _by_audience(commands).items():
        counts[audience] += (plain := sum(not is_control_message(command.change) for command in part))
        if origin != SHORE:
            own.append((origin, audience, plain))
        listed = [each.change for each in part if each.change.operation not in _UNLISTED]
        await results.add_receipts(
            session, Stream(origin, SHORE_RUN, MAIN_STREAM), part[0].plan, listed, now_ms, audience
        )
    last = {command.recipients.id: command.change.seq for command in commands}
    await downlink_queries.grow_audience(session, [(each, seq, counts[each], 0, 0) for each, seq in last.items()])
    await downlink_queries.count_own(session, own)
    return stored


async def _add_members(session: Session, of: Iterable[RecipientGroup]) -> None:
    audiences = {audience.id: audience for audience in of}
    for identifier in audiences.keys() - {
        row.id for row in await downlink_queries.known_audiences(session, list(audiences))
    }:
        await downlink_queries.add_members(
            session, *zip(*audiences[identifier].members, strict=True), identifier, audiences[identifier].rule
        )


async def _count_outside(session: Session, outside: list[tuple[RecipientGroup, int]]) -> None:
    await _add_members(session, (audience for audience, _ in outside))
    sizes = defaultdict(list)
    for audience, size in outside:
        sizes[audience.id].append(size)
    await downlink_queries.grow_audience(session, [(each, 0, 0, len(own), sum(own)) for each, own in sizes.items()])


def _by_audience(commands: list[Command]) -> dict[tuple[int, str], list[Command]]:
    parts: defaultdict[tuple[int, str], list[Command]] = defaultdict(list)
    for command in commands:
        parts[command.recipients.id, command.origin].append(command)
    return parts


async def _save_unsent(
    session: Session, unsent: list[tuple[Plan, Change]], result: Result | None, now_ms: int
) -> list[tuple[Plan, list[Change]]]:
    by_plan: defaultdict[Plan, list[Change]] = defaultdict(list)
    for plan, change in unsent:
        by_plan[plan].append(change)
    for plan, changes in by_plan.items():
        await results.add_receipts(session, Stream(SHORE, SHORE_RUN, MAIN_STREAM), plan, changes, now_ms)
        rows = [(SHORE, SHORE_RUN, change.seq, plan.rule.name, result, change.fault, None, None) for change in changes]
        await db_queries.add_exception(session, rows)
    return list(by_plan.items())
