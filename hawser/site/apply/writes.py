"""Applies changes inside an open transaction: as a set when all is as expected, else one by one in source order."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from hawser.core.apply.cascades import is_unchecked
from hawser.core.apply.detector import OUT_OF_SCOPE, ApplyDecision, as_write
from hawser.core.apply.replies import Note
from hawser.core.base.errors import RowFaultError
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import BEFORE_PARENT, SET_ASIDE, ApplyStatus, Change, Operation
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.apply.relations import DOUBTFUL_PARENT, UNSEEN_BELOW, Relations
from hawser.site.mysql import markers
from hawser.site.mysql.connection import DUPLICATE_ERRORS, FOREIGN_KEY_ERRORS, NO_PARENT_ERRORS, MySQL, MySQLError
from hawser.site.mysql.statements import Target
from hawser.site.mysql.text import identify

_UNREAD_FROM = 20
"""Fewer rows cost less to read back than to ask about."""


class Work(NamedTuple):
    target: Target
    change: Change


class _Write(NamedTuple):
    target: Target
    change: Change
    result: Row | None
    current: Row | None = None


class NotAsExpectedError(Exception):
    """The set needs a closer look."""


async def apply_set(
    mysql: MySQL, works: Sequence[Work], memory: PeerStateCache, relations: Relations
) -> dict[int, Note]:
    """Locks every row, decides in memory, and writes. No write of the set may cascade into a later change's row.

    Either all of its changes were made with foreign keys checked, or none.
    """
    keys: defaultdict[Target, dict[Row, None]] = defaultdict(dict)
    for target, change in works:
        if is_control_message(change) or memory.disputed(target.plan, change) or memory.contested(target.plan, change):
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
            if current or not (loading := memory.tolerance_for(plan, change)) or not await spelled_alike(target):
                raise NotAsExpectedError
            decision = target.detector.decide(change, None, loading=loading)
            if decision.status in (ApplyStatus.ALREADY, ApplyStatus.FETCHING):
                notes[change.seq] = Note(decision.status, fetch=decision.fetch)
                continue
            if not decision.write or len(plan.keys(change)) > 1:
                raise NotAsExpectedError
            change = as_write(change, None, decision.result, plan.key_width)
            change = change._replace(columns=plan.beyond_key, values=change.values[plan.key_width :])
        if (result := plan.result(change, current)) is not None:
            target.refuse_unfit(result)
            rows[target][result[: plan.key_width]] = result
            seen[target].append(result)
        writes.append(_Write(target, change, result, current))
    for target, touched in seen.items():
        if not await target.in_scope(mysql, touched):
            raise NotAsExpectedError
    deleting = dict.fromkeys(write.target for write in writes if write.result is None)
    if any([await relations.new_columns.later_version(it) for it in deleting]) or await _harms_relatives(
        writes, relations
    ):
        raise NotAsExpectedError
    is_unread = len(writes) >= _UNREAD_FROM and all([await _may_go_unread(target, memory) for target in seen])
    async with mysql.foreign_keys(checked=not is_unchecked(works[0].change)):
        await mysql.run(markers.unread(_statements(writes)) if is_unread else _statements(writes))
    for target in seen:
        relations.note_applied(target, (write.change for write in writes if write.target is target))
    return notes


async def _may_go_unread(target: Target, memory: PeerStateCache) -> bool:
    """A ship reads back what it applies, since a chunk that it is reading may need those rows."""
    return target.end == "shore" and not target.plan.rule.two_way and await memory.may_go_unread(target.table)


async def _harms_relatives(writes: Sequence[_Write], relations: Relations) -> bool:
    by_target: defaultdict[Target, list[_Write]] = defaultdict(list)
    for write in writes:
        if write.target.table.related:
            by_target[write.target].append(write)
    own = {(target.plan.rule.name, it.change.key) for target, run in by_target.items() for it in run}
    reparented = {target.table.name for target, run in by_target.items() if any(map(_takes_new_parent, run))}
    for target, run in by_target.items():
        if await relations.has_doubtful_parent(target, [(it.current, it.result) for it in run if it.result]):
            return True
        deletes = [write.change for write in run if write.result is None and not is_unchecked(write.change)]
        # What lies below a row is known only once the earlier changes have been written.
        if deletes and reparented.intersection(target.table.cascades_to) and await relations.guards_deletes(target):
            return True
        if await relations.would_lose_edits(target, deletes, own):
            return True
    return False


def _takes_new_parent(write: _Write) -> bool:
    target, _, result, current = write
    return bool(
        result and current and any(target.takes_new_parent(key, current, result) for key in target.table.foreign_keys)
    )


async def apply_one(mysql: MySQL, work: Work, memory: PeerStateCache, relations: Relations) -> Note:
    target, change = work
    found = await _lock_keys(mysql, work)
    current, *moved_onto = found.values()
    decision, reason = await _decide(mysql, work, found, memory), ""
    if decision.write and not decision.result and (entry := await relations.new_columns.entered(target, change.key)):
        fate = ApplyStatus.EXPIRED if change.operation == Operation.VERDICT else ApplyStatus.CLASH
        if target.end == "ship":
            return Note(fate, rows=[(change.key, entry.row)], plan=entry.plan)
        decision, reason = ApplyDecision(fate), entry.reason
    if decision.write and (obstacle := await _obstacle(work, current, decision.result, relations)):
        decision, reason = obstacle
    try:
        if decision.write and await _write(mysql, work, current, decision.result, memory, relations):
            reason = BEFORE_PARENT
    except MySQLError as error:
        if error.row_fault and await _lock_keys(mysql, work) != found:
            # A missing row cannot be locked, and the application has just inserted it.
            return await apply_one(mysql, work, memory, relations)
        duplicates = error.code in DUPLICATE_ERRORS and target.plan.rule.two_way
        if not duplicates and error.code not in FOREIGN_KEY_ERRORS:
            raise
        decision = target.detector.set_aside(change, ApplyStatus.DUPLICATE if duplicates else ApplyStatus.UNLINKED)
        reason = error.row_fault or ""
    if (
        decision.status in SET_ASIDE
        if target.plan.rule.two_way
        else (target.end, decision.status) == ("shore", ApplyStatus.CLASH)
    ):
        await memory.dispute(target.plan, change)
    # Two spellings of one key are one key.
    rows = list(found.items())[1 if current and moved_onto == [current] else 0 :]
    row = change.values if change.operation == Operation.VERDICT else ()
    outside = bool(row) and not await target.in_scope(mysql, [row])
    is_duplicate = (target.end, change.operation, decision.status) == ("ship", Operation.INSERT, ApplyStatus.DUPLICATE)
    rival = await relations.rival_row(target, change.key + change.values) if is_duplicate else None
    return Note(decision.status, reason, decision.fetch, rows, outside_scope=outside, rival=rival)


async def _decide(mysql: MySQL, work: Work, found: Mapping[Row, Row | None], memory: PeerStateCache) -> ApplyDecision:
    """A verdict is the shore's own, and may write a row that is not the ship's."""
    (target, change), (current, *moved_onto) = work, found.values()
    plan, judge, contested = target.plan, target.detector, memory.contested(target.plan, change)
    if change.operation == Operation.VERDICT:
        return judge.decide(change, current, contested)
    # First, so that a node learns nothing of a row that is not its own.
    if not await target.in_scope(mysql, list(filter(None, found.values()))):
        if not await target.in_scope(mysql, list(filter(None, moved_onto))) or not await _had_the_row(work, memory):
            raise RowFaultError(OUT_OF_SCOPE)
        decision = ApplyDecision(ApplyStatus.CLASH)
    elif memory.disputed(plan, change):
        decision = judge.set_aside(change)
    elif plan.rule.two_way and moved_onto and moved_onto[0] not in (None, current):
        decision = ApplyDecision(ApplyStatus.CLASH)
    else:
        decision = judge.decide(change, current, contested, memory.tolerance_for(plan, change))
    result = decision.result or (plan.result(change) if plan.is_whole(change) else None)
    if result and not await target.in_scope(mysql, [result]):
        raise RowFaultError(OUT_OF_SCOPE)
    return decision


async def _had_the_row(work: Work, memory: PeerStateCache) -> bool:
    """Whether a ship has changed a row that was its own, and that the shore has since taken out of its scope."""
    plan, change = work.target.plan, work.change
    if not plan.rule.two_way:
        return False
    is_kept = plan.rule.on_leave == "keep" and change.operation != Operation.INSERT
    if is_kept or memory.disputed(plan, change) or memory.contested(plan, change):
        return True
    if await memory.written_since(plan, [change.key], change.seen):
        return True
    return change.operation != Operation.INSERT and await memory.is_behind(plan)


async def _obstacle(
    work: Work, current: Row | None, result: Row | None, relations: Relations
) -> tuple[ApplyDecision, str] | None:
    """Gives the decision that other rows make necessary in place of the write, and why."""
    target, change = work
    is_verdict = change.operation == Operation.VERDICT
    if result is None and not is_unchecked(change) and await relations.would_lose_edits(target, [change]):
        return (
            (ApplyDecision(ApplyStatus.EXPIRED), "")
            if is_verdict
            else (target.detector.set_aside(change), UNSEEN_BELOW)
        )
    if result and await (
        relations.strands_row(target, current, result)
        if is_verdict
        else relations.has_doubtful_parent(target, [(current, result)])
    ):
        return target.detector.set_aside(change, ApplyStatus.UNLINKED), DOUBTFUL_PARENT
    return None


async def _lock_keys(mysql: MySQL, work: Work) -> dict[Row, Row | None]:
    return {key: next(iter(await work.target.lock(mysql, [key])), None) for key in work.target.plan.keys(work.change)}


async def _write(
    mysql: MySQL, work: Work, current: Row | None, result: Row | None, memory: PeerStateCache, relations: Relations
) -> bool:
    """It ignores the foreign keys if its parent may still be on its way, and gives whether it had to."""
    target, change = work
    if is_control_message(change) or target.plan.baseline(current) != change.baseline:
        change = as_write(change, current, result, target.plan.key_width)
        target.detector.check(change.key, zip(change.columns, change.values, strict=True))
    if result:
        target.refuse_unfit(result)
    if not change.columns and change.operation == Operation.UPDATE:
        return False
    statements = list(_in_order([_Write(target, change, result)]))
    try:
        async with mysql.foreign_keys(checked=not is_unchecked(change)):
            await mysql.run(statements)
    except MySQLError as error:
        may_come = error.code in NO_PARENT_ERRORS and memory.lacks_parents(target.table)
        if not (result and may_come) or target.touches_children(change):
            raise
        if await relations.may_have_deleted_parent(target, result):
            raise
        async with mysql.foreign_keys(checked=False):
            await mysql.run(statements)
        return True
    return False


def _statements(writes: Sequence[_Write]) -> Iterator[str]:
    """Each change stays one row operation, so that a trigger or a replica sees each."""
    if any(target.table.order_matters for target, *_ in writes) or any(map(_moves_key, writes)):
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
