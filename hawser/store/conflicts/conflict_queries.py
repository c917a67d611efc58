"""One typed function for each query in conflict_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from hawser.core.conflicts.states import State
from hawser.core.operator.arbitration import Conflict
from hawser.core.rules.rules import End
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query


class StoredConflict(NamedTuple):
    """The columns that make a `ConflictRecord`. Its key, evidence and verdict are packed, and may be encrypted."""

    id: int
    node: str
    epoch: int
    assignment: int
    identity: bytes
    key: bytes
    since: datetime
    opened_at: datetime
    states: list[str]
    entered_at: dict[str, str]
    revision: int
    evidence: bytes
    verdict: bytes | None
    arrived: bool
    deferrals: int
    blocked_by: int | None
    sent: bool
    reason: str | None
    decided_by: str | None
    overdue: bool
    diverged: bool
    failure: str | None
    in_set: bool


class DueConflict(NamedTuple):
    """A conflict in a set that needs a step."""

    id: int
    state: str
    applied_on_shore: bool
    is_open: bool


class StateCount(NamedTuple):
    """The number of conflicts in one state."""

    state: str
    conflicts: int


class LastWrite(NamedTuple):
    """The shore's last write to a key that one ship gets a command for."""

    key: bytes
    seq: int
    origin: str
    committed_ms: int


class StoredReplacedRow(NamedTuple):
    """The packed row that the shore's write with this seq has replaced."""

    seq: int
    assignment: int
    body: bytes


class ChangedColumns(NamedTuple):
    """The first and the last of the shore's writes that changed the same columns, whose positions are packed."""

    assignment: int
    changed: bytes
    first_seq: int
    last_seq: int


class AnsweredRule(NamedTuple):
    """The seq up to which a ship has answered a rule's commands."""

    rule: str
    through: int


class OverdueConflicts(NamedTuple):
    """The number of a rule's overdue conflicts on one node, and the id of the oldest."""

    conflicts: int
    oldest: int | None


@query
async def add_replaced_rows(
    session: Session,
    identities: Sequence[bytes],
    seqs: Sequence[int],
    groups: Sequence[int],
    origins: Sequence[str],
    changed: Sequence[bytes],
    bodies: Sequence[bytes | None],
) -> None: ...
@query
async def open_conflict(
    session: Session,
    node: str,
    rule: str,
    identity: bytes,
    key: bytes,
    key_text: str,
    spellings: Sequence[bytes],
    tables: Sequence[str],
    supersedes: int | None,
    since: datetime,
    barrier: int,
    deferrals: int,
    assignment: int,
    states: Sequence[State],
    evidence: bytes,
    summary: str,
    overdue: bool,
    key_hash: bytes,
    own_workflows: int,
    shore_seq: int | None,
    rival: bytes | None,
    rival_key_hash: bytes | None,
    two_records: bool,
    unread: bool,
    ship_seq: int,
) -> int: ...
@query
async def save_conflict(
    session: Session,
    conflict: int,
    assignment: int,
    states: Sequence[State],
    revision: int,
    evidence: bytes,
    summary: str,
    blocked_by: int | None,
    verdict: bytes | None,
    taken: str | None,
    decided_by: str | None,
    reason: str | None,
    sent: bool,
    overdue: bool,
    diverged: bool,
    is_closed: bool,
    shore_seq: int | None,
    rival: bytes | None,
    rival_key_hash: bytes | None,
    two_records: bool,
    unread: bool,
    ship_seq: int,
) -> None: ...
@query
async def set_conflict_failure(session: Session, conflict: int, failure: str) -> bool | None: ...
@query
async def clear_conflict_failure(session: Session, conflict: int) -> None: ...
@query
async def conflicts_by_id(session: Session, conflicts: Sequence[int]) -> list[StoredConflict]: ...
@query
async def due_in_set(session: Session, node: str, rule: str, limit: int) -> list[DueConflict]: ...
@query
async def count_open_in_set(session: Session, node: str, rule: str) -> list[StateCount]: ...
@query
async def oldest_not_overdue_in_set(session: Session, node: str, rule: str) -> int | None: ...
@query
async def recheck_set(session: Session, node: str, rule: str, overdue_since: datetime | None) -> list[int]: ...
@query
async def clear_due(session: Session, conflicts: Sequence[int]) -> None: ...
@query
async def lock_node_of_conflict(session: Session, conflict: int) -> None: ...
@query
async def latest_conflict(session: Session, node: str, identity: bytes) -> int | None: ...
@query
async def conflict_of_rival(session: Session, node: str, identity: bytes) -> int | None: ...
@query
async def outdated_among(session: Session, conflicts: Sequence[int]) -> list[int]: ...
@query
async def open_conflicts_of(session: Session, node: str) -> list[int]: ...
@query
async def rules_in_conflict(session: Session, node: str) -> list[str]: ...
@query
async def keys_in_conflict(session: Session, node: str, identities: Sequence[bytes]) -> list[bytes]: ...
@query
async def last_writes(session: Session, node: str, identities: Sequence[bytes]) -> list[LastWrite]: ...
@query
async def add_retained_rows(session: Session, node: str, identities: Sequence[bytes]) -> None: ...
@query
async def has_retained_row(session: Session, node: str, identities: Sequence[bytes]) -> bool: ...
@query
async def has_unanswered_write(session: Session, node: str, identities: Sequence[bytes]) -> bool: ...
@query
async def replaced_rows(
    session: Session, node: str, identity: bytes, last_seq: int, seen: Sequence[int], each_side: int
) -> list[StoredReplacedRow]: ...
@query
async def changed_since(
    session: Session, node: str, identity: bytes, last_seq: int, seen: int
) -> list[ChangedColumns]: ...
@query
async def unfilled_columns(session: Session, node: str, rule: str, since: datetime | None) -> list[str]: ...
@query
async def answered_through(session: Session, node: str) -> list[AnsweredRule]: ...
@query
async def collided_rules(session: Session, node: str, from_seq: int | None) -> list[str]: ...
@query
async def has_collision(
    session: Session, node: str, identities: Sequence[bytes], unselected: Sequence[bytes], from_seq: int | None
) -> bool: ...
@query
async def kept_keys(
    session: Session, node: str, rules: Sequence[str], keys: Sequence[bytes], gaps: bool
) -> list[int]: ...
@query
async def lost_parent(
    session: Session, node: str, parents: Sequence[bytes], since: datetime, end: End, ship_seq: int | None, rule: str
) -> int | None: ...
@query
async def taken_in(session: Session, conflict: int) -> str | None: ...
@query
async def postponed_near(session: Session, node: str, table: str) -> list[int]: ...
@query
async def related_conflict(
    session: Session,
    node: str,
    identity: bytes,
    waiting: int | None,
    tables: Sequence[str],
    same_table: bool,
    parents: Sequence[bytes] | None,
) -> int | None: ...
@query
async def unblock_conflicts(session: Session, closed: int) -> list[int]: ...
@query
async def clear_diverged(session: Session, node: str, identity: bytes, before: int) -> None: ...
@query
async def count_overdue_conflicts(session: Session, node: str, rule: str) -> OverdueConflicts: ...
@query
async def set_renumbering_barrier(session: Session, node: str, barrier: int) -> None: ...
@query
async def raise_barrier(session: Session, node: str) -> int: ...
@query
async def mark_backlogs_arrived(session: Session, node: str) -> list[int]: ...
@query
async def forget_backlogs(session: Session, node: str) -> None: ...
@query
async def list_conflicts(
    session: Session,
    conflicts: Sequence[int] | None,
    node: str | None,
    rule: str | None,
    state: State | None,
    spelling: bytes | None,
    before: int | None,
    limit: int,
    is_open: bool | None,
) -> list[Conflict]: ...
@query
async def undecided_conflicts(
    session: Session, node: str | None, rule: str | None, limit: int, named: Sequence[int] | None
) -> list[int]: ...


# The parents' keys that the shore has freed. See hawser/core/capture/freed_keys.py.


class FreedKey(NamedTuple):
    """A key that the shore has freed, with the seq at which it was reused, or None if no row has taken it yet."""

    key: bytes
    reused_seq: int | None


@query
async def add_freed_keys(
    session: Session,
    identities: Sequence[bytes],
    seqs: Sequence[int],
    digests: Sequence[bytes | None],
    moved: Sequence[bool],
    statements: Sequence[str | None],
    origins: Sequence[str],
    groups: Sequence[int],
) -> None: ...
@query
async def take_freed_keys(
    session: Session,
    identities: Sequence[bytes],
    seqs: Sequence[int],
    digests: Sequence[bytes | None],
    moved: Sequence[bool],
    statements: Sequence[str | None],
    origins: Sequence[str],
    groups: Sequence[int],
) -> None: ...
@query
async def rules_with_freed_keys(session: Session, node: str) -> list[str]: ...
@query
async def freed_keys(session: Session, node: str, identities: Sequence[bytes]) -> list[FreedKey]: ...
