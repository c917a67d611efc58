"""Decides whether a ship takes a row whose parent it does not have, under the rule's policy in `references`."""

from collections.abc import Sequence

from hawser.core.rows.schema import ForeignKey
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.related.checks import is_scoped
from hawser.site.apply.broken_keys import exists
from hawser.site.mysql.connection import MySQL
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
