"""The first pass of either end's intake: drops repeats, reads markers and letters, and tells whose a write is."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum, auto
from typing import NamedTuple

from hawser.core.base.errors import HawserError
from hawser.core.base.units import format_size
from hawser.core.capture.cursor import Cursor
from hawser.core.messages.control import read_messages
from hawser.core.rows.changes import Change, Position
from hawser.core.rows.schema import Table, TableName
from hawser.site.capture import continuity, debezium
from hawser.site.capture.debezium import BinlogOpened, Committed, Event, RowEvent, Statement, TableMap
from hawser.site.capture.kafka import Record
from hawser.site.capture.table_changes import TableChange, after_ddl
from hawser.site.mysql.ledger import LEDGER
from hawser.site.mysql.markers import MARKERS, Marker

_MAX_NOTICES = 10
_MARKER_KINDS = frozenset(Marker)


class Written(NamedTuple):
    event: RowEvent
    origin: str | None
    """The peer whose change the applier made here. None for the site's own write."""


class Posted(NamedTuple):
    message: Change
    peer: str
    epoch: int


class Mark(Enum):
    END = auto()
    """Of a transaction."""
    BARRIER = auto()


class Activation(NamedTuple):
    note: str
    position: str


class Watermark(NamedTuple):
    note: str


class Undescribed(NamedTuple):
    """The rows that follow may have another shape than their table is known to have."""

    table: TableName
    position: Position
    table_map: TableMap | None


TurningPoint = TableChange | Activation | Watermark


@dataclass
class Step:
    """Records up to and including the first turning point."""

    items: list[Written | Posted | Mark] = field(default_factory=list)
    other_writes: list[RowEvent] = field(default_factory=list)
    """The site's own writes to business tables that are no rule's source."""
    turning_point: TurningPoint | None = None
    undescribed: Undescribed | None = None
    """It ends the step too, and becomes a turning point if the table's shape has changed."""
    records: int = 0
    size_bytes: int = 0


def scan(cursor: Cursor, records: Sequence[Record], tables: Mapping[TableName, Table]) -> Step:
    """Moves the cursor past the step. Only writes to `tables` are kept."""
    return _Scan(cursor, tables).run(records)


class _Scan:
    def __init__(self, cursor: Cursor, tables: Mapping[TableName, Table]) -> None:
        self._cursor, self._tables, self._step = cursor, tables, Step()
        self._names = {cursor.on_server(name): name for name in tables}
        """The rules' name for each table, by the server's."""
        # The cursor gets these at the end, since its attributes are slow to set.
        self._position, self._committed_ms = cursor.position, cursor.committed_ms
        self._transaction, self._place = cursor.transaction, cursor.place
        self._has_unmarked_writes = cursor.has_unmarked_writes
        self._started_at = 0
        """The record from which on restart points count."""

    def run(self, records: Sequence[Record]) -> Step:
        cursor, step = self._cursor, self._step
        if lost := continuity.number_fault(cursor, debezium.record_number(records[0].headers)):
            raise lost
        for record in records:
            event = debezium.parse(record.value)
            if fault := self._fault(event):
                if step.records:
                    break
                raise fault
            # The record itself comes after these.
            step.turning_point = self._unseen_write(record)
            step.undescribed = None if step.turning_point else self._undescribed_row(event)
            if step.turning_point or step.undescribed:
                break
            self._take(event, record)
            step.records += 1
            step.size_bytes += len(record.value)
            if step.turning_point or step.undescribed:
                break
        self._save(records[: step.records])
        cursor.offset = records[step.records - 1].offset + 1 if step.records else records[0].offset
        return step

    def _save(self, taken: Sequence[Record]) -> None:
        cursor = self._cursor
        cursor.position, cursor.committed_ms = self._position, self._committed_ms
        cursor.transaction, cursor.place = self._transaction, self._place
        cursor.has_unmarked_writes = self._has_unmarked_writes
        cursor.read_bytes += self._step.size_bytes
        if taken:
            number = debezium.record_number(taken[-1].headers)
            cursor.next_number = None if number is None else number + 1
        points = (debezium.restart_point(record.headers) for record in taken[self._started_at :])
        cursor.restart = max(filter(None, (cursor.restart, *points)), default=None)

    def _is_repeat(self, event: RowEvent | Statement) -> bool:
        """After a restart, the capture repeats what it sent since it last saved its offset."""
        if event.place is None:
            return event.position <= self._position and (isinstance(event, RowEvent) or event.position < self._position)
        is_same_transaction = event.transaction is not None and event.transaction == self._transaction
        return event.position <= self._position or (is_same_transaction and event.place <= self._place)

    def _fault(self, event: Event | None) -> HawserError | None:
        if isinstance(event, RowEvent) and event.table == MARKERS and event.after:
            kind, count, note = debezium.marker(event.after)
            if kind == Marker.PULSE:
                return continuity.pulse_fault(self._cursor, event, count, note, self._is_repeat(event))
        return continuity.binlog_fault(self._cursor, event) if isinstance(event, BinlogOpened) else None

    def _unseen_write(self, record: Record) -> TableChange | None:
        for unseen in debezium.unseen(record.headers):
            if unseen.position > self._cursor.unseen:
                self._cursor.unseen = unseen.position
                if written := unseen.written(self._names):
                    return TableChange(halts={self._names[name]: unseen.how for name in written})
                if possible := unseen.possibly_written(self._names):
                    return TableChange(suspects=[self._names[name] for name in possible])
        return None

    def _undescribed_row(self, event: Event | None) -> Undescribed | None:
        """Release 0.1.0 sent no table map between DDL and a row."""
        if isinstance(event, RowEvent) and event.place is None and not self._is_repeat(event):
            name = self._names.get(event.table)
            if name and name in self._cursor.altered and not self._tables[name].outdated:
                return Undescribed(name, event.position, None)
        return None

    def _take(self, event: Event | None, record: Record) -> None:
        cursor, step = self._cursor, self._step
        match event:
            case RowEvent() if not self._is_repeat(event):
                self._advance(event)
                self._committed_ms = event.committed_ms
                if not cursor.baseline_position:
                    cursor.baseline_position = event.position
                event = self._take_row(event)
                if debezium.OVERSIZE_HINT in record.value:
                    _notice_oversize(cursor, event)
            # A repeated END of an earlier transaction must not end this one.
            case Committed() if event.transaction == self._transaction:
                self._end_transaction()
            case Statement() if not self._is_repeat(event):
                if event.place is not None:
                    self._advance(event)
                step.turning_point = self._take_statement(event)
            case TableMap() if event.position > self._position and event.table in self._names:
                step.undescribed = Undescribed(self._names[event.table], event.position, event)
            case BinlogOpened():
                cursor.position = self._position
                continuity.follow_binlog(cursor, event)
                self._position = cursor.position
                self._started_at = self._started_at if cursor.restart else step.records

    def _advance(self, event: RowEvent | Statement) -> None:
        self._position, self._place = event.position, event.place or 0
        if event.transaction != self._transaction:
            self._transaction = event.transaction
            self._end_transaction()

    def _end_transaction(self) -> None:
        cursor, items = self._cursor, self._step.items
        if cursor.origin:
            cursor.origin, cursor.torn_message = None, b""
        if not items or items[-1] is not Mark.END:
            items.append(Mark.END)

    def _take_statement(self, statement: Statement) -> TableChange | None:
        """A rename is remembered for every table, since the site may be only the target of its rule."""
        cursor, ddl = self._cursor, statement.read(bool(self._cursor.folds_names))
        mentioned = {there: name for there, name in self._names.items() if ddl.mentions(there)}
        if not (mentioned or ddl.moves or ddl.columns.renamed):
            return None
        cursor.altered = sorted({*cursor.altered, *mentioned.values()})
        altered = mentioned.get(ddl.altered) if ddl.altered else None
        return TableChange(
            {altered: after_ddl(self._tables[altered], ddl.columns)} if altered else {},
            {name: how for there, name in mentioned.items() if (how := ddl.how_replaced(there))},
            [name for there, name in mentioned.items() if there in ddl.rewritten],
            ddl,
        )

    def _take_row(self, event: RowEvent) -> RowEvent:
        """Gives the event with its columns named, if its table is a rule's."""
        cursor, step = self._cursor, self._step
        if name := self._names.get(event.table):
            event = event if name == event.table else event._replace(table=name)
            event = event if event.has_names else event.named(self._tables[name].columns)
            self._has_unmarked_writes = True
            if event.before or event.after:
                step.items.append(Written(event, cursor.origin[0] if cursor.origin else None))
            else:
                step.turning_point = TableChange(halts={name: "was truncated"})
        elif event.after and event.table == LEDGER:
            peer, epoch, post = debezium.ledger(event.after)
            cursor.origin = peer, epoch
            letters, cursor.torn_message = read_messages(cursor.torn_message + post) if post else ([], b"")
            for letter in letters:
                stamped = letter._replace(position=event.position, committed_ms=event.committed_ms)
                step.items.append(Posted(stamped, peer, epoch))
        elif event.after and event.table == MARKERS:
            self._take_marker(event, *debezium.marker(event.after))
        elif not cursor.origin and event.table.database != MARKERS.database:
            step.other_writes.append(event)
        return event

    def _take_marker(self, event: RowEvent, kind: str, count: int, note: str) -> None:
        cursor, step = self._cursor, self._step
        if kind in _MARKER_KINDS:
            cursor.marker_counts[kind], self._has_unmarked_writes = count, False
        if kind == Marker.PULSE:
            cursor.incarnation = note
            cursor.pulse, cursor.pulse_ms, cursor.rewound = count, max(cursor.pulse_ms, event.committed_ms), False
        elif kind == Marker.FENCE:
            cursor.fence = count
        elif kind == Marker.BARRIER and note.isdigit():
            cursor.barrier = int(note)
            step.items.append(Mark.BARRIER)
        elif kind == Marker.WATERMARK:
            step.turning_point = Watermark(note)
        elif kind == Marker.ACTIVATION:
            step.turning_point = Activation(note, str(event.position))


def _notice_oversize(cursor: Cursor, event: RowEvent) -> None:
    if event.table != LEDGER and (columns := debezium.oversize_columns(event)):
        named = ", ".join(f'"{name}" ({format_size(size)})' for name, size in list(columns.items())[:5])
        outcome = "The capture went on without it. A rule that lists it has that change REJECTED"
        _notice(cursor, event, f"A row of {event.table} is too large for Kafka because of {named}. {outcome}")


def _notice(cursor: Cursor, event: RowEvent, text: str) -> None:
    """The latest of each table."""
    when = datetime.fromtimestamp(event.committed_ms / 1000, UTC)
    others = [item for item in cursor.notices.items() if item[0] != str(event.table)]
    latest = (str(event.table), f"{text} ({when:%Y-%m-%d %H:%M} UTC, binlog {event.position}).")
    cursor.notices = dict([*others, latest][-_MAX_NOTICES:])
