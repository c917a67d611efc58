"""Reads a one-way rule's rows from its source table, as the target would get them."""

from hawser.core.binding import Binding, narrower
from hawser.core.checks import unfit_on_ship
from hawser.core.errors import HawserError
from hawser.core.mapping import Mapper, selects, shore_mapper
from hawser.core.plan import Plan
from hawser.core.rules import End
from hawser.core.schema import Table, quote
from hawser.core.values import Row
from hawser.site.mysql import MySQL
from hawser.site.sql import RowReader
from hawser.site.statements import speller
from hawser.site.text import passing_values


class Source:
    def __init__(self, plan: Plan, table: Table, end: End) -> None:
        if end == "ship" and (why := unfit_on_ship(plan.assignment, table)):
            raise HawserError(why[0].upper() + why[1:])
        self._mapper = Mapper(plan, table, end) if end == "ship" else shore_mapper(plan, table)
        self._reader = RowReader(self._mapper.source_columns)
        self._select = f"SELECT {self._reader.select_list} FROM {table.name.sql}"
        self._key = [
            (at, quote(name), speller(Binding(table[name], narrower(plan.columns[at], table[name]))))
            for at, item in enumerate(plan.items[: plan.key_width])
            if (name := item.name_on(end))
        ]

    async def read(self, mysql: MySQL, key: Row) -> tuple[Row | None, str | None]:
        """The row if the rule selects it for this node, or why it cannot be sent. It stays so until the commit."""
        where = " AND ".join(f"{name}={spell(key[at])}" for at, name, spell in self._key)
        rows = list(map(self._reader.read, await mysql.rows(f"{self._select} WHERE {where} LIMIT 1 FOR SHARE")))
        row_filter = self._mapper.filter
        if rows and selects(row_filter, rows[0], await passing_values(mysql, row_filter.tests, rows)):
            return self._mapper.image(rows[0])
        return None, None
