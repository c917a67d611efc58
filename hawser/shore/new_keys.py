"""Makes the verdict that keeps both records of a key clash, for which it needs a key that no site has."""

from contextlib import nullcontext
from dataclasses import dataclass
from decimal import Decimal

from hawser.core.apply.renumbering import RENUMBERING_LEVEL
from hawser.core.base.errors import InvalidInputError
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.operator import keeping_both
from hawser.core.operator.arbitration import Decision
from hawser.core.rows.interleaving import STEP, next_multiple
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row, Value
from hawser.shore.shore_evidence import shore_renames
from hawser.site.mysql import key_counters
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.shapes import CachedShape, TableBinder
from hawser.site.mysql.statements import TargetTable
from hawser.site.mysql.text import identify
from hawser.store.conflicts import arbitration, conflict_queries
from hawser.store.db.database import Session
from hawser.store.rules import key_queries, rule_queries


@dataclass
class KeepBoth:
    """The `OperatorAction` that gives the ship's record a new key, and leaves the shore's where it is.

    Only that ship knows its record, while any ship may have the shore's, and may be adding children to it.
    """

    session: Session
    pool: MySQLPool
    shapes: dict[TableName, CachedShape]

    async def __call__(self, conflict: ConflictRecord, decision: Decision, person: str) -> None:
        arbitration.require_evidence(conflict)
        if why := keeping_both.why_not_both(conflict.plan, conflict.evidence):
            raise InvalidInputError(why)
        parts = keeping_both.typed_key(conflict.plan, decision)
        (node,) = await rule_queries.lock_nodes(self.session, conflict.node)
        if node.client_level < RENUMBERING_LEVEL:
            raise InvalidInputError(
                f"The client on {node.id} is too old to give a record a new key. Upgrade that ship, or take one side."
            )
        async with self.pool.connection() as mysql:
            new_key = await self._new_key(mysql, conflict, parts, decision.dry_run)
        conflict.decide_by_hand(keeping_both.ruling_for_both(conflict.evidence, new_key, decision.reason), person)

    async def _new_key(self, mysql: MySQL, conflict: ConflictRecord, parts: dict[int, Value], dry_run: bool) -> Row:
        plan, renames = conflict.plan, shore_renames(lambda: nullcontext(self.session))
        target = await TableBinder(mysql, "shore", self.shapes, renames).bind(plan)
        assert isinstance(target, TargetTable)
        parts = parts or await self._free_number(mysql, target, dry_run)
        key = tuple(parts.get(position, part) for position, part in enumerate(conflict.key))
        identities = list((await identify(mysql, plan, [key])).values())
        in_conflict = await conflict_queries.keys_in_conflict(self.session, conflict.node, identities)
        if in_conflict or await target.locate(mysql, target.where([key])):
            raise InvalidInputError("Another row has the new key. Choose another.")
        return key

    async def _free_number(self, mysql: MySQL, target: TargetTable, dry_run: bool) -> dict[int, Value]:
        """Takes a multiple of the step above the shore's keys. No site with interleaved keys ever generates one."""
        position = keeping_both.numbered_position(target.plan, target.table)
        column, table = target.plan.columns[position], target.table.name
        highest = await key_counters.highest_key(mysql, table, target.table[column.name].name)
        taken = await key_queries.take_new_key(self.session, str(table), Decimal(next_multiple(highest)), STEP, dry_run)
        if taken > column.integer_range[1]:
            raise keeping_both.ask_for_key(target.plan, position, f"{column} has no room for Hawser's next key")
        return {position: int(taken)}
