"""Applies changes inside an open transaction: as a set when all is as expected, else one by one in source order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from hawser.core.baseline import OUT_OF_SCOPE, Decision, as_write
from hawser.core.changes import Change, Fate, Operation
from hawser.core.errors import RowFaultError
from hawser.core.letters import is_letter
from hawser.core.replies import Note
from hawser.core.schema import TableName
from hawser.core.values import Row
from hawser.site import markers
from hawser.site.memory import Memory
from hawser.site.mysql import FOREIGN_KEY_ERRORS, NO_PARENT_ERRORS, MySQL, MySQLError
from hawser.site.statements import Target
from hawser.site.text import identify, passing_values

_UNREAD_FROM = 20
"""Fewer rows cost less to read back than to ask about."""


class Work(NamedTuple):
    target: Target
    change: Change


class _Write(NamedTuple):
    target: Target
    change: Change
    result: Row | None


class NotAsExpectedError(Exception):
    """The set needs a closer look."""


async def apply_set(mysql: MySQL, works: Sequence[Work], memory: Memory) -> dict[int, Note]:
    """Locks every row, decides in memory, and writes. No write of the set may cascade into a later change's row."""
    keys: defaultdict[Target, dict[Row, None]] = defaultdict(dict)
    for target, change in works:
        if is_letter(change) or memory.disputed(target.plan, change) or memory.contested(target.plan, change):
            raise NotAsExpectedError
        keys[target][change.key] = None
    seen = {target: await target.lock(mysql, list(wanted)) for target, wanted in keys.items()}
    rows = {target: {row[: target.plan.key_width]: row for row in found} for target, found in seen.items()}
    writes, notes, alike = [], {}, dict[Target, bool]()

    async def spelled_alike(target: Target) -> bool:
        """Whether no key of the set, or of its rows, is another's in a different spelling."""
        if target not in alike:
            every = {key for work in works if work.target is target for key in target.plan.keys(work.change)}
            identities = await identify(
                mysql, target.plan, every.union(row[: target.plan.key_width] for row in seen[target])
            )
            alike[target] = len(set(identities.values())) == len(identities)
        return alike[target]

    for target, change in works:
        # Keys match here only as spelled. Whatever a collation adds to that ends in a surprise or a duplicate key.
        plan, current = target.plan, rows[target].pop(change.key, None)
        if plan.baseline(current) != change.baseline:
            # A row that has not been loaded yet is no surprise.
            if current or not (loading := memory.allowance(plan)) or not await spelled_alike(target):
                raise NotAsExpectedError
            decision = target.judge.decide(change, None, loading=loading)
            if decision.fate in (Fate.ALREADY, Fate.FETCHING):
                notes[change.seq] = Note(decision.fate, fetch=decision.fetch)
                continue
            if not decision.write or len(plan.keys(change)) > 1:
                raise NotAsExpectedError
            change = as_write(change, None, decision.result, plan.key_width)
            change = change._replace(columns=plan.beyond_key, values=change.values[plan.key_width :])
        target.refuse_nulls(change.columns, change.values)
        if (result := plan.result(change, current)) is not None:
            rows[target][result[: plan.key_width]] = result
            seen[target].append(result)
        writes.append(_Write(target, change, result))
    for target, touched in seen.items():
        if not await in_scope(mysql, target, touched):
            raise NotAsExpectedError
    is_unread = len(writes) >= _UNREAD_FROM and all([await _may_go_unread(target, memory) for target in seen])
    await mysql.run(markers.unread(_statements(writes)) if is_unread else _statements(writes))
    return notes


async def _may_go_unread(target: Target, memory: Memory) -> bool:
    """A ship reads back what it applies, since a chunk that it is reading may need those rows."""
    return target.end == "shore" and not target.plan.rule.two_way and await memory.may_go_unread(target.table)


async def apply_one(mysql: MySQL, work: Work, memory: Memory) -> Note:
    target, change = work
    plan, is_verdict = target.plan, change.operation == Operation.VERDICT
    found = locked = await _lock_keys(mysql, work)
    # First, so that a node learns nothing of a row that is not its own.
    if not await in_scope(mysql, target, list(filter(None, found.values()))):
        if not is_verdict or change.values:
            raise RowFaultError(OUT_OF_SCOPE)
        found = {change.key: None}
    current, *moved_onto = found.values()
    if not is_verdict and memory.disputed(plan, change):
        decision = target.judge.set_aside(change)
    elif plan.rule.two_way and moved_onto and moved_onto[0] not in (None, current):
        decision = Decision(Fate.CLASH)
    else:
        decision = target.judge.decide(change, current, memory.contested(plan, change), memory.allowance(plan))
    result = decision.result or (plan.result(change) if plan.is_whole(change) else None)
    if result and not await in_scope(mysql, target, [result]):
        raise RowFaultError(OUT_OF_SCOPE)
    reason = ""
    try:
        if decision.write:
            await _write(mysql, work, current, decision.result, memory.lacks_parents(target.table))
    except MySQLError as error:
        if error.row_fault and await _lock_keys(mysql, work) != locked:
            # A missing row cannot be locked, and the application has just inserted it.
            return await apply_one(mysql, work, memory)
        if error.code not in FOREIGN_KEY_ERRORS:
            raise
        decision, reason = target.judge.set_aside(change, Fate.UNLINKED), error.row_fault or ""
    if decision.fate == Fate.CLASH and target.end == "shore":
        await memory.dispute(plan, change)
    # Two spellings of one key are one key.
    rows = list(found.items())[1 if current and moved_onto == [current] else 0 :]
    return Note(decision.fate, reason, decision.fetch, rows)


async def _lock_keys(mysql: MySQL, work: Work) -> dict[Row, Row | None]:
    return {key: next(iter(await work.target.lock(mysql, [key])), None) for key in work.target.plan.keys(work.change)}


async def _write(mysql: MySQL, work: Work, current: Row | None, result: Row | None, unchecked: bool) -> None:
    """`unchecked`: its parent may still be on its way."""
    target, change = work
    if is_letter(change) or target.plan.baseline(current) != change.baseline:
        change = as_write(change, current, result, target.plan.key_width)
        target.judge.check(change.key, zip(change.columns, change.values, strict=True))
    target.refuse_nulls(change.columns, change.values)
    if not change.columns and change.operation == Operation.UPDATE:
        return
    statements = list(_in_order([_Write(target, change, result)]))
    try:
        await mysql.run(statements)
    except MySQLError as error:
        if error.code not in NO_PARENT_ERRORS or not unchecked or target.touches_children(change):
            raise
        async with mysql.without_foreign_keys():
            await mysql.run(statements)


async def in_scope(mysql: MySQL, target: Target, rows: list[Row]) -> bool:
    """Whether they are the node's to write. A ship takes the shore's word."""
    return target.end == "ship" or len(await within_scope(mysql, target, rows)) == len(rows)


async def within_scope(mysql: MySQL, target: Target, rows: list[Row]) -> list[Row]:
    """Those that the rule covers for this node, as far as the target can tell."""
    scope = target.plan.scope
    rows = list(filter(target.judge.owns, rows)) if target.plan.constants else rows
    if not scope.tests:
        return rows
    passing = await passing_values(mysql, scope.tests, rows)
    return [row for row in rows if scope.selects(row, passing)]


def _statements(writes: Sequence[_Write]) -> Iterator[str]:
    """Each change stays one row operation, so that a trigger or a replica sees each."""
    if any(target.table.order_matters for target, _, _ in writes) or any(map(_moves_key, writes)):
        yield from _in_order(writes)
        return
    # A row's first insert or update can move to the front and its last delete to the back, where they join others.
    first: dict[tuple[TableName, Row], _Write] = {}
    last: dict[tuple[TableName, Row], _Write] = {}
    for write in writes:
        identity = write.target.table.name, write.change.key
        first.setdefault(identity, write)
        last[identity] = write
    inserts = [write for write in first.values() if write.change.operation == Operation.INSERT]
    deletes = [write for write in last.values() if write.change.operation == Operation.DELETE]
    updates = [write for write in first.values() if write.change.operation == Operation.UPDATE]
    moved = {write.change.seq for write in (*inserts, *updates, *deletes)}
    yield from _in_order(sorted(inserts, key=_by_rule))
    yield from _joined(updates)
    yield from _in_order([write for write in writes if write.change.seq not in moved])
    yield from _in_order(sorted(deletes, key=_by_rule))


def _joined(updates: Sequence[_Write]) -> Iterator[str]:
    """Each is of another row."""
    alike: defaultdict[tuple[Target, Sequence[int]], list[_Write]] = defaultdict(list)
    for write in updates:
        alike[write.target, tuple(write.change.columns)].append(write)
    for (target, columns), writes in alike.items():
        # MySQL first makes a whole row of each, and another column's default might not do for that.
        if len(writes) > 1 and target.has_every_column:
            yield from target.update_many(columns, [write.result for write in writes if write.result])
        else:
            yield from _in_order(writes)


def _by_rule(write: _Write) -> int:
    return write.change.assignment


def _moves_key(write: _Write) -> bool:
    return write.change.operation == Operation.UPDATE and write.change.columns[0] < write.target.plan.key_width


def _in_order(writes: Sequence[_Write]) -> Iterator[str]:
    for (target, operation), run in groupby(writes, lambda write: (write.target, write.change.operation)):
        if operation == Operation.INSERT:
            yield from target.insert(write.result for write in run if write.result)
        elif operation == Operation.UPDATE:
            yield from (
                target.update(write.change.key, write.change.columns, write.result) for write in run if write.result
            )
        elif target.table.order_matters:
            yield from (target.delete([write.change.key]) for write in run)
        else:
            yield target.delete([write.change.key for write in run])
