"""The shore's queue. No rule reads it while all rules go up, so its records are dropped as they come."""

import asyncio
from contextlib import suppress

from temporalio import activity

from hawser.core.errors import HawserError
from hawser.site import kafka
from workflows.signatures import TRIM_QUEUE, Shift

_EVERY_SECONDS = 60
_END_OF_QUEUE = -1


class Trimming:
    def __init__(self, kafka_address: str) -> None:
        self._kafka_address = kafka_address

    @activity.defn(name=TRIM_QUEUE)
    async def trim_queue(self, shift: Shift) -> None:
        for second in range(shift.seconds):
            activity.heartbeat()
            if second % _EVERY_SECONDS == _EVERY_SECONDS - 1:
                # `doctor` reports a Kafka that is down.
                with suppress(HawserError, TimeoutError):
                    await asyncio.wait_for(kafka.trim(self._kafka_address, _END_OF_QUEUE), 5)
            await asyncio.sleep(1)
