"""Keeps a change from harming other rows, or from being attached to the wrong one."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from hawser.core.apply.cascades import seen_below
from hawser.core.apply.detector import ConflictDetector
from hawser.core.apply.tolerance import DISPUTED, rules_behind, rules_healing
from hawser.core.rows.changes import ApplyStatus, Change, Operation
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.site.apply.new_columns import NewColumns
from hawser.site.apply.peer_state import PeerState
from hawser.site.apply.references import References, Relative, RuleKey, find_rival
from hawser.site.mysql.shapes import Shapes
from hawser.site.mysql.statements import Target
from hawser.site.mysql.text import identify

DOUBTFUL_PARENT = "the row that it refers to is another record on the target, or has left this ship's scope"
UNSEEN_BELOW = "The delete would cascade into rows that its origin had not seen as they are."


class Relations:
    """For one try at a transaction. It asks nothing about a table that has no foreign key."""

    def __init__(self, shapes: Shapes, past: PeerState, automatic_verdict: bool) -> None:
        self._shapes, self._past, self._automatic_verdict = shapes, past, automatic_verdict
        self.new_columns = NewColumns(shapes, past)
        self._references: References | None = None
        self._collided_rules: set[str] | None = None
        self._collisions: dict[bytes, bool] = {}
        """What this transaction has shown of a key: whether each end has a record of its own under it."""
        self._applied: set[RuleKey] = set()
        self._fenced: set[bytes] = set()
        """The rows that were locked when intake last caught up."""

    async def _follow(self) -> References:
        self._references = self._references or References(self._shapes, await self._past.plans())
        return self._references

    async def _rules_with_collisions(self) -> set[str]:
        if self._collided_rules is None:
            self._collided_rules = set(await self._past.collided_rules())
        return self._collided_rules

    def note_applied(self, target: Target, changes: Iterable[Change]) -> None:
        """Their rows are as the peer has them, so a cascade loses nothing there."""
        if target.table.deleted_with:
            self._applied.update((target.plan.rule.name, key) for each in changes for key in target.plan.keys(each))

    async def note(self, target: Target, change: Change, fate: ApplyStatus) -> None:
        """A collision is stored only after the commit, but this transaction's later changes must not pass it."""
        plan, took_effect = target.plan, fate in (ApplyStatus.APPLIED, ApplyStatus.ALREADY)
        if took_effect:
            self.note_applied(target, [change])
        may_be_new = change.operation == Operation.INSERT or (change.baseline == DISPUTED and target.end == "ship")
        collides = may_be_new and fate in (ApplyStatus.CLASH, ApplyStatus.REJECTED)
        if not target.table.referenced or not (collides or (took_effect and target.end == "ship")):
            return
        if collides or plan.rule.name in await self._rules_with_collisions():
            await self._note_collisions(plan, [change.key], collides)

    async def note_left_to_catch_up(self, judge: ConflictDetector, changes: Iterable[Change]) -> None:
        """A catch-up will bring the rows of these inserts. Until then, a row with such a key is another record."""
        plan, inserts = judge.plan, (change for change in changes if change.operation == Operation.INSERT)
        keys = [change.key for change in inserts if judge.accepts_key(range(plan.key_width), change.key)]
        if keys and plan.rule.two_way and plan.assignment.target.referenced:
            await self._note_collisions(plan, keys, collides=True)

    async def _note_collisions(self, plan: Plan, keys: Sequence[Row], collides: bool) -> None:
        (await self._rules_with_collisions()).add(plan.rule.name)
        self._collisions |= dict.fromkeys((await identify(self._shapes.mysql, plan, keys)).values(), collides)

    async def has_doubtful_parent(self, target: Target, writes: Sequence[tuple[Row | None, Row]]) -> bool:
        """Whether a write, given as the row before and after, would take a parent that its origin did not mean.

        That is so if each end has a record of its own under the parent's key, or the parent has left the ship's scope.
        """
        for key in target.table.foreign_keys:
            rows = [new for old, new in writes if target.takes_new_parent(key, old, new)]
            if rows and await self._may_be_doubtful(target, (await self._follow()).plans_on(key.parent)):
                parents = await (await self._follow()).parents(target, key, rows)
                if await self._has_collided(parents) or (target.plan.rule.two_way and await self._has_left(parents)):
                    return True
        return False

    async def strands_row(self, target: Target, current: Row | None, result: Row) -> bool:
        """Whether an automatic verdict would put a ship's row under a parent outside that ship's scope.

        The parent may have moved since the evidence was read. Only a person may leave a row where no ship can have it.
        """
        keys = target.table.foreign_keys if self._automatic_verdict and target.plan.rule.two_way else ()
        for key in (each for each in keys if target.takes_new_parent(each, current, result)):
            if any(each.out_of_scope for each in await (await self._follow()).parents(target, key, [result])):
                return True
        return False

    async def has_unsettled_parent(self, target: Target, tables: Collection[TableName], rows: Sequence[Row]) -> bool:
        """Whether one of the rows refers to a row in those tables that is not the peer's, or that it may not have seen.

        The peer's insert of another record with that key could then still be on its way.
        """
        references, keys = await self._follow(), (key for key in target.table.foreign_keys if key.parent in tables)
        parents = [each for key in keys for each in await references.parents(target, key, rows)]
        own = [each for each in parents if each.plan.rule.two_way]
        if any(each.foreign and each.plan.rule.sent_by("ship") for each in parents) or await self._last_writes(own):
            return True
        healing = rules_healing(await self._past.loading(), target.end)
        return any(each.plan.rule.name in healing for each in own)

    def under_unchecked_parents(self, written: Iterable[RuleKey]) -> set[RuleKey]:
        """Of the rows that this transaction has written, gives those whose parent was missing when it was checked.

        MySQL cannot lock a missing row. Unless the transaction wrote that parent too, the application has just done so.
        """
        if not (missing := self._references and self._references.missing_parents):
            return set()
        own = set(written)
        return {child for (child, _), parent in missing.items() if child in own and own.isdisjoint(parent)}

    async def may_have_deleted_parent(self, target: Target, row: Row) -> bool:
        """Whether this end has written a parent's key unseen. If that parent is missing, no load will bring it."""
        if not (identities := await (await self._follow()).parent_identities(target, row)):
            return False
        await self._past.catch_up()
        return bool(await self._past.last_writes(identities) or await self._past.disputed(identities))

    async def rival_row(self, target: Target, row: Row) -> Row | None:
        rival = await find_rival(self._shapes, target.plan, row)
        return next(iter(await target.lock(self._shapes.mysql, [rival.key])), None) if rival else None

    async def _may_be_doubtful(self, target: Target, parents: Sequence[Plan]) -> bool:
        may_leave = target.end == "shore" and target.plan.rule.two_way
        if may_leave and any(plan.tracks_writes and plan.rule.node_references for plan in parents):
            return True
        return bool(parents) and not (await self._rules_with_collisions()).isdisjoint(it.rule.name for it in parents)

    async def _has_collided(self, parents: Sequence[Relative]) -> bool:
        rules = await self._rules_with_collisions()
        asked = [each for each in parents if each.plan.rule.name in rules and each.identity not in self._collisions]
        if any(self._collisions.get(each.identity) for each in parents):
            return True
        keys, foreign = [each.identity for each in asked], [each.identity for each in asked if each.foreign]
        if asked and await self._past.has_collision(keys, foreign):
            return True
        kept = await self._past.kept(asked, gaps=True) if asked else ()
        if any(each.foreign for each in kept) or await self._last_writes(kept):
            return True
        return bool(kept) and await self._may_have_kept_too(kept)

    async def _may_have_kept_too(self, rows: Sequence[Relative]) -> bool:
        """Whether this end may also have a change to one of the keys that no capture has reported yet.

        If both ends have had a gap, that holds for every key. Those are not doubted, or each new child would wait.
        """
        loading, end = await self._past.loading(), self._shapes.end
        behind, healing = rules_behind(loading, end), rules_healing(loading, end)
        if any(each.plan.rule.name in behind - healing for each in rows):
            return True
        unknown = [each for each in rows if each.plan.rule.name in healing]
        return bool(unknown and await self._past.kept(unknown, gaps=False))

    async def _has_left(self, parents: Sequence[Relative]) -> bool:
        """Until the ship has let go of a row, the shore remembers the write that took it, or has a conflict over it.

        If that write was not captured, the row's rule has yet to catch up.
        """
        if not (gone := [each for each in parents if each.out_of_scope]):
            return False
        if await self._last_writes(gone) or await self._past.disputed([each.identity for each in gone]):
            return True
        return not rules_behind(await self._past.loading(), "shore").isdisjoint(each.plan.rule.name for each in gone)

    async def _last_writes(self, locked: Collection[Relative]) -> Mapping[bytes, int]:
        if not locked:
            return {}
        await self._fence(locked)
        return await self._past.last_writes({each.identity for each in locked})

    async def _fence(self, locked: Collection[Relative]) -> None:
        if not self._fenced.issuperset(identities := {each.identity for each in locked}):
            await self._past.catch_up()
            self._fenced |= identities

    async def _below(self, target: Target, keys: Sequence[Row], spared: Collection[RuleKey]) -> list[Relative]:
        if not (keys and await self.guards_deletes(target)):
            return []
        found = await (await self._follow()).descendants(target, keys)
        return [
            it for it in found if (place := (it.plan.rule.name, it.key)) not in self._applied and place not in spared
        ]

    async def guards_deletes(self, target: Target) -> bool:
        """Whether a delete there can cascade into the rows of a two-way rule."""
        return bool(target.table.cascades_to) and (await self._follow()).has_two_way_descendants(target.table)

    async def prepare(self, deletes: Mapping[Target, Sequence[Row]], written: Collection[RuleKey]) -> None:
        """Locks what the transaction's deletes will reach, so that intake has to catch up only once."""
        await self._fence([it for target, keys in deletes.items() for it in await self._below(target, keys, written)])

    async def _has_new_entries(self, rows: Sequence[Relative]) -> bool:
        targets = {plan: await self._shapes.bind(plan) for plan in dict.fromkeys(each.plan for each in rows)}
        for row in rows:
            if isinstance(target := targets[row.plan], Target) and await self.new_columns.entered(target, row.key):
                return True
        return False

    async def would_lose_edits(
        self, target: Target, deletes: Sequence[Change], spared: Collection[RuleKey] = ()
    ) -> bool:
        """Whether one of the deletes may cascade into an edit that its origin had not seen. For a single one, it does.

        `spared` are the rows that the peer's own changes write at the same time. Whoever decided a verdict was told of
        the rows below it, so only a write that is in no conflict's evidence stops one.
        """
        if not (below := await self._below(target, [change.key for change in deletes], spared)):
            return False
        if deletes[0].operation != Operation.VERDICT and (
            any(each.foreign for each in below) or await self._past.disputed([each.identity for each in below])
        ):
            return True
        if deletes[0].operation != Operation.VERDICT and await self._has_new_entries(below):
            return True
        writes, seen = await self._last_writes(below), [seen_below(target.plan, change) for change in deletes]
        least = {rule: min(each.get(rule, 0) for each in seen) for rule in {each.plan.rule.name for each in below}}
        behind = rules_behind(await self._past.loading(), target.end)
        return any(
            writes.get(each.identity, 0) > least[each.plan.rule.name] or each.plan.rule.name in behind for each in below
        )
