"""Asks Kafka Connect how the capture is doing."""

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
_PATIENCE_SECONDS = 60
_DAY_SECONDS = 86_400
_NO_PLACE = "MySQL cannot give its binlog from where the capture had come to. It starts again by itself"
# A failure's trace can quote a row, so it is recognised rather than repeated.
_CAUSES = {
    "OutOfMemoryError": "a row is too large for its memory. Raise that, or its -Xmx, and start it again",
    "RecordTooLargeException": "a row is too large for Kafka. Raise message.max.bytes to 64 MiB, as in infra/cdc",
    "Access denied": "MySQL refused its account. Check its password, and `hawser grants`",
    "same server_uuid/server_id": "another reader of the binlog has its id. Give it another HAWSER_SERVER_ID",
    "Error code: 1236": _NO_PLACE,
    "Could not find first log file": _NO_PLACE,
    "position > file size": _NO_PLACE,
    "ROW binlog_format": "binlog_format is not ROW. SET PERSIST binlog_format = ROW",
    "FULL binlog_row_image": "binlog_row_image is MINIMAL for the whole server. SET PERSIST binlog_row_image = FULL",
    "keeps no binlog": "MySQL keeps no binlog. Remove skip-log-bin from my.cnf and restart MySQL",
    "Communications link failure": "MySQL does not answer it. Check HAWSER_MYSQL_HOST, and that MySQL runs",
    "org.apache.kafka.common.errors": "Kafka does not take its records. See Kafka's log, and whether the disk is full",
}
_EXCEPTION = re.compile(r"^(?:Caused by: )?(?:\w+\.)+(\w+(?:Exception|Error))\b", re.MULTILINE)


class CaptureFailedError(HawserError):
    pass


class Connect:
    def __init__(self, url: str) -> None:
        self._url, self._revived_for = url, -float("inf")
        self._restarts: list[float] = []
        self._restarted_at = -float("inf")
        self.moving = asyncio.Lock()
        """Held from stopping the capture to resuming it, so that nothing else starts it meanwhile."""

    async def _call(self, method: str, path: str, body: object = None) -> Any:
        try:
            # Plain HTTP on the site's own machine: no certificates to load, and no proxy.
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
        return _failure(await self._call("GET", "status"))

    async def revive(self, pool: MySQLPool, silent_seconds: float = 0) -> None:
        """For a capture that has fallen silent. Raises if it had failed."""
        async with self.moving:
            status = await self._call("GET", "status")
            if status["connector"]["state"] in ("STOPPED", "PAUSED"):
                await self.resume()
            elif failure := _failure(status):
                # Intake learns from the fresh start that its place may be gone, and finds out.
                await (self.start_afresh() if _NO_PLACE in failure else self._restart("&onlyFailed=true"))
                raise CaptureFailedError(failure)
            else:
                await self._restart_if_stuck(pool, silent_seconds)

    async def _restart_if_stuck(self, pool: MySQLPool, silent_seconds: float) -> None:
        async with pool.connection() as mysql:
            uptime = int((await mysql.texts("SHOW GLOBAL STATUS LIKE 'Uptime'"))[0][1])
        # By itself it takes a minute to notice that MySQL has restarted. Once is enough: it may have much to skip.
        started_at = (now := asyncio.get_running_loop().time()) - uptime
        self._restarts = [at for at in self._restarts if now - at < _DAY_SECONDS]
        if uptime < 60 and abs(started_at - self._revived_for) > 2:
            await self._restart()
            self._revived_for = started_at
        # Connect says RUNNING of any task that has not raised, whether it reads or not, and nobody on a ship would
        # restart one that hangs. So this is a precaution, for no known cause. The wait doubles, so that a long skip
        # gets to its end.
        elif min(silent_seconds, now - self._restarted_at) >= _PATIENCE_SECONDS << len(self._restarts):
            log.warning("restarting the capture, which has been silent for %d s", silent_seconds)
            await self._restart()
            self._restarts.append(now)

    async def _restart(self, options: str = "") -> None:
        await self._call("POST", f"restart?includeTasks=true{options}")
        self._restarted_at = asyncio.get_running_loop().time()

    async def start_afresh(self) -> None:
        await self.stop_at_end()
        await self.resume()

    async def stop_at_end(self) -> None:
        """It will start at the binlog's end, as that is when it is resumed."""
        await self._stop_and("DELETE")

    async def stop_at(self, point: RestartPoint) -> None:
        """It will start there. Once this returns, it adds nothing to Kafka until it is resumed."""
        offset = {"file": point.file, "pos": point.offset} | ({"gtids": point.gtids} if point.gtids else {})
        partition = {"server": (await self.settings())["topic.prefix"]}
        await self._stop_and("PATCH", {"offsets": [{"partition": partition, "offset": offset}]})

    async def _stop_and(self, method: str, body: object = None) -> None:
        for tries_left in reversed(range(60)):
            await self._call("PUT", "stop")
            await asyncio.sleep(1)
            # Connect refuses to change the offsets until the task has ended.
            with suppress(HawserError) if tries_left else nullcontext():
                await self._call(method, "offsets", body)
                break

    async def resume(self) -> None:
        await self._call("PUT", "resume")


def _failure(status: Mapping[str, Any]) -> str | None:
    for part in (status["connector"], *status["tasks"]):
        if part["state"] == "FAILED":
            trace = part.get("trace", "")
            kind = ["an error", *_EXCEPTION.findall(trace)][-1]
            known = (cause for sign, cause in _CAUSES.items() if sign in trace)
            return f"The capture has stopped: {next(known, f'it met {kind}, of which its log has more')}."
    return None


def captures(settings: Mapping[str, str], database: str) -> bool:
    patterns = settings.get("database.include.list", "").split(",")
    return any(re.fullmatch(pattern.strip(), database, re.IGNORECASE) for pattern in patterns)
