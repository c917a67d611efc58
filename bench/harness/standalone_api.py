"""A standalone api role with a PostgreSQL database of its own, and no worker or ships, on a sandbox's servers."""

import asyncio
import secrets
import signal
import socket
import ssl
import tomllib
from collections.abc import Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import asyncpg
import httpx

from hawser.sandbox.layout import SHORE, Layout
from hawser.sandbox.process import LaunchSpec, Process
from hawser.sandbox.servers import HAWSER
from hawser.store.db.database import Database
from hawser.store.operator import people

_Result = TypeVar("_Result")
_BORROWED_SETTINGS = ("mysql_dsn", "capture_url", "tls_cert_file", "tls_key_file", "evidence_key", "temporal_ui_url")


def run_in_thread(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """Runs a coroutine to its end in another thread, since the caller may be running an event loop of its own."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def query_postgres(dsn: str, sql: str, *arguments: object) -> list[tuple[Any, ...]]:
    """Runs one statement on a new connection, and returns its rows."""

    async def fetch() -> list[tuple[Any, ...]]:
        connection = await asyncpg.connect(dsn)
        try:
            return list(map(tuple, await connection.fetch(sql, *arguments)))
        finally:
            await connection.close()

    return run_in_thread(fetch())


class StandaloneApi:
    """An api role and its database. Apart from `_BORROWED_SETTINGS`, it has the default settings, not the sandbox's."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.name = f"office_{secrets.token_hex(3)}"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        sandbox_settings = tomllib.loads(layout.config(SHORE).read_text("utf-8"))
        self.settings = {name: sandbox_settings[name] for name in _BORROWED_SETTINGS}
        self.settings |= {"postgres_dsn": self.dsn("hawser"), "api_port": port}
        self.url = f"https://127.0.0.1:{port}"
        self.token = ""
        self.process = Process(layout.folder, f"{SHORE}/{self.name}")

    def dsn(self, user: str = "hawser_owner") -> str:
        return self.layout.postgres_dsn(user, self.name)

    def sql(self, sql: str, *arguments: object, dsn: str | None = None) -> list[tuple[Any, ...]]:
        return query_postgres(dsn or self.dsn(), sql, *arguments)

    def client(self, token: str | None = None) -> httpx.Client:
        """Returns an HTTP client that sends `token`. None means the administrator's token, and "" means no token."""
        headers = {} if token == "" else {"authorization": f"Bearer {token or self.token}"}
        trust = ssl.create_default_context(cafile=self.layout.ca_file)
        return httpx.Client(base_url=self.url, headers=headers, verify=trust, trust_env=False, timeout=120)

    def start(self, settings: Mapping[str, str] | None = None) -> None:
        """Starts the role, or restarts it, with `settings` on top of its own."""
        self.process.stop(signal.SIGKILL)
        self.process.folder.mkdir(exist_ok=True)
        variables = {
            f"HAWSER_{name.upper()}": str(value) for name, value in {**self.settings, **(settings or {})}.items()
        }
        self.process.start(LaunchSpec([*HAWSER, "serve", "api"], "Uvicorn running", variables))

    async def _initialise(self) -> None:
        async with Database.open(self.dsn()) as database:
            await database.migrate("hawser")
            async with database.transaction() as session:
                self.token = await people.add_administrator(session, replace=True) or ""


@contextmanager
def open_standalone_api(layout: Layout) -> Iterator[StandaloneApi]:
    """Creates a database and starts an api role on it, and removes both afterwards."""
    api = StandaloneApi(layout)
    server = layout.postgres_dsn("postgres", "postgres")
    api.sql(f"CREATE DATABASE {api.name} OWNER hawser_owner", dsn=server)
    try:
        run_in_thread(api._initialise())
        api.start()
        yield api
    finally:
        api.process.stop(signal.SIGKILL)
        api.sql(f"DROP DATABASE {api.name} (FORCE)", dsn=server)
