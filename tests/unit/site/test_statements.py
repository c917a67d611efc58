"""Tests the SQL that writes a target's rows, and the table changes that block a rule."""

from dataclasses import replace

import pytest

from hawser.core.base.errors import HawserError, RowFaultError
from hawser.core.rules.binding import ColumnBinding
from hawser.site.mysql.sql import RowReader, column_literals, literal_writer
from hawser.site.mysql.statements import TargetTable
from tests.unit.samples import JOB, column, plan, table


def altered(name, definition, **more):
    """Returns the sample table with one column defined anew."""
    columns = [column(definition, name, **more) if old.name == name else old for old in JOB.columns]
    return replace(JOB, columns=tuple(columns))


@pytest.mark.parametrize(
    ("definition", "value", "sql"),
    [
        ("varchar(9)", "a'b\\c\0", r"'a\'b\\c\0'"),
        ("varchar(9)", b"\xed\xa0\x80", "_utf8mb4 x'eda080'"),
        ("varbinary(9)", b"", "x''"),
        ("decimal(30,1)", "9007199254740993.1", "9007199254740993.1"),
        # With no exponent MySQL reads a DECIMAL, which has no minus zero.
        ("double", -0.0, "-0.0e0"),
        ("set(z,a)", "a,z", "'z,a'"),
        ("json", "[1,1e+30]", "JSON_REPLACE('[1,1e+30]','$[1]',1e+30)"),
    ],
)
def test_a_value_is_written_so_that_mysql_reads_it_exactly_alone_or_among_others(definition, value, sql):
    binding = ColumnBinding(column(definition))
    assert literal_writer(binding.column)(value) == sql
    assert list(column_literals(binding, [value, value])) == [sql, sql]
    assert list(column_literals(binding, [value, None])) == [sql, "NULL"]


@pytest.mark.parametrize(
    ("definition", "cell", "value"),
    [
        ("decimal(6,2)", b"0012.50", "12.5"),
        ("datetime(3)", b"2026-03-31 08:00:00.000", "2026-03-31 08:00:00"),
        ("time(2)", b"-838:59:58.50", "-838:59:58.500000"),
        ("varchar(9)", b"\xed\xa0\x80", b"\xed\xa0\x80"),
        ("enum(open,done)", b"2", "done"),
    ],
)
def test_a_selected_cell_is_read_into_the_form_that_both_ends_agree_on(definition, cell, value):
    reader = RowReader([column(definition)])
    assert (reader.read_all([(cell,)]), reader.read_all([(cell,), (None,)])) == ([(value,)], [(value,), (None,)])


def test_an_update_names_a_listed_automatic_column_so_that_mysql_does_not_set_it():
    live = altered("due", "datetime", auto_update=True)
    target = TargetTable(plan(live, columns=["id", "hours", "due"]), live, "shore")
    assert target.update((1,), [1], (1, 5, "2026-03-31 08:00:00")) == (
        "UPDATE `fleet`.`job` SET `hours`=5,`due`='2026-03-31 08:00:00' WHERE `id`=1"
    )


def test_a_generated_column_is_left_to_the_target():
    target = TargetTable(plan(direction="down"), altered("hours", "int", generated=True), "ship")
    assert list(target.insert([(1, "a", 2)])) == ["INSERT INTO `fleet`.`job` (`id`,`title`) VALUES (1,'a')"]


def test_a_ships_table_has_no_column_for_a_fixed_value_and_its_rows_get_it_back():
    shore = table(key=("vessel", "id"), vessel="varchar(9)", id="int", hours="int")
    with_fixed_value = plan(shore, direction="down", columns=["id", "hours", {"shore": "vessel", "value": "$node.id"}])
    target = TargetTable(with_fixed_value, JOB, "ship")
    assert target.delete([("ship-1", 4), ("ship-1", 5)]) == "DELETE FROM `fleet`.`job` WHERE `id` IN (4,5)"
    assert target.to_plan_rows([(4, 8)]) == [("ship-1", 4, 8)]


def test_null_for_a_column_that_does_not_allow_it_is_rejected():
    target = TargetTable(plan(), altered("hours", "int", nullable=False), "shore")
    target.check_values((1, None, 0))
    with pytest.raises(RowFaultError, match=r'NULL is not allowed \("hours"\)'):
        target.check_values((1, "a", None))


@pytest.mark.parametrize(("end", "direction"), [("shore", "up"), ("ship", "down")])
@pytest.mark.parametrize(
    ("live", "cause"),
    [
        pytest.param(table(id="int", title="varchar(20)"), '"hours"', id="dropped"),
        pytest.param(altered("title", "varchar(19)"), "could be truncated", id="narrowed"),
        pytest.param(replace(JOB, engine="MyISAM"), "InnoDB", id="engine"),
        pytest.param(replace(JOB, key=("hours",)), "key", id="key"),
    ],
)
def test_a_target_that_could_harm_rows_blocks_its_rule_and_a_wider_one_does_not(live, cause, end, direction):
    TargetTable(plan(direction=direction), altered("title", "varchar(21)"), end)
    with pytest.raises(HawserError, match=cause):
        TargetTable(plan(direction=direction), live, end)
