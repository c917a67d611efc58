"""What the two HTTP roles share: one shape of error, a limit on bodies, health checks and TLS."""

import asyncio
from contextlib import suppress
from datetime import datetime
from typing import Literal

import uvicorn
from cryptography import x509
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.admission import Admission
from hawser import __version__
from hawser.core.errors import (
    ForbiddenError,
    HawserError,
    InvalidInputError,
    NotFoundError,
    OvertakenError,
    RulesRefusedError,
)
from hawser.core.operating import Failure
from hawser.core.units import format_size
from hawser.settings import ShoreSettings
from hawser.store.database import Database
from hawser.store.identity import NotAuthorisedError

_METHODS = ("GET", "POST", "PATCH", "DELETE")
_STATUSES = (
    (NotAuthorisedError, 401),
    (ForbiddenError, 403),
    (NotFoundError, 404),
    (OvertakenError, 409),
    (InvalidInputError, 422),
    (HawserError, 503),
)


class _BodyLimit:
    def __init__(self, app: ASGIApp, limit_bytes: int) -> None:
        self._app, self._limit_bytes = app, limit_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def counting() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._limit_bytes:
                raise HTTPException(413, f"The request is larger than {format_size(self._limit_bytes)}.")
            return message

        await self._app(scope, counting, send)


def json_response(model: BaseModel, status: int = 200) -> Response:
    return Response(model.model_dump_json(), status, media_type="application/json")


async def _explain(request: Request, error: Exception) -> Response:
    status, failure = 500, Failure(error="The shore failed unexpectedly. Its log says where.")
    if isinstance(error, HawserError):
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        failure = Failure(error=str(error), problems=error.problems if isinstance(error, RulesRefusedError) else [])
    elif isinstance(error, HTTPException):
        status, failure = error.status_code, Failure(error=error.detail)
    elif isinstance(error, RequestValidationError | ValidationError):
        faults = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()[:5])
        status, failure = 422, Failure(error=f"The request is invalid. {'; '.join(faults)}.")
    elif isinstance(error, ClientDisconnect):
        status, failure = 400, Failure(error="The request was cut off.")
    response = json_response(failure, status)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    elif status == 405:
        response.headers["allow"] = ", ".join(method for method in _METHODS if _is_routed(request, method))
    return response


def _is_routed(request: Request, method: str) -> bool:
    """Starlette's own answer names the methods of only the first route with this path."""
    return any(route.matches({**request.scope, "method": method})[0] == Match.FULL for route in request.app.routes)


def new_app(
    title: str, database: Database, limit_bytes: int, openapi_url: str | None, rate: int, rubbish_cost: int = 0
) -> FastAPI:
    app = FastAPI(title=title, version=__version__, openapi_url=openapi_url, docs_url=None, redoc_url=None)
    app.add_middleware(_BodyLimit, limit_bytes=limit_bytes)
    app.add_middleware(Admission, limit_bytes=limit_bytes, calls_per_second=rate, rubbish_cost=rubbish_cost)
    for kind in (HawserError, HTTPException, RequestValidationError, ValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _explain)

    @app.get("/healthz", include_in_schema=False)
    async def alive() -> Response:
        return Response("ok")

    @app.get("/readyz", include_in_schema=False)
    async def ready() -> Response:
        async with database.session() as session:
            if await session.format() < Database.FORMAT:
                raise HawserError("PostgreSQL's tables are out of date. Run `hawser shore init`.")
        return Response("ok")

    return app


async def _note_certificate(database: Database, role: str, expires_at: datetime) -> None:
    """For the alert. A role starts while PostgreSQL is down."""
    while True:
        with suppress(HawserError):
            async with database.session() as session:
                return await session.run("note_certificate", role, expires_at)
        await asyncio.sleep(5)


def _certificate_expiry(settings: ShoreSettings) -> datetime:
    chain, key = settings.tls_cert_file, settings.tls_key_file
    if chain and key and key.is_file():
        with suppress(OSError, ValueError):
            return min(each.not_valid_after_utc for each in x509.load_pem_x509_certificates(chain.read_bytes()))
    raise InvalidInputError("Hawser serves only over TLS. Set tls_cert_file and tls_key_file to PEM files that exist.")


async def serve(app: FastAPI, database: Database, settings: ShoreSettings, role: Literal["gateway", "api"]) -> None:
    noting = asyncio.create_task(_note_certificate(database, role, _certificate_expiry(settings)))
    config = uvicorn.Config(
        app,
        host=settings.listen_host,
        port=settings.api_port if role == "api" else settings.gateway_port,
        ssl_certfile=settings.tls_cert_file,
        ssl_keyfile=settings.tls_key_file,
        # A new connection costs a ship several round trips and some kilobytes.
        timeout_keep_alive=180,
        timeout_graceful_shutdown=2,
        server_header=False,
        date_header=False,
        access_log=False,
        log_config=None,
    )
    await uvicorn.Server(config).serve()
    noting.cancel()
