"""Builds the control messages with which an applier replies to the changes of one transaction."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgpack

from hawser.core.apply.tolerance import DISPUTED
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
from hawser.core.rows.leaving import RETAINED, pack_update
from hawser.core.rows.values import Row
from hawser.core.rules.mapping import value_bytes
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End

_WITH_EVIDENCE = (*SET_ASIDE, ApplyStatus.EXPIRED)


class ApplyNote(NamedTuple):
    """What the applier did with a change. A plain change that was simply applied needs no note."""

    status: ApplyStatus
    reason: str = ""
    fetch: bool = False
    """Whether the source must be asked for the whole row."""
    rows: Sequence[tuple[Row, Row | None]] = ()
    """Each of the change's keys, with the row that this end has under that key."""
    comparison: Comparison | None = None
    outside_scope: bool = False
    """Whether a verdict's row is outside the ship's scope. The ship is then only told to delete its copy."""
    plan: Plan | None = None
    """The plan whose columns `rows` have, if that is a later version than the change's."""
    rival: Row | None = None
    """The ship's row that has an insert's unique key under another primary key."""
    outside_parents: Sequence[tuple[int, Row]] = ()
    """The assignment and the key of each parent that the written row lacks, and whose delete would change that row."""


def replies(
    end: End, plans: Mapping[int, Plan], changes: Sequence[Change], notes: Mapping[int, ApplyNote], now_ms: int
) -> Iterator[Change]:
    """Yields the replies to the changes that have a note (by seq), and then each assignment's PROGRESS.

    Progress comes last, so whoever reads it has read the other replies. A ship reports progress for every command. The
    shore reports it only for the plain changes of two-way rules, from which its intake derives `seen`.
    """
    by_assignment: defaultdict[int, list[Change]] = defaultdict(list)
    for change in changes:
        plan = plans[change.assignment]
        if end == "ship" or (plan.rule.two_way and not is_control_message(change)):
            by_assignment[change.assignment].append(change)
        if note := notes.get(change.seq):
            yield from _replies_to(end, plan, change, note)
    for assignment, processed in by_assignment.items():
        plain = [change for change in processed if not is_control_message(change)]
        latency_ms = max(0, now_ms - plain[0].committed_ms) if plain else 0
        progress = ProgressMessage(plans[assignment].rule.name, processed[-1].seq, len(plain), latency_ms)
        yield control_message(assignment, Operation.PROGRESS, (), progress)


def _replies_to(end: End, plan: Plan, change: Change, note: ApplyNote) -> Iterator[Change]:
    if change.operation == Operation.CHUNK:
        if control.is_well_formed(change):
            yield _comparison_message(change, note)
        return
    if change.operation == Operation.FETCH:
        for key, row in note.rows:
            whole = control_message(change.assignment, Operation.WHOLE, key, change.details, row)
            yield whole._replace(fault=note.reason or None)
        return
    if end == "ship" and (note.status != ApplyStatus.APPLIED or note.reason or is_control_message(change)):
        yield from _answers(plan, change, note)
    if note.fetch:
        for key in plan.keys(change):
            yield control_message(change.assignment, Operation.FETCH, key, FetchMessage(change.seq, int(note.status)))
    if end == "shore" and _is_verdict_due_on_ship(plan, change, note):
        yield _verdict_for_ship(plan, change, note)


def _comparison_message(chunk: Change, note: ApplyNote) -> Change:
    packed = chunks.pack(note.comparison or Comparison(chunks.failed_coverage(note.reason)))
    payload = SnapshotPayload(control.read(SnapshotPayload, chunk).request, packed)
    return control_message(chunk.assignment, Operation.COMPARISON, (), payload)


def _is_verdict_due_on_ship(plan: Plan, change: Change, note: ApplyNote) -> bool:
    took_effect = note.status in (ApplyStatus.APPLIED, ApplyStatus.ALREADY)
    return change.operation == Operation.VERDICT and took_effect and plan.rule.written_on("ship")


def _verdict_for_ship(plan: Plan, change: Change, note: ApplyNote) -> Change:
    """Returns a verdict that the shore has applied, with the key, baseline and `seen` of the ship's row."""
    verdict = control.read(VerdictMessage, change)
    key = tuple(msgpack.unpackb(verdict.ship_key)) if verdict.ship_key else change.key
    row = None if note.outside_scope else change.values
    about = verdict._replace(ship_key=b"", seen_below=b"")
    if note.outside_scope and plan.assignment.target.referenced and not verdict.new_key:
        positions = (position for position in plan.scope_positions if position >= plan.key_width)
        about = about._replace(leaving=pack_update(change.values, positions))
    message = control_message(change.assignment, Operation.VERDICT, key, about, row)
    # A client that was rolled back does not know `new_key`, and must not just replace the ship's record.
    return message._replace(baseline=DISPUTED if verdict.new_key else verdict.ship_baseline, seen=verdict.ship_seen)


def _answers(plan: Plan, command: Change, note: ApplyNote) -> Iterator[Change]:
    """Yields a ship's ANSWER messages for one command."""
    if note.status in _WITH_EVIDENCE and any(_size_bytes(row) > MAX_CHANGE_BYTES for _, row in note.rows):
        note = ApplyNote(ApplyStatus.REJECTED, "the ship's row differs, and is too large to send as evidence")
    # The first field of a VERDICT is its conflict, and that of a WHOLE is the seq that it was fetched for.
    subject = command.details[0] if command.details and isinstance(command.details[0], int) else 0
    answer = AnswerMessage(
        command.seq, int(note.status), command.operation, command.committed_ms, subject, note.reason[:1000], 0
    )
    for assignment, key in note.outside_parents:
        about_parent = answer._replace(operation=Operation.INSERT, subject=control.OUTSIDE_PARENT, reason="")
        yield control_message(assignment, Operation.ANSWER, key, about_parent)
    if note.status in _WITH_EVIDENCE:
        yield from _answers_with_evidence(plan, command, note, answer)
    else:
        for key in _keys_to_answer(plan, command, note):
            yield control_message(command.assignment, Operation.ANSWER, key, answer)


def _keys_to_answer(plan: Plan, command: Change, note: ApplyNote) -> list[Row]:
    """Returns the key of each answer that carries no row. Where the shore needs no key, the one answer has none."""
    if note.reason in (SUPERSEDED, RETAINED):
        return plan.keys(command)
    if is_control_message(command) or note.status == ApplyStatus.FETCHING:
        return plan.keys(command)[-1:]
    return [()]


def _answers_with_evidence(plan: Plan, command: Change, note: ApplyNote, answer: AnswerMessage) -> Iterator[Change]:
    """Yields an answer with the rival row, if there is one, and then one with the ship's row for each key."""
    if note.rival and _size_bytes(note.rival) <= MAX_CHANGE_BYTES:
        rival_key, rival_answer = note.rival[: plan.key_width], answer._replace(subject=control.RIVAL)
        yield control_message(command.assignment, Operation.ANSWER, rival_key, rival_answer, note.rival)
    for key, row in note.rows:
        about: Row = answer
        if plan.rule.two_way and not is_control_message(command):
            # A command that moves a row leaves none under its old key.
            refused = plan.result(command) if key == note.rows[-1][0] else None
            if _size_bytes(row) + _size_bytes(refused) <= MAX_CHANGE_BYTES:
                about = (*answer._replace(has_command_row=1), *(refused or ()))
        yield control_message((note.plan or plan).assignment.id, Operation.ANSWER, key, about, row)


def _size_bytes(row: Row | None) -> int:
    return sum(map(value_bytes, row or ()))
