"""One typed function for each query in node_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query


class GovernanceRow(NamedTuple):
    revision: int
    settings: Any
    paused: bool
    settings_version: int


class SettingsVersionsRow(NamedTuple):
    node: str
    version: int
    settings: Any
    previous: int
    author: str
    created_at: datetime


class UsageRow(NamedTuple):
    day: date
    node: str
    rule: str
    bytes_up: int
    bytes_down: int


class NodeIdsRow(NamedTuple):
    id: str


class EnrollingRow(NamedTuple):
    id: str
    epoch: int
    state_id: str | None
    token_hash: bytes | None
    fault: str | None
    markers: Any


class AuthenticateRow(NamedTuple):
    node: str
    epoch: int
    stamp: Any
    fault: str | None
    client_level: int | None
    first_use: bool


class LockLineageRow(NamedTuple):
    stamp: Any
    fault: str | None
    recovering: str | None
    retired: bool
    epoch: int


@query
async def governance(session: Session, node: str) -> GovernanceRow | None: ...
@query
async def add_settings(session: Session, node: str, settings: Any, previous: int, person: str) -> int | None: ...
@query
async def settings_versions(session: Session, node: str, after: int, limit: int) -> list[SettingsVersionsRow]: ...
@query
async def set_paused(session: Session, node: str, paused: bool) -> str | None: ...
@query
async def usage(
    session: Session,
    node: str | None,
    rule: str | None,
    since: date,
    until: date,
    p5: date,
    p6: str,
    p7: str,
    limit: int,
) -> list[UsageRow]: ...
@query
async def add_node(
    session: Session, node: str, attributes: Any, code_hash: bytes, code_lifetime: timedelta
) -> datetime | None: ...
@query
async def add_delivery(session: Session, node: str) -> None: ...
@query
async def lock_node(session: Session, node: str) -> bool | None: ...
@query
async def lock_named_nodes(session: Session, id: Sequence[str]) -> None: ...
@query
async def set_attributes(session: Session, node: str, attributes: Any) -> str | None: ...
@query
async def ask_rotation(session: Session, node: str) -> str | None: ...
@query
async def revoke(session: Session, node: str) -> str | None: ...
@query
async def node_ids(session: Session, after: str | None, limit: int, revoked: bool) -> list[NodeIdsRow]: ...
@query
async def has_node(session: Session, node: str) -> bool: ...
@query
async def enrolling(session: Session, code_hash: bytes, p2: bytes, p3: bytes, p4: str) -> EnrollingRow | None: ...
@query
async def enrol(session: Session, node: str, token_hash: bytes, state_id: str, epoch: int) -> None: ...
@query
async def drop_pieces(session: Session, node: str) -> None: ...
@query
async def has_inbox(session: Session, node: str) -> bool: ...
@query
async def start_epoch(session: Session, node: str, epoch: int) -> None: ...
@query
async def authenticate(session: Session, token_hash: bytes) -> AuthenticateRow | None: ...
@query
async def finish_rotation(session: Session, token_hash: bytes) -> None: ...
@query
async def offer_token(session: Session, node: str, next_token_hash: bytes) -> None: ...
@query
async def lock_lineage(session: Session, node: str) -> list[LockLineageRow]: ...
