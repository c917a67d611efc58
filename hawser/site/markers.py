"""Rows in the `hawser` schema that show up in commit order among the business writes."""

from enum import StrEnum

from hawser.core.schema import TableName
from hawser.site.mysql import MySQL
from hawser.site.sql import literal

MARKERS = TableName("hawser", "marker")
PULSE_SECONDS = 5


class Marker(StrEnum):
    PULSE = "pulse"
    """Counts up every few seconds. A hole in the count shows that the capture missed something."""
    BARRIER = "barrier"
    ACTIVATION = "activation"


async def write_marker(mysql: MySQL, kind: Marker, note: str = "") -> None:
    # MySQL logs no update that changes nothing, hence the count.
    await mysql.rows(f"UPDATE {MARKERS.sql} SET n = n + 1, note = {literal(note)} WHERE kind = '{kind}'")


async def last_note(mysql: MySQL, kind: Marker) -> str:
    return (await mysql.texts(f"SELECT note FROM {MARKERS.sql} WHERE kind = '{kind}' FOR UPDATE"))[0][0]
