"""Deletes the rows that a ship has retained, once no row refers to them any more. See `retention`.

A ship may retain any number of rows, so a transaction checks only those that its own changes may have released. It
also checks one more page of a related rule's, in turn, for what a cascade or the ship's application has released.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from hawser.core.apply.replies import ApplyNote
from hawser.core.base.errors import HawserError, RowFaultError
from hawser.core.rows.changes import Operation
from hawser.core.rows.leaving import RETAINED
from hawser.core.rows.schema import Table, quote
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.site.apply.references import RuleKey
from hawser.site.apply.retention import RetainedRows, is_unedited, unreferenced
from hawser.site.apply.writes import BoundChange
from hawser.site.mysql.connection import MySQLError
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.statements import TargetTable

_KEYS_PER_QUERY = 500


class Releaser:
    """Serves one attempt at a ship's transaction. What it cannot delete now waits for its next turn."""

    def __init__(self, shapes: TableBinder, store: RetainedRows, running: Sequence[Plan]) -> None:
        self._shapes, self._mysql, self._store, self._running = shapes, shapes.mysql, store, running
        self._due: defaultdict[str, dict[Row, None]] = defaultdict(dict)
        """The keys that are to be checked, by rule."""
        self._written: set[RuleKey] = set()
        """The rows that this attempt has written or deleted. It may yet be rolled back, so it forgets none of them."""

    def _plans(self) -> dict[str, Plan]:
        """Returns the rules whose retained rows may be deleted.

        If several rules fill a table, a row that has left one may be in another's scope, so none is deleted there.
        """
        rules, tables = self._store.rules(), [plan.rule.ship_table for plan in self._running]
        sole = (plan for plan in self._running if plan.rule.name in rules and tables.count(plan.rule.ship_table) == 1)
        return {plan.rule.name: plan for plan in sole}

    async def before(self, changes: Sequence[BoundChange]) -> None:
        """Notes the retained rows to which the changes' rows refer, before the changes are applied."""
        if not (plans := self._plans()):
            return
        keys: defaultdict[TargetTable, list[Row]] = defaultdict(list)
        for target, change in changes:
            if change.operation not in (Operation.INSERT, Operation.CHUNK):
                keys[target].append(change.key)
        for target, own in keys.items():
            for page in _pages(own):
                with _unless_transient():
                    await self._note_parents(target, page, plans)

    async def _note_parents(self, child: TargetTable, keys: Sequence[Row], plans: Mapping[str, Plan]) -> None:
        for key in child.table.foreign_keys:
            for rule, plan in plans.items():
                if plan.rule.ship_table == key.parent and isinstance(
                    parent := await self._shapes.bind(plan), TargetTable
                ):
                    referred = f"SELECT {_names(key.columns)} FROM {child.table.name.sql} WHERE {child.where(keys)}"
                    found = await parent.locate(self._mysql, f"({_names(key.referenced)}) IN ({referred})")
                    self._due[rule] |= {row: None for row in found if self._store.digests(rule, row) is not None}

    async def after(self, changes: Sequence[BoundChange], notes: Mapping[int, ApplyNote]) -> None:
        """Deletes the released rows, once the changes are applied. That may release the rows above them too."""
        for rule in set(self._store.rules()).difference(plan.rule.name for plan in self._running):
            self._store.forget(rule, self._store.next_keys(rule, _KEYS_PER_QUERY))
        if not (plans := self._plans()):
            return
        is_retained: dict[RuleKey, bool] = {}
        for target, change in changes:
            if (rule := target.plan.rule.name) in plans and change.operation != Operation.CHUNK:
                note = notes.get(change.seq)
                is_retained[rule, change.key] = note is not None and note.reason == RETAINED
                self._due[rule][change.key] = None
        self._written.update(is_retained)
        tables = [target.table for target in {target for target, _ in changes}]
        for rule, plan in plans.items():
            if any(_may_release(table, plan) for table in tables):
                self._due[rule] |= dict.fromkeys(self._store.next_keys(rule, _KEYS_PER_QUERY))
        while self._due:
            rule, keys = self._due.popitem()
            # A row that has just returned is in the scope, even if its parent has yet to return.
            for page in _pages([key for key in keys if is_retained.get((rule, key), True)]):
                with _unless_transient():
                    await self._delete_released(plans[rule], page, plans)

    async def _delete_released(self, plan: Plan, keys: Sequence[Row], plans: Mapping[str, Plan]) -> None:
        if not isinstance(target := await self._shapes.bind(plan), TargetTable):
            return
        if not (keys := await self._keep_present(target, keys)):
            return
        if (keys := await unreferenced(self._mysql, target, keys)) and (keys := await self._lock_outside(target, keys)):
            # Now that the rows are locked, no other row can come to refer to them.
            keys = await unreferenced(self._mysql, target, keys)
        if keys:
            await self._note_parents(target, keys, plans)
            await self._mysql.rows(target.delete(keys))
            self._written.update((plan.rule.name, key) for key in keys)

    async def _keep_present(self, target: TargetTable, keys: Sequence[Row]) -> list[Row]:
        """Returns the keys that have a row, and forgets the others. A later version may have another kind of key."""
        rule, positions = target.plan.rule.name, range(target.plan.key_width)
        usable = [key for key in keys if target.detector.accepts_key(positions, key)]
        present = await target.locate(self._mysql, target.where(usable)) if usable else {}
        self._store.forget(rule, [key for key in keys if key not in present and (rule, key) not in self._written])
        return list(present)

    async def _lock_outside(self, target: TargetTable, keys: Sequence[Row]) -> list[Row]:
        """Locks the rows, and returns the keys of those that are known to be outside the scope, and are not edited."""
        plan = target.plan
        rows = [row for row in await target.lock(self._mysql, keys) if is_unedited(self._store, plan, row)]
        in_filter = await target.rows_in_filter(self._mysql, rows)
        answers = await target.parents_in_scope(self._mysql, in_filter)
        inside = {row[: plan.key_width] for row, answer in zip(in_filter, answers, strict=True) if answer}
        unedited = (row[: plan.key_width] for row in rows)
        return [key for key in unedited if key not in inside or self._store.has_left(plan.rule.name, key)]


@contextmanager
def _unless_transient() -> Iterator[None]:
    """Ignores a failure that concerns one table or row, which must not stop the changes."""
    try:
        yield
    except (HawserError, RowFaultError) as error:
        if isinstance(error, MySQLError) and error.is_transient:
            raise


def _pages(keys: Sequence[Row]) -> Iterator[Sequence[Row]]:
    return (keys[start : start + _KEYS_PER_QUERY] for start in range(0, len(keys), _KEYS_PER_QUERY))


def _names(columns: Sequence[str]) -> str:
    return ",".join(map(quote, columns))


def _may_release(written: Table, plan: Plan) -> bool:
    return plan.rule.ship_table in written.parents or bool(written.cascades_to)
