"""Reads a rule's rows from its source table, as the target would get them."""

from functools import cached_property

from hawser.core.apply.detector import ConflictDetector
from hawser.core.base.errors import UnfitTableError
from hawser.core.rows.schema import Table, quote
from hawser.core.rows.values import Row, Value
from hawser.core.rules.binding import Binding, narrower
from hawser.core.rules.checks import unfit_on_ship
from hawser.core.rules.conversion import initial_value
from hawser.core.rules.dataset import Bounds
from hawser.core.rules.mapping import Mapper, selects, shore_mapper
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.paging import Pager, among, equalities, order_of, within
from hawser.site.mysql.sql import RowReader, speller
from hawser.site.mysql.text import passing_values


class Source:
    def __init__(self, plan: Plan, table: Table, end: End) -> None:
        if end == "ship" and (why := unfit_on_ship(plan.assignment, table)):
            raise UnfitTableError(why[0].upper() + why[1:])
        self.plan, self.table, self.end, self.detector = plan, table, end, ConflictDetector(plan, end)
        self.mapper = Mapper(plan, table, end) if end == "ship" else shore_mapper(plan, table)
        self._reader = RowReader(self.mapper.source_columns)
        self._key = {
            at: Binding(table[name], narrower(plan.columns[at], table[name]))
            for at, item in enumerate(plan.items[: plan.key_width])
            if (name := item.name_on(end))
        }
        self.order = order_of({at: each.column for at, each in self._key.items() if at not in plan.constants}, table)

    @cached_property
    def initial(self) -> dict[int, Value]:
        """What ADD COLUMN puts into each of this end's columns."""
        names = (None if item.transform else item.name_on(self.end) for item in self.plan.items)
        return self.detector.initial | {at: initial_value(self.table[name]) for at, name in enumerate(names) if name}

    async def read(self, mysql: MySQL, key: Row) -> tuple[Row | None, str | None]:
        """The row if the rule selects it for this node, or why it cannot be sent. It stays so until the commit."""
        where = " AND ".join(f"{quote(each.column.name)}={speller(each)(key[at])}" for at, each in self._key.items())
        sql = f"SELECT {self._reader.select_list} FROM {self.table.name.sql} WHERE {where} LIMIT 1 FOR SHARE"
        rows = await self.selected(mysql, self._reader.read_all(await mysql.rows(sql)))
        return self.mapper.image(next(iter(rows), None))

    async def locate(self, mysql: MySQL, condition: str, lock: str = "") -> dict[Row, bool]:
        """Gives the keys of the rows that meet an SQL condition, each with whether the row is the node's."""
        columns = self.mapper.source_columns
        needed = {columns.index(each.column) for each in self._key.values()}
        reader = RowReader(columns, needed.union(test.position for test in self.mapper.filter.tests))
        sql = f"SELECT {reader.select_list} FROM {self.table.name.sql} WHERE {condition}{lock}"
        rows = reader.read_all(await mysql.rows(sql))
        own = set(await self.selected(mysql, rows))
        return {self.mapper.key(row): row in own for row in rows}

    async def selected(self, mysql: MySQL, rows: list[Row]) -> list[Row]:
        row_filter = self.mapper.filter
        if not row_filter.tests:
            return rows
        passing = await passing_values(mysql, row_filter.tests, rows)
        return [row for row in rows if selects(row_filter, row, passing)]

    def bound(self, key: Row) -> Row:
        return tuple(key[at] for at in self.order)

    @property
    def narrows_fully(self) -> bool:
        """Whether its pager reads only rows that the rule selects."""
        return len(equalities(self.mapper.conditions, self.mapper.bind_own)) == len(self.mapper.conditions.parts)

    def pager(self, locks: bool, window: Bounds | None = None) -> Pager:
        mapper, key = self.mapper, [self._key[at] for at in self.order]
        narrowing = [
            among(mapper.source_columns[test.position], test.literals)
            for test in equalities(mapper.conditions, mapper.bind_own)
        ]
        if window:
            narrowing.append(within(mapper.source_columns[mapper.window_position], window))
        return Pager(self.table, mapper.source_columns, key, lambda row: self.bound(mapper.key(row)), narrowing, locks)
