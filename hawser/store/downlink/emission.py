"""Stores what the shore's intake has and makes: its cursor, the rules that it runs, and each step's commands."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from hashlib import blake2b
from typing import NamedTuple

import msgpack
from pydantic import BaseModel, TypeAdapter

from hawser.core.apply.streams import MAIN_STREAM, Stream
from hawser.core.capture.cursor import Cursor
from hawser.core.capture.emission import Command, Emission, StaleCopies
from hawser.core.capture.freed_keys import KeyWrite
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
from hawser.store.conflicts import ancestors, conflict_queries
from hawser.store.db import db_queries, journal, results
from hawser.store.db.database import Channel, Session
from hawser.store.db.results import SHORE_RESULTS_EPOCH
from hawser.store.db.signals import signal_conflicts
from hawser.store.downlink import downlink_queries
from hawser.store.downlink.downlink_queries import (
    GroupIncrement,
    NewCommandPart,
    NewSeen,
    OwnChangeCount,
    StaleKeyBaselines,
)
from hawser.store.repairs import blocking
from hawser.store.snapshots import chunk_requests

_TABLES = TypeAdapter(list[Table])
_MAX_NAMED_NODES = 20
"""A step with commands for more ships than this wakes the polls of all ships."""
_WITHOUT_RECEIPT = (Operation.FETCH, Operation.WHOLE, Operation.CHUNK)


class StagedRoutes(BaseModel):
    """The assignments and source tables that take effect when intake reaches the activation marker with this note."""

    note: str = ""
    assignments: list[int] = []
    sources: list[Table] = []


class ShoreCursor(NamedTuple):
    """The stored cursor of the shore's intake."""

    cursor: Cursor
    moves: int
    """How many times it has moved. The next move must name this number, which fences a stale worker."""


class ShoreRules(NamedTuple):
    """The shapes of the tables that the shore reads as of its cursor, and what it will switch to next."""

    sources: dict[TableName, Table]
    staged: StagedRoutes


async def read_cursor(session: Session) -> ShoreCursor:
    row = await downlink_queries.shore_intake_state(session)
    return ShoreCursor(Cursor.model_validate(row.cursor), row.moves)


async def capture_status(session: Session) -> CaptureStatus:
    row = await downlink_queries.shore_intake_state(session)
    cursor, _ = await read_cursor(session)
    return cursor.status(row.state, row.reason)


async def read_rules(session: Session) -> ShoreRules:
    row = await downlink_queries.shore_rules(session)
    sources = {table.name: table for table in _TABLES.validate_python(row.sources)}
    return ShoreRules(sources, StagedRoutes.model_validate(row.staged or {}))


async def read_renames(session: Session) -> ColumnRenames:
    return ColumnRenames.model_validate(await downlink_queries.shore_renames(session))


async def set_sources(session: Session, sources: Collection[Table]) -> None:
    await downlink_queries.set_sources(session, _TABLES.dump_python(list(sources), mode="json"))


def _key_hash(key: Row) -> bytes:
    return blake2b(msgpack.packb(key), digest_size=16).digest()


async def stale_copies(session: Session, rule: str, keys: Collection[Row]) -> StaleCopies:
    """Returns the digests of the stale copies that ships have of the rows with these keys."""
    keys_by_hash = {_key_hash(key): key for key in keys}
    copies = StaleCopies()
    for key_hash, filter_group, baseline in await downlink_queries.stale_copies(session, rule, list(keys_by_hash)):
        copies.setdefault(keys_by_hash[key_hash], {})[filter_group] = baseline
    return copies


async def save(
    session: Session, emission: Emission, before: Cursor, cursor: Cursor, now_ms: int
) -> list[list[Command]]:
    """Stores all that one step of intake has made. Returns the commands, in the parts of pages that were stored.

    The caller's transaction moves the cursor from `before` to `cursor`.
    """
    parts = await _save_commands(session, emission.commands, cursor.boundary, now_ms)
    if emission.outside:
        await _count_outside(session, emission.outside)
    if emission.without_command:
        await _add_empty_groups(session, emission.without_command)
    if emission.own_writes:
        await _save_own_writes(session, emission)
    await _save_key_writes(session, emission.key_writes)
    if emission.seen:
        await downlink_queries.add_seen(session, [NewSeen(*point, seq) for point, seq in emission.seen.items()])
    if emission.stale_copies:
        stale = [
            StaleKeyBaselines(rule, _key_hash(key), list(baselines), list(baselines.values()))
            for (rule, key), baselines in emission.stale_copies.items()
        ]
        await downlink_queries.replace_stale(session, stale)
    await _save_rejected_and_kept(session, emission, now_ms)
    for node, comparison in emission.comparisons:
        await chunk_requests.record_comparison(session, node, comparison)
    if cursor.boundary > before.boundary:
        await _wake_polls(session, emission.commands, before)
    return parts


async def _save_commands(session: Session, commands: list[Command], boundary: int, now_ms: int) -> list[list[Command]]:
    """Cuts the commands into pages, and stores each page's parts. Returns those parts."""
    if not commands:
        return []
    rows, parts = [], []
    for page in pages(commands, boundary):
        last_seq, opens = page[-1].change.seq, page[0].opens
        for (group_id, origin), part in _by_group_and_origin(page).items():
            body = wire.encode(Batch(SHORE_EPOCH, [command.change for command in part]))
            rows.append(NewCommandPart(group_id, last_seq, origin, opens, *summarise(part[0].plan, part), body))
            parts.append(part)
    await downlink_queries.add_commands(session, rows)
    await _add_members(session, (command.recipients for command in commands))
    await _add_receipts_and_totals(session, commands, now_ms)
    return parts


async def _add_receipts_and_totals(session: Session, commands: list[Command], now_ms: int) -> None:
    """Stores the commands' receipts, and adds the commands that are not control messages to their groups' totals."""
    changes_by_group = Counter[int]()
    own_counts = []
    for (group_id, origin), part in _by_group_and_origin(commands).items():
        changes = sum(not is_control_message(command.change) for command in part)
        changes_by_group[group_id] += changes
        if origin != SHORE:
            own_counts.append(OwnChangeCount(origin, group_id, changes))
        listed = [command.change for command in part if command.change.operation not in _WITHOUT_RECEIPT]
        stream = Stream(origin, SHORE_RESULTS_EPOCH, MAIN_STREAM)
        await results.add_receipts(session, stream, part[0].plan, listed, now_ms, group_id)
    last_seqs = {command.recipients.id: command.change.seq for command in commands}
    increments = [GroupIncrement(group_id, seq, changes_by_group[group_id]) for group_id, seq in last_seqs.items()]
    await downlink_queries.add_to_group_totals(session, increments)
    await downlink_queries.count_own_changes(session, own_counts)


def _by_group_and_origin(commands: list[Command]) -> dict[tuple[int, str], list[Command]]:
    parts: defaultdict[tuple[int, str], list[Command]] = defaultdict(list)
    for command in commands:
        parts[command.recipients.id, command.origin].append(command)
    return parts


async def _add_members(session: Session, groups: Iterable[RecipientGroup]) -> None:
    """Stores the members of the groups that are new. Call it before adding to their totals, which creates them."""
    by_id = {group.id: group for group in groups}
    for group_id in by_id.keys() - set(await downlink_queries.stored_groups(session, list(by_id))):
        nodes, assignments = zip(*by_id[group_id].members, strict=True)
        await downlink_queries.add_members(session, nodes, assignments, group_id, by_id[group_id].rule)


async def _add_empty_groups(session: Session, groups: Collection[RecipientGroup]) -> None:
    """Stores recipient groups that get no command in this step, unless they are stored already."""
    await _add_members(session, groups)
    group_ids = {group.id for group in groups}
    await downlink_queries.add_to_group_totals(session, [GroupIncrement(group_id) for group_id in group_ids])


async def _count_outside(session: Session, outside: list[tuple[RecipientGroup, int]]) -> None:
    """Adds the writes that are outside the dataset window to their groups' totals."""
    await _add_members(session, (group for group, _ in outside))
    sizes_by_group = defaultdict(list)
    for group, size_bytes in outside:
        sizes_by_group[group.id].append(size_bytes)
    increments = [
        GroupIncrement(group_id, outside_events=len(sizes), outside_bytes=sum(sizes))
        for group_id, sizes in sizes_by_group.items()
    ]
    await downlink_queries.add_to_group_totals(session, increments)


async def _save_own_writes(session: Session, emission: Emission) -> None:
    """Stores the shore's writes and the rows that they replaced, and signals the conflicts that they have outdated."""
    identities, group_ids, origins = zip(*emission.own_writes, strict=True)
    seqs, committed_ms = zip(*emission.own_writes.values(), strict=True)
    await downlink_queries.add_own_writes(session, identities, group_ids, origins, seqs, committed_ms)
    await ancestors.keep(session, emission.replaced)
    outdated = await downlink_queries.outdated_conflicts(session, identities)
    await signal_conflicts(session, "evidence_changed", outdated)


async def _save_key_writes(session: Session, writes: list[tuple[KeyWrite, Command]]) -> None:
    """Stores the keys that the commands free, and then notes which of the stored keys they take."""
    for frees, save_all in ((True, conflict_queries.add_freed_keys), (False, conflict_queries.take_freed_keys)):
        rows = [
            (
                write.identity,
                write.seq,
                write.digest,
                write.moved,
                write.statement,
                command.origin,
                command.recipients.id,
            )
            for write, command in writes
            if write.frees == frees
        ]
        if rows:
            await save_all(session, *zip(*rows, strict=True))


async def _save_rejected_and_kept(session: Session, emission: Emission, now_ms: int) -> None:
    """Stores the changes that became no command. A rejected one raises an alert, and a kept one awaits a catch-up."""
    for plan, changes in await _save_unsent(session, emission.rejections, Result.REJECTED, now_ms):
        lookup = f"hawser events list --rule {plan.rule.name} --result REJECTED"
        message = f"A change on the shore went to no ship: {changes[-1].fault}. See: {lookup}"
        await journal.set_alert(session, "shore_change_rejected", None, plan.rule.name, message)
    for plan, changes in await _save_unsent(session, emission.kept, None, now_ms):
        await blocking.keep_keys(session, None, plan.rule.name, "shore", {change.key for change in changes})


async def _save_unsent(
    session: Session, unsent: list[tuple[Plan, Change]], result: Result | None, now_ms: int
) -> list[tuple[Plan, list[Change]]]:
    """Stores the receipts and the result of changes that go to no ship. Returns the changes, grouped by plan."""
    by_plan: defaultdict[Plan, list[Change]] = defaultdict(list)
    for plan, change in unsent:
        by_plan[plan].append(change)
    for plan, changes in by_plan.items():
        await results.add_receipts(session, Stream(SHORE, SHORE_RESULTS_EPOCH, MAIN_STREAM), plan, changes, now_ms)
        rows = [
            db_queries.NewResultException(
                SHORE, SHORE_RESULTS_EPOCH, change.seq, plan.rule.name, result, change.fault, None, None
            )
            for change in changes
        ]
        await db_queries.add_exceptions(session, rows)
    return list(by_plan.items())


async def _wake_polls(session: Session, commands: list[Command], before: Cursor) -> None:
    """Wakes the waiting polls of the ships that have new commands."""
    nodes = {member.node for group in {command.recipients for command in commands} for member in group.members}
    # An earlier step may have begun the source transaction, with commands for other ships.
    wakes_all = before.seq > before.boundary or len(nodes) > _MAX_NAMED_NODES
    await session.notify(Channel.POLLS, *([""] if wakes_all else nodes))
