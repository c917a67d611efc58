"""Snapshots in PostgreSQL. Whoever changes one holds the lock on its node's row."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from asyncpg import Record
from pydantic import TypeAdapter

from hawser.core.base.errors import NotFoundError
from hawser.core.base.units import plural
from hawser.core.conflicts.evidence import UncapturedOn
from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.link.protocol import LoadingRule
from hawser.core.rows.changes import KEY_ONLY
from hawser.core.rows.schema import Table
from hawser.core.rules.rules import End, Rule
from hawser.core.rules.versions import RequiredLoad
from hawser.core.snapshots.record import Purpose, SnapshotRecord, SnapshotStatus
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.signals import SnapshotSignal, signal_conflicts, signal_snapshots
from hawser.store.snapshots import snapshot_queries

_TABLE = TypeAdapter(Table)


def from_row(row: Record) -> SnapshotRecord:
    return SnapshotRecord.model_validate({**row["job"], **row})


def new(
    assignment: Record | Mapping[str, Any], purpose: Purpose, source: End | None = None, actor: str = AUTOMATIC
) -> SnapshotRecord:
    """For a row of `running_assignments`. By default, a two-way rule is compared from the shore."""
    rule = Rule.model_validate(assignment["definition"])
    source = source or ("ship" if rule.direction == "up" else "shore")
    job = SnapshotRecord(
        node=assignment["node"], rule=rule.name, purpose=purpose, source=source, since=assignment["id"], actor=actor
    )
    job.deletes = job.seeks
    return job.bound_to(rule, _TABLE.validate_python(assignment["target"]))


def loads_for(assignment: Record | Mapping[str, Any], wanted: RequiredLoad) -> list[SnapshotRecord]:
    """On a two-way rule, the application may have filled the new columns on either end."""
    job = new(assignment, Purpose.LOAD, wanted.source)
    job.new_rows, job.added = wanted.new_rows, wanted.added
    if not (job.two_way and job.added):
        return [job]
    back = new(assignment, Purpose.LOAD, job.target)
    back.added, back.only_values = wanted.added, True
    return [back, job]


async def add(session: Session, jobs: Sequence[SnapshotRecord]) -> list[int]:
    """Each gets its workflow once both ends run its version."""
    if not jobs:
        return []
    for job in jobs:
        job.note_transition(job.actor, datetime.now(UTC))
    rows = await snapshot_queries.add_snapshots(session, [job.model_dump(mode="json") for job in jobs])
    await wake(session, {job.node for job in jobs})
    return [row.id for row in rows]


async def running_assignment(session: Session, node: str, rule: str) -> Any:
    """Returns the node's active assignment of the rule, or else the one that it is to run."""
    return next(iter(await snapshot_queries.running_assignments(session, node, rule)), None)


async def check_orphans(session: Session, node: str, rule: str, source: End) -> None:
    """The target has rows of that rule whose parents were still to come. Once those are there, a repair looks at them.

    A cascade is not in the binlog. If the source deletes such a parent before the target has it, the row stays there.
    """
    if (assignment := await running_assignment(session, node, rule)) is None:
        return
    check = new(assignment, Purpose.REPAIR, source)
    check.only_orphans = True
    jobs = [job for job in await unfinished(session, node) if job.source == source]
    if any(job.rule == rule and job.fills and (job.new_rows or job.only_orphans) for job in jobs):
        return
    coming = (job for job in jobs if job.loading and (job.loading.new_rows or job.loading.behind))
    if (parent := next((job for job in coming if job.shore_table in check.parents), None)) is None:
        await add(session, [check])
    elif rule not in parent.early_children:
        parent.early_children.append(rule)
        await save(session, parent)


async def wake(session: Session, nodes: Collection[str] | None) -> None:
    """After an end has switched versions."""
    rows = await snapshot_queries.wake_snapshots(session, nodes and list(nodes))
    await signal_snapshots(session, "rule_changed", [row.id for row in rows])


async def read(session: Session, identifier: int) -> SnapshotRecord:
    if (row := await snapshot_queries.snapshot(session, identifier)) is None:
        raise NotFoundError(f"There is no load or verification {identifier}. See `hawser loads list --all`.")
    return from_row(row)


async def lock(session: Session, identifier: int) -> SnapshotRecord:
    await snapshot_queries.lock_node_of_snapshot(session, identifier)
    return await read(session, identifier)


async def unfinished(session: Session, node: str, rule: str | None = None) -> list[SnapshotRecord]:
    return list(map(from_row, await snapshot_queries.unfinished_snapshots(session, node, rule)))


async def loading(session: Session, node: str) -> list[LoadingRule]:
    return [found for job in await unfinished(session, node) for found in job.loadings]


async def unseen_writes(session: Session, node: str, rule: str) -> UncapturedOn | None:
    """Says which end may have writes that no capture has reported, while the rule heals or is halted."""
    jobs = [job for job in await unfinished(session, node, rule) if job.purpose == Purpose.CATCH_UP]
    if not (healings := [job.healing for job in jobs if job.healing]):
        return UncapturedOn.UNKNOWN if any(job.halt for job in jobs) else None
    is_in_doubt = jobs[1:] or healings[0].restored or healings[0].replayed
    if is_in_doubt or await snapshot_queries.has_unapplied_changes(session, node, rule):
        return UncapturedOn.UNKNOWN
    return UncapturedOn(jobs[0].source)


async def save(session: Session, job: SnapshotRecord, by: str = AUTOMATIC) -> None:
    """Stores the snapshot. A change of its state or phase is recorded as made `by` that person."""
    job.note_transition(by, datetime.now(UTC))
    await snapshot_queries.save_snapshot(session, job.id, job.model_dump(mode="json"))


async def save_and_signal(session: Session, job: SnapshotRecord, signal: SnapshotSignal, by: str = AUTOMATIC) -> None:
    await (end(session, job) if job.finished_at else save(session, job, by))
    if job.followed:
        await signal_snapshots(session, signal, [job.id])


async def start_over(session: Session, job: SnapshotRecord) -> None:
    job.start_over()
    await snapshot_queries.forget_progress(session, job.id)


async def interrupt(session: Session, job: SnapshotRecord, reason: str) -> None:
    """Rows have changed unseen, so what it has compared no longer holds."""
    if job.purpose == Purpose.REPAIR and job.actor != AUTOMATIC:
        # Whoever asked for it had not seen this.
        job.fail(reason, datetime.now(UTC))
    elif job.phase:
        await start_over(session, job)
    await save_and_signal(session, job, "interrupted")


async def unbind_stopped(session: Session, emitting: Collection[int]) -> None:
    """The shore drops the asks of a version that it stops, and may return to it before the workflow has looked."""
    for job in map(from_row, await snapshot_queries.snapshots_of_stopped(session, list(emitting))):
        await start_over(session, job)
        job.assignment = None
        await save_and_signal(session, job, "rule_changed")


async def unbind_all(session: Session, node: str) -> None:
    """An end has forgotten its rules and its asks. Each snapshot starts again once both ends run its version."""
    for job in await unfinished(session, node):
        await start_over(session, job)
        job.assignment = None
        await save(session, job)


async def release_waiting(session: Session, job: SnapshotRecord) -> None:
    rows = await snapshot_queries.waiting_snapshots(session, job.node, job.id)
    await signal_snapshots(session, "unblocked", [row.id for row in rows])


async def cancel(session: Session, node: str, rule: str, reason: str, purpose: Purpose | None = None) -> None:
    for job in await unfinished(session, node, rule):
        if purpose in (None, job.purpose):
            job.finish(SnapshotStatus.CANCELLED, datetime.now(UTC), reason)
            await save_and_signal(session, job, "cancelled")


async def end(session: Session, job: SnapshotRecord) -> None:
    """Saves one that has just finished, with all that follows from that."""
    await save(session, job)
    if job.purpose == Purpose.CATCH_UP:
        refusal = None if job.state == SnapshotStatus.DONE else "its rule ended while it was blocked on the source"
        await snapshot_queries.settle_kept(session, job.id, job.node, job.rule, refusal, KEY_ONLY, job.source == "ship")
        if job.source == "shore":
            await snapshot_queries.settle_shores_kept(session, job.rule, refusal)
        detected = await snapshot_queries.mark_detected_due(session, job.node)
        await signal_conflicts(session, "unblocked", [row.id for row in detected])
    if job.halt:
        await journal.set_alert(session, "rule_halted", job.node, job.rule, None)
    if job.healing and job.purpose == Purpose.CATCH_UP:
        detail = " ".join(filter(None, (job.summary, job.effect)))
        await db_queries.audit(session, AUTOMATIC, "healing.finish", job.node, job.rule, f"catch-up {job.id}", detail)
    if job.purpose == Purpose.SLIDE:
        trouble = (
            f"The target does not follow its dataset window. {job.reason}"
            if job.state == SnapshotStatus.FAILED
            else None
        )
        await journal.set_alert(session, "dataset_window", job.node, job.rule, trouble)
    if job.state == SnapshotStatus.DONE and job.is_whole:
        await _review(session, job)
    for rule in job.early_children:
        await check_orphans(session, job.node, rule, job.source)
    await snapshot_queries.end_snapshot(session, job.id, job.node, job.rule, job.source, job.purpose)
    await release_waiting(session, job)
    await session.notify(Channel.POLLS, job.node)


async def _review(session: Session, job: SnapshotRecord) -> None:
    """A whole comparison says whether the ends have drifted, and is the way back from a halt."""
    if not job.is_probe:
        (counts,) = await snapshot_queries.count_differences(session, job.id)
        found = f"The ends differ in {plural(counts.unexplained, 'row')} that no conflict explains."
        parts = job.healing.cause if job.healing else "", job.lost_warning, found, job.held_back
        message = f"{' '.join(filter(None, parts))} See: hawser loads show {job.id}"
        await journal.set_alert(session, "drift", job.node, job.rule, message if counts.unexplained else None)
    has_mended_all = job.purpose in (Purpose.LOAD, Purpose.REPAIR) and not job.only_missing
    if has_mended_all or (job.purpose == Purpose.VERIFY and job.extras and not job.unmended):
        for halted in await unfinished(session, job.node, job.rule):
            if halted.halt:
                await end_halt(session, halted)


async def end_halt(session: Session, halted: SnapshotRecord) -> None:
    halted.halt, halted.probes_for, halted.has_new_keys = None, None, False
    await save_and_signal(session, halted, "unblocked")
    await journal.set_alert(session, "rule_halted", halted.node, halted.rule, None)
    for other in await unfinished(session, halted.node, halted.rule):
        if other.is_probe and other.source == halted.source:
            other.finish(SnapshotStatus.CANCELLED, datetime.now(UTC), "The rule is no longer halted")
            await save_and_signal(session, other, "cancelled")
