"""The names and arguments of the activities, and of what Temporal is asked to index."""

from dataclasses import dataclass

from temporalio.common import SearchAttributeKey

TASK_QUEUE = "hawser"
LIFECYCLE_QUEUE = "hawser-lifecycles"
"""Conflicts, deliveries and snapshots come in storms, so they have a queue of their own."""
APPLY = "apply"
EMIT = "emit"
OFFER = "offer"
COUNT_ANSWERS = "count_answers"
ADVANCE_CONFLICT = "advance_conflict"
ADVANCE_DELIVERY = "advance_delivery"
ADVANCE_SNAPSHOT = "advance_snapshot"

NODE = SearchAttributeKey.for_keyword("HawserNode")
RULE = SearchAttributeKey.for_keyword_list("HawserRule")
STATE = SearchAttributeKey.for_keyword("HawserState")


@dataclass(frozen=True)
class Shift:
    """One run of a Pump's activity."""

    activity: str
    shard: int = 0
    shards: int = 1
    seconds: int = 3600


@dataclass(frozen=True)
class Answers:
    """Counts of rules on nodes."""

    active: int
    refused: int
    waiting: int


@dataclass(frozen=True)
class Standing:
    """Where a lifecycle has come to rest."""

    node: str
    rules: list[str]
    state: str
    sentence: str
    look_in_seconds: float | None
    """When to look again without a signal. None once it has ended."""
