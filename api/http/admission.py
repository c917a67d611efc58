"""Gives each token a share of a role's time and memory, so that one caller that floods does not slow the others."""

import asyncio
from dataclasses import dataclass

from fastapi import Request
from fastapi.responses import JSONResponse
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from hawser.core.base.units import format_size
from hawser.core.link.scheduler import TokenBucket
from hawser.core.operator.operating import Failure

_BYTES_A_CALL = 128 << 10
_MAX_OPEN_CALLS = 64
_MAX_WAIT_SECONDS = 5
_MAX_TOKENS = 20_000
_STRANGERS_CALLS_PER_SECOND = 500
_REFUSAL_SECONDS = 0.5
"""So that a caller who comes straight back costs little."""


@dataclass
class _Share:
    bucket: TokenBucket
    open_calls: int = 0
    open_bytes: int = 0


@dataclass
class _Call:
    shares: dict[str, _Share]
    token: str
    new_share: _Share
    cost: int = 0


def vouch(request: Request) -> None:
    """The call's token is good. Until then it shares with all strangers."""
    call = request.scope[__name__]
    if len(call.shares) >= _MAX_TOKENS:
        call.shares.clear()
    call.shares.setdefault(call.token, call.new_share)


def charge(request: Request, unpacked_bytes: int) -> None:
    request.scope[__name__].cost += unpacked_bytes // _BYTES_A_CALL


class Admission:
    """Past its rate a call first waits, and then is refused. `rubbish_cost` is in calls."""

    def __init__(self, app: ASGIApp, limit_bytes: int, calls_per_second: int, rubbish_cost: int) -> None:
        self._app, self._limit_bytes, self._rate, self._rubbish_cost = app, limit_bytes, calls_per_second, rubbish_cost
        self._shares: dict[str, _Share] = {}
        self._strangers = TokenBucket(_STRANGERS_CALLS_PER_SECOND, _STRANGERS_CALLS_PER_SECOND)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in ("/healthz", "/readyz"):
            return await self._app(scope, receive, send)
        headers, now = Headers(scope=scope), asyncio.get_running_loop().time
        size = self._limit_bytes if "transfer-encoding" in headers else int(headers.get("content-length", 0))
        if size > self._limit_bytes:
            message = f"The request is larger than {format_size(self._limit_bytes)}."
            return await JSONResponse(Failure(error=message).model_dump(), 413)(scope, receive, send)
        token = headers.get("authorization") or headers.get("cookie", "")
        call = scope[__name__] = _Call(self._shares, token, _Share(TokenBucket(self._rate, self._rate)))
        share = self._shares.get(token)
        bucket, share = (share.bucket, share) if share else (self._strangers, call.new_share)
        crowded = share.open_calls >= _MAX_OPEN_CALLS or share.open_bytes + size > 2 * self._limit_bytes
        if crowded or bucket.reserve(0, now()) > _MAX_WAIT_SECONDS:
            await asyncio.sleep(_REFUSAL_SECONDS)
            refusal = Failure(error="There are too many calls with this token. Try again in a few seconds.")
            return await JSONResponse(refusal.model_dump(), 429, {"retry-after": "5"})(scope, receive, send)

        async def noting(message: Message) -> None:
            if message["type"] == "http.response.start" and message["status"] == 422:
                call.cost += self._rubbish_cost
            await send(message)

        share.open_calls, share.open_bytes = share.open_calls + 1, share.open_bytes + size
        try:
            if seconds := bucket.reserve(1, now()):
                await asyncio.sleep(seconds)
            return await self._app(scope, receive, noting)
        finally:
            share.open_calls, share.open_bytes = share.open_calls - 1, share.open_bytes - size
            # Of a token's first calls, each has brought a new share, and only one was kept.
            self._shares.get(token, share).bucket.reserve(call.cost, now())
