"""Describes what has happened to the source tables at one point of the binlog, and what it means for their rules."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from hawser.core.base.errors import HawserError
from hawser.core.messages.control import NoticeKind, NoticeMessage
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.checks import unfit_on_ship
from hawser.core.rules.mapping import shore_mapper
from hawser.core.rules.plan import Plan
from hawser.core.rules.renames import ColumnChanges, replaced_columns
from hawser.core.rules.rules import End
from hawser.site.mysql.ddl import Ddl


@dataclass(frozen=True)
class TableChange:
    """The effect on the source tables of DDL, of an uncaptured write, or of a new read of the catalog."""

    tables: Mapping[TableName, Table] = field(default_factory=dict)
    """The tables that have a new shape."""
    halts: Mapping[TableName, str] = field(default_factory=dict)
    """The tables that have had an uncaptured write, each with the words that say how. Their rules halt."""
    suspects: Collection[TableName] = ()
    """The tables that may have had an uncaptured write."""
    ddl: Ddl = field(default_factory=Ddl)

    @property
    def disturbs_reads(self) -> bool:
        """Returns whether the chunks that are being read across this point must be read again."""
        return bool(self.tables or self.halts or self.ddl.words)

    def columns_of(self, table: TableName) -> ColumnChanges:
        return self.ddl.columns if self.ddl.altered == table else ColumnChanges()


def after_ddl(table: Table, ddl: Ddl) -> Table:
    """Returns the table with its columns renamed, and its columns and unique keys dropped.

    A table map or the catalog later shows other changes. A dropped unique key cannot wait for the catalog, because the
    very next row may repeat a key that a rule relies on.
    """
    changes = ddl.columns

    def renamed(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(changes.renamed.get(name.lower(), name) for name in names)

    unique = dict(zip(table.unique_names, table.unique_keys, strict=False))
    unique = {name: renamed(index) for name, index in unique.items() if name.lower() not in ddl.dropped_indexes}
    kept = (column for column in table.columns if column.name.lower() not in changes.dropped)
    columns = (replace(column, name=changes.renamed.get(column.name.lower(), column.name)) for column in kept)
    return replace(
        table,
        columns=tuple(columns),
        key=renamed(table.key),
        unique_keys=tuple(unique.values()),
        unique_names=tuple(unique),
    )


def why_unfit(plan: Plan, table: Table, end: End) -> str | None:
    """Returns why a rule version cannot read its source table for now, or None if it can."""
    if table.outdated:
        return (
            f"{table.name} was altered again before its rows had been read, and the binlog does not name their "
            "columns. The rule resumes by itself. To prevent this: SET PERSIST binlog_row_metadata = FULL"
        )
    if end == "ship":
        return unfit_on_ship(plan.assignment, table)
    try:
        shore_mapper(plan, table)
    except HawserError as error:
        return str(error)[:900]
    return None


def notice_for_rule(
    change: TableChange, plan: Plan, end: End, tables: tuple[Table, Table], was_unfit: bool, unfit: str | None
) -> NoticeMessage | None:
    """Returns the notice that a table change causes for one rule, if any.

    `tables` has the rule's table before and after the change. `unfit` says why the table no longer suits the rule.
    """
    before, after = tables
    notice = _notice_for_table(change, after.name, was_unfit, unfit)
    if after.name not in change.tables:
        return notice
    if not (replaced := replaced_columns(plan, end, before, after, change.columns_of(after.name))):
        return notice
    if not notice:
        notice = NoticeMessage(int(NoticeKind.BROKEN), unfit) if unfit else NoticeMessage(int(NoticeKind.CHANGED))
    return notice._replace(replaced="\0".join(replaced).encode())


def _notice_for_table(
    change: TableChange, table: TableName, was_unfit: bool, unfit: str | None
) -> NoticeMessage | None:
    if table in change.halts:
        return NoticeMessage(int(NoticeKind.HALTED), f"{table} {change.halts[table]}"[:900])
    if was_unfit != bool(unfit):
        return NoticeMessage(int(NoticeKind.BROKEN), unfit) if unfit else NoticeMessage(int(NoticeKind.RESUMED))
    return NoticeMessage(int(NoticeKind.CHANGED)) if table in change.suspects and not unfit else None
