"""Lists, pauses, resumes and retries snapshots for users, and starts verifications and slides."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal

from hawser.core.base.errors import InvalidInputError
from hawser.core.base.units import parse_seconds
from hawser.core.link.node_config import NodeSettings
from hawser.core.operator.loads import (
    DifferingKey,
    LoadSelection,
    Replacement,
    Snapshot,
    SnapshotAction,
    SnapshotQuery,
    Verification,
)
from hawser.core.operator.operating import NumberPaging
from hawser.core.rules.dataset import slide_seconds
from hawser.core.rules.rules import DatasetWindow, Rule
from hawser.core.snapshots import status_text
from hawser.core.snapshots.record import Purpose, SnapshotRecord, SnapshotStatus
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.db.plans import PlanCache
from hawser.store.rules import rule_queries
from hawser.store.rules.assignments import OFFLINE_AFTER
from hawser.store.rules.rule_queries import ListedSnapshot
from hawser.store.snapshots import chunk_requests, snapshot_queries, snapshots

_NEVER = datetime.max.replace(tzinfo=UTC)
_RECENT_PROGRESS = timedelta(seconds=3)
_DEFAULT_VERIFY_EVERY = "7d"
_MISMATCH_NAMES: tuple[Literal["missing", "extra", "different"], ...] = ("missing", "extra", "different")
"""What the API calls each `Mismatch`."""
_STATES_ALLOWING = {
    "pause": (SnapshotStatus.WAITING, SnapshotStatus.RUNNING, SnapshotStatus.FAILED),
    "resume": (SnapshotStatus.PAUSED,),
    "retry": (SnapshotStatus.FAILED,),
}


def _api_model(row: ListedSnapshot) -> Snapshot:
    snapshot = snapshots.from_row(row)
    return Snapshot.model_validate(
        {
            **dict(snapshot),
            "version": row.version,
            "online": row.online,
            "deferred": _deferral_reason(row, snapshot),
            "direction": "up" if snapshot.source == "ship" else "down",
            "summary": status_text.summary_with_key(snapshot),
            "cause": snapshot.healing and snapshot.healing.cause,
            "rows_per_second": snapshot.rows_per_second,
            "seconds_left": snapshot.seconds_left,
            "extras_sought": snapshot.extras,
        }
    )


def _deferral_reason(row: ListedSnapshot, snapshot: SnapshotRecord) -> str | None:
    """Returns why the node's link keeps a started snapshot from making progress, if it does.

    A snapshot that has just made progress is not deferred: the load of an empty table needs no transfer window.
    """
    now = datetime.now(UTC)
    is_moving = snapshot.progress_at and now - snapshot.progress_at < _RECENT_PROGRESS
    if snapshot.finished_at or not snapshot.phase or is_moving:
        return None
    gate = NodeSettings.model_validate(row.settings).gate(Rule.model_validate(row.definition))
    return "The node's transfer is paused." if row.paused else gate.wait_reason(now)


async def find(session: Session, query: SnapshotQuery) -> list[Snapshot]:
    """Returns one page of the snapshots that the query selects, newest first."""
    rows = await rule_queries.list_snapshots(
        session,
        OFFLINE_AFTER,
        ids=query.id or None,
        node=query.node,
        rules=[query.rule] if query.rule else None,
        purpose=query.purpose,
        before=query.before,
        limit=query.limit,
    )
    return list(map(_api_model, rows))


async def with_ids(session: Session, identifiers: Sequence[int]) -> list[Snapshot]:
    """Returns the snapshots with those ids, oldest first."""
    rows = await rule_queries.list_snapshots(session, OFFLINE_AFTER, ids=identifiers)
    return list(map(_api_model, reversed(rows)))


async def current(
    session: Session,
    node: str | None,
    rules: Sequence[str] | None = None,
    purpose: Purpose | None = None,
    finished_since: datetime = _NEVER,
) -> list[Snapshot]:
    """Returns the unfinished snapshots, and any that finished at or after `finished_since`, oldest first."""
    rows = await rule_queries.list_snapshots(
        session, OFFLINE_AFTER, node=node, rules=rules, purpose=purpose, finished_since=finished_since
    )
    return list(map(_api_model, reversed(rows)))


async def differing_keys(
    session: Session, plans: PlanCache, identifier: int, paging: NumberPaging
) -> list[DifferingKey]:
    """Returns one page of the keys whose rows a snapshot has found to differ."""
    snapshot = await snapshots.read(session, identifier)
    plan = await plans.one(session, snapshot.assignment or snapshot.since)
    return [
        DifferingKey(
            id=row.id,
            key=plan.display_key(chunk_requests.unpack_row(row.key)),
            kind=_MISMATCH_NAMES[row.mismatch],
            mended=row.repaired,
        )
        for row in await rule_queries.list_differences(session, identifier, paging.limit, paging.after)
    ]


async def replacements(
    session: Session, plans: PlanCache, identifier: int, paging: NumberPaging, viewer: str
) -> list[Replacement]:
    """Returns one page of the values that a snapshot has set out to replace. Viewing the first page is audited."""
    snapshot = await snapshots.read(session, identifier)
    if not paging.after:
        subject = f"{snapshot.purpose.replace('_', '-')} {snapshot.id}"
        await db_queries.audit(
            session, viewer, "evidence.view", snapshot.node, snapshot.rule, subject, "the values that it replaced"
        )
    page = []
    for row in await rule_queries.list_replaced(session, identifier, paging.limit, paging.after):
        plan = await plans.one(session, row.assignment)
        values = chunk_requests.unpack_row(session.vault.decrypt(row.target_values))
        displayed = plan.display_values(dict(zip(row.columns, values, strict=True)))
        key = plan.display_key(chunk_requests.unpack_row(row.key))
        page.append(Replacement(id=row.id, key=key, deleted=row.deleted, values=displayed))
    return page


async def apply_action(
    session: Session, action: SnapshotAction, selection: LoadSelection, person: str
) -> list[Snapshot]:
    """Pauses, resumes or retries the selected snapshots whose state allows it, and returns those."""
    await rule_queries.lock_nodes(session, selection.node)
    chosen = [
        listed.id
        for listed in await current(session, selection.node, [selection.rule] if selection.rule else None)
        if listed.state in _STATES_ALLOWING[action] and selection.id in (None, listed.id)
    ]
    for identifier in chosen:
        snapshot = await snapshots.read(session, identifier)
        snapshot.resume(datetime.now(UTC))
        snapshot.failures = 0
        if action == "pause":
            snapshot.state = SnapshotStatus.PAUSED
        await snapshots.save_and_signal(session, snapshot, "paused" if action == "pause" else "resumed", person)
        subject = f"{snapshot.purpose} {snapshot.id}"
        await db_queries.audit(
            session, person, f"load.{action}", snapshot.node, snapshot.rule, subject, status_text.summary(snapshot)
        )
    return await with_ids(session, chosen)


async def verify(session: Session, request: Verification, person: str) -> list[Snapshot]:
    """Starts a verification, or a repair, of each active assignment that the request selects."""
    if request.allow_deletes and not request.repair:
        raise InvalidInputError("--allow-deletes needs --repair.")
    await rule_queries.lock_nodes(session, request.node)
    purpose = Purpose.REPAIR if request.repair and not request.dry_run else Purpose.VERIFY
    records = []
    for assignment in await snapshot_queries.running_assignments(session, request.node, request.rule):
        if assignment.state == "active":
            _check_source(Rule.model_validate(assignment.definition), request)
            snapshot = snapshots.new(assignment, purpose, request.source, person)
            snapshot.deletes = request.allow_deletes
            records.append(snapshot)
    if not records:
        what = f'Rule "{request.rule}" is not' if request.rule else "No rule is"
        raise InvalidInputError(f"{what} active on {request.node or 'any node'}. See `hawser status`.")
    identifiers = await snapshots.add(session, records)
    if purpose == Purpose.REPAIR:
        for repair, identifier in zip(records, identifiers, strict=True):
            subject = f"repair {identifier}"
            detail = f"from the {repair.source}, {'with' if repair.deletes else 'without'} deletes"
            await db_queries.audit(session, person, "verify.repair", repair.node, repair.rule, subject, detail)
    return await with_ids(session, identifiers)


def _check_source(rule: Rule, request: Verification) -> None:
    """Raises if the request names an end that does not send the rule, or names none for a two-way repair."""
    if request.source and not rule.sent_by(request.source):
        raise InvalidInputError(f'Rule "{rule.name}" goes {rule.direction}, so its rows come from the {rule.source}.')
    if request.repair and rule.two_way and not request.source:
        raise InvalidInputError(
            f'Rule "{rule.name}" goes both ways. Say whose rows are right: --from ship or --from shore.'
        )


async def start_on_schedule(session: Session) -> None:
    """Starts the verifications and the slides that are due."""
    for rule, every in await rule_queries.scheduled_rules(session):
        await _start_due(session, rule, parse_seconds(every or _DEFAULT_VERIFY_EVERY), Purpose.VERIFY)
    for rule, window in await rule_queries.windowed_rules(session):
        await _start_due(session, rule, slide_seconds(DatasetWindow.model_validate(window)), Purpose.SLIDE)


async def _start_due(session: Session, rule: str, every_seconds: float, purpose: Purpose) -> None:
    period = timedelta(seconds=every_seconds)
    due_nodes = rule_queries.due_to_verify if purpose == Purpose.VERIFY else rule_queries.due_to_slide
    # The nodes are locked only if one is due, and the query is then repeated under the lock.
    if await due_nodes(session, rule, period):
        await rule_queries.lock_nodes(session, None)
        due = set(await due_nodes(session, rule, period))
        rows = await snapshot_queries.running_assignments(session, None, rule)
        await snapshots.add(session, [snapshots.new(row, purpose) for row in rows if row.node in due])
