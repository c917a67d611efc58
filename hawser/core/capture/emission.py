"""Turns the shore's writes into commands for their audiences."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hawser.core.capture.recipients import FilterGroups, RecipientGroup
from hawser.core.messages.control import SnapshotPayload
from hawser.core.rows.changes import Change
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import Draft, Mapper, value_bytes
from hawser.core.rules.plan import Plan

_CHANGE_BYTES = 64

Copies = dict[Row, dict[str, bytes]]
"""The baselines of the stale copies of a key, by party."""


class Command(NamedTuple):
    change: Change
    plan: Plan
    recipients: RecipientGroup
    origin: str
    opens: int
    """The boundary before it."""
    size_bytes: int


class ReplacedRow(NamedTuple):
    """What a command under a two-way rule has replaced on the shore."""

    identity: bytes
    command: Command
    row: Row | None
    changed: list[int]


@dataclass
class Emission:
    """All that one step of the shore's intake makes. It commits with the cursor."""

    commands: list[Command] = field(default_factory=list)
    rejections: list[tuple[Plan, Change]] = field(default_factory=list)
    """Changes that could not be made into a command for anyone."""
    own_writes: dict[tuple[bytes, int, str], tuple[int, int]] = field(default_factory=dict)
    """By key, audience and origin: the seq and its time."""
    untold: list[RecipientGroup] = field(default_factory=list)
    """Those of the own writes that have no command."""
    replaced: list[ReplacedRow] = field(default_factory=list)
    seen: dict[tuple[str, int, str, int], int] = field(default_factory=dict)
    """By node, epoch, rule and the shore's seq."""
    copies: dict[tuple[str, Row], dict[str, bytes]] = field(default_factory=dict)
    """Of the keys whose stale copies have changed, by rule."""
    kept: list[tuple[Plan, Change]] = field(default_factory=list)
    """Those of which a blocked rule could read only the key."""
    comparisons: list[tuple[str, SnapshotPayload]] = field(default_factory=list)
    """What the shore's applier has made of each node's chunks."""
    outside: list[tuple[RecipientGroup, int]] = field(default_factory=list)
    """The size of each write that is outside its dataset window."""


def size_bytes(change: Change) -> int:
    """About what it takes before compression."""
    return row_bytes((*change.key, *change.values, *change.about))


def row_bytes(values: Row) -> int:
    return _CHANGE_BYTES + 4 * len(values) + sum(map(value_bytes, values))


def fan_out(
    mapper: Mapper,
    parties: FilterGroups,
    images: tuple[Row | None, Row | None],
    was: frozenset[int],
    now: frozenset[int],
    copies: Copies,
    loading: frozenset[int],
    committed_ms: int,
) -> Iterator[tuple[RecipientGroup, Draft]]:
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

        draft, stale = mapper.draft(
            *images, first in was, first in now, take_stale, loading=bool(group & loading), committed_ms=committed_ms
        )
        if stale:
            copies.setdefault(stale.key, {}).update({parties.parties[at].name: stale.baseline for at in group})
        if draft:
            yield parties.recipient_group(group), draft
