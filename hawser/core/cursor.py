"""How far a site's intake has come. It commits with the changes that it made."""

from dataclasses import dataclass
from typing import ClassVar

from pydantic import BaseModel, ConfigDict

from hawser.core.changes import WHOLE_TRANSACTION_BYTES, WHOLE_TRANSACTION_CHANGES, Position
from hawser.core.protocol import CaptureState, CaptureStatus


class Cursor(BaseModel):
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
    origin: tuple[str, int] | None = None
    """The node and epoch whose changes this transaction applies, if it is the applier's."""
    torn_letter: bytes = b""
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

    def status(self, state: CaptureState, reason: str | None = None) -> CaptureStatus:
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
