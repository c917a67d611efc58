"""Applies a set of changes in a few round trips."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from hawser.core.apply.cascades import is_unchecked
from hawser.core.apply.detector import as_write
from hawser.core.apply.replies import Note
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import ApplyStatus, Operation
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.apply.relations import Relations
from hawser.site.apply.writes import Work, _in_order, _Write
from hawser.site.mysql import markers
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.statements import Target
from hawser.site.mysql.text import identify

_UNREAD_FROM = 20
"""Fewer rows cost less to read back than to ask about."""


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
