"""The sentences that tell users a snapshot's state, what it has found, and what it leaves to them."""

from collections.abc import Mapping

from hawser.core.base.units import format_duration, plural
from hawser.core.rules.rules import End
from hawser.core.snapshots.healing import MAX_CONFLICTS
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord, SnapshotStatus

_MAX_NAMED = 20


def name_of(snapshot: SnapshotRecord, end: End) -> str:
    """Returns what messages for users call that end."""
    return snapshot.node if end == "ship" else "the shore"


def _describe_differences(snapshot: SnapshotRecord) -> str:
    return f"{snapshot.missing:,} missing, {snapshot.extra:,} extra, {snapshot.different:,} different"


def lost_warning(snapshot: SnapshotRecord) -> str:
    """Returns a warning that only the target still has the values of the `lost` columns, or an empty string."""
    names = ", ".join(name for name in snapshot.lost if name in snapshot.differing or not snapshot.differing)
    if not names:
        return ""
    source, target = name_of(snapshot, snapshot.source), name_of(snapshot, snapshot.target)
    return (
        f"On {source}, {names} was dropped and added again, so only {target} has its values. "
        f"Restore them on {source}: a repair replaces them only with --allow-deletes."
    )


def left_to_person(snapshot: SnapshotRecord) -> str:
    """Returns what a healing has left to a person and what that person can do, or an empty string."""
    if snapshot.healing is None:
        return ""
    command = f"hawser verify {snapshot.rule} --node {snapshot.node} --repair"
    if count := snapshot.healing.waiting_conflicts:
        from_flag = " --from ship|shore" if snapshot.two_way else ""
        return (
            f"Either end may be right about {count:,} rows, which is over {MAX_CONFLICTS:,} conflicts. "
            f"Say which is: {command}{from_flag}."
        )
    if count := snapshot.healing.waiting_deletes:
        from_flag = f" --from {snapshot.source}" if snapshot.two_way else ""
        alternative = f" To bring them back: {command} --from {snapshot.target}." if snapshot.two_way else ""
        return (
            f"Deleting {plural(count, 'row')} on {name_of(snapshot, snapshot.target)} is left to a person. "
            f"To delete them: {command}{from_flag} --allow-deletes.{alternative}"
        )
    return ""


def summary(snapshot: SnapshotRecord) -> str:
    """Returns the status for users. It goes into workflow histories, so it has no row's key."""
    if snapshot.healing and not snapshot.halt:
        return " ".join(filter(None, (snapshot.healing.cause, _describe_state(snapshot), left_to_person(snapshot))))
    return _describe_state(snapshot)


def summary_with_key(snapshot: SnapshotRecord) -> str:
    """Returns the status for the API. If rows without a parent are left, it names the constraint and key of one."""
    has_failed = snapshot.state == SnapshotStatus.FAILED and snapshot.orphans
    is_incomplete = snapshot.state == SnapshotStatus.DONE and snapshot.unmended
    if snapshot.broken_key and (has_failed or is_incomplete):
        return f"{summary(snapshot)} For one of them, {snapshot.broken_key}."
    return summary(snapshot)


def transition_note(snapshot: SnapshotRecord) -> str:
    """Returns the note for a change of state or phase, which is empty if the snapshot has simply moved on."""
    if not snapshot.id:
        return f"Its purpose is {snapshot.purpose}, from the {snapshot.source}."
    is_under_way = snapshot.state in (SnapshotStatus.RUNNING, SnapshotStatus.WAITING)
    return _describe_state(snapshot) if snapshot.reason or snapshot.halt or not is_under_way else ""


def _describe_state(snapshot: SnapshotRecord) -> str:
    match snapshot.state:
        case SnapshotStatus.WAITING if snapshot.halt:
            return snapshot.halt
        case SnapshotStatus.WAITING:
            return snapshot.reason or "Waiting for this version to become active."
        case SnapshotStatus.PAUSED:
            return f"Paused at {_describe_rows_done(snapshot)}."
        case SnapshotStatus.FAILED:
            return f"Failed: {snapshot.reason}{'' if snapshot.finished_at else ' It is tried again.'}"
        case SnapshotStatus.CANCELLED:
            return f"Cancelled: {snapshot.reason}"
        case SnapshotStatus.DONE:
            return _describe_outcome(snapshot)
    return _describe_phase(snapshot)


def _describe_phase(snapshot: SnapshotRecord) -> str:
    if snapshot.phase == Phase.RESUMING:
        return "Waiting for the source to read the table again."
    if snapshot.phase == Phase.TRIMMING:
        return "Deleting the target's rows outside the dataset window."
    if snapshot.phase != Phase.COMPARING:
        return f"Repairing {plural(snapshot.unmended, 'row')}." if snapshot.is_filling else "Checking foreign keys."
    rate, left = snapshot.rows_per_second, snapshot.seconds_left
    pace = f", {rate:,.0f} a second, {format_duration(left)} left" if rate and left is not None else ""
    return f"{'Loading' if snapshot.purpose == Purpose.LOAD else 'Comparing'}: {_describe_rows_done(snapshot)}{pace}."


def _describe_rows_done(snapshot: SnapshotRecord) -> str:
    return f"{snapshot.rows_done:,} of about {plural(max(snapshot.rows_done, snapshot.rows_total), 'row')}"


def _describe_outcome(snapshot: SnapshotRecord) -> str:
    if snapshot.purpose == Purpose.SLIDE:
        text = f"{plural(snapshot.rows_written, 'row')} entered the window, and {snapshot.rows_trimmed:,} were deleted."
    elif snapshot.only_orphans:
        text = f"Checked the rows that came before their parents, and repaired {snapshot.rows_written:,}."
    else:
        text = _describe_comparison(snapshot)
    if snapshot.rows_outside:
        text += f" Outside the dataset window, and not synced: {plural(snapshot.rows_outside, 'row')}."
    return text


def _describe_comparison(snapshot: SnapshotRecord) -> str:
    text = f"Compared {plural(snapshot.rows_done, 'row')}: {_describe_differences(snapshot)}."
    if snapshot.purpose == Purpose.LOAD:
        text = f"Loaded: {plural(snapshot.rows_done, 'row')}, of which {snapshot.rows_written:,} had to be written."
        if snapshot.extra:
            text += f" The target has {plural(snapshot.extra, 'row')} that the source lacks."
    elif (
        snapshot.purpose != Purpose.VERIFY
        and snapshot.missing + snapshot.extra + snapshot.different
        and not snapshot.unmended
    ):
        text += " All are repaired."
    if snapshot.unmended and snapshot.purpose != Purpose.VERIFY:
        text += f" The ends still differ in {plural(snapshot.unmended, 'row')}."
    if snapshot.unmended and lost_warning(snapshot):
        text += f" {lost_warning(snapshot)}"
    return text


def repair_effect(snapshot: SnapshotRecord, columns: Mapping[str, int], replaced: int, deleted: int) -> str | None:
    """Returns a sentence on what a repair replaces and deletes on the target, or None if it does neither.

    `replaced` and `deleted` count rows, and `columns` counts the replaced rows by column.
    """
    actions = []
    if replaced:
        actions.append(f"replace values in {plural(replaced, 'row')} ({_describe_columns(columns)})")
    if deleted:
        actions.append(f"{'' if snapshot.is_repair else 'with --allow-deletes '}delete {plural(deleted, 'row')}")
    if not actions:
        return None
    if snapshot.is_repair:
        subject = "the healing set out to" if snapshot.healing else "this will"
    else:
        subject = f"a repair from the {snapshot.source} would"
    return f"On {name_of(snapshot, snapshot.target)}, {subject} {' and '.join(actions)}."


def _describe_columns(rows_by_column: Mapping[str, int]) -> str:
    """Lists the columns with their numbers of rows, the largest first."""
    names = sorted(rows_by_column, key=lambda name: -rows_by_column[name])
    parts = [f"{name} in {rows_by_column[name]:,}" for name in names[:_MAX_NAMED]]
    if len(names) > _MAX_NAMED:
        parts.append("...")
    return ", ".join(parts) or "the ship's client is too old to say in which columns, or to keep them"
