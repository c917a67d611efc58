"""Halts a rule whose source was written in a way that the capture cannot follow, and ends the halt if that is safe.

The halt is stored in the rule's catch-up. A probe, which is a verification, then compares the ends. The rule heals by
itself, unless that would delete rows which a person should see first.
"""

from datetime import UTC, datetime

from hawser.core.rules.plan import Plan
from hawser.core.snapshots import status_text
from hawser.core.snapshots.healing import Healing, are_too_many_deletes, probe_delay
from hawser.core.snapshots.record import Purpose, SnapshotRecord
from hawser.store.db import journal
from hawser.store.db.database import Session
from hawser.store.repairs import repair_queries
from hawser.store.repairs.healing import seek_all_keys
from hawser.store.snapshots import snapshots


async def halt(session: Session, catch_up: SnapshotRecord, cause: str, can_heal: bool) -> None:
    """Halts the rule, raises its alert, and starts a probe if the rule may heal. The caller saves the catch-up."""
    catch_up.keeps = catch_up.source == "shore"
    catch_up.probes_for = cause if can_heal and (catch_up.probes_for or not catch_up.halt) else None
    await start_probe(session, catch_up)
    step = "The ends are being compared, and it may then go on by itself. If not" if catch_up.probes_for else "To go on"
    from_flag = " --from ship|shore" if catch_up.two_way else ""
    catch_up.halt = (
        f"{cause} The rule's changes are kept back. {step}: hawser verify {catch_up.rule} --node {catch_up.node}, "
        f"and then again with --repair{from_flag}."
    )
    await journal.set_alert(session, "rule_halted", catch_up.node, catch_up.rule, catch_up.halt)


async def start_probe(session: Session, halted: SnapshotRecord) -> None:
    """Adds a probe for a halted catch-up, unless it has one or has had too many. The caller saves the catch-up."""
    if not halted.probes_for:
        return
    unfinished = await snapshots.unfinished(session, halted.node, halted.rule)
    if any(snapshot.is_probe and snapshot.source == halted.source for snapshot in unfinished):
        return
    delay = probe_delay(await repair_queries.count_recent_probes(session, halted.node, halted.rule))
    if delay is None or (assignment := await snapshots.running_assignment(session, halted.node, halted.rule)) is None:
        halted.probes_for = None
        return
    probe = snapshots.new(assignment, Purpose.VERIFY, halted.source)
    probe.healing = Healing(cause=halted.probes_for, after_halt=True)
    if delay:
        probe.retry_at = datetime.now(UTC) + delay
        probe.reason = "Waiting, since the ends have been compared before today."
    await snapshots.add(session, [probe])


async def conclude_probe(session: Session, probe: SnapshotRecord, healing: Healing, plan: Plan) -> None:
    """Turns the halt into a healing after its probe has finished, or leaves the deletes to a person.

    Only a person may delete from a table that others refer to, since the source may not have cascaded.
    """
    unfinished = await snapshots.unfinished(session, probe.node, probe.rule)
    halted = next((other for other in unfinished if other.probes_for and other.source == probe.source), None)
    if halted is None or not probe.extras:
        return
    target_rows = probe.rows_done - probe.missing + probe.extra
    if probe.extra and (plan.assignment.target.referenced or are_too_many_deletes(probe.extra, target_rows)):
        await _leave_to_a_person(session, halted, probe, healing)
        return
    halted.healing = halted.healing.combined_with(healing) if halted.healing else healing
    await seek_all_keys(session, [halted])
    await snapshots.end_halt(session, halted)


async def _leave_to_a_person(session: Session, halted: SnapshotRecord, probe: SnapshotRecord, healing: Healing) -> None:
    """Keeps the halt, and says in its alert which deletes a person must decide on."""
    healing.waiting_deletes = probe.extra
    halted.halt = f"{halted.probes_for} The rule's changes are kept back. {status_text.left_to_person(probe)}"
    if halted.has_new_keys:
        # The application may be filling the table again.
        halted.has_new_keys = False
        await start_probe(session, halted)
    await snapshots.save_and_signal(session, halted, "unblocked")
    await journal.set_alert(session, "rule_halted", probe.node, probe.rule, halted.halt)
