"""Starts the healing of rules after a gap or a restore. A healing is a catch-up for which any key may have changed."""

from collections.abc import Collection, Mapping, Sequence

import msgpack

from hawser.core.conflicts.record import AUTOMATIC
from hawser.core.rules.rules import End, Rule
from hawser.core.snapshots.healing import Healing, with_timestamp
from hawser.core.snapshots.record import Purpose, SnapshotRecord
from hawser.store.conflicts import conflict_queries, conflicts
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import PlanCache
from hawser.store.db.signals import signal_conflicts
from hawser.store.repairs import repair_queries
from hawser.store.snapshots import snapshot_queries, snapshots

_ANY_KEY = msgpack.packb(())


async def after_shore_gap(session: Session, reason: str, restored: bool) -> None:
    """Starts the healings of every ship after a gap on the shore. The caller holds every node's lock."""
    for node in await repair_queries.enrolled_nodes(session):
        if restored:
            await conflicts.expire_verdicts(session, node)
        await after_gap(session, node, "shore", Healing(cause=f"On the shore, {reason}", restored=restored))


async def after_gap(session: Session, node: str, end: End, healing: Healing, reporting_rule: str | None = None) -> None:
    """Starts the healing of a node's rules, after that end has written rows that its capture did not report.

    A ship reports a gap under each of its rules. The first report starts them all, so that parents heal before their
    children.
    """
    await _start(session, node, await _due_healings(session, node, end, healing, reporting_rule), healing)


async def after_cascade(session: Session, node: str, rules: Collection[str]) -> None:
    """Starts the healing of the rules whose rows a foreign key may have changed on the shore, but not on the node."""
    cause = "a row outside the ship's scope was deleted or given another key, and rows on board referred to it."
    healing = Healing(cause=f"On the shore, {with_timestamp(cause)}")
    due = await _due_healings(session, node, "shore", healing, None)
    await _start(session, node, {rule: catch_up for rule, catch_up in due.items() if rule in rules}, healing)


async def _start(session: Session, node: str, due: Mapping[str, SnapshotRecord], healing: Healing) -> None:
    existing = await _interrupt_snapshots(session, node, due, healing.cause)
    added = [catch_up for rule, catch_up in due.items() if rule not in existing]
    for catch_up, identifier in zip(added, await snapshots.add(session, added), strict=True):
        catch_up.id = identifier
    catch_ups = [*existing.values(), *added]
    await seek_all_keys(session, catch_ups)
    for catch_up in catch_ups:
        if catch_up.healing and catch_up.healing.restored:
            message = f"{healing.cause} The ends are being compared. See: hawser loads show {catch_up.id}"
            await journal.set_alert(session, "drift", node, catch_up.rule, message)
    await _mark_evidence_uncertain(session, node, due)
    await session.notify(Channel.POLLS, node)


async def _due_healings(
    session: Session, node: str, end: End, healing: Healing, reporting_rule: str | None
) -> dict[str, SnapshotRecord]:
    """Returns a new catch-up, not yet stored, for each rule that needs one."""
    started = set(await repair_queries.rules_with_healing(session, node, healing.cause))
    have_run = {reporting_rule, *await repair_queries.rules_that_have_run(session, node)}
    due = {}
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


async def _interrupt_snapshots(
    session: Session, node: str, due: Mapping[str, SnapshotRecord], cause: str
) -> dict[str, SnapshotRecord]:
    """Interrupts the snapshots of the rules that are to heal. Returns, by rule, the catch-ups that now also heal."""
    catch_ups = {}
    for snapshot in await snapshots.unfinished(session, node):
        new = due.get(snapshot.rule)
        if new and new.healing:
            if (snapshot.purpose, snapshot.source) == (Purpose.CATCH_UP, new.source):
                snapshot.healing = snapshot.healing.combined_with(new.healing) if snapshot.healing else new.healing
                catch_ups[snapshot.rule] = snapshot
            await snapshots.interrupt(session, snapshot, cause)
    return catch_ups


async def seek_all_keys(session: Session, catch_ups: Sequence[SnapshotRecord]) -> None:
    """Makes the catch-ups repair any key, and records the start of each healing in the audit trail."""
    for catch_up in catch_ups:
        await repair_queries.add_sought_keys(
            session, catch_up.rule, catch_up.source, catch_up.purpose, catch_up.node, [_ANY_KEY], [None]
        )
    for catch_up in catch_ups:
        if catch_up.healing:
            subject, cause = f"catch-up {catch_up.id}", catch_up.healing.cause
            await db_queries.audit(session, AUTOMATIC, "healing.start", catch_up.node, catch_up.rule, subject, cause)


async def _mark_evidence_uncertain(session: Session, node: str, due: Mapping[str, SnapshotRecord]) -> None:
    """Records in the open conflicts of the healing rules that their rows may have been written in the gap too."""
    plans = PlanCache()
    identifiers = []
    for identifier in await conflict_queries.open_conflicts_of(session, node):
        conflict = await conflicts.read(session, plans, identifier)
        if catch_up := due.get(conflict.plan.rule.name):
            uncaptured = await snapshots.uncaptured_writes(session, node, catch_up.rule)
            conflict.evidence = conflict.evidence.with_uncaptured(uncaptured)
            if catch_up.source == "shore" and conflict.undecided:
                conflict.evidence = conflict.evidence._replace(shore=None)
            await conflicts.save(session, conflict)
            identifiers.append(identifier)
    await signal_conflicts(session, "evidence_changed", identifiers)
