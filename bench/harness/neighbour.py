"""A ship's own Kafka broker under a steady load, to show whether Hawser slows down other software on the ship."""

import asyncio
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from aiokafka import AIOKafkaProducer

from hawser.sandbox.process import LaunchSpec
from hawser.sandbox.sandbox import Sandbox
from hawser.sandbox.servers import ServerRecipe

_PER_SECOND = 50
_MESSAGE = bytes(1024)


class Neighbour:
    """A Kafka broker that has nothing to do with Hawser, and a producer that logs the latency of each message."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox = sandbox
        self._broker = sandbox.process("other/kafka")
        self._producer = sandbox.process("other/producer")
        self.p95_seconds: dict[str, float] = {}

    def start(self) -> None:
        launch = ServerRecipe(self._sandbox.layout, self._sandbox.tools, self._broker).prepare_launch()
        # Restore Kafka's default, which is not to flush after each message.
        (self._broker.folder / "kafka.local.properties").write_text(f"log.flush.interval.messages={2**63 - 1}")
        self._broker.start(launch)
        self._producer.folder.mkdir()
        address = f"127.0.0.1:{self._sandbox.layout.port(self._broker.name)}"
        self._producer.start(LaunchSpec([sys.executable, "-u", "-m", __name__, address], "took"))

    def stop(self) -> None:
        for process in (self._producer, self._broker):
            process.stop(signal.SIGKILL)

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Records in `p95_seconds` the producer's latency while the block runs."""
        with self._producer.log.open() as log:
            log.read()
            yield
            seconds = [float(line.split()[1]) for line in log if line.startswith("took ") and line.endswith("\n")]
        self.p95_seconds[phase] = statistics.quantiles(seconds, n=20)[-1]


async def _produce(address: str) -> None:
    """Sends messages at a steady rate. Each is timed from when it was due, so a stall counts for all that it delays."""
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
