"""Questions about text that only MySQL can answer: its character tables and collations differ from Python's."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from hashlib import blake2b

import msgpack

from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Row, Value
from hawser.core.rules.filters import Passing, Test
from hawser.core.rules.plan import Plan
from hawser.site.mysql.connection import MySQL, MySQLError, bundles
from hawser.site.mysql.sql import literal, read_unicode_or_raw, unicode_or_raw

_OPERATORS = {"eq": "=", "ne": "<>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "in": "IN"}


async def transcode(mysql: MySQL, charset: str, texts: Collection[bytes]) -> dict[bytes, Value]:
    """The value of each text, given as bytes in that character set."""
    raws = list(texts)
    values: dict[bytes, Value] = {}
    for table in _tables(f"_{charset} {literal(raw)}" for raw in raws):
        for at, cell in await mysql.rows(f"SELECT i, {unicode_or_raw('v', charset)} FROM {table}"):
            values[raws[int(at or 0)]] = read_unicode_or_raw(cell or b"")
    return values


async def passing_values(mysql: MySQL, tests: Iterable[Test], rows: Sequence[Row]) -> Passing:
    """Nothing passes a test whose literal the column's character set cannot hold."""
    by_position: defaultdict[int, list[Test]] = defaultdict(list)
    for test in tests:
        if test.collated:
            by_position[test.position].append(test)
    passing: dict[Test, set[Value]] = {}
    for position, alike in by_position.items():
        values: list[Value] = [
            value for value in {row[position] for row in rows} if isinstance(value, str | bytes | int)
        ]
        if (together := await _passing(mysql, alike, values)) is not None:
            passing |= together
            continue
        for test in alike:
            passing |= await _passing(mysql, [test], values) or {test: set()}
    return passing


async def can_compare(mysql: MySQL, tests: Iterable[Test]) -> bool:
    return None not in [await _passing(mysql, [test], [""]) for test in tests if test.collated]


async def _passing(mysql: MySQL, tests: Sequence[Test], values: Sequence[Value]) -> dict[Test, set[Value]] | None:
    answers = ",".join(f"v {_OPERATORS[test.operator]} ({', '.join(map(literal, test.literals))})" for test in tests)
    found: dict[Test, set[Value]] = {test: set() for test in tests}
    try:
        for table in _tables(_collated(tests[0].column, value) for value in values):
            for at, digits in await mysql.rows(f"SELECT i, CONCAT({answers}) FROM {table}"):
                for one in re.finditer(b"1", digits or b""):
                    found[tests[one.start()]].add(values[int(at or 0)])
    except MySQLError as error:
        if error.row_fault:
            return None
        raise
    return found


async def identify(mysql: MySQL, plan: Plan, keys: Iterable[Row]) -> dict[Row, bytes]:
    """For each key a digest that all its spellings share, by the shore's collations."""
    forms = {key: list(key) for key in keys}
    for at, column in enumerate(plan.columns[: plan.key_width]):
        if column.kind is not Kind.TEXT:
            continue
        texts = list({part for key in forms if isinstance(part := key[at], str)})
        # All but the newest collations ignore spaces at the end.
        spelled = (_collated(column, text if "_0900_" in column.collation else text.rstrip(" ")) for text in texts)
        weights: dict[Value, Value] = {}
        for table in _tables(spelled):
            rows = await mysql.rows(f"SELECT i, MD5(WEIGHT_STRING(v)) FROM {table}")
            weights |= {texts[int(number or 0)]: weight for number, weight in rows if weight}
        for key, form in forms.items():
            form[at] = weights.get(key[at], key[at])
    return {key: blake2b(msgpack.packb((plan.rule.name, form)), digest_size=16).digest() for key, form in forms.items()}


async def respelled(mysql: MySQL, plan: Plan, keys: Collection[Row], known: Collection[Row]) -> dict[Row, Row]:
    """For those of `keys` that are among the `known` in another spelling, that spelling."""
    strange = [key for key in keys if key not in known and len(key) == plan.key_width]
    if not strange or not known:
        return {}
    identities = await identify(mysql, plan, (*strange, *known))
    by_identity = {identities[key]: key for key in known}
    return {key: by_identity[identities[key]] for key in strange if identities[key] in by_identity}


def _collated(column: Column, value: Value) -> str:
    if column.kind is not Kind.TEXT and isinstance(value, int):
        value = "?" if value else ""
    # With no collation known, the character set's default applies.
    collate = column.collation and f" COLLATE `{column.collation}`"
    return f"CONVERT({literal(value)} USING {column.charset}){collate}"


def _tables(expressions: Iterable[str]) -> Iterable[str]:
    """Derived tables of a number `i` and a value `v`."""
    for rows in bundles(f"ROW({at},{expression})" for at, expression in enumerate(expressions)):
        yield f"(VALUES {','.join(rows)}) AS t (i, v)"
