"""A backlog is kept in pages: a few whole transactions, or a part of a large one. Each rule's part is stored alone."""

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
_BOOKKEEPING = (Operation.FETCH, Operation.ANSWER, Operation.PROGRESS, Operation.NOTICE, Operation.COMPARISON)


class Queued(Protocol):
    @property
    def change(self) -> Change: ...

    @property
    def opens(self) -> int:
        """The boundary before it."""

    @property
    def size_bytes(self) -> int: ...


_Queued = TypeVar("_Queued", bound=Queued)


def pages(queued: Sequence[_Queued], boundary: int) -> Iterator[list[_Queued]]:
    """A page that ends inside a transaction holds nothing of another."""
    page: list[_Queued] = []
    size = 0
    for _, group in groupby(queued, lambda each: each.opens):
        transaction = list(group)
        total = sum(each.size_bytes for each in transaction)
        fits = len(page) + len(transaction) <= PAGE_CHANGES and size + total <= _PAGE_BYTES
        for at, each in enumerate(transaction):
            full = len(page) == PAGE_CHANGES or size >= _PAGE_BYTES
            if page and (full or (at == 0 and (not fits or transaction[-1].change.seq > boundary))):
                yield page
                page, size = [], 0
            page.append(each)
            size += each.size_bytes
    if page:
        yield page


class Summary(NamedTuple):
    """What the scheduler and the status need of one rule version's part of a page."""

    first_seq: int
    last_seq: int
    size_bytes: int
    changes: int
    """Without the letters, as is the next."""
    change_bytes: int
    last_freeing_seq: int
    light: bool
    """It is a few letters with no row in them, and may travel outside the window."""
    oldest_time: str | None
    newest_time: str | None


def summarise(plan: Plan, part: Sequence[Queued]) -> Summary:
    plain = [each for each in part if not control.is_control_message(each.change)]
    times = [time for each in plain if (time := each.change.business_time)]
    size = sum(each.size_bytes for each in part)
    return Summary(
        part[0].change.seq,
        part[-1].change.seq,
        size,
        len(plain),
        sum(each.size_bytes for each in plain),
        next((each.change.seq for each in reversed(plain) if plan.frees_key(each.change)), 0),
        not plain and size <= _LIGHT_BYTES and not any(_has_rows(each.change) for each in part),
        min(times, default=None),
        max(times, default=None),
    )


def _has_rows(letter: Change) -> bool:
    if letter.operation == Operation.CHUNK:
        return bool(chunks.unpack(chunks.Chunk, control.read(control.SnapshotPayload, letter).packed).values)
    return letter.operation not in _BOOKKEEPING or bool(letter.values)
