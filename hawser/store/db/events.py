"""Looks up changes and commands by rule, node, key, id or result, and describes each as an `Event` for operators.

PostgreSQL finds the runs of receipts that may match (see `results`), and the receipts are then filtered here.
"""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from hawser.core.apply.streams import Stream
from hawser.core.base.errors import InvalidInputError
from hawser.core.messages.skipping import CancelledOut, ExpiredBy, MergedInto, SkipReason, unpack_reason
from hawser.core.operator.operating import Event, EventPage, EventQuery
from hawser.core.operator.overview import Rejected, RejectionQuery
from hawser.core.rows.changes import SHORE, SHORE_EPOCH, Operation, Position, Result, change_id, trace_id
from hawser.core.rules.plan import Plan
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.db.db_queries import FoundResultRun
from hawser.store.db.plans import PlanCache
from hawser.store.db.results import SHORE_RESULTS_EPOCH, ChangeReceipt, datetime_from_ms, key_hash, read_receipts

_ABOVE_ALL = 2**62
"""An upper bound that every run's id and every seq is below."""


class EventOutcome(NamedTuple):
    """How a change, or its command for one ship, has ended. All fields are None while it has no result."""

    result: Result | None = None
    reason: str | None = None
    conflict: int | None = None
    skipped: SkipReason | None = None
    """Why it was not sent, if it was skipped."""


class ResultKey(NamedTuple):
    """The node, epoch and seq under which the result of a change or a command is stored."""

    node: str | None
    """None for a change of the shore, if no ship is named."""
    epoch: int
    seq: int


def parse_id(identifier: str, ship: str | None) -> ResultKey:
    """Parses an id such as `ship-1/1/42` or `shore/1/42@ship-1`. `ship` stands in for a missing `@ship-1`."""
    match = re.fullmatch(r"(.+)/(\d{1,9})/(\d{1,18})(?:@(.+))?", identifier)
    if not match:
        raise InvalidInputError(f'"{identifier}" is not the id of a change, such as ship-1/1/42.')
    origin, epoch, seq, recipient = match.groups()
    if origin == SHORE:
        return ResultKey(recipient or ship, SHORE_RESULTS_EPOCH, int(seq))
    return ResultKey(origin, int(epoch), int(seq))


def make_event(
    plan: Plan,
    stream: Stream,
    receipt: ChangeReceipt,
    outcome: EventOutcome,
    node: str | None,
    finished_at: datetime | None = None,
    is_command: bool = False,
) -> Event:
    """Returns the event for a change, or with `is_command` for its command to `node`."""
    is_down = stream.epoch == SHORE_RESULTS_EPOCH
    keys, skipped = receipt.keys, outcome.skipped
    change = change_id(SHORE if is_down else stream.origin, stream.epoch or SHORE_EPOCH, receipt.seq)
    identifier = f"{change}@{node}" if is_command else change
    return Event(
        id=identifier,
        rule=plan.rule.name,
        rule_version=plan.assignment.version,
        node=node,
        origin=stream.origin,
        direction="down" if is_down else "up",
        table=str(plan.rule.table_on("shore" if is_down else "ship")),
        key=plan.display_key(keys[0]),
        new_key=plan.display_key(keys[-1]) if keys[-1] != keys[0] else None,
        operation=Operation(receipt.operation).name.lower(),
        result=outcome.result,
        reason=_explain(outcome, identifier),
        absorbed_by=_with_seq(identifier, skipped.seq) if isinstance(skipped, MergedInto) else None,
        conflict=outcome.conflict,
        # A short sensitive value could be guessed from its row's digest.
        baseline=receipt.baseline.hex() if receipt.baseline and not plan.sensitive else None,
        source_position=str(Position(*receipt.position)) if receipt.committed_ms else None,
        business_time=receipt.business_time,
        committed_at=datetime_from_ms(receipt.committed_ms) if receipt.committed_ms else None,
        finished_at=None if is_command or not outcome.result else finished_at,
        trace_id=trace_id(change),
    )


async def find(session: Session, plans: PlanCache, query: EventQuery, unfinished: bool = False) -> EventPage:
    """Returns a page of matching events, newest first. `unfinished` includes those that have no result yet.

    A change and its commands are never split between pages, so a page can exceed the limit.
    """
    node, epoch, seq = parse_id(query.id, query.node) if query.id else (query.node, None, None)
    # A page's token names the run and the seq at which the previous page ended.
    max_id, before_seq = map(int, query.page.split(".")) if query.page else (_ABOVE_ALL, _ABOVE_ALL)
    hashed_key = None if query.key is None else key_hash(query.key.casefold())
    events: list[Event] = []
    while runs := await db_queries.find_results(
        session, max_id, query.rule, node, hashed_key, query.result, epoch, seq
    ):
        plan_by_id = await plans.get(session, {run.assignment for run in runs})
        for run in runs:
            plan, exceptions = plan_by_id[run.assignment], _read_exceptions(run)
            receipts = read_receipts(session, run.receipts)
            below = before_seq if run.id == max_id else _ABOVE_ALL
            for receipt in _matching_receipts(receipts, plan, query.key, seq, below):
                candidates = _events_of_change(run, plan, receipt, exceptions, unfinished)
                events += [event for event in candidates if query.result in (None, event.result)]
                if len(events) >= query.limit:
                    return EventPage(events=events, next_page=f"{run.id}.{receipt.seq}")
        max_id, before_seq = runs[-1].id - 1, _ABOVE_ALL
    return EventPage(events=events, next_page=None)


def _read_exceptions(run: FoundResultRun) -> dict[tuple[str, int], EventOutcome]:
    """Returns the outcomes in a run that are not the usual one, by node and seq."""
    return {
        (node, seq): EventOutcome(result, reason, conflict, None if skip_code is None else unpack_reason(skip_code))
        for node, seq, result, reason, conflict, skip_code in run.exceptions or ()
    }


def _matching_receipts(
    receipts: list[ChangeReceipt], plan: Plan, key: str | None, seq: int | None, below_seq: int
) -> Iterator[ChangeReceipt]:
    """Yields the receipts before `below_seq`, newest first, that have the key and the seq, if those are given."""
    for receipt in reversed(receipts):
        if receipt.seq < below_seq and seq in (None, receipt.seq) and (key is None or plan.has_key(receipt.keys, key)):
            yield receipt


def _events_of_change(
    run: FoundResultRun,
    plan: Plan,
    receipt: ChangeReceipt,
    exceptions: dict[tuple[str, int], EventOutcome],
    unfinished: bool,
) -> Iterator[Event]:
    """Yields an event for the change's command to each ship, and then one for the change itself."""
    stream, seq = Stream(run.origin, run.epoch, ""), receipt.seq
    ships = run.answered_through or {}
    for ship, through in ships.items():
        outcome = (
            exceptions.get((ship, seq), EventOutcome(Result.COMMAND_APPLIED)) if seq <= through else EventOutcome()
        )
        if ship in run.retired_nodes and not outcome.result:
            outcome = EventOutcome(Result.EXPIRED_APPROVED, "its ship was retired")
        if outcome.result or unfinished:
            yield make_event(plan, stream, receipt, outcome, ship, is_command=True)
    if run.epoch == SHORE_RESULTS_EPOCH:
        node = next(iter(ships)) if len(ships) == 1 else None
        usual_result = Result.FORWARDED
    else:
        node = run.node
        usual_result = Result.APPLIED
    outcome = exceptions.get((run.node, seq), EventOutcome(usual_result))
    if outcome.result or unfinished:
        yield make_event(plan, stream, receipt, outcome, node, run.finished_at)


async def rejections(session: Session, plans: PlanCache, query: RejectionQuery) -> list[Rejected]:
    """Returns the matching changes and commands that were rejected, newest first."""
    rows = await db_queries.list_rejections(session, query.node, query.rule, query.resent, query.before, query.limit)
    plan_by_id = await plans.get(session, {row.assignment for row in rows})
    # Many rejections share a run, which is unpacked only once.
    runs = {
        stored: {receipt.seq: receipt for receipt in read_receipts(session, stored)}
        for stored in {row.receipts for row in rows}
    }
    rejected = []
    for row in rows:
        if receipt := runs[row.receipts].get(row.seq):
            event = make_event(
                plan_by_id[row.assignment],
                Stream(row.origin, row.epoch, ""),
                receipt,
                EventOutcome(Result(row.result), row.reason),
                node=None if row.node == SHORE else row.node,
                finished_at=row.finished_at,
                is_command=row.result == Result.COMMAND_REJECTED,
            )
            rejected.append(Rejected(**dict(event), number=row.number, resent=row.resent))
    return rejected


def _with_seq(identifier: str, seq: int) -> str:
    """Returns the id of a change or a command with its seq replaced."""
    return re.sub(r"\d+(?=(@[^/]*)?$)", str(seq), identifier, count=1)


def _explain(outcome: EventOutcome, identifier: str) -> str | None:
    """Returns the reason to show for an outcome. For a skipped change, it says why the change was not sent."""
    reason = outcome.reason
    match outcome.skipped:
        case ExpiredBy(order):
            return f"it was not sent, by the approved expiry {order}"
        case CancelledOut():
            return "it cancelled out: its row was inserted and deleted before either was sent"
        case MergedInto(seq):
            return f"it was merged into {_with_seq(identifier, seq)}{f': {reason}' if reason else ''}"
    return reason
