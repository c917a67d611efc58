"""Reads a table by ranges of keys, or by keys, in pages of a bounded size."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence

from hawser.core.messages.chunks import KeyRange
from hawser.core.rows.schema import Column, Kind, Table, quote
from hawser.core.rows.values import Row, Value
from hawser.core.rules.binding import Binding
from hawser.core.rules.dataset import Bounds
from hawser.core.rules.filters import Condition, Group, Test
from hawser.site.mysql.connection import MySQL
from hawser.site.mysql.sql import RowReader, literal, speller, writer

PAGE_ROWS = 1000
_PAGE_BYTES = 2 << 20
_KEYS_A_QUERY = 500
# A page of rows that cannot be wider than this needs no measuring.
_NARROW_BYTES = 4096
_SIZED_KINDS = (Kind.TEXT, Kind.BINARY, Kind.JSON, Kind.GEOMETRY)


def equalities(root: Group, bind: Callable[[Condition], Test | None]) -> list[Test]:
    """The conditions of a filter that MySQL can use to narrow a read, with an index if there is one."""
    simple = (part for part in root.parts if isinstance(part, Condition) and part.operator in ("eq", "in"))
    return [test for test in map(bind, simple) if test and test.column.kind in (Kind.INTEGER, Kind.TEXT, Kind.BINARY)]


def among(column: Column, values: Iterable[Value]) -> str:
    return f"{quote(column.name)} IN ({','.join(map(writer(column), values))})"


def within(column: Column, window: Bounds) -> str:
    name = quote(column.name)
    return f"({name}>{'=' * window.start_included}{literal(window.start)} AND {name}<={literal(window.end)})"


def _rank_speller(binding: Binding) -> Callable[[Value], str]:
    """MySQL sorts an ENUM or a SET by its number, but compares it with text as text."""
    column, convert = binding.column, binding.to_site or (lambda value: value)
    if column.kind not in (Kind.ENUM, Kind.SET):
        return speller(binding)
    ranks = {label: at + 1 if column.kind is Kind.ENUM else 1 << at for at, label in enumerate(column.labels)}

    def spell(value: Value) -> str:
        if isinstance(value := convert(value), int):
            return str(value)
        labels = str(value).split(",") if column.kind is Kind.SET else [str(value)]
        return str(sum(ranks.get(label, 0) for label in labels))

    return spell


class Pager:
    """`key` binds the parts of a span's ends, which the caller has checked, and `bound` takes one from a row."""

    def __init__(
        self,
        table: Table,
        columns: Sequence[Column],
        key: Sequence[Binding],
        bound: Callable[[Row], Row],
        narrowing: Sequence[str] = (),
        locks: bool = False,
    ) -> None:
        self._table, self._reader, self._bound, self._narrowing = table.name.sql, RowReader(columns), bound, narrowing
        self._names = [quote(binding.column.name) for binding in key]
        self._ranks = list(map(_rank_speller, key))
        self._order, self._lock = ",".join(self._names), " FOR SHARE" * locks
        sized = [column for column in columns if column.kind in _SIZED_KINDS]
        narrow = sum(column.length * column.charset_width or _PAGE_BYTES for column in sized) <= _NARROW_BYTES
        self._size = "" if narrow else "+".join(f"IFNULL(LENGTH({quote(column.name)}),0)" for column in sized)

    def _beyond(self, bound: Row, strictly: str, last: str) -> str:
        """Written out, since MySQL uses no index for a comparison of rows."""
        parts = [(name, spell(value)) for name, spell, value in zip(self._names, self._ranks, bound, strict=True)]
        sql = f"{parts[-1][0]}{last}{parts[-1][1]}"
        for name, value in reversed(parts[:-1]):
            sql = f"{name}{strictly}{value} OR {name}={value} AND ({sql})"
        return f"({sql})"

    def _from(self, span: KeyRange, *conditions: str) -> str:
        where = [*self._narrowing, *conditions]
        if span.after:
            where.append(self._beyond(span.after, ">", ">"))
        if span.through:
            where.append(self._beyond(span.through, "<", "<="))
        return f"FROM {self._table} WHERE {' AND '.join(where) or 'TRUE'}"

    async def pages(
        self, mysql: MySQL, span: KeyRange, limit: int = PAGE_ROWS
    ) -> AsyncGenerator[tuple[list[Row], bool], None]:
        """Each with whether it is the last."""
        while True:
            rows_from = f"{self._from(span)} ORDER BY {self._order} LIMIT"
            while limit > 1 and await self._too_large(mysql, f"{rows_from} {limit}"):
                limit = -(-limit // 4)
            found = await mysql.rows(f"SELECT {self._reader.select_list} {rows_from} {limit}{self._lock}")
            rows = self._reader.read_all(found)
            yield rows, len(rows) < limit
            if len(rows) < limit:
                return
            span, limit = span._replace(after=self._bound(rows[-1])), min(PAGE_ROWS, 2 * limit)

    async def _too_large(self, mysql: MySQL, rows_from: str) -> bool:
        sql = f"SELECT SUM(size) > {_PAGE_BYTES} FROM (SELECT {self._size} AS size {rows_from}) AS page"
        return bool(self._size) and (await mysql.rows(sql))[0][0] == b"1"

    async def lookups(self, mysql: MySQL, bounds: Sequence[Row]) -> AsyncIterator[tuple[int, list[Row]]]:
        """The rows with those keys, each page with how many keys have been looked up so far."""
        start, limit = 0, _KEYS_A_QUERY
        while some := bounds[start : start + limit]:
            parts = (zip(self._names, self._ranks, bound, strict=True) for bound in some)
            keys = " OR ".join(" AND ".join(f"{name}={spell(value)}" for name, spell, value in each) for each in parts)
            rows_from = f"FROM {self._table} WHERE {keys}"
            if len(some) > 1 and await self._too_large(mysql, rows_from):
                limit = -(-len(some) // 4)
                continue
            start += len(some)
            found = await mysql.rows(f"SELECT {self._reader.select_list} {rows_from}{self._lock}")
            yield start, self._reader.read_all(found)

    async def count(self, mysql: MySQL, span: KeyRange, at_most: int) -> int:
        return int(
            (await mysql.texts(f"SELECT COUNT(*) FROM (SELECT 1 {self._from(span)} LIMIT {at_most}) AS t"))[0][0]
        )

    async def first(self, mysql: MySQL, span: KeyRange, *conditions: str, offset: int = 0, limit: int = 1) -> list[Row]:
        rows_from = f"{self._from(span, *conditions)} ORDER BY {self._order} LIMIT {offset},{limit}"
        return self._reader.read_all(await mysql.rows(f"SELECT {self._reader.select_list} {rows_from}"))


def order_of(key: Mapping[int, Column], table: Table) -> tuple[int, ...]:
    """Of those positions, the ones in the table's primary key, in its order."""
    by_name = {column.name.lower(): at for at, column in key.items()}
    return tuple(by_name[name.lower()] for name in table.key if name.lower() in by_name)
