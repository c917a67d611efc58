"""Notices that a site has deleted a parent row, and has then given its key to another record.

Meanwhile the peer may have added a child to the first record. So each end remembers the keys that it has *freed*,
as long as it remembers its other writes. The next row under such a key *reuses* it, unless that is the same record:

- it has the values of the deleted row;
- one statement has written both, as REPLACE does; or
- the row has only left a filter, and has entered it again.

Each end's storage applies that test, and `RelationGuard.has_reused_parent` reads the result.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan

REUSED_PARENT = "It refers to a key that the other end has meanwhile deleted, and has used for another record."
"""The reason with which a child is set aside. Only a person may attach it to that record."""


class KeyWrite(NamedTuple):
    """A change that frees or takes a key of a table that foreign keys refer to."""

    identity: bytes
    seq: int
    frees: bool
    digest: bytes | None
    """Of the row that had the key, or that gets it. None if it is not known."""
    moved: bool
    """Whether the row has only left or entered a filter."""
    statement: str | None
    """The place of the source's statement in the binlog, if it is known."""


def key_writes(
    plan: Plan, change: Change, identities: Mapping[Row, bytes], is_update: bool, statement: str | None
) -> Iterator[KeyWrite]:
    """Yields the key that a change frees, and the key that it takes. `is_update` describes the source's own write."""
    if change.fault or not plan.assignment.target.referenced:
        return
    keys = plan.keys(change)
    old, new = identities.get(keys[0]), identities.get(keys[-1])
    if change.operation == Operation.UPDATE:
        if old == new:
            return
        # One UPDATE can pass a key from one record to another.
        is_update, statement = False, None
    if old and change.operation != Operation.INSERT:
        yield KeyWrite(old, change.seq, True, change.baseline, is_update, statement)
    if new and change.operation != Operation.DELETE:
        digest = plan.baseline(plan.result(change)) if plan.is_whole(change) else None
        yield KeyWrite(new, change.seq, False, digest, is_update, statement)
