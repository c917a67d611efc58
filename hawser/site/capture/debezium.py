"""Parses the capture's records: Debezium's JSON, with the values and the extra records of infra/cdc/java.

No other module knows their format.
"""

import re
from base64 import b64decode
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import orjson

from hawser.core.base.units import format_size
from hawser.core.capture.cursor import BinlogFile, RestartPoint
from hawser.core.rows.changes import Position
from hawser.core.rows.schema import INTEGER_BITS, UTF8_CHARSETS, Column, Kind, TableName
from hawser.core.rows.values import Row, label_value
from hawser.core.rules.mapping import Unavailable
from hawser.site.mysql.ddl import Ddl, read_ddl
from hawser.site.mysql.sql import text_or_bytes

Image = dict[str, Any]
"""A row as it was captured, by column name. Only this module decodes the values."""

# A captured string that starts with _ESCAPE is not the value itself: the next character says what follows.
_ESCAPE = "\x01"
_BASE64 = "\x01b"
_OVERSIZE = "\x01x"
OVERSIZE_HINT = b'"\\u0001x'
"""A record that has an oversize value contains these bytes, so other records need not be searched for one."""
# In these character sets, ASCII bytes do not survive a round trip through Unicode.
_NOT_ASCII_CHARSETS = frozenset({"ucs2", "utf16", "utf16le", "utf32", "swe7", "sjis"})


_UNCAPTURED_REASONS = {
    "statement": "was written by a session whose binlog_format is not ROW",
    "xa": "was written in an XA transaction, which may have been rolled back",
    "partial": "was updated by a session with binlog_row_value_options=PARTIAL_JSON",
    "compressed": "was written by a session with binlog_transaction_compression=ON",
    "rolled back": "has rows in the binlog that were rolled back",
}


class DecodedImage(dict[str, Any]):
    """An image that was not captured, and whose values have their final form already."""


class RowEvent(NamedTuple):
    """The insert, update or delete of one row."""

    position: Position
    table: TableName
    transaction: str | None
    committed_ms: int
    before: Image | None
    after: Image | None
    """Both images are None for a TRUNCATE that release 0.1.0 has captured."""
    index_in_transaction: int | None = None
    """None if release 0.1.0 has captured the row. That release sent no table maps either."""
    unchecked: bool = False
    """Whether the writing session had foreign_key_checks off."""
    partial: bool = False
    """Whether the writing session logged only some columns, so that only the key can be read."""
    statement_offset: int | None = None
    """Where the row's statement begins in its binlog file. None if release 0.1.0 has captured the row."""
    # The remaining fields are set by `following/follower.py`.
    scopes: Mapping[str, tuple[frozenset[str], frozenset[str]]] = {}
    """By the name of a parent chain, the filter groups that have the row's parent before and after the write."""
    is_carried: bool = False
    """Whether the row was not written, but leaves or enters those scopes because a parent has moved."""
    is_deleted_later: bool = False
    """Whether the row leaves a scope, and has been deleted since. No ship need retain it."""

    @property
    def statement(self) -> str | None:
        return None if self.statement_offset is None else f"{self.position.file}:{self.statement_offset}"

    @property
    def place(self) -> tuple[int, ...]:
        """The position, with a last field that orders the delete and the insert into which an update may be split."""
        return (*self.position, int(self.after is not None))

    @property
    def has_names(self) -> bool:
        return not next(iter(self.before or self.after or ()), "").endswith(" ")

    def with_names(self, columns: Sequence[Column]) -> "RowEvent":
        """Names the columns. If the binlog has no names, the capture calls them "0 ", "1 " and so on."""
        names = {f"{position} ": column.name for position, column in enumerate(columns)}
        before, after = (
            image and {names.get(placeholder, placeholder): value for placeholder, value in image.items()}
            for image in (self.before, self.after)
        )
        return self._replace(before=before, after=after)

    def may_change(self, names: Collection[str]) -> bool:
        """Returns whether the event may have changed one of the named columns. The names are in lower case."""
        before, after = self.before, self.after
        if before is None or after is None or self.partial or not self.has_names:
            return True
        return any(before.get(name) != value for name, value in after.items() if name.lower() in names)


class CommitEvent(NamedTuple):
    """The end of a transaction."""

    transaction: str


class DdlEvent(NamedTuple):
    """A DDL statement."""

    position: Position
    transaction: str | None
    index_in_transaction: int | None
    """If this is None, the record may be one of several that each have a part of the statement."""
    database: str
    sql: str
    sql_mode: int = 0

    def read(self, folds_names: bool) -> Ddl:
        return read_ddl(self.sql, self.database, self.sql_mode, folds_names)


class MappedColumn(NamedTuple):
    """A column as a table map describes it, with the binlog's own type name and numbers."""

    type: str
    size: int
    nullable: bool
    unsigned: bool
    collation: int
    geometry: int
    labels: tuple[bytes, ...]


class TableMap(NamedTuple):
    """The binlog's description of a table. It precedes the table's first row after each capture start or DDL."""

    position: Position
    table: TableName
    names: list[str]
    """The columns' names. Without binlog_row_metadata=FULL this is empty, and so is `key`."""
    key: list[int]
    columns: list[MappedColumn]


class BinlogOpened(NamedTuple):
    """The capture has begun to read a binlog file."""

    file: BinlogFile | None
    is_first: bool
    """Whether this is the first file of the capture's connection to MySQL."""
    is_fresh: bool
    """Whether the capture has started at the binlog's end, because it had no position that MySQL still has."""
    by_gtid: bool = False
    """Whether the capture finds its position by GTIDs."""
    unlogged: list[str] | None = None
    """The captured databases that MySQL leaves out of its binlog, or None if the record does not say."""


Event = RowEvent | CommitEvent | DdlEvent | TableMap | BinlogOpened


class UncapturedWrite(NamedTuple):
    """A write that Debezium drops or gets wrong, as the plug-in in infra/cdc/java reports it."""

    position: Position
    kind: str
    database: str
    table: str
    sql: str

    @property
    def how(self) -> str:
        """Returns the words that say how the table was written. They follow its name in a message."""
        return _UNCAPTURED_REASONS.get(self.kind, "was written in a way that the capture cannot follow")

    def _mentions(self, name: str) -> bool:
        pattern = re.escape(name.replace("`", "``"))
        return bool(re.search(rf"(?<![\w$]){pattern}(?![\w$])", self.sql, re.I))

    def possibly_written(self, tables: Iterable[TableName]) -> list[TableName]:
        """Returns the tables that the statement could have written, also through a trigger, a view or a function."""
        databases = {name for name, _ in tables if name == self.database or not self.sql or self._mentions(name)}
        return [name for name in tables if not self.table and name.database in databases]

    def written(self, tables: Iterable[TableName]) -> list[TableName]:
        """Returns the tables that count as written: those that the statement or the report names."""
        named = [name for name in self.possibly_written(tables) if self._mentions(name.table)]
        return named or [name for name in tables if name == (self.database, self.table)]


Headers = Iterable[tuple[str, bytes]]


def _header_values(headers: Headers, name: str) -> Iterator[str]:
    return (value.decode(errors="replace") for key, value in headers if key == name)


def uncaptured_writes(headers: Headers) -> Iterator[UncapturedWrite]:
    for text in _header_values(headers, "hawser.unseen"):
        file, offset, kind, database, table, sql = text.split("\0", 5)
        yield UncapturedWrite(Position(_file_number(file), int(offset), 0), kind, database, table, sql)


def record_number(headers: Headers) -> int | None:
    """Returns a record's number within one run of the capture, if it has one."""
    return next(map(int, _header_values(headers, "hawser.number")), None)


def restart_point(headers: Headers) -> RestartPoint | None:
    """Returns a record's restart point. A record has one only if it differs from the previous record's."""
    for text in _header_values(headers, "hawser.restart"):
        file, offset, gtids = text.split("\0")
        return RestartPoint(_file_number(file), int(offset), file, gtids)
    return None


def _file_number(name: str) -> int:
    return int(name.rpartition(".")[2])


def _position(source: dict[str, Any]) -> Position:
    return Position(_file_number(source["file"]), source["pos"], source.get("row", 0))


def parse(record: bytes) -> Event | None:
    """Returns a record's event, or None for a record that intake has no use for."""
    event = orjson.loads(record)
    if "op" in event:
        source = event["source"]
        transaction = event["transaction"] and event["transaction"]["id"]
        return RowEvent(
            _position(source),
            TableName(source["db"], source["table"]),
            transaction,
            source["ts_ms"],
            event["before"],
            event["after"],
            source.get("index"),
            source.get("unchecked", False),
            source.get("partial", False),
            source.get("statement"),
        )
    match event:
        case {"status": "END"}:
            return CommitEvent(event["id"])
        case {"statement": body}:
            return DdlEvent(_position(body), body["gtid"], body["index"], body["db"], body["sql"], body["sql_mode"])
        case {"table_map": body}:
            columns = list(map(_mapped_column, body["columns"]))
            return TableMap(_position(body), TableName(body["db"], body["table"]), body["names"], body["key"], columns)
        case {"binlog": body}:
            file = BinlogFile(_file_number(body["file"]), body["server"], body["created_ms"])
            return BinlogOpened(file, body["first"], body["fresh"], body["by_gtid"], body.get("unlogged"))
        # The capture of release 0.1.0 may have left the following records in Kafka.
        case {"source": {"snapshot": "false" | None} as source}:
            return DdlEvent(_position(source), None, None, event["databaseName"] or "", event["ddl"] or "")
        case {"source": _}:
            return BinlogOpened(None, is_first=True, is_fresh=True)
    return None


def is_row_at(record: bytes, place: tuple[int, ...]) -> bool:
    """Returns whether the record has the write at that `RowEvent.place`."""
    return isinstance(event := parse(record), RowEvent) and event.position == place[:3]


def _mapped_column(fields: dict[str, Any]) -> MappedColumn:
    return MappedColumn(
        fields["type"],
        fields["size"],
        fields["nullable"],
        fields["unsigned"],
        collation=fields.get("collation") or 0,
        geometry=fields.get("geometry") or 0,
        labels=tuple(cast("bytes", _decode_bytes(label)) for label in fields.get("labels", ())),
    )


def oversize_columns(event: RowEvent) -> dict[str, int]:
    """Returns the columns that the capture has left out of a record as too large, with their sizes in bytes."""
    return {
        name: int(value[2:])
        for image in (event.before, event.after)
        for name, value in (image or {}).items()
        if isinstance(value, str) and value.startswith(_OVERSIZE)
    }


def marker_row(image: Image) -> tuple[str, int, str]:
    """Returns the kind, the count and the note in a row of `hawser.marker`."""
    return image["kind"], image["n"], image["note"]


def ledger_row(image: Image) -> tuple[str, int, bytes]:
    """Returns the origin, the epoch and the packed control messages in a row of `hawser.ledger`."""
    return str(_decode_utf8(image["origin"])), image["epoch"], cast("bytes", _decode_bytes(image["letters"] or ""))


def _decode_bytes(captured: str) -> bytes | Unavailable:
    if not captured.startswith(_ESCAPE):
        return captured.encode()
    if captured.startswith(_BASE64):
        return b64decode(captured[2:])
    if captured.startswith(_OVERSIZE):
        return Unavailable(f"holds {format_size(int(captured[2:]))}, which is too large to capture with its row")
    return Unavailable("holds a value that the capture cannot read exactly")


def _decode_utf8(captured: str) -> object:
    if not captured.startswith(_ESCAPE):
        return captured
    raw = _decode_bytes(captured)
    return text_or_bytes(raw) if isinstance(raw, bytes) else raw


def _decoder(column: Column) -> Callable[[Any], object] | None:
    """Returns the function that decodes a column's captured values, or None if they need no decoding."""
    match column.kind:
        case Kind.INTEGER if column.unsigned:
            # The capture reads every integer as signed.
            return ((1 << INTEGER_BITS[column.type]) - 1).__and__
        case Kind.BIT:
            return (2**64 - 1).__and__
        case Kind.INTEGER | Kind.YEAR | Kind.FLOAT:
            return None
        case Kind.ENUM | Kind.SET:
            return lambda number: label_value(column, number & 2**64 - 1)
        case Kind.TEXT if column.charset in _NOT_ASCII_CHARSETS:
            return _decode_bytes
        case Kind.TEXT if column.charset not in UTF8_CHARSETS:
            return lambda text: text if text.isascii() and not text.startswith(_ESCAPE) else _decode_bytes(text)
        case Kind.BINARY if column.type == "binary":
            # The binlog leaves the padding out.
            return lambda text: (
                raw.ljust(column.length, b"\0") if isinstance(raw := _decode_bytes(text), bytes) else raw
            )
        case Kind.BINARY | Kind.GEOMETRY:
            return _decode_bytes
    return _decode_utf8


class RowDecoder:
    """Decodes some columns of an image into a row."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._column_names = [column.name for column in columns]
        self._decoders = [(position, decode) for position, column in enumerate(columns) if (decode := _decoder(column))]
        self.non_utf8 = [
            (position, column.charset)
            for position, column in enumerate(columns)
            if column.kind is Kind.TEXT and column.charset not in UTF8_CHARSETS
        ]
        """The position and character set of each text column that is not in UTF-8. Its values may stay bytes."""

    def decode(self, image: Image | None) -> Row | None:
        if image is None:
            return None
        try:
            row = [image[name] for name in self._column_names]
        except KeyError as missing:
            unavailable = Unavailable(f"cannot be read: the capture no longer has {missing}")
            return cast("Row", (unavailable,) * len(self._column_names))
        for position, decode in () if type(image) is DecodedImage else self._decoders:
            if row[position] is not None:
                row[position] = decode(row[position])
        return tuple(row)
