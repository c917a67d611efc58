"""A ship's own Kafka broker under a steady load, which has nothing to do with Hawser."""

import asyncio
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from aiokafka import AIOKafkaProducer

from hawser.sandbox.fleet import Sandbox
from hawser.sandbox.process import Launch
from hawser.sandbox.servers import Server

_PER_SECOND = 50
_MESSAGE = bytes(1024)


class Neighbour:
    def __init__(self, fleet: Sandbox) -> None:
        self._fleet, self._broker, self._producer = fleet, fleet.process("other/kafka"), fleet.process("other/producer")
        self.p95_seconds: dict[str, float] = {}

    def start(self) -> None:
        launch = Server(self._fleet.layout, self._fleet.tools, self._broker).launch()
        # Kafka's default.
        (self._broker.folder / "kafka.local.properties").write_text(f"log.flush.interval.messages={2**63 - 1}")
        self._broker.start(launch)
        self._producer.folder.mkdir()
        address = f"127.0.0.1:{self._fleet.layout.port(self._broker.name)}"
        self._producer.start(Launch([sys.executable, "-u", "-m", __name__, address], "took"))

    def stop(self) -> None:
        for process in (self._producer, self._broker):
            process.stop(signal.SIGKILL)

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        with self._producer.log.open() as log:
            log.read()
            yield
            seconds = [float(line.split()[1]) for line in log if line.startswith("took ") and line.endswith("\n")]
        self.p95_seconds[phase] = statistics.quantiles(seconds, n=20)[-1]


async def _produce(address: str) -> None:
    """Each message is timed from when it was due, so a stall counts for all that it delays."""
    async with AIOKafkaProducer(bootstrap_servers=address, acks="all") as producer:
        await producer.send_and_wait("business", _MESSAGE)
        due = time.monotonic()
        while True:
            due += 1 / _PER_SECOND
            await asyncio.sleep(due - time.monotonic())
            await producer.send_and_wait("business", _MESSAGE)
            sys.stdout.write(f"took {time.monotonic() - due}\n")


if __name__ == "__main__":
    asyncio.run(_produce(sys.argv[1]))
