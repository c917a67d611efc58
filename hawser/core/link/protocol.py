"""The JSON messages between a ship and the gateway. Each side ignores fields that it does not know."""

from datetime import date
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from hawser.core.base.errors import Problem
from hawser.core.base.fields import AliasedModel, Count, Sentence
from hawser.core.link.eta import Pace
from hawser.core.link.node_config import NodeConfig
from hawser.core.rules.capabilities import FIRST_LEVEL
from hawser.core.rules.plan import Assignment
from hawser.core.rules.rules import End, Priority, QuotaAction

PREFIX = "/ship/v1"
HEARTBEAT_SECONDS = 100
OFFLINE_AFTER_SECONDS = 90
LONG_POLL_SECONDS = 50
MAX_REJECTIONS = 10

Secret = Annotated[str, Field(min_length=32, max_length=200, pattern=r"^[\w-]+$")]


class MarkerCount(BaseModel):
    """How far a ship's MySQL has come. If it has since been restored, it has a lower total or another incarnation."""

    total: Count = 0
    incarnation: Sentence = ""


class Enrolment(BaseModel):
    code: str = Field(max_length=200)
    token: Secret
    """Chosen by the ship, so that a lost answer locks nobody out: it asks again with the same token."""
    state_id: Sentence
    """Names the ship's state. Another one starts a new epoch."""
    node: Sentence = ""
    """Who that state belongs to, if it has been enrolled before."""
    client_version: Sentence
    epoch: int = Field(0, ge=0, lt=2**30)
    """The last that the ship has had, which a shore that was restored may have forgotten."""
    markers: MarkerCount = MarkerCount()
    """As its MySQL has them now."""


class Identity(BaseModel):
    node: str
    epoch: int


class NextShipToken(BaseModel):
    token: Secret


class UploadFragment(BaseModel):
    """Where a part of a ship's parcel belongs. The parcel is named by one of its changes and by its CRC-32."""

    assignment: Count
    seq: Count
    crc: Count
    offset: Count
    total: Count


class Acknowledgement(AliasedModel):
    received: dict[str, int] = {}
    """The shore has stored each of these rules' changes up to that seq."""
    have: int | None = None
    """Of a parcel that still lacks pieces, the bytes that it has without a gap."""
    delay_ms: Count = Field(0, alias="rest_ms")
    """The shore is busy, and wants no other small batch for so long, unless that is urgent."""


class Backlog(BaseModel):
    """One rule's changes at their source. Bytes are before compression."""

    captured: Count = 0
    pending_events: Count = 0
    pending_bytes: Count = 0
    ratio: float = Field(1, ge=0, le=100)
    """What compression leaves of them."""
    queue_bytes: Count = 0
    inflow: Count = 0
    """Bytes a second, lately."""
    oldest_business_time: Sentence | None = None
    newest_business_time: Sentence | None = None
    outside_events: Count = 0
    outside_bytes: Count = 0
    merged: Count = 0
    expired: Count = 0


class Alarm(BaseModel):
    """An alert of a ship, or of its backlog."""

    kind: str = Field(pattern=r"^(\w{0,20}quota_\w{1,20}|clock|binlog_expiring)$")
    rule: Sentence | None = None
    message: Sentence
    action: QuotaAction | None = None


class Usage(BaseModel):
    """Bytes on the TCP stream in one day of UTC. With a rule, those of its parcels; with none, all."""

    day: date
    rule: Sentence = ""
    up: Count = 0
    down: Count = 0


class ExpiryCount(BaseModel):
    through: Count
    changes: Count
    size_bytes: Count


CaptureState = Literal["starting", "streaming", "stalled", "failed", "blocked"]


class CaptureStatus(BaseModel):
    state: CaptureState = "starting"
    reason: Sentence | None = None
    baseline: Literal["pending", "established"] = "pending"
    """Whether the capture has found its own start in the binlog. This is not a rule's initial load."""
    baseline_position: Sentence | None = None
    source_position: Sentence | None = None
    consumer_offset: Count = 0
    notices: list[Sentence] = Field([], max_length=20)


class RulesAnswer(BaseModel):
    revision: Count = 0
    """Of the assignments that this answers."""
    active: dict[Count, Sentence] = {}
    """Assignments, each with the source position of its activation marker."""
    refused: dict[Count, list[Problem]] = {}
    blocked: dict[Count, Sentence] = {}
    """Active assignments that the ship's table no longer suits."""


class HeartbeatNumber(BaseModel):
    """See lineage.py."""

    number: Count = 0
    """One more than the reports that the shore has acknowledged in this epoch."""
    tag: str = Field("", pattern=r"^\w{0,32}$")
    """Drawn by chance for each number."""
    tried_ms: Count = 0


class Heartbeat(AliasedModel):
    """The heartbeat. `rules`, `backlogs` and `usage` hold only what changed since the last one that arrived."""

    client_version: Sentence
    capture: CaptureStatus
    heartbeat_number: HeartbeatNumber = Field(HeartbeatNumber(), alias="stamp")
    markers: MarkerCount = MarkerCount()
    """As its intake has read them."""
    overtaken: bool = False
    """The ship knows that its state is an old copy, or one of two."""
    same_notices: bool = False
    """`capture.notices` are left out, because they have not changed."""
    barrier: Count = 0
    barrier_seq: Count = 0
    """The last change that was committed before that barrier."""
    barrier_seqs: dict[Sentence, Count] = {}
    """The same for each rule, unless that change has its result."""
    received: Count = 0
    checkpoint: Count = 0
    config_revision: Count = Field(0, alias="governance")
    """The revision that it obeys."""
    retries: Count = 0
    last_error: Sentence | None = None
    last_error_at: AwareDatetime | None = None
    rules: RulesAnswer | None = None
    backlogs: dict[Sentence, Backlog] = {}
    parked: dict[Sentence, Sentence] = Field({}, alias="held")
    """The rules whose commands wait on the ship, and why."""
    giving_way: dict[Sentence, Sentence] = {}
    alarms: list[Alarm] = Field([], max_length=5000)
    pace_up: Pace = Pace()
    pace_down: Pace = Pace()
    queue_bytes: Count = 0
    free_disk_bytes: Count | None = None
    usage: list[Usage] = []
    counted: dict[Count, ExpiryCount] = {}
    """By expiry, until the shore has put it on record."""


class HeartbeatResponse(AliasedModel):
    now_ms: int
    """On the shore's clock."""
    late: bool = False
    behind: bool = False
    """With either, the report did not count."""
    recover: Literal["now", "once_sent"] | None = None
    """When the ship is to start a new epoch."""
    delay_ms: Count = Field(0, alias="rest_ms")
    """The shore is busy, and wants no report of figures alone for so long."""


class PollRequest(AliasedModel):
    """What the ship has. The gateway answers when there is more."""

    level: int = Field(FIRST_LEVEL, ge=FIRST_LEVEL, lt=2**30)
    """What its client can run. See capabilities.py."""
    reports: Count | None = None
    """How many the shore has acknowledged. None if the caller is only testing the link."""
    results: Count = 0
    """The `News.results` that it has stored."""
    rejected: Count = 0
    received: Count = 0
    commands: Count = 0
    """Each is a sum over the rules: of the last change that the shore has acknowledged, and of the last command."""
    rules_revision: Count = 0
    config_revision: Count = Field(0, alias="governance")
    last_assignment: Count = 0
    barrier: Count = 0
    partial_batches: dict[Count, Count] = Field({}, max_length=2000, alias="parcels")
    """The receive acknowledgement: how many bytes of each it has stored."""
    coming: dict[Count, Count] = Field({}, max_length=20_000)
    """How many it will have once the answer that is under way has arrived. This acknowledges nothing."""
    limit_bytes: Count = 0
    """How much of its parcels it wants. With none, it gets none."""
    credit_bytes: Count = 0
    """What may pass at once under its limit."""
    order: list[Priority] = Field(["high", "normal", "low"], max_length=3)
    giving_way: list[Sentence] = []
    figures: bool = False
    """It wants `News.backlogs`."""
    remembers: bool = False
    """It holds keys that `News.seen` could let it forget."""
    last_chunk_request: Count | None = Field(None, alias="asks")
    """The number of the last ask that it has stored. None asks for none."""
    loading: Count = 0
    """The `loading_tag` that it has."""
    wait: bool = True


class Rejection(BaseModel):
    seq: int
    rule: str
    reason: str


class RuleOffer(BaseModel):
    revision: int
    wanted: list[int]
    assignments: list[Assignment]
    """Those that the ship does not have yet, and that it should run or may get commands for."""


class Loading(BaseModel):
    """A rule whose ends are not yet in step."""

    rule: str
    since: int
    """The first assignment that this holds for."""
    source: End
    table: str
    """On the target."""
    new_rows: bool = False
    added: list[str] = []
    behind: bool = False
    lost: list[str] = []
    """The columns whose values the source of a one-way rule has lost."""


class DownloadFragment(AliasedModel):
    """Of a parcel of commands."""

    batch: int = Field(alias="parcel")
    priority: Priority
    offset: int = 0
    size_bytes: int
    is_last: bool = True


class PollResponse(AliasedModel):
    """One line of JSON. The bytes of its `slices` follow that line."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    results: int = 0
    finished: dict[str, int] = {}
    """For the rules that have had results since `Known.results`: every change up to this seq has one."""
    skipped: dict[str, tuple[int, int]] = Field({}, alias="spared")
    """For those, how many have been merged and expired in all."""
    rejected: int = 0
    rejections: list[Rejection] = []
    """The latest, if the count has changed."""
    rules: RuleOffer | None = None
    node_config: NodeConfig | None = Field(None, alias="governance")
    barrier: int = 0
    rotate: bool = False
    fragments: list[DownloadFragment] = Field([], alias="slices")
    more: list[Priority] = []
    """Those that have further commands ready."""
    backlogs: dict[str, Backlog] | None = {}
    """The commands that are still on the shore. Null if there are some, and the ship did not ask."""
    seen: dict[str, int] = {}
    """For each two-way rule, the least `seen` of any command still to come."""
    chunk_requests: list[bytes] = Field([], alias="asks")
    loading: list[Loading] | None = None
    """All of them, if they have changed."""
    loading_tag: int = 0
