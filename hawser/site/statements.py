"""The SQL that reads and writes one plan's rows in its target table."""

from collections.abc import Iterable, Iterator, Sequence

from hawser.core.baseline import Judge
from hawser.core.changes import Change, Operation
from hawser.core.errors import HawserError, RowFaultError
from hawser.core.fit import misfit
from hawser.core.plan import Plan
from hawser.core.schema import Table, quote
from hawser.core.values import Row
from hawser.site.mysql import bundles
from hawser.site.sql import RowReader, writer


class Target:
    """A plan bound to the table as it is now. Refuses one that has changed so that rows could be harmed."""

    def __init__(self, plan: Plan, table: Table) -> None:
        self.plan, self.table, self.judge = plan, table, Judge(plan)
        _check_still_fits(plan, table)
        columns = [table[column.name] for column in plan.columns]
        self.reader = RowReader(columns)
        self._names = [quote(column.name) for column in columns]
        self._spell = [writer(column) for column in columns]
        self._written = [at for at, column in enumerate(columns) if not column.generated]
        self._not_null = {at: column.name for at, column in enumerate(columns) if not column.nullable}
        # Naming such a column keeps ON UPDATE CURRENT_TIMESTAMP from firing.
        self._automatic = [at for at, column in enumerate(columns) if column.auto_update]
        self._name = table.name.sql
        referenced = {table[name].name for name in table.referenced}
        self._referenced = {at for at, column in enumerate(columns) if column.name in referenced}

    def touches_children(self, change: Change) -> bool:
        if change.operation == Operation.UPDATE:
            return not self._referenced.isdisjoint(change.columns)
        return change.operation == Operation.DELETE and bool(self.table.referenced)

    def admit(self, change: Change) -> None:
        self.judge.admit(change)
        if None in change.values:
            # MySQL would put a number or a time in place of some NULLs.
            for at, value in zip(change.columns, change.values, strict=True):
                if value is None and at in self._not_null:
                    raise RowFaultError(f'the target refused the row: NULL is not allowed ("{self._not_null[at]}")')

    def _where(self, keys: Sequence[Row]) -> str:
        names, spell = self._names, self._spell
        if len(keys) > 1 and self.plan.key_width == 1:
            return f"{names[0]} IN ({','.join([spell[0](key[0]) for key in keys])})"
        return " OR ".join(
            " AND ".join([f"{names[at]}={spell[at](part)}" for at, part in enumerate(key)]) for key in keys
        )

    def lock(self, keys: Sequence[Row]) -> str:
        return f"SELECT {self.reader.select_list} FROM {self._name} WHERE {self._where(keys)} FOR UPDATE"

    def insert(self, rows: Iterable[Row]) -> Iterator[str]:
        spell, written = self._spell, self._written
        head = f"INSERT INTO {self._name} ({','.join([self._names[at] for at in written])}) VALUES "
        for bundle in bundles(f"({','.join([spell[at](row[at]) for at in written])})" for row in rows):
            yield head + ",".join(bundle)

    def update(self, change: Change, result: Row) -> str:
        changed = [at for at in self._written if at in change.columns or at in self._automatic]
        assignments = ",".join([f"{self._names[at]}={self._spell[at](result[at])}" for at in changed])
        return f"UPDATE {self._name} SET {assignments} WHERE {self._where([change.key])}"

    def delete(self, keys: Sequence[Row]) -> str:
        return f"DELETE FROM {self._name} WHERE {self._where(keys)}"


def _check_still_fits(plan: Plan, table: Table) -> None:
    if table.engine != "InnoDB":
        raise HawserError(f"{table.name} is no longer an InnoDB table")
    if [name.lower() for name in table.key] != [name.lower() for name in plan.assignment.target.key]:
        raise HawserError(f"The primary key of {table.name} has changed since this version of the rule was stored")
    for column in plan.columns:
        live = table.find(column.name)
        if live is None:
            raise HawserError(f'{table.name} no longer has the column "{column.name}"')
        if why := misfit(column, live) or (live.kind is not column.kind and "is of another type"):
            raise HawserError(f'The column "{column.name}" of {table.name} is now {live}, and {column} {why}')
