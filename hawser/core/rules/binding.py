"""Converts between a plan's values, which have the shore's types, and the values of a site's own columns."""

from typing import NamedTuple

from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Value, parse_value
from hawser.core.rules.rules import ColumnRule, Rule, Transform
from hawser.core.rules.transforms import Convert, converter, inverse


class ColumnBinding(NamedTuple):
    """A site's column, with the conversions to and from the plan's value. A conversion is None if none is needed."""

    column: Column
    to_site: Convert | None = None
    from_site: Convert | None = None


def bind_on_ship(rule: Rule, column_rule: ColumnRule, carried: Column, column: Column) -> ColumnBinding:
    """Binds a ship's column for a rule that writes on the ship. `carried` is the matching column of the plan.

    A ValueError says why the mapping is unsafe, and what to do.
    """
    transform = column_rule.transform
    if rule.two_way:
        down = converter(carried, column, transform and inverse(transform), "ship")
        return ColumnBinding(column, down, converter(column, carried, transform, may_have_grown=True))
    if transform and transform.map:
        # The shore sends the map's result as text, because only the ship knows its own column's type.
        texts = {text: text for text in transform.map.values()}
        down = converter(carried, column, Transform(map=texts), "ship")
        back: dict[Value, Value] = {parse_value(text, column): text for text in texts}
        return ColumnBinding(column, down, lambda value: back.get(value, value))
    return ColumnBinding(column, converter(carried, column, None, "ship"), narrowing_converter(column, carried))


def narrowing_converter(wide: Column, narrow: Column) -> Convert | None:
    """Returns a conversion that undoes INT to DECIMAL, or DATE to DATETIME. A value with no narrow form is kept."""
    match wide.kind, narrow.kind:
        case Kind.DECIMAL, Kind.INTEGER:
            return lambda value: int(value) if isinstance(value, str) and "." not in value else value
        case Kind.DATETIME, Kind.DATE:
            return lambda value: value.removesuffix(" 00:00:00") if isinstance(value, str) else value
    return None
