"""The long polls that a gateway has open, and how long its ships should rest."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from hawser.core.link.throttle import BATCHES_PER_SECOND, HEARTBEAT_DELAY_FACTOR, Throttle

_MIN_REST_SECONDS = 0.25


class Listeners:
    def __init__(self, batches_per_second: float = BATCHES_PER_SECOND) -> None:
        self._wakes: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._put_off: set[str] = set()
        self.throttle, self.closed = Throttle(batches_per_second), False

    def delay_ms(self) -> int:
        """None that is too short to be worth its bytes."""
        seconds = self.throttle.delay_seconds(asyncio.get_running_loop().time())
        return round(seconds * 1000) if seconds >= _MIN_REST_SECONDS else 0

    def wake_for_results(self, node: str | None) -> None:
        """While the fleet is busy, the results of several batches share an answer."""
        if not node or not (rest_ms := self.delay_ms()):
            self.wake(node)
        elif node not in self._put_off:
            self._put_off.add(node)
            asyncio.get_running_loop().call_later(HEARTBEAT_DELAY_FACTOR * rest_ms / 1000, self._wake_at_last, node)

    def _wake_at_last(self, node: str) -> None:
        self._put_off.remove(node)
        self.wake(node)

    def close(self) -> None:
        self.closed = True
        self.wake(None)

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
