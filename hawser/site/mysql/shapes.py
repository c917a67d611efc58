"""Binds plans to the current shapes of their tables, and caches the result until a shape changes."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from hawser.core.base.errors import UnfitTableError
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.plan import Plan
from hawser.core.rules.renames import ColumnRenames
from hawser.core.rules.rules import End
from hawser.site.mysql.catalog import KeysAndTriggers, read_definition, read_keys_and_triggers, read_tables
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.source import SourceTable
from hawser.site.mysql.statements import TargetTable

# Every transaction checks a table's own definition. Its triggers and other tables' foreign keys can be this old.
_CACHE_SECONDS = 10

ReadRenames = Callable[[], Awaitable[ColumnRenames]]
_Bound = TypeVar("_Bound")


@dataclass
class CachedShape:
    """A cache entry: a table's shape, and the plans that have been bound to it."""

    definition: bytes
    """The table's SHOW CREATE TABLE, which shows whether the entry is still valid."""
    table: Table
    read_at: float
    bound: dict[int, TargetTable | SourceTable] = field(default_factory=dict)
    """The bound plans, by assignment id."""


@dataclass
class TableBinder:
    """Binds plans to tables within one transaction. `cache` outlives the transaction, and is shared with later ones."""

    mysql: MySQL
    end: End
    cache: dict[TableName, CachedShape]
    renames: ReadRenames
    _keys_and_triggers: KeysAndTriggers | None = None
    _bound: dict[int, TargetTable | SourceTable] = field(default_factory=dict)

    async def bind(self, plan: Plan) -> TargetTable | SourceTable:
        """Binds a plan as a target if its rule writes on this end, and otherwise as a source."""
        assignment = plan.assignment.id
        if assignment not in self._bound:
            shape = await self._shape(plan.rule.table_on(self.end))
            cached = shape.bound.get(assignment)
            if not cached or cached.parent_tables != await self._parent_tables(plan):
                role = TargetTable if plan.rule.written_on(self.end) else SourceTable
                shape.bound[assignment] = await self._bind(role, plan)
            self._bound[assignment] = shape.bound[assignment]
        return self._bound[assignment]

    async def source(self, plan: Plan) -> SourceTable:
        """Binds a plan as a source, even if its rule is two-way."""
        return await self._bind(SourceTable, plan)

    async def _bind(self, role: Callable[[Plan, Table, End, Sequence[Table]], _Bound], plan: Plan) -> _Bound:
        shape, parents = await self._shape(plan.rule.table_on(self.end)), await self._parent_tables(plan)
        try:
            return role(plan, shape.table, self.end, parents)
        except UnfitTableError:
            # Intake may have learnt of a rename since the shape was read.
            renames = await self.renames()
            shape.table = renames.applied_to(shape.table)
            return role(plan, shape.table, self.end, list(map(renames.applied_to, parents)))

    async def _parent_tables(self, plan: Plan) -> list[Table]:
        """Returns the tables of the plan's parent chain."""
        return [await self.table(link.table) for link in plan.assignment.parents.on(self.end).links]

    async def table(self, name: TableName) -> Table:
        return (await self._shape(name)).table

    async def _shape(self, name: TableName) -> CachedShape:
        # The read takes a metadata lock, so the shape cannot change until the commit.
        await self.mysql.rows(f"SELECT 1 FROM {name.sql} LIMIT 0")
        definition = await read_definition(self.mysql, name)
        shape = self.cache.get(name)
        if not shape or shape.definition != definition or time.monotonic() - shape.read_at > _CACHE_SECONDS:
            self._keys_and_triggers = self._keys_and_triggers or await read_keys_and_triggers(self.mysql)
            table = (await read_tables(self.mysql, [name], self._keys_and_triggers))[name]
            table = (await self.renames()).applied_to(table)
            shape = self.cache[name] = CachedShape(definition, table, time.monotonic())
        return shape
