"""A verification narrows unequal ranges down to keys, and leaves none out."""

from random import Random

import pytest

from hawser.core.messages.chunks import ChunkRequest, Comparison, Coverage, KeyRange, Mode, UnequalBlock
from hawser.core.snapshots.range_diff import WHOLE_TABLE, check_requests, follow_ups, remainder_of


def block(first, rows, target_rows):
    return UnequalBlock(KeyRange((first,), (first + rows,)), rows, target_rows)


def next_requests(step, blocks, sends_rows=False) -> list[ChunkRequest]:
    comparison = Comparison(Coverage(), unequal=tuple(blocks))
    return list(follow_ups(ChunkRequest(Mode.SURVEY, block_rows=step), comparison, sends_rows, backfills=False))


@pytest.mark.parametrize(
    ("rows", "target_rows", "sends_rows", "expected"),
    [
        pytest.param(1000, 999, False, (Mode.SURVEY, 32), id="from 1,000 rows to blocks of 32"),
        pytest.param(32, 31, False, (Mode.SURVEY, 1), id="from 32 rows to keys"),
        pytest.param(1000, 999, True, (Mode.SURVEY, 32), id="a load of a seeded ship"),
        pytest.param(1000, 0, True, (Mode.ROWS, 0), id="a load of an empty ship"),
    ],
)
def test_an_unequal_block_is_looked_at_more_closely_unless_its_rows_are_needed_anyway(
    rows, target_rows, sends_rows, expected
):
    (request,) = next_requests(rows, [block(0, rows, target_rows)], sends_rows)
    assert (request.mode, request.block_rows) == expected


def test_the_next_requests_cover_each_unequal_block_once_and_no_equal_one():
    for seed in range(20):
        random = Random(seed)
        firsts = sorted(random.sample(range(0, 300_000, 1000), 150))
        requests = next_requests(
            1000, [block(first, 1000, random.choice([0, 1000])) for first in firsts], sends_rows=True
        )
        spans = [span for request in requests for span in request.spans]
        assert sorted(first for span in spans for first in range(*span.after, *span.through, 1000)) == firsts


def test_a_survey_goes_on_after_the_last_key_that_was_read_until_the_table_ends():
    assert remainder_of(WHOLE_TABLE, Comparison(Coverage(resume=(41,)))).spans == (KeyRange(after=(41,)),)
    assert remainder_of(WHOLE_TABLE, Comparison(Coverage(done=1))) is None


def test_the_rest_of_a_repair_keeps_each_key_with_its_baseline():
    remainder = remainder_of(
        ChunkRequest(Mode.REPAIR, keys=((1,), (2,)), baselines=(b"one", b"two")), Comparison(Coverage(done=1))
    )
    assert (remainder.keys, remainder.baselines) == (((2,),), (b"two",))


def test_each_suspect_key_is_checked_once():
    keys = [(key,) for key in range(1201)]
    assert [key for request in check_requests(keys) for key in request.keys] == keys
