"""Builds encoded batches from the outbox, and keeps each one until the shore has acknowledged it.

A batch is compressed once and stored, so that an upload can go on from any byte after the link drops. The logic that
the shore shares is in hawser/core/capture/batching.py.
"""

import heapq
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from zlib import crc32

from hawser.core.capture.batching import BatchPacker
from hawser.core.capture.cursor import Cursor
from hawser.core.link.node_config import ExpiryOrder, NodeConfig
from hawser.core.messages import wire
from hawser.core.rows.changes import Batch, OvertakenChanges
from ship_agent.storage import outbox, plans, queries
from ship_agent.storage.queries import OutboxFlow, PartToEncode
from ship_agent.storage.records import Credentials, EncodedBatch, EncodedBatches
from ship_agent.storage.state import ShipState


def pack(
    state: ShipState,
    after_seqs: Mapping[str, int],
    limit_bytes: int,
    light: bool = False,
    expiries: Sequence[ExpiryOrder] = (),
    cut_bytes: float = math.inf,
) -> BatchPacker:
    """Packs each rule's changes after its seq in `after_seqs`, page by page, and stores nothing.

    It stops at the first end of a transaction after `limit_bytes`, or at `cut_bytes` even inside a transaction.
    With `light`, it stops before the first part that is not light.
    """
    packer, boundary = BatchPacker(limit_bytes, expiries, light), state.get(Cursor).boundary
    lapsed_rules = {rule for rule in after_seqs if queries.has_lapsed_rows(state, rule)}
    with ExitStack() as stack:
        parts_of_each_rule = [
            stack.enter_context(closing(queries.parts_after(state, rule, seq, boundary)))
            for rule, seq in after_seqs.items()
        ]
        for part in heapq.merge(*parts_of_each_rule):
            if packer.read_bytes.total() >= cut_bytes or not packer.admit(
                part.page, part.previous_boundary, part.light
            ):
                break
            plan = plans.plan(state, part.assignment)
            rule = plan.rule.name
            changes = [change for change in outbox.read_part(state, part.last_seq) if change.seq > after_seqs[rule]]
            for key_digest, row in packer.unknown_keys(plan, changes).items() if rule in lapsed_rules else ():
                if (baseline := queries.get_lapsed_baseline(state, rule, key_digest)) is not None:
                    packer.lapsed[row] = baseline
            packer.add(plan, changes, part.size_bytes)
    return packer


def build(
    state: ShipState,
    rules: Collection[str],
    light: bool,
    limit_bytes: int,
    follows: EncodedBatch | None,
    compression: wire.Compression,
) -> EncodedBatch:
    """Encodes the next changes of these rules as one batch, and stores it.

    `follows` is the last stored batch of the same lane, which the shore must take before this one.
    """
    flows = outbox.flows(state)
    after_seqs = {rule: flows[rule].encoded for rule in rules}
    packer = pack(state, after_seqs, limit_bytes, light, state.get(NodeConfig).expiries)
    changes, required_seqs = packer.changes(list_skipped=True), packer.required_seqs(after_seqs)
    # A rule that both batches share would already put them in order.
    if follows and packer.last_seqs.keys().isdisjoint(follows.last_seqs):
        required_seqs += ((follows.assignment, follows.seq),)
    overtaken = _find_overtaken(state, flows.values(), packer)
    body = wire.encode(Batch(state.get(Credentials).epoch, changes, required_seqs, overtaken), compression)
    with state.transaction():
        encoded = EncodedBatch(
            number=queries.insert_encoded_batch(state, body),
            assignment=changes[0].assignment,
            seq=changes[0].seq,
            crc=crc32(body),
            size_bytes=len(body),
            last_seqs=packer.last_seqs,
            shares={rule: size / packer.read_bytes.total() for rule, size in packer.read_bytes.items()},
            light=light,
        )
        state.put(EncodedBatches(batches=[*state.get(EncodedBatches).batches, encoded]))
        for rule, seq in packer.last_seqs.items():
            queries.mark_encoded(state, rule, seq)
        for row in packer.lapsed_rows():
            if row.baseline:
                queries.put_lapsed_baseline(state, row.rule, row.key_digest, row.baseline)
            else:
                queries.delete_lapsed_baseline(state, row.rule, row.key_digest)
    return encoded


def _find_overtaken(state: ShipState, flows: Iterable[OutboxFlow], packer: BatchPacker) -> tuple[OvertakenChanges, ...]:
    """Returns the rules that are related to a batch's rules, and that have earlier changes which the shore lacks."""
    current = plans.current(state)
    candidates = (
        queries.overtaken_changes(state, flow.rule, flow.received, packer.last_page)
        for flow in flows
        if flow.received < flow.last_seq and packer.may_overtake(current[flow.rule])
    )
    return tuple(filter(None, candidates))


def parts_to_encode(state: ShipState) -> list[PartToEncode]:
    """Returns the next part of each rule that has changes ready for a new batch, oldest first."""
    return queries.next_parts_to_encode(state, state.get(Cursor).boundary)


def all_sent(state: ShipState) -> bool:
    """Returns whether the shore has acknowledged every change that is ready to be sent."""
    return not (state.get(EncodedBatches).batches or parts_to_encode(state))


def mark_received(state: ShipState, received_seqs: Mapping[str, int]) -> None:
    """Records each rule's last seq on the shore, and deletes the batches it has. The caller holds a transaction.

    The shore stores a batch whole, so the seq of any one of the batch's rules shows that it has arrived.
    """
    stored = state.get(EncodedBatches).batches
    arrived = [
        batch for batch in stored if any(received_seqs.get(rule, 0) >= seq for rule, seq in batch.last_seqs.items())
    ]
    for seqs in (received_seqs, *(batch.last_seqs for batch in arrived)):
        for rule, seq in seqs.items():
            queries.mark_received(state, rule, seq)
    for batch in arrived:
        queries.delete_encoded_batch(state, batch.number)
    if arrived:
        state.put(EncodedBatches(batches=[batch for batch in stored if batch not in arrived]))


def set_uploaded_bytes(state: ShipState, number: int, uploaded_bytes: int) -> None:
    """Records how many bytes the shore has of the batch with this number, if that batch is still stored."""
    stored = state.get(EncodedBatches)
    for batch in stored.batches:
        if batch.number == number:
            batch.uploaded_bytes = uploaded_bytes
    state.put(stored)


def rewind(state: ShipState, received_seqs: Mapping[str, int]) -> None:
    """Deletes all encoded batches, so that they are built again from the seqs that the shore now reports.

    This is for a shore that has less than it had acknowledged.
    """
    with state.transaction():
        for batch in state.get(EncodedBatches).batches:
            queries.delete_encoded_batch(state, batch.number)
        state.put(EncodedBatches())
        for flow in queries.outbox_flows(state):
            queries.rewind_flow(state, flow.rule, received_seqs.get(flow.rule, flow.received))
