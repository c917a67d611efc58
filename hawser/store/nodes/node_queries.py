"""One typed function for each query in node_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

from hawser.core.link.node_config import NodeConfig
from hawser.core.operator.operating import SettingsVersion, UsageEntry
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query


class EnrollingNode(NamedTuple):
    """A node as it was before the enrolment that is in progress."""

    id: str
    epoch: int
    state_id: str | None
    token_hash: bytes | None
    fault: str | None
    markers: dict[str, int | str] | None
    """The `MarkerCount` of the ship's last heartbeat."""


class TokenOwner(NamedTuple):
    """The node that a token belongs to."""

    node: str
    epoch: int
    heartbeat_number: dict[str, int | str]
    fault: str | None
    client_level: int | None
    is_next_token: bool
    """Whether this is the token that the ship has registered to replace its current one."""


class NodeRecoveryState(NamedTuple):
    """What restore detection and recovery need to know about a node."""

    stamp: dict[str, int | str]
    """The `HeartbeatNumber` of the ship's last heartbeat."""
    fault: str | None
    """A key of `restore_detection.FAULT_REASONS`."""
    recovering: str | None
    """Whether the ship is to start a new epoch: "yes", or "if_forgotten" if that depends on its next heartbeat."""
    retired: bool
    epoch: int


@query
async def node_config(session: Session, node: str) -> NodeConfig | None: ...
@query
async def add_settings(session: Session, node: str, settings: dict[str, Any], previous: int, author: str) -> int: ...
@query
async def settings_versions(session: Session, node: str, after: int, limit: int | None) -> list[SettingsVersion]: ...
@query
async def set_paused(session: Session, node: str, paused: bool) -> str | None: ...
@query
async def usage(
    session: Session,
    node: str | None,
    rule: str | None,
    since: date,
    until: date,
    after_day: date,
    after_node: str,
    after_rule: str,
    limit: int,
) -> list[UsageEntry]: ...
@query
async def add_node(
    session: Session, node: str, attributes: Mapping[str, str], code_hash: bytes, code_lifetime: timedelta
) -> datetime | None: ...
@query
async def add_delivery(session: Session, node: str) -> None: ...
@query
async def lock_node(session: Session, node: str) -> bool | None: ...
@query
async def lock_named_nodes(session: Session, nodes: Sequence[str]) -> None: ...
@query
async def set_attributes(session: Session, node: str, attributes: Mapping[str, str | None]) -> str | None: ...
@query
async def request_rotation(session: Session, node: str) -> str | None: ...
@query
async def revoke(session: Session, node: str) -> str | None: ...
@query
async def node_ids(session: Session, after: str | None, limit: int | None, with_revoked: bool) -> list[str]: ...
@query
async def has_node(session: Session, node: str) -> bool: ...
@query
async def lock_enrolling_node(
    session: Session, code_hash: bytes, old_token_hash: bytes | None, new_token_hash: bytes, state_id: str
) -> EnrollingNode | None: ...
@query
async def enrol(session: Session, node: str, token_hash: bytes, state_id: str, epoch: int) -> None: ...
@query
async def drop_fragments(session: Session, node: str) -> None: ...
@query
async def has_inbox(session: Session, node: str) -> bool: ...
@query
async def start_epoch(session: Session, node: str, epoch: int) -> None: ...
@query
async def token_owner(session: Session, token_hash: bytes) -> TokenOwner | None: ...
@query
async def finish_rotation(session: Session, token_hash: bytes) -> None: ...
@query
async def set_next_token(session: Session, node: str, token_hash: bytes) -> None: ...
@query
async def lock_recovery_state(session: Session, node: str) -> NodeRecoveryState: ...
