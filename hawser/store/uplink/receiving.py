"""Takes a ship's parcels, whole or in pieces, in any order and any number of times, and puts them in its stream."""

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
from hawser.store.db.plans import Plans
from hawser.store.downlink import downlink_queries
from hawser.store.nodes import node_queries
from hawser.store.nodes.identity import NotAuthorisedError
from hawser.store.uplink import inbox, uplink_queries

_MAX_WAITING_PARCELS = 256
_MAX_WAITING_BYTES = 8 * wire.MAX_BATCH_BYTES

Span = Callable[[Sequence[Change]], AbstractContextManager[None]]
"""Traces the storing of a batch."""


class Reception:
    """For one call, in one transaction."""

    def __init__(self, session: Session, plans: Plans, ship: Identity, span: Span) -> None:
        self._span = span
        self._session, self._plans, self._node = session, plans, ship.node
        self._stream = Stream(ship.node, ship.epoch, MAIN_STREAM)
        self._marks: dict[str, int] = {}
        self._told: set[str] = set()
        self.unpacked_bytes = 0

    async def take(self, body: bytes, piece: UploadFragment | None) -> Acknowledgement:
        batch = None if piece else wire.decode(body)
        if await node_queries.lock_node(self._session, self._node):
            raise HawserError(f"The transfer of {self._node} is paused.")
        self._marks = dict(map(tuple, await uplink_queries.received_marks(self._session, self._node)))
        if piece and (have := await self._add_piece(piece, body)) is not None:
            if have < piece.total:
                return Acknowledgement(stored_bytes=have)
            if crc32(body := await self._assemble(piece.seq, piece.crc)) != piece.crc:
                return Acknowledgement(stored_bytes=0)
            batch = wire.decode(body)
        if batch and await self._append(batch, body):
            await self._append_waiting()
            await self._session.notify(Channel.INBOX, self._node)
        return Acknowledgement(received={rule: self._marks.get(rule, 0) for rule in sorted(self._told)})

    async def _own_plans(self, assignments: Collection[int]) -> dict[int, Plan]:
        if await uplink_queries.count_own_assignments(self._session, self._node, list(assignments)) != len(assignments):
            raise NotAuthorisedError(f"The batch names a rule that was never given to {self._node}.")
        return await self._plans.get(self._session, assignments)

    async def _add_piece(self, piece: UploadFragment, body: bytes) -> int | None:
        """Gives the bytes that are there without a gap, or None if the parcel is already in the stream."""
        if not piece.offset < piece.offset + len(body) <= piece.total <= wire.MAX_BATCH_BYTES or piece.crc >= 2**32:
            raise wire.BadBatchError("The fragment does not fit its batch.")
        rule = (await self._own_plans([piece.assignment]))[piece.assignment].rule.name
        if self._marks.get(rule, 0) >= piece.seq:
            self._told.add(rule)
            return None
        await self._keep(piece.seq, piece.crc, piece.offset, rule, None, body)
        have = 0
        for offset, size in await uplink_queries.piece_spans(self._session, self._node, piece.seq, piece.crc):
            have = max(have, offset + size) if offset <= have else have
        return have

    async def _keep(
        self, seq: int, crc: int, offset: int, rule: str, needs: Mapping[str, int] | None, body: bytes
    ) -> None:
        ((parcels, size_bytes),) = await uplink_queries.count_pieces(self._session, self._node)
        if parcels > _MAX_WAITING_PARCELS or size_bytes > _MAX_WAITING_BYTES:
            await node_queries.drop_pieces(self._session, self._node)
        await uplink_queries.store_piece(self._session, self._node, seq, crc, offset, rule, needs, body)

    async def _assemble(self, seq: int, crc: int) -> bytes:
        """Pieces that were cut anew after a failure overlap."""
        whole = bytearray()
        for offset, body in sorted(map(tuple, await uplink_queries.take_pieces(self._session, self._node, seq, crc))):
            whole[offset : offset + len(body)] = body
        return bytes(whole)

    async def _append(self, batch: Batch, body: bytes) -> bool:
        """Unless it is a repeat, or must wait for an earlier one."""
        session, changes = self._session, batch.changes
        self.unpacked_bytes += batch.size_bytes
        if batch.epoch != self._stream.epoch:
            raise NotAuthorisedError(
                f"The batch is of epoch {batch.epoch}, but {self._node} is in {self._stream.epoch}."
            )
        plans = await self._own_plans(
            {*(each.assignment for each in changes), *(it[0] for it in (*batch.after, *batch.overtaken))}
        )
        ends, needs = last_seqs(changes, plans), {plans[each].rule.name: seq for each, seq in batch.after}
        self._told |= {*ends, *needs}
        if not self._has(needs):
            first = changes[0]
            await self._keep(first.seq, crc32(body), 0, plans[first.assignment].rule.name, needs, body)
            return False
        new = [each for each in changes if each.seq > self._marks.get(plans[each.assignment].rule.name, 0)]
        if not new:
            return False
        if len(new) < len(changes):
            batch = batch._replace(changes=new)
            ends, body = last_seqs(new, plans), wire.encode(batch)
        with self._span(new):
            received, _ = await uplink_queries.lock_stream(session, *self._stream) or (0, 0)
            await inbox.store(session, self._stream, (received + 1, received + len(new)), batch, body)
            await downlink_queries.mark_sent(session, self._node, "up", list(ends), list(ends.values()))
            for overtaken in batch.overtaken:
                await uplink_queries.mark_overtaken(
                    session, self._node, plans[overtaken.assignment].rule.name, *overtaken
                )
        self._marks |= ends
        return True

    def _has(self, needs: Mapping[str, int]) -> bool:
        return all(self._marks.get(rule, 0) >= seq for rule, seq in needs.items())

    async def _append_waiting(self) -> None:
        waiting = await uplink_queries.waiting_parcels(self._session, self._node)
        while row := next((each for each in waiting if self._has(each.needs)), None):
            waiting.remove(row)
            body = await self._assemble(row.seq, row["crc"])
            await self._append(wire.decode(body), body)
