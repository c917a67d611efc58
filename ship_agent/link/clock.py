"""Time, as the ship client sees it. A test passes in a clock on which days go by in seconds."""

import asyncio
import time
from contextlib import suppress
from datetime import UTC, datetime


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)

    def monotonic(self) -> float:
        return time.monotonic()

    async def sleep(self, seconds: float, unless: asyncio.Event | None = None) -> None:
        """Ends early once `unless` is set, and clears it."""
        unless = unless or asyncio.Event()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await unless.wait()
        unless.clear()
