"""Tests that the scan yields each write once and exactly, however the records are repeated and split into reads."""

from base64 import b64encode

import orjson
from hypothesis import given
from hypothesis import strategies as st

from hawser.core.capture.cursor import Cursor
from hawser.core.rows.schema import Column, Table, TableName
from hawser.site.capture import debezium
from hawser.site.capture.scan import CapturedWrite, scan
from tests.chaos.simulation.capture import QueueRecord
from tests.unit.core.messages.test_wire import seeded

TABLE = TableName("fleet", "t")
COLUMNS = [
    Column("signed", "bigint"),
    Column("unsigned", "bigint", unsigned=True),
    Column("text", "varchar", 100, charset="utf8mb4"),
    Column("bytes", "varbinary", 100),
    Column("padded", "binary", 4),
    Column("label", "enum", labels=("a", "b,c")),
]
rows = st.tuples(
    *(
        st.none() | values
        for values in (
            st.integers(-(2**63), 2**63 - 1),
            st.integers(0, 2**64 - 1),
            st.text() | st.text().map("\x01b".__add__),
            st.binary(),
            st.binary(min_size=4, max_size=4),
            st.sampled_from(["a", "b,c"]),
        )
    )
)


def as_base64(raw):
    return f"\x01b{b64encode(raw).decode()}"


CAPTURE_ENCODERS = (
    int,
    lambda number: number - 2**64 * (number >= 2**63),
    lambda text: as_base64(text.encode()) if text.startswith("\x01") else text,
    as_base64,
    lambda raw: as_base64(raw.rstrip(b"\0")),
    lambda label: ["a", "b,c"].index(label) + 1,
)


def record(offset, row, transaction, table, after):
    source = {"file": "binlog.000007", "pos": offset, "row": row, "db": table[0], "table": table[1], "ts_ms": 1}
    return orjson.dumps(
        {"source": source, "op": "c", "transaction": {"id": transaction}, "before": None, "after": after}
    )


def image(row):
    return {
        column.name: None if value is None else encode(value)
        for column, encode, value in zip(COLUMNS, CAPTURE_ENCODERS, row, strict=True)
    }


@seeded
@given(st.lists(st.tuples(st.sampled_from([None, "ship-1", "船"]), st.lists(rows, min_size=1, max_size=3))), st.data())
def test_each_write_comes_once_in_order_with_its_values_and_its_origin(transactions, data):
    binlog, sent = [], []
    for number, (origin, written) in enumerate(transactions, 1):
        if origin:
            ledger = {"origin": origin, "epoch": 1, "letters": None}
            binlog.append(record(10 * number, 0, str(number), ("hawser", "ledger"), ledger))
        binlog += [record(10 * number + 1, index, str(number), TABLE, image(row)) for index, row in enumerate(written)]
        binlog.append(orjson.dumps({"status": "END", "id": str(number)}))
    # The capture sometimes repeats its last few records.
    for index in range(len(binlog)):
        sent += binlog[max(0, index - data.draw(st.sampled_from([0, 0, 1, 2, 5]))) : index + 1]

    records, stored, decoded = (
        [QueueRecord(*numbered) for numbered in enumerate(sent)],
        Cursor(offset=0).model_dump_json(),
        [],
    )
    while (cursor := Cursor.model_validate_json(stored)).offset < len(records):
        step = scan(cursor, records[cursor.offset :][: data.draw(st.integers(1, 6))], {TABLE: Table(TABLE, (), ())})
        writes = [item for item in step.items if isinstance(item, CapturedWrite)]
        decoded += [(item.origin, debezium.RowDecoder(COLUMNS).decode(item.event.after)) for item in writes]
        stored = cursor.model_dump_json()
    assert decoded == [(origin, row) for origin, written in transactions for row in written]
