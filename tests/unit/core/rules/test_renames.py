"""A running rule follows its columns through renames and changes of type."""

import pytest

from hawser.core.rows.fit import is_only_wider, silent_change_test
from hawser.core.rows.schema import TableName
from hawser.core.rules.renames import ColumnChanges, ColumnRenames, replaced_columns
from tests.unit.samples import JOB, column, plan, table


def test_a_former_name_leads_to_its_column_through_every_later_rename():
    renames, copy = ColumnRenames(), TableName("fleet", "_job_new")
    renames.note(JOB.name, {"a": "b"})
    renames.note(copy, {"b": "C"})
    renames.note_move(copy, JOB.name)
    now = renames.applied_to(table(id="int", C="int"))
    assert [now[name].name for name in "aBc"] == ["C"] * 3
    renames.note(JOB.name, {"c": "a"})
    assert renames.applied_to(table(id="int", a="int"))["a"].former_names == ("b", "c")


def test_a_current_name_takes_precedence_over_a_former_name():
    renames = ColumnRenames()
    renames.note(JOB.name, {"a": "b"})
    assert renames.applied_to(table(id="int", b="int", a="int"))["a"].name == "a"


@pytest.mark.parametrize(
    ("before", "changes", "replaced"),
    [
        (JOB, ColumnChanges(), []),
        (JOB, ColumnChanges(dropped={"title"}), ["title"]),
        (JOB, ColumnChanges({"title": "old_title"}), ["title"]),
        (table(id="int", hours="int"), ColumnChanges(), ["title"]),
    ],
)
def test_a_listed_column_is_replaced_if_a_new_one_has_its_name(before, changes, replaced):
    assert replaced_columns(plan(), "ship", before, JOB, changes) == replaced


@pytest.mark.parametrize(
    ("source", "target", "runs_on"),
    [
        *((source, "varchar(3)", True) for source in ("varchar(9)", "text", "enum(a,long)")),
        ("decimal(9,3)", "decimal(4,1)", True),
        ("enum(new,a)", "enum(a)", True),
        ("enum(new,?)", "enum(?)", False),
        ("double", "float", False),
        ("binary(8)", "binary(4)", False),
        ("datetime", "timestamp", False),
        ("blob", "varchar(3)", False),
    ],
)
def test_a_source_may_outgrow_its_target_only_where_each_value_is_stored_exactly_or_refused(source, target, runs_on):
    assert is_only_wider(column(source), column(target)) == runs_on


@pytest.mark.parametrize(
    ("definition", "kept", "changed"),
    [
        ("decimal(4,1)", "1.5", "1.25"),
        ("time(1)", "01:00:00.500000", "01:00:00.050000"),
        ("varchar(2)", "a ", "ab "),
        ("char(2)", "a", "a "),
        ("enum(a,2)", "2", "1"),
    ],
)
def test_a_value_that_mysql_would_silently_round_or_trim_is_detected(definition, kept, changed):
    assert list(map(silent_change_test(column(definition)), (kept, changed))) == [False, True]
