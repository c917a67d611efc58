"""The names and arguments of the activities, and of what Temporal is asked to index."""

from dataclasses import dataclass

from temporalio.common import SearchAttributeKey

TASK_QUEUE = "hawser"
APPLY = "apply"
TRIM_QUEUE = "trim_queue"
OFFER = "offer"
COUNT_ANSWERS = "count_answers"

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
