"""Fixed seeds. `./dev simulate` runs many more."""

from collections import Counter

import asyncpg
import pytest

from tests.chaos import checker
from tests.chaos.simulation.seeds import simulator

SEEDS = [*range(40), 410, 486, 5788, 8008]
"""In 486 the shore leaves a version during a load, and returns. In 5788 the only answer that acknowledges a batch is
lost. In 8008 a load that another awaits starts over."""
CAUGHT = {
    "dedupe_before_commit": checker.LOST,
    "acknowledgement_before_commit": checker.UNSTORED,
    "baseline_without_seen": checker.DIVERGED,
    "verdict_without_freshness": checker.STALE,
    "dropped_loop_marker": checker.ECHO,
}
FIRST_SEEDS = {"dedupe_before_commit": 95, "baseline_without_seen": 22}
"""Few seeds show these, so the search starts at one that does."""


@pytest.fixture(scope="module")
def start():
    with simulator() as start:
        yield start


def test_the_promises_hold(start):
    outcomes = [future.result() for future in list(map(start, SEEDS))]
    assert [str(outcome) for outcome in outcomes if outcome.broken] == []
    counts = sum((outcome.counts for outcome in outcomes), Counter())
    faults = ("drop", "repeat", "delay", "crash", "link", "kill", "freeze", "mysql", "capture", "postgres", "temporal")
    assert [
        kind for kind in (*faults, "grant", "clock", "confirmed conflict", "expired conflict") if not counts[kind]
    ] == []


def test_a_seed_replays_exactly_whatever_ran_before(start):
    traces = [future.result().trace for future in list(map(start, [1, 2, 2, 1, 1]))]
    assert traces[0] == traces[3] == traces[4] != traces[1] == traces[2]


async def test_a_seed_replays_exactly_whatever_runs_beside_it(start):
    alone = start(5094).result().trace
    neighbour = await asyncpg.connect(start.dsn)
    await neighbour.execute("BEGIN; SELECT pg_current_xact_id()")
    beside = start(5094).result().trace
    await neighbour.close()
    assert beside == alone


@pytest.mark.parametrize("mutant", CAUGHT)
def test_the_checker_catches(start, mutant):
    for first in range(FIRST_SEEDS.get(mutant, 0), 200, 2):
        futures = [start(seed, mutant) for seed in (first, first + 1)]
        if any(promise == CAUGHT[mutant] for future in futures for promise, _ in future.result().broken):
            return
    pytest.fail("No seed shows that the safeguard is missing.")
