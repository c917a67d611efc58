"""Changes that have no result yet, in compact segments."""

from collections import defaultdict
from contextlib import closing
from io import BytesIO

import msgpack

from hawser.core.changes import Batch, Change
from hawser.core.cursor import Cursor
from hawser.core.protocol import Backlog
from ship_agent.facts import Credentials
from ship_agent.state import State

_SEGMENT_BYTES = 16 << 10
_BATCH_CHANGES = 10_000


class OutboxWriter:
    """Lives for one transaction."""

    def __init__(self, state: State, queue_offset: int) -> None:
        self._state, self._queue_offset = state, queue_offset
        self._pending: list[tuple[int, str | None, bytes]] = []
        self._boundaries: set[int] = set()

    def add(self, rule: str | None, change: Change) -> int:
        """A letter has no rule, and is no part of a backlog."""
        packed: bytes = msgpack.packb(change)
        self._pending.append((change.seq, rule, packed))
        return len(packed)

    def mark_boundary(self, seq: int) -> None:
        if self._pending:
            self._boundaries.add(seq)
        else:
            self._state.run("mark_boundary", seq)

    def flush(self) -> None:
        # A segment ends at the last boundary, because only whole segments are sent.
        cuts = {max(self._boundaries, default=0), *(seq for seq, _, _ in self._pending[-1:])}
        start = size = 0
        for end, (seq, _, packed) in enumerate(self._pending, 1):
            size += len(packed)
            if size >= _SEGMENT_BYTES or seq in cuts:
                self._write(self._pending[start:end])
                start, size = end, 0

    def _write(self, segment: list[tuple[int, str | None, bytes]]) -> None:
        tally: defaultdict[str, list[int]] = defaultdict(lambda: [0, 0])
        for _, rule, packed in segment:
            if rule:
                tally[rule][0] += 1
                tally[rule][1] += len(packed)
        boundary = max((seq for seq, _, _ in segment if seq in self._boundaries), default=0)
        body = b"".join(packed for _, _, packed in segment)
        self._state.run("append_segment", segment[-1][0], boundary, self._queue_offset, msgpack.packb(tally), body)
        for rule, (events, size) in tally.items():
            self._state.run("add_to_backlog", rule, events, events, size)


def next_batch(state: State, after_seq: int, limit_bytes: int) -> Batch | None:
    changes: list[Change] = []
    size = last_boundary = 0
    with closing(state.run("segments", after_seq, state.get(Cursor).boundary)) as segments:
        for boundary, body in segments:
            if changes and (size + len(body) > limit_bytes or len(changes) > _BATCH_CHANGES):
                break
            changes += map(Change._make, msgpack.Unpacker(BytesIO(body), use_list=False))
            size += len(body)
            last_boundary = boundary or last_boundary
    return Batch(state.get(Credentials).epoch, last_boundary, changes, size) if changes else None


def finish(state: State, checkpoint: int) -> None:
    for (tally,) in state.run("finish_segments", checkpoint).fetchall():
        for rule, (events, size) in msgpack.unpackb(tally).items():
            state.run("add_to_backlog", rule, 0, -events, -size)


def backlogs(state: State) -> dict[str, Backlog]:
    return {
        rule: Backlog(captured=captured, pending_events=events, pending_bytes=size)
        for rule, captured, events, size in state.run("backlogs")
    }


def unneeded_before(state: State) -> int:
    """The queue offset below which every record's change has its result."""
    oldest = state.run("oldest_queue_offset").fetchone()
    return int(oldest[0]) if oldest else state.get(Cursor).offset or 0
