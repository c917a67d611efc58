"""The letters that an applier writes about the changes of one transaction."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgpack

from hawser.core.messages import chunks, control
from hawser.core.messages.chunks import Comparison
from hawser.core.messages.control import (
    AnswerMessage,
    FetchMessage,
    ProgressMessage,
    SnapshotPayload,
    VerdictMessage,
    control_message,
    is_control_message,
)
from hawser.core.rows.changes import MAX_CHANGE_BYTES, SET_ASIDE, SUPERSEDED, ApplyStatus, Change, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import value_bytes
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End

_WITH_EVIDENCE = (*SET_ASIDE, ApplyStatus.EXPIRED)


class Note(NamedTuple):
    """What became of a change. A plain one that was simply applied needs none."""

    status: ApplyStatus
    reason: str = ""
    fetch: bool = False
    rows: Sequence[tuple[Row, Row | None]] = ()
    """Each of its keys, and the row that this end holds there."""
    comparison: Comparison | None = None
    outside_scope: bool = False
    """A verdict's row is not the ship's, so the ship is only told to delete its copy."""
    plan: Plan | None = None
    """The later version whose columns `rows` have."""
    rival: Row | None = None
    """The ship's row that has an insert's unique key under another primary key."""


def replies(
    end: End, plans: Mapping[int, Plan], changes: Sequence[Change], notes: Mapping[int, Note], now_ms: int
) -> Iterator[Change]:
    """Progress comes last, so whoever reads it has read the rest."""
    by_assignment: defaultdict[int, list[Change]] = defaultdict(list)
    for change in changes:
        plan = plans[change.assignment]
        if end == "ship" or (plan.rule.two_way and not is_control_message(change)):
            by_assignment[change.assignment].append(change)
        if note := notes.get(change.seq):
            yield from _reply(end, plan, change, note)
    for assignment, done in by_assignment.items():
        plain = [change for change in done if not is_control_message(change)]
        latency_ms = max(0, now_ms - plain[0].committed_ms) if plain else 0
        progress = ProgressMessage(plans[assignment].rule.name, done[-1].seq, len(plain), latency_ms)
        yield control_message(assignment, Operation.PROGRESS, (), progress)


def _reply(end: End, plan: Plan, change: Change, note: Note) -> Iterator[Change]:
    if change.operation == Operation.CHUNK:
        if control.well_formed(change):
            packed = chunks.pack(note.comparison or Comparison(chunks.failed(note.reason)))
            yield control_message(
                change.assignment,
                Operation.COMPARISON,
                (),
                SnapshotPayload(control.read(SnapshotPayload, change).request, packed),
            )
        return
    if change.operation == Operation.FETCH:
        for key, row in note.rows:
            yield control_message(change.assignment, Operation.WHOLE, key, change.about, row)._replace(
                fault=note.reason or None
            )
        return
    if end == "ship" and (note.status != ApplyStatus.APPLIED or note.reason or is_control_message(change)):
        yield from _answers(plan, change, note)
    if note.fetch:
        for key in plan.keys(change):
            yield control_message(change.assignment, Operation.FETCH, key, FetchMessage(change.seq, int(note.status)))
    verdict_held = change.operation == Operation.VERDICT and note.status in (ApplyStatus.APPLIED, ApplyStatus.ALREADY)
    if end == "shore" and verdict_held and plan.rule.written_on("ship"):
        verdict = control.read(VerdictMessage, change)
        key = tuple(msgpack.unpackb(verdict.ship_key)) if verdict.ship_key else change.key
        about, row = verdict._replace(ship_key=b"", seen_below=b""), None if note.outside_scope else change.values
        passed_on = control_message(change.assignment, Operation.VERDICT, key, about, row)
        yield passed_on._replace(baseline=verdict.ship_baseline, seen=verdict.ship_seen)


def _answers(plan: Plan, change: Change, note: Note) -> Iterator[Change]:
    subject = change.about[0] if change.about and isinstance(change.about[0], int) else 0
    answer = AnswerMessage(
        change.seq, int(note.status), change.operation, change.committed_ms, subject, note.reason[:1000], 0
    )
    if note.status in _WITH_EVIDENCE and any(_size(row) > MAX_CHANGE_BYTES for _, row in note.rows):
        note = Note(ApplyStatus.REJECTED, "the ship's row differs, and is too large to send as evidence")
        answer = answer._replace(status=int(note.status), reason=note.reason)
    if note.status not in _WITH_EVIDENCE:
        keys = plan.keys(change)[-1:] if is_control_message(change) or note.status == ApplyStatus.FETCHING else [()]
        for key in plan.keys(change) if note.reason == SUPERSEDED else keys:
            yield control_message(change.assignment, Operation.ANSWER, key, answer)
        return
    if note.rival and _size(note.rival) <= MAX_CHANGE_BYTES:
        shown = answer._replace(subject=control.RIVAL)
        yield control_message(change.assignment, Operation.ANSWER, note.rival[: plan.key_width], shown, note.rival)
    for key, row in note.rows:
        about: Row = answer
        if plan.rule.two_way and not is_control_message(change):
            refused = plan.result(change) if key == note.rows[-1][0] else None
            if _size(row) + _size(refused) <= MAX_CHANGE_BYTES:
                about = (*answer._replace(has_refused=1), *(refused or ()))
        yield control_message((note.plan or plan).assignment.id, Operation.ANSWER, key, about, row)


def _size(row: Row | None) -> int:
    return sum(map(value_bytes, row or ()))
