"""Markers: rows of `hawser.marker` that Hawser updates to mark a point in the binlog.

The table is captured with the business tables, so intake reads each update in commit order among the business writes.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable
from enum import StrEnum
from itertools import chain
from typing import NamedTuple

from hawser.core.base.errors import HawserError
from hawser.core.rows.schema import TableName
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.sql import literal

MARKERS = TableName("hawser", "marker")
PULSE_SECONDS = 5
STALLED_SECONDS = 6 * PULSE_SECONDS
_FENCE_TIMEOUT_SECONDS = 3


class Marker(StrEnum):
    """The kinds of marker. Each has one row, with a count and a note."""

    PULSE = "pulse"
    """Counts up every few seconds. A hole in the count shows that the capture has missed something."""
    BARRIER = "barrier"
    """Marks the point up to which changes must be synced, such as for `hawser wait`."""
    FENCE = "fence"
    """Shows that intake is up to date: once it has read a fence, it knows every write that committed earlier."""
    ACTIVATION = "activation"
    """Marks the point at which rules switch."""
    WATERMARK = "watermark"
    """Marks the start or the end of a chunk's read, a read of table shapes, or the end of a gap."""


_IS_PULSE = f"kind = '{Marker.PULSE}'"


async def write_marker(mysql: MySQL, kind: Marker, note: str = "") -> None:
    # MySQL logs no update that changes nothing, so the count is raised each time.
    await mysql.rows(f"UPDATE {MARKERS.sql} SET n = n + 1, note = {literal(note)} WHERE kind = '{kind}'")


async def write_pulse(mysql: MySQL, last_read: int = 0) -> None:
    """Writes the next pulse. `last_read` is the last pulse that intake has read.

    A stored count below `last_read` shows a restore. The restore is recorded first, because the count would catch up
    and hide it.
    """
    record_if_restored = (
        f"UPDATE {MARKERS.sql} SET n = {last_read}, note = '{_new_incarnation()}' WHERE {_IS_PULSE} AND n < {last_read}"
    )
    await mysql.rows(f"{record_if_restored}; UPDATE {MARKERS.sql} SET n = n + 1 WHERE {_IS_PULSE}")


async def record_restore(mysql: MySQL) -> None:
    """Records that MySQL has been restored, by giving the pulse a new note."""
    await write_marker(mysql, Marker.PULSE, _new_incarnation())


def _new_incarnation() -> str:
    return secrets.token_hex(4)


class MarkerState(NamedTuple):
    """The markers as MySQL has them now."""

    counts: dict[str, int]
    """The count of each kind."""
    incarnation: str
    """The pulse's note, which changes whenever MySQL is found to have been restored."""


async def read_markers(mysql: MySQL) -> MarkerState:
    rows = await mysql.texts(f"SELECT kind, n, note FROM {MARKERS.sql}")
    counts = {kind: int(count) for kind, count, _ in rows}
    notes = {kind: note for kind, _, note in rows}
    return MarkerState({kind.value: counts[kind] for kind in Marker}, notes[Marker.PULSE])


async def retention_seconds(mysql: MySQL) -> int | None:
    """Returns how long MySQL keeps its binlog, or None if it keeps it for ever."""
    # MySQL 8.4 has no expire_logs_days, and 8.0.20 no binlog_expire_logs_auto_purge.
    names = "'binlog_expire_logs_seconds', 'expire_logs_days', 'binlog_expire_logs_auto_purge'"
    variables = {row[0]: row[1] for row in await mysql.texts(f"SHOW GLOBAL VARIABLES WHERE variable_name IN ({names})")}
    if variables.get("binlog_expire_logs_auto_purge") == "OFF":
        return None
    return int(variables["binlog_expire_logs_seconds"]) or int(variables.get("expire_logs_days", 0)) * 86400 or None


async def read_count(mysql: MySQL, name: str) -> int:
    """Returns a marker's count, or 0 if there is no such marker."""
    rows = await mysql.texts(f"SELECT n FROM {MARKERS.sql} WHERE kind = {literal(name)}")
    return int(rows[0][0]) if rows else 0


async def write_count(mysql: MySQL, name: str, count: int) -> None:
    """Sets a marker's count, and creates the marker if it is missing."""
    await mysql.rows(
        f"INSERT INTO {MARKERS.sql} (kind, n, note) VALUES ({literal(name)}, {count}, '')"
        " ON DUPLICATE KEY UPDATE n = VALUES(`n`)"
    )


async def lock_and_read_note(mysql: MySQL, kind: Marker) -> str:
    """Returns a marker's note, and locks the marker exclusively until the open transaction ends."""
    return (await mysql.texts(f"SELECT note FROM {MARKERS.sql} WHERE kind = '{kind}' FOR UPDATE"))[0][0]


async def hold_marker(mysql: MySQL, kind: Marker) -> None:
    """Takes a shared lock on a marker, so that nobody writes it until the open transaction ends."""
    await mysql.rows(f"SELECT 1 FROM {MARKERS.sql} WHERE kind = '{kind}' FOR SHARE")


def skipped_by_capture(statements: Iterable[str]) -> Iterable[str]:
    """Wraps statements in the savepoints that make the capture drop their rows: see infra/cdc/java/UnreadRows.java."""
    return chain(["SAVEPOINT hawser_unread"], statements, ["SAVEPOINT hawser_read"])


async def write_fence(pool: MySQLPool) -> int:
    """Writes a fence, and returns its count."""
    async with pool.connection() as mysql:
        await mysql.rows(f"UPDATE {MARKERS.sql} SET n = LAST_INSERT_ID(n + 1) WHERE kind = '{Marker.FENCE}'")
        return int((await mysql.texts("SELECT LAST_INSERT_ID()"))[0][0])


async def wait_for_intake(pool: MySQLPool, last_fence_read: Callable[[], Awaitable[int]]) -> None:
    """Writes a fence and waits for intake to read it. The wait is short: the caller may hold locks on business rows."""
    fence = await write_fence(pool)
    now = asyncio.get_running_loop().time
    deadline = now() + _FENCE_TIMEOUT_SECONDS
    while await last_fence_read() < fence:
        if now() > deadline:
            raise HawserError("The capture is behind, so a later write to the row could go unseen")
        await asyncio.sleep(0.05)
