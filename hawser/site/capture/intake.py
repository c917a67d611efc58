"""Intake turns a site's captured records into numbered changes: a ship's for its outbox, and the shore's commands.

It works in steps. A step scans the records up to a stop event, decodes their rows with MySQL's help, drafts and numbers
the changes, and commits them together with the cursor. Each step works on a copy of the last committed cursor. So
nothing in memory runs ahead of the disk: a step that fails leaves no trace, and its records are read again.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Generic, NamedTuple, TypeVar

from hawser.core.apply import cascades
from hawser.core.base.errors import HawserError
from hawser.core.capture.cursor import Cursor, SeqAllocator
from hawser.core.capture.freed_keys import KeyWrite, key_writes
from hawser.core.capture.recipients import RecipientGroup
from hawser.core.rows.changes import Change, Operation
from hawser.core.rules.mapping import ChangeDraft
from hawser.site.capture.connect import ConnectClient
from hawser.site.capture.debezium import RowEvent, is_row_at
from hawser.site.capture.following.follower import Follower
from hawser.site.capture.gaps import Gap, skip_gap
from hawser.site.capture.kafka import CaptureQueue, KafkaRecord
from hawser.site.capture.routes import Route, Routes
from hawser.site.capture.scan import ActivationMarker, Boundary, CapturedMessage, CapturedWrite, ScanStep, Watermark
from hawser.site.capture.scanner import OpenQueue, Scanner
from hawser.site.capture.table_changes import TableChange
from hawser.site.capture.translator import DecodedRows
from hawser.site.capture.watermarks import ChunkReply, WatermarkReader
from hawser.site.mysql.connection import MySQLPool

_Routes = TypeVar("_Routes", bound=Routes)
RoutedDraft = tuple[Route, RecipientGroup | None, ChangeDraft]
"""A draft with its route, and on the shore with the ships that get it, if any do. There is one for each row."""


class IntakeStep(NamedTuple):
    """Everything that one step has read, ready to be turned into changes."""

    before: Cursor
    cursor: Cursor
    """The cursor that the step will commit."""
    scan: ScanStep
    rows: Mapping[Route, DecodedRows] = {}
    """The decoded rows of the writes that each route reads, in the order of the writes."""
    replies: Sequence[ChunkReply] = ()
    gap: Gap | None = None

    @property
    def route_change(self) -> TableChange | ActivationMarker | None:
        """The stop event, if the routes must be updated at it."""
        return None if isinstance(self.scan.stop_event, Watermark) else self.scan.stop_event


class Intake(ABC, Generic[_Routes]):
    """Runs the steps. Each end supplies the calls to its own storage."""

    def __init__(self, pool: MySQLPool, watermarks: WatermarkReader, open_queue: OpenQueue) -> None:
        self._pool, self._watermarks, self._scanner = pool, watermarks, Scanner(pool, open_queue)
        self._routes: dict[int, _Routes] = {}
        """The routes that were loaded last, under their `Cursor.rules_generation`."""
        self._open_queue = open_queue
        self._follower: Follower | None = None
        """Serves those routes."""

    async def aclose(self) -> None:
        if follower := self._follower:
            self._follower = None
            await follower.aclose()

    async def process(self, committed: Cursor, records: Sequence[KafkaRecord]) -> Cursor:
        """Processes the records that follow the committed cursor, and returns the last cursor that it has committed.

        It stops early if another worker has moved the cursor.
        """
        is_moving = False
        while records:
            routes = await self._current_routes(committed)
            # While a move goes on, its write is the first record, and the others would only be scanned in vain.
            cursor, scan = await self._scan(committed, records[:1] if is_moving else records, routes)
            is_moving = cursor.unfinished_move != committed.unfinished_move and cursor.unfinished_move is not None
            rows = await self._decode(scan, routes)
            replies = await self._watermarks.follow(scan, records[0].offset, cursor.offset or 0)
            if not await self._commit(IntakeStep(committed, cursor, scan, rows, replies or ()), routes):
                break
            if replies is not None:
                self._watermarks.close()
            committed, records = cursor, records[scan.record_count :]
        return committed

    async def _scan(self, committed: Cursor, records: Sequence[KafkaRecord], routes: Routes) -> tuple[Cursor, ScanStep]:
        """Returns the next step with the cursor after it. The step has what following rules need."""
        cursor = committed.model_copy(deep=True)
        scan = await self._scanner.step(cursor, records, routes.tables)
        self._follower = self._follower or Follower(self._pool, routes, self._open_queue)
        if move := await self._follower.expand(scan, records[0].offset, cursor):
            cursor, whole = committed.model_copy(update={"orphaning": cursor.orphaning}, deep=True), scan
            earlier = list(takewhile(lambda record: not is_row_at(record.value, move.place), records))
            scan = await self._scanner.step(cursor, earlier, routes.tables) if earlier else ScanStep()
            scan.items, scan.size_bytes, cursor.unfinished_move = whole.items, whole.size_bytes, move
        elif cursor.unfinished_move and cursor.position >= cursor.unfinished_move.place[:3]:
            cursor.unfinished_move = None
        for item in scan.items:
            # A parent's table is scanned for its moves, also where this end is only the target of its rule.
            if isinstance(item, CapturedWrite) and not item.origin and not routes.by_table[item.event.table]:
                scan.other_writes.setdefault(item.event.table, []).append(item.event)
        return cursor, scan

    async def skip_gap(
        self, committed: Cursor, connect: ConnectClient, queue: CaptureQueue, cause: HawserError
    ) -> None:
        """Continues at the binlog's end, and records the gap, so that the shore heals each rule."""
        await self._check_before_gap(committed, cause)
        cursor = committed.model_copy(deep=True)
        routes = await self._current_routes(cursor)
        gap = await skip_gap(connect, queue, self._pool, cursor, routes.tables, cause)
        scan = gap.step(await self._recover_messages(gap), cursor)
        await self._commit(IntakeStep(committed, cursor, scan, gap=gap), routes)

    async def _current_routes(self, cursor: Cursor) -> _Routes:
        if cursor.rules_generation not in self._routes:
            await self.aclose()
            self._routes = {cursor.rules_generation: await self._load_routes(cursor)}
        return self._routes[cursor.rules_generation]

    async def _decode(self, scan: ScanStep, routes: Routes) -> dict[Route, DecodedRows]:
        """Decodes the whole rows of each route that is not blocked. This needs MySQL, so it precedes the commit."""
        events: defaultdict[Route, list[RowEvent]] = defaultdict(list)
        for item in scan.items:
            if isinstance(item, CapturedWrite) and not item.event.partial and (routes.relays or not item.origin):
                for route in routes.by_table[item.event.table]:
                    events[route].append(item.event)
        return {route: await route.decoder.read(self._pool, own) for route, own in events.items() if route.decoder}

    @abstractmethod
    async def _load_routes(self, cursor: Cursor) -> _Routes:
        """Returns the stored routes, which are those at the cursor."""

    @abstractmethod
    async def _commit(self, step: IntakeStep, routes: _Routes) -> bool:
        """Commits the step's changes with its cursor. Returns False if another worker has moved the cursor."""

    @abstractmethod
    async def _check_before_gap(self, cursor: Cursor, cause: HawserError) -> None:
        """Records a restore in MySQL if its ledger has forgotten changes that were applied."""

    @abstractmethod
    async def _recover_messages(self, gap: Gap) -> list[CapturedMessage]:
        """Returns the stored copies of the control messages that were lost in the gap."""


class ChangeWriter(ABC):
    """Goes through one step's items in commit order, and numbers the changes that they make. It never awaits.

    Each end drafts a row's changes in its own way, and keeps them in its own form.
    """

    def __init__(self, step: IntakeStep, routes: Routes) -> None:
        self._step, self._cursor, self._routes = step, step.cursor, routes
        self._numbering = SeqAllocator(step.cursor.seq, step.cursor.boundary, step.cursor.open_bytes)

    def write(self) -> None:
        """Makes the step's changes, and advances its cursor past them."""
        for item in self._step.scan.items:
            self._numbering.advance_boundary(item is Boundary.TRANSACTION_END)
            if isinstance(item, CapturedWrite) and (self._routes.relays or not item.origin):
                self._add_write(item)
            elif isinstance(item, CapturedMessage):
                self._add_message(item)
            elif item is Boundary.BARRIER:
                self._mark_barrier()
        if self._step.route_change:
            self._cursor.rules_generation += 1
        self._finish()
        self._numbering.save(self._cursor)

    def _add_write(self, write: CapturedWrite) -> list[RoutedDraft]:
        """Drafts, numbers and keeps the changes that one write makes on all its routes. Returns the drafts."""
        event = write.event
        drafts: list[RoutedDraft] = []
        for route in self._routes.by_table[event.table]:
            if route.interleaved is not None and not (write.origin or write.renumbers or event.before):
                self._check_inserted_key(route, route.interleaved, event)
            if route.decoder and not event.partial:
                drafts += self._draft(route, write)
            else:
                drafts += [(route, None, draft) for draft in route.key_reader.drafts(event)]
        if len(drafts) > 1:
            # A row that moves between two rules leaves the one before it enters the other.
            drafts.sort(key=lambda routed: routed[2].operation != Operation.DELETE)
        for route, recipients, draft in drafts:
            seq, seen = self._numbering.next_seq(), self._cursor.seen.get(route.rule, 0)
            change = draft.to_change(seq, route.assignment, event.position, event.committed_ms, seen)
            self._add_change(cascades.without_checks(change) if event.unchecked else change, route, recipients, write)
        return drafts

    def _check_inserted_key(self, route: Route, position: int, event: RowEvent) -> None:
        """Notes an insert whose key is outside this site's share, whether or not the rule selects its row."""
        share = self._routes.key_share
        for draft in route.key_reader.drafts(event):
            if share and draft.key and isinstance(key := draft.key[position], int) and key % share.step != share.offset:
                self._cursor.stray_keys[route.rule] = event.committed_ms

    def _key_writes(self, change: Change, route: Route, write: CapturedWrite) -> Iterable[KeyWrite]:
        """Returns the keys that a change frees and takes. With foreign key checks off, a delete keeps its children."""
        event, rows = write.event, self._step.rows.get(route)
        if not (rows and rows.identities) or (event.unchecked and not event.after):
            return ()
        return key_writes(route.plan, change, rows.identities, bool(event.before and event.after), event.statement)

    def _mark_barrier(self) -> None:  # noqa: B027
        """Notes in the cursor which changes precede a barrier. Only a ship writes barriers."""

    @abstractmethod
    def _draft(self, route: Route, write: CapturedWrite) -> Iterable[RoutedDraft]:
        """Returns the drafts for the route's next decoded row. A row outside the dataset window is only counted."""

    @abstractmethod
    def _add_change(
        self, change: Change, route: Route, recipients: RecipientGroup | None, write: CapturedWrite
    ) -> None:
        """Keeps a numbered change that the write has made."""

    @abstractmethod
    def _add_message(self, captured: CapturedMessage) -> None:
        """Numbers and keeps a control message that this end's applier has written."""

    @abstractmethod
    def _finish(self) -> None:
        """Adds what follows the items: the replies to chunk requests, and whatever else the stop event causes."""
