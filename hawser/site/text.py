"""Questions about text that only MySQL can answer: its character tables and collations differ from Python's."""

from collections.abc import Collection, Iterable, Sequence

from hawser.core.filters import Passing, RowFilter, Test
from hawser.core.schema import Kind
from hawser.core.values import Row, Value
from hawser.site.mysql import MySQL, bundles
from hawser.site.sql import literal, read_unicode_or_raw, unicode_or_raw

_OPERATORS = {"eq": "=", "ne": "<>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "in": "IN"}


async def transcode(mysql: MySQL, charset: str, texts: Collection[bytes]) -> dict[bytes, Value]:
    """The value of each text, given as bytes in that character set."""
    raws = list(texts)
    values: dict[bytes, Value] = {}
    for table in _tables(f"_{charset} {literal(raw)}" for raw in raws):
        for at, cell in await mysql.rows(f"SELECT i, {unicode_or_raw('v', charset)} FROM {table}"):
            values[raws[int(at or 0)]] = read_unicode_or_raw(cell or b"")
    return values


async def passing_values(mysql: MySQL, row_filter: RowFilter, rows: Sequence[Row]) -> Passing:
    return {
        test: await _passing(mysql, test, {row[test.position] for row in rows})
        for test in row_filter.tests
        if test.collated
    }


async def _passing(mysql: MySQL, test: Test, candidates: set[Value]) -> set[Value]:
    column = test.column
    values = [value for value in candidates if isinstance(value, str | bytes | int)]

    def spell(value: Value) -> str:
        if column.kind is not Kind.TEXT and isinstance(value, int):
            value = "?" if value else ""
        # With no collation known, the character set's default applies.
        collate = column.collation and f" COLLATE `{column.collation}`"
        return f"CONVERT({literal(value)} USING {column.charset}){collate}"

    condition = f"v {_OPERATORS[test.operator]} ({', '.join(map(literal, test.literals))})"
    found: set[Value] = set()
    for table in _tables(map(spell, values)):
        found.update(values[int(at or 0)] for (at,) in await mysql.rows(f"SELECT i FROM {table} WHERE {condition}"))
    return found


def _tables(expressions: Iterable[str]) -> Iterable[str]:
    """Derived tables of a number `i` and a value `v`."""
    for rows in bundles(f"ROW({at},{expression})" for at, expression in enumerate(expressions)):
        yield f"(VALUES {','.join(rows)}) AS t (i, v)"
