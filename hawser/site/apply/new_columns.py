"""Keeps a delete under an older rule version from removing values in the columns that a later version adds."""

from contextlib import suppress
from typing import NamedTuple

from hawser.core.base.errors import UnfitTableError
from hawser.core.conflicts.ruling import format_column_names
from hawser.core.rows.values import Row
from hawser.core.rules.conversion import shared_positions
from hawser.core.rules.plan import Plan
from hawser.site.apply.peer_state import PeerState
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.statements import TargetTable


class NewColumnValues(NamedTuple):
    """A row in the later version's columns, and the positions of the new columns in which somebody entered a value."""

    plan: Plan
    row: Row
    positions: list[int]

    @property
    def reason(self) -> str:
        columns = format_column_names(self.plan, self.positions)
        return f"The delete would remove a value in a column that its version lacks: {columns}."


class LaterVersion(NamedTuple):
    """A later version of a rule, bound to the table, and the positions of the columns that it adds."""

    target: TargetTable
    added: list[int]


class NewColumnGuard:
    """Looks for values in new columns, within one attempt at a transaction.

    A write to such a column has produced no change under the older version, so `seen` does not show it.
    """

    def __init__(self, shapes: TableBinder, peer: PeerState) -> None:
        self._shapes, self._peer = shapes, peer
        self._later_versions: dict[TargetTable, LaterVersion | None] = {}

    async def later_version(self, target: TargetTable) -> LaterVersion | None:
        """Returns the later version of a two-way rule, if it adds columns that the table already has."""
        if target not in self._later_versions:
            self._later_versions[target] = None
            old = target.plan
            new = await self._peer.later_offered_plan(old) if old.rule.two_way else None
            if new and new.rule.two_way and (new.rule.table, new.key_width) == (old.rule.table, old.key_width):
                added = sorted(set(new.beyond_key).difference(shared_positions(old, new).values(), new.constants))
                with suppress(UnfitTableError):
                    if added and isinstance(bound := await self._shapes.bind(new), TargetTable):
                        self._later_versions[target] = LaterVersion(bound, added)
        return self._later_versions[target]

    async def find_values(self, target: TargetTable, key: Row) -> NewColumnValues | None:
        """Returns the row with that key if one of its new columns no longer has its initial value."""
        if (version := await self.later_version(target)) is None:
            return None
        later, added = version
        for row in await later.lock(self._shapes.mysql, [key]):
            if positions := [position for position in added if row[position] != later.detector.initial[position]]:
                return NewColumnValues(later.plan, row, positions)
        return None
