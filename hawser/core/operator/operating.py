"""What the operator API takes and gives."""

from datetime import date, datetime
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field, JsonValue, StringConstraints

from hawser.core.base.errors import Problem
from hawser.core.base.fields import MAX_IDS, MAX_PAGE, AnyCase, Count, Name, Sentence
from hawser.core.base.units import counted
from hawser.core.link.backlog_stats import Figures
from hawser.core.link.node_config import NodeSettings
from hawser.core.link.protocol import CaptureStatus
from hawser.core.operator.alerts import Alert
from hawser.core.operator.loads import Snapshot
from hawser.core.rows.changes import Result
from hawser.core.rules.rules import MAX_RULES

AttributeName = Annotated[str, Field(pattern=r"^\w{1,63}$")]


class Failure(BaseModel):
    """The shape of every error."""

    error: str
    problems: list[Problem] = []


class Paging(BaseModel):
    """In the order of names. For the next page, give the last name as `after`."""

    limit: int = Field(1000, ge=1, le=MAX_PAGE)
    after: Sentence | None = None


class NumberPaging(BaseModel):
    """Oldest first. For the next page, give the last number as `after`."""

    limit: int = Field(1000, ge=1, le=MAX_PAGE)
    after: Count = 0


class NewNode(BaseModel):
    id: Name
    attributes: dict[AttributeName, Sentence] = Field({}, max_length=100)


class NodeChange(BaseModel):
    attributes: dict[AttributeName, Sentence | None] = Field({}, max_length=100, description="Null removes one.")
    settings: dict[str, JsonValue] = Field({}, description="Some of a node's `settings`. Null restores the default.")


class SettingsVersion(BaseModel):
    version: int
    settings: NodeSettings
    previous: int = Field(description="The version that a rollback goes to. 0 is the defaults.")
    author: str
    created_at: datetime


class EnrolmentCode(BaseModel):
    id: str
    code: str
    expires_at: datetime


class Recovery(EnrolmentCode):
    by_itself: bool = Field(description="The ship needs the code only if its state is lost or corrupt.")
    epoch: int = Field(description="The one that ends.")


class Node(BaseModel):
    id: str
    online: bool
    last_seen: datetime | None
    reason: str | None
    enrolled: bool
    revoked: bool
    retired: bool
    rotation_pending: bool
    rules_pending: bool = Field(description="It has yet to answer a change of its rules.")
    client_version: str | None
    attributes: dict[str, str]
    settings: NodeSettings
    settings_version: int
    settings_pending: bool = Field(description="It has yet to take its settings, or its pause.")
    paused: bool
    alerts: list[str] = Field(description="Those that the ship has raised.")
    queue_bytes: int = Field(description="Its outbox and its Kafka.")
    free_disk_bytes: int | None
    epoch: int
    capture: CaptureStatus
    source_position: str | None
    consumer_offset: int
    received: int
    checkpoint: int
    commands_received: int
    delivery_checkpoint: int = Field(description="Every command for it up to this seq has its result.")


class Flow(Figures):
    node: str
    rule: str
    direction: str
    version: int
    state: Literal["initializing", "active", "paused", "blocked"]
    reason: str | None
    start_position: str | None = Field(description="Where this version's changes start in the source's binlog.")
    load: Snapshot | None = Field(description="Its initial load, until that is done.")
    source_position: str | None
    consumer_offset: int
    checkpoint: int
    latency_p95: float | None = Field(description="Seconds from commit to applied, over recent changes.")
    last_applied_at: datetime | None
    applied: int
    rejected: int
    resent: int = Field(description="Those of the rejected whose rows have been sent again.")
    last_rejection: str | None
    conflicted: int = Field(description="Changes that became evidence of a conflict.")
    open_conflicts: int = Field(description="Of the rule on this node, whichever way they arose.")
    retries: int
    last_error: str | None


class StatusQuery(BaseModel):
    node: Name | None = None
    problems: bool = Field(False, description="Only what needs attention.")
    limit: int = Field(100, ge=1, le=1000, description="Of nodes to look at.")
    after: Sentence | None = None


class Status(BaseModel):
    shore: CaptureStatus
    nodes: list[Node]
    flows: list[Flow]
    alerts: list[Alert] = Field([], description="The active ones that no node or flow here shows.")
    next: str | None = Field(None, description="The `after` of the next page.")


class Barriers(BaseModel):
    """How far a wait has come. What follows the ships' changes is awaited in rounds."""

    barriers: dict[Name, Count]
    rounds: Count = 0
    conflict: Count | None = Field(None, description="This round awaits the automatic verdicts up to this conflict,")
    fence: Count | None = Field(None, description="then this marker on the shore,")
    command: Count | None = Field(None, description="and then the results of the commands up to this one.")
    follow_ups: Count = 0


class Outstanding(BaseModel):
    outstanding: dict[str, str]
    next: Barriers = Field(description="What to ask with next time.")


class RuleUpload(BaseModel):
    rules: list[JsonValue] = Field(description="As in a rule file.")
    dry_run: bool = False
    publish: bool = False


class StoredRule(BaseModel):
    name: str
    version: int
    changed: bool
    differences: list[str] = Field([], description="From the published version, or else from the latest.")
    consequences: list[str] = Field([], description="What publishing it does to the rows that exist.")


class Applied(BaseModel):
    rules: list[StoredRule]
    warnings: list[Problem]
    publication: int | None


class RolloutEntry(BaseModel):
    node: str
    rule: str
    wanted_version: int | None
    active_version: int | None
    state: Literal["waiting", "active", "refused"]
    problems: list[Problem]
    start_position: str | None
    online: bool
    reason: str | None = Field(None, description="Why it does not run the wanted version.")
    client_version: str | None = None
    needs_newer_client: list[str] = Field([], description="The features of the wanted version that its client lacks.")


class Publication(BaseModel):
    id: int
    versions: dict[str, int | None]
    offered: bool = Field(description="The nodes have been asked, and the shore has switched.")
    finished: bool
    warnings: list[Problem] = []
    consequences: list[str] = []
    nodes: list[RolloutEntry]
    overtaken: list[str] = Field([], description="The rules that a later publication has changed. `nodes` lacks them.")
    loads: list[Snapshot] = Field([], description="Of its rules, unless they had finished before it.")


RuleState = Literal["draft", "approved", "published", "retired"]


class RuleSummary(BaseModel):
    name: str
    version: int
    published_version: int | None
    state: RuleState
    table: str
    direction: str
    priority: str


class RuleVersion(BaseModel):
    version: int
    state: RuleState
    author: str
    approver: str | None
    created_at: datetime
    definition: dict[str, JsonValue]
    text: str = Field(description="As in a rule file.")
    differences: list[str] = Field(description="From the version before it.")


class RuleDetail(RuleSummary):
    versions: list[RuleVersion]
    consequences: list[str] = Field(description="Of publishing the latest version.")
    rollout: dict[Literal["waiting", "active", "refused"], int] = Field(description="Counts of nodes.")
    nodes: list[RolloutEntry] = Field(description="The first page of its rollout.")


class RolloutQuery(Paging):
    behind: bool = Field(False, description="Only the nodes that do not run the published version.")


class Reviewed(BaseModel):
    version: Count | None = Field(None, description="The one that was looked at. Refused if there is a newer.")


class Rollback(BaseModel):
    version: Count | None = Field(None, description="Default: the last before this one that was published.")


class DraftRequest(BaseModel):
    tables: list[Sentence] = Field(min_length=1, max_length=MAX_RULES, description="As db.table, db.* or a bare name.")
    direction: AnyCase[Literal["up", "down", "both"]] | None = None
    nodes: list[Name] = Field([], max_length=1000)
    keys_kept_apart: Sentence | None = None


class RuleDraft(BaseModel):
    text: str
    left_out: dict[str, str] = Field(description="The tables that cannot be synced, and why.")


class EventQuery(BaseModel):
    rule: Name | None = None
    node: Name | None = None
    key: str | None = None
    id: Sentence | None = None
    result: Annotated[Result, BeforeValidator(str.upper)] | None = None
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    page: str | None = Field(None, pattern=r"^\d{1,18}\.\d{1,18}$")


class Event(BaseModel):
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
    result: Result | None = Field(description="Null only among the whereabouts of a row, while it has none.")
    reason: str | None
    conflict: int | None
    absorbed_by: str | None
    baseline: str | None
    source_position: str | None = Field(description="Null for a ship's change that did not travel, as is the time.")
    business_time: str | None
    committed_at: datetime | None
    finished_at: datetime | None = Field(description="Null for a command: its results are kept as ranges.")
    trace_id: str


class EventPage(BaseModel):
    events: list[Event]
    next_page: str | None


class Justification(BaseModel):
    reason: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]


class RetirementWish(Justification):
    abandon: bool = Field(False, description="Gives up whatever is unfinished.")
    dry_run: bool = False


class Retirement(BaseModel):
    """What a ship leaves unfinished."""

    id: str
    changes: dict[str, int] = Field(description="By rule: those still on board, as it last reported.")
    commands: dict[str, int]
    conflicts: int
    online: bool
    last_seen: datetime | None

    @property
    def is_clear(self) -> bool:
        return not (self.changes or self.commands or self.conflicts) and (self.online or not self.last_seen)

    def __str__(self) -> str:
        def listed(counts: dict[str, int], noun: str) -> str:
            by_rule = ", ".join(f"{rule}: {count:,}" for rule, count in counts.items())
            return counted(sum(counts.values()), noun) + f" ({by_rule})" * bool(counts)

        text = f"{self.id} has {listed(self.changes, 'change')} on board, {listed(self.commands, 'command')} to get"
        text += f" and {counted(self.conflicts, 'open conflict')}."
        if self.last_seen and not self.online:
            text += f" What its crew has written since {self.last_seen:%Y-%m-%d %H:%M} UTC is not known."
        return text


class ListQuery(BaseModel):
    """Newest first. For the next page, give the last id as `before`."""

    rule: Name | None = None
    node: Name | None = None
    limit: int = Field(100, ge=1, le=MAX_PAGE)
    before: Count | None = None


class AlertQuery(ListQuery):
    kind: Sentence | None = None
    active: bool | None = None


class UsageQuery(Paging):
    """For the next page, give the last day, node and rule as `after`, with commas between."""

    rule: Name | None = None
    node: Name | None = None
    since: date | None = Field(None, description="Default: a month before the end.")
    until: date | None = None


class UsageEntry(BaseModel):
    day: date = Field(description="In UTC.")
    node: str
    rule: str | None = Field(description="Null for the rest: TLS, headers, heartbeats and what a failure wasted.")
    bytes_up: int
    bytes_down: int


class Expiring(BaseModel):
    rule: Name
    node: Name | None = None
    dry_run: bool = False


class ExpiryQuery(ListQuery):
    id: list[Count] = Field([], max_length=MAX_IDS)


class Expiry(BaseModel):
    id: int
    node: str
    rule: str
    version: int
    direction: str
    cutoff: str = Field(description="It takes the changes from before this business time.")
    state: Literal["counting", "counted", "ordered", "done"]
    changes: int | None
    size_bytes: int | None
    owner: str
    actor: str
    online: bool
    created_at: datetime
