"""Every change's result: runs of receipts, plus the exceptions."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any
from zlib import crc32

import msgpack
import zstandard
from asyncpg import Record

from hawser.core.changes import SHORE, SHORE_EPOCH, Change, Operation, Position, Result, change_id, trace_id
from hawser.core.errors import InvalidInputError
from hawser.core.operating import Event, EventPage, EventQuery
from hawser.core.plan import Plan
from hawser.core.spared import CANCELLED, Group
from hawser.core.streams import Stream
from hawser.core.values import Row, key_text
from hawser.store.assignments import Plans
from hawser.store.database import Session

_RECEIPTS_FORMAT = 1
_RUN_CHANGES = 1000
_END = 2**62
_USUAL = (None, None, None)
SHORE_RUN = 0
"""The epoch under which the shore's changes, and so the commands, are kept."""


def _spellings(plan: Plan, key: Row) -> set[str]:
    """A key is found as the shore has it, or without the parts that the rule adds, in any letter case."""
    found = {key_text(key).casefold()}
    if plan.constants:
        found.add(key_text([part for at, part in enumerate(key) if at not in plan.constants]).casefold())
    return found


def _hash(spelling: str) -> int:
    return crc32(spelling.encode(errors="replace")) >> 1


def moment(milliseconds: int) -> datetime:
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


async def add_receipts(
    session: Session,
    run_of: Stream,
    plan: Plan,
    changes: Sequence[Change],
    finished_ms: int,
    audience: int | None = None,
) -> None:
    """`run_of` names the origin. With `SHORE_RUN` for its epoch, these are the shore's changes."""
    node, rows = SHORE if run_of.epoch == SHORE_RUN else run_of.origin, []
    for start in range(0, len(changes), _RUN_CHANGES):
        run = changes[start : start + _RUN_CHANGES]
        keys = [plan.keys(each) for each in run]
        receipts = [
            (each.seq, each.operation, own, each.position, each.committed_ms, each.business_time, each.baseline)
            for each, own in zip(run, keys, strict=True)
        ]
        packed = zstandard.compress(msgpack.packb((_RECEIPTS_FORMAT, receipts)))
        hashes = list({_hash(spelling) for own in keys for key in own for spelling in _spellings(plan, key)})
        whose = node, run_of.epoch, plan.rule.name, plan.assignment.id, run_of.origin, audience
        rows.append((*whose, run[0].seq, run[-1].seq, hashes, packed, moment(finished_ms)))
    await session.run_many("add_results", rows)


async def add_spared(session: Session, node: str, epoch: int, rule: str, groups: Sequence[Group]) -> tuple[int, int]:
    """Gives how many were merged, and how many expired."""
    fates = sorted((seq, group.fate) for group in groups for seq in group.seqs)
    runs = (fates[start : start + _RUN_CHANGES] for start in range(0, len(fates), _RUN_CHANGES))
    await session.run_many(
        "add_spared", [(node, epoch, rule, run[0][0], run[-1][0], *zip(*run, strict=True)) for run in runs]
    )
    expired = sum(fate < 0 for _, fate in fates)
    return len(fates) - expired, expired


def keys_by_seq(receipts: bytes) -> dict[int, Sequence[Row]]:
    return {seq: keys for seq, _, keys, *_ in _unpacked(receipts)}


def _unpacked(receipts: bytes) -> Sequence[Any]:
    found: Sequence[Any] = msgpack.unpackb(zstandard.decompress(receipts), use_list=False)[1]
    return found


def has_key(plan: Plan, keys: Sequence[Row], typed: str) -> bool:
    return any(typed.casefold() in _spellings(plan, key) for key in keys)


def parse_id(identifier: str, ship: str | None) -> tuple[str | None, int, int]:
    """The node, epoch and seq that its exceptions are kept under."""
    if not (match := re.fullmatch(r"(.+)/(\d{1,9})/(\d{1,18})(?:@(.+))?", identifier)):
        raise InvalidInputError(f'"{identifier}" is not the id of a change, such as ship-1/1/42.')
    return (
        (match[4] or ship, SHORE_RUN, int(match[3])) if match[1] == SHORE else (match[1], int(match[2]), int(match[3]))
    )


async def find(session: Session, plans: Plans, query: EventQuery) -> EventPage:
    """Newest first. A page ends only after all the commands of a change."""
    node, epoch, seq = parse_id(query.id, query.node) if query.id else (query.node, None, None)
    row_id, before_seq = map(int, query.page.split(".")) if query.page else (_END, _END)
    key_hash = None if query.key is None else _hash(query.key.casefold())
    events: list[Event] = []
    while rows := await session.all("find_results", row_id, query.rule, node, key_hash, query.result, epoch, seq):
        named = await plans.get(session, {row["assignment"] for row in rows})
        for row in rows:
            below = before_seq if row["id"] == row_id else _END
            for found_seq, found in _events(row, named[row["assignment"]], query, seq, below):
                events += found
                if len(events) >= query.limit:
                    return EventPage(events=events, next_page=f"{row['id']}.{found_seq}")
        row_id, before_seq = rows[-1]["id"] - 1, _END
    return EventPage(events=events, next_page=None)


def _events(
    row: Record, plan: Plan, query: EventQuery, only_seq: int | None, below: int
) -> Iterator[tuple[int, list[Event]]]:
    exceptions = {(node, seq): rest for node, seq, *rest in row["exceptions"] or ()}
    down, ships = row["epoch"] == SHORE_RUN, row["ships"] or {}
    for seq, operation, keys, position, committed_ms, business_time, baseline in reversed(_unpacked(row["receipts"])):
        if seq >= below or only_seq not in (None, seq):
            continue
        if query.key is not None and not has_key(plan, keys, query.key):
            continue
        identifier = change_id(row["node"], row["epoch"] or SHORE_EPOCH, seq)
        # The change's own result, after that of its command on each ship that has answered.
        results: list[Any] = [
            (f"{identifier}@{ship}", ship, None, *exceptions.get((ship, seq), (Result.COMMAND_APPLIED, *_USUAL)))
            for ship, through in ships.items()
            if seq <= through
        ]
        node = row["node"] if not down else next(iter(ships)) if len(ships) == 1 else None
        usual = Result.FORWARDED if down else Result.APPLIED
        results.append((identifier, node, row["finished_at"], *exceptions.get((row["node"], seq), (usual, *_USUAL))))
        yield (
            seq,
            [
                Event(
                    id=name,
                    rule=plan.rule.name,
                    rule_version=plan.assignment.version,
                    node=ship,
                    origin=row["origin"],
                    direction="down" if down else "up",
                    table=str(plan.rule.table_on("shore" if down else "ship")),
                    key=key_text(keys[0]),
                    new_key=key_text(keys[-1]) if keys[-1] != keys[0] else None,
                    operation=Operation(operation).name.lower(),
                    result=result,
                    reason=_explained(reason, fate, name),
                    absorbed_by=_sibling(name, fate) if fate and fate > 0 else None,
                    conflict=conflict,
                    baseline=baseline and baseline.hex(),
                    source_position=str(Position(*position)) if committed_ms else None,
                    business_time=business_time,
                    committed_at=moment(committed_ms) if committed_ms else None,
                    finished_at=finished_at,
                    trace_id=trace_id(identifier),
                )
                for name, ship, finished_at, result, reason, conflict, fate in results
                if result and query.result in (None, result)
            ],
        )


def _sibling(identifier: str, seq: int) -> str:
    return re.sub(r"\d+(?=(@[^/]*)?$)", str(seq), identifier, count=1)


def _explained(reason: str | None, fate: int | None, identifier: str) -> str | None:
    if fate is None:
        return reason
    if fate < 0:
        return f"it was not sent, by the approved expiry {-fate}"
    if fate == CANCELLED:
        return "it cancelled out: its row was inserted and deleted before either was sent"
    return f"it was merged into {_sibling(identifier, fate)}{f': {reason}' if reason else ''}"
