"""Counts the bytes of every connection to the shore, and keeps them within the node's limits. It works below TLS."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from anyio.abc import ByteStream

from hawser.clock import Clock
from hawser.core.link.node_config import NodeSettings
from hawser.core.link.scheduler import TokenBucket
from ship_agent.storage import queries
from ship_agent.storage.state import ShipState

ALL_TRAFFIC = ""
"""Stands in place of a rule's name in the usage figures, for all the bytes on the link."""
_STEP_SECONDS = 0.04
"""Under an upload limit, data is written in steps that take about this long."""
_MIN_STEP_BYTES = 256
_DEBT_SECONDS = 0.25
"""How far a limit may be overdrawn before a short call has to wait."""


class Meter:
    """Counts and paces both directions of the link, for all connections together."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._up, self._down = TokenBucket(), TokenBucket()
        # The counts that are not yet saved, by day and rule. Both counters have the same keys.
        self._up_bytes, self._down_bytes = Counter[tuple[str, str]](), Counter[tuple[str, str]]()

    def set_limits(self, settings: NodeSettings) -> None:
        now = self._clock.monotonic()
        if settings.up_limit != self._up.limit:
            self._up = TokenBucket(settings.up_limit, at=now)
        if settings.down_limit != self._down.limit:
            self._down = TokenBucket(settings.down_limit, at=now)

    def count(self, rule: str, up: int = 0, down: int = 0) -> None:
        """Adds bytes to today's usage. A rule's bytes are a part of ALL_TRAFFIC, which the meter counts by itself."""
        day = self._clock.now().date().isoformat()
        self._up_bytes[day, rule] += up
        self._down_bytes[day, rule] += down

    def save(self, state: ShipState) -> None:
        """Adds the counts since the last save to the stored usage."""
        if not self._up_bytes:
            return
        with state.transaction():
            for (day, rule), up in self._up_bytes.items():
                queries.add_usage(state, day, rule, up, self._down_bytes[day, rule])
        self._up_bytes.clear()
        self._down_bytes.clear()

    @property
    def credit_bytes(self) -> int:
        """The bytes that the shore may send at once within the download limit."""
        return max(0, int(self._down.credit(self._clock.monotonic())))

    async def wait_for_download_credit(self) -> None:
        """Waits until the download limit allows a call, since a response cannot be delayed once it is requested."""
        await asyncio.sleep(max(0, self._down.reserve(0, self._clock.monotonic()) - _DEBT_SECONDS))

    async def trace(self, event: str, details: Mapping[str, Any]) -> None:
        """Attaches the meter to each new connection. This hook of httpcore is the only way to reach one before TLS."""
        if event.endswith("connect_tcp.complete"):
            connection = details["return_value"]
            connection._stream = _MeteredStream(connection._stream, self)

    async def send(self, stream: ByteStream, data: bytes) -> None:
        """Writes the data within the upload limit, in short steps, so that the connections share the link."""
        start = 0
        while start < len(data):
            limit = self._up.limit
            step = data[start : start + max(_MIN_STEP_BYTES, int(limit * _STEP_SECONDS))] if limit else data[start:]
            wait_seconds = self._up.reserve(len(step), self._clock.monotonic())
            # A short call does not queue behind a backlog, because the download is idle while a poll waits to leave.
            allowed_debt_seconds = _DEBT_SECONDS if len(step) == len(data) else 0
            if wait_seconds > allowed_debt_seconds:
                await asyncio.sleep(wait_seconds)
            await stream.send(step)
            self.count(ALL_TRAFFIC, up=len(step))
            start += len(step)

    def count_received(self, size_bytes: int) -> None:
        self._down.reserve(size_bytes, self._clock.monotonic())
        self.count(ALL_TRAFFIC, down=size_bytes)


class _MeteredStream(ByteStream):
    """A TCP stream whose bytes pass through the meter."""

    def __init__(self, stream: ByteStream, meter: Meter) -> None:
        self._stream, self._meter = stream, meter

    async def send(self, item: bytes) -> None:
        await self._meter.send(self._stream, item)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        data = await self._stream.receive(max_bytes)
        self._meter.count_received(len(data))
        return data

    async def send_eof(self) -> None:
        await self._stream.send_eof()

    async def aclose(self) -> None:
        await self._stream.aclose()

    @property
    def extra_attributes(self) -> Mapping[Any, Callable[[], Any]]:
        return self._stream.extra_attributes
