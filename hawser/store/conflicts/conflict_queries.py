"""One typed function for each query in conflict_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query


class ConflictsByIdRow(NamedTuple):
    id: int
    node: str
    rule: str
    identity: bytes
    key: bytes
    key_hash: bytes
    key_text: str
    spellings: list[bytes]
    tables: list[str]
    supersedes: int | None
    since: datetime
    opened_at: datetime
    barrier: int
    backlog_seq: int | None
    arrived: bool
    deferrals: int
    blocked_by: int | None
    assignment: int
    states: list[str]
    state: str
    revision: int
    evidence: bytes
    summary: str
    verdict: bytes | None
    taken: str | None
    decided_by: str | None
    reason: str | None
    sent: bool
    overdue: bool
    diverged: bool
    closed_at: datetime | None
    shore_seq: int
    unread: bool
    rival: bytes | None
    rival_key_hash: bytes | None
    two_records: bool
    ship_seq: int
    related_backlogs: Any | None
    failure: str | None
    failing_since: datetime | None
    entered_at: Any
    joined_set: bool
    in_set: bool | None
    due: bool
    epoch: int


class DueInSetRow(NamedTuple):
    id: int
    state: str
    sent: bool
    is_open: bool


class CountOpenInSetRow(NamedTuple):
    state: str
    count: int


class RecheckSetRow(NamedTuple):
    id: int


class OutdatedAmongRow(NamedTuple):
    id: int


class OpenConflictsOfRow(NamedTuple):
    id: int


class DisputedRulesRow(NamedTuple):
    rule: str


class DisputedKeysRow(NamedTuple):
    identity: bytes


class LastWritesRow(NamedTuple):
    key: bytes
    seq: int
    origin: str
    committed_ms: int


class ReplacedRowsRow(NamedTuple):
    seq: int
    assignment: int
    body: bytes


class ChangedSinceRow(NamedTuple):
    assignment: int
    changed: bytes
    min: int
    max: int


class UnfilledColumnsRow(NamedTuple):
    jsonb_array_elements_text: str


class AnsweredThroughRow(NamedTuple):
    rule: str
    through: int


class CollidedRulesRow(NamedTuple):
    rule: str


class KeptKeysRow(NamedTuple):
    number: int


class UnblockConflictsRow(NamedTuple):
    id: int


class CountOverdueConflictsRow(NamedTuple):
    count: int
    min: int


class NoteArrivalsRow(NamedTuple):
    id: int
    state: str


class ListConflictsRow(NamedTuple):
    id: int
    rule: str
    rule_version: int
    node: str
    key: str
    state: str
    states: list[str]
    revision: int
    supersedes: int | None
    superseded_by: int
    summary: str
    overdue: bool
    diverged: bool
    opened_at: datetime
    workflow: str
    closed_at: datetime | None
    taken: str | None
    decided_by: str | None
    reason: str | None


class UndecidedConflictsRow(NamedTuple):
    id: int


@query
async def add_replaced_rows(
    session: Session,
    p1: Sequence[bytes],
    p2: Sequence[int],
    p3: Sequence[int],
    p4: Sequence[str],
    p5: Sequence[bytes],
    p6: Sequence[bytes],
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
    supersedes: int,
    since: datetime,
    barrier: int,
    deferrals: int,
    assignment: int,
    states: Sequence[str],
    evidence: bytes,
    summary: str,
    overdue: bool,
    key_hash: bytes,
    shore_seq: int,
    rival: bytes,
    rival_key_hash: bytes,
    two_records: bool,
    unread: bool,
    ship_seq: int,
    own_workflows: int,
) -> int | None: ...
@query
async def save_conflict(
    session: Session,
    id: int,
    assignment: int,
    states: Sequence[str],
    revision: int,
    evidence: bytes,
    summary: str,
    blocked_by: int,
    verdict: bytes,
    taken: str,
    decided_by: str,
    reason: str,
    sent: bool,
    overdue: bool,
    diverged: bool,
    due: bool,
    shore_seq: int,
    rival: bytes,
    rival_key_hash: bytes,
    two_records: bool,
    unread: bool,
    ship_seq: int,
) -> None: ...
@query
async def set_conflict_failure(session: Session, conflict: int, error: str) -> bool | None: ...
@query
async def clear_conflict_failure(session: Session, id: int) -> None: ...
@query
async def conflicts_by_id(session: Session, identifiers: Sequence[int]) -> list[ConflictsByIdRow]: ...
@query
async def due_in_set(session: Session, node: str, rule: str, set_size: int) -> list[DueInSetRow]: ...
@query
async def count_open_in_set(session: Session, node: str, rule: str) -> list[CountOpenInSetRow]: ...
@query
async def oldest_not_overdue_in_set(session: Session, node: str, rule: str) -> int | None: ...
@query
async def recheck_set(session: Session, node: str, rule: str, since: datetime) -> list[RecheckSetRow]: ...
@query
async def clear_due(session: Session, id: Sequence[int]) -> None: ...
@query
async def lock_node_of_conflict(session: Session, identifier: int) -> None: ...
@query
async def latest_conflict(session: Session, origin: str, identity: bytes) -> int | None: ...
@query
async def conflict_of_rival(session: Session, origin: str, identity: bytes) -> int | None: ...
@query
async def outdated_among(session: Session, tracked: Sequence[int]) -> list[OutdatedAmongRow]: ...
@query
async def open_conflicts_of(session: Session, node: str) -> list[OpenConflictsOfRow]: ...
@query
async def disputed_rules(session: Session, node: str) -> list[DisputedRulesRow]: ...
@query
async def disputed_keys(session: Session, node: str, keys: Sequence[bytes]) -> list[DisputedKeysRow]: ...
@query
async def last_writes(session: Session, node: str, keys: Sequence[bytes]) -> list[LastWritesRow]: ...
@query
async def has_unanswered_write(session: Session, node: str, parents: Sequence[bytes]) -> bool: ...
@query
async def replaced_rows(
    session: Session, p1: str, key: bytes, seq: int, seens: Sequence[int], rows_searched: int
) -> list[ReplacedRowsRow]: ...
@query
async def changed_since(session: Session, p1: str, key: bytes, seq: int, seen: int) -> list[ChangedSinceRow]: ...
@query
async def unfilled_columns(session: Session, node: str, name: str, since: datetime) -> list[UnfilledColumnsRow]: ...
@query
async def answered_through(session: Session, node: str) -> list[AnsweredThroughRow]: ...
@query
async def collided_rules(session: Session, node: str, from_seq: int) -> list[CollidedRulesRow]: ...
@query
async def has_collision(
    session: Session, node: str, keys: Sequence[bytes], unselected: Sequence[bytes], from_seq: int | None
) -> bool | None: ...
@query
async def kept_keys(
    session: Session, node: str, rules: Sequence[str], keys: Sequence[bytes], gaps: bool
) -> list[KeptKeysRow]: ...
@query
async def lost_parent(
    session: Session, node: str, identity: Sequence[bytes], finished_at: datetime, p4: str, ship_seq: int, p6: str
) -> int | None: ...
@query
async def related_conflict(
    session: Session,
    node: str,
    identity: bytes,
    before: int | None,
    p4: Sequence[str],
    p5: bool,
    identity6: Sequence[bytes] | None,
) -> int | None: ...
@query
async def unblock_conflicts(session: Session, id: int) -> list[UnblockConflictsRow]: ...
@query
async def reunite(session: Session, node: str, identity: bytes, id: int) -> None: ...
@query
async def count_overdue_conflicts(session: Session, node: str, name: str) -> list[CountOverdueConflictsRow]: ...
@query
async def raise_barrier(session: Session, node: str) -> int | None: ...
@query
async def note_arrivals(session: Session, node: str) -> list[NoteArrivalsRow]: ...
@query
async def forget_backlogs(session: Session, node: str) -> None: ...
@query
async def list_conflicts(
    session: Session,
    identifiers: Sequence[int] | None,
    node: str | None,
    rule: str | None,
    state: str | None,
    p5: bytes | None,
    id: int | None,
    p7: int,
    p8: bool | None,
) -> list[ListConflictsRow]: ...
@query
async def undecided_conflicts(
    session: Session, node: str | None, rule: str | None, p3: int, id: Sequence[int] | None
) -> list[UndecidedConflictsRow]: ...
