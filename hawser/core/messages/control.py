"""Control messages: what one end has to tell the other, in order among its changes.

A control message is a `Change` with an operation beyond DELETE. Its own fields are in `details`, and each class here
names them for one operation. The applier writes its messages inside the transaction that they are about, and intake
finds them in the binlog. So each is sent exactly once, and travels in commit order with the site's own changes.
Only the shore's PROGRESS stays on the shore, where it sets the `seen` of later commands.
"""

from collections.abc import Iterable
from enum import IntEnum
from hashlib import blake2b
from typing import NamedTuple, TypeVar, get_type_hints

import msgpack

from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.schema import MAX_COLUMNS
from hawser.core.rows.values import Row

_FORMAT = RecordFormat("A control message in the binlog", 1)
RIVAL = 1
"""The `subject` of an answer that carries a rival row. See `AnswerMessage.shows_rival`."""
OUTSIDE_PARENT = 2
"""The `subject` of an answer that names a missing parent. See `AnswerMessage.names_outside_parent`."""
DROPPED = "was dropped"
"""Appears in the reason of a halt after a table was dropped. The rows that then fill it may be from an old dump."""


class FetchMessage(NamedTuple):
    """FETCH asks the source for a whole row. WHOLE brings that row, and repeats these fields."""

    seq: int
    """The seq of the change that did not have enough of the row."""
    status: int
    """That change's `ApplyStatus`."""


class VerdictMessage(NamedTuple):
    """VERDICT carries the row that a conflict was decided for. It is applied on the shore, and then on the ship.

    The change's own `baseline` and `seen` are what the evidence has for the end that applies it. The shore replaces
    them with `ship_baseline` and `ship_seen` when it passes the verdict on.
    """

    conflict: int
    epoch: int
    ship_baseline: bytes | None
    ship_seen: int
    ship_key: bytes = b""
    """The ship's key as MessagePack, if the ship has the row under another key than the shore."""
    seen_below: bytes = b""
    """The `seen` of each rule that a delete could cascade into. See `apply.cascades`."""
    new_key: bytes = b""
    """As MessagePack, the key that the ship's record gets if both records are kept. See `apply.renumbering`."""
    leaving: bytes = b""
    """If the verdict's row is outside the ship's scope, the update with which the ship may retain its own."""


class AnswerMessage(NamedTuple):
    """ANSWER tells the shore what the ship did with a command, and carries the ship's row if it did not apply it."""

    seq: int
    """The command's seq. `operation` and `committed_ms` are the command's too."""
    status: int
    """An `ApplyStatus`."""
    operation: int
    committed_ms: int
    subject: int
    """For a VERDICT, its conflict. For a WHOLE, its `FetchMessage.seq`. For an INSERT, see `shows_rival`."""
    reason: str
    has_command_row: int
    """1 if the row that the command would have made follows these fields. See `command_row`."""

    @property
    def shows_rival(self) -> bool:
        """Whether this carries the ship's row that has the insert's unique key. The insert's own answer follows."""
        return self.operation == Operation.INSERT and self.subject == RIVAL

    @property
    def names_outside_parent(self) -> bool:
        """Whether this has the rule and the key of a parent that the command's row lacks. Its own answer follows."""
        return self.operation == Operation.INSERT and self.subject == OUTSIDE_PARENT


class ProgressMessage(NamedTuple):
    """PROGRESS says that a rule's changes have been processed up to `seq`. Most changes get no other reply."""

    rule: str
    seq: int
    changes: int
    """The number of plain changes that this covers."""
    latency_ms: int
    """The time from the source's commit of the first of them until it was applied."""


class NoticeKind(IntEnum):
    """What has happened to a rule's table on its source."""

    CHANGED = 0
    """The table's rows may have changed outside the binlog."""
    BROKEN = 1
    """The table no longer suits the rule."""
    HALTED = 2
    """The table's rows have changed in a way that the capture cannot follow."""
    RESUMED = 3
    """The table suits the rule again."""
    GAP = 4
    """The capture has missed a part of the binlog, and has continued after it."""
    RESTORED = 5
    """There was a gap, and MySQL has also gone back in time."""


class NoticeMessage(NamedTuple):
    """NOTICE comes from a ship's intake, and says what has happened to a rule's table."""

    kind: int
    """A `NoticeKind`."""
    reason: str = ""
    replaced: bytes = b""
    """The listed columns that were dropped and added again, with a zero byte between their names."""

    @property
    def replaced_columns(self) -> list[str]:
        return self.replaced.decode(errors="replace").split("\0")[:MAX_COLUMNS] if self.replaced else []


class SnapshotPayload(NamedTuple):
    """CHUNK and COMPARISON each carry a packed message of `messages.chunks`."""

    request: int
    """The number of the chunk request that it answers."""
    packed: bytes


class SkippedMessage(NamedTuple):
    """SKIPPED stands in a batch for one rule's changes that were merged, cancelled out or expired."""

    packed: bytes
    """The list from `skipping.pack`. It is empty in a batch from the shore, which records its own skipped changes."""


_Details = TypeVar(
    "_Details",
    FetchMessage,
    VerdictMessage,
    AnswerMessage,
    ProgressMessage,
    NoticeMessage,
    SnapshotPayload,
    SkippedMessage,
)
_FIELD_TYPES = {
    operation: (len(form._fields) - len(form._field_defaults), list(get_type_hints(form).values()))
    for operation, form in (
        (Operation.WHOLE, FetchMessage),
        (Operation.VERDICT, VerdictMessage),
        (Operation.FETCH, FetchMessage),
        (Operation.ANSWER, AnswerMessage),
        (Operation.PROGRESS, ProgressMessage),
        (Operation.NOTICE, NoticeMessage),
        (Operation.CHUNK, SnapshotPayload),
        (Operation.COMPARISON, SnapshotPayload),
        (Operation.SKIPPED, SkippedMessage),
    )
}
"""For each operation, how many fields it must have, and the types of all its fields."""


def control_message(assignment: int, operation: Operation, key: Row, details: Row, row: Row | None = None) -> Change:
    """Builds a control message. Intake gives it its seq, position and time later."""
    values = row or ()
    columns = tuple(range(len(values)))
    return Change(
        0, assignment, int(operation), key, columns, values, None, (0, 0, 0), 0, None, None, 0, tuple(details)
    )


def is_control_message(change: Change) -> bool:
    return change.operation > Operation.DELETE


def read(form: type[_Details], change: Change) -> _Details:
    """Returns a control message's own fields as that class."""
    return from_fields(form, change.details)


def command_row(answer: Change) -> Row | None:
    """Returns the row that the answered command would have made, if the answer carries one."""
    return answer.details[len(AnswerMessage._fields) :] or None


def is_well_formed(change: Change) -> bool:
    """Returns whether a peer's control message has its required fields, each of the right type and within limits."""
    required, types = _FIELD_TYPES[Operation(change.operation)]
    return len(change.details) >= required and all(
        isinstance(value, kind)
        and not (isinstance(value, int) and not 0 <= value < 2**47)
        and not (isinstance(value, str) and (len(value) > 1000 or "\0" in value))
        for value, kind in zip(change.details, types, strict=False)
    )


def pack_messages(messages: Iterable[Change]) -> bytes:
    """Packs control messages for the ledger row, through which they reach the binlog.

    Each starts with the format's number, in the place of the seq that intake gives it later. Release 0.1.0 writes 0
    there and ignores what it finds, so a ship can go back to that release with these messages in its binlog.
    """
    return b"".join(msgpack.packb((_FORMAT.number, *message[1:])) for message in messages)


def read_messages(packed: bytes) -> tuple[list[Change], bytes]:
    """Unpacks the complete control messages. Also returns the remaining bytes, which are the start of the next."""
    unpacker = msgpack.Unpacker(use_list=False)
    unpacker.feed(packed)
    messages, end = [], 0
    for fields in unpacker:
        messages.append(from_fields(Change, (0, *_FORMAT.fields(fields))))
        end = unpacker.tell()
    return messages, packed[end:]


def fingerprint(message: Change) -> bytes:
    """Returns a hash of a control message that is the same before the applier writes it and after intake reads it."""
    return blake2b(pack_messages([message._replace(position=(), committed_ms=0)]), digest_size=16).digest()
