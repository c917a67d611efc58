"""A client of the operator API that sends and returns its pydantic models, and pages through its lists."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel, TypeAdapter

from hawser.cli.connection import Connection, Query
from hawser.core.base.fields import MAX_PAGE


class _HasId(Protocol):
    """An item of a list that the API orders by id."""

    id: int


_Response = TypeVar("_Response")
_Item = TypeVar("_Item", bound=_HasId)
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


class Api(Connection):
    """A connection to the operator API that validates each response against a given type."""

    def call(
        self,
        method: str,
        path: str,
        response_type: type[_Response],
        body: BaseModel | None = None,
        query: Query | None = None,
    ) -> _Response:
        adapter: TypeAdapter[_Response] = _adapter(response_type)
        return self.request(method, path, adapter.validate_json, body and body.model_dump(mode="json"), query)

    def iter_all(
        self,
        path: str,
        page_type: type[list[_Response]],
        cursor_of: Callable[[_Response], str | int],
        filters: Mapping[str, str | int | None] | None = None,
    ) -> Iterator[_Response]:
        """Yields every item of a list. Each page is requested `after` the cursor of the previous page's last item."""
        query = {**(filters or {}), "limit": MAX_PAGE}
        while len(page := self.call("GET", path, page_type, query=query)) == MAX_PAGE:
            yield from page
            query["after"] = cursor_of(page[-1])
        yield from page

    def list_newest(
        self, path: str, page_type: type[list[_Item]], limit: int | None, filters: Mapping[str, str | None]
    ) -> list[_Item]:
        """Returns the newest `limit` items of a list, or all items if `limit` is None. The oldest comes first."""
        items: list[_Item] = []
        while not limit or len(items) < limit:
            size = min(MAX_PAGE, limit - len(items)) if limit else MAX_PAGE
            before = items[-1].id if items else None
            page = self.call("GET", path, page_type, query={**filters, "limit": size, "before": before})
            items += page
            if len(page) < size:
                break
        return items[::-1]
