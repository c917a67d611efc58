"""What the shore's applier asks of PostgreSQL about one ship."""

from collections.abc import Collection, Mapping, Sequence

from hawser.core.errors import HawserError
from hawser.core.plan import Plan
from hawser.core.protocol import Loading
from hawser.core.schema import TableName
from hawser.site.markers import catch_up
from hawser.site.mysql import MySQLPool
from hawser.store import snapshots
from hawser.store.database import Database


class ShorePast:
    def __init__(self, database: Database, pool: MySQLPool, node: str, unstarted: Collection[str] = ()) -> None:
        self._database, self._pool, self._node, self._unstarted = database, pool, node, unstarted

    async def disputed_rules(self) -> Collection[str]:
        async with self._database.session() as session:
            return {row["rule"] for row in await session.all("disputed_rules", self._node)}

    async def disputed(self, keys: Collection[bytes]) -> Collection[bytes]:
        async with self._database.session() as session:
            return [row["identity"] for row in await session.all("disputed_keys", self._node, list(keys))]

    async def last_writes(self, keys: Collection[bytes]) -> Mapping[bytes, int]:
        async with self._database.session() as session:
            return {row["key"]: row["seq"] for row in await session.all("last_writes", self._node, list(keys))}

    async def catch_up(self) -> None:
        async def passed() -> int:
            async with self._database.session() as session:
                return int(await session.value("shore_fence"))

        await catch_up(self._pool, passed)

    async def loading(self) -> Sequence[Loading]:
        async with self._database.session() as session:
            return await snapshots.loading(session, self._node)

    async def relays(self, table: TableName) -> bool:
        async with self._database.session() as session:
            return table in [TableName.parse(source) for (source,) in await session.all("shore_sources")]

    def admit(self, plan: Plan) -> None:
        """Under any version that it gave the ship. But until the rule's start, the other ships would miss the row."""
        if plan.rule.two_way and plan.rule.name in self._unstarted:
            raise HawserError("Waiting for the shore's capture to reach the start of this rule")
