"""Sends the outbox by priority, several pieces at a time so that a long round trip does not idle the link."""

import asyncio
from collections.abc import Callable, Collection
from typing import NamedTuple
from urllib.parse import urlencode

from hawser.core.capture.cursor import Cursor
from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import Acknowledgement, UploadFragment
from hawser.core.link.scheduler import WEIGHTS, Bucket, FragmentSize, Lane, Shares, batch_target_bytes
from hawser.core.link.throttle import MAX_DELAY_SECONDS
from hawser.core.messages import wire
from hawser.core.rules.rules import Priority
from ship_agent.link.clock import Clock
from ship_agent.link.http import Link, LinkError
from ship_agent.link.poll_response import refuse_if_overtaken
from ship_agent.storage import encoded_batches, plans, queries
from ship_agent.storage.records import EncodedBatch, EncodedBatches, Readings
from ship_agent.storage.state import ShipState

_IN_FLIGHT = 4
_QUEUEING_SECONDS = 1.2
_PIECE_SECONDS = 0.5
"""At most, at the node's limit."""
_STALE_SECONDS = 10
_LOOK_ANYWAY_SECONDS = 5
_SMALL_BYTES = 8 << 10
_SMALL_PER_SECOND = 3
"""A trickle of changes shares its calls, each of which costs far more than a change."""


class _Flight(NamedTuple):
    parcel: EncodedBatch
    priority: Priority
    offset: int
    body: bytes


class _Moment:
    """What may go at this moment."""

    def __init__(self, state: ShipState, clock: Clock) -> None:
        self.governance, self._plans, self._now = state.get(NodeConfig), plans.current(state), clock.now()
        self._giving_way = state.get(Readings).giving_way
        # Until the shore has its count on record, nothing that an expiry may take must leave.
        self.counting = {it.rule for it in self.governance.expiries if it.through is None and not it.dry_run}

    def lane(self, rules: Collection[str]) -> Lane:
        lanes = (Lane.of(self._plans[rule].rule, self.governance.settings) for rule in rules)
        return max(lanes, key=lambda lane: WEIGHTS[lane.priority])

    def may_go(self, rules: Collection[str], light: bool = False) -> bool:
        is_open = all(rule not in self._giving_way and self.lane([rule]).gate.is_open(self._now) for rule in rules)
        return (light or is_open) and not self.governance.paused


class Sender:
    def __init__(
        self, state: ShipState, link: Link, clock: Clock, compression: wire.Compression, on_contact: Callable[[], None]
    ) -> None:
        self._state, self._link, self._clock, self._on_contact = state, link, clock, on_contact
        self._compression: wire.Compression = compression
        self._size, self._shares, self._answered_at = FragmentSize(_QUEUEING_SECONDS), Shares(), 0.0
        self._small = Bucket(_SMALL_PER_SECOND, _SMALL_PER_SECOND)
        self._rest_seconds = self._small_at = self._rests_until = 0.0
        self._asked_again: tuple[int, int] | None = None
        """The seq and checksum of the last batch that this run has asked the shore about once more."""
        self.wake = asyncio.Event()
        self.briefed = False
        """It has had the shore's news since the link was last down, so it knows of any pause, limit or expiry."""

    async def run(self) -> None:
        """Until a piece fails. What was in flight is then forgotten: the next run starts from what is stored."""
        refuse_if_overtaken(self._state)
        self._asked_again = None
        offsets: dict[int, int] = {}
        marks: dict[str, int] = {}
        in_flight: dict[asyncio.Task[Acknowledgement], _Flight] = {}
        try:
            while True:
                for task in [task for task in in_flight if task.done()]:
                    self._acknowledge(in_flight.pop(task), task.result())
                    marks |= task.result().received
                looked_at = self._clock.monotonic()
                if self.briefed and (flight := self._choose(offsets, in_flight.values(), marks)):
                    task = asyncio.create_task(self._send(flight))
                    task.add_done_callback(lambda _: self.wake.set())
                    in_flight[task] = flight
                    await asyncio.sleep(0)
                else:
                    now = self._clock.monotonic()
                    ends = [end - now for end in map(self._rest_end, WEIGHTS) if end > looked_at]
                    await self._clock.sleep(min([_LOOK_ANYWAY_SECONDS, *ends]), self.wake)
        except LinkError:
            self._size.start_over(failed=True)
            raise
        finally:
            for task in in_flight:
                task.cancel()
            await asyncio.gather(*in_flight, return_exceptions=True)

    def _choose(self, offsets: dict[int, int], flights: Collection[_Flight], marks: dict[str, int]) -> _Flight | None:
        state = self._state
        stored = state.get(EncodedBatches).batches
        if self._clock.monotonic() < self._rests_until and len(stored) == len(flights) and _are_whole(flights):
            return None
        moment = _Moment(state, self._clock)
        # The last byte of one that the shore may have whole is sent again, to hear that.
        known = {each.number: offsets.get(each.number, min(each.have, each.size_bytes - 1)) for each in stored}
        offsets.clear()
        offsets |= known
        movable = [each for each in stored if moment.may_go(each.ends, each.light)]
        is_answered = not flights and all(offsets[each.number] >= each.size_bytes for each in movable)
        if is_answered and movable and movable[0] is stored[0]:
            self._ask_again(stored[0], offsets, marks)
        unsent = [each for each in movable if offsets[each.number] < each.size_bytes]
        heads = [
            (rule, light)
            for rule, light in queries.next_parts_to_encode(state, state.get(Cursor).boundary)
            if moment.may_go([rule], light) and rule not in moment.counting
            if self._rest_end(moment.lane([rule]).priority) <= self._clock.monotonic()
            # A rule changes its lane only when it has no parcel on the way.
            if all(
                each in movable and moment.lane(each.ends) == moment.lane([rule])
                for each in stored
                if rule in each.ends
            )
        ]
        waiting = {moment.lane(rules).priority for rules in (*(it.ends for it in unsent), *([it] for it, _ in heads))}
        if not (order := self._shares.order(waiting)) or not _has_room(flights, order[0]):
            return None
        if self._clock.monotonic() - self._answered_at > _STALE_SECONDS and not flights:
            self._size.start_over()
        limit_bytes = self._size.under(moment.governance.settings.up_limit, _PIECE_SECONDS)
        parcel = next((each for each in unsent if moment.lane(each.ends).priority == order[0]), None)
        parcel = parcel or self._seal(moment, heads, order[0], stored, limit_bytes)
        offset = offsets.get(parcel.number, 0)
        size_bytes = min(limit_bytes, parcel.size_bytes - offset)
        offsets[parcel.number] = offset + size_bytes
        self._shares.spend(order[0], size_bytes, waiting)
        return _Flight(parcel, order[0], offset, state.read_fragment(parcel.number, offset, size_bytes))

    def _seal(
        self,
        moment: _Moment,
        heads: list[tuple[str, bool]],
        priority: Priority,
        stored: list[EncodedBatch],
        piece_bytes: int,
    ) -> EncodedBatch:
        """For the lane of that priority that has the oldest change. Answers do not wait for another rule's backlog."""
        own = {rule: light for rule, light in heads if moment.lane([rule]).priority == priority}
        answering = [rule for rule in own if own[rule] and stored and not stored[-1].light and not all(own.values())]
        first = next(iter(answering or own))
        lane, light = moment.lane([first]), bool(answering) or not moment.may_go([first])
        rules = [first] if light else [it for it, _ in heads if moment.lane([it]) == lane and moment.may_go([it])]
        earlier = [each for each in stored if moment.lane(each.ends) == lane and moment.may_go(each.ends)]
        follows = earlier[-1] if earlier and not light else None
        parcel = encoded_batches.build(
            self._state, rules, light, batch_target_bytes(piece_bytes), follows, self._compression
        )
        left = queries.next_parts_to_encode(self._state, self._state.get(Cursor).boundary)
        if parcel.size_bytes < _SMALL_BYTES and not any(rule in rules for rule, _ in left):
            self._small_at = self._clock.monotonic()
            self._rests_until = self._small_at + self._small.take(1, self._small_at)
        return parcel

    def _rest_end(self, priority: Priority) -> float:
        """Of the rest after a small parcel. A backlog has none."""
        return max(self._rests_until, self._small_at + self._rest_seconds * (priority != "high"))

    def _ask_again(self, oldest: EncodedBatch, offsets: dict[int, int], marks: dict[str, int]) -> None:
        """Has the last byte of a batch sent again, when every call is answered and none has acknowledged the batch.

        Those answers prove no loss. The batch may have waited on the shore for an earlier one, and the call that
        released it may be one whose answer never came. Only a call that leaves now, when the shore has acknowledged
        every earlier batch, must acknowledge this one.
        """
        if self._asked_again == (oldest.seq, oldest.crc):
            self._recover(oldest, marks)
        self._asked_again = oldest.seq, oldest.crc
        offsets[oldest.number] = oldest.size_bytes - 1

    def _recover(self, oldest: EncodedBatch, marks: dict[str, int]) -> None:
        """Gives up on a batch that the shore has not taken, although it has acknowledged all that the batch needs."""
        if oldest.have >= oldest.size_bytes:
            encoded_batches.rewind(self._state, marks)
        raise LinkError("The shore lacks changes that it had acknowledged. Sending them again")

    def _acknowledge(self, flight: _Flight, answer: Acknowledgement) -> None:
        refuse_if_overtaken(self._state, answer.received)
        self._rest_seconds = min(answer.delay_ms / 1000, MAX_DELAY_SECONDS)
        with self._state.transaction():
            encoded_batches.mark_received(self._state, answer.received)
            encoded_batches.mark_have(
                self._state, flight.parcel.number, flight.parcel.size_bytes if answer.have is None else answer.have
            )
        for rule, share in flight.parcel.shares.items():
            self._link.meter.count(rule, up=round(len(flight.body) * share))

    async def _send(self, flight: _Flight) -> Acknowledgement:
        parcel, started, path = flight.parcel, self._clock.monotonic(), "batches"
        if len(flight.body) < parcel.size_bytes:
            piece = UploadFragment(**parcel.model_dump(), offset=flight.offset, total=parcel.size_bytes)
            path += f"?{urlencode(piece.model_dump())}"
        answer = await self._link.call(path, flight.body, Acknowledgement)
        self._answered_at = self._clock.monotonic()
        self._size.answered(len(flight.body), self._answered_at - started)
        self._on_contact()
        return answer


def _has_room(flights: Collection[_Flight], priority: Priority) -> bool:
    """A more urgent piece does not wait for the others to land."""
    rivals = sum(WEIGHTS[each.priority] >= WEIGHTS[priority] for each in flights)
    return len(flights) < _IN_FLIGHT or (not rivals and len(flights) < _IN_FLIGHT + 2)


def _are_whole(flights: Collection[_Flight]) -> bool:
    return all(len(each.body) == each.parcel.size_bytes for each in flights)
