"""The stored position of a site's intake, and the numbering of the changes that intake makes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from pydantic import ConfigDict, Field

from hawser.core.base.fields import AliasedModel
from hawser.core.link.protocol import CaptureState, CaptureStatus
from hawser.core.rows.changes import WHOLE_TRANSACTION_BYTES, WHOLE_TRANSACTION_CHANGES, Position
from hawser.core.rows.schema import TableName


def describe_unlogged(databases: Sequence[str]) -> str:
    """Returns the status reason for captured databases that MySQL leaves out of its binlog."""
    return (
        f"MySQL leaves {', '.join(databases)[:500]} out of its binlog, so no change there is captured. "
        "Remove binlog-do-db and binlog-ignore-db from my.cnf, and restart MySQL."
    )


class BinlogFile(NamedTuple):
    """The identity of a binlog file. A file that was written anew, or by another server, has a different one."""

    number: int
    server: int
    created_ms: int


class RestartPoint(NamedTuple):
    """A binlog position at which the capture can be restarted: the start of a transaction, or between two."""

    file_number: int
    offset: int
    file: str
    gtids: str


class UnfinishedMove(NamedTuple):
    """How far intake has come with the descendants of one parent's move, which take more than one step."""

    place: tuple[int, ...]
    """The `RowEvent.place` of the parent's write. The cursor stays before that write until the move is finished."""
    rank: int
    """The last branch that was begun. See hawser/site/capture/following/moves.py."""
    key: bytes
    """The packed key of the last row that is done in that branch."""


class Cursor(AliasedModel):
    """How far a site's intake has read, and what it must remember from there.

    It commits together with the changes that intake has made, so after a crash none is lost or made twice.
    """

    KEY: ClassVar[str] = "Cursor"
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    offset: int | None = None
    """The Kafka offset of the next record to read."""
    read_bytes: int = 0
    """The size of all the records before `offset`."""
    position: tuple[int, int, int] = (0, 0, 0)
    """The binlog `Position` of the last event."""
    baseline_position: tuple[int, int, int] | None = None
    """The binlog `Position` of the first row that was ever captured."""
    committed_ms: int = 0
    seq: int = 0
    """The last seq that was given to a change."""
    boundary: int = 0
    """The last seq after which the target may commit. Nothing beyond it is sent."""
    open_bytes: int = 0
    """The size of the changes beyond `boundary`."""
    transaction: str | None = None
    """The id of the last event's transaction."""
    place: int = 0
    """The last row's number within that transaction."""
    origin: tuple[str, int] | None = None
    """If that transaction is the applier's, the node and epoch whose changes it applies."""
    torn_message: bytes = Field(b"", alias="torn_letter")
    """The first bytes of a control message whose remainder is still to come."""
    seen: dict[str, int] = {}
    """On a ship, the last command of each rule that had been processed at this point of the binlog."""
    pulse: int = 0
    """The count of the last pulse marker."""
    pulse_ms: int = 0
    fence: int = 0
    """The count of the last fence marker."""
    barrier: int = 0
    """The number of the last barrier marker."""
    barrier_seq: int = 0
    """The last seq before that barrier."""
    barrier_seqs: dict[str, int] = {}
    """On a ship, each rule's last seq before that barrier, if that change had no result then."""
    rules_generation: int = 0
    """A number that rises whenever the rules that intake runs have changed, so that cached routes are loaded again."""
    notices: dict[str, str] = {}
    """The capture's latest warning about each table."""
    last_uncaptured: tuple[int, int, int] = Field((0, 0, 0), alias="unseen")
    """The binlog `Position` of the last write that the capture could not follow."""
    next_number: int | None = None
    """The number that the capture's next record must have, unless the capture has restarted."""
    binlog: BinlogFile | None = None
    restart: RestartPoint | None = None
    rewound: bool = False
    """Whether the capture was sent back to `restart`, and no pulse has yet shown that it has missed nothing."""
    altered: list[TableName] = []
    """The source tables that DDL has named since they were last read from the catalog."""
    marker_counts: dict[str, int] = {}
    """The last count that was read for each kind of marker. A MySQL that has a lower one has gone back in time."""
    has_unmarked_writes: bool = False
    """Whether rows have been read since the last marker."""
    incarnation: str = ""
    """The last pulse's note. It changes whenever MySQL is found to have gone back in time."""
    gap_seqs: dict[str, int] = {}
    """On a ship, the seq of the control message that reports each rule's last gap to the shore."""
    unlogged: list[str] = []
    """The captured databases that MySQL leaves out of its binlog."""
    folds_names: bool | None = None
    """Whether MySQL has lower_case_table_names set. That cannot change once it has data."""
    stray_keys: dict[str, int] = {}
    """For each rule with interleaved keys, when the site last committed an insert with a key outside its share."""
    unfinished_move: UnfinishedMove | None = None
    orphaning: list[TableName] = []
    """The followed tables in which a write with foreign key checks off may have left children without their parent."""
    moves: int = Field(0, exclude=True)
    """On the shore, how often the cursor had been stored when it was read. Storing it fails if that has changed."""

    def on_server(self, table: TableName) -> TableName:
        """Returns the table's name as this MySQL spells it in its binlog."""
        return table.folded if self.folds_names else table

    def continue_from(self, other: "Cursor") -> None:
        """Jumps to the place in Kafka and in the binlog of a cursor that began later. The seqs and rules are kept."""
        self.offset, self.next_number = other.offset, other.next_number
        self.read_bytes += other.read_bytes
        self.position, self.committed_ms, self.last_uncaptured = (
            other.position,
            other.committed_ms,
            other.last_uncaptured,
        )
        self.transaction, self.place = other.transaction, other.place
        self.origin, self.torn_message = other.origin, other.torn_message
        self.binlog, self.unlogged = other.binlog, other.unlogged
        self.restart, self.rewound = other.restart, other.rewound
        self.pulse, self.pulse_ms, self.incarnation = other.pulse, other.pulse_ms, other.incarnation
        self.fence, self.marker_counts = other.fence, other.marker_counts
        self.has_unmarked_writes = other.has_unmarked_writes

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
class SeqAllocator:
    """Gives out seqs, and sets the boundaries at which the target may commit. Its fields are those of `Cursor`."""

    seq: int
    boundary: int
    open_bytes: int

    def next_seq(self) -> int:
        self.seq += 1
        return self.seq

    def advance_boundary(self, transaction_ends: bool) -> None:
        """Makes the last seq a boundary, if the transaction ends or has grown too large."""
        count = self.seq - self.boundary
        is_too_large = count >= WHOLE_TRANSACTION_CHANGES or self.open_bytes >= WHOLE_TRANSACTION_BYTES
        if count and (transaction_ends or is_too_large):
            self.boundary, self.open_bytes = self.seq, 0

    def save(self, cursor: Cursor) -> None:
        cursor.seq, cursor.boundary, cursor.open_bytes = self.seq, self.boundary, self.open_bytes
