"""A shore's records and their api role, with no worker and no ships, on a sandbox's servers."""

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
from hawser.sandbox.process import Launch, Process
from hawser.sandbox.servers import HAWSER
from hawser.store.db.database import Database
from hawser.store.operator import people

_Result = TypeVar("_Result")
_OF_THE_SANDBOX = ("mysql_dsn", "capture_url", "tls_cert_file", "tls_key_file", "evidence_key", "temporal_ui_url")


def run(coroutine: Coroutine[Any, Any, _Result]) -> _Result:
    """In a thread, since the caller may be running a loop of its own."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result()


def ask_postgres(dsn: str, sql: str, *arguments: object) -> list[tuple[Any, ...]]:
    async def ask() -> list[tuple[Any, ...]]:
        connection = await asyncpg.connect(dsn)
        try:
            return list(map(tuple, await connection.fetch(sql, *arguments)))
        finally:
            await connection.close()

    return run(ask())


class Office:
    """Its settings are the defaults, not the sandbox's."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.name = layout, f"office_{secrets.token_hex(3)}"
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        given = tomllib.loads(layout.config(SHORE).read_text("utf-8"))
        self.settings = {name: given[name] for name in _OF_THE_SANDBOX}
        self.settings |= {"postgres_dsn": self.dsn("hawser"), "api_port": port}
        self.url, self.token = f"https://127.0.0.1:{port}", ""
        self.process = Process(layout.folder, f"{SHORE}/{self.name}")

    def dsn(self, user: str = "hawser_owner") -> str:
        return self.layout.postgres_dsn(user, self.name)

    def sql(self, sql: str, *arguments: object, dsn: str | None = None) -> list[tuple[Any, ...]]:
        return ask_postgres(dsn or self.dsn(), sql, *arguments)

    def client(self, token: str | None = None) -> httpx.Client:
        """By default as the administrator."""
        headers = {} if token == "" else {"authorization": f"Bearer {token or self.token}"}
        trust = ssl.create_default_context(cafile=self.layout.ca_file)
        return httpx.Client(base_url=self.url, headers=headers, verify=trust, trust_env=False, timeout=120)

    def start(self, settings: Mapping[str, str] | None = None) -> None:
        self.process.stop(signal.SIGKILL)
        self.process.folder.mkdir(exist_ok=True)
        variables = {f"HAWSER_{name.upper()}": str(it) for name, it in {**self.settings, **(settings or {})}.items()}
        self.process.start(Launch([*HAWSER, "serve", "api"], "Uvicorn running", variables))

    async def _initialise(self) -> None:
        async with Database.open(self.dsn()) as database:
            await database.migrate("hawser")
            async with database.transaction() as session:
                self.token = await people.add_administrator(session, replace=True) or ""


@contextmanager
def open_office(layout: Layout) -> Iterator[Office]:
    office, server = Office(layout), layout.postgres_dsn("postgres", "postgres")
    office.sql(f"CREATE DATABASE {office.name} OWNER hawser_owner", dsn=server)
    try:
        run(office._initialise())
        office.start()
        yield office
    finally:
        office.process.stop(signal.SIGKILL)
        office.sql(f"DROP DATABASE {office.name} (FORCE)", dsn=server)
