"""Applies changes inside an open transaction: as a set when all is as expected, else one by one in source order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from hawser.core.baseline import OUT_OF_SCOPE
from hawser.core.changes import Change, Operation
from hawser.core.errors import RowFaultError
from hawser.core.schema import TableName
from hawser.core.values import Row
from hawser.site.mysql import MySQL
from hawser.site.statements import Target
from hawser.site.text import passing_values


class Work(NamedTuple):
    target: Target
    change: Change


class _Write(NamedTuple):
    target: Target
    change: Change
    result: Row | None


class NotAsExpectedError(Exception):
    """The set needs a closer look."""


async def apply_set(mysql: MySQL, works: Sequence[Work]) -> None:
    """Locks every row, decides in memory, and writes. No write of the set may cascade into a later change's row."""
    keys: defaultdict[Target, dict[Row, None]] = defaultdict(dict)
    for target, change in works:
        keys[target][change.key] = None
    rows: dict[Target, dict[Row, Row]] = {}
    seen: dict[Target, list[Row]] = {}
    for target, wanted in keys.items():
        seen[target] = [target.reader.read(raw) for raw in await mysql.rows(target.lock(list(wanted)))]
        rows[target] = {row[: target.plan.key_width]: row for row in seen[target]}
    writes = []
    for target, change in works:
        # Keys match here only as spelled. Whatever a collation adds to that ends in a surprise or a duplicate key.
        result, needed = target.judge.decide(change, rows[target].pop(change.key, None))
        if not needed:
            raise NotAsExpectedError
        if result is not None:
            rows[target][result[: target.plan.key_width]] = result
            seen[target].append(result)
        writes.append(_Write(target, change, result))
    for target, touched in seen.items():
        await _check_scope(mysql, target, touched)
    await mysql.run(_statements(writes))


async def apply_one(mysql: MySQL, work: Work) -> None:
    target, change = work
    found = [target.reader.read(raw) for raw in await mysql.rows(target.lock([change.key]))]
    # First, so that a node learns nothing of a row that is not its own.
    await _check_scope(mysql, target, found)
    result, needed = target.judge.decide(change, found[0] if found else None)
    if needed:
        await _check_scope(mysql, target, [result] if result else [])
        await mysql.run(_in_order([_Write(target, change, result)]))


async def _check_scope(mysql: MySQL, target: Target, rows: Sequence[Row]) -> None:
    scope = target.plan.scope
    if target.plan.constants and not all(map(target.judge.owns, rows)):
        raise RowFaultError(OUT_OF_SCOPE)
    if scope.tests and rows:
        passing = await passing_values(mysql, scope, rows)
        if not all(scope.selects(row, passing) for row in rows):
            raise RowFaultError(OUT_OF_SCOPE)


def _statements(writes: Sequence[_Write]) -> Iterator[str]:
    """Each change stays one row operation, so that a trigger or a replica sees each."""
    if any(target.table.order_matters for target, _, _ in writes) or any(map(_moves_key, writes)):
        yield from _in_order(writes)
        return
    # A row's first insert can move to the front and its last delete to the back, where they join others.
    first: dict[tuple[TableName, Row], _Write] = {}
    last: dict[tuple[TableName, Row], _Write] = {}
    for write in writes:
        identity = write.target.table.name, write.change.key
        first.setdefault(identity, write)
        last[identity] = write
    inserts = [write for write in first.values() if write.change.operation == Operation.INSERT]
    deletes = [write for write in last.values() if write.change.operation == Operation.DELETE]
    moved = {write.change.seq for write in (*inserts, *deletes)}
    yield from _in_order(sorted(inserts, key=_by_rule))
    yield from _in_order([write for write in writes if write.change.seq not in moved])
    yield from _in_order(sorted(deletes, key=_by_rule))


def _by_rule(write: _Write) -> int:
    return write.change.assignment


def _moves_key(write: _Write) -> bool:
    return write.change.operation == Operation.UPDATE and write.change.columns[0] < write.target.plan.key_width


def _in_order(writes: Sequence[_Write]) -> Iterator[str]:
    for (target, operation), run in groupby(writes, lambda write: (write.target, write.change.operation)):
        if operation == Operation.INSERT:
            yield from target.insert(write.result for write in run if write.result)
        elif operation == Operation.UPDATE:
            yield from (target.update(write.change, write.result) for write in run if write.result)
        elif target.table.order_matters:
            yield from (target.delete([write.change.key]) for write in run)
        else:
            yield target.delete([write.change.key for write in run])
