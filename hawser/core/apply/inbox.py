"""The rules of an inbox, which holds a peer's acknowledged batches until the target has applied them.

Each end stores the batches still encoded, by stream and offset: a ship in SQLite, and the shore in PostgreSQL. This
module chooses and decodes the changes for the next target transaction, and works out what to record after it.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from hawser.core.apply.streams import MAIN_STREAM, PARKED_PREFIX, STILL_PARKED, ApplyBatch, ApplyOutcome, Stream
from hawser.core.messages import wire
from hawser.core.rows.changes import ApplyStatus, Batch, Change, Operation
from hawser.core.rows.values import Row


def choose_last_offset(stored: Iterable[tuple[int, int]], target_bytes: int) -> int:
    """Returns the offset at which the next apply batch ends, or 0 if nothing is stored.

    `stored` has the last offset and the size of each stored batch, oldest first. Whole batches are taken until their
    size reaches `target_bytes`.
    """
    last_offset = total_bytes = 0
    for offset, size_bytes in stored:
        last_offset, total_bytes = offset, total_bytes + size_bytes
        if total_bytes >= target_bytes:
            break
    return last_offset


def decode_runs(batch: ApplyBatch, stored: Iterable[tuple[int, bytes]], last_offset: int) -> list[list[Change]]:
    """Returns the `runs` that take the batch from its `after_offset` through `last_offset`.

    `stored` has the first offset and the body of each stored batch of the stream, oldest first.
    """
    after, decoded = batch.after_offset, ((first, wire.decode(body).changes) for first, body in stored)
    if batch.stream.name == MAIN_STREAM:
        runs = (changes[max(0, after + 1 - first) : last_offset + 1 - first] for first, changes in decoded)
    else:
        runs = ([change for change in changes if after < change.seq <= last_offset] for _, changes in decoded)
    return [run for run in runs if run]


class ParkedBatch(NamedTuple):
    """An encoded batch of changes that move to their rule's own stream."""

    stream: Stream
    offsets: tuple[int, int]
    """The offsets of its first and last change in that stream."""
    batch: Batch
    body: bytes


class Settlement:
    """What an inbox must record once the target has committed a batch. The batch ends at the outcome's offset."""

    def __init__(self, batch: ApplyBatch, outcome: ApplyOutcome) -> None:
        self.batch, self.outcome = batch, outcome
        self.finished, self._parked_runs = batch.split(outcome)
        self.may_unblock = bool(self.finished and (batch.stream.name != MAIN_STREAM or batch.overtaken))
        """Whether other parked rules may have waited for the finished changes, and so should be retried at once."""
        self.blocked = {
            self._stream_of(rule): parked.reason for rule, parked in outcome.parked.items() if parked != STILL_PARKED
        }
        """The stream of each rule that this transaction could not apply, with the reason. They back off."""

    def delivered_keys(self, rules: Collection[str]) -> dict[str, list[Row]]:
        """Returns, for those rules, each key whose last change that took effect has left it the peer's row."""
        has_row: dict[str, dict[Row, bool]] = {rule: {} for rule in rules}
        for change in self.finished if rules else ():
            plan = self.batch.plans[change.assignment]
            status, _ = self.outcome.exceptions.get(change.seq, (ApplyStatus.APPLIED, ""))
            took_effect = status in (ApplyStatus.APPLIED, ApplyStatus.ALREADY)
            if plan.rule.name in has_row and took_effect and change.operation <= Operation.VERDICT:
                has_row[plan.rule.name][plan.keys(change)[-1]] = change.operation == Operation.INSERT or bool(
                    change.values
                )
        return {rule: [key for key in own if own[key]] for rule, own in has_row.items()}

    def _stream_of(self, parked_rule: str) -> Stream:
        return self.batch.stream._replace(name=PARKED_PREFIX + parked_rule)

    def parked_batches(self) -> Iterator[ParkedBatch]:
        """Encodes the changes that the outcome has parked, for the inbox to store before it deletes the originals."""
        for rule, runs in self._parked_runs.items():
            for run in runs:
                body = wire.encode(Batch(self.batch.stream.epoch, run))
                yield ParkedBatch(self._stream_of(rule), (run[0].seq, run[-1].seq), wire.decode(body), body)
