"""Asks Kafka Connect how the capture is doing."""

import re
from collections.abc import Mapping
from typing import Any

import httpx

from hawser.core.errors import HawserError

# A failure's trace can quote a row, so it is recognised rather than repeated.
_CAUSES = {
    "OutOfMemoryError": "a row is too large for its memory. Raise its Java heap (-Xmx) and start it again",
    "RecordTooLargeException": "a row is too large for Kafka. Raise message.max.bytes to 64 MiB, as in infra/cdc",
    "Access denied": "MySQL refused its account. Check its password, and `hawser grants`",
    "no longer available": "MySQL has purged a binlog that it had not read",
    "ParsingException": "it cannot read a DDL statement. See docs/operating.md, When the capture stops",
    "different column size": "a session wrote with binlog_row_image other than FULL",
}


class Connect:
    def __init__(self, url: str) -> None:
        self._url = url

    async def _call(self, method: str, path: str) -> Any:
        try:
            # Plain HTTP on the site's own machine: no certificates to load, and no proxy.
            async with httpx.AsyncClient(trust_env=False, verify=self._url.startswith("https")) as client:
                response = await client.request(method, f"{self._url}/connectors/hawser/{path}")
                return response.raise_for_status().json() if response.content else None
        except httpx.HTTPError as error:
            raise HawserError(f"The capture at {self._url} does not answer ({type(error).__name__})") from None

    async def settings(self) -> dict[str, str]:
        return dict(await self._call("GET", "config"))

    async def failure(self) -> str | None:
        status = await self._call("GET", "status")
        for part in (status["connector"], *status["tasks"]):
            if part["state"] == "FAILED":
                known = (cause for sign, cause in _CAUSES.items() if sign in part.get("trace", ""))
                return f"The capture has stopped: {next(known, 'see its log')}."
        return None

    async def restart(self) -> None:
        await self._call("POST", "restart?includeTasks=true&onlyFailed=true")


def captures(settings: Mapping[str, str], database: str) -> bool:
    patterns = settings.get("database.include.list", "").split(",")
    return any(re.fullmatch(pattern.strip(), database, re.IGNORECASE) for pattern in patterns)
