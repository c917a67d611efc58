"""What the ship remembers beside its changes. Each record is stored whole, as JSON, under its `KEY`.

Ships hold these keys and the fields' names on disk, so neither may change. A new field needs a default.
"""

from datetime import datetime
from typing import ClassVar

from pydantic import BaseModel, Field

from hawser.core.base.errors import Problem
from hawser.core.base.fields import AliasedModel
from hawser.core.link.eta import Pace
from hawser.core.link.protocol import Alarm, Backlog, CaptureStatus, ExpiryCount, Loading
from hawser.core.rows.changes import Overtaken
from hawser.core.rows.schema import Table


class Credentials(BaseModel):
    KEY: ClassVar[str] = "Credentials"

    state_id: str = ""
    node: str = ""
    epoch: int = 0
    token: str = ""
    next_token: str = ""
    """Saved before the shore hears of it."""


class Renewal(BaseModel):
    """A recovery that is under way."""

    KEY: ClassVar[str] = "Renewal"

    state_id: str = ""
    token: str = ""
    """Both are saved before the shore hears of them."""
    capture_due: bool = False


class ActiveRule(BaseModel):
    source: Table
    """As of the cursor."""
    position: str = ""


class ActiveRules(BaseModel):
    KEY: ClassVar[str] = "ActiveRules"

    revision: int = 0
    rules: dict[int, ActiveRule] = {}
    refused: dict[int, list[Problem]] = {}
    unfit: dict[int, str] = {}
    """Those that their table no longer suits."""
    halted: dict[int, str] = {}
    """Those whose table was written in a way that the capture could not follow."""

    @property
    def blocked(self) -> dict[int, str]:
        return self.halted | self.unfit


class StagedRules(BaseModel):
    """Rules that take effect when intake reaches the activation marker with this note."""

    KEY: ClassVar[str] = "Staged"

    note: str = ""
    rules: ActiveRules = ActiveRules()


class Offer(BaseModel):
    """What the shore last asked for."""

    KEY: ClassVar[str] = "Offer"

    revision: int = 0
    wanted: list[int] = []
    barrier: int = 0


class Snapshots(AliasedModel):
    KEY: ClassVar[str] = "Snapshots"

    last_chunk_request: int = Field(0, alias="last_ask")
    loading: list[Loading] = []
    loading_tag: int = 0


class Progress(BaseModel):
    KEY: ClassVar[str] = "Progress"

    results: int = 0
    rejected: int = 0
    overtaken: bool = False
    """The shore has had changes that this state never made, so its numbers are no longer its own."""


class Reported(BaseModel):
    """See hawser/core/link/restore_detection.py."""

    KEY: ClassVar[str] = "Reported"

    acknowledged: int = 0
    next_tag: str = ""


class EncodedBatch(BaseModel):
    """Packed once, and sent until the shore has it."""

    number: int
    assignment: int
    seq: int
    crc: int
    size_bytes: int
    ends: dict[str, int]
    """Each of its rules' last seq."""
    shares: dict[str, float]
    light: bool
    have: int = 0


class EncodedBatches(AliasedModel):
    KEY: ClassVar[str] = "Parcels"

    batches: list[EncodedBatch] = Field([], alias="parcels")


class Counted(BaseModel):
    KEY: ClassVar[str] = "Counted"

    expiries: dict[int, ExpiryCount] = {}


class ShoreBacklogs(BaseModel):
    """The commands that the shore still holds."""

    KEY: ClassVar[str] = "ShoreBacklogs"

    as_of: datetime | None = None
    backlogs: dict[str, Backlog] = {}


class Readings(BaseModel):
    """See gauges.py."""

    KEY: ClassVar[str] = "Readings"

    ratios: dict[str, float] = {}
    inflows: dict[str, int] = {}
    record_bytes: int = 0
    kafka_bytes: int = 0
    free_disk_bytes: int | None = None
    pace_up: Pace = Pace()
    pace_down: Pace = Pace()
    alarms: list[Alarm] = []
    giving_way: dict[str, str] = {}


class Trimmed(BaseModel):
    """How far Kafka has been."""

    KEY: ClassVar[str] = "Trimmed"

    offset: int = 0
    read_bytes: int = 0


class InboxStream(BaseModel):
    settled: int = 0
    failures: int = 0
    reason: str = ""
    """Why its last try failed."""


class Inbox(BaseModel):
    KEY: ClassVar[str] = "Mailbox"

    received: int = 0
    """A turn of the main stream. The next two are seqs, by rule."""
    marks: dict[str, int] = {}
    finished: dict[str, int] = {}
    overtaken: dict[str, Overtaken] = {}
    completed: dict[int, int] = {}
    """The sizes of the parcels that the shore has yet to hear are whole."""
    applied_bytes: int = 0
    streams: dict[str, InboxStream] = {}


class Health(BaseModel):
    KEY: ClassVar[str] = "Health"

    as_of: datetime | None = None
    last_contact: datetime | None = None
    link_error: str | None = None
    clock_ahead_seconds: int = 0
    retention_seconds: int = 0
    behind_seconds: float = 0
    """Of the binlog, and of the capture that reads it."""
    retries: int = 0
    last_error: str | None = None
    last_error_at: datetime | None = None
    capture: CaptureStatus = CaptureStatus()
