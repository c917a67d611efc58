"""Reads and trims a site's queue of captured records, which is one Kafka partition."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Protocol

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError, OffsetOutOfRangeError

from hawser.core.base.errors import HawserError

TOPIC = "hawser-changes"
_PARTITION = TopicPartition(TOPIC, 0)
_REQUEST_SECONDS = 10
_READ_BYTES = 2 << 20
_FETCH_BYTES = 64 << 10


class KafkaRecord(Protocol):
    """The part of a Kafka record that Hawser reads."""

    offset: int
    value: bytes
    headers: Sequence[tuple[str, bytes]]


class QueueGapError(HawserError):
    """Kafka has been trimmed past the cursor. Only records that were read are trimmed, so the cursor has gone back."""


class QueueLostError(HawserError):
    """Kafka ends before the cursor, so it has lost its records."""


class CaptureQueue:
    """A consumer of the queue. It stores no offset: the caller says where to read."""

    def __init__(self, consumer: AIOKafkaConsumer) -> None:
        self._consumer = consumer
        self._next: int | None = None
        self._records_per_fetch = 1
        self._stuck_since: float | None = None

    @property
    def end(self) -> int:
        """Returns the next offset that Kafka will write, as of the last read."""
        return int(self._consumer.highwater(_PARTITION) or 0)

    async def bounds(self) -> tuple[int, int]:
        """Returns the first offset that Kafka holds, and the next that it will write."""
        first = await self._consumer.beginning_offsets([_PARTITION])
        end = await self._consumer.end_offsets([_PARTITION])
        return first[_PARTITION], end[_PARTITION]

    async def start(self, recovered: bool) -> int:
        """Returns the offset for a new cursor. After a recovery that is the end, since Kafka's records span the gap."""
        first, end = await self.bounds()
        return end if recovered else first

    async def read(self, offset: int, timeout_seconds: float) -> list[KafkaRecord]:
        """Returns up to about 2 MiB of records from `offset` on. The caller's stored cursor is the only authority."""
        if offset != self._next:
            self._consumer.seek(_PARTITION, offset)
        self._next = None
        records: list[KafkaRecord] = []
        size_bytes, wait_ms = 0, int(timeout_seconds * 1000)
        try:
            # Records are taken a few at a time, because a small fetch can decompress to many large ones.
            while size_bytes < _READ_BYTES:
                fetched = await self._consumer.getmany(timeout_ms=wait_ms, max_records=self._records_per_fetch)
                if not (new_records := fetched.get(_PARTITION)):
                    break
                records += new_records
                new_bytes = sum(len(record.value) for record in new_records)
                size_bytes += new_bytes
                fitting = _FETCH_BYTES * len(new_records) // new_bytes
                self._records_per_fetch = max(1, min(2 * self._records_per_fetch, 128, fitting))
                offset = new_records[-1].offset + 1
                wait_ms = 20 if offset < (self._consumer.highwater(_PARTITION) or 0) else 0
        except OffsetOutOfRangeError:
            if offset > (await self.bounds())[1]:
                raise QueueLostError("Kafka has lost its records.") from None
            raise QueueGapError(f"Kafka no longer holds offset {offset}, which has not been read.") from None
        self._next = offset
        if records:
            self._stuck_since = None
        else:
            await self._raise_if_stuck(offset)
        return records

    async def _raise_if_stuck(self, offset: int) -> None:
        """Raises if an empty read does not mean an empty queue, so that the caller opens a new consumer.

        aiokafka returns no records and no error while Kafka is down. It does the same for ever once its own fetching
        task has ended, which happens on any error that it does not expect.
        """
        _, end = await self.bounds()
        now = asyncio.get_running_loop().time()
        self._stuck_since = (self._stuck_since or now) if offset < end else None
        if self._stuck_since and now - self._stuck_since >= _REQUEST_SECONDS:
            raise HawserError(f"Kafka holds offset {offset}, and has not handed it over.")


@asynccontextmanager
async def open_queue(address: str) -> AsyncIterator[CaptureQueue]:
    # There is no consumer group: its offsets would expire while a ship is idle, and reading would skip to the end.
    consumer = AIOKafkaConsumer(
        bootstrap_servers=address,
        enable_auto_commit=False,
        auto_offset_reset="none",
        max_partition_fetch_bytes=512 << 10,
        fetch_max_wait_ms=2000,
        request_timeout_ms=_REQUEST_SECONDS * 1000,
    )
    try:
        await consumer.start()
        if TOPIC not in await consumer.topics():
            raise HawserError(f"Kafka at {address} has no topic {TOPIC} yet. Is the capture running?")
        consumer.assign([_PARTITION])
        yield CaptureQueue(consumer)
    except KafkaError as error:
        raise _unreachable(address, error) from None
    finally:
        await _stop(consumer)


async def _stop(consumer: AIOKafkaConsumer) -> None:
    """Stops a consumer and closes its connections. It raises only if the caller's own task is cancelled.

    After a fetch has failed, aiokafka pauses before the next, and so it does nearly all the time while Kafka is down.
    `stop` cancels that pause, lets the `CancelledError` escape and leaves its client open. Hence each step runs in a
    task of its own, whose end cannot be taken for a cancellation of the caller.
    """
    try:
        await asyncio.gather(consumer.stop(), return_exceptions=True)
    finally:
        await asyncio.gather(consumer._client.close(), return_exceptions=True)


@asynccontextmanager
async def _admin(address: str) -> AsyncIterator[AIOKafkaAdminClient]:
    admin = AIOKafkaAdminClient(bootstrap_servers=address, request_timeout_ms=_REQUEST_SECONDS * 1000)
    try:
        await admin.start()
        yield admin
    except KafkaError as error:
        raise _unreachable(address, error) from None
    finally:
        await admin.close()


def _unreachable(address: str, error: Exception) -> HawserError:
    return HawserError(f"Kafka at {address} does not answer ({type(error).__name__})")


async def trim(address: str, before_offset: int) -> None:
    """Deletes the records before that offset."""
    async with _admin(address) as admin:
        await admin.delete_records({_PARTITION: RecordsToDelete(before_offset)})


async def topic_settings(address: str) -> dict[str, str]:
    """Returns the topic's configuration and its number of `partitions`, or {} if there is no such topic."""
    async with _admin(address) as admin:
        if TOPIC not in await admin.list_topics():
            return {}
        (topic,) = await admin.describe_topics([TOPIC])
        (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, TOPIC)])
        settings = {name: value for name, value, *_ in response.resources[0][4]}
        return settings | {"partitions": str(len(topic["partitions"]))}
