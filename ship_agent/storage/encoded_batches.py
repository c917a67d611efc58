"""Packs the outbox into parcels, each of which is kept until the shore has it."""

from __future__ import annotations

import heapq
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from zlib import crc32

from hawser.core.apply.streams import last_seqs
from hawser.core.capture.batching import BatchPacker, are_tied, first_marks
from hawser.core.capture.cursor import Cursor
from hawser.core.link.node_config import ExpiryOrder, NodeConfig
from hawser.core.messages import wire
from hawser.core.rows.changes import Batch
from hawser.core.rows.values import digest
from ship_agent.storage import outbox, plans, queries
from ship_agent.storage.records import Credentials, EncodedBatch, EncodedBatches
from ship_agent.storage.state import ShipState


def pack(
    state: ShipState,
    marks: Mapping[str, int],
    limit_bytes: int,
    light: bool = False,
    orders: Sequence[ExpiryOrder] = (),
    cut_bytes: float = math.inf,
) -> tuple[BatchPacker, Counter[str], int]:
    """Whole transactions beyond each rule's mark, but for a cut. Also gives each rule's bytes, and the last page."""
    packer, sizes, boundary = BatchPacker(limit_bytes, orders), Counter[str](), state.get(Cursor).boundary
    lapsed = {rule for rule in marks if queries.has_lapsed_rows(state, rule)}
    last_page, last_opens = 0, None
    with ExitStack() as stack:
        cursors = [stack.enter_context(closing(queries.parts_after(state, *mark, boundary))) for mark in marks.items()]
        for page, last_seq, opens, is_light, assignment, size_bytes in heapq.merge(*cursors):
            if (packer.is_full and opens != last_opens) or packer.read_bytes >= cut_bytes or (light and not is_light):
                break
            plan, last_page, last_opens = plans.plan(state, assignment), page, opens
            rule = plan.rule.name
            changes = [change for change in outbox.read_part(state, last_seq) if change.seq > marks[rule]]
            for key, place in packer.unknown_keys(plan, changes).items() if rule in lapsed else ():
                if stored := queries.get_lapsed_baseline(state, rule, key):
                    packer.lapsed[place] = stored
            packer.add(plan, changes, size_bytes)
            sizes[rule] += size_bytes
    return packer, sizes, last_page


def build(
    state: ShipState,
    rules: Collection[str],
    light: bool,
    limit_bytes: int,
    follows: EncodedBatch | None,
    compression: wire.Compression,
) -> EncodedBatch:
    """`follows` is the last parcel of the same lane."""
    flows = outbox.flows(state)
    marks = {rule: flows[rule].sealed for rule in rules}
    packer, sizes, last_page = pack(state, marks, limit_bytes, light, state.get(NodeConfig).expiries)
    changes, current = packer.changes(tell_spared=True), plans.current(state)
    ends, after = last_seqs(changes, packer.plans), first_marks(packer.plans, marks)
    if follows and ends.keys().isdisjoint(follows.ends):
        after[follows.assignment] = follows.seq
    overtaken = [
        row
        for rule, flow in flows.items()
        if flow.received < flow.last_seq and rule not in ends
        if any(are_tied(current[rule], plan) for plan in packer.plans.values())
        if (row := queries.overtaken_changes(state, rule, flow.received, last_page))
    ]
    body = wire.encode(
        Batch(state.get(Credentials).epoch, changes, tuple(after.items()), tuple(overtaken)), compression
    )
    with state.transaction():
        parcel = EncodedBatch(
            number=queries.insert_encoded_batch(state, body),
            assignment=changes[0].assignment,
            seq=changes[0].seq,
            crc=crc32(body),
            size_bytes=len(body),
            ends=ends,
            shares={rule: size / sizes.total() for rule, size in sizes.items()},
            light=light,
        )
        state.put(EncodedBatches(batches=[*state.get(EncodedBatches).batches, parcel]))
        for mark in ends.items():
            queries.mark_encoded(state, *mark)
        for (rule, key), baseline in packer.lapsed.items():
            queries.put_lapsed_baseline(
                state, rule, digest(key), baseline
            ) if baseline else queries.delete_lapsed_baseline(state, rule, digest(key))
    return parcel


def mark_received(state: ShipState, marks: Mapping[str, int]) -> None:
    """Inside a transaction. A parcel joins the shore's stream whole, so any one of its rules shows that it has."""
    stored = state.get(EncodedBatches).batches
    done = [parcel for parcel in stored if any(marks.get(rule, 0) >= seq for rule, seq in parcel.ends.items())]
    for mark in (*marks.items(), *(end for parcel in done for end in parcel.ends.items())):
        queries.mark_received(state, *mark)
    for parcel in done:
        queries.delete_encoded_batch(state, parcel.number)
    if done:
        state.put(EncodedBatches(batches=[parcel for parcel in stored if parcel not in done]))


def all_sent(state: ShipState) -> bool:
    return not (state.get(EncodedBatches).batches or queries.next_parts_to_encode(state, state.get(Cursor).boundary))


def mark_have(state: ShipState, number: int, have: int) -> None:
    stored = state.get(EncodedBatches)
    for parcel in stored.batches:
        parcel.have = have if parcel.number == number else parcel.have
    state.put(stored)


def rewind(state: ShipState, marks: Mapping[str, int]) -> None:
    """The shore has less than it had acknowledged, so all that it lacks is packed anew."""
    with state.transaction():
        for parcel in state.get(EncodedBatches).batches:
            queries.delete_encoded_batch(state, parcel.number)
        state.put(EncodedBatches())
        for rule, flow in outbox.flows(state).items():
            queries.rewind_flow(state, rule, marks.get(rule, flow.received))
