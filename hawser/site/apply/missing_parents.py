"""Decides whether a ship takes a row whose parent it does not have, under the rule's policy in `references`."""

from collections.abc import Sequence
from contextlib import suppress

from hawser.core.base.errors import UnfitTableError
from hawser.core.rows.schema import ForeignKey
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.related.checks import is_scoped
from hawser.site.apply.broken_keys import exists
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.sql import any_of
from hawser.site.mysql.statements import TargetTable


def may_lack_parent(target: TargetTable, key: ForeignKey, running: Sequence[Plan]) -> bool:
    """Returns whether a row may arrive with the id alone: the shore sends this ship only some rows of the parent."""
    rule = target.plan.rule
    if target.end != "ship" or rule.follows_key(key.columns, "ship"):
        return False
    is_partial = any(plan.rule.ship_table == key.parent and is_scoped(plan.rule) for plan in running)
    return is_partial and rule.reference_policy(key.columns, "ship") != "refuse"


async def keys_without_parent(mysql: MySQL, target: TargetTable, current: Row | None, result: Row) -> list[ForeignKey]:
    """Returns the foreign keys by which a write would newly refer to a row that this end does not have."""
    return [
        key
        for key in target.table.foreign_keys
        if target.changes_parent(key, current, result) and (literals := target.literals_of(key.columns, [result]))
        if await exists(mysql, key.parent.sql, any_of(key.referenced, literals), " FOR SHARE") is False
    ]


def may_lack_parents(target: TargetTable, missing: Sequence[ForeignKey], running: Sequence[Plan]) -> bool:
    """Returns whether a row may be without each parent that it lacks, so that it can be written unchecked."""
    return bool(missing) and all(may_lack_parent(target, key, running) for key in missing)


async def outside_parents(
    shapes: TableBinder, target: TargetTable, key: Row, running: Sequence[Plan]
) -> list[tuple[int, Row]]:
    """Returns the assignment and the key of each parent that a row lacks, and whose delete would change the row.

    The ship would not get that delete, so the shore must watch for it.
    """
    cascading = [it for it in target.table.foreign_keys if it.cascades and may_lack_parent(target, it, running)]
    if not cascading or not (rows := await target.lock(shapes.mysql, [key])):
        return []
    parents = []
    lacking = await keys_without_parent(shapes.mysql, target, None, rows[0])
    for missing in (it for it in cascading if it in lacking):
        for plan in (plan for plan in running if plan.rule.ship_table == missing.parent):
            with suppress(UnfitTableError):
                parent = await shapes.bind(plan)
                if isinstance(parent, TargetTable) and (referred := parent.referred_key(missing, target, rows[0])):
                    parents.append((plan.assignment.id, referred))
    return parents
