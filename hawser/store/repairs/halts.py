"""A rule is halted when its source was written in a way that the capture cannot follow.

A probe then compares the ends. The rule heals by itself, unless that would delete rows which a person should see first.
"""

from datetime import UTC, datetime

from hawser.core.rules.plan import Plan
from hawser.core.snapshots.healing import Healing, are_too_many_deletes, probe_delay
from hawser.core.snapshots.record import Purpose, SnapshotRecord
from hawser.store.db import journal
from hawser.store.db.database import Session
from hawser.store.repairs import repair_queries
from hawser.store.repairs.healing import begin
from hawser.store.snapshots import snapshots


async def halt(session: Session, job: SnapshotRecord, cause: str, can_heal: bool) -> None:
    """For the rule's catch-up, which the caller saves."""
    job.keeps = job.source == "shore"
    job.probes_for = cause if can_heal and (job.probes_for or not job.halt) else None
    await probe(session, job)
    step = "The ends are being compared, and it may then go on by itself. If not" if job.probes_for else "To go on"
    job.halt = (
        f"{cause} The rule's changes are kept back. {step}: hawser verify {job.rule} --node {job.node}, "
        f"and then again with --repair{' --from ship|shore' * job.two_way}."
    )
    await journal.set_alert(session, "rule_halted", job.node, job.rule, job.halt)


async def probe(session: Session, halted: SnapshotRecord) -> None:
    """Has the ends compared, unless that is under way, or has been done too often. The caller saves the job."""
    if not halted.probes_for:
        return
    jobs = await snapshots.unfinished(session, halted.node, halted.rule)
    if any(job.is_probe and job.source == halted.source for job in jobs):
        return
    delay = probe_delay(await repair_queries.count_recent_probes(session, halted.node, halted.rule))
    if delay is None or (assignment := await snapshots.running_assignment(session, halted.node, halted.rule)) is None:
        halted.probes_for = None
        return
    job = snapshots.new(assignment, Purpose.VERIFY, halted.source)
    job.healing = Healing(cause=halted.probes_for, after_halt=True)
    if delay:
        job.retry_at, job.reason = datetime.now(UTC) + delay, "Waiting, since the ends have been compared before today."
    await snapshots.add(session, [job])


async def conclude(session: Session, done: SnapshotRecord, healing: Healing, plan: Plan) -> None:
    """For a probe. A table that others refer to loses no row unasked, since the source may not have cascaded."""
    jobs = await snapshots.unfinished(session, done.node, done.rule)
    halted = next((job for job in jobs if job.probes_for and job.source == done.source), None)
    if halted is None or not done.extras:
        return
    rows = done.rows_done - done.missing + done.extra
    if done.extra and (plan.assignment.target.referenced or are_too_many_deletes(done.extra, rows)):
        await _leave_to_a_person(session, halted, done, healing)
        return
    halted.healing = halted.healing.combined_with(healing) if halted.healing else healing
    await begin(session, [halted])
    await snapshots.end_halt(session, halted)


async def _leave_to_a_person(session: Session, halted: SnapshotRecord, done: SnapshotRecord, healing: Healing) -> None:
    healing.waiting_deletes = done.extra
    halted.halt = f"{halted.probes_for} The rule's changes are kept back. {done.held_back}"
    if halted.has_new_keys:
        # The application may be filling the table again.
        halted.has_new_keys = False
        await probe(session, halted)
    await snapshots.save_and_signal(session, halted, "unblocked")
    await journal.set_alert(session, "rule_halted", done.node, done.rule, halted.halt)
