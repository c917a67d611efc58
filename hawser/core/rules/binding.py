"""How a plan's values become those of a ship's columns, and back."""

from typing import NamedTuple

from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Value, parse_value
from hawser.core.rules.rules import ColumnRule, Rule, Transform
from hawser.core.rules.transforms import Convert, converter, inverse


class Binding(NamedTuple):
    """None where values pass as they are."""

    column: Column
    to_site: Convert | None = None
    from_site: Convert | None = None


def bind_on_ship(rule: Rule, item: ColumnRule, carried: Column, column: Column) -> Binding:
    """For a rule that writes on the ship. A ValueError says why that is unsafe, and what to do."""
    transform = item.transform
    if rule.two_way:
        down = converter(carried, column, transform and inverse(transform), "ship")
        return Binding(column, down, converter(column, carried, transform, may_have_grown=True))
    if transform and transform.map:
        # The shore gives the map's text, which only the ship can read as its column's type.
        texts = {text: text for text in transform.map.values()}
        down = converter(carried, column, Transform(map=texts), "ship")
        back: dict[Value, Value] = {parse_value(text, column): text for text in texts}
        return Binding(column, down, lambda value: back.get(value, value))
    return Binding(column, converter(carried, column, None, "ship"), narrower(column, carried))


def narrower(wide: Column, narrow: Column) -> Convert | None:
    """Undoes a widening that changed a value's form. A value that never was narrow stays as it is."""
    match wide.kind, narrow.kind:
        case Kind.DECIMAL, Kind.INTEGER:
            return lambda value: int(value) if isinstance(value, str) and "." not in value else value
        case Kind.DATETIME, Kind.DATE:
            return lambda value: value.removesuffix(" 00:00:00") if isinstance(value, str) else value
    return None
