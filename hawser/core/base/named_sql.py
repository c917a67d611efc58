"""Pairs the queries of a .sql file with the typed functions that declare them. No database driver is known here.

Each query in `queries.sql` stands under a line `-- name: the_name`. The module `queries.py` beside it declares an empty
function of that name, which the driver's `@query` decorator replaces with one that runs the query:

    @query
    def outbox_flows(state: ShipState) -> list[OutboxFlow]: ...

The first parameter supplies the connection, and the others are the query's parameters, in order. The return annotation
says how to fetch (see `FetchMode`). A row is a NamedTuple with a field for each column, or a plain type for one column.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from functools import cache, cached_property
from operator import itemgetter
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin


class FetchMode(Enum):
    """How a query's rows are fetched. Each value shows the return annotation that asks for it."""

    NOTHING = "None"
    ALL = "list[T]"
    AT_MOST_ONE = "T | None"
    EXACTLY_ONE = "T"
    LAZY = "Iterator[T]"


class NamedQuery:
    """A query's SQL, with what its declaration says about it. It is made once, when the declaration is imported."""

    def __init__(self, declaration: Callable[..., object]) -> None:
        self._declaration = declaration
        self.name = declaration.__name__
        module = declaration.__globals__
        file, queries = _queries_beside(module["__file__"])
        if self.name not in queries:
            raise LookupError(f"{file} has no query for the function {self.name}. Add `-- name: {self.name}` there.")
        self.sql = queries[self.name]
        self.parameter_count = declaration.__code__.co_argcount + declaration.__code__.co_kwonlyargcount - 1
        returns = declaration.__annotations__["return"]
        # Only this annotation is evaluated, so the others may name types that are imported under TYPE_CHECKING.
        self.fetch_mode, self.row_type = _read_annotation(
            eval(returns, module) if isinstance(returns, str) else returns
        )
        self.make_row = _row_maker(self.row_type)
        """Converts one of the driver's rows to `row_type`."""

    def bind(self, arguments: tuple[object, ...], keywords: Mapping[str, object]) -> tuple[object, ...]:
        """Returns the query's parameters in order, given a call's arguments after the first."""
        if not keywords and len(arguments) == self.parameter_count:
            return arguments
        bound = self._signature.bind(None, *arguments, **keywords)
        bound.apply_defaults()
        return tuple(bound.arguments.values())[1:]

    @cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._declaration)

    def result_from(self, row: Any) -> Any:
        """Returns the result of a query for one row, given the row that the driver fetched, if any."""
        if row is not None:
            return self.make_row(row)
        if self.fetch_mode is FetchMode.EXACTLY_ONE:
            raise LookupError(f"The query {self.name} found no row.")
        return None


def parse_queries(text: str) -> dict[str, str]:
    """Returns the queries in the text of a .sql file, by name."""
    _, *parts = re.split(r"^-- name: (\w+)\n", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


@cache
def _queries_beside(module_file: str) -> tuple[Path, dict[str, str]]:
    file = Path(module_file).with_suffix(".sql")
    return file, parse_queries(file.read_text("utf-8"))


def _read_annotation(returns: Any) -> tuple[FetchMode, Any]:
    """Returns the fetch mode and the row type that a return annotation asks for."""
    origin, members = get_origin(returns), get_args(returns)
    if returns is None:
        return FetchMode.NOTHING, None
    if origin is list:
        return FetchMode.ALL, members[0]
    if origin is Iterator:
        return FetchMode.LAZY, members[0]
    if origin in (UnionType, Union) and NoneType in members:
        return FetchMode.AT_MOST_ONE, next(member for member in members if member is not NoneType)
    return FetchMode.EXACTLY_ONE, returns


def _row_maker(row_type: Any) -> Callable[[Any], Any]:
    if row_type is bool:
        # SQLite has no boolean type, and returns 0 or 1.
        return lambda row: bool(row[0])
    return getattr(row_type, "_make", itemgetter(0))
