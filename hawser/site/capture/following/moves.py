"""Finds the writes that move a parent into or out of a scope, and makes the events that take its descendants along.

The descendants leave before the parent's own write, the deepest first, and enter after it, the deepest last. Each gets
an event with its row as it was at that write. From there on, it is treated like a row that has crossed its own filter.
"""

from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import NamedTuple

import msgpack

from hawser.core.rows.values import Row
from hawser.core.rules.related.parents import BoundParent
from hawser.site.capture.debezium import DecodedImage, RowEvent
from hawser.site.capture.following.history import BinlogPlace
from hawser.site.capture.following.past import PastReader, UnknownPastError, unreadable_as_unknown
from hawser.site.capture.following.scopes import NOWHERE, Moved, Scope, TrackedChain
from hawser.site.capture.translator import decode_images


class Moves(NamedTuple):
    """What some writes to one parent table do to the rows of one following table."""

    moved: dict[BinlogPlace, Moved]
    unknown: set[BinlogPlace]
    """The writes that may have moved rows, from or to a scope that cannot be told."""
    deleted_later: set[BinlogPlace]
    """The moves whose parent has been deleted since. A cascade may have removed rows that the past no longer shows."""
    adopting: set[BinlogPlace]
    """The moves that give orphans a parent, if they find any. Some ship may have those from an earlier parent."""


class _ParentWrite(NamedTuple):
    """An insert or an update of a parent, with the few columns that decide on its descendants."""

    event: RowEvent
    old: Row | None
    """For an insert, the row that the same statement has deleted under its key, as REPLACE does."""
    new: Row


async def find_moves(
    past: PastReader,
    chain: TrackedChain,
    depth: int,
    events: Sequence[RowEvent],
    origins: Mapping[BinlogPlace, str],
    is_orphaning: bool,
) -> Moves:
    """Returns the moves among writes to the chain's table at that depth. A delete moves no children.

    `origins` has the ship for which the applier has made a write, by the write's place.
    `is_orphaning` says that the table has lost rows while the foreign key checks were off.
    """
    moves = Moves({}, {event.place for event in events if event.partial and event.after}, set(), set())
    writes = await _parent_writes(past, chain.levels[depth].parent, [event for event in events if not event.partial])
    try:
        with unreadable_as_unknown():
            await _add_moves(past, chain, depth, writes, origins, moves)
    except UnknownPastError:
        moves.moved.clear()
        moves.unknown.update(event.place for event, old, _ in writes if old or event.unchecked)
    return moves if is_orphaning else moves._replace(adopting=set())


async def _parent_writes(past: PastReader, parent: BoundParent, events: Sequence[RowEvent]) -> list[_ParentWrite]:
    """Returns the writes that insert a parent, or change one of the columns that decide on its descendants."""
    images = [image for event in events for image in (event.before, event.after)]
    rows = await decode_images(past.pool, parent.columns, images)
    deleted: dict[tuple[str | None, Row], Row] = {}
    writes = []
    for event, old, new in zip(events, rows[::2], rows[1::2], strict=True):
        if new:
            writes.append(_ParentWrite(event, old or deleted.pop((event.statement, parent.own_value(new)), None), new))
        elif old and event.statement:
            deleted[event.statement, parent.own_value(old)] = old
    return [write for write in writes if write.old != write.new]


async def _add_moves(
    past: PastReader,
    chain: TrackedChain,
    depth: int,
    writes: Sequence[_ParentWrite],
    origins: Mapping[BinlogPlace, str],
    moves: Moves,
) -> None:
    level = chain.levels[depth]
    own_value = level.parent.own_value
    olds = {event.place: old for event, old, _ in writes if old}
    old_scopes = await chain.scopes_of(past, depth, [(row, place) for place, row in olds.items()], with_gone=True)
    befores = dict(zip(olds, old_scopes, strict=True))
    afters = await chain.scopes_of(past, depth, [(new, event.place) for event, _, new in writes])
    for (event, old, new), after in zip(writes, afters, strict=True):
        place, is_renumbered = event.place, old is not None and own_value(old) != own_value(new)
        # Without checks a new key does not cascade, so any row that refers to it was an orphan until now.
        before = NOWHERE if is_renumbered and event.unchecked else befores.get(place, NOWHERE)
        if place in origins and not old and after is not None:
            # A verdict may give a ship's new row to another ship, after the first has sent its children as orphans.
            before = chain.scope_of_ship.get(origins[place], NOWHERE) - after
        if before == after or (before == NOWHERE and after is None):
            continue
        if is_renumbered or not old:
            moves.adopting.add(place)
        if before is None or (is_renumbered and not event.unchecked):
            moves.unknown.add(place)
        else:
            moves.moved[place] = Moved(own_value(new), place, before, after or NOWHERE, not (old or event.unchecked))
    leaving = [(move.value, move.place) for move in moves.moved.values() if move.before - move.after]
    deleted = await past.are_deleted_later(level.by_value, leaving)
    moves.deleted_later.update(place for (_, place), is_deleted in zip(leaving, deleted, strict=True) if is_deleted)


class Branch(NamedTuple):
    """The rows of one following table that leave scopes with one write, or that enter scopes with it."""

    rank: int
    """Its place among the write's branches. Those that leave have a negative rank, and come before the write itself."""
    chain: TrackedChain
    rows: list[tuple[bytes, Row, Scope]]
    """Each row's packed key, by which they are sorted, its key, and the scopes that it leaves or enters."""


def branches(rank: int, chain: TrackedChain, descendants: Sequence[Moved]) -> dict[BinlogPlace, list[Branch]]:
    """Groups the rows that writes have moved by write, and by whether they leave or enter."""
    rows: defaultdict[tuple[BinlogPlace, int], list[tuple[bytes, Row, Scope]]] = defaultdict(list)
    for key, place, before, after, _ in descendants:
        for signed_rank, scope in ((-rank, before - after), (rank, after - before)):
            if scope:
                rows[place, signed_rank].append((msgpack.packb(key), key, scope))
    by_place: defaultdict[BinlogPlace, list[Branch]] = defaultdict(list)
    for (place, signed_rank), own in rows.items():
        by_place[place].append(Branch(signed_rank, chain, sorted(own, key=lambda row: row[0])))
    return by_place


async def branch_events(
    past: PastReader, write: RowEvent, branch: Branch, after_key: bytes
) -> AsyncGenerator[tuple[bytes, RowEvent], None]:
    """Yields the packed key and the event of each row beyond `after_key`."""
    chain, columns = branch.chain, branch.chain.columns
    names = [column.name for column in columns]
    rows = [row for row in branch.rows if row[0] > after_key]
    remaining = iter(rows)
    async with aclosing(past.pages(chain.by_key, columns, [(key, write.place) for _, key, _ in rows])) as pages:
        async for page in pages:
            for found, (packed_key, _, scope) in zip(page, remaining, strict=False):
                if found:
                    image = DecodedImage(zip(names, found.row, strict=True))
                    yield (
                        packed_key,
                        write._replace(
                            table=chain.by_key.table.name,
                            before=image,
                            after=image,
                            scopes={chain.name: (scope, NOWHERE) if branch.rank < 0 else (NOWHERE, scope)},
                            is_carried=True,
                            is_deleted_later=found.is_deleted_later,
                        ),
                    )
