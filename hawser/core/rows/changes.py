"""The standard change, and what can become of it."""

from enum import IntEnum, StrEnum
from hashlib import blake2b
from typing import NamedTuple

from hawser.core.rows.values import Row

# A source transaction up to this size is applied whole. A larger one is applied in parts of this size.
WHOLE_TRANSACTION_CHANGES = 10_000
WHOLE_TRANSACTION_BYTES = 8 << 20
MAX_CHANGE_BYTES = 16 << 20
SHORE = "shore"
"""The origin of the shore's changes."""
SHORE_EPOCH = 1

KEPT = "its rule is blocked on the source"
"""In place of a fault, for a change of which only the key could be read. The row follows once the rule resumes."""
SUPERSEDED = "its version of the rule no longer suits the target's table"
"""In place of a reason for a rejection. The row follows under the later version that does."""
BEFORE_PARENT = "it was applied before its parent, which a load or a catch-up was still to bring"
"""As the reason of a change that took effect. The source may since have deleted that parent, and the row with it."""
OUTSIDE = "its row is outside the dataset window"
"""In place of a fault, for a write that is only counted."""
ENTERING = b"\xff" * 8
"""In place of a baseline, for a row that enters a dataset window. As in a load, it replaces what the target has."""
LAPSED = b"\xfe" * 8
"""In place of a baseline, for an update of a row whose earlier changes expired. The target fetches the row."""


class Operation(IntEnum):
    INSERT = 0
    UPDATE = 1
    DELETE = 2
    # The rest are letters: see letters.py.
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
    """What a target did with a change. The shore makes a result of it."""

    APPLIED = 0
    ALREADY = 1
    REJECTED = 2
    CLASH = 3
    UNLINKED = 4
    """It failed on a foreign key, or its parent is not the row that its origin meant."""
    FETCHING = 5
    """It takes effect through the whole row, which has been asked for."""
    EXPIRED = 6
    """A verdict met a later write."""
    DUPLICATE = 7
    """On a two-way rule, another row has one of its unique keys."""


POSTPONING = (ApplyStatus.UNLINKED, ApplyStatus.DUPLICATE)
"""The change's own row is as expected, and another row stands in its way."""
SET_ASIDE = (ApplyStatus.CLASH, *POSTPONING)


class Position(NamedTuple):
    """A place in the source's binlog."""

    file: int
    offset: int
    row: int

    def __str__(self) -> str:
        return f"{self.file:06}:{self.offset}:{self.row}"


class Change(NamedTuple):
    """One row's change in its plan's terms. Its batch gives the origin, and its assignment the rule and table."""

    seq: int
    """Counts the origin's changes in commit order, from 1 in each epoch."""
    assignment: int
    operation: int
    key: Row
    """Of the row that was inserted, or of the row as it was before."""
    columns: tuple[int, ...]
    """The positions in the plan's row that `values` fill."""
    values: Row
    baseline: bytes | None
    """A digest of the row before. None for an insert."""
    position: tuple[int, ...]
    committed_ms: int
    business_time: str | None
    fault: str | None
    """Why the source could not make a change of this row. The target answers REJECTED."""
    seen: int = 0
    """On a two-way rule, the target's last change under it that the origin had processed when it made this one."""
    about: Row = ()
    """A letter's own fields. For a plain change, see `hawser.core.cascades`."""


class Overtaken(NamedTuple):
    """A related rule whose earlier changes may arrive after a batch."""

    assignment: int
    last_seq: int
    last_freeing_seq: int
    """Of those that free a key, or 0."""


class Batch(NamedTuple):
    """Changes of one origin in commit order, which end with a transaction."""

    epoch: int
    changes: list[Change]
    after: tuple[tuple[int, int], ...] = ()
    """Assignments, each with the seq that its rule must have reached at the receiver first."""
    overtaken: tuple[Overtaken, ...] = ()
    size_bytes: int = 0
    """With its values written out. Known once it has been decoded."""


def change_id(node: str, epoch: int, seq: int) -> str:
    return f"{node}/{epoch}/{seq}"


def trace_id(change: str) -> str:
    return blake2b(change.encode(), digest_size=16).hexdigest()
