"""Writes the rows of an initial load. Whatever is not plain is left as a suspect, and mended by an ordinary change."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hawser.core.apply.tolerance import LoadTolerance
from hawser.core.base.errors import RowFaultError
from hawser.core.messages.chunks import Chunk
from hawser.core.rows.values import Row
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.mysql import markers
from hawser.site.mysql.connection import MySQL, MySQLError
from hawser.site.mysql.statements import Target

_LOCKED_AT_ONCE = 1000


class _LoadWrite(NamedTuple):
    row: Row
    current: Row | None


async def fill(
    mysql: MySQL, target: Target, chunk: Chunk, seen: int, memory: PeerStateCache, present: set[Row] | None
) -> tuple[int, tuple[Row, ...]]:
    """Gives the number of rows written, and the suspects. An insert finds any row that `present` has missed."""
    plan, width, loading = target.plan, target.plan.key_width, memory.tolerance(target.plan)
    if not loading or not loading.receives:
        raise RowFaultError("the rule is not loading")
    rows, suspects = _legible_rows(target, chunk)
    keys, held = [row[:width] for row in rows], []
    all_but_empty = present is not None and len(present) * 10 < len(keys) and present <= set(keys)
    sought = [key for key in keys if key in (present or ())] if all_but_empty else keys
    for start in range(0, len(sought), _LOCKED_AT_ONCE):
        held += await target.lock(mysql, sought[start : start + _LOCKED_AT_ONCE])
    current = {row[:width]: row for row in held}
    inserts = loading.new_rows and len(chunk.columns) == len(plan.columns)
    writes = [_LoadWrite(row, None) for key, row in zip(keys, rows, strict=True) if inserts and key not in current]
    for key, row in {key: row for key, row in zip(keys, rows, strict=True) if key in current}.items():
        write, settles = _decide(target, loading, chunk.columns, row, current.pop(key))
        writes += [write] if write else []
        suspects += [] if settles else [key]
    # The rest are spelled otherwise here.
    suspects += current
    if target.end == "shore" and (plan.constants or plan.scope.tests):
        own = {None, *await target.within_scope(mysql, [row for write in writes for row in write if row])}
        suspects += [write.row[:width] for write in writes if not own.issuperset(write)]
        writes = [write for write in writes if own.issuperset(write)]
    # A column is filled also in a row that is in conflict: no verdict would bring it.
    disputed, filled = await memory.in_conflict(plan, keys), [it.row[:width] for it in writes if it.current]
    left = disputed.difference(filled) if plan.rule.two_way else disputed
    # This end may have just emptied such a column, with that change still on its way.
    suspects += await memory.written_since(plan, filled, seen)
    unchecked, unread = memory.lacks_parents(target.table), await memory.may_go_unread(target.table)
    while True:
        writes = [write for write in writes if write.row[:width] not in left] if left else writes
        missing = [write.row[:width] for write in writes if not write.current] if plan.rule.two_way else []
        if missing:
            await mysql.rows("SAVEPOINT hawser_missing")
        refused = await _write(mysql, target, writes, unchecked, unread)
        # This end may have deleted a missing row, up to the moment at which its insert locked it.
        # Every such delete counts: the source may have seen it only as a conflict.
        if not (left := await memory.written_since(plan, missing, 0)):
            break
        await mysql.rows("ROLLBACK TO hawser_missing")
    return len(writes) - len(refused), (*suspects, *(write.row[:width] for write in refused))


def _legible_rows(target: Target, chunk: Chunk) -> tuple[list[Row], list[Row]]:
    """And the keys of the rest."""
    plan, judge, columns, width = target.plan, target.detector, chunk.columns, target.plan.key_width
    if not chunk.values:
        return [], []
    if (
        columns != (*range(width), *(at for at in plan.beyond_key if at in columns))
        or len(columns) != len(chunk.values)
        or len(set(map(len, chunk.values))) != 1
    ):
        raise RowFaultError("the chunk does not have the rule's columns")
    rows = list(zip(*chunk.values, strict=True))
    if all(map(judge.accepts, columns, chunk.values)) and not any(None in part for part in chunk.values[:width]):
        return rows, []
    legible = [None not in row[:width] and all(map(judge.accepts, columns, zip(row))) for row in rows]
    pairs = list(zip(rows, legible, strict=True))
    return [row for row, good in pairs if good], [row[:width] for row, good in pairs if not good]


def _decide(
    target: Target, loading: LoadTolerance, columns: Sequence[int], values: Row, current: Row
) -> tuple[_LoadWrite | None, bool]:
    """The write, if any, and whether the ends are then equal."""
    plan, row = target.plan, values
    if len(row) < len(current):
        given = dict(zip(columns, values, strict=True))
        row = tuple(given.get(at, value) for at, value in enumerate(current))
    result = loading.filled(current, row, target.detector.initial) if plan.rule.two_way else row
    wanted, made = plan.digest(row), plan.digest(result)
    return None if made == plan.digest(current) else _LoadWrite(result, current), made == wanted


async def _write(
    mysql: MySQL, target: Target, writes: Sequence[_LoadWrite], unchecked: bool, unread: bool
) -> list[_LoadWrite]:
    """Gives those that MySQL refuses, which it finds by halving."""
    if not writes:
        return []
    await mysql.rows("SAVEPOINT hawser_fill")
    try:
        await mysql.run(_updates(target, writes))
        async with mysql.foreign_keys(checked=not unchecked):
            inserts = target.insert(_checked(target, write.row) for write in writes if not write.current)
            await mysql.run(markers.unread(inserts) if unread else inserts)
    except (MySQLError, RowFaultError) as error:
        if isinstance(error, MySQLError) and not error.row_fault:
            raise
        await mysql.rows("ROLLBACK TO hawser_fill")
        if len(writes) == 1:
            return list(writes)
        halves = writes[: len(writes) // 2], writes[len(writes) // 2 :]
        return [it for half in halves for it in await _write(mysql, target, half, unchecked, unread)]
    return []


def _checked(target: Target, row: Row) -> Row:
    target.refuse_unfit(row)
    return row


def _updates(target: Target, writes: Sequence[_LoadWrite]) -> Iterator[str]:
    for row, current in writes:
        if current:
            changed = [at for at, value in enumerate(row) if repr(value) != repr(current[at])]
            yield target.update(current[: target.plan.key_width], changed, _checked(target, row))
