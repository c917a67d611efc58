"""Every change's result: runs of receipts, plus the exceptions."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from zlib import crc32

import msgpack
import zstandard
from asyncpg import Record

from hawser.core.changes import Change, Operation, Position, Result, change_id, trace_id
from hawser.core.errors import InvalidInputError
from hawser.core.operating import Event, EventPage, EventQuery
from hawser.core.plan import Plan
from hawser.core.streams import Outcome, Stream
from hawser.core.values import Row, key_text
from hawser.store.assignments import Plans
from hawser.store.database import Session

_RECEIPTS_FORMAT = 1
_RUN_CHANGES = 1000
_LATENCY_SAMPLES = 20
_END = 2**62


def _spellings(plan: Plan, key: Row) -> set[str]:
    """A key is found as the shore has it, or without the parts that the rule adds, in any letter case."""
    found = {key_text(key).casefold()}
    if plan.constants:
        found.add(key_text([part for at, part in enumerate(key) if at not in plan.constants]).casefold())
    return found


def _hash(spelling: str) -> int:
    return crc32(spelling.encode(errors="replace")) >> 1


def _moment(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


async def record(session: Session, stream: Stream, plan: Plan, changes: Sequence[Change], outcome: Outcome) -> None:
    node, rule, finished_at = stream.origin, plan.rule.name, _moment(outcome.applied_ms)
    rows = []
    for start in range(0, len(changes), _RUN_CHANGES):
        run = changes[start : start + _RUN_CHANGES]
        keys = [_keys(plan, each) for each in run]
        receipts = [
            (each.seq, each.operation, own, each.position, each.committed_ms, each.business_time, each.baseline)
            for each, own in zip(run, keys, strict=True)
        ]
        packed = zstandard.compress(msgpack.packb((_RECEIPTS_FORMAT, receipts)))
        hashes = list({_hash(spelling) for own in keys for key in own for spelling in _spellings(plan, key)})
        refused = sum(each.seq in outcome.rejected for each in run)
        counts = run[0].seq, run[-1].seq, len(run) - refused, refused
        rows.append((node, stream.epoch, rule, plan.assignment.id, *counts, hashes, packed, finished_at))
    await session.run_many("add_results", rows)
    rejected = {each.seq: outcome.rejected[each.seq] for each in changes if each.seq in outcome.rejected}
    if rejected:
        await session.run("add_rejections", node, stream.epoch, rule, list(rejected), list(rejected.values()))
    applied = len(changes) - len(rejected)
    samples = [
        max(0, outcome.applied_ms - each.committed_ms) for each in changes[:: len(changes) // _LATENCY_SAMPLES + 1]
    ]
    last_rejection = next(reversed(rejected.values()), None)
    last_applied_at = finished_at if applied else None
    await session.run("count_in_flow", node, rule, applied, len(rejected), last_applied_at, last_rejection, samples)


def _keys(plan: Plan, change: Change) -> list[Row]:
    """Its key, and the one that it gives the row."""
    if change.operation != Operation.UPDATE or not change.columns or change.columns[0] >= plan.key_width:
        return [change.key]
    moved = dict(zip(change.columns, change.values, strict=True))
    return [change.key, tuple(moved.get(at, part) for at, part in enumerate(change.key))]


async def find(session: Session, plans: Plans, query: EventQuery) -> EventPage:
    """Newest first."""
    node, epoch, seq = query.node, None, None
    if query.id:
        if not (match := re.fullmatch(r"(.+)/(\d{1,9})/(\d{1,18})", query.id)):
            raise InvalidInputError(f'"{query.id}" is not the id of a change, such as ship-1/1/42.')
        node, epoch, seq = match[1], int(match[2]), int(match[3])
    row_id, before_seq = map(int, query.page.split(".")) if query.page else (_END, _END)
    key_hash = None if query.key is None else _hash(query.key.casefold())
    events: list[Event] = []
    while rows := await session.all("find_results", row_id, query.rule, node, key_hash, query.result, epoch, seq):
        named = await plans.get(session, {row["assignment"] for row in rows})
        for row in rows:
            below = before_seq if row["id"] == row_id else _END
            for found_seq, event in _events(row, named[row["assignment"]], query, seq, below):
                events.append(event)
                if len(events) == query.limit:
                    return EventPage(events=events, next_page=f"{row['id']}.{found_seq}")
        row_id, before_seq = rows[-1]["id"] - 1, _END
    return EventPage(events=events, next_page=None)


def _events(
    row: Record, plan: Plan, query: EventQuery, only_seq: int | None, below: int
) -> Iterator[tuple[int, Event]]:
    _, receipts = msgpack.unpackb(zstandard.decompress(row["receipts"]), use_list=False)
    for seq, operation, keys, position, committed_ms, business_time, baseline in reversed(receipts):
        reason = (row["reasons"] or {}).get(str(seq))
        result = Result.APPLIED if reason is None else Result.REJECTED
        if seq >= below or only_seq not in (None, seq) or query.result not in (None, result):
            continue
        if query.key is not None and not any(query.key.casefold() in _spellings(plan, key) for key in keys):
            continue
        identifier = change_id(row["node"], row["epoch"], seq)
        yield (
            seq,
            Event(
                id=identifier,
                rule=plan.rule.name,
                rule_version=plan.assignment.version,
                node=row["node"],
                origin=row["node"],
                direction="up",
                table=str(plan.rule.ship_table),
                key=key_text(keys[0]),
                new_key=key_text(keys[-1]) if keys[-1] != keys[0] else None,
                operation=Operation(operation).name.lower(),
                result=result,
                reason=reason,
                baseline=baseline and baseline.hex(),
                source_position=str(Position(*position)),
                business_time=business_time,
                committed_at=_moment(committed_ms),
                finished_at=row["finished_at"],
                trace_id=trace_id(identifier),
            ),
        )
