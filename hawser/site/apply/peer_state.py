"""What the applier must know besides the rows: this site's own recent writes, open conflicts and running loads."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from hawser.core.apply.streams import ApplyBatch
from hawser.core.apply.tolerance import LoadTolerance, incomplete_tables, load_tolerance, rules_behind
from hawser.core.link.protocol import LoadingRule
from hawser.core.rows.changes import Change
from hawser.core.rows.schema import Table, TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.site.apply.references import RelatedRow
from hawser.site.apply.retention import RetainedRows
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.markers import Marker, hold_marker
from hawser.site.mysql.text import identify


class PeerState(Protocol):
    """What a site has stored about one peer. The shore answers from PostgreSQL, and a ship from SQLite.

    A key that is given as bytes is an identity, as `identify` returns it.
    """

    retained_rows: RetainedRows | None
    """A ship's record of the rows that it retains outside its scope. The shore retains none."""

    async def rules_in_conflict(self) -> Collection[str]:
        """Returns the rules that have an open conflict."""

    async def keys_in_conflict(self, keys: Collection[bytes]) -> Collection[bytes]:
        """Returns the keys that have an open conflict."""

    async def keys_set_aside(self, keys: Collection[bytes]) -> Collection[bytes]:
        """Returns the keys for which a ship has set a command aside. A ship does not know which conflicts are open."""

    async def last_writes(self, keys: Collection[bytes]) -> Mapping[bytes, int]:
        """Returns the seq of this site's last change to each key, unless the peer has seen that change."""

    async def peer_has_retained(self, keys: Collection[bytes]) -> bool:
        """Returns whether the peer has ever retained the row of one of the keys outside its scope."""

    async def collided_rules(self) -> Collection[str]:
        """Returns the rules for whose keys `has_collision` may be true."""

    async def has_collision(self, keys: Collection[bytes], unselected: Collection[bytes]) -> bool:
        """Returns whether one of the keys has a collision: each end has inserted a different record under it.

        `unselected` has those of the keys whose rows are not the ship's.
        """

    async def rules_with_freed_keys(self) -> Collection[str]:
        """Returns the rules for whose keys `freed_keys` may return something."""

    async def freed_keys(self, keys: Collection[bytes]) -> Sequence[tuple[bytes, int | None]]:
        """Returns the keys that this site has freed, each with the seq that has reused it, or None while it is free."""

    async def awaiting_catch_up(self, rows: Sequence[RelatedRow], gaps: bool) -> Sequence[RelatedRow]:
        """Returns the rows to whose keys the peer has made a change that waits for a catch-up.

        With `gaps`, it also returns the rows that the peer may have written during a gap.
        """

    async def running_plans(self) -> Sequence[Plan]:
        """Returns the plans of the rules that run with the peer."""

    async def later_offered_plan(self, plan: Plan) -> Plan | None:
        """Returns the later version of a rule that the ship has been offered, even if the ship does not run it yet."""

    async def wait_for_intake(self) -> None:
        """Waits until `last_writes` knows every write that has committed. Raises if intake is too far behind."""

    async def running_loads(self) -> Sequence[LoadingRule]:
        """Returns the loads and catch-ups that are running."""

    async def is_relayed(self, table: TableName) -> bool:
        """Returns whether a rule may pass the peer's rows in that table on to other nodes."""

    async def edited_on_target(self, plan: Plan, keys: Collection[Row]) -> Collection[Row]:
        """Returns the keys of a one-way rule whose rows the application has written on this end, the target."""

    async def keep_messages(self, batch: ApplyBatch, offset: int, messages: Sequence[Change]) -> None:
        """Keeps a copy of a transaction's control messages until intake has read them, since a gap may lose them.

        The applier calls this before it commits. The copy replaces any that an earlier attempt has kept.
        """

    def require_ready(self, plan: Plan) -> None:
        """Raises if the plan's changes cannot be applied yet."""


class PeerStateCache:
    """The peer state for the changes of one attempt at a transaction. It queries only the rules that need it."""

    def __init__(
        self,
        mysql: MySQL,
        peer: PeerState,
        end: End,
        loads: Sequence[LoadingRule],
        changes: Iterable[tuple[Plan, Change]],
    ) -> None:
        self._mysql, self._peer, self._loads = mysql, peer, loads
        self._end: End = end
        self._incomplete_tables = incomplete_tables(loads, end)
        self._changes: defaultdict[Plan, list[Change]] = defaultdict(list)
        for plan, change in changes:
            self._changes[plan].append(change)
        self._identities: dict[Plan, dict[Row, bytes]] = {}
        self._in_conflict: set[bytes] = set()
        self._set_aside: set[bytes] = set()
        self._last_writes: dict[bytes, int] = {}
        self._vacated: set[bytes] = set()
        self._relayed: dict[TableName, bool] = {}

    async def refresh(self) -> None:
        """Reads the open conflicts and this site's last writes for the keys of all the changes."""
        rules_in_conflict = await self._peer.rules_in_conflict() if self._changes else ()
        for plan in self._changes:
            if plan.rule.two_way or plan.rule.name in rules_in_conflict:
                identities = await self._identify(plan)
                if plan.rule.name in rules_in_conflict:
                    self._in_conflict.update(await self._peer.keys_in_conflict(identities))
                if plan.rule.two_way:
                    self._last_writes |= await self._peer.last_writes(identities)
                    if self.tolerance(plan):
                        self._set_aside.update(await self._peer.keys_set_aside(identities))

    async def _identify(self, plan: Plan) -> set[bytes]:
        if plan not in self._identities:
            keys = (key for change in self._changes[plan] for key in plan.keys(change))
            self._identities[plan] = await identify(self._mysql, plan, keys)
        return set(self._identities[plan].values())

    def _change_identities(self, plan: Plan, change: Change) -> list[bytes]:
        identities = self._identities.get(plan)
        return [identities[key] for key in plan.keys(change)] if identities else []

    def has_conflict(self, plan: Plan, change: Change) -> bool:
        return bool(self._in_conflict) and not self._in_conflict.isdisjoint(self._change_identities(plan, change))

    def contested(self, plan: Plan, change: Change) -> bool:
        """Returns whether this site has a write of its own to the key that the change's origin had not seen."""
        return bool(self._last_writes) and self.last_write(plan, change) > change.seen

    def last_write(self, plan: Plan, change: Change) -> int:
        """Returns the seq of this site's last write to the change's key, or 0 if the peer has seen all its writes."""
        keys = (key for key in self._change_identities(plan, change) if key not in self._vacated)
        return max((self._last_writes.get(key, 0) for key in keys), default=0)

    def forget_writes(self, plan: Plan, change: Change) -> None:
        """Forgets this site's writes to the change's key, because they were to a record that now has another key."""
        self._vacated.update(self._change_identities(plan, change))

    def tolerance(self, plan: Plan) -> LoadTolerance | None:
        return load_tolerance(self._loads, plan, self._end)

    def tolerance_for(self, plan: Plan, change: Change) -> LoadTolerance | None:
        """Returns the load tolerance for one change. There is none if a command for its key has been set aside.

        The change's origin has seen the writes that wait in a conflict, but has not applied them.
        """
        is_set_aside = self._set_aside and not self._set_aside.isdisjoint(self._change_identities(plan, change))
        return None if is_set_aside else self.tolerance(plan)

    def lacks_parents(self, table: Table) -> bool:
        """Returns whether one of the table's parent tables is still loading."""
        return not self._incomplete_tables.isdisjoint(table.parents)

    async def capture_may_skip(self, table: Table) -> bool:
        """Returns whether the capture may skip this transaction's writes to a table, because no rule relays them.

        The shore locks the activation marker, so that no new rule can start before the commit.
        """
        if table.name not in self._relayed:
            if self._end == "shore":
                await hold_marker(self._mysql, Marker.ACTIVATION)
            self._relayed[table.name] = await self._peer.is_relayed(table.name)
        return not self._relayed[table.name]

    async def written_since(self, plan: Plan, keys: Collection[Row], seen: int) -> set[Row]:
        """Returns the keys of a two-way rule that this site has written after seq `seen`. Waits for intake first."""
        if not keys or not plan.rule.two_way:
            return set()
        await self._peer.wait_for_intake()
        identities = await identify(self._mysql, plan, keys)
        writes = await self._peer.last_writes(set(identities.values()))
        return {key for key, identity in identities.items() if writes.get(identity, 0) > seen}

    async def is_behind(self, plan: Plan) -> bool:
        """Returns whether this end has writes under the rule that wait for a catch-up. The answer is not cached."""
        return plan.rule.name in rules_behind(await self._peer.running_loads(), self._end)

    @property
    def retained_rows(self) -> RetainedRows | None:
        return self._peer.retained_rows

    def is_retained(self, plan: Plan, key: Row) -> bool:
        retained = self._peer.retained_rows
        return retained is not None and retained.digests(plan.rule.name, key) is not None

    async def peer_has_retained(self, plan: Plan, change: Change) -> bool:
        return await self._peer.peer_has_retained((await identify(self._mysql, plan, [change.key])).values())

    async def running_plans(self) -> Sequence[Plan]:
        return await self._peer.running_plans()

    async def edited_on_target(self, plan: Plan, keys: Collection[Row]) -> tuple[Row, ...]:
        return tuple(await self._peer.edited_on_target(plan, keys)) if keys and not plan.rule.two_way else ()

    async def keys_in_conflict(self, plan: Plan, keys: Collection[Row]) -> set[Row]:
        if not self._in_conflict and plan.rule.name not in await self._peer.rules_in_conflict():
            return set()
        identities = await identify(self._mysql, plan, keys)
        in_conflict = {*self._in_conflict, *await self._peer.keys_in_conflict(set(identities.values()))}
        return {key for key, identity in identities.items() if identity in in_conflict}

    async def note_set_aside(self, plan: Plan, change: Change) -> None:
        """Notes that a change is in conflict, so that this transaction's later changes to its key do not overtake it.

        The conflict itself is stored only after the commit.
        """
        for other in self._changes:
            if other.rule.name == plan.rule.name and other not in self._identities:
                await self._identify(other)
        identities = self._in_conflict if self._end == "shore" else self._set_aside
        identities.update(self._change_identities(plan, change))
