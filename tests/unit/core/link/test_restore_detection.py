"""Heartbeat numbers show that an end was restored from a backup, or that a ship was cloned."""

import pytest

from hawser.core.link.protocol import HeartbeatNumber
from hawser.core.link.restore_detection import HeartbeatOrder, classify_heartbeat, classify_poll

LAST = HeartbeatNumber(number=7, tag="a", tried_ms=1000)


@pytest.mark.parametrize(
    ("number", "tag", "tried_ms", "expected"),
    [
        pytest.param(8, "b", 1, HeartbeatOrder.FOLLOWS, id="the next, after the clock was set back"),
        pytest.param(7, "a", 2000, HeartbeatOrder.FOLLOWS, id="a retry after a lost response"),
        pytest.param(7, "a", 500, HeartbeatOrder.LATE, id="an earlier try that the link delayed"),
        pytest.param(7, "b", 2000, HeartbeatOrder.BEHIND, id="a cloned ship"),
        pytest.param(6, "a", 2000, HeartbeatOrder.BEHIND, id="a restored ship"),
        pytest.param(9, "c", 2000, HeartbeatOrder.AHEAD, id="a restored shore"),
    ],
)
def test_a_heartbeat_is_classified_against_the_last_that_the_shore_has(number, tag, tried_ms, expected):
    assert classify_heartbeat(LAST, HeartbeatNumber(number=number, tag=tag, tried_ms=tried_ms)) == expected


def test_a_poll_may_be_overtaken_by_one_heartbeat_and_no_more():
    orders = [classify_poll(LAST, acknowledged).name for acknowledged in (5, 6, 7, 8)]
    assert orders == ["BEHIND", "FOLLOWS", "FOLLOWS", "AHEAD"]
