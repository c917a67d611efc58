"""Heartbeat numbers show that an end was restored from a backup, or that a ship was cloned."""

import pytest

from hawser.core.link.protocol import Stamp
from hawser.core.link.restore_detection import Lineage, judge, judge_poll

LAST = Stamp(number=7, tag="a", tried_ms=1000)


@pytest.mark.parametrize(
    ("number", "tag", "tried_ms", "found"),
    [
        pytest.param(8, "b", 1, Lineage.FOLLOWS, id="the next, after the clock was set back"),
        pytest.param(7, "a", 2000, Lineage.FOLLOWS, id="a retry after a lost response"),
        pytest.param(7, "a", 500, Lineage.LATE, id="an earlier try that the link delayed"),
        pytest.param(7, "b", 2000, Lineage.BEHIND, id="a cloned ship"),
        pytest.param(6, "a", 2000, Lineage.BEHIND, id="a restored ship"),
        pytest.param(9, "c", 2000, Lineage.AHEAD, id="a restored shore"),
    ],
)
def test_a_heartbeat_is_judged_against_the_last_that_the_shore_has(number, tag, tried_ms, found):
    assert judge(LAST, Stamp(number=number, tag=tag, tried_ms=tried_ms)) == found


def test_a_poll_may_be_overtaken_by_one_heartbeat_and_no_more():
    found = [judge_poll(LAST, acknowledged).name for acknowledged in (5, 6, 7, 8)]
    assert found == ["BEHIND", "FOLLOWS", "FOLLOWS", "AHEAD"]
