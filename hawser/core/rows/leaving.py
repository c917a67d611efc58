"""A delete that only takes a row out of a ship's scope, and carries the update that did so.

If other rows on the ship still refer to the row, the ship applies that update instead, and *retains* the row. A plain
delete has the update as the fourth field of its `details`, and a verdict in `VerdictMessage.leaving`.
"""

from collections.abc import Iterable

import msgpack

from hawser.core.base.errors import RowFaultError
from hawser.core.rows.values import Row, Value

RETAINED = "the row has left the ship's scope, and stays there while other rows refer to it"
"""The reason with which a ship reports that it has retained a row."""
WITHOUT_PARENT = "it refers to a row that is outside the ship's scope, and has arrived with the id alone"
"""The reason with which a ship reports a row that it has written under the policy `id_only`."""


def pack_update(row: Row, positions: Iterable[int]) -> bytes:
    """Packs the row's values in those positions."""
    return bytes(msgpack.packb([(position, row[position]) for position in positions]))


def unpack_update(packed: bytes, positions: range) -> dict[int, Value]:
    """Returns the values by position. Raises unless all are in `positions`. The caller checks the values' types."""
    try:
        update = dict(msgpack.unpackb(packed))
    except (ValueError, TypeError):
        raise RowFaultError("the change is damaged") from None
    if not all(type(position) is int and position in positions for position in update):
        raise RowFaultError("the change does not have the rule's columns")
    return update
