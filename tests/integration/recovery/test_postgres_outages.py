"""The shore recovers when PostgreSQL ends a connection with a last message, and closes the socket only later."""

import asyncio
from contextlib import asynccontextmanager, suppress

import pytest

from bench.harness.standalone_api import query_postgres
from hawser.store.db.database import Channel, Database, StoreUnavailableError


def end_the_connection(world):
    sql = "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE application_name = 'closed_late'"
    assert query_postgres(world.layout.postgres_dsn("hawser"), sql) == [(True,)]


@asynccontextmanager
async def closing_late(layout):
    """Yields a database behind a relay that never passes on a close, and an event for the server's last message."""
    port, last_message_sent, writers = layout.port("shore/postgres"), asyncio.Event(), []

    async def pass_on(reader, writer):
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def relay(reader, writer):
        from_server, to_server = await asyncio.open_connection("127.0.0.1", port)
        writers.extend((writer, to_server))
        requests = asyncio.create_task(pass_on(reader, to_server))
        await pass_on(from_server, writer)
        last_message_sent.set()
        await requests

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as server:
        dsn = layout.postgres_dsn("hawser").replace(f":{port}/", f":{server.sockets[0].getsockname()[1]}/")
        try:
            async with Database.open(f"{dsn}?application_name=closed_late") as database:
                yield database, last_message_sent
        finally:
            for writer in writers:
                writer.close()


async def test_a_listener_reconnects_after_postgresql_ends_its_connection(world):
    async with closing_late(world.layout) as (database, _), asyncio.timeout(90), asyncio.TaskGroup() as tasks:
        wakes = asyncio.Queue()
        listening = tasks.create_task(
            database.listen(Channel.CHUNK_REQUESTS, lambda subject: subject or wakes.put_nowait(True))
        )
        await wakes.get()
        end_the_connection(world)
        await wakes.get()
        listening.cancel()


async def test_a_session_on_an_ended_connection_reports_the_store_as_unavailable_and_the_next_session_works(world):
    async with closing_late(world.layout) as (database, last_message_sent), asyncio.timeout(90):
        assert await database.role() == "hawser"
        end_the_connection(world)
        await last_message_sent.wait()
        # The pool's connection reads the message meanwhile.
        await asyncio.sleep(0.1)
        with pytest.raises(StoreUnavailableError):
            await database.role()
        assert await database.role() == "hawser"
