"""The applier's fast path: locks the rows of many changes, decides in memory, and writes in a few round trips.

It handles only changes whose rows are as expected. Otherwise the applier goes through the changes one by one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from hawser.core.apply.cascades import is_unchecked
from hawser.core.apply.detector import as_write
from hawser.core.apply.renumbering import is_renumbered
from hawser.core.apply.replies import ApplyNote
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import ApplyStatus, Change, Operation
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.site.apply.peer_state import PeerStateCache
from hawser.site.apply.references import RuleKey
from hawser.site.apply.relations import RelationGuard
from hawser.site.apply.retention import Retention, leaving_update
from hawser.site.apply.triggers import find_alteration
from hawser.site.apply.writes import BoundChange, RowWrite, statements_in_order
from hawser.site.mysql import markers
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.statements import TargetTable
from hawser.site.mysql.text import identify

_MIN_WRITES_TO_SKIP_CAPTURE = 20
"""With fewer writes, capturing the rows costs less than asking whether the capture may skip them."""


class UnsuitableSetError(Exception):
    """The set has a change that the fast path cannot handle, so its changes must be applied one by one."""


class WriteSet:
    """Changes that are locked, decided and written together, in a few round trips.

    No write of the set may cascade into the row of a later change. Either all the changes were made with foreign key
    checks, or none was.
    """

    def __init__(
        self, mysql: MySQL, changes: Sequence[BoundChange], peer: PeerStateCache, relations: RelationGuard
    ) -> None:
        self._mysql, self._changes, self._peer, self._relations = mysql, changes, peer, relations
        self._touched: dict[TargetTable, list[Row]] = {}
        """For each table, the rows that were locked and the rows that the writes produce."""
        self._one_spelling: dict[TargetTable, bool] = {}
        self._notes: dict[int, ApplyNote] = {}

    async def apply(self) -> dict[int, ApplyNote]:
        """Applies the set. Returns, by seq, what became of the changes that needed no write.

        After any error, the caller rolls back to its savepoint.
        """
        await self._lock_rows()
        writes = await self._decide()
        await self._check(writes)
        await self._write(writes)
        return self._notes

    async def _lock_rows(self) -> None:
        peer = self._peer
        keys: defaultdict[TargetTable, dict[Row, None]] = defaultdict(dict)
        for target, change in self._changes:
            if (
                is_control_message(change)
                or is_renumbered(change)
                or peer.has_conflict(target.plan, change)
                or peer.contested(target.plan, change)
            ):
                raise UnsuitableSetError
            keys[target][change.key] = None
        self._touched = {target: await target.lock(self._mysql, list(wanted)) for target, wanted in keys.items()}

    async def _decide(self) -> list[RowWrite]:
        """Plays the changes on the locked rows in memory, and returns the writes."""
        touched = self._touched
        rows = {target: {row[: target.plan.key_width]: row for row in locked} for target, locked in touched.items()}
        writes = []
        for target, change in self._changes:
            plan = target.plan
            # Keys are matched exactly. Two keys that only a collation makes equal end in an UnsuitableSetError, or in
            # a duplicate key error.
            current = rows[target].pop(change.key, None)
            if plan.baseline(current) != change.baseline:
                if current:
                    raise UnsuitableSetError
                if (insert := await self._decide_missing_row(target, change)) is None:
                    continue
                change = insert
            if (result := plan.result(change, current)) is not None:
                target.check_values(result)
                rows[target][result[: plan.key_width]] = result
                touched[target].append(result)
            writes.append(RowWrite(target, change, result, current))
        return writes

    async def _decide_missing_row(self, target: TargetTable, change: Change) -> Change | None:
        """Decides on a change whose row a load has yet to bring. Returns an insert, or None if nothing is written."""
        plan = target.plan
        tolerance = self._peer.tolerance_for(plan, change)
        if not tolerance or not await self._has_one_spelling(target):
            raise UnsuitableSetError
        decision = target.detector.decide(change, None, tolerance=tolerance)
        if decision.status in (ApplyStatus.ALREADY, ApplyStatus.FETCHING):
            self._notes[change.seq] = ApplyNote(decision.status, fetch=decision.fetch)
            return None
        if not decision.write or len(plan.keys(change)) > 1:
            raise UnsuitableSetError
        insert = as_write(change, None, decision.result, plan.key_width)
        return insert._replace(columns=plan.beyond_key, values=insert.values[plan.key_width :])

    async def _has_one_spelling(self, target: TargetTable) -> bool:
        """Returns whether no two keys of the set's changes and rows in that table are spellings of one key."""
        if target not in self._one_spelling:
            plan = target.plan
            keys = {key for bound in self._changes if bound.target is target for key in plan.keys(bound.change)}
            row_keys = (row[: plan.key_width] for row in self._touched[target])
            identities = await identify(self._mysql, plan, keys.union(row_keys))
            self._one_spelling[target] = len(set(identities.values())) == len(identities)
        return self._one_spelling[target]

    async def _check(self, writes: Sequence[RowWrite]) -> None:
        """Raises if a row is out of scope, or if a write may harm values in new columns or related rows."""
        for target, rows in self._touched.items():
            if not await target.in_scope(self._mysql, rows):
                raise UnsuitableSetError
        with_deletes = dict.fromkeys(write.target for write in writes if write.result is None)
        later_versions = [await self._relations.new_columns.later_version(target) for target in with_deletes]
        if any(later_versions) or await _may_harm_related_rows(writes, self._relations):
            raise UnsuitableSetError
        if self._relations.retention and await _may_retain_rows(writes, self._relations.retention):
            raise UnsuitableSetError

    async def _write(self, writes: Sequence[RowWrite]) -> None:
        statements: Iterable[str] = _statements(writes)
        is_large = len(writes) >= _MIN_WRITES_TO_SKIP_CAPTURE
        if is_large and all([await _capture_may_skip(target, self._peer) for target in self._touched]):
            statements = markers.skipped_by_capture(statements)
        async with self._mysql.foreign_keys(checked=not is_unchecked(self._changes[0].change)):
            await self._mysql.run(statements)
        for target in (target for target in self._touched if target.table.triggers):
            results = [write.result for write in writes if write.target is target and write.result]
            if await find_alteration(self._mysql, target, results):
                # Only a single write shows which change it was.
                raise UnsuitableSetError
        for target in self._touched:
            self._relations.record_applied(target, (write.change for write in writes if write.target is target))


async def _capture_may_skip(target: TargetTable, peer: PeerStateCache) -> bool:
    """Returns whether the capture may skip the writes. On a ship it may not: a chunk being read may need them."""
    return target.end == "shore" and not target.plan.rule.two_way and await peer.capture_may_skip(target.table)


async def _may_retain_rows(writes: Sequence[RowWrite], retention: Retention) -> bool:
    """Returns whether a row that leaves the ship's scope may be referred to, also by a row that the set writes."""
    leaving: defaultdict[TargetTable, list[Row]] = defaultdict(list)
    for write in writes:
        if leaving_update(write.change) is not None:
            leaving[write.target].append(write.change.key)
    written = {write.target for write in writes if write.result} if leaving else ()
    parents = {parent for target in written for parent in target.table.parents}
    for target, keys in leaving.items():
        if target.table.name in parents or not await retention.are_unreferenced(target, keys):
            return True
    return False


async def _may_harm_related_rows(writes: Sequence[RowWrite], relations: RelationGuard) -> bool:
    by_target: defaultdict[TargetTable, list[RowWrite]] = defaultdict(list)
    for write in writes:
        if write.target.table.related:
            by_target[write.target].append(write)
    written = {(target.plan.rule.name, write.change.key) for target, group in by_target.items() for write in group}
    reparented = {target.table.name for target, group in by_target.items() if any(map(_changes_parent, group))}
    for target, group in by_target.items():
        kept = [(write.change, write.current, write.result) for write in group if write.result]
        if await relations.has_doubtful_parent(target, [(old, new) for _, old, new in kept]):
            return True
        if await relations.has_reused_parent(target, kept):
            return True
        if await _may_lose_edits(target, group, written, reparented, relations):
            return True
    return False


async def _may_lose_edits(
    target: TargetTable,
    writes: Sequence[RowWrite],
    written: set[RuleKey],
    reparented: set[TableName],
    relations: RelationGuard,
) -> bool:
    """Returns whether the deletes among one table's writes may cascade into an edit that their origin had not seen."""
    deletes = [write.change for write in writes if write.result is None and not is_unchecked(write.change)]
    # If the set moves children to other parents, a row's descendants are known only once those moves are written.
    if deletes and reparented.intersection(target.table.cascades_to) and await relations.guards_deletes(target):
        return True
    return await relations.would_lose_edits(target, deletes, written)


def _changes_parent(write: RowWrite) -> bool:
    target, _, result, current = write
    return bool(
        result and current and any(target.changes_parent(key, current, result) for key in target.table.foreign_keys)
    )


def _statements(writes: Sequence[RowWrite]) -> Iterator[str]:
    """Yields SQL for the writes, reordered into multi-row statements if their order does not matter.

    Each change stays one row operation, so that a trigger or a replica sees each.
    """
    if any(target.table.order_matters for target, *_ in writes) or any(map(_moves_key, writes)):
        yield from statements_in_order(writes)
        return
    # A row's first insert or update can move to the front and its last delete to the back, where they join others.
    first: dict[tuple[TableName, Row], RowWrite] = {}
    last: dict[tuple[TableName, Row], RowWrite] = {}
    for write in writes:
        table_and_key = write.target.table.name, write.change.key
        first.setdefault(table_and_key, write)
        last[table_and_key] = write
    inserts = [write for write in first.values() if write.change.operation == Operation.INSERT]
    deletes = [write for write in last.values() if write.change.operation == Operation.DELETE]
    updates = [write for write in first.values() if write.change.operation == Operation.UPDATE]
    moved = {write.change.seq for write in (*inserts, *updates, *deletes)}
    yield from statements_in_order(sorted(inserts, key=_assignment))
    yield from _joined_updates(updates)
    yield from statements_in_order([write for write in writes if write.change.seq not in moved])
    yield from statements_in_order(sorted(deletes, key=_assignment))


def _joined_updates(updates: Sequence[RowWrite]) -> Iterator[str]:
    """Yields SQL for updates of different rows, and joins those that set the same columns."""
    by_columns: defaultdict[tuple[TargetTable, Sequence[int]], list[RowWrite]] = defaultdict(list)
    for write in updates:
        by_columns[write.target, tuple(write.change.columns)].append(write)
    for (target, columns), writes in by_columns.items():
        # An upsert first builds a whole row, and MySQL might refuse the default of a column that the rule lacks.
        if len(writes) > 1 and target.has_every_column:
            yield from target.update_many(columns, [write.result for write in writes if write.result])
        else:
            yield from statements_in_order(writes)


def _assignment(write: RowWrite) -> int:
    return write.change.assignment


def _moves_key(write: RowWrite) -> bool:
    return write.change.operation == Operation.UPDATE and write.change.columns[0] < write.target.plan.key_width
