"""Finds the ships that have a row's parents at a place in the binlog, and the rows below a parent at that place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from hawser.core.capture.recipients import FilterGroups, Recipient
from hawser.core.rows.schema import Table, TableName
from hawser.core.rows.values import Row
from hawser.core.rules.related.chain import ParentChain
from hawser.core.rules.related.parents import BoundParent, bind_parents
from hawser.site.capture.following.history import BinlogPlace, Lookup
from hawser.site.capture.following.past import PastReader, Wanted, require_readable
from hawser.site.mysql.text import passing_values

Scope = frozenset[str]
"""The ships that have a row, as the names of their filter groups: see `ParentChain.group_name`."""
NOWHERE: Scope = frozenset()


class Moved(NamedTuple):
    """A row whose scope a write has changed."""

    value: Row
    """The values by which children refer to the row. A row of the following table has its key here."""
    place: BinlogPlace
    before: Scope
    after: Scope
    is_new: bool = False
    """Whether the write is an insert with foreign key checks on. Such a row has children only if they were orphans."""


class _Level(NamedTuple):
    """One parent table of a chain."""

    parent: BoundParent
    groups: FilterGroups
    by_value: Lookup
    children: Lookup
    """Finds the rows one level further down."""


class TrackedChain:
    """A following table and its parent chain, bound to the tables at the cursor. Depth 0 is the first parent."""

    def __init__(
        self, chain: ParentChain, by_key: Lookup, tables: Mapping[TableName, Table], ships: Sequence[Mapping[str, str]]
    ) -> None:
        """`ships` has the attributes of each ship that runs the chain. Raises if the tables do not suit the chain."""
        links = chain.links[: chain.tracked]
        parents = bind_parents(links, [tables[link.table] for link in links])
        members = [(Recipient("", 0), chain.own_bindings(bindings)) for bindings in ships]
        by_value = [Lookup(parent.table, parent.referenced, read=parent.columns) for parent in parents]
        self.name, self.by_key, self.columns = chain.name, by_key, (*by_key.columns, *by_key.read)
        """`columns` are those of the following table that its rules read, with the key first."""
        self.scope_of_ship: dict[str, Scope] = {}
        """On the shore, the scope of a row that only one ship's filter group has, by the ship's name."""
        self.levels = [
            _Level(
                parent,
                FilterGroups(parent.link.rule, parent, members),
                own,
                Lookup(child.table, parent.columns_in(child.table), identifying=child.columns),
            )
            for parent, own, child in zip(parents, by_value, (by_key, *by_value), strict=False)
        ]

    @property
    def lookups(self) -> Iterator[Lookup]:
        yield self.by_key
        for level in self.levels:
            yield from (level.by_value, level.children)

    async def scopes_under(
        self, past: PastReader, depth: int, wanted: Sequence[Wanted], with_gone: bool = False
    ) -> list[Scope | None]:
        """Returns the scope of the parent that each value refers to, or None where it, or one above it, is missing.

        `with_gone` counts a parent that has just been deleted. That tells which ships a row leaves, but must not send
        them a row: the key may be meant for another ship's record.
        """
        level = self.levels[depth]
        referring = [index for index, (value, _) in enumerate(wanted) if None not in value]
        require_readable([value for value, _ in wanted])
        found = await past.rows(level.by_value, level.parent.columns, [wanted[index] for index in referring])
        parents = zip(referring, found, strict=True)
        present = {index: parent.row for index, parent in parents if parent and (with_gone or not parent.is_gone)}
        rows = [(row, wanted[index][1]) for index, row in present.items()]
        scopes = await self.scopes_of(past, depth, rows, with_gone)
        by_index = dict.fromkeys(referring) | dict(zip(present, scopes, strict=True))
        return [by_index.get(index, NOWHERE) for index in range(len(wanted))]

    async def scopes_of(
        self, past: PastReader, depth: int, rows: Sequence[Wanted], with_gone: bool = False
    ) -> list[Scope | None]:
        """Returns the scope of each parent row at that depth: where both its own filter and its parent put it."""
        parent, select = self.levels[depth].parent, await self._selector(past, depth, [row for row, _ in rows])
        own = [select(row) for row, _ in rows]
        if not parent.referring:
            return list(own)
        selected = [index for index, scope in enumerate(own) if scope]
        wanted = [(parent.parent_value(rows[index][0]), rows[index][1]) for index in selected]
        above = dict(zip(selected, await self.scopes_under(past, depth + 1, wanted, with_gone), strict=True))
        return [
            None if (other := above.get(index, NOWHERE)) is None else scope & other for index, scope in enumerate(own)
        ]

    async def _selector(self, past: PastReader, depth: int, rows: Sequence[Row]) -> Callable[[Row], Scope]:
        """Returns a function that applies one parent's own filter to any of those rows."""
        require_readable(rows)
        groups = self.levels[depth].groups
        select = groups.selector(await passing_values(past.mysql, groups.tests, rows))
        names = cache(lambda numbers: frozenset(groups.groups[number].name for number in numbers))
        return lambda row: names(select(row))

    async def descendants(self, past: PastReader, depth: int, moved: Sequence[Moved]) -> list[Moved]:
        """Returns the following table's rows whose scope has changed with that of those parents at `depth`."""
        wanted = [(parent.value, parent.place) for parent in moved]
        children = self.levels[depth].children
        if not depth:
            found = zip(moved, await past.children(children, self.by_key.columns, wanted), strict=True)
            return [parent._replace(value=row) for parent, rows in found for row in rows]
        between = self.levels[depth - 1].parent
        found_between = await past.children(children, between.columns, wanted)
        select = await self._selector(past, depth - 1, [row for rows in found_between for row in rows])
        below = (
            Moved(between.own_value(row), parent.place, parent.before & select(row), parent.after & select(row))
            for parent, rows in zip(moved, found_between, strict=True)
            for row in rows
        )
        return await self.descendants(past, depth - 1, [row for row in below if row.before != row.after])
