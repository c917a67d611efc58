"""Checks that the capture's records continue from the cursor, with nothing missing in between."""

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import BinlogFile, Cursor
from hawser.site.capture.debezium import BinlogOpened, RowEvent
from hawser.site.mysql.markers import PULSE_SECONDS


class CaptureGapError(HawserError):
    """Changes are missing, and MySQL's binlog no longer has them."""


class RewindDueError(HawserError):
    """Changes may be missing, and the capture must start again from the cursor to find out."""


def number_fault(cursor: Cursor, number: int | None) -> RewindDueError | None:
    """Returns an error if a record's number is not the expected one. Each run of the capture counts from 0."""
    if number and cursor.next_number not in (None, number):
        return RewindDueError("Kafka has lost records that had not been read.")
    return None


def binlog_fault(cursor: Cursor, opened: BinlogOpened) -> HawserError | None:
    """Returns an error if the binlog file that the capture has opened may not continue from the cursor."""
    if not cursor.pulse:
        # Intake has not read its first pulse, so there is nothing to continue from.
        return None
    if opened.unlogged is not None and set(cursor.unlogged).difference(opened.unlogged):
        return CaptureGapError("MySQL has left a database out of its binlog until now.")
    if opened.is_fresh:
        return _lost_position_fault(cursor)
    if _is_other_server(cursor, opened):
        return _failover_fault(cursor, opened)
    last, file = cursor.binlog, opened.file
    if last and file and file.number == last.number and file != last:
        return CaptureGapError(
            f"Binlog {file.number:06} has been written anew. Was MySQL restored or its binlog reset?"
        )
    return None


def _lost_position_fault(cursor: Cursor) -> HawserError:
    """Asks for a rewind, or reports a gap if a rewind has been tried already or is impossible."""
    if cursor.rewound or not cursor.restart:
        return CaptureGapError("MySQL has purged a binlog that the capture had not read, or its binlog has gone back.")
    return RewindDueError("The capture has lost its place in the binlog.")


def _failover_fault(cursor: Cursor, opened: BinlogOpened) -> HawserError | None:
    if not opened.by_gtid:
        return CaptureGapError("The capture is reading another MySQL server, and has no GTIDs to find its place by.")
    # The old server's positions mean nothing on the new one, so the capture must start exactly at the last transaction.
    return None if cursor.rewound else RewindDueError("The capture is reading another MySQL server.")


def _is_other_server(cursor: Cursor, opened: BinlogOpened) -> bool:
    return bool(opened.is_first and cursor.binlog and opened.file and cursor.binlog.server != opened.file.server)


def follow_binlog(cursor: Cursor, opened: BinlogOpened) -> None:
    """Moves the cursor to a binlog file in which `binlog_fault` has found nothing wrong."""
    file: BinlogFile | None = opened.file
    if opened.unlogged is not None:
        cursor.unlogged = opened.unlogged
    if _is_other_server(cursor, opened):
        cursor.position = cursor.last_uncaptured = (0, 0, 0)
        cursor.binlog = cursor.restart = None
    if file and (cursor.binlog is None or file.number >= cursor.binlog.number):
        cursor.binlog = file


def pulse_fault(cursor: Cursor, event: RowEvent, count: int, note: str, is_repeat: bool) -> CaptureGapError | None:
    """Returns an error if a pulse shows that the binlog has gone back, or that the capture has missed a part of it.

    Times are compared loosely: a repeat can have the time of its statement where the original had that of its commit.
    """
    if cursor.pulse and is_repeat and event.committed_ms > cursor.pulse_ms + 1000 * PULSE_SECONDS:
        return CaptureGapError(f"The binlog went back to {event.position}. Was MySQL restored or its binlog reset?")
    if cursor.pulse and not is_repeat and (count != cursor.pulse + 1 or note not in ("", cursor.incarnation)):
        return CaptureGapError(f"The capture missed part of the binlog before {event.position}.")
    return None
