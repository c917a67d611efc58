"""Cuts a backlog into pages. A page has a few whole transactions, or a part of one large transaction.

Each rule's part of a page is stored separately.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple, Protocol, TypeVar

from hawser.core.messages import chunks, control
from hawser.core.rows.changes import Change, Operation
from hawser.core.rules.plan import Plan

PAGE_CHANGES = 500
_PAGE_BYTES = 64 << 10
_LIGHT_BYTES = 2 << 10
_LIGHT_OPERATIONS = (Operation.FETCH, Operation.ANSWER, Operation.PROGRESS, Operation.NOTICE, Operation.COMPARISON)


class QueuedChange(Protocol):
    """A change that is about to be stored in a backlog, on a ship or on the shore."""

    @property
    def change(self) -> Change: ...

    @property
    def opens(self) -> int:
        """The last boundary before the change, which identifies its transaction."""

    @property
    def size_bytes(self) -> int: ...


_Queued = TypeVar("_Queued", bound=QueuedChange)


def pages(queued: Sequence[_Queued], boundary: int) -> Iterator[list[_Queued]]:
    """Cuts the changes into pages. A page that ends inside a transaction has nothing of any other transaction.

    The changes beyond `boundary` are of a transaction that has not ended yet.
    """
    page: list[_Queued] = []
    page_bytes = 0
    for _, entries in groupby(queued, lambda entry: entry.opens):
        transaction = list(entries)
        transaction_bytes = sum(entry.size_bytes for entry in transaction)
        fits = len(page) + len(transaction) <= PAGE_CHANGES and page_bytes + transaction_bytes <= _PAGE_BYTES
        if page and (not fits or transaction[-1].change.seq > boundary):
            yield page
            page, page_bytes = [], 0
        for entry in transaction:
            if len(page) == PAGE_CHANGES or page_bytes >= _PAGE_BYTES:
                yield page
                page, page_bytes = [], 0
            page.append(entry)
            page_bytes += entry.size_bytes
    if page:
        yield page


class PartSummary(NamedTuple):
    """What the scheduler and the status need to know about one rule version's part of a page."""

    first_seq: int
    last_seq: int
    size_bytes: int
    changes: int
    """The number of plain changes, which leaves out the control messages."""
    change_bytes: int
    """The size of the plain changes."""
    last_freeing_seq: int
    """The seq of the last change that deletes or changes a key, or 0 if there is none."""
    light: bool
    """Whether the part is only a few control messages with no row in them. It may then ignore transfer windows."""
    oldest_time: str | None
    """The oldest business time."""
    newest_time: str | None


def summarise(plan: Plan, part: Sequence[QueuedChange]) -> PartSummary:
    plain = [entry for entry in part if not control.is_control_message(entry.change)]
    times = [entry.change.business_time for entry in plain if entry.change.business_time]
    size_bytes = sum(entry.size_bytes for entry in part)
    return PartSummary(
        first_seq=part[0].change.seq,
        last_seq=part[-1].change.seq,
        size_bytes=size_bytes,
        changes=len(plain),
        change_bytes=sum(entry.size_bytes for entry in plain),
        last_freeing_seq=next((entry.change.seq for entry in reversed(plain) if plan.frees_key(entry.change)), 0),
        light=not plain and size_bytes <= _LIGHT_BYTES and not any(_has_rows(entry.change) for entry in part),
        oldest_time=min(times, default=None),
        newest_time=max(times, default=None),
    )


def _has_rows(message: Change) -> bool:
    if message.operation == Operation.CHUNK:
        return bool(chunks.unpack(chunks.Chunk, control.read(control.SnapshotPayload, message).packed).values)
    return message.operation not in _LIGHT_OPERATIONS or bool(message.values)
