"""The first pass of intake on either end: turns Kafka's records into a step of writes, messages and markers.

The scan drops repeats, checks that nothing is missing, and finds the origin of each write. It does no I/O. A step ends
at the first stop event, because intake must act on that before it reads the next record.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import Enum, auto
from typing import NamedTuple

from hawser.core.apply.renumbering import RENUMBERING_ORIGIN
from hawser.core.base.errors import HawserError
from hawser.core.base.units import format_size
from hawser.core.capture.cursor import Cursor
from hawser.core.messages.control import read_messages
from hawser.core.rows.changes import Change, Position
from hawser.core.rows.schema import Table, TableName
from hawser.site.capture import continuity, debezium
from hawser.site.capture.debezium import BinlogOpened, CommitEvent, DdlEvent, Event, RowEvent, TableMap
from hawser.site.capture.kafka import KafkaRecord
from hawser.site.capture.table_changes import TableChange, after_ddl
from hawser.site.mysql.ledger import LEDGER
from hawser.site.mysql.markers import MARKERS, Marker

_MAX_NOTICES = 10
_MARKER_KINDS = frozenset(Marker)


class CapturedWrite(NamedTuple):
    """A write to a rule's source table."""

    event: RowEvent
    origin: str | None
    """The peer whose change the applier has made here, or None for the site's own write."""
    renumbers: bool = False
    """Whether a ship's applier has made it, to give a record a new key. It then counts as the ship's own."""


class CapturedMessage(NamedTuple):
    """A control message that the applier has written for a peer, read back from the ledger's rows in the binlog."""

    message: Change
    peer: str
    epoch: int


class Boundary(Enum):
    """A boundary between the items of a step."""

    TRANSACTION_END = auto()
    """The end of a transaction."""
    BARRIER = auto()


class ActivationMarker(NamedTuple):
    """The marker at which rules switch, with its position in the binlog."""

    note: str
    position: str


class Watermark(NamedTuple):
    """A watermark. Its note tells whoever wrote it which one it is."""

    note: str


class UnverifiedShape(NamedTuple):
    """A point after which a table's rows may have another shape than the one that intake knows."""

    table: TableName
    position: Position
    table_map: TableMap | None


StepItem = CapturedWrite | CapturedMessage | Boundary
StopEvent = TableChange | ActivationMarker | Watermark


@dataclass
class ScanStep:
    """What intake stores in one transaction: the records up to and including the first stop event."""

    items: list[StepItem] = field(default_factory=list)
    other_writes: dict[TableName, list[RowEvent]] = field(default_factory=dict)
    """The site's own writes to business tables that are not the source of any rule, by table."""
    stop_event: StopEvent | None = None
    unverified: UnverifiedShape | None = None
    """This ends the step too. `Scanner` makes it the stop event if the table's shape has really changed."""
    record_count: int = 0
    """How many records the step has used."""
    size_bytes: int = 0


def scan(cursor: Cursor, records: Sequence[KafkaRecord], tables: Mapping[TableName, Table]) -> ScanStep:
    """Returns the next step of the records, and moves the cursor past it. Only writes to `tables` become items."""
    return _Scan(cursor, tables).run(records)


class _Scan:
    """The state of one call of `scan`."""

    def __init__(self, cursor: Cursor, tables: Mapping[TableName, Table]) -> None:
        self._cursor, self._tables = cursor, tables
        self._step = ScanStep()
        self._rule_names = {cursor.on_server(name): name for name in tables}
        """Each source table's name as the rules have it, by its name on the server."""
        # These change with each row. They go into the cursor at the end, because its attributes are slow to set.
        self._position, self._committed_ms = cursor.position, cursor.committed_ms
        self._transaction, self._index_in_transaction = cursor.transaction, cursor.place
        self._has_unmarked_writes = cursor.has_unmarked_writes
        self._restart_points_from = 0
        """The index of the first record whose restart point counts. Earlier ones may be from another server."""

    def run(self, records: Sequence[KafkaRecord]) -> ScanStep:
        cursor, step = self._cursor, self._step
        if records_lost := continuity.number_fault(cursor, debezium.record_number(records[0].headers)):
            raise records_lost
        for record in records:
            event = debezium.parse(record.value)
            if fault := self._continuity_fault(event):
                # The records before the fault are stored first. The next scan starts at the fault, and raises.
                if step.record_count:
                    break
                raise fault
            # These two end the step before this record, which the next step processes.
            step.stop_event = self._uncaptured_write(record)
            step.unverified = None if step.stop_event else self._unverified_shape(event)
            if step.stop_event or step.unverified:
                break
            self._process(event, record)
            step.record_count += 1
            step.size_bytes += len(record.value)
            if step.stop_event or step.unverified:
                break
        self._save_cursor(records[: step.record_count])
        cursor.offset = records[step.record_count - 1].offset + 1 if step.record_count else records[0].offset
        return step

    def _save_cursor(self, processed: Sequence[KafkaRecord]) -> None:
        cursor = self._cursor
        cursor.position, cursor.committed_ms = self._position, self._committed_ms
        cursor.transaction, cursor.place = self._transaction, self._index_in_transaction
        cursor.has_unmarked_writes = self._has_unmarked_writes
        cursor.read_bytes += self._step.size_bytes
        if processed:
            number = debezium.record_number(processed[-1].headers)
            cursor.next_number = None if number is None else number + 1
        points = (debezium.restart_point(record.headers) for record in processed[self._restart_points_from :])
        cursor.restart = max(filter(None, (cursor.restart, *points)), default=None)

    def _is_repeat(self, event: RowEvent | DdlEvent) -> bool:
        """Returns whether an event was read before. A restarted capture repeats all since its last saved offset."""
        index = event.index_in_transaction
        if index is None:
            # Release 0.1.0 could send one DDL statement as several records with the same position.
            return event.position <= self._position if isinstance(event, RowEvent) else event.position < self._position
        is_same_transaction = event.transaction is not None and event.transaction == self._transaction
        return event.position <= self._position or (is_same_transaction and index <= self._index_in_transaction)

    def _continuity_fault(self, event: Event | None) -> HawserError | None:
        if isinstance(event, RowEvent) and event.table == MARKERS and event.after:
            kind, count, note = debezium.marker_row(event.after)
            if kind == Marker.PULSE:
                return continuity.pulse_fault(self._cursor, event, count, note, self._is_repeat(event))
        return continuity.binlog_fault(self._cursor, event) if isinstance(event, BinlogOpened) else None

    def _uncaptured_write(self, record: KafkaRecord) -> TableChange | None:
        """Returns the effect on the source tables of the record's next new report of an uncaptured write."""
        for write in debezium.uncaptured_writes(record.headers):
            if write.position > self._cursor.last_uncaptured:
                self._cursor.last_uncaptured = write.position
                if written := write.written(self._rule_names):
                    return TableChange(halts={self._rule_names[name]: write.how for name in written})
                if possible := write.possibly_written(self._rule_names):
                    return TableChange(suspects=[self._rule_names[name] for name in possible])
        return None

    def _unverified_shape(self, event: Event | None) -> UnverifiedShape | None:
        """Detects a row after DDL that has no table map before it, as release 0.1.0 sent them."""
        if isinstance(event, RowEvent) and event.index_in_transaction is None and not self._is_repeat(event):
            name = self._rule_names.get(event.table)
            if name and name in self._cursor.altered and not self._tables[name].outdated:
                return UnverifiedShape(name, event.position, None)
        return None

    def _process(self, event: Event | None, record: KafkaRecord) -> None:
        cursor, step = self._cursor, self._step
        match event:
            case RowEvent() if not self._is_repeat(event):
                self._advance(event)
                self._committed_ms = event.committed_ms
                if not cursor.baseline_position:
                    cursor.baseline_position = event.position
                event = self._process_row(event)
                if debezium.OVERSIZE_HINT in record.value:
                    _notice_oversize(cursor, event)
            # A repeated END of an earlier transaction must not end this one.
            case CommitEvent() if event.transaction == self._transaction:
                self._end_transaction()
            case DdlEvent() if not self._is_repeat(event):
                if event.index_in_transaction is not None:
                    self._advance(event)
                step.stop_event = self._process_ddl(event)
            case TableMap() if event.position > self._position and event.table in self._rule_names:
                step.unverified = UnverifiedShape(self._rule_names[event.table], event.position, event)
            case BinlogOpened():
                cursor.position = self._position
                continuity.follow_binlog(cursor, event)
                self._position = cursor.position
                if not cursor.restart:
                    self._restart_points_from = step.record_count

    def _advance(self, event: RowEvent | DdlEvent) -> None:
        """Moves to an event's position, and ends the previous transaction if the event is in a new one."""
        self._position, self._index_in_transaction = event.position, event.index_in_transaction or 0
        if event.transaction != self._transaction:
            self._transaction = event.transaction
            self._end_transaction()

    def _end_transaction(self) -> None:
        cursor, items = self._cursor, self._step.items
        if cursor.origin:
            cursor.origin, cursor.torn_message = None, b""
        if not items or items[-1] is not Boundary.TRANSACTION_END:
            items.append(Boundary.TRANSACTION_END)

    def _process_ddl(self, statement: DdlEvent) -> TableChange | None:
        """Returns what a DDL statement does to the source tables, or None if it does not matter.

        A rename matters in every table, because the site may be only the target of that table's rule.
        """
        cursor = self._cursor
        ddl = statement.read(bool(cursor.folds_names))
        mentioned = {on_server: name for on_server, name in self._rule_names.items() if ddl.mentions(on_server)}
        if not (mentioned or ddl.moves or ddl.columns.renamed):
            return None
        cursor.altered = sorted({*cursor.altered, *mentioned.values()})
        altered = mentioned.get(ddl.altered) if ddl.altered else None
        return TableChange(
            tables={altered: after_ddl(self._tables[altered], ddl)} if altered else {},
            halts={name: how for on_server, name in mentioned.items() if (how := ddl.how_replaced(on_server))},
            suspects=[name for on_server, name in mentioned.items() if on_server in ddl.rewritten],
            ddl=ddl,
        )

    def _process_row(self, event: RowEvent) -> RowEvent:
        """Adds a row event to the step. Returns the event, with its columns named if its table is a rule's source."""
        cursor, step = self._cursor, self._step
        if name := self._rule_names.get(event.table):
            event = event if name == event.table else event._replace(table=name)
            event = event if event.has_names else event.with_names(self._tables[name].columns)
            self._has_unmarked_writes = True
            if cursor.origin and cursor.origin[0] == RENUMBERING_ORIGIN:
                step.items += _renumbering_writes(event, self._tables[name])
            elif event.before or event.after:
                step.items.append(CapturedWrite(event, cursor.origin[0] if cursor.origin else None))
            else:
                step.stop_event = TableChange(halts={name: "was truncated"})
        elif event.after and event.table == LEDGER:
            peer, epoch, packed = debezium.ledger_row(event.after)
            # The rest of this transaction is the applier's work for that peer.
            cursor.origin = peer, epoch
            messages, cursor.torn_message = read_messages(cursor.torn_message + packed) if packed else ([], b"")
            for message in messages:
                positioned = message._replace(position=event.position, committed_ms=event.committed_ms)
                step.items.append(CapturedMessage(positioned, peer, epoch))
        elif event.after and event.table == MARKERS:
            self._process_marker(event, *debezium.marker_row(event.after))
        elif not cursor.origin and event.table.database != MARKERS.database:
            step.other_writes.setdefault(event.table, []).append(event)
        return event

    def _process_marker(self, event: RowEvent, kind: str, count: int, note: str) -> None:
        cursor, step = self._cursor, self._step
        if kind in _MARKER_KINDS:
            cursor.marker_counts[kind] = count
            self._has_unmarked_writes = False
        if kind == Marker.PULSE:
            cursor.pulse, cursor.incarnation = count, note
            cursor.pulse_ms = max(cursor.pulse_ms, event.committed_ms)
            cursor.rewound = False
        elif kind == Marker.FENCE:
            cursor.fence = count
        elif kind == Marker.BARRIER and note.isdigit():
            cursor.barrier = int(note)
            step.items.append(Boundary.BARRIER)
        elif kind == Marker.WATERMARK:
            step.stop_event = Watermark(note)
        elif kind == Marker.ACTIVATION:
            step.stop_event = ActivationMarker(note, str(event.position))


def _renumbering_writes(event: RowEvent, table: Table) -> list[CapturedWrite]:
    """Returns a write of a renumbering, as a delete and an insert if it may have changed the key of a rule's row."""
    event, before, after = event._replace(unchecked=False), event.before, event.after
    keys = table.key or [name for index in table.unique_keys for name in index]
    if before and after and any(before.get(name) != after.get(name) for name in keys):
        return [CapturedWrite(half, None, True) for half in (event._replace(after=None), event._replace(before=None))]
    return [CapturedWrite(event, None, True)]


def _notice_oversize(cursor: Cursor, event: RowEvent) -> None:
    if event.table != LEDGER and (columns := debezium.oversize_columns(event)):
        named = ", ".join(f'"{name}" ({format_size(size)})' for name, size in list(columns.items())[:5])
        outcome = "The capture went on without it. A rule that lists it has that change REJECTED"
        _add_notice(cursor, event, f"A row of {event.table} is too large for Kafka because of {named}. {outcome}")


def _add_notice(cursor: Cursor, event: RowEvent, text: str) -> None:
    """Adds a notice to the capture's status. Only the latest notice of each table is kept."""
    when = datetime.fromtimestamp(event.committed_ms / 1000, UTC)
    others = [item for item in cursor.notices.items() if item[0] != str(event.table)]
    latest = (str(event.table), f"{text} ({when:%Y-%m-%d %H:%M} UTC, binlog {event.position}).")
    cursor.notices = dict([*others, latest][-_MAX_NOTICES:])
