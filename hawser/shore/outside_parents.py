"""Watches the rows outside a ship's scope to which rows on that ship refer, by a foreign key that cascades.

MySQL does not log what `ON DELETE CASCADE` or `SET NULL` does, and a ship does not get the delete of another ship's
row. So a ship reports each such parent, when it retains it or takes a child with the id alone. Once the parent's key is
gone from the shore's table, the rules below it heal on that ship. The table is polled, because the parent may already
be gone when the report arrives, or may itself go in a cascade.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

from hawser.core.base.errors import RowFaultError, UnfitTableError
from hawser.core.rows.schema import TableName
from hawser.core.rules.plan import Plan
from hawser.shore.shore_evidence import shore_renames
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.shapes import CachedShape, TableBinder
from hawser.site.mysql.text import identify
from hawser.store.db.database import Database
from hawser.store.db.plans import PlanCache
from hawser.store.operator import operator_queries
from hawser.store.repairs import healing, repair_queries
from hawser.store.repairs.repair_queries import OutsideParent
from hawser.store.rules import rule_queries
from hawser.store.snapshots.chunk_requests import unpack_row

CHECK_SECONDS = 5
_ROWS_PER_CHECK = 1000


class _GoneParent(NamedTuple):
    parent: OutsideParent
    changed_tables: tuple[TableName, ...]


class OutsideParentWatcher:
    """Checks one page of the reported parents at a time, and starts again after the last."""

    def __init__(self, database: Database, pool: MySQLPool) -> None:
        self._database, self._pool, self._plans = database, pool, PlanCache()
        self._shapes: dict[TableName, CachedShape] = {}
        self._after_id = 0

    async def check(self) -> None:
        """Checks the next page, unless another worker has just checked one."""
        async with self._database.session() as session:
            if not await operator_queries.claim_period(
                session, "outside parents", timedelta(seconds=CHECK_SECONDS - 1)
            ):
                return
            page = await repair_queries.outside_parents(session, self._after_id, _ROWS_PER_CHECK)
            plans = await self._plans.get(session, {row.assignment for row in page if row.assignment})
        self._after_id = page[-1].id if len(page) == _ROWS_PER_CHECK else 0
        gone_by_node: defaultdict[str, list[_GoneParent]] = defaultdict(list)
        for row in page:
            if not row.assignment:
                gone_by_node[row.node].append(_GoneParent(row, ()))
        for plan, parents in _by_plan(page, plans).items():
            # A rule that does not fit its table is blocked, and says so. Its rows wait for a later turn.
            with suppress(UnfitTableError, RowFaultError):
                for gone in await self._find_gone(plan, parents):
                    gone_by_node[gone.parent.node].append(gone)
        for node, parents_of_node in gone_by_node.items():
            await self._heal(node, parents_of_node)

    async def _find_gone(self, plan: Plan, parents: Sequence[OutsideParent]) -> list[_GoneParent]:
        """Returns the parents that need no more watching: those that the table lacks, or all if nothing cascades.

        A key from before a change of the rule's `key` counts as gone.
        """
        async with self._pool.connection() as mysql:
            table = await TableBinder(mysql, "shore", self._shapes, shore_renames(self._database.session)).bind(plan)
            stored = dict.fromkeys(unpack_row(parent.key) for parent in parents)
            keys = [key for key in stored if table.detector.accepts_key(range(plan.key_width), key)]
            found = await table.locate(mysql, table.where(keys)) if keys and table.table.cascades_to else {}
            present = set((await identify(mysql, plan, found)).values())
        return [_GoneParent(parent, table.table.cascades_to) for parent in parents if parent.identity not in present]

    async def _heal(self, node: str, gone: Sequence[_GoneParent]) -> None:
        tables = {table for _, changed_tables in gone for table in changed_tables}
        async with self._database.transaction() as session:
            await rule_queries.lock_nodes(session, node)
            await repair_queries.forget_outside_parents(session, [parent.id for parent, _ in gone])
            running = (plan.rule for plan in await self._plans.running(session, node))
            if rules := {rule.name for rule in running if rule.table_on("shore") in tables}:
                await healing.after_cascade(session, node, rules)


def _by_plan(page: Sequence[OutsideParent], plans: Mapping[int, Plan]) -> dict[Plan, list[OutsideParent]]:
    """Groups the parents that one query can look up. The ships that run one version share any of its plans."""
    shared: dict[object, Plan] = {}
    groups: defaultdict[Plan, list[OutsideParent]] = defaultdict(list)
    for parent in page:
        if parent.assignment:
            plan = plans[parent.assignment]
            kind = (plan.rule.name, plan.assignment.version, tuple(plan.constants.items()))
            groups[shared.setdefault(kind, plan)].append(parent)
    return groups
