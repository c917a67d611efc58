"""Asks Kafka Connect how the capture is doing."""

import asyncio
import logging
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import httpx

from hawser.core.errors import HawserError
from hawser.site.mysql import MySQLPool

log = logging.getLogger(__name__)
_PATIENCE_SECONDS = 60
_DAY_SECONDS = 86_400
# A failure's trace can quote a row, so it is recognised rather than repeated.
_CAUSES = {
    "OutOfMemoryError": "a row is too large for its memory. Raise that, or its -Xmx, and start it again",
    "RecordTooLargeException": "a row is too large for Kafka. Raise message.max.bytes to 64 MiB, as in infra/cdc",
    "Access denied": "MySQL refused its account. Check its password, and `hawser grants`",
    "no longer available": "MySQL has purged a binlog that it had not read. See docs/recovery.md",
    "position > file size": "MySQL's binlog has gone back, as after a restore. See docs/recovery.md",
    "history topic is missing": "Kafka has lost its data. See docs/recovery.md",
    "ParsingException": "it cannot read a DDL statement. See docs/operating.md, When the capture stops",
    "different column size": "a session wrote with binlog_row_image other than FULL",
}


class CaptureFailedError(HawserError):
    pass


class Connect:
    def __init__(self, url: str) -> None:
        self._url, self._revived_for = url, -float("inf")
        self._restarts: list[float] = []

    async def _call(self, method: str, path: str) -> Any:
        try:
            # Plain HTTP on the site's own machine: no certificates to load, and no proxy.
            async with httpx.AsyncClient(trust_env=False, verify=self._url.startswith("https")) as client:
                response = await client.request(method, f"{self._url}/connectors/hawser/{path}")
                return response.raise_for_status().json() if response.content else None
        except httpx.HTTPStatusError as error:
            raise HawserError(f"The capture at {self._url} answers with status {error.response.status_code}") from None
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

    async def revive(self, pool: MySQLPool, silent_seconds: float = 0) -> None:
        """For a capture that has fallen silent. Raises if it had failed."""
        if failure := await self.failure():
            await self._call("POST", "restart?includeTasks=true&onlyFailed=true")
            raise CaptureFailedError(failure)
        async with pool.connection() as mysql:
            uptime = int((await mysql.texts("SHOW GLOBAL STATUS LIKE 'Uptime'"))[0][1])
        # By itself it takes a minute to notice that MySQL has restarted. Once is enough: it may have much to skip.
        started_at = (now := asyncio.get_running_loop().time()) - uptime
        self._restarts = [at for at in self._restarts if now - at < _DAY_SECONDS]
        if uptime < 60 and abs(started_at - self._revived_for) > 2:
            await self._call("POST", "restart?includeTasks=true")
            self._revived_for = started_at
        # Connect says RUNNING of any task that has not raised, whether it reads or not, and nobody on a ship would
        # restart one that hangs. So this is a precaution, for no known cause. The wait doubles, so that a long skip
        # gets to its end.
        elif silent_seconds >= _PATIENCE_SECONDS << len(self._restarts):
            log.warning("restarting the capture, which has been silent for %d s", silent_seconds)
            await self._call("POST", "restart?includeTasks=true")
            self._restarts.append(now)

    async def start_afresh(self) -> None:
        """At the binlog's end, with the tables as they are now."""
        for tries_left in reversed(range(60)):
            await self._call("PUT", "stop")
            await asyncio.sleep(1)
            # Connect refuses until the task has ended.
            with suppress(HawserError) if tries_left else nullcontext():
                await self._call("DELETE", "offsets")
                break
        await self._call("PUT", "resume")


def captures(settings: Mapping[str, str], database: str) -> bool:
    patterns = settings.get("database.include.list", "").split(",")
    return any(re.fullmatch(pattern.strip(), database, re.IGNORECASE) for pattern in patterns)
