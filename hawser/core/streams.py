"""Streams: the orders in which an origin's changes apply.

All changes travel in the main stream. Those of a blocked rule step out of it into a stream of their own, so that
the other rules go on, and the rule rejoins the main stream once that is empty.
"""

from typing import NamedTuple

from hawser.core.schema import TableName

MAIN = "main"
HELD_PREFIX = "held:"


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
    """What one target transaction did. A change up to `seq` is APPLIED unless it is rejected or held."""

    seq: int
    applied_ms: int
    rejected: dict[int, str]
    held: dict[str, Hold]


class Waiting(NamedTuple):
    """The oldest held change of a rule."""

    rule: str
    table: TableName
    seq: int
