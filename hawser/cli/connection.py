"""Finds the operator API, sends it requests, and turns its failures into errors. Only a failure needs pydantic."""

import os
import ssl
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import httpx
import orjson

from hawser.core.base.errors import HawserError, InvalidInputError, RulesRefusedError

Query = Mapping[str, str | int | Sequence[int] | None]
_Answer = TypeVar("_Answer")


class UnavailableError(HawserError):
    pass


class Connection:
    def __init__(self) -> None:
        url, token, ca_file = (os.environ.get(f"HAWSER_{name}") for name in ("URL", "TOKEN", "CA_FILE"))
        local = not url
        if not url:
            sandbox = _running_sandbox()
            url, token, ca_file = sandbox["api_url"], token or sandbox["token"], sandbox["ca_file"]
        self.url = url.rstrip("/")
        try:
            self._client = httpx.Client(
                base_url=f"{self.url}/v1",
                headers={"authorization": f"Bearer {token.strip()}"} if token else {},
                verify=_trusting(ca_file, Path(ca_file).read_bytes()) if ca_file else ssl.create_default_context(),
                trust_env=not local,
                timeout=120,
            )
        except (OSError, ValueError, httpx.InvalidURL) as error:
            raise InvalidInputError(f"Check HAWSER_URL, HAWSER_TOKEN and HAWSER_CA_FILE: {error}") from None

    def request(
        self, method: str, path: str, read: Callable[[bytes], _Answer], body: object = None, query: Query | None = None
    ) -> _Answer:
        """Gives what `read` makes of the answer. `read` raises ValueError if the answer is not one of Hawser's."""
        parameters = {name: value for name, value in (query or {}).items() if value is not None}
        try:
            response = self._client.request(method, path, params=parameters, json=body)
        except httpx.HTTPError as error:
            raise UnavailableError(f"The operator API at {self._client.base_url} does not answer: {error}") from None
        try:
            if response.is_success:
                return read(response.content)
            raise _failure(response)
        except ValueError:
            raise UnavailableError(
                f"{response.url} gave HTTP {response.status_code}, and no answer of Hawser's."
            ) from None


def _running_sandbox() -> dict[str, str]:
    from hawser.sandbox.location import sandbox_folder

    try:
        sandbox: dict[str, str] = orjson.loads((sandbox_folder() / "sandbox.json").read_bytes())
    except FileNotFoundError:
        raise HawserError(
            "There is no shore to talk to. Set HAWSER_URL and HAWSER_TOKEN, or run: hawser sandbox up"
        ) from None
    return sandbox


@lru_cache(maxsize=4)
def _trusting(ca_file: str, _content: bytes) -> ssl.SSLContext:
    """Makes a context that trusts one file. The content is part of the cache's key, since the file may be replaced."""
    return ssl.create_default_context(cafile=ca_file)


def _failure(response: httpx.Response) -> HawserError:
    from hawser.core.operator.operating import Failure

    failure = Failure.model_validate_json(response.content)
    if failure.problems:
        return RulesRefusedError(failure.problems)
    kinds = {404: InvalidInputError, 413: InvalidInputError, 422: InvalidInputError, 503: UnavailableError}
    return kinds.get(response.status_code, HawserError)(failure.error)
