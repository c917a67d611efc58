"""The ledger row of a stream: it commits with the rows, which makes their effect exactly once."""

import time
from collections.abc import Iterable

import zstandard

from hawser.core.apply.streams import Outcome, ParkedRule, Stream
from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.messages.control import pack_messages
from hawser.core.rows.changes import Change
from hawser.core.rows.schema import TableName
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.markers import Marker, hold_marker, last_note
from hawser.site.mysql.sql import literal

LEDGER = TableName("hawser", "ledger")
_OUTCOME_FORMAT = RecordFormat("An outcome in the table hawser.ledger", 1)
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
    return found._replace(parked={rule: from_fields(ParkedRule, hold) for rule, hold in found.parked.items()})


async def commit_ledger(mysql: MySQL, stream: Stream, outcome: Outcome, letters: Iterable[Change]) -> None:
    async def update(assignments: str, then: str = "") -> None:
        await mysql.rows(f"UPDATE hawser.ledger SET n = n + 1, {assignments} WHERE {_row(stream)}{then}")

    if post := pack_messages(letters):
        await hold_marker(mysql, Marker.BARRIER)
    for start in range(0, len(post), _PIECE_BYTES):
        await update(f"letters = {literal(post[start : start + _PIECE_BYTES])}")
    await update(f"seq = {outcome.offset}, outcome = {literal(pack_outcome(outcome))}, letters = NULL", then="; COMMIT")


async def hold_letters(mysql: MySQL) -> None:
    """Waits for the transactions that are committing control messages, and lets no other do so until its own ends."""
    await last_note(mysql, Marker.BARRIER)


async def read_offsets(mysql: MySQL) -> dict[Stream, int]:
    rows = await mysql.texts("SELECT origin, epoch, stream, seq FROM hawser.ledger")
    return {Stream(origin, int(epoch), name): int(turn) for origin, epoch, name, turn in rows}


async def advance_ledger(mysql: MySQL, stream: Stream, turn: int) -> None:
    """For a MySQL that was restored, and has forgotten changes that have their results."""
    if (await lock_ledger(mysql, stream)).offset < turn:
        await commit_ledger(mysql, stream, Outcome(turn, int(time.time() * 1000), {}, {}), ())
    else:
        await mysql.rows("ROLLBACK")


async def has_ledger(mysql: MySQL, stream: Stream) -> bool:
    return bool(await mysql.rows(f"SELECT 1 FROM hawser.ledger WHERE {_row(stream)} FOR SHARE"))


async def forget_ledger(mysql: MySQL, stream: Stream) -> None:
    await mysql.rows(f"DELETE FROM hawser.ledger WHERE {_row(stream)}")


async def forget_ledgers(mysql: MySQL) -> None:
    await mysql.rows("DELETE FROM hawser.ledger WHERE TRUE")
