"""Tests that intake reads each change once across restarts and failovers, and never goes past missing records."""

import orjson
import pytest

from hawser.core.capture.cursor import Cursor
from hawser.core.rows.schema import Table, TableName
from hawser.site.capture.continuity import CaptureGapError, RewindDueError
from hawser.site.capture.scan import CapturedWrite, scan
from tests.chaos.simulation.capture import QueueRecord

TABLE = TableName("fleet", "t")


def opened(file=7, server=1, created=100, fresh=False, by_gtid=False):
    fields = {"server": server, "created_ms": created, "first": True, "fresh": fresh, "by_gtid": by_gtid}
    return {"binlog": {"file": f"binlog.{file}", **fields}}


def row(offset, transaction, index, after, file=7, table=TABLE):
    source = {"file": f"binlog.{file}", "pos": offset, "row": 0, "index": index, "ts_ms": 1}
    source |= {"db": table[0], "table": table[1]}
    return {"op": "c", "source": source, "transaction": {"id": transaction}, "before": None, "after": after}


def pulse(offset, count, file=7):
    return row(offset, f"p{count}", 0, {"kind": "pulse", "n": count, "note": ""}, file, ("hawser", "marker"))


def scan_events(cursor, *events, first_number=0):
    """Scans the events as consecutive records, and returns the keys that were written."""
    records, keys = [], []
    for index, event in enumerate(events):
        source = event.get("source") or event["binlog"] | {"pos": 4}
        restart = f"{source['file']}\0{source['pos']}\0".encode()
        headers = ("hawser.number", b"%d" % (first_number + index)), ("hawser.restart", restart)
        records.append(QueueRecord(index, orjson.dumps(event), headers))
    while records:
        step = scan(cursor, records, {TABLE: Table(TABLE, (), ())})
        keys += [item.event.after["id"] for item in step.items if isinstance(item, CapturedWrite)]
        records = records[step.record_count :]
    return keys


@pytest.fixture
def cursor():
    """Returns a cursor that has read a pulse, and the first two rows of transaction "a"."""
    cursor = Cursor()
    events = opened(fresh=True), pulse(10, 1), row(20, "a", 0, {"id": 1}), row(30, "a", 1, {"id": 2})
    assert scan_events(cursor, *events) == [1, 2]
    return cursor


def test_repeats_neither_count_nor_move_the_restart_point_back(cursor):
    assert scan_events(cursor, opened(), pulse(10, 1), row(20, "a", 0, {"id": 1})) == []
    assert cursor.restart.offset == 30


@pytest.mark.parametrize(
    ("event", "number"), [(opened(fresh=True), 0), (pulse(90, 2), 9), (opened(2, server=2, by_gtid=True), 0)]
)
def test_lost_offsets_lost_records_and_a_failover_ask_for_a_rewind(cursor, event, number):
    before = cursor.model_copy(deep=True)
    with pytest.raises(RewindDueError):
        scan_events(cursor, event, first_number=number)
    assert cursor == before


@pytest.mark.parametrize("event", [opened(fresh=True), opened(server=2), opened(created=200), pulse(90, 3)])
def test_a_break_in_the_binlog_that_remains_after_a_rewind_is_a_gap(cursor, event):
    cursor.rewound = True
    with pytest.raises(CaptureGapError):
        scan_events(cursor, event)


def test_a_promoted_replica_delivers_the_rest_of_the_transaction_that_was_cut_off(cursor):
    cursor.rewound = True
    rows = [row(5 + index, "a", index, {"id": index + 1}, file=2) for index in range(3)]
    assert scan_events(cursor, opened(2, server=2, by_gtid=True), *rows, pulse(9, 2, file=2)) == [3]
    assert (cursor.restart.file, cursor.binlog.server, cursor.rewound) == ("binlog.2", 2, False)
