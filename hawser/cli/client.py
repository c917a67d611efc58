"""Calls the operator API with its models, and follows the pages of its lists."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, TypeAdapter

from hawser.cli.connection import Connection, Query
from hawser.core.base.fields import MAX_PAGE


class _Numbered(Protocol):
    id: int


_Answer = TypeVar("_Answer")
_Listed = TypeVar("_Listed", bound=_Numbered)
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Api(Connection):
    def call(
        self, method: str, path: str, answer: type[_Answer], body: BaseModel | None = None, query: Query | None = None
    ) -> _Answer:
        adapter: TypeAdapter[_Answer] = _adapter(answer)
        return self.request(method, path, adapter.validate_json, body and body.model_dump(mode="json"), query)

    def every(
        self,
        path: str,
        page: type[list[_Answer]],
        place: Callable[[_Answer], str | int],
        filters: Mapping[str, str | int | None] | None = None,
    ) -> Iterator[_Answer]:
        """All of a list whose pages go on `after` the place of an item."""
        query = {**(filters or {}), "limit": MAX_PAGE}
        while len(items := self.call("GET", path, page, query=query)) == MAX_PAGE:
            yield from items
            query["after"] = place(items[-1])
        yield from items

    def newest(
        self, path: str, page: type[list[_Listed]], limit: int | None, filters: Mapping[str, str | None]
    ) -> list[_Listed]:
        """The last so many of a list, or all of it, oldest first."""
        found: list[_Listed] = []
        while size := min(MAX_PAGE, limit - len(found)) if limit else MAX_PAGE:
            items = self.call(
                "GET", path, page, query={**filters, "limit": size, "before": found[-1].id if found else None}
            )
            found += items
            if len(items) < size:
                break
        return found[::-1]
