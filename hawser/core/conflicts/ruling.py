"""Automatic arbitration: makes a ruling from a conflict's evidence, or says why a person must decide.

By default the two rows are merged column by column, and the rule's strategy, such as `shore_wins`, decides only the
columns that both ends have changed. With `merge: none`, the strategy chooses a whole row.
"""

from collections.abc import Collection
from contextlib import suppress
from datetime import datetime, timedelta
from typing import NamedTuple

from hawser.core.conflicts.evidence import Evidence
from hawser.core.conflicts.merging import Merge, merge
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan

# A DATETIME has no zone, and a ship's local time can be 14 hours ahead of UTC.
FAR_FUTURE = timedelta(hours=24)
BOTH = "both"
_MAX_NAMED = 10
_AFTER_GAP = "After a gap in a capture or a restore, a person decides."


class Ruling(NamedTuple):
    """The content of a verdict: the row that has won, and why."""

    taken: str
    """Where the row comes from: ship, shore, merged, columns, or equal. With `BOTH`, it is the shore's."""
    row: Row | None
    """None if the ruling is that there is no row."""
    reason: str
    new_key: Row | None = None
    """If both records are kept, the key to which the ship's record moves."""


def may_be_automatic(plan: Plan, evidence: Evidence) -> bool:
    """Returns whether automatic arbitration is worth trying. It may still leave the conflict to a person."""
    automatic = plan.rule.policy.strategy != "manual" or plan.rule.merges
    return (
        automatic
        or evidence.vacated
        or evidence.decided_key is not None
        or evidence.all_equal(plan)
        or evidence.postponed is not None
        or evidence.outside_scope
    )


def arbitrate(plan: Plan, evidence: Evidence, now_utc: datetime) -> Ruling | str:
    """Returns the automatic ruling on a conflict, or a sentence that says why a person must decide."""
    ship, shore = evidence.last_written(plan, "ship"), evidence.last_written(plan, "shore")
    if evidence.obstacle or ship is None or shore is None:
        return evidence.obstacle or "One end's row could not be read."
    if evidence.vacated and evidence.shore and not ship.row:
        return Ruling("shore", evidence.shore.row, "The ship's record has moved to a new key.")
    if evidence.decided_key and ship.row and shore.row and not evidence.all_equal(plan):
        return Ruling(BOTH, shore.row, "A person has decided to keep both records.", evidence.decided_key)
    if evidence.earlier_rows and ship.row:
        return "The ship's last change was not made on its earlier one, as when a cascade has removed that row."
    if evidence.all_equal(plan):
        return Ruling("equal", shore.row, "Both ends arrived at the same row.")
    if evidence.outside_scope:
        return _arbitrate_outside_scope(evidence, ship.row, shore.row)
    if postponed := evidence.postponed:
        own, other = (ship, shore) if postponed.end == "ship" else (shore, ship)
        if plan.baseline(other.row) == postponed.baseline:
            return Ruling(postponed.end, own.row, "The change only waited for a conflict over another row.")
    return _arbitrate_concurrent_writes(plan, evidence, ship.row, shore.row, now_utc)


def _arbitrate_outside_scope(evidence: Evidence, ship: Row | None, shore: Row | None) -> Ruling | str:
    """Arbitrates when the shore's row is outside the ship's scope. The shore wins only if no ship's edit is lost."""
    if evidence.two_inserts and ship:
        return "Both ends inserted this key, and the shore's record is outside the ship's scope."
    is_unchanged = ship is None or (evidence.ancestry and not evidence.ancestry.ship_changed)
    if evidence.set_aside_change or not is_unchanged:
        return "The ship changed a row that has meanwhile left its scope."
    return Ruling("shore", shore, "The row has left the ship's scope, and the ship had not changed it.")


def _arbitrate_concurrent_writes(
    plan: Plan, evidence: Evidence, ship: Row | None, shore: Row | None, now_utc: datetime
) -> Ruling | str:
    """Merges the two rows or chooses one, unless they may be two different records."""
    if evidence.rival:
        return "Both ends inserted a row with the same unique key, each under a primary key of its own."
    if evidence.two_inserts:
        return "Both ends inserted this key, so these are probably two records."
    if ship and shore and (plan.rule.merges or (plan.additive and plan.rule.policy.strategy != "manual")):
        ruling = _arbitrate_by_merge(plan, evidence, ship, shore, now_utc)
    else:
        ruling = _choose_winner(plan, evidence, ship, shore, now_utc)
    return f"{evidence.cause} {ruling}" if evidence.cause and isinstance(ruling, str) else ruling


def _arbitrate_by_merge(plan: Plan, evidence: Evidence, ship: Row, shore: Row, now_utc: datetime) -> Ruling | str:
    """Merges both ends' edits against their ancestor, and lets the strategy decide the columns that clash."""
    if evidence.ancestry is None or (merged := merge(plan, evidence.ancestry)) is None:
        unknown = "The last row that both ends had is not known, so it is not known who changed what."
        return f"{unknown} {_AFTER_GAP}" if evidence.uncaptured_on else unknown
    ship, shore = evidence.ancestry.ship or ship, evidence.ancestry.shore or shore
    if uncounted := plan.additive.intersection(merged.clashes):
        counters = format_column_names(plan, uncounted)
        return f"A counter is NULL or out of range, so the ends' differences cannot be added: {counters}."
    if not plan.rule.merges:
        merged = _merge_only_counters(plan, merged.row, ship, shore)
    rows = {"shore": shore, "ship": ship}
    reason = "No value clashed, so both ends' edits stand."
    if merged.clashes:
        clash = f"Both ends changed {format_column_names(plan, merged.clashes)}. " if plan.rule.merges else ""
        winner = _choose_winner(plan, evidence, ship, shore, now_utc)
        if isinstance(winner, str):
            return clash + winner
        reason = clash + winner.reason
        merged = merged.decided_for(rows[winner.taken])
    taken = next((end for end, row in rows.items() if not plan.differing(row, merged.row)), "merged")
    return Ruling(taken, merged.row, reason)


def _merge_only_counters(plan: Plan, merged_row: Row, ship: Row, shore: Row) -> Merge:
    """Returns the merge under `merge: none`: the counters are added, and all other columns clash if any differs."""
    merged = Merge(merged_row, tuple(at for at in range(len(ship)) if at not in plan.additive))
    return merged if set(plan.differing(ship, shore)) - plan.additive else merged.decided_for(shore)


def _choose_winner(
    plan: Plan, evidence: Evidence, ship: Row | None, shore: Row | None, now_utc: datetime
) -> Ruling | str:
    """Applies the rule's strategy, unless an end may have uncaptured writes."""
    return _AFTER_GAP if evidence.uncaptured_on else ruling_by_strategy(plan, ship, shore, now_utc)


def format_column_names(plan: Plan, positions: Collection[int]) -> str:
    """Lists the names of the columns at these positions for a message, and shortens a long list."""
    shown = [plan.columns[at].name for at in sorted(positions)]
    more = f" and {len(shown) - _MAX_NAMED:,} more" if len(shown) > _MAX_NAMED else ""
    return ", ".join(shown[:_MAX_NAMED]) + more


def ruling_by_strategy(plan: Plan, ship: Row | None, shore: Row | None, now_utc: datetime) -> Ruling | str:
    """Chooses one end's row by the rule's strategy, or returns why a person must choose."""
    strategy = plan.rule.policy.strategy
    if strategy == "shore_wins":
        return Ruling("shore", shore, "The rule says shore_wins.")
    if strategy == "manual":
        return "The rule leaves its conflicts to a person."
    return _last_write_wins(plan, ship, shore, now_utc)


def _last_write_wins(plan: Plan, ship: Row | None, shore: Row | None, now_utc: datetime) -> Ruling | str:
    """Chooses the row with the later time in the rule's column, or returns why the times cannot be trusted."""
    column_rule = plan.rule.listed(plan.rule.policy.column or "")
    at = plan.column_rules.index(column_rule)
    name = plan.columns[at].name
    times = []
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
    ship_time, shore_time = times
    if ship_time > shore_time:
        return Ruling("ship", ship, f'The ship\'s "{name}" is later.')
    if ship_time == shore_time:
        return Ruling("shore", shore, f'"{name}" is a tie, which the shore wins.')
    return Ruling("shore", shore, f'The shore\'s "{name}" is later.')
