"""The outbox: the ship's changes that have no result yet.

Changes are grouped into pages (see hawser/core/capture/pages.py), and each rule version's part of a page is one row.
Each rule's OutboxFlow says how far its changes have come.
"""

from collections import defaultdict
from collections.abc import Mapping
from io import BytesIO
from typing import NamedTuple

import msgpack

from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.capture.cursor import Cursor
from hawser.core.capture.emission import row_bytes
from hawser.core.capture.pages import pages, summarise
from hawser.core.rows.changes import Change
from hawser.core.rows.values import Row
from ship_agent.storage import queries
from ship_agent.storage.plans import plan
from ship_agent.storage.queries import OutboxFlow
from ship_agent.storage.state import ShipState

_PART_FORMAT = RecordFormat("A part of the ship's outbox", 1)


class OutboxPositions(NamedTuple):
    """How far the ship's changes have come, over all rules."""

    received: int
    """The shore has stored every change up to this seq."""
    checkpoint: int
    """Every change up to this seq has a result."""


class _BufferedChange(NamedTuple):
    """A change that is packed, and not yet written to the outbox."""

    change: Change
    opens: int
    """The last boundary before the change."""
    size_bytes: int
    packed: bytes


class OutboxWriter:
    """Collects the changes of one intake step, and writes them to the outbox. Use a new one for each transaction."""

    def __init__(self, state: ShipState, queue_offset: int, queue_bytes: int) -> None:
        """`queue_offset` is the step's first record in Kafka, and `queue_bytes` the size of all records before it."""
        self._state = state
        self._queue_offset, self._queue_bytes = queue_offset, queue_bytes
        self._buffer: list[_BufferedChange] = []
        self._outside_sizes: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, change: Change, previous_boundary: int) -> int:
        """Buffers a change, and returns its packed size."""
        packed: bytes = msgpack.packb(change)
        self._buffer.append(_BufferedChange(change, previous_boundary, len(packed), packed))
        return len(packed)

    def count_outside(self, rule: str, row: Row) -> None:
        """Counts a write that is not sent because its row is outside the rule's dataset window."""
        self._outside_sizes[rule].append(row_bytes(row))

    def unfinished_last_seqs(self) -> dict[str, int]:
        """Returns the last seq of each rule that has changes without a result, including the buffered changes."""
        stored = {flow.rule: flow.last_seq for flow in _unfinished_flows(self._state)}
        changes = (buffered.change for buffered in self._buffer)
        return stored | {plan(self._state, change.assignment).rule.name: change.seq for change in changes}

    def flush(self, boundary: int) -> None:
        """Writes the buffered changes and the counts. The caller holds a transaction."""
        for page in pages(self._buffer, boundary):
            for rule, parts in self._split_into_parts(page).items():
                for part in parts:
                    self._write_part(rule, page, part)
        for rule, sizes in self._outside_sizes.items():
            queries.count_outside_window(self._state, rule, len(sizes), sum(sizes))

    def _split_into_parts(self, page: list[_BufferedChange]) -> dict[str, list[list[_BufferedChange]]]:
        """Groups a page's changes by rule, and splits each rule's changes wherever their version changes."""
        parts_by_rule: defaultdict[str, list[list[_BufferedChange]]] = defaultdict(list)
        for buffered in page:
            parts = parts_by_rule[plan(self._state, buffered.change.assignment).rule.name]
            # A control message may be of an earlier version than the changes around it.
            if not parts or parts[-1][0].change.assignment != buffered.change.assignment:
                parts.append([])
            parts[-1].append(buffered)
        return parts_by_rule

    def _write_part(self, rule: str, page: list[_BufferedChange], part: list[_BufferedChange]) -> None:
        state, assignment = self._state, part[0].change.assignment
        page_seq, previous_boundary = page[-1].change.seq, page[0].opens
        summary = summarise(plan(state, assignment), part)
        body = b"".join(buffered.packed for buffered in part)
        queries.insert_part(
            state, rule, assignment, page_seq, previous_boundary, self._queue_offset, self._queue_bytes, *summary, body
        )
        queries.insert_part_format(state, summary.last_seq, _PART_FORMAT.number)
        queries.count_captured(state, rule, summary.last_seq, summary.changes, summary.change_bytes)


def flows(state: ShipState) -> dict[str, OutboxFlow]:
    """Returns each rule's progress and counts, by rule name."""
    return {flow.rule: flow for flow in queries.outbox_flows(state)}


def _unfinished_flows(state: ShipState) -> list[OutboxFlow]:
    return [flow for flow in queries.outbox_flows(state) if flow.finished < flow.last_seq]


def rules_with_unreported_gap(state: ShipState) -> list[str]:
    """Returns the rules whose last notice of a gap has no result from the shore yet."""
    gap_seqs = state.get(Cursor).gap_seqs
    flow_by_rule = flows(state) if gap_seqs else {}
    return [rule for rule, seq in gap_seqs.items() if flow_by_rule[rule].finished < seq]


def read_part(state: ShipState, last_seq: int) -> list[Change]:
    """Returns the changes of the part that ends with this seq. Raises if a later release wrote it in a new format."""
    part = queries.part_body(state, last_seq)
    _PART_FORMAT.check(part.format)
    return [from_fields(Change, fields) for fields in msgpack.Unpacker(BytesIO(part.body), use_list=False)]


def delete_finished(state: ShipState, rule: str, through_seq: int) -> None:
    """Deletes the rule's parts up to this seq, whose changes all have results. The caller holds a transaction."""
    parts = queries.delete_parts(state, rule, through_seq)
    changes, size_bytes = sum(part.changes for part in parts), sum(part.change_bytes for part in parts)
    queries.mark_finished(state, rule, through_seq, changes, size_bytes)


def positions(state: ShipState) -> OutboxPositions:
    unfinished, last_seq = _unfinished_flows(state), state.get(Cursor).seq

    def last_seq_without_gap(done_seqs: Mapping[str, int]) -> int:
        """Returns the seq before the first change that is beyond its rule's entry in `done_seqs`."""
        next_seqs = (queries.first_seq_after(state, rule, seq) for rule, seq in done_seqs.items())
        return min((seq - 1 for seq in next_seqs if seq is not None), default=last_seq)

    return OutboxPositions(
        received=last_seq_without_gap({flow.rule: flow.received for flow in unfinished}),
        checkpoint=last_seq_without_gap({flow.rule: flow.finished for flow in unfinished}),
    )
