"""What a site knows of its keys beyond their rows: its own recent writes, and the conflicts that are open."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from hawser.core.apply.streams import ApplyBatch
from hawser.core.apply.tolerance import LoadTolerance, incomplete_tables, load_tolerance, rules_behind
from hawser.core.link.protocol import Loading
from hawser.core.rows.changes import Change
from hawser.core.rows.schema import Table, TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.site.apply.references import Relative
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.markers import Marker, hold_marker
from hawser.site.mysql.text import identify


class PeerState(Protocol):
    """Towards one peer. Keys are given as `identify` gives them."""

    async def disputed_rules(self) -> Collection[str]: ...

    async def disputed(self, keys: Collection[bytes]) -> Collection[bytes]:
        """Those that have an open conflict."""

    async def set_aside(self, keys: Collection[bytes]) -> Collection[bytes]:
        """Those for which a ship has set a command aside. It does not know which conflicts are open."""

    async def last_writes(self, keys: Collection[bytes]) -> Mapping[bytes, int]:
        """The seq of this site's last change to each, unless the peer has seen it."""

    async def collided_rules(self) -> Collection[str]:
        """Those for which `has_collision` may hold."""

    async def has_collision(self, keys: Collection[bytes], foreign: Collection[bytes]) -> bool:
        """Whether each end has a record of its own under one of the keys. The `foreign` ones are not the ship's."""

    async def kept(self, rows: Sequence[Relative], gaps: bool) -> Sequence[Relative]:
        """Those to whose keys the peer has made a change that waits for a catch-up, or with `gaps` may have."""

    async def plans(self) -> Sequence[Plan]:
        """Of the rules that run with the peer."""

    async def offered_after(self, plan: Plan) -> Plan | None:
        """The later version of that rule that the ship has been offered, also if it does not run that yet."""

    async def catch_up(self) -> None:
        """Returns once `last_writes` knows all that has committed, or raises."""

    async def loading(self) -> Sequence[Loading]: ...

    async def relays(self, table: TableName) -> bool:
        """Whether a rule may pass the peer's rows in that table on to others."""

    async def edited(self, plan: Plan, keys: Collection[Row]) -> Collection[Row]:
        """Those of a one-way rule's keys whose rows the application has written on this end, which is the target."""

    async def keep_messages(self, load: ApplyBatch, turn: int, post: Sequence[Change]) -> None:
        """Keeps a copy of a transaction's control messages until intake has read them, since a gap may swallow them.

        It comes before the commit, and replaces what an earlier try has kept.
        """

    def admit(self, plan: Plan) -> None:
        """Raises if the plan's changes must wait."""


class PeerStateCache:
    """For one try at a transaction. It asks only about the rules that need it."""

    def __init__(
        self, mysql: MySQL, past: PeerState, end: End, loading: Sequence[Loading], works: Iterable[tuple[Plan, Change]]
    ) -> None:
        self._mysql, self._past, self._loading = mysql, past, loading
        self._end: End = end
        self._incomplete = incomplete_tables(loading, end)
        self._changes: defaultdict[Plan, list[Change]] = defaultdict(list)
        for plan, change in works:
            self._changes[plan].append(change)
        self._identities: dict[Plan, dict[Row, bytes]] = {}
        self._disputed: set[bytes] = set()
        self._set_aside: set[bytes] = set()
        self._last_writes: dict[bytes, int] = {}
        self._relayed: dict[TableName, bool] = {}

    async def recall(self) -> None:
        rules = await self._past.disputed_rules() if self._changes else ()
        for plan in self._changes:
            if plan.rule.two_way or plan.rule.name in rules:
                keys = await self._identify(plan)
                if plan.rule.name in rules:
                    self._disputed.update(await self._past.disputed(keys))
                if plan.rule.two_way:
                    self._last_writes |= await self._past.last_writes(keys)
                    self._set_aside.update(await self._past.set_aside(keys) if self.tolerance(plan) else ())

    async def _identify(self, plan: Plan) -> set[bytes]:
        if plan not in self._identities:
            keys = (key for change in self._changes[plan] for key in plan.keys(change))
            self._identities[plan] = await identify(self._mysql, plan, keys)
        return set(self._identities[plan].values())

    def _keys(self, plan: Plan, change: Change) -> list[bytes]:
        known = self._identities.get(plan)
        return [known[key] for key in plan.keys(change)] if known else []

    def disputed(self, plan: Plan, change: Change) -> bool:
        return bool(self._disputed) and not self._disputed.isdisjoint(self._keys(plan, change))

    def contested(self, plan: Plan, change: Change) -> bool:
        """Whether this site has a write of its own that the change's origin had not seen."""
        writes = self._last_writes
        return bool(writes) and any(writes.get(key, 0) > change.seen for key in self._keys(plan, change))

    def tolerance(self, plan: Plan) -> LoadTolerance | None:
        return load_tolerance(self._loading, plan, self._end)

    def tolerance_for(self, plan: Plan, change: Change) -> LoadTolerance | None:
        """The origin of a change has seen the writes that a conflict holds, but does not have them."""
        is_set_aside = self._set_aside and not self._set_aside.isdisjoint(self._keys(plan, change))
        return None if is_set_aside else self.tolerance(plan)

    def lacks_parents(self, table: Table) -> bool:
        """Whether a table that it refers to is still loading."""
        return not self._incomplete.isdisjoint(table.parents)

    async def may_go_unread(self, table: Table) -> bool:
        """Whether the capture can skip what this transaction writes. The lock keeps a new rule from starting first."""
        if table.name not in self._relayed:
            if self._end == "shore":
                await hold_marker(self._mysql, Marker.ACTIVATION)
            self._relayed[table.name] = await self._past.relays(table.name)
        return not self._relayed[table.name]

    async def written_since(self, plan: Plan, keys: Collection[Row], seen: int) -> set[Row]:
        """Those of a two-way rule's keys that this site has written since `seen`, up to now."""
        if not keys or not plan.rule.two_way:
            return set()
        await self._past.catch_up()
        identities = await identify(self._mysql, plan, keys)
        writes = await self._past.last_writes(set(identities.values()))
        return {key for key, identity in identities.items() if writes.get(identity, 0) > seen}

    async def is_behind(self, plan: Plan) -> bool:
        """Whether this end has writes under the rule that are left to a catch-up. It asks anew, unlike `allowance`."""
        return plan.rule.name in rules_behind(await self._past.loading(), self._end)

    async def edited(self, plan: Plan, keys: Collection[Row]) -> tuple[Row, ...]:
        return tuple(await self._past.edited(plan, keys)) if keys and not plan.rule.two_way else ()

    async def in_conflict(self, plan: Plan, keys: Collection[Row]) -> set[Row]:
        if not self._disputed and plan.rule.name not in await self._past.disputed_rules():
            return set()
        identities = await identify(self._mysql, plan, keys)
        disputed = {*self._disputed, *await self._past.disputed(set(identities.values()))}
        return {key for key, identity in identities.items() if identity in disputed}

    async def dispute(self, plan: Plan, change: Change) -> None:
        """The conflict opens only after the commit, but the key's later changes must not pass it."""
        for other in self._changes:
            if other.rule.name == plan.rule.name and other not in self._identities:
                await self._identify(other)
        (self._disputed if self._end == "shore" else self._set_aside).update(self._keys(plan, change))
