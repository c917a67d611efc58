"""Turns the shore's writes into commands for their audiences, and cuts those into pages."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from hawser.core.audience import Audience, Parties
from hawser.core.changes import Change
from hawser.core.letters import Parcel
from hawser.core.mapping import Draft, Mapper, value_bytes
from hawser.core.plan import Plan
from hawser.core.values import Row

PAGE_CHANGES = 500
_PAGE_BYTES = 64 << 10
_CHANGE_BYTES = 64

Copies = dict[Row, dict[str, bytes]]
"""The baselines of the stale copies of a key, by party."""


class Command(NamedTuple):
    change: Change
    plan: Plan
    audience: Audience
    origin: str
    opens: int
    """The boundary before it."""
    size_bytes: int


@dataclass
class Emission:
    """All that one step of the shore's intake makes. It commits with the cursor."""

    commands: list[Command] = field(default_factory=list)
    rejections: list[tuple[Plan, Change]] = field(default_factory=list)
    """Changes that could not be made into a command for anyone."""
    own_writes: dict[tuple[bytes, int, str], tuple[int, int]] = field(default_factory=dict)
    """By key, audience and origin: the seq and its time."""
    seen: dict[tuple[str, int, str, int], int] = field(default_factory=dict)
    """By node, epoch, rule and the shore's seq."""
    copies: dict[tuple[str, Row], dict[str, bytes]] = field(default_factory=dict)
    """Of the keys whose stale copies have changed, by rule."""
    kept: list[tuple[Plan, Change]] = field(default_factory=list)
    """Those of which a blocked rule could read only the key."""
    comparisons: list[tuple[str, Parcel]] = field(default_factory=list)
    """What the shore's applier has made of each node's chunks."""


def size_bytes(change: Change) -> int:
    """About what it takes before compression."""
    values = (*change.key, *change.values, *change.about)
    return _CHANGE_BYTES + 4 * len(values) + sum(map(value_bytes, values))


def fan_out(
    mapper: Mapper,
    parties: Parties,
    images: tuple[Row | None, Row | None],
    was: frozenset[int],
    now: frozenset[int],
    copies: Copies,
    loading: frozenset[int],
) -> Iterator[tuple[Audience, Draft]]:
    """`was` and `now` are the parties that select the row before and after, and `loading` those that load."""
    holding = (name for row in images if row and copies for name in copies.get(mapper.key(row), ()))
    apart = {parties.numbers[name] for name in holding if name in parties.numbers}
    groups = [was & now, was - now, now - was]
    for group in (*(each - apart for each in groups), *(frozenset([at]) for at in apart)) if apart else groups:
        if not group:
            continue
        first = min(group)

        def take_stale(key: Row, name: str = parties.parties[first].name) -> bytes | None:
            return copies.get(key, {}).pop(name, None)

        draft, stale = mapper.draft(*images, first in was, first in now, take_stale, loading=bool(group & loading))
        if stale:
            copies.setdefault(stale.key, {}).update({parties.parties[at].name: stale.baseline for at in group})
        if draft:
            yield parties.audience(group), draft


def pages(commands: Sequence[Command], boundary: int) -> Iterator[list[Command]]:
    """A page that ends inside a transaction holds nothing of another."""
    page: list[Command] = []
    size = 0
    for _, group in groupby(commands, lambda command: command.opens):
        transaction = list(group)
        total = sum(command.size_bytes for command in transaction)
        fits = len(page) + len(transaction) <= PAGE_CHANGES and size + total <= _PAGE_BYTES
        for at, command in enumerate(transaction):
            full = len(page) == PAGE_CHANGES or size >= _PAGE_BYTES
            if page and (full or (at == 0 and (not fits or transaction[-1].change.seq > boundary))):
                yield page
                page, size = [], 0
            page.append(command)
            size += command.size_bytes
    if page:
        yield page
