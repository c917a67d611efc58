"""How far a site's intake has come. It commits with the changes that it made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from pydantic import ConfigDict, Field

from hawser.core.base.fields import AliasedModel
from hawser.core.link.protocol import CaptureState, CaptureStatus
from hawser.core.rows.changes import WHOLE_TRANSACTION_BYTES, WHOLE_TRANSACTION_CHANGES, Position
from hawser.core.rows.schema import TableName

_PLACE = (
    *("offset", "next_number", "position", "committed_ms", "transaction", "place", "origin", "torn_message", "unseen"),
    *("binlog", "restart", "rewound", "unlogged"),
    *("pulse", "pulse_ms", "fence", "marker_counts", "has_unmarked_writes", "incarnation"),
)


def describe_unlogged(databases: Sequence[str]) -> str:
    return (
        f"MySQL leaves {', '.join(databases)[:500]} out of its binlog, so no change there is captured. "
        "Remove binlog-do-db and binlog-ignore-db from my.cnf, and restart MySQL."
    )


class BinlogFile(NamedTuple):
    number: int
    server: int
    created_ms: int


class RestartPoint(NamedTuple):
    """The start of a transaction, or a place between two. The capture can be made to start there."""

    file_number: int
    offset: int
    file: str
    gtids: str


class Cursor(AliasedModel):
    KEY: ClassVar[str] = "Cursor"
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    offset: int | None = None
    read_bytes: int = 0
    """Of all the records before it."""
    position: tuple[int, int, int] = (0, 0, 0)
    baseline_position: tuple[int, int, int] | None = None
    committed_ms: int = 0
    seq: int = 0
    boundary: int = 0
    """The last seq after which the target may commit. Nothing beyond it is sent."""
    open_bytes: int = 0
    transaction: str | None = None
    place: int = 0
    """Of the last row in that transaction."""
    origin: tuple[str, int] | None = None
    """The node and epoch whose changes this transaction applies, if it is the applier's."""
    torn_message: bytes = Field(b"", alias="torn_letter")
    """The start of a letter whose rest is still to come."""
    seen: dict[str, int] = {}
    """On a ship, the last command of each rule that had been processed by here."""
    pulse: int = 0
    pulse_ms: int = 0
    fence: int = 0
    barrier: int = 0
    barrier_seq: int = 0
    barrier_seqs: dict[str, int] = {}
    """On a ship, each rule's last seq before the barrier, if it had no result then."""
    rules_generation: int = 0
    notices: dict[str, str] = {}
    unseen: tuple[int, int, int] = (0, 0, 0)
    """Of the last write that the capture could not follow."""
    next_number: int | None = None
    """That of the next record, unless the capture starts again."""
    binlog: BinlogFile | None = None
    restart: RestartPoint | None = None
    rewound: bool = False
    """The capture was sent back to `restart`, and no pulse has shown since that it misses nothing."""
    altered: list[TableName] = []
    """The source tables that DDL has named since they were last read from the catalog."""
    marker_counts: dict[str, int] = {}
    """The last that was read of each kind. A MySQL that has a lower one has gone back."""
    has_unmarked_writes: bool = False
    """Rows have been read since the last marker."""
    incarnation: str = ""
    """The last pulse's note. It changes whenever MySQL is found to have gone back."""
    gap_seqs: dict[str, int] = {}
    """On a ship, the control message that has told each rule's last gap to the shore."""
    unlogged: list[str] = []
    """The captured databases that MySQL leaves out of its binlog."""
    folds_names: bool | None = None
    """Whether MySQL has lower_case_table_names set. That cannot change once it has data."""

    def on_server(self, table: TableName) -> TableName:
        return table.folded if self.folds_names else table

    def continue_from(self, other: "Cursor") -> None:
        """Takes the place in the binlog and in Kafka of a cursor that began later."""
        for name in _PLACE:
            setattr(self, name, getattr(other, name))
        self.read_bytes += other.read_bytes

    def status(self, state: CaptureState, reason: str | None = None) -> CaptureStatus:
        if self.unlogged:
            state, reason = "failed", describe_unlogged(self.unlogged)
        return CaptureStatus(
            state=state,
            reason=reason,
            baseline="established" if self.baseline_position else "pending",
            baseline_position=self.baseline_position and str(Position(*self.baseline_position)),
            source_position=self.baseline_position and str(Position(*self.position)),
            consumer_offset=self.offset or 0,
            notices=list(self.notices.values()),
        )


@dataclass(slots=True)
class Numbering:
    """Gives out seqs, and says where the target may commit."""

    seq: int
    boundary: int
    open_bytes: int

    def take(self) -> int:
        self.seq += 1
        return self.seq

    def close(self, transaction_ends: bool) -> None:
        """Makes the last seq a boundary, if the transaction ends or has grown too large."""
        count = self.seq - self.boundary
        if count and (
            transaction_ends or count >= WHOLE_TRANSACTION_CHANGES or self.open_bytes >= WHOLE_TRANSACTION_BYTES
        ):
            self.boundary, self.open_bytes = self.seq, 0

    def save(self, cursor: Cursor) -> None:
        cursor.seq, cursor.boundary, cursor.open_bytes = self.seq, self.boundary, self.open_bytes
