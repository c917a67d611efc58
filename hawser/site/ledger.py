"""The ledger row of a stream: it commits with the rows, which makes their effect exactly once."""

import msgpack
import zstandard

from hawser.core.streams import Hold, Outcome, Stream
from hawser.site.mysql import MySQL
from hawser.site.sql import literal

_FORMAT = 1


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
    _, applied_ms, rejected, held = msgpack.unpackb(zstandard.decompress(stored), strict_map_key=False)
    return Outcome(int(seq or 0), applied_ms, rejected, {rule: Hold(*hold) for rule, hold in held.items()})


async def commit_ledger(mysql: MySQL, stream: Stream, outcome: Outcome) -> None:
    stored = zstandard.compress(msgpack.packb((_FORMAT, outcome.applied_ms, outcome.rejected, outcome.held)))
    await mysql.rows(
        f"UPDATE hawser.ledger SET seq = {outcome.seq}, outcome = {literal(stored)} WHERE {_row(stream)}; COMMIT"
    )
