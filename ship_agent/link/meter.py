"""Counts and paces the bytes of every connection to the shore, below TLS."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from anyio.abc import ByteStream

from hawser.core.link.node_config import NodeSettings
from hawser.core.link.scheduler import Bucket
from ship_agent.link.clock import Clock
from ship_agent.storage import queries
from ship_agent.storage.state import ShipState

_STEP_SECONDS = 0.04
_MIN_STEP_BYTES = 256
_DEBT_SECONDS = 0.25


class Meter:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._up, self._down = clock, Bucket(), Bucket()
        self._counts = Counter[tuple[str, str, bool]]()

    def obey(self, settings: NodeSettings) -> None:
        now = self._clock.monotonic()
        if settings.up_limit != self._up.limit:
            self._up = Bucket(settings.up_limit, at=now)
        if settings.down_limit != self._down.limit:
            self._down = Bucket(settings.down_limit, at=now)

    def count(self, rule: str, up: int = 0, down: int = 0) -> None:
        """With a rule, it says whose some of the bytes were."""
        day = self._clock.now().date().isoformat()
        self._counts[day, rule, True] += up
        self._counts[day, rule, False] += down

    def save(self, state: ShipState) -> None:
        if places := {place[:2] for place in self._counts}:
            with state.transaction():
                for day, rule in places:
                    queries.add_usage(state, day, rule, self._counts[day, rule, True], self._counts[day, rule, False])
            self._counts.clear()

    @property
    def credit_bytes(self) -> int:
        """What the shore may send at once."""
        return max(0, int(self._down.credit(self._clock.monotonic())))

    async def before_asking(self) -> None:
        """An answer cannot be held back once it has been asked for."""
        await asyncio.sleep(max(0, self._down.take(0, self._clock.monotonic()) - _DEBT_SECONDS))

    async def watch(self, event: str, details: Mapping[str, Any]) -> None:
        """For httpcore's trace, the one place where a connection shows before TLS starts."""
        if event.endswith("connect_tcp.complete"):
            connection = details["return_value"]
            connection._stream = _Metered(connection._stream, self)

    async def send(self, stream: ByteStream, data: bytes) -> None:
        """In short steps, so that the connections take turns."""
        start = 0
        while start < len(data):
            limit = self._up.limit
            step = data[start : start + max(_MIN_STEP_BYTES, int(limit * _STEP_SECONDS))] if limit else data[start:]
            seconds = self._up.take(len(step), self._clock.monotonic())
            # A short call does not queue behind a backlog: the way down idles while its poll waits.
            if seconds > _DEBT_SECONDS * (len(step) == len(data)):
                await asyncio.sleep(seconds)
            await stream.send(step)
            self.count("", up=len(step))
            start += len(step)

    def received(self, size_bytes: int) -> None:
        self._down.take(size_bytes, self._clock.monotonic())
        self.count("", down=size_bytes)


class _Metered(ByteStream):
    def __init__(self, stream: ByteStream, meter: Meter) -> None:
        self._stream, self._meter = stream, meter

    async def send(self, item: bytes) -> None:
        await self._meter.send(self._stream, item)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        data = await self._stream.receive(max_bytes)
        self._meter.received(len(data))
        return data

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return self._stream.extra_attributes
