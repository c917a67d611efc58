"""Asks MySQL to convert and compare text, because its character sets and collations differ from Python's."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from hashlib import blake2b

import msgpack

from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Row, Value
from hawser.core.rules.filters import ColumnTest, PassingValues
from hawser.core.rules.plan import Plan
from hawser.site.mysql.connection import MySQL, MySQLError, bundles
from hawser.site.mysql.sql import literal, read_unicode_or_raw, unicode_or_raw

_OPERATORS = {"eq": "=", "ne": "<>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "in": "IN"}


async def transcode(mysql: MySQL, charset: str, texts: Collection[bytes]) -> dict[bytes, Value]:
    """Converts texts that are given as bytes in `charset`, and returns the value of each."""
    raws = list(texts)
    values: dict[bytes, Value] = {}
    for table in _derived_tables(f"_{charset} {literal(raw)}" for raw in raws):
        for index, cell in await mysql.rows(f"SELECT i, {unicode_or_raw('v', charset)} FROM {table}"):
            values[raws[int(index or 0)]] = read_unicode_or_raw(cell or b"")
    return values


async def passing_values(mysql: MySQL, tests: Iterable[ColumnTest], rows: Sequence[Row]) -> PassingValues:
    """Returns, for each filter test that needs a collation, the values in `rows` that pass it.

    No value passes a test whose literal the column's character set cannot hold.
    """
    by_position: defaultdict[int, list[ColumnTest]] = defaultdict(list)
    for test in tests:
        if test.collated:
            by_position[test.position].append(test)
    passing: dict[ColumnTest, set[Value]] = {}
    for position, column_tests in by_position.items():
        values: list[Value] = [
            value for value in {row[position] for row in rows} if isinstance(value, str | bytes | int)
        ]
        if (together := await _run_tests(mysql, column_tests, values)) is not None:
            passing |= together
            continue
        # MySQL has refused a literal. Running each test alone shows which.
        for test in column_tests:
            passing |= await _run_tests(mysql, [test], values) or {test: set()}
    return passing


async def can_compare(mysql: MySQL, tests: Iterable[ColumnTest]) -> bool:
    """Returns whether MySQL accepts the literals of all those tests that need a collation."""
    return None not in [await _run_tests(mysql, [test], [""]) for test in tests if test.collated]


async def _run_tests(
    mysql: MySQL, tests: Sequence[ColumnTest], values: Sequence[Value]
) -> dict[ColumnTest, set[Value]] | None:
    """Returns the values that pass each of one column's tests, or None if MySQL refuses a literal."""
    answers = ",".join(f"v {_OPERATORS[test.operator]} ({', '.join(map(literal, test.literals))})" for test in tests)
    passing: dict[ColumnTest, set[Value]] = {test: set() for test in tests}
    try:
        for table in _derived_tables(_collated(tests[0].column, value) for value in values):
            for index, digits in await mysql.rows(f"SELECT i, CONCAT({answers}) FROM {table}"):
                for match in re.finditer(b"1", digits or b""):
                    passing[tests[match.start()]].add(values[int(index or 0)])
    except MySQLError as error:
        if error.row_fault:
            return None
        raise
    return passing


async def identify(mysql: MySQL, plan: Plan, keys: Iterable[Row]) -> dict[Row, bytes]:
    """Returns each key's identity: a digest of the rule's name and the key.

    Keys that are equal by the shore's collations, such as "abc" and "ABC", are spellings of one key and have the same
    identity.
    """
    forms = await comparable(mysql, plan.columns[: plan.key_width], keys)
    return {key: blake2b(msgpack.packb((plan.rule.name, form)), digest_size=16).digest() for key, form in forms.items()}


async def comparable(mysql: MySQL, columns: Sequence[Column], keys: Iterable[Row]) -> dict[Row, Row]:
    """Returns each row of those columns in a form that is equal for rows which the columns' collations make equal."""
    normalized = {key: list(key) for key in keys}
    for position, column in enumerate(columns):
        if column.kind is not Kind.TEXT:
            continue
        texts = list({part for key in normalized if isinstance(part := key[position], str)})
        # All but the newest collations ignore trailing spaces.
        expressions = (_collated(column, text if "_0900_" in column.collation else text.rstrip(" ")) for text in texts)
        weights: dict[Value, Value] = {}
        for table in _derived_tables(expressions):
            rows = await mysql.rows(f"SELECT i, MD5(WEIGHT_STRING(v)) FROM {table}")
            weights |= {texts[int(index or 0)]: weight for index, weight in rows if weight}
        for key, parts in normalized.items():
            parts[position] = weights.get(key[position], key[position])
    return {key: tuple(parts) for key, parts in normalized.items()}


async def other_spellings(
    mysql: MySQL, plan: Plan, keys: Collection[Row], candidates: Collection[Row]
) -> dict[Row, Row]:
    """Maps each key that is in `candidates` only in another spelling, such as in capitals, to that spelling."""
    unmatched = [key for key in keys if key not in candidates and len(key) == plan.key_width]
    if not unmatched or not candidates:
        return {}
    identities = await identify(mysql, plan, (*unmatched, *candidates))
    by_identity = {identities[key]: key for key in candidates}
    return {key: by_identity[identities[key]] for key in unmatched if identities[key] in by_identity}


def _collated(column: Column, value: Value) -> str:
    """Returns SQL for a value in the column's character set and collation."""
    if column.kind is not Kind.TEXT and isinstance(value, int):
        value = "?" if value else ""
    # With no collation known, the character set's default applies.
    collate = column.collation and f" COLLATE `{column.collation}`"
    return f"CONVERT({literal(value)} USING {column.charset}){collate}"


def _derived_tables(expressions: Iterable[str]) -> Iterable[str]:
    """Yields SQL for derived tables that have a row for each expression: its index `i` and its value `v`."""
    for rows in bundles(f"ROW({index},{expression})" for index, expression in enumerate(expressions)):
        yield f"(VALUES {','.join(rows)}) AS t (i, v)"
