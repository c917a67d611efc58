"""Reads a table by ranges of keys, or by keys, in pages of a bounded size."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from math import ceil

from hawser.core.messages.chunks import KeyRange
from hawser.core.rows.schema import Column, Kind, Table, quote
from hawser.core.rows.values import Row, Value
from hawser.core.rules.binding import ColumnBinding
from hawser.core.rules.dataset import Bounds
from hawser.core.rules.filters import ColumnTest, Condition, ConditionGroup
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.sql import RowReader, bound_literal_writer, literal, literal_writer

PAGE_ROWS = 1000
_PAGE_BYTES = 2 << 20
_KEYS_PER_QUERY = 500
# If no row can be wider than this, a page is not measured before it is read.
_NARROW_BYTES = 4096
_SIZED_KINDS = (Kind.TEXT, Kind.BINARY, Kind.JSON, Kind.GEOMETRY)


def narrowing_tests(root: ConditionGroup, bind: Callable[[Condition], ColumnTest | None]) -> list[ColumnTest]:
    """Returns the tests of a filter that MySQL can use to narrow a read, with an index if there is one."""
    simple = (part for part in root.parts if isinstance(part, Condition) and part.operator in ("eq", "in"))
    return [test for test in map(bind, simple) if test and test.column.kind in (Kind.INTEGER, Kind.TEXT, Kind.BINARY)]


def in_condition(column: Column, values: Iterable[Value]) -> str:
    return f"{quote(column.name)} IN ({','.join(map(literal_writer(column), values))})"


def window_condition(column: Column, window: Bounds) -> str:
    name = quote(column.name)
    after = ">=" if window.start_included else ">"
    return f"({name}{after}{literal(window.start)} AND {name}<={literal(window.end)})"


def _sort_value_writer(binding: ColumnBinding) -> Callable[[Value], str]:
    """Returns a function that writes a key's part as a literal which compares in the order of ORDER BY.

    MySQL sorts an ENUM or a SET by its number, but compares it with text as text. So these are written as numbers.
    """
    column, convert = binding.column, binding.to_site or (lambda value: value)
    if column.kind not in (Kind.ENUM, Kind.SET):
        return bound_literal_writer(binding)
    ranks = {label: index + 1 if column.kind is Kind.ENUM else 1 << index for index, label in enumerate(column.labels)}

    def write(value: Value) -> str:
        if isinstance(value := convert(value), int):
            return str(value)
        labels = str(value).split(",") if column.kind is Kind.SET else [str(value)]
        return str(sum(ranks.get(label, 0) for label in labels))

    return write


class Pager:
    """Reads one table in the order of its key. The caller has checked the types of all keys that it passes.

    `key` binds the columns to sort by, and `sort_key` returns their values for a row that was read. `narrowing` has SQL
    conditions that every read of a range adds.
    """

    def __init__(
        self,
        table: Table,
        columns: Sequence[Column],
        key: Sequence[ColumnBinding],
        sort_key: Callable[[Row], Row],
        narrowing: Sequence[str] = (),
        locks: bool = False,
    ) -> None:
        self._table = table.name.sql
        self._reader = RowReader(columns)
        self._sort_key, self._narrowing = sort_key, narrowing
        self._names = [quote(binding.column.name) for binding in key]
        self._writers = list(map(_sort_value_writer, key))
        self._order = ",".join(self._names)
        self._lock = " FOR SHARE" if locks else ""
        sized = [column for column in columns if column.kind in _SIZED_KINDS]
        is_narrow = sum(column.length * column.charset_width or _PAGE_BYTES for column in sized) <= _NARROW_BYTES
        self._size_sql = "" if is_narrow else "+".join(f"IFNULL(LENGTH({quote(column.name)}),0)" for column in sized)

    def _compare_key(self, sort_key: Row, operator: str, last_operator: str) -> str:
        """Returns SQL that compares the key with `sort_key` part by part: MySQL uses no index to compare rows."""
        parts = [(name, write(value)) for name, write, value in zip(self._names, self._writers, sort_key, strict=True)]
        sql = f"{parts[-1][0]}{last_operator}{parts[-1][1]}"
        for name, value in reversed(parts[:-1]):
            sql = f"{name}{operator}{value} OR {name}={value} AND ({sql})"
        return f"({sql})"

    def _from_where(self, span: KeyRange, *conditions: str) -> str:
        where = [*self._narrowing, *conditions]
        if span.after:
            where.append(self._compare_key(span.after, ">", ">"))
        if span.through:
            where.append(self._compare_key(span.through, "<", "<="))
        return f"FROM {self._table} WHERE {' AND '.join(where) or 'TRUE'}"

    async def pages(
        self, mysql: MySQL, span: KeyRange, limit: int = PAGE_ROWS
    ) -> AsyncGenerator[tuple[list[Row], bool], None]:
        """Yields the rows in a key range page by page, each page with whether it is the last."""
        while True:
            rows_from = f"{self._from_where(span)} ORDER BY {self._order} LIMIT"
            while limit > 1 and await self._too_large(mysql, f"{rows_from} {limit}"):
                limit = ceil(limit / 4)
            raw_rows = await mysql.rows(f"SELECT {self._reader.select_list} {rows_from} {limit}{self._lock}")
            rows = self._reader.read_all(raw_rows)
            yield rows, len(rows) < limit
            if len(rows) < limit:
                return
            span, limit = span._replace(after=self._sort_key(rows[-1])), min(PAGE_ROWS, 2 * limit)

    async def _too_large(self, mysql: MySQL, rows_from: str) -> bool:
        sql = f"SELECT SUM(size) > {_PAGE_BYTES} FROM (SELECT {self._size_sql} AS size {rows_from}) AS page"
        return bool(self._size_sql) and (await mysql.rows(sql))[0][0] == b"1"

    async def lookups(self, mysql: MySQL, sort_keys: Sequence[Row]) -> AsyncIterator[tuple[int, list[Row]]]:
        """Yields the rows with those keys page by page, each page after the number of keys looked up so far."""
        start, limit = 0, _KEYS_PER_QUERY
        while wanted := sort_keys[start : start + limit]:
            parts = (zip(self._names, self._writers, key, strict=True) for key in wanted)
            conditions = (" AND ".join(f"{name}={write(value)}" for name, write, value in key) for key in parts)
            rows_from = f"FROM {self._table} WHERE {' OR '.join(conditions)}"
            if len(wanted) > 1 and await self._too_large(mysql, rows_from):
                limit = ceil(len(wanted) / 4)
                continue
            start += len(wanted)
            raw_rows = await mysql.rows(f"SELECT {self._reader.select_list} {rows_from}{self._lock}")
            yield start, self._reader.read_all(raw_rows)

    async def count(self, mysql: MySQL, span: KeyRange, at_most: int) -> int:
        rows = await mysql.texts(f"SELECT COUNT(*) FROM (SELECT 1 {self._from_where(span)} LIMIT {at_most}) AS t")
        return int(rows[0][0])

    async def first(self, mysql: MySQL, span: KeyRange, *conditions: str, offset: int = 0, limit: int = 1) -> list[Row]:
        rows_from = f"{self._from_where(span, *conditions)} ORDER BY {self._order} LIMIT {offset},{limit}"
        return self._reader.read_all(await mysql.rows(f"SELECT {self._reader.select_list} {rows_from}"))


def key_order(key: Mapping[int, Column], table: Table) -> tuple[int, ...]:
    """Returns the positions of those `key` columns that are in the table's primary key, in the primary key's order."""
    by_name = {column.name.lower(): position for position, column in key.items()}
    return tuple(by_name[name.lower()] for name in table.key if name.lower() in by_name)


def pager_by(table: Table, columns: Sequence[Column], by: Sequence[Column], locks: bool = False) -> Pager:
    """Returns a pager that reads `columns`, for `lookups` by the values of the columns `by`."""
    return Pager(table, columns, list(map(ColumnBinding, by)), lambda row: row, locks=locks)


async def rows_by_value(
    mysql: MySQL,
    table: Table,
    columns: Sequence[Column],
    by: Sequence[Column],
    values: Collection[Row],
    locks: bool = False,
) -> list[Row]:
    """Returns `columns` of all the rows that have one of the values in the columns `by`."""
    pages = pager_by(table, columns, by, locks).lookups(mysql, list(values))
    return [row async for _, page in pages for row in page]
