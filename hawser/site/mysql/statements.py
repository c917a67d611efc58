"""Builds the SQL that reads and writes one plan's rows in its target table."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from hawser.core.apply.detector import ConflictDetector
from hawser.core.base.errors import RowFaultError, UnfitTableError
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.fit import misfit, silent_change_test
from hawser.core.rows.schema import Column, ForeignKey, Kind, Table, quote
from hawser.core.rows.values import Row
from hawser.core.rules.binding import ColumnBinding, bind_on_ship
from hawser.core.rules.checks import unfit_on_ship
from hawser.core.rules.conversion import initial_value
from hawser.core.rules.dataset import Bounds
from hawser.core.rules.plan import Plan
from hawser.core.rules.row_keys import keyed, lost_key
from hawser.core.rules.rules import End
from hawser.site.mysql.connection import MySQL, WithEmptyLabels, bundles
from hawser.site.mysql.paging import Pager, in_condition, narrowing_tests, window_condition
from hawser.site.mysql.parents import parent_scope
from hawser.site.mysql.sql import RowReader, bound_literal_writer, column_literals
from hawser.site.mysql.text import passing_values


class TargetTable:
    """A plan bound to the current shape of its target table.

    Binding raises UnfitTableError if the table has changed so that a write could harm rows. Rows are tuples of the
    plan's columns, unless a method says that they are as stored: in the table's own columns and types.
    """

    def __init__(self, plan: Plan, table: Table, end: End, parent_tables: Sequence[Table] = ()) -> None:
        table = keyed(plan.rule, table, end)
        self.plan, self.table, self.end = plan, table, end
        self._bindings = bindings = _shore_bindings(plan, table) if end == "shore" else _ship_bindings(plan, table)
        """The table's columns, by position in the plan's row. A ship's table has no column for a fixed value."""
        columns = {position: binding.column for position, binding in bindings.items()}
        initial = {
            position: initial_value(binding.column) for position, binding in bindings.items() if not binding.from_site
        }
        self.detector = ConflictDetector(plan, end, initial)
        self.has_every_column = len(columns) == len(table.columns)
        self._table_sql = table.name.sql
        self._names = {position: quote(column.name) for position, column in columns.items()}
        self._writers = {position: bound_literal_writer(binding) for position, binding in bindings.items()}
        self._init_reads(columns)
        self._init_writes(columns)
        self._init_keys(columns)
        self.parent_tables, self._parents = list(parent_tables), parent_scope(plan, table, end, parent_tables)
        self._followed = self.positions(tuple(column.name for column in self._parents.columns)) if self._parents else ()

    def _init_reads(self, columns: Mapping[int, Column]) -> None:
        """Prepares the select list, and the conversion of stored rows to the plan's."""
        bindings = self._bindings
        self._reader = RowReader(list(columns.values()))
        self._fixed = sorted(
            (position, value) for position, value in self.plan.constants.items() if position not in bindings
        )
        self._read_conversions = [
            (position, binding.from_site) for position, binding in bindings.items() if binding.from_site
        ]

    def _init_writes(self, columns: Mapping[int, Column]) -> None:
        """Finds the columns that can be written, and those whose values need special care."""
        written = {position: column for position, column in columns.items() if not column.generated}
        self._written = list(written)
        self._not_null = {position: column.name for position, column in written.items() if not column.nullable}
        self._silent_change_tests = [
            (position, self._bindings[position].to_site, test)
            for position, column in written.items()
            if (test := silent_change_test(column))
        ]
        self._enums = [position for position, column in written.items() if column.kind is Kind.ENUM]
        self._auto_updated = [position for position, column in columns.items() if column.auto_update]

    def _init_keys(self, columns: Mapping[int, Column]) -> None:
        """Finds the columns that take part in the primary key, and in foreign and unique keys."""
        table = self.table
        self.key_positions = [position for position in columns if position < self.plan.key_width]
        """The parts of the plan's key that this table has."""
        referenced = {table[name].name for name in table.referenced}
        self._referenced = {position for position, column in columns.items() if column.name in referenced}
        self._constrained = {position for position, column in columns.items() if column.name in table.constrained}
        self._position_cache: dict[tuple[str, ...], tuple[int, ...]] = {}

    def may_change_parent(self, change: Change) -> bool:
        """Returns whether a change may give its row a new parent, or another new value that a key depends on."""
        if change.operation == Operation.UPDATE:
            return not self._constrained.isdisjoint(change.columns)
        return change.operation != Operation.DELETE

    def touches_children(self, change: Change) -> bool:
        """Returns whether a change may remove or alter a value that other rows refer to."""
        if change.operation == Operation.UPDATE:
            return not self._referenced.isdisjoint(change.columns)
        return change.operation != Operation.INSERT and bool(self.table.referenced)

    def check_values(self, row: Row) -> None:
        """Raises for a value that MySQL would silently change, as by rounding it or by making a number of NULL."""
        if None in row:
            for position, name in self._not_null.items():
                if row[position] is None:
                    raise RowFaultError(f'the target refused the row: NULL is not allowed ("{name}")')
        for position, convert, is_changed in self._silent_change_tests:
            value = convert(row[position]) if convert else row[position]
            if type(value) is str and is_changed(value):
                name = self._bindings[position].column.name
                raise RowFaultError(f'the target refused the row: a value does not fit ("{name}")')

    def where(self, keys: Sequence[Row]) -> str:
        """Returns an SQL condition for the rows with those keys."""
        names, write, positions = self._names, self._writers, self.key_positions
        if len(keys) > 1 and len(positions) == 1:
            only = positions[0]
            return f"{names[only]} IN ({','.join([write[only](key[only]) for key in keys])})"
        return " OR ".join(
            " AND ".join([f"{names[part]}={write[part](key[part])}" for part in positions]) for key in keys
        )

    def positions(self, names: tuple[str, ...]) -> tuple[int, ...]:
        """Returns the positions of the named columns in the plan's row, or () unless the rule lists them all."""
        if names not in self._position_cache:
            by_name = {binding.column.name.lower(): position for position, binding in self._bindings.items()}
            positions = tuple(by_name[name.lower()] for name in names if name.lower() in by_name)
            self._position_cache[names] = positions if len(positions) == len(names) else ()
        return self._position_cache[names]

    def changes_parent(self, key: ForeignKey, before: Row | None, after: Row) -> bool:
        """Returns whether a write is an insert, or changes the columns of that foreign key."""
        return before is None or any(before[position] != after[position] for position in self.positions(key.columns))

    @property
    def has_followed_parent_in_key(self) -> bool:
        """Whether a row's key is made from its followed parent's, so that it clashes whenever that one does."""
        return any(position < self.plan.key_width for position in self._followed)

    def changes_followed_parent(self, before: Row, after: Row) -> bool:
        return any(before[position] != after[position] for position in self._followed)

    def referred_key(self, key: ForeignKey, child: "TargetTable", row: Row) -> Row | None:
        """Returns the key of this table that a child's row refers to, or None if it refers by other columns."""
        values = (row[position] for position in child.positions(key.columns))
        by_position = dict(self.plan.constants) | dict(zip(self.positions(key.referenced), values, strict=False))
        parent_key = tuple(by_position.get(position) for position in range(self.plan.key_width))
        return None if None in parent_key else parent_key

    def literals_of(self, names: tuple[str, ...], rows: Iterable[Row]) -> set[tuple[str, ...]]:
        """Returns the rows' values in the named columns as SQL literals. A row with a NULL there is left out."""
        positions = self.positions(names)
        distinct = {tuple([row[position] for position in positions]) for row in rows if positions}
        return {
            tuple(self._writers[position](value) for position, value in zip(positions, values, strict=True))
            for values in distinct
            if None not in values
        }

    async def locate(self, mysql: MySQL, condition: str, lock: str = "") -> dict[Row, bool]:
        """Returns the keys of the rows that meet an SQL condition, each with whether the row is in the node's scope."""
        plan = self.plan
        needed = {*self.key_positions, *plan.constants, *self._followed, *(test.position for test in plan.scope.tests)}
        columns = [binding.column for binding in self._bindings.values()]
        reader = RowReader(columns, [index for index, position in enumerate(self._bindings) if position in needed])
        raw_rows = await mysql.rows(f"SELECT {reader.select_list} FROM {self._table_sql} WHERE {condition}{lock}")
        rows = self.to_plan_rows(reader.read_all(raw_rows))
        own = set(rows if self.end == "ship" else await self.rows_in_scope(mysql, rows))
        return {row[: plan.key_width]: row in own for row in rows}

    async def in_scope(self, mysql: MySQL, rows: list[Row]) -> bool:
        """Returns whether the node may write all of these rows. A ship trusts the shore, and does not check."""
        return self.end == "ship" or len(await self.rows_in_scope(mysql, rows, locks=True)) == len(rows)

    async def rows_in_scope(self, mysql: MySQL, rows: list[Row], locks: bool = False) -> list[Row]:
        """Returns the rows that the rule covers for this node, as far as the target can tell.

        A row whose followed parent is missing counts as covered, since the parent may be on its way. With `locks`, no
        parent can move until the commit.
        """
        rows = await self.rows_in_filter(mysql, rows)
        answers = await self.parents_in_scope(mysql, rows, locks)
        return [row for row, answer in zip(rows, answers, strict=True) if answer is not False]

    async def rows_in_filter(self, mysql: MySQL, rows: list[Row]) -> list[Row]:
        """Returns the rows that the rule's own filter and fixed values cover for this node."""
        scope = self.plan.scope
        rows = list(filter(self.detector.owns, rows)) if self.plan.constants else rows
        if not scope.tests:
            return rows
        passing = await passing_values(mysql, scope.tests, rows)
        return [row for row in rows if scope.selects(row, passing)]

    async def parents_in_scope(self, mysql: MySQL, rows: Sequence[Row], locks: bool = False) -> list[bool | None]:
        """Returns whether each row's followed parents are in the node's scope, or None where one is missing."""
        if not self._parents:
            return [True] * len(rows)
        conversions = [(position, self._bindings[position].to_site) for position in self._followed]
        values = [tuple(convert(row[at]) if convert else row[at] for at, convert in conversions) for row in rows]
        answers = await self._parents.check(mysql, set(values), locks)
        return [answers[value] for value in values]

    async def keys_below(self, mysql: MySQL, rows: Sequence[Row], parents: Mapping[str, str]) -> Collection[Row]:
        """Returns the keys of those rows that would be in the scope if `parents`, an SQL condition by rule, were."""
        if not (self._parents and parents and (rows := await self.rows_in_filter(mysql, list(rows)))):
            return ()
        return await self.locate(mysql, f"({self.where(rows)}) AND {self._parents.condition(parents)}")

    async def lock(self, mysql: MySQL, keys: Sequence[Row]) -> list[Row]:
        """Locks and returns the rows with those keys. A row that is missing gets no lock."""
        sql = f"SELECT {self._reader.select_list} FROM {self._table_sql} WHERE {self.where(keys)} FOR UPDATE"
        return self.to_plan_rows(self._reader.read_all(await mysql.rows(sql)))

    def pager(self, order: Sequence[int] = (), *conditions: str, orphans: bool = False) -> Pager:
        """Returns a pager over the node's rows as stored, sorted by the parts of the plan's key in `order`.

        On the shore, a row whose followed parent is missing is nobody's, and is read only with `orphans`.
        """
        plan, bindings = self.plan, self._bindings
        order = order or self.key_positions
        values = {position: [constant] for position, constant in plan.constants.items()}
        values |= {
            test.position: list(test.literals) for test in narrowing_tests(plan.rule.row_filter, plan.target_test)
        }
        narrowing = [
            in_condition(bindings[position].column, allowed)
            for position, allowed in values.items()
            if position in bindings and not bindings[position].to_site
        ]
        if self._parents and self.end == "shore" and not orphans:
            narrowing.append(self._parents.condition())

        def sort_key(stored: Row) -> Row:
            row = self._to_plan_row(stored)
            return tuple(row[position] for position in order)

        columns = [binding.column for binding in bindings.values()]
        key = [bindings[position] for position in order]
        return Pager(self.table, columns, key, sort_key, [*narrowing, *conditions])

    def window_condition(self, window: Bounds) -> str:
        return window_condition(self._bindings[self.plan.window_position].column, window)

    def to_plan_rows(self, rows: list[Row]) -> list[Row]:
        """Converts rows as stored to the plan's columns: adds the fixed values, and converts the types."""
        return list(map(self._to_plan_row, rows)) if self._fixed or self._read_conversions else rows

    def _to_plan_row(self, stored: Row) -> Row:
        row = list(stored)
        for position, constant in self._fixed:
            row.insert(position, constant)
        for position, convert in self._read_conversions:
            row[position] = convert(row[position])
        return tuple(row)

    def _empty_labels(self, row: Row, assigned: Collection[int]) -> list[str]:
        """Returns the assigned ENUM columns that get the empty value, which non-strict mode stores for a bad label."""
        cells = ((self._bindings[position], row[position]) for position in self._enums if position in assigned)
        return [
            binding.column.name
            for binding, value in cells
            if (binding.to_site(value) if binding.to_site else value) == 0
        ]

    def insert(self, rows: Iterable[Row]) -> Iterator[str]:
        """Yields multi-row INSERTs. A row with an empty ENUM value gets a statement of its own."""
        if not self._enums:
            yield from self._insert(rows)
            return
        for empty_labels, group in groupby(rows, lambda row: self._empty_labels(row, self._enums)):
            if empty_labels:
                yield from (WithEmptyLabels(sql, empty_labels) for row in group for sql in self._insert([row]))
            else:
                yield from self._insert(group)

    def _insert(self, rows: Iterable[Row]) -> Iterator[str]:
        columns = list(zip(*rows, strict=True))
        names = ",".join([self._names[position] for position in self._written])
        head = f"INSERT INTO {self._table_sql} ({names}) VALUES "
        literals = [
            column_literals(self._bindings[position], columns[position]) for position in self._written if columns
        ]
        for bundle in bundles(map(",".join, zip(*literals, strict=True))):
            yield f"{head}({'),('.join(bundle)})"

    def _assigned(self, columns: Sequence[int]) -> list[int]:
        """Returns the positions that an update of `columns` assigns. There is always at least one.

        They include the columns with ON UPDATE CURRENT_TIMESTAMP, so that MySQL does not set those by itself.
        """
        assigned = [position for position in self._written if position in columns or position in self._auto_updated]
        return assigned or self._written[:1]

    def update(self, key: Row, columns: Sequence[int], result: Row) -> str:
        assigned = self._assigned(columns)
        names, write = self._names, self._writers
        assignments = ",".join([f"{names[position]}={write[position](result[position])}" for position in assigned])
        sql = f"UPDATE {self._table_sql} SET {assignments} WHERE {self.where([key])}"
        if self._enums and (empty_labels := self._empty_labels(result, assigned)):
            return WithEmptyLabels(sql, empty_labels)
        return sql

    def update_many(self, columns: Sequence[int], results: Sequence[Row]) -> Iterator[str]:
        """Yields upserts that update the same columns of many rows, at a third of the cost of single UPDATEs.

        The rows must be locked, and the table must have no other unique key and no trigger.
        """
        names = [self._names[position] for position in self._assigned(columns)]
        assignments = ",".join([f"{name}=VALUES({name})" for name in names])
        for is_plain, group in groupby(results, lambda row: not self._empty_labels(row, self._enums)):
            if is_plain:
                yield from (f"{insert} ON DUPLICATE KEY UPDATE {assignments}" for insert in self._insert(group))
            else:
                yield from (self.update(row[: self.plan.key_width], columns, row) for row in group)

    def delete(self, keys: Sequence[Row], condition: str = "") -> str:
        where = f"({self.where(keys)}) AND {condition}" if condition else self.where(keys)
        return f"DELETE FROM {self._table_sql} WHERE {where}"


def _ship_bindings(plan: Plan, table: Table) -> dict[int, ColumnBinding]:
    if problem := unfit_on_ship(plan.assignment, table):
        raise UnfitTableError(problem[0].upper() + problem[1:])
    return {
        position: bind_on_ship(plan.rule, item, plan.columns[position], table[item.ship])
        for position, item in enumerate(plan.column_rules)
        if item.ship
    }


def _shore_bindings(plan: Plan, table: Table) -> dict[int, ColumnBinding]:
    if table.engine != "InnoDB":
        raise UnfitTableError(f"{table.name} is no longer an InnoDB table")
    if lost := lost_key(plan.rule, table):
        raise UnfitTableError(lost)
    if not plan.rule.key and list(map(table.find, table.key)) != list(map(table.find, plan.assignment.target.key)):
        raise UnfitTableError(f"The primary key of {table.name} has changed since this version of the rule was stored")
    for column in plan.columns:
        live = table.find(column.name)
        if live is None:
            raise UnfitTableError(f'{table.name} no longer has the column "{column.name}"')
        if problem := misfit(column, live) or (live.kind is not column.kind and "is of another type"):
            raise UnfitTableError(f'The column "{column.name}" of {table.name} is now {live}, and {column} {problem}')
    return {position: ColumnBinding(table[column.name]) for position, column in enumerate(plan.columns)}
