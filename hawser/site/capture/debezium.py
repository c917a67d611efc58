"""The one module that knows the capture's records: Debezium's JSON, with values from infra/cdc/java."""

import re
from base64 import b64decode
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
"""A row as captured. Only this module looks inside."""

_MARK, _BASE64, _OVERSIZE = "\x01", "\x01b", "\x01x"
OVERSIZE_HINT = b'"\\u0001x'
# In these, ASCII bytes do not come back from Unicode as they were.
_NOT_ASCII = frozenset({"ucs2", "utf16", "utf16le", "utf32", "swe7", "sjis"})


_UNSEEN = {
    "statement": "was written by a session whose binlog_format is not ROW",
    "xa": "was written in an XA transaction, which may have been rolled back",
    "partial": "was updated by a session with binlog_row_value_options=PARTIAL_JSON",
    "compressed": "was written by a session with binlog_transaction_compression=ON",
    "rolled back": "has rows in the binlog that were rolled back",
}


class RowEvent(NamedTuple):
    position: Position
    table: TableName
    transaction: str | None
    committed_ms: int
    before: Image | None
    after: Image | None
    """Neither image is there after a TRUNCATE that release 0.1.0 has captured."""
    place: int | None = None
    """In its transaction. Release 0.1.0 gave none, and sent no table maps."""
    unchecked: bool = False
    """Its session had foreign_key_checks off."""
    partial: bool = False
    """Its session logged only some columns, so no more than its key can be read."""

    @property
    def has_names(self) -> bool:
        return not next(iter(self.before or self.after or ()), "").endswith(" ")

    def named(self, columns: Sequence[Column]) -> "RowEvent":
        """Where the binlog has no names, the capture gives each value under its place and a space."""
        names = {f"{at} ": column.name for at, column in enumerate(columns)}
        before, after = (
            image and {names.get(place, place): value for place, value in image.items()}
            for image in (self.before, self.after)
        )
        return self._replace(before=before, after=after)

    def may_change(self, names: Collection[str]) -> bool:
        """Whether it may have changed one of those columns, which are given in lower case."""
        before, after = self.before, self.after
        if before is None or after is None or self.partial or not self.has_names:
            return True
        return any(before.get(name) != value for name, value in after.items() if name.lower() in names)


class Committed(NamedTuple):
    transaction: str


class Statement(NamedTuple):
    """DDL."""

    position: Position
    transaction: str | None
    place: int | None
    """As of a row. Without one, this may be one of several records that each have a part of the statement."""
    database: str
    sql: str
    sql_mode: int = 0

    def read(self, folds_names: bool) -> Ddl:
        return read_ddl(self.sql, self.database, self.sql_mode, folds_names)


class MappedColumn(NamedTuple):
    type: str
    size: int
    nullable: bool
    unsigned: bool
    collation: int
    geometry: int
    labels: tuple[bytes, ...]


class TableMap(NamedTuple):
    """It comes before a table's first row after each start of the capture, and after any DDL."""

    position: Position
    table: TableName
    names: list[str]
    """Empty without binlog_row_metadata=FULL, as is the key."""
    key: list[int]
    columns: list[MappedColumn]


class BinlogOpened(NamedTuple):
    file: BinlogFile | None
    is_first: bool
    """Of this connection to MySQL."""
    is_fresh: bool
    """The capture had no position that MySQL still has, and has started at the binlog's end."""
    by_gtid: bool = False
    unlogged: list[str] | None = None
    """The captured databases that MySQL leaves out of its binlog, if the capture says so."""


Event = RowEvent | Committed | Statement | TableMap | BinlogOpened


class UncapturedWrite(NamedTuple):
    """A write that Debezium drops or gets wrong, as infra/cdc/java noticed it."""

    position: Position
    kind: str
    database: str
    table: str
    sql: str

    @property
    def how(self) -> str:
        return _UNSEEN.get(self.kind, "was written in a way that the capture cannot follow")

    def _names(self, name: str) -> bool:
        spelled = re.escape(name.replace("`", "``"))
        return bool(re.search(rf"(?<![\w$]){spelled}(?![\w$])", self.sql, re.I))

    def possibly_written(self, tables: Iterable[TableName]) -> list[TableName]:
        """A statement can write through a trigger, a view or a function."""
        databases = {name for name, _ in tables if name == self.database or not self.sql or self._names(name)}
        return [name for name in tables if not self.table and name.database in databases]

    def written(self, tables: Iterable[TableName]) -> list[TableName]:
        named = [name for name in self.possibly_written(tables) if self._names(name.table)]
        return named or [name for name in tables if name == (self.database, self.table)]


Headers = Iterable[tuple[str, bytes]]


def _header(headers: Headers, name: str) -> Iterator[str]:
    return (value.decode(errors="replace") for key, value in headers if key == name)


def unseen(headers: Headers) -> Iterator[UncapturedWrite]:
    for text in _header(headers, "hawser.unseen"):
        file, offset, kind, database, table, sql = text.split("\0", 5)
        yield UncapturedWrite(Position(_file_number(file), int(offset), 0), kind, database, table, sql)


def record_number(headers: Headers) -> int | None:
    return next(map(int, _header(headers, "hawser.number")), None)


def restart_point(headers: Headers) -> RestartPoint | None:
    """A record has one if the record before it had another."""
    for text in _header(headers, "hawser.restart"):
        file, offset, gtids = text.split("\0")
        return RestartPoint(_file_number(file), int(offset), file, gtids)
    return None


def _file_number(name: str) -> int:
    return int(name.rpartition(".")[2])


def _position(source: dict[str, Any]) -> Position:
    return Position(_file_number(source["file"]), source["pos"], source.get("row", 0))


def parse(record: bytes) -> Event | None:
    event = orjson.loads(record)
    if "op" in event:
        source, transaction = event["source"], event["transaction"] and event["transaction"]["id"]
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
        )
    match event:
        case {"status": "END"}:
            return Committed(event["id"])
        case {"statement": it}:
            return Statement(_position(it), it["gtid"], it["index"], it["db"], it["sql"], it["sql_mode"])
        case {"table_map": it}:
            columns = list(map(_mapped_column, it["columns"]))
            return TableMap(_position(it), TableName(it["db"], it["table"]), it["names"], it["key"], columns)
        case {"binlog": it}:
            file = BinlogFile(_file_number(it["file"]), it["server"], it["created_ms"])
            return BinlogOpened(file, it["first"], it["fresh"], it["by_gtid"], it.get("unlogged"))
        # The rest are what the capture of release 0.1.0 may have left in Kafka.
        case {"source": {"snapshot": "false" | None} as source}:
            return Statement(_position(source), None, None, event["databaseName"] or "", event["ddl"] or "")
        case {"source": _}:
            return BinlogOpened(None, is_first=True, is_fresh=True)
    return None


def _mapped_column(described: dict[str, Any]) -> MappedColumn:
    plain = (described[name] for name in ("type", "size", "nullable", "unsigned"))
    labels = tuple(cast("bytes", _bytes(label)) for label in described.get("labels", ()))
    return MappedColumn._make((*plain, described.get("collation") or 0, described.get("geometry") or 0, labels))


def oversize_columns(event: RowEvent) -> dict[str, int]:
    """The columns that the capture left out of a record, and their sizes in bytes."""
    return {
        name: int(value[2:])
        for image in (event.before, event.after)
        for name, value in (image or {}).items()
        if isinstance(value, str) and value.startswith(_OVERSIZE)
    }


def marker(image: Image) -> tuple[str, int, str]:
    """The kind, count and note of a row of hawser.marker."""
    return image["kind"], image["n"], image["note"]


def ledger(image: Image) -> tuple[str, int, bytes]:
    """The origin, epoch and letters of a row of hawser.ledger."""
    return str(_utf8(image["origin"])), image["epoch"], cast("bytes", _bytes(image["letters"] or ""))


def _bytes(captured: str) -> bytes | Unavailable:
    if not captured.startswith(_MARK):
        return captured.encode()
    if captured.startswith(_BASE64):
        return b64decode(captured[2:])
    if captured.startswith(_OVERSIZE):
        return Unavailable(f"holds {format_size(int(captured[2:]))}, which is too large to capture with its row")
    return Unavailable("holds a value that the capture cannot read exactly")


def _utf8(captured: str) -> object:
    if not captured.startswith(_MARK):
        return captured
    raw = _bytes(captured)
    return text_or_bytes(raw) if isinstance(raw, bytes) else raw


def _decoder(column: Column) -> Callable[[Any], object] | None:
    """None where the captured form is already the value."""
    match column.kind:
        case Kind.INTEGER if column.unsigned:
            return ((1 << INTEGER_BITS[column.type]) - 1).__and__
        case Kind.BIT:
            return (2**64 - 1).__and__
        case Kind.INTEGER | Kind.YEAR | Kind.FLOAT:
            return None
        case Kind.ENUM | Kind.SET:
            return lambda number: label_value(column, number & 2**64 - 1)
        case Kind.TEXT if column.charset in _NOT_ASCII:
            return _bytes
        case Kind.TEXT if column.charset not in UTF8_CHARSETS:
            return lambda text: text if text.isascii() and not text.startswith(_MARK) else _bytes(text)
        case Kind.BINARY if column.type == "binary":
            # The binlog leaves the padding out.
            return lambda text: raw.ljust(column.length, b"\0") if isinstance(raw := _bytes(text), bytes) else raw
        case Kind.BINARY | Kind.GEOMETRY:
            return _bytes
    return _utf8


class RowDecoder:
    """Reads some columns of an image. Text in the `foreign` columns may still be bytes in their character set."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._names = [column.name for column in columns]
        self._decoders = [(at, decode) for at, column in enumerate(columns) if (decode := _decoder(column))]
        self.foreign = [
            (at, column.charset)
            for at, column in enumerate(columns)
            if column.kind is Kind.TEXT and column.charset not in UTF8_CHARSETS
        ]

    def decode(self, image: Image | None) -> Row | None:
        if image is None:
            return None
        try:
            row = [image[name] for name in self._names]
        except KeyError as missing:
            return cast(
                "Row", (Unavailable(f"cannot be read: the capture no longer has {missing}"),) * len(self._names)
            )
        for at, decode in self._decoders:
            if row[at] is not None:
                row[at] = decode(row[at])
        return tuple(row)
