"""Applies changes inside an open transaction: as a set when all is as expected, else one by one in source order."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from hawser.core.apply.cascades import is_unchecked
from hawser.core.apply.detector import OUT_OF_SCOPE, ApplyDecision, as_write
from hawser.core.apply.replies import Note
from hawser.core.base.errors import RowFaultError
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import BEFORE_PARENT, SET_ASIDE, ApplyStatus, Change, Operation
from hawser.core.rows.values import Row
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.apply.relations import DOUBTFUL_PARENT, UNSEEN_BELOW, Relations
from hawser.site.mysql.connection import DUPLICATE_ERRORS, FOREIGN_KEY_ERRORS, NO_PARENT_ERRORS, MySQL, MySQLError
from hawser.site.mysql.statements import Target


class Work(NamedTuple):
    target: Target
    change: Change


class _Write(NamedTuple):
    target: Target
    change: Change
    result: Row | None
    current: Row | None = None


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
