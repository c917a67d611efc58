"""Reads chunks without locking the table, and places them in order among the captured changes.

The reader writes a low watermark, reads the rows, and writes a high watermark. Intake collects the writes between the
two and patches the rows with them, so the chunk shows the table exactly as it is at the high watermark.

The window between the watermarks exists only in memory. If anything disturbs it, it is dropped. Its requests are still
stored, and are read again.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import uuid4

from hawser.core.base.errors import HawserError, RowFaultError
from hawser.core.capture.cursor import Cursor, SeqAllocator
from hawser.core.messages import chunks
from hawser.core.messages.chunks import Chunk, ChunkRequest
from hawser.core.messages.control import SnapshotPayload, control_message
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.schema import TableName
from hawser.core.rules.mapping import ChangeDraft
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.site.capture.chunk_reader import ChunkReader
from hawser.site.capture.debezium import RowEvent
from hawser.site.capture.scan import CapturedWrite, ScanStep, Watermark
from hawser.site.capture.table_changes import TableChange
from hawser.site.capture.translator import EventDecoder
from hawser.site.mysql.connection import MySQL, MySQLError, MySQLPool
from hawser.site.mysql.markers import Marker, write_marker
from hawser.site.mysql.shapes import CachedShape, ReadRenames, TableBinder
from hawser.site.mysql.source import SourceTable

BindSource = Callable[[TableBinder, Plan], Awaitable[SourceTable]]

_WINDOW_ROWS = 16_000
_WINDOW_BYTES = 3 << 20
_MAX_WRITE_BYTES = 16 << 20
# The wait for intake has a limit, because another worker's intake may have read the watermarks.
_INTAKE_TIMEOUT_SECONDS = 60


class ChunkReply(NamedTuple):
    """The source's answer to one chunk request."""

    request: ChunkRequest
    plan: Plan
    repairs: list[ChangeDraft]
    chunk: Change
    resumes: bool
    """Whether the reply ends a halt of the rule on its source."""

    def changes(self, numbering: SeqAllocator, cursor: Cursor) -> Iterator[Change]:
        """Yields the repairs and then the chunk, numbered and placed at the cursor, which is at the high watermark."""
        position, committed_ms = cursor.position, cursor.committed_ms
        seen = cursor.seen.get(self.plan.rule.name, 0)
        for draft in self.repairs:
            yield draft.to_change(numbering.next_seq(), self.request.assignment, position, committed_ms, seen)
        yield self.chunk._replace(seq=numbering.next_seq(), position=position, committed_ms=committed_ms, seen=seen)


class _ChunkRead(NamedTuple):
    """A request that has been read between the watermarks."""

    request: ChunkRequest
    plan: Plan
    result: ChunkReader | str
    """The reader that holds the rows, or why they could not be read."""


@dataclass
class _ReadWindow:
    """What is known of the time between one low watermark and its high watermark."""

    name: str = field(default_factory=lambda: uuid4().hex)
    tables: set[TableName] = field(default_factory=set)
    reads: list[_ChunkRead] = field(default_factory=list)
    writes: list[RowEvent] = field(default_factory=list)
    """The writes to `tables` that intake has read since the low watermark."""
    write_bytes: int = 0
    offset: int | None = None
    """The Kafka offset that intake has reached, or None until it has passed the low watermark."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    def add_writes(self, step: ScanStep, end_offset: int) -> bool:
        """Collects a step's writes to the window's tables. Returns False if one was logged in part, and is useless."""
        writes = [
            item.event for item in step.items if isinstance(item, CapturedWrite) and item.event.table in self.tables
        ]
        self.writes += writes
        if any(event.partial for event in writes):
            return False
        self.write_bytes += step.size_bytes * len(writes) // (len(step.items) or 1)
        self.offset = end_offset
        return True


class WatermarkReader:
    """Reads chunks in one window at a time. One task calls `read`, while intake calls `follow` and `close`."""

    def __init__(self, pool: MySQLPool, end: End, renames: ReadRenames, bind: BindSource = TableBinder.source) -> None:
        self._pool, self._renames, self._bind = pool, renames, bind
        self._end: End = end
        self._shapes: dict[TableName, CachedShape] = {}
        self._window = _ReadWindow()
        self._window.ended.set()

    async def read(self, requests: Sequence[tuple[ChunkRequest, Plan]]) -> None:
        """Reads as many requests as fit in a window, and at least one.

        Returns once intake has stored the replies, or has dropped the window.
        """
        window = self._window = _ReadWindow(tables={plan.rule.table_on(self._end) for _, plan in requests})
        rows = size_bytes = 0
        try:
            async with self._pool.connection() as mysql:
                await write_marker(mysql, Marker.WATERMARK, f"low {window.name}")
                shapes = TableBinder(mysql, self._end, self._shapes, self._renames)
                for request, plan in requests:
                    if (result := await self._read_chunk(mysql, shapes, request, plan)) is not None:
                        window.reads.append(_ChunkRead(request, plan, result))
                    if isinstance(result, ChunkReader):
                        rows += result.row_count
                        size_bytes += result.size_bytes
                    if rows >= _WINDOW_ROWS or size_bytes >= _WINDOW_BYTES:
                        break
                await write_marker(mysql, Marker.WATERMARK, f"high {window.name}")
            with suppress(TimeoutError):
                await asyncio.wait_for(window.ended.wait(), _INTAKE_TIMEOUT_SECONDS)
        finally:
            self.close()

    async def _read_chunk(
        self, mysql: MySQL, shapes: TableBinder, request: ChunkRequest, plan: Plan
    ) -> ChunkReader | str | None:
        """Returns a reader with the rows, or why they cannot be read, or None while DDL has locked the table."""
        try:
            reader = ChunkReader(await self._bind(shapes, plan), request)
            await reader.read(mysql)
        except MySQLError as error:
            if error.is_transient:
                raise
            if error.row_fault:
                return f"A key or the filter does not suit {plan.rule.table_on(self._end)}"
            if not error.is_lock_wait:
                return str(error)
            return (
                "A transaction holds rows of the table. Is an XA transaction still prepared?" if request.locks else None
            )
        except (HawserError, RowFaultError) as error:
            return str(error)
        return reader

    def close(self) -> None:
        """Ends the window. Intake calls this once it has stored the replies."""
        self._window.ended.set()
        self._window.reads, self._window.writes = [], []

    async def follow(self, step: ScanStep, start: int, end: int) -> list[ChunkReply] | None:
        """Follows each step of intake, which spans those Kafka offsets. Returns the replies at the high watermark."""
        window, stop = self._window, step.stop_event
        if window.offset not in (None, start):
            # A step has failed, or another worker has made one, so the window's writes may be wrong.
            self.close()
        if window.ended.is_set():
            return None
        if window.offset is not None and not window.add_writes(step, end):
            self.close()
            return None
        if stop == Watermark(f"low {window.name}"):
            window.offset = end
        elif stop == Watermark(f"high {window.name}"):
            return [] if window.offset is None else [await self._reply(window, read) for read in window.reads]
        is_disturbed = isinstance(stop, TableChange) and stop.disturbs_reads
        if window.write_bytes > _MAX_WRITE_BYTES or (is_disturbed and window.offset is not None):
            self.close()
        return None

    async def _reply(self, window: _ReadWindow, read: _ChunkRead) -> ChunkReply:
        request, plan, result = read
        repairs: Iterable[ChangeDraft] = ()
        if isinstance(result, str):
            chunk = Chunk(request.mode, chunks.failed_coverage(result))
        else:
            source = result.source
            if events := [event for event in window.writes if event.table == source.table.name]:
                result.patch(await EventDecoder(source.mapper, source.mapper.filter.tests).read(self._pool, events))
            repairs, chunk = result.repairs(), result.chunk()
        payload = SnapshotPayload(request.number, chunks.pack(chunk))
        message = control_message(request.assignment, Operation.CHUNK, (), payload)
        return ChunkReply(request, plan, list(repairs), message, request.resumes and not chunk.coverage.failure)
