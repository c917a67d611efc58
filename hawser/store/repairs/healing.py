"""Starts the healing of a rule after a gap or a restore. A healing is a catch-up for which any key may have changed."""

from collections.abc import Mapping, Sequence

import msgpack

from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.rules.rules import End, Rule
from hawser.core.snapshots.healing import Healing
from hawser.core.snapshots.record import Purpose, SnapshotRecord
from hawser.store.conflicts import conflict_queries, conflicts
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import Plans
from hawser.store.db.signals import signal_conflicts
from hawser.store.repairs import repair_queries
from hawser.store.snapshots import snapshot_queries, snapshots

_ANY_KEY = msgpack.packb(())


async def after_shore_gap(session: Session, reason: str, restored: bool) -> None:
    """The caller holds every node's lock."""
    for (node,) in await repair_queries.enrolled_nodes(session):
        if restored:
            await conflicts.expire_verdicts(session, node)
        await after_gap(session, node, "shore", Healing(cause=f"On the shore, {reason}", restored=restored))


async def after_gap(session: Session, node: str, end: End, healing: Healing, told_by: str | None = None) -> None:
    """That end has written rows that its capture did not report.

    A ship tells this under each of its rules. The first starts them all, so that parents heal before their children.
    """
    due = await _due_healings(session, node, end, healing, told_by)
    catch_ups: dict[tuple[str, End], SnapshotRecord] = {}
    for job in await snapshots.unfinished(session, node):
        if (new := due.get(job.rule)) and new.healing:
            if (job.purpose, job.source) == (Purpose.CATCH_UP, new.source):
                job.healing = job.healing.combined_with(new.healing) if job.healing else new.healing
                catch_ups[job.rule, job.source] = job
            await snapshots.interrupt(session, job, healing.cause)
    added = [job for job in due.values() if (job.rule, job.source) not in catch_ups]
    for job, identifier in zip(added, await snapshots.add(session, added), strict=True):
        job.id = identifier
    await begin(session, jobs := [*catch_ups.values(), *added])
    for job in (each for each in jobs if each.healing and each.healing.restored):
        message = f"{healing.cause} The ends are being compared. See: hawser loads show {job.id}"
        await journal.set_alert(session, "drift", node, job.rule, message)
    await _doubt_open_conflicts(session, node, due)
    await session.notify(Channel.POLLS, node)


async def _due_healings(
    session: Session, node: str, end: End, healing: Healing, told_by: str | None
) -> dict[str, SnapshotRecord]:
    """Gives a new catch-up for each rule that needs one."""
    started = {rule for (rule,) in await repair_queries.rules_healed_of(session, node, healing.cause)}
    have_run, due = {told_by, *(rule for (rule,) in await repair_queries.rules_that_have_run(session, node))}, {}
    for assignment in await snapshot_queries.running_assignments(session, node, None):
        rule = Rule.model_validate(assignment.definition)
        if rule.name in started or (end == "ship" and rule.name not in have_run):
            continue
        if rule.sent_by(end):
            due[rule.name] = snapshots.new(assignment, Purpose.CATCH_UP, end)
            due[rule.name].healing = healing
        elif healing.restored or healing.replayed:
            due[rule.name] = snapshots.new(assignment, Purpose.CATCH_UP, rule.source)
            due[rule.name].healing = Healing(cause=healing.cause, of_target=True)
    return due


async def begin(session: Session, jobs: Sequence[SnapshotRecord]) -> None:
    """Has those catch-ups mend any key, and puts that on record."""
    for it in jobs:
        await repair_queries.seek(session, it.rule, it.source, it.purpose, it.node, [_ANY_KEY], [None])
    for it in jobs:
        if it.healing:
            await db_queries.audit(
                session, AUTOMATIC, "healing.start", it.node, it.rule, f"catch-up {it.id}", it.healing.cause
            )


async def _doubt_open_conflicts(session: Session, node: str, due: Mapping[str, SnapshotRecord]) -> None:
    """Their rows may have been written in the gap too."""
    plans, identifiers = Plans(), []
    for (identifier,) in await conflict_queries.open_conflicts_of(session, node):
        case = await conflicts.read(session, plans, identifier)
        if job := due.get(case.plan.rule.name):
            case.evidence = case.evidence.with_uncaptured(await snapshots.unseen_writes(session, node, job.rule))
            if job.source == "shore" and case.undecided:
                case.evidence = case.evidence._replace(shore=None)
            await conflicts.save(session, case)
            identifiers.append(identifier)
    await signal_conflicts(session, "evidence_changed", identifiers)
