"""Lets a target tell whether a delete would cascade into an edit that the delete's origin had not seen.

A change's own `seen` holds only for its own rule, since rules overtake each other on the link. So a delete also carries
`seen_below`: the `seen` of each rule whose rows it could cascade into. A plain delete has that as the first field of
its `details`, and a verdict in `VerdictMessage.seen_below`.

An insert or an update carries the `seen` of its parents' rules in the same field. The target can then tell whether its
origin knew that a parent's key has been reused: see `capture/freed_keys.py`.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgpack

from hawser.core.messages import control, wire
from hawser.core.rows.changes import Change, Operation
from hawser.core.rules.plan import Plan

_UNCHECKED = (b"", 1)
"""The `details` of a plain change that was made with foreign key checks off: an empty `seen_below`, and a flag."""


def may_cascade(plan: Plan, change: Change) -> bool:
    """Returns whether the change deletes a row of a table that foreign keys refer to, with their checks on."""
    deletes = change.operation == Operation.DELETE or (change.operation == Operation.VERDICT and not change.values)
    return deletes and bool(plan.assignment.target.referenced) and not is_unchecked(change)


def without_checks(change: Change) -> Change:
    """Marks a change as made with foreign_key_checks off. It then needs no parent, and cascades into nothing."""
    return change._replace(details=(*_UNCHECKED, *change.details[2:]))


def is_unchecked(change: Change) -> bool:
    """Returns whether `without_checks` has marked the change."""
    return change.details[:2] == _UNCHECKED and not control.is_control_message(change)


def rules_below(plan: Plan, others: Iterable[Plan]) -> list[str]:
    """Returns the other two-way rules whose tables a delete under that plan might reach, for its `seen_below`."""
    table = plan.assignment.target
    return [
        other.rule.name
        for other in others
        if other.rule.two_way and other.rule.name != plan.rule.name
        if table.referenced and other.rule.shore_table in table.related and other.assignment.target.parents
    ]


def rules_above(plan: Plan, others: Iterable[Plan]) -> list[str]:
    """Returns the other rules that have parents of the plan's rows, and whose ends remember the keys that they free."""
    parents = plan.assignment.target.parents
    return [
        other.rule.name
        for other in others
        if other.rule.name != plan.rule.name and other.rule.shore_table in parents and other.tracks_writes
    ]


def related_rules(plan: Plan, operation: int, others: Iterable[Plan]) -> list[str]:
    """Returns the rules whose `seen` a change with that operation carries. A verdict that needs any is a delete."""
    return rules_above(plan, others) if operation < Operation.DELETE else rules_below(plan, others)


def needs_related_seen(plan: Plan, change: Change) -> bool:
    """Returns whether the change may cascade, or may give its row a parent."""
    if change.operation < Operation.DELETE:
        return bool(plan.assignment.target.parents) and not is_unchecked(change)
    return may_cascade(plan, change)


def cascading_rules(plan: Plan, running: Sequence[Plan]) -> list[str]:
    """Returns the two-way rules that a delete under that plan reaches through rules with `allow_cascade`."""
    candidates = [other for other in running if other.rule.two_way and other.rule.allow_cascade]
    tables = {plan.rule.shore_table}
    names: list[str] = []
    while children := [
        other.rule
        for other in candidates
        if other.rule.name not in names and tables.intersection(other.assignment.target.parents)
    ]:
        names += [rule.name for rule in children]
        tables.update(rule.shore_table for rule in children)
    return names


def with_seen_below(change: Change, seen: Mapping[str, int]) -> Change:
    """Attaches `seen` to a change. It has, by rule, the target's last change that the origin had processed."""
    pairs = sorted((rule, seq) for rule, seq in seen.items() if seq)
    packed = msgpack.packb(pairs) if pairs else b""
    if change.operation == Operation.VERDICT:
        return change._replace(details=tuple(control.read(control.VerdictMessage, change)._replace(seen_below=packed)))
    return change._replace(details=(packed, *change.details[1:]) if packed else change.details)


def seen_below(plan: Plan, change: Change) -> dict[str, int]:
    """Returns a change's `seen` for each rule, its own included.

    A rule that is missing counts as not seen at all. Release 0.1.0 names no other rule, and a damaged list is ignored.
    """
    is_verdict = change.operation == Operation.VERDICT
    packed = control.read(control.VerdictMessage, change).seen_below if is_verdict else next(iter(change.details), None)
    seen: dict[str, int] = {}
    if packed and isinstance(packed, bytes):
        with suppress(ValueError, TypeError, OverflowError, wire.BadBatchError):
            seen = {str(rule): int(seq) for rule, seq in wire.unpack(packed)}
    return seen | {plan.rule.name: change.seen}
