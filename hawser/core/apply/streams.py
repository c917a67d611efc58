"""Streams: the orders in which a target applies one origin's changes.

Every change joins the origin's main stream when its batch arrives. Urgent batches overtake others on the link, so that
is not the order of the seqs, and a change's *offset* in the main stream counts the changes as they arrived.

When a rule is blocked on the target, its changes are *parked*: they move to a stream of their own, which is retried
while the main stream goes on. In that stream a change's offset is its seq. Once it is empty, the rule's changes use the
main stream again. Each stream has one ledger row in the target's MySQL, with the offset and outcome of its last
transaction.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from hawser.core.rows.changes import KEY_ONLY, Change, Operation
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan

MAIN_STREAM = "main"
PARKED_PREFIX = "held:"
"""The name of a parked rule's stream is this and the rule's name."""
VERDICT_PREFIX = "verdict:"
"""On the shore, each verdict is applied as a stream of one change, whose name starts with this."""
_KEY_FOLLOWS = ". Its row has the key "
_MAX_KEY_CHARS = 200


class Stream(NamedTuple):
    """A sequence of changes of one origin that are applied in order."""

    origin: str
    epoch: int
    name: str


class ParkedRule(NamedTuple):
    """The seq from which on a transaction has left a rule's changes unapplied, and why."""

    seq: int
    reason: str


STILL_PARKED = ParkedRule(0, "")
"""For a rule that was parked before the batch: all its changes in the batch wait too, for no new reason."""


def with_key(reason: str, key: str) -> str:
    """Adds the key of the row that caused it to the reason for parking a rule, or for refusing a row."""
    return f"{reason}{_KEY_FOLLOWS}{key[:_MAX_KEY_CHARS]}".replace("\0", "\\0")


def without_key(reason: str) -> str:
    """Removes what `with_key` has added, since a log or a workflow history must not show a row's key."""
    return reason.partition(_KEY_FOLLOWS)[0]


class ApplyOutcome(NamedTuple):
    """What one target transaction did. Every change up to `offset` is APPLIED, unless it is an exception or parked."""

    offset: int
    applied_ms: int
    exceptions: dict[int, tuple[int, str]]
    """By seq, the `ApplyStatus` and the reason of each change that was not simply applied."""
    parked: dict[str, ParkedRule]
    """The rules that the transaction has parked, by name."""


class OldestParked(NamedTuple):
    """The oldest parked change of a rule. Later changes of related rules may have to wait for it."""

    rule: str
    table: TableName
    seq: int


class OvertakenRule(NamedTuple):
    """A rule whose earlier changes are still on their way, because more urgent rules have overtaken it on the link."""

    rule: str
    table: TableName
    finished_seq: int
    """The rule's last change that the target has finished."""
    last_seq: int
    """The rule's last change that was overtaken."""
    last_freeing_seq: int
    """The last overtaken change that deletes or changes a key, or 0 if there is none."""


class ApplyBatch(NamedTuple):
    """The changes that one target transaction is to apply."""

    stream: Stream
    after_offset: int
    """The stream's offset before the first of these changes."""
    runs: list[list[Change]]
    """The changes, in one list for each batch that they arrived in."""
    plans: Mapping[int, Plan]
    parked: Sequence[OldestParked] = ()
    overtaken: Sequence[OvertakenRule] = ()
    automatic_verdict: bool = False
    """On the shore, whether this is a verdict that no person has looked at."""

    @property
    def changes(self) -> list[Change]:
        return [change for run in self.runs for change in run]

    @property
    def last_offset(self) -> int:
        return (
            self.after_offset + sum(map(len, self.runs)) if self.stream.name == MAIN_STREAM else self.runs[-1][-1].seq
        )

    def cut_at_dependency(self) -> "ApplyBatch":
        """Ends the batch early where the shore must record a change before it can decide the later ones.

        A NOTICE, or a change of which the source kept only the key, may begin a catch-up. An ANSWER, WHOLE or PROGRESS
        may close a conflict, which matters if a later change in the batch has the same key.
        """
        replied_keys: set[tuple[str, Row]] = set()
        kept_assignments: set[int] = set()
        through_last_reply = 0
        for count, change in enumerate(self.changes, 1):
            if change.operation == Operation.NOTICE:
                return self._first(count)
            if change.fault == KEY_ONLY:
                kept_assignments.add(change.assignment)
            elif change.assignment in kept_assignments:
                return self._first(count - 1)
            if change.operation in (Operation.ANSWER, Operation.WHOLE, Operation.PROGRESS):
                through_last_reply = count
                replied_keys.add((self.plans[change.assignment].rule.name, change.key))
            elif replied_keys and (self.plans[change.assignment].rule.name, change.key) in replied_keys:
                return self._first(through_last_reply)
        return self

    def _first(self, count: int) -> "ApplyBatch":
        """Returns the batch with only its first `count` changes."""
        starts = accumulate(map(len, self.runs), initial=0)
        return self._replace(runs=[run[: count - at] for run, at in zip(self.runs, starts, strict=False) if at < count])

    def split(self, outcome: ApplyOutcome) -> tuple[list[Change], dict[str, list[list[Change]]]]:
        """Returns the changes that the outcome has finished, and by rule the runs of changes that it has parked."""
        finished = []
        parked_runs: defaultdict[str, list[list[Change]]] = defaultdict(list)
        for run in self.runs:
            parked: defaultdict[str, list[Change]] = defaultdict(list)
            for change in run:
                rule = self.plans[change.assignment].rule.name
                if rule not in outcome.parked or change.seq < outcome.parked[rule].seq:
                    finished.append(change)
                else:
                    parked[rule].append(change)
            for rule, changes in parked.items():
                parked_runs[rule].append(changes)
        return finished, parked_runs


def last_seqs(changes: Iterable[Change], plans: Mapping[int, Plan]) -> dict[str, int]:
    """Returns the seq of each rule's last change."""
    by_assignment = {change.assignment: change.seq for change in changes}
    return {plans[assignment].rule.name: seq for assignment, seq in sorted(by_assignment.items(), key=itemgetter(1))}
