"""A conflict's state table, and the edge cases of automatic arbitration and of evidence."""

import re
from datetime import UTC, datetime

import pytest

from hawser.core.conflicts.evidence import (
    Ancestry,
    Evidence,
    ObservedRow,
    PostponedChange,
    Rival,
    ShipEdit,
    UncapturedOn,
)
from hawser.core.conflicts.record import ConflictRecord
from hawser.core.conflicts.ruling import arbitrate
from hawser.core.conflicts.states import TRANSITIONS, State
from hawser.core.rows.schema import Column, Table, TableName
from hawser.core.rules.plan import Assignment, Plan
from hawser.core.rules.rules import Rule
from tests import ROOT

NOW = datetime(2026, 6, 1, tzinfo=UTC)
RULE = Rule(
    name="r",
    table="d.t",
    direction="both",
    priority="low",
    columns=["id", "v", "at"],
    conflict={"strategy": "last_write_wins", "column": "at", "merge": "none"},
)
TABLE = Table(
    TableName("d", "t"), (Column("id", "int"), Column("v", "int"), Column("at", "datetime", scale=6)), ("id",)
)
PLAN = Plan(Assignment(id=1, version=1, rule=RULE, target=TABLE, bindings={}))


def test_the_manual_lists_the_same_states_as_the_code():
    manual = (ROOT / "docs/conflicts.md").read_text()
    assert re.findall(r"^\| `([A-Z_]+)` \|", manual, re.MULTILINE) == list(TRANSITIONS)
    assert len(TRANSITIONS) == len(State) == 8


def test_a_move_outside_the_table_is_refused():
    conflict = ConflictRecord(
        1, "ship", 1, PLAN, b"", (1,), NOW, Evidence(), [State.DETECTED, State.AWAITING_MANUAL, State.DECIDED]
    )
    with pytest.raises(ValueError, match="DECIDED to CANCELLED"):
        conflict.move(State.CANCELLED)
    assert conflict.state == State.DECIDED


@pytest.mark.parametrize(
    ("ship", "shore", "outcome"),
    [
        ("2026-01-01 00:00:00.000001", "2026-01-01 00:00:00", "ship"),
        ("2026-01-01 00:00:00", "2026-01-01 00:00:00", "shore"),
        ("2026-06-02 00:00:00", "2026-01-01 00:00:00", "ship"),
        ("2026-06-02 00:00:01", "2026-01-01 00:00:00", "future"),
        ("2026-01-01 00:00:00", "9999-12-31 23:59:59", "future"),
        ("0000-00-00 00:00:00", "2026-01-01 00:00:00", "not a real date"),
        ("2026-01-01 00:00:00", "2026-02-31 00:00:00", "not a real date"),
        ("2026-01-01 00:00:00", None, "NULL"),
    ],
)
def test_last_write_wins_takes_the_later_row_or_says_why_a_time_cannot_be_trusted(ship, shore, outcome):
    ruling = arbitrate(PLAN, Evidence(ObservedRow((1, 1, ship), "ship"), ObservedRow((1, 2, shore), "shore")), NOW)
    assert ruling.taken == outcome if outcome in ("ship", "shore") else outcome in ruling


def test_equal_rows_are_not_ruled_equal_while_a_refused_write_differs():
    same, refused = (
        ObservedRow((1, 1, "2026-01-01 00:00:00"), "shore"),
        ObservedRow((1, 2, "2026-02-01 00:00:00"), "ship"),
    )
    assert arbitrate(PLAN, Evidence(same, same), NOW).taken == "equal"
    assert arbitrate(PLAN, Evidence(same, same, set_aside_change=refused), NOW)[:2] == ("ship", refused.row)


def test_a_postponed_insert_does_not_bring_back_a_row_that_the_shores_own_cascade_has_deleted():
    refused, postponed = ObservedRow((1, 1, None), "shore", seq=5), PostponedChange("shore", None)
    evidence = Evidence(
        ObservedRow(None, "ship"), ObservedRow(None, "shore", seq=5), None, refused, postponed=postponed
    )
    assert arbitrate(PLAN, evidence._replace(two_inserts=True), NOW)[:2] == ("shore", None)


@pytest.mark.parametrize(
    ("uncaptured_on", "written_ms", "two_records"),
    [
        (None, None, False),
        (UncapturedOn.SHIP, None, True),
        (UncapturedOn.SHORE, 5, False),
        (UncapturedOn.UNKNOWN, 5, True),
    ],
)
def test_after_a_gap_two_rows_may_be_two_records_unless_a_change_shows_a_common_one(
    uncaptured_on, written_ms, two_records
):
    evidence = Evidence(
        ObservedRow((1, 1, None), "ship-1", written_ms), ObservedRow((1, 2, None), "shore")
    ).opened_with(uncaptured_on)
    assert Evidence.unpack(evidence.pack()).two_records == two_records


@pytest.mark.parametrize(("shore", "two_records"), [(None, False), ((1, 2, None), True)])
def test_a_key_that_the_shore_has_deleted_and_inserted_again_may_be_another_record(shore, two_records):
    evidence = Evidence(ObservedRow((1, 1, None), "ship"), ObservedRow(shore, "shore"))
    assert (evidence.two_records, evidence.with_delete("shore").two_records) == (False, two_records)


def test_evidence_is_the_same_after_packing_and_unpacking():
    versions = (
        ObservedRow((1, b"\0", "船"), "ship-1", 5, 6),
        ObservedRow(None, "shore"),
        None,
        ObservedRow((1, -0.0, None), "s"),
    )
    evidence = Evidence(*versions, 7, 8, True, True, "why", PostponedChange("ship", b"digest", True, (b"parent",)))
    edits, ancestry = (
        (ShipEdit(1, b"digest", 2, (1, 2), None, (1,), True),),
        Ancestry((1, 0), None, (1, 3), (0, 1), (1,)),
    )
    evidence = evidence._replace(edits=edits, ancestry=ancestry, rival=Rival((2,), b"identity"), cause="because")
    assert repr(Evidence.unpack(evidence.pack())) == repr(evidence)


def test_the_verdict_of_a_retired_ship_claims_neither_to_be_sent_nor_to_have_a_successor():
    conflict = ConflictRecord(1, "ship", 1, PLAN, b"", (1,), NOW, Evidence(), [State.DECIDED], diverged=True)
    conflict.move(State.EXPIRED)
    assert ("retired" in conflict.summary, "successor" in conflict.summary) == (True, False)
