"""One TLS connection of a simulated ship. It is much lighter than httpx, which would take the shore's cores."""

import asyncio
import re
import ssl
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from random import Random

from hawser.core.base.errors import HawserError
from hawser.core.base.pacing import backoff_seconds
from hawser.core.link.protocol import PREFIX

_RETRY_LATER = (429, 503)
_BACKOFF_MAX_SECONDS = 10


@dataclass
class Traffic:
    """Of the whole fleet, over one phase."""

    seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Of each call, by its name."""
    http_bytes: int = 0
    refusals: int = 0
    lost_calls: int = 0
    batch_changes: int = 0
    batch_bytes: int = 0
    resting_seconds: float = 0
    most_sending: int = 0


@dataclass
class Sea:
    """What the simulated ships share."""

    tls: ssl.SSLContext
    gateways: Sequence[int]
    traffic: Traffic = field(default_factory=Traffic)
    random: Random = field(default_factory=lambda: Random(1))
    up: asyncio.Event = field(default_factory=asyncio.Event)
    sending: int = 0


class OvertakenCallError(HawserError):
    """A poll that is older than the ship's last report."""


class GatewayCaller:
    def __init__(self, sea: Sea, token: str = "") -> None:
        self._sea, self.token, self._port = sea, token, 0
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    def drop(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = None

    async def call(self, name: str, body: bytes) -> bytes:
        """Tries until it is answered. Anything but success or "retry later" ends the benchmark."""
        failures = 0
        while True:
            await self._sea.up.wait()
            try:
                status, answer = await self._exchange(name, body)
            except (OSError, asyncio.IncompleteReadError):
                self.drop()
                if not self._sea.up.is_set():
                    continue
                self._sea.traffic.lost_calls += 1
            else:
                if status == 200:
                    return answer
                if status not in _RETRY_LATER:
                    raise (OvertakenCallError if status == 409 else HawserError)(f"{name}: {status} {answer!r}")
                self._sea.traffic.refusals += 1
            seconds = backoff_seconds(failures := failures + 1, _BACKOFF_MAX_SECONDS, self._sea.random)
            self._sea.traffic.resting_seconds += seconds
            await asyncio.sleep(seconds)

    async def _exchange(self, name: str, body: bytes) -> tuple[int, bytes]:
        sea = self._sea
        if not self._streams:
            self._port = sea.random.choice(sea.gateways)
            self._streams = await asyncio.open_connection("127.0.0.1", self._port, ssl=sea.tls)
        (reader, writer), started = self._streams, time.monotonic()
        lines = [f"POST {PREFIX}/{name} HTTP/1.1", f"host: 127.0.0.1:{self._port}", f"content-length: {len(body)}"]
        request = "\r\n".join([*lines, *[f"authorization: Bearer {self.token}"] * bool(self.token), "", ""]).encode()
        writer.write(request + body)
        head = await reader.readuntil(b"\r\n\r\n")
        (length,) = re.findall(rb"content-length: (\d+)", head)
        answer = await reader.readexactly(int(length))
        sea.traffic.seconds[name].append(time.monotonic() - started)
        sea.traffic.http_bytes += len(request) + len(body) + len(head) + len(answer)
        return int(head.split()[1]), answer
