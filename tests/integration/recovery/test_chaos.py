"""One seeded run of tests/chaos on the shared sandbox."""

import pytest

from tests.chaos.chaos_run import run_chaos
from tests.chaos.checker import check


@pytest.mark.long
def test_every_promise_holds_while_each_process_is_killed_workers_freeze_and_links_flap(world):
    history = run_chaos(world, seed=0)
    assert check(history) == []
    assert (len(history.results) > 500, bool(history.checkpoints)) == (True, True)
    assert any(conflict.state == "CONFIRMED" for conflict in history.conflicts)
