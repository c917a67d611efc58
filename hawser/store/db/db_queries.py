"""One typed function for each query in db_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from hawser.core.operator.alerts import Alert
from hawser.core.operator.audit import AuditEntry
from hawser.core.rows.changes import Result
from hawser.core.rules.plan import Assignment
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class DueSignals(NamedTuple):
    """The signals that wait for one workflow: the ids of their rows, and their distinct names."""

    kind: str
    subject: str
    ids: list[int]
    signals: list[str]


class UnfinishedWorkflow(NamedTuple):
    """The two parts of a workflow's id, such as `conflict` and `42`."""

    kind: str
    subject: str


class ActiveAlert(NamedTuple):
    """An alert that has not been cleared. Its kind, node and rule identify it."""

    kind: str
    node: str | None
    rule: str | None
    message: str


class NewResultRun(NamedTuple):
    """A row for the table `results`: the receipts of a run of changes of one assignment."""

    node: str
    epoch: int
    rule: str
    assignment: int
    origin: str
    recipient_group: int | None
    first_seq: int
    last_seq: int
    key_hashes: Sequence[int]
    receipts: bytes
    finished_at: datetime


class NewResultException(NamedTuple):
    """A row for the table `exceptions`: a change or command that does not have the usual result, or has none yet."""

    node: str
    epoch: int
    seq: int
    rule: str
    result: Result | None
    reason: str | None
    conflict: int | None
    fetching: bytes | None
    """A digest of the key whose row is still to be fetched or sent."""


class NewSkippedRun(NamedTuple):
    """A row for the table `spared`: a run of skipped changes, each with its reason from `pack_reason`."""

    node: str
    epoch: int
    rule: str
    first_seq: int
    last_seq: int
    seqs: Sequence[int]
    reasons: Sequence[int]


class FoundResultRun(NamedTuple):
    """A stored run of receipts, with all that is needed to work out the results of its changes and commands."""

    id: int
    node: str
    epoch: int
    origin: str
    assignment: int
    receipts: bytes
    finished_at: datetime
    exceptions: list[list[Any]] | None
    """Each is node, seq, result, reason, conflict, and the packed reason why the change was skipped, if it was."""
    answered_through: dict[str, int] | None
    """For each ship that gets these changes as commands, the seq up to which it has answered the rule's commands."""
    retired_nodes: list[str]


class RejectionInRun(NamedTuple):
    """A rejected change or command, with a run of receipts that may contain its receipt."""

    number: int
    node: str
    epoch: int
    seq: int
    result: str
    reason: str | None
    resent: bool
    origin: str
    assignment: int
    receipts: bytes
    finished_at: datetime


@query
async def add_signals(session: Session, kind: str, signal: str, subjects: Sequence[str]) -> None: ...
@query
async def add_conflict_signals(session: Session, signal: str, conflicts: Sequence[int]) -> None: ...
@query
async def due_signals(session: Session, max_workflows: int) -> list[DueSignals]: ...
@query
async def drop_signals(session: Session, ids: Sequence[int]) -> None: ...
@query
async def delay_signals(session: Session, ids: Sequence[int]) -> None: ...
@query
async def unfinished_workflows(session: Session) -> list[UnfinishedWorkflow]: ...
@query
async def audit(
    session: Session, actor: str, action: str, node: str | None, rule: str | None, subject: str, detail: str
) -> None: ...
@query
async def audit_entries(
    session: Session,
    node: str | None,
    rule: str | None,
    actor: str | None,
    action_prefix: str | None,
    before: int | None,
    after: int | None,
    limit: int,
) -> list[AuditEntry]: ...
@query
async def may_alter_audit(session: Session) -> bool: ...
@query
async def raise_alert(session: Session, kind: str, node: str | None, rule: str | None, message: str) -> None: ...
@query
async def clear_alert(session: Session, kind: str, node: str | None, rule: str | None) -> None: ...
@query
async def alerts(
    session: Session,
    node: str | None,
    rule: str | None,
    kind: str | None,
    active: bool | None,
    before: int | None,
    limit: int,
) -> list[Alert]: ...
@query
async def record_certificate(session: Session, role: str, expires_at: datetime) -> None: ...
@query
async def active_alerts(session: Session, node: str | None, kind_pattern: str) -> list[ActiveAlert]: ...
@bulk_query
async def add_results(session: Session, rows: Iterable[NewResultRun]) -> None: ...
@bulk_query
async def add_exceptions(session: Session, rows: Iterable[NewResultException]) -> None: ...
@bulk_query
async def add_skipped(session: Session, rows: Iterable[NewSkippedRun]) -> None: ...
@query
async def find_results(
    session: Session,
    max_id: int,
    rule: str | None,
    node: str | None,
    key_hash: int | None,
    result: Result | None,
    epoch: int | None,
    seq: int | None,
) -> list[FoundResultRun]: ...
@query
async def list_rejections(
    session: Session, node: str | None, rule: str | None, with_resent: bool, before: int | None, limit: int
) -> list[RejectionInRun]: ...
@query
async def assignments(session: Session, ids: Sequence[int]) -> list[Assignment]: ...
@query
async def running_assignment_ids(session: Session, node: str) -> list[int]: ...
