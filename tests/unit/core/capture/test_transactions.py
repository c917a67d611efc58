"""A source transaction stays whole in the backlog and on the target, up to its size limit."""

from random import Random
from types import SimpleNamespace

import pytest

from hawser.core.capture.cursor import SeqAllocator
from hawser.core.capture.pages import PAGE_CHANGES, pages


@pytest.mark.parametrize(
    ("count", "size_bytes", "boundaries"),
    [(10_000, 1, [10_000]), (25_000, 1, [10_000, 20_000, 25_000]), (20, 1 << 20, [8, 16, 20])],
)
def test_a_transaction_is_applied_in_parts_of_10000_changes_or_8_mib(count, size_bytes, boundaries):
    numbering, reached = SeqAllocator(0, 0, 0), set()
    for _ in range(count):
        seq = numbering.next_seq()
        numbering.open_bytes += size_bytes
        numbering.advance_boundary(transaction_ends=seq == count)
        reached.add(numbering.boundary)
    assert sorted(reached - {0}) == boundaries


def test_pages_keep_the_order_and_one_that_ends_inside_a_transaction_holds_no_other():
    for seed in range(30):
        random, queued, boundaries = Random(seed), [], [0]
        for count in random.choices([1, 5, 200, 700], k=8):
            size_bytes, opens = random.choice([10, 3000]), boundaries[-1]
            for seq in range(opens + 1, opens + count + 1):
                queued.append(SimpleNamespace(change=SimpleNamespace(seq=seq), opens=opens, size_bytes=size_bytes))
            boundaries.append(opens + count)
        # The last transaction is still open.
        boundaries.pop()
        cut = list(pages(queued, boundaries[-1]))
        assert [entry for page in cut for entry in page] == queued
        for page in cut:
            assert len(page) <= PAGE_CHANGES
            assert page[-1].change.seq in boundaries or page[0].opens == page[-1].opens, seed
