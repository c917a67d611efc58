"""Applies the shore's commands to the ship's MySQL, and answers the applier's questions from the ship's state."""

from collections.abc import Callable, Collection, Mapping, Sequence

import msgpack

from hawser.clock import Clock
from hawser.core.apply.inbox import Settlement
from hawser.core.apply.streams import MAIN_STREAM, ApplyBatch, Stream
from hawser.core.apply.tolerance import rules_healing
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.link.protocol import LoadingRule
from hawser.core.rows.changes import SHORE, Change
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.site.apply.applier import Applier
from hawser.site.apply.references import RelatedRow
from hawser.site.apply.retention import RetainedRows
from hawser.site.apply.step import ApplyStep
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.markers import wait_for_intake
from ship_agent.link.poll_response import raise_if_state_is_copy
from ship_agent.storage import inbox, outbox, plans, queries, set_aside, unread_messages
from ship_agent.storage.records import ActiveRules, Credentials, Inbox, LatestOffer, ShipSnapshots
from ship_agent.storage.retained_rows import StoredRetainedRows
from ship_agent.storage.state import ShipState

_IDLE_SECONDS = 10.0


class _ShipPeerState:
    """The ship's `PeerState`. It reports no conflicts, because only the shore knows which are open."""

    def __init__(self, state: ShipState, pool: MySQLPool, retained_rows: RetainedRows) -> None:
        self._state, self._pool = state, pool
        self.retained_rows: RetainedRows | None = retained_rows

    async def rules_in_conflict(self) -> Collection[str]:
        return ()

    async def keys_in_conflict(self, keys: Collection[bytes]) -> Collection[bytes]:
        return ()

    async def keys_set_aside(self, keys: Collection[bytes]) -> Collection[bytes]:
        return [key for key in keys if queries.is_set_aside(self._state, key)]

    async def last_writes(self, keys: Collection[bytes]) -> Mapping[bytes, int]:
        return {key: seq for key in keys if (seq := queries.own_write_seq(self._state, key)) is not None}

    async def peer_has_retained(self, keys: Collection[bytes]) -> bool:
        return False

    async def collided_rules(self) -> Collection[str]:
        if self._is_shore_healing():
            return [plan.rule.name for plan in await self.running_plans()]
        return queries.rules_with_collisions(self._state)

    async def has_collision(self, keys: Collection[bytes], unselected: Collection[bytes]) -> bool:
        return any(queries.has_collision(self._state, key) for key in keys)

    async def rules_with_freed_keys(self) -> Collection[str]:
        return queries.rules_with_freed_keys(self._state)

    async def freed_keys(self, keys: Collection[bytes]) -> Sequence[tuple[bytes, int | None]]:
        rows = {key: row for key in keys if (row := queries.freed_key(self._state, key))}
        reused = [(key, row.reused_seq) for key, row in rows.items()]
        return [*reused, *((key, None) for key, row in rows.items() if row.is_free)]

    async def awaiting_catch_up(self, rows: Sequence[RelatedRow], gaps: bool) -> Sequence[RelatedRow]:
        """Returns all the rows while any rule heals a gap on the shore, since a parent's rule heals first anyway."""
        return rows if gaps and self._is_shore_healing() else ()

    def _is_shore_healing(self) -> bool:
        return bool(rules_healing(self._state.get(ShipSnapshots).loading, "shore"))

    async def running_plans(self) -> Sequence[Plan]:
        return [plans.plan(self._state, assignment) for assignment in self._state.get(ActiveRules).rules]

    async def later_offered_plan(self, plan: Plan) -> Plan | None:
        wanted = self._state.get(LatestOffer).wanted
        later = (plans.plan(self._state, assignment) for assignment in wanted if assignment > plan.assignment.id)
        return next((other for other in later if other.rule.name == plan.rule.name), None)

    async def wait_for_intake(self) -> None:
        async def last_fence_read() -> int:
            return self._state.get(Cursor).fence

        await wait_for_intake(self._pool, last_fence_read)

    async def running_loads(self) -> Sequence[LoadingRule]:
        """Adds the gaps that the shore has not heard of: only the ship knows that `seen` misses their writes."""
        unreported = (
            rule
            for rule in outbox.rules_with_unreported_gap(self._state)
            if plans.current(self._state)[rule].rule.two_way
        )
        behind = (LoadingRule(rule=rule, since=None, source="ship", table="", behind=True) for rule in unreported)
        return [*self._state.get(ShipSnapshots).loading, *behind]

    async def is_relayed(self, table: TableName) -> bool:
        return False

    async def edited_on_target(self, plan: Plan, keys: Collection[Row]) -> Collection[Row]:
        await self.wait_for_intake()
        return [key for key in keys if queries.is_target_edit(self._state, plan.rule.name, msgpack.packb(key))]

    async def keep_messages(self, batch: ApplyBatch, offset: int, messages: Sequence[Change]) -> None:
        unread_messages.store_copies(self._state, batch, offset, messages)

    def require_ready(self, plan: Plan) -> None:
        """Raises while the ship has been offered this version and does not run it yet."""
        identifier, active = plan.assignment.id, self._state.get(ActiveRules)
        if identifier in self._state.get(LatestOffer).wanted and identifier not in active.rules:
            refusal = " ".join(map(str, active.refused.get(identifier, ())))
            raise HawserError(refusal or "Waiting for the ship to check and activate this version")


class ShipApplyStep(ApplyStep):
    """Applies the shore's commands from the inbox in SQLite."""

    def __init__(self, state: ShipState, pool: MySQLPool, clock: Clock, backoff: Callable[[int], float]) -> None:
        super().__init__(pool, Applier("ship", state.renames))
        self._state, self._clock, self._backoff = state, clock, backoff
        self._retained = StoredRetainedRows(state)
        self._retry_at: dict[str, float] = {}
        """The time of the next try of each parked stream that backs off, by name."""

    def retry_now(self) -> None:
        """Ends the back-off of every parked rule."""
        self._retry_at.clear()

    async def run_due_streams(self) -> float:
        """Runs one step for each stream that is due. Returns the seconds until there may be more to do."""
        raise_if_state_is_copy(self._state)
        # The ship's epoch names the ledger row, because a rebuilt ship gets again what it had not answered.
        main = Stream(SHORE, self._state.get(Credentials).epoch, MAIN_STREAM)
        has_advanced = await self.run(main)
        for name in inbox.parked_streams(self._state):
            if not self._seconds_until_retry(name):
                has_advanced |= await self.run(main._replace(name=name))
        delays = map(self._seconds_until_retry, inbox.parked_streams(self._state))
        return 0 if has_advanced else min(delays, default=_IDLE_SECONDS)

    def _seconds_until_retry(self, stream_name: str) -> float:
        return max(0, self._retry_at.get(stream_name, 0) - self._clock.monotonic())

    async def _next_batch(self, stream: Stream) -> ApplyBatch | None:
        return inbox.next_batch(self._state, stream)

    async def _peer_state(self, batch: ApplyBatch) -> _ShipPeerState:
        return _ShipPeerState(self._state, self._pool, self._retained)

    async def _read_through(self, batch: ApplyBatch, offset: int) -> ApplyBatch:
        inbox.check_ledger_offset(self._state, batch, offset)
        return inbox.read_through(self._state, batch, offset)

    async def _settle(self, settlement: Settlement) -> bool:
        async with self._pool.connection() as mysql:
            await set_aside.record(self._state, mysql, settlement)
        # A retained row that the shore has sent again is back in the scope. If this step is repeated, so is this.
        retained = self._retained
        for rule, keys in settlement.delivered_keys(retained.rules()).items():
            retained.forget(rule, [key for key in keys if retained.digests(rule, key) is not None])
        inbox.settle(self._state, settlement)
        if settlement.may_unblock:
            self.retry_now()
        return True

    async def _back_off(self, stream: Stream, reason: str) -> None:
        """Sets the time of the next try. `inbox.settle` has already stored the reason and counted the failure."""
        if progress := self._state.get(Inbox).streams.get(stream.name):
            self._retry_at[stream.name] = self._clock.monotonic() + self._backoff(progress.failures)
