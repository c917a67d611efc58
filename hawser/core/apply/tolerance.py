"""While a rule is loading, its ends are expected to differ. This says what the applier then lets pass."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hawser.core.link.protocol import Loading
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import DIGEST_BYTES, Row, Value
from hawser.core.rules.conversion import completions, initial_value
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End

DISPUTED = bytes(DIGEST_BYTES)
"""A baseline that no row has, and that nothing lets pass. It makes a conflict of two rows that differ."""


class LoadTolerance(NamedTuple):
    receives: bool
    """This end is being loaded."""
    new_rows: bool
    behind: bool
    """The source has kept changes back."""
    added: tuple[int, ...]
    """The positions of the columns that are being filled."""
    keeps: bool = False
    """This end has kept changes back, so it has writes that `seen` does not show."""
    lost: tuple[int, ...] = ()
    """The positions of the columns whose values only this end still has."""

    def filled(self, row: Row, other: Row, initial: Mapping[int, Value]) -> Row:
        """Gives `row` with the other's values in the added columns that still have their initial ones."""
        return tuple(other[at] if at in self.added and it == initial[at] else it for at, it in enumerate(row))

    def merged(
        self, plan: Plan, baseline: bytes, result: Row, current: Row, initial: Mapping[int, Value]
    ) -> Row | None:
        """Gives the row that an update makes where the ends differ only in added columns, or None if it is a conflict.

        Its baseline shows what its origin had in those. So a column that it did not change erases no value here.
        """
        unset = {at: initial_value(plan.columns[at]) for at in self.added}
        choices = {at: (current[at], unset[at], result[at], None) for at in self.added}
        before = next((row for row in completions(current, choices) if plan.digest(row) == baseline), None)
        if before is None and self.keeps:
            return None
        merged = list(result)
        for at in (at for at in self.added if result[at] != current[at]):
            is_changed = before is not None and before[at] != result[at]
            if not is_changed and result[at] in (unset[at], None) and current[at] != initial[at]:
                merged[at] = current[at]
            elif current[at] != initial[at] and not (before and before[at] == current[at]):
                return None
        return tuple(merged)


def load_tolerance(loadings: Iterable[Loading], plan: Plan, end: End) -> LoadTolerance | None:
    own = [each for each in loadings if each.rule == plan.rule.name and each.since <= plan.assignment.id]
    if not own:
        return None
    incoming = [each for each in own if each.source != end]
    return LoadTolerance(
        receives=bool(incoming),
        new_rows=any(each.new_rows or each.behind for each in incoming),
        behind=any(each.behind for each in incoming),
        added=added_positions(plan, [name for each in own for name in each.added]),
        keeps=any(each.behind for each in own if each.source == end),
        lost=added_positions(plan, [name for each in incoming for name in each.lost]),
    )


def added_positions(plan: Plan, names: Iterable[str]) -> tuple[int, ...]:
    wanted = {name.lower() for name in names}
    known = ({column.name.lower(), *column.former_names} for column in plan.columns)
    return tuple(at for at, own in enumerate(known) if at >= plan.key_width and not wanted.isdisjoint(own))


def rules_behind(loadings: Iterable[Loading], end: End) -> set[str]:
    """Names the rules under which that end may have written any row, though no change has told of it."""
    return {each.rule for each in loadings if each.behind and each.source == end}


def rules_healing(loadings: Iterable[Loading], end: End) -> set[str]:
    """Names those of them for which not even the keys that it has written are known, as after a gap."""
    return rules_behind((each for each in loadings if each.since == 0), end)


def incomplete_tables(loadings: Iterable[Loading], end: End) -> set[TableName]:
    """Those on this end whose rows are still to come, also as a server with lower_case_table_names calls them."""
    names = {TableName.parse(it.table) for it in loadings if it.source != end and (it.new_rows or it.behind)}
    return names | {name.folded for name in names}
