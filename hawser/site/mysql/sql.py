"""Values to SQL and back, exactly."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson
from asyncmy.converters import escape_string

from hawser.core.rows.schema import UTF8_CHARSETS, Column, Kind, quote
from hawser.core.rows.values import Row, Value, decimal_value, label_value, time_value
from hawser.core.rules.binding import Binding
from hawser.site.mysql.connection import RawRow

# MySQL's JSON parser is exact only for doubles of up to 15 digits with a small exponent.
_HARD_DOUBLE = re.compile(r"[\d.]{17}|\d[eE][-+]?\d")


def literal(value: Value) -> str:
    if isinstance(value, str):
        return f"'{escape_string(value)}'"
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if isinstance(value, float):
        text = repr(value)
        return text if "e" in text else f"{text}e0"
    return "NULL" if value is None else str(int(value))


def writer(column: Column) -> Callable[[Value], str]:
    """Spells a value for storing in, or comparing with, the column. The value must be of the column's form."""
    if column.kind is Kind.DECIMAL:
        # Quoted, it would be compared as a double.
        return lambda value: "NULL" if value is None else str(value)
    if column.kind is Kind.JSON:
        return _json_literal
    if column.kind is Kind.SET:
        # A comparison is of text, in the order of the column's own labels.
        order = {label: at for at, label in enumerate(column.labels)}
        return lambda value: literal(
            ",".join(sorted(value.split(","), key=lambda label: order.get(label, 0)))
            if isinstance(value, str)
            else value
        )
    if column.kind is Kind.TEXT:
        return lambda value: f"_{column.charset} {literal(value)}" if isinstance(value, bytes) else literal(value)
    return literal


def speller(binding: Binding) -> Callable[[Value], str]:
    spell, convert = writer(binding.column), binding.to_site
    return (lambda value: spell(convert(value))) if convert else spell


def any_of(names: Sequence[str], literals: Iterable[Sequence[str]]) -> str:
    """Gives the SQL condition that those columns hold one of those rows of spelled values."""
    quoted = list(map(quote, names))
    if len(quoted) == 1:
        return f"{quoted[0]} IN ({','.join(each[0] for each in literals)})"
    return " OR ".join(" AND ".join(map("{}={}".format, quoted, each)) for each in literals)


def spell_column(binding: Binding, values: Sequence[Any]) -> Iterable[str]:
    """As `speller` does, but much faster where all are plain."""
    kind, types = binding.column.kind, set(map(type, values))
    if not binding.to_site and (types == {int} or (types == {str} and kind is Kind.DECIMAL)) and kind is not Kind.JSON:
        return map(str, values)
    if not binding.to_site and types == {str} and kind not in (Kind.JSON, Kind.SET):
        plain = escape_string(joined := "".join(values)) == joined
        return [f"'{value}'" for value in (values if plain else map(escape_string, values))]
    return map(speller(binding), values)


def _json_literal(value: Value) -> str:
    if not isinstance(value, str) or not _HARD_DOUBLE.search(value):
        return literal(value)
    exact = [f"{literal(path)},{literal(number)}" for path, number in _doubles(orjson.loads(value), "$")]
    return f"JSON_REPLACE({literal(value)},{','.join(exact)})" if exact else literal(value)


def _doubles(node: Any, path: str) -> Iterator[tuple[str, float]]:
    if isinstance(node, float) and _HARD_DOUBLE.search(repr(node)):
        yield path, node
    elif isinstance(node, list):
        for at, item in enumerate(node):
            yield from _doubles(item, f"{path}[{at}]")
    elif isinstance(node, dict):
        for key, item in node.items():
            yield from _doubles(item, f"{path}.{orjson.dumps(key).decode()}")


def text_or_bytes(raw: bytes) -> Value:
    """MySQL's UTF-8 allows surrogates, which text cannot hold."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def unicode_or_raw(expression: str, charset: str) -> str:
    """SQL for text in another character set: "u" and its UTF-8 if that converts back, else "b" and its bytes."""
    raw, utf8 = f"CAST({expression} AS BINARY)", f"CONVERT({expression} USING utf8mb4)"
    exact = f"CAST(CONVERT({utf8} USING {charset}) AS BINARY) = {raw}"
    return f"IF({exact}, CONCAT(x'75', CAST({utf8} AS BINARY)), CONCAT(x'62', {raw}))"


def read_unicode_or_raw(cell: bytes) -> Value:
    return cell[1:].decode(errors="replace") if cell[:1] == b"u" else cell[1:]


def _reader(column: Column) -> tuple[str, Callable[[bytes], Value]]:
    name = quote(column.name)
    match column.kind:
        case Kind.INTEGER | Kind.YEAR:
            return name, int
        case Kind.BIT:
            return f"CAST({name} AS UNSIGNED)", int
        case Kind.ENUM | Kind.SET:
            return f"CAST({name} AS UNSIGNED)", lambda cell: label_value(column, int(cell))
        case Kind.FLOAT:
            # A plain SELECT prints only six digits of a FLOAT.
            return f"CAST({name} AS DOUBLE)", float
        case Kind.DECIMAL:
            return name, lambda cell: decimal_value(cell.decode())
        case Kind.DATE | Kind.DATETIME | Kind.TIME:
            return name, lambda cell: time_value(cell.decode())
        case Kind.TEXT if column.charset not in UTF8_CHARSETS:
            return unicode_or_raw(name, column.charset), read_unicode_or_raw
        case Kind.TEXT | Kind.JSON:
            return name, text_or_bytes
    return name, bytes


class RowReader:
    """The select list for some columns, and the way from its result to values."""

    def __init__(self, columns: Sequence[Column], only: Collection[int] | None = None) -> None:
        """With `only`, the columns in the other places are not read, and give NULL."""
        readers = [_reader(each) if only is None or at in only else ("NULL", bytes) for at, each in enumerate(columns)]
        self.select_list = ", ".join(expression for expression, _ in readers)
        self._decoders = [decode for _, decode in readers]

    def read_all(self, raws: Sequence[RawRow]) -> list[Row]:
        return list(zip(*map(_read_column, self._decoders, zip(*raws, strict=True)), strict=True))


def _read_column(decode: Callable[[bytes], Value], cells: Sequence[Any]) -> Sequence[Value]:
    if None in cells:
        return [None if cell is None else decode(cell) for cell in cells]
    with suppress(UnicodeDecodeError):
        return list(map(bytes.decode if decode is text_or_bytes else decode, cells))
    return list(map(decode, cells))
