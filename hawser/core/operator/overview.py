"""The operator API's models for the fleet overview, a node's history, a row's whereabouts, and rejections."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, Field

from hawser.core.base.fields import Count, Name, ShortText
from hawser.core.operator.alerts import Trouble
from hawser.core.operator.arbitration import Conflict
from hawser.core.operator.operating import Event, Flow
from hawser.core.rows.changes import Result


class FleetQuery(BaseModel):
    """Selects one page of nodes for the fleet overview."""

    search: ShortText = Field("", description="Part of a node's id, or of an attribute's value.")
    show: Literal["all", "problems", "offline"] = "all"
    limit: int = Field(50, ge=1, le=200)
    offset: Count = 0


class FleetNode(BaseModel):
    """One node in the fleet overview, with its backlog and its alert conditions."""

    id: str
    online: bool
    revoked: bool
    last_seen: datetime | None
    attributes: dict[str, str]
    pending_up: int
    pending_down: int
    troubles: list[Trouble] = Field(description="The node's few most severe alert conditions.")
    more_troubles: int


class Fleet(BaseModel):
    """The fleet overview: totals, the shore's alert conditions, and one page of the nodes that match the query."""

    total: int
    online: int
    with_problems: int = Field(description="The number of nodes with a warning or a critical alert condition.")
    awaiting_conflicts: int
    shore: list[Trouble]
    matching: int
    nodes: list[FleetNode] = Field(description="The nodes with the most severe conditions come first.")


class Sample(BaseModel):
    """A node's backlog, throughput and latency in one direction, at one time."""

    at: datetime
    direction: Literal["up", "down"]
    pending_events: int
    changes_per_second: float | None = Field(
        description="The rate at which changes got their result since the previous sample."
    )
    latency_p95: float | None = Field(description="In seconds. Null if nothing was applied.")


class Label(StrEnum):
    """The stage that a change or a command has reached."""

    TO_SEND = "to_send"
    RECEIVED = "received"
    FORWARDED = "forwarded"
    APPLIED = "applied"
    CONFLICT_RECORDED = "conflict_recorded"
    AWAITING_VERDICT = "awaiting_verdict"
    REJECTED = "rejected"
    EXPIRED = "expired"


LABEL_BY_RESULT = {
    Result.FORWARDED: Label.FORWARDED,
    Result.EXPIRED_APPROVED: Label.EXPIRED,
    **dict.fromkeys((Result.APPLIED, Result.COMMAND_APPLIED, Result.COMMAND_ALREADY_APPLIED), Label.APPLIED),
    **dict.fromkeys((Result.CONFLICT_RECORDED, Result.COMMAND_CONFLICT_REPORTED), Label.CONFLICT_RECORDED),
    **dict.fromkeys((Result.REJECTED, Result.COMMAND_REJECTED), Label.REJECTED),
}


class RowQuery(BaseModel):
    """Names one row, by its rule and its key."""

    rule: Name
    key: ShortText
    node: Name | None = None
    page: str | None = Field(None, pattern=r"^\d{1,18}\.\d{1,18}$")


class Whereabout(Event):
    """One change or command of a row, with the stage that it has reached."""

    label: Label
    workflow: str = Field(description="The id of the Temporal workflow that handles it.")


class Whereabouts(BaseModel):
    """Everything that the shore knows about one row: its changes, commands and conflicts."""

    events: list[Whereabout] = Field(description="Newest first.")
    next_page: str | None
    conflicts: list[Conflict]
    unseen: list[Flow] = Field(
        description="Flows that may hold unsent changes of this row. The shore cannot see the keys in a ship's outbox."
    )
    more_unseen: int = Field(
        description="The number of nodes with such a flow that are not listed. Name one to see it."
    )


class RejectionQuery(BaseModel):
    """Selects rejections, newest first. For the next page, give the last `number` as `before`."""

    rule: Name | None = None
    node: Name | None = None
    resent: bool = Field(False, description="Includes the rejections whose rows have been sent again.")
    limit: int = Field(50, ge=1, le=500)
    before: Count | None = None


class Rejected(Event):
    """A rejected change or command. `resent` says whether its row has been sent again."""

    number: int
    resent: bool
