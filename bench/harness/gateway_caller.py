"""A simulated ship's HTTP client. It is much lighter than httpx, which would take the shore's processors."""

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
    """Measurements of the whole fleet's calls, over one phase of a benchmark."""

    seconds: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    """The duration of each call, by the call's name."""
    http_bytes: int = 0
    refusals: int = 0
    """How many calls the gateway told to retry later."""
    lost_calls: int = 0
    """How many calls got no response although the network was up."""
    batch_changes: int = 0
    batch_bytes: int = 0
    waited_seconds: float = 0
    """The time that ships spent in back-off, or in delays that the shore asked for."""
    most_sending: int = 0
    """The highest number of ships that had a batch in flight at once."""


@dataclass
class SimulatedNetwork:
    """The network that the simulated ships share, and its measurements."""

    tls: ssl.SSLContext
    gateways: Sequence[int]
    """The gateways' ports. Each new connection picks one at random."""
    traffic: Traffic = field(default_factory=Traffic)
    random: Random = field(default_factory=lambda: Random(1))
    up: asyncio.Event = field(default_factory=asyncio.Event)
    """While this is clear, every call waits."""
    sending: int = 0
    """How many ships have a batch in flight now."""


class OvertakenCallError(HawserError):
    """The gateway refused a poll because it was older than the ship's last heartbeat."""


class GatewayCaller:
    """One TLS connection to a gateway, which is opened on demand."""

    def __init__(self, network: SimulatedNetwork, token: str = "") -> None:
        self._network = network
        self.token = token
        self._port = 0
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    def drop(self) -> None:
        if self._streams:
            self._streams[1].transport.abort()
        self._streams = None

    async def call(self, name: str, body: bytes) -> bytes:
        """Retries a call until it is answered. Any status but success or "retry later" raises."""
        failures = 0
        while True:
            await self._network.up.wait()
            try:
                status, answer = await self._exchange(name, body)
            except (OSError, asyncio.IncompleteReadError):
                self.drop()
                if not self._network.up.is_set():
                    continue
                self._network.traffic.lost_calls += 1
            else:
                if status == 200:
                    return answer
                if status not in _RETRY_LATER:
                    raise (OvertakenCallError if status == 409 else HawserError)(f"{name}: {status} {answer!r}")
                self._network.traffic.refusals += 1
            failures += 1
            seconds = backoff_seconds(failures, _BACKOFF_MAX_SECONDS, self._network.random)
            self._network.traffic.waited_seconds += seconds
            await asyncio.sleep(seconds)

    async def _exchange(self, name: str, body: bytes) -> tuple[int, bytes]:
        """Sends one request, and returns the response's status and body."""
        network = self._network
        if not self._streams:
            self._port = network.random.choice(network.gateways)
            self._streams = await asyncio.open_connection("127.0.0.1", self._port, ssl=network.tls)
        reader, writer = self._streams
        started = time.monotonic()
        lines = [f"POST {PREFIX}/{name} HTTP/1.1", f"host: 127.0.0.1:{self._port}", f"content-length: {len(body)}"]
        if self.token:
            lines.append(f"authorization: Bearer {self.token}")
        request = "\r\n".join([*lines, "", ""]).encode()
        writer.write(request + body)
        head = await reader.readuntil(b"\r\n\r\n")
        (length,) = re.findall(rb"content-length: (\d+)", head)
        answer = await reader.readexactly(int(length))
        network.traffic.seconds[name].append(time.monotonic() - started)
        network.traffic.http_bytes += len(request) + len(body) + len(head) + len(answer)
        return int(head.split()[1]), answer
