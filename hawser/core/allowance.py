"""While a rule is loading, its ends are expected to differ. This says what the applier then lets pass."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from hawser.core.plan import Plan
from hawser.core.protocol import Loading
from hawser.core.rules import End
from hawser.core.schema import Column, TableName
from hawser.core.values import DIGEST_BYTES, Row, Value, parse_value

DISPUTED = bytes(DIGEST_BYTES)
"""A baseline that no row has, and that nothing lets pass. It makes a conflict of two rows that differ."""


class Allowance(NamedTuple):
    receives: bool
    """This end is being loaded."""
    new_rows: bool
    behind: bool
    """The source has kept changes back."""
    added: tuple[int, ...]
    """The positions of the columns that are being filled."""

    def merged(self, plan: Plan, row: Row, other: Row) -> Row:
        """`row`, with the other's values in the added columns that it has not filled."""
        merged = list(row)
        for at in self.added:
            if _unset(plan.columns[at], row[at]):
                merged[at] = other[at]
        return tuple(merged)


def allowance(loadings: Iterable[Loading], plan: Plan, end: End) -> Allowance | None:
    own = [each for each in loadings if each.rule == plan.rule.name and each.since <= plan.assignment.id]
    if not own:
        return None
    incoming = [each for each in own if each.source != end]
    return Allowance(
        receives=bool(incoming),
        new_rows=any(each.new_rows or each.behind for each in incoming),
        behind=any(each.behind for each in incoming),
        added=added_positions(plan, [name for each in own for name in each.added]),
    )


def added_positions(plan: Plan, names: Iterable[str]) -> tuple[int, ...]:
    wanted = {name.lower() for name in names}
    return tuple(at for at in plan.beyond_key if plan.columns[at].name.lower() in wanted)


def incomplete_tables(loadings: Iterable[Loading], end: End) -> set[TableName]:
    """Those on this end whose rows are still to come."""
    return {TableName.parse(each.table) for each in loadings if each.source != end and (each.new_rows or each.behind)}


def _unset(column: Column, value: Value) -> bool:
    """Whether ADD COLUMN could have put it there."""
    with suppress(ValueError):
        if column.default is not None:
            return value is None or value == parse_value(column.default, column)
    return value is None or (not column.nullable and value in (0, "0", "", b"", *column.labels[:1]))
