"""Sends the capture back to the cursor when its offsets or Kafka's records are lost, since the binlog may be whole."""

import logging

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.site.capture.connect import ConnectClient
from hawser.site.capture.continuity import CaptureGapError, RewindDueError
from hawser.site.capture.kafka import CaptureQueue, QueueLostError

log = logging.getLogger(__name__)
REWIND_ERRORS = (RewindDueError, QueueLostError)


async def rewind(connect: ConnectClient, queue: CaptureQueue, cursor: Cursor, cause: HawserError) -> None:
    """Stops the capture at the cursor's restart point, and moves the cursor to Kafka's end, where repeats will arrive.

    The caller stores the cursor and resumes the capture. After a crash before that, intake meets the same error and
    rewinds again.
    """
    if cursor.restart is None:
        raise CaptureGapError(str(cause))
    log.warning("%s The capture starts again at %s:%d", cause, cursor.restart.file, cursor.restart.offset)
    await connect.stop_at(cursor.restart)
    _, cursor.offset = await queue.bounds()
    cursor.next_number, cursor.rewound = 0, True
