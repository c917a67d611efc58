"""Builds the FastAPI app that both HTTP roles start from, with one error format, request limits and health checks."""

import asyncio

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.http.admission import Admission
from hawser import __version__
from hawser.core.base.errors import (
    ForbiddenError,
    HawserError,
    InvalidInputError,
    NotFoundError,
    RulesRefusedError,
    StaleRequestError,
)
from hawser.core.base.units import format_size
from hawser.core.operator.operating import Failure
from hawser.store.db.database import Database
from hawser.store.nodes.identity import NotAuthorisedError

_METHODS = ("GET", "POST", "PATCH", "DELETE")
_STATUS_BY_ERROR = (
    (NotAuthorisedError, 401),
    (ForbiddenError, 403),
    (NotFoundError, 404),
    (StaleRequestError, 409),
    (InvalidInputError, 422),
    (HawserError, 503),
)


class _BodyLimit:
    """ASGI middleware that refuses a request with HTTP 413 as soon as its body passes the limit."""

    def __init__(self, app: ASGIApp, limit_bytes: int) -> None:
        self._app = app
        self._limit_bytes = limit_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def receive_and_count() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > self._limit_bytes:
                raise HTTPException(413, f"The request is larger than {format_size(self._limit_bytes)}.")
            return message

        await self._app(scope, receive_and_count, send)


def json_response(model: BaseModel, status: int = 200) -> Response:
    return Response(model.model_dump_json(), status, media_type="application/json")


def _describe_error(error: Exception) -> tuple[int, Failure]:
    """Returns the HTTP status and the response body for an error."""
    if isinstance(error, HawserError):
        status = next(status for kind, status in _STATUS_BY_ERROR if isinstance(error, kind))
        problems = error.problems if isinstance(error, RulesRefusedError) else []
        return status, Failure(error=str(error), problems=problems)
    if isinstance(error, HTTPException):
        return error.status_code, Failure(error=error.detail)
    if isinstance(error, RequestValidationError | ValidationError):
        faults = (f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in error.errors()[:5])
        return 422, Failure(error=f"The request is invalid. {'; '.join(faults)}.")
    if isinstance(error, ClientDisconnect):
        return 400, Failure(error="The request was cut off.")
    return 500, Failure(error="The shore failed unexpectedly. Its log says where.")


async def _error_response(request: Request, error: Exception) -> Response:
    status, failure = _describe_error(error)
    response = json_response(failure, status)
    if status == 401:
        response.headers["www-authenticate"] = "Bearer"
    elif status == 405:
        response.headers["allow"] = ", ".join(method for method in _METHODS if _is_routed(request, method))
    return response


def _is_routed(request: Request, method: str) -> bool:
    """Returns whether the request's path has a route for the method.

    Starlette's own Allow header names only the methods of the first route with that path.
    """
    return any(route.matches({**request.scope, "method": method})[0] == Match.FULL for route in request.app.routes)


def new_app(
    title: str,
    database: Database,
    limit_bytes: int,
    openapi_url: str | None,
    calls_per_second: int,
    invalid_call_cost: int = 0,
) -> FastAPI:
    """Returns an app whose only routes are the health checks. `Admission` explains the limits."""
    app = FastAPI(title=title, version=__version__, openapi_url=openapi_url, docs_url=None, redoc_url=None)
    app.add_middleware(_BodyLimit, limit_bytes=limit_bytes)
    app.add_middleware(
        Admission, limit_bytes=limit_bytes, calls_per_second=calls_per_second, invalid_call_cost=invalid_call_cost
    )
    for kind in (HawserError, HTTPException, RequestValidationError, ValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)
    add_health_checks(app, database)
    return app


def add_health_checks(app: FastAPI, database: Database) -> None:
    """Adds /healthz, which shows that the process is alive, and /readyz, which shows that it can serve calls."""
    app.state.stopping = asyncio.Event()

    @app.get("/healthz", include_in_schema=False)
    async def alive() -> Response:
        return Response("ok")

    @app.get("/readyz", include_in_schema=False)
    async def ready(request: Request) -> Response:
        try:
            if app.state.stopping.is_set():
                raise HawserError("This replica is stopping.")
            async with database.session() as session:
                if await session.stored_format() < Database.FORMAT:
                    raise HawserError("PostgreSQL's tables are out of date. Run `hawser shore init`.")
        except HawserError as error:
            return await _error_response(request, error)
        return Response("ok")
