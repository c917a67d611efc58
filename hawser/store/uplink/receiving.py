"""Receives a ship's encoded batches, and appends them to its stream in the inbox.

A batch may come whole or in fragments, in any order and any number of times. Fragments are stored until their batch is
complete, and a batch that arrives early is stored until those that it needs have come. A repeat is recognised by each
rule's mark: the seq of its last change in the inbox.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from zlib import crc32

from hawser.core.apply.streams import MAIN_STREAM, Stream, last_seqs
from hawser.core.base.errors import HawserError
from hawser.core.link.protocol import Acknowledgement, Identity, UploadFragment
from hawser.core.messages import wire
from hawser.core.rows.changes import Batch, Change
from hawser.core.rules.plan import Plan
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import PlanCache
from hawser.store.downlink import batch_queries
from hawser.store.nodes import node_queries
from hawser.store.nodes.identity import NotAuthorisedError
from hawser.store.uplink import inbox, uplink_queries

_MAX_WAITING_BATCHES = 256
_MAX_WAITING_BYTES = 8 * wire.MAX_BATCH_BYTES

Span = Callable[[Sequence[Change]], AbstractContextManager[None]]
"""Traces the storing of a batch."""


class UploadReceiver:
    """Stores the upload of one call, in the caller's transaction."""

    def __init__(self, session: Session, plans: PlanCache, ship: Identity, span: Span) -> None:
        self._session, self._plans, self._node = session, plans, ship.node
        self._span = span
        self._stream = Stream(ship.node, ship.epoch, MAIN_STREAM)
        self._marks: dict[str, int] = {}
        self._rules_to_acknowledge: set[str] = set()
        self.unpacked_bytes = 0
        """The size of the batches that this call has decoded."""

    async def receive(self, body: bytes, fragment: UploadFragment | None) -> Acknowledgement:
        """Stores a whole batch or a fragment, and returns the acknowledgement to send after the commit."""
        batch = None if fragment else wire.decode(body)
        if await node_queries.lock_node(self._session, self._node):
            raise HawserError(f"The transfer of {self._node} is paused.")
        self._marks = dict(await uplink_queries.received_marks(self._session, self._node))
        if fragment and (stored_bytes := await self._add_fragment(fragment, body)) is not None:
            if stored_bytes < fragment.total:
                return Acknowledgement(stored_bytes=stored_bytes)
            body = await self._assemble(fragment.seq, fragment.crc)
            if crc32(body) != fragment.crc:
                return Acknowledgement(stored_bytes=0)
            batch = wire.decode(body)
        if batch and await self._append(batch, body):
            await self._append_waiting()
            await self._session.notify(Channel.INBOX, self._node)
        return Acknowledgement(received={rule: self._marks.get(rule, 0) for rule in sorted(self._rules_to_acknowledge)})

    async def _own_plans(self, assignments: Collection[int]) -> dict[int, Plan]:
        """Returns the plans of the assignments. Raises unless they are all this ship's."""
        if await uplink_queries.count_own_assignments(self._session, self._node, list(assignments)) != len(assignments):
            raise NotAuthorisedError(f"The batch names a rule that was never given to {self._node}.")
        return await self._plans.get(self._session, assignments)

    async def _add_fragment(self, fragment: UploadFragment, body: bytes) -> int | None:
        """Stores a fragment, and returns how many bytes from its batch's start are stored without a hole.

        Returns None, and stores nothing, if the batch is already in the stream.
        """
        fits = fragment.offset < fragment.offset + len(body) <= fragment.total <= wire.MAX_BATCH_BYTES
        if not fits or fragment.crc >= 2**32:
            raise wire.BadBatchError("The fragment does not fit its batch.")
        rule = (await self._own_plans([fragment.assignment]))[fragment.assignment].rule.name
        if self._marks.get(rule, 0) >= fragment.seq:
            self._rules_to_acknowledge.add(rule)
            return None
        await self._store_fragment(fragment.seq, fragment.crc, fragment.offset, rule, None, body)
        stored_bytes = 0
        for stored in await uplink_queries.fragment_ranges(self._session, self._node, fragment.seq, fragment.crc):
            if stored.offset <= stored_bytes:
                stored_bytes = max(stored_bytes, stored.offset + stored.size_bytes)
        return stored_bytes

    async def _store_fragment(
        self, seq: int, crc: int, offset: int, rule: str, needs: Mapping[str, int] | None, body: bytes
    ) -> None:
        """Stores bytes that cannot join the stream yet. If the ship has too many such, it first drops them all."""
        waiting = await uplink_queries.trim_and_count_fragments(self._session, self._node)
        if waiting.batches > _MAX_WAITING_BATCHES or waiting.size_bytes > _MAX_WAITING_BYTES:
            await node_queries.drop_fragments(self._session, self._node)
        await uplink_queries.store_fragment(self._session, self._node, seq, crc, offset, rule, needs, body)

    async def _assemble(self, seq: int, crc: int) -> bytes:
        """Deletes a batch's fragments and joins them. They overlap if the ship cut them anew after a failure."""
        whole = bytearray()
        for offset, body in sorted(await uplink_queries.pop_fragments(self._session, self._node, seq, crc)):
            whole[offset : offset + len(body)] = body
        return bytes(whole)

    async def _append(self, batch: Batch, body: bytes) -> bool:
        """Appends a batch's new changes to the stream. Returns False if it has none, or must wait for earlier ones."""
        changes = batch.changes
        self.unpacked_bytes += batch.size_bytes
        if batch.epoch != self._stream.epoch:
            raise NotAuthorisedError(
                f"The batch is of epoch {batch.epoch}, but {self._node} is in {self._stream.epoch}."
            )
        related = (assignment for assignment, *_ in (*batch.after, *batch.overtaken))
        plans = await self._own_plans({*(change.assignment for change in changes), *related})
        marks = last_seqs(changes, plans)
        needs = {plans[assignment].rule.name: seq for assignment, seq in batch.after}
        self._rules_to_acknowledge |= {*marks, *needs}
        if not self._has_received(needs):
            first = changes[0]
            await self._store_fragment(first.seq, crc32(body), 0, plans[first.assignment].rule.name, needs, body)
            return False
        new = [change for change in changes if change.seq > self._marks.get(plans[change.assignment].rule.name, 0)]
        if not new:
            return False
        if len(new) < len(changes):
            batch = batch._replace(changes=new)
            marks, body = last_seqs(new, plans), wire.encode(batch)
        with self._span(new):
            await self._store_in_inbox(batch, body, marks, plans)
        self._marks |= marks
        return True

    async def _store_in_inbox(
        self, batch: Batch, body: bytes, marks: Mapping[str, int], plans: Mapping[int, Plan]
    ) -> None:
        """Stores a batch at the stream's end, with its rules' new marks and the rules that it has overtaken."""
        session = self._session
        stream = await uplink_queries.lock_stream(session, *self._stream)
        received = stream.received if stream else 0
        await inbox.store(session, self._stream, (received + 1, received + len(batch.changes)), batch, body)
        await batch_queries.mark_sent(session, self._node, "up", list(marks), list(marks.values()))
        for assignment, last_seq, last_freeing_seq in batch.overtaken:
            rule = plans[assignment].rule.name
            await uplink_queries.mark_overtaken(session, self._node, rule, assignment, last_seq, last_freeing_seq)

    def _has_received(self, seqs: Mapping[str, int]) -> bool:
        return all(self._marks.get(rule, 0) >= seq for rule, seq in seqs.items())

    async def _append_waiting(self) -> None:
        """Appends each waiting batch whose earlier batches are now in the stream."""
        waiting = await uplink_queries.waiting_batches(self._session, self._node)
        while ready := next((batch for batch in waiting if self._has_received(batch.needs)), None):
            waiting.remove(ready)
            body = await self._assemble(ready.seq, ready.crc)
            await self._append(wire.decode(body), body)
