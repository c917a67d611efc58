"""How a packed record grows from one release to the next.

A record may gain a field at its end if that field has a default. A later release then reads the earlier records, and
an earlier release ignores the field. Any other change raises the format's number. A release refuses a number that it
does not know, and leaves the record as it is.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgpack

from hawser.core.base.errors import HawserError

_Record = TypeVar("_Record", bound=NamedTuple)


class LaterFormatError(HawserError):
    pass


class RecordFormat(NamedTuple):
    subject: str
    """What has this format, as the start of a sentence."""
    number: int

    def check(self, found: int) -> None:
        if found > self.number:
            raise LaterFormatError(
                f"{self.subject} has format {found}, from a later release. This one reads {self.number}. "
                "Run that release."
            )

    def pack(self, *fields: object) -> bytes:
        return bytes(msgpack.packb((self.number, *fields)))

    def fields(self, record: Sequence[Any]) -> Sequence[Any]:
        """Checks the number that an unpacked record starts with, and gives the rest."""
        self.check(record[0])
        return record[1:]

    def unpack(self, packed: bytes) -> Sequence[Any]:
        """Gives the fields of a record that this end stored itself. A peer's needs the limits of `wire.unpack`."""
        return self.fields(msgpack.unpackb(packed, use_list=False, strict_map_key=False))


def from_fields(form: type[_Record], fields: Sequence[Any]) -> _Record:
    """Builds a record from the fields that this release knows. Those that are missing take their defaults."""
    return form(*fields[: len(form._fields)])
