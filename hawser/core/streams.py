"""Streams: the orders in which an origin's changes apply.

All changes travel in the main stream. Those of a blocked rule step out of it into a stream of their own, so that
the other rules go on, and the rule rejoins the main stream once that is empty.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hawser.core.changes import Change, Operation
from hawser.core.plan import Plan
from hawser.core.schema import TableName
from hawser.core.values import Row

MAIN = "main"
HELD_PREFIX = "held:"
VERDICT_PREFIX = "verdict:"
"""On the shore, each verdict is a stream of one change."""


class Stream(NamedTuple):
    """Changes of one origin that apply in order."""

    origin: str
    epoch: int
    name: str


class Hold(NamedTuple):
    """A rule's changes from `seq` on were not applied, and wait."""

    seq: int
    reason: str


class Outcome(NamedTuple):
    """What one target transaction did. A change up to `seq` is APPLIED unless it is an exception or held."""

    seq: int
    applied_ms: int
    exceptions: dict[int, tuple[int, str]]
    """Each with its `Fate`, and the reason."""
    held: dict[str, Hold]


class Waiting(NamedTuple):
    """The oldest held change of a rule."""

    rule: str
    table: TableName
    seq: int


class Load(NamedTuple):
    """The changes of one target transaction, in the runs that they arrived in."""

    stream: Stream
    after_seq: int
    runs: list[list[Change]]
    plans: Mapping[int, Plan]
    waiting: Sequence[Waiting] = ()

    @property
    def changes(self) -> list[Change]:
        return [change for run in self.runs for change in run]

    def until_answered(self) -> "Load":
        """Ends where a letter decides how later changes are treated: it may close a conflict, or begin a catch-up."""
        about: set[tuple[str, Row]] = set()
        last_letter = 0
        for change in self.changes:
            if change.operation == Operation.NOTICE:
                return self._through(change.seq)
            if change.operation in (Operation.ANSWER, Operation.WHOLE, Operation.PROGRESS):
                last_letter = change.seq
                about.add((self.plans[change.assignment].rule.name, change.key))
            elif about and (self.plans[change.assignment].rule.name, change.key) in about:
                return self._through(last_letter)
        return self

    def _through(self, seq: int) -> "Load":
        runs = ([each for each in run if each.seq <= seq] for run in self.runs)
        return self._replace(runs=list(filter(None, runs)))

    def split(self, outcome: Outcome) -> tuple[list[Change], dict[str, list[list[Change]]]]:
        """The changes that are finished, and for each held rule the runs that step out."""
        finished = []
        held: defaultdict[str, list[list[Change]]] = defaultdict(list)
        for run in self.runs:
            stepping_out: defaultdict[str, list[Change]] = defaultdict(list)
            for change in run:
                rule = self.plans[change.assignment].rule.name
                if rule not in outcome.held or change.seq < outcome.held[rule].seq:
                    finished.append(change)
                else:
                    stepping_out[rule].append(change)
            for rule, changes in stepping_out.items():
                held[rule].append(changes)
        return finished, held
