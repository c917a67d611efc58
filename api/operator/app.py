"""The api role, which serves the operator API and the console. Sync goes on without it."""

import asyncio
from contextlib import suppress

from fastapi import FastAPI
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.http.serving import serve
from api.http.web import new_app
from api.operator import conflicts, drafts, link, loads, monitoring, nodes, people, proposals, recovery, rules
from hawser.core.base.errors import HawserError
from hawser.core.rules.sensitive import SensitivePolicy
from hawser.settings import ShoreSettings
from hawser.shore import restore_recovery
from hawser.site.capture.connect import ConnectClient
from hawser.site.mysql.connection import MySQLPool
from hawser.store.db.database import Database
from hawser.store.db.plans import PlanCache

_MAX_REQUEST_BYTES = 8 << 20
_CALLS_PER_SECOND = 200
_TICK_PAUSE_SECONDS = 0.5
_SECURITY_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class _SecurityHeaders:
    """ASGI middleware that adds the headers which restrict what a browser may do with a response."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_SECURITY_HEADERS)
            await send(message)

        await self._app(scope, receive, with_headers)


def operator_app(database: Database, settings: ShoreSettings) -> FastAPI:
    """Builds the app. Its routes find their shared connections and caches in `app.state`."""
    app = new_app(
        "Hawser operator API",
        database,
        _MAX_REQUEST_BYTES,
        openapi_url="/openapi.json",
        calls_per_second=_CALLS_PER_SECOND,
    )
    app.add_middleware(_SecurityHeaders)
    app.state.database = database
    app.state.plans = PlanCache()
    app.state.settings = settings
    app.state.shapes = {}
    app.state.written = asyncio.Event()
    app.state.policy = SensitivePolicy(settings.sensitive_patterns, settings.sensitive_columns)
    app.state.mysql = MySQLPool(settings.mysql_dsn.get_secret_value())
    app.state.capture = ConnectClient(settings.capture_url)
    for module in (monitoring, nodes, rules, drafts, proposals, conflicts, loads, link, people, recovery):
        app.include_router(module.router)
    app.include_router(people.public_router)
    app.include_router(monitoring.metrics_router)
    app.mount("/console", StaticFiles(packages=[("api.operator", "console")], html=True))

    @app.get("/", include_in_schema=False)
    async def to_console() -> RedirectResponse:
        return RedirectResponse("console/")

    return app


async def run_api(settings: ShoreSettings, database: Database, stopping: asyncio.Event) -> None:
    """Runs the api role until `stopping` is set."""
    app = operator_app(database, settings)
    ticking = asyncio.create_task(_tick_after_writes(database, app.state.mysql, app.state.written))
    await serve(app, database, settings, "api", stopping)
    ticking.cancel()


async def _tick_after_writes(database: Database, pool: MySQLPool, written: asyncio.Event) -> None:
    """Advances the restore-detection clock after each call that may have written.

    A restore that loses what a person has just done is then detected, even if no worker is running.
    """
    while await written.wait():
        written.clear()
        with suppress(HawserError):
            async with pool.connection() as mysql, database.session() as session:
                await restore_recovery.tick(session, mysql)
        await asyncio.sleep(_TICK_PAUSE_SECONDS)
