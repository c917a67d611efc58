"""Shares a fixed rate of calls among the ships that are active. Callers pass in the time."""

from collections import OrderedDict
from dataclasses import dataclass, field

BATCHES_PER_SECOND = 150
MAX_DELAY_SECONDS = 30
HEARTBEAT_DELAY_FACTOR = 6
"""Results, and heartbeats that have only new figures, wait this many times as long as a small batch does."""
_MIN_ACTIVE_SECONDS = 2


@dataclass
class Throttle:
    """Computes the delay that makes a busy fleet send fewer and larger batches.

    A batch costs the shore far more than a change does.
    """

    calls_per_second: float
    _called_at: OrderedDict[str, float] = field(default_factory=OrderedDict)
    """The time of each active ship's last call, oldest first."""

    def record_call(self, node: str, now: float) -> None:
        self._called_at[node] = now
        self._called_at.move_to_end(node)

    def delay_seconds(self, now: float) -> float:
        """Returns how long each ship must wait between its calls.

        A ship counts as active until it has been silent for well over that delay, since it may only be waiting.
        """
        while True:
            seconds = min(MAX_DELAY_SECONDS, max(0, len(self._called_at) - 1) / self.calls_per_second)
            oldest_call_at = next(iter(self._called_at.values()), now)
            if now - oldest_call_at <= _MIN_ACTIVE_SECONDS + 1.5 * seconds:
                return seconds
            self._called_at.popitem(last=False)
