"""Keeps plans bound to their tables, for as long as those keep their shape."""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from hawser.core.base.errors import UnfitTableError
from hawser.core.rows.schema import Table, TableName
from hawser.core.rules.plan import Plan
from hawser.core.rules.renames import Renames
from hawser.core.rules.rules import End
from hawser.site.mysql.catalog import Links, definition, read_links, read_tables
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.source import Source
from hawser.site.mysql.statements import Target

# A table's own definition is checked in every transaction. Other tables' foreign keys and its triggers are not.
_SHAPE_SECONDS = 10

ReadRenames = Callable[[], Awaitable[Renames]]
_Bound = TypeVar("_Bound")


@dataclass
class Shape:
    definition: bytes
    table: Table
    read_at: float
    bound: dict[int, Target | Source] = field(default_factory=dict)


@dataclass
class Shapes:
    """For one transaction, over what earlier ones have read."""

    mysql: MySQL
    end: End
    known: dict[TableName, Shape]
    renames: ReadRenames
    _links: Links | None = None
    _bound: dict[int, Target | Source] = field(default_factory=dict)

    async def bind(self, plan: Plan) -> Target | Source:
        identifier = plan.assignment.id
        if identifier not in self._bound:
            shape = await self._shape(plan.rule.table_on(self.end))
            if identifier not in shape.bound:
                shape.bound[identifier] = await self._bind(Target if plan.rule.written_on(self.end) else Source, plan)
            self._bound[identifier] = shape.bound[identifier]
        return self._bound[identifier]

    async def source(self, plan: Plan) -> Source:
        """Also of a two-way rule."""
        return await self._bind(Source, plan)

    async def _bind(self, role: Callable[[Plan, Table, End], _Bound], plan: Plan) -> _Bound:
        shape = await self._shape(plan.rule.table_on(self.end))
        try:
            return role(plan, shape.table, self.end)
        except UnfitTableError:
            # Intake may have learnt of a rename since the shape was read.
            shape.table = (await self.renames()).applied_to(shape.table)
            return role(plan, shape.table, self.end)

    async def table(self, name: TableName) -> Table:
        return (await self._shape(name)).table

    async def _shape(self, name: TableName) -> Shape:
        # The read takes a metadata lock, so the shape holds until the commit.
        await self.mysql.rows(f"SELECT 1 FROM {name.sql} LIMIT 0")
        current = await definition(self.mysql, name)
        shape = self.known.get(name)
        if not shape or shape.definition != current or time.monotonic() - shape.read_at > _SHAPE_SECONDS:
            self._links = self._links or await read_links(self.mysql)
            table = (await read_tables(self.mysql, [name], self._links))[name]
            shape = self.known[name] = Shape(current, (await self.renames()).applied_to(table), time.monotonic())
        return shape
