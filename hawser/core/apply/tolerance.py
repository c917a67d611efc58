"""Says which differences the applier must tolerate while an initial load or a catch-up is unfinished.

An end is *behind* while it is the source of a catch-up: it has made writes that no change has reported.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hawser.core.link.protocol import LoadingRule
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import DIGEST_BYTES, Row, Value
from hawser.core.rules.conversion import completions, initial_value
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End

DISPUTED = bytes(DIGEST_BYTES)
"""A baseline that no row has, and that no tolerance lets pass. It forces a conflict between two rows that differ."""


class LoadTolerance(NamedTuple):
    """The differences that one end expects under one plan, given all of the rule's unfinished loads and catch-ups."""

    receives: bool
    """Whether this end is the target of one of them."""
    new_rows: bool
    """Whether this end may still lack rows."""
    peer_behind: bool
    """Whether the other end is behind, so that this end's rows may be out of date."""
    added: tuple[int, ...]
    """The positions of the new columns that are being filled."""
    self_behind: bool = False
    """Whether this end is behind, so that it has writes which `seen` does not show."""
    lost: tuple[int, ...] = ()
    """The positions of the columns whose values only this end still has."""

    def filled(self, row: Row, other: Row, initial: Mapping[int, Value]) -> Row:
        """Returns `row` with the values of `other` in each added column that still has its initial value."""
        return tuple(other[at] if at in self.added and value == initial[at] else value for at, value in enumerate(row))

    def merged(
        self, plan: Plan, baseline: bytes, result: Row, current: Row, initial: Mapping[int, Value]
    ) -> Row | None:
        """Returns the row that an update makes where the ends differ only in added columns, or None for a conflict.

        The update's baseline shows what its origin had in those columns. So a column that the update did not change,
        and that its origin has yet to fill, keeps the value that it has on this end.
        """
        unfilled = {at: initial_value(plan.columns[at]) for at in self.added}
        choices = {at: (current[at], unfilled[at], result[at], None) for at in self.added}
        before = completion_with_digest(plan, baseline, current, choices)
        if before is None and self.self_behind:
            return None
        merged = list(result)
        for at in self.added:
            if current[at] == result[at] or current[at] == initial[at]:
                continue
            is_changed = before is not None and before[at] != result[at]
            if not is_changed and result[at] in (unfilled[at], None):
                merged[at] = current[at]
            elif before is None or before[at] != current[at]:
                return None
        return tuple(merged)


def completion_with_digest(
    plan: Plan, digest: bytes | None, row: Row, choices: Mapping[int, tuple[Value, ...]]
) -> Row | None:
    """Tries the choices of values in those positions of the row, and returns the first row that has the digest."""
    return next((guess for guess in completions(row, choices) if plan.digest(guess) == digest), None)


def load_tolerance(loadings: Iterable[LoadingRule], plan: Plan, end: End) -> LoadTolerance | None:
    """Returns what that end must tolerate under the plan, or None if the rule has no load or catch-up."""
    loads = [load for load in loadings if load.rule == plan.rule.name and load.applies_to(plan.assignment.id)]
    if not loads:
        return None
    incoming = [load for load in loads if load.source != end]
    return LoadTolerance(
        receives=bool(incoming),
        new_rows=any(load.new_rows or load.behind for load in incoming),
        peer_behind=any(load.behind for load in incoming),
        added=added_positions(plan, [name for load in loads for name in load.added]),
        self_behind=plan.rule.name in rules_behind(loads, end),
        lost=added_positions(plan, [name for load in incoming for name in load.lost]),
    )


def added_positions(plan: Plan, names: Iterable[str]) -> tuple[int, ...]:
    """Returns the positions of the columns beyond the key that have, or once had, one of those names."""
    wanted = {name.lower() for name in names}
    column_names = ({column.name.lower(), *column.former_names} for column in plan.columns)
    return tuple(at for at, own in enumerate(column_names) if at >= plan.key_width and not wanted.isdisjoint(own))


def rules_behind(loadings: Iterable[LoadingRule], end: End) -> set[str]:
    """Returns the rules under which that end is behind, and so may have written any row without a change."""
    return {load.rule for load in loadings if load.behind and load.source == end}


def rules_healing(loadings: Iterable[LoadingRule], end: End) -> set[str]:
    """Returns the rules under which that end is behind and does not even know which keys it wrote, as after a gap."""
    return rules_behind((load for load in loadings if load.is_healing), end)


def incomplete_tables(loadings: Iterable[LoadingRule], end: End) -> set[TableName]:
    """Returns that end's tables whose rows are still to come, also as a server with lower_case_table_names has them."""
    names = {TableName.parse(load.table) for load in loadings if load.source != end and (load.new_rows or load.behind)}
    return names | {name.folded for name in names}
