"""Rate limits, shares of the link and fragment sizes, over days of simulated time."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from random import Random

import pytest

from hawser.core.link.scheduler import MAX_FRAGMENT_BYTES, WEIGHTS, FragmentSize, PriorityShares, TokenBucket


def most_in(sends, seconds):
    """Returns the most bytes that were sent in any period of that length."""
    times, totals = [time for time, _ in sends], [0, *accumulate(size for _, size in sends)]
    return max(totals[bisect_left(times, time + seconds)] - totals[at] for at, time in enumerate(times))


@pytest.mark.parametrize("limit", [1 << 10, 16 << 10, 128 << 10])
def test_a_backlog_uses_the_limit_but_exceeds_it_in_no_five_minutes_and_bursts_by_at_most_two_seconds(limit):
    random, bucket, now, busy, sends = Random(limit), TokenBucket(limit), 0.0, 0.0, []
    while now < 2 * 86400:
        now += random.choice([0, 1, 10, 7200])
        started, until = now, now + random.uniform(1, 700)
        while now < until:
            size = random.randrange(1, limit // 2)
            # A sleep always overruns.
            now += bucket.reserve(size, now) + random.uniform(0, 0.02)
            sends.append((now, size))
        busy += now - started
    assert most_in(sends, 300) <= 300 * limit
    assert most_in(sends, 1) <= 3 * limit
    assert sum(size for _, size in sends) >= 0.95 * limit * busy


def test_a_restart_brings_no_burst():
    assert TokenBucket(1000).reserve(980, now=5000) == 1


def serve(shares, waiting, count):
    """Yields the priority that sends each of `count` fragments."""
    for _ in range(count):
        yield (first := shares.order(waiting)[0])
        shares.spend(first, 8 << 10, waiting)


def test_high_goes_first_and_low_is_never_starved():
    served = list(serve(PriorityShares(), WEIGHTS, 2100))
    assert served[:3] == ["high"] * 3
    assert Counter(served) == {"high": 1600, "normal": 400, "low": 100}
    assert all("low" in served[at : at + 22] for at in range(2070))


def test_a_priority_that_was_idle_goes_next_and_has_saved_up_nothing():
    shares = PriorityShares()
    list(serve(shares, ["low"], 5000))
    served = list(serve(shares, ["high", "low"], 34))
    assert (served[0], served.count("low")) == ("high", 2)


@pytest.mark.parametrize("round_trip", [0.01, 0.6, 3])
@pytest.mark.parametrize("rate", [4 << 10, 16 << 10, 1 << 20, 1 << 30])
def test_four_fragments_fill_the_link_and_queue_only_briefly(rate, round_trip):
    size = FragmentSize(queueing_seconds=1.2)
    size.record_call(100, round_trip)
    for _ in range(30):
        size.record_call(size.limit_bytes, max(round_trip, 4 * size.limit_bytes / rate))
    in_flight_seconds = 4 * size.limit_bytes / rate
    assert in_flight_seconds >= round_trip or size.limit_bytes == MAX_FRAGMENT_BYTES
    assert in_flight_seconds <= round_trip + 1.3
