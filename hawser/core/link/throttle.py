"""Spreads a fixed number of turns a second among the ships that are active. Time is passed in."""

from collections import OrderedDict
from dataclasses import dataclass, field

BATCHES_PER_SECOND = 150
MAX_DELAY_SECONDS = 30
REPORT_RESTS = 6
"""Figures and results can wait for so many rests."""
_MIN_MEMORY_SECONDS = 2


@dataclass
class Throttle:
    """A batch costs the shore far more than a change does, so a busy fleet sends fewer and larger ones."""

    calls_per_second: float
    _seen_at: OrderedDict[str, float] = field(default_factory=OrderedDict)

    def see(self, node: str, now: float) -> None:
        self._seen_at[node] = now
        self._seen_at.move_to_end(node)

    def delay_seconds(self, now: float) -> float:
        """What each must leave between its turns. One that is resting still counts."""
        while True:
            seconds = min(MAX_DELAY_SECONDS, max(0, len(self._seen_at) - 1) / self.calls_per_second)
            if now - next(iter(self._seen_at.values()), now) <= _MIN_MEMORY_SECONDS + 1.5 * seconds:
                return seconds
            self._seen_at.popitem(last=False)
