"""What may be decided without a person after a gap or a restore."""

import pytest

from hawser.core.conflicts.evidence import Evidence, ObservedRow, UncapturedOn
from hawser.core.link.protocol import MarkerCount
from hawser.core.link.restore_detection import may_have_gone_back
from hawser.core.snapshots.healing import Healing, are_too_many_deletes, probe_delay
from hawser.core.snapshots.precedence import awaited_by
from hawser.core.snapshots.record import Phase, Purpose, SnapshotRecord
from tests.unit.core.conflicts.test_merging import ConflictScenario, version

START = (1, 0, 0, 10)


@pytest.mark.parametrize(
    ("deletes", "rows", "wait"),
    [(0, 0, False), (1, 1, True), (1, 2, False), (100, 200, False), (101, 1009, True), (101, 1010, False)],
)
def test_deletes_of_too_large_a_share_of_the_rows_wait_for_a_person(deletes, rows, wait):
    assert are_too_many_deletes(deletes, rows) == wait


def test_a_rule_that_keeps_halting_is_compared_later_each_time_and_then_left_to_a_person():
    delays = [probe_delay(count) for count in range(8)]
    assert (delays[0].total_seconds(), sorted(set(delays[:7])), delays[7]) == (0, delays[:7], None)


@pytest.mark.parametrize(
    ("last_heartbeat", "now", "may"),
    [((5, ""), (5, ""), False), ((5, "a"), (9, "a"), False), ((5, ""), (4, ""), True), ((5, ""), (9, "a"), True)],
)
def test_a_ships_mysql_has_gone_back_if_its_markers_have(last_heartbeat, now, may):
    before, after = (MarkerCount(total=total, incarnation=name) for total, name in (last_heartbeat, now))
    assert (may_have_gone_back(before, after), may_have_gone_back(MarkerCount(), after)) == (may, True)


def test_a_healing_with_two_causes_stays_a_restore_if_either_is_one():
    restore, gap = Healing(cause="restore", restored=True), Healing(cause="gap", replayed=True)
    both = Healing(cause="restore", restored=True, replayed=True)
    assert (restore.combined_with(gap), gap.combined_with(restore)) == (both, both)


def ruling_after_answer(row, shore, unseen):
    """Returns the ruling after the ship has set the shore's one write aside, because the ship has `row`."""
    scenario = ConflictScenario(version(), START, shore)
    scenario.plans[1] = scenario.plan
    evidence = Evidence().with_edit(scenario.plan, scenario.plan.baseline(row), 0, row)
    scenario.evidence = evidence._replace(ship=ObservedRow(row, "ship")).with_uncaptured(unseen)
    return scenario.ruling()


def test_a_ships_write_in_a_gap_is_merged_with_the_command_that_it_clashed_with():
    assert ruling_after_answer((1, 5, 0, 8), (1, 0, 7, 13), UncapturedOn.SHIP) == (1, 5, 7, 11)
    assert ruling_after_answer((1, 0, 0, 9), (1, 0, 0, 9), UncapturedOn.SHIP) == (1, 0, 0, 8)


@pytest.mark.parametrize("unseen", [None, UncapturedOn.SHORE, UncapturedOn.UNKNOWN])
def test_a_row_that_no_gap_on_the_ship_explains_has_no_ancestor(unseen):
    assert "not known" in ruling_after_answer((1, 5, 0, 10), (1, 0, 7, 10), unseen)


@pytest.mark.parametrize("ship", [(1, 5, 0, 10), None])
def test_no_strategy_decides_a_clash_after_a_gap(ship):
    assert "a person decides" in ruling_after_answer(ship, (1, 7, 0, 10), UncapturedOn.SHIP)


@pytest.mark.parametrize(
    ("shore", "unseen", "outcome"),
    [
        ((1, 0, 7, 10), UncapturedOn.SHORE, (1, 5, 7, 10)),
        ((1, 7, 0, 10), UncapturedOn.SHORE, None),
        ((1, 0, 7, 10), UncapturedOn.UNKNOWN, None),
    ],
)
def test_the_digest_of_a_ships_change_shows_what_the_shore_wrote_in_a_gap(shore, unseen, outcome):
    scenario = ConflictScenario(version(), shore).ship_writes(START, (1, 5, 0, 10))
    scenario.evidence = scenario.evidence.with_uncaptured(unseen)
    assert scenario.ruling() == outcome if outcome else "a person decides" in scenario.ruling()


def test_a_successor_does_not_take_a_row_from_a_gap_for_one_that_its_verdict_had_seen():
    scenario = ConflictScenario(version(), START, (1, 0, 0, 12)).ship_writes(START, (1, 0, 0, 11))
    decided, edits = scenario.evidence.ship, tuple(edit._replace(decided=True) for edit in scenario.evidence.edits)
    later = scenario.evidence._replace(edits=edits, ancestry=(START,), ship=ObservedRow((1, 0, 0, 16), "ship"))
    scenario.evidence = later.after_verdict(True, decided)
    assert "not known" in scenario.ruling()


def healing(number, table, parents=(), restored=False, **fields):
    plain = {"node": "ship-1", "purpose": Purpose.CATCH_UP, "source": "ship", "since": 1, "assignment": 1, "actor": "x"}
    cause = Healing(cause="", restored=restored)
    return SnapshotRecord(
        id=number, rule=table, shore_table=table, parents=list(parents), healing=cause, **plain, **fields
    )


def test_parents_get_their_rows_first_and_lose_them_last():
    parent, child = snapshots = healing(2, "orders"), healing(1, "lines", ["orders"])
    assert (awaited_by(parent, snapshots), awaited_by(child, snapshots)) == (None, parent)
    parent.phase = Phase.FILLED
    assert (awaited_by(parent, snapshots), awaited_by(child, snapshots)) == (child, None)


def test_tables_that_refer_to_each_other_do_not_wait_for_each_other():
    snapshots = healing(1, "a", ["a", "b"], phase=Phase.FILLED), healing(2, "b", ["a"], phase=Phase.FILLED)
    assert [awaited_by(snapshot, snapshots) for snapshot in snapshots] == [None, None]


@pytest.mark.parametrize(("two_way", "behind"), [(True, ["ship", "shore"]), (False, [])])
def test_after_a_restore_neither_end_is_taken_to_be_ahead(two_way, behind):
    assert [loading.source for loading in healing(1, "a", restored=True, two_way=two_way).loading_rules] == behind
