"""Which dates a dataset window contains, and how often it slides."""

from datetime import UTC, datetime

import pytest

from hawser.core.rules.dataset import slide_seconds, window_bounds
from hawser.core.rules.rules import DatasetWindow

NOW = int(datetime(2026, 3, 31, 20, tzinfo=UTC).timestamp())


@pytest.mark.parametrize(
    ("type", "settings", "inside", "outside"),
    [
        ("datetime", {}, "2026-03-01 20:00:00", "2026-03-01 19:59:59.999999"),
        ("datetime", {"boundary": "exclusive"}, "2026-03-01 20:00:00.000001", "2026-03-01 20:00:00"),
        ("datetime", {}, "2026-04-01 20:00:00", "2026-04-01 20:00:01"),
        ("datetime", {"future_skew": "1h"}, "2026-03-31 21:00:00", "2026-03-31 21:00:01"),
        ("datetime", {"timezone": "Asia/Singapore"}, "2026-03-02 04:00:00", "2026-03-02 03:59:59"),
        ("date", {"timezone": "Asia/Singapore"}, "2026-03-02", "2026-03-01"),
        ("timestamp", {"timezone": "Asia/Singapore"}, "2026-03-01 20:00:00", "2026-03-01 19:59:59"),
    ],
)
def test_a_window_of_30_days_ends_between_these_values_and_null_is_outside(type, settings, inside, outside):
    window = window_bounds(DatasetWindow(column="at", days=30, **settings), type, NOW)
    assert list(map(window.contains, (inside, outside, None))) == [True, False, False]


def test_a_window_slides_hourly_or_24_times_in_its_length_if_that_is_more_often():
    assert [slide_seconds(DatasetWindow(column="at", length=length)) for length in ("30d", "12h")] == [3600, 1800]
