"""Keeps a delete of an older version from removing what somebody has entered in a column that a later one adds."""

from contextlib import suppress
from typing import NamedTuple

from hawser.core.base.errors import UnfitTableError
from hawser.core.conflicts.states import names
from hawser.core.rows.values import Row
from hawser.core.rules.conversion import shared_positions
from hawser.core.rules.plan import Plan
from hawser.site.apply.peer_state import PeerState
from hawser.site.mysql.shapes import Shapes
from hawser.site.mysql.statements import Target


class Entry(NamedTuple):
    """A row in the columns of the later version, and the new ones of those that have a value."""

    plan: Plan
    row: Row
    positions: list[int]

    @property
    def reason(self) -> str:
        return (
            f"The delete would remove an entry in a column that its version lacks: {names(self.plan, self.positions)}."
        )


class NewColumns:
    """For one try at a transaction. A write to such a column has made no change, so `seen` does not show it."""

    def __init__(self, shapes: Shapes, past: PeerState) -> None:
        self._shapes, self._past = shapes, past
        self._later: dict[Target, tuple[Target, list[int]] | None] = {}

    async def later_version(self, target: Target) -> tuple[Target, list[int]] | None:
        """Gives it with the positions of the columns that it adds, if the table has those already."""
        if target not in self._later:
            old, self._later[target] = target.plan, None
            new = await self._past.offered_after(old) if old.rule.two_way else None
            if new and new.rule.two_way and (new.rule.table, new.key_width) == (old.rule.table, old.key_width):
                added = sorted(set(new.beyond_key).difference(shared_positions(old, new).values(), new.constants))
                with suppress(UnfitTableError):
                    if added and isinstance(bound := await self._shapes.bind(new), Target):
                        self._later[target] = bound, added
        return self._later[target]

    async def entered(self, target: Target, key: Row) -> Entry | None:
        if (found := await self.later_version(target)) is None:
            return None
        later, added = found
        for row in await later.lock(self._shapes.mysql, [key]):
            if positions := [at for at in added if row[at] != later.detector.initial[at]]:
                return Entry(later.plan, row, positions)
        return None
