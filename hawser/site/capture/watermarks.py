"""Reads chunks with no lock: a low watermark, the read, a high watermark. Intake then adds what came between.

The window between them lives in memory only. If anything disturbs it, its asks are still stored, and are read again.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple
from uuid import uuid4

from hawser.core.base.errors import HawserError, RowFaultError
from hawser.core.capture.cursor import Cursor, Numbering
from hawser.core.messages import chunks
from hawser.core.messages.chunks import Chunk, ChunkRequest
from hawser.core.messages.control import SnapshotPayload, control_message
from hawser.core.rows.changes import Change, Operation
from hawser.core.rows.schema import TableName
from hawser.core.rules.mapping import Draft
from hawser.core.rules.plan import Plan
from hawser.core.rules.rules import End
from hawser.site.capture.chunk_reader import ChunkReader
from hawser.site.capture.debezium import RowEvent
from hawser.site.capture.scan import Step, Watermark, Written
from hawser.site.capture.table_changes import TableChange
from hawser.site.capture.translator import Translator
from hawser.site.mysql.connection import MySQL, MySQLError, MySQLPool
from hawser.site.mysql.markers import Marker, write_marker
from hawser.site.mysql.shapes import ReadRenames, Shape, Shapes

_WINDOW_ROWS = 16_000
_WINDOW_BYTES = 3 << 20
_BETWEEN_BYTES = 16 << 20
# Another worker's intake may have taken the watermarks.
_PATIENCE_SECONDS = 60


class Reply(NamedTuple):
    """To one ask."""

    request: ChunkRequest
    plan: Plan
    repairs: list[Draft]
    chunk: Change
    resumes: bool

    def changes(self, numbering: Numbering, cursor: Cursor) -> Iterator[Change]:
        """At the high watermark, where the cursor stands."""
        place, seen = (cursor.position, cursor.committed_ms), cursor.seen.get(self.plan.rule.name, 0)
        for draft in self.repairs:
            yield Change(numbering.take(), self.request.assignment, *draft[:5], *place, *draft[5:], seen)
        yield self.chunk._replace(seq=numbering.take(), position=place[0], committed_ms=place[1], seen=seen)


@dataclass
class _Window:
    name: str = field(default_factory=lambda: uuid4().hex)
    tables: set[TableName] = field(default_factory=set)
    excerpts: list[tuple[ChunkRequest, Plan, ChunkReader | str]] = field(default_factory=list)
    """Each with why it could not be read, if so."""
    between: list[RowEvent] = field(default_factory=list)
    between_bytes: int = 0
    offset: int | None = None
    """How far intake has come, once it has passed the low watermark."""
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Watermarks:
    def __init__(self, pool: MySQLPool, end: End, renames: ReadRenames) -> None:
        self._pool, self._window, self._renames = pool, _Window(), renames
        self._end: End = end
        self._shapes: dict[TableName, Shape] = {}
        self._window.ended.set()

    async def read(self, asks: Sequence[tuple[ChunkRequest, Plan]]) -> None:
        """Some of them, at least one. Returns once intake has stored the replies, or has given them up."""
        window = self._window = _Window(tables={plan.rule.table_on(self._end) for _, plan in asks})
        rows = size_bytes = 0
        try:
            async with self._pool.connection() as mysql:
                await write_marker(mysql, Marker.WATERMARK, f"low {window.name}")
                shapes = Shapes(mysql, self._end, self._shapes, self._renames)
                for ask, plan in asks:
                    if (excerpt := await self._excerpt(mysql, shapes, ask, plan)) is not None:
                        window.excerpts.append((ask, plan, excerpt))
                    if isinstance(excerpt, ChunkReader):
                        rows, size_bytes = rows + excerpt.rows, size_bytes + excerpt.size_bytes
                    if rows >= _WINDOW_ROWS or size_bytes >= _WINDOW_BYTES:
                        break
                await write_marker(mysql, Marker.WATERMARK, f"high {window.name}")
            with suppress(TimeoutError):
                await asyncio.wait_for(window.ended.wait(), _PATIENCE_SECONDS)
        finally:
            self.close()

    async def _excerpt(self, mysql: MySQL, shapes: Shapes, ask: ChunkRequest, plan: Plan) -> ChunkReader | str | None:
        """None while DDL holds the table."""
        try:
            excerpt = ChunkReader(await shapes.source(plan), ask)
            await excerpt.read(mysql)
        except MySQLError as error:
            if error.passing:
                raise
            if not error.is_lock_wait:
                return (
                    error.row_fault and f"A key or the filter does not suit {plan.rule.table_on(self._end)}"
                ) or str(error)
            return "A transaction holds rows of the table. Is an XA transaction still prepared?" if ask.locks else None
        except (HawserError, RowFaultError) as error:
            return str(error)
        return excerpt

    def close(self) -> None:
        """For intake, once it has stored the replies."""
        self._window.ended.set()
        self._window.excerpts, self._window.between = [], []

    async def follow(self, step: Step, start: int, end: int) -> list[Reply] | None:
        """For each step of intake, with its offsets. At the high watermark it gives the replies."""
        window, point = self._window, step.turning_point
        if window.offset not in (None, start):
            # A step has failed, or another worker has made one.
            self.close()
        if window.ended.is_set():
            return None
        if window.offset is not None:
            writes = [it.event for it in step.items if isinstance(it, Written) and it.event.table in window.tables]
            window.between += writes
            if any(event.partial for event in writes):
                self.close()
                return None
            window.between_bytes += step.size_bytes * len(writes) // (len(step.items) or 1)
            window.offset = end
        if point == Watermark(f"low {window.name}"):
            window.offset = end
        elif point == Watermark(f"high {window.name}"):
            return [] if window.offset is None else [await self._reply(window, *each) for each in window.excerpts]
        disturbed = isinstance(point, TableChange) and point.disturbs_reads
        if window.between_bytes > _BETWEEN_BYTES or (disturbed and window.offset is not None):
            self.close()
        return None

    async def _reply(self, window: _Window, ask: ChunkRequest, plan: Plan, excerpt: ChunkReader | str) -> Reply:
        repairs: Iterable[Draft] = ()
        if isinstance(excerpt, str):
            chunk = Chunk(ask.mode, chunks.failed(excerpt))
        else:
            source = excerpt.source
            if events := [event for event in window.between if event.table == source.table.name]:
                excerpt.patch(await Translator(source.mapper, source.mapper.filter.tests).read(self._pool, events))
            repairs, chunk = excerpt.repairs(), excerpt.chunk()
        carrier = control_message(ask.assignment, Operation.CHUNK, (), SnapshotPayload(ask.number, chunks.pack(chunk)))
        return Reply(ask, plan, list(repairs), carrier, ask.resumes and not chunk.coverage.failure)
