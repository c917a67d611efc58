"""A batch is decoded exactly as it was encoded, and one that is damaged or too large is refused."""

from contextlib import suppress

import lz4.frame
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from hawser.core.messages import wire
from hawser.core.rows.changes import Batch, Change, OvertakenChanges

seeded = settings(derandomize=True, deadline=None, database=None)
values = st.none() | st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False) | st.text() | st.binary()


@st.composite
def batches(draw):
    changes, seq = [], 0
    for _ in range(draw(st.integers(1, 6))):
        seq += draw(st.integers(1, 2**40))
        columns = tuple(sorted(draw(st.sets(st.integers(0, 70), max_size=4))))
        changes.append(
            Change(
                seq,
                draw(st.integers(1, 3)),
                draw(st.integers(0, 2)),
                tuple(draw(st.lists(values, max_size=2))),
                columns,
                tuple(draw(values) for _ in columns),
                draw(st.none() | st.binary(min_size=8, max_size=8)),
                draw(st.tuples(*[st.integers(0, 2**33)] * 3)),
                draw(st.integers(0, 2**42)),
                draw(st.sampled_from([None, "2024-01-02"])),
                draw(st.sampled_from([None, "a fault"])),
                details=draw(st.sampled_from([(), (b"seen",), (b"", 1)])),
            )
        )
    return Batch(
        draw(st.integers(1, 9)), changes, *draw(st.sampled_from([(), (((1, seq),), (OvertakenChanges(2, 9, 0),))]))
    )


@seeded
@given(batches(), st.sampled_from(["zstd", "lz4", "none"]))
def test_a_batch_survives_the_wire(batch, compression):
    assert repr(wire.decode(wire.encode(batch, compression))[:4]) == repr(batch[:4])


@seeded
@given(batches(), st.integers(0), st.binary(max_size=3), st.integers(0, 3))
def test_a_damaged_batch_is_refused_or_still_well_formed(batch, place, noise, cut):
    data = wire.encode(batch, "none")
    place %= len(data)
    with suppress(wire.BadBatchError):
        decoded = wire.decode(data[:place] + noise + data[place + cut :])
        assert wire.decode(wire.encode(decoded)).changes[-1].seq == decoded.changes[-1].seq


@pytest.mark.parametrize(("codec", "compress"), [(1, lz4.frame.compress), (2, zstandard.compress)])
def test_a_batch_that_unpacks_past_the_limit_is_refused(codec, compress):
    with pytest.raises(wire.BadBatchError, match="more than 32 MiB"):
        wire.decode(b"HW\x01" + bytes([codec]) + compress(bytes(100 << 20)))


def test_a_column_of_long_values_survives_the_wire():
    values = [None, "长" * 40_000, "short", b"\0" * 40, 7]
    changes = [
        Change(seq, 1, 0, (seq,), (1,), (value,), None, (1, seq, 0), 0, None, None)
        for seq, value in enumerate(values, 1)
    ]
    assert wire.decode(wire.encode(Batch(1, changes))).changes == changes
