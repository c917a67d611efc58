"""Notices that the shore's MySQL or its PostgreSQL has gone back, brings them into line, and starts the healing.

PostgreSQL has a clock that counts up, and MySQL keeps a copy of the count. The worker ticks with each pulse, and the
API after each call that may have written. A ship that has called since the backup shows a restore too.
"""

from hawser.core.apply.streams import Stream
from hawser.core.snapshots.healing import with_timestamp
from hawser.site.capture.connect import ConnectClient
from hawser.site.capture.gaps import detect_restore
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.ledger import advance_ledger, read_offsets
from hawser.site.mysql.markers import read_count, record_restore, write_count
from hawser.store.db.database import Session
from hawser.store.downlink import emission
from hawser.store.operator import recovery
from hawser.store.repairs import healing


async def tick(session: Session, mysql: MySQL) -> None:
    """Outside a transaction, since the copy must not get ahead of what has committed."""
    await write_count(mysql, *await _advance_clock(session, mysql))


async def _advance_clock(session: Session, mysql: MySQL) -> tuple[str, int]:
    name = await session.value("store_clock_name")
    return name, await session.value("tick_store_clock", await read_count(mysql, name))


async def check_ledger(session: Session, mysql: MySQL) -> None:
    """Notes a restore in MySQL if that has forgotten changes which have their results."""
    streams, turns = await recovery.current_streams(session), await read_offsets(mysql)
    if any(turns.get(stream, 0) < settled for stream, (_, settled) in streams.items()):
        await record_restore(mysql)


async def advance_ledgers(session: Session, mysql: MySQL) -> list[Stream]:
    """Lets the streams go on after a restore of MySQL. Gives those in which it is ahead of PostgreSQL."""
    streams, turns = await recovery.current_streams(session), await read_offsets(mysql)
    for stream, (_, settled) in streams.items():
        if turns.get(stream, 0) < settled:
            await advance_ledger(mysql, stream, settled)
    return [stream for stream, (received, _) in streams.items() if turns.get(stream, 0) > received]


async def recover_shore(session: Session, mysql: MySQL, connect: ConnectClient, reason: str, person: str) -> None:
    """Starts the shore's capture afresh, as a person asks after a restore of PostgreSQL."""
    await recovery.lock_shore(session)
    await connect.restart_at_end()
    await session.run("lock_nodes", None)
    await check_ledger(session, mysql)
    restored = await detect_restore(mysql, (await emission.read_cursor(session))[0])
    await _advance_clock(session, mysql)
    await recovery.restart_shore(session, reason, person)
    await session.run_many("forget_stream", await advance_ledgers(session, mysql))
    await healing.after_shore_gap(session, with_timestamp(f"{person} has run `hawser shore recover`."), restored)
