"""Retries back off, and chunks adapt their size to the link."""

from random import Random

import pytest

from hawser.core.base.pacing import MAX_CHUNK_BYTES, MIN_CHUNK_BYTES, ChunkSize, backoff_seconds


def test_back_off_doubles_with_jitter_up_to_its_limit():
    random = Random(1)
    for failures, ceiling in ((1, 0.5), (2, 1), (3, 2), (6, 16), (7, 30), (100_000, 30)):
        delays = [backoff_seconds(failures, 30, random) for _ in range(200)]
        assert ceiling / 2 <= min(delays) < ceiling * 0.6
        assert ceiling * 0.9 < max(delays) <= ceiling


@pytest.mark.parametrize(
    ("rate", "low", "high"),
    [(500, MIN_CHUNK_BYTES, MIN_CHUNK_BYTES), (20_000, 60_000, 120_000), (10**8, MAX_CHUNK_BYTES, MAX_CHUNK_BYTES)],
)
def test_chunks_settle_at_a_size_that_suits_the_link(rate, low, high):
    size = ChunkSize()
    for _ in range(20):
        size.answered(size.limit_bytes, size.limit_bytes / rate)
    assert low <= size.limit_bytes <= high
