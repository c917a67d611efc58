"""One typed function for each query in db_queries.sql."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class DueSignalsRow(NamedTuple):
    kind: str
    subject: str
    ids: list[int]
    signals: list[str]


class UnfinishedWorkflowsRow(NamedTuple):
    kind: str
    subject: str


class AuditEntriesRow(NamedTuple):
    id: int
    at: datetime
    actor: str
    action: str
    node: str
    rule: str
    subject: str
    detail: str
    hash: str


class AlertsRow(NamedTuple):
    id: int
    kind: str
    node: str
    rule: str
    message: str
    raised_at: datetime
    cleared_at: datetime | None
    tell_at: datetime | None
    told: int
    tries: int
    active: bool


class ActiveAlertsRow(NamedTuple):
    kind: str
    node: str
    rule: str
    message: str


class AddResultsRow(NamedTuple):
    p1: str
    p2: int
    p3: str
    p4: int
    p5: str
    p6: int
    p7: int
    p8: int
    p9: Sequence[int]
    p10: bytes
    p11: datetime


class AddExceptionRow(NamedTuple):
    p1: str
    p2: int
    p3: int
    p4: str
    p5: str
    p6: str
    p7: int
    p8: bytes


class AddSparedRow(NamedTuple):
    p1: str
    p2: int
    p3: str
    p4: int
    p5: int
    p6: Sequence[int]
    p7: Sequence[int]


class FindResultsRow(NamedTuple):
    id: int
    node: str
    epoch: int
    origin: str
    assignment: int
    receipts: bytes
    finished_at: datetime
    exceptions: Any
    ships: Any
    retired: list[str]


class ListRejectionsRow(NamedTuple):
    number: int
    node: str
    epoch: int
    seq: int
    result: str | None
    reason: str | None
    resent: bool
    origin: str
    assignment: int
    receipts: bytes
    finished_at: datetime


class AssignmentsRow(NamedTuple):
    id: int
    node: str
    version: int
    bindings: Any
    rule: Any
    target: Any


class RunningAssignmentIdsRow(NamedTuple):
    id: int


@query
async def add_signals(session: Session, kind: str, signal: str, p3: Sequence[str]) -> None: ...
@query
async def add_conflict_signals(session: Session, signal: str, identifiers: Sequence[int]) -> None: ...
@query
async def due_signals(session: Session, workflows_at_once: int) -> list[DueSignalsRow]: ...
@query
async def drop_signals(session: Session, id: Sequence[int]) -> None: ...
@query
async def delay_signals(session: Session, id: Sequence[int]) -> None: ...
@query
async def unfinished_workflows(session: Session) -> list[UnfinishedWorkflowsRow]: ...
@query
async def audit(
    session: Session, viewer: str, action: str, node: str, name: str, subject: str, detail: str
) -> None: ...
@query
async def audit_entries(
    session: Session,
    node: str | None,
    rule: str | None,
    actor: str | None,
    p4: str | None,
    id: int | None,
    id6: int | None,
    p7: int,
) -> list[AuditEntriesRow]: ...
@query
async def may_alter_audit(session: Session) -> bool | None: ...
@query
async def raise_alert(session: Session, kind: str, node: str, rule: str, message: str) -> None: ...
@query
async def clear_alert(session: Session, kind: str, node: str | None, rule: str) -> None: ...
@query
async def alerts(
    session: Session,
    node: str | None,
    rule: str | None,
    kind: str | None,
    active: bool | None,
    before: int | None,
    limit: int,
) -> list[AlertsRow]: ...
@query
async def note_certificate(session: Session, role: str, expires_at: datetime) -> None: ...
@query
async def active_alerts(session: Session, node: str | None, kinds: str) -> list[ActiveAlertsRow]: ...
@bulk_query
async def add_results(session: Session, rows: Iterable[AddResultsRow]) -> None: ...
@bulk_query
async def add_exception(session: Session, rows: Iterable[AddExceptionRow]) -> None: ...
@bulk_query
async def add_spared(session: Session, rows: Iterable[AddSparedRow]) -> None: ...
@query
async def find_results(
    session: Session,
    row_id: int,
    rule: str | None,
    node: str | None,
    hashed: int | None,
    result: str | None,
    epoch: int | None,
    seq: int,
) -> list[FindResultsRow]: ...
@query
async def list_rejections(
    session: Session, node: str | None, rule: str | None, resent: bool, before: int | None, limit: int
) -> list[ListRejectionsRow]: ...
@query
async def assignments(session: Session, missing: Sequence[int]) -> list[AssignmentsRow]: ...
@query
async def running_assignment_ids(session: Session, node: str) -> list[RunningAssignmentIdsRow]: ...
