"""Which conflicts can keep both records, how the new key is chosen, and what an older ship client does with it."""

from dataclasses import replace
from datetime import UTC, datetime

import pytest

from hawser.core.apply.detector import ConflictDetector
from hawser.core.apply.renumbering import new_key_of
from hawser.core.apply.replies import ApplyNote, replies
from hawser.core.base.errors import InvalidInputError
from hawser.core.conflicts.evidence import Ancestry, Evidence, ObservedRow, Rival
from hawser.core.conflicts.record import ConflictRecord, Verdict
from hawser.core.conflicts.states import State
from hawser.core.operator.arbitration import Decision
from hawser.core.operator.keeping_both import numbered_position, ruling_for_both, typed_key, why_not_both
from hawser.core.rows.changes import ApplyStatus
from hawser.core.rows.schema import Column, ForeignKey, Table, TableName
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.rules import Rule

NAME = TableName("d", "t")
COLUMNS = (Column("id", "int", nullable=False), Column("code", "varchar", 9, charset="utf8mb4", nullable=False))
CLASH = Evidence(ObservedRow((7, "ship"), "ship-1"), ObservedRow((7, "shore"), "shore"), two_inserts=True)


def plan_for(table=Table(NAME, COLUMNS, ("id",)), direction="both"):  # noqa: B008
    rule = {"name": "r", "table": "d.t", "direction": direction, "priority": "low", "columns": ["id", "code"]}
    return Plan(Assignment(id=1, version=1, rule=Rule.model_validate(rule), target=table, bindings={}))


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({}, None),
        ({"two_inserts": False}, None),
        ({"two_inserts": False, "ancestry": Ancestry((7, ""), None, None, (1,), (1,))}, "two versions of one"),
        ({"ship": CLASH.shore}, "two versions of one"),
        ({"ship": ObservedRow(None, "ship-1")}, "One end has no row"),
        ({"shore": None}, "One end has no row"),
        ({"rival": Rival((8,), b"")}, "different keys already"),
    ],
)
def test_only_rows_that_may_be_two_records_can_both_be_kept(changes, why):
    refusal = why_not_both(plan_for(), CLASH._replace(**changes))
    assert why in refusal if why else refusal is None


def test_a_one_way_rule_cannot_keep_both():
    assert "goes one way" in why_not_both(plan_for(direction="up"), CLASH)


def test_hawser_numbers_only_an_integer_that_refers_to_no_parent():
    table = Table(NAME, COLUMNS, ("code", "id"))
    assert numbered_position(plan_for(table), table) == 1
    child = replace(table, foreign_keys=(ForeignKey(NAME, ("id",), TableName("d", "p"), ("id",)),))
    for unsuited in (child, replace(table, key=("code",))):
        with pytest.raises(InvalidInputError, match=r"--set \w+=VALUE"):
            numbered_position(plan_for(unsuited), unsuited)


def test_a_person_may_set_only_the_new_key():
    assert typed_key(plan_for(), Decision(reason="r", values={" ID": " 90 "})) == {0: 90}
    for values in ({"code": "x"}, {"id": None}, {"id": "ninety"}, {"id": str(2**31)}):
        with pytest.raises(InvalidInputError):
            typed_key(plan_for(), Decision(reason="r", values=values))


def test_a_client_that_ignores_the_new_key_lets_the_verdict_expire_and_keeps_its_record():
    plan = plan_for()
    conflict = ConflictRecord(5, "ship-1", 1, plan, b"", (7,), datetime.now(UTC), CLASH, [State.DETECTED])
    conflict.decide_by_hand(ruling_for_both(CLASH, (2000,), "r"), "admin")
    message = conflict.verdict_message(Verdict.unpack(conflict.verdict.pack()))
    (for_ship,) = replies("shore", {1: plan}, [message], {1: ApplyNote(ApplyStatus.APPLIED)}, 0)
    assert new_key_of(for_ship) == (2000,)
    assert ConflictDetector(plan, "ship").decide(for_ship, CLASH.ship.row).status == ApplyStatus.EXPIRED
