"""One step of applying a stream: read a batch from the inbox, apply it, record the outcome, and back off if blocked.

The target's MySQL commits first, and the inbox afterwards. After a crash between the two, the next step finds the
ledger ahead of the inbox. The applier then returns the stored outcome, and the step records that.
"""

from abc import ABC, abstractmethod

from hawser.core.apply.inbox import Settlement
from hawser.core.apply.streams import ApplyBatch, ApplyOutcome, Stream
from hawser.site.apply.applier import Applier
from hawser.site.apply.peer_state import PeerState
from hawser.site.mysql.connection import MySQLPool


class ApplyStep(ABC):
    """Moves changes from an inbox into the site's MySQL. Each end supplies the calls to its own storage."""

    def __init__(self, pool: MySQLPool, applier: Applier) -> None:
        self._pool, self._applier = pool, applier

    async def run(self, stream: Stream) -> bool:
        """Applies the stream's next batch in one target transaction. Returns whether the stream has advanced."""
        if (batch := await self._next_batch(stream)) is None:
            return False
        outcome = await self._apply(batch)
        if outcome.offset != batch.last_offset:
            # The applier has stopped early, or the outcome is that of an earlier try, which took other changes.
            batch = await self._read_through(batch, outcome.offset)
        settlement = Settlement(batch, outcome)
        if await self._settle(settlement):
            for blocked_stream, reason in settlement.blocked.items():
                await self._back_off(blocked_stream, reason)
        return outcome.offset > batch.after_offset

    async def _apply(self, batch: ApplyBatch) -> ApplyOutcome:
        peer_state = await self._peer_state(batch)
        async with self._pool.connection() as mysql:
            return await self._applier.apply(mysql, batch, peer_state)

    @abstractmethod
    async def _next_batch(self, stream: Stream) -> ApplyBatch | None:
        """Returns the stream's next changes, or None if it has none."""

    @abstractmethod
    async def _peer_state(self, batch: ApplyBatch) -> PeerState:
        """Returns what this site has stored about the batch's origin."""

    @abstractmethod
    async def _read_through(self, batch: ApplyBatch, offset: int) -> ApplyBatch:
        """Reads the batch again, so that it ends at that offset."""

    @abstractmethod
    async def _settle(self, settlement: Settlement) -> bool:
        """Commits the settlement with the stream's new offset. Returns False if another worker has done so."""

    @abstractmethod
    async def _back_off(self, stream: Stream, reason: str) -> None:
        """Delays the next try of a stream that has failed for that reason."""
