"""Writes values as SQL literals and reads them back from query results, without any loss."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson
from asyncmy.converters import escape_string

from hawser.core.rows.schema import UTF8_CHARSETS, Column, Kind, quote
from hawser.core.rows.values import Row, Value, decimal_value, label_value, time_value
from hawser.core.rules.binding import ColumnBinding
from hawser.site.mysql.connection import RawRow

# MySQL's JSON parser is exact only for doubles of up to 15 digits with a small exponent.
_INEXACT_DOUBLE = re.compile(r"[\d.]{17}|\d[eE][-+]?\d")


def literal(value: Value) -> str:
    if isinstance(value, str):
        return f"'{escape_string(value)}'"
    if isinstance(value, bytes):
        return f"x'{value.hex()}'"
    if isinstance(value, float):
        text = repr(value)
        return text if "e" in text else f"{text}e0"
    return "NULL" if value is None else str(int(value))


def literal_writer(column: Column) -> Callable[[Value], str]:
    """Returns a function that writes a value as a literal, to store in the column or to compare with it.

    The value must have the form that the column's type has in a row: the function does not check it.
    """
    if column.kind is Kind.DECIMAL:
        # MySQL would compare a quoted decimal as a double.
        return lambda value: "NULL" if value is None else str(value)
    if column.kind is Kind.JSON:
        return _json_literal
    if column.kind is Kind.SET:
        # MySQL compares a SET as text, so the labels must be in the column's own order.
        order = {label: index for index, label in enumerate(column.labels)}
        return lambda value: literal(
            ",".join(sorted(value.split(","), key=lambda label: order.get(label, 0)))
            if isinstance(value, str)
            else value
        )
    if column.kind is Kind.TEXT:
        return lambda value: f"_{column.charset} {literal(value)}" if isinstance(value, bytes) else literal(value)
    return literal


def bound_literal_writer(binding: ColumnBinding) -> Callable[[Value], str]:
    """Returns a function that converts a plan's value to the bound column's type, and writes it as a literal."""
    write, convert = literal_writer(binding.column), binding.to_site
    return (lambda value: write(convert(value))) if convert else write


def any_of(names: Sequence[str], literals: Iterable[Sequence[str]]) -> str:
    """Returns the SQL condition that the named columns equal one of the rows of literals."""
    quoted = list(map(quote, names))
    if len(quoted) == 1:
        return f"{quoted[0]} IN ({','.join(row[0] for row in literals)})"
    return " OR ".join(" AND ".join(map("{}={}".format, quoted, row)) for row in literals)


def column_literals(binding: ColumnBinding, values: Sequence[Any]) -> Iterable[str]:
    """Writes many values of one column as `bound_literal_writer` does, but much faster if all have one plain type."""
    kind, types = binding.column.kind, set(map(type, values))
    if not binding.to_site and (types == {int} or (types == {str} and kind is Kind.DECIMAL)) and kind is not Kind.JSON:
        return map(str, values)
    if not binding.to_site and types == {str} and kind not in (Kind.JSON, Kind.SET):
        plain = escape_string(joined := "".join(values)) == joined
        return [f"'{value}'" for value in (values if plain else map(escape_string, values))]
    return map(bound_literal_writer(binding), values)


def _json_literal(value: Value) -> str:
    """Writes a JSON document. Each double that MySQL's JSON parser might round is set again by JSON_REPLACE."""
    if not isinstance(value, str) or not _INEXACT_DOUBLE.search(value):
        return literal(value)
    exact = [f"{literal(path)},{literal(number)}" for path, number in _inexact_doubles(orjson.loads(value), "$")]
    return f"JSON_REPLACE({literal(value)},{','.join(exact)})" if exact else literal(value)


def _inexact_doubles(node: Any, path: str) -> Iterator[tuple[str, float]]:
    """Yields the path and the value of each double in a JSON document that MySQL's parser might round."""
    if isinstance(node, float) and _INEXACT_DOUBLE.search(repr(node)):
        yield path, node
    elif isinstance(node, list):
        for index, item in enumerate(node):
            yield from _inexact_doubles(item, f"{path}[{index}]")
    elif isinstance(node, dict):
        for key, item in node.items():
            yield from _inexact_doubles(item, f"{path}.{orjson.dumps(key).decode()}")


def text_or_bytes(raw: bytes) -> Value:
    """Decodes UTF-8, or returns the bytes if that fails: MySQL's UTF-8 allows surrogates, and Python's does not."""
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def unicode_or_raw(expression: str, charset: str) -> str:
    """Returns SQL that reads text which is not in UTF-8. `read_unicode_or_raw` decodes its result.

    The result is "u" and the text in UTF-8 if that converts back to the same bytes. Otherwise it is "b" and the bytes.
    """
    raw, utf8 = f"CAST({expression} AS BINARY)", f"CONVERT({expression} USING utf8mb4)"
    exact = f"CAST(CONVERT({utf8} USING {charset}) AS BINARY) = {raw}"
    return f"IF({exact}, CONCAT(x'75', CAST({utf8} AS BINARY)), CONCAT(x'62', {raw}))"


def read_unicode_or_raw(cell: bytes) -> Value:
    return cell[1:].decode(errors="replace") if cell[:1] == b"u" else cell[1:]


def _column_reader(column: Column) -> tuple[str, Callable[[bytes], Value]]:
    """Returns the expression that selects a column exactly, and the function that decodes the selected cell."""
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
    """Builds the select list for some columns, and decodes the query's result into rows."""

    def __init__(self, columns: Sequence[Column], only: Collection[int] | None = None) -> None:
        """Reads all columns, or `only` those at the given positions. The others are then None in each row."""
        readers = [
            _column_reader(column) if only is None or position in only else ("NULL", bytes)
            for position, column in enumerate(columns)
        ]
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
