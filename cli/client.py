"""Calls the operator API."""

import os
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import httpx
import orjson
from pydantic import BaseModel, TypeAdapter, ValidationError

from hawser.core.arbitration import Conflict
from hawser.core.audit import AuditEntry
from hawser.core.errors import HawserError, InvalidInputError, RulesRefusedError
from hawser.core.fields import MAX_PAGE
from hawser.core.loads import Snapshot
from hawser.core.operating import Expiry, Failure
from hawser.core.troubles import Alert
from sandbox.location import sandbox_folder

_Answer = TypeVar("_Answer")
_Listed = TypeVar("_Listed", Alert, AuditEntry, Conflict, Expiry, Snapshot)


class UnavailableError(HawserError):
    pass


class Api:
    def __init__(self) -> None:
        url, token, ca_file = (os.environ.get(f"HAWSER_{name}") for name in ("URL", "TOKEN", "CA_FILE"))
        local = not url
        if not url:
            try:
                sandbox = orjson.loads((sandbox_folder() / "sandbox.json").read_bytes())
            except FileNotFoundError:
                raise HawserError(
                    "There is no shore to talk to. Set HAWSER_URL and HAWSER_TOKEN, or run: hawser sandbox up"
                ) from None
            url, token, ca_file = sandbox["api_url"], token or sandbox["token"], sandbox["ca_file"]
        self.url = str(url).rstrip("/")
        try:
            self._client = httpx.Client(
                base_url=f"{self.url}/v1",
                headers={"authorization": f"Bearer {token.strip()}"} if token else {},
                verify=ssl.create_default_context(cafile=ca_file or None),
                trust_env=not local,
                timeout=120,
            )
        except (OSError, ValueError, httpx.InvalidURL) as error:
            raise InvalidInputError(f"Check HAWSER_URL, HAWSER_TOKEN and HAWSER_CA_FILE: {error}") from None

    def call(
        self,
        method: str,
        path: str,
        answer: type[_Answer],
        body: BaseModel | None = None,
        query: Mapping[str, str | int | Sequence[int] | None] | None = None,
    ) -> _Answer:
        parameters = {name: value for name, value in (query or {}).items() if value is not None}
        try:
            response = self._client.request(method, path, params=parameters, json=body and body.model_dump(mode="json"))
        except httpx.HTTPError as error:
            raise UnavailableError(f"The operator API at {self._client.base_url} does not answer: {error}") from None
        try:
            if response.is_success:
                return TypeAdapter(answer).validate_json(response.content)
            failure = Failure.model_validate_json(response.content)
        except ValidationError:
            raise UnavailableError(
                f"{response.url} gave HTTP {response.status_code}, and no answer of Hawser's."
            ) from None
        if failure.problems:
            raise RulesRefusedError(failure.problems)
        kinds = {404: InvalidInputError, 413: InvalidInputError, 422: InvalidInputError, 503: UnavailableError}
        raise kinds.get(response.status_code, HawserError)(failure.error)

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
