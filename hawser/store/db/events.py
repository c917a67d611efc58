"""Looks up changes and commands by rule, node, key, id or result."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any, NamedTuple

from asyncpg import Record

from hawser.core.apply.streams import Stream
from hawser.core.base.errors import InvalidInputError
from hawser.core.messages.skipping import CancelledOut, ExpiredBy, MergedInto, SkipReason, unpack_reason
from hawser.core.operator.operating import Event, EventPage, EventQuery
from hawser.core.operator.overview import Rejected, RejectionQuery
from hawser.core.rows.changes import SHORE, SHORE_EPOCH, Operation, Position, Result, change_id, trace_id
from hawser.core.rules.plan import Plan
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.db.results import SHORE_RUN, ChangeReceipt, key_hash, moment, read_receipts

_END = 2**62


class Ending(NamedTuple):
    """Of a change, or of its command for one ship."""

    result: Result | None = None
    reason: str | None = None
    conflict: int | None = None
    skipped: SkipReason | None = None
    """Of one that did not travel."""


def parse_id(identifier: str, ship: str | None) -> tuple[str | None, int, int]:
    """The node, epoch and seq that its exceptions are kept under."""
    if not (match := re.fullmatch(r"(.+)/(\d{1,9})/(\d{1,18})(?:@(.+))?", identifier)):
        raise InvalidInputError(f'"{identifier}" is not the id of a change, such as ship-1/1/42.')
    return (
        (match[4] or ship, SHORE_RUN, int(match[3])) if match[1] == SHORE else (match[1], int(match[2]), int(match[3]))
    )


def describe(
    plan: Plan,
    run_of: Stream,
    receipt: ChangeReceipt,
    ending: Ending,
    node: str | None,
    finished_at: datetime | None = None,
    is_command: bool = False,
) -> Event:
    down, keys, skipped = run_of.epoch == SHORE_RUN, receipt.keys, ending.skipped
    change = change_id(SHORE if down else run_of.origin, run_of.epoch or SHORE_EPOCH, receipt.seq)
    identifier = f"{change}@{node}" if is_command else change
    return Event(
        id=identifier,
        rule=plan.rule.name,
        rule_version=plan.assignment.version,
        node=node,
        origin=run_of.origin,
        direction="down" if down else "up",
        table=str(plan.rule.table_on("shore" if down else "ship")),
        key=plan.display_key(keys[0]),
        new_key=plan.display_key(keys[-1]) if keys[-1] != keys[0] else None,
        operation=Operation(receipt.operation).name.lower(),
        result=ending.result,
        reason=_explained(ending.reason, skipped, identifier),
        absorbed_by=_sibling(identifier, skipped.seq) if isinstance(skipped, MergedInto) else None,
        conflict=ending.conflict,
        # A short value can be guessed from its row's digest.
        baseline=receipt.baseline.hex() if receipt.baseline and not plan.sensitive else None,
        source_position=str(Position(*receipt.position)) if receipt.committed_ms else None,
        business_time=receipt.business_time,
        committed_at=moment(receipt.committed_ms) if receipt.committed_ms else None,
        finished_at=None if is_command or not ending.result else finished_at,
        trace_id=trace_id(change),
    )


async def find(session: Session, plans: Plans, query: EventQuery, unfinished: bool = False) -> EventPage:
    """Newest first. A page ends only after all the commands of a change."""
    node, epoch, seq = parse_id(query.id, query.node) if query.id else (query.node, None, None)
    row_id, before_seq = map(int, query.page.split(".")) if query.page else (_END, _END)
    hashed = None if query.key is None else key_hash(query.key.casefold())
    events: list[Event] = []
    while rows := await db_queries.find_results(session, row_id, query.rule, node, hashed, query.result, epoch, seq):
        named = await plans.get(session, {row.assignment for row in rows})
        for row in rows:
            plan, below = named[row.assignment], before_seq if row["id"] == row_id else _END
            endings = {(node, seq): _ending(*rest) for node, seq, *rest in row.exceptions or ()}
            for receipt in reversed(read_receipts(session, row.receipts)):
                if receipt.seq >= below or seq not in (None, receipt.seq):
                    continue
                if query.key is None or plan.has_key(receipt.keys, query.key):
                    found = _events(row, plan, receipt, endings, unfinished)
                    events += [each for each in found if query.result in (None, each.result)]
                if len(events) >= query.limit:
                    return EventPage(events=events, next_page=f"{row.id}.{receipt.seq}")
        row_id, before_seq = rows[-1].id - 1, _END
    return EventPage(events=events, next_page=None)


def _events(
    row: Record, plan: Plan, receipt: ChangeReceipt, endings: dict[Any, Ending], unfinished: bool
) -> Iterator[Event]:
    """The change's own result, after that of its command on each ship."""
    run_of, ships, seq = Stream(row["origin"], row["epoch"], ""), row["ships"] or {}, receipt.seq
    for ship, through in ships.items():
        ending = endings.get((ship, seq), Ending(Result.COMMAND_APPLIED)) if seq <= through else Ending()
        if ship in row["retired"] and not ending.result:
            ending = Ending(Result.EXPIRED_APPROVED, "its ship was retired")
        if ending.result or unfinished:
            yield describe(plan, run_of, receipt, ending, ship, is_command=True)
    down = row["epoch"] == SHORE_RUN
    node = row["node"] if not down else next(iter(ships)) if len(ships) == 1 else None
    ending = endings.get((row["node"], seq), Ending(Result.FORWARDED if down else Result.APPLIED))
    if ending.result or unfinished:
        yield describe(plan, run_of, receipt, ending, node, row["finished_at"])


async def rejections(session: Session, plans: Plans, query: RejectionQuery) -> list[Rejected]:
    rows = await db_queries.list_rejections(session, query.node, query.rule, query.resent, query.before, query.limit)
    named, found = await plans.get(session, {row.assignment for row in rows}), []
    runs = {body: {it.seq: it for it in read_receipts(session, body)} for body in {row.receipts for row in rows}}
    for row in rows:
        if receipt := runs[row.receipts].get(row["seq"]):
            run_of, node = Stream(row.origin, row["epoch"], ""), None if row["node"] == SHORE else row["node"]
            plan, ending = named[row.assignment], Ending(row["result"], row["reason"])
            is_command = row.result == Result.COMMAND_REJECTED
            event = describe(plan, run_of, receipt, ending, node, row.finished_at, is_command)
            found.append(Rejected(**dict(event), number=row.number, resent=row["resent"]))
    return found


def _sibling(identifier: str, seq: int) -> str:
    return re.sub(r"\d+(?=(@[^/]*)?$)", str(seq), identifier, count=1)


def _ending(result: Result | None, reason: str | None, conflict: int | None, skip_code: int | None = None) -> Ending:
    return Ending(result, reason, conflict, None if skip_code is None else unpack_reason(skip_code))


def _explained(reason: str | None, skipped: SkipReason | None, identifier: str) -> str | None:
    match skipped:
        case ExpiredBy(order):
            return f"it was not sent, by the approved expiry {order}"
        case CancelledOut():
            return "it cancelled out: its row was inserted and deleted before either was sent"
        case MergedInto(seq):
            return f"it was merged into {_sibling(identifier, seq)}{f': {reason}' if reason else ''}"
    return reason
