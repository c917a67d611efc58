"""One typed function for each query in queries.sql, and the types of their rows. See hawser/core/base/named_sql.py.

SQLite has no boolean type, so a row's `bool` field holds 0 or 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from hawser.core.rows.changes import OvertakenChanges
from ship_agent.storage.sqlite_query import query

if TYPE_CHECKING:
    from ship_agent.storage.state import ShipState

# fmt: off

# State records and assignments.

@query
def get_record(state: ShipState, key: str) -> str | None: ...
@query
def put_record(state: ShipState, key: str, body: str) -> None: ...
@query
def get_assignment(state: ShipState, assignment: int) -> str: ...
@query
def insert_assignment(state: ShipState, assignment: int, body: str) -> None: ...
@query
def last_assignment_id(state: ShipState) -> int: ...
@query
def latest_assignment_of_each_rule(state: ShipState) -> list[int]: ...
@query
def table_names(state: ShipState) -> list[str]: ...


# The outbox.

class OutboxPart(NamedTuple):
    """The changes of one rule version in one page, without their bytes. Parts sort in the order of their pages."""

    page: int
    """The last seq of the whole page."""
    last_seq: int
    previous_boundary: int
    """The last boundary before the page. The pages of one large transaction share it."""
    light: bool
    """Whether the part is only a few control messages with no rows, which may be sent outside the transfer window."""
    assignment: int
    size_bytes: int


class PartBody(NamedTuple):
    """A part's packed changes, and the number of their format."""

    format: int
    body: bytes


class PartToEncode(NamedTuple):
    """A rule's first part that is not yet in an encoded batch."""

    rule: str
    light: bool


class DeletedPart(NamedTuple):
    """How many changes a deleted part had, and their bytes. Control messages do not count."""

    changes: int
    change_bytes: int


class BusinessTimeRange(NamedTuple):
    """The business times of a rule's changes in the outbox. Both are None if no change has one."""

    oldest: str | None
    newest: str | None


class QueuePosition(NamedTuple):
    """A place in Kafka: a record's offset, and the bytes of all the records before it."""

    offset: int
    read_bytes: int


@query
def insert_part(
    state: ShipState, rule: str, assignment: int, page: int, previous_boundary: int, queue_offset: int,
    queue_bytes: int, first_seq: int, last_seq: int, size_bytes: int, changes: int, change_bytes: int,
    last_freeing_seq: int, light: bool, oldest_time: str | None, newest_time: str | None, body: bytes,
) -> None: ...
@query
def insert_part_format(state: ShipState, last_seq: int, format: int) -> None: ...
@query
def parts_after(state: ShipState, rule: str, after_seq: int, boundary: int) -> Iterator[OutboxPart]: ...
@query
def next_part(state: ShipState, rule: str, after_seq: int) -> OutboxPart | None: ...
@query
def part_body(state: ShipState, last_seq: int) -> PartBody: ...
@query
def next_parts_to_encode(state: ShipState, boundary: int) -> list[PartToEncode]: ...
@query
def overtaken_changes(state: ShipState, rule: str, after_seq: int, through_seq: int) -> OvertakenChanges | None: ...
@query
def business_time_range(state: ShipState, rule: str) -> BusinessTimeRange: ...
@query
def first_seq_after(state: ShipState, rule: str, after_seq: int) -> int | None: ...
@query
def oldest_queue_position(state: ShipState) -> QueuePosition | None: ...
@query
def delete_parts(state: ShipState, rule: str, through_seq: int) -> list[DeletedPart]: ...


# Each rule's progress and counts.

class OutboxFlow(NamedTuple):
    """How far one rule's changes have come on their way to the shore. The counts leave out control messages."""

    rule: str
    last_seq: int = 0
    """The last seq that intake has written to the outbox."""
    encoded: int = 0
    """The last seq that has been put into an encoded batch. A rewind lowers it."""
    ever_encoded: int = 0
    """The highest seq that has ever been put into one, so the highest that the shore can have from this state."""
    received: int = 0
    """The last seq that the shore has stored."""
    finished: int = 0
    """The last seq that has a result."""
    captured: int = 0
    """The number of changes in this epoch."""
    captured_bytes: int = 0
    pending_events: int = 0
    """The number of changes that have no result yet."""
    pending_bytes: int = 0
    outside_events: int = 0
    """The number of writes that were not sent because their rows are outside the dataset window."""
    outside_bytes: int = 0
    merged: int = 0
    """The number of changes that were merged into others or cancelled out, as the shore counts them."""
    expired: int = 0


@query
def outbox_flows(state: ShipState) -> list[OutboxFlow]: ...
@query
def count_captured(state: ShipState, rule: str, last_seq: int, changes: int, size_bytes: int) -> None: ...
@query
def count_outside_window(state: ShipState, rule: str, writes: int, size_bytes: int) -> None: ...
@query
def set_skipped_counts(state: ShipState, rule: str, merged: int, expired: int) -> None: ...
@query
def mark_encoded(state: ShipState, rule: str, through_seq: int) -> None: ...
@query
def mark_received(state: ShipState, rule: str, through_seq: int) -> None: ...
@query
def mark_finished(state: ShipState, rule: str, through_seq: int, changes: int, size_bytes: int) -> None: ...
@query
def rewind_flow(state: ShipState, rule: str, received_seq: int) -> None: ...


# Encoded batches.

@query
def insert_encoded_batch(state: ShipState, body: bytes) -> int: ...
@query
def delete_encoded_batch(state: ShipState, number: int) -> None: ...


# The baselines of the shore's rows that have missed expired changes.

@query
def has_lapsed_rows(state: ShipState, rule: str) -> bool: ...
@query
def get_lapsed_baseline(state: ShipState, rule: str, key_digest: bytes) -> bytes | None: ...
@query
def put_lapsed_baseline(state: ShipState, rule: str, key_digest: bytes, baseline: bytes) -> None: ...
@query
def delete_lapsed_baseline(state: ShipState, rule: str, key_digest: bytes) -> None: ...


# The baselines of rows that the shore keeps but that the ship no longer sends.

@query
def has_stale_rows(state: ShipState, rule: str) -> bool: ...
@query
def put_stale_baseline(state: ShipState, rule: str, packed_key: bytes, baseline: bytes) -> None: ...
@query
def pop_stale_baseline(state: ShipState, rule: str, packed_key: bytes) -> bytes | None: ...


# The link's usage.

class UnreportedUsage(NamedTuple):
    """One rule's bytes on one day, of which the shore lacks some. An empty rule stands for all traffic."""

    day: str
    rule: str
    up: int
    down: int
    unreported_bytes: int


@query
def add_usage(state: ShipState, day: str, rule: str, up: int, down: int) -> None: ...
@query
def unreported_usage(state: ShipState) -> list[UnreportedUsage]: ...
@query
def mark_usage_reported(state: ShipState, day: str, rule: str, total_bytes: int) -> None: ...
@query
def delete_old_usage(state: ShipState, today: str) -> None: ...


# Rejections.

class StoredRejection(NamedTuple):
    """A change that the shore rejected."""

    seq: int
    rule: str
    reason: str


@query
def insert_rejection(state: ShipState, seq: int, rule: str, reason: str) -> None: ...
@query
def delete_old_rejections(state: ShipState) -> None: ...
@query
def latest_rejections(state: ShipState) -> list[StoredRejection]: ...


# The fragments of batches of commands.

class PartialBatch(NamedTuple):
    """A batch of commands that has arrived in part, and how many of its bytes the ship has."""

    batch: int
    size_bytes: int


class ReceivedFragment(NamedTuple):
    """Bytes of a batch of commands, and where in the batch they start."""

    offset: int
    body: bytes


@query
def insert_fragment(state: ShipState, batch: int, offset: int, size_bytes: int, body: bytes) -> None: ...
@query
def partial_batches(state: ShipState) -> list[PartialBatch]: ...
@query
def pop_fragments(state: ShipState, batch: int) -> list[ReceivedFragment]: ...


# The inbox.

class CommandBatch(NamedTuple):
    """A batch of commands in the inbox, without its bytes."""

    first_offset: int
    last_offset: int
    assignment: int
    """The assignment of its first command."""
    size_bytes: int
    """Its size once decoded."""


class CommandBatchBody(NamedTuple):
    """An encoded batch of commands, and the stream offset of its first command."""

    first_offset: int
    body: bytes


class InboxBacklog(NamedTuple):
    """The number of one rule's commands in the inbox, and an estimate of their size once decoded."""

    rule: str
    commands: int
    size_bytes: int


@query
def put_inbox_batch(
    state: ShipState, stream: str, last_offset: int, first_offset: int, assignment: int, size_bytes: int, tally: str,
    body: bytes,
) -> None: ...
@query
def inbox_batches(state: ShipState, stream: str) -> Iterator[CommandBatch]: ...
@query
def oldest_inbox_batch(state: ShipState, stream: str) -> CommandBatch | None: ...
@query
def inbox_bodies(state: ShipState, stream: str, through_offset: int) -> list[CommandBatchBody]: ...
@query
def delete_inbox_batches(state: ShipState, stream: str, through_offset: int) -> list[int]: ...
@query
def inbox_backlogs(state: ShipState) -> list[InboxBacklog]: ...


# The ship's own writes under two-way rules. An `identity` is the digest that all spellings of a row's key share.

@query
def put_own_write(state: ShipState, identity: bytes, rule: str, seq: int) -> None: ...
@query
def own_write_seq(state: ShipState, identity: bytes) -> int | None: ...
@query
def has_own_writes(state: ShipState) -> bool: ...
@query
def delete_own_write(state: ShipState, key: bytes) -> None: ...
@query
def delete_own_writes(state: ShipState, rule: str, through_seq: int) -> None: ...


class OwnFreedKey(NamedTuple):
    """A parent's key that the ship has freed."""

    is_free: int
    reused_seq: int


@query
def free_key(
    state: ShipState, identity: bytes, digest: bytes | None, moved: bool, statement: str | None, rule: str
) -> None: ...
@query
def take_freed_key(
    state: ShipState, digest: bytes | None, moved: bool, statement: str | None, seq: int, identity: bytes
) -> None: ...
@query
def rules_with_freed_keys(state: ShipState) -> list[str]: ...
@query
def freed_key(state: ShipState, identity: bytes) -> OwnFreedKey | None: ...


# The keys whose commands were set aside.

@query
def put_set_aside(state: ShipState, identity: bytes, rule: str, collides: bool) -> None: ...
@query
def is_set_aside(state: ShipState, identity: bytes) -> bool: ...
@query
def has_collision(state: ShipState, identity: bytes) -> bool: ...
@query
def rules_with_keys_set_aside(state: ShipState) -> list[str]: ...
@query
def rules_with_collisions(state: ShipState) -> list[str]: ...
@query
def mark_collision_decided(state: ShipState, identity: bytes) -> bool | None: ...
@query
def delete_set_aside(state: ShipState, identity: bytes) -> None: ...
@query
def delete_decided_collisions(state: ShipState) -> None: ...


# Chunk requests.

@query
def insert_chunk_request(state: ShipState, number: int, body: bytes) -> None: ...
@query
def oldest_chunk_requests(state: ShipState) -> list[bytes]: ...
@query
def delete_chunk_request(state: ShipState, number: int) -> None: ...


# Copies of the control messages that intake has not yet read.

class UnreadCopy(NamedTuple):
    """A packed control message, with the offset to which its MySQL transaction advances the stream."""

    stream: str
    offset: int
    body: bytes


@query
def insert_unread_message(state: ShipState, stream: str, offset: int, fingerprint: bytes, body: bytes) -> None: ...
@query
def unread_messages(state: ShipState) -> Iterator[UnreadCopy]: ...
@query
def delete_uncommitted_messages(state: ShipState, stream: str, after_offset: int) -> None: ...
@query
def delete_messages_through(state: ShipState, fingerprint: bytes) -> None: ...


# The application's writes to the targets of shore-to-ship rules.

@query
def put_target_edit(state: ShipState, rule: str, packed_key: bytes) -> None: ...
@query
def is_target_edit(state: ShipState, rule: str, packed_key: bytes) -> bool: ...
@query
def delete_old_target_edits(state: ShipState, keep_count: int) -> None: ...


# The rows that the ship retains outside its scope.

@query
def rules_with_retained_rows(state: ShipState) -> list[str]: ...
@query
def retained_keys(state: ShipState, rule: str) -> list[bytes]: ...
@query
def retained_keys_after(state: ShipState, rule: str, after_key: bytes, count: int) -> list[bytes]: ...
@query
def retained_digests(state: ShipState, rule: str, packed_key: bytes) -> bytes | None: ...
@query
def put_retained_row(state: ShipState, rule: str, packed_key: bytes, packed_digests: bytes) -> None: ...
@query
def delete_retained_row(state: ShipState, rule: str, packed_key: bytes) -> None: ...
