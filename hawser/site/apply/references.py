"""Follows foreign and unique keys from a rule's rows to other rows of the same site."""

from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hawser.core.base.errors import UnfitTableError
from hawser.core.conflicts.evidence import Rival
from hawser.core.rows.schema import ForeignKey, Table, TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.site.mysql.shapes import Shapes
from hawser.site.mysql.sql import RowReader, any_of, writer
from hawser.site.mysql.statements import Target
from hawser.site.mysql.text import identify

_VALUES_A_QUERY = 1000
_MAX_CASCADE_DEPTH = 15
"""MySQL's own limit."""

RuleKey = tuple[str, Row]
"""A rule's name, and a key of that rule."""


class Relative(NamedTuple):
    """A row of one rule."""

    plan: Plan
    key: Row
    identity: bytes
    foreign: bool
    """None of the peer's rules for its table selects it."""

    @property
    def out_of_scope(self) -> bool:
        """Whether it is foreign by a filter that gives each ship its own rows."""
        return self.foreign and bool(self.plan.rule.node_references)


class References:
    """For one transaction, over the rules that run with one peer."""

    def __init__(self, shapes: Shapes, plans: Iterable[Plan]) -> None:
        self._shapes, self._mysql = shapes, shapes.mysql
        self._plans: defaultdict[TableName, list[Plan]] = defaultdict(list)
        self.missing_parents: dict[tuple[RuleKey, ForeignKey], set[RuleKey]] = {}
        """For each child whose parent was looked for in vain, the parent's key under each rule that may bring it."""
        for plan in plans:
            if shapes.end == "shore" or plan.rule.two_way:
                self._plans[plan.rule.table_on(shapes.end)].append(plan)

    def plans_on(self, table: TableName) -> Sequence[Plan]:
        return self._plans.get(table, ())

    async def parents(self, target: Target, key: ForeignKey, rows: Sequence[Row]) -> list[Relative]:
        """Gives the rows that these refer to by that foreign key, and keeps them from changing."""
        referred = target.spelled(key.columns, rows)
        conditions = _conditions(key.referenced, referred)
        found = [it for each in conditions for it in await self._locate(self.plans_on(key.parent), each, " FOR SHARE")]
        if len(present := {each.key for each in found}) < len(referred):
            await self._note_missing(target, key, rows, present)
        return found

    async def _note_missing(self, child: Target, key: ForeignKey, rows: Sequence[Row], present: set[Row]) -> None:
        bound = [await self._shapes.bind(plan) for plan in self.plans_on(key.parent) if plan.rule.sent_by("ship")]
        parents = [each for each in bound if isinstance(each, Target)]
        for row in rows:
            wanted = {(each.plan.rule.name, it) for each in parents if (it := each.referred_key(key, child, row))}
            if wanted and present.isdisjoint(parent_key for _, parent_key in wanted):
                self.missing_parents[(child.plan.rule.name, row[: child.plan.key_width]), key] = wanted

    async def parent_identities(self, target: Target, row: Row) -> list[bytes]:
        """Of the keys under two-way rules that the row refers to, also if the table has no such row."""
        found = list[bytes]()
        for key in target.table.foreign_keys:
            for plan in (each for each in self.plans_on(key.parent) if each.rule.two_way):
                with suppress(UnfitTableError):
                    parent = await self._shapes.bind(plan)
                    if isinstance(parent, Target) and (wanted := parent.referred_key(key, target, row)):
                        found += (await identify(self._mysql, plan, [wanted])).values()
        return found

    def has_two_way_descendants(self, table: Table) -> bool:
        return any(plan.rule.two_way for name in table.cascades_to for plan in self.plans_on(name))

    async def descendants(self, target: Target, keys: Sequence[Row]) -> list[Relative]:
        """Gives and locks the rows of two-way rules that deleting these keys would delete or change."""
        found = []
        for start in range(0, len(keys), _VALUES_A_QUERY):
            condition = target.where(keys[start : start + _VALUES_A_QUERY])
            async for table, below in self._cascade(target.table, condition, set(), 1):
                found += await self._locate(
                    [it for it in self.plans_on(table) if it.rule.two_way], below, " FOR UPDATE"
                )
        return found

    async def _cascade(
        self, table: Table, condition: str, followed: set[tuple[ForeignKey, Row]], depth: int
    ) -> AsyncIterator[tuple[TableName, str]]:
        """Gives each table that a delete reaches, with an SQL condition for its rows."""
        for key in (each for each in table.referrers if each.acts_on_delete and depth <= _MAX_CASCADE_DEPTH):
            columns = [table[name] for name in key.referenced]
            reader = RowReader(columns)
            sql = f"SELECT {reader.select_list} FROM {table.name.sql} WHERE {condition} FOR UPDATE"
            rows = [it for it in reader.read_all(await self._mysql.rows(sql)) if (key, it) not in followed]
            followed.update((key, row) for row in rows)
            spellers = list(map(writer, columns))
            literals = {tuple(spell(it) for spell, it in zip(spellers, row, strict=True)) for row in rows}
            for below in _conditions(key.columns, literals):
                yield key.child, below
                if key.on_delete == "CASCADE" and self.has_two_way_descendants(
                    child := await self._shapes.table(key.child)
                ):
                    async for each in self._cascade(child, below, followed, depth + 1):
                        yield each

    async def _locate(self, plans: Sequence[Plan], condition: str, lock: str = "") -> list[Relative]:
        """A row that one of the rules selects is given for that rule alone."""
        found = {}
        for plan in plans:
            # A rule that only goes down takes no row from a ship while it is blocked, so it need not stop the others.
            with suppress(*[UnfitTableError] * (not plan.rule.sent_by("ship"))):
                found[plan] = await (await self._shapes.bind(plan)).locate(self._mysql, condition, lock)
        selected = {key for rows in found.values() for key, is_own in rows.items() if is_own}
        return [
            Relative(plan, key, identity, not rows[key])
            for plan, rows in found.items()
            for key, identity in (await identify(self._mysql, plan, rows)).items()
            if rows[key] or key not in selected
        ]


async def find_rival(shapes: Shapes, plan: Plan, row: Row, only_if_absent: bool = False) -> Rival | None:
    """Gives the row that has this row's unique keys under another primary key, if it is the only one and the ship's.

    With `only_if_absent`, it gives none if the table has a row under this row's own key.
    """
    target, found = await shapes.bind(plan), dict[Row, bool]()
    if not isinstance(target, Target):
        return None
    if only_if_absent and await target.locate(shapes.mysql, target.where([row[: plan.key_width]])):
        return None
    for names in target.table.unique_keys:
        for condition in _conditions(names, target.spelled(names, [row])):
            found |= await target.locate(shapes.mysql, condition)
    found.pop(row[: plan.key_width], None)
    if list(found.values()) != [True]:
        return None
    return Rival(*(await identify(shapes.mysql, plan, found)).popitem())


def _conditions(names: Sequence[str], literals: Collection[tuple[str, ...]]) -> Iterator[str]:
    ordered = sorted(literals)
    return (any_of(names, ordered[at : at + _VALUES_A_QUERY]) for at in range(0, len(ordered), _VALUES_A_QUERY))
