"""Versioning of packed (MessagePack) records, so that different releases can read each other's data.

A record starts with its format number. It may gain a field at its end if that field has a default. A later release then
reads the earlier records, and an earlier release ignores the field. Any other change raises the format number. A
release refuses a number that it does not know, and leaves the record as it is.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import msgpack

from hawser.core.base.errors import HawserError

_Record = TypeVar("_Record", bound=NamedTuple)


class LaterFormatError(HawserError):
    """A record was written by a later release, in a format that this release cannot read."""


class RecordFormat(NamedTuple):
    """The format number that this release writes for one kind of record."""

    subject: str
    """The kind of record, worded as the start of the error message."""
    number: int

    def check(self, stored: int) -> None:
        """Raises LaterFormatError if a stored format number is newer than this one."""
        if stored > self.number:
            raise LaterFormatError(
                f"{self.subject} has format {stored}, from a later release. This one reads {self.number}. "
                "Run that release."
            )

    def pack(self, *fields: object) -> bytes:
        return bytes(msgpack.packb((self.number, *fields)))

    def fields(self, record: Sequence[Any]) -> Sequence[Any]:
        """Checks the format number at the start of an unpacked record, and returns the fields after it."""
        self.check(record[0])
        return record[1:]

    def unpack(self, packed: bytes) -> Sequence[Any]:
        """Returns the fields of a record that this end stored itself. A peer's needs the limits of `wire.unpack`."""
        return self.fields(msgpack.unpackb(packed, use_list=False, strict_map_key=False))


def from_fields(record_type: type[_Record], fields: Sequence[Any]) -> _Record:
    """Builds a record from unpacked fields. Extra fields are ignored, and missing ones take their defaults."""
    return record_type(*fields[: len(record_type._fields)])
