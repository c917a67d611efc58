"""Which snapshot of a node goes first: one at a time for each rule, and parents before their children."""

from __future__ import annotations

from collections.abc import Sequence

from hawser.core.snapshots.record import Purpose, SnapshotRecord


def awaited_by(job: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> SnapshotRecord | None:
    if job.phase and job.healing:
        return healing_child(job, unfinished)
    return filling_parent(job, unfinished) if job.phase else ahead_of(job, unfinished)


def released_by(job: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> list[SnapshotRecord]:
    """Those that wait for it and no longer have to: one that starts over loses its place, and may now wait for them."""
    jobs = [job if other.id == job.id else other for other in unfinished]
    return [other for other in jobs if other.waits_for == job.id and awaited_by(other, jobs) is not job]


def ahead_of(job: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> SnapshotRecord | None:
    """One that must end, or at least bring its rows, before this one starts.

    A load that only fills new columns goes first, so that no other takes an empty column for a difference.
    """
    for other in unfinished:
        applies = other.rule == job.rule and other.since <= (job.assignment or 0) and other.id != job.id
        is_earlier = (not other.fills_columns, other.id) < (not job.fills_columns, job.id)
        if applies and other.in_line and (other.phase or is_earlier):
            return other
    if job.purpose == Purpose.VERIFY:
        return None
    # In a cycle nobody can be first.
    elders = {
        table
        for table in _ancestors(job.shore_table, unfinished)
        if job.shore_table not in _ancestors(table, unfinished)
    }
    return next((other for other in unfinished if other.shore_table in elders and _brings_rows(other, job)), None)


def filling_parent(job: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> SnapshotRecord | None:
    """One that must bring its rows before this one's foreign keys can be checked."""
    others = (other for other in unfinished if other.rule != job.rule and other.shore_table in job.parents)
    return next((other for other in others if _brings_rows(other, job)), None)


def healing_child(job: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> SnapshotRecord | None:
    """One that must end before this one deletes rows, since its own may refer to those."""
    elders = _ancestors(job.shore_table, unfinished)
    children = (other for other in unfinished if job.shore_table in other.parents and other.shore_table not in elders)
    alike = (other for other in children if (other.purpose, other.source) == (job.purpose, job.source))
    return next((other for other in alike if other.healing and other.in_line), None)


def _brings_rows(other: SnapshotRecord, job: SnapshotRecord) -> bool:
    alike = (other.purpose, other.source) == (job.purpose, job.source)
    return alike and other.fills and (other.new_rows if other.purpose == Purpose.LOAD else other.in_line)


def _ancestors(table: str, jobs: Sequence[SnapshotRecord]) -> set[str]:
    parents = {job.shore_table: job.parents for job in jobs}
    reached: set[str] = set()
    frontier = {table}
    while frontier := {parent for child in frontier for parent in parents.get(child, ())} - reached:
        reached |= frontier
    return reached
