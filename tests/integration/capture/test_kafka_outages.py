"""Intake goes on after its Kafka has been out of reach."""

import asyncio
import logging

import pytest

from hawser.core.base.errors import HawserError
from hawser.site.capture import kafka
from tests.integration.harness.world import BOTH, SHIP, SHORE, eventually


async def test_closing_a_queue_just_after_a_failed_fetch_keeps_the_callers_error_and_leaves_no_task(world, caplog):
    caplog.set_level(logging.ERROR, "aiokafka")

    async def fail_after_a_failed_fetch():
        async with kafka.open_queue(f"127.0.0.1:{world.layout.port(f'{SHIP}/kafka')}") as queue, asyncio.timeout(90):
            await queue.read((await queue.bounds())[1], 0)
            while "Failed fetch messages" not in caplog.text:
                await queue._consumer.getmany()
                for connection in queue._consumer._client._conns.values():
                    if any("Fetch" in type(request).__name__ for _, request, _ in connection._requests):
                        connection._writer.transport.abort()
                await asyncio.sleep(0)
            raise HawserError("The reader's own error")

    before = asyncio.all_tasks()
    (outcome,) = await asyncio.gather(fail_after_a_failed_fetch(), return_exceptions=True)
    assert repr(outcome) == repr(HawserError("The reader's own error"))
    if left := asyncio.all_tasks() - before:
        _, left = await asyncio.wait(left, timeout=30)
    assert left == set()


@pytest.mark.long
@pytest.mark.thorough
def test_both_ends_report_a_kafka_that_stays_down_and_go_on_when_it_is_back(world):
    world.sync("CREATE TABLE x_t (id INT PRIMARY KEY)", **BOTH)
    for key, site in enumerate((SHIP, SHORE)):
        world.fleet.kill(f"{site}/kafka")
        world.sql(site, f"INSERT INTO x_t VALUES ({key})")
    eventually(lambda: "Kafka at" in str(world.ship_status()["capture"]["reason"]))
    eventually(lambda: "Kafka at" in str(world.inside.postgres("SELECT reason FROM shore")))
    world.fleet.up()
    world.assert_equal()
    assert world.count() == 2
    world.await_healthy_shore()
