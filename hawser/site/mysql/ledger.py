"""The table `hawser.ledger`, which has a row for each stream with the offset that has been applied.

The ledger row commits in the same transaction as the business rows, so each change takes effect exactly once. Its
column `seq` is the stream's offset, which on the main stream is not a change's seq. `letters` passes packed control
messages into the binlog. `n` rises with each write, so that MySQL logs every write of the row.
"""

import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import NamedTuple, Protocol

import zstandard

from hawser.core.apply.renumbering import RENUMBERING_ORIGIN
from hawser.core.apply.streams import ApplyOutcome, ParkedRule, Stream
from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.messages.control import pack_messages
from hawser.core.rows.changes import Change
from hawser.core.rows.schema import TableName
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.markers import Marker, hold_marker, lock_and_read_note
from hawser.site.mysql.sql import literal

LEDGER = TableName("hawser", "ledger")
_OUTCOME_FORMAT = RecordFormat("An outcome in the table hawser.ledger", 1)
_MESSAGE_PART_BYTES = 1 << 20


def _row_condition(stream: Stream) -> str:
    return f"origin = {literal(stream.origin)} AND epoch = {stream.epoch} AND stream = {literal(stream.name)}"


class Ledger(Protocol):
    """Where a transaction records what it has applied."""

    async def lock(self, mysql: MySQL) -> ApplyOutcome:
        """Starts a transaction and locks the ledger, which fences other workers. Returns the last outcome."""

    async def commit(self, mysql: MySQL, outcome: ApplyOutcome, messages: Iterable[Change]) -> None:
        """Writes the control messages and the outcome, and commits."""


class StreamLedger(NamedTuple):
    """The ledger row of one stream."""

    stream: Stream

    async def lock(self, mysql: MySQL) -> ApplyOutcome:
        await begin_with_rows(mysql, [self.stream])
        ((seq, stored),) = await mysql.rows(
            f"SELECT seq, outcome FROM hawser.ledger WHERE {_row_condition(self.stream)} FOR UPDATE"
        )
        return ApplyOutcome(0, 0, {}, {}) if stored is None else unpack_outcome(int(seq or 0), stored)

    async def commit(self, mysql: MySQL, outcome: ApplyOutcome, messages: Iterable[Change]) -> None:
        await write_messages(mysql, self.stream, messages)
        await mysql.rows(f"{outcome_update(outcome)} WHERE {_row_condition(self.stream)}; COMMIT")


async def begin_with_rows(mysql: MySQL, streams: Iterable[Stream]) -> None:
    """Starts a transaction by writing these streams' rows. Intake takes all that follows as their origin's.

    The session first takes the server's present step and offset, for the keys that its writes and triggers generate.
    """
    settings = "SET auto_increment_increment = DEFAULT, auto_increment_offset = DEFAULT"
    await mysql.rows(f"{settings}; BEGIN; {_write_rows(streams)}")


@asynccontextmanager
async def as_own_writes(mysql: MySQL, stream: Stream) -> AsyncIterator[None]:
    """Makes intake take the block's writes as this site's own renumbering, and what follows as the stream's again.

    After an error, the caller must roll back to before the block.
    """
    await mysql.rows(_write_rows([Stream(RENUMBERING_ORIGIN, 0, "")]))
    yield
    await mysql.rows(_write_rows([stream]))


def _write_rows(streams: Iterable[Stream]) -> str:
    values = ", ".join(f"({literal(stream.origin)}, {stream.epoch}, {literal(stream.name)})" for stream in streams)
    return f"INSERT INTO hawser.ledger (origin, epoch, stream) VALUES {values} ON DUPLICATE KEY UPDATE n = n + 1"


def outcome_update(outcome: ApplyOutcome) -> str:
    """Returns the UPDATE, without its WHERE, that stores an outcome and clears the control messages."""
    packed = literal(pack_outcome(outcome))
    return f"UPDATE hawser.ledger SET n = n + 1, seq = {outcome.offset}, outcome = {packed}, letters = NULL"


def pack_outcome(outcome: ApplyOutcome) -> bytes:
    """Packs an outcome without its offset, which has a column of its own."""
    return zstandard.compress(_OUTCOME_FORMAT.pack(*outcome[1:]))


def unpack_outcome(offset: int, stored: bytes) -> ApplyOutcome:
    outcome = from_fields(ApplyOutcome, (offset, *_OUTCOME_FORMAT.unpack(zstandard.decompress(stored))))
    return outcome._replace(parked={rule: from_fields(ParkedRule, fields) for rule, fields in outcome.parked.items()})


async def write_messages(mysql: MySQL, stream: Stream, messages: Iterable[Change]) -> None:
    """Passes control messages through the stream's row into the binlog, from which intake reads them."""
    if packed := pack_messages(messages):
        # This is the lock that `block_control_messages` waits for.
        await hold_marker(mysql, Marker.BARRIER)
    for start in range(0, len(packed), _MESSAGE_PART_BYTES):
        part = literal(packed[start : start + _MESSAGE_PART_BYTES])
        await mysql.rows(f"UPDATE hawser.ledger SET n = n + 1, letters = {part} WHERE {_row_condition(stream)}")


async def block_control_messages(mysql: MySQL) -> None:
    """Waits for the transactions that are committing control messages, and blocks others until this one ends."""
    await lock_and_read_note(mysql, Marker.BARRIER)


async def read_offsets(mysql: MySQL) -> dict[Stream, int]:
    rows = await mysql.texts("SELECT origin, epoch, stream, seq FROM hawser.ledger")
    return {Stream(origin, int(epoch), name): int(offset) for origin, epoch, name, offset in rows}


async def advance_ledger(mysql: MySQL, stream: Stream, offset: int) -> None:
    """Moves a stream forward to `offset`, after a restore has made MySQL forget changes that have their results."""
    ledger = StreamLedger(stream)
    if (await ledger.lock(mysql)).offset < offset:
        await ledger.commit(mysql, ApplyOutcome(offset, int(time.time() * 1000), {}, {}), ())
    else:
        await mysql.rows("ROLLBACK")


async def clear_ledger(mysql: MySQL) -> None:
    await mysql.rows("DELETE FROM hawser.ledger WHERE TRUE")
