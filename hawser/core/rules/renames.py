"""Tracks a site's renamed columns, so that a rule version from before a rename goes on working."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar, NamedTuple

from pydantic import BaseModel

from hawser.core.rows.schema import Column, Table, TableName
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End


class ColumnChanges(NamedTuple):
    """The columns that one ALTER TABLE renames (old name to new name) and drops. Old names are in lower case."""

    renamed: Mapping[str, str] = {}
    dropped: Collection[str] = ()


class ColumnRenames(BaseModel):
    """The stored record of the columns that have been renamed at one site.

    Only the site's own DDL adds to it, so two columns that merely look alike are never mistaken for one.
    """

    KEY: ClassVar[str] = "Renames"

    tables: dict[str, dict[str, str]] = {}
    """For each table, the current name of a column by each of its former names."""

    def note(self, table: TableName, renamed: Mapping[str, str]) -> None:
        """Records one ALTER's renames, and points the columns' earlier names to the new names too."""
        names = {former: renamed.get(name.lower(), name) for former, name in self.tables.get(table.sql, {}).items()}
        names.update(renamed)
        # A column may have been given one of its former names back.
        names = {former: name for former, name in names.items() if former != name.lower()}
        if names:
            self.tables[table.sql] = names
        else:
            self.tables.pop(table.sql, None)

    def note_move(self, old: TableName, new: TableName) -> None:
        """Records a table's rename. An online schema change alters a copy, and then gives the copy the table's name."""
        self.note(new, self.tables.get(old.sql, {}))

    def applied_to(self, table: Table) -> Table:
        """Returns the table with each column's `former_names` filled in."""
        names = self.tables.get(table.name.sql, {})
        columns = []
        for column in table.columns:
            former_names = sorted(former for former, name in names.items() if name.lower() == column.name.lower())
            columns.append(replace(column, former_names=tuple(former_names)))
        return replace(table, columns=tuple(columns))


def replaced_columns(plan: Plan, end: End, before: Table, after: Table, changes: ColumnChanges) -> list[str]:
    """Returns the shore's names of the listed columns that an ALTER has replaced with a new column of that name."""
    replaced = []
    for item in plan.column_rules[plan.key_width :]:
        name = item.name_on(end) or ""
        old, new = before.find(name), after.find(name)
        if new and not new.generated and not (old and _is_same_column(old, new, changes)):
            replaced.append(item.target)
    return replaced


def _is_same_column(old: Column, new: Column, changes: ColumnChanges) -> bool:
    if old.name.lower() in changes.dropped:
        return False
    name_after = changes.renamed.get(old.name.lower(), old.name)
    # In a copy that has taken the table's place, the column already has its new name, so former names count too.
    return name_after.lower() in (new.name.lower(), *new.former_names)
