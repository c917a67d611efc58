"""Rows in the `hawser` schema that show up in commit order among the business writes."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterable
from enum import StrEnum
from itertools import chain

from hawser.core.base.errors import HawserError
from hawser.core.rows.schema import TableName
from hawser.site.mysql.connection import MySQL, MySQLPool
from hawser.site.mysql.sql import literal

MARKERS = TableName("hawser", "marker")
PULSE_SECONDS = 5
STALLED_SECONDS = 6 * PULSE_SECONDS
_FENCE_SECONDS = 3


class Marker(StrEnum):
    PULSE = "pulse"
    """Counts up every few seconds. A hole in the count shows that the capture missed something."""
    BARRIER = "barrier"
    FENCE = "fence"
    """Once intake has passed it, intake knows every write that committed before it."""
    ACTIVATION = "activation"
    WATERMARK = "watermark"


_PULSE = f"kind = '{Marker.PULSE}'"


async def write_marker(mysql: MySQL, kind: Marker, note: str = "") -> None:
    # MySQL logs no update that changes nothing, hence the count.
    await mysql.rows(f"UPDATE {MARKERS.sql} SET n = n + 1, note = {literal(note)} WHERE kind = '{kind}'")


async def pulse(mysql: MySQL, last_read: int = 0) -> None:
    """A count below the last that intake has read shows a restore. That is noted first, since the count catches up."""
    noting = (
        f"UPDATE {MARKERS.sql} SET n = {last_read}, note = '{_new_incarnation()}' WHERE {_PULSE} AND n < {last_read}"
    )
    await mysql.rows(f"{noting}; UPDATE {MARKERS.sql} SET n = n + 1 WHERE {_PULSE}")


async def note_restore(mysql: MySQL) -> None:
    await write_marker(mysql, Marker.PULSE, _new_incarnation())


def _new_incarnation() -> str:
    return secrets.token_hex(4)


async def read_markers(mysql: MySQL) -> tuple[dict[str, int], str]:
    """Gives each kind's count, and the note of the pulse."""
    rows = {
        kind: (int(count), note) for kind, count, note in await mysql.texts(f"SELECT kind, n, note FROM {MARKERS.sql}")
    }
    return {kind.value: rows[kind][0] for kind in Marker}, rows[Marker.PULSE][1]


async def retention_seconds(mysql: MySQL) -> int:
    """Gives how long MySQL keeps its binlog. 0 is for ever."""
    # MySQL 8.4 has no expire_logs_days, and 8.0.20 no binlog_expire_logs_auto_purge.
    names = "'binlog_expire_logs_seconds', 'expire_logs_days', 'binlog_expire_logs_auto_purge'"
    found = {row[0]: row[1] for row in await mysql.texts(f"SHOW GLOBAL VARIABLES WHERE variable_name IN ({names})")}
    if found.get("binlog_expire_logs_auto_purge") == "OFF":
        return 0
    return int(found["binlog_expire_logs_seconds"]) or int(found.get("expire_logs_days", 0)) * 86400


async def read_count(mysql: MySQL, name: str) -> int:
    """Gives that marker's count, or 0 if there is no such marker."""
    return max(
        (int(row[0]) for row in await mysql.texts(f"SELECT n FROM {MARKERS.sql} WHERE kind = {literal(name)}")),
        default=0,
    )


async def copy_count(mysql: MySQL, name: str, count: int) -> None:
    await mysql.rows(
        f"INSERT INTO {MARKERS.sql} (kind, n, note) VALUES ({literal(name)}, {count}, '')"
        " ON DUPLICATE KEY UPDATE n = VALUES(`n`)"
    )


async def last_note(mysql: MySQL, kind: Marker) -> str:
    return (await mysql.texts(f"SELECT note FROM {MARKERS.sql} WHERE kind = '{kind}' FOR UPDATE"))[0][0]


async def hold_marker(mysql: MySQL, kind: Marker) -> None:
    """None of that kind is written until the open transaction ends."""
    await mysql.rows(f"SELECT 1 FROM {MARKERS.sql} WHERE kind = '{kind}' FOR SHARE")


def unread(statements: Iterable[str]) -> Iterable[str]:
    """The capture drops their rows: see infra/cdc/java/UnreadRows.java."""
    return chain(["SAVEPOINT hawser_unread"], statements, ["SAVEPOINT hawser_read"])


async def write_fence(pool: MySQLPool) -> int:
    async with pool.connection() as mysql:
        await mysql.rows(f"UPDATE {MARKERS.sql} SET n = LAST_INSERT_ID(n + 1) WHERE kind = '{Marker.FENCE}'")
        return int((await mysql.texts("SELECT LAST_INSERT_ID()"))[0][0])


async def catch_up(pool: MySQLPool, passed: Callable[[], Awaitable[int]]) -> None:
    """Waits briefly for intake to pass a new fence. The caller may be holding the application's rows."""
    fence, now = await write_fence(pool), asyncio.get_running_loop().time
    deadline = now() + _FENCE_SECONDS
    while await passed() < fence:
        if now() > deadline:
            raise HawserError("The capture is behind, so a later write to the row could go unseen")
        await asyncio.sleep(0.05)
