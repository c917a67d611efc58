"""Fixed seeds. `./dev simulate` runs many more."""

from collections import Counter

import asyncpg
import pytest

from tests.chaos import checker, column_checker
from tests.chaos.simulation.seeds import simulator

SEEDS = range(40)
# Each mutant's broken promise, what the checker says of it, and a seed that shows it. A seed's workload goes by whether
# it is odd, and the search goes on from there once a change of timing has spoilt that seed.
CAUGHT = {
    "dedupe_before_commit": (checker.LOST, "", 16),
    "acknowledgement_before_commit": (checker.UNSTORED, "", 0),
    "baseline_without_seen": (checker.DIVERGED, "", 44),
    "verdict_without_freshness": (checker.STALE, "", 0),
    "dropped_loop_marker": (checker.ECHO, "", 0),
    "fill_from_one_end": (column_checker.NO_CLASH, "grade", 25),
    "whole_rows_win": (column_checker.NO_CLASH, "", 5),
    "counters_as_values": (column_checker.MISCOUNTED, "", 1),
    "children_pass_their_parent": (column_checker.MISATTACHED, "", 11),
    "cascades_unguarded": (column_checker.LOST_VALUE, "line", 33),
    "duplicates_rejected": (column_checker.REJECTED, "stock", 1),
}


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
        kind
        for kind in (*faults, "grant", "clock", "gap", "confirmed conflict", "expired conflict")
        if not counts[kind]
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
    wanted, words, seed = CAUGHT[mutant]
    for first in range(seed, seed + 600, 4):
        broken = [
            each for future in [start(first, mutant), start(first + 2, mutant)] for each in future.result().broken
        ]
        if any(promise == wanted and words in detail for promise, detail in broken):
            return
    pytest.fail("No seed shows that the safeguard is missing.")
