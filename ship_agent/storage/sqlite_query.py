"""The `@query` decorator, which makes each declaration in queries.py run its SQL on the ship's SQLite connection."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import wraps
from sqlite3 import Cursor
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar, overload

from hawser.core.base.named_sql import FetchMode, NamedQuery

if TYPE_CHECKING:
    from ship_agent.storage.state import ShipState

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _fetch_lazily(named: NamedQuery, cursor: Cursor) -> Iterator[Any]:
    with closing(cursor):
        yield from map(named.make_row, cursor)


_FETCHERS: dict[FetchMode, Callable[[NamedQuery, Cursor], Any]] = {
    FetchMode.NOTHING: lambda named, cursor: None,
    FetchMode.ALL: lambda named, cursor: list(map(named.make_row, cursor)),
    FetchMode.AT_MOST_ONE: lambda named, cursor: named.result_from(cursor.fetchone()),
    FetchMode.EXACTLY_ONE: lambda named, cursor: named.result_from(cursor.fetchone()),
    FetchMode.LAZY: _fetch_lazily,
}


@overload
def query(
    declaration: Callable[Concatenate[ShipState, _P], Iterator[_T]],
) -> Callable[Concatenate[ShipState, _P], Generator[_T, None, None]]: ...
@overload
def query(declaration: Callable[Concatenate[ShipState, _P], _T]) -> Callable[Concatenate[ShipState, _P], _T]: ...
def query(declaration: Callable[..., Any]) -> Callable[..., Any]:
    """Replaces an empty function with one that runs the query of the same name. See hawser/core/base/named_sql.py.

    A lazy query returns a generator. Close it if you stop early, since an unfinished query keeps its snapshot open.
    """
    named = NamedQuery(declaration)
    fetch = _FETCHERS[named.fetch_mode]

    @wraps(declaration)
    def run(state: ShipState, /, *arguments: object, **keywords: object) -> Any:
        return fetch(named, state._db.execute(named.sql, named.bind(arguments, keywords)))

    return run
