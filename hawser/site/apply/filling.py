"""Writes the rows that a chunk of an initial load brings.

Only the simple cases are written here. Any other row is reported as a suspect, and an ordinary change repairs it later.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hawser.core.apply.tolerance import LoadTolerance
from hawser.core.base.errors import RowFaultError
from hawser.core.messages.chunks import Chunk
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.site.apply.broken_keys import missing_parent
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.apply.triggers import find_alteration
from hawser.site.mysql import markers
from hawser.site.mysql.connection import MySQL, MySQLError
from hawser.site.mysql.statements import TargetTable

_KEYS_PER_LOCK = 1000


class _LoadWrite(NamedTuple):
    """A row to write, and the target's current row, which is None for an insert."""

    row: Row
    current: Row | None


class LoadResult(NamedTuple):
    """How many rows of a chunk were written, and the keys whose rows may still differ."""

    written: int
    suspects: tuple[Row, ...]
    broken_key: str | None = None
    """What `missing_parent` says of the first row that MySQL has refused."""
    altered: str | None = None
    """What `find_alteration` says of the written rows."""


async def write_chunk_rows(
    mysql: MySQL, target: TargetTable, chunk: Chunk, seen: int, peer: PeerStateCache, present: set[Row] | None
) -> LoadResult:
    """Writes a chunk's rows. `present` has the target's keys in the chunk's ranges, if they have been listed."""
    plan, width = target.plan, target.plan.key_width
    tolerance = peer.tolerance(plan)
    if not tolerance or not tolerance.receives:
        raise RowFaultError("the rule is not loading")
    rows, suspects = _valid_rows(target, chunk)
    keys = [row[:width] for row in rows]
    existing = await _lock_existing(mysql, target, keys, present)
    writes, unequal = _plan_writes(target, tolerance, chunk.columns, list(zip(keys, rows, strict=True)), existing)
    suspects += unequal
    if target.end == "shore" and (plan.constants or plan.scope.tests or target.parent_tables):
        writes, out_of_scope = await _split_by_scope(mysql, target, writes)
        suspects += out_of_scope
    in_conflict = await peer.keys_in_conflict(plan, keys)
    updated = [write.row[:width] for write in writes if write.current]
    # A two-way rule fills a new column even in a row that is in conflict, because no verdict would bring the value.
    skipped = in_conflict.difference(updated) if plan.rule.two_way else in_conflict
    # This end may have just emptied such a column, with that change still on its way to the source.
    suspects += await peer.written_since(plan, updated, seen)
    result = await _write_unless_deleted(mysql, target, writes, skipped, peer)
    return result._replace(suspects=(*suspects, *result.suspects))


async def _lock_existing(
    mysql: MySQL, target: TargetTable, keys: list[Row], present: set[Row] | None
) -> dict[Row, Row]:
    """Locks the rows that the target has with those keys, and returns them by key."""
    if present is not None and len(present) * 10 < len(keys) and present <= set(keys):
        # The ranges are almost empty. If `present` has missed a row, that row's insert fails and makes it a suspect.
        keys = [key for key in keys if key in present]
    rows = []
    for start in range(0, len(keys), _KEYS_PER_LOCK):
        rows += await target.lock(mysql, keys[start : start + _KEYS_PER_LOCK])
    return {row[: target.plan.key_width]: row for row in rows}


def _plan_writes(
    target: TargetTable,
    tolerance: LoadTolerance,
    columns: Sequence[int],
    keyed_rows: Sequence[tuple[Row, Row]],
    existing: Mapping[Row, Row],
) -> tuple[list[_LoadWrite], list[Row]]:
    """Returns the inserts and updates to make, and the keys whose rows will still differ from the source's."""
    may_insert = tolerance.new_rows and len(columns) == len(target.plan.columns)
    writes = [_LoadWrite(row, None) for key, row in keyed_rows if may_insert and key not in existing]
    matched = {key: row for key, row in keyed_rows if key in existing}
    unequal = []
    for key, row in matched.items():
        write, ends_equal = _decide(target, tolerance, columns, row, existing[key])
        if write:
            writes.append(write)
        if not ends_equal:
            unequal.append(key)
    # The target has any other row under another spelling of a key in the chunk.
    return writes, unequal + [key for key in existing if key not in matched]


async def _split_by_scope(
    mysql: MySQL, target: TargetTable, writes: list[_LoadWrite]
) -> tuple[list[_LoadWrite], list[Row]]:
    """Returns the writes whose old and new rows are both in the ship's scope, and the keys of the others."""
    allowed = {None, *await target.rows_in_scope(mysql, [row for write in writes for row in write if row], locks=True)}
    out_of_scope = [write.row[: target.plan.key_width] for write in writes if not allowed.issuperset(write)]
    return [write for write in writes if allowed.issuperset(write)], out_of_scope


async def _write_unless_deleted(
    mysql: MySQL, target: TargetTable, writes: list[_LoadWrite], skipped: set[Row], peer: PeerStateCache
) -> LoadResult:
    """Writes all but the `skipped` keys. On a two-way rule, it does not insert a row that this end has deleted."""
    plan, width = target.plan, target.plan.key_width
    unchecked = peer.lacks_parents(target.table)
    skip_capture = await peer.capture_may_skip(target.table)
    while True:
        if skipped:
            writes = [write for write in writes if write.row[:width] not in skipped]
        inserted = [write.row[:width] for write in writes if not write.current] if plan.rule.two_way else []
        if inserted:
            await mysql.rows("SAVEPOINT hawser_missing")
        refused = await _write(mysql, target, writes, unchecked, skip_capture)
        # This end may have deleted a missing row, up to the moment at which the insert locked its key.
        # Every such delete counts, whatever the chunk's `seen`: the source may have seen it only as a conflict.
        if not (skipped := await peer.written_since(plan, inserted, seen=0)):
            broken_key = await missing_parent(mysql, target, *refused[0]) if refused and not unchecked else None
            keys = {write.row[:width]: None for write in refused}
            written = [write.row for write in writes if write.row[:width] not in keys] if target.table.triggers else []
            altered = await find_alteration(mysql, target, written)
            return LoadResult(len(writes) - len(refused), tuple(keys), broken_key, altered)
        await mysql.rows("ROLLBACK TO hawser_missing")


def _valid_rows(target: TargetTable, chunk: Chunk) -> tuple[list[Row], list[Row]]:
    """Returns the chunk's rows that have a whole key and values of the right types, and the keys of the others."""
    if not chunk.values:
        return [], []
    _check_columns(target.plan, chunk)
    accepts, columns, width = target.detector.accepts, chunk.columns, target.plan.key_width
    rows = list(zip(*chunk.values, strict=True))
    if all(map(accepts, columns, chunk.values)) and not any(None in part for part in chunk.values[:width]):
        return rows, []
    valid, invalid_keys = [], []
    for row in rows:
        if None not in row[:width] and all(map(accepts, columns, zip(row))):
            valid.append(row)
        else:
            invalid_keys.append(row[:width])
    return valid, invalid_keys


def _check_columns(plan: Plan, chunk: Chunk) -> None:
    """Raises unless the chunk has the key and some other columns, in the plan's order and all of one length."""
    expected = (*range(plan.key_width), *(position for position in plan.beyond_key if position in chunk.columns))
    if chunk.columns != expected or len(expected) != len(chunk.values) or len(set(map(len, chunk.values))) != 1:
        raise RowFaultError("the chunk does not have the rule's columns")


def _decide(
    target: TargetTable, tolerance: LoadTolerance, columns: Sequence[int], values: Row, current: Row
) -> tuple[_LoadWrite | None, bool]:
    """Returns the update that an existing row needs, if any, and whether the two ends are then equal."""
    plan, row = target.plan, values
    if len(row) < len(current):
        given = dict(zip(columns, values, strict=True))
        row = tuple(given.get(position, value) for position, value in enumerate(current))
    result = tolerance.filled(current, row, target.detector.initial) if plan.rule.two_way else row
    source_digest, result_digest = plan.digest(row), plan.digest(result)
    write = None if result_digest == plan.digest(current) else _LoadWrite(result, current)
    return write, result_digest == source_digest


async def _write(
    mysql: MySQL, target: TargetTable, writes: Sequence[_LoadWrite], unchecked: bool, skip_capture: bool
) -> list[_LoadWrite]:
    """Writes the rows, and returns the writes that MySQL refuses. After an error it finds them by bisection."""
    if not writes:
        return []
    await mysql.rows("SAVEPOINT hawser_fill")
    try:
        await mysql.run(_update_statements(target, writes))
        async with mysql.foreign_keys(checked=not unchecked):
            inserts = target.insert(_checked(target, write.row) for write in writes if not write.current)
            await mysql.run(markers.skipped_by_capture(inserts) if skip_capture else inserts)
    except (MySQLError, RowFaultError) as error:
        if isinstance(error, MySQLError) and not error.row_fault:
            raise
        await mysql.rows("ROLLBACK TO hawser_fill")
        if len(writes) == 1:
            return list(writes)
        halves = writes[: len(writes) // 2], writes[len(writes) // 2 :]
        return [refused for half in halves for refused in await _write(mysql, target, half, unchecked, skip_capture)]
    return []


def _checked(target: TargetTable, row: Row) -> Row:
    target.check_values(row)
    return row


def _update_statements(target: TargetTable, writes: Sequence[_LoadWrite]) -> Iterator[str]:
    for row, current in writes:
        if current:
            changed = [position for position, value in enumerate(row) if repr(value) != repr(current[position])]
            yield target.update(current[: target.plan.key_width], changed, _checked(target, row))
