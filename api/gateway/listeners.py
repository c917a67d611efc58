"""Wakes a gateway's open long polls when there is something new for their ships."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from hawser.core.link.throttle import BATCHES_PER_SECOND, HEARTBEAT_DELAY_FACTOR, Throttle

_MIN_DELAY_SECONDS = 0.25


class Listeners:
    """The long polls that one gateway has open, and the throttle that slows its ships down when the fleet is busy."""

    def __init__(self, batches_per_second: float = BATCHES_PER_SECOND) -> None:
        self._events_by_node: defaultdict[str, set[asyncio.Event]] = defaultdict(set)
        self._delayed_nodes: set[str] = set()
        self.throttle = Throttle(batches_per_second)
        self.closed = False

    def delay_ms(self) -> int:
        """Returns how long a ship should wait between batches, or 0 if that is too short to be worth its bytes."""
        seconds = self.throttle.delay_seconds(asyncio.get_running_loop().time())
        return round(seconds * 1000) if seconds >= _MIN_DELAY_SECONDS else 0

    def wake_for_results(self, node: str | None) -> None:
        """Wakes a node's polls for new results.

        While the fleet is busy it waits first, so that the results of several batches share one response.
        """
        if not node or not (delay_ms := self.delay_ms()):
            self.wake(node)
        elif node not in self._delayed_nodes:
            self._delayed_nodes.add(node)
            asyncio.get_running_loop().call_later(
                HEARTBEAT_DELAY_FACTOR * delay_ms / 1000, self._wake_after_delay, node
            )

    def _wake_after_delay(self, node: str) -> None:
        self._delayed_nodes.remove(node)
        self.wake(node)

    def close(self) -> None:
        """Makes every poll answer at once, because the gateway is stopping."""
        self.closed = True
        self.wake(None)

    def wake(self, node: str | None) -> None:
        """Wakes the polls of one node, or of all nodes if none is given."""
        groups = [self._events_by_node.get(node, set())] if node else self._events_by_node.values()
        for events in groups:
            for event in events:
                event.set()

    @contextmanager
    def listening(self, node: str) -> Iterator[asyncio.Event]:
        """Registers an open poll, and yields the event that wakes it."""
        event = asyncio.Event()
        self._events_by_node[node].add(event)
        try:
            yield event
        finally:
            self._events_by_node[node].discard(event)
