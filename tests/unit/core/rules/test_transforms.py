"""What each transform makes of a value, and what it rejects."""

from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hawser.core.base.errors import RowFaultError
from hawser.core.rules.rules import Transform
from hawser.core.rules.transforms import converter, inverse
from tests.unit.samples import column

TEXT = "varchar(30)"
FROM_BERLIN = {"timezone": {"from": "Europe/Berlin", "to": "UTC"}}
FROM_SHANGHAI = {"timezone": {"from": "Asia/Shanghai", "to": "UTC"}}


def convert(source, target, transform):
    return converter(column(source), column(target), Transform.model_validate(transform))


@pytest.mark.parametrize(
    ("source", "target", "transform", "value", "result"),
    [
        (TEXT, TEXT, {"trim": True}, "  a b ", "a b"),
        (TEXT, TEXT, {"case": "upper"}, "été", "ÉTÉ"),
        (TEXT, "enum(open)", {"map": {"o": "open"}, "case": "lower", "trim": True}, " O ", "open"),
        ("int", "decimal(3,1)", {"map": {"01": "2.50"}}, 1, "2.5"),
        (TEXT, "date", {"date_format": {"from": "%d/%m/%Y"}}, "01/02/2026", "2026-02-01"),
        (TEXT, "date", {"date_format": {"from": "%Y-%j"}}, "2024-366", "2024-12-31"),
        ("date", TEXT, {"date_format": {"to": "%Y.%m.%d"}}, "0987-06-05", "0987.06.05"),
        ("datetime", "timestamp", FROM_SHANGHAI, "2026-01-01 07:00:00", "2025-12-31 23:00:00"),
        ("datetime", "datetime", FROM_BERLIN, "2026-07-01 12:00:00", "2026-07-01 10:00:00"),
        (TEXT, TEXT, {"date_format": {"from": "%Y%m%d%H", "to": "%d %H"}, **FROM_BERLIN}, "2026010200", "01 23"),
        ("int", "decimal(12,2)", {}, -5, "-5"),
        ("date", "datetime", {}, "2026-03-31", "2026-03-31 00:00:00"),
    ],
)
def test_a_transform_returns_the_targets_value_and_null_stays_null(source, target, transform, value, result):
    assert list(map(convert(source, target, transform), (value, None))) == [result, None]


@pytest.mark.parametrize(
    ("source", "target", "transform", "value", "reason"),
    [
        (TEXT, TEXT, {"map": {"done": "d"}}, "Done", "does not list"),
        (TEXT, TEXT, {"trim": True}, b"\xed\xa0\x80", "no exact form as Unicode"),
        (TEXT, "date", {"date_format": {"from": "%d/%m/%Y"}}, "2026-02-01", "cannot read as a date"),
        ("date", TEXT, {"date_format": {"to": "%Y"}}, "0000-00-00", "cannot read as a date"),
        ("datetime", "datetime", FROM_BERLIN, "2026-03-29 02:30:00", "skips or repeats"),
        ("datetime", "datetime", FROM_BERLIN, "2026-10-25 02:30:00", "skips or repeats"),
        ("datetime", "datetime", FROM_SHANGHAI, "0001-01-01 00:00:00", "cannot read as a date"),
    ],
)
def test_a_value_that_a_transform_cannot_take_is_rejected_without_being_shown(source, target, transform, value, reason):
    with pytest.raises(RowFaultError, match=f'column "c" .*{reason}') as caught:
        convert(source, target, transform)(value)
    assert str(value) not in str(caught.value)


@pytest.mark.parametrize("transform", [{"trim": True}, {"case": "lower"}, {"map": {"a": "x", "b": "x"}}])
def test_a_transform_that_loses_information_cannot_go_both_ways(transform):
    with pytest.raises(ValueError, match=r"cannot be undone|one value for two"):
        inverse(Transform.model_validate(transform))


@settings(derandomize=True, deadline=None)
@given(st.datetimes(datetime(1992, 1, 1), datetime(9999, 1, 1)))
def test_a_time_comes_back_the_same_from_a_two_way_transform(moment):
    up = Transform.model_validate({**FROM_SHANGHAI, "date_format": {"to": "%d/%m/%Y %H:%M:%S.%f"}})
    ship, shore, value = column("datetime(6)"), column(TEXT), moment.isoformat(" ")
    assert converter(shore, ship, inverse(up), "ship")(converter(ship, shore, up)(value)) == value
