"""Follows foreign keys and unique keys from a rule's rows to other rows in the same database."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hawser.core.base.errors import UnfitTableError
from hawser.core.conflicts.evidence import Rival
from hawser.core.rows.schema import ForeignKey, Table, TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.sql import RowReader, any_of, literal_writer
from hawser.site.mysql.statements import TargetTable
from hawser.site.mysql.text import identify

_VALUES_PER_QUERY = 1000
_MAX_CASCADE_DEPTH = 15
"""MySQL's own limit."""

RuleKey = tuple[str, Row]
"""A rule's name, and a key of that rule."""


class RelatedRow(NamedTuple):
    """A parent or a descendant of a changed row, as a row of one rule."""

    plan: Plan
    key: Row
    identity: bytes
    unselected: bool
    """Whether none of the peer's rules for the table selects the row."""
    is_only_referred_to: bool = False
    """Whether it is a parent that its child's rule allows to be in any ship's scope."""

    @property
    def out_of_scope(self) -> bool:
        """Returns whether a filter that gives each ship its own rows leaves the row out, and that matters."""
        return self.unselected and self.plan.selects_by_node and not self.is_only_referred_to


class RelatedRowFinder:
    """Finds parents and descendants within one transaction, among the rows of the rules that run with one peer."""

    def __init__(self, shapes: TableBinder, plans: Iterable[Plan]) -> None:
        self._shapes, self._mysql = shapes, shapes.mysql
        self._plans: defaultdict[TableName, list[Plan]] = defaultdict(list)
        self.missing_parents: dict[tuple[RuleKey, ForeignKey], set[RuleKey]] = {}
        """For each child whose parent was not found, the parent's key under each rule that may bring it."""
        for plan in plans:
            if shapes.end == "shore" or plan.rule.two_way:
                self._plans[plan.rule.table_on(shapes.end)].append(plan)

    def plans_on(self, table: TableName) -> Sequence[Plan]:
        return self._plans.get(table, ())

    def _two_way_plans_on(self, table: TableName) -> list[Plan]:
        return [plan for plan in self.plans_on(table) if plan.rule.two_way]

    async def parents(self, target: TargetTable, key: ForeignKey, rows: Sequence[Row]) -> list[RelatedRow]:
        """Returns the parents that the rows refer to by one foreign key, and takes shared locks on them."""
        referred = target.literals_of(key.columns, rows)
        parents = []
        for condition in _conditions(key.referenced, referred):
            parents += await self._locate(self.plans_on(key.parent), condition, " FOR SHARE")
        present = {parent.key for parent in parents}
        if len(present) < len(referred):
            await self._record_missing(target, key, rows, present)
        is_reference = target.plan.rule.only_refers_by(key.columns, target.end)
        return [parent._replace(is_only_referred_to=is_reference) for parent in parents]

    async def _record_missing(
        self, child: TargetTable, key: ForeignKey, rows: Sequence[Row], present: set[Row]
    ) -> None:
        bound = [await self._shapes.bind(plan) for plan in self.plans_on(key.parent) if plan.rule.sent_by("ship")]
        parents = [table for table in bound if isinstance(table, TargetTable)]
        for row in rows:
            wanted = {
                (parent.plan.rule.name, referred)
                for parent in parents
                if (referred := parent.referred_key(key, child, row))
            }
            if wanted and present.isdisjoint(parent_key for _, parent_key in wanted):
                self.missing_parents[(child.plan.rule.name, row[: child.plan.key_width]), key] = wanted

    async def parent_identities(self, target: TargetTable, row: Row, keys: Sequence[ForeignKey] = ()) -> list[bytes]:
        """Returns the identities of the keys under two-way rules that a row refers to, whether or not they exist.

        It follows those foreign keys, or else all.
        """
        identities: list[bytes] = []
        for key in keys or target.table.foreign_keys:
            for plan in self._two_way_plans_on(key.parent):
                with suppress(UnfitTableError):
                    parent = await self._shapes.bind(plan)
                    if isinstance(parent, TargetTable) and (wanted := parent.referred_key(key, target, row)):
                        identities += (await identify(self._mysql, plan, [wanted])).values()
        return identities

    def has_two_way_descendants(self, table: Table) -> bool:
        return any(plan.rule.two_way for name in table.cascades_to for plan in self.plans_on(name))

    async def descendants(self, target: TargetTable, keys: Sequence[Row]) -> list[RelatedRow]:
        """Locks and returns the rows of two-way rules that deleting these keys would delete or change."""
        descendants = []
        for start in range(0, len(keys), _VALUES_PER_QUERY):
            condition = target.where(keys[start : start + _VALUES_PER_QUERY])
            async for table, child_condition in self._cascade(target.table, condition, set(), depth=1):
                descendants += await self._locate(self._two_way_plans_on(table), child_condition, " FOR UPDATE")
        return descendants

    async def _cascade(
        self, table: Table, condition: str, followed: set[tuple[ForeignKey, Row]], depth: int
    ) -> AsyncIterator[tuple[TableName, str]]:
        """Yields each table that a delete reaches, with an SQL condition for its rows. `followed` ends any cycle."""
        if depth > _MAX_CASCADE_DEPTH:
            return
        for key in table.referrers:
            if not key.acts_on_delete:
                continue
            columns = [table[name] for name in key.referenced]
            reader = RowReader(columns)
            sql = f"SELECT {reader.select_list} FROM {table.name.sql} WHERE {condition} FOR UPDATE"
            rows = [row for row in reader.read_all(await self._mysql.rows(sql)) if (key, row) not in followed]
            followed.update((key, row) for row in rows)
            writers = list(map(literal_writer, columns))
            literals = {tuple(write(value) for write, value in zip(writers, row, strict=True)) for row in rows}
            for child_condition in _conditions(key.columns, literals):
                yield key.child, child_condition
                if key.on_delete != "CASCADE":
                    continue
                child = await self._shapes.table(key.child)
                if self.has_two_way_descendants(child):
                    async for reached in self._cascade(child, child_condition, followed, depth + 1):
                        yield reached

    async def _locate(self, plans: Sequence[Plan], condition: str, lock: str = "") -> list[RelatedRow]:
        """Returns the rows that meet a condition: for the rules that select them, or for every rule if none does."""
        rows_by_plan = {}
        for plan in plans:
            try:
                table = await self._shapes.bind(plan)
                rows_by_plan[plan] = await table.locate(self._mysql, condition, lock)
            except UnfitTableError:
                # A blocked shore-to-ship rule removes no row from a ship, so it need not stop the other rules.
                if plan.rule.sent_by("ship"):
                    raise
        selected = {key for rows in rows_by_plan.values() for key, is_selected in rows.items() if is_selected}
        return [
            RelatedRow(plan, key, identity, not rows[key])
            for plan, rows in rows_by_plan.items()
            for key, identity in (await identify(self._mysql, plan, rows)).items()
            if rows[key] or key not in selected
        ]


async def find_rival(shapes: TableBinder, plan: Plan, row: Row, only_if_absent: bool = False) -> Rival | None:
    """Returns a row's rival: the row that has one of its unique keys under another primary key.

    Returns None unless there is exactly one such row, and it is the ship's. With `only_if_absent`, it also returns None
    if the table has a row under this row's own key.
    """
    target = await shapes.bind(plan)
    if not isinstance(target, TargetTable):
        return None
    if only_if_absent and await target.locate(shapes.mysql, target.where([row[: plan.key_width]])):
        return None
    in_scope_by_key: dict[Row, bool] = {}
    for names in target.table.unique_keys:
        for condition in _conditions(names, target.literals_of(names, [row])):
            in_scope_by_key |= await target.locate(shapes.mysql, condition)
    in_scope_by_key.pop(row[: plan.key_width], None)
    if list(in_scope_by_key.values()) != [True]:
        return None
    return Rival(*(await identify(shapes.mysql, plan, in_scope_by_key)).popitem())


def _conditions(names: Sequence[str], literals: Collection[tuple[str, ...]]) -> Iterator[str]:
    """Yields SQL conditions that together match all the rows of literals, a limited number in each."""
    ordered = sorted(literals)
    return (
        any_of(names, ordered[start : start + _VALUES_PER_QUERY]) for start in range(0, len(ordered), _VALUES_PER_QUERY)
    )
