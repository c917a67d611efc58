"""The messages by which both records of a key clash are kept.

The verdict names a new key. The ship moves its record there, with every row that refers to it, and then takes the
shore's record under the old key. Its intake sends those writes as the ship's own, and marks them as *renumbered*. A row
whose key changes becomes a delete and an insert, since the shore never had it. The shore never applies such a delete:
whatever it has under that key is its own record.
"""

import msgpack

from hawser.core.messages import control
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.values import Row

RENUMBERING_LEVEL = 5
"""The client level that a ship needs for such a verdict."""
RENUMBERING_ORIGIN = "(renumbering)"
"""The origin of the ledger row that the ship's applier writes before those writes. No node can have this name."""
SHARED_CHILD = "The ship's row has followed its parent to a new key, and the shore has this row under the old one."

_RENUMBERED = (0, 1)
"""What follows `seen_below` in the `details` of such a write: foreign keys are checked, and a flag. See `cascades`."""


def as_renumbered(change: Change) -> Change:
    return change._replace(details=(next(iter(change.details), b""), *_RENUMBERED))


def is_renumbered(change: Change) -> bool:
    return change.details[1:3] == _RENUMBERED and not control.is_control_message(change)


def vacates_key(change: Change) -> bool:
    """Returns whether the change says that the ship's record has left this key for a new one."""
    return change.operation == Operation.DELETE and is_renumbered(change)


def new_key_of(change: Change) -> Row | None:
    """Returns the key that a verdict gives the ship's record, or None if the change is no such verdict."""
    packed = change.operation == Operation.VERDICT and control.read(control.VerdictMessage, change).new_key
    return tuple(msgpack.unpackb(packed)) if packed else None
