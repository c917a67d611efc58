"""Puts the rows that moves take along around the moves' own writes, and ends a step that this makes too large."""

from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import NamedTuple

from hawser.core.capture.cursor import UnfinishedMove
from hawser.core.capture.emission import row_bytes
from hawser.core.rows.changes import WHOLE_TRANSACTION_BYTES, WHOLE_TRANSACTION_CHANGES
from hawser.core.rows.schema import TableName
from hawser.site.capture.following.history import BinlogPlace
from hawser.site.capture.following.moves import Branch, Moves, branch_events, branches
from hawser.site.capture.following.past import PastReader, UnknownPastError, unreadable_as_unknown
from hawser.site.capture.following.scopes import TrackedChain
from hawser.site.capture.scan import CapturedWrite, ScanStep

_MOVES_AT_ONCE = 200
_LAST_RANK = 2**31
_START = UnfinishedMove((), -_LAST_RANK, b"")


class Dependent(NamedTuple):
    """A following table, as seen from one of the parent tables above it."""

    rank: int
    """Grows with the depth, and so orders the tables from the parent downwards."""
    chain: TrackedChain
    depth: int


@dataclass
class _MovePlan:
    """What one write takes along."""

    branches: list[Branch] = field(default_factory=list)
    is_unknown: bool = False


class Carrier:
    """Serves one set of routes. Between steps it keeps only the keys of an unfinished move, as a cache."""

    def __init__(self, below: Mapping[TableName, Collection[TableName]]) -> None:
        """`below` has the following tables under each parent table."""
        self._below = below
        self._unfinished: dict[BinlogPlace, _MovePlan] = {}

    async def carry(
        self,
        past: PastReader,
        step: ScanStep,
        moves: Mapping[Dependent, Moves],
        unknown: Collection[BinlogPlace],
        unfinished: UnfinishedMove | None,
    ) -> UnfinishedMove | None:
        """Adds to the step's items until it is full, and then returns how far it has come.

        `unknown` has the writes that may have moved rows, from or to a scope that cannot be told.
        """
        places = sorted({*unknown, *(place for own in moves.values() for place in own.moved)})
        indexes = {place: index for index, place in enumerate(places)}
        plans, self._unfinished = self._unfinished, {}
        items, step.items = step.items, []
        rows = size_bytes = 0
        for item in items:
            place = item.event.place if isinstance(item, CapturedWrite) else ()
            done = unfinished if unfinished and unfinished.place == place else _START
            if not isinstance(item, CapturedWrite) or (place not in indexes and done is _START):
                step.items.append(item)
                continue
            if place not in plans:
                first = indexes.get(place, len(places))
                plans = await _plan(past, places[first : first + _MOVES_AT_ONCE] or [place], moves)
            plans[place].is_unknown |= place in unknown
            async with aclosing(self._sequence(past, item, plans[place], done)) as sequence:
                async for write, progress in sequence:
                    step.items.append(write)
                    added = row_bytes(tuple((write.event.after or {}).values())) if write.event.is_carried else 0
                    rows, size_bytes, step.size_bytes = rows + 1, size_bytes + added, step.size_bytes + added
                    is_full = rows >= WHOLE_TRANSACTION_CHANGES or size_bytes >= WHOLE_TRANSACTION_BYTES
                    if is_full and progress.rank < _LAST_RANK:
                        self._unfinished = {place: plans[place]}
                        return progress
        return None

    async def _sequence(
        self, past: PastReader, write: CapturedWrite, plan: _MovePlan, done: UnfinishedMove
    ) -> AsyncGenerator[tuple[CapturedWrite, UnfinishedMove], None]:
        """Yields a write and all that it takes along, in order and from beyond `done`, each with the progress."""
        event = write.event
        # A ship that has changed the parent has not changed its descendants, so it may need them too.
        origin = None if event.before else write.origin
        try:
            if plan.is_unknown:
                raise UnknownPastError
            for branch in sorted([*plan.branches, None], key=lambda branch: branch.rank if branch else 0):
                if branch is None and done.rank < 0:
                    yield write, (done := UnfinishedMove(event.place, 0, b""))
                elif branch and branch.rank >= done.rank:
                    after_key = done.key if branch.rank == done.rank else b""
                    with unreadable_as_unknown():
                        async with aclosing(branch_events(past, event, branch, after_key)) as carried:
                            async for key, own in carried:
                                yield (
                                    CapturedWrite(own, origin if branch.rank > 0 else None),
                                    UnfinishedMove(event.place, branch.rank, key),
                                )
        except UnknownPastError:
            for each in self._leave_to_healing(write, is_sent=done.rank >= 0):
                yield each, UnfinishedMove(event.place, _LAST_RANK, b"")

    def _leave_to_healing(self, write: CapturedWrite, is_sent: bool) -> list[CapturedWrite]:
        """Returns the writes that start a healing of the tables below a move.

        A parent that may leave a ship heals with them, because a healing deletes the children first.
        """
        event, tables = write.event, sorted(self._below[write.event.table])
        if not is_sent and event.before:
            write, tables = write._replace(event=event._replace(partial=True)), [event.table, *tables]
        any_row = event._replace(before={"": None}, after={"": None}, partial=True, is_carried=True)
        return [*([] if is_sent else [write]), *(CapturedWrite(any_row._replace(table=it), None) for it in tables)]


async def _plan(
    past: PastReader, places: Sequence[BinlogPlace], moves: Mapping[Dependent, Moves]
) -> dict[BinlogPlace, _MovePlan]:
    """Finds the rows that the writes at those places take along."""
    plans = {place: _MovePlan() for place in places}
    for (rank, chain, depth), own in moves.items():
        moved = [own.moved[place] for place in places if place in own.moved]
        try:
            with unreadable_as_unknown():
                descendants = await chain.descendants(past, depth, moved)
        except UnknownPastError:
            for move in moved:
                plans[move.place].is_unknown |= not move.is_new
            continue
        for place, found in branches(rank, chain, descendants).items():
            plans[place].branches += found
            plans[place].is_unknown |= place in own.adopting
    return plans
