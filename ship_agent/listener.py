"""The long poll, and how much it asks for."""

from __future__ import annotations

from hawser.core.protocol import Known, News
from hawser.core.scheduler import PieceSize, Shares
from ship_agent import news
from ship_agent.clock import Clock
from ship_agent.link import Link, LinkError
from ship_agent.state import State

_QUEUEING_SECONDS = 1.8
_FIGURES_SECONDS = 15


class Listener:
    def __init__(self, state: State, link: Link, clock: Clock) -> None:
        self._state, self._link, self._clock = state, link, clock
        self._size, self._shares, self._figures_at = PieceSize(_QUEUEING_SECONDS), Shares(), -float("inf")
        self.commands_ready = False

    async def listen(self, wait: bool) -> tuple[Known, News]:
        """Stores the answer."""
        meter, known = self._link.meter, news.known(self._state, wait)
        await meter.before_asking()
        started, was_ready = self._clock.monotonic(), self.commands_ready
        known.limit_bytes, known.credit_bytes, known.order = (
            self._size.limit_bytes,
            meter.credit_bytes,
            self._shares.order(),
        )
        known.figures = started - self._figures_at >= _FIGURES_SECONDS
        try:
            answer, body = await self._link.listen(known)
        except LinkError:
            self._size.start_over(failed=True)
            self.commands_ready = False
            raise
        seconds = self._clock.monotonic() - started
        for rule, size_bytes in news.store(self._state, answer, body, self._clock.now()).items():
            meter.count(rule, down=size_bytes)
        if answer.governance:
            meter.obey(answer.governance.settings)
        if answer.backlogs:
            self._figures_at = started
        if answer.slices:
            self._shares.spend(answer.slices[0].priority, len(body), answer.more)
        # A poll that had to wait for commands says nothing of the link.
        if was_ready and answer.slices:
            self._size.answered(len(body), seconds)
        elif seconds > _FIGURES_SECONDS:
            self._size.start_over()
        self.commands_ready = bool(answer.more)
        return known, answer
