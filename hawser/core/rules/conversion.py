"""Converts a row from one version of its rule to another, whose columns may have been added, dropped or renamed."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice, product
from typing import NamedTuple

from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Row, Value, parse_value
from hawser.core.rules.plan import Plan

_MAX_GUESSES = 729
"""The most combinations of choices that `completions` tries."""
_ZEROS: dict[Kind, Value] = {
    **dict.fromkeys((Kind.INTEGER, Kind.BIT, Kind.YEAR), 0),
    **dict.fromkeys((Kind.TEXT, Kind.SET), ""),
    Kind.DECIMAL: "0",
    Kind.FLOAT: 0.0,
    Kind.DATE: "0000-00-00",
    Kind.DATETIME: "0000-00-00 00:00:00",
    Kind.TIME: "00:00:00",
    Kind.JSON: "null",
}
"""The values that MySQL gives to a new NOT NULL column that has no default."""


class Default(NamedTuple):
    """A column's default. It is wrapped so that a default of NULL differs from no default."""

    value: Value


def declared_default(column: Column) -> Default | None:
    """Returns the column's default, or None if it has none or computes one for each row."""
    if column.default is None:
        return Default(None) if column.nullable else None
    with suppress(ValueError):
        if column.kind is Kind.BIT and column.default.startswith("b'"):
            return Default(int(column.default[2:-1], 2))
        return Default(parse_value(column.default, column))
    return None


def initial_value(column: Column) -> Value:
    """Returns the value that ADD COLUMN puts in the rows that already exist."""
    if default := declared_default(column):
        return default.value
    if column.nullable:
        return None
    if column.kind is Kind.ENUM:
        return column.labels[0]
    return _ZEROS.get(column.kind, bytes(column.length if column.type == "binary" else 0))


@lru_cache(maxsize=1000)
def shared_positions(source: Plan, target: Plan) -> dict[int, int]:
    """Maps each position in the source's row to the position in the target's row that holds the same values, if any."""
    if source.columns == target.columns and source.column_rules == target.column_rules:
        return {position: position for position in range(len(source.columns))}
    return {
        old: new
        for old, new in _match_columns(source, target).items()
        if source.columns[old].kind == target.columns[new].kind
        and source.column_rules[old].transform == target.column_rules[new].transform
    }


def _match_columns(source: Plan, target: Plan) -> dict[int, int]:
    """Pairs the positions of two plans: first by the shore's names, then by former names, then by the ship's names."""
    matched: dict[int, int] = {}
    for names_of in (_shore_name, _every_shore_name, _ship_name):
        free = set(range(len(target.columns))).difference(matched.values())
        by_name = {name: new for new in sorted(free) for name in names_of(target, new)}
        for old in set(range(len(source.columns))).difference(matched):
            shared = names_of(source, old).intersection(by_name)
            if shared and (new := by_name[min(shared)]) in free:
                matched[old] = new
                free.remove(new)
    return matched


def _shore_name(plan: Plan, position: int) -> set[str]:
    return {plan.columns[position].name.lower()}


def _every_shore_name(plan: Plan, position: int) -> set[str]:
    column = plan.columns[position]
    return {name.lower() for name in (column.name, *column.former_names)}


def _ship_name(plan: Plan, position: int) -> set[str]:
    name = plan.column_rules[position].ship
    return {name.lower()} if name else set()


def shared_values(row: Row, source: Plan, target: Plan) -> dict[int, Value]:
    """Returns the values of a `source` row that `target` also has, by their positions in the target's row."""
    return {new: row[old] for old, new in shared_positions(source, target).items()}


def convert_row(row: Row | None, source: Plan, target: Plan, fallback: Row | None = None) -> Row | None:
    """Returns the row in the target's columns. Those that the source lacks take `fallback`'s or their initial value."""
    if row is None:
        return None
    values = shared_values(row, source, target)
    for position, column in enumerate(target.columns):
        if position not in values:
            values[position] = fallback[position] if fallback else initial_value(column)
    return tuple(values[position] for position in range(len(target.columns)))


def completions(row: Row, choices: Mapping[int, tuple[Value, ...]]) -> Iterator[Row]:
    """Yields the row with each combination of the choices for some positions, earlier choices first.

    The caller compares their digests with a baseline, to find which row that baseline was made from.
    """
    options = [tuple(dict.fromkeys(values)) for values in choices.values()]
    # A load fills a row's new columns in one write, so they usually all take the same choice. Those rows come first.
    same_choice = zip(*choices.values(), strict=True)
    for values in dict.fromkeys((*same_choice, *islice(product(*options), _MAX_GUESSES))):
        chosen = dict(zip(choices, values, strict=True))
        yield tuple(chosen.get(position, value) for position, value in enumerate(row))
