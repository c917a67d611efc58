"""Applies a verdict that keeps both records, on the ship, and the writes that this causes, on the shore.

See hawser/core/apply/renumbering.py.
"""

from collections.abc import Mapping

from hawser.core.apply.renumbering import SHARED_CHILD, is_renumbered, new_key_of, vacates_key
from hawser.core.apply.replies import ApplyNote
from hawser.core.apply.streams import Stream
from hawser.core.base.errors import RowFaultError
from hawser.core.messages import control
from hawser.core.rows.changes import ApplyStatus, Operation
from hawser.core.rows.schema import Table, quote
from hawser.core.rows.values import Row
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.apply.relations import DOUBTFUL_PARENT, RelationGuard
from hawser.site.apply.writes import BoundChange, apply_one
from hawser.site.mysql.connection import MySQLError
from hawser.site.mysql.ledger import as_own_writes
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.sql import RowReader, any_of, literal_writer

_VALUES_PER_QUERY = 1000
_KEY_TAKEN = "the ship already has a row under the new key"


async def apply_with_renumbering(
    shapes: TableBinder, stream: Stream, bound: BoundChange, peer: PeerStateCache, relations: RelationGuard
) -> ApplyNote:
    """Applies any one change. It leaves those that have nothing to do with a new key to `apply_one`."""
    if shapes.end == "ship" and (new_key := new_key_of(bound.change)):
        return await _keep_both(shapes, stream, bound, new_key, peer, relations)
    is_reported = shapes.end == "shore" and is_renumbered(bound.change) and bound.change.operation != Operation.INSERT
    note = await _protect_shore_record(shapes, bound, peer) if is_reported else None
    return note or await apply_one(shapes.mysql, bound, peer, relations)


async def _keep_both(
    shapes: TableBinder,
    stream: Stream,
    bound: BoundChange,
    new_key: Row,
    peer: PeerStateCache,
    relations: RelationGuard,
) -> ApplyNote:
    """Moves the ship's record to the new key, and writes the shore's under the old one. It does both or neither."""
    mysql, (target, verdict) = shapes.mysql, bound
    target.detector.validate_values(new_key, ())
    current = next(iter(await target.lock(mysql, [verdict.key])), None)
    unchanged = [(verdict.key, current)]
    if current is None or not await _is_ships_record(bound, current, relations):
        return ApplyNote(ApplyStatus.EXPIRED, rows=unchanged)
    if verdict.values and await relations.has_doubtful_parent(target, [(None, verdict.values)]):
        return ApplyNote(ApplyStatus.UNLINKED, DOUBTFUL_PARENT, rows=unchanged)
    if await target.lock(mysql, [new_key]):
        return ApplyNote(ApplyStatus.DUPLICATE, _KEY_TAKEN, rows=unchanged)
    (old,), (new,) = (target.literals_of(target.table.key, [key]) for key in (verdict.key, new_key))
    changed = {name: value for name, was, value in zip(target.table.key, old, new, strict=True) if value != was}
    await mysql.rows("SAVEPOINT hawser_renumbering")
    try:
        async with as_own_writes(mysql, stream), mysql.foreign_keys(checked=False):
            await _update_with_children(shapes, target.table, target.where([verdict.key]), changed)
        # The key is free now, and the ship's own writes to it have moved with its record.
        insert = verdict._replace(baseline=None, seen=peer.last_write(target.plan, verdict))
        note = await apply_one(mysql, bound._replace(change=insert), peer, relations)
        if note.status == ApplyStatus.APPLIED:
            peer.forget_writes(target.plan, verdict)
            return note
    except (RowFaultError, MySQLError) as error:
        if isinstance(error, MySQLError) and not error.row_fault:
            raise
        note = ApplyNote(ApplyStatus.REJECTED, str(error.row_fault if isinstance(error, MySQLError) else error))
    await mysql.rows("ROLLBACK TO hawser_renumbering")
    return note._replace(rows=unchanged)


async def _is_ships_record(bound: BoundChange, current: Row, relations: RelationGuard) -> bool:
    """Returns whether the row is still the ship's own record. Later edits do not matter, since they move with it."""
    target, verdict = bound
    if target.plan.baseline(current) == control.read(control.VerdictMessage, verdict).ship_baseline:
        return True
    # The ship never gets a record that is outside its scope.
    return not verdict.values or await relations.is_colliding(target.plan, verdict.key)


async def _update_with_children(shapes: TableBinder, table: Table, condition: str, values: Mapping[str, str]) -> None:
    """Gives columns new values, as SQL literals, and does the same in every foreign key that points to those columns.

    That is what ON UPDATE CASCADE would do, but it works under RESTRICT too, and every row is in the binlog.
    """
    mysql, followers = shapes.mysql, []
    for key in table.referrers:
        pairs = zip(key.columns, key.referenced, strict=True)
        if inherited := {own: values[name] for own, other in pairs if (name := table[other].name) in values}:
            columns = [table[name] for name in key.referenced]
            reader, writers = RowReader(columns), list(map(literal_writer, columns))
            rows = await mysql.rows(f"SELECT {reader.select_list} FROM {table.name.sql} WHERE {condition} FOR UPDATE")
            referred = sorted(
                {
                    tuple(write(value) for write, value in zip(writers, row, strict=True))
                    for row in reader.read_all(rows)
                }
            )
            followers += [
                (key.child, any_of(key.columns, referred[start : start + _VALUES_PER_QUERY]), inherited)
                for start in range(0, len(referred), _VALUES_PER_QUERY)
            ]
    # A new key is no edit, so it must not make its row the later one under last_write_wins.
    kept = {column.name: quote(column.name) for column in table.columns if column.auto_update}
    assignments = ",".join(f"{quote(name)}={value}" for name, value in (kept | dict(values)).items())
    await mysql.rows(f"UPDATE {table.name.sql} SET {assignments} WHERE {condition}")
    for child_name, children, inherited in followers:
        child = await shapes.table(child_name)
        await _update_with_children(shapes, child, children, {child[own].name: it for own, it in inherited.items()})


async def _protect_shore_record(shapes: TableBinder, bound: BoundChange, peer: PeerStateCache) -> ApplyNote | None:
    """Returns what becomes of a renumbered delete or update that must not be applied as usual, or else None."""
    target, change = bound
    plan, in_conflict = target.plan, peer.has_conflict(target.plan, change)
    rows = [] if in_conflict else await target.lock(shapes.mysql, [change.key])
    is_shared = bool(rows) and await target.in_scope(shapes.mysql, rows)
    if vacates_key(change):
        # If both ends had made the same row, the ship now lacks the shore's. A conflict brings it back.
        if not (in_conflict or (is_shared and plan.rule.two_way)):
            return ApplyNote(ApplyStatus.ALREADY)
        note = ApplyNote(ApplyStatus.CLASH)
    else:
        result = plan.result(change, rows[0]) if is_shared else None
        if not (result and any(target.changes_parent(key, rows[0], result) for key in target.table.foreign_keys)):
            return None
        note = ApplyNote(ApplyStatus.CLASH, SHARED_CHILD, fetch=not plan.is_whole(change))
    await peer.note_set_aside(plan, change)
    return note
