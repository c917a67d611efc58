"""Takes intake past a gap: a part of the binlog that the capture can no longer read.

The capture starts again at the binlog's end, and the gap ends at a marker that is written for the purpose. The tables'
shapes and the ledger are read in that marker's transaction, so it is known exactly what was lost in the gap.
"""

import logging
from collections.abc import Collection, Sequence
from typing import NamedTuple
from uuid import uuid4

from hawser.core.apply.streams import Stream
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.core.rows.schema import Table, TableName
from hawser.core.snapshots.healing import with_timestamp
from hawser.site.capture.connect import ConnectClient
from hawser.site.capture.continuity import CaptureGapError, RewindDueError
from hawser.site.capture.kafka import CaptureQueue
from hawser.site.capture.scan import Boundary, CapturedMessage, ScanStep, StopEvent, Watermark, scan
from hawser.site.capture.table_changes import TableChange
from hawser.site.mysql import markers
from hawser.site.mysql.catalog import lock_and_read_tables
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.ledger import block_control_messages, read_offsets
from hawser.site.mysql.markers import Marker

log = logging.getLogger(__name__)
_READ_TIMEOUT_SECONDS = 60
_ANOTHER_GAP = "The capture has lost its place again just after a gap"


class Gap(NamedTuple):
    """A gap that intake has skipped, and the state of MySQL at its end."""

    reason: str
    restored: bool
    """Whether MySQL lacks something that had been read from it."""
    tables: dict[TableName, Table]
    offsets: dict[Stream, int]
    """Each stream's offset in the ledger."""

    def step(self, lost: Sequence[CapturedMessage], cursor: Cursor) -> ScanStep:
        """Returns intake's step over the gap: the control messages that were `lost` in it, and the new shapes."""
        positioned = (
            item._replace(message=item.message._replace(position=cursor.position, committed_ms=cursor.committed_ms))
            for item in lost
        )
        return ScanStep(
            [Boundary.TRANSACTION_END, *positioned, Boundary.TRANSACTION_END], stop_event=TableChange(self.tables)
        )


async def detect_restore(mysql: MySQL, cursor: Cursor) -> bool:
    """Returns whether MySQL has gone back behind the cursor. If so, that stays recorded in MySQL for intake to read."""
    counts, incarnation = await markers.read_markers(mysql)
    is_behind = any(counts.get(kind, 0) < count for kind, count in cursor.marker_counts.items())
    # A promoted replica may lack the last writes. If no marker has followed them, the counts cannot show that.
    is_unproven = cursor.has_unmarked_writes and cursor.binlog and cursor.binlog.server != await _server_id(mysql)
    if is_behind or is_unproven:
        await markers.record_restore(mysql)
    return bool(is_behind or is_unproven or incarnation not in ("", cursor.incarnation))


async def _server_id(mysql: MySQL) -> int:
    return int((await mysql.texts("SELECT @@server_id"))[0][0])


async def skip_gap(
    connect: ConnectClient,
    queue: CaptureQueue,
    pool: MySQLPool,
    cursor: Cursor,
    names: Collection[TableName],
    cause: HawserError,
) -> Gap:
    """Restarts the capture at the binlog's end, and moves the cursor to the gap's end.

    The caller stores the cursor. After a crash before that, all of this is safely done again.
    """
    async with pool.connection() as mysql:
        await markers.write_pulse(mysql, cursor.pulse)
        restored = await detect_restore(mysql, cursor)
        counts, _ = await markers.read_markers(mysql)
    reason = "MySQL has gone back to an earlier state, as after a restore." if restored else str(cause)
    log.warning("%s The capture goes on at the binlog's end, and the ends will be compared", reason)
    await connect.stop_at_end()
    _, offset = await queue.bounds()
    await connect.resume()
    end = Cursor(offset=offset, marker_counts=counts)
    note = f"gap {uuid4().hex}"
    # The capture has started once it reports a binlog file. It reads whatever is written after that.
    while end.binlog is None:
        await _skip(queue, end)
    async with pool.connection() as mysql:
        await mysql.rows("BEGIN")
        tables = await lock_and_read_tables(mysql, names)
        await block_control_messages(mysql)
        offsets = await read_offsets(mysql)
        await markers.write_pulse(mysql)
        await markers.write_marker(mysql, Marker.WATERMARK, note)
        last_pulse = await markers.read_count(mysql, Marker.PULSE)
        # Whoever has written a fence while the capture was stopped is waiting for it.
        last_fence = await markers.read_count(mysql, Marker.FENCE)
        await mysql.rows("COMMIT")
    while await _skip(queue, end) != Watermark(note):
        if end.pulse > last_pulse:
            raise HawserError(_ANOTHER_GAP)
    end.fence = max(end.fence, last_fence)
    cursor.continue_from(end)
    cursor.altered = [name for name in names if name not in tables]
    return Gap(with_timestamp(reason), restored, tables, offsets)


async def _skip(queue: CaptureQueue, cursor: Cursor) -> StopEvent | None:
    """Moves the cursor past some records. Returns the stop event that has ended the step, if any."""
    if not (records := await queue.read(cursor.offset or 0, _READ_TIMEOUT_SECONDS)):
        raise HawserError("The capture has not started again after a gap")
    try:
        return scan(cursor, records, {}).stop_event
    except (CaptureGapError, RewindDueError):
        raise HawserError(_ANOTHER_GAP) from None
