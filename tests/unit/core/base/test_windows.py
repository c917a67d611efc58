"""Transfer windows open and close by the node's own clock."""

from datetime import UTC, datetime, timedelta
from random import Random

import pytest

from hawser.core.base.windows import TransferGate, normal_window
from hawser.core.link.node_config import NodeSettings
from hawser.core.rules.rules import Rule


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC)


def rule(**settings):
    return Rule.model_validate(
        {"name": "r", "table": "a.b", "direction": "up", "priority": "high", "columns": ["id"]} | settings
    )


@pytest.mark.parametrize("text", ["22:00-06:00", " 22:00 - 6:00 ", "22:00\u201306:00", "２２：００～０６：００"])
def test_a_window_is_read_in_any_spelling(text):
    assert normal_window(text) == "22:00-06:00"


@pytest.mark.parametrize("text", ["22-06", "25:00-06:00", "22:00-24:01", "08:00-08:00", "10pm-6am", ""])
def test_a_window_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match=":00"):
        normal_window(text)


def test_a_window_across_midnight_follows_the_nodes_zone():
    night = rule(transfer_window=["22:00-06:00"])
    singapore, london = (NodeSettings(timezone=zone).gate(night) for zone in ("asia/singapore", "Europe/London"))
    moments = [utc(f"2026-01-10 {time}") for time in ("13:59", "14:00", "21:59", "22:00")]
    assert [singapore.is_open(each) for each in moments] == [False, True, True, False]
    assert [london.is_open(each) for each in moments] == [False, False, False, True]
    assert singapore.wait_reason(utc("2026-01-10 10:48")) == (
        "Waiting for the transfer window: opens 22:00 Asia/Singapore, in 3 h 12 min."
    )


@pytest.mark.parametrize(
    ("window", "start", "edges"),
    [
        # 02:00 to 03:00 is skipped, so the window opens when the clocks jump.
        ("02:30-04:00", "2026-03-28 23:00", ["2026-03-29 01:00", "2026-03-29 02:00"]),
        ("02:10-02:50", "2026-03-28 23:00", ["2026-03-30 00:10", "2026-03-30 00:50"]),
        # 02:00 to 03:00 comes twice.
        ("02:10-02:50", "2026-10-24 23:00", [f"2026-10-25 0{hour}:{minute}" for hour in "01" for minute in (10, 50)]),
    ],
)
def test_a_window_follows_the_clock_through_daylight_saving(window, start, edges):
    gate, moment, changes = TransferGate(((window,),), "Europe/Berlin"), utc(start), []
    for _ in edges:
        changes.append(moment := gate.next_change(moment))
    assert changes == list(map(utc, edges))


def test_the_next_opening_or_closing_agrees_with_a_search_minute_by_minute():
    random = Random(1)
    for _ in range(150):
        minutes = iter(f"{each // 60:02}:{each % 60:02}" for each in random.sample(range(1440), 8))
        windows = tuple(tuple(f"{next(minutes)}-{next(minutes)}" for _ in range(2)) for _ in range(2))
        gate = TransferGate(windows, random.choice(["America/Santiago", "Australia/Lord_Howe", "Asia/Kathmandu"]))
        now = utc("2026-04-03 12:00") + timedelta(minutes=random.randrange(3000))
        later = (now + timedelta(minutes=step) for step in range(3 * 1440))
        assert gate.next_change(now) == next((each for each in later if gate.is_open(each) != gate.is_open(now)), None)


def test_a_high_priority_bypasses_a_window_only_if_it_says_so():
    settings, noon = NodeSettings(transfer_window="22:00-06:00"), utc("2026-01-10 12:00")
    assert [settings.gate(each).is_open(noon) for each in (rule(), rule(bypass_window=True))] == [False, True]
    assert "never open together" in settings.gate(rule(transfer_window="11:00-13:00")).wait_reason(noon)
