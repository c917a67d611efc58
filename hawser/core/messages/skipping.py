"""Changes that do not travel, because they were merged, cancelled out or expired. Each keeps its id and its key."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

from pydantic import Field, TypeAdapter

from hawser.core.base.errors import RowFaultError
from hawser.core.base.formats import LaterFormatError, RecordFormat
from hawser.core.messages import wire
from hawser.core.rows.values import Row

MAX_SKIPPED = 100_000
"""In one batch."""
CANCELLED = 0
_FORMAT = RecordFormat("A list of skipped changes", 1)
_Seqs = tuple[Annotated[int, Field(gt=-(2**62), lt=2**62)], ...]
_COLUMNS = TypeAdapter(tuple[_Seqs, _Seqs, tuple[Row, ...], tuple[_Seqs, ...], tuple[bytes, ...]])


class SkippedGroup(NamedTuple):
    """Changes of one key that share a fate."""

    fate: int
    """The seq of the change that absorbed them, CANCELLED, or minus the id of their expiry."""
    assignment: int
    key: Row
    seqs: list[int]
    operations: bytearray


def pack(groups: Sequence[SkippedGroup]) -> bytes:
    """Column by column, and each seq as a step from the one before."""
    fates, assignments, keys, seqs, operations = zip(*groups, strict=True)
    starts = [0, *(each[0] for each in seqs)]
    steps = [[b - a for a, b in pairwise([start, *each])] for start, each in zip(starts, seqs, strict=False)]
    return _FORMAT.pack([b - a for a, b in pairwise([0, *fates])], assignments, keys, steps, operations)


def unpack(packed: bytes, last_seq: int) -> list[SkippedGroup]:
    """It trusts nothing in them."""
    groups, start = [], 0
    try:
        fates, *rest = _COLUMNS.validate_python(_FORMAT.fields(wire.unpack(packed))[:5])
        for fate, assignment, key, steps, operations in zip(accumulate(fates), *rest, strict=True):
            seqs = list(accumulate(steps, initial=start))[1:]
            if not (max(0, fate) < min(seqs) <= max(seqs) <= last_seq and max(operations) <= 2 and fate > -(2**62)):
                raise ValueError
            if len(seqs) != len(operations):
                raise ValueError
            groups.append(SkippedGroup(fate, assignment, key, seqs, bytearray(operations)))
            start = seqs[0]
        if not 0 < sum(len(group.seqs) for group in groups) <= MAX_SKIPPED:
            raise ValueError
    except LaterFormatError:
        raise RowFaultError("the list of spared changes has the format of a later release") from None
    except (ValueError, TypeError, LookupError, wire.BadBatchError):
        raise RowFaultError("the list of spared changes is damaged") from None
    return groups
