"""One typed function for each query in key_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Mapping, Sequence
from decimal import Decimal

from pydantic import JsonValue

from hawser.core.rows.interleaving import KeyShare
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import query
from hawser.store.rules.rule_queries import StoredVersion


@query
async def key_share(session: Session, node: str) -> KeyShare: ...
@query
async def set_floor(session: Session, rule: str, floor: Decimal) -> list[str]: ...
@query
async def outdated_floors(session: Session) -> list[str]: ...
@query
async def interleaved_versions(session: Session) -> list[StoredVersion]: ...
@query
async def unchecked_notes(session: Session, assignments: Sequence[int]) -> list[int]: ...
@query
async def take_new_key(session: Session, table: str, lowest: Decimal, step: int, dry_run: bool) -> Decimal: ...
@query
async def shore_key_report(session: Session) -> dict[str, JsonValue]: ...
@query
async def set_shore_key_report(session: Session, report: Mapping[str, JsonValue]) -> None: ...
