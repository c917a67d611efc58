"""The long poll, and how much it asks for."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from typing import Any, NamedTuple

from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import DownloadFragment, PollRequest, PollResponse
from hawser.core.link.scheduler import FragmentSize, Shares
from ship_agent.link import poll_response
from ship_agent.link.clock import Clock
from ship_agent.link.http import Link, LinkError, StalePollError
from ship_agent.storage.records import Reported
from ship_agent.storage.state import ShipState

_QUEUEING_SECONDS = 1.8
_FIGURES_SECONDS = 15


class _Poll(NamedTuple):
    known: PollRequest
    started: float
    head: asyncio.Future[PollResponse]
    """It comes before the bytes of the slices."""
    call: asyncio.Task[tuple[PollResponse, bytes]]


class Poller:
    def __init__(self, state: ShipState, link: Link, clock: Clock) -> None:
        self._state, self._link, self._clock = state, link, clock
        self._size, self._shares, self._figures_at = FragmentSize(_QUEUEING_SECONDS, growth=3), Shares(), -float("inf")
        self._polls: list[_Poll] = []
        self.commands_ready = False

    async def listen(self, wait: bool) -> tuple[PollRequest, PollResponse]:
        """Stores the answer. During a backlog, the next poll leaves while this one's commands are still crossing."""
        meter, was_ready = self._link.meter, self.commands_ready
        known, started, head, call = await self._next_poll(wait)
        if head.done():
            self._hear(known, head.result(), started)
        try:
            answer, body = await call
        except LinkError:
            self._size.start_over(failed=True)
            self.commands_ready = False
            raise
        del self._polls[0]
        seconds = self._clock.monotonic() - started
        for rule, size_bytes in poll_response.store(self._state, known, answer, body, self._clock.now()).items():
            meter.count(rule, down=size_bytes)
        if answer.node_config:
            meter.obey(answer.node_config.settings)
        # A poll that had to wait for commands says nothing of the link.
        if was_ready and answer.fragments:
            # The size may have grown since this poll left, and a very quick answer speaks for that size too.
            grown = self._size.limit_bytes / known.limit_bytes if seconds < _QUEUEING_SECONDS / 2 else 1
            self._size.answered(round(len(body) * max(1, grown)), seconds)
        elif seconds > _FIGURES_SECONDS:
            self._size.start_over()
        self.commands_ready = bool(answer.more)
        return known, answer

    async def hang_up(self) -> None:
        """After any failure, since a poll that left early counts on the answer before it."""
        calls, self._polls = [poll.call for poll in self._polls], []
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    async def _next_poll(self, wait: bool) -> _Poll:
        """Gives the oldest poll, once its answer has begun or it has failed.

        Reports travel on another connection, so they can overtake a poll, which the shore then refuses. That is no
        failure if the reports were this state's own, and the poll is made anew.
        """
        while True:
            if not self._polls:
                await self._link.meter.before_asking()
                self._ask(wait)
            poll = self._polls[0]
            either: list[asyncio.Future[Any]] = [poll.head, poll.call]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            is_stale = poll.call.done() and isinstance(poll.call.exception(), StalePollError)
            if not is_stale or poll.known.reports == self._state.get(Reported).acknowledged:
                return poll
            await self.hang_up()

    def _hear(self, known: PollRequest, head: PollResponse, started: float) -> None:
        if head.backlogs:
            self._figures_at = started
        if not head.fragments:
            return
        self._shares.spend(head.fragments[0].priority, sum(each.size_bytes for each in head.fragments), head.more)
        # Other news would come twice. And the shore paces each answer alone, so two would pass a limit.
        other = head.rules or head.node_config or head.chunk_requests or head.rotate or head.loading is not None
        limited = self._state.get(NodeConfig).settings.down_limit
        if head.more and head.barrier == known.barrier and not (other or limited):
            self._ask(wait=False, coming=head.fragments)

    def _ask(self, wait: bool, coming: Sequence[DownloadFragment] = ()) -> None:
        known, started = poll_response.poll_request(self._state, wait), self._clock.monotonic()
        known.limit_bytes, known.credit_bytes = self._size.limit_bytes, self._link.meter.credit_bytes
        known.order, known.figures = self._shares.order(), started - self._figures_at >= _FIGURES_SECONDS
        known.coming = {each.batch: each.offset + each.size_bytes for each in coming}
        head: asyncio.Future[PollResponse] = asyncio.Future()
        self._polls.append(_Poll(known, started, head, asyncio.create_task(self._link.listen(known, head.set_result))))
