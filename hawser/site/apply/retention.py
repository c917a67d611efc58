"""Retains a row that leaves a ship's scope while other rows there refer to it. `releasing` deletes it once none does.

The ship remembers each retained row with a digest of each column. If the row returns to the scope, the shore sends an
insert, which may replace a retained row that nobody has edited. The record is written before MySQL commits, and is only
ever trusted together with the row itself. So a record that a failed attempt has left does no harm.

A row's own values do not always show that it is outside the scope: its parent may have come back without it. So the
record also says whether the shore's last word on the row was that it has left.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Protocol

from hawser.core.messages import control
from hawser.core.messages.chunks import column_digests
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.leaving import unpack_update
from hawser.core.rows.schema import Table, quote
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.site.mysql.connection import NO_PARENT_ERRORS, MySQL, MySQLError
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.source import SourceTable
from hawser.site.mysql.statements import TargetTable

ColumnDigests = Mapping[str, bytes]
"""A short digest of each of a row's values, by the shore's name for its column."""


class RetainedRows(Protocol):
    """A ship's record of the rows that it retains."""

    def rules(self) -> Collection[str]:
        """Returns the rules that have such rows."""

    def keys(self, rule: str) -> list[Row]: ...

    def next_keys(self, rule: str, count: int) -> list[Row]:
        """Returns up to that many keys. Each call continues after the last, and starts again at the end."""

    def digests(self, rule: str, key: Row) -> ColumnDigests | None: ...

    def put(self, rule: str, key: Row, digests: ColumnDigests) -> None:
        """Records a row that has just left the scope."""

    def has_left(self, rule: str, key: Row) -> bool:
        """Returns whether the row is recorded, and has not been doubted since."""

    def doubt(self, rule: str, keys: Collection[Row]) -> None:
        """Records that these rows may be in the scope again. It ignores a key that has no record."""

    def forget(self, rule: str, keys: Collection[Row]) -> None: ...


def leaving_update(change: Change) -> bytes | None:
    """Returns the packed update of a command or verdict that only takes its row out of the ship's scope, or None."""
    if change.operation == Operation.VERDICT:
        return None if change.values else control.read(control.VerdictMessage, change).leaving or None
    packed = change.details[3] if change.operation == Operation.DELETE and len(change.details) > 3 else None
    return packed if isinstance(packed, bytes) else None


def _digests_of(plan: Plan, row: Row) -> dict[str, bytes]:
    return dict(zip((column.name for column in plan.columns), column_digests(plan, row), strict=True))


def is_unedited(store: RetainedRows, plan: Plan, row: Row) -> bool:
    """Returns whether the row is retained, and is as it was then in the columns that the rule still has."""
    stored = store.digests(plan.rule.name, row[: plan.key_width])
    return stored is not None and all(stored.get(name, own) == own for name, own in _digests_of(plan, row).items())


async def _bind_with_keys(shapes: TableBinder, plan: Plan, store: RetainedRows) -> tuple[TargetTable, list[Row]] | None:
    """Returns a rule's table and its retained keys, if it has any. It forgets those that no longer suit the rule."""
    if not ((keys := store.keys(plan.rule.name)) and isinstance(table := await shapes.bind(plan), TargetTable)):
        return None
    usable = [key for key in keys if table.detector.accepts_key(range(plan.key_width), key)]
    store.forget(plan.rule.name, set(keys).difference(usable))
    return (table, usable) if usable else None


async def source_with_retained_work(
    shapes: TableBinder, plan: Plan, store: RetainedRows, running: Sequence[Plan]
) -> SourceTable:
    """Binds a ship's source so that it also has the retained rows that were edited, and the rows added below any.

    Intake sends such writes, and they become conflicts. After a gap, only a comparison can find them.
    """
    source = await shapes.source(plan)
    edited: list[Row] = []
    unedited = ""
    if found := await _bind_with_keys(shapes, plan, store):
        table, keys = found
        sort_keys = [tuple(key[position] for position in table.key_positions) for key in keys]
        async for _, page in table.pager().lookups(shapes.mysql, sort_keys):
            edited += [row[: plan.key_width] for row in table.to_plan_rows(page) if not is_unedited(store, plan, row)]
        if edited:
            source.include_edited(edited, table.where(edited))
        unedited = table.where(list(set(keys).difference(edited)))
    if parents := await retained_parents(shapes, plan, store, running):
        source.include_below_retained(parents, unedited)
    return source


async def retained_parents(
    shapes: TableBinder, plan: Plan, store: RetainedRows, running: Sequence[Plan]
) -> dict[str, str]:
    """Returns, for each rule above the plan's that has retained rows, an SQL condition for those rows."""
    followed, conditions = {link.rule for link in plan.assignment.parents.ship.links}, {}
    for parent in (other for other in running if other.rule.name in followed):
        if found := await _bind_with_keys(shapes, parent, store):
            table, keys = found
            conditions[parent.rule.name] = table.where(keys)
    return conditions


class Retention:
    """Retains rows in one attempt at a ship's transaction."""

    def __init__(self, shapes: TableBinder, store: RetainedRows) -> None:
        self._mysql, self._store = shapes.mysql, store

    async def are_unreferenced(self, target: TargetTable, keys: Sequence[Row]) -> bool:
        """Returns whether no row refers to any of these locked rows."""
        return len(await unreferenced(self._mysql, target, keys)) == len(set(keys))

    async def retains(self, target: TargetTable, change: Change, current: Row, is_referenced: bool = False) -> bool:
        """Retains the locked row if the change only takes it out of the scope, and it is referred to. Returns that."""
        plan, key = target.plan, current[: target.plan.key_width]
        if (packed := leaving_update(change)) is None:
            return False
        if not is_referenced and await self.are_unreferenced(target, [key]):
            return False
        update = unpack_update(packed, range(plan.key_width, len(plan.columns)))
        update = {position: value for position, value in update.items() if position not in plan.constants}
        target.detector.validate_values(key, update.items())
        row = tuple(update.get(position, value) for position, value in enumerate(current))
        if changed := plan.differing(current, row):
            target.check_values(row)
            await self._update(target.update(key, changed, row))
        self._store.put(plan.rule.name, key, _digests_of(plan, row))
        return True

    async def _update(self, statement: str) -> None:
        try:
            await self._mysql.run([statement])
        except MySQLError as error:
            if error.code not in NO_PARENT_ERRORS:
                raise
            # The row's new parent, such as its new ship, is outside the scope too.
            async with self._mysql.foreign_keys(checked=False):
                await self._mysql.run([statement])

    def rebase(self, plan: Plan, change: Change, current: Row | None) -> Change:
        """Turns the insert of a row that returns into an update of the retained row. Other changes stay as they are."""
        if change.operation != Operation.INSERT or current is None:
            return change
        self._store.doubt(plan.rule.name, [current[: plan.key_width]])
        if not (plan.beyond_key and is_unedited(self._store, plan, current)):
            return change
        return change._replace(operation=Operation.UPDATE, baseline=plan.digest(current))

    def note_returns(self, changes: Iterable[tuple[Plan, Change]]) -> None:
        """Doubts each retained row that these changes may have brought back. A chunk may find any row equal."""
        keys_of = cache(lambda rule: set(self._store.keys(rule)))
        doubted: dict[str, set[Row]] = {rule: set() for rule in self._store.rules()}
        for plan, change in changes:
            if (rule := plan.rule.name) not in doubted:
                continue
            if change.operation == Operation.CHUNK:
                doubted[rule] |= keys_of(rule)
            elif leaving_update(change) is None:
                doubted[rule] |= set(plan.keys(change))
            else:
                doubted[rule].discard(change.key)
        for rule, keys in doubted.items():
            self._store.doubt(rule, keys)


async def unreferenced(mysql: MySQL, target: TargetTable, keys: Sequence[Row]) -> list[Row]:
    """Returns those of the keys that have a row, to which no other row refers."""
    condition = " AND ".join([f"({target.where(keys)})", *_no_referrer_conditions(target.table)])
    return list(await target.locate(mysql, condition))


def _no_referrer_conditions(table: Table) -> list[str]:
    """Returns, for each foreign key that points to the table, an SQL condition for the rows with no child."""
    conditions = []
    for key in table.referrers:
        pairs = zip(key.columns, key.referenced, strict=True)
        equal = " AND ".join(f"hawser_child.{quote(own)} = {table.name.sql}.{quote(other)}" for own, other in pairs)
        conditions.append(f"NOT EXISTS (SELECT 1 FROM {key.child.sql} AS hawser_child WHERE {equal})")
    return conditions
