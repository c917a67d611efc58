"""Who may use the link next, and how fast. Time is passed in."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from hawser.core.base.windows import Gate
from hawser.core.link.node_config import NodeSettings
from hawser.core.rules.rules import Priority, Rule

WEIGHTS: dict[Priority, int] = {"high": 16, "normal": 4, "low": 1}
"""Their shares of a link that all of them want."""
BURST_SECONDS = 1.5
USED_SHARE = 0.98
"""Of a limit. The rest leaves room for a burst in any five minutes."""
MAX_FRAGMENT_BYTES = 1 << 20
_MIN_PIECE_BYTES = 1 << 10
_FIRST_PIECE_BYTES = 8 << 10
_PARCEL_BYTES = (64 << 10, 1 << 20)


class Lane(NamedTuple):
    """Its rules travel together, in commit order."""

    priority: Priority
    gate: Gate

    @classmethod
    def of(cls, rule: Rule, settings: NodeSettings) -> Lane:
        return cls(rule.priority, settings.gate(rule))


@dataclass
class Shares:
    """Weighted fair queueing. A priority saves up nothing while it has nothing to send."""

    _served: dict[Priority, float] = field(default_factory=lambda: dict.fromkeys(WEIGHTS, 0.0))

    def order(self, waiting: Collection[Priority] = WEIGHTS) -> list[Priority]:
        return sorted(waiting, key=lambda each: self._served[each] + _FIRST_PIECE_BYTES / WEIGHTS[each])

    def spend(self, priority: Priority, size_bytes: int, waiting: Collection[Priority]) -> None:
        self._served[priority] += size_bytes / WEIGHTS[priority]
        least = min(self._served[each] for each in (priority, *waiting))
        self._served = {each: max(0.0, served - least) for each, served in self._served.items()}


@dataclass
class Bucket:
    """Holds a limit. It starts empty, so that a restart brings no burst."""

    limit: int | None = None
    level: float = 0
    at: float | None = None

    def credit(self, now: float) -> float:
        """The bytes that may pass at once. Below zero it is a debt."""
        rate, elapsed = (self.limit or 0) * USED_SHARE, 0 if self.at is None else now - self.at
        self.level, self.at = min(rate * BURST_SECONDS, self.level + rate * elapsed), now
        return self.level

    def take(self, size_bytes: int, now: float) -> float:
        """Gives the seconds until they may pass."""
        if not self.limit:
            return 0
        self.level = self.credit(now) - size_bytes
        return max(0, -self.level) / (self.limit * USED_SHARE)


@dataclass
class FragmentSize:
    """Aims at pieces that queue only briefly, so that an urgent one is soon through and a drop loses little."""

    queueing_seconds: float
    limit_bytes: int = _FIRST_PIECE_BYTES
    growth: float = 2
    _round_trip: float = float("inf")

    def answered(self, size_bytes: int, seconds: float) -> None:
        self._round_trip = min(self._round_trip, seconds)
        factor = (self._round_trip + self.queueing_seconds) / max(seconds, 0.001)
        aimed = size_bytes * min(self.growth, max(0.5, factor))
        # A short piece that was quick says nothing against a long one.
        aimed = max(aimed, self.limit_bytes * (1 if factor >= 1 else factor))
        self.limit_bytes = round(min(MAX_FRAGMENT_BYTES, max(_MIN_PIECE_BYTES, aimed)))

    def start_over(self, failed: bool = False) -> None:
        """The link may have become another."""
        self.limit_bytes = max(_MIN_PIECE_BYTES, min(_FIRST_PIECE_BYTES, self.limit_bytes // (2 if failed else 1)))
        self._round_trip = float("inf")

    def under(self, limit: int | None, seconds: float) -> int:
        """No more than that long at the limit."""
        return min(self.limit_bytes, max(_MIN_PIECE_BYTES, round(limit * seconds)) if limit else MAX_FRAGMENT_BYTES)


def batch_target_bytes(piece_bytes: int) -> int:
    """Before compression, which gains from size."""
    return min(max(8 * piece_bytes, _PARCEL_BYTES[0]), _PARCEL_BYTES[1])
