"""What the operator API gives about the fleet as a whole, about a node over time, and about one row."""

from datetime import datetime
from enum import StrEnum
from typing import Literal

from pydantic import BaseModel, Field

from hawser.core.base.fields import Count, Name, Sentence
from hawser.core.operator.alerts import Trouble
from hawser.core.operator.arbitration import Conflict
from hawser.core.operator.operating import Event, Flow
from hawser.core.rows.changes import Result


class FleetQuery(BaseModel):
    search: Sentence = Field("", description="Part of a node's id, or of an attribute's value.")
    show: Literal["all", "problems", "offline"] = "all"
    limit: int = Field(50, ge=1, le=200)
    offset: Count = 0


class FleetNode(BaseModel):
    id: str
    online: bool
    revoked: bool
    last_seen: datetime | None
    attributes: dict[str, str]
    pending_up: int
    pending_down: int
    troubles: list[Trouble] = Field(description="The gravest few.")
    more_troubles: int


class Fleet(BaseModel):
    total: int
    online: int
    with_problems: int = Field(description="Nodes with a trouble that is more than a notice.")
    awaiting_conflicts: int
    shore: list[Trouble]
    matching: int
    nodes: list[FleetNode] = Field(description="The gravest first.")


class Sample(BaseModel):
    at: datetime
    direction: Literal["up", "down"]
    pending_events: int
    changes_per_second: float | None = Field(description="Those that got their result since the sample before.")
    latency_p95: float | None = Field(description="In seconds. Null if nothing was applied.")


class Label(StrEnum):
    """Where a change or a command is."""

    TO_SEND = "to_send"
    RECEIVED = "received"
    FORWARDED = "forwarded"
    APPLIED = "applied"
    CONFLICT_RECORDED = "conflict_recorded"
    AWAITING_VERDICT = "awaiting_verdict"
    REJECTED = "rejected"
    EXPIRED = "expired"


LABELS = {
    Result.FORWARDED: Label.FORWARDED,
    Result.EXPIRED_APPROVED: Label.EXPIRED,
    **dict.fromkeys((Result.APPLIED, Result.COMMAND_APPLIED, Result.COMMAND_ALREADY_APPLIED), Label.APPLIED),
    **dict.fromkeys((Result.CONFLICT_RECORDED, Result.COMMAND_CONFLICT_REPORTED), Label.CONFLICT_RECORDED),
    **dict.fromkeys((Result.REJECTED, Result.COMMAND_REJECTED), Label.REJECTED),
}


class RowQuery(BaseModel):
    rule: Name
    key: Sentence
    node: Name | None = None
    page: str | None = Field(None, pattern=r"^\d{1,18}\.\d{1,18}$")


class Whereabout(Event):
    label: Label
    workflow: str = Field(description="The id of the workflow that looks after it.")


class Whereabouts(BaseModel):
    events: list[Whereabout] = Field(description="Newest first.")
    next_page: str | None
    conflicts: list[Conflict]
    unseen: list[Flow] = Field(
        description="Flows that may hold more, to be sent. The shore cannot see the keys in a ship's outbox."
    )
    more_unseen: int = Field(description="Nodes with such a flow that are not listed. Name one to see it.")


class RejectionQuery(BaseModel):
    """Newest first. For the next page, give the last `number` as `before`."""

    rule: Name | None = None
    node: Name | None = None
    resent: bool = Field(False, description="Also those whose rows have been sent again.")
    limit: int = Field(50, ge=1, le=500)
    before: Count | None = None


class Rejected(Event):
    number: int
    resent: bool
