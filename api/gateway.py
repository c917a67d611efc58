"""The gateway role: all that a ship can call. It acknowledges only what PostgreSQL has committed."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from api.web import json_response, new_app, serve
from hawser.core import wire
from hawser.core.errors import InvalidInputError
from hawser.core.protocol import (
    LONG_POLL_SECONDS,
    PREFIX,
    Acknowledgement,
    Enrolment,
    Identity,
    Known,
    NewToken,
    Report,
)
from hawser.settings import ShoreSettings
from hawser.store import contact, identity, inbox
from hawser.store.database import Channel, Database
from hawser.tracing import batch_span

_Message = TypeVar("_Message", bound=BaseModel)
_MAX_MESSAGE_BYTES = 1 << 20


class Listeners:
    """The long polls that are open, by node."""

    def __init__(self) -> None:
        self._wakes: defaultdict[str, set[asyncio.Event]] = defaultdict(set)

    def wake(self, node: str | None) -> None:
        for wakes in self._wakes.values() if not node else [self._wakes.get(node, set())]:
            for wake in wakes:
                wake.set()

    @contextmanager
    def listening(self, node: str) -> Iterator[asyncio.Event]:
        self._wakes[node].add(wake := asyncio.Event())
        try:
            yield wake
        finally:
            self._wakes[node].discard(wake)


async def _read(request: Request, model: type[_Message]) -> _Message:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_MESSAGE_BYTES:
            raise InvalidInputError("The message is larger than 1 MiB.")
    return model.model_validate_json(body)


def gateway_app(database: Database, listeners: Listeners) -> FastAPI:
    app = new_app("Hawser gateway", database, wire.MAX_BATCH_BYTES, openapi_url=None)

    async def caller(request: Request) -> Identity:
        """Before the body is read. The token alone says who is calling."""
        async with database.session() as session:
            return await identity.authenticate(
                session, request.headers.get("authorization", "").removeprefix("Bearer ")
            )

    @app.post(f"{PREFIX}/enroll")
    async def enrol(request: Request) -> Response:
        return json_response(await identity.enrol(database, await _read(request, Enrolment)))

    @app.post(f"{PREFIX}/token")
    async def rotate(request: Request) -> Response:
        ship, new = await caller(request), await _read(request, NewToken)
        async with database.session() as session:
            await identity.offer_token(session, ship.node, new.token)
        return json_response(ship)

    @app.post(f"{PREFIX}/report")
    async def report(request: Request) -> Response:
        ship, heartbeat = await caller(request), await _read(request, Report)
        async with database.transaction() as session:
            await contact.save_report(session, ship.node, heartbeat)
        return json_response(ship)

    @app.post(f"{PREFIX}/batches")
    async def receive(request: Request) -> Response:
        ship, body = await caller(request), await request.body()
        batch = wire.decode(body)
        if batch.epoch != ship.epoch:
            raise identity.NotAuthorisedError(
                f"The batch is of epoch {batch.epoch}, but {ship.node} is in {ship.epoch}."
            )
        with batch_span("receive", ship.node, batch.epoch, batch.changes[0].seq, len(batch.changes)):
            async with database.transaction() as session:
                received = await inbox.receive(session, ship.node, batch, body)
        return json_response(Acknowledgement(received=received))

    @app.post(f"{PREFIX}/news")
    async def news(request: Request) -> Response:
        ship, known = await caller(request), await _read(request, Known)
        deadline = asyncio.get_running_loop().time() + (LONG_POLL_SECONDS if known.wait else 0)
        if known.commands:
            async with database.session() as session:
                await session.run("acknowledge_commands", ship.node, known.commands)
        with listeners.listening(ship.node) as wake:
            while True:
                wake.clear()
                async with database.session() as session:
                    found, commands, is_new = await contact.read_news(session, ship, known)
                if not is_new:
                    with suppress(TimeoutError):
                        async with asyncio.timeout_at(deadline):
                            await wake.wait()
                        continue
                return Response(found.model_dump_json(exclude_defaults=True).encode() + b"\n" + commands)

    return app


async def run_gateway(settings: ShoreSettings) -> None:
    listeners = Listeners()
    async with Database.open(settings.postgres_dsn.get_secret_value()) as database:
        listening = asyncio.create_task(database.listen(Channel.NEWS, listeners.wake))
        await serve(gateway_app(database, listeners), settings, settings.gateway_port)
        listening.cancel()
