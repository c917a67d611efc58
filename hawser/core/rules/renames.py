"""What a site remembers of its renamed columns, so that a rule version from before a rename goes on working."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import ClassVar, NamedTuple

from pydantic import BaseModel

from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End


class ColumnChanges(NamedTuple):
    """What one ALTER TABLE does to the columns that exist. The old names are in lower case."""

    renamed: Mapping[str, str] = {}
    dropped: Collection[str] = ()


class Renames(BaseModel):
    """Only the site's own DDL adds to it: two columns that merely look alike are never taken for one."""

    KEY: ClassVar[str] = "Renames"

    tables: dict[str, dict[str, str]] = {}
    """For each table, each former name of a column with the name that it has now."""

    def note(self, table: TableName, renamed: Mapping[str, str]) -> None:
        known = {former: renamed.get(name.lower(), name) for former, name in self.tables.get(table.sql, {}).items()}
        if names := {former: name for former, name in (known | dict(renamed)).items() if former != name.lower()}:
            self.tables[table.sql] = names
        else:
            self.tables.pop(table.sql, None)

    def note_move(self, old: TableName, new: TableName) -> None:
        """An online schema change alters a copy, and then gives it the table's name."""
        self.note(new, self.tables.get(old.sql, {}))

    def applied_to(self, table: Table) -> Table:
        names = self.tables.get(table.name.sql, {})
        columns = (
            replace(column, former_names=tuple(sorted(it for it in names if names[it].lower() == column.name.lower())))
            for column in table.columns
        )
        return replace(table, columns=tuple(columns))


def replaced_columns(plan: Plan, end: End, before: Table, after: Table, changes: ColumnChanges) -> list[str]:
    """Names, as the shore does, the listed columns that an ALTER has put a new column in the place of."""
    found = []
    for item in plan.items[plan.key_width :]:
        old, new = (table.find(item.name_on(end) or "") for table in (before, after))
        kept = old and old.name.lower() not in changes.dropped and changes.renamed.get(old.name.lower(), old.name)
        # In a copy that has taken the table's place, the column has its new name already.
        if new and not new.generated and (not kept or kept.lower() not in (new.name.lower(), *new.former_names)):
            found.append(item.target)
    return found
