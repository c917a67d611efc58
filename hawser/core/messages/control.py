"""Letters: what one end's applier has to tell the other's.

A letter has the form of a change. The applier writes it inside its transaction, and intake finds it in the binlog. So
it is sent exactly once, and travels in commit order with the site's own changes.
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
DROPPED = "was dropped"
"""In the reason of a halt. The rows that then fill the table may be those of an old dump."""


class FetchMessage(NamedTuple):
    """FETCH asks the source for a whole row, and WHOLE brings it."""

    seq: int
    """Of the change that was not enough."""
    status: int


class VerdictMessage(NamedTuple):
    """VERDICT carries the resulting row. Its baseline and `seen` are the evidence for the end that it is applied on."""

    conflict: int
    epoch: int
    ship_baseline: bytes | None
    ship_seen: int
    ship_key: bytes = b""
    """As MessagePack, if the ship has the row under another key than the shore."""
    seen_below: bytes = b""
    """See `hawser.core.cascades`."""


class AnswerMessage(NamedTuple):
    """ANSWER says what became of a command, and carries the ship's row if it was not applied.

    The row that the command would have made follows these fields, if `has_refused`.
    """

    seq: int
    status: int
    operation: int
    committed_ms: int
    subject: int
    """A VERDICT's conflict, or a WHOLE's `Fetch.seq`. For an INSERT, see `shows_rival`."""
    reason: str
    has_refused: int

    @property
    def shows_rival(self) -> bool:
        """Whether it carries the ship's row that has the insert's unique key. The insert's own answer follows."""
        return self.operation == Operation.INSERT and self.subject == RIVAL


class ProgressMessage(NamedTuple):
    """PROGRESS says that a rule's changes have been processed up to `seq`."""

    rule: str
    seq: int
    changes: int
    latency_ms: int


class NoticeKind(IntEnum):
    CHANGED = 0
    """Its rows may have changed outside the binlog."""
    BROKEN = 1
    """It no longer suits the rule."""
    HALTED = 2
    """Its rows have changed in a way that the capture cannot follow."""
    RESUMED = 3
    GAP = 4
    """The capture has missed a part of the binlog, and has gone on after it."""
    RESTORED = 5
    """The same, and MySQL has gone back in time."""


class NoticeMessage(NamedTuple):
    """NOTICE is from a ship's intake, and says what has happened to a rule's table."""

    event: int
    reason: str = ""
    replaced: bytes = b""
    """The listed columns that were dropped and have been added again, with a zero byte between their names."""

    @property
    def replaced_columns(self) -> list[str]:
        return self.replaced.decode(errors="replace").split("\0")[:MAX_COLUMNS] if self.replaced else []


class SnapshotPayload(NamedTuple):
    """CHUNK and COMPARISON carry the messages of chunks.py."""

    request: int
    packed: bytes


class SkippedMessage(NamedTuple):
    """SPARED ends a rule's part of a batch, and stands for the changes that were merged or expired."""

    packed: bytes


_About = TypeVar(
    "_About",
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


def control_message(assignment: int, operation: Operation, key: Row, about: Row, row: Row | None = None) -> Change:
    """Intake gives it its seq, position and time."""
    values = row or ()
    columns = tuple(range(len(values)))
    return Change(0, assignment, int(operation), key, columns, values, None, (0, 0, 0), 0, None, None, 0, tuple(about))


def is_control_message(change: Change) -> bool:
    return change.operation > Operation.DELETE


def read(form: type[_About], change: Change) -> _About:
    return from_fields(form, change.about)


def refused_row(answer: Change) -> Row | None:
    return answer.about[len(AnswerMessage._fields) :] or None


def well_formed(change: Change) -> bool:
    required, types = _FIELD_TYPES[Operation(change.operation)]
    return len(change.about) >= required and all(
        isinstance(value, kind)
        and not (isinstance(value, int) and not 0 <= value < 2**47)
        and not (isinstance(value, str) and (len(value) > 1000 or "\0" in value))
        for value, kind in zip(change.about, types, strict=False)
    )


def pack_messages(letters: Iterable[Change]) -> bytes:
    """Each starts with its format's number, in the place of the seq that intake gives it later.

    Release 0.1.0 writes 0 there and ignores what it finds, so a ship can go back to it with these in its binlog.
    """
    return b"".join(msgpack.packb((_FORMAT.number, *letter[1:])) for letter in letters)


def read_messages(post: bytes) -> tuple[list[Change], bytes]:
    """The whole letters, and the start of the next."""
    unpacker = msgpack.Unpacker(use_list=False)
    unpacker.feed(post)
    letters, end = [], 0
    for fields in unpacker:
        letters.append(from_fields(Change, (0, *_FORMAT.fields(fields))))
        end = unpacker.tell()
    return letters, post[end:]


def fingerprint(letter: Change) -> bytes:
    """It is the same before the applier writes the control message and after intake has read it."""
    return blake2b(pack_messages([letter._replace(position=(), committed_ms=0)]), digest_size=16).digest()
