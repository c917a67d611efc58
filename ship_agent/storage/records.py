"""The state records: what the ship remembers beside its changes. Each is stored whole, as JSON, under its `KEY`.

Ships have these keys and the fields' JSON names on disk, so neither may change. A new field needs a default.
"""

from datetime import datetime
from typing import ClassVar

from pydantic import BaseModel, Field

from hawser.core.base.errors import Problem
from hawser.core.base.fields import AliasedModel
from hawser.core.link.eta import Throughput
from hawser.core.link.protocol import Alarm, Backlog, CaptureStatus, ExpiryCount, LoadingRule
from hawser.core.rows.changes import OvertakenChanges
from hawser.core.rows.interleaving import KeyShare
from hawser.core.rows.schema import Table


class Credentials(BaseModel):
    """The ship's identity, and its token for the gateway."""

    KEY: ClassVar[str] = "Credentials"

    state_id: str = ""
    """A random name for this state. Enrolling with another one starts a new epoch."""
    node: str = ""
    epoch: int = 0
    token: str = ""
    next_token: str = ""
    """The token that is being registered. It is saved before it is sent, in case the shore's answer is lost."""


class PendingRecovery(BaseModel):
    """A recovery that is under way."""

    KEY: ClassVar[str] = "Renewal"

    state_id: str = ""
    token: str = ""
    """The new epoch's token. It and `state_id` are saved before they are sent, in case the shore's answer is lost."""
    capture_due: bool = False
    """Whether the new epoch has begun, and the capture has yet to be started afresh."""


class ActiveRule(BaseModel):
    """An assignment that the ship runs."""

    source: Table
    """The shape of the rule's table on the ship, as of intake's cursor."""
    position: str = ""
    """The source position of the marker that activated it."""


class ActiveRules(BaseModel):
    """The ship's answer to the shore's offer of rules. Each dict is keyed by assignment."""

    KEY: ClassVar[str] = "ActiveRules"

    revision: int = 0
    """The revision of the offer that this answers."""
    rules: dict[int, ActiveRule] = {}
    refused: dict[int, list[Problem]] = {}
    unfit: dict[int, str] = {}
    """The active assignments that their table no longer suits, each with the reason."""
    halted: dict[int, str] = {}
    """The active assignments whose table has had an uncaptured write, each with the reason."""

    @property
    def blocked(self) -> dict[int, str]:
        return self.halted | self.unfit


class TriggerWarnings(BaseModel):
    """The warnings about the ship's triggers, for the rule versions that it runs or has been offered."""

    KEY: ClassVar[str] = "TriggerWarnings"

    by_assignment: dict[int, list[Problem]] = {}


class StagedRules(BaseModel):
    """The rules that take effect when intake reaches the activation marker with this note."""

    KEY: ClassVar[str] = "Staged"

    note: str = ""
    rules: ActiveRules = ActiveRules()


class LatestOffer(BaseModel):
    """The rules and the barrier that the shore last asked for."""

    KEY: ClassVar[str] = "Offer"

    revision: int = 0
    wanted: list[int] = []
    """The assignments that the ship should run."""
    barrier: int = 0
    key_share: KeyShare | None = None


class ShipSnapshots(AliasedModel):
    """What the ship knows of the shore's snapshots."""

    KEY: ClassVar[str] = "Snapshots"

    last_chunk_request: int = Field(0, alias="last_ask")
    """The number of the last chunk request that the ship has stored."""
    loading: list[LoadingRule] = []
    """The rules whose ends are not yet in step."""
    loading_tag: int = 0
    """The shore's tag for that list. Each poll names it, so that the list is sent only when it has changed."""


class ResultProgress(AliasedModel):
    """How far the ship has stored the shore's results."""

    KEY: ClassVar[str] = "Progress"

    results: int = 0
    rejected: int = 0
    """This and `results` are the shore's counters, from the last poll response that had results."""
    state_is_copy: bool = Field(False, alias="overtaken")
    """Whether the state is an old copy or a clone: the shore has changes that it never made, under its next seqs."""


class HeartbeatNumbering(BaseModel):
    """The numbering of the ship's heartbeats. See hawser/core/link/restore_detection.py."""

    KEY: ClassVar[str] = "Reported"

    acknowledged: int = 0
    """The number of the last heartbeat that the shore has acknowledged."""
    next_tag: str = ""
    """The random tag of the next heartbeat."""


class EncodedBatch(AliasedModel):
    """Describes a batch that was encoded once, and is sent until the shore has it. Its bytes are stored apart."""

    number: int
    """The key of its bytes in SQLite."""
    assignment: int
    seq: int
    """This and `assignment` are those of its first change. With `crc`, they name the batch to the shore."""
    crc: int
    size_bytes: int
    last_seqs: dict[str, int] = Field(alias="ends")
    """The last seq of each of its rules."""
    shares: dict[str, float]
    """Each rule's fraction of its bytes, for the usage figures."""
    light: bool
    """Whether it was built from light parts only, and so may be sent outside the transfer window."""
    uploaded_bytes: int = Field(0, alias="have")
    """How many of its bytes the shore has, without a gap, by the last acknowledgement."""


class EncodedBatches(AliasedModel):
    """The encoded batches that the shore has not yet acknowledged, oldest first."""

    KEY: ClassVar[str] = "Parcels"

    batches: list[EncodedBatch] = Field([], alias="parcels")


class ExpiryCounts(BaseModel):
    """What each expiry order would take, by the order's id, until the shore has put that count on record."""

    KEY: ClassVar[str] = "Counted"

    expiries: dict[int, ExpiryCount] = {}


class ShoreBacklogs(BaseModel):
    """The shore's last figures for the commands that it still has for this ship, by rule."""

    KEY: ClassVar[str] = "ShoreBacklogs"

    as_of: datetime | None = None
    backlogs: dict[str, Backlog] = {}


class GaugeReadings(BaseModel):
    """The last sample of the gauges. See ship_agent/link/gauges.py."""

    KEY: ClassVar[str] = "Readings"

    ratios: dict[str, float] = {}
    """For each rule, the fraction of its backlog's bytes that is left after encoding."""
    inflows: dict[str, int] = {}
    """For each rule, the bytes a second that have lately entered the outbox."""
    record_bytes: int = 0
    """The estimated bytes in Kafka for one change."""
    kafka_bytes: int = 0
    """The estimated bytes of all records in Kafka, before compression."""
    free_disk_bytes: int | None = None
    pace_up: Throughput = Throughput()
    pace_down: Throughput = Throughput()
    alarms: list[Alarm] = []
    giving_way: dict[str, str] = {}
    """The low-priority rules that a hard quota has paused, each with the reason."""


class KafkaTrimPoint(BaseModel):
    """How far the ship's Kafka has been trimmed."""

    KEY: ClassVar[str] = "Trimmed"

    offset: int = 0
    read_bytes: int = 0
    """The bytes of all the records before that offset."""


class InboxStream(BaseModel):
    """The progress of one stream of commands: the main stream, or that of a parked rule."""

    settled: int = 0
    """The stream offset up to which its commands have been applied or parked."""
    failures: int = 0
    """The number of failed tries since it last advanced."""
    reason: str = ""
    """Why its last try failed."""


class Inbox(BaseModel):
    """How far the shore's commands have been received and applied."""

    KEY: ClassVar[str] = "Mailbox"

    received: int = 0
    """The main stream's offset of the last command that has arrived."""
    marks: dict[str, int] = {}
    """For each rule, the seq of the last command that has arrived."""
    finished: dict[str, int] = {}
    """For each rule, the seq of the last command that the applier has finished."""
    overtaken: dict[str, OvertakenChanges] = {}
    """The rules whose unfinished commands have been overtaken on the link by those of a related rule."""
    completed: dict[int, int] = {}
    """The size of each batch that has arrived whole, by number, until the shore has had its acknowledgement."""
    applied_bytes: int = 0
    """The encoded bytes of all batches that have left the main stream, for the throughput figure."""
    streams: dict[str, InboxStream] = {}


class Health(BaseModel):
    """The running client's view of its link and its capture, saved every few seconds for other commands to read."""

    KEY: ClassVar[str] = "Health"

    as_of: datetime | None = None
    last_contact: datetime | None = None
    link_error: str | None = None
    """Why the link is down, or None while it works."""
    clock_ahead_seconds: int = 0
    """How far the ship's clock is ahead of the shore's. It is 0 within the tolerance, and negative if behind."""
    retention_seconds: int | None = None
    """How long MySQL keeps its binlog, or None if that is for ever or not yet known."""
    behind_seconds: float = 0
    """How far the capture is behind the binlog's end."""
    retries: int = 0
    """The number of failures of the link."""
    last_error: str | None = None
    """The link's last error, which stays after the link works again."""
    last_error_at: datetime | None = None
    capture: CaptureStatus = CaptureStatus()
