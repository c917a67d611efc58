"""What a site knows of its keys beyond their rows: its own recent writes, and the conflicts that are open."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Protocol

from hawser.core.changes import Change
from hawser.core.plan import Plan
from hawser.core.values import Row
from hawser.site.mysql import MySQL
from hawser.site.text import identify


class Past(Protocol):
    """Towards one peer. Keys are given as `identify` gives them."""

    async def disputed_rules(self) -> Collection[str]: ...

    async def disputed(self, keys: Collection[bytes]) -> Collection[bytes]:
        """Those that have an open conflict."""

    async def last_writes(self, keys: Collection[bytes]) -> Mapping[bytes, int]:
        """The seq of this site's last change to each, unless the peer has seen it."""

    async def catch_up(self) -> None:
        """Returns once `last_writes` knows all that has committed, or raises."""

    def admit(self, plan: Plan) -> None:
        """Raises if the plan's changes must wait."""


class Memory:
    """For one try at a transaction. It asks only about the rules that need it."""

    def __init__(self, mysql: MySQL, past: Past, works: Iterable[tuple[Plan, Change]]) -> None:
        self._mysql, self._past = mysql, past
        self._changes: defaultdict[Plan, list[Change]] = defaultdict(list)
        for plan, change in works:
            self._changes[plan].append(change)
        self._identities: dict[Plan, dict[Row, bytes]] = {}
        self._disputed: set[bytes] = set()
        self._last_writes: dict[bytes, int] = {}

    async def recall(self) -> None:
        rules = await self._past.disputed_rules() if self._changes else ()
        for plan in self._changes:
            if plan.rule.two_way or plan.rule.name in rules:
                keys = await self._identify(plan)
                if plan.rule.name in rules:
                    self._disputed.update(await self._past.disputed(keys))
                if plan.rule.two_way:
                    self._last_writes |= await self._past.last_writes(keys)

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

    async def dispute(self, plan: Plan, change: Change) -> None:
        """The conflict opens only after the commit, but the key's later changes must not pass it."""
        for other in self._changes:
            if other.rule.name == plan.rule.name and other not in self._identities:
                await self._identify(other)
        self._disputed.update(self._keys(plan, change))
