"""The gateway role, which serves the ships' calls. It acknowledges only what PostgreSQL has committed."""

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
from hawser.store.db.plans import PlanCache
from hawser.store.nodes import identity
from hawser.store.operator import recovery
from hawser.store.uplink import heartbeats, polls
from hawser.store.uplink.receiving import UploadReceiver
from hawser.tracing import trace_receive

_Message = TypeVar("_Message", bound=BaseModel)
_MAX_MESSAGE_BYTES = 1 << 20
_TLS_RECORD_OVERHEAD_BYTES = 22
_HTTP_HEADER_BYTES = 64
_CALLS_PER_SECOND = 100
_INVALID_CALL_COST = 100


async def _read_message(request: Request, model: type[_Message]) -> _Message:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_MESSAGE_BYTES:
            raise InvalidInputError("The message is larger than 1 MiB.")
    return model.model_validate_json(body)


def _bearer_token(request: Request) -> str:
    return request.headers.get("authorization", "").removeprefix("Bearer ")


def _paced_response(body: bytes, bucket: TokenBucket) -> Response:
    """Returns a response that is written no faster than the ship's bandwidth limit allows.

    Only the sender can keep to a limit: what it writes is on the link, whether or not the ship reads it.
    """
    now = asyncio.get_running_loop().time
    if not bucket.limit or len(body) + _HTTP_HEADER_BYTES <= bucket.credit(now()):
        return Response(body)
    part_bytes = bucket.limit // 4

    async def parts() -> AsyncIterator[bytes]:
        for start in range(0, len(body), part_bytes):
            part = body[start : start + part_bytes]
            await asyncio.sleep(bucket.reserve(len(part) + _TLS_RECORD_OVERHEAD_BYTES, now()))
            yield part

    return StreamingResponse(parts(), headers={"content-length": str(len(body))})


class _ShipHandlers:
    """The handlers of the calls in `hawser.core.link.protocol`."""

    def __init__(self, database: Database, listeners: Listeners) -> None:
        self._database = database
        self._listeners = listeners
        self._plans = PlanCache()

    async def _authenticate(self, request: Request) -> identity.AuthenticatedShip:
        """Returns the calling ship. The token alone identifies it, so this runs before the body is read."""
        async with self._database.session() as session:
            ship = await identity.authenticate(session, _bearer_token(request))
        admission.mark_authenticated(request)
        return ship

    async def enrol(self, request: Request) -> Response:
        """Registers a ship's first token, in exchange for its one-time code."""
        enrolment = await _read_message(request, Enrolment)
        return json_response(await identity.enrol(self._database, enrolment, _bearer_token(request)))

    async def rotate(self, request: Request) -> Response:
        """Registers the token that the ship will use next."""
        ship = await self._authenticate(request)
        message = await _read_message(request, NextShipToken)
        async with self._database.session() as session:
            await identity.register_next_token(session, ship.node, message.token)
        return json_response(ship)

    async def report(self, request: Request) -> Response:
        """Answers a heartbeat, and stores it unless it is late or its ship has gone back in time."""
        ship = await self._authenticate(request)
        heartbeat = await _read_message(request, Heartbeat)
        response = HeartbeatResponse(
            now_ms=int(time.time() * 1000), delay_ms=HEARTBEAT_DELAY_FACTOR * self._listeners.delay_ms()
        )
        async with self._database.transaction() as session:
            if await recovery.check_heartbeat(session, ship.node, heartbeat, response):
                await heartbeats.save_heartbeat(session, ship, heartbeat)
        return Response(response.model_dump_json(exclude_defaults=True))

    async def receive(self, request: Request) -> Response:
        """Stores an encoded batch, or the fragment of one that the query string describes, and acknowledges it."""
        ship = await self._authenticate(request)
        body = await request.body()
        fragment = UploadFragment.model_validate(dict(request.query_params)) if request.query_params else None
        self._listeners.throttle.record_call(ship.node, asyncio.get_running_loop().time())
        async with self._database.transaction() as session:
            await recovery.admit(session, ship)
            reception = UploadReceiver(session, self._plans, ship, partial(trace_receive, ship.node, ship.epoch))
            acknowledgement = await reception.receive(body, fragment)
        admission.charge(request, len(body) + reception.unpacked_bytes)
        acknowledgement.delay_ms = self._listeners.delay_ms()
        return Response(acknowledgement.model_dump_json(exclude_defaults=True))

    async def news(self, request: Request) -> Response:
        """Answers a long poll with one line of JSON, followed by any fragments of batches of commands."""
        ship = await self._authenticate(request)
        poll = await _read_message(request, PollRequest)
        now = asyncio.get_running_loop().time
        started_at = now()
        deadline = now() + (LONG_POLL_SECONDS if poll.wait else 0)
        async with self._database.session() as session:
            await recovery.admit(session, ship, poll)
            await polls.record_poll(session, ship, poll)
        answer = await self._wait_for_answer(request, ship, poll, deadline)
        body = answer.response.model_dump_json(exclude_defaults=True).encode() + b"\n" + answer.body
        return _paced_response(body, TokenBucket(answer.down_limit, poll.credit_bytes, started_at))

    async def _wait_for_answer(
        self, request: Request, ship: identity.AuthenticatedShip, poll: PollRequest, deadline: float
    ) -> polls.PollAnswer:
        """Returns the poll's answer once it has something new, the deadline has passed, or the gateway is stopping."""
        now = asyncio.get_running_loop().time
        with self._listeners.listening(ship.node) as wake:
            while True:
                wake.clear()
                async with self._database.session() as session:
                    answer = await polls.read_poll_response(session, self._plans, ship, poll)
                    if answer.is_new or now() >= deadline or self._listeners.closed:
                        if poll.wants_backlogs and answer.response.backlogs is None:
                            await polls.add_backlogs(session, ship.node, answer.response)
                        return answer
                opens_at = answer.opens_at
                window_opens_in = (opens_at - datetime.now(UTC)).total_seconds() if opens_at else LONG_POLL_SECONDS
                with suppress(TimeoutError):
                    await asyncio.wait_for(wake.wait(), min(deadline - now(), window_opens_in))
                # Build no batch for a ship that has disconnected: its commands could then no longer be coalesced.
                if await request.is_disconnected():
                    raise ClientDisconnect

    async def unknown(self, version: str, call: str) -> Response:
        """Refuses a call that this release does not have, as from a ship that was upgraded before the shore."""
        raise NotFoundError(
            f"This shore runs Hawser {__version__} and speaks {PREFIX}, which has no /ship/v{version[:9]}/{call[:40]}. "
            "Upgrade the shore before its ships. The ship keeps its changes meanwhile."
        )


def gateway_app(database: Database, listeners: Listeners) -> FastAPI:
    app = new_app(
        "Hawser gateway",
        database,
        wire.MAX_BATCH_BYTES,
        openapi_url=None,
        calls_per_second=_CALLS_PER_SECOND,
        invalid_call_cost=_INVALID_CALL_COST,
    )
    routes = _ShipHandlers(database, listeners)
    app.post(f"{PREFIX}/enroll")(routes.enrol)
    app.post(f"{PREFIX}/token")(routes.rotate)
    app.post(f"{PREFIX}/report")(routes.report)
    app.post(f"{PREFIX}/batches")(routes.receive)
    app.post(f"{PREFIX}/news")(routes.news)
    app.post("/ship/v{version}/{call}")(routes.unknown)
    return app


async def run_gateway(settings: ShoreSettings, database: Database, stopping: asyncio.Event) -> None:
    """Runs the gateway role until `stopping` is set."""
    listeners = Listeners(settings.batches_per_second)
    wakes = {Channel.POLLS: listeners.wake, Channel.RESULTS: listeners.wake_for_results}
    listening = [asyncio.create_task(database.listen(channel, wake)) for channel, wake in wakes.items()]
    await serve(gateway_app(database, listeners), database, settings, "gateway", stopping, listeners.close)
    for task in listening:
        task.cancel()
