"""Makes a table's columns of a table map, which the binlog has before the rows of every statement."""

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
"""By the bytes in which a value's length is stored."""


class _Collation(NamedTuple):
    name: str = ""
    charset: str = ""
    width: int = 1


class TableMapReader:
    """It asks MySQL what a collation's number means, and what a label in another character set than UTF-8 says."""

    def __init__(self, pool: MySQLPool) -> None:
        self._pool, self._collations = pool, dict[int, _Collation]()

    async def columns(self, table_map: TableMap) -> list[Column]:
        """Without binlog_row_metadata=FULL they have no names and no labels."""
        names = table_map.names or [""] * len(table_map.columns)
        return [await self._column(name, mapped) for name, mapped in zip(names, table_map.columns, strict=True)]

    async def _column(self, name: str, mapped: MappedColumn) -> Column:
        is_labelled = mapped.type in ("ENUM", "SET")
        has_text = mapped.collation and (is_labelled or mapped.collation != _BINARY_COLLATION)
        collation = await self._collation(mapped.collation) if has_text else _Collation()
        column = _sized(name, mapped, collation)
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
            for each, name, charset, width in rows:
                self._collations[int(each)] = _Collation(name, "utf8mb3" if charset == "utf8" else charset, int(width))
        return self._collations[number]

    async def _labels(self, raws: tuple[bytes, ...], charset: str) -> tuple[str, ...]:
        if charset in (*UTF8_CHARSETS, "binary") or not raws:
            return tuple(printed_label(raw.decode(errors="replace").replace("\ufffd", "?")) for raw in raws)
        async with self._pool.connection() as mysql:
            texts = await transcode(mysql, charset, raws)
        return tuple(printed_label(text) if isinstance(text := texts[raw], str) else "?" for raw in raws)


def _sized(name: str, mapped: MappedColumn, collation: _Collation) -> Column:
    """Each type packs its sizes into the map's number in its own way, which MySQL's rows_event.h describes."""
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


def _completed(mapped: Column, known: Column | None) -> Column:
    """A map has no default, does not say what is generated, and lacks the digits of a FLOAT(M,D)."""
    if known is None:
        return mapped
    digits = known if mapped.kind is Kind.FLOAT and known.type == mapped.type else mapped
    return replace(
        mapped,
        length=digits.length,
        scale=digits.scale,
        required=known.required,
        generated=known.generated,
        auto_increment=known.auto_increment,
        auto_update=known.auto_update,
        default=known.default,
        former_names=known.former_names,
    )


def as_mapped(table: Table, table_map: TableMap, columns: list[Column]) -> Table:
    """Gives the table as a map with names has it."""
    known = {column.name.lower(): column for column in table.columns}
    completed = tuple(_completed(column, known.get(column.name.lower())) for column in columns)
    return replace(table, columns=completed, key=tuple(table_map.names[at] for at in table_map.key), outdated=False)


def has_types(table: Table, columns: list[Column]) -> bool:
    """Whether the columns of a map with no names could be that table's."""

    def shown(column: Column) -> tuple[object, ...]:
        sizes = () if column.kind is Kind.FLOAT or column.type.endswith("text") else (column.length, column.scale)
        charset = "" if column.kind in (Kind.ENUM, Kind.SET) else column.charset
        return column.type, sizes, column.unsigned, charset

    return list(map(shown, table.columns)) == list(map(shown, columns))
