"""Decides which priority may use the link next, how fast, and in what size of fragment. Callers pass in the time."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from hawser.core.base.windows import TransferGate
from hawser.core.link.node_config import NodeSettings
from hawser.core.rules.rules import Priority, Rule

WEIGHTS: dict[Priority, int] = {"high": 16, "normal": 4, "low": 1}
"""The priorities' shares of the link when all of them have a backlog."""
BURST_SECONDS = 1.5
USED_SHARE = 0.98
"""The share of a limit that is used steadily. The remainder leaves room for a burst in any five minutes."""
MAX_FRAGMENT_BYTES = 1 << 20
_MIN_FRAGMENT_BYTES = 1 << 10
_FIRST_FRAGMENT_BYTES = 8 << 10
_MIN_BATCH_TARGET_BYTES = 64 << 10
_MAX_BATCH_TARGET_BYTES = 1 << 20


class Lane(NamedTuple):
    """A priority with its transfer windows. The changes of all rules in one lane travel together, in commit order."""

    priority: Priority
    gate: TransferGate

    @classmethod
    def of(cls, rule: Rule, settings: NodeSettings) -> Lane:
        return cls(rule.priority, settings.gate(rule))


@dataclass
class PriorityShares:
    """Weighted fair queueing among the priorities. A priority saves up no credit while it has nothing to send."""

    _served: dict[Priority, float] = field(default_factory=lambda: dict.fromkeys(WEIGHTS, 0.0))
    """Each priority's virtual time: the bytes that it has sent, divided by its weight."""

    def order(self, waiting: Collection[Priority] = WEIGHTS) -> list[Priority]:
        """Sorts the priorities that have something to send. The first may send next."""
        return sorted(waiting, key=lambda priority: self._served[priority] + _FIRST_FRAGMENT_BYTES / WEIGHTS[priority])

    def spend(self, priority: Priority, size_bytes: int, waiting: Collection[Priority]) -> None:
        """Records that `priority` has sent these bytes while those in `waiting` had something to send."""
        self._served[priority] += size_bytes / WEIGHTS[priority]
        least = min(self._served[other] for other in (priority, *waiting))
        self._served = {other: max(0.0, served - least) for other, served in self._served.items()}


@dataclass
class TokenBucket:
    """A token bucket that enforces a rate limit. By default it starts empty, so that a restart brings no burst."""

    limit: int | None = None
    """The rate a second, or None for no limit."""
    level: float = 0
    at: float | None = None
    """The time at which `level` was computed."""

    def credit(self, now: float) -> float:
        """Refills the bucket, and returns the bytes that may pass at once. A negative number is a debt."""
        rate = (self.limit or 0) * USED_SHARE
        elapsed = 0 if self.at is None else now - self.at
        self.level = min(rate * BURST_SECONDS, self.level + rate * elapsed)
        self.at = now
        return self.level

    def reserve(self, size_bytes: int, now: float) -> float:
        """Charges the bytes to the bucket, and returns how many seconds the caller must wait before it sends them."""
        if not self.limit:
            return 0
        self.level = self.credit(now) - size_bytes
        return max(0, -self.level) / (self.limit * USED_SHARE)


@dataclass
class FragmentSize:
    """Adapts the size of fragments to the link.

    Fragments should queue only briefly, so that an urgent one gets through soon and a dropped connection loses little.
    """

    queueing_seconds: float
    """How much longer than the quickest round trip a call should take."""
    limit_bytes: int = _FIRST_FRAGMENT_BYTES
    """The current size."""
    growth: float = 2
    """The largest factor by which one response may raise the size."""
    _round_trip: float = float("inf")

    def record_call(self, size_bytes: int, seconds: float) -> None:
        """Adjusts the size after a call that carried `size_bytes` and took `seconds`."""
        self._round_trip = min(self._round_trip, seconds)
        factor = (self._round_trip + self.queueing_seconds) / max(seconds, 0.001)
        target = size_bytes * min(self.growth, max(0.5, factor))
        # A small fragment that was quick is no reason to lower the size.
        target = max(target, self.limit_bytes * min(1, factor))
        self.limit_bytes = round(min(MAX_FRAGMENT_BYTES, max(_MIN_FRAGMENT_BYTES, target)))

    def start_over(self, failed: bool = False) -> None:
        """Goes back to a small size and forgets the round trip, since the ship may now be on another link."""
        size_bytes = self.limit_bytes // 2 if failed else self.limit_bytes
        self.limit_bytes = max(_MIN_FRAGMENT_BYTES, min(_FIRST_FRAGMENT_BYTES, size_bytes))
        self._round_trip = float("inf")

    def capped_bytes(self, limit: int | None, seconds: float) -> int:
        """Returns the current size, lowered so that a fragment takes at most `seconds` at the rate `limit`."""
        return min(self.limit_bytes, max(_MIN_FRAGMENT_BYTES, round(limit * seconds)) if limit else MAX_FRAGMENT_BYTES)


def batch_target_bytes(fragment_bytes: int) -> int:
    """Returns the size to aim at for a batch before compression: several fragments, as more data compresses better."""
    return min(max(8 * fragment_bytes, _MIN_BATCH_TARGET_BYTES), _MAX_BATCH_TARGET_BYTES)
