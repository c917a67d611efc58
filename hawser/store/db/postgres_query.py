"""The decorators that make each declaration in a `*_queries.py` module run its SQL on PostgreSQL.

hawser/core/base/named_sql.py describes the declarations. Here a row can also be a pydantic model, whose fields are
filled by the columns' names. A NamedTuple is filled by position, so its query must not end in `SELECT *`: this release
must still work after a later one has added a column.
"""

from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from pydantic import BaseModel

from hawser.core.base.named_sql import FetchMode, NamedQuery
from hawser.store.db.database import Session

_P = ParamSpec("_P")
_T = TypeVar("_T")


def query(
    declaration: Callable[Concatenate[Session, _P], Awaitable[_T]],
) -> Callable[Concatenate[Session, _P], Coroutine[Any, Any, _T]]:
    """Replaces an empty function with one that runs the query of the same name."""
    named = NamedQuery(declaration)
    if isinstance(model := named.row_type, type) and issubclass(model, BaseModel):
        named.make_row = lambda record: model.model_validate(dict(record))

    @wraps(declaration)
    async def run(session: Session, /, *arguments: _P.args, **keywords: _P.kwargs) -> Any:
        connection, parameters = session._connection, named.bind(arguments, keywords)
        if named.fetch_mode is FetchMode.NOTHING:
            await connection.execute(named.sql, *parameters)
            return None
        if named.fetch_mode is FetchMode.ALL:
            return list(map(named.make_row, await connection.fetch(named.sql, *parameters)))
        return named.result_from(await connection.fetchrow(named.sql, *parameters))

    return run


def bulk_query(
    declaration: Callable[[Session, Iterable[_T]], Awaitable[None]],
) -> Callable[[Session, Iterable[_T]], Coroutine[Any, Any, None]]:
    """Does the same for a statement that runs once for each NamedTuple of parameters, all in one round trip."""
    named = NamedQuery(declaration)

    @wraps(declaration)
    async def run(session: Session, rows: Iterable[Any]) -> None:
        await session._connection.executemany(named.sql, rows)

    return run
