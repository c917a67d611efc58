"""A conflict's states, and how its rule's strategy decides it."""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta
from enum import StrEnum
from typing import NamedTuple

from hawser.core.conflicts.evidence import Evidence
from hawser.core.conflicts.merging import Merge, merge
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan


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
    State.DECIDED: (State.NOTIFIED, State.EXPIRED),
    State.NOTIFIED: (State.CONFIRMED, State.EXPIRED),
    State.CONFIRMED: (),
    State.EXPIRED: (),
    State.CANCELLED: (),
}
# A DATETIME has no zone, and a ship's local time can be 14 hours ahead of UTC.
FAR_FUTURE = timedelta(hours=24)
_MAX_NAMED = 10
_AFTER_GAP = "After a gap in a capture or a restore, a person decides."


def is_open(state: State) -> bool:
    return bool(TRANSITIONS[state])


class Ruling(NamedTuple):
    """What a verdict says."""

    taken: str
    """ship, shore, merged, columns, or equal."""
    row: Row | None
    reason: str


def needs_no_person(plan: Plan, evidence: Evidence) -> bool:
    """Whether automatic arbitration is worth trying."""
    automatic = plan.rule.policy.strategy != "manual" or plan.rule.merges
    return automatic or evidence.all_equal(plan) or evidence.postponed is not None or evidence.outside_scope


def arbitrate(plan: Plan, evidence: Evidence, now_utc: datetime) -> Ruling | str:
    """A ruling, or why a person must decide."""
    ship, shore = evidence.last_written(plan, "ship"), evidence.last_written(plan, "shore")
    if evidence.obstacle or ship is None or shore is None:
        return evidence.obstacle or "One end's row could not be read."
    if evidence.earlier_rows and ship.row:
        return "The ship's last change was not made on its earlier one, as when a cascade has removed that row."
    if evidence.all_equal(plan):
        return Ruling("equal", shore.row, "Both ends arrived at the same row.")
    if evidence.outside_scope:
        if evidence.two_inserts and ship.row:
            return "Both ends inserted this key, and the shore's record is outside the ship's scope."
        if evidence.ship_refused or not (
            ship.row is None or (evidence.ancestry and not evidence.ancestry.ship_changed)
        ):
            return "The ship changed a row that has meanwhile left its scope."
        return Ruling("shore", shore.row, "The row has left the ship's scope, and the ship had not changed it.")
    if postponed := evidence.postponed:
        own, other = (ship, shore) if postponed.end == "ship" else (shore, ship)
        if plan.baseline(other.row) == postponed.baseline:
            return Ruling(postponed.end, own.row, "The change only waited for a conflict over another row.")
    if evidence.rival:
        return "Both ends inserted a row with the same unique key, each under a primary key of its own."
    if evidence.two_inserts:
        return "Both ends inserted this key, so these are probably two records."
    if ship.row and shore.row and (plan.rule.merges or (plan.additive and plan.rule.policy.strategy != "manual")):
        return _merged(plan, evidence, ship.row, shore.row, now_utc)
    ruling = _AFTER_GAP if evidence.uncaptured_on else by_strategy(plan, ship.row, shore.row, now_utc)
    return f"{evidence.cause} {ruling}" if evidence.cause and isinstance(ruling, str) else ruling


def _merged(plan: Plan, evidence: Evidence, ship: Row, shore: Row, now_utc: datetime) -> Ruling | str:
    """With `merge: none`, only the counters are merged."""
    if evidence.ancestry is None or (merged := merge(plan, evidence.ancestry)) is None:
        unknown = "The last row that both ends had is not known, so it is not known who changed what."
        return f"{unknown} {_AFTER_GAP}" if evidence.uncaptured_on else unknown
    ship, shore = evidence.ancestry.ship or ship, evidence.ancestry.shore or shore
    if uncounted := plan.additive.intersection(merged.clashes):
        return f"A counter is NULL or out of range, so the ends' differences cannot be added: {names(plan, uncounted)}."
    if not plan.rule.merges:
        merged = Merge(merged.row, tuple(at for at in range(len(ship)) if at not in plan.additive))
        merged = merged if set(plan.differing(ship, shore)) - plan.additive else merged.decided_for(shore)
    reason, sides = "No value clashed, so both ends' edits stand.", {"shore": shore, "ship": ship}
    if merged.clashes:
        clash = f"Both ends changed {names(plan, merged.clashes)}. " * plan.rule.merges
        winner = _AFTER_GAP if evidence.uncaptured_on else by_strategy(plan, ship, shore, now_utc)
        if isinstance(winner, str):
            return clash + winner
        reason, merged = clash + winner.reason, merged.decided_for(sides[winner.taken])
    return Ruling(
        next((end for end, row in sides.items() if not plan.differing(row, merged.row)), "merged"), merged.row, reason
    )


def names(plan: Plan, positions: Collection[int]) -> str:
    shown = [plan.columns[at].name for at in sorted(positions)]
    return ", ".join(shown[:_MAX_NAMED]) + f" and {len(shown) - _MAX_NAMED:,} more" * (len(shown) > _MAX_NAMED)


def by_strategy(plan: Plan, ship: Row | None, shore: Row | None, now_utc: datetime) -> Ruling | str:
    """Chooses one end's row, or says why a person must."""
    strategy = plan.rule.policy.strategy
    if strategy == "shore_wins":
        return Ruling("shore", shore, "The rule says shore_wins.")
    if strategy == "manual":
        return "The rule leaves its conflicts to a person."
    return _last_write(plan, ship, shore, now_utc)


def _last_write(plan: Plan, ship: Row | None, shore: Row | None, now_utc: datetime) -> Ruling | str:
    item = plan.rule.listed(plan.rule.policy.column or "")
    at = plan.column_rules.index(item)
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
