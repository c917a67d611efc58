"""Builds a table's columns from a table map, which the binlog has before the rows of every statement."""

from dataclasses import replace
from typing import NamedTuple

from hawser.core.rows.schema import UTF8_CHARSETS, Column, Kind, Table
from hawser.site.capture.debezium import MappedColumn, TableMap
from hawser.site.mysql.catalog import printed_label
from hawser.site.mysql.connection import MySQLPool
from hawser.site.mysql.text import transcode

_BINARY_COLLATION = 63
_PLAIN_TYPES = {
    "TINY": "tinyint",
    "SHORT": "smallint",
    "INT24": "mediumint",
    "LONG": "int",
    "LONGLONG": "bigint",
    "NEWDECIMAL": "decimal",
    "TIME_V2": "time",
    "DATETIME_V2": "datetime",
    "TIMESTAMP_V2": "timestamp",
}
_GEOMETRIES = (
    *("geometry", "point", "linestring", "polygon"),
    *("multipoint", "multilinestring", "multipolygon", "geomcollection"),
)
_SIZE_PREFIXES = {1: "tiny", 2: "", 3: "medium", 4: "long"}
"""The prefix of a BLOB or TEXT type's name, by the number of bytes that store a value's length."""


class _Collation(NamedTuple):
    """A collation, its character set, and the most bytes that a character takes. It is empty for other than text."""

    name: str = ""
    charset: str = ""
    width: int = 1


class TableMapReader:
    """Converts table maps to columns. It asks MySQL to name collations, and to convert labels that are not UTF-8."""

    def __init__(self, pool: MySQLPool) -> None:
        self._pool = pool
        self._collations: dict[int, _Collation] = {}

    async def columns(self, table_map: TableMap) -> list[Column]:
        """Returns a table map's columns. Without binlog_row_metadata=FULL they have no names and no labels."""
        names = table_map.names or [""] * len(table_map.columns)
        return [await self._column(name, mapped) for name, mapped in zip(names, table_map.columns, strict=True)]

    async def _column(self, name: str, mapped: MappedColumn) -> Column:
        is_labelled = mapped.type in ("ENUM", "SET")
        has_text = mapped.collation and (is_labelled or mapped.collation != _BINARY_COLLATION)
        collation = await self._collation(mapped.collation) if has_text else _Collation()
        column = _typed_column(name, mapped, collation)
        return replace(
            column,
            unsigned=mapped.unsigned and column.kind is not Kind.YEAR,
            charset=collation.charset,
            charset_width=collation.width,
            collation=collation.name,
            labels=await self._labels(mapped.labels, collation.charset),
            nullable=mapped.nullable,
        )

    async def _collation(self, number: int) -> _Collation:
        if number not in self._collations:
            async with self._pool.connection() as mysql:
                rows = await mysql.texts(
                    "SELECT id, collation_name, character_set_name, maxlen FROM information_schema.collations"
                    " JOIN information_schema.character_sets USING (character_set_name)"
                )
            for collation_id, name, charset, width in rows:
                self._collations[int(collation_id)] = _Collation(
                    name, "utf8mb3" if charset == "utf8" else charset, int(width)
                )
        return self._collations[number]

    async def _labels(self, raws: tuple[bytes, ...], charset: str) -> tuple[str, ...]:
        if charset in (*UTF8_CHARSETS, "binary") or not raws:
            return tuple(printed_label(raw.decode(errors="replace").replace("\ufffd", "?")) for raw in raws)
        async with self._pool.connection() as mysql:
            texts = await transcode(mysql, charset, raws)
        return tuple(printed_label(text) if isinstance(text := texts[raw], str) else "?" for raw in raws)


def _typed_column(name: str, mapped: MappedColumn, collation: _Collation) -> Column:
    """Returns a column with its type and sizes. MySQL's rows_event.h describes how each type packs its sizes."""
    high, low = divmod(mapped.size, 256)
    match mapped.type:
        case "STRING":
            size_bytes = (high & 0x30 ^ 0x30) << 4 | low
            return Column(name, "char" if collation.name else "binary", size_bytes // collation.width)
        case "VARCHAR" | "VAR_STRING":
            return Column(name, "varchar" if collation.name else "varbinary", mapped.size // collation.width)
        case "BLOB":
            return Column(name, _SIZE_PREFIXES[low] + ("text" if collation.name else "blob"), 256**low - 1)
        case "NEWDECIMAL":
            return Column(name, "decimal", low, high)
        case "BIT":
            return Column(name, "bit", 8 * high + low)
        case "TIME_V2" | "DATETIME_V2" | "TIMESTAMP_V2":
            return Column(name, _PLAIN_TYPES[mapped.type], scale=low)
        case "GEOMETRY":
            return Column(name, _GEOMETRIES[mapped.geometry])
    return Column(name, _PLAIN_TYPES.get(mapped.type, mapped.type.lower()))


def _with_catalog_details(mapped: Column, previous: Column | None) -> Column:
    """Copies from the previous shape what a map lacks: defaults, generated columns, and the digits of FLOAT(M,D)."""
    if previous is None:
        return mapped
    digits = previous if mapped.kind is Kind.FLOAT and previous.type == mapped.type else mapped
    return replace(
        mapped,
        length=digits.length,
        scale=digits.scale,
        required=previous.required,
        generated=previous.generated,
        auto_increment=previous.auto_increment,
        auto_update=previous.auto_update,
        default=previous.default,
        former_names=previous.former_names,
    )


def with_mapped_shape(table: Table, table_map: TableMap, columns: list[Column]) -> Table:
    """Returns the table with the columns and the key of a table map that has names."""
    previous = {column.name.lower(): column for column in table.columns}
    completed = tuple(_with_catalog_details(column, previous.get(column.name.lower())) for column in columns)
    key = tuple(table_map.names[index] for index in table_map.key)
    # If a table has no primary key, its map names a unique index of NOT NULL columns instead.
    stands_in = not table.key and key in table.unique_keys
    return replace(table, columns=completed, key=() if stands_in else key, outdated=False)


def has_same_types(table: Table, columns: list[Column]) -> bool:
    """Returns whether the columns of a table map without names could be those of the table."""

    def comparable(column: Column) -> tuple[object, ...]:
        sizes = () if column.kind is Kind.FLOAT or column.type.endswith("text") else (column.length, column.scale)
        charset = "" if column.kind in (Kind.ENUM, Kind.SET) else column.charset
        return column.type, sizes, column.unsigned, charset

    return list(map(comparable, table.columns)) == list(map(comparable, columns))
