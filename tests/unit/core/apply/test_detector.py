"""What a target does with a change, given the row that it has."""

import pytest

from hawser.core.apply.detector import OUT_OF_SCOPE, ConflictDetector
from hawser.core.apply.tolerance import load_tolerance
from hawser.core.base.errors import RowFaultError
from hawser.core.link.protocol import LoadingRule
from hawser.core.rows.changes import ApplyStatus
from tests.unit.samples import BOTH, Source, plan, table

A, B, C = (1, "a", 1), (1, "b", 1), (1, "c", 7)


def decide(before, after, current, contested=False, loading=None, **settings):
    """Returns the shore's decision on a ship's write from `before` to `after`, when its own row is `current`."""
    rule_plan = plan(**settings)
    detector, change = ConflictDetector(rule_plan, "shore"), Source(rule_plan).write(before, after)
    detector.validate(change)
    return detector.decide(change, current, contested, loading and load_tolerance([loading], rule_plan, "shore"))


@pytest.mark.parametrize("settings", [{}, BOTH], ids=["one-way", "two-way"])
@pytest.mark.parametrize(
    ("before", "after", "current", "status"),
    [
        pytest.param(A, B, A, ApplyStatus.APPLIED, id="an update meets its baseline"),
        pytest.param(A, B, C, ApplyStatus.CLASH, id="an update meets another update"),
        pytest.param(A, B, B, ApplyStatus.ALREADY, id="the same update"),
        pytest.param(None, A, A, ApplyStatus.ALREADY, id="the same insert"),
        pytest.param(None, A, C, ApplyStatus.CLASH, id="an insert meets another row"),
        pytest.param(A, None, C, ApplyStatus.CLASH, id="a delete meets an update"),
        pytest.param(A, None, None, ApplyStatus.ALREADY, id="a delete meets a delete"),
    ],
)
def test_only_a_change_that_meets_its_baseline_writes(before, after, current, status, settings):
    decision = decide(before, after, current, **settings)
    assert (decision.status, decision.write) == (status, status == ApplyStatus.APPLIED)


def test_an_update_of_a_missing_row_fetches_it_on_a_one_way_rule_and_is_a_conflict_on_a_two_way_one():
    one_way = decide(A, B, None)
    assert (one_way.status, one_way.fetch, decide(A, B, None, **BOTH).status) == (
        ApplyStatus.FETCHING,
        True,
        ApplyStatus.CLASH,
    )


def test_a_write_that_the_origin_has_not_seen_is_a_conflict_even_if_it_restored_the_row():
    assert decide(A, B, A, contested=True, **BOTH).status == ApplyStatus.CLASH


def test_overwriting_drift_fetches_the_columns_that_the_update_lacks():
    decision = decide(A, B, C, on_drift="overwrite")
    assert (decision.status, decision.result[1], decision.fetch) == (ApplyStatus.APPLIED, "b", True)


def loading(**fields):
    return LoadingRule(
        **{"rule": "jobs", "table": "fleet.job", "source": "ship", "since": 1, "new_rows": False} | fields
    )


def test_a_two_way_update_of_a_row_that_the_load_has_yet_to_bring_applies_unless_the_target_deleted_it():
    assert decide(A, B, None, loading=loading(new_rows=True), **BOTH)[:2] == (ApplyStatus.APPLIED, B)
    assert decide(A, B, None, contested=True, loading=loading(new_rows=True), **BOTH).status == ApplyStatus.CLASH


@pytest.mark.parametrize("other", [{"source": "shore"}, {"rule": "other"}, {"since": 2}], ids=str)
def test_a_load_gives_no_tolerance_if_it_is_for_the_other_end_another_rule_or_a_later_version(other):
    assert decide(A, B, None, loading=loading(new_rows=True, **other), **BOTH).status == ApplyStatus.CLASH


def test_an_update_keeps_the_targets_value_in_a_new_column_that_its_source_has_not_filled():
    decision = decide((1, "a", None), (1, "b", None), (1, "a", 7), loading=loading(added=["hours"]), **BOTH)
    assert decision[:2] == (ApplyStatus.APPLIED, (1, "b", 7))


@pytest.mark.parametrize(
    ("definition", "good", "bad"),
    [
        ("int", 1, "1"),
        ("decimal(5,2)", "-1.5", "1 OR 1"),
        ("double", 1.5, float("nan")),
        ("date", "0000-00-00", "tomorrow"),
        ("time", "-838:59:59", "1:2:3"),
        ("json", "[1]", "[1"),
        ("varbinary(4)", b"a", "a"),
    ],
)
def test_a_value_of_another_type_is_rejected(definition, good, bad):
    detector = ConflictDetector(plan(table(id="int", c=definition), columns=["id", "c"]), "shore")
    assert [detector.accepts(1, values) for values in ([good], [good, None], [good, bad])] == [True, True, False]
    with pytest.raises(RowFaultError, match='"c" is given a value of another type'):
        detector.validate_values((1,), [(1, bad)])


@pytest.mark.parametrize(
    "damage",
    [{"key": ()}, {"key": (None,)}, {"columns": (3,)}, {"columns": (), "values": ()}, {"baseline": None}],
    ids=str,
)
def test_an_update_that_does_not_have_the_rules_columns_is_rejected(damage):
    with pytest.raises(RowFaultError, match="does not have the rule's columns"):
        ConflictDetector(plan(), "shore").validate(Source(plan()).write(A, B)._replace(**damage))


def test_a_ship_cannot_write_under_a_rule_that_goes_down():
    with pytest.raises(RowFaultError, match="does not go this way"):
        ConflictDetector(plan(direction="down"), "shore").validate(Source(plan()).write(None, A))


def test_a_ship_cannot_write_a_row_with_another_ships_fixed_value():
    own, other = (plan(node=node, columns=["id", {"shore": "title", "value": "$node.id"}]) for node in ("s1", "s2"))
    ConflictDetector(own, "shore").validate(Source(own).write(None, (1,)))
    with pytest.raises(RowFaultError, match=OUT_OF_SCOPE):
        ConflictDetector(own, "shore").validate(Source(other).write(None, (1,)))
