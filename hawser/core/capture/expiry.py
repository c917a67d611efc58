"""Finds and counts the changes of a backlog that an expiry order covers.

The source counts them first, and the shore puts that count on record. Only then does `batching` leave them out.
"""

from collections.abc import Callable, Sequence

from hawser.core.link.node_config import ExpiryOrder
from hawser.core.link.protocol import ExpiryCount
from hawser.core.messages import control
from hawser.core.rows.changes import Change, Operation
from hawser.core.rules.plan import Plan


def expires(order: ExpiryOrder, plan: Plan, change: Change) -> bool:
    """Returns whether the change is from before the order's cutoff. A change that does not show its age is kept."""
    is_kept_delete = order.keeps_deletes and change.operation == Operation.DELETE
    if control.is_control_message(change) or change.fault or is_kept_delete:
        return False
    rule, time = plan.rule, change.business_time
    if not rule.time_column or rule.listed(rule.time_column) != rule.listed(order.column):
        # The change was made before the rule had this business time, so only its own values can show its age.
        values = dict([*enumerate(change.key), *zip(change.columns, change.values, strict=True)])
        at = plan.position(order.column)
        time = None if at is None or values.get(at) is None else str(values[at])
    # MySQL's zero date shows no age either.
    return time is not None and "0001" < time < order.cutoff


def add_to_count(
    count: ExpiryCount, order: ExpiryOrder, plan: Plan, changes: Sequence[Change], measure: Callable[[Change], int]
) -> None:
    """Examines one part of a page, and counts its changes that expire. `measure` sizes them as their backlog does."""
    sizes = [measure(change) for change in changes if expires(order, plan, change)]
    count.through = max(count.through, changes[-1].seq)
    count.changes += len(sizes)
    count.size_bytes += sum(sizes)
