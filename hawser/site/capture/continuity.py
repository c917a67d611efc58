"""Tells whether the capture's records go on from where intake has come to."""

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import BinlogFile, Cursor
from hawser.site.capture.debezium import BinlogOpened, RowEvent
from hawser.site.mysql.markers import PULSE_SECONDS


class CaptureGapError(HawserError):
    """Changes are missing, and MySQL's binlog no longer has them."""


class RewindDueError(HawserError):
    """Changes may be missing, and the capture must start again from the cursor to find out."""


def number_fault(cursor: Cursor, number: int | None) -> RewindDueError | None:
    """Each run of the capture numbers its records from 0."""
    if number and cursor.next_number not in (None, number):
        return RewindDueError("Kafka has lost records that had not been read.")
    return None


def binlog_fault(cursor: Cursor, opened: BinlogOpened) -> HawserError | None:
    known, file = cursor.binlog, opened.file
    if not cursor.pulse:
        return None
    if opened.unlogged is not None and set(cursor.unlogged).difference(opened.unlogged):
        return CaptureGapError("MySQL has left a database out of its binlog until now.")
    if opened.is_fresh and (cursor.rewound or not cursor.restart):
        return CaptureGapError("MySQL has purged a binlog that the capture had not read, or its binlog has gone back.")
    if opened.is_fresh:
        return RewindDueError("The capture has lost its place in the binlog.")
    if _is_other_server(cursor, opened) and not opened.by_gtid:
        return CaptureGapError("The capture is reading another MySQL server, and has no GTIDs to find its place by.")
    if _is_other_server(cursor, opened):
        # Its positions mean nothing here, so it must start exactly at the last transaction.
        return None if cursor.rewound else RewindDueError("The capture is reading another MySQL server.")
    if known and file and file.number == known.number and file != known:
        return CaptureGapError(
            f"Binlog {file.number:06} has been written anew. Was MySQL restored or its binlog reset?"
        )
    return None


def _is_other_server(cursor: Cursor, opened: BinlogOpened) -> bool:
    return bool(opened.is_first and cursor.binlog and opened.file and cursor.binlog.server != opened.file.server)


def follow_binlog(cursor: Cursor, opened: BinlogOpened) -> None:
    """For one that has no fault."""
    file: BinlogFile | None = opened.file
    if opened.unlogged is not None:
        cursor.unlogged = opened.unlogged
    if _is_other_server(cursor, opened):
        cursor.position = cursor.unseen = (0, 0, 0)
        cursor.binlog = cursor.restart = None
    if file and (cursor.binlog is None or file.number >= cursor.binlog.number):
        cursor.binlog = file


def pulse_fault(cursor: Cursor, event: RowEvent, count: int, note: str, is_repeat: bool) -> CaptureGapError | None:
    """A repeat can have the time of its statement where the original had that of its commit, so times are not exact."""
    if cursor.pulse and is_repeat and event.committed_ms > cursor.pulse_ms + 1000 * PULSE_SECONDS:
        return CaptureGapError(f"The binlog went back to {event.position}. Was MySQL restored or its binlog reset?")
    if cursor.pulse and not is_repeat and (count != cursor.pulse + 1 or note not in ("", cursor.incarnation)):
        return CaptureGapError(f"The capture missed part of the binlog before {event.position}.")
    return None
