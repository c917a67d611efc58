"""Which of a node's snapshots waits for which, and when it is released."""

import pytest

from hawser.core.snapshots.precedence import awaited_by, released_by
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord


def load(number, table="orders", **fields):
    plain = {"node": "ship-1", "purpose": Purpose.LOAD, "source": "ship", "since": 1, "assignment": 1, "actor": "x"}
    return SnapshotRecord(id=number, rule=table, shore_table=table, new_rows=True, **plain, **fields)


def test_a_load_that_starts_over_releases_an_earlier_one_and_then_waits_for_it():
    earlier, later = stored = load(1, waits_for=2), load(2, phase=Phase.COMPARING)
    assert released_by(later, stored) == []
    restarted = later.model_copy()
    restarted.start_over()
    assert released_by(restarted, stored) == [earlier]
    assert awaited_by(restarted, stored) is earlier


@pytest.mark.parametrize("new_rows", [True, False])
def test_a_parents_load_releases_its_child_once_it_brings_no_rows(new_rows):
    parent, child = stored = load(1), load(2, "lines", parents=["orders"], waits_for=1)
    assert released_by(parent.model_copy(update={"new_rows": new_rows}), stored) == ([] if new_rows else [child])
