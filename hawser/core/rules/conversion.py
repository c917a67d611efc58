"""Carries a row from one version of its rule to another, whose columns may have been added, dropped or renamed."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice, product

from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Row, Value, parse_value
from hawser.core.rules.plan import Plan

_MAX_GUESSES = 729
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


def declared_default(column: Column) -> tuple[Value] | None:
    """Gives the column's default, unless it has none or computes it for each row."""
    if column.default is None:
        return (None,) if column.nullable else None
    with suppress(ValueError):
        if column.kind is Kind.BIT and column.default.startswith("b'"):
            return (int(column.default[2:-1], 2),)
        return (parse_value(column.default, column),)
    return None


def initial_value(column: Column) -> Value:
    """Gives what ADD COLUMN puts in the rows that exist."""
    if default := declared_default(column):
        return default[0]
    if column.nullable:
        return None
    if column.kind is Kind.ENUM:
        return column.labels[0]
    return _ZEROS.get(column.kind, bytes(column.length if column.type == "binary" else 0))


@lru_cache(maxsize=1000)
def shared_positions(source: Plan, target: Plan) -> dict[int, int]:
    """Gives the place in the target's row of each column of the source's row that holds the same values there."""

    def names(plan: Plan, at: int) -> tuple[set[str], set[str], set[str]]:
        column, ship = plan.columns[at], plan.items[at].ship
        every = {name.lower() for name in (column.name, *column.former_names)}
        return {column.name.lower()}, every, {ship.lower()} if ship else set()

    if source.columns == target.columns and source.items == target.items:
        return {at: at for at in range(len(source.columns))}
    found: dict[int, int] = {}
    for way in range(3):
        free = set(range(len(target.columns))).difference(found.values())
        by_name = {name: at for at in sorted(free) for name in names(target, at)[way]}
        for at in set(range(len(source.columns))).difference(found):
            if (there := next((by_name[it] for it in sorted(names(source, at)[way]) if it in by_name), None)) in free:
                found[at] = there or 0
                free.remove(found[at])
    return {
        at: there
        for at, there in found.items()
        if (source.columns[at].kind, source.items[at].transform)
        == (target.columns[there].kind, target.items[there].transform)
    }


def shared_values(row: Row, source: Plan, target: Plan) -> dict[int, Value]:
    """Gives the row's values by their places in the target's row."""
    return {there: row[at] for at, there in shared_positions(source, target).items()}


def convert(row: Row | None, source: Plan, target: Plan, rest: Row | None = None) -> Row | None:
    """Takes the columns that the source lacks from `rest`, or else gives them their initial values."""
    if row is None:
        return None
    values = shared_values(row, source, target)
    return tuple(
        values[at] if at in values else rest[at] if rest else initial_value(column)
        for at, column in enumerate(target.columns)
    )


def completions(row: Row, choices: Mapping[int, tuple[Value, ...]]) -> Iterator[Row]:
    """Gives the row with each combination of the choices, the earlier ones first, for a digest to pick from."""
    options = [tuple(dict.fromkeys(values)) for values in choices.values()]
    # A row is filled at once, so its columns usually all take the same choice.
    alike = zip(*choices.values(), strict=True)
    for values in dict.fromkeys((*alike, *islice(product(*options), _MAX_GUESSES))):
        chosen = dict(zip(choices, values, strict=True))
        yield tuple(chosen.get(at, value) for at, value in enumerate(row))
