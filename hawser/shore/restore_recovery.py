"""Detects that the shore's MySQL or PostgreSQL has been restored, makes them agree again, and starts the healing.

PostgreSQL has a logical clock that counts up, and MySQL keeps a copy of the count. A copy that is ahead shows that
PostgreSQL has been restored. The worker advances the clock with each pulse, and the API after each call that may have
written. A ship that has called since the backup also reveals a restore.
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
from hawser.store.operator import recovery, recovery_queries
from hawser.store.repairs import healing, repair_queries
from hawser.store.rules import rule_queries


async def tick(session: Session, mysql: MySQL) -> None:
    """Advances PostgreSQL's clock, and copies the count to MySQL.

    The session must be outside a transaction, so that the copy never gets ahead of what has committed.
    """
    marker, count = await _advance_clock(session, mysql)
    await write_count(mysql, marker, count)


async def _advance_clock(session: Session, mysql: MySQL) -> tuple[str, int]:
    """Advances the clock, which records a restore if MySQL's copy is ahead.

    Returns the name of the marker that holds the copy, and the new count.
    """
    name = await repair_queries.store_clock_name(session)
    return name, await repair_queries.tick_store_clock(session, await read_count(mysql, name))


async def check_ledger(session: Session, mysql: MySQL) -> None:
    """Records that MySQL has been restored if its ledger lacks changes whose results PostgreSQL has."""
    streams = await recovery.current_streams(session)
    applied_offsets = await read_offsets(mysql)
    if any(applied_offsets.get(stream, 0) < settled for stream, (_, settled) in streams.items()):
        await record_restore(mysql)


async def advance_ledgers(session: Session, mysql: MySQL) -> list[Stream]:
    """Moves each ledger that is behind up to its stream's settled offset, so that it can go on after MySQL's restore.

    Returns the streams in which MySQL has applied more than PostgreSQL has received.
    """
    streams = await recovery.current_streams(session)
    applied_offsets = await read_offsets(mysql)
    for stream, (_, settled) in streams.items():
        if applied_offsets.get(stream, 0) < settled:
            await advance_ledger(mysql, stream, settled)
    return [stream for stream, (received, _) in streams.items() if applied_offsets.get(stream, 0) > received]


async def recover_shore(session: Session, mysql: MySQL, connect: ConnectClient, reason: str, person: str) -> None:
    """Carries out `hawser shore recover` after a restore of PostgreSQL: restarts the capture and heals every rule."""
    await recovery.lock_shore(session)
    await connect.restart_at_end()
    await rule_queries.lock_nodes(session, None)
    await check_ledger(session, mysql)
    restored = await detect_restore(mysql, (await emission.read_cursor(session))[0])
    await _advance_clock(session, mysql)
    await recovery.restart_shore(session, reason, person)
    await recovery_queries.forget_stream(session, await advance_ledgers(session, mysql))
    await healing.after_shore_gap(session, with_timestamp(f"{person} has run `hawser shore recover`."), restored)
