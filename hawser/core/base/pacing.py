"""Pacing: how long to wait after a failure, how often to log it, and how large a chunk to request."""

from dataclasses import dataclass
from random import Random

MIN_CHUNK_BYTES = 8 << 10
MAX_CHUNK_BYTES = 1 << 20
SHUTDOWN_GRACE_SECONDS = 20
"""How long a shore process may go on with work in progress after it is told to stop."""
_TARGET_SECONDS = 3.0


def backoff_seconds(failures: int, limit_seconds: float, random: Random) -> float:
    """Returns the delay before a retry. It is exponential, with jitter so that a fleet does not retry all at once."""
    return min(limit_seconds, 0.25 * 2.0 ** min(failures, 40)) * random.uniform(0.5, 1.0)


def worth_logging(failures: int) -> bool:
    """Returns whether this is the 1st, 2nd, 4th, 8th (and so on) failure, so that a long outage logs rarely."""
    return failures & (failures - 1) == 0


@dataclass
class ChunkSize:
    """An adaptive limit on the size of a snapshot's chunks.

    It aims at chunks that are answered within seconds, so that a link that keeps dropping still makes progress.
    """

    limit_bytes: int = 64 << 10

    def answered(self, size_bytes: int, seconds: float) -> None:
        """Lowers the limit after a slow answer, and raises it after a fast one."""
        if seconds > 2 * _TARGET_SECONDS:
            self.limit_bytes = max(MIN_CHUNK_BYTES, min(self.limit_bytes, size_bytes // 2))
        elif seconds < _TARGET_SECONDS:
            self.limit_bytes = min(MAX_CHUNK_BYTES, max(self.limit_bytes, size_bytes * 2))
