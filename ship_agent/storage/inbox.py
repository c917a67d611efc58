"""Commands that the ship has acknowledged, until each has been applied. A blocked rule's step out and wait."""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing

import orjson

from hawser.core.apply.streams import (
    MAIN_STREAM,
    PARKED_PREFIX,
    ApplyBatch,
    ApplyOutcome,
    OldestParked,
    OvertakenRule,
    Stream,
    between_offsets,
    last_seqs,
)
from hawser.core.base.errors import HawserError, full_stop
from hawser.core.link.protocol import DownloadFragment
from hawser.core.messages import wire
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import SHORE, Batch, OvertakenChanges
from ship_agent.storage import queries
from ship_agent.storage.plans import plan
from ship_agent.storage.records import Credentials, Inbox, InboxStream
from ship_agent.storage.state import ShipState

_AIMED_BYTES = 512 << 10


class MissedCommandsError(HawserError):
    pass


def acknowledgement(state: ShipState) -> dict[int, int]:
    """The bytes that it has of each parcel that the shore still keeps."""
    return dict(queries.partial_batches(state)) | state.get(Inbox).completed


def receive(
    state: ShipState, acknowledged: Mapping[int, int], slices: list[DownloadFragment], body: bytes
) -> Counter[str]:
    """Inside a transaction, for an answer to `acknowledgement`. Gives the bytes of the whole parcels, by rule."""
    mailbox, have, start, sizes = state.get(Inbox), acknowledgement(state), 0, Counter[str]()
    if not slices and not mailbox.completed:
        return sizes
    mailbox.completed = {parcel: size for parcel, size in mailbox.completed.items() if acknowledged.get(parcel) != size}
    for each in slices:
        piece, start = body[start : start + each.size_bytes], start + each.size_bytes
        if each.offset != have.get(each.batch, 0) or len(piece) != each.size_bytes:
            raise HawserError("The shore sent a fragment that does not follow what the ship has.")
        if not each.is_last:
            queries.insert_fragment(state, each.batch, each.offset, len(piece), piece)
            continue
        whole = b"".join([*(part.body for part in sorted(queries.pop_fragments(state, each.batch))), piece])
        mailbox.completed[each.batch] = len(whole)
        counts = _append(state, mailbox, whole)
        sizes.update({rule: len(whole) * count // counts.total() for rule, count in counts.items()})
    state.put(mailbox)
    return sizes


def _append(state: ShipState, mailbox: Inbox, body: bytes) -> Counter[str]:
    batch = wire.decode(body)
    # A new state has no mark to check.
    if any(mailbox.marks.get(plan(state, each).rule.name, seq) < seq for each, seq in batch.after):
        raise MissedCommandsError
    plans = {each: plan(state, each) for each in {change.assignment for change in batch.changes}}
    mailbox.marks |= last_seqs(batch.changes, plans)
    for overtaken in batch.overtaken:
        known = mailbox.overtaken.get(rule := plan(state, overtaken.assignment).rule.name, overtaken)
        mailbox.overtaken[rule] = OvertakenChanges(*map(max, overtaken, known))
    _store(state, MAIN_STREAM, (mailbox.received + 1, mailbox.received + len(batch.changes)), batch, body)
    mailbox.received += len(batch.changes)
    return Counter(plans[change.assignment].rule.name for change in batch.changes)


def _store(state: ShipState, name: str, turns: tuple[int, int], batch: Batch, body: bytes) -> None:
    tally = Counter(
        plan(state, change.assignment).rule.name for change in batch.changes if not is_control_message(change)
    )
    first = batch.changes[0]
    queries.put_inbox_batch(
        state, name, turns[1], turns[0], first.assignment, batch.size_bytes, orjson.dumps(tally).decode(), body
    )


def waiting(state: ShipState) -> dict[str, OldestParked]:
    """By the name of their stream."""
    found = {}
    for name, stream in state.get(Inbox).streams.items():
        if name != MAIN_STREAM and (oldest := queries.oldest_inbox_batch(state, name)):
            rule = plan(state, oldest.assignment).rule
            found[name] = OldestParked(rule.name, rule.ship_table, max(oldest.first_offset, stream.settled + 1))
    return found


def is_empty(state: ShipState) -> bool:
    return not queries.oldest_inbox_batch(state, MAIN_STREAM) and not waiting(state)


def parked_rules(state: ShipState) -> dict[str, str]:
    """The rules whose commands wait, and why."""
    streams = state.get(Inbox).streams
    return {item.rule: streams[name].reason for name, item in waiting(state).items() if streams[name].reason}


def next_load(state: ShipState, name: str) -> ApplyBatch | None:
    settled = state.get(Inbox).streams.get(name, InboxStream()).settled
    through = size = 0
    with closing(queries.inbox_batches(state, name)) as batches:
        for batch in batches:
            if size >= _AIMED_BYTES:
                break
            through, size = batch.last_offset, size + batch.size_bytes
    return _load(state, name, settled, through) if through > settled else None


def _load(state: ShipState, name: str, after_turn: int, through_turn: int) -> ApplyBatch:
    mailbox = state.get(Inbox)
    runs = [
        run
        for first_turn, body in queries.inbox_bodies(state, name, through_turn)
        if (run := between_offsets(name, first_turn, wire.decode(body).changes, after_turn, through_turn))
    ]
    plans = {each: plan(state, each) for each in {change.assignment for run in runs for change in run}}
    others = [item for stream, item in waiting(state).items() if stream != name]
    behind = [
        OvertakenRule(rule, plan(state, assignment).rule.ship_table, mailbox.finished.get(rule, 0), *seqs)
        for rule, (assignment, *seqs) in mailbox.overtaken.items()
    ]
    # The ship's epoch names the ledger row: a rebuilt ship gets again what it had not answered.
    return ApplyBatch(Stream(SHORE, state.get(Credentials).epoch, name), after_turn, runs, plans, others, behind)


def covered(state: ShipState, load: ApplyBatch, outcome: ApplyOutcome) -> ApplyBatch:
    """The outcome may be of an earlier try that took other commands, or of one that stopped early."""
    name, mailbox = load.stream.name, state.get(Inbox)
    received = mailbox.received if name == MAIN_STREAM else max(mailbox.marks.values())
    if not load.after_offset <= outcome.offset <= received:
        raise HawserError(
            f"MySQL has applied commands up to {outcome.offset}, but the ship's state says {load.after_offset}. "
            "A restore of MySQL heals by itself. If the state is an old copy, run `hawser nodes recover`."
        )
    return load if outcome.offset == load.last_offset else _load(state, name, load.after_offset, outcome.offset)


def settle(state: ShipState, load: ApplyBatch, outcome: ApplyOutcome) -> None:
    """The answers are already in the binlog, so this only moves the stream on, past the commands that it covers."""
    name, mailbox = load.stream.name, state.get(Inbox)
    finished, stepping_out = load.split(outcome)
    mailbox.finished |= last_seqs(finished, load.plans)
    mailbox.overtaken = {
        rule: it for rule, it in mailbox.overtaken.items() if mailbox.finished.get(rule, 0) < it.last_seq
    }
    with state.transaction():
        if outcome.offset > load.after_offset:
            mailbox.streams[name] = InboxStream(settled=outcome.offset)
        for rule, runs in stepping_out.items():
            mailbox.streams.setdefault(PARKED_PREFIX + rule, InboxStream())
            for run in runs:
                body = wire.encode(Batch(load.stream.epoch, run))
                _store(state, PARKED_PREFIX + rule, (run[0].seq, run[-1].seq), wire.decode(body), body)
        for rule, hold in outcome.parked.items():
            if hold.reason and (stream := mailbox.streams.get(PARKED_PREFIX + rule)):
                stream.failures, stream.reason = stream.failures + 1, full_stop(hold.reason[:1000])
        deleted_sizes = queries.delete_inbox_batches(state, name, outcome.offset)
        mailbox.applied_bytes += sum(deleted_sizes) if name == MAIN_STREAM else 0
        state.put(mailbox)
