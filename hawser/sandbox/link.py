"""The link emulator: a TCP relay between one ship and the gateway, with a rate, a delay and an off switch."""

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
    up: bool = True
    rate: int | None = None
    """Bytes a second, each way."""
    rtt: float = 0
    bytes_up: int = 0
    bytes_down: int = 0


def control(port: int, changes: dict[str, float | None]) -> LinkState:
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        connection.sendall(orjson.dumps(changes) + b"\n")
        return LinkState(**orjson.loads(connection.makefile("rb").readline()))


class Relay:
    def __init__(self, gateway_port: int, saved: Path) -> None:
        self._gateway_port, self._saved = gateway_port, saved
        self._state = LinkState(**orjson.loads(saved.read_bytes())) if saved.exists() else LinkState()
        self._free_at = {"bytes_up": 0.0, "bytes_down": 0.0}
        self._connections: set[asyncio.Task[None]] = set()
        self._stalls = 0
        """At each, the open connections fall silent for good, and neither end is told."""

    def save(self) -> None:
        self._saved.with_suffix(".new").write_bytes(orjson.dumps(asdict(self._state)))
        self._saved.with_suffix(".new").replace(self._saved)

    async def obey(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        changes = orjson.loads(await reader.readline())
        self._stalls += bool(changes.pop("stall", False))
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
        connection = asyncio.create_task(self._connect(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)
        connection.add_done_callback(lambda _: writer.close())

    async def _connect(self, from_ship: asyncio.StreamReader, to_ship: asyncio.StreamWriter) -> None:
        # TCP's handshake.
        await asyncio.sleep(self._state.rtt)
        with suppress(OSError, ExceptionGroup):
            from_shore, to_shore = await asyncio.open_connection("127.0.0.1", self._gateway_port)
            try:
                async with asyncio.TaskGroup() as tasks:
                    ways: list[tuple[_Direction, asyncio.StreamReader, asyncio.StreamWriter]] = [
                        ("bytes_up", from_ship, to_shore),
                        ("bytes_down", from_shore, to_ship),
                    ]
                    for direction, reader, writer in ways:
                        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_CHUNKS_IN_FLIGHT)
                        tasks.create_task(self._transmit(direction, reader, in_flight))
                        tasks.create_task(self._deliver(in_flight, writer))
            finally:
                to_shore.close()

    async def _transmit(
        self, direction: _Direction, reader: asyncio.StreamReader, in_flight: asyncio.Queue[tuple[float, bytes]]
    ) -> None:
        now = asyncio.get_running_loop().time
        while chunk := await reader.read(min(_CHUNK_BYTES, (self._state.rate or _CHUNK_BYTES * 50) // 50 + 1)):
            if rate := self._state.rate:
                # All of a ship's connections share the rate. The slack makes up for sleeps that overrun.
                self._free_at[direction] = max(self._free_at[direction], now() - 0.01) + len(chunk) / rate
                await asyncio.sleep(self._free_at[direction] - now())
            setattr(self._state, direction, getattr(self._state, direction) + len(chunk))
            await in_flight.put((now() + self._state.rtt / 2, chunk))
        await in_flight.put((now() + self._state.rtt / 2, b""))

    async def _deliver(self, in_flight: asyncio.Queue[tuple[float, bytes]], writer: asyncio.StreamWriter) -> None:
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
    relay, stop = Relay(gateway_port, Path("link.json")), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    await asyncio.start_server(relay.accept, "127.0.0.1", port)
    await asyncio.start_server(relay.obey, "127.0.0.1", control_port)
    print("the link emulator has started", flush=True)
    await stop.wait()
    relay.save()


if __name__ == "__main__":
    asyncio.run(_serve(*map(int, sys.argv[1:])))
