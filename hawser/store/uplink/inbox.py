"""Batches that the shore has acknowledged, until each change has its result."""

from collections.abc import Mapping
from datetime import timedelta

from hawser.core.apply.streams import (
    MAIN_STREAM,
    PARKED_PREFIX,
    ApplyBatch,
    ApplyOutcome,
    OldestParked,
    OvertakenRule,
    Stream,
    between_offsets,
)
from hawser.core.base.errors import HawserError
from hawser.core.messages import wire
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import Batch, Change
from hawser.store.conflicts.evidence import EvidenceRecorder, Lookups
from hawser.store.db.database import Channel, Session
from hawser.store.db.plans import Plans
from hawser.store.uplink.settling import Settling

SHARDS = 4
_AIMED_BYTES = 1 << 20


async def store(session: Session, stream: Stream, turns: tuple[int, int], batch: Batch, body: bytes) -> None:
    await session.run("store_batch", *stream, *turns, batch.size_bytes, batch.changes[0].assignment, body)


async def due(session: Session, shard: int, shards: int) -> dict[Stream, float]:
    """Streams with work, and in how many seconds each may be tried."""
    return {Stream(*row[:3]): row["in_seconds"] for row in await session.all("due_streams", shard, shards)}


async def next_load(session: Session, stream: Stream, plans: Plans) -> ApplyBatch | None:
    received, settled, _, held, overtaken = await session.one("stream", *stream) or (0, 0, 0, [], [])
    through = size = 0
    for last_turn, size_bytes in await session.all("batches_beyond", *stream, settled, received):
        if size >= _AIMED_BYTES:
            break
        through, size = last_turn, size + size_bytes
    if through <= settled:
        return None
    named = await plans.get(session, [each[0] for each in (*held, *overtaken)])
    rules = {identifier: (plan.rule.name, plan.rule.shore_table) for identifier, plan in named.items()}
    load = await load_range(session, stream, settled, through, plans)
    waiting = [OldestParked(*rules[each], seq) for each, seq in held]
    return load._replace(
        parked=waiting, overtaken=[OvertakenRule(*rules[each], *seqs) for each, *seqs in overtaken]
    ).cut_at_dependency()


async def load_range(session: Session, stream: Stream, after_turn: int, through_turn: int, plans: Plans) -> ApplyBatch:
    runs = [
        run
        for first_turn, body in await session.all("bodies", *stream, after_turn, through_turn)
        if (run := between_offsets(stream.name, first_turn, wire.decode(body).changes, after_turn, through_turn))
    ]
    return ApplyBatch(
        stream, after_turn, runs, await plans.get(session, {change.assignment for run in runs for change in run})
    )


async def covered(session: Session, load: ApplyBatch, outcome: ApplyOutcome, plans: Plans) -> ApplyBatch:
    """The outcome may be of an earlier try that took other changes, or of one that stopped early."""
    if outcome.offset == load.last_offset:
        return load
    return (await load_range(session, load.stream, load.after_offset, outcome.offset, plans))._replace(
        overtaken=load.overtaken
    )


async def settle(session: Session, load: ApplyBatch, outcome: ApplyOutcome, plans: Plans, lookups: Lookups) -> bool:
    """Records the outcome of the changes that it covers, and moves the stream past them, unless another worker has."""
    stream = load.stream
    await session.run("lock_node", stream.origin)
    received, settled = await session.one("lock_stream", *stream) or (0, 0)
    if settled != load.after_offset:
        return False
    if not settled <= outcome.offset <= received:
        raise HawserError(
            f"The shore's MySQL has applied {stream.origin}'s changes up to {outcome.offset}, but PostgreSQL says "
            f"{settled}. A restore of MySQL heals by itself. After one of PostgreSQL, run `hawser shore recover`."
        )
    if outcome.offset == settled:
        return True
    await session.run("settle_stream", *stream, outcome.offset)
    finished, held = load.split(outcome)
    await _hold(session, stream, held)
    await session.run("trim_inbox", *stream, outcome.offset)
    await Settling(EvidenceRecorder(session, plans, stream, lookups), load, outcome).record(finished)
    if (stream.name != MAIN_STREAM or load.overtaken) and finished:
        # Others may have waited for these changes.
        await session.run("retry_held_streams", *stream)
    is_plain = not outcome.exceptions and not any(map(is_control_message, finished))
    await session.notify(Channel.RESULTS if is_plain else Channel.POLLS, stream.origin)
    return True


async def _hold(session: Session, origin: Stream, held: Mapping[str, list[list[Change]]]) -> None:
    for rule, runs in held.items():
        for run in runs:
            body = wire.encode(Batch(origin.epoch, run))
            await store(
                session, origin._replace(name=PARKED_PREFIX + rule), (run[0].seq, run[-1].seq), wire.decode(body), body
            )


async def failures(session: Session, stream: Stream) -> int:
    row = await session.one("stream", *stream)
    return int(row["failures"]) if row else 0


async def note_failure(session: Session, stream: Stream, reason: str, retry_in_seconds: float) -> None:
    await session.run("note_failure", *stream, reason, timedelta(seconds=retry_in_seconds))
