"""Merges two ends' edits of one row, so that it is as one server that had received both would have it."""

from decimal import Context, Decimal, localcontext
from typing import NamedTuple, Self

from hawser.core.conflicts.evidence import Ancestry, Evidence
from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Row, Value, decimal_value, parse_value
from hawser.core.rules.plan import Plan

_EXACT = Context(prec=100)


class Merge(NamedTuple):
    row: Row
    """It has the shore's values in the columns that clash."""
    clashes: tuple[int, ...]
    """The columns that both ends changed differently, with those that go together with them."""

    def taking(self, row: Row) -> Self:
        """Decides every clash for that row's values."""
        return self._replace(
            row=tuple(row[at] if at in self.clashes else it for at, it in enumerate(self.row)), clashes=()
        )


def counted(column: Column, ancestor: Value, ship: Value, shore: Value) -> Value:
    """Gives the ancestor's value plus both ends' differences. None of them may be NULL."""
    with localcontext(_EXACT):
        total = Decimal(str(shore)) + Decimal(str(ship)) - Decimal(str(ancestor))
    if column.kind is Kind.INTEGER:
        return int(total)
    if column.kind is Kind.DECIMAL:
        return decimal_value(f"{total:f}")
    return parse_value(str(total), column)


def merge(plan: Plan, ancestry: Ancestry) -> Merge | None:
    """Gives None if an end has no row."""
    ancestor, ship, shore, ship_changed, shore_changed = ancestry
    if ship is None or shore is None:
        return None
    row, clashes, differing, clocks = list(shore), list[int](), set(plan.differing(ship, shore)), _clocks(plan)
    for group in _groups(plan):
        at = group[0]
        if set(group).isdisjoint(ship_changed):
            continue
        if at in plan.additive and None not in (ancestor[at], ship[at], shore[at]):
            try:
                row[at] = counted(plan.columns[at], ancestor[at], ship[at], shore[at])
            except ValueError:
                clashes.append(at)
        elif set(group).isdisjoint(shore_changed):
            for each in group:
                row[each] = ship[each]
        elif len(group) == 1 and at in clocks:
            row[at] = max(ship[at], shore[at], key=lambda moment: str(moment or ""))
        elif not differing.isdisjoint(group) or (at in plan.additive and ship[at] is not None):
            clashes += group
    return Merge(tuple(row), tuple(sorted(clashes)))


def merge_of(plan: Plan, evidence: Evidence) -> Merge | None:
    """Two inserts have no ancestor. Merged, they are one record under the shore's key, whose counters began at zero."""
    if evidence.ancestry and not evidence.two_inserts:
        return merge(plan, evidence.ancestry)
    ship, shore = (version and version.row for version in (evidence.side(plan, "ship"), evidence.side(plan, "shore")))
    if not (evidence.two_inserts and plan.rule.two_way and ship and shore):
        return None
    # A verdict that the shore has applied has counted the ship's row as it then was.
    start = evidence.ancestry.row if evidence.ancestry else (0,) * len(shore)
    return merge(plan, Ancestry(start, ship, shore, plan.beyond_key, plan.beyond_key))


def _groups(plan: Plan) -> list[tuple[int, ...]]:
    together = [tuple(sorted(plan.positions(names))) for names in plan.rule.policy.together or ()]
    alone = set(range(len(plan.columns))).difference(*together)
    return [*together, *((at,) for at in sorted(alone))]


def _clocks(plan: Plan) -> frozenset[int]:
    """The columns that every write sets to its time. They get the later one, unless the shore always wins."""
    policy = plan.rule.policy
    automatic = (at for at, column in enumerate(plan.columns) if column.auto_update and policy.strategy != "shore_wins")
    return plan.positions([policy.column] if policy.column else []).union(automatic)
