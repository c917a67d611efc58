"""Moves the mailbox into the ship's MySQL."""

from collections.abc import Callable, Collection, Mapping, Sequence

import msgpack

from hawser.clock import Clock
from hawser.core.apply.streams import MAIN_STREAM, PARKED_PREFIX, ApplyBatch
from hawser.core.apply.tolerance import rules_healing
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.link.protocol import LoadingRule
from hawser.core.rows.changes import Change
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.site.apply.applier import Applier
from hawser.site.apply.references import RelatedRow
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.markers import wait_for_intake
from ship_agent.link.poll_response import raise_if_state_is_copy
from ship_agent.storage import inbox, outbox, plans, queries, set_aside, unread_messages
from ship_agent.storage.records import ActiveRules, Inbox, LatestOffer, ShipSnapshots
from ship_agent.storage.state import ShipState

_IDLE_SECONDS = 10.0


class _ShipPeerState:
    """Only the shore knows of conflicts."""

    def __init__(self, state: ShipState, pool: MySQLPool) -> None:
        self._state, self._pool = state, pool

    async def rules_in_conflict(self) -> Collection[str]:
        return ()

    async def keys_in_conflict(self, keys: Collection[bytes]) -> Collection[bytes]:
        return ()

    async def keys_set_aside(self, keys: Collection[bytes]) -> Collection[bytes]:
        return [key for key in keys if queries.is_set_aside(self._state, key)]

    async def last_writes(self, keys: Collection[bytes]) -> Mapping[bytes, int]:
        return {key: seq for key in keys if (seq := queries.own_write_seq(self._state, key)) is not None}

    async def collided_rules(self) -> Collection[str]:
        if self._is_shore_healing():
            return [plan.rule.name for plan in await self.running_plans()]
        return queries.rules_with_collisions(self._state)

    async def has_collision(self, keys: Collection[bytes], unselected: Collection[bytes]) -> bool:
        return any(queries.has_collision(self._state, key) for key in keys)

    async def awaiting_catch_up(self, rows: Sequence[RelatedRow], gaps: bool) -> Sequence[RelatedRow]:
        """A parent's rule heals before its children's, so it does not matter which rule is still healing."""
        return rows if gaps and self._is_shore_healing() else ()

    def _is_shore_healing(self) -> bool:
        return bool(rules_healing(self._state.get(ShipSnapshots).loading, "shore"))

    async def running_plans(self) -> Sequence[Plan]:
        return [plans.plan(self._state, each) for each in self._state.get(ActiveRules).rules]

    async def later_offered_plan(self, plan: Plan) -> Plan | None:
        later = (
            plans.plan(self._state, each) for each in self._state.get(LatestOffer).wanted if each > plan.assignment.id
        )
        return next((each for each in later if each.rule.name == plan.rule.name), None)

    async def wait_for_intake(self) -> None:
        async def passed() -> int:
            return self._state.get(Cursor).fence

        await wait_for_intake(self._pool, passed)

    async def running_loads(self) -> Sequence[LoadingRule]:
        """Until the shore has heard of a gap, only the ship knows that it has writes which `seen` does not show."""
        unheard = (
            rule
            for rule in outbox.rules_with_unreported_gap(self._state)
            if plans.current(self._state)[rule].rule.two_way
        )
        behind = (LoadingRule(rule=rule, since=None, source="ship", table="", behind=True) for rule in unheard)
        return [*self._state.get(ShipSnapshots).loading, *behind]

    async def is_relayed(self, table: TableName) -> bool:
        return False

    async def edited_on_target(self, plan: Plan, keys: Collection[Row]) -> Collection[Row]:
        await self.wait_for_intake()
        return [key for key in keys if queries.is_target_edit(self._state, plan.rule.name, msgpack.packb(key))]

    async def keep_messages(self, load: ApplyBatch, turn: int, post: Sequence[Change]) -> None:
        unread_messages.store_copies(self._state, load, turn, post)

    def require_ready(self, plan: Plan) -> None:
        identifier, active = plan.assignment.id, self._state.get(ActiveRules)
        if identifier in self._state.get(LatestOffer).wanted and identifier not in active.rules:
            refusal = " ".join(map(str, active.refused.get(identifier, ())))
            raise HawserError(refusal or "Waiting for the ship to check and activate this version")


class Applying:
    def __init__(self, state: ShipState, pool: MySQLPool, clock: Clock, backoff: Callable[[int], float]) -> None:
        self._state, self._pool, self._clock, self._backoff = state, pool, clock, backoff
        self._applier, self._past = Applier("ship", state.renames), _ShipPeerState(state, pool)
        self._retry_at: dict[str, float] = {}

    def retry_now(self) -> None:
        self._retry_at.clear()

    async def take_turns(self) -> float:
        """One transaction for each stream that is due. Gives the seconds until there may be more to do."""
        raise_if_state_is_copy(self._state)
        worked = await self._take_turn(MAIN_STREAM)
        for name in inbox.waiting(self._state):
            if self._retry_at.get(name, 0) <= self._clock.monotonic():
                worked |= await self._take_turn(name)
        now = self._clock.monotonic()
        delays = [max(0, self._retry_at.get(name, 0) - now) for name in inbox.waiting(self._state)]
        return 0 if worked else min(delays, default=_IDLE_SECONDS)

    async def _take_turn(self, name: str) -> bool:
        if (load := inbox.next_load(self._state, name)) is None:
            return False
        async with self._pool.connection() as mysql:
            outcome = await self._applier.apply(mysql, load, self._past)
            load = inbox.covered(self._state, load, outcome)
            await set_aside.record(self._state, mysql, load, outcome)
        inbox.settle(self._state, load, outcome)
        if (name != MAIN_STREAM or load.overtaken) and outcome.offset > load.after_offset:
            # Others may have waited for these commands.
            self.retry_now()
        streams = self._state.get(Inbox).streams
        for rule, hold in outcome.parked.items():
            if hold.reason and (stream := streams.get(PARKED_PREFIX + rule)):
                self._retry_at[PARKED_PREFIX + rule] = self._clock.monotonic() + self._backoff(stream.failures)
        return outcome.offset > load.after_offset
