"""Notices when a trigger on the target changes a value that the applier has written."""

from collections.abc import Sequence

from hawser.core.apply.triggers import altered_reason, suspicion
from hawser.core.rows.schema import Trigger
from hawser.core.rows.values import Row
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.statements import TargetTable

_KEYS_PER_READ = 1000


def _settable(target: TargetTable, trigger: Trigger) -> set[int]:
    """Returns the positions whose values a trigger may replace. A procedure can set any column that it is passed."""
    if trigger.table != target.table.name:
        return set()
    own = (column.name for column in target.table.columns if not column.generated)
    names = own if trigger.calls or not trigger.is_known else trigger.sets
    return {position for name in names for position in target.positions((name,))}


async def find_alteration(mysql: MySQL, target: TargetTable, written: Sequence[Row]) -> str | None:
    """Reads back rows that were just written, and names the trigger if one has changed any of them.

    It makes no query unless a trigger may set a listed column. Of several rows with one key, the last counts.
    """
    settable = {trigger: places for trigger in target.table.trigger_effects if (places := _settable(target, trigger))}
    if not (settable and written):
        return None
    plan, width = target.plan, target.plan.key_width
    expected = {row[:width]: row for row in written}
    keys, differing = list(expected), set[int]()
    for start in range(0, len(keys), _KEYS_PER_READ):
        stored = {row[:width]: row for row in await target.lock(mysql, keys[start : start + _KEYS_PER_READ])}
        for key in keys[start : start + _KEYS_PER_READ]:
            differing.update(plan.differing(expected[key], stored[key]) if key in stored else range(width))
    if not (culprits := [trigger for trigger, places in settable.items() if places & differing]):
        return None
    altered = sorted(differing.intersection(set[int]().union(*settable.values())))
    names = (plan.column_rules[position].name_on(target.end) or "" for position in altered)
    # A trigger that tests @hawser_applying is named only if no other can have done it.
    likely = [trigger for trigger in culprits if not trigger.is_guarded] or culprits
    return altered_reason(likely, target.table.name, target.end, names)


def suspect_triggers(target: TargetTable) -> str:
    """Returns a sentence on the triggers that may have changed a row unseen by the peer, or "" if there are none."""
    table = target.table

    def is_suspect(trigger: Trigger) -> bool:
        sets_listed = trigger.table == table.name and any(target.positions((name,)) for name in trigger.overwrites)
        return not trigger.is_guarded and (sets_listed or trigger.writes_to(table.name))

    return suspicion(filter(is_suspect, table.trigger_effects), target.end)
