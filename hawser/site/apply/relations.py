"""Keeps a change from harming related rows, or from attaching its row to the wrong parent.

A delete must not cascade into an edit that its origin had not seen. A child must not be attached to a parent whose key
has a collision, which means that each end has inserted a different record under that key, or to one whose key this
end has reused. See "Related rows" in docs/conflicts.md.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

from hawser.core.apply.cascades import seen_below
from hawser.core.apply.detector import ConflictDetector
from hawser.core.apply.tolerance import DISPUTED, rules_behind, rules_healing
from hawser.core.rows.changes import SET_ASIDE, ApplyStatus, Change, Operation
from hawser.core.rows.schema import ForeignKey, TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.site.apply.broken_keys import explain_key_error
from hawser.site.apply.missing_parents import may_lack_parents
from hawser.site.apply.new_columns import NewColumnGuard
from hawser.site.apply.peer_state import PeerState
from hawser.site.apply.references import RelatedRow, RelatedRowFinder, RuleKey, find_rival
from hawser.site.apply.retention import Retention
from hawser.site.mysql.shapes import TableBinder
from hawser.site.mysql.statements import TargetTable
from hawser.site.mysql.text import identify

DOUBTFUL_PARENT = "the row that it refers to is another record on the target, or has left this ship's scope"
UNSEEN_DESCENDANTS = "The delete would cascade into rows that its origin had not seen as they are."


def _minds_leaving_parents(target: TargetTable) -> bool:
    """Returns whether a change under a parent that has left the ship's scope is a conflict."""
    return target.plan.rule.two_way or bool(target.parent_tables)


class RelationGuard:
    """Checks related rows in one attempt at a transaction. It makes no query for a table without foreign keys."""

    def __init__(self, shapes: TableBinder, peer: PeerState, automatic_verdict: bool) -> None:
        self._shapes, self._peer, self.automatic_verdict = shapes, peer, automatic_verdict
        self.new_columns = NewColumnGuard(shapes, peer)
        self.retention = peer.retained_rows and Retention(shapes, peer.retained_rows)
        self.explain_key_error = partial(explain_key_error, shapes)
        self._references: RelatedRowFinder | None = None
        self._collided_rules: set[str] | None = None
        self._freeing_rules: Collection[str] | None = None
        self._collisions: dict[bytes, bool] = {}
        """For each identity that this transaction has evidence about, whether it has a collision."""
        self._applied: set[RuleKey] = set()
        self._locked_at_last_fence: set[bytes] = set()
        """The identities of the rows that were already locked when intake last caught up."""

    async def _finder(self) -> RelatedRowFinder:
        self._references = self._references or RelatedRowFinder(self._shapes, await self._peer.running_plans())
        return self._references

    async def _rules_with_collisions(self) -> set[str]:
        if self._collided_rules is None:
            self._collided_rules = set(await self._peer.collided_rules())
        return self._collided_rules

    def record_applied(self, target: TargetTable, changes: Iterable[Change]) -> None:
        """Records that these changes' rows are as the peer has them, so that a cascade into them loses nothing."""
        if target.table.deleted_with:
            self._applied.update((target.plan.rule.name, key) for change in changes for key in target.plan.keys(change))

    async def record_status(self, target: TargetTable, change: Change, status: ApplyStatus) -> None:
        """Records what became of a change, so that this transaction's later changes respect its collision.

        The collision itself is stored only after the commit.
        """
        plan = target.plan
        took_effect = status in (ApplyStatus.APPLIED, ApplyStatus.ALREADY)
        if took_effect:
            self.record_applied(target, [change])
        may_be_new = change.operation == Operation.INSERT or (change.baseline == DISPUTED and target.end == "ship")
        collides = may_be_new and status in (*SET_ASIDE, ApplyStatus.REJECTED)
        if not target.table.referenced or not (collides or (took_effect and target.end == "ship")):
            return
        # On a ship, a command that takes effect ends any collision under its key.
        if collides or plan.rule.name in await self._rules_with_collisions():
            await self._record_collisions(plan, [change.key], collides)

    async def record_deferred_inserts(self, detector: ConflictDetector, changes: Iterable[Change]) -> None:
        """Records inserts whose rows a catch-up will bring. Until then, a row with such a key is another record."""
        plan = detector.plan
        inserts = (change for change in changes if change.operation == Operation.INSERT)
        keys = [change.key for change in inserts if detector.accepts_key(range(plan.key_width), change.key)]
        if keys and plan.rule.two_way and plan.assignment.target.referenced:
            await self._record_collisions(plan, keys, collides=True)

    async def _record_collisions(self, plan: Plan, keys: Sequence[Row], collides: bool) -> None:
        (await self._rules_with_collisions()).add(plan.rule.name)
        self._collisions |= dict.fromkeys((await identify(self._shapes.mysql, plan, keys)).values(), collides)

    async def is_colliding(self, plan: Plan, key: Row) -> bool:
        """Returns whether each end is known to have inserted a record of its own under the key."""
        identity = (await identify(self._shapes.mysql, plan, [key]))[key]
        return self._collisions.get(identity, await self._peer.has_collision([identity], []))

    async def has_doubtful_parent(self, target: TargetTable, writes: Sequence[tuple[Row | None, Row]]) -> bool:
        """Returns whether a write, given as its row before and after, would get a parent that was not meant.

        That is so if the parent's key has a collision, or if the parent has left the ship's scope.
        """
        for key in target.table.foreign_keys:
            rows = [new for old, new in writes if target.changes_parent(key, old, new)]
            if rows and await self._may_be_doubtful(target, (await self._finder()).plans_on(key.parent)):
                parents = await (await self._finder()).parents(target, key, rows)
                if await self._has_collision(parents):
                    return True
                if _minds_leaving_parents(target) and await self._has_left_scope(parents):
                    return True
        return False

    async def has_reused_parent(self, target: TargetTable, writes: Sequence[tuple[Change, Row | None, Row]]) -> bool:
        """Returns whether a write would get a parent whose key this end has reused, unseen by the write's origin.

        Each write is a change with its row before and after. For a single write the answer is exact.
        """
        for key in target.table.foreign_keys:
            adopted = [(change, new) for change, old, new in writes if target.changes_parent(key, old, new)]
            if not (adopted and await self._may_have_freed_keys((await self._finder()).plans_on(key.parent))):
                continue
            parents = await (await self._finder()).parents(target, key, [row for _, row in adopted])
            seen = [seen_below(target.plan, change) for change, _ in adopted]
            for rule, seq in await self._reuses(parents):
                if any(each.get(rule, 0) < seq for each in seen):
                    return True
        return False

    async def _may_have_freed_keys(self, plans: Sequence[Plan]) -> bool:
        if not (rules := {plan.rule.name for plan in plans if plan.tracks_writes}):
            return False
        if self._freeing_rules is None:
            self._freeing_rules = await self._peer.rules_with_freed_keys()
        return not rules.isdisjoint(self._freeing_rules)

    async def _reuses(self, locked: Sequence[RelatedRow]) -> set[tuple[str, int]]:
        """Returns the rule and the seq of each change with which this end has reused the key of one of the rows."""
        rules = {row.identity: row.plan.rule.name for row in locked}
        freed = await self._peer.freed_keys(rules) if rules else ()
        if any(seq is None for _, seq in freed):
            # The key has a row again, so intake has yet to read its insert.
            await self._wait_for_intake(locked)
            freed = await self._peer.freed_keys(rules)
        return {(rules[identity], seq) for identity, seq in freed if seq}

    async def would_strand_row(self, target: TargetTable, current: Row | None, result: Row) -> bool:
        """Returns whether an automatic verdict would put a ship's row under a parent outside that ship's scope.

        The parent may have moved since the evidence was read. Only a person may leave a row where no ship can have it.
        """
        if not (self.automatic_verdict and target.plan.rule.two_way):
            return False
        for key in target.table.foreign_keys:
            if target.changes_parent(key, current, result):
                parents = await (await self._finder()).parents(target, key, [result])
                if any(parent.out_of_scope for parent in parents):
                    return True
        return False

    async def has_unsettled_parent(
        self, target: TargetTable, tables: Collection[TableName], rows: Sequence[Row]
    ) -> bool:
        """Returns whether a row has a parent in `tables` that is not the peer's, or that the peer may not have seen.

        The peer's insert of another record with that key could then still be on its way.
        """
        finder = await self._finder()
        keys = (key for key in target.table.foreign_keys if key.parent in tables)
        parents = [parent for key in keys for parent in await finder.parents(target, key, rows)]
        two_way = [parent for parent in parents if parent.plan.rule.two_way]
        if any(parent.unselected and parent.plan.rule.sent_by("ship") for parent in parents):
            return True
        if await self._last_writes(two_way):
            return True
        healing = rules_healing(await self._peer.running_loads(), target.end)
        return any(parent.plan.rule.name in healing for parent in two_way)

    def children_of_unchecked_parents(self, written: Iterable[RuleKey]) -> set[RuleKey]:
        """Returns the `written` rows whose parent was missing when it was checked, and was not written here either.

        MySQL cannot lock a missing row. So the application has inserted such a parent since the check.
        """
        if not (missing := self._references and self._references.missing_parents):
            return set()
        written_keys = set(written)
        return {
            child
            for (child, _), parent_keys in missing.items()
            if child in written_keys and written_keys.isdisjoint(parent_keys)
        }

    async def may_have_deleted_parent(self, target: TargetTable, row: Row, keys: Sequence[ForeignKey]) -> bool:
        """Returns whether a parent's key has a conflict or an unseen write of this end, or the ship has retained it.

        `keys` lead to the parents that may be missing. No load will bring such a parent.
        """
        if not (identities := await (await self._finder()).parent_identities(target, row, keys)):
            return False
        if await self._peer.peer_has_retained(identities):
            return True
        await self._peer.wait_for_intake()
        return bool(await self._peer.last_writes(identities) or await self._peer.keys_in_conflict(identities))

    async def may_go_without_parents(self, target: TargetTable, missing: Sequence[ForeignKey]) -> bool:
        """Returns whether each parent that a row lacks may be outside the ship's scope, and the rule allows that."""
        return target.end == "ship" and may_lack_parents(target, missing, await self._peer.running_plans())

    async def rival_row(self, target: TargetTable, row: Row) -> Row | None:
        """Locks and returns the row that has this row's unique key under another primary key, if there is one."""
        rival = await find_rival(self._shapes, target.plan, row)
        return next(iter(await target.lock(self._shapes.mysql, [rival.key])), None) if rival else None

    async def _may_be_doubtful(self, target: TargetTable, parents: Sequence[Plan]) -> bool:
        """Returns whether any row of the parents' rules could be doubtful. If not, no parent needs to be read."""
        may_leave = target.end == "shore" and _minds_leaving_parents(target)
        if may_leave and any(plan.tracks_writes and plan.selects_by_node for plan in parents):
            return True
        rules = {plan.rule.name for plan in parents}
        return bool(rules) and not rules.isdisjoint(await self._rules_with_collisions())

    async def _has_collision(self, parents: Sequence[RelatedRow]) -> bool:
        """Returns whether one of the parents' keys has a collision, or may turn out to have one."""
        rules = await self._rules_with_collisions()
        if any(self._collisions.get(parent.identity) for parent in parents):
            return True
        unknown = [row for row in parents if row.plan.rule.name in rules and row.identity not in self._collisions]
        if not unknown:
            return False
        unselected = [row.identity for row in unknown if row.unselected]
        if await self._peer.has_collision([row.identity for row in unknown], unselected):
            return True
        return await self._may_collide_in_catch_up(unknown)

    async def _may_collide_in_catch_up(self, parents: Sequence[RelatedRow]) -> bool:
        """Returns whether a catch-up is still to bring a row whose key this end may have used for another record."""
        if not (awaited := await self._peer.awaiting_catch_up(parents, gaps=True)):
            return False
        if any(row.unselected for row in awaited) or await self._last_writes(awaited):
            return True
        return await self._may_have_unreported_write(awaited)

    async def _may_have_unreported_write(self, rows: Sequence[RelatedRow]) -> bool:
        """Returns whether this end, too, may have a change to one of the keys that no capture has reported yet.

        If both ends have had a gap, that is true of every key. It is then ignored, or else every new child would wait.
        """
        loads = await self._peer.running_loads()
        end = self._shapes.end
        behind, healing = rules_behind(loads, end), rules_healing(loads, end)
        if any(row.plan.rule.name in behind - healing for row in rows):
            return True
        unknown = [row for row in rows if row.plan.rule.name in healing]
        return bool(unknown and await self._peer.awaiting_catch_up(unknown, gaps=False))

    async def _has_left_scope(self, parents: Sequence[RelatedRow]) -> bool:
        """Returns whether a parent has left the ship's scope while the ship may still have it.

        Until the ship has dropped or retained the row, the shore remembers the write that moved it, or has a conflict
        over it. If that write was not captured, the row's rule has yet to catch up.
        """
        if not (gone := [row for row in parents if row.out_of_scope]):
            return False
        identities = [row.identity for row in gone]
        if await self._last_writes(gone) or await self._peer.keys_in_conflict(identities):
            return True
        if await self._peer.peer_has_retained(identities):
            return True
        return not rules_behind(await self._peer.running_loads(), "shore").isdisjoint(
            row.plan.rule.name for row in gone
        )

    async def _last_writes(self, locked: Collection[RelatedRow]) -> Mapping[bytes, int]:
        if not locked:
            return {}
        await self._wait_for_intake(locked)
        return await self._peer.last_writes({row.identity for row in locked})

    async def _wait_for_intake(self, locked: Collection[RelatedRow]) -> None:
        """Waits until intake knows every write to the locked rows, unless it has caught up since they were locked."""
        if not self._locked_at_last_fence.issuperset(identities := {row.identity for row in locked}):
            await self._peer.wait_for_intake()
            self._locked_at_last_fence |= identities

    async def _descendants(
        self, target: TargetTable, keys: Sequence[Row], skipped: Collection[RuleKey]
    ) -> list[RelatedRow]:
        """Locks the rows that deleting the keys would reach. Returns those that are neither applied nor `skipped`."""
        if not (keys and await self.guards_deletes(target)):
            return []
        rows = await (await self._finder()).descendants(target, keys)
        return [
            row for row in rows if (key := (row.plan.rule.name, row.key)) not in self._applied and key not in skipped
        ]

    async def guards_deletes(self, target: TargetTable) -> bool:
        """Returns whether a delete in the target's table can cascade into the rows of a two-way rule."""
        return bool(target.table.cascades_to) and (await self._finder()).has_two_way_descendants(target.table)

    async def lock_descendants(
        self, deletes: Mapping[TargetTable, Sequence[Row]], written: Collection[RuleKey]
    ) -> None:
        """Locks all that the transaction's deletes will reach, so that intake has to catch up only once."""
        await self._wait_for_intake(
            [row for target, keys in deletes.items() for row in await self._descendants(target, keys, written)]
        )

    async def _has_new_column_values(self, rows: Sequence[RelatedRow]) -> bool:
        targets = {plan: await self._shapes.bind(plan) for plan in dict.fromkeys(row.plan for row in rows)}
        for row in rows:
            if isinstance(target := targets[row.plan], TargetTable) and await self.new_columns.find_values(
                target, row.key
            ):
                return True
        return False

    async def would_lose_edits(
        self, target: TargetTable, deletes: Sequence[Change], skipped: Collection[RuleKey] = ()
    ) -> bool:
        """Returns whether one of the deletes may cascade into an edit that its origin had not seen.

        For a single delete the answer is exact. `skipped` has the rows that the peer's own changes write at the same
        time. Whoever decided a verdict was told of its descendants, so only a write that is in no conflict's evidence
        stops a verdict.
        """
        if not (descendants := await self._descendants(target, [change.key for change in deletes], skipped)):
            return False
        if deletes[0].operation != Operation.VERDICT and (
            any(row.unselected for row in descendants)
            or await self._peer.keys_in_conflict([row.identity for row in descendants])
            or await self._has_new_column_values(descendants)
        ):
            return True
        return await self._has_unseen_writes(target, deletes, descendants)

    async def _has_unseen_writes(
        self, target: TargetTable, deletes: Sequence[Change], rows: Sequence[RelatedRow]
    ) -> bool:
        """Returns whether this end may have a write to one of the rows that the origin of some delete had not seen."""
        writes = await self._last_writes(rows)
        seen_by_delete = [seen_below(target.plan, change) for change in deletes]
        rules = {row.plan.rule.name for row in rows}
        least_seen = {rule: min(seen.get(rule, 0) for seen in seen_by_delete) for rule in rules}
        loads = await self._peer.running_loads()
        behind = rules_behind(loads, target.end)
        if deletes[0].operation == Operation.VERDICT:
            # The other end may have the rows without their parent, and its healing would send them back.
            behind |= rules_healing(loads, "ship" if target.end == "shore" else "shore")
        return any(
            writes.get(row.identity, 0) > least_seen[row.plan.rule.name] or row.plan.rule.name in behind for row in rows
        )
