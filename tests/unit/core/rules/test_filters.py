"""A filter selects what the same WHERE clause would. SQLite, which treats NULL as MySQL does, is the reference."""

import sqlite3
from contextlib import closing
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hawser.core.base.errors import RuleSyntaxError
from hawser.core.rules.filters import bind_filter, conditions, parse_filter
from hawser.core.rules.overlap import could_overlap
from hawser.core.rules.plan import bind_test
from tests.unit.samples import column

SIGNS = {"eq": "=", "ne": "<>", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROWS = list(product([None, 0, 1, 2, 3], repeat=2))
INT = column("int")
names, numbers = st.sampled_from("ab"), st.integers(0, 3)


def joined(operator, parts):
    sql = (" OR " if operator == "any" else " AND ").join(f"({where})" for _, where in parts)
    return {operator: [source for source, _ in parts]}, f"NOT ({sql})" if operator == "not" else sql


# Generates pairs: a filter as a rule has it, and the same filter as a WHERE clause.
filters = st.recursive(
    st.builds(lambda c, op, n: ({c: {op: n}}, f"{c} {SIGNS[op]} {n}"), names, st.sampled_from(list(SIGNS)), numbers)
    | st.builds(lambda c, m, n: ({c: [m, n]}, f"{c} IN ({m}, {n})"), names, numbers, numbers)
    | st.builds(lambda c, yes: ({c: {"is_null": yes}}, f"{c} IS {'' if yes else 'NOT'} NULL"), names, st.booleans()),
    lambda inner: st.builds(joined, st.sampled_from(["all", "any", "not"]), st.lists(inner, min_size=1, max_size=2)),
    max_leaves=5,
)


def selected_by_sql(where):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE t (a INT, b INT)")
        database.executemany("INSERT INTO t VALUES (?, ?)", ROWS)
        return set(database.execute(f"SELECT a, b FROM t WHERE {where}"))


def selected(source, readable="ab"):
    """Returns the rows that a filter selects when only the `readable` columns can be checked."""

    def bind(condition):
        return bind_test(condition, INT, "ab".index(condition.column), {}) if condition.column in readable else None

    bound = bind_filter(parse_filter(source), bind)
    return {row for row in ROWS if bound.selects(row, {})}


def bound_to(definition, condition):
    return bind_filter(parse_filter({"c": condition}), lambda each: bind_test(each, column(definition), 0, {}))


@settings(derandomize=True, deadline=None)
@given(filters)
def test_a_filter_selects_the_rows_of_its_where_clause(pair):
    assert selected(pair[0]) == selected_by_sql(pair[1])


@settings(derandomize=True, deadline=None)
@given(filters)
def test_a_target_that_cannot_check_a_column_still_takes_every_row_that_the_source_selects(pair):
    assert selected(pair[0], readable="a") >= selected_by_sql(pair[1])


def test_two_conditions_that_share_a_row_are_never_taken_to_exclude_each_other():
    plain = [{"a": {operator: text}} for operator in SIGNS for text in ("1", "01", "2")]
    plain += [{"a": [1, 2]}, {"a": {"is_null": True}}, {"any": {"a": 1, "b": 1}}, {"a": 1, "b": 1}]
    selections = [(parse_filter(each), selected(each)) for each in (*plain, *({"not": each} for each in plain))]
    for (one, its_rows), (other, other_rows) in product(selections, repeat=2):
        assert could_overlap(one, other, lambda _: INT) or not its_rows & other_rows, (one, other)


@pytest.mark.parametrize("other", ["nan", ["Nan", "Li"]])
def test_a_name_that_python_reads_as_a_number_overlaps_its_other_spellings(other):
    assert could_overlap(parse_filter({"a": "Nan"}), parse_filter({"a": other}), lambda _: column("varchar"))


@pytest.mark.parametrize(
    ("definition", "condition", "inside", "outside"),
    [
        ("int", "007", 7, 70),
        ("decimal(6,2)", {"gt": "9.5"}, "10", "9.5"),
        ("decimal(30,0)", {"gt": "9007199254740992"}, "9007199254740993", "9007199254740992"),
        ("time", {"gt": "99:00"}, "100:00:00", "98:59:59"),
        ("time", {"lt": "-01:00"}, "-02:00:00", "-00:30:00"),
        ("datetime(6)", {"gt": "2026-03-31"}, "2026-03-31 00:00:00.000001", "2026-03-31 00:00:00"),
        ("date", {"ge": "2026-01-01", "lt": "2026-02-01"}, "2026-01-31", "2026-02-01"),
        ("varbinary(4)", ["0xA1B2", "ab"], b"\xa1\xb2", b"AB"),
    ],
)
def test_a_value_compares_as_its_columns_type_does(definition, condition, inside, outside):
    bound = bound_to(definition, condition)
    assert [bound.selects((value,), {}) for value in (inside, outside, None)] == [True, False, False]


def test_text_is_compared_by_its_collation_and_not_by_its_spelling():
    bound = bound_to("varchar(9)", "ete")
    passing = {bound.tests[0]: {"ÉTÉ"}}
    assert [bound.selects((text,), passing) for text in ("ÉTÉ", "hiver", None)] == [True, False, False]


def test_a_column_named_like_a_keyword_goes_in_backticks():
    assert [each.column for each in conditions(parse_filter({"`not`": 1, "`any`": 2}))] == ["not", "any"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a": None}, "is_null: true"),
        ({"a": {"like": "x%"}}, 'unknown operator "like"'),
        ({"a": {"isnull": True}}, 'Did you mean "is_null"'),
        ({"a": {"is_null": "maybe"}}, "true or false"),
        ({"a": []}, "1 to 10,000 values"),
        ({"a": {"lt": [1, 2]}}, "one value"),
        ({"any": []}, 'nothing under "any"'),
    ],
)
def test_a_filter_with_no_meaning_is_refused_with_advice(source, message):
    with pytest.raises(RuleSyntaxError, match=message):
        parse_filter(source)


def test_a_filter_may_have_16_levels_and_10000_values_and_no_more():
    source = {"a": list(range(10_000))}
    for _ in range(16):
        source = {"not": source}
    assert len(next(conditions(parse_filter(source))).literals) == 10_000
    for excess, message in (({"not": source}, "deeper than 16"), ({"a": list(range(10_001))}, "1 to 10,000")):
        with pytest.raises(RuleSyntaxError, match=message):
            parse_filter(excess)
