"""The letters that an applier writes about the changes of one transaction."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgpack

from hawser.core.messages import chunks, control
from hawser.core.messages.chunks import Comparison
from hawser.core.messages.control import Answer, Fetch, Parcel, Progress, Verdict, is_letter, letter
from hawser.core.rows.changes import MAX_CHANGE_BYTES, SET_ASIDE, SUPERSEDED, Change, Fate, Operation
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import value_bytes
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End

_WITH_EVIDENCE = (*SET_ASIDE, Fate.EXPIRED)


class Note(NamedTuple):
    """What became of a change. A plain one that was simply applied needs none."""

    fate: Fate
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
        if end == "ship" or (plan.rule.two_way and not is_letter(change)):
            by_assignment[change.assignment].append(change)
        if note := notes.get(change.seq):
            yield from _reply(end, plan, change, note)
    for assignment, done in by_assignment.items():
        plain = [change for change in done if not is_letter(change)]
        latency_ms = max(0, now_ms - plain[0].committed_ms) if plain else 0
        progress = Progress(plans[assignment].rule.name, done[-1].seq, len(plain), latency_ms)
        yield letter(assignment, Operation.PROGRESS, (), progress)


def _reply(end: End, plan: Plan, change: Change, note: Note) -> Iterator[Change]:
    if change.operation == Operation.CHUNK:
        if control.well_formed(change):
            packed = chunks.pack(note.comparison or Comparison(chunks.failed(note.reason)))
            yield letter(change.assignment, Operation.COMPARISON, (), Parcel(control.read(Parcel, change).ask, packed))
        return
    if change.operation == Operation.FETCH:
        for key, row in note.rows:
            yield letter(change.assignment, Operation.WHOLE, key, change.about, row)._replace(fault=note.reason or None)
        return
    if end == "ship" and (note.fate != Fate.APPLIED or note.reason or is_letter(change)):
        yield from _answers(plan, change, note)
    if note.fetch:
        for key in plan.keys(change):
            yield letter(change.assignment, Operation.FETCH, key, Fetch(change.seq, int(note.fate)))
    verdict_held = change.operation == Operation.VERDICT and note.fate in (Fate.APPLIED, Fate.ALREADY)
    if end == "shore" and verdict_held and plan.rule.written_on("ship"):
        verdict = control.read(Verdict, change)
        key = tuple(msgpack.unpackb(verdict.ship_key)) if verdict.ship_key else change.key
        about, row = verdict._replace(ship_key=b"", seen_below=b""), None if note.outside_scope else change.values
        passed_on = letter(change.assignment, Operation.VERDICT, key, about, row)
        yield passed_on._replace(baseline=verdict.ship_baseline, seen=verdict.ship_seen)


def _answers(plan: Plan, change: Change, note: Note) -> Iterator[Change]:
    subject = change.about[0] if change.about and isinstance(change.about[0], int) else 0
    answer = Answer(change.seq, int(note.fate), change.operation, change.committed_ms, subject, note.reason[:1000], 0)
    if note.fate in _WITH_EVIDENCE and any(_size(row) > MAX_CHANGE_BYTES for _, row in note.rows):
        note = Note(Fate.REJECTED, "the ship's row differs, and is too large to send as evidence")
        answer = answer._replace(fate=int(note.fate), reason=note.reason)
    if note.fate not in _WITH_EVIDENCE:
        keys = plan.keys(change)[-1:] if is_letter(change) or note.fate == Fate.FETCHING else [()]
        for key in plan.keys(change) if note.reason == SUPERSEDED else keys:
            yield letter(change.assignment, Operation.ANSWER, key, answer)
        return
    if note.rival and _size(note.rival) <= MAX_CHANGE_BYTES:
        shown = answer._replace(subject=control.RIVAL)
        yield letter(change.assignment, Operation.ANSWER, note.rival[: plan.key_width], shown, note.rival)
    for key, row in note.rows:
        about: Row = answer
        if plan.rule.two_way and not is_letter(change):
            refused = plan.result(change) if key == note.rows[-1][0] else None
            if _size(row) + _size(refused) <= MAX_CHANGE_BYTES:
                about = (*answer._replace(has_refused=1), *(refused or ()))
        yield letter((note.plan or plan).assignment.id, Operation.ANSWER, key, about, row)


def _size(row: Row | None) -> int:
    return sum(map(value_bytes, row or ()))
