"""The ship's inbox: the commands that it has acknowledged, until each has been applied.

These are its calls to SQLite. The logic that it shares with the shore's inbox is in hawser/core/apply/inbox.py.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import closing

import orjson

from hawser.core.apply.inbox import Settlement, choose_last_offset, decode_runs
from hawser.core.apply.streams import MAIN_STREAM, ApplyBatch, OldestParked, OvertakenRule, Stream, last_seqs
from hawser.core.base.errors import HawserError, full_stop
from hawser.core.link.protocol import DownloadFragment
from hawser.core.messages import wire
from hawser.core.messages.control import is_control_message
from hawser.core.rows.changes import Batch, OvertakenChanges
from ship_agent.storage import queries
from ship_agent.storage.plans import plan
from ship_agent.storage.records import Inbox, InboxStream
from ship_agent.storage.state import ShipState

_APPLY_BATCH_BYTES = 512 << 10


class MissedCommandsError(HawserError):
    """A batch follows commands that this state has never received."""


def acknowledgement(state: ShipState) -> dict[int, int]:
    """Returns how many bytes the ship has of each encoded batch that the shore still keeps, by the batch's number."""
    return dict(queries.partial_batches(state)) | state.get(Inbox).completed


def receive(
    state: ShipState, acknowledged: Mapping[int, int], fragments: list[DownloadFragment], body: bytes
) -> Counter[str]:
    """Stores the fragments of a poll response, and returns the bytes of the batches that they complete, by rule.

    `acknowledged` is the `acknowledgement` that the poll request had. The caller holds a transaction.
    """
    inbox, bytes_by_rule = state.get(Inbox), Counter[str]()
    if not fragments and not inbox.completed:
        return bytes_by_rule
    stored_bytes, start = acknowledgement(state), 0
    inbox.completed = {number: size for number, size in inbox.completed.items() if acknowledged.get(number) != size}
    for fragment in fragments:
        content, start = body[start : start + fragment.size_bytes], start + fragment.size_bytes
        if fragment.offset != stored_bytes.get(fragment.batch, 0) or len(content) != fragment.size_bytes:
            raise HawserError("The shore sent a fragment that does not follow what the ship has.")
        if not fragment.is_last:
            queries.insert_fragment(state, fragment.batch, fragment.offset, len(content), content)
            continue
        whole = b"".join([*(part.body for part in sorted(queries.pop_fragments(state, fragment.batch))), content])
        inbox.completed[fragment.batch] = len(whole)
        counts = _append(state, inbox, whole)
        bytes_by_rule.update({rule: len(whole) * count // counts.total() for rule, count in counts.items()})
    state.put(inbox)
    return bytes_by_rule


def _append(state: ShipState, inbox: Inbox, body: bytes) -> Counter[str]:
    """Appends an encoded batch to the main stream, and returns how many commands it has of each rule."""
    batch = wire.decode(body)
    # A new state has no mark to check.
    if any(inbox.marks.get(plan(state, assignment).rule.name, seq) < seq for assignment, seq in batch.after):
        raise MissedCommandsError
    plans = {assignment: plan(state, assignment) for assignment in {change.assignment for change in batch.changes}}
    inbox.marks |= last_seqs(batch.changes, plans)
    for overtaken in batch.overtaken:
        rule = plan(state, overtaken.assignment).rule.name
        inbox.overtaken[rule] = OvertakenChanges(*map(max, overtaken, inbox.overtaken.get(rule, overtaken)))
    _store(state, MAIN_STREAM, (inbox.received + 1, inbox.received + len(batch.changes)), batch, body)
    inbox.received += len(batch.changes)
    return Counter(plans[change.assignment].rule.name for change in batch.changes)


def _store(state: ShipState, stream: str, offsets: tuple[int, int], batch: Batch, body: bytes) -> None:
    """Stores an encoded batch. `offsets` are those of its first and last command."""
    counts = Counter(
        plan(state, change.assignment).rule.name for change in batch.changes if not is_control_message(change)
    )
    assignment, tally = batch.changes[0].assignment, orjson.dumps(counts).decode()
    queries.put_inbox_batch(state, stream, offsets[1], offsets[0], assignment, batch.size_bytes, tally, body)


def parked_streams(state: ShipState) -> dict[str, OldestParked]:
    """Returns the oldest command of each parked rule, by the name of the rule's stream."""
    streams = {}
    for name, stream in state.get(Inbox).streams.items():
        if name != MAIN_STREAM and (oldest := queries.oldest_inbox_batch(state, name)):
            rule = plan(state, oldest.assignment).rule
            streams[name] = OldestParked(rule.name, rule.ship_table, max(oldest.first_offset, stream.settled + 1))
    return streams


def is_empty(state: ShipState) -> bool:
    return not queries.oldest_inbox_batch(state, MAIN_STREAM) and not parked_streams(state)


def parked_rules(state: ShipState) -> dict[str, str]:
    """Returns the parked rules whose last try has failed, each with the reason."""
    streams = state.get(Inbox).streams
    return {oldest.rule: streams[name].reason for name, oldest in parked_streams(state).items() if streams[name].reason}


def next_batch(state: ShipState, stream: Stream) -> ApplyBatch | None:
    """Returns the stream's next commands, with the other parked and overtaken rules, or None if it has no commands."""
    inbox = state.get(Inbox)
    settled = inbox.streams.get(stream.name, InboxStream()).settled
    with closing(queries.inbox_batches(state, stream.name)) as stored:
        last_offset = choose_last_offset(((row.last_offset, row.size_bytes) for row in stored), _APPLY_BATCH_BYTES)
    if last_offset <= settled:
        return None
    parked = [oldest for name, oldest in parked_streams(state).items() if name != stream.name]
    overtaken = [
        OvertakenRule(rule, plan(state, assignment).rule.ship_table, inbox.finished.get(rule, 0), *seqs)
        for rule, (assignment, *seqs) in inbox.overtaken.items()
    ]
    return read_through(state, ApplyBatch(stream, settled, [], {}, parked, overtaken), last_offset)


def read_through(state: ShipState, batch: ApplyBatch, offset: int) -> ApplyBatch:
    """Returns the batch with the stream's commands from its `after_offset` through that offset."""
    runs = decode_runs(batch, queries.inbox_bodies(state, batch.stream.name, offset), offset)
    assignments = {change.assignment for run in runs for change in run}
    return batch._replace(runs=runs, plans={assignment: plan(state, assignment) for assignment in assignments})


def check_ledger_offset(state: ShipState, batch: ApplyBatch, offset: int) -> None:
    """Raises if MySQL's ledger is behind the batch, or is beyond the commands that the ship has received."""
    inbox = state.get(Inbox)
    received = inbox.received if batch.stream.name == MAIN_STREAM else max(inbox.marks.values())
    if not batch.after_offset <= offset <= received:
        raise HawserError(
            f"MySQL has applied commands up to {offset}, but the ship's state says {batch.after_offset}. "
            "A restore of MySQL heals by itself. If the state is an old copy, run `hawser nodes recover`."
        )


def settle(state: ShipState, settlement: Settlement) -> None:
    """Records the parked commands, and advances the stream. It stores no results: those are already in the binlog."""
    batch, offset, inbox = settlement.batch, settlement.outcome.offset, state.get(Inbox)
    inbox.finished |= last_seqs(settlement.finished, batch.plans)
    inbox.overtaken = {
        rule: changes for rule, changes in inbox.overtaken.items() if inbox.finished.get(rule, 0) < changes.last_seq
    }
    with state.transaction():
        if offset > batch.after_offset:
            inbox.streams[batch.stream.name] = InboxStream(settled=offset)
        for parked in settlement.parked_batches():
            inbox.streams.setdefault(parked.stream.name, InboxStream())
            _store(state, parked.stream.name, parked.offsets, parked.batch, parked.body)
        for stream, reason in settlement.blocked.items():
            if progress := inbox.streams.get(stream.name):
                progress.failures, progress.reason = progress.failures + 1, full_stop(reason[:1000])
        deleted_sizes = queries.delete_inbox_batches(state, batch.stream.name, offset)
        inbox.applied_bytes += sum(deleted_sizes) if batch.stream.name == MAIN_STREAM else 0
        state.put(inbox)
