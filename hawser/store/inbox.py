"""Batches that the shore has acknowledged, until each change has its result."""

from collections.abc import Mapping, Sequence
from datetime import timedelta

from hawser.core import wire
from hawser.core.changes import WHOLE_TRANSACTION_BYTES, Batch, Change
from hawser.core.errors import HawserError
from hawser.core.streams import HELD_PREFIX, MAIN, Load, Outcome, Stream, Waiting
from hawser.store.assignments import Plans
from hawser.store.database import Channel, Session
from hawser.store.identity import NotAuthorisedError
from hawser.store.settling import Settling
from hawser.store.testimony import Identities, Testimony

_MAX_BATCHES_AHEAD = 64
_AIMED_BYTES = 1 << 20
# Well past what an honest ship sends without a boundary.
_MAX_BYTES = 8 * WHOLE_TRANSACTION_BYTES


async def receive(session: Session, node: str, batch: Batch, body: bytes) -> int:
    """Stores a batch, in any order and any number of times. Gives the seq up to which nothing is missing."""
    stream, changes = Stream(node, batch.epoch, MAIN), batch.changes
    if changes[-1].seq - changes[0].seq + 1 != len(changes):
        raise wire.BadBatchError("The batch skips a change.")
    named = list({change.assignment for change in changes})
    if await session.value("count_own_assignments", node, named) != len(named):
        raise NotAuthorisedError(f"The batch names a rule that was never given to {node}.")
    received, ready, _ = await session.one("lock_stream", *stream) or (0, 0, 0)
    if changes[-1].seq <= received:
        return int(received)
    await _store(session, stream, batch, body)
    ahead = 0
    for first_seq, last_seq, boundary, _ in await session.all("batches_beyond", *stream, received):
        if first_seq <= received + 1:
            received, ready = max(received, last_seq), max(ready, boundary)
        else:
            ahead += 1
    if ahead > _MAX_BATCHES_AHEAD and changes[0].seq > received:
        raise HawserError(f"Too many batches wait behind a gap. Send from change {received + 1}.")
    await session.run("advance_received", *stream, received, ready)
    await session.notify(Channel.INBOX, node)
    return int(received)


async def _store(session: Session, stream: Stream, batch: Batch, body: bytes) -> None:
    changes = batch.changes
    named = list(dict.fromkeys(change.assignment for change in changes))
    span = changes[0].seq, changes[-1].seq
    await session.run("store_batch", *stream, *span, batch.boundary, batch.size_bytes, named, body)


async def due(session: Session, shard: int, shards: int) -> dict[Stream, float]:
    """Streams with work, and in how many seconds each may be tried."""
    return {Stream(*row[:3]): row["in_seconds"] for row in await session.all("due_streams", shard, shards)}


async def next_load(session: Session, stream: Stream, plans: Plans) -> Load | None:
    ready, settled, _, held = await session.one("stream", *stream) or (0, 0, 0, [])
    through = size = 0
    for first_seq, last_seq, boundary, size_bytes in await session.all("batches_beyond", *stream, settled):
        if first_seq > ready or (through > settled and size >= _AIMED_BYTES):
            break
        size += size_bytes
        if size > _MAX_BYTES or last_seq >= ready:
            boundary = min(last_seq, ready)
        through = max(through, boundary)
    if through <= settled:
        return None
    named = await plans.get(session, [assignment for assignment, _ in held])
    waiting = [Waiting(named[each].rule.name, named[each].rule.shore_table, seq) for each, seq in held]
    return (await load_range(session, stream, settled, through, plans, waiting)).until_answered()


async def load_range(
    session: Session, stream: Stream, after_seq: int, through_seq: int, plans: Plans, waiting: Sequence[Waiting] = ()
) -> Load:
    runs = []
    last = after_seq
    # A batch that was cut anew after a failure overlaps its earlier form.
    for (body,) in await session.all("bodies", *stream, after_seq, through_seq):
        if run := [change for change in wire.decode(body).changes if last < change.seq <= through_seq]:
            runs.append(run)
            last = run[-1].seq
    named = await plans.get(session, {change.assignment for run in runs for change in run})
    return Load(stream, after_seq, runs, named, list(waiting))


async def covered(session: Session, load: Load, outcome: Outcome, plans: Plans) -> Load:
    """The outcome may be of an earlier try that took other changes, or of one that stopped early."""
    if outcome.seq == load.runs[-1][-1].seq:
        return load
    return await load_range(session, load.stream, load.after_seq, outcome.seq, plans)


async def settle(session: Session, load: Load, outcome: Outcome, plans: Plans, identities: Identities) -> bool:
    """Records the outcome of the changes that it covers, and moves the stream past them, unless another worker has."""
    stream = load.stream
    await session.run("lock_node", stream.origin)
    received, _, settled = await session.one("lock_stream", *stream) or (0, 0, 0)
    if settled != load.after_seq:
        return False
    if not settled <= outcome.seq <= received:
        raise HawserError(
            f"The shore's MySQL has applied {stream.origin}'s changes up to {outcome.seq}, but PostgreSQL says "
            f"{settled}. Was one of them restored from a backup?"
        )
    if outcome.seq == settled:
        return True
    await session.run("settle_stream", *stream, outcome.seq)
    finished, held = load.split(outcome)
    await _hold(session, stream, held)
    await session.run("trim_inbox", *stream, outcome.seq)
    await Settling(Testimony(session, plans, stream, identities), load, outcome).record(finished)
    if stream.name != MAIN and finished:
        # Others may have waited for these changes.
        await session.run("retry_held_streams", *stream)
    await session.notify(Channel.NEWS, stream.origin)
    return True


async def _hold(session: Session, origin: Stream, held: Mapping[str, list[list[Change]]]) -> None:
    for rule, runs in held.items():
        stream = origin._replace(name=HELD_PREFIX + rule)
        await session.run("extend_held_stream", *stream, runs[-1][-1].seq)
        for run in runs:
            body = wire.encode(Batch(stream.epoch, run[-1].seq if run is runs[-1] else 0, run))
            await _store(session, stream, wire.decode(body), body)


async def failures(session: Session, stream: Stream) -> int:
    row = await session.one("stream", *stream)
    return int(row["failures"]) if row else 0


async def note_failure(session: Session, stream: Stream, reason: str, retry_in_seconds: float) -> None:
    await session.run("note_failure", *stream, reason, timedelta(seconds=retry_in_seconds))
