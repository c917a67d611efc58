"""Binds the links of a parent chain to a site's tables."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from hawser.core.base.errors import UnfitTableError
from hawser.core.rows.schema import Column, Table
from hawser.core.rows.values import Row
from hawser.core.rules.filters import ColumnTest, Condition, conditions
from hawser.core.rules.plan import bind_test
from hawser.core.rules.related.chain import ParentLink


class BoundParent:
    """A link's parent table as it is on this site, with the few columns that decide on the rows below it.

    A parent row here is a tuple of `columns`: the referenced columns, the columns that refer to the next parent, and
    those that the filter tests.
    """

    def __init__(self, link: ParentLink, table: Table, next_link: ParentLink | None) -> None:
        self.link, self.table, self.conditions = link, table, link.conditions
        self.referenced = _columns(table, link.referenced, link)
        self.referring = _columns(table, next_link.columns if next_link else (), link)
        """The columns that refer to the next parent. The last parent has none."""
        tested = _columns(table, [condition.column for condition in conditions(link.conditions)], link)
        self.columns = (*self.referenced, *self.referring, *dict.fromkeys(tested))

    def columns_in(self, child: Table) -> tuple[Column, ...]:
        """Returns the child's columns that refer to this parent. Raises UnfitTableError if they no longer can."""
        columns = _columns(child, self.link.columns, self.link)
        if [column.kind for column in columns] != [column.kind for column in self.referenced]:
            raise UnfitTableError(f"{child.name} refers to {self.table.name} by columns of another type")
        return columns

    def own_value(self, row: Row) -> Row:
        """Returns the values by which children refer to a parent row."""
        return row[: len(self.referenced)]

    def parent_value(self, row: Row) -> Row:
        """Returns the values by which a parent row refers to its own parent."""
        return row[len(self.referenced) : len(self.referenced) + len(self.referring)]

    def bind(self, condition: Condition, bindings: Mapping[str, str]) -> ColumnTest:
        """Binds a condition to its place in a parent row, with one node's values for its `$node.` references."""
        column = self.table[condition.column]
        return bind_test(condition, column, self.columns.index(column), bindings)


def _columns(table: Table, names: Sequence[str], link: ParentLink) -> tuple[Column, ...]:
    if missing := [name for name in names if not table.find(name)]:
        raise UnfitTableError(f'{table.name} has no column "{missing[0]}", which is needed to follow "{link.rule}"')
    return tuple(table[name] for name in names)


def bind_parents(links: Sequence[ParentLink], tables: Sequence[Table]) -> list[BoundParent]:
    """Binds each link to its table. Raises UnfitTableError if a table lacks a column that the chain needs."""
    parents = [BoundParent(*parts) for parts in zip(links, tables, (*links[1:], None), strict=False)]
    for child, parent in pairwise(parents):
        parent.columns_in(child.table)
    return parents
