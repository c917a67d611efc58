"""The gateway role: all that a ship can call. It acknowledges only what PostgreSQL has committed."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from api.gateway.listeners import Listeners
from api.http import admission
from api.http.serving import serve
from api.http.web import json_response, new_app
from hawser import __version__
from hawser.core.base.errors import InvalidInputError, NotFoundError
from hawser.core.link.protocol import (
    LONG_POLL_SECONDS,
    PREFIX,
    Enrolment,
    Heartbeat,
    HeartbeatResponse,
    NextShipToken,
    PollRequest,
    UploadFragment,
)
from hawser.core.link.scheduler import TokenBucket
from hawser.core.link.throttle import HEARTBEAT_DELAY_FACTOR
from hawser.core.messages import wire
from hawser.settings import ShoreSettings
from hawser.store.db.database import Channel, Database
from hawser.store.db.plans import Plans
from hawser.store.nodes import identity
from hawser.store.operator import recovery
from hawser.store.uplink import heartbeats
from hawser.store.uplink.receiving import Reception
from hawser.tracing import trace_receive

_Message = TypeVar("_Message", bound=BaseModel)
_MAX_MESSAGE_BYTES = 1 << 20
_TLS_RECORD_BYTES = 22
_HEAD_BYTES = 64
_CALLS_PER_SECOND = 100
_RUBBISH_COST = 100


async def _read(request: Request, model: type[_Message]) -> _Message:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_MESSAGE_BYTES:
            raise InvalidInputError("The message is larger than 1 MiB.")
    return model.model_validate_json(body)


def _token(request: Request) -> str:
    return request.headers.get("authorization", "").removeprefix("Bearer ")


def _paced(body: bytes, bucket: TokenBucket) -> Response:
    """Only the sender can hold a limit: what it writes is on the link, whether or not the ship reads it."""
    now = asyncio.get_running_loop().time
    if not bucket.limit or len(body) + _HEAD_BYTES <= bucket.credit(now()):
        return Response(body)
    step = bucket.limit // 4

    async def slices() -> AsyncIterator[bytes]:
        for start in range(0, len(body), step):
            await asyncio.sleep(bucket.reserve(len(piece := body[start : start + step]) + _TLS_RECORD_BYTES, now()))
            yield piece

    return StreamingResponse(slices(), headers={"content-length": str(len(body))})


def gateway_app(database: Database, listeners: Listeners) -> FastAPI:
    app = new_app(
        "Hawser gateway",
        database,
        wire.MAX_BATCH_BYTES,
        openapi_url=None,
        rate=_CALLS_PER_SECOND,
        rubbish_cost=_RUBBISH_COST,
    )
    plans = Plans()

    async def caller(request: Request) -> identity.Calling:
        """Before the body is read. The token alone says who is calling."""
        async with database.session() as session:
            ship = await identity.authenticate(session, _token(request))
        admission.vouch(request)
        return ship

    @app.post(f"{PREFIX}/enroll")
    async def enrol(request: Request) -> Response:
        return json_response(await identity.enrol(database, await _read(request, Enrolment), _token(request)))

    @app.post(f"{PREFIX}/token")
    async def rotate(request: Request) -> Response:
        ship, new = await caller(request), await _read(request, NextShipToken)
        async with database.session() as session:
            await identity.offer_token(session, ship.node, new.token)
        return json_response(ship)

    @app.post(f"{PREFIX}/report")
    async def report(request: Request) -> Response:
        ship, heartbeat = await caller(request), await _read(request, Heartbeat)
        receipt = HeartbeatResponse(
            now_ms=int(time.time() * 1000), delay_ms=HEARTBEAT_DELAY_FACTOR * listeners.delay_ms()
        )
        async with database.transaction() as session:
            if await recovery.weigh_report(session, ship.node, heartbeat, receipt):
                await heartbeats.save_report(session, ship, heartbeat)
        return Response(receipt.model_dump_json(exclude_defaults=True))

    @app.post(f"{PREFIX}/batches")
    async def receive(request: Request) -> Response:
        ship, body = await caller(request), await request.body()
        piece = UploadFragment.model_validate(dict(request.query_params)) if request.query_params else None
        listeners.throttle.record_call(ship.node, asyncio.get_running_loop().time())
        async with database.transaction() as session:
            await recovery.admit(session, ship)
            reception = Reception(session, plans, ship, partial(trace_receive, ship.node, ship.epoch))
            acknowledgement = await reception.take(body, piece)
        admission.charge(request, len(body) + reception.unpacked_bytes)
        acknowledgement.delay_ms = listeners.delay_ms()
        return Response(acknowledgement.model_dump_json(exclude_defaults=True))

    @app.post(f"{PREFIX}/news")
    async def news(request: Request) -> Response:
        ship, known = await caller(request), await _read(request, PollRequest)
        now = asyncio.get_running_loop().time
        asked_at, deadline = now(), now() + (LONG_POLL_SECONDS if known.wait else 0)
        async with database.session() as session:
            await recovery.admit(session, ship, known)
            await heartbeats.acknowledge(session, ship, known)
        with listeners.listening(ship.node) as wake:
            while True:
                wake.clear()
                async with database.session() as session:
                    found = await heartbeats.read_poll_response(session, plans, ship, known)
                    if found.is_new or now() >= deadline or listeners.closed:
                        if known.wants_backlogs and found.news.backlogs is None:
                            await heartbeats.add_backlogs(session, ship.node, found.news)
                        break
                opens_in = (found.opens_at - datetime.now(UTC)).total_seconds() if found.opens_at else LONG_POLL_SECONDS
                with suppress(TimeoutError):
                    await asyncio.wait_for(wake.wait(), min(deadline - now(), opens_in))
                # What is packed for a ship that has gone could no longer be coalesced.
                if await request.is_disconnected():
                    raise ClientDisconnect
        body = found.news.model_dump_json(exclude_defaults=True).encode() + b"\n" + found.body
        return _paced(body, TokenBucket(found.limit, known.credit_bytes, asked_at))

    @app.post("/ship/v{version}/{call}")
    async def unknown(version: str, call: str) -> Response:
        raise NotFoundError(
            f"This shore runs Hawser {__version__} and speaks {PREFIX}, which has no /ship/v{version[:9]}/{call[:40]}. "
            "Upgrade the shore before its ships. The ship keeps its changes meanwhile."
        )

    return app


async def run_gateway(settings: ShoreSettings, database: Database, stopping: asyncio.Event) -> None:
    listeners = Listeners(settings.batches_per_second)
    wakes = {Channel.POLLS: listeners.wake, Channel.RESULTS: listeners.wake_for_results}
    listening = [asyncio.create_task(database.listen(*each)) for each in wakes.items()]
    await serve(gateway_app(database, listeners), database, settings, "gateway", stopping, listeners.close)
    for task in listening:
        task.cancel()
