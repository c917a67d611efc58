"""What people do with snapshots: list them, pause, resume and retry loads, and ask for verifications."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from asyncpg import Record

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
from hawser.core.snapshots.record import Purpose, SnapshotRecord, SnapshotStatus
from hawser.store.db import db_queries
from hawser.store.db.database import Session
from hawser.store.db.plans import Plans
from hawser.store.rules import rule_queries
from hawser.store.rules.assignments import OFFLINE_AFTER
from hawser.store.snapshots import chunk_requests, snapshot_queries, snapshots

_NEVER = datetime.max.replace(tzinfo=UTC)
_QUIET = timedelta(seconds=3)
_KINDS = ("missing", "extra", "different")
_FROM = {
    "pause": (SnapshotStatus.WAITING, SnapshotStatus.RUNNING, SnapshotStatus.FAILED),
    "resume": (SnapshotStatus.PAUSED,),
    "retry": (SnapshotStatus.FAILED,),
}

_VERIFY_EVERY = "7d"


def _shown(row: Record) -> Snapshot:
    job = snapshots.from_row(row)
    return Snapshot.model_validate(
        {
            **dict(job),
            "version": row["version"],
            "online": row["online"],
            "deferred": _deferral(row, job),
            "direction": "up" if job.source == "ship" else "down",
            "summary": job.summary,
            "cause": job.healing and job.healing.cause,
            "rows_per_second": job.rows_per_second,
            "seconds_left": job.seconds_left,
            "extras_sought": job.extras,
        }
    )


def _deferral(row: Record, job: SnapshotRecord) -> str | None:
    """The load of an empty table needs no window."""
    now = datetime.now(UTC)
    if job.finished_at or not job.phase or (job.progress_at and now - job.progress_at < _QUIET):
        return None
    gate = NodeSettings.model_validate(row["settings"]).gate(Rule.model_validate(row["definition"]))
    return "The node's transfer is paused." if row["paused"] else gate.wait_reason(now)


async def find(session: Session, query: SnapshotQuery) -> list[Snapshot]:
    filters = query.id or None, query.node, query.rule and [query.rule], query.purpose, None, query.before, query.limit
    return list(map(_shown, await rule_queries.list_snapshots(session, OFFLINE_AFTER, *filters)))


async def named(session: Session, identifiers: Sequence[int]) -> list[Snapshot]:
    rows = await rule_queries.list_snapshots(session, OFFLINE_AFTER, identifiers, *[None] * 6)
    return list(map(_shown, reversed(rows)))


async def current(
    session: Session,
    node: str | None,
    rules: Sequence[str] | None = None,
    purpose: Purpose | None = None,
    finished_since: datetime = _NEVER,
) -> list[Snapshot]:
    rows = await rule_queries.list_snapshots(
        session, OFFLINE_AFTER, None, node, rules, purpose, finished_since, None, None
    )
    return list(map(_shown, reversed(rows)))


async def differing_keys(session: Session, plans: Plans, identifier: int, paging: NumberPaging) -> list[DifferingKey]:
    job = await snapshots.read(session, identifier)
    shown = (await plans.one(session, job.assignment or job.since)).display_key
    return [
        DifferingKey(id=number, key=shown(chunk_requests.unpacked(key)), kind=_KINDS[mismatch], mended=mended)
        for number, key, mismatch, mended in await rule_queries.list_differences(
            session, identifier, paging.limit, paging.after
        )
    ]


async def replacements(
    session: Session, plans: Plans, identifier: int, paging: NumberPaging, viewer: str
) -> list[Replacement]:
    job, found = await snapshots.read(session, identifier), []
    if not paging.after:
        subject = f"{job.purpose.replace('_', '-')} {job.id}"
        await db_queries.audit(
            session, viewer, "evidence.view", job.node, job.rule, subject, "the values that it replaced"
        )
    for number, assignment, key, deleted, columns, held in await rule_queries.list_replaced(
        session, identifier, paging.limit, paging.after
    ):
        plan, values = await plans.one(session, assignment), chunk_requests.unpacked(session.vault.decrypt(held))
        shown = plan.display_values(dict(zip(columns, values, strict=True)))
        found.append(
            Replacement(id=number, key=plan.display_key(chunk_requests.unpacked(key)), deleted=deleted, values=shown)
        )
    return found


async def steer(session: Session, verb: SnapshotAction, selection: LoadSelection, person: str) -> list[Snapshot]:
    await rule_queries.lock_nodes(session, selection.node)
    chosen = [
        each.id
        for each in await current(session, selection.node, [selection.rule] if selection.rule else None)
        if each.state in _FROM[verb] and selection.id in (None, each.id)
    ]
    for identifier in chosen:
        job = await snapshots.read(session, identifier)
        job.go_on(datetime.now(UTC))
        job.state, job.failures = SnapshotStatus.PAUSED if verb == "pause" else job.state, 0
        await snapshots.save_and_signal(session, job, "paused" if verb == "pause" else "resumed", person)
        await db_queries.audit(
            session, person, f"load.{verb}", job.node, job.rule, f"{job.purpose} {job.id}", job.summary
        )
    return await named(session, chosen)


async def verify(session: Session, wish: Verification, person: str) -> list[Snapshot]:
    if wish.allow_deletes and not wish.repair:
        raise InvalidInputError("--allow-deletes needs --repair.")
    await rule_queries.lock_nodes(session, wish.node)
    jobs, repairs = [], wish.repair and not wish.dry_run
    for assignment in await snapshot_queries.running_assignments(session, wish.node, wish.rule):
        if assignment.state == "active":
            _check_source(Rule.model_validate(assignment.definition), wish)
            jobs.append(snapshots.new(assignment, Purpose.REPAIR if repairs else Purpose.VERIFY, wish.source, person))
            jobs[-1].deletes = wish.allow_deletes
    if not jobs:
        what = f'Rule "{wish.rule}" is not' if wish.rule else "No rule is"
        raise InvalidInputError(f"{what} active on {wish.node or 'any node'}. See `hawser status`.")
    identifiers = await snapshots.add(session, jobs)
    for job, identifier in zip(jobs, identifiers, strict=True) if repairs else ():
        detail = f"from the {job.source}, {'with' if job.deletes else 'without'} deletes"
        await db_queries.audit(session, person, "verify.repair", job.node, job.rule, f"repair {identifier}", detail)
    return await named(session, identifiers)


def _check_source(rule: Rule, wish: Verification) -> None:
    if wish.source and not rule.sent_by(wish.source):
        raise InvalidInputError(f'Rule "{rule.name}" goes {rule.direction}, so its rows come from the {rule.source}.')
    if wish.repair and rule.two_way and not wish.source:
        raise InvalidInputError(
            f'Rule "{rule.name}" goes both ways. Say whose rows are right: --from ship or --from shore.'
        )


async def start_on_schedule(session: Session) -> None:
    for rule, every in await rule_queries.scheduled_rules(session):
        await _start_due(session, rule, parse_seconds(every or _VERIFY_EVERY), Purpose.VERIFY)
    for rule, window in await rule_queries.windowed_rules(session):
        await _start_due(session, rule, slide_seconds(DatasetWindow.model_validate(window)), Purpose.SLIDE)


async def _start_due(session: Session, rule: str, every_seconds: float, purpose: Purpose) -> None:
    period = timedelta(seconds=every_seconds)

    async def due_nodes() -> set[str]:
        if purpose == Purpose.VERIFY:
            return {row.node for row in await rule_queries.due_to_verify(session, rule, period)}
        return {row.node for row in await rule_queries.due_to_slide(session, rule, period)}

    if await due_nodes():
        await rule_queries.lock_nodes(session, None)
        due = await due_nodes()
        rows = await snapshot_queries.running_assignments(session, None, rule)
        await snapshots.add(session, [snapshots.new(row, purpose) for row in rows if row.node in due])
