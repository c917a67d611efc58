"""Checks whether a target column can store the values of a source column, or one given value, exactly."""

from collections.abc import Callable
from decimal import Decimal

from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Value, parse_value

_ALL_OF_UNICODE = frozenset({"utf8mb4", "utf16", "utf16le", "utf32", "gb18030"})
_BASIC_PLANE = frozenset({"utf8mb3", "ucs2"})


def misfit(source: Column, target: Column) -> str | None:
    """Returns how a value of `source` could be harmed in `target`, such as "could overflow", or None if none can."""
    match source.kind, target.kind:
        case (Kind.INTEGER | Kind.BIT | Kind.YEAR, Kind.INTEGER) | (Kind.BIT, Kind.BIT):
            return _integer_misfit(source, target)
        case (Kind.INTEGER | Kind.DECIMAL, Kind.DECIMAL):
            return _decimal_misfit(source, target)
        case Kind.FLOAT, Kind.FLOAT:
            return _float_misfit(source, target)
        case (Kind.DATE | Kind.DATETIME, Kind.DATETIME) | (Kind.TIME, Kind.TIME):
            return _time_misfit(source, target)
        case (Kind.TEXT | Kind.ENUM, Kind.TEXT):
            return _text_misfit(source, target)
        case Kind.BINARY, Kind.BINARY:
            return _binary_misfit(source, target)
        case (Kind.ENUM, Kind.ENUM) | (Kind.SET, Kind.SET):
            return _labels_misfit(source, target)
        case Kind.GEOMETRY, Kind.GEOMETRY if target.type == "geometry":
            return None
    return None if source.type == target.type else "is of another type"


def is_only_wider(source: Column, target: Column) -> bool:
    """Returns whether the source is merely wider than the target, so MySQL stores each value exactly or refuses it."""
    match source.kind, target.kind:
        case (Kind.ENUM, Kind.ENUM) | (Kind.SET, Kind.SET):
            return not any(_is_renumbered(label, position, target) for position, label in enumerate(source.labels))
        case (Kind.TEXT | Kind.ENUM, Kind.TEXT) | (Kind.INTEGER | Kind.DECIMAL, Kind.DECIMAL):
            return True
        case Kind.BINARY, Kind.BINARY:
            return target.type != "binary"
        case Kind.DATETIME, Kind.DATETIME:
            return target.type in (source.type, "datetime")
    return source.kind is target.kind and source.kind in (Kind.INTEGER, Kind.BIT, Kind.TIME)


def silent_change_test(column: Column) -> Callable[[str], bool] | None:
    """Returns a test for the values that MySQL would silently alter in this column, even in strict mode."""
    match column.kind:
        case Kind.DECIMAL | Kind.DATETIME | Kind.TIME:
            return lambda text: "." in text and len(text.partition(".")[2].rstrip("0")) > column.scale
        case Kind.TEXT:
            return lambda text: text[-1:] == " " and (column.type == "char" or len(text) > column.length)
        case Kind.ENUM | Kind.SET:
            # MySQL reads digits that are not a label as the number of a label.
            return lambda text: text.strip().isdigit() and text not in column.labels
    return None


def _integer_misfit(source: Column, target: Column) -> str | None:
    source_min, source_max = source.integer_range
    target_min, target_max = target.integer_range
    return "could overflow" if source_min < target_min or source_max > target_max else None


def _decimal_misfit(source: Column, target: Column) -> str | None:
    whole_digits = source.length - source.scale if source.kind is Kind.DECIMAL else len(str(source.integer_range[1]))
    if whole_digits > target.length - target.scale or (target.unsigned and not source.unsigned):
        return "could overflow"
    return "could lose precision" if source.scale > target.scale else None


def _float_misfit(source: Column, target: Column) -> str | None:
    # A target with a length is a FLOAT(M,D) or a DOUBLE(M,D), which rounds what it stores.
    is_same = (source.type, source.length, source.scale) == (target.type, target.length, target.scale)
    if (target.length and not is_same) or (source.type, target.type) == ("double", "float"):
        return "could lose precision"
    return "could overflow" if target.unsigned and not source.unsigned else None


def _time_misfit(source: Column, target: Column) -> str | None:
    if target.type == "timestamp" and source.type != "timestamp":
        return "could fall outside TIMESTAMP's years, and has no time zone"
    return "could lose precision" if source.scale > target.scale else None


def _text_misfit(source: Column, target: Column) -> str | None:
    if source.kind is Kind.ENUM:
        return "could be truncated" if any(value_misfit(label, target) for label in source.labels) else None
    if not _charset_fits(source.charset, target.charset):
        return f"could hold characters that {target.charset} lacks"
    # CHAR and VARCHAR count characters, and the TEXT types count bytes. Between two TEXT types only the limits are
    # compared: a row that outgrows the target in a wider character set is REJECTED.
    needed = source.length
    if source.type.endswith("char") and not target.type.endswith("char"):
        needed *= target.charset_width
    if needed > target.length:
        return "could be truncated"
    return "could lose trailing spaces" if target.type == "char" and source.type != "char" else None


def _charset_fits(source: str, target: str) -> bool:
    """Returns whether the target character set has every character of the source character set."""
    return (
        source == target
        or target in _ALL_OF_UNICODE
        or (target in _BASIC_PLANE and source not in _ALL_OF_UNICODE)
        or (source == "ascii" and target != "swe7")
    )


def _binary_misfit(source: Column, target: Column) -> str | None:
    if source.length > target.length:
        return "could be truncated"
    padded = target.type == "binary" and (source.type, source.length) != ("binary", target.length)
    return "would be padded" if padded else None


def _labels_misfit(source: Column, target: Column) -> str | None:
    for position, label in enumerate(source.labels):
        if label not in target.labels:
            return f'has the label "{label}", which would be lost'
        if _is_renumbered(label, position, target):
            return f'has the label "{label}" in another position'
    return None


def _is_renumbered(label: str, position: int, target: Column) -> bool:
    """Returns whether the label travels as its number (see `label_value`), and has another number in the target."""
    travels_as_number = "?" in label or not label
    return travels_as_number and target.labels[position : position + 1] != (label,)


def value_misfit(text: str, target: Column) -> str | None:
    """Returns why a value from a rule cannot be stored in `target`, or None. The reason continues `"text" ...`."""
    try:
        value = parse_value(text, target)
    except ValueError as error:
        return str(error)
    return None if _can_store(target, value) else f"does not fit {target}"


def _can_store(column: Column, value: Value) -> bool:
    match column.kind, value:
        case Kind.YEAR, int() if 0 < value < 1901:
            # MySQL would refuse it, or store another year, such as 2005 for 5.
            return False
        case Kind.DECIMAL | Kind.FLOAT, str() | float() if column.unsigned and Decimal(value) < 0:
            return False
        case _, int():
            return column.integer_range[0] <= value <= column.integer_range[1]
        case Kind.DECIMAL, str():
            fraction = value.partition(".")[2]
            return len(fraction) <= column.scale and abs(Decimal(value)) < 10 ** (column.length - column.scale)
        case Kind.DATETIME | Kind.TIME, str():
            return len(value.partition(".")[2].rstrip("0")) <= column.scale
        case Kind.TEXT | Kind.BINARY, str() | bytes():
            return len(value) <= column.length
        case Kind.ENUM, str():
            return value in column.labels
        case Kind.SET, str():
            return set(filter(None, value.split(","))) <= set(column.labels)
    return True
