"""Which change a source sends for each kind of write."""

from datetime import UTC, datetime
from random import Random

import pytest

from hawser.core.apply.detector import ConflictDetector
from hawser.core.base.errors import HawserError
from hawser.core.rows.changes import OUTSIDE_WINDOW, ApplyStatus, Operation
from hawser.core.rules.mapping import Unavailable, shore_mapper
from tests.unit.samples import BOTH, Source, plan, table

LONG_JOBS = {"filter": {"hours": {"ge": 5}}}
MAPPED = {"columns": ["id", {"ship": "title", "shore": "title", "transform": {"map": {"o": "open"}}}, "hours"]}


def sent(change):
    """Returns a change's operation, key and values, or None for no change."""
    return change and (Operation(change.operation).name, change.key, change.values)


def test_a_one_way_update_has_only_the_columns_that_changed_and_a_two_way_one_has_all():
    write = (1, "pump", 2), (1, "pump", 3)
    assert sent(Source(plan()).write(*write)) == ("UPDATE", (1,), (3,))
    assert sent(Source(plan(**BOTH)).write(*write)) == ("UPDATE", (1,), ("pump", 3))


def test_a_column_that_only_the_filter_names_is_never_sent():
    source = Source(plan(filter={"pay": {"gt": 0}}))
    assert sent(source.write(None, (1, "pump", 2, 900))) == ("INSERT", (1,), ("pump", 2))
    assert source.write((1, "pump", 2, 900), (1, "pump", 2, 950)) is None


def test_a_change_of_the_key_is_one_update():
    change = Source(plan()).write((1, "pump", 2), (9, "pump", 2))
    assert (sent(change), plan().keys(change)) == (("UPDATE", (1,), (9,)), [(1,), (9,)])


def test_a_change_from_zero_to_minus_zero_is_sent():
    gauge = table(id="int", level="double")
    assert repr(Source(plan(gauge, columns=["id", "level"]), gauge).write((1, 0.0), (1, -0.0)).values) == "(-0.0,)"


def test_a_fixed_value_can_be_part_of_the_shores_key():
    shore = table(key=("vessel", "id"), id="int", vessel="varchar(9)", hours="int")
    row_plan = plan(shore, "ship-7", columns=["id", "hours", {"shore": "vessel", "value": "$node.id"}])
    assert sent(Source(row_plan).write(None, (42, 3))) == ("INSERT", ("ship-7", 42), (3,))
    assert [row_plan.has_key([("ship-7", 42)], typed) for typed in ("SHIP-7,42", "42", "ship-7")] == [True, True, False]


@pytest.mark.parametrize(
    ("on_leave", "expected"),
    [
        ("delete", [("INSERT", (1,), ("a", 5)), ("DELETE", (1,), ()), None, ("INSERT", (1,), ("b", 6))]),
        ("keep", [("INSERT", (1,), ("a", 5)), None, None, ("UPDATE", (1,), (1, "b", 6))]),
    ],
)
def test_on_leave_decides_what_is_sent_when_a_row_leaves_the_filter_and_returns(on_leave, expected):
    source = Source(plan(**LONG_JOBS, on_leave=on_leave))
    rows = [(1, "a", 4), (1, "a", 5), (1, "a", 4), (1, "b", 4), (1, "b", 6)]
    assert list(map(sent, map(source.write, rows, rows[1:]))) == expected


def test_a_kept_row_is_not_deleted_when_its_source_deletes_it_outside_the_filter():
    source = Source(plan(**LONG_JOBS, on_leave="keep"))
    assert [source.write((1, "a", 5), (1, "a", 4)), source.write((1, "a", 4), None)] == [None, None]


def test_a_rejected_row_arrives_whole_once_it_is_corrected_and_meets_no_conflict():
    source = Source(row_plan := plan(**MAPPED))
    assert "map does not list" in source.write((1, "o", 2), (1, "x", 3)).fault
    decision = ConflictDetector(row_plan, "shore").decide(source.write((1, "x", 3), (1, "o", 3)), (1, "open", 2))
    assert (decision.status, decision.result) == (ApplyStatus.APPLIED, (1, "open", 3))


def test_a_fields_size_counts_in_utf8_and_a_larger_field_is_rejected():
    source = Source(plan(max_field_size=9))
    assert source.write(None, (1, "船船船", 1)).fault is None
    change = source.write(None, (1, "船船船a", 1))
    assert (change.values, "holds 10 bytes" in change.fault) == ((), True)


def test_a_row_that_the_filter_cannot_read_is_rejected_and_not_dropped():
    assert Source(plan(**LONG_JOBS)).write(None, (1, "a", Unavailable("is lost"))).fault == 'column "hours" is lost'


def test_the_business_time_is_that_of_the_row_after_the_write_or_of_the_deleted_row():
    source = Source(plan(columns=["id", "due"], business_time="due"))
    old, new = (1, "2026-01-01 00:00:00"), (1, "2026-02-02 00:00:00")
    assert [source.write(old, after).business_time for after in (new, None)] == [new[1], old[1]]


@pytest.mark.parametrize(("on_slide", "leaving"), [("keep", "UPDATE"), ("delete", "DELETE")])
def test_a_dataset_window_is_evaluated_at_the_time_of_the_commit(on_slide, leaving):
    row_plan = plan(columns=["id", "due"], dataset_window={"column": "due", "days": 30, "on_slide": on_slide})
    source, commit = Source(row_plan), {"committed_ms": datetime(2026, 6, 30, tzinfo=UTC).timestamp() * 1000}
    old, recent = (1, "2026-01-01 00:00:00"), (1, "2026-06-29 00:00:00")
    assert [source.write(None, row, **commit).fault for row in (old, (1, None), recent)] == [
        OUTSIDE_WINDOW,
        OUTSIDE_WINDOW,
        None,
    ]
    assert sent(source.write(recent, old, **commit))[0] == leaving
    for kept in (None, (1, "2025-01-01 00:00:00")):
        assert ConflictDetector(row_plan, "shore").decide(source.write(old, recent, **commit), kept)[:2] == (
            ApplyStatus.APPLIED,
            recent,
        )


@pytest.mark.parametrize(
    ("live", "message"),
    [
        (table(id="int", title="varchar(20)"), 'no longer has the column "hours"'),
        (table(id="int", title="varchar(20)", hours="date"), '"hours" is now DATE, where the rule has INT'),
    ],
    ids=["dropped", "retyped"],
)
def test_a_shore_table_that_no_longer_suits_its_rule_names_the_column(live, message):
    with pytest.raises(HawserError, match=message):
        shore_mapper(plan(direction="down"), live)


@pytest.mark.parametrize("settings", [{}, BOTH, {"on_leave": "keep"}], ids=["one-way", "two-way", "keep"])
def test_after_any_writes_the_target_has_the_selected_rows_and_met_no_conflict(settings):
    row_plan = plan(**LONG_JOBS, **settings)
    detector = ConflictDetector(row_plan, "shore")
    for seed in range(50):
        random, source, rows, target = Random(seed), Source(row_plan), {}, {}
        for _ in range(40):
            before = rows.pop(key := random.randrange(4), None)
            if not before or random.random() < 0.8:
                rows[key] = key, random.choice(["a", "b", None]), random.choice([None, 4, 5, 6])
            if change := source.write(before, rows.get(key)):
                detector.validate(change)
                decision = detector.decide(change, target.pop(key, None))
                assert decision.status == ApplyStatus.APPLIED, seed
                target |= {key: decision.result} if decision.result else {}
            wanted = {key: row for key, row in rows.items() if (row[2] or 0) >= 5}
            assert wanted.items() <= target.items() if "on_leave" in settings else wanted == target, seed
