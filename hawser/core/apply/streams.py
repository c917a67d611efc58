"""Streams: the orders in which an origin's changes apply.

All changes join the main stream as they arrive, and its turns count them. Those of a blocked rule step out of it into
a stream of their own, whose turns are their seqs. The rule rejoins the main stream once that is empty.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from hawser.core.rows.changes import KEPT, Change, Operation
from hawser.core.rows.schema import TableName
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan

MAIN = "main"
PARKED_PREFIX = "held:"
VERDICT_PREFIX = "verdict:"
"""On the shore, each verdict is a stream of one change."""
_KEY_FOLLOWS = ". Its row has the key "
_MAX_KEY_CHARS = 200


class Stream(NamedTuple):
    """Changes of one origin that apply in order."""

    origin: str
    epoch: int
    name: str


class ParkedRule(NamedTuple):
    """A rule's changes from `seq` on were not applied, and wait."""

    seq: int
    reason: str


def with_key(reason: str, key: str) -> str:
    return f"{reason}{_KEY_FOLLOWS}{key[:_MAX_KEY_CHARS]}".replace("\0", "\\0")


def without_key(reason: str) -> str:
    """Gives a hold's reason as a log or a workflow history may have it."""
    return reason.partition(_KEY_FOLLOWS)[0]


class Outcome(NamedTuple):
    """What one target transaction did. A change up to that turn is APPLIED unless it is an exception or held."""

    offset: int
    applied_ms: int
    exceptions: dict[int, tuple[int, str]]
    """Each with its `Fate`, and the reason."""
    parked: dict[str, ParkedRule]


class Waiting(NamedTuple):
    """The oldest held change of a rule."""

    rule: str
    table: TableName
    seq: int


class Behind(NamedTuple):
    """A rule that more urgent ones have overtaken on the link."""

    rule: str
    table: TableName
    finished_seq: int
    last_seq: int
    last_freeing_seq: int


class ApplyBatch(NamedTuple):
    """The changes of one target transaction, in the runs that they arrived in."""

    stream: Stream
    after_offset: int
    runs: list[list[Change]]
    plans: Mapping[int, Plan]
    waiting: Sequence[Waiting] = ()
    behind: Sequence[Behind] = ()
    automatic_verdict: bool = False
    """On the shore, it is a verdict that no person has looked at."""

    @property
    def changes(self) -> list[Change]:
        return [change for run in self.runs for change in run]

    @property
    def last_offset(self) -> int:
        return self.after_offset + sum(map(len, self.runs)) if self.stream.name == MAIN else self.runs[-1][-1].seq

    def until_answered(self) -> "ApplyBatch":
        """Ends where a letter decides how later changes are treated: it may close a conflict, or begin a catch-up."""
        about: set[tuple[str, Row]] = set()
        last_letter, keeping = 0, set()
        for count, change in enumerate(self.changes, 1):
            if change.operation == Operation.NOTICE:
                return self._first(count)
            if change.fault == KEPT:
                keeping.add(change.assignment)
            elif change.assignment in keeping:
                return self._first(count - 1)
            if change.operation in (Operation.ANSWER, Operation.WHOLE, Operation.PROGRESS):
                last_letter = count
                about.add((self.plans[change.assignment].rule.name, change.key))
            elif about and (self.plans[change.assignment].rule.name, change.key) in about:
                return self._first(last_letter)
        return self

    def _first(self, count: int) -> "ApplyBatch":
        starts = accumulate(map(len, self.runs), initial=0)
        return self._replace(runs=[run[: count - at] for run, at in zip(self.runs, starts, strict=False) if at < count])

    def split(self, outcome: Outcome) -> tuple[list[Change], dict[str, list[list[Change]]]]:
        """The changes that are finished, and for each held rule the runs that step out."""
        finished = []
        held: defaultdict[str, list[list[Change]]] = defaultdict(list)
        for run in self.runs:
            stepping_out: defaultdict[str, list[Change]] = defaultdict(list)
            for change in run:
                rule = self.plans[change.assignment].rule.name
                if rule not in outcome.parked or change.seq < outcome.parked[rule].seq:
                    finished.append(change)
                else:
                    stepping_out[rule].append(change)
            for rule, changes in stepping_out.items():
                held[rule].append(changes)
        return finished, held


def with_offsets(name: str, first_turn: int, changes: list[Change], after_turn: int, through_turn: int) -> list[Change]:
    """Of a stored batch, the changes in that range."""
    if name == MAIN:
        return changes[max(0, after_turn + 1 - first_turn) : through_turn + 1 - first_turn]
    return [change for change in changes if after_turn < change.seq <= through_turn]


def last_seqs(changes: Iterable[Change], plans: Mapping[int, Plan]) -> dict[str, int]:
    """By rule."""
    by_assignment = {change.assignment: change.seq for change in changes}
    return {plans[each].rule.name: seq for each, seq in sorted(by_assignment.items(), key=itemgetter(1))}
