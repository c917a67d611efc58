"""Decides which of a node's unfinished snapshots must wait for which.

A rule runs one snapshot at a time. Parent tables get their rows before their children do, and lose them after.
"""

from __future__ import annotations

from collections.abc import Sequence

from hawser.core.snapshots.record import Purpose, SnapshotRecord


def awaited_by(snapshot: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> SnapshotRecord | None:
    """Returns the snapshot that this one must wait for before it can start or go on, if there is one."""
    if not snapshot.phase:
        return _earlier_of_rule(snapshot, unfinished) or _filling_ancestor(snapshot, unfinished)
    if snapshot.healing:
        return healing_child(snapshot, unfinished)
    return _filling_parent(snapshot, unfinished)


def released_by(snapshot: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> list[SnapshotRecord]:
    """Returns the snapshots that are waiting for this one, but no longer have to.

    A snapshot that starts over loses its place in line, and may then have to wait for those that waited for it.
    """
    current = [snapshot if other.id == snapshot.id else other for other in unfinished]
    return [other for other in current if other.waits_for == snapshot.id and awaited_by(other, current) is not snapshot]


def _earlier_of_rule(snapshot: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> SnapshotRecord | None:
    """Returns a snapshot of the same rule that must end before this one starts: one that runs, or is earlier in line.

    A load that only fills new columns goes first, so that no other snapshot takes an empty column for a difference.
    """
    for other in unfinished:
        competes = other.rule == snapshot.rule and other.since <= (snapshot.assignment or 0) and other.id != snapshot.id
        is_earlier = (not other.fills_columns, other.id) < (not snapshot.fills_columns, snapshot.id)
        if competes and other.in_line and (other.phase or is_earlier):
            return other
    return None


def _filling_ancestor(snapshot: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> SnapshotRecord | None:
    """Returns a snapshot of a parent table, or of one further up, that must bring its rows before this one starts."""
    if snapshot.purpose == Purpose.VERIFY:
        return None
    # In a cycle of foreign keys no table can be first, so those tables do not count.
    tables = {
        table
        for table in _ancestor_tables(snapshot.shore_table, unfinished)
        if snapshot.shore_table not in _ancestor_tables(table, unfinished)
    }
    return next((other for other in unfinished if other.shore_table in tables and _brings_rows(other, snapshot)), None)


def _filling_parent(snapshot: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> SnapshotRecord | None:
    """Returns a parent table's snapshot that must bring its rows before this one's foreign keys can be checked."""
    parents = (other for other in unfinished if other.rule != snapshot.rule and other.shore_table in snapshot.parents)
    return next((parent for parent in parents if _brings_rows(parent, snapshot)), None)


def healing_child(snapshot: SnapshotRecord, unfinished: Sequence[SnapshotRecord]) -> SnapshotRecord | None:
    """Returns a child table's healing that must end before this one deletes rows, which the child's may refer to."""
    ancestors = _ancestor_tables(snapshot.shore_table, unfinished)
    for other in unfinished:
        is_child = snapshot.shore_table in other.parents and other.shore_table not in ancestors
        if is_child and _are_alike(other, snapshot) and other.healing and other.in_line:
            return other
    return None


def _are_alike(one: SnapshotRecord, other: SnapshotRecord) -> bool:
    return (one.purpose, one.source) == (other.purpose, other.source)


def _brings_rows(other: SnapshotRecord, snapshot: SnapshotRecord) -> bool:
    """Returns whether `other` is still to bring rows, for the same purpose and from the same end as `snapshot`."""
    is_due = other.new_rows if other.purpose == Purpose.LOAD else other.in_line
    return _are_alike(other, snapshot) and other.is_filling and is_due


def _ancestor_tables(table: str, snapshots: Sequence[SnapshotRecord]) -> set[str]:
    """Returns the table's parents, their parents and so on, as far as those snapshots' tables lead."""
    parents = {snapshot.shore_table: snapshot.parents for snapshot in snapshots}
    reached: set[str] = set()
    frontier = {table}
    while frontier := {parent for child in frontier for parent in parents.get(child, ())} - reached:
        reached |= frontier
    return reached
