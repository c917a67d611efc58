"""The operator API's models for nodes, status, waiting, results, alerts, link usage and expiry."""

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, BeforeValidator, Field, JsonValue, StringConstraints

from hawser.core.base.errors import Problem
from hawser.core.base.fields import MAX_IDS, MAX_PAGE, Count, Name, ShortText
from hawser.core.base.units import plural
from hawser.core.link.backlog_stats import BacklogFigures
from hawser.core.link.node_config import NodeSettings
from hawser.core.link.protocol import CaptureStatus
from hawser.core.operator.alerts import Alert
from hawser.core.operator.loads import Snapshot
from hawser.core.rows.changes import Result

AttributeName = Annotated[str, Field(pattern=r"^\w{1,63}$")]


class Failure(BaseModel):
    """The body of every error response. If rules were refused, `problems` lists the reasons."""

    error: str
    problems: list[Problem] = []


class Paging(BaseModel):
    """One page of a list that is in the order of names. For the next page, give the last name as `after`."""

    limit: int = Field(1000, ge=1, le=MAX_PAGE)
    after: ShortText | None = None


class NumberPaging(BaseModel):
    """One page of a list that is oldest first. For the next page, give the last number as `after`."""

    limit: int = Field(1000, ge=1, le=MAX_PAGE)
    after: Count = 0


class NewNode(BaseModel):
    """A request to add a ship. Rules can refer to its attributes as `$node.NAME`."""

    id: Name
    attributes: dict[AttributeName, ShortText] = Field({}, max_length=100)


class NodeChange(BaseModel):
    """A request to change some of a node's attributes or settings."""

    attributes: dict[AttributeName, ShortText | None] = Field(
        {}, max_length=100, description="The attributes to set. Null removes one."
    )
    settings: dict[str, JsonValue] = Field({}, description="The settings to change. Null restores a setting's default.")


class SettingsVersion(BaseModel):
    """One version of a node's settings, and who made it."""

    version: int
    settings: NodeSettings
    previous: int = Field(description="The version that a rollback goes to. 0 is the defaults.")
    author: str
    created_at: datetime


class EnrolmentCode(BaseModel):
    """The one-time code with which a ship enrols, and the id of its node."""

    id: str
    code: str
    expires_at: datetime


class Recovery(EnrolmentCode):
    """A recovery that has been ordered for a ship, which then starts a new epoch."""

    by_itself: bool = Field(description="If true, the ship needs the code only if its state is lost or corrupt.")
    epoch: int = Field(description="The epoch that ends.")


class Node(BaseModel):
    """A ship as the shore knows it: its link, its settings, its capture and its positions."""

    id: str
    online: bool
    last_seen: datetime | None
    reason: str | None
    enrolled: bool
    revoked: bool
    retired: bool
    rotation_pending: bool
    rules_pending: bool = Field(description="Whether the ship has yet to answer a change of its rules.")
    client_version: str | None
    attributes: dict[str, str]
    settings: NodeSettings
    settings_version: int
    settings_pending: bool = Field(description="Whether the ship has yet to take its settings, or its pause.")
    paused: bool
    alerts: list[str] = Field(description="The alerts that the ship itself has raised.")
    queue_bytes: int = Field(description="The size of the ship's outbox and its Kafka together.")
    free_disk_bytes: int | None
    epoch: int
    capture: CaptureStatus
    source_position: str | None
    consumer_offset: int
    received: int
    checkpoint: int
    commands_received: int
    delivery_checkpoint: int = Field(description="Every command for the ship up to this seq has its result.")


class Flow(BacklogFigures):
    """One rule on one node in one direction, with its state, its backlog and its results."""

    node: str
    rule: str
    direction: str
    version: int
    state: Literal["initializing", "active", "paused", "blocked"]
    reason: str | None
    start_position: str | None = Field(description="Where this version's changes start in the source's binlog.")
    load: Snapshot | None = Field(description="The flow's initial load, until that is done.")
    source_position: str | None
    consumer_offset: int
    checkpoint: int
    latency_p95: float | None = Field(description="Seconds from commit to applied, over recent changes.")
    last_applied_at: datetime | None
    applied: int
    rejected: int
    resent: int = Field(description="The rejected changes whose rows have been sent again.")
    last_rejection: str | None
    conflicted: int = Field(description="Changes that became evidence of a conflict.")
    open_conflicts: int = Field(description="The rule's open conflicts on this node, from either direction.")
    retries: int
    last_error: str | None


class StatusQuery(BaseModel):
    """Selects one page of nodes for the status. For the next page, give the status's `next` as `after`."""

    node: Name | None = None
    problems: bool = Field(False, description="Returns only what needs attention.")
    limit: int = Field(100, ge=1, le=1000, description="The most nodes to look at.")
    after: ShortText | None = None


class Status(BaseModel):
    """The status of the shore's capture, and of one page of nodes with their flows."""

    shore: CaptureStatus
    nodes: list[Node]
    flows: list[Flow]
    alerts: list[Alert] = Field([], description="The active alerts that no node or flow here shows.")
    next: str | None = Field(None, description="The `after` of the next page.")


class Barriers(BaseModel):
    """The progress of a wait, which the caller sends back unchanged with each call.

    It first waits for each ship's changes up to its barrier. It then waits, in rounds, for the work that they cause.
    """

    barriers: dict[Name, Count]
    rounds: Count = 0
    conflict: Count | None = Field(None, description="A round first awaits the automatic verdicts up to this conflict.")
    fence: Count | None = Field(None, description="It then awaits this marker in the shore's capture.")
    command: Count | None = Field(None, description="It last awaits the results of the commands up to this seq.")
    follow_ups: Count = 0
    retries_until: AwareDatetime | None = Field(None, description="It awaits a failed load's retry if due by then.")


class Outstanding(BaseModel):
    """What a wait is still waiting for, by node. The wait is over when `outstanding` is empty."""

    outstanding: dict[str, str]
    failed: dict[str, str] = Field({}, description="Once the wait is over: the loads that have failed, by node.")
    next: Barriers = Field(description="The body for the next call.")


class Rollback(BaseModel):
    """Names the earlier version to go back to, of a rule or of a node's settings."""

    version: Count | None = Field(
        None, description="Default: the last version that was published before the current one."
    )


class EventQuery(BaseModel):
    """Selects changes and commands, newest first. For the next page, give `next_page` as `page`."""

    rule: Name | None = None
    node: Name | None = None
    key: str | None = None
    id: ShortText | None = None
    result: Annotated[Result, BeforeValidator(str.upper)] | None = None
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    page: str | None = Field(None, pattern=r"^\d{1,18}\.\d{1,18}$")


class Event(BaseModel):
    """One change or command, with its result. It has the row's key, and none of its other values."""

    id: str
    rule: str
    rule_version: int
    node: str | None = Field(description="Null for a change of the shore that is for several ships, or for none.")
    origin: str
    direction: str
    table: str
    key: str
    new_key: str | None
    operation: str
    result: Result | None = Field(description="Null only in a row's whereabouts, while there is no result yet.")
    reason: str | None
    conflict: int | None
    absorbed_by: str | None
    baseline: str | None
    source_position: str | None = Field(
        description="Null, like `committed_at`, for a ship's change that was never sent."
    )
    business_time: str | None
    committed_at: datetime | None
    finished_at: datetime | None = Field(
        description="Null for a command, because commands' results are stored as ranges."
    )
    trace_id: str


class EventPage(BaseModel):
    """One page of changes and commands."""

    events: list[Event]
    next_page: str | None


class Justification(BaseModel):
    """The reason for an action, which the audit trail records."""

    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]


class RetirementWish(Justification):
    """A request to retire a ship for good."""

    abandon: bool = Field(False, description="Gives up whatever is unfinished.")
    dry_run: bool = False


class Retirement(BaseModel):
    """What a ship leaves unfinished when it is retired."""

    id: str
    changes: dict[str, int] = Field(
        description="The changes that are still on board, by rule, as the ship last reported."
    )
    commands: dict[str, int]
    conflicts: int
    online: bool
    last_seen: datetime | None

    @property
    def is_clear(self) -> bool:
        """Whether nothing is unfinished. A ship that has gone offline may have changes that it has not reported."""
        return not (self.changes or self.commands or self.conflicts) and (self.online or not self.last_seen)

    def __str__(self) -> str:
        def listed(counts: dict[str, int], noun: str) -> str:
            by_rule = ", ".join(f"{rule}: {count:,}" for rule, count in counts.items())
            total = plural(sum(counts.values()), noun)
            return f"{total} ({by_rule})" if counts else total

        text = f"{self.id} has {listed(self.changes, 'change')} on board, {listed(self.commands, 'command')} to get"
        text += f" and {plural(self.conflicts, 'open conflict')}."
        if self.last_seen and not self.online:
            text += f" What its crew has written since {self.last_seen:%Y-%m-%d %H:%M} UTC is not known."
        return text


class ListQuery(BaseModel):
    """One page of a list that is newest first. For the next page, give the last id as `before`."""

    rule: Name | None = None
    node: Name | None = None
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    before: Count | None = None


class AlertQuery(ListQuery):
    """Selects alerts, newest first. For the next page, give the last id as `before`."""

    kind: ShortText | None = None
    active: bool | None = None


class UsageQuery(Paging):
    """Selects link usage. For the next page, give the last day, node and rule as `after`, with commas between."""

    rule: Name | None = None
    node: Name | None = None
    since: date | None = Field(None, description="The first day. Default: a month before the last.")
    until: date | None = None


class UsageEntry(BaseModel):
    """The bytes that one rule used on one node's link in one day."""

    day: date = Field(description="In UTC.")
    node: str
    rule: str | None = Field(
        description="Null for the bytes of no rule: TLS, headers, heartbeats and failed transfers."
    )
    bytes_up: int
    bytes_down: int


class Expiring(BaseModel):
    """A request to expire a rule's old unsent changes, on one node or on all. A dry run only counts them."""

    rule: Name
    node: Name | None = None
    dry_run: bool = False


class ExpiryQuery(ListQuery):
    """Selects expiries, newest first. For the next page, give the last id as `before`."""

    id: list[Count] = Field([], max_length=MAX_IDS)


class Expiry(BaseModel):
    """The expiry of one rule's old unsent changes on one node, and its progress."""

    id: int
    node: str
    rule: str
    version: int
    direction: str
    cutoff: str = Field(description="Changes from before this business time expire.")
    state: Literal["counting", "counted", "ordered", "done"]
    changes: int | None
    size_bytes: int | None
    owner: str
    actor: str
    online: bool
    created_at: datetime
