"""The names under which Temporal knows Hawser's task queues, search attributes and long activities."""

import re
from dataclasses import dataclass

from temporalio.common import SearchAttributeKey

WORKFLOW_REVISION = 2
"""Raise it whenever a recorded history stops replaying. Open runs of another revision then start again."""
TASK_QUEUE = f"hawser-{WORKFLOW_REVISION}"
LIFECYCLE_QUEUE = f"hawser-lifecycles-{WORKFLOW_REVISION}"
"""Conflicts, deliveries and snapshots can start by the thousand, so they have a queue of their own."""
APPLY = "apply"
EMIT = "emit"

NODE = SearchAttributeKey.for_keyword("HawserNode")
RULE = SearchAttributeKey.for_keyword_list("HawserRule")
STATE = SearchAttributeKey.for_keyword("HawserState")


def is_of_other_revision(task_queue: str) -> bool:
    """Tells whether a task queue is Hawser's, but not this revision's. The queues of release 0.1.0 have no number."""
    is_hawsers = re.fullmatch(r"hawser(-lifecycles)?(-\d+)?", task_queue) is not None
    return is_hawsers and task_queue not in (TASK_QUEUE, LIFECYCLE_QUEUE)


@dataclass(frozen=True)
class PumpRun:
    """Says which long activity a Pump runs, on which shard of the inbox, and for how long at a time."""

    activity: str
    shard: int = 0
    shards: int = 1
    seconds: int = 3600
