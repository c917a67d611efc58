"""How long to wait after a failure, and how much to send at once."""

from dataclasses import dataclass
from random import Random

MIN_CHUNK_BYTES = 8 << 10
MAX_CHUNK_BYTES = 1 << 20
FINISHING_SECONDS = 20
"""For what a role has begun when it is told to stop."""
_AIMED_SECONDS = 3.0


def backoff_seconds(failures: int, limit_seconds: float, random: Random) -> float:
    """Exponential, with jitter so that a fleet does not come back all at once."""
    return min(limit_seconds, 0.25 * 2.0 ** min(failures, 40)) * random.uniform(0.5, 1.0)


def worth_logging(failures: int) -> bool:
    """A long outage logs at the 1st, 2nd, 4th, 8th failure, and so on."""
    return failures & (failures - 1) == 0


@dataclass
class ChunkSize:
    """Aims at chunks that are answered within seconds, so that a link that keeps dropping still makes progress."""

    limit_bytes: int = 64 << 10

    def answered(self, size_bytes: int, seconds: float) -> None:
        if seconds > 2 * _AIMED_SECONDS:
            self.limit_bytes = max(MIN_CHUNK_BYTES, min(self.limit_bytes, size_bytes // 2))
        elif seconds < _AIMED_SECONDS:
            self.limit_bytes = min(MAX_CHUNK_BYTES, max(self.limit_bytes, size_bytes * 2))
