"""The link emulator: a TCP relay between one ship and the gateway, which limits the rate, adds delay and can be cut.

Each relay is a process of its own. A second port takes changes to its state, as one line of JSON.
"""

import asyncio
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal

import orjson

_CHUNK_BYTES = 64 << 10
_CHUNKS_IN_FLIGHT = 256
_Direction = Literal["bytes_up", "bytes_down"]


@dataclass
class LinkState:
    """An emulated link's settings, and the bytes that have crossed it."""

    up: bool = True
    rate: int | None = None
    """Bytes a second in each direction, or None for no limit."""
    rtt: float = 0
    """The round-trip time in seconds."""
    bytes_up: int = 0
    bytes_down: int = 0


def control_link(port: int, changes: dict[str, float | None]) -> LinkState:
    """Sends changes to a relay's control port, and returns the link's new state."""
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(orjson.dumps(changes) + b"\n")
        return LinkState(**orjson.loads(connection.makefile("rb").readline()))


class Relay:
    """Forwards a ship's connections to the gateway, as the link's state allows."""

    def __init__(self, gateway_port: int, state_file: Path) -> None:
        self._gateway_port = gateway_port
        self._state_file = state_file
        self._state = LinkState(**orjson.loads(state_file.read_bytes())) if state_file.exists() else LinkState()
        self._free_at = {"bytes_up": 0.0, "bytes_down": 0.0}
        """For each direction, when the link will have sent all that it has accepted."""
        self._connections: set[asyncio.Task[None]] = set()
        self._stalls = 0
        """Counts the stalls. At a stall, the open connections fall silent for good, and neither end is told."""

    def save(self) -> None:
        self._state_file.with_suffix(".new").write_bytes(orjson.dumps(asdict(self._state)))
        self._state_file.with_suffix(".new").replace(self._state_file)

    async def handle_control(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        changes = orjson.loads(await reader.readline())
        if changes.pop("stall", False):
            self._stalls += 1
        self._state = replace(self._state, **changes)
        if not self._state.up:
            for connection in self._connections:
                connection.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)
        self.save()
        writer.write(orjson.dumps(asdict(self._state)) + b"\n")
        writer.close()

    def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not self._state.up:
            writer.transport.abort()
            return
        connection = asyncio.create_task(self._relay(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _relay(self, from_ship: asyncio.StreamReader, to_ship: asyncio.StreamWriter) -> None:
        # TCP's handshake takes a round trip.
        await asyncio.sleep(self._state.rtt)
        with suppress(OSError, ExceptionGroup):
            from_shore, to_shore = await asyncio.open_connection("127.0.0.1", self._gateway_port)
            try:
                async with asyncio.TaskGroup() as tasks:
                    directions: list[tuple[_Direction, asyncio.StreamReader, asyncio.StreamWriter]] = [
                        ("bytes_up", from_ship, to_shore),
                        ("bytes_down", from_shore, to_ship),
                    ]
                    for direction, reader, writer in directions:
                        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_CHUNKS_IN_FLIGHT)
                        tasks.create_task(self._transmit(direction, reader, in_flight))
                        tasks.create_task(self._deliver(in_flight, writer))
            finally:
                to_shore.close()

    def _chunk_bytes(self) -> int:
        """Returns how much to read at once: at most what the link carries in about 20 ms."""
        return min(_CHUNK_BYTES, self._state.rate // 50 + 1) if self._state.rate else _CHUNK_BYTES

    async def _transmit(
        self, direction: _Direction, reader: asyncio.StreamReader, in_flight: asyncio.Queue[tuple[float, bytes]]
    ) -> None:
        """Reads at the link's rate, and queues each chunk with its time of arrival. An empty chunk marks the end."""
        now = asyncio.get_running_loop().time
        while chunk := await reader.read(self._chunk_bytes()):
            if rate := self._state.rate:
                # All of a ship's connections share the rate. The slack makes up for sleeps that overrun.
                self._free_at[direction] = max(self._free_at[direction], now() - 0.01) + len(chunk) / rate
                await asyncio.sleep(self._free_at[direction] - now())
            setattr(self._state, direction, getattr(self._state, direction) + len(chunk))
            await in_flight.put((now() + self._state.rtt / 2, chunk))
        await in_flight.put((now() + self._state.rtt / 2, b""))

    async def _deliver(self, in_flight: asyncio.Queue[tuple[float, bytes]], writer: asyncio.StreamWriter) -> None:
        """Writes each chunk at its time of arrival. After a stall, it discards the chunks instead."""
        stalls = self._stalls
        while True:
            arrives_at, chunk = await in_flight.get()
            await asyncio.sleep(arrives_at - asyncio.get_running_loop().time())
            if stalls != self._stalls:
                if chunk:
                    continue
                return
            if not chunk:
                writer.write_eof()
                return
            writer.write(chunk)
            await writer.drain()


async def _serve(port: int, gateway_port: int, control_port: int) -> None:
    relay = Relay(gateway_port, Path("link.json"))
    stop = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await asyncio.start_server(relay.accept, "127.0.0.1", port)
    await asyncio.start_server(relay.handle_control, "127.0.0.1", control_port)
    print("the link emulator has started", flush=True)
    await stop.wait()
    relay.save()


if __name__ == "__main__":
    asyncio.run(_serve(*map(int, sys.argv[1:])))
