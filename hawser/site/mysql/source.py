"""Reads a rule's rows from its source table, in the form in which the target would get them."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

from hawser.core.apply.detector import ConflictDetector
from hawser.core.base.errors import UnfitTableError
from hawser.core.rows.schema import Table, quote
from hawser.core.rows.values import Row, Value
from hawser.core.rules.binding import ColumnBinding, narrowing_converter
from hawser.core.rules.checks import unfit_on_ship
from hawser.core.rules.conversion import initial_value
from hawser.core.rules.dataset import Bounds
from hawser.core.rules.filters import PassingValues
from hawser.core.rules.mapping import Mapper, selects, shore_mapper
from hawser.core.rules.plan import Plan
from hawser.core.rules.row_keys import keyed
from hawser.core.rules.rules import End
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.paging import Pager, in_condition, key_order, narrowing_tests, window_condition
from hawser.site.mysql.parents import parent_scope
from hawser.site.mysql.sql import RowReader, bound_literal_writer
from hawser.site.mysql.text import passing_values


class SourceTable:
    """A plan bound to the current shape of its source table. Raises UnfitTableError if the two no longer match."""

    def __init__(self, plan: Plan, table: Table, end: End, parent_tables: Sequence[Table] = ()) -> None:
        if end == "ship" and (problem := unfit_on_ship(plan.assignment, table)):
            raise UnfitTableError(problem[0].upper() + problem[1:])
        table = keyed(plan.rule, table, end)
        self.plan, self.table, self.end = plan, table, end
        self.detector = ConflictDetector(plan, end)
        self.mapper = Mapper(plan, table, end) if end == "ship" else shore_mapper(plan, table)
        self._reader = RowReader(self.mapper.source_columns)
        self.parent_tables, self._parents = list(parent_tables), parent_scope(plan, table, end, parent_tables)
        self._followed = list(map(self.mapper.source_columns.index, self._parents.columns)) if self._parents else []
        self._deciding_parents = parent_scope(plan, table, end, parent_tables[: self.mapper.chain.tracked])
        """The parents that intake looks up too. What a ship writes under any other is for the shore to judge."""
        self._key = {
            position: ColumnBinding(table[name], narrowing_converter(plan.columns[position], table[name]))
            for position, item in enumerate(plan.column_rules[: plan.key_width])
            if (name := item.name_on(end))
        }
        key_columns = {
            position: binding.column for position, binding in self._key.items() if position not in plan.constants
        }
        self.order = key_order(key_columns, table)
        """The positions in the plan's key of the columns of the table's key, in the order of its index."""
        self._retained_work: list[str] = []
        """SQL conditions for the rows that the pager reads although they are outside the scope."""
        self._edited: Collection[Row] = ()

    def include_below_retained(self, parents: Mapping[str, str], unedited: str) -> None:
        """Also reads the rows below a ship's retained parents, apart from those that are just retained themselves.

        The arguments are SQL conditions for retained rows: the parents' by rule, and this table's, which may be empty.
        """
        if self._parents:
            self._retained_work.append(
                self._parents.condition(parents) + (f" AND NOT ({unedited})" if unedited else "")
            )

    def include_edited(self, keys: Collection[Row], condition: str) -> None:
        """Also reads the retained rows that the ship has edited. They have those keys, and meet that SQL condition."""
        self._edited = set(keys)
        self._retained_work.append(condition)

    @cached_property
    def initial(self) -> dict[int, Value]:
        """Returns, by position, the value that ADD COLUMN puts into each of this end's columns."""
        names = (None if item.transform else item.name_on(self.end) for item in self.plan.column_rules)
        return self.detector.initial | {
            position: initial_value(self.table[name]) for position, name in enumerate(names) if name
        }

    def where(self, keys: Sequence[Row]) -> str:
        """Returns an SQL condition for the rows with those keys."""
        parts = [(at, quote(binding.column.name), bound_literal_writer(binding)) for at, binding in self._key.items()]
        return " OR ".join(" AND ".join(f"{name}={write(key[at])}" for at, name, write in parts) for key in keys)

    async def read(self, mysql: MySQL, key: Row) -> tuple[Row | None, str | None]:
        """Reads a row, and locks it until the commit. Returns the row, and why it cannot be sent if that is so.

        The row is None if it is missing, cannot be sent, or is not selected for this node.
        """
        sql = (
            f"SELECT {self._reader.select_list} FROM {self.table.name.sql} WHERE {self.where([key])} LIMIT 1 FOR SHARE"
        )
        rows = await self.selected(mysql, self._reader.read_all(await mysql.rows(sql)))
        return self.mapper.target_row(next(iter(rows), None))

    async def locate(self, mysql: MySQL, condition: str, lock: str = "") -> dict[Row, bool]:
        """Returns the keys of the rows that meet an SQL condition, each with whether the rule selects the row."""
        columns = self.mapper.source_columns
        needed = {columns.index(binding.column) for binding in self._key.values()}
        reader = RowReader(columns, needed.union(self._followed, (test.position for test in self.mapper.filter.tests)))
        sql = f"SELECT {reader.select_list} FROM {self.table.name.sql} WHERE {condition}{lock}"
        rows = reader.read_all(await mysql.rows(sql))
        own = set(await self.selected(mysql, rows))
        return {self.mapper.key(row): row in own for row in rows}

    async def selected(self, mysql: MySQL, rows: list[Row]) -> list[Row]:
        """Returns the rows that the rule's filter selects for this node, and whose parents are in its scope."""
        if (row_filter := self.mapper.filter).tests:
            passing = await passing_values(mysql, row_filter.tests, rows)
            rows = [row for row in rows if selects(row_filter, row, passing) or self._is_edited_retained(row, passing)]
        if self._deciding_parents:
            values = [tuple(row[position] for position in self._followed) for row in rows]
            answers = await self._deciding_parents.check(mysql, set(values))
            rows = [row for row, value in zip(rows, values, strict=True) if answers[value]]
        return rows

    def _is_edited_retained(self, row: Row, passing: PassingValues) -> bool:
        """Returns whether the ship has edited a retained row that is now another ship's. Intake sends such edits."""
        mapper = self.mapper
        return bool(self._edited) and mapper.key(row) in self._edited and not selects(mapper.owner_filter, row, passing)

    def sort_key(self, key: Row) -> Row:
        """Returns a key's parts in the order of the table's index, which is how key ranges have them."""
        return tuple(key[position] for position in self.order)

    @property
    def narrows_fully(self) -> bool:
        """Returns whether MySQL can apply the whole filter, so that the pager reads only selected rows."""
        if self._retained_work:
            return False
        narrowing = narrowing_tests(self.mapper.conditions, self.mapper.bind_own)
        return len(narrowing) == len(self.mapper.conditions.parts) and (
            not self._parents or self._parents.narrows_fully
        )

    def pager(self, locks: bool, window: Bounds | None = None) -> Pager:
        mapper, key = self.mapper, [self._key[position] for position in self.order]
        narrowing = [
            in_condition(mapper.source_columns[test.position], test.literals)
            for test in narrowing_tests(mapper.conditions, mapper.bind_own)
        ]
        if self._parents:
            narrowing.append(self._parents.condition())
        if narrowing and self._retained_work:
            narrowing = [f"({' OR '.join([' AND '.join(narrowing), *self._retained_work])})"]
        if window:
            narrowing.append(window_condition(mapper.source_columns[mapper.window_position], window))
        return Pager(
            self.table, mapper.source_columns, key, lambda row: self.sort_key(mapper.key(row)), narrowing, locks
        )
