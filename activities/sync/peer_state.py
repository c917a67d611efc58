"""Answers the questions of the shore's applier about one ship, from PostgreSQL."""

from collections.abc import Collection, Mapping, Sequence

from hawser.core.apply.streams import ApplyBatch
from hawser.core.base.errors import HawserError
from hawser.core.link.protocol import LoadingRule
from hawser.core.rows.changes import Change
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.shore.shore_evidence import kept_by_ship, wait_for_shore_intake
from hawser.site.apply.references import RelatedRow
from hawser.site.apply.retention import RetainedRows
from hawser.site.mysql.connection import MySQLPool
from hawser.store.conflicts import conflict_queries
from hawser.store.db.database import Database
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import downlink_queries, unread_messages
from hawser.store.repairs import repair_queries
from hawser.store.rules import rule_queries
from hawser.store.snapshots import chunk_requests, snapshots


class ShorePeerState:
    """The shore's `PeerState`, for one batch of one ship. That protocol describes the methods."""

    retained_rows: RetainedRows | None = None

    def __init__(
        self,
        database: Database,
        pool: MySQLPool,
        plans: PlanCache,
        node: str,
        unstarted: Collection[str] = (),
        from_seq: int | None = None,
    ) -> None:
        """`from_seq` is the batch's lowest seq. `unstarted` has the ship's rules that intake does not run yet."""
        self._from_seq = from_seq
        self._database, self._pool, self._plans, self._node, self._unstarted = database, pool, plans, node, unstarted

    async def rules_in_conflict(self) -> Collection[str]:
        async with self._database.session() as session:
            return set(await conflict_queries.rules_in_conflict(session, self._node))

    async def keys_in_conflict(self, keys: Collection[bytes]) -> Collection[bytes]:
        async with self._database.session() as session:
            return await conflict_queries.keys_in_conflict(session, self._node, list(keys))

    async def keys_set_aside(self, keys: Collection[bytes]) -> Collection[bytes]:
        return ()

    async def last_writes(self, keys: Collection[bytes]) -> Mapping[bytes, int]:
        async with self._database.session() as session:
            return {row.key: row.seq for row in await conflict_queries.last_writes(session, self._node, list(keys))}

    async def peer_has_retained(self, keys: Collection[bytes]) -> bool:
        async with self._database.session() as session:
            return await conflict_queries.has_retained_row(session, self._node, list(keys))

    async def collided_rules(self) -> Collection[str]:
        async with self._database.session() as session:
            return await conflict_queries.collided_rules(session, self._node, self._from_seq)

    async def has_collision(self, keys: Collection[bytes], unselected: Collection[bytes]) -> bool:
        async with self._database.session() as session:
            return await conflict_queries.has_collision(
                session, self._node, list(keys), list(unselected), self._from_seq
            )

    async def rules_with_freed_keys(self) -> Collection[str]:
        async with self._database.session() as session:
            return await conflict_queries.rules_with_freed_keys(session, self._node)

    async def freed_keys(self, keys: Collection[bytes]) -> Sequence[tuple[bytes, int | None]]:
        async with self._database.session() as session:
            return await conflict_queries.freed_keys(session, self._node, list(keys))

    async def awaiting_catch_up(self, rows: Sequence[RelatedRow], gaps: bool) -> Sequence[RelatedRow]:
        async with self._database.session() as session:
            return await kept_by_ship(session, self._node, rows, gaps)

    async def running_plans(self) -> Sequence[Plan]:
        async with self._database.session() as session:
            return await self._plans.running(session, self._node)

    async def later_offered_plan(self, plan: Plan, only_active: bool = False) -> Plan | None:
        async with self._database.session() as session:
            later = await rule_queries.later_assignment_id(
                session, self._node, plan.rule.name, plan.assignment.id, only_active
            )
            return await self._plans.one(session, later) if later else None

    async def wait_for_intake(self) -> None:
        await wait_for_shore_intake(self._database.session, self._pool)

    async def running_loads(self) -> Sequence[LoadingRule]:
        async with self._database.session() as session:
            return await snapshots.loading_rules(session, self._node)

    async def is_relayed(self, table: TableName) -> bool:
        async with self._database.session() as session:
            return table in [TableName.parse(source) for source in await downlink_queries.shore_sources(session)]

    async def edited_on_target(self, plan: Plan, keys: Collection[Row]) -> Collection[Row]:
        await self.wait_for_intake()
        async with self._database.session() as session:
            listed = list(keys)
            numbers = await repair_queries.target_edits(session, plan.rule.name, chunk_requests.pack_keys(listed))
            return [listed[number - 1] for number in numbers]

    async def keep_messages(self, batch: ApplyBatch, offset: int, messages: Sequence[Change]) -> None:
        """Does nothing if no message is worth keeping, since a copy that a failed try has left does no harm."""
        if messages := unread_messages.worth_keeping(messages):
            async with self._database.session() as session:
                await unread_messages.keep(session, {batch.stream: messages}, batch.after_offset, offset)

    def require_ready(self, plan: Plan) -> None:
        """Raises until intake has started this two-way rule, since an earlier write would not reach the other ships.

        Otherwise the shore applies changes under any version that it has given the ship.
        """
        if plan.rule.two_way and plan.rule.name in self._unstarted:
            raise HawserError("Waiting for the shore's capture to reach the start of this rule")
