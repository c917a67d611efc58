"""A rule's `key` selects a unique index on each end, and is refused wherever two rows could become one."""

from dataclasses import replace

import pytest

from hawser.core.rows.schema import Column, ForeignKey, Table, TableName
from hawser.core.rules.capabilities import missing_features
from hawser.core.rules.checks import check_on_ship, check_on_shore, unfit_on_ship
from hawser.core.rules.plan import Assignment, Plan, mapped_part
from hawser.core.rules.row_keys import keyed, lost_key, own_key_problems
from hawser.site.capture.table_changes import after_ddl
from hawser.site.mysql.ddl import read_ddl
from tests.unit.samples import BOTH, rule

NAME, CHILD = TableName("fleet", "job"), TableName("fleet", "remark")
ID = Column("id", "int", nullable=False, auto_increment=True)


def table(*names, key=(), unique=(), nullable=()):
    columns = tuple(ID if name == "id" else Column(name, "int", nullable=name in nullable) for name in names)
    return Table(NAME, columns, key, unique_keys=unique, unique_names=tuple("_".join(index) for index in unique))


PAIRS = table("a", "b", "n", unique=(("b", "a"),))
OFFICE = table("id", "vessel", "number", "n", key=("id",), unique=(("vessel", "number"),))
ON_BOARD = table("id", "vessel", "n", key=("id",))
NUMBER, FIXED = {"ship": "id", "shore": "number"}, {"shore": "vessel", "value": "$node.vessel"}
PAIR_RULE = {"columns": ["a", "b", "n"], "key": ["a", "b"]}
REPORTS = {"columns": [NUMBER, "vessel", "n"], "key": ["vessel", "number"], "filter": {"vessel": "$node.vessel"}}


def assignment(settings, shore):
    made = rule(**settings)
    return Assignment(id=1, version=1, rule=made, target=mapped_part(made, shore), bindings={"vessel": "1"})


def refusal(settings, shore, ship):
    problems = check_on_shore(rule(**settings), shore) or check_on_ship(assignment(settings, shore), ship, "ship-1")
    return " ".join(problem.message for problem in problems)


@pytest.mark.parametrize("way", [{"direction": "up"}, {"direction": "down"}, BOTH])
@pytest.mark.parametrize(
    ("settings", "shore", "ship"),
    [
        (PAIR_RULE, PAIRS, PAIRS),
        (PAIR_RULE | {"key": ["B", "A"]}, PAIRS, table("a", "b", "n", key=("a", "b"))),
        (
            PAIR_RULE,
            table("a", "b", "n", key=("a", "b")),
            table("id", "a", "b", "n", key=("id",), unique=(("a", "b"),)),
        ),
        (REPORTS, OFFICE, ON_BOARD),
        (REPORTS | {"key": ["vessel", "id"]}, OFFICE, ON_BOARD),
        (REPORTS | {"columns": [NUMBER, FIXED, "n"], "filter": None}, OFFICE, ON_BOARD),
    ],
)
def test_a_unique_index_identifies_the_rows_in_every_direction(way, settings, shore, ship):
    assert refusal(settings | way, shore, ship) == ""


@pytest.mark.parametrize(
    ("settings", "shore", "ship", "words"),
    [
        (PAIR_RULE | {"key": None}, PAIRS, PAIRS, "add key: [b, a]"),
        (REPORTS | {"key": None}, OFFICE, ON_BOARD, "add key: [vessel, number]"),
        (PAIR_RULE | {"key": ["a", "z"]}, PAIRS, PAIRS, '"z" in its key, but does not list it'),
        (PAIR_RULE | {"key": ["a", "A"]}, PAIRS, PAIRS, "twice"),
        (PAIR_RULE | {"key": "a"}, PAIRS, PAIRS, "ALTER TABLE `fleet`.`job` ADD UNIQUE (`a`)"),
        (PAIR_RULE | {"key": ["a", "b", "n"]}, PAIRS, PAIRS, "on the shore has no unique index"),
        (PAIR_RULE, table("a", "b", "n", unique=(("a", "b"),), nullable="b"), PAIRS, "may be NULL on the shore"),
        (PAIR_RULE, PAIRS, table("a", "b", "n", unique=(("a", "b"),), nullable="b"), "may be NULL on ship-1"),
        (PAIR_RULE, PAIRS, table("a", "b", "n", key=("a", "n")), "on ship-1 has no unique index"),
        (PAIR_RULE | {"direction": "down"}, PAIRS, table("a", "b", "n", key=("a",)), "two rows could become one"),
        ({"columns": ["id", "n"]}, ON_BOARD, ON_BOARD, "let the shore keep an id of its own"),
        (REPORTS | {"filter": None}, OFFICE, ON_BOARD, "two sites would make the same key"),
        (REPORTS | {"columns": [NUMBER, "id", "vessel"]}, OFFICE, ON_BOARD, "take the column out of the rule"),
        ({"columns": [FIXED, "n"], "key": "vessel"}, OFFICE, ON_BOARD, "only fixed values"),
    ],
)
def test_a_key_that_could_join_two_rows_is_refused(settings, shore, ship, words):
    assert words in refusal(settings, shore, ship)


def test_people_type_a_key_in_the_rules_order_and_pages_follow_the_index():
    plan = Plan(assignment(PAIR_RULE, PAIRS))
    assert [column.name for column in plan.columns[: plan.key_width]] == ["a", "b"]
    assert keyed(plan.rule, PAIRS, "shore").key == ("b", "a")
    assert missing_features(plan.rule, 4) == ["key"]


@pytest.mark.parametrize(
    ("sql", "is_lost"),
    [
        ("DROP INDEX B_A ON job", True),
        ("ALTER TABLE fleet.job ADD INDEX (a), DROP KEY `b_a`", True),
        ("ALTER TABLE job DROP CONSTRAINT b_a", True),
        ("ALTER TABLE job DROP b", True),
        ("DROP INDEX other ON job", False),
        ("ALTER TABLE job DROP FOREIGN KEY b_a", False),
    ],
)
def test_a_source_knows_at_the_statement_itself_that_its_index_is_gone(sql, is_lost):
    ddl = read_ddl(sql, "fleet")
    altered = after_ddl(PAIRS, ddl)
    assert ddl.altered == NAME
    assert bool(lost_key(rule(**PAIR_RULE), altered)) is is_lost
    assert bool(unfit_on_ship(assignment(PAIR_RULE, PAIRS), altered)) is is_lost


@pytest.mark.parametrize(
    ("referenced", "child", "is_refused"),
    [
        ("id", {}, True),
        ("number", {}, False),
        ("id", {"columns": ["k"]}, False),
        ("id", {"nodes": ["ship-2"]}, False),
    ],
)
def test_no_synced_foreign_key_may_point_to_a_sites_own_id(referenced, child, is_refused):
    key = ForeignKey(CHILD, ("job",), NAME, (referenced,))
    reports = rule(**REPORTS, nodes=["ship-1"])
    remarks = rule(**{"name": "remarks", "table": str(CHILD), "columns": ["k", "job"]} | child)
    from_parent = own_key_problems(reports, replace(OFFICE, referrers=(key,)), [remarks], "shore", "the shore")
    from_child = own_key_problems(remarks, Table(CHILD, (), (), foreign_keys=(key,)), [reports], "shore", "the shore")
    assert (len(list(from_parent)), len(list(from_child))) == (is_refused, is_refused)
