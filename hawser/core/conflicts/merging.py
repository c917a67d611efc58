"""Merges two ends' edits of one row, column by column, against their ancestor.

The aim is the row that one server would have if it had received both ends' statements.
"""

from decimal import Context, Decimal, localcontext
from typing import NamedTuple, Self

from hawser.core.conflicts.evidence import Ancestry, Evidence
from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Row, Value, decimal_value, parse_value
from hawser.core.rules.plan import Plan

_EXACT = Context(prec=100)


class Merge(NamedTuple):
    """A merged row, and the columns that a strategy or a person must still decide."""

    row: Row
    """The merged row. It has the shore's values in the columns that clash."""
    clashes: tuple[int, ...]
    """The columns that both ends changed differently, with any that the rule lists `together` with them."""

    def decided_for(self, winner: Row) -> Self:
        """Returns the merge with every clash decided for the winner's values."""
        row = tuple(winner[at] if at in self.clashes else value for at, value in enumerate(self.row))
        return self._replace(row=row, clashes=())


def add_differences(column: Column, ancestor: Value, ship: Value, shore: Value) -> Value:
    """Returns a counter's value in the ancestor plus both ends' differences from it. No value may be NULL."""
    with localcontext(_EXACT):
        total = Decimal(str(shore)) + Decimal(str(ship)) - Decimal(str(ancestor))
    if column.kind is Kind.INTEGER:
        return int(total)
    if column.kind is Kind.DECIMAL:
        return decimal_value(f"{total:f}")
    return parse_value(str(total), column)


def merge(plan: Plan, ancestry: Ancestry) -> Merge | None:
    """Merges the ship's changes into the shore's row. Returns None if one end has no row."""
    ancestor, ship, shore, ship_changed, shore_changed = ancestry
    if ship is None or shore is None:
        return None
    differing, timestamps = set(plan.differing(ship, shore)), _timestamp_positions(plan)
    row = list(shore)
    clashes: list[int] = []
    for group in _column_groups(plan):
        if set(group).isdisjoint(ship_changed):
            continue
        first = group[0]
        is_counter = first in plan.additive
        if is_counter and None not in (ancestor[first], ship[first], shore[first]):
            try:
                row[first] = add_differences(plan.columns[first], ancestor[first], ship[first], shore[first])
            except ValueError:
                clashes.append(first)
        elif set(group).isdisjoint(shore_changed):
            for at in group:
                row[at] = ship[at]
        elif len(group) == 1 and first in timestamps:
            row[first] = _later_time(ship[first], shore[first])
        elif not differing.isdisjoint(group) or (is_counter and ship[first] is not None):
            # A counter that was NULL clashes even if the ends are equal, since both additions should have counted.
            clashes += group
    return Merge(tuple(row), tuple(sorted(clashes)))


def merge_evidence(plan: Plan, evidence: Evidence) -> Merge | None:
    """Returns the merge that a person may choose for a conflict, or None if there is none.

    Two inserts have no ancestor. Merged, they are one record under the shore's key, whose counters began at zero.
    """
    if evidence.ancestry and not evidence.two_inserts:
        return merge(plan, evidence.ancestry)
    ship, shore = (
        version and version.row
        for version in (evidence.last_written(plan, "ship"), evidence.last_written(plan, "shore"))
    )
    if not (evidence.two_inserts and plan.rule.two_way and ship and shore):
        return None
    # If the shore has applied an earlier verdict, that has already counted the ship's row as it then was.
    start = evidence.ancestry.row if evidence.ancestry else (0,) * len(shore)
    return merge(plan, Ancestry(start, ship, shore, plan.beyond_key, plan.beyond_key))


def _column_groups(plan: Plan) -> list[tuple[int, ...]]:
    """Returns the units of a merge: each list of columns under `together`, and every other column alone."""
    together = [tuple(sorted(plan.positions(names))) for names in plan.rule.policy.together or ()]
    alone = set(range(len(plan.columns))).difference(*together)
    return [*together, *((at,) for at in sorted(alone))]


def _timestamp_positions(plan: Plan) -> frozenset[int]:
    """Returns the columns that every write sets to its time, and that get the later time instead of a clash.

    These are the `last_write_wins` column and, except under `shore_wins`, those with ON UPDATE CURRENT_TIMESTAMP.
    """
    policy = plan.rule.policy
    automatic = (at for at, column in enumerate(plan.columns) if column.auto_update and policy.strategy != "shore_wins")
    return plan.positions([policy.column] if policy.column else []).union(automatic)


def _later_time(one: Value, other: Value) -> Value:
    """Returns the later of two times, which sort as their text does. NULL is the earliest."""
    return max(one, other, key=lambda time: str(time or ""))
