"""The functions in queries.py agree with queries.sql and with the migrated schema, and fetch as they declare."""

import re
import runpy
import sqlite3
from contextlib import closing
from inspect import signature
from pathlib import Path
from typing import get_args, get_type_hints

import pytest

from hawser.core.base.named_sql import FetchMode, NamedQuery
from ship_agent.storage import queries
from ship_agent.storage.state import ShipState

QUERIES = {
    name: NamedQuery(value.__wrapped__) for name, value in vars(queries).items() if hasattr(value, "__wrapped__")
}
# Some text columns must hold a JSON object of counts.
SAMPLES = {"int": 1, "bool": True, "bytes": b"1", "str": '{"r": 1}', "str | None": None, "bytes | None": None}


@pytest.fixture
def state(tmp_path):
    with closing(ShipState(tmp_path, create=True)) as state:
        yield state


def sample_arguments(query):
    """Returns arguments with which a query finds the rows that the inserts make from theirs."""
    _, *parameters = signature(getattr(queries, query.name)).parameters.values()
    return [0 if parameter.name.startswith("after_") else SAMPLES[parameter.annotation] for parameter in parameters]


def run_on_sample_rows(state, query):
    """Fills the tables by running each other insert once, and then runs the query and returns its cursor."""
    for other in QUERIES.values():
        if other.name != query.name and re.search(r"(?m)^INSERT", other.sql):
            state._db.execute(other.sql, sample_arguments(other))
    return state._db.execute(query.sql, sample_arguments(query))


def check_query(state, query):
    """Asserts that the query runs with its function's parameters, and returns the declared columns and types."""
    cursor = run_on_sample_rows(state, query)
    columns = [column[0] for column in cursor.description or ()]
    if query.fetch_mode is FetchMode.NOTHING:
        assert columns == [], "the query returns rows that the function drops"
        return
    if hasattr(query.row_type, "_fields"):
        assert columns == list(query.row_type._fields), "the columns are not the row's fields"
        declared_types = get_type_hints(query.row_type).values()
    else:
        assert len(columns) == 1, "a plain type needs one column"
        declared_types = [query.row_type]
    row = cursor.fetchone()
    assert row, "the sample rows do not match the query"
    for value, declared in zip(row, declared_types, strict=True):
        allowed = (int,) if declared is bool else get_args(declared) or (declared,)
        assert type(value) in allowed, "a value is not of its declared type"


def test_each_query_has_exactly_one_function_and_both_files_have_the_same_order():
    module = Path(queries.__file__)
    in_sql = re.findall(r"(?m)^-- name: (.*)", module.with_suffix(".sql").read_text("utf-8"))
    in_python = re.findall(r"(?m)^def (\w+)", module.read_text("utf-8"))
    assert in_sql == in_python == list(QUERIES)


@pytest.mark.parametrize("name", QUERIES)
def test_a_query_takes_the_parameters_and_returns_the_columns_that_its_function_declares(state, name):
    check_query(state, QUERIES[name])


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("get_record", "facts", "records", "no such table"),
        ("get_record", "name = ?", "name = ? AND body = ?", "Incorrect number of bindings"),
        ("get_record", "name = ?", "name = ''", "Incorrect number of bindings"),
        ("get_record", "SELECT body", "SELECT name, body", "needs one column"),
        ("get_record", "SELECT body", "SELECT length(body)", "not of its declared type"),
        ("latest_rejections", "rule, reason", "reason, rule", "not the row's fields"),
        ("latest_rejections", "reason", "NULL AS reason", "not of its declared type"),
        ("delete_chunk_request", ";", " RETURNING body;", "rows that the function drops"),
    ],
)
def test_the_check_fails_for_a_query_that_differs_from_its_function(state, name, old, new, complaint):
    query = NamedQuery(getattr(queries, name).__wrapped__)
    query.sql = query.sql.replace(old, new, 1)
    with pytest.raises((AssertionError, sqlite3.Error), match=complaint):
        check_query(state, query)


def declare(folder, declaration, sql):
    """Returns the function `numbers` from a new pair of query files."""
    (folder / "queries.sql").write_text(sql)
    imports = "from collections.abc import Iterator\nfrom ship_agent.storage.sqlite_query import query"
    (folder / "queries.py").write_text(f"{imports}\n@query\ndef numbers{declaration}: ...")
    return runpy.run_path(str(folder / "queries.py"))["numbers"]


def test_a_function_without_a_query_fails_at_import(tmp_path):
    with pytest.raises(LookupError, match=r"queries\.sql has no query for the function numbers"):
        declare(tmp_path, "(state) -> int", "-- name: number\nSELECT 1;")


@pytest.mark.parametrize(
    ("returns", "values", "expected"),
    [
        ("None", "[7]", None),
        ("list[int]", "[7, 8]", [7, 8]),
        ("list[int]", "[]", []),
        ("list[int | None]", "[null]", [None]),
        ("int | None", "[0]", 0),
        ("int | None", "[]", None),
        ("'int | None'", "[]", None),
        ("int", "[7]", 7),
        ("bool", "[1]", True),
        ("bool", "[0]", False),
    ],
)
def test_the_return_annotation_says_how_to_fetch(state, tmp_path, returns, values, expected):
    numbers = declare(tmp_path, f"(state, values) -> {returns}", "-- name: numbers\nSELECT value FROM json_each(?);")
    result = numbers(state, values)
    assert (result, type(result)) == (expected, type(expected))


def test_a_query_for_exactly_one_row_raises_if_there_is_none(state):
    with pytest.raises(LookupError, match="get_assignment found no row"):
        queries.get_assignment(state, 1)


def test_a_lazy_query_reads_only_the_rows_that_are_asked_for(state, tmp_path):
    read = []
    state._db.create_function("noted", 1, lambda value: read.append(value) or value)
    sql = "-- name: numbers\nSELECT noted(value) FROM json_each(?);"
    numbers = declare(tmp_path, "(state, values) -> Iterator[int]", sql)
    with closing(numbers(state, str(list(range(100))))) as rows:
        assert (next(rows), next(rows)) == (0, 1)
    assert len(read) <= 3


def test_keyword_arguments_and_defaults_are_bound_in_the_declared_order(state, tmp_path):
    numbers = declare(tmp_path, "(state, a, b, *, c=3) -> int", "-- name: numbers\nSELECT 100 * ? + 10 * ? + ?;")
    assert [numbers(state, 1, 2), numbers(state, b=2, a=1), numbers(state, 1, c=4, b=2)] == [123, 123, 124]
    with pytest.raises(TypeError, match="missing a required argument: 'b'"):
        numbers(state, 1)
