"""Connects to the shore's PostgreSQL: pooled sessions, transactions, migrations and notifications."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from enum import StrEnum
from importlib.resources import files
from typing import TYPE_CHECKING, Self

import asyncpg
import orjson

from hawser.core.base.errors import HawserError, InvalidInputError
from hawser.store.db.vault import Vault

if TYPE_CHECKING:
    Connection = asyncpg.Connection[asyncpg.Record] | asyncpg.pool.PoolConnectionProxy[asyncpg.Record]

_CACHED_STATEMENTS = 500
"""The size of a connection's statement cache. It exceeds the number of queries, so that none evicts another."""
_MIGRATIONS = sorted(files(__package__).joinpath("migrations").iterdir(), key=lambda script: script.name)
_UNAVAILABLE = (
    OSError,
    asyncpg.InterfaceError,
    # asyncpg raises this between the server's last message and the close of its socket.
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
)
"""The errors that mean PostgreSQL cannot be used at the moment, whatever the query."""


class StoreUnavailableError(HawserError):
    """PostgreSQL cannot be reached or cannot serve at the moment. The caller may try again later."""

    def __init__(self, cause: Exception) -> None:
        super().__init__(f"The shore's PostgreSQL does not answer ({type(cause).__name__}). Try again later.")


class Channel(StrEnum):
    """A LISTEN/NOTIFY channel. A notification only wakes a listener, which then reads the tables."""

    POLLS = "hawser_news"
    """A ship's waiting poll should be answered."""
    RESULTS = "hawser_results"
    """A ship has only plain results to collect, so its poll need not be answered at once."""
    INBOX = "hawser_inbox"
    RULES = "hawser_rules"
    CHUNK_REQUESTS = "hawser_asks"
    WORKFLOWS = "hawser_workflows"


class AdvisoryLock:
    """A lock that one replica holds for as long as its listening connection lasts. See `Database.listen`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_held = False
        self.acquired = asyncio.Event()


class Session:
    """One pooled connection, which every query takes as its first argument, and the vault for sensitive values."""

    def __init__(self, connection: "Connection", vault: Vault) -> None:
        self._connection = connection
        self.vault = vault

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[None]:
        async with self._connection.transaction():
            yield

    async def notify(self, channel: Channel, *subjects: str) -> None:
        """Sends a notification for each subject. In a transaction, PostgreSQL delivers them at the commit."""
        await self._connection.execute("SELECT pg_notify($1, unnest($2::text[]))", channel, subjects)

    async def stored_format(self) -> int:
        """Returns the number of migrations that the database has had."""
        if not await self._connection.fetchval("SELECT to_regclass('migrations')"):
            return 0
        return int(await self._connection.fetchval("SELECT coalesce(max(version), 0) FROM migrations"))


async def _prepare(connection: "Connection") -> None:
    """Makes a new connection convert between jsonb and Python values."""
    await connection.set_type_codec(
        "jsonb", schema="pg_catalog", encoder=lambda value: orjson.dumps(value).decode(), decoder=orjson.loads
    )


async def _keep_session(_connection: "Connection") -> None:
    """Replaces the pool's reset of a connection. Nothing changes a session, so it would only cost a round trip."""


class Database:
    """The pool of connections to the shore's PostgreSQL."""

    FORMAT = len(_MIGRATIONS)
    """The number of migrations that this release needs."""

    def __init__(self, dsn: str, pool: "asyncpg.Pool[asyncpg.Record]", vault: Vault) -> None:
        self._dsn = dsn
        self._pool = pool
        self._vault = vault

    @classmethod
    @asynccontextmanager
    async def open(cls, dsn: str, evidence_keys: Sequence[str] = (), keeps_plans: bool = False) -> AsyncIterator[Self]:
        """Opens a pool that connects on first use, so that a role can start while PostgreSQL is down.

        `keeps_plans` lets PostgreSQL reuse query plans. That suits a role that repeats small queries, which cost more
        to plan than to run.
        """
        settings = {
            # What has been acknowledged to a ship must be on disk, whatever the server's default is.
            "synchronous_commit": "on",
            "idle_in_transaction_session_timeout": "60s",
            # Operators' queries have optional conditions, for which a generic plan cannot use an index.
            "plan_cache_mode": "auto" if keeps_plans else "force_custom_plan",
            "jit": "off",
            "default_transaction_isolation": "read committed",
        }
        pool = await asyncpg.create_pool(
            dsn,
            min_size=0,
            max_size=10,
            init=_prepare,
            reset=_keep_session,
            timeout=10,
            command_timeout=60,
            # A query plan that was made while a queue's table was empty must be replaced soon after it fills.
            max_cached_statement_lifetime=15,
            statement_cache_size=_CACHED_STATEMENTS,
            server_settings=settings,
        )
        try:
            yield cls(dsn, pool, Vault(evidence_keys))
        finally:
            pool.terminate()

    @asynccontextmanager
    async def session(self) -> AsyncIterator[Session]:
        """Lends a connection, with no transaction. Turns outages and other expected errors into Hawser's own."""
        try:
            async with self._pool.acquire(timeout=30) as connection:
                yield Session(connection, self._vault)
        except _UNAVAILABLE as error:
            raise StoreUnavailableError(error) from None
        except (asyncpg.CharacterNotInRepertoireError, asyncpg.UntranslatableCharacterError):
            raise InvalidInputError("The text holds a NUL character, which cannot be stored. Remove it.") from None
        except (asyncpg.UndefinedTableError, asyncpg.InsufficientPrivilegeError) as error:
            raise HawserError(f"PostgreSQL says: {error}. Run `hawser shore init`, with postgres_owner_dsn.") from None

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Session]:
        async with self.session() as session, session.transaction():
            yield session

    async def migrate(self, runtime_role: str | None = None) -> None:
        """Applies the missing migrations in one transaction, and grants `runtime_role` the use of the tables."""
        async with self.transaction() as session:
            run = session._connection.execute
            await run("SELECT pg_advisory_xact_lock(hashtext('hawser migrations'))")
            applied = await session.stored_format()
            if not applied:
                await run("CREATE TABLE IF NOT EXISTS migrations (version integer PRIMARY KEY)")
            for version, script in enumerate(_MIGRATIONS[applied:], applied + 1):
                await run(script.read_text("utf-8"))
                await run("INSERT INTO migrations VALUES ($1)", version)
            if runtime_role:
                role = await session._connection.fetchval("SELECT quote_ident($1)", runtime_role)
                await run(f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
                await run(f"GRANT USAGE, UPDATE ON ALL SEQUENCES IN SCHEMA public TO {role}")
                append_only = "rule_versions, approvals, node_settings, results, audit, audit_drafts, migrations"
                await run(f"REVOKE INSERT ON audit FROM {role}")
                await run(f"REVOKE UPDATE, DELETE ON {append_only} FROM {role}")

    async def role(self) -> str:
        """Returns the name of the PostgreSQL role that the pool connects as."""
        async with self.session() as session:
            return str(await session._connection.fetchval("SELECT current_user"))

    async def listen(
        self, channel: Channel, wake: Callable[[str | None], None], lock: AdvisoryLock | None = None
    ) -> None:
        """Runs for ever, and calls `wake` with each notification's subject, or with None if some may have been missed.

        The connection also takes `lock` as soon as no other holds it. After an error of PostgreSQL's, the loop silently
        connects again: the process's other queries meet the same outage, and report it.
        """
        # A replica that is frozen or cut off must not keep the lock.
        settings = {"idle_session_timeout": "30s"} if lock else {}
        while True:
            with suppress(asyncpg.PostgresError, *_UNAVAILABLE):
                connection = await asyncpg.connect(self._dsn, timeout=10, command_timeout=10, server_settings=settings)
                try:
                    await connection.add_listener(channel, lambda _c, _pid, _channel, subject: wake(str(subject)))
                    wake(None)
                    await _keep_alive(connection, lock)
                finally:
                    if lock:
                        lock.is_held = False
                    connection.terminate()
            await asyncio.sleep(1)


async def _keep_alive(connection: "Connection", lock: AdvisoryLock | None) -> None:
    """Runs a query every two seconds, so that a broken connection raises. The query tries to take `lock`, if given."""
    while True:
        if lock is None or lock.is_held:
            await connection.execute("SELECT")
        elif await connection.fetchval("SELECT pg_try_advisory_lock(hashtext($1))", lock.name):
            lock.is_held = True
            lock.acquired.set()
        await asyncio.sleep(2)
