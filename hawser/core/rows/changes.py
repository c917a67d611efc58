"""The standard change: the one form in which a row's write travels between a ship and the shore.

Control messages travel in the same form. This module also has the batch that carries changes, and their outcomes.
"""

from enum import IntEnum, StrEnum
from hashlib import blake2b
from typing import NamedTuple

from hawser.core.rows.values import Row

# A source transaction up to this size is applied whole. A larger one is applied in parts of this size.
WHOLE_TRANSACTION_CHANGES = 10_000
WHOLE_TRANSACTION_BYTES = 8 << 20
MAX_CHANGE_BYTES = 16 << 20
SHORE = "shore"
"""The name that stands for the shore as the origin of a change."""
SHORE_EPOCH = 1

# Special values of a change's `fault`.
KEY_ONLY = "its rule is blocked on the source"
"""Only the key of the row could be read. The row is sent once the rule resumes."""
OUTSIDE_WINDOW = "its row is outside the dataset window"
"""The write is only counted, and is not sent."""

# Special values of the reason that a target records with an apply status.
SUPERSEDED = "its version of the rule no longer suits the target's table"
"""The change is rejected, and its row is sent again under the later version that suits the table."""
BEFORE_PARENT = "it was applied before its parent, which a load or a catch-up was still to bring"
"""The change took effect. But the source may since have deleted that parent, and this row with it."""

# Special values of a change's `baseline`.
ENTERS_WINDOW = b"\xff" * 8
"""The row enters a dataset window. As in a load, it replaces whatever the target has."""
AFTER_EXPIRY = b"\xfe" * 8
"""The change updates a row whose earlier changes expired, so the target fetches the whole row."""


class Operation(IntEnum):
    """What a change does. The first three write a row. The others are control messages: see `messages/control.py`."""

    INSERT = 0
    UPDATE = 1
    DELETE = 2
    WHOLE = 3
    VERDICT = 4
    FETCH = 5
    ANSWER = 6
    PROGRESS = 7
    NOTICE = 8
    CHUNK = 9
    COMPARISON = 10
    SKIPPED = 11


class Result(StrEnum):
    """The final outcome of a change or a command, as operators see it. docs/operating.md explains each value."""

    APPLIED = "APPLIED"
    CONFLICT_RECORDED = "CONFLICT_RECORDED"
    REJECTED = "REJECTED"
    EXPIRED_APPROVED = "EXPIRED_APPROVED"
    FORWARDED = "FORWARDED"
    COMMAND_APPLIED = "COMMAND_APPLIED"
    COMMAND_ALREADY_APPLIED = "COMMAND_ALREADY_APPLIED"
    COMMAND_CONFLICT_REPORTED = "COMMAND_CONFLICT_REPORTED"
    COMMAND_REJECTED = "COMMAND_REJECTED"


class ApplyStatus(IntEnum):
    """What a target did with one change. The shore makes the change's `Result` from it."""

    APPLIED = 0
    ALREADY = 1
    """The target's row already had the change, so nothing was written."""
    REJECTED = 2
    CLASH = 3
    """The change conflicts with a write on the target."""
    UNLINKED = 4
    """The change failed on a foreign key, or its parent on the target is not the row that its origin meant."""
    FETCHING = 5
    """The target has requested the whole row, and the change takes effect when that arrives."""
    EXPIRED = 6
    """The change is a verdict, and the row has been written since its evidence was taken."""
    DUPLICATE = 7
    """On a two-way rule, another row already has one of this row's unique keys."""


POSTPONING = (ApplyStatus.UNLINKED, ApplyStatus.DUPLICATE)
"""The statuses that mean that the change's own row is as expected, but another row prevents the write."""
SET_ASIDE = (ApplyStatus.CLASH, *POSTPONING)
"""The statuses of a change that is neither applied nor rejected, but goes to conflict handling."""


class Position(NamedTuple):
    """A place in the source's binlog."""

    file: int
    offset: int
    row: int

    def __str__(self) -> str:
        return f"{self.file:06}:{self.offset}:{self.row}"


class Change(NamedTuple):
    """One write to one row, in the columns of its plan, or one control message.

    Its batch says which node it comes from. Its assignment says which rule and table it belongs to.
    """

    seq: int
    """The change's number among its origin's changes, in commit order. It starts at 1 in each epoch."""
    assignment: int
    operation: int
    key: Row
    """The key of the inserted row, or the key that the row had before an update or a delete."""
    columns: tuple[int, ...]
    """For each of `values`, its position in the plan's row."""
    values: Row
    baseline: bytes | None
    """A digest of the row before the write. None for an insert."""
    position: tuple[int, ...]
    """The write's place in the source's binlog, with the fields of `Position`."""
    committed_ms: int
    business_time: str | None
    fault: str | None
    """Why the source could not make a change of this row. The target answers REJECTED."""
    seen: int = 0
    """On a two-way rule: the seq of the target's last change under the rule that the origin had processed by then."""
    details: Row = ()
    """The fields of a control message. For a row's write, see `apply/cascades.py`."""


class OvertakenChanges(NamedTuple):
    """The earlier changes of one rule that is related to a batch's rules. They may arrive after that batch."""

    assignment: int
    last_seq: int
    """The seq of the last of those earlier changes."""
    last_freeing_seq: int
    """The seq of the last of them that frees a key (see `Plan.frees_key`), or 0 if none does."""


class Batch(NamedTuple):
    """Changes of one origin, in commit order. A batch ends where a source transaction ends."""

    epoch: int
    changes: list[Change]
    after: tuple[tuple[int, int], ...] = ()
    """Pairs of an assignment id and a seq. The receiver must first have that assignment's rule up to that seq."""
    overtaken: tuple[OvertakenChanges, ...] = ()
    size_bytes: int = 0
    """The batch's size with all its values written out. It is set only on a batch that has been decoded."""


def change_id(node: str, epoch: int, seq: int) -> str:
    return f"{node}/{epoch}/{seq}"


def trace_id(change: str) -> str:
    """Returns the trace id that belongs to a change's id."""
    return blake2b(change.encode(), digest_size=16).hexdigest()
