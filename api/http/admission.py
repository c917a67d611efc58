"""Limits each token's share of a role's time and memory, so that one caller's flood does not slow the others."""

import asyncio
from dataclasses import dataclass

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hawser.core.base.units import format_size
from hawser.core.link.scheduler import TokenBucket
from hawser.core.operator.operating import Failure

_BYTES_PER_CALL = 128 << 10
_MAX_OPEN_CALLS = 64
_MAX_WAIT_SECONDS = 5
_MAX_TOKENS = 20_000
_UNAUTHENTICATED_CALLS_PER_SECOND = 500
_REFUSAL_DELAY_SECONDS = 0.5
"""How long a refusal is delayed, so that a caller who retries at once costs little."""


@dataclass
class _Share:
    """One token's rate limit, and its calls that are in progress."""

    bucket: TokenBucket
    open_calls: int = 0
    open_bytes: int = 0


@dataclass
class _Call:
    """What the middleware keeps in a request's ASGI scope, for `mark_authenticated` and `charge`."""

    shares: dict[str, _Share]
    """The shares of all authenticated tokens."""
    token: str
    new_share: _Share
    """The share that the token gets if it is valid and has none yet."""
    extra_cost: int = 0
    """The number of further calls that this one counts as. They are charged when it ends."""


def mark_authenticated(request: Request) -> None:
    """Gives the request's token a share of its own. Until then, it shares one rate with all unauthenticated calls."""
    call = request.scope[__name__]
    if len(call.shares) >= _MAX_TOKENS:
        call.shares.clear()
    call.shares.setdefault(call.token, call.new_share)


def charge(request: Request, unpacked_bytes: int) -> None:
    """Counts a large request as several calls."""
    request.scope[__name__].extra_cost += unpacked_bytes // _BYTES_PER_CALL


class Admission:
    """ASGI middleware that limits each token's rate of calls, its open calls, and their bytes.

    A call over the rate first waits, and is refused with HTTP 429 if the wait would be too long. An invalid request
    (HTTP 422) counts as `invalid_call_cost` further calls.
    """

    def __init__(self, app: ASGIApp, limit_bytes: int, calls_per_second: int, invalid_call_cost: int) -> None:
        self._app = app
        self._limit_bytes = limit_bytes
        self._calls_per_second = calls_per_second
        self._invalid_call_cost = invalid_call_cost
        self._shares: dict[str, _Share] = {}
        self._unauthenticated = TokenBucket(_UNAUTHENTICATED_CALLS_PER_SECOND, _UNAUTHENTICATED_CALLS_PER_SECOND)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in ("/healthz", "/readyz"):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        now = asyncio.get_running_loop().time
        size = self._limit_bytes if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        if size > self._limit_bytes:
            message = f"The request is larger than {format_size(self._limit_bytes)}."
            return await JSONResponse(Failure(error=message).model_dump(), 413)(scope, receive, send)
        token = headers.get("authorization") or headers.get("cookie", "")
        new_share = _Share(TokenBucket(self._calls_per_second, self._calls_per_second))
        call = scope[__name__] = _Call(self._shares, token, new_share)
        share = self._shares.get(token, new_share)
        bucket = share.bucket if token in self._shares else self._unauthenticated
        is_full = share.open_calls >= _MAX_OPEN_CALLS or share.open_bytes + size > 2 * self._limit_bytes
        if is_full or bucket.reserve(0, now()) > _MAX_WAIT_SECONDS:
            await asyncio.sleep(_REFUSAL_DELAY_SECONDS)
            refusal = Failure(error="There are too many calls with this token. Try again in a few seconds.")
            return await JSONResponse(refusal.model_dump(), 429, {"retry-after": "5"})(scope, receive, send)

        async def send_and_charge(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] == 422:
                call.extra_cost += self._invalid_call_cost
            await send(message)

        share.open_calls += 1
        share.open_bytes += size
        try:
            if seconds := bucket.reserve(1, now()):
                await asyncio.sleep(seconds)
            return await self._app(scope, receive, send_and_charge)
        finally:
            share.open_calls -= 1
            share.open_bytes -= size
            # Look the share up again: if a token's first calls overlap, each has a new share, and only one is kept.
            self._shares.get(token, share).bucket.reserve(call.extra_cost, now())
