"""What has happened to the source tables at one point of the binlog, and what that means for their rules."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from hawser.core.messages.control import NoticeKind, NoticeMessage
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.plan import Plan
from hawser.core.rules.renames import ColumnChanges, replaced_columns
from hawser.core.rules.rules import End
from hawser.site.mysql.ddl import Ddl


@dataclass(frozen=True)
class TableChange:
    tables: Mapping[TableName, Table] = field(default_factory=dict)
    """Those that have a new shape."""
    halts: Mapping[TableName, str] = field(default_factory=dict)
    """Those that were written in a way that the capture cannot follow, with how."""
    suspects: Collection[TableName] = ()
    """Those of which that is only possible."""
    ddl: Ddl = field(default_factory=Ddl)

    @property
    def disturbs_reads(self) -> bool:
        return bool(self.tables or self.halts or self.ddl.words)

    def columns_of(self, table: TableName) -> ColumnChanges:
        return self.ddl.columns if self.ddl.altered == table else ColumnChanges()


def after_ddl(table: Table, changes: ColumnChanges) -> Table:
    """Renames and drops its columns. What else the statement has done is not known until the table is described."""
    kept = (column for column in table.columns if column.name.lower() not in changes.dropped)
    columns = (replace(column, name=changes.renamed.get(column.name.lower(), column.name)) for column in kept)
    key = (changes.renamed.get(name.lower(), name) for name in table.key)
    return replace(table, columns=tuple(columns), key=tuple(key))


def unknown_shape(table: Table) -> str | None:
    """Says why the table's rows cannot be read for now, if so."""
    if not table.outdated:
        return None
    return (
        f"{table.name} was altered again before its rows had been read, and the binlog does not name their columns. "
        "The rule resumes by itself. To prevent this: SET PERSIST binlog_row_metadata = FULL"
    )


def notice_of(
    point: TableChange, plan: Plan, end: End, tables: tuple[Table, Table], was_unfit: bool, unfit: str | None
) -> NoticeMessage | None:
    """What it means for a rule, given its table before and after. `unfit` is why that does not suit the rule."""
    name = tables[1].name
    notice = _notice_for_table(point, name, was_unfit, unfit)
    if name not in point.tables or not (replaced := replaced_columns(plan, end, *tables, point.columns_of(name))):
        return notice
    notice = notice or (
        NoticeMessage(int(NoticeKind.BROKEN), unfit) if unfit else NoticeMessage(int(NoticeKind.CHANGED))
    )
    return notice._replace(replaced="\0".join(replaced).encode())


def _notice_for_table(point: TableChange, table: TableName, was_unfit: bool, unfit: str | None) -> NoticeMessage | None:
    if table in point.halts:
        return NoticeMessage(int(NoticeKind.HALTED), f"{table} {point.halts[table]}"[:900])
    if was_unfit != bool(unfit):
        return NoticeMessage(int(NoticeKind.BROKEN), unfit) if unfit else NoticeMessage(int(NoticeKind.RESUMED))
    return NoticeMessage(int(NoticeKind.CHANGED)) if table in point.suspects and not unfit else None
