"""The JSON messages between a ship and the gateway. Each side ignores fields that it does not know."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from hawser.core.errors import Problem
from hawser.core.plan import Assignment
from hawser.core.rules import End

PREFIX = "/ship/v1"
HEARTBEAT_SECONDS = 30
OFFLINE_AFTER_SECONDS = 90
LONG_POLL_SECONDS = 50
MAX_REJECTIONS = 500

Count = Annotated[int, Field(ge=0, lt=2**62)]
Sentence = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00]*$")]
Secret = Annotated[str, Field(min_length=32, max_length=200, pattern=r"^[\w-]+$")]


class Enrolment(BaseModel):
    code: str = Field(max_length=200)
    token: Secret
    """Chosen by the ship, so that a lost answer locks nobody out: it asks again with the same token."""
    state_id: Sentence
    """Names the ship's state. Another one starts a new epoch."""
    node: Sentence = ""
    """Who that state belongs to, if it has been enrolled before."""
    client_version: Sentence


class Identity(BaseModel):
    node: str
    epoch: int


class NewToken(BaseModel):
    token: Secret


class Acknowledgement(BaseModel):
    received: int
    """The shore has stored every change up to this seq."""


class Backlog(BaseModel):
    """One rule's changes on the ship."""

    captured: Count = 0
    pending_events: Count = 0
    pending_bytes: Count = 0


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


class Report(BaseModel):
    """The heartbeat. `rules` and `backlogs` hold only what changed since the last one that arrived."""

    client_version: Sentence
    capture: CaptureStatus
    barrier: Count = 0
    barrier_seq: Count = 0
    """The last change that was committed before that barrier."""
    retries: Count = 0
    last_error: Sentence | None = None
    rules: RulesAnswer | None = None
    backlogs: dict[Sentence, Backlog] = {}
    held: dict[Sentence, Sentence] = {}
    """The rules whose commands wait on the ship, and why."""


class Known(BaseModel):
    """What the ship has. The gateway answers when there is more."""

    checkpoint: Count = 0
    rules_revision: Count = 0
    last_assignment: Count = 0
    barrier: Count = 0
    commands: Count | None = None
    """The receive acknowledgement: it has stored its commands up to this seq. None asks for none."""
    limit_bytes: Count = 0
    remembers: bool = False
    """It holds keys that `News.seen` could let it forget."""
    asks: Count | None = None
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


class News(BaseModel):
    """One line of JSON. If it has `commands`, their batch follows that line."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    checkpoint: int
    """Every change up to this seq has its result: APPLIED, unless it is in `rejections`."""
    rejections: list[Rejection] = []
    rules: RuleOffer | None = None
    barrier: int = 0
    rotate: bool = False
    commands: int = 0
    """The batch holds all the ship's commands up to this seq."""
    more: bool = False
    """Further commands were left out of it."""
    seen: dict[str, int] = {}
    """For each two-way rule, the least `seen` of any command still to come."""
    asks: list[bytes] = []
    loading: list[Loading] | None = None
    """All of them, if they have changed."""
    loading_tag: int = 0
