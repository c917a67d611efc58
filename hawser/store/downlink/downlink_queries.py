"""One typed function for each query in downlink_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class ShoreRow(NamedTuple):
    moves: int
    cursor: Any
    seq: int
    boundary: int | None
    fence: int | None
    state: str
    reason: str | None


class ShoreRulesRow(NamedTuple):
    sources: Any
    staged: Any | None


class DueToEmitRow(NamedTuple):
    assignment: int
    running: bool
    source: str


class UnstartedRulesRow(NamedTuple):
    rule: str


class ShoreSourcesRow(NamedTuple):
    column0: str


class EmittingRow(NamedTuple):
    id: int
    node: str
    rule: str
    version: int
    bindings: Any
    blocked: str | None
    keeps: bool


class RuleOnShoreRow(NamedTuple):
    has_stale: bool
    loading: list[str]
    disputes: list[Any]


class WrittenSinceEvidenceRow(NamedTuple):
    id: int


class StaleCopiesRow(NamedTuple):
    key_hash: bytes
    party: str | None
    baseline: bytes


class ReplaceStaleRow(NamedTuple):
    rule: str
    key_hash: bytes
    p3: Sequence[str]
    p4: Sequence[bytes]


class GrowAudienceRow(NamedTuple):
    p1: int
    p2: int
    p3: int
    p4: int
    p5: int


class KnownAudiencesRow(NamedTuple):
    id: int


class CountOwnRow(NamedTuple):
    node: str
    audience: int
    p3: int


class AddCommandsRow(NamedTuple):
    p1: int
    p2: int
    p3: str
    p4: int
    p5: int
    p6: int
    p7: int
    p8: int
    p9: int
    p10: int
    p11: bool
    p12: str
    p13: str
    p14: bytes


class AddSeenRow(NamedTuple):
    p1: str
    p2: int
    p3: str
    p4: int
    p5: int


class SeenBetweenRow(NamedTuple):
    shore_seq: int
    ship_seq: int


class FollowDeliveriesRow(NamedTuple):
    node: str


class AdvanceDeliveryRow(NamedTuple):
    received: int
    checkpoint: int
    waited_seconds: float
    emitted: int
    is_alerted: bool
    emitted_at: datetime
    received_at: datetime | None
    answered_at: datetime | None


class AnsweredPagesRow(NamedTuple):
    first_seq: int
    changes: int
    emitted_at: datetime


class OutdatedConflictsRow(NamedTuple):
    id: int


class UnfinishedBacklogsRow(NamedTuple):
    node: str
    rule: str
    pending_events: int
    pending_bytes: int
    queue_bytes: int
    oldest_business_time: str
    newest_business_time: str
    inflow: int
    ratio: float | None


class RulesWithQuotasRow(NamedTuple):
    definition: Any


class ExpiryOrdersRow(NamedTuple):
    id: int
    node: str
    rule: str
    version: int
    direction: str
    column: str
    cutoff: str
    keeps_deletes: bool
    dry_run: bool
    owner: str
    actor: str
    created_at: datetime
    through: int
    changes: int
    size_bytes: int
    finished: bool


class CountExpiryRow(NamedTuple):
    id: int
    node: str
    rule: str
    version: int
    direction: str
    column: str
    cutoff: str
    keeps_deletes: bool
    dry_run: bool
    owner: str
    actor: str
    created_at: datetime
    through: int
    changes: int
    size_bytes: int
    finished: bool


class FinishExpiriesRow(NamedTuple):
    node: str
    rule: str


class ListExpiriesRow(NamedTuple):
    id: int
    node: str
    rule: str
    version: int
    direction: str
    column: str
    cutoff: str
    keeps_deletes: bool
    dry_run: bool
    owner: str
    actor: str
    created_at: datetime
    through: int
    changes: int
    size_bytes: int
    finished: bool
    online: bool
    state: str


class ExpirableRow(NamedTuple):
    node: str
    id: int


class DropUncommittedLettersRow(NamedTuple):
    p1: str
    p2: int
    p3: str
    turn: int


class KeepLettersRow(NamedTuple):
    p1: str
    p2: int
    p3: str
    p4: int
    p5: Sequence[bytes]
    p6: Sequence[bytes]


class UnreadLettersRow(NamedTuple):
    node: str
    epoch: int
    stream: str
    turn: int
    body: bytes
    settled: int


class UnsentHeadsRow(NamedTuple):
    rule: str
    page: int
    light: bool


class NextCommandsRow(NamedTuple):
    audience: int
    page: int
    origin: str
    opens: int
    size_bytes: int
    light: bool
    rule: str
    assignment: int
    sent: int


class CommandBodiesRow(NamedTuple):
    body: bytes


class OvertakenCommandsRow(NamedTuple):
    last_seq: int
    last_freeing_seq: int


class CurrentAssignmentsRow(NamedTuple):
    rule: str
    id: int
    unreadable: bool


class ParcelsRow(NamedTuple):
    id: int
    rules: list[str]
    light: bool
    size_bytes: int


class LapsedRulesRow(NamedTuple):
    rule: str


class LapsedRow(NamedTuple):
    key_hash: bytes
    baseline: bytes


class PutLapsedRow(NamedTuple):
    p1: str
    p2: str
    p3: bytes
    baseline: bytes


class DropLapsedRow(NamedTuple):
    p1: str
    p2: str
    p3: bytes


@query
async def shore(session: Session) -> list[ShoreRow]: ...
@query
async def shore_fence(session: Session) -> int | None: ...
@query
async def shore_rules(session: Session) -> list[ShoreRulesRow]: ...
@query
async def shore_renames(session: Session) -> Any | None: ...
@query
async def set_renames(session: Session, renames: Any) -> None: ...
@query
async def move_cursor(session: Session, moves: int, cursor: Any) -> bool | None: ...
@query
async def set_shore_state(session: Session, state: str, reason: str) -> None: ...
@query
async def stage(session: Session, staged: Any) -> None: ...
@query
async def set_sources(session: Session, sources: Any) -> None: ...
@query
async def due_to_emit(session: Session) -> list[DueToEmitRow]: ...
@query
async def unstarted_rules(session: Session, node: str) -> list[UnstartedRulesRow]: ...
@query
async def shore_sources(session: Session) -> list[ShoreSourcesRow]: ...
@query
async def set_emitting(session: Session, assignments: Sequence[int], position: str) -> None: ...
@query
async def emitting(session: Session) -> list[EmittingRow]: ...
@query
async def block_emitting(session: Session, assignment: Sequence[int], unfit: str) -> None: ...
@query
async def rule_on_shore(session: Session, name: str, identities: Sequence[bytes]) -> list[RuleOnShoreRow]: ...
@query
async def written_since_evidence(
    session: Session, index_by_conflict: Sequence[int]
) -> list[WrittenSinceEvidenceRow]: ...
@query
async def stale_copies(session: Session, rule: str, by_hash: Sequence[bytes]) -> list[StaleCopiesRow]: ...
@bulk_query
async def replace_stale(session: Session, rows: Iterable[ReplaceStaleRow]) -> None: ...
@bulk_query
async def grow_audience(session: Session, rows: Iterable[GrowAudienceRow]) -> None: ...
@query
async def known_audiences(session: Session, audiences: Sequence[int]) -> list[KnownAudiencesRow]: ...
@query
async def add_members(session: Session, p1: Sequence[str], p2: Sequence[int], identifier: int, rule: str) -> None: ...
@bulk_query
async def count_own(session: Session, rows: Iterable[CountOwnRow]) -> None: ...
@bulk_query
async def add_commands(session: Session, rows: Iterable[AddCommandsRow]) -> None: ...
@query
async def add_own_writes(
    session: Session, p1: Sequence[bytes], p2: Sequence[int], p3: Sequence[str], p4: Sequence[int], p5: Sequence[int]
) -> None: ...
@bulk_query
async def add_seen(session: Session, rows: Iterable[AddSeenRow]) -> None: ...
@query
async def compact_seen(session: Session) -> None: ...
@query
async def seen_between(
    session: Session, node: str, epoch: int, rule: str, first_seq: int, last_seq: int
) -> list[SeenBetweenRow]: ...
@query
async def follow_deliveries(session: Session) -> list[FollowDeliveriesRow]: ...
@query
async def advance_delivery(session: Session, node: str) -> AdvanceDeliveryRow | None: ...
@query
async def stop_following(session: Session, node: str) -> None: ...
@query
async def clean_up_commands(session: Session, node: str) -> None: ...
@query
async def answered_pages(session: Session, origin: str, answered_seqs: Any) -> list[AnsweredPagesRow]: ...
@query
async def outdated_conflicts(session: Session, p1: Sequence[bytes]) -> list[OutdatedConflictsRow]: ...
@query
async def raise_governance(session: Session, node: str) -> None: ...
@query
async def unfinished_backlogs(
    session: Session, node: str | None, rules: Sequence[str] | None, unsent: bool
) -> list[UnfinishedBacklogsRow]: ...
@query
async def rules_with_quotas(session: Session) -> list[RulesWithQuotasRow]: ...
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
) -> int | None: ...
@query
async def expiry_orders(session: Session, node: str, direction: str) -> list[ExpiryOrdersRow]: ...
@query
async def count_expiry(
    session: Session, node: str, identifier: int, through: int, changes: int, size_bytes: int
) -> CountExpiryRow | None: ...
@query
async def finish_expiries(session: Session) -> list[FinishExpiriesRow]: ...
@query
async def list_expiries(
    session: Session,
    node: str | None,
    rule: str | None,
    id: Sequence[int] | None,
    offline_after: timedelta,
    before: int | None,
    limit: int,
) -> list[ListExpiriesRow]: ...
@query
async def expirable(session: Session, node: str | None, rule: str) -> list[ExpirableRow]: ...
@bulk_query
async def drop_uncommitted_letters(session: Session, rows: Iterable[DropUncommittedLettersRow]) -> None: ...
@bulk_query
async def keep_letters(session: Session, rows: Iterable[KeepLettersRow]) -> None: ...
@query
async def forget_letters(session: Session, p1: Sequence[str], p2: Sequence[bytes]) -> None: ...
@query
async def unread_letters(session: Session) -> list[UnreadLettersRow]: ...
@query
async def mark_sent(session: Session, node: str, p2: str, batch_rules: Sequence[str], p4: Sequence[int]) -> None: ...
@query
async def shore_boundary(session: Session) -> int | None: ...
@query
async def unsent_heads(session: Session, node: str, boundary: int) -> list[UnsentHeadsRow]: ...
@query
async def next_commands(
    session: Session, node: str, rules: Sequence[str], last_page: int, rows_at_once: int, boundary: int
) -> list[NextCommandsRow]: ...
@query
async def command_bodies(
    session: Session, p1: Sequence[int], p2: Sequence[int], p3: Sequence[str]
) -> list[CommandBodiesRow]: ...
@query
async def overtaken_commands(
    session: Session, node: str, name: str, last_seq: int, last_page: int
) -> list[OvertakenCommandsRow]: ...
@query
async def current_assignments(
    session: Session, node: str, rules: Sequence[str], level: int
) -> list[CurrentAssignmentsRow]: ...
@query
async def parcels(session: Session, node: str) -> list[ParcelsRow]: ...
@query
async def add_parcel(
    session: Session, node: str, batch_rules: Sequence[str], light: bool, last_seq: int, body: bytes
) -> int | None: ...
@query
async def parcel_slice(session: Session, id: int, p2: int, room: int) -> bytes | None: ...
@query
async def count_packed(session: Session, node: str, rule: str, merged: int, expired: int, ratio: float) -> None: ...
@query
async def lapsed_rules(session: Session, node: str, rules: Sequence[str]) -> list[LapsedRulesRow]: ...
@query
async def lapsed(session: Session, node: str, name: str, keys: Sequence[bytes]) -> list[LapsedRow]: ...
@bulk_query
async def put_lapsed(session: Session, rows: Iterable[PutLapsedRow]) -> None: ...
@bulk_query
async def drop_lapsed(session: Session, rows: Iterable[DropLapsedRow]) -> None: ...
