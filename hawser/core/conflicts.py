"""A conflict's states, and how its rule's strategy decides it."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

from hawser.core.errors import InvalidInputError, suggest
from hawser.core.evidence import Evidence
from hawser.core.plan import Plan
from hawser.core.rules import End
from hawser.core.values import Row


class State(StrEnum):
    DETECTED = "DETECTED"
    AUTO_ARBITRATING = "AUTO_ARBITRATING"
    AWAITING_MANUAL = "AWAITING_MANUAL"
    DECIDED = "DECIDED"
    NOTIFIED = "NOTIFIED"
    CONFIRMED = "CONFIRMED"
    EXPIRED = "EXPIRED"
    CANCELLED = "CANCELLED"


TRANSITIONS: dict[State, tuple[State, ...]] = {
    State.DETECTED: (State.AUTO_ARBITRATING, State.AWAITING_MANUAL, State.CANCELLED),
    State.AUTO_ARBITRATING: (State.DECIDED, State.AWAITING_MANUAL),
    State.AWAITING_MANUAL: (State.DECIDED, State.CANCELLED),
    State.DECIDED: (State.NOTIFIED,),
    State.NOTIFIED: (State.CONFIRMED, State.EXPIRED),
    State.CONFIRMED: (),
    State.EXPIRED: (),
    State.CANCELLED: (),
}
# A DATETIME has no zone, and a ship's local time can be 14 hours ahead of UTC.
FAR_FUTURE = timedelta(hours=24)


def is_open(state: State) -> bool:
    return bool(TRANSITIONS[state])


class Ruling(NamedTuple):
    """What a verdict says."""

    taken: str
    """ship, shore, columns, or equal."""
    row: Row | None
    reason: str


def needs_no_person(plan: Plan, evidence: Evidence) -> bool:
    """Whether automatic arbitration is worth trying."""
    return plan.rule.policy.strategy != "manual" or evidence.all_equal(plan) or evidence.postponed is not None


def arbitrate(plan: Plan, evidence: Evidence, now_utc: datetime) -> Ruling | str:
    """A ruling, or why a person must decide."""
    ship, shore = evidence.side(plan, "ship"), evidence.side(plan, "shore")
    if evidence.obstacle or ship is None or shore is None:
        return evidence.obstacle or "One end's row could not be read."
    if evidence.all_equal(plan):
        return Ruling("equal", shore.row, "Both ends arrived at the same row.")
    if postponed := evidence.postponed:
        own, other = (ship, shore) if postponed.end == "ship" else (shore, ship)
        if plan.baseline(other.row) == postponed.baseline:
            return Ruling(postponed.end, own.row, "The change only waited for a conflict in a related table.")
    if evidence.two_inserts:
        return "Both ends inserted this key, so these are probably two records."
    strategy = plan.rule.policy.strategy
    if strategy == "shore_wins":
        return Ruling("shore", shore.row, "The rule says shore_wins.")
    if strategy == "manual":
        return "The rule leaves its conflicts to a person."
    return _last_write(plan, ship.row, shore.row, now_utc)


def _last_write(plan: Plan, ship: Row | None, shore: Row | None, now_utc: datetime) -> Ruling | str:
    item = plan.rule.listed(plan.rule.policy.column or "")
    at = plan.items.index(item)
    name, times = plan.columns[at].name, []
    for end, row in (("ship", ship), ("shore", shore)):
        if row is None:
            return f'The {end} has no row, so it has no "{name}" to compare.'
        moment = None
        with suppress(ValueError):
            moment = datetime.fromisoformat(str(row[at]))
        if moment is None:
            return f'The {end}\'s "{name}" is NULL or not a real date.'
        if moment.replace(tzinfo=None) > now_utc.replace(tzinfo=None) + FAR_FUTURE:
            return f'The {end}\'s "{name}" is more than a day in the future. Is its clock right?'
        times.append(moment.replace(tzinfo=None))
    if times[0] > times[1]:
        return Ruling("ship", ship, f'The ship\'s "{name}" is later.')
    tie = times[0] == times[1]
    return Ruling(
        "shore", shore, f'"{name}" is a tie, which the shore wins.' if tie else f'The shore\'s "{name}" is later.'
    )


def choose(plan: Plan, evidence: Evidence, take: End | None, columns: Mapping[str, End], reason: str) -> Ruling:
    """A person's ruling: one side, or a side for each column. `take` then stands for the columns that are not named."""
    sides = {end: evidence.side(plan, end) for end in ("ship", "shore")}
    rows = {end: side.row for end, side in sides.items() if side}
    if len(rows) < 2:
        raise InvalidInputError("One end's row could not be read, so no verdict is safe. Mend the row, and cancel.")
    if evidence.foreign_row and (columns or (take == "ship" and rows["ship"])):
        raise InvalidInputError("The shore's row with this key is outside this ship's scope. Take the shore's side.")
    if not columns:
        if take is None:
            raise InvalidInputError("Say which side to take, or choose one for each column.")
        return Ruling(take, rows[take], reason)
    ship, shore = rows["ship"], rows["shore"]
    if ship is None or shore is None:
        raise InvalidInputError("One end has no row, so there are no columns to choose from. Take one side.")
    names = [column.name for column in plan.columns]
    chosen: dict[int, End] = {}
    for name, end in columns.items():
        if (item := plan.rule.listed(name)) not in plan.items:
            advice = suggest(name, names, f"It has {', '.join(names)}.")
            raise InvalidInputError(f'Rule "{plan.rule.name}" has no column "{name}". {advice}')
        chosen[plan.items.index(item)] = end
    if take is None and (left := [names[at] for at in plan.differing(ship, shore) if at not in chosen]):
        raise InvalidInputError(
            f"These columns differ too: {', '.join(left)}. Choose for each, or take a side for the rest."
        )
    row = tuple(ship[at] if chosen.get(at, take) == "ship" else shore[at] for at in range(len(names)))
    return Ruling("columns", row, reason)
