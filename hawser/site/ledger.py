"""The ledger row of a stream: it commits with the rows, which makes their effect exactly once."""

from collections.abc import Iterable

import msgpack
import zstandard

from hawser.core.changes import Change
from hawser.core.formats import RecordFormat, from_fields
from hawser.core.schema import TableName
from hawser.core.streams import Hold, Outcome, Stream
from hawser.site.mysql import MySQL
from hawser.site.sql import literal

LEDGER = TableName("hawser", "ledger")
_OUTCOME_FORMAT = RecordFormat("An outcome in the table hawser.ledger", 1)
_LETTER_FORMAT = RecordFormat("A control message in the binlog", 1)
_PIECE_BYTES = 1 << 20


def _row(stream: Stream) -> str:
    return f"origin = {literal(stream.origin)} AND epoch = {stream.epoch} AND stream = {literal(stream.name)}"


async def lock_ledger(mysql: MySQL, stream: Stream) -> Outcome:
    """Starts a transaction with the stream's ledger row, which fences other workers. Gives the last outcome."""
    await mysql.rows(
        "BEGIN; INSERT INTO hawser.ledger (origin, epoch, stream)"
        f" VALUES ({literal(stream.origin)}, {stream.epoch}, {literal(stream.name)}) ON DUPLICATE KEY UPDATE n = n + 1"
    )
    ((seq, stored),) = await mysql.rows(f"SELECT seq, outcome FROM hawser.ledger WHERE {_row(stream)} FOR UPDATE")
    return Outcome(0, 0, {}, {}) if stored is None else unpack_outcome(int(seq or 0), stored)


def pack_outcome(outcome: Outcome) -> bytes:
    """Packs all but the turn, which has a column of its own."""
    return zstandard.compress(_OUTCOME_FORMAT.pack(*outcome[1:]))


def unpack_outcome(turn: int, stored: bytes) -> Outcome:
    found = from_fields(Outcome, (turn, *_OUTCOME_FORMAT.unpack(zstandard.decompress(stored))))
    return found._replace(held={rule: from_fields(Hold, hold) for rule, hold in found.held.items()})


async def commit_ledger(mysql: MySQL, stream: Stream, outcome: Outcome, letters: Iterable[Change]) -> None:
    async def update(assignments: str, then: str = "") -> None:
        await mysql.rows(f"UPDATE hawser.ledger SET n = n + 1, {assignments} WHERE {_row(stream)}{then}")

    post = pack_letters(letters)
    for start in range(0, len(post), _PIECE_BYTES):
        await update(f"letters = {literal(post[start : start + _PIECE_BYTES])}")
    await update(f"seq = {outcome.turn}, outcome = {literal(pack_outcome(outcome))}, letters = NULL", then="; COMMIT")


async def has_ledger(mysql: MySQL, stream: Stream) -> bool:
    return bool(await mysql.rows(f"SELECT 1 FROM hawser.ledger WHERE {_row(stream)} FOR SHARE"))


async def forget_ledger(mysql: MySQL, stream: Stream) -> None:
    await mysql.rows(f"DELETE FROM hawser.ledger WHERE {_row(stream)}")


async def forget_ledgers(mysql: MySQL) -> None:
    await mysql.rows("DELETE FROM hawser.ledger WHERE TRUE")


def pack_letters(letters: Iterable[Change]) -> bytes:
    """Each starts with its format's number, in the place of the seq that intake gives it later.

    Release 0.1.0 writes 0 there and ignores what it finds, so a ship can go back to it with these in its binlog.
    """
    return b"".join(msgpack.packb((_LETTER_FORMAT.number, *letter[1:])) for letter in letters)


def read_letters(post: bytes) -> tuple[list[Change], bytes]:
    """The whole letters, and the start of the next."""
    unpacker = msgpack.Unpacker(use_list=False)
    unpacker.feed(post)
    letters, end = [], 0
    for fields in unpacker:
        letters.append(from_fields(Change, (0, *_LETTER_FORMAT.fields(fields))))
        end = unpacker.tell()
    return letters, post[end:]
