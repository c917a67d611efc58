"""Changes that have no result yet, in compact pages."""

from collections import defaultdict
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


class _Queued(NamedTuple):
    change: Change
    opens: int
    size_bytes: int
    packed: bytes


class OutboxWriter:
    """Lives for one transaction."""

    def __init__(self, state: ShipState, queue_offset: int, queue_bytes: int) -> None:
        self._state, self._record = state, (queue_offset, queue_bytes)
        self._pending: list[_Queued] = []
        self._outside: defaultdict[str, list[int]] = defaultdict(list)

    def add(self, change: Change, opens: int) -> int:
        """Gives its size."""
        packed: bytes = msgpack.packb(change)
        self._pending.append(_Queued(change, opens, len(packed), packed))
        return len(packed)

    def count_outside(self, rule: str, row: Row) -> None:
        self._outside[rule].append(row_bytes(row))

    def unfinished(self) -> dict[str, int]:
        """Each rule's last seq, unless that has its result."""
        stored = {flow.rule: flow.last_seq for flow in flows(self._state).values() if flow.finished < flow.last_seq}
        return stored | {plan(self._state, each.change.assignment).rule.name: each.change.seq for each in self._pending}

    def flush(self, boundary: int) -> None:
        for page in pages(self._pending, boundary):
            parts: defaultdict[str, list[list[_Queued]]] = defaultdict(list)
            for each in page:
                runs = parts[plan(self._state, each.change.assignment).rule.name]
                # A letter may be of an earlier version than the changes around it.
                if not runs or runs[-1][0].change.assignment != each.change.assignment:
                    runs.append([])
                runs[-1].append(each)
            for rule, runs in parts.items():
                for run in runs:
                    self._write(rule, page[-1].change.seq, page[0].opens, run)
        for rule, sizes in self._outside.items():
            queries.count_outside_window(self._state, rule, len(sizes), sum(sizes))

    def _write(self, rule: str, page: int, opens: int, run: list[_Queued]) -> None:
        assignment = run[0].change.assignment
        summary, body = summarise(plan(self._state, assignment), run), b"".join(each.packed for each in run)
        queries.insert_part(
            self._state, rule, assignment, page, opens, self._record[0], self._record[1], *summary, body
        )
        queries.insert_part_format(self._state, summary.last_seq, _PART_FORMAT.number)
        queries.count_captured(self._state, rule, summary.last_seq, summary.changes, summary.change_bytes)


def flows(state: ShipState) -> dict[str, OutboxFlow]:
    return {flow.rule: flow for flow in queries.outbox_flows(state)}


def unheard_gaps(state: ShipState) -> list[str]:
    """Names the rules of whose last gap the shore has yet to hear."""
    gap_seqs = state.get(Cursor).gap_seqs
    own = flows(state) if gap_seqs else {}
    return [rule for rule, seq in gap_seqs.items() if own[rule].finished < seq]


def read_part(state: ShipState, last_seq: int) -> list[Change]:
    number, body = queries.part_body(state, last_seq)
    _PART_FORMAT.check(number)
    return [from_fields(Change, fields) for fields in msgpack.Unpacker(BytesIO(body), use_list=False)]


def finish(state: ShipState, rule: str, through: int) -> None:
    parts = queries.delete_parts(state, rule, through)
    queries.mark_finished(state, rule, through, sum(each[0] for each in parts), sum(each[1] for each in parts))


def positions(state: ShipState) -> tuple[int, int]:
    """The seqs up to which the shore has every change, and up to which each has its result."""
    own, last = flows(state).values(), state.get(Cursor).seq

    def unbroken(marks: dict[str, int]) -> int:
        firsts = (queries.first_seq_after(state, rule, mark) for rule, mark in marks.items())
        return min((first - 1 for first in firsts if first), default=last)

    waiting = [flow for flow in own if flow.finished < flow.last_seq]
    return unbroken({it.rule: it.received for it in waiting}), unbroken({it.rule: it.finished for it in waiting})
