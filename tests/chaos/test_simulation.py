"""Runs the simulation on fixed seeds, and shows that it is deterministic. `./dev simulate` runs many more seeds."""

from collections import Counter

import asyncpg
import pytest

from tests.chaos import checker, column_checker, scope_checker
from tests.chaos.simulation.seeds import WORKLOADS, simulator

SEEDS = range(40)
# For each mutant: the promise that it breaks, a word that the checker's detail must contain, and a seed that shows it.
# If a change of timing spoils that seed, the test tries later seeds of the same workload.
CAUGHT = {
    "dedupe_before_commit": (checker.LOST, "", 156),
    "acknowledgement_before_commit": (checker.UNSTORED, "", 2),
    "baseline_without_seen": (checker.DIVERGED, "", 64),
    "verdict_without_freshness": (checker.STALE, "", 4),
    "dropped_loop_marker": (checker.ECHO, "", 0),
    "fill_from_one_end": (column_checker.NO_CLASH, "grade", 33),
    "whole_rows_win": (column_checker.NO_CLASH, "", 17),
    "counters_as_values": (column_checker.MISCOUNTED, "", 9),
    "children_pass_their_parent": (column_checker.MISATTACHED, "", 9),
    "cascades_unguarded": (column_checker.LOST_VALUE, "line", 49),
    "duplicates_rejected": (column_checker.REJECTED, "stock", 1),
    "parents_as_they_are_now": (scope_checker.LEAKED, "", 43),
    "moves_without_descendants": (checker.DIVERGED, "", 7),
    "retained_without_the_move": (scope_checker.UNMOVED, "", 3),
    "retained_for_ever": (scope_checker.LEFT_BEHIND, "", 7),
    "healing_without_retained_work": (column_checker.LOST_VALUE, "", 131),
}


@pytest.fixture(scope="module")
def start():
    with simulator() as start:
        yield start


def test_the_promises_hold_under_every_kind_of_fault(start):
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
def test_a_checker_notices_each_missing_safeguard(start, mutant):
    expected_promise, words, seed = CAUGHT[mutant]
    workload = WORKLOADS[seed % len(WORKLOADS)]
    for later in (later for later in range(seed, seed + 1200) if WORKLOADS[later % len(WORKLOADS)] is workload):
        broken = start(later, mutant).result().broken
        if any(promise == expected_promise and words in detail for promise, detail in broken):
            return
    pytest.fail("No seed shows that the safeguard is missing.")
