"""Sends the outbox, several batches at a time so that a long round trip does not idle the link."""

import asyncio
from collections.abc import Callable

from hawser.core import wire
from hawser.core.pacing import BatchSize
from hawser.core.protocol import Acknowledgement
from ship_agent import outbox
from ship_agent.clock import Clock
from ship_agent.facts import Progress
from ship_agent.link import Link, LinkError
from ship_agent.news import refuse_if_overtaken
from ship_agent.state import State

_IN_FLIGHT = 4
_IN_FLIGHT_BYTES = 4 << 20


class Sender:
    def __init__(
        self, state: State, link: Link, clock: Clock, compression: wire.Compression, on_contact: Callable[[], None]
    ) -> None:
        self._state, self._link, self._clock, self._on_contact = state, link, clock, on_contact
        self._compression: wire.Compression = compression
        self._size = BatchSize()
        self.wake = asyncio.Event()

    async def run(self) -> None:
        """Until a batch fails. What was in flight is then forgotten: the next run starts from the stored mark."""
        refuse_if_overtaken(self._state)
        sent = self._state.get(Progress).received
        acknowledged = 0
        in_flight: dict[asyncio.Task[int], int] = {}
        try:
            while True:
                for task in [task for task in in_flight if task.done()]:
                    del in_flight[task]
                    acknowledged = max(acknowledged, task.result())
                    refuse_if_overtaken(self._state, acknowledged)
                    self._state.put(self._state.get(Progress).model_copy(update={"received": acknowledged}))
                    if not in_flight and acknowledged < sent:
                        raise LinkError(f"The shore has changes only up to {acknowledged}. Sending from there again")
                room = len(in_flight) < _IN_FLIGHT and sum(in_flight.values()) < _IN_FLIGHT_BYTES
                if room and (batch := outbox.next_batch(self._state, sent, self._size.limit_bytes)):
                    sent = batch.changes[-1].seq
                    task = asyncio.create_task(self._send(wire.encode(batch, self._compression), batch.size_bytes))
                    task.add_done_callback(lambda _: self.wake.set())
                    in_flight[task] = batch.size_bytes
                    del batch
                    await asyncio.sleep(0)
                else:
                    await self.wake.wait()
                    self.wake.clear()
        except LinkError:
            self._size.failed()
            raise
        finally:
            for task in in_flight:
                task.cancel()
            await asyncio.gather(*in_flight, return_exceptions=True)

    async def _send(self, body: bytes, size_bytes: int) -> int:
        started = self._clock.monotonic()
        acknowledgement = await self._link.call("batches", body, Acknowledgement)
        self._size.answered(size_bytes, self._clock.monotonic() - started)
        self._on_contact()
        return acknowledgement.received
