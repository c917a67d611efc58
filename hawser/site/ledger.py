"""The ledger row of a stream: it commits with the rows, which makes their effect exactly once."""

from collections.abc import Iterable

import msgpack
import zstandard

from hawser.core.changes import Change
from hawser.core.schema import TableName
from hawser.core.streams import Hold, Outcome, Stream
from hawser.site.mysql import MySQL
from hawser.site.sql import literal

LEDGER = TableName("hawser", "ledger")
_FORMAT = 1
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
    if stored is None:
        return Outcome(0, 0, {}, {})
    unpacked = msgpack.unpackb(zstandard.decompress(stored), strict_map_key=False, use_list=False)
    _, applied_ms, exceptions, held = unpacked
    return Outcome(int(seq or 0), applied_ms, exceptions, {rule: Hold(*hold) for rule, hold in held.items()})


async def commit_ledger(mysql: MySQL, stream: Stream, outcome: Outcome, letters: Iterable[Change]) -> None:
    async def update(assignments: str, then: str = "") -> None:
        await mysql.rows(f"UPDATE hawser.ledger SET n = n + 1, {assignments} WHERE {_row(stream)}{then}")

    post = b"".join(map(msgpack.packb, letters))
    for start in range(0, len(post), _PIECE_BYTES):
        await update(f"letters = {literal(post[start : start + _PIECE_BYTES])}")
    stored = zstandard.compress(msgpack.packb((_FORMAT, outcome.applied_ms, outcome.exceptions, outcome.held)))
    await update(f"seq = {outcome.turn}, outcome = {literal(stored)}, letters = NULL", then="; COMMIT")


async def has_ledger(mysql: MySQL, stream: Stream) -> bool:
    return bool(await mysql.rows(f"SELECT 1 FROM hawser.ledger WHERE {_row(stream)} FOR SHARE"))


async def forget_ledger(mysql: MySQL, stream: Stream) -> None:
    await mysql.rows(f"DELETE FROM hawser.ledger WHERE {_row(stream)}")


async def forget_ledgers(mysql: MySQL) -> None:
    await mysql.rows("DELETE FROM hawser.ledger WHERE TRUE")


def read_letters(post: bytes) -> tuple[list[Change], bytes]:
    """The whole letters, and the start of the next."""
    unpacker = msgpack.Unpacker(use_list=False)
    unpacker.feed(post)
    letters, end = [], 0
    for fields in unpacker:
        letters.append(Change._make(fields))
        end = unpacker.tell()
    return letters, post[end:]
