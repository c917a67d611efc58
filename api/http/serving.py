"""Runs a role's HTTP server, and drains it when the role is told to stop."""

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
from hawser.store.db import db_queries
from hawser.store.db.database import Database


class _Server(uvicorn.Server):
    """A Uvicorn server that can share its process with other servers, and that shuts down quickly."""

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
        self.end_long_calls: Callable[[], None] = lambda: None

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stops listening, and waits only for the calls in progress.

        Uvicorn's own method would also wait for each idle ship to end its TLS session.
        """
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.shutdown()
        self.end_long_calls()
        if calls := set(self.server_state.tasks):
            await asyncio.wait(calls, timeout=SHUTDOWN_GRACE_SECONDS)

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Serves for as long as the context is open.

        Uvicorn's own `serve` would take over the process's signals, and exit if the port is in use.
        """
        self.config.load()
        self.lifespan = self.config.lifespan_class(self.config)
        try:
            await self.startup()
        except SystemExit as error:
            raise HawserError(f"Cannot listen on port {self.config.port}: {error.__context__}") from None
        try:
            yield
        finally:
            await self.shutdown()


@asynccontextmanager
async def serve_health(database: Database, host: str, port: int, stopping: asyncio.Event) -> AsyncIterator[None]:
    """Serves only the health checks, in plain HTTP and in the same way for every role."""
    app = FastAPI(openapi_url=None)
    add_health_checks(app, database)
    app.state.stopping = stopping
    async with _Server(app, host, port).serving():
        yield


async def _record_certificate_expiry(database: Database, role: str, expires_at: datetime) -> None:
    """Stores when the role's certificate expires, for an alert.

    It retries, since a role can start while PostgreSQL is down.
    """
    while True:
        with suppress(HawserError):
            async with database.session() as session:
                return await db_queries.record_certificate(session, role, expires_at)
        await asyncio.sleep(5)


def _certificate_expiry(settings: ShoreSettings) -> datetime:
    """Checks that the TLS files can be read, and returns the earliest expiry in the certificate chain."""
    chain, key = settings.tls_cert_file, settings.tls_key_file
    if not chain or not key:
        raise InvalidInputError("Hawser serves only over TLS. Set tls_cert_file and tls_key_file to PEM files.")
    try:
        key.read_bytes()
        certificates = x509.load_pem_x509_certificates(chain.read_bytes())
        return min(certificate.not_valid_after_utc for certificate in certificates)
    except (OSError, ValueError) as error:
        raise InvalidInputError(f"Hawser serves only over TLS. Check tls_cert_file and tls_key_file: {error}") from None


async def serve(
    app: FastAPI,
    database: Database,
    settings: ShoreSettings,
    role: Literal["gateway", "api"],
    stopping: asyncio.Event,
    end_long_calls: Callable[[], None] = lambda: None,
) -> None:
    """Serves the app over TLS until `stopping` is set.

    At shutdown it calls `end_long_calls`, which must end the calls that would wait for long.
    """
    recording = asyncio.create_task(_record_certificate_expiry(database, role, _certificate_expiry(settings)))
    port = settings.api_port if role == "api" else settings.gateway_port
    server = _Server(app, settings.listen_host, port, settings.tls_cert_file, settings.tls_key_file)
    app.state.stopping = stopping
    server.end_long_calls = end_long_calls
    async with server.serving():
        await stopping.wait()
        # /readyz now fails. Keep serving until the load balancer has taken this replica out.
        await asyncio.sleep(settings.drain_seconds)
    recording.cancel()
