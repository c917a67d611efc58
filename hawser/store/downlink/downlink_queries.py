"""One typed function for each query in downlink_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from hawser.core.capture.recipients import Recipient
from hawser.core.link.backlog_stats import Direction
from hawser.core.link.node_config import ExpiryOrder
from hawser.core.link.protocol import CaptureState
from hawser.core.operator.operating import Expiry
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query

# The shore's intake: its cursor, and the rules that it runs.


class ShoreIntakeState(NamedTuple):
    """The cursor of the shore's intake, and the health of its capture."""

    moves: int
    """How many times the cursor has moved."""
    cursor: dict[str, Any]
    seq: int
    fence: int
    state: CaptureState
    reason: str | None


class ShoreRulesJson(NamedTuple):
    """The shapes of the tables that the shore reads, and its staged routes, as JSON."""

    sources: list[dict[str, Any]]
    staged: dict[str, Any] | None


class DueAssignment(NamedTuple):
    """An assignment that the shore should make commands under."""

    assignment: int
    running: bool
    source_table: str
    parent_tables: list[list[str]]
    """The database and the name of each table in its parent chain."""


class EmittingAssignment(NamedTuple):
    """An assignment that the shore makes commands under."""

    id: int
    node: str
    rule: str
    version: int
    parents: str
    """A digest of its parent chains."""
    bindings: dict[str, str]
    blocked: str | None
    """Why the shore's table does not fit the rule, if it does not."""
    keeps_keys: bool
    """Whether intake must keep only the changed keys, for a catch-up, and make no commands."""


class RuleIntakeState(NamedTuple):
    """What intake must know about a rule before it drafts the commands for some of its rows."""

    has_stale: bool
    """Whether any ship has a stale copy of a row."""
    loading_nodes: list[str]
    open_conflicts: list[tuple[bytes, str]]
    """The identity and the ship of each open conflict over one of the rows."""


@query
async def shore_intake_state(session: Session) -> ShoreIntakeState: ...
@query
async def shore_fence(session: Session) -> int: ...
@query
async def shore_rules(session: Session) -> ShoreRulesJson: ...
@query
async def shore_renames(session: Session) -> dict[str, Any]: ...
@query
async def set_renames(session: Session, renames: Mapping[str, Any]) -> None: ...
@query
async def move_cursor(session: Session, expected_moves: int, cursor: Mapping[str, Any]) -> bool | None: ...
@query
async def set_shore_state(session: Session, state: CaptureState, reason: str | None) -> None: ...
@query
async def set_staged(session: Session, staged: Mapping[str, Any] | None) -> None: ...
@query
async def set_sources(session: Session, sources: Sequence[Mapping[str, Any]]) -> None: ...
@query
async def due_to_emit(session: Session) -> list[DueAssignment]: ...
@query
async def unstarted_rules(session: Session, node: str) -> list[str]: ...
@query
async def shore_sources(session: Session) -> list[str]: ...
@query
async def set_emitting(session: Session, assignments: Sequence[int], start_position: str) -> None: ...
@query
async def emitting(session: Session) -> list[EmittingAssignment]: ...
@query
async def block_emitting(session: Session, assignments: Sequence[int], reason: str | None) -> None: ...
@query
async def rule_intake_state(session: Session, rule: str, identities: Sequence[bytes]) -> RuleIntakeState: ...
@query
async def written_since_evidence(session: Session, conflicts: Sequence[int]) -> list[int]: ...


# Commands, and what is stored with them.


class StaleBaseline(NamedTuple):
    """The digest of the stale copy that one filter group has of a row."""

    key_hash: bytes
    filter_group: str
    baseline: bytes


class StaleKeyBaselines(NamedTuple):
    """All stale copies of one row. The two sequences have an item for each copy."""

    rule: str
    key_hash: bytes
    filter_groups: Sequence[str]
    baselines: Sequence[bytes]


class GroupIncrement(NamedTuple):
    """What to add to a recipient group's totals. `last_seq` replaces the stored one if it is higher."""

    recipient_group: int
    last_seq: int = 0
    changes: int = 0
    outside_events: int = 0
    """The writes that were not sent because they are outside the dataset window."""
    outside_bytes: int = 0


class OwnChangeCount(NamedTuple):
    """How many of a recipient group's new changes came from one of its own ships, which does not get them."""

    node: str
    recipient_group: int
    changes: int


class NewCommandPart(NamedTuple):
    """The commands of one page for one recipient group, from one origin. See `PartSummary` for the middle fields."""

    recipient_group: int
    page: int
    origin: str
    opens: int
    first_seq: int
    last_seq: int
    size_bytes: int
    changes: int
    change_bytes: int
    last_freeing_seq: int
    light: bool
    oldest_time: str | None
    newest_time: str | None
    body: bytes


class NewSeen(NamedTuple):
    """A `SeenPoint`, and the last of the ship's changes that the shore had processed there."""

    node: str
    epoch: int
    rule: str
    shore_seq: int
    ship_seq: int


class SeenStep(NamedTuple):
    """The commands after `shore_seq` have `ship_seq` for their `seen`."""

    shore_seq: int
    ship_seq: int


@query
async def stale_copies(session: Session, rule: str, key_hashes: Sequence[bytes]) -> list[StaleBaseline]: ...
@bulk_query
async def replace_stale(session: Session, rows: Iterable[StaleKeyBaselines]) -> None: ...
@bulk_query
async def add_to_group_totals(session: Session, rows: Iterable[GroupIncrement]) -> None: ...
@query
async def stored_groups(session: Session, recipient_groups: Sequence[int]) -> list[int]: ...
@query
async def add_members(
    session: Session, nodes: Sequence[str], assignments: Sequence[int], recipient_group: int, rule: str
) -> None: ...
@bulk_query
async def count_own_changes(session: Session, rows: Iterable[OwnChangeCount]) -> None: ...
@bulk_query
async def add_commands(session: Session, rows: Iterable[NewCommandPart]) -> None: ...
@query
async def add_own_writes(
    session: Session,
    identities: Sequence[bytes],
    recipient_groups: Sequence[int],
    origins: Sequence[str],
    seqs: Sequence[int],
    committed_ms: Sequence[int],
) -> None: ...
@bulk_query
async def add_seen(session: Session, rows: Iterable[NewSeen]) -> None: ...
@query
async def compact_seen(session: Session) -> None: ...
@query
async def seen_between(
    session: Session, node: str, epoch: int, rule: str, first_seq: int, last_seq: int
) -> list[SeenStep]: ...
@query
async def outdated_conflicts(session: Session, identities: Sequence[bytes]) -> list[int]: ...


# Deliveries.


class DeliveryProgress(NamedTuple):
    """How far one ship has received and answered its commands. See `DeliveryView`."""

    received: int
    checkpoint: int
    waited_seconds: float | None
    """The age of the oldest command that has no result, or None if all have one."""
    emitted: int | None
    is_alerted: bool
    emitted_at: datetime | None
    received_at: datetime | None
    answered_at: datetime | None


class AnsweredPart(NamedTuple):
    """A part of a page whose commands are getting their results."""

    first_seq: int
    changes: int
    emitted_at: datetime


@query
async def follow_deliveries(session: Session) -> list[str]: ...
@query
async def advance_delivery(session: Session, node: str) -> DeliveryProgress | None: ...
@query
async def stop_following(session: Session, node: str) -> None: ...
@query
async def clean_up_commands(session: Session, node: str) -> None: ...
@query
async def answered_parts(session: Session, node: str, answered_seqs: Mapping[str, int]) -> list[AnsweredPart]: ...


# Backlogs and expiries.


class CommandBacklog(NamedTuple):
    """The figures of one rule's commands for one ship. `Backlog` describes them."""

    node: str
    rule: str
    pending_events: int
    pending_bytes: int
    queue_bytes: int
    oldest_business_time: str | None
    newest_business_time: str | None
    inflow: int
    ratio: float


class CountedExpiry(NamedTuple):
    """An expiry whose count has just been recorded."""

    rule: str
    version: int
    direction: str
    cutoff: str
    dry_run: bool
    owner: str
    actor: str


class FinishedExpiry(NamedTuple):
    """The ship and the rule of an expiry that has just finished."""

    node: str
    rule: str


@query
async def raise_config_revision(session: Session, node: str) -> None: ...
@query
async def command_backlogs(
    session: Session, node: str | None, rules: Sequence[str] | None, only_unsent: bool
) -> list[CommandBacklog]: ...
@query
async def rules_with_quotas(session: Session) -> list[dict[str, Any]]: ...
@query
async def add_expiry(
    session: Session,
    node: str,
    rule: str,
    version: int,
    direction: str,
    column: str,
    cutoff: str,
    keeps_deletes: bool,
    dry_run: bool,
    owner: str,
    actor: str,
) -> int: ...
@query
async def expiry_orders(session: Session, node: str, direction: Direction) -> list[ExpiryOrder]: ...
@query
async def count_expiry(
    session: Session, node: str, expiry: int, through: int, changes: int, size_bytes: int
) -> CountedExpiry | None: ...
@query
async def finish_expiries(session: Session) -> list[FinishedExpiry]: ...
@query
async def list_expiries(
    session: Session,
    node: str | None,
    rule: str | None,
    ids: Sequence[int] | None,
    offline_after: timedelta,
    before: int | None,
    limit: int,
) -> list[Expiry]: ...
@query
async def expirable(session: Session, node: str | None, rule: str) -> list[Recipient]: ...


# Copies of the control messages that intake has not read yet.


class StreamPosition(NamedTuple):
    """An offset in one of a ship's streams."""

    node: str
    epoch: int
    stream: str
    offset: int


class MessageCopies(NamedTuple):
    """The control messages of the transaction that ends at `offset`. The two sequences have an item for each."""

    node: str
    epoch: int
    stream: str
    offset: int
    fingerprints: Sequence[bytes]
    bodies: Sequence[bytes]


class UnreadMessage(NamedTuple):
    """The copy of one control message."""

    node: str
    epoch: int
    stream: str
    offset: int
    """The offset at which the message's transaction ends."""
    body: bytes
    settled: int
    """The offset up to which the stream has results."""


@bulk_query
async def drop_messages_after(session: Session, rows: Iterable[StreamPosition]) -> None: ...
@bulk_query
async def keep_messages(session: Session, rows: Iterable[MessageCopies]) -> None: ...
@query
async def forget_messages(session: Session, nodes: Sequence[str], fingerprints: Sequence[bytes]) -> None: ...
@query
async def unread_messages(session: Session) -> list[UnreadMessage]: ...
