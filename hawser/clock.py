"""The source of time for the ship client and for the loops that retry."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime


class Clock:
    """The real clock. A test passes in a subclass on which days go by in seconds."""

    def now(self) -> datetime:
        return datetime.now(UTC)

    def monotonic(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float, unless: asyncio.Event | None = None) -> None:
        """Sleeps for this long, or until the event `unless` is set. Then it clears that event."""
        unless = unless or asyncio.Event()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await unless.wait()
        unless.clear()
