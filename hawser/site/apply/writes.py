"""Applies one change inside an open transaction. This path handles every case; `write_sets` is the fast path."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from hawser.core.apply.cascades import is_unchecked
from hawser.core.apply.detector import OUT_OF_SCOPE, ApplyDecision, as_write
from hawser.core.apply.renumbering import is_renumbered
from hawser.core.apply.replies import ApplyNote
from hawser.core.apply.tolerance import DISPUTED
from hawser.core.base.errors import RowFaultError
from hawser.core.capture.freed_keys import REUSED_PARENT
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import BEFORE_PARENT, SET_ASIDE, ApplyStatus, Change, Operation
from hawser.core.rows.leaving import RETAINED, WITHOUT_PARENT
from hawser.core.rows.schema import ForeignKey
from hawser.core.rows.values import Row
from hawser.site.apply.missing_parents import keys_without_parent
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.apply.relations import DOUBTFUL_PARENT, UNSEEN_DESCENDANTS, RelationGuard
from hawser.site.apply.triggers import find_alteration, suspect_triggers
from hawser.site.mysql.connection import DUPLICATE_ERRORS, FOREIGN_KEY_ERRORS, NO_PARENT_ERRORS, MySQL, MySQLError
from hawser.site.mysql.statements import TargetTable


class BoundChange(NamedTuple):
    """A change, with the table that it is applied to."""

    target: TargetTable
    change: Change


class RowWrite(NamedTuple):
    """A change that is to be written, with its row after the write and before it."""

    target: TargetTable
    change: Change
    result: Row | None
    current: Row | None = None


class _Ruling(NamedTuple):
    """A decision about a change, and the reason that is reported with it."""

    decision: ApplyDecision
    reason: str = ""


async def apply_one(mysql: MySQL, bound: BoundChange, peer: PeerStateCache, relations: RelationGuard) -> ApplyNote:
    """Locks a change's row, decides, and writes if the decision says so. Returns what became of the change."""
    target, change = bound
    locked = await _lock_keys(mysql, bound)
    current, *_ = locked.values()
    rebased = (
        BoundChange(target, relations.retention.rebase(target.plan, change, current)) if relations.retention else bound
    )
    decision, reason = await _decide(mysql, rebased, locked, peer, relations)
    is_delete = decision.write and not decision.result
    if is_delete and (entered := await relations.new_columns.find_values(target, change.key)):
        status = ApplyStatus.EXPIRED if change.operation == Operation.VERDICT else ApplyStatus.CLASH
        if target.end == "ship":
            return ApplyNote(status, rows=[(change.key, entered.row)], plan=entered.plan)
        decision, reason = ApplyDecision(status), entered.reason
    elif is_delete and current and relations.retention and await relations.retention.retains(target, change, current):
        return ApplyNote(ApplyStatus.APPLIED, RETAINED)
    if decision.write and (ruling := await _check_related_rows(bound, current, decision.result, relations)):
        decision, reason = ruling
    try:
        if decision.write:
            reason = await _write(mysql, rebased, current, decision.result, peer, relations)
    except MySQLError as error:
        if error.row_fault and await _lock_keys(mysql, bound) != locked:
            # A missing row cannot be locked, and the application has just inserted it.
            return await apply_one(mysql, bound, peer, relations)
        if not (ruling := await _rule_on_key_error(bound, error, current, decision.result, relations)):
            raise
        decision, reason = ruling
    reason = reason or _trigger_to_blame(bound, current, decision.status, peer)
    if _opens_conflict(target, decision.status):
        await peer.note_set_aside(target.plan, change)
    return await _report(mysql, bound, locked, _Ruling(decision, reason), relations)


async def _rule_on_key_error(
    bound: BoundChange, error: MySQLError, current: Row | None, result: Row | None, relations: RelationGuard
) -> _Ruling | None:
    """Sets a change aside if it broke a foreign key, or a unique key of a two-way rule. Otherwise returns None."""
    target, change = bound
    if error.code in FOREIGN_KEY_ERRORS:
        reason = await relations.explain_key_error(target, error, current, result)
        return _Ruling(target.detector.set_aside(change, ApplyStatus.UNLINKED), reason)
    if error.code in DUPLICATE_ERRORS and target.plan.rule.two_way:
        return _Ruling(target.detector.set_aside(change, ApplyStatus.DUPLICATE), error.row_fault or "")
    return None


def _trigger_to_blame(bound: BoundChange, current: Row | None, status: ApplyStatus, peer: PeerStateCache) -> str:
    """Returns a sentence on the triggers that may have caused a clash which no write of this end explains, or ""."""
    plan, change = bound.target.plan, bound.change
    if status != ApplyStatus.CLASH or not current or peer.contested(plan, change) or peer.has_conflict(plan, change):
        return ""
    return suspect_triggers(bound.target)


def _opens_conflict(target: TargetTable, status: ApplyStatus) -> bool:
    if target.plan.rule.two_way:
        return status in SET_ASIDE
    return target.end == "shore" and status == ApplyStatus.CLASH


async def _report(
    mysql: MySQL, bound: BoundChange, locked: Mapping[Row, Row | None], ruling: _Ruling, relations: RelationGuard
) -> ApplyNote:
    """Returns what became of a change, with the rows of this end that a conflict would need as evidence."""
    target, change = bound
    decision, reason = ruling
    rows = list(locked.items())
    current, *at_new_key = locked.values()
    if current and at_new_key == [current]:
        # The old key and the new key are two spellings of one key.
        rows = rows[1:]
    verdict_row = change.values if change.operation == Operation.VERDICT else ()
    is_outside = bool(verdict_row) and not await target.in_scope(mysql, [verdict_row])
    rival = None
    if target.end == "ship" and change.operation == Operation.INSERT and decision.status == ApplyStatus.DUPLICATE:
        rival = await relations.rival_row(target, change.key + change.values)
    return ApplyNote(decision.status, reason, decision.fetch, rows, outside_scope=is_outside, rival=rival)


async def _decide(
    mysql: MySQL, bound: BoundChange, locked: Mapping[Row, Row | None], peer: PeerStateCache, relations: RelationGuard
) -> _Ruling:
    """Decides what to do with a change, given its locked rows. Raises if the row is outside the node's scope."""
    target, change = bound
    current, *at_new_key = locked.values()
    plan, detector = target.plan, target.detector
    contested = peer.contested(target.plan, change)
    if change.operation == Operation.VERDICT:
        # A verdict is the shore's own, so it may write a row that is outside the ship's scope.
        return _Ruling(detector.decide(change, current, contested))
    # The scope is checked first, so that a node learns nothing of a row that is not its own.
    if has_left := not await target.in_scope(mysql, list(filter(None, locked.values()))):
        is_honest = _may_be_another_record(bound) or await _was_in_scope(bound, peer)
        if not is_honest and current and (change.operation != Operation.INSERT or target.has_followed_parent_in_key):
            is_honest = await _has_left_with_parent(mysql, target, None, current, relations)
        if not is_honest or not await target.in_scope(mysql, list(filter(None, at_new_key))):
            raise RowFaultError(OUT_OF_SCOPE)
        decision = detector.set_aside(change)
    elif peer.has_conflict(plan, change):
        decision = detector.set_aside(change)
    elif plan.rule.two_way and at_new_key and at_new_key[0] not in (None, current):
        decision = ApplyDecision(ApplyStatus.CLASH)
    else:
        decision = detector.decide(change, current, contested, peer.tolerance_for(plan, change))
    result = decision.result or (plan.result(change) if plan.is_whole(change) else None)
    if not result or await target.in_scope(mysql, [result]):
        return _Ruling(decision)
    is_set_aside = decision.status in SET_ASIDE
    if is_set_aside and await _only_stays_outside(mysql, bound, current, result, has_left, peer):
        return _Ruling(decision)
    if not await _has_left_with_parent(mysql, target, current, result, relations):
        raise RowFaultError(OUT_OF_SCOPE)
    return (
        _Ruling(decision)
        if is_set_aside
        else _Ruling(detector.set_aside(change, ApplyStatus.UNLINKED), DOUBTFUL_PARENT)
    )


async def _only_stays_outside(
    mysql: MySQL, bound: BoundChange, current: Row | None, result: Row, has_left: bool, peer: PeerStateCache
) -> bool:
    """Returns whether a change's result is outside the scope only because the shore has moved its row or its parent."""
    target, change = bound
    plan = target.plan
    keeps_parent = peer.has_conflict(plan, change) or (current and not target.changes_followed_parent(current, result))
    if keeps_parent and await target.rows_in_filter(mysql, [result]):
        return True
    # A ship's retained row has the values that took it out of the scope, and so has each edit of it.
    return (has_left and change.operation == Operation.UPDATE) or await peer.peer_has_retained(plan, change)


async def _has_left_with_parent(
    mysql: MySQL, target: TargetTable, before: Row | None, row: Row, relations: RelationGuard
) -> bool:
    """Returns whether a row is out of scope only through its followed parent, which the ship may think is its own."""
    if not (target.parent_tables and await target.rows_in_filter(mysql, [row])):
        return False
    return await relations.has_doubtful_parent(target, [(before, row)])


def _may_be_another_record(bound: BoundChange) -> bool:
    """Returns whether a ship may have generated, for a record of its own, the key that another ship's row has.

    A key that an application chooses names one record, so a write to it is a write to that other ship's row.
    """
    plan, change = bound.target.plan, bound.change
    is_new = change.operation == Operation.INSERT or change.baseline == DISPUTED or is_renumbered(change)
    is_generated = plan.rule.keys or plan.rule.keys_kept_apart or any(it.auto_increment for it in plan.columns)
    return is_new and plan.rule.two_way and bool(is_generated)


async def _was_in_scope(bound: BoundChange, peer: PeerStateCache) -> bool:
    """Returns whether a ship has changed a row that was its own until the shore moved it out of its scope."""
    plan, change = bound.target.plan, bound.change
    if not plan.rule.two_way:
        return False
    ship_keeps_row = plan.rule.on_leave == "keep" and change.operation != Operation.INSERT
    if ship_keeps_row or peer.has_conflict(plan, change) or peer.contested(plan, change):
        return True
    if await peer.written_since(plan, [change.key], change.seen):
        return True
    # A healing sends the edit of a retained row as an insert, since the shore has no such row in the ship's scope.
    if await peer.peer_has_retained(plan, change):
        return True
    return change.operation != Operation.INSERT and await peer.is_behind(plan)


async def _check_related_rows(
    bound: BoundChange, current: Row | None, result: Row | None, relations: RelationGuard
) -> _Ruling | None:
    """Returns the ruling that replaces a write which would harm descendants or get the wrong parent, or else None."""
    target, change = bound
    is_verdict = change.operation == Operation.VERDICT
    if result is None and not is_unchecked(change) and await relations.would_lose_edits(target, [change]):
        if is_verdict:
            return _Ruling(ApplyDecision(ApplyStatus.EXPIRED))
        return _Ruling(target.detector.set_aside(change), UNSEEN_DESCENDANTS)
    if not result:
        return None
    if is_verdict:
        has_wrong_parent = await relations.would_strand_row(target, current, result)
    else:
        has_wrong_parent = await relations.has_doubtful_parent(target, [(current, result)])
    if has_wrong_parent:
        return _Ruling(target.detector.set_aside(change, ApplyStatus.UNLINKED), DOUBTFUL_PARENT)
    if not is_verdict and await relations.has_reused_parent(target, [(change, current, result)]):
        return _Ruling(target.detector.set_aside(change, ApplyStatus.UNLINKED), REUSED_PARENT)
    return None


async def _lock_keys(mysql: MySQL, bound: BoundChange) -> dict[Row, Row | None]:
    """Locks and returns the row at the change's key, and then the row at the new key if the change moves the row."""
    return {
        key: next(iter(await bound.target.lock(mysql, [key])), None) for key in bound.target.plan.keys(bound.change)
    }


async def _write(
    mysql: MySQL,
    bound: BoundChange,
    current: Row | None,
    result: Row | None,
    peer: PeerStateCache,
    relations: RelationGuard,
) -> str:
    """Writes a change. Returns the reason to report if it could not be written as it is, and otherwise ""."""
    target, change = bound
    if current and result and not target.plan.differing(current, result):
        # An UPDATE would fire the table's triggers, even though it changed nothing.
        return ""
    if is_control_message(change) or target.plan.baseline(current) != change.baseline:
        change = as_write(change, current, result, target.plan.key_width)
        target.detector.validate_values(change.key, zip(change.columns, change.values, strict=True))
    if result:
        target.check_values(result)
    statements = list(statements_in_order([RowWrite(target, change, result)]))
    try:
        async with mysql.foreign_keys(checked=not is_unchecked(change)):
            await mysql.run(statements)
    except MySQLError as error:
        # A row may be referred to by a table that Hawser's account cannot see.
        retention = relations.retention if error.code in FOREIGN_KEY_ERRORS and not result else None
        if retention and current and await retention.retains(target, bound.change, current, is_referenced=True):
            return RETAINED
        if error.code not in NO_PARENT_ERRORS or not result:
            raise
        # A repair assigns every column, the key included, so only the values tell whether it concerns the children.
        if target.touches_children(as_write(change, current, result, target.plan.key_width)):
            raise
        missing = await keys_without_parent(mysql, target, current, result)
        if not (reason := await _why_no_parent_is_needed(bound, missing, result, peer, relations)):
            raise
        async with mysql.foreign_keys(checked=False):
            await mysql.run(statements)
        return reason
    return await find_alteration(mysql, target, [result] if result else []) or ""


async def _why_no_parent_is_needed(
    bound: BoundChange, missing: Sequence[ForeignKey], result: Row, peer: PeerStateCache, relations: RelationGuard
) -> str | None:
    """Returns why a row may be written although a parent is missing, or None if it may not."""
    target, change = bound
    if target.end == "shore" and change.operation == Operation.VERDICT and not relations.automatic_verdict:
        # A person may choose a row whose parent both ends have deleted, and no healing would bring that parent.
        return None
    if peer.lacks_parents(target.table):
        reason = BEFORE_PARENT
    elif await relations.may_go_without_parents(target, missing):
        reason = WITHOUT_PARENT
    else:
        return None
    return None if await relations.may_have_deleted_parent(target, result, missing) else reason


def statements_in_order(writes: Sequence[RowWrite]) -> Iterator[str]:
    """Yields SQL for the writes in their order. Consecutive inserts, and deletes where that is safe, are joined."""
    for (target, operation), group in groupby(writes, lambda write: (write.target, write.change.operation)):
        if operation == Operation.INSERT:
            yield from target.insert(write.result for write in group if write.result)
        elif operation == Operation.UPDATE:
            yield from (
                target.update(write.change.key, write.change.columns, write.result) for write in group if write.result
            )
        elif target.table.order_matters:
            yield from (target.delete([write.change.key]) for write in group)
        else:
            yield target.delete([write.change.key for write in group])
