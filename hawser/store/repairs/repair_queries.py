"""One typed function for each query in repair_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple

from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query


class CountDifferingColumnsRow(NamedTuple):
    unnest: str
    count: int


class DueDeletesRow(NamedTuple):
    id: int
    key: bytes
    columns: list[str]
    held: bytes


class CountDueRow(NamedTuple):
    count: int
    column1: int


class RejectedRunsRow(NamedTuple):
    id: int
    epoch: int
    assignment: int
    receipts: bytes
    nodes: list[str]
    seqs: list[int]


class ShoreTargetsRow(NamedTuple):
    id: int


class TargetEditsRow(NamedTuple):
    number: int


class EnrolledNodesRow(NamedTuple):
    id: str


class RulesHealedOfRow(NamedTuple):
    rule: str


class RulesThatHaveRunRow(NamedTuple):
    rule: str


class DueDifferencesRow(NamedTuple):
    id: int
    key: bytes


class CountDueForHealingRow(NamedTuple):
    deletes: int
    conflicts: int


class CatchUpsToTellRow(NamedTuple):
    id: int
    node: str
    rule: str
    purpose: str
    source: str
    since: int
    actor: str
    state: str
    followed: bool
    keeps: bool
    assignment: int
    waits_for: int | None
    created_at: datetime
    finished_at: datetime
    job: Any


@query
async def count_differing_columns(session: Session, id: int, p2: bool) -> list[CountDifferingColumnsRow]: ...
@query
async def dispute_differences(session: Session, id: int, two_way: bool, p3: Sequence[str]) -> None: ...
@query
async def due_deletes(session: Session, id: int, after: int, keys_at_once: int) -> list[DueDeletesRow]: ...
@query
async def start_round(
    session: Session,
    id: int,
    kinds: Sequence[int],
    seeks: bool,
    guarded: Sequence[str],
    in_conflict_too: bool,
    fills_columns: bool,
) -> None: ...
@query
async def count_due(session: Session, id: int) -> list[CountDueRow]: ...
@query
async def seek(
    session: Session, rule: str, source: str, catch_up: str, node: str, p5: Sequence[bytes], baselines: Sequence[bytes]
) -> None: ...
@query
async def rejected_runs(
    session: Session, last: int, rule: str, node: str | None, again: bool
) -> list[RejectedRunsRow]: ...
@query
async def mark_resent(session: Session, rule: str, p2: Sequence[str], p3: Sequence[int], p4: Sequence[int]) -> None: ...
@query
async def has_shore_rejections(session: Session, rule: str) -> bool: ...
@query
async def shore_targets(session: Session, p1: Sequence[str]) -> list[ShoreTargetsRow]: ...
@query
async def add_target_edits(session: Session, name: str, p2: Sequence[bytes], max_target_edits: int) -> None: ...
@query
async def target_edits(session: Session, name: str, p2: Sequence[bytes]) -> list[TargetEditsRow]: ...
@query
async def enrolled_nodes(session: Session) -> list[EnrolledNodesRow]: ...
@query
async def rules_healed_of(session: Session, node: str, cause: str) -> list[RulesHealedOfRow]: ...
@query
async def rules_that_have_run(session: Session, node: str) -> list[RulesThatHaveRunRow]: ...
@query
async def count_recent_probes(session: Session, node: str, rule: str) -> int: ...
@query
async def last_whole_comparison(session: Session, id: int) -> int | None: ...
@query
async def leave_older_differences(session: Session, id: int, last: int) -> None: ...
@query
async def due_differences(
    session: Session, id: int, after: int, keys_at_once: int, of_target: bool
) -> list[DueDifferencesRow]: ...
@query
async def doubt_unsynced_rows(session: Session, id: int, p2: Sequence[int], hashes: Sequence[int]) -> None: ...
@query
async def dispute_rows_in_conflict(session: Session, id: int) -> None: ...
@query
async def doubt_restored_rows(session: Session, id: int, two_way: bool) -> None: ...
@query
async def count_due_for_healing(session: Session, id: int) -> list[CountDueForHealingRow]: ...
@query
async def hold_back_differences(session: Session, id: int, p2: bool, p3: bool) -> None: ...
@query
async def postpone_deletes(session: Session, id: int) -> None: ...
@query
async def store_clock_name(session: Session) -> str | None: ...
@query
async def tick_store_clock(session: Session, ticks: int) -> int | None: ...
@query
async def catch_ups_to_tell(session: Session, node: str | None, rule: str, source: str) -> list[CatchUpsToTellRow]: ...
@query
async def last_automatic_verification(session: Session, node: str, rule: str, automatic: str) -> datetime | None: ...
