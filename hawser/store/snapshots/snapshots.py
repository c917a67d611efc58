"""Creates, reads, saves and ends the snapshots in PostgreSQL. Whoever changes one holds the lock on its node's row."""

from collections.abc import Collection, Sequence
from datetime import UTC, datetime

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
from hawser.core.snapshots import status_text
from hawser.core.snapshots.record import Purpose, SnapshotRecord, SnapshotStatus
from hawser.store.db import db_queries, journal
from hawser.store.db.database import Channel, Session
from hawser.store.db.signals import SnapshotSignal, signal_conflicts, signal_snapshots
from hawser.store.snapshots import snapshot_queries
from hawser.store.snapshots.snapshot_queries import RunningAssignment, SnapshotRow

_TABLE = TypeAdapter(Table)


def from_row(row: SnapshotRow) -> SnapshotRecord:
    return SnapshotRecord.model_validate(row.job | dict(row))


def new(
    assignment: RunningAssignment, purpose: Purpose, source: End | None = None, actor: str = AUTOMATIC
) -> SnapshotRecord:
    """Returns a snapshot that is not stored yet. By default, a two-way rule is compared from the shore."""
    rule = Rule.model_validate(assignment.definition)
    source = source or ("ship" if rule.direction == "up" else "shore")
    snapshot = SnapshotRecord(
        node=assignment.node, rule=rule.name, purpose=purpose, source=source, since=assignment.id, actor=actor
    )
    snapshot.deletes = snapshot.only_given_keys
    return snapshot.bound_to(rule, _TABLE.validate_python(assignment.target))


def loads_for(assignment: RunningAssignment, required: RequiredLoad) -> list[SnapshotRecord]:
    """Returns the snapshots that carry out a load, not stored yet.

    New columns of a two-way rule are loaded both ways, because the application may have filled them on either end.
    """
    load = new(assignment, Purpose.LOAD, required.source)
    load.new_rows = required.new_rows
    load.added = required.added
    if not (load.two_way and load.added):
        return [load]
    reverse = new(assignment, Purpose.LOAD, load.target)
    reverse.added = required.added
    reverse.only_values = True
    return [reverse, load]


async def add(session: Session, records: Sequence[SnapshotRecord]) -> list[int]:
    """Stores new snapshots, and returns their ids. Each gets its workflow once both ends run its rule version."""
    if not records:
        return []
    for snapshot in records:
        snapshot.record_transition(snapshot.actor, datetime.now(UTC), status_text.transition_note(snapshot))
    ids = await snapshot_queries.add_snapshots(session, [snapshot.model_dump(mode="json") for snapshot in records])
    await wake(session, {snapshot.node for snapshot in records})
    return ids


async def running_assignment(session: Session, node: str, rule: str) -> RunningAssignment | None:
    """Returns the node's active assignment of the rule, or else the one that it is to run."""
    return next(iter(await snapshot_queries.running_assignments(session, node, rule)), None)


async def check_orphans(session: Session, node: str, rule: str, source: End) -> None:
    """Plans a repair of the rule's rows that reached the target before their parents, for when the parents are there.

    A cascade is not in the binlog. If the source deletes such a parent before the target has it, the child row would
    stay on the target.
    """
    if (assignment := await running_assignment(session, node, rule)) is None:
        return
    repair = new(assignment, Purpose.REPAIR, source)
    repair.only_orphans = True
    others = [other for other in await unfinished(session, node) if other.source == source]
    if any(_will_check_orphans(other, rule) for other in others):
        return
    parent = next((other for other in others if _brings_parents(other, repair)), None)
    if parent is None:
        await add(session, [repair])
    elif rule not in parent.early_children:
        parent.early_children.append(rule)
        await save(session, parent)


def _will_check_orphans(snapshot: SnapshotRecord, rule: str) -> bool:
    return snapshot.rule == rule and snapshot.is_filling and (snapshot.new_rows or snapshot.only_orphans)


def _brings_parents(snapshot: SnapshotRecord, child: SnapshotRecord) -> bool:
    """Returns whether the snapshot has yet to bring rows of a table that the child's table refers to."""
    loading = snapshot.loading_rule
    return loading is not None and (loading.new_rows or loading.behind) and snapshot.shore_table in child.parents


async def wake(session: Session, nodes: Collection[str] | None) -> None:
    """Signals the snapshots that can now be bound to another rule version, on those nodes or, with None, on all."""
    ids = await snapshot_queries.wake_snapshots(session, None if nodes is None else list(nodes))
    await signal_snapshots(session, "rule_changed", ids)


async def read(session: Session, identifier: int) -> SnapshotRecord:
    if (row := await snapshot_queries.snapshot(session, identifier)) is None:
        raise NotFoundError(f"There is no load or verification {identifier}. See `hawser loads list --all`.")
    return from_row(row)


async def lock(session: Session, identifier: int) -> SnapshotRecord:
    """Locks the snapshot's node, and then reads the snapshot."""
    await snapshot_queries.lock_node_of_snapshot(session, identifier)
    return await read(session, identifier)


async def unfinished(session: Session, node: str, rule: str | None = None) -> list[SnapshotRecord]:
    """Returns the node's unfinished snapshots, of one rule or of all, oldest first."""
    return list(map(from_row, await snapshot_queries.unfinished_snapshots(session, node, rule)))


async def loading_rules(session: Session, node: str) -> list[LoadingRule]:
    """Returns the differences that the appliers must expect while the node's loads and catch-ups are unfinished."""
    return [rule for snapshot in await unfinished(session, node) for rule in snapshot.loading_rules]


async def uncaptured_writes(session: Session, node: str, rule: str) -> UncapturedOn | None:
    """Returns which end may have writes that no capture has reported. None unless the rule heals or is halted."""
    catch_ups = [snapshot for snapshot in await unfinished(session, node, rule) if snapshot.purpose == Purpose.CATCH_UP]
    healings = [catch_up.healing for catch_up in catch_ups if catch_up.healing]
    if not healings:
        return UncapturedOn.UNKNOWN if any(catch_up.halt for catch_up in catch_ups) else None
    is_in_doubt = len(catch_ups) > 1 or healings[0].restored or healings[0].replayed
    if is_in_doubt or await snapshot_queries.has_unapplied_changes(session, node, rule):
        return UncapturedOn.UNKNOWN
    return UncapturedOn(catch_ups[0].source)


async def save(session: Session, snapshot: SnapshotRecord, by: str = AUTOMATIC) -> None:
    """Stores the snapshot. A change of its state or phase is recorded as made `by` that person."""
    snapshot.record_transition(by, datetime.now(UTC), status_text.transition_note(snapshot))
    await snapshot_queries.save_snapshot(session, snapshot.id, snapshot.model_dump(mode="json"))


async def save_and_signal(
    session: Session, snapshot: SnapshotRecord, signal: SnapshotSignal, by: str = AUTOMATIC
) -> None:
    """Stores a snapshot, which may have just finished, and signals its workflow if it has one."""
    if snapshot.finished_at:
        await save_finished(session, snapshot)
    else:
        await save(session, snapshot, by)
    if snapshot.followed:
        await signal_snapshots(session, signal, [snapshot.id])


async def start_over(session: Session, snapshot: SnapshotRecord) -> None:
    """Resets the snapshot's progress, and deletes its chunk requests and differences. The caller saves the snapshot."""
    snapshot.start_over()
    await snapshot_queries.forget_progress(session, snapshot.id)


async def interrupt(session: Session, snapshot: SnapshotRecord, reason: str) -> None:
    """Restarts or fails a snapshot after uncaptured writes, because what it has compared may no longer be true."""
    if snapshot.purpose == Purpose.REPAIR and snapshot.actor != AUTOMATIC:
        # The person who asked for the repair did not know of these writes.
        snapshot.fail(reason, datetime.now(UTC))
    elif snapshot.phase:
        await start_over(session, snapshot)
    await save_and_signal(session, snapshot, "interrupted")


async def unbind_stopped(session: Session, still_emitting: Collection[int]) -> None:
    """Restarts the snapshots of the assignments that the shore stops running.

    The shore drops their chunk requests, and may return to the same version before the workflow has noticed the stop.
    """
    for snapshot in map(from_row, await snapshot_queries.snapshots_of_stopped(session, list(still_emitting))):
        await start_over(session, snapshot)
        snapshot.assignment = None
        await save_and_signal(session, snapshot, "rule_changed")


async def unbind_all(session: Session, node: str) -> None:
    """Resets the node's snapshots after an end has lost its rules and its chunk requests.

    Each starts again once both ends run its rule version.
    """
    for snapshot in await unfinished(session, node):
        await start_over(session, snapshot)
        snapshot.assignment = None
        await save(session, snapshot)


async def release_waiting(session: Session, snapshot: SnapshotRecord) -> None:
    """Signals the snapshots that wait for this one."""
    waiting = await snapshot_queries.waiting_snapshots(session, snapshot.node, snapshot.id)
    await signal_snapshots(session, "unblocked", waiting)


async def cancel(session: Session, node: str, rule: str, reason: str, purpose: Purpose | None = None) -> None:
    """Cancels the rule's unfinished snapshots on the node: those of one purpose, or all."""
    for snapshot in await unfinished(session, node, rule):
        if purpose in (None, snapshot.purpose):
            snapshot.finish(SnapshotStatus.CANCELLED, datetime.now(UTC), reason)
            await save_and_signal(session, snapshot, "cancelled")


async def save_finished(session: Session, snapshot: SnapshotRecord) -> None:
    """Saves a snapshot that has just finished, updates its alerts, and releases whatever has waited for it."""
    node, rule = snapshot.node, snapshot.rule
    await save(session, snapshot)
    if snapshot.purpose == Purpose.CATCH_UP:
        await _settle_kept_changes(session, snapshot)
        await signal_conflicts(session, "unblocked", await snapshot_queries.mark_detected_due(session, node))
    await _report_end(session, snapshot)
    if snapshot.state == SnapshotStatus.DONE and snapshot.compares_everything:
        if not snapshot.is_probe:
            await _update_drift_alert(session, snapshot)
        await _end_resolved_halts(session, snapshot)
    for child in snapshot.early_children:
        await check_orphans(session, node, child, snapshot.source)
    await snapshot_queries.end_snapshot(session, snapshot.id, node, rule, snapshot.source, snapshot.purpose)
    await release_waiting(session, snapshot)
    await session.notify(Channel.POLLS, node)


async def _settle_kept_changes(session: Session, catch_up: SnapshotRecord) -> None:
    """Records the results of the changes that a blocked source has kept back for this catch-up."""
    refusal = None if catch_up.state == SnapshotStatus.DONE else "its rule ended while it was blocked on the source"
    from_ship = catch_up.source == "ship"
    await snapshot_queries.settle_kept(session, catch_up.id, catch_up.node, catch_up.rule, refusal, KEY_ONLY, from_ship)
    if not from_ship:
        await snapshot_queries.settle_shores_kept(session, catch_up.rule, refusal)


async def _report_end(session: Session, snapshot: SnapshotRecord) -> None:
    """Clears the alert of a halt, audits a healing, and raises or clears the alert of a slide."""
    node, rule = snapshot.node, snapshot.rule
    if snapshot.halt:
        await journal.set_alert(session, "rule_halted", node, rule, None)
    if snapshot.healing and snapshot.purpose == Purpose.CATCH_UP:
        detail = " ".join(filter(None, (status_text.summary(snapshot), snapshot.effect)))
        await db_queries.audit(session, AUTOMATIC, "healing.finish", node, rule, f"catch-up {snapshot.id}", detail)
    if snapshot.purpose == Purpose.SLIDE:
        has_failed = snapshot.state == SnapshotStatus.FAILED
        message = f"The target does not follow its dataset window. {snapshot.reason}" if has_failed else None
        await journal.set_alert(session, "dataset_window", node, rule, message)


async def _update_drift_alert(session: Session, snapshot: SnapshotRecord) -> None:
    """Raises or clears the alert that the ends have drifted apart, after a comparison of all rows."""
    counts = await snapshot_queries.count_differences(session, snapshot.id)
    finding = f"The ends differ in {plural(counts.unexplained, 'row')} that no conflict explains."
    parts = (
        snapshot.healing.cause if snapshot.healing else "",
        status_text.lost_warning(snapshot),
        finding,
        status_text.left_to_person(snapshot),
    )
    message = f"{' '.join(filter(None, parts))} See: hawser loads show {snapshot.id}"
    await journal.set_alert(session, "drift", snapshot.node, snapshot.rule, message if counts.unexplained else None)
    # A load or a repair may itself have fired the trigger, so only a verification can show that the ends are equal.
    if snapshot.purpose == Purpose.VERIFY and not counts.unexplained:
        await journal.set_alert(session, "trigger_changed_row", snapshot.node, snapshot.rule, None)


async def _end_resolved_halts(session: Session, snapshot: SnapshotRecord) -> None:
    """Ends the rule's halts if this comparison of all rows has repaired the target, or has found the ends equal."""
    has_repaired_all = snapshot.purpose in (Purpose.LOAD, Purpose.REPAIR) and not snapshot.only_missing
    has_found_equal = snapshot.purpose == Purpose.VERIFY and snapshot.extras and not snapshot.unmended
    if has_repaired_all or has_found_equal:
        for other in await unfinished(session, snapshot.node, snapshot.rule):
            if other.halt:
                await end_halt(session, other)


async def end_halt(session: Session, halted: SnapshotRecord) -> None:
    """Lets a halted catch-up go on, clears its alert, and cancels its probes."""
    halted.halt = halted.probes_for = None
    halted.has_new_keys = False
    await save_and_signal(session, halted, "unblocked")
    await journal.set_alert(session, "rule_halted", halted.node, halted.rule, None)
    for other in await unfinished(session, halted.node, halted.rule):
        if other.is_probe and other.source == halted.source:
            other.finish(SnapshotStatus.CANCELLED, datetime.now(UTC), "The rule is no longer halted")
            await save_and_signal(session, other, "cancelled")
