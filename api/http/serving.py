"""Listens for a role, and drains it when it is told to stop."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Literal

import uvicorn
from cryptography import x509
from fastapi import FastAPI

from api.http.web import add_health_checks
from hawser.core.base.errors import HawserError, InvalidInputError
from hawser.core.base.pacing import SHUTDOWN_GRACE_SECONDS
from hawser.settings import ShoreSettings
from hawser.store.db.database import Database


class _Server(uvicorn.Server):
    def __init__(self, app: FastAPI, host: str, port: int, chain: Path | None = None, key: Path | None = None) -> None:
        config = uvicorn.Config(
            app,
            host=host,
            port=port,
            ssl_certfile=chain,
            ssl_keyfile=key,
            lifespan="off",
            # A new connection costs a ship several round trips and some kilobytes.
            timeout_keep_alive=180,
            server_header=False,
            date_header=False,
            access_log=False,
            log_config=None,
        )
        super().__init__(config)
        self.hurry: Callable[[], None] = lambda: None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Waits for calls alone. Uvicorn would also wait for each idle ship to end its TLS session."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        self.hurry()
        if calls := set(self.server_state.tasks):
            await asyncio.wait(calls, timeout=SHUTDOWN_GRACE_SECONDS)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Uvicorn's own `serve` would take the process's signals, and end the process if the port is taken."""
        self.config.load()
        self.lifespan = self.config.lifespan_class(self.config)
        try:
            await self.startup()
        except SystemExit as ending:
            raise HawserError(f"Cannot listen on port {self.config.port}: {ending.__context__}") from None
        try:
            yield
        finally:
            await self.shutdown()


@asynccontextmanager
async def serve_health(database: Database, host: str, port: int, stopping: asyncio.Event) -> AsyncIterator[None]:
    """In plain HTTP, and alike for each role."""
    add_health_checks(app := FastAPI(openapi_url=None), database)
    app.state.stopping = stopping
    async with _Server(app, host, port).serving():
        yield


async def _note_certificate(database: Database, role: str, expires_at: datetime) -> None:
    """For the alert. A role starts while PostgreSQL is down."""
    while True:
        with suppress(HawserError):
            async with database.session() as session:
                return await session.run("note_certificate", role, expires_at)
        await asyncio.sleep(5)


def _certificate_expiry(settings: ShoreSettings) -> datetime:
    chain, key = settings.tls_cert_file, settings.tls_key_file
    if not chain or not key:
        raise InvalidInputError("Hawser serves only over TLS. Set tls_cert_file and tls_key_file to PEM files.")
    try:
        key.read_bytes()
        return min(each.not_valid_after_utc for each in x509.load_pem_x509_certificates(chain.read_bytes()))
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"Hawser serves only over TLS. Check tls_cert_file and tls_key_file: {error}") from None


async def serve(
    app: FastAPI,
    database: Database,
    settings: ShoreSettings,
    role: Literal["gateway", "api"],
    stopping: asyncio.Event,
    hurry: Callable[[], None] = lambda: None,
) -> None:
    """`hurry` ends the calls that would wait for long."""
    noting = asyncio.create_task(_note_certificate(database, role, _certificate_expiry(settings)))
    port = settings.api_port if role == "api" else settings.gateway_port
    server = _Server(app, settings.listen_host, port, settings.tls_cert_file, settings.tls_key_file)
    app.state.stopping, server.hurry = stopping, hurry
    async with server.serving():
        await stopping.wait()
        # Meanwhile it is not ready, and the load balancer takes it out.
        await asyncio.sleep(settings.drain_seconds)
    noting.cancel()
