"""Runs the long poll, which brings everything that the shore sends, and decides how much each poll asks for."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from hawser.clock import Clock
from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import DownloadFragment, PollRequest, PollResponse
from hawser.core.link.scheduler import FragmentSize, PriorityShares
from ship_agent.link import poll_response
from ship_agent.link.http import Link, LinkError, StalePollError
from ship_agent.storage.records import HeartbeatNumbering
from ship_agent.storage.state import ShipState

_QUEUEING_SECONDS = 1.8
"""How long a response's fragments should take to cross the link, beyond a round trip."""
_FIGURES_SECONDS = 15
"""The least time between two requests for the figures of the shore's backlog."""


class _OpenPoll(NamedTuple):
    """A poll that has been sent, and whose response is not yet stored."""

    request: PollRequest
    started_at: float
    head: asyncio.Future[PollResponse]
    """The response's line of JSON, which arrives before the bytes of its fragments."""
    call: asyncio.Task[tuple[PollResponse, bytes]]


class Poller:
    """Sends polls and stores their responses.

    During a backlog, the next poll leaves while the fragments of the one before are still arriving, so that the link
    does not idle for a round trip.
    """

    def __init__(self, state: ShipState, link: Link, clock: Clock) -> None:
        self._state, self._link, self._clock = state, link, clock
        self._fragment_size = FragmentSize(_QUEUEING_SECONDS, growth=3)
        self._shares = PriorityShares()
        self._figures_at = -math.inf
        self._polls: list[_OpenPoll] = []
        self.commands_ready = False
        """Whether the last response said that the shore has more commands ready."""

    async def poll(self, wait: bool) -> tuple[PollRequest, PollResponse]:
        """Completes one poll and stores its response. With `wait`, the shore answers only when it has something new."""
        meter, was_ready = self._link.meter, self.commands_ready
        poll = await self._oldest_poll(wait)
        if poll.head.done():
            self._on_head(poll, poll.head.result())
        try:
            response, body = await poll.call
        except LinkError:
            self._fragment_size.start_over(failed=True)
            self.commands_ready = False
            raise
        del self._polls[0]
        seconds = self._clock.monotonic() - poll.started_at
        bytes_by_rule = poll_response.store(self._state, poll.request, response, body, self._clock.now())
        for rule, size_bytes in bytes_by_rule.items():
            meter.count(rule, down=size_bytes)
        if response.node_config:
            meter.set_limits(response.node_config.settings)
        # A poll that had to wait for commands says nothing about the link's speed.
        if was_ready and response.fragments:
            self._adjust_fragment_size(poll.request, len(body), seconds)
        elif seconds > _FIGURES_SECONDS:
            self._fragment_size.start_over()
        self.commands_ready = bool(response.more)
        return poll.request, response

    async def cancel_open_polls(self) -> None:
        """Cancels the open polls. Call it after any failure, since a poll that left early relies on the one before."""
        calls = [poll.call for poll in self._polls]
        self._polls = []
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)

    async def _oldest_poll(self, wait: bool) -> _OpenPoll:
        """Returns the oldest open poll, or a new one, once its response has begun or it has failed.

        Heartbeats travel on another connection, so they can overtake a poll, which the shore then refuses. That is no
        failure if the heartbeats were this state's own, and the poll is sent again.
        """
        while True:
            if not self._polls:
                await self._link.meter.wait_for_download_credit()
                self._start_poll(wait)
            poll = self._polls[0]
            either: list[asyncio.Future[Any]] = [poll.head, poll.call]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            is_stale = poll.call.done() and isinstance(poll.call.exception(), StalePollError)
            if not is_stale or poll.request.acknowledged_heartbeats == self._state.get(HeartbeatNumbering).acknowledged:
                return poll
            await self.cancel_open_polls()

    def _on_head(self, poll: _OpenPoll, head: PollResponse) -> None:
        """Handles a response's line of JSON, and starts the next poll early if the shore has more commands."""
        if head.backlogs:
            self._figures_at = poll.started_at
        if not head.fragments:
            return
        size_bytes = sum(fragment.size_bytes for fragment in head.fragments)
        self._shares.spend(head.fragments[0].priority, size_bytes, head.more)
        # The next poll would fetch any of these again, since they are not stored yet.
        would_repeat = (
            head.rules
            or head.node_config
            or head.chunk_requests
            or head.rotate
            or head.loading is not None
            or head.barrier != poll.request.barrier
        )
        # The shore paces each response alone, so two at once would exceed a limit.
        is_limited = self._state.get(NodeConfig).settings.down_limit
        if head.more and not would_repeat and not is_limited:
            self._start_poll(wait=False, coming=head.fragments)

    def _adjust_fragment_size(self, request: PollRequest, size_bytes: int, seconds: float) -> None:
        # The size may have grown since this poll left. A very quick response counts as one of that larger size.
        growth = self._fragment_size.limit_bytes / request.limit_bytes if seconds < _QUEUEING_SECONDS / 2 else 1
        self._fragment_size.record_call(round(size_bytes * max(1, growth)), seconds)

    def _start_poll(self, wait: bool, coming: Sequence[DownloadFragment] = ()) -> None:
        """Sends a poll in a task of its own. `coming` are the fragments that the poll before it is still receiving."""
        request, now = poll_response.poll_request(self._state, wait), self._clock.monotonic()
        request.limit_bytes = self._fragment_size.limit_bytes
        request.credit_bytes = self._link.meter.credit_bytes
        request.order = self._shares.order()
        request.wants_backlogs = now - self._figures_at >= _FIGURES_SECONDS
        request.in_transit = {fragment.batch: fragment.offset + fragment.size_bytes for fragment in coming}
        head: asyncio.Future[PollResponse] = asyncio.Future()
        call = asyncio.create_task(self._link.listen(request, head.set_result))
        self._polls.append(_OpenPoll(request, now, head, call))
