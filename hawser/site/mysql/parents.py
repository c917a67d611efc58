"""Tells whether a following row's parents are in one node's scope, as the site's tables are now."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from hawser.core.base.errors import UnfitTableError
from hawser.core.rows.schema import Column, Table, quote
from hawser.core.rows.values import Row
from hawser.core.rules.filters import RowFilter, bind_filter
from hawser.core.rules.plan import Plan
from hawser.core.rules.related.chain import ParentLink
from hawser.core.rules.related.parents import BoundParent, bind_parents
from hawser.core.rules.rules import End
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.paging import in_condition, narrowing_tests, rows_by_value
from hawser.site.mysql.text import comparable, passing_values


class ParentScope:
    """A parent chain that is bound to the current shapes of its tables, and to one node's attributes."""

    def __init__(
        self, child: Table, links: Sequence[ParentLink], tables: Sequence[Table], bindings: Mapping[str, str]
    ) -> None:
        self._parents = bind_parents(links, tables)
        self.columns = self._parents[0].columns_in(child)
        """The child's columns that refer to its parent."""
        self._bindings = bindings
        self._filters = [self._bind(parent) for parent in self._parents]

    def _bind(self, parent: BoundParent) -> RowFilter:
        try:
            return bind_filter(parent.conditions, partial(parent.bind, bindings=self._bindings))
        except (KeyError, ValueError):
            message = f'The filter of the followed rule "{parent.link.rule}" does not suit {parent.table.name}'
            raise UnfitTableError(message) from None

    def _narrowing(self, parent: BoundParent) -> list[str]:
        tests = narrowing_tests(parent.conditions, partial(parent.bind, bindings=self._bindings))
        return [in_condition(parent.columns[test.position], test.literals) for test in tests]

    @property
    def narrows_fully(self) -> bool:
        """Whether `condition` is exact, so that every row which meets it has its parents in the scope."""
        return all(len(self._narrowing(parent)) == len(parent.conditions.parts) for parent in self._parents)

    def condition(self, retained: Mapping[str, str] = {}, depth: int = 0) -> str:
        """Returns an SQL condition on the child's table, which every row in the scope meets.

        `retained` has, by rule, a condition for further parents that count as in the scope.
        """
        parent, columns = self._parents[depth], self._parents[depth - 1].referring if depth else self.columns
        above = [self.condition(retained, depth + 1)] if parent.referring else []
        where = " AND ".join([*self._narrowing(parent), *above]) or "TRUE"
        if parent.link.rule in retained:
            where += f" OR {retained[parent.link.rule]}"
        return f"({_names(columns)}) IN (SELECT {_names(parent.referenced)} FROM {parent.table.name.sql} WHERE {where})"

    async def check(
        self, mysql: MySQL, values: Collection[Row], locks: bool = False, depth: int = 0
    ) -> dict[Row, bool | None]:
        """Returns, for each value of the child's columns, whether its parents are in the scope.

        The answer is None where a parent is missing. A value with a NULL has no parent, and is in no scope. The cost is
        one query by key for each level.
        """
        parent, row_filter = self._parents[depth], self._filters[depth]
        wanted = [value for value in values if None not in value]
        rows = await rows_by_value(mysql, parent.table, parent.columns, parent.referenced, wanted, locks)
        passing = await passing_values(mysql, row_filter.tests, rows)
        selected = [row for row in rows if row_filter.selects(row, passing)]
        above = {parent.parent_value(row) for row in selected}
        answers = await self.check(mysql, above, locks, depth + 1) if parent.referring else dict.fromkeys(above, True)
        forms = await comparable(mysql, parent.referenced, (*wanted, *map(parent.own_value, rows)))
        found: dict[Row, bool | None] = {forms[parent.own_value(row)]: False for row in rows}
        found |= {forms[parent.own_value(row)]: answers[parent.parent_value(row)] for row in selected}
        return {value: False if None in value else found.get(forms[value]) for value in values}


def _names(columns: Sequence[Column]) -> str:
    return ",".join(quote(column.name) for column in columns)


def parent_scope(plan: Plan, table: Table, end: End, parent_tables: Sequence[Table]) -> ParentScope | None:
    """Binds a plan's parent chain as far as there are tables. Returns None if there are none."""
    links = plan.assignment.parents.on(end).links[: len(parent_tables)]
    return ParentScope(table, links, parent_tables, plan.assignment.bindings) if parent_tables else None
