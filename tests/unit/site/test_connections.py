"""Tests that a silent server, or an empty error response, is reported as an error."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from hawser.core.base.errors import HawserError
from hawser.site.capture.connect import ConnectClient
from hawser.site.mysql import connection


@asynccontextmanager
async def answering(answer):
    """Yields the address of a server that sends `answer` after the first request, and then stays silent."""

    async def serve(reader, writer):
        if await reader.read(1 << 16):
            writer.write(answer)
        await reader.read()
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


async def test_a_login_that_gets_no_greeting_times_out(monkeypatch):
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.1)
    async with answering(b"") as address:
        with pytest.raises(connection.MySQLError, match="did not finish the login"):
            await connection.MySQL.connect(f"mysql://hawser@{address}")


@pytest.mark.parametrize("call", [ConnectClient.resume, ConnectClient.failure])
async def test_an_error_status_from_kafka_connect_raises_even_without_a_body(call):
    async with answering(b"HTTP/1.1 503 Unavailable\r\ncontent-length: 0\r\n\r\n") as address:
        with pytest.raises(HawserError, match="status 503"):
            await call(ConnectClient(f"http://{address}"))
