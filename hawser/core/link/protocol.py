"""The JSON messages between a ship and the gateway. Each side ignores fields that it does not know.

The ship makes every call:

| Path      | Request                                       | Response            |
|-----------|-----------------------------------------------|---------------------|
| `enroll`  | `Enrolment`                                   | `Identity`          |
| `token`   | `NextShipToken`                               | `Identity`          |
| `batches` | An encoded batch, or a fragment of one        | `Acknowledgement`   |
| `report`  | `Heartbeat`                                   | `HeartbeatResponse` |
| `news`    | `PollRequest`, a long poll                    | `PollResponse`      |
"""

from datetime import date
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer

from hawser.core.base.errors import Problem
from hawser.core.base.fields import AliasedModel, Count, ShortText
from hawser.core.link.eta import Throughput
from hawser.core.link.node_config import NodeConfig
from hawser.core.rows.interleaving import KeyShare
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
    """How many markers a ship's MySQL has had. After a restore it has a lower total, or another incarnation."""

    total: Count = 0
    incarnation: ShortText = ""
    """A random name that changes whenever the ship finds that its MySQL was restored."""


class Enrolment(BaseModel):
    """A ship's request to register its token, with a one-time code."""

    code: str = Field(max_length=200)
    token: Secret
    """The ship chooses it, so a lost response locks nobody out: the ship asks again with the same token."""
    state_id: ShortText
    """The id of the ship's stored state. A new id starts a new epoch."""
    node: ShortText = ""
    """The node that the state belongs to, if it has been enrolled before."""
    client_version: ShortText
    epoch: int = Field(0, ge=0, lt=2**30)
    """The ship's last epoch, which a shore that was restored may have forgotten."""
    markers: MarkerCount = MarkerCount()
    """The counts that the ship's MySQL has now."""


class Identity(BaseModel):
    """The ship that a token belongs to, and its current epoch."""

    node: str
    epoch: int


class NextShipToken(BaseModel):
    """A ship's request to register the token that will replace its current one."""

    token: Secret


class UploadFragment(BaseModel):
    """The place of an uploaded byte range in its encoded batch, which is identified by one change and its CRC-32."""

    assignment: Count
    seq: Count
    crc: Count
    offset: Count
    total: Count
    """The size of the whole batch."""


class Acknowledgement(AliasedModel):
    """The gateway's response to an uploaded batch or fragment."""

    received: dict[str, int] = {}
    """By rule, the seq up to which the shore has stored its changes."""
    stored_bytes: int | None = Field(None, alias="have")
    """If the batch still lacks fragments, how many bytes from its start the shore has stored without a hole."""
    delay_ms: Count = Field(0, alias="rest_ms")
    """How long the ship must wait before its next small batch, unless that is urgent, because the shore is busy."""


class Backlog(BaseModel):
    """The figures of one rule's changes at their source. Bytes are counted before compression."""

    captured: Count = 0
    pending_events: Count = 0
    """The changes that have no result yet."""
    pending_bytes: Count = 0
    ratio: float = Field(1, ge=0, le=100)
    """The compressed size, as a share of the size before compression."""
    queue_bytes: Count = 0
    """The bytes that count against the rule's quota."""
    inflow: Count = 0
    """The recent rate of new changes, in bytes a second."""
    oldest_business_time: ShortText | None = None
    newest_business_time: ShortText | None = None
    outside_events: Count = 0
    """The changes outside the dataset window, which are not sent."""
    outside_bytes: Count = 0
    merged: Count = 0
    expired: Count = 0


class Alarm(BaseModel):
    """An alert condition about a quota, or about a site's clock, binlog or keys."""

    kind: str = Field(pattern=r"^(\w{0,20}quota_\w{1,20}|clock|binlog_expiring|keys_\w{1,20})$")
    rule: ShortText | None = None
    message: ShortText
    action: QuotaAction | None = None


class Usage(BaseModel):
    """The bytes on the TCP stream in one day (UTC): those of one rule's batches, or all of them if `rule` is empty."""

    day: date
    rule: ShortText = ""
    up: Count = 0
    down: Count = 0


class ExpiryCount(BaseModel):
    """How much of a backlog an expiry order would take."""

    through: Count
    """The last seq that was examined."""
    changes: Count
    size_bytes: Count


CaptureState = Literal["starting", "streaming", "stalled", "failed", "blocked"]


class CaptureStatus(BaseModel):
    """The state of a site's change capture, and how far it has read."""

    state: CaptureState = "starting"
    reason: ShortText | None = None
    baseline: Literal["pending", "established"] = "pending"
    """Whether the capture has found its own start in the binlog. This is not a rule's initial load."""
    baseline_position: ShortText | None = None
    source_position: ShortText | None = None
    consumer_offset: Count = 0
    notices: list[ShortText] = Field([], max_length=20)


class RulesAnswer(BaseModel):
    """What a ship has done with the assignments of a `RuleOffer`. Each mapping is by assignment."""

    revision: Count = 0
    """The revision of the offer that this answers."""
    active: dict[Count, ShortText] = {}
    """The source position of each active assignment's activation marker."""
    refused: dict[Count, list[Problem]] = {}
    blocked: dict[Count, ShortText] = {}
    """The reason for each active assignment that the ship's table no longer suits."""
    warnings: dict[Count, list[Problem]] = {}
    """The warnings about the ship's triggers, for each active assignment that has any."""


class HeartbeatNumber(BaseModel):
    """A heartbeat's place in its ship's sequence, from which `restore_detection` finds a restored or cloned end."""

    number: Count = 0
    """One more than the number of heartbeats that the shore has acknowledged in this epoch."""
    tag: str = Field("", pattern=r"^\w{0,32}$")
    """A random text that is new for each number, and the same in each try of that number."""
    tried_ms: Count = 0
    """The time of this try, on the ship's clock."""


class Heartbeat(AliasedModel):
    """A ship's periodic status. `rules`, `backlogs` and `usage` have only what changed since the last that arrived."""

    client_version: ShortText
    capture: CaptureStatus
    heartbeat_number: HeartbeatNumber = Field(HeartbeatNumber(), alias="stamp")
    markers: MarkerCount = MarkerCount()
    """The counts that the ship's intake has read."""
    state_is_copy: bool = Field(False, alias="overtaken")
    """Whether the ship has found that its state is an old copy, or one of two."""
    same_notices: bool = False
    """Whether `capture.notices` are left out because they have not changed."""
    barrier: Count = 0
    """The last barrier that the ship's intake has passed."""
    barrier_seq: Count = 0
    """The last change that was committed before that barrier."""
    barrier_seqs: dict[ShortText, Count] = {}
    """Each rule's last change before that barrier, unless that change has its result."""
    received: Count = 0
    """The seq up to which the shore has acknowledged every change."""
    checkpoint: Count = 0
    """The seq up to which every change has its result."""
    config_revision: Count = Field(0, alias="governance")
    """The revision of the node config that the ship obeys."""
    retries: Count = 0
    last_error: ShortText | None = None
    last_error_at: AwareDatetime | None = None
    rules: RulesAnswer | None = None
    backlogs: dict[ShortText, Backlog] = {}
    parked: dict[ShortText, ShortText] = Field({}, alias="held")
    """The reason for each rule whose commands are parked on the ship."""
    paused_by_quota: dict[ShortText, ShortText] = Field({}, alias="giving_way")
    """The reason for each rule that a quota has paused."""
    alarms: list[Alarm] = Field([], max_length=5000)
    throughput_up: Throughput = Field(Throughput(), alias="pace_up")
    throughput_down: Throughput = Field(Throughput(), alias="pace_down")
    queue_bytes: Count = 0
    free_disk_bytes: Count | None = None
    usage: list[Usage] = []
    counted: dict[Count, ExpiryCount] = {}
    """The count for each expiry order, by its id. The ship repeats a count until the shore has recorded it."""


class HeartbeatResponse(AliasedModel):
    """The gateway's response to a heartbeat."""

    now_ms: int
    """The time on the shore's clock."""
    late: bool = False
    """Whether the shore ignored the heartbeat as `HeartbeatOrder.LATE`."""
    behind: bool = False
    """Whether the shore ignored the heartbeat as `HeartbeatOrder.BEHIND`."""
    recover: Literal["now", "once_sent"] | None = None
    """When the ship must start a new epoch: at once, or after it has sent its backlog."""
    delay_ms: Count = Field(0, alias="rest_ms")
    """How long the ship must wait before a heartbeat that has only new figures, because the shore is busy."""


class PollRequest(AliasedModel):
    """A long poll, in which a ship says what it has. The gateway responds when the shore has something newer."""

    level: int = Field(FIRST_LEVEL, ge=FIRST_LEVEL, lt=2**30)
    """The level of the ship's client, which says what rule features it can run. See `rules.capabilities`."""
    acknowledged_heartbeats: Count | None = Field(None, alias="reports")
    """How many heartbeats the shore has acknowledged. None if the caller is only testing the link."""
    results: Count = 0
    """The last `PollResponse.results` that the ship has stored."""
    rejected: Count = 0
    """The last `PollResponse.rejected` that the ship has stored."""
    received: Count = 0
    """The sum, over the rules, of the seq of the last change that the shore has acknowledged."""
    commands: Count = 0
    """The sum, over the rules, of the seq of the last command that the ship has stored."""
    rules_revision: Count = 0
    config_revision: Count = Field(0, alias="governance")
    last_assignment: Count = 0
    barrier: Count = 0
    partial_batches: dict[Count, Count] = Field({}, max_length=2000, alias="parcels")
    """How many bytes of each batch of commands the ship has stored. This is its acknowledgement of them."""
    in_transit: dict[Count, Count] = Field({}, max_length=20_000, alias="coming")
    """How many bytes of each batch it will have once the response under way has arrived. This acknowledges nothing."""
    limit_bytes: Count = 0
    """The most bytes of commands that the ship wants in the response. With 0, it gets no commands."""
    credit_bytes: Count = 0
    """How many bytes the gateway may send at once without exceeding the ship's limit."""
    order: list[Priority] = Field(["high", "normal", "low"], max_length=3)
    """The order in which the ship wants the priorities served."""
    paused_by_quota: list[ShortText] = Field([], alias="giving_way")
    """The rules that a quota has paused."""
    wants_backlogs: bool = Field(False, alias="figures")
    """Whether the ship wants `PollResponse.backlogs`."""
    wants_seen: bool = Field(False, alias="remembers")
    """Whether the ship remembers writes of its own, which `PollResponse.seen` could let it forget."""
    last_chunk_request: Count | None = Field(None, alias="asks")
    """The number of the last chunk request that the ship has stored. With None, it gets no chunk requests."""
    loading: Count = 0
    """The last `PollResponse.loading_tag` that the ship has stored."""
    wait: bool = True
    """Whether the gateway may hold the call open until there is something new."""


class Rejection(BaseModel):
    """A ship's change that the shore has rejected."""

    seq: int
    rule: str
    reason: str


class RuleOffer(BaseModel):
    """The rule versions that the shore wants a ship to run."""

    revision: int
    wanted: list[int]
    """The ids of the assignments to run."""
    assignments: list[Assignment]
    """The assignments that the ship does not have yet, and that it should run or may get commands for."""
    key_share: KeyShare | None = None
    """The keys that the ship may generate. It is sent only if one of its rules has interleaved keys."""


class LoadingRule(BaseModel):
    """A rule whose ends are expected to differ, because an initial load or a catch-up has not finished."""

    rule: str
    since: Annotated[int | None, BeforeValidator(lambda sent: sent or None), PlainSerializer(lambda it: it or 0, int)]
    """The first assignment that this applies to. A healing applies to every assignment, and has None, sent as 0."""
    source: End
    table: str
    """The table's name on the target."""
    new_rows: bool = False
    """Whether an initial load is still to bring rows."""
    added: list[str] = []
    """The new columns that the load fills."""
    behind: bool = False
    """Whether this is a catch-up: the source has made writes that no change has reported."""
    lost: list[str] = []
    """The columns whose values the source of a one-way rule has lost."""

    @property
    def is_healing(self) -> bool:
        """Whether not even the keys of the source's unreported writes are known, as after a gap."""
        return self.since is None

    def applies_to(self, assignment: int) -> bool:
        return self.since is None or self.since <= assignment


class DownloadFragment(AliasedModel):
    """A byte range of an encoded batch of commands."""

    batch: int = Field(alias="parcel")
    priority: Priority
    offset: int = 0
    size_bytes: int
    is_last: bool = True


class PollResponse(AliasedModel):
    """What a ship lacks. It travels as one line of JSON, followed by the bytes of its `fragments`."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    results: int = 0
    """A number that rises whenever the ship's changes get results. It is left out if the ship already has it."""
    finished: dict[str, int] = {}
    """For each rule that has had results since `PollRequest.results`, the seq up to which every change has one."""
    skipped: dict[str, tuple[int, int]] = Field({}, alias="spared")
    """For the same rules, the total number of merged changes and that of expired changes."""
    rejected: int = 0
    """The total number of the ship's changes that were rejected."""
    rejections: list[Rejection] = []
    """The latest rejections, if that number has changed."""
    rules: RuleOffer | None = None
    node_config: NodeConfig | None = Field(None, alias="governance")
    barrier: int = 0
    """The latest barrier that the ship is to write into its MySQL."""
    rotate: bool = False
    """Whether the ship must replace its token."""
    fragments: list[DownloadFragment] = Field([], alias="slices")
    more: list[Priority] = []
    """The priorities that have further commands ready."""
    backlogs: dict[str, Backlog] | None = {}
    """By rule, the commands that are still on the shore. None if there are some, but the ship did not ask."""
    seen: dict[str, int] = {}
    """For each two-way rule, the lowest `seen` that any command still to come will have."""
    chunk_requests: list[bytes] = Field([], alias="asks")
    loading: list[LoadingRule] | None = None
    """All of the ship's rules that are loading, or None if that list has not changed."""
    loading_tag: int = 0
    """A checksum of `loading`."""
