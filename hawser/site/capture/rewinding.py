"""Sends the capture back to the cursor, when its offsets or Kafka's records are lost. The binlog may be whole."""

import logging

from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor
from hawser.site.capture.connect import Connect
from hawser.site.capture.continuity import CaptureGapError, RewindDueError
from hawser.site.capture.kafka import Queue, QueueLostError

log = logging.getLogger(__name__)
REWIND_ERRORS = (RewindDueError, QueueLostError)


async def rewind(connect: Connect, queue: Queue, cursor: Cursor, why: HawserError) -> None:
    """Moves the cursor to the end of Kafka, where the repeats will come. The caller stores it, and resumes the capture.

    A crash before it is stored leaves the cursor at what was noticed, so that this is done again.
    """
    if cursor.restart is None:
        raise CaptureGapError(str(why))
    log.warning("%s The capture starts again at %s:%d", why, cursor.restart.file, cursor.restart.offset)
    await connect.stop_at(cursor.restart)
    _, cursor.offset = await queue.bounds()
    cursor.next_number, cursor.rewound = 0, True
