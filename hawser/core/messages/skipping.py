"""Lists the changes that are not sent, because they were merged, cancelled out or expired.

Each keeps its id and its key, so that the shore can still give it a result.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from hawser.core.base.errors import RowFaultError
from hawser.core.base.formats import LaterFormatError, RecordFormat
from hawser.core.messages import wire
from hawser.core.messages.columns import require
from hawser.core.rows.changes import Operation
from hawser.core.rows.values import Row

MAX_SKIPPED = 100_000
"""The limit for one batch."""
_CANCELLED = 0
_FORMAT = RecordFormat("A list of skipped changes", 1)
_Seqs = tuple[Annotated[int, Field(gt=-(2**62), lt=2**62)], ...]
_COLUMNS = TypeAdapter(tuple[_Seqs, _Seqs, tuple[Row, ...], tuple[_Seqs, ...], tuple[bytes, ...]])


@dataclass(frozen=True)
class MergedInto:
    """The changes were updates that were merged into an earlier change of the same row."""

    seq: int


@dataclass(frozen=True)
class CancelledOut:
    """The changes inserted a row and deleted it again."""


@dataclass(frozen=True)
class ExpiredBy:
    """The changes were ended by an approved expiry order."""

    order: int


SkipReason = MergedInto | CancelledOut | ExpiredBy


def pack_reason(reason: SkipReason) -> int:
    """Returns the one integer that a reason is sent and stored as: a seq, 0, or minus the id of an expiry order."""
    match reason:
        case MergedInto(seq):
            return seq
        case CancelledOut():
            return _CANCELLED
        case ExpiredBy(order):
            return -order


def unpack_reason(code: int) -> SkipReason:
    if code == _CANCELLED:
        return CancelledOut()
    return MergedInto(code) if code > 0 else ExpiredBy(-code)


class SkippedGroup(NamedTuple):
    """Changes of one key that were skipped for the same reason."""

    reason: SkipReason
    assignment: int
    key: Row
    seqs: list[int]
    operations: bytearray
    """The `Operation` of each of `seqs`."""


def pack(groups: Sequence[SkippedGroup]) -> bytes:
    """Packs the groups column by column, with the reasons and seqs as deltas.

    A group's first seq is relative to the first seq of the group before it.
    """
    reasons, assignments, keys, seqs, operations = zip(*groups, strict=True)
    starts = [0, *(group.seqs[0] for group in groups)]
    seq_deltas = [_deltas(start, own) for start, own in zip(starts, seqs, strict=False)]
    return _FORMAT.pack(_deltas(0, list(map(pack_reason, reasons))), assignments, keys, seq_deltas, operations)


def _deltas(start: int, numbers: Sequence[int]) -> list[int]:
    return [after - before for before, after in pairwise([start, *numbers])]


def unpack(packed: bytes, last_seq: int) -> list[SkippedGroup]:
    """Unpacks and validates a peer's list, or raises `RowFaultError`. No seq in it may be beyond `last_seq`."""
    groups, start = [], 0
    try:
        code_deltas, *columns = _COLUMNS.validate_python(_FORMAT.fields(wire.unpack(packed))[:5])
        for code, assignment, key, seq_deltas, operations in zip(accumulate(code_deltas), *columns, strict=True):
            seqs = list(accumulate(seq_deltas, initial=start))[1:]
            # A change can only have been merged into an earlier one.
            require(code > -(2**62) and max(0, code) < min(seqs) <= max(seqs) <= last_seq)
            require(len(operations) == len(seqs) and max(operations) <= Operation.DELETE)
            groups.append(SkippedGroup(unpack_reason(code), assignment, key, seqs, bytearray(operations)))
            start = seqs[0]
        require(0 < sum(len(group.seqs) for group in groups) <= MAX_SKIPPED)
    except LaterFormatError:
        raise RowFaultError("the list of skipped changes has the format of a later release") from None
    except (ValueError, TypeError, LookupError, wire.BadBatchError):
        raise RowFaultError("the list of skipped changes is damaged") from None
    return groups
