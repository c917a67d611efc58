"""The SQL that reads and writes one plan's rows in its target table."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby

from hawser.core.apply.detector import ConflictDetector
from hawser.core.base.errors import RowFaultError, UnfitTableError
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.fit import misfit, silent_change
from hawser.core.rows.schema import ForeignKey, Kind, Table, quote
from hawser.core.rows.values import Row
from hawser.core.rules.binding import Binding, bind_on_ship
from hawser.core.rules.checks import unfit_on_ship
from hawser.core.rules.conversion import initial_value
from hawser.core.rules.dataset import Bounds
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.site.mysql.connection import MySQL, WithEmptyLabels, bundles
from hawser.site.mysql.paging import Pager, among, equalities, within
from hawser.site.mysql.sql import RowReader, spell_column, speller
from hawser.site.mysql.text import passing_values


class Target:
    """A plan bound to the table as it is now. Refuses one that has changed so that rows could be harmed."""

    def __init__(self, plan: Plan, table: Table, end: End) -> None:
        self.plan, self.table, self.end = plan, table, end
        # By position in the plan's row. A ship has no column for a fixed value.
        bindings = _on_shore(plan, table) if end == "shore" else _on_ship(plan, table)
        columns = {at: binding.column for at, binding in bindings.items()}
        initial = {at: initial_value(columns[at]) for at, binding in bindings.items() if not binding.from_site}
        self._bindings, self.detector = bindings, ConflictDetector(plan, end, initial)
        self._reader = RowReader(list(columns.values()))
        self._fixed = sorted(item for item in plan.constants.items() if item[0] not in bindings)
        self._readers = [(at, binding.from_site) for at, binding in bindings.items() if binding.from_site]
        self._key = [at for at in columns if at < plan.key_width]
        self._names = {at: quote(column.name) for at, column in columns.items()}
        self._spell = {at: speller(binding) for at, binding in bindings.items()}
        self._written = [at for at, column in columns.items() if not column.generated]
        self._not_null = {at: columns[at].name for at in self._written if not columns[at].nullable}
        self._guards = [
            (at, bindings[at].to_site, test) for at in self._written if (test := silent_change(columns[at]))
        ]
        self._enums = [at for at in self._written if columns[at].kind is Kind.ENUM]
        # Naming such a column keeps ON UPDATE CURRENT_TIMESTAMP from firing.
        self._automatic = [at for at, column in columns.items() if column.auto_update]
        self._name = table.name.sql
        self._known_places: dict[tuple[str, ...], tuple[int, ...]] = {}
        self.has_every_column = len(columns) == len(table.columns)
        referenced = {table[name].name for name in table.referenced}
        self._referenced = {at for at, column in columns.items() if column.name in referenced}
        self._constrained = {at for at, column in columns.items() if column.name in table.constrained}

    def may_take_parent(self, change: Change) -> bool:
        if change.operation == Operation.UPDATE:
            return not self._constrained.isdisjoint(change.columns)
        return change.operation != Operation.DELETE

    def touches_children(self, change: Change) -> bool:
        if change.operation == Operation.UPDATE:
            return not self._referenced.isdisjoint(change.columns)
        return change.operation != Operation.INSERT and bool(self.table.referenced)

    def refuse_unfit(self, row: Row) -> None:
        """Raises for a value that MySQL would change with no error, such as NULL to a number, or by rounding it."""
        if None in row:
            for at, name in self._not_null.items():
                if row[at] is None:
                    raise RowFaultError(f'the target refused the row: NULL is not allowed ("{name}")')
        for at, convert, is_changed in self._guards:
            if type(value := convert(row[at]) if convert else row[at]) is str and is_changed(value):
                raise RowFaultError(
                    f'the target refused the row: a value does not fit ("{self._bindings[at].column.name}")'
                )

    def where(self, keys: Sequence[Row]) -> str:
        names, spell, (first, *others) = self._names, self._spell, self._key
        if len(keys) > 1 and not others:
            return f"{names[first]} IN ({','.join([spell[first](key[first]) for key in keys])})"
        return " OR ".join(" AND ".join([f"{names[at]}={spell[at](key[at])}" for at in self._key]) for key in keys)

    def _places(self, names: tuple[str, ...]) -> tuple[int, ...]:
        """Of those columns of the table in the plan's row. It is empty unless the rule lists them all."""
        if names not in self._known_places:
            places = {binding.column.name.lower(): at for at, binding in self._bindings.items()}
            found = tuple(places[name.lower()] for name in names if name.lower() in places)
            self._known_places[names] = found if len(found) == len(names) else ()
        return self._known_places[names]

    def takes_new_parent(self, key: ForeignKey, before: Row | None, after: Row) -> bool:
        return before is None or any(before[at] != after[at] for at in self._places(key.columns))

    def referred_key(self, key: ForeignKey, child: "Target", row: Row) -> Row | None:
        """Gives the key of this table that the child's row refers to, unless it does so by other columns."""
        values = (row[at] for at in child._places(key.columns))
        known = dict(self.plan.constants) | dict(zip(self._places(key.referenced), values, strict=False))
        found = tuple(known.get(at) for at in range(self.plan.key_width))
        return None if None in found else found

    def spelled(self, names: tuple[str, ...], rows: Iterable[Row]) -> set[tuple[str, ...]]:
        """Spells the rows' values in those columns of the table. A row with a NULL there is left out."""
        places = self._places(names)
        values = {tuple([row[at] for at in places]) for row in rows if places}
        return {
            tuple(self._spell[at](it) for at, it in zip(places, each, strict=True))
            for each in values
            if None not in each
        }

    async def locate(self, mysql: MySQL, condition: str, lock: str = "") -> dict[Row, bool]:
        """Gives the keys of the rows that meet an SQL condition, each with whether the row is the node's."""
        plan = self.plan
        needed = {*self._key, *plan.constants, *(test.position for test in plan.scope.tests)}
        columns = [binding.column for binding in self._bindings.values()]
        reader = RowReader(columns, [number for number, at in enumerate(self._bindings) if at in needed])
        found = await mysql.rows(f"SELECT {reader.select_list} FROM {self._name} WHERE {condition}{lock}")
        rows = self.in_plans_terms(reader.read_all(found))
        own = set(rows if self.end == "ship" else await self.within_scope(mysql, rows))
        return {row[: plan.key_width]: row in own for row in rows}

    async def in_scope(self, mysql: MySQL, rows: list[Row]) -> bool:
        """Whether they are the node's to write. A ship takes the shore's word."""
        return self.end == "ship" or len(await self.within_scope(mysql, rows)) == len(rows)

    async def within_scope(self, mysql: MySQL, rows: list[Row]) -> list[Row]:
        """Those that the rule covers for this node, as far as the target can tell."""
        scope = self.plan.scope
        rows = list(filter(self.detector.owns, rows)) if self.plan.constants else rows
        if not scope.tests:
            return rows
        passing = await passing_values(mysql, scope.tests, rows)
        return [row for row in rows if scope.selects(row, passing)]

    async def lock(self, mysql: MySQL, keys: Sequence[Row]) -> list[Row]:
        sql = f"SELECT {self._reader.select_list} FROM {self._name} WHERE {self.where(keys)} FOR UPDATE"
        return self.in_plans_terms(self._reader.read_all(await mysql.rows(sql)))

    def pager(self, order: Sequence[int] = (), *conditions: str) -> Pager:
        """Over the node's rows, sorted by those parts of the plan's key. It gives them as they are stored."""
        plan, bindings, order = self.plan, self._bindings, order or self._key
        values = {at: [constant] for at, constant in plan.constants.items()}
        values |= {test.position: list(test.literals) for test in equalities(plan.rule.row_filter, plan.arrival_test)}
        narrowing = [
            among(bindings[at].column, each)
            for at, each in values.items()
            if at in bindings and not bindings[at].to_site
        ]

        def bound(stored: Row) -> Row:
            row = self._in_plans_terms(stored)
            return tuple(row[at] for at in order)

        columns = [binding.column for binding in bindings.values()]
        return Pager(self.table, columns, [bindings[at] for at in order], bound, [*narrowing, *conditions])

    def within(self, window: Bounds) -> str:
        return within(self._bindings[self.plan.window_position].column, window)

    @property
    def key_positions(self) -> Sequence[int]:
        """The parts of the plan's key that this table has."""
        return self._key

    def in_plans_terms(self, rows: list[Row]) -> list[Row]:
        return list(map(self._in_plans_terms, rows)) if self._fixed or self._readers else rows

    def _in_plans_terms(self, stored: Row) -> Row:
        row = list(stored)
        for at, constant in self._fixed:
            row.insert(at, constant)
        for at, convert in self._readers:
            row[at] = convert(row[at])
        return tuple(row)

    def _empty_labels(self, row: Row, assigned: Collection[int]) -> list[str]:
        """Names the ENUM columns that get the value which a session that is not strict stores for a wrong label."""
        bindings = ((self._bindings[at], row[at]) for at in self._enums if at in assigned)
        return [it.column.name for it, value in bindings if (it.to_site(value) if it.to_site else value) == 0]

    def insert(self, rows: Iterable[Row]) -> Iterator[str]:
        if not self._enums:
            yield from self._insert(rows)
            return
        for empty, run in groupby(rows, lambda row: self._empty_labels(row, self._enums)):
            if empty:
                yield from (WithEmptyLabels(sql, empty) for row in run for sql in self._insert([row]))
            else:
                yield from self._insert(run)

    def _insert(self, rows: Iterable[Row]) -> Iterator[str]:
        columns = list(zip(*rows, strict=True))
        head = f"INSERT INTO {self._name} ({','.join([self._names[at] for at in self._written])}) VALUES "
        spelled = [spell_column(self._bindings[at], columns[at]) for at in self._written if columns]
        for bundle in bundles(map(",".join, zip(*spelled, strict=True))):
            yield f"{head}({'),('.join(bundle)})"

    def _assigned(self, columns: Sequence[int]) -> list[int]:
        return [at for at in self._written if at in columns or at in self._automatic] or self._written[:1]

    def update(self, key: Row, columns: Sequence[int], result: Row) -> str:
        assigned = self._assigned(columns)
        assignments = ",".join([f"{self._names[at]}={self._spell[at](result[at])}" for at in assigned])
        sql = f"UPDATE {self._name} SET {assignments} WHERE {self.where([key])}"
        return WithEmptyLabels(sql, empty) if self._enums and (empty := self._empty_labels(result, assigned)) else sql

    def update_many(self, columns: Sequence[int], results: Sequence[Row]) -> Iterator[str]:
        """Of locked rows, in a table with no other unique key and no trigger. It costs MySQL a third as much."""
        assignments = ",".join([f"{self._names[at]}=VALUES({self._names[at]})" for at in self._assigned(columns)])
        for is_plain, run in groupby(results, lambda row: not self._empty_labels(row, self._enums)):
            if is_plain:
                yield from (f"{insert} ON DUPLICATE KEY UPDATE {assignments}" for insert in self._insert(run))
            else:
                yield from (self.update(row[: self.plan.key_width], columns, row) for row in run)

    def delete(self, keys: Sequence[Row], condition: str = "") -> str:
        where = f"({self.where(keys)}) AND {condition}" if condition else self.where(keys)
        return f"DELETE FROM {self._name} WHERE {where}"


def _on_ship(plan: Plan, table: Table) -> dict[int, Binding]:
    if why := unfit_on_ship(plan.assignment, table):
        raise UnfitTableError(why[0].upper() + why[1:])
    return {
        at: bind_on_ship(plan.rule, item, plan.columns[at], table[item.ship])
        for at, item in enumerate(plan.items)
        if item.ship
    }


def _on_shore(plan: Plan, table: Table) -> dict[int, Binding]:
    if table.engine != "InnoDB":
        raise UnfitTableError(f"{table.name} is no longer an InnoDB table")
    if list(map(table.find, table.key)) != list(map(table.find, plan.assignment.target.key)):
        raise UnfitTableError(f"The primary key of {table.name} has changed since this version of the rule was stored")
    for column in plan.columns:
        live = table.find(column.name)
        if live is None:
            raise UnfitTableError(f'{table.name} no longer has the column "{column.name}"')
        if why := misfit(column, live) or (live.kind is not column.kind and "is of another type"):
            raise UnfitTableError(f'The column "{column.name}" of {table.name} is now {live}, and {column} {why}')
    return {at: Binding(table[column.name]) for at, column in enumerate(plan.columns)}
