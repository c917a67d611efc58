"""Turns each write on the shore into commands: one for each group of ships that needs the write in the same form."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from hawser.core.capture.freed_keys import KeyWrite
from hawser.core.capture.recipients import FilterGroups, RecipientGroup
from hawser.core.messages.control import SnapshotPayload
from hawser.core.rows.changes import Change
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import ChangeDraft, Mapper, value_bytes
from hawser.core.rules.plan import Plan

_CHANGE_OVERHEAD_BYTES = 64

StaleCopies = dict[Row, dict[str, bytes]]
"""The digests of the ships' stale copies, by key and then by the name of the filter group.

A stale copy is a row that a ship still has, but that is no longer kept up, as when it has left the ship's filter.
"""

# These two are plain tuples, because intake makes them for each row of a two-way rule, and a NamedTuple is slower.
OwnWriteKey = tuple[bytes, int, str]
"""The identity of a row's key, the id of a recipient group, and the origin of the write."""
OwnWrite = tuple[int, int]
"""The seq and the commit time, in milliseconds, of the shore's last write to that row."""


class Command(NamedTuple):
    """A change or control message of the shore, with the ships that get it."""

    change: Change
    plan: Plan
    recipients: RecipientGroup
    origin: str
    """The node that made the write: the shore, or the ship whose change the shore passes on."""
    opens: int
    """The last boundary before the change, which identifies its transaction."""
    size_bytes: int


class ReplacedRow(NamedTuple):
    """The row that a write under a two-way rule has replaced on the shore. It may become a conflict's ancestor."""

    identity: bytes
    command: Command
    row: Row | None
    changed: list[int]
    """The positions of the columns that the write has changed."""


class SeenPoint(NamedTuple):
    """A point among the shore's commands, from which on one ship's rule has a new `seen`."""

    node: str
    epoch: int
    rule: str
    shore_seq: int


@dataclass
class Emission:
    """Everything that one step of the shore's intake makes. It commits together with the cursor."""

    commands: list[Command] = field(default_factory=list)
    rejections: list[tuple[Plan, Change]] = field(default_factory=list)
    """The changes that could not be made into a command for any ship."""
    own_writes: dict[OwnWriteKey, OwnWrite] = field(default_factory=dict)
    without_command: list[RecipientGroup] = field(default_factory=list)
    """The groups in `own_writes` that get no command for that write, because the row has left their scope."""
    replaced: list[ReplacedRow] = field(default_factory=list)
    key_writes: list[tuple[KeyWrite, Command]] = field(default_factory=list)
    """The parents' keys that the commands free and take."""
    seen: dict[SeenPoint, int] = field(default_factory=dict)
    """The last of a ship's changes that the shore had processed at each point."""
    stale_copies: dict[tuple[str, Row], dict[str, bytes]] = field(default_factory=dict)
    """The entries of `StaleCopies` that have changed, by rule and key."""
    kept: list[tuple[Plan, Change]] = field(default_factory=list)
    """The changes of which only the key could be read, as under a blocked rule. A catch-up sends their rows."""
    comparisons: list[tuple[str, SnapshotPayload]] = field(default_factory=list)
    """The comparisons that the shore's applier has made of ships' chunks, each with its node."""
    outside: list[tuple[RecipientGroup, int]] = field(default_factory=list)
    """The recipients and the size of each write that is not sent because it is outside the dataset window."""


def size_bytes(change: Change) -> int:
    """Estimates a change's size before compression."""
    return row_bytes((*change.key, *change.values, *change.details))


def row_bytes(values: Row) -> int:
    """Estimates the size, before compression, of a change that carries these values."""
    return _CHANGE_OVERHEAD_BYTES + 4 * len(values) + sum(map(value_bytes, values))


def fan_out(
    mapper: Mapper,
    groups: FilterGroups,
    images: tuple[Row | None, Row | None],
    selected_before: frozenset[int],
    selected_after: frozenset[int],
    copies: StaleCopies,
    loading: frozenset[int],
    committed_ms: int,
    is_carried: bool = False,
) -> Iterator[tuple[RecipientGroup, ChangeDraft]]:
    """Yields each form that one write takes, with the ships that get that form, and updates `copies`.

    `images` are the row before and after the write. The sets hold the numbers of filter groups: those that select each
    image, and those that have a ship which is still loading the rule. A row that `is_carried` along by its parent
    concerns only the groups that select one of its images.
    """
    # An update stays an update for the first set. The row leaves the second, and enters the third.
    splits = [selected_before & selected_after, selected_before - selected_after, selected_after - selected_before]
    if copies and (stale_holders := _stale_holders(mapper, groups, images, copies)):
        if is_carried:
            stale_holders &= selected_before | selected_after
        # Each stale copy is a baseline of its own, so its group gets a command of its own.
        splits = [*(split - stale_holders for split in splits), *(frozenset([number]) for number in stale_holders)]
    for split in splits:
        if not split:
            continue
        first = min(split)

        def take_stale(key: Row, name: str = groups.groups[first].name) -> bytes | None:
            return copies.get(key, {}).pop(name, None)

        was_in, is_in = first in selected_before, first in selected_after
        draft, stale = mapper.draft(
            *images, was_in, is_in, take_stale, loading=bool(split & loading), committed_ms=committed_ms
        )
        if stale:
            copies.setdefault(stale.key, {}).update({groups.groups[number].name: stale.baseline for number in split})
        if draft:
            yield groups.recipient_group(split), draft


def _stale_holders(mapper: Mapper, groups: FilterGroups, images: Iterable[Row | None], copies: StaleCopies) -> set[int]:
    """Returns the numbers of the filter groups that have a stale copy of the row."""
    names = (name for row in images if row for name in copies.get(mapper.key(row), ()))
    return {groups.numbers[name] for name in names if name in groups.numbers}
