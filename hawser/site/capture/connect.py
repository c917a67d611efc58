"""Checks, restarts and repositions the capture, through the REST API of Kafka Connect."""

import asyncio
import logging
import re
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from typing import Any

import httpx

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import RestartPoint
from hawser.site.mysql.connection import MySQLPool

log = logging.getLogger(__name__)
_SILENCE_SECONDS = 60
_DAY_SECONDS = 86_400
_POSITION_LOST = "MySQL cannot give its binlog from where the capture had come to. It starts again by itself"
# A failure's stack trace can quote a row, so it is never repeated. These texts in it show the known causes.
_CAUSES = {
    "OutOfMemoryError": "a row is too large for its memory. Raise that, or its -Xmx, and start it again",
    "RecordTooLargeException": "a row is too large for Kafka. Raise message.max.bytes to 64 MiB, as in infra/cdc",
    "Access denied": "MySQL refused its account. Check its password, and `hawser grants`",
    "same server_uuid/server_id": "another reader of the binlog has its id. Give it another HAWSER_SERVER_ID",
    "Error code: 1236": _POSITION_LOST,
    "Could not find first log file": _POSITION_LOST,
    "position > file size": _POSITION_LOST,
    "ROW binlog_format": "binlog_format is not ROW. SET PERSIST binlog_format = ROW",
    "FULL binlog_row_image": "binlog_row_image is MINIMAL for the whole server. SET PERSIST binlog_row_image = FULL",
    "keeps no binlog": "MySQL keeps no binlog. Remove skip-log-bin from my.cnf and restart MySQL",
    "Communications link failure": "MySQL does not answer it. Check HAWSER_MYSQL_HOST, and that MySQL runs",
    "org.apache.kafka.common.errors": "Kafka does not take its records. See Kafka's log, and whether the disk is full",
}
_EXCEPTION = re.compile(r"^(?:Caused by: )?(?:\w+\.)+(\w+(?:Exception|Error))\b", re.MULTILINE)


class CaptureFailedError(HawserError):
    """Kafka Connect reports that the capture has failed."""


class ConnectClient:
    """A client of the Kafka Connect that runs a site's capture."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._handled_mysql_start = -float("inf")
        """The time of the last start of MySQL after which the capture was restarted."""
        self._silence_restarts: list[float] = []
        """The times at which the capture was restarted for its silence, within the last day."""
        self._restarted_at = -float("inf")
        self.reposition_lock = asyncio.Lock()
        """The lock that is held from stopping the capture to resuming it, so that nothing else starts it meanwhile."""

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            # The call stays on the site's own machine, so it uses no proxy. Plain HTTP needs no certificates loaded.
            async with httpx.AsyncClient(trust_env=False, verify=self._url.startswith("https")) as client:
                response = await client.request(method, f"{self._url}/connectors/hawser/{path}", json=body)
                response.raise_for_status()
                return response.json() if response.content else None
        except httpx.HTTPStatusError as error:
            raise HawserError(f"The capture at {self._url} answers with status {error.response.status_code}") from None
        except httpx.HTTPError as error:
            raise HawserError(f"The capture at {self._url} does not answer ({type(error).__name__})") from None

    async def settings(self) -> dict[str, str]:
        return dict(await self._call("GET", "config"))

    async def failure(self) -> str | None:
        """Returns why the capture has stopped, or None if it has not failed."""
        return _describe_failure(await self._call("GET", "status"))

    async def restart_if_needed(self, pool: MySQLPool, silent_seconds: float = 0) -> None:
        """Resumes or restarts a capture that has fallen silent. Raises CaptureFailedError if it had failed."""
        async with self.reposition_lock:
            status = await self._call("GET", "status")
            if status["connector"]["state"] in ("STOPPED", "PAUSED"):
                await self.resume()
            elif failure := _describe_failure(status):
                # A start at the binlog's end tells intake that its position may be lost. Intake then checks.
                await (self.restart_at_end() if _POSITION_LOST in failure else self._restart("&onlyFailed=true"))
                raise CaptureFailedError(failure)
            else:
                await self._restart_if_stuck(pool, silent_seconds)

    async def _restart_if_stuck(self, pool: MySQLPool, silent_seconds: float) -> None:
        async with pool.connection() as mysql:
            uptime = int((await mysql.texts("SHOW GLOBAL STATUS LIKE 'Uptime'"))[0][1])
        now = asyncio.get_running_loop().time()
        started_at = now - uptime
        self._silence_restarts = [
            restarted_at for restarted_at in self._silence_restarts if now - restarted_at < _DAY_SECONDS
        ]
        # The capture takes a minute to notice by itself that MySQL has restarted. It is restarted only once for each
        # start of MySQL, because it may then have much of the binlog to skip.
        if uptime < 60 and abs(started_at - self._handled_mysql_start) > 2:
            await self._restart()
            self._handled_mysql_start = started_at
        # This is a precaution, with no known cause: Kafka Connect reports any task that has not raised as RUNNING,
        # and nobody on a ship would restart one that hangs. The wait doubles each time, so that a capture which is
        # skipping much of the binlog can finish.
        elif min(silent_seconds, now - self._restarted_at) >= _SILENCE_SECONDS << len(self._silence_restarts):
            log.warning("restarting the capture, which has been silent for %d s", silent_seconds)
            await self._restart()
            self._silence_restarts.append(now)

    async def _restart(self, options: str = "") -> None:
        await self._call("POST", f"restart?includeTasks=true{options}")
        self._restarted_at = asyncio.get_running_loop().time()

    async def restart_at_end(self) -> None:
        """Restarts the capture at the binlog's end."""
        await self.stop_at_end()
        await self.resume()

    async def stop_at_end(self) -> None:
        """Stops the capture and deletes its offsets. When it is resumed, it starts at the binlog's end of that time."""
        await self._stop_and_change_offsets("DELETE")

    async def stop_at(self, point: RestartPoint) -> None:
        """Stops the capture, and makes it resume at `point`. After this, it adds nothing to Kafka until it resumes."""
        offset = {"file": point.file, "pos": point.offset} | ({"gtids": point.gtids} if point.gtids else {})
        partition = {"server": (await self.settings())["topic.prefix"]}
        await self._stop_and_change_offsets("PATCH", {"offsets": [{"partition": partition, "offset": offset}]})

    async def _stop_and_change_offsets(self, method: str, body: object = None) -> None:
        for tries_left in reversed(range(60)):
            await self._call("PUT", "stop")
            await asyncio.sleep(1)
            # Connect refuses to change the offsets until the task has ended.
            with suppress(HawserError) if tries_left else nullcontext():
                await self._call(method, "offsets", body)
                break

    async def resume(self) -> None:
        await self._call("PUT", "resume")


def _describe_failure(status: Mapping[str, Any]) -> str | None:
    for part in (status["connector"], *status["tasks"]):
        if part["state"] == "FAILED":
            trace = part.get("trace", "")
            kind = ["an error", *_EXCEPTION.findall(trace)][-1]
            causes = (cause for sign, cause in _CAUSES.items() if sign in trace)
            return f"The capture has stopped: {next(causes, f'it met {kind}, of which its log has more')}."
    return None


def captures_database(settings: Mapping[str, str], database: str) -> bool:
    """Returns whether a capture with these settings reads the database."""
    patterns = settings.get("database.include.list", "").split(",")
    return any(re.fullmatch(pattern.strip(), database, re.IGNORECASE) for pattern in patterns)
