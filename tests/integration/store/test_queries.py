"""Each of the shore's queries has one function, whose types are those that PostgreSQL reports for the query."""

import re
from collections.abc import Collection, Mapping
from datetime import date, datetime, timedelta
from decimal import Decimal
from importlib import import_module
from inspect import signature
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import asyncpg
import pytest
from pydantic import BaseModel

from hawser.core.base.named_sql import FetchMode, NamedQuery
from hawser.store.db import database
from tests import ROOT

FILES = sorted((ROOT / "hawser/store").glob("*/*_queries.sql"))
PYTHON_TYPES = {
    **dict.fromkeys(("text", "varchar", "name", "json"), str),
    **dict.fromkeys(("int2", "int4", "int8"), int),
    **dict.fromkeys(("float4", "float8"), float),
    "bool": bool,
    "bytea": bytes,
    "numeric": Decimal,
    "timestamptz": datetime,
    "interval": timedelta,
    "date": date,
}


def declarations(file):
    module = import_module(f"hawser.store.{file.parent.name}.{file.stem}")
    names = re.findall(r"(?m)^async def (\w+)", file.with_suffix(".py").read_text("utf-8"))
    return [getattr(module, name).__wrapped__ for name in names]


def fits(declared, sql_type):
    """Tells whether a value of the declared type is what asyncpg uses for a type of PostgreSQL. JSON fits any."""
    origin, members = get_origin(declared), get_args(declared)
    if sql_type.removesuffix("[]") in ("jsonb", "record"):
        return True
    if origin in (Union, UnionType):
        return all(fits(member, sql_type) for member in members if member is not NoneType)
    if origin is Annotated:
        return fits(members[0], sql_type)
    if origin is Literal:
        return fits(type(members[0]), sql_type)
    if sql_type.endswith("[]"):
        is_array = origin is not None and issubclass(origin, Collection) and not issubclass(origin, Mapping)
        # PostgreSQL's type does not say how many dimensions an array has.
        return is_array and (fits(members[0], sql_type.removesuffix("[]")) or fits(members[0], sql_type))
    return declared is not Any and isinstance(declared, type) and issubclass(declared, PYTHON_TYPES.get(sql_type, ()))


def parameter_types(declaration):
    hints = get_type_hints(declaration)
    _, *names = signature(declaration).parameters
    if get_origin(hints.get("rows")) and get_origin(hints["rows"]).__name__ == "Iterable":
        return get_type_hints(get_args(hints["rows"])[0])
    return {name: hints[name] for name in names}


def result_faults(query, columns):
    """Yields what is wrong with the declared result, given the names and types of the query's columns."""
    row_type, names = query.row_type, [name for name, _ in columns]
    if query.fetch_mode is FetchMode.NOTHING:
        return
    if isinstance(row_type, type) and issubclass(row_type, BaseModel):
        required = {field.alias or name for name, field in row_type.model_fields.items() if field.is_required()}
        yield from (f"has no column {name}" for name in sorted(required.difference(names)))
        return
    fields = get_type_hints(row_type) if hasattr(row_type, "_fields") else {(names or ["?"])[0]: row_type}
    if list(fields) != names:
        yield f"returns {names}, and not {list(fields)}"
    else:
        yield from (f"returns {name} as {kind}" for name, kind in columns if not fits(fields[name], kind))


async def faults(connection, declaration):
    query = NamedQuery(declaration)
    statement = await connection.prepare(query.sql)
    declared, actual = parameter_types(declaration), [kind.name for kind in statement.get_parameters()]
    if len(declared) != len(actual):
        return [f"{query.name} takes {len(actual)} parameters"]
    found = [
        f"takes {name} as {kind}" for name, kind in zip(declared, actual, strict=True) if not fits(declared[name], kind)
    ]
    found += result_faults(query, [(column.name, column.type.name) for column in statement.get_attributes()])
    return [f"{query.name} {fault}" for fault in found]


@pytest.fixture
async def later_schema(fleet):
    """A connection on which every table has one more column, as after a later release's migration."""
    connection = await asyncpg.connect(fleet.layout.postgres_dsn("hawser_owner"))
    await connection.execute("BEGIN; CREATE SCHEMA later; SET LOCAL search_path = later")
    await connection.execute("CREATE TABLE migrations (version integer PRIMARY KEY)")
    for script in database._MIGRATIONS:
        await connection.execute(script.read_text("utf-8"))
    for (table,) in await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'later'"):
        await connection.execute(f"ALTER TABLE {table} ADD added_later text")
    yield connection
    await connection.close()


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
async def test_each_query_has_one_function_with_its_parameters_and_columns(later_schema, file):
    functions = declarations(file)
    assert [function.__name__ for function in functions] == re.findall(r"(?m)^-- name: (.*)", file.read_text("utf-8"))
    assert [fault for function in functions for fault in await faults(later_schema, function)] == []


@pytest.mark.parametrize(
    ("declaration", "fault"),
    [
        ("(session, node: str) -> int", "takes 2 parameters"),
        ("(session, node: int, epoch: int) -> list[Row]", "takes node as text"),
        ("(session, node: str, epoch: list[int]) -> list[Row]", "takes epoch as int4"),
        ("(session, node: str, epoch: int) -> str", "returns ['id', 'last_seen'], and not ['id']"),
        ("(session, node: str, epoch: int) -> list[Row]", "returns last_seen as timestamptz"),
    ],
)
async def test_a_function_that_disagrees_with_its_query_is_found(later_schema, tmp_path, declaration, fault):
    (tmp_path / "wrong.sql").write_text("-- name: find\nSELECT id, last_seen FROM nodes WHERE id = $1 AND epoch = $2")
    module = {"__file__": str(tmp_path / "wrong.py"), "Row": NamedTuple("Row", id=str, last_seen=str)}
    exec(f"async def find{declaration}: ...", module)
    assert f"find {fault}" in await faults(later_schema, module["find"])
