"""Uploads the outbox to the shore, by priority.

Rules with the same priority and transfer windows form a lane, and travel together in commit order. The sender encodes
a lane's changes as a batch, and sends the batch in fragments. Several calls are in flight at once, so that a long round
trip does not leave the link idle. A *light* batch has only a few control messages with no rows, and may go outside its
transfer windows.
"""

import asyncio
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple
from urllib.parse import urlencode

from hawser.clock import Clock
from hawser.core.link.node_config import NodeConfig
from hawser.core.link.protocol import Acknowledgement, UploadFragment
from hawser.core.link.scheduler import WEIGHTS, FragmentSize, Lane, PriorityShares, TokenBucket, batch_target_bytes
from hawser.core.link.throttle import MAX_DELAY_SECONDS
from hawser.core.messages import wire
from hawser.core.rules.rules import Priority
from ship_agent.link.http import Link, LinkError
from ship_agent.link.poll_response import raise_if_state_is_copy
from ship_agent.storage import encoded_batches, plans
from ship_agent.storage.queries import PartToEncode
from ship_agent.storage.records import EncodedBatch, EncodedBatches, GaugeReadings
from ship_agent.storage.state import ShipState

_MAX_IN_FLIGHT = 4
_EXTRA_IN_FLIGHT_IF_URGENT = 2
_QUEUEING_SECONDS = 1.2
"""How long a fragment should take to cross the link, beyond a round trip."""
_MAX_FRAGMENT_SECONDS = 0.5
"""The longest that one fragment may take at the node's upload limit."""
_IDLE_LINK_SECONDS = 10
"""After this long without an answer the link may be a different one, so the fragment size starts over."""
_RECHECK_SECONDS = 5
_SMALL_BATCH_BYTES = 8 << 10
_SMALL_BATCHES_PER_SECOND = 3
"""A call costs far more than a change, so changes that arrive slowly wait a little and share a call."""


class _Upload(NamedTuple):
    """The content of one call: a fragment of an encoded batch, or all of it."""

    batch: EncodedBatch
    priority: Priority
    offset: int
    body: bytes

    @property
    def is_whole(self) -> bool:
        return len(self.body) == self.batch.size_bytes


class _SendPolicy:
    """Says what the node config, the transfer windows and the quotas allow to be sent at one moment."""

    def __init__(self, state: ShipState, clock: Clock) -> None:
        self.config = state.get(NodeConfig)
        self._plans = plans.current(state)
        self._now = clock.now()
        self._giving_way = state.get(GaugeReadings).giving_way
        # Until the shore has an expiry's count on record, no change that the expiry may take must leave.
        self._counting_rules = {
            expiry.rule for expiry in self.config.expiries if expiry.through is None and not expiry.dry_run
        }

    def lane(self, rules: Collection[str]) -> Lane:
        """Returns the most urgent lane that any of these rules has now."""
        lanes = (Lane.of(self._plans[rule].rule, self.config.settings) for rule in rules)
        return max(lanes, key=lambda lane: WEIGHTS[lane.priority])

    def priority(self, rules: Collection[str]) -> Priority:
        return self.lane(rules).priority

    def may_send(self, rules: Collection[str], light: bool = False) -> bool:
        """Returns whether these rules' changes may leave. Only a pause of the whole node stops light ones."""
        is_open = all(rule not in self._giving_way and self.lane([rule]).gate.is_open(self._now) for rule in rules)
        return (light or is_open) and not self.config.paused

    def may_encode(self, part: PartToEncode, stored: Sequence[EncodedBatch]) -> bool:
        """Returns whether a new batch may take this part, given the batches that are already stored."""
        if not self.may_send([part.rule], part.light) or part.rule in self._counting_rules:
            return False
        # A rule changes its lane only when it has no batch on the way.
        return all(
            self.may_send(batch.last_seqs, batch.light) and self.lane(batch.last_seqs) == self.lane([part.rule])
            for batch in stored
            if part.rule in batch.last_seqs
        )


class Sender:
    """Decides what to upload next, sends it, and records the shore's acknowledgements."""

    def __init__(
        self, state: ShipState, link: Link, clock: Clock, compression: wire.Compression, on_contact: Callable[[], None]
    ) -> None:
        self._state, self._link, self._clock, self._on_contact = state, link, clock, on_contact
        self._compression: wire.Compression = compression
        self._fragment_size = FragmentSize(_QUEUEING_SECONDS)
        self._shares = PriorityShares()
        self._answered_at = 0.0
        self._small_batches = TokenBucket(_SMALL_BATCHES_PER_SECOND, _SMALL_BATCHES_PER_SECOND)
        self._last_small_batch_at = 0.0
        self._own_delay_end = 0.0
        """When the ship's own limit on small batches allows the next batch."""
        self._shore_delay_seconds = 0.0
        """The delay that a busy shore wants after a small batch."""
        # Each run starts the next three afresh.
        self._next_offsets: dict[int, int] = {}
        """For each stored batch, by number, the first byte that has not been sent."""
        self._shore_seqs: dict[str, int] = {}
        """For each rule, the last seq that the shore has said it has."""
        self._probed_batch: tuple[int, int] | None = None
        """The seq and checksum of the batch that `_probe` was last called for."""
        self.wake = asyncio.Event()
        self.has_current_config = False
        """Whether a poll was answered since the link was last down, so that any pause, limit or expiry is known."""

    async def run(self) -> None:
        """Sends until a call fails. What was in flight is then forgotten: the next run starts from what is stored."""
        raise_if_state_is_copy(self._state)
        self._next_offsets, self._shore_seqs, self._probed_batch = {}, {}, None
        in_flight: dict[asyncio.Task[Acknowledgement], _Upload] = {}
        try:
            while True:
                for task in [task for task in in_flight if task.done()]:
                    self._record_acknowledgement(in_flight.pop(task), task.result())
                checked_at = self._clock.monotonic()
                if self.has_current_config and (upload := self._next_upload(in_flight.values())):
                    task = asyncio.create_task(self._send(upload))
                    task.add_done_callback(lambda _: self.wake.set())
                    in_flight[task] = upload
                    await asyncio.sleep(0)
                else:
                    await self._clock.sleep(self._seconds_to_sleep(checked_at), self.wake)
        except LinkError:
            self._fragment_size.start_over(failed=True)
            raise
        finally:
            for task in in_flight:
                task.cancel()
            await asyncio.gather(*in_flight, return_exceptions=True)

    def _seconds_to_sleep(self, checked_at: float) -> float:
        """Returns the time to the next regular check, or to the end of a delay that still ran at `checked_at`."""
        now = self._clock.monotonic()
        return min([_RECHECK_SECONDS, *(end - now for end in map(self._delay_end, WEIGHTS) if end > checked_at)])

    def _delay_end(self, priority: Priority) -> float:
        """Returns when the delay after a small batch ends. The shore's delay does not apply to high priority."""
        shore_delay_seconds = 0 if priority == "high" else self._shore_delay_seconds
        return max(self._own_delay_end, self._last_small_batch_at + shore_delay_seconds)

    def _next_upload(self, in_flight: Collection[_Upload]) -> _Upload | None:
        """Returns the next fragment to send, building a new batch if need be, or None if nothing may leave now."""
        stored = self._state.get(EncodedBatches).batches
        all_in_flight = len(stored) == len(in_flight) and all(upload.is_whole for upload in in_flight)
        if all_in_flight and self._clock.monotonic() < self._own_delay_end:
            return None
        policy = _SendPolicy(self._state, self._clock)
        unsent = self._batches_with_unsent_bytes(policy, stored, in_flight)
        parts = self._parts_ready_to_encode(policy, stored)
        waiting = {policy.priority(batch.last_seqs) for batch in unsent}
        waiting.update(policy.priority([part.rule]) for part in parts)
        if not waiting:
            return None
        priority = self._shares.order(waiting)[0]
        if not _has_room(in_flight, priority):
            return None
        limit_bytes = self._fragment_limit_bytes(policy, in_flight)
        batch = next((batch for batch in unsent if policy.priority(batch.last_seqs) == priority), None)
        batch = batch or self._build_batch(policy, parts, priority, stored, limit_bytes)
        offset = self._next_offsets.get(batch.number, 0)
        size_bytes = min(limit_bytes, batch.size_bytes - offset)
        self._next_offsets[batch.number] = offset + size_bytes
        self._shares.spend(priority, size_bytes, waiting)
        return _Upload(batch, priority, offset, self._state.read_fragment(batch.number, offset, size_bytes))

    def _batches_with_unsent_bytes(
        self, policy: _SendPolicy, stored: Sequence[EncodedBatch], in_flight: Collection[_Upload]
    ) -> list[EncodedBatch]:
        """Updates `_next_offsets` for the stored batches, and returns those that have bytes which may be sent now."""
        # If the shore may have all of a batch from an earlier run, the last byte is sent again to get an answer.
        offsets = self._next_offsets = {
            batch.number: self._next_offsets.get(batch.number, min(batch.uploaded_bytes, batch.size_bytes - 1))
            for batch in stored
        }
        sendable = [batch for batch in stored if policy.may_send(batch.last_seqs, batch.light)]
        all_answered = not in_flight and all(offsets[batch.number] >= batch.size_bytes for batch in sendable)
        if all_answered and sendable and sendable[0] is stored[0]:
            self._probe(stored[0])
        return [batch for batch in sendable if offsets[batch.number] < batch.size_bytes]

    def _parts_ready_to_encode(self, policy: _SendPolicy, stored: Sequence[EncodedBatch]) -> list[PartToEncode]:
        return [
            part
            for part in encoded_batches.parts_to_encode(self._state)
            if self._delay_end(policy.priority([part.rule])) <= self._clock.monotonic()
            and policy.may_encode(part, stored)
        ]

    def _fragment_limit_bytes(self, policy: _SendPolicy, in_flight: Collection[_Upload]) -> int:
        if self._clock.monotonic() - self._answered_at > _IDLE_LINK_SECONDS and not in_flight:
            self._fragment_size.start_over()
        return self._fragment_size.capped_bytes(policy.config.settings.up_limit, _MAX_FRAGMENT_SECONDS)

    def _build_batch(
        self,
        policy: _SendPolicy,
        parts: Sequence[PartToEncode],
        priority: Priority,
        stored: Sequence[EncodedBatch],
        fragment_bytes: int,
    ) -> EncodedBatch:
        """Builds a batch for the lane of this priority that has the oldest change, or a light batch for one rule."""
        candidates = [part for part in parts if policy.priority([part.rule]) == priority]
        ahead_of_backlog = _light_part_ahead_of_backlog(candidates, stored)
        first = ahead_of_backlog or candidates[0]
        light = ahead_of_backlog is not None or not policy.may_send([first.rule])
        if light:
            rules, follows = [first.rule], None
        else:
            lane = policy.lane([first.rule])
            rules = [part.rule for part in parts if policy.lane([part.rule]) == lane and policy.may_send([part.rule])]
            earlier = [
                batch for batch in stored if policy.lane(batch.last_seqs) == lane and policy.may_send(batch.last_seqs)
            ]
            follows = earlier[-1] if earlier else None
        target_bytes = batch_target_bytes(fragment_bytes)
        batch = encoded_batches.build(self._state, rules, light, target_bytes, follows, self._compression)
        self._delay_if_small(batch, rules)
        return batch

    def _delay_if_small(self, batch: EncodedBatch, rules: Collection[str]) -> None:
        """Starts the delay that follows a small batch, unless its rules have more changes waiting."""
        remaining = encoded_batches.parts_to_encode(self._state)
        if batch.size_bytes < _SMALL_BATCH_BYTES and not any(part.rule in rules for part in remaining):
            now = self._last_small_batch_at = self._clock.monotonic()
            self._own_delay_end = now + self._small_batches.reserve(1, now)

    def _probe(self, oldest: EncodedBatch) -> None:
        """Has a batch's last byte sent again, when every call is answered and none has acknowledged the batch.

        Those answers prove no loss. The batch may have waited on the shore for an earlier one, and the call that
        released it may be one whose answer never came. Only a call that leaves now, when the shore has acknowledged
        every earlier batch, must acknowledge this one.
        """
        if self._probed_batch == (oldest.seq, oldest.crc):
            self._give_up_on(oldest)
        self._probed_batch = oldest.seq, oldest.crc
        self._next_offsets[oldest.number] = oldest.size_bytes - 1

    def _give_up_on(self, oldest: EncodedBatch) -> None:
        """Ends the run, since the shore has not taken a batch although it acknowledged all that the batch needs.

        If the shore has all of the batch's bytes, it must have lost earlier changes, so the outbox is rewound.
        """
        if oldest.uploaded_bytes >= oldest.size_bytes:
            encoded_batches.rewind(self._state, self._shore_seqs)
        raise LinkError("The shore lacks changes that it had acknowledged. Sending them again")

    async def _send(self, upload: _Upload) -> Acknowledgement:
        batch, path = upload.batch, "batches"
        started_at = self._clock.monotonic()
        if not upload.is_whole:
            fragment = UploadFragment(
                assignment=batch.assignment, seq=batch.seq, crc=batch.crc, offset=upload.offset, total=batch.size_bytes
            )
            path += f"?{urlencode(fragment.model_dump())}"
        acknowledgement = await self._link.call(path, upload.body, Acknowledgement)
        self._answered_at = self._clock.monotonic()
        self._fragment_size.record_call(len(upload.body), self._answered_at - started_at)
        self._on_contact()
        return acknowledgement

    def _record_acknowledgement(self, upload: _Upload, acknowledgement: Acknowledgement) -> None:
        raise_if_state_is_copy(self._state, acknowledgement.received)
        self._shore_delay_seconds = min(acknowledgement.delay_ms / 1000, MAX_DELAY_SECONDS)
        uploaded_bytes = (
            upload.batch.size_bytes if acknowledgement.stored_bytes is None else acknowledgement.stored_bytes
        )
        with self._state.transaction():
            encoded_batches.mark_received(self._state, acknowledgement.received)
            encoded_batches.set_uploaded_bytes(self._state, upload.batch.number, uploaded_bytes)
        for rule, share in upload.batch.shares.items():
            self._link.meter.count(rule, up=round(len(upload.body) * share))
        self._shore_seqs |= acknowledgement.received


def _has_room(in_flight: Collection[_Upload], priority: Priority) -> bool:
    """Returns whether another call may start. One that is more urgent than all those in flight gets extra room."""
    is_most_urgent = all(WEIGHTS[upload.priority] < WEIGHTS[priority] for upload in in_flight)
    return len(in_flight) < _MAX_IN_FLIGHT + (_EXTRA_IN_FLIGHT_IF_URGENT if is_most_urgent else 0)


def _light_part_ahead_of_backlog(parts: Sequence[PartToEncode], stored: Sequence[EncodedBatch]) -> PartToEncode | None:
    """Returns a light part that should go first, so that answers to commands do not wait for another rule's backlog.

    A light batch never goes first twice in a row, so the backlog still moves.
    """
    if not stored or stored[-1].light or all(part.light for part in parts):
        return None
    return next((part for part in parts if part.light), None)
