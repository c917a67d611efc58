"""Finds the operator API, sends requests to it, and raises its failures as errors.

This module imports pydantic only to read a failure, so that `hawser status` starts quickly.
"""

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
_Response = TypeVar("_Response")


class UnavailableError(HawserError):
    """The operator API cannot be reached, or cannot serve just now. A later request may succeed."""


class Connection:
    """An HTTP client for the operator API that HAWSER_URL names, or else for that of the running sandbox."""

    def __init__(self) -> None:
        url, token, ca_file = (os.environ.get(f"HAWSER_{name}") for name in ("URL", "TOKEN", "CA_FILE"))
        is_sandbox = not url
        if not url:
            sandbox = _read_sandbox_description()
            url, token, ca_file = sandbox["api_url"], token or sandbox["token"], sandbox["ca_file"]
        self.url = url.rstrip("/")
        try:
            self._client = httpx.Client(
                base_url=f"{self.url}/v1",
                headers={"authorization": f"Bearer {token.strip()}"} if token else {},
                verify=_tls_context(ca_file, Path(ca_file).read_bytes()) if ca_file else ssl.create_default_context(),
                trust_env=not is_sandbox,
                timeout=120,
            )
        except (OSError, ValueError, httpx.InvalidURL) as error:
            raise InvalidInputError(f"Check HAWSER_URL, HAWSER_TOKEN and HAWSER_CA_FILE: {error}") from None

    def request(
        self,
        method: str,
        path: str,
        parse: Callable[[bytes], _Response],
        body: object = None,
        query: Query | None = None,
    ) -> _Response:
        """Returns the response's body, parsed. `parse` must raise ValueError if the body did not come from Hawser."""
        parameters = {name: value for name, value in (query or {}).items() if value is not None}
        try:
            response = self._client.request(method, path, params=parameters, json=body)
        except httpx.HTTPError as error:
            raise UnavailableError(f"The operator API at {self._client.base_url} does not answer: {error}") from None
        try:
            if response.is_success:
                return parse(response.content)
            raise _error_from(response)
        except ValueError:
            raise UnavailableError(
                f"{response.url} gave HTTP {response.status_code}, and no answer of Hawser's."
            ) from None


def _read_sandbox_description() -> dict[str, str]:
    from hawser.sandbox.location import sandbox_folder

    try:
        sandbox: dict[str, str] = orjson.loads((sandbox_folder() / "sandbox.json").read_bytes())
    except FileNotFoundError:
        raise HawserError(
            "There is no shore to talk to. Set HAWSER_URL and HAWSER_TOKEN, or run: hawser sandbox up"
        ) from None
    return sandbox


@lru_cache(maxsize=4)
def _tls_context(ca_file: str, _content: bytes) -> ssl.SSLContext:
    """Returns a context that trusts only `ca_file`. Its content is in the cache's key, as the file may be replaced."""
    return ssl.create_default_context(cafile=ca_file)


def _error_from(response: httpx.Response) -> HawserError:
    from hawser.core.operator.operating import Failure

    failure = Failure.model_validate_json(response.content)
    if failure.problems:
        return RulesRefusedError(failure.problems)
    error_types = {404: InvalidInputError, 413: InvalidInputError, 422: InvalidInputError, 503: UnavailableError}
    return error_types.get(response.status_code, HawserError)(failure.error)
