"""The shore's inbox: the ships' acknowledged batches, until each change has its result.

These are its calls to PostgreSQL. The logic that it shares with a ship's inbox is in hawser/core/apply/inbox.py.
"""

from collections.abc import Callable
from datetime import timedelta

from hawser.core.apply.inbox import Settlement, choose_last_offset, decode_runs
from hawser.core.apply.streams import ApplyBatch, OldestParked, OvertakenRule, Stream
from hawser.core.base.errors import HawserError
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import Batch
from hawser.store.conflicts.evidence import EvidenceRecorder, Lookups
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import PlanCache
from hawser.store.nodes import node_queries
from hawser.store.uplink import uplink_queries
from hawser.store.uplink.settling import ResultRecorder
from hawser.store.uplink.uplink_queries import InboxStreamState, LockedStream

SHARDS = 4
"""The number of `apply` activities. A hash of a ship's name assigns its streams to one of them."""
_APPLY_BATCH_BYTES = 1 << 20


async def store(session: Session, stream: Stream, offsets: tuple[int, int], batch: Batch, body: bytes) -> None:
    """Appends an encoded batch to a stream. `offsets` are those of its first and last change."""
    await uplink_queries.store_batch(session, *stream, *offsets, batch.size_bytes, batch.changes[0].assignment, body)


async def due(session: Session, shard: int, shards: int) -> dict[Stream, float]:
    """Returns the shard's streams that have changes to apply, each with the seconds until it may be tried."""
    rows = await uplink_queries.due_streams(session, shard, shards)
    return {Stream(row.node, row.epoch, row.name): row.in_seconds for row in rows}


async def next_batch(session: Session, stream: Stream, plans: PlanCache) -> ApplyBatch | None:
    """Returns the stream's next changes, with the ship's parked and overtaken rules, or None if it has no changes."""
    state = await uplink_queries.stream_state(session, *stream) or InboxStreamState(0, 0, 0, [], [])
    stored = await uplink_queries.batch_sizes(session, *stream, state.settled, state.received)
    last_offset = choose_last_offset(stored, _APPLY_BATCH_BYTES)
    if last_offset <= state.settled:
        return None
    named_plans = await plans.get(session, [assignment for assignment, *_ in (*state.parked, *state.overtaken)])
    rules = {assignment: (plan.rule.name, plan.rule.shore_table) for assignment, plan in named_plans.items()}
    empty = ApplyBatch(
        stream,
        state.settled,
        runs=[],
        plans={},
        parked=[OldestParked(*rules[assignment], seq) for assignment, seq in state.parked],
        overtaken=[OvertakenRule(*rules[assignment], *seqs) for assignment, *seqs in state.overtaken],
    )
    batch = await read_through(session, empty, last_offset, plans)
    return batch.cut_at_dependency() if batch.runs else None


async def read_through(session: Session, batch: ApplyBatch, offset: int, plans: PlanCache) -> ApplyBatch:
    """Returns the batch with the stream's changes from its `after_offset` through that offset."""
    stored = await uplink_queries.batch_bodies(session, *batch.stream, batch.after_offset, offset)
    runs = decode_runs(batch, stored, offset)
    assignments = {change.assignment for run in runs for change in run}
    return batch._replace(runs=runs, plans=await plans.get(session, assignments))


async def settle(session: Session, settlement: Settlement, plans: PlanCache, lookups: Lookups) -> bool:
    """Records the results and the parked changes, and advances the stream. The caller holds a transaction.

    Returns False, and records nothing, if another worker has advanced the stream.
    """
    batch, outcome, stream = settlement.batch, settlement.outcome, settlement.batch.stream
    await node_queries.lock_node(session, stream.origin)
    received, settled = await uplink_queries.lock_stream(session, *stream) or LockedStream(0, 0)
    if settled != batch.after_offset:
        return False
    if not settled <= outcome.offset <= received:
        raise HawserError(
            f"The shore's MySQL has applied {stream.origin}'s changes up to {outcome.offset}, but PostgreSQL says "
            f"{settled}. A restore of MySQL heals by itself. After one of PostgreSQL, run `hawser shore recover`."
        )
    if outcome.offset == settled:
        return True
    await uplink_queries.settle_stream(session, *stream, outcome.offset)
    for parked in settlement.parked_batches():
        await store(session, *parked)
    await uplink_queries.trim_inbox(session, *stream, outcome.offset)
    await ResultRecorder(EvidenceRecorder(session, plans, stream, lookups), batch, outcome).record(settlement.finished)
    if settlement.may_unblock:
        await uplink_queries.retry_other_streams(session, *stream)
    is_plain = not outcome.exceptions and not any(map(is_control_message, settlement.finished))
    await session.notify(Channel.RESULTS if is_plain else Channel.POLLS, stream.origin)
    return True


async def record_failure(session: Session, stream: Stream, reason: str, backoff: Callable[[int], float]) -> int:
    """Records why the stream has failed, and delays its next try. Returns its failures since it last advanced."""
    state = await uplink_queries.stream_state(session, *stream)
    failures = state.failures + 1 if state else 1
    await uplink_queries.record_failure(session, *stream, reason, timedelta(seconds=backoff(failures)))
    return failures
