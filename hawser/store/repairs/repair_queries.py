"""One typed function for each query in repair_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from hawser.core.messages.chunks import Mismatch
from hawser.core.rules.rules import End
from hawser.core.snapshots.record import Purpose
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query
from hawser.store.snapshots.snapshot_queries import SnapshotRow

ANY_SHIP = ""
"""The node of a sought key that comes from the shore, and is for any ship whose filter selects its row."""


class DifferingColumn(NamedTuple):
    """A column, and the number of rows that differ in it."""

    name: str
    row_count: int


class OutsideParent(NamedTuple):
    """A row outside a ship's scope to which rows on that ship refer."""

    id: int
    node: str
    assignment: int | None
    identity: bytes
    key: bytes


class DueDelete(NamedTuple):
    """A row that only the target has, and that the round is to delete."""

    id: int
    key: bytes
    columns: list[str] | None
    target_values: bytes | None
    """The target's values in those columns, packed and perhaps encrypted. None if the target did not report them."""


class DueRepairCounts(NamedTuple):
    """How many of the target's rows a round is to replace, and how many to delete."""

    replaced: int
    deleted: int


class RejectedRun(NamedTuple):
    """A run of results, with the node and the seq of each of its rejections."""

    id: int
    epoch: int
    assignment: int
    receipts: bytes
    nodes: list[str]
    seqs: list[int]


class DueRowKey(NamedTuple):
    """A row that the round is to repair."""

    id: int
    key: bytes


class DueHealingCounts(NamedTuple):
    """The numbers that decide whether a healing needs a person."""

    deletes: int
    conflicts: int


@query
async def count_differing_columns(session: Session, snapshot: int, only_due: bool) -> list[DifferingColumn]: ...
@query
async def dispute_differences(session: Session, snapshot: int, two_way: bool, columns: Sequence[str]) -> None: ...
@query
async def due_deletes(session: Session, snapshot: int, after_id: int, limit: int) -> list[DueDelete]: ...
@query
async def mark_due(
    session: Session,
    snapshot: int,
    mismatches: Sequence[Mismatch],
    only_sought: bool,
    guarded_columns: Sequence[str],
    include_conflicts: bool,
    skip_catch_up_keys: bool,
) -> None: ...
@query
async def count_due(session: Session, snapshot: int) -> DueRepairCounts: ...
@query
async def add_sought_keys(
    session: Session,
    rule: str,
    source: End,
    purpose: Purpose,
    node: str,
    keys: Sequence[bytes],
    baselines: Sequence[bytes | None],
) -> None: ...
@query
async def rejected_runs(
    session: Session, after_id: int, rule: str, node: str | None, include_resent: bool
) -> list[RejectedRun]: ...
@query
async def mark_resent(
    session: Session, rule: str, nodes: Sequence[str], epochs: Sequence[int], seqs: Sequence[int]
) -> None: ...
@query
async def has_shore_rejections(session: Session, rule: str) -> bool: ...
@query
async def shore_targets(session: Session, lowercase_tables: Sequence[str]) -> list[int]: ...
@query
async def add_target_edits(session: Session, rule: str, keys: Sequence[bytes], limit: int) -> None: ...
@query
async def target_edits(session: Session, rule: str, keys: Sequence[bytes]) -> list[int]: ...
@query
async def enrolled_nodes(session: Session) -> list[str]: ...
@query
async def rules_with_healing(session: Session, node: str, cause: str) -> list[str]: ...
@query
async def rules_that_have_run(session: Session, node: str) -> list[str]: ...
@query
async def count_recent_probes(session: Session, node: str, rule: str) -> int: ...
@query
async def last_whole_comparison(session: Session, snapshot: int) -> int | None: ...
@query
async def skip_older_differences(session: Session, snapshot: int, last_comparison: int | None) -> None: ...
@query
async def due_differences(
    session: Session, snapshot: int, after_id: int, limit: int, include_missing: bool
) -> list[DueRowKey]: ...
@query
async def dispute_unsynced_rows(
    session: Session, snapshot: int, differences: Sequence[int], key_hashes: Sequence[int]
) -> None: ...
@query
async def dispute_rows_in_conflict(session: Session, snapshot: int) -> None: ...
@query
async def dispute_restored_rows(session: Session, snapshot: int, two_way: bool) -> None: ...
@query
async def count_due_for_healing(session: Session, snapshot: int) -> DueHealingCounts: ...
@query
async def skip_differences(session: Session, snapshot: int, deletes: bool, conflicts: bool) -> None: ...
@query
async def postpone_deletes(session: Session, snapshot: int) -> None: ...
@query
async def store_clock_name(session: Session) -> str: ...
@query
async def tick_store_clock(session: Session, ticks_in_mysql: int) -> int: ...
@query
async def catch_ups_without_new_keys(
    session: Session, node: str | None, rule: str, source: End
) -> list[SnapshotRow]: ...
@query
async def last_automatic_verification(session: Session, node: str, rule: str, actor: str) -> datetime | None: ...
@query
async def add_outside_parents(
    session: Session, node: str, rules: Sequence[str], identities: Sequence[bytes], keys: Sequence[bytes]
) -> None: ...
@query
async def outside_parents(session: Session, after_id: int, limit: int) -> list[OutsideParent]: ...
@query
async def forget_outside_parents(session: Session, identifiers: Sequence[int]) -> None: ...
