"""A column's compact form is small and gives its values back exactly, and damaged input is refused."""

from contextlib import suppress
from datetime import datetime, timedelta
from uuid import NAMESPACE_DNS, uuid5

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hawser.core.messages import columns, wire
from hawser.core.rows.changes import Batch, Change
from hawser.core.rows.values import decimal_value
from tests.unit.core.messages.test_wire import seeded

kinds = [
    st.integers(-(2**63), 2**64 - 1),
    st.integers(-300, 70_000),
    st.floats(),
    st.integers(-(10**6), 10**6).map(lambda hundredths: hundredths / 100),
    st.binary(min_size=8, max_size=8),
    st.binary(),
    st.uuids().map(str),
    st.uuids().map(lambda uuid: str(uuid).upper()),
    st.datetimes().map(lambda moment: moment.isoformat(" ")),
    st.decimals(-(10**9), 10**9, places=4).map(lambda number: decimal_value(f"{number:f}")),
    st.text("0123456789.-+_ e٣", max_size=8),
]
columns_of_one_kind = st.one_of(st.lists(st.none() | kind | kind, min_size=4, max_size=30) for kind in kinds)
UUIDS = [str(uuid5(NAMESPACE_DNS, str(number))) for number in range(100)]
TIMES = [str(datetime(2026, 1, 1) + timedelta(milliseconds=number * 90)) for number in range(100)]
DECIMALS = [decimal_value(f"{number * 1.25 - 20:.2f}") for number in range(100)]
FLOATS = [number / 10 for number in range(-50, 50)]


def sent(*originals):
    return msgpack.packb(list(columns.pack(originals)))


def received(packed):
    return [list(column) for column in columns.unpack(wire.unpack(packed), 20_000)]


@seeded
@given(st.lists(columns_of_one_kind, max_size=8))
def test_columns_come_back_exactly(originals):
    assert repr(received(sent(*originals))) == repr(originals)


@pytest.mark.parametrize(
    ("column", "bytes_each"),
    [
        (UUIDS, 16),
        ([uuid.upper() for uuid in UUIDS], 16),
        (TIMES, 1),
        (DECIMALS, 1),
        (FLOATS, 1),
        (range(900, 1000), 1),
    ],
)
def test_a_typed_column_is_small(column, bytes_each):
    assert len(sent(list(column))) <= 100 * bytes_each + 25


@pytest.mark.parametrize(
    ("column", "lookalikes"),
    [
        (UUIDS, [UUIDS[0].upper(), UUIDS[0].replace("-", " "), "-" + UUIDS[0].replace("-", "", 1), UUIDS[0].encode()]),
        (TIMES, ["0000-00-00 00:00:00", "2026-01-01", "2026-01-01T00:00:00", "2026-01-01 00:00:00+08:00", ""]),
        (DECIMALS, ["007", "1.50", "-0", "+1", "1_0", " 1", "٣", "1.", ".5", "1e3", "9" * 30, 1]),
        (FLOATS, [-0.0, 1e300, 5e-324, 0.1 + 0.2, float("inf"), 1]),
    ],
)
def test_a_value_that_only_looks_like_its_neighbours_stays_as_it_is(column, lookalikes):
    originals = [[*column, None, lookalike] for lookalike in lookalikes]
    assert repr(received(sent(*originals))) == repr(originals)


def test_more_values_than_may_be_typed_still_arrive():
    originals = [list(range(20_000))] * 51
    assert received(sent(*originals)) == originals


@seeded
@given(st.integers(0), st.binary(max_size=3), st.integers(0, 3))
def test_damaged_columns_are_refused_or_still_well_formed(place, noise, cut):
    rows = enumerate(zip(UUIDS[:9], TIMES, DECIMALS, [None, *FLOATS], strict=False), 1)
    changes = [Change(seq, 1, 0, row[:1], (1, 2, 3), row[1:], None, (1, 2, 3), 4, None, None) for seq, row in rows]
    data = wire.encode(Batch(1, changes), "none")
    place %= len(data)
    with suppress(wire.BadBatchError):
        decoded = wire.decode(data[:place] + noise + data[place + cut :])
        assert repr(wire.decode(wire.encode(decoded)).changes) == repr(decoded.changes)
