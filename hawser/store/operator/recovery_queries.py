"""One typed function for each query in recovery_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from hawser.core.apply.streams import Stream
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class ProgressSentToShip(NamedTuple):
    """The highest value that the shore has sent to a ship for each of these fields of `PollRequest`."""

    results: int
    received: int
    commands: int
    rules_revision: int
    config_revision: int
    barrier: int


class OrderedRecovery(NamedTuple):
    """When a recovery's code expires, and whether the ship still has a token to recover without the code."""

    code_expires_at: datetime
    by_itself: bool


class CurrentStreamRow(NamedTuple):
    """A stream of a node's current epoch, with the offsets up to which it is stored and has results."""

    node: str
    epoch: int
    name: str
    received: int
    settled: int


@query
async def restore_seen(session: Session, shore_seq: int) -> None: ...
@query
async def clear_store_went_back(session: Session) -> None: ...
@query
async def set_fault(session: Session, node: str, fault: str | None, recovering: str | None) -> None: ...
@query
async def mark_forgotten(session: Session, node: str) -> None: ...
@query
async def progress_sent_to_ship(session: Session, node: str, epoch: int) -> ProgressSentToShip | None: ...
@query
async def may_start_epoch(session: Session, node: str) -> bool: ...
@query
async def order_recovery(
    session: Session, node: str, code_hash: bytes, code_lifetime: timedelta
) -> OrderedRecovery: ...
@query
async def lock_shore_cursor(session: Session) -> None: ...
@query
async def current_streams(session: Session) -> list[CurrentStreamRow]: ...
@query
async def restart_shore(session: Session, cursor: dict[str, Any]) -> None: ...
@query
async def skip_ids(session: Session, count: int) -> None: ...
@bulk_query
async def forget_stream(session: Session, rows: Iterable[Stream]) -> None: ...
@query
async def recover_nodes_if_forgotten(session: Session) -> list[str]: ...
