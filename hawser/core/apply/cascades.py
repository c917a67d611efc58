"""A delete can cascade into the rows of other rules, so it says how much of each of those its origin had seen.

A change's own `seen` holds only for its rule, since rules overtake each other on the link.
"""

from collections.abc import Iterable, Mapping, Sequence

import msgpack

from hawser.core.messages import control, wire
from hawser.core.rows.changes import Change, Operation
from hawser.core.rules.plan import Plan

_UNCHECKED = (b"", 1)
"""In place of what its origin had seen below it."""


def may_cascade(plan: Plan, change: Change) -> bool:
    deletes = change.operation == Operation.DELETE or (change.operation == Operation.VERDICT and not change.values)
    return deletes and bool(plan.assignment.target.referenced) and not is_unchecked(change)


def without_checks(change: Change) -> Change:
    """Its origin made it with foreign_key_checks off, so it needs no parent and cascades into nothing."""
    return change._replace(about=_UNCHECKED)


def is_unchecked(change: Change) -> bool:
    return change.about[:2] == _UNCHECKED and not control.is_control_message(change)


def rules_below(plan: Plan, others: Iterable[Plan]) -> list[str]:
    """Names the two-way rules whose tables a delete under that plan could reach."""
    table = plan.assignment.target
    return [
        other.rule.name
        for other in others
        if other.rule.two_way and other.rule.name != plan.rule.name
        if table.referenced and other.rule.shore_table in table.related and other.assignment.target.parents
    ]


def cascading_rules(plan: Plan, running: Sequence[Plan]) -> list[str]:
    """Names the two-way rules that a delete under that plan reaches through tables that have consented to cascades."""
    tables, names = {plan.rule.shore_table}, list[str]()
    below = [each for each in running if each.rule.two_way and each.rule.allow_cascade]
    while found := [
        it for it in below if it.rule.name not in names and tables.intersection(it.assignment.target.parents)
    ]:
        names += [each.rule.name for each in found]
        tables.update(each.rule.shore_table for each in found)
    return names


def with_seen_below(change: Change, seen: Mapping[str, int]) -> Change:
    """`seen` has, by rule, the target's last change that the origin had processed."""
    packed = msgpack.packb(pairs) if (pairs := sorted(pair for pair in seen.items() if pair[1])) else b""
    if change.operation == Operation.VERDICT:
        return change._replace(about=tuple(control.read(control.VerdictMessage, change)._replace(seen_below=packed)))
    return change._replace(about=(packed,) if packed else ())


def seen_below(plan: Plan, change: Change) -> dict[str, int]:
    """A rule that the change does not name, as none from release 0.1.0 does, counts as not seen at all."""
    is_verdict = change.operation == Operation.VERDICT
    packed = control.read(control.VerdictMessage, change).seen_below if is_verdict else next(iter(change.about), None)
    try:
        seen = (
            {str(rule): int(seq) for rule, seq in wire.unpack(packed)} if packed and isinstance(packed, bytes) else {}
        )
    except (ValueError, TypeError, OverflowError, wire.BadBatchError):
        seen = {}
    return seen | {plan.rule.name: change.seen}
