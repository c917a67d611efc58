"""Whether one column can hold, exactly, whatever another holds."""

from collections.abc import Callable
from decimal import Decimal

from hawser.core.rows.schema import Column, Kind
from hawser.core.rows.values import Value, parse_value

_ALL_OF_UNICODE = frozenset({"utf8mb4", "utf16", "utf16le", "utf32", "gb18030"})
_BASIC_PLANE = frozenset({"utf8mb3", "ucs2"})


def misfit(source: Column, target: Column) -> str | None:
    """Says how a value of `source` could be harmed in `target`, or None if it cannot be."""
    match source.kind, target.kind:
        case (Kind.INTEGER | Kind.BIT | Kind.YEAR, Kind.INTEGER) | (Kind.BIT, Kind.BIT):
            (low, high), (floor, ceiling) = source.integer_range, target.integer_range
            return "could overflow" if low < floor or high > ceiling else None
        case (Kind.INTEGER | Kind.DECIMAL, Kind.DECIMAL):
            whole = source.length - source.scale if source.kind is Kind.DECIMAL else len(str(source.integer_range[1]))
            if whole > target.length - target.scale or target.unsigned > source.unsigned:
                return "could overflow"
            return "could lose precision" if source.scale > target.scale else None
        case Kind.FLOAT, Kind.FLOAT:
            rounds = target.length and (source.type, source.length, source.scale) != (
                target.type,
                target.length,
                target.scale,
            )
            if rounds or (source.type, target.type) == ("double", "float"):
                return "could lose precision"
            return "could overflow" if target.unsigned > source.unsigned else None
        case (Kind.DATE | Kind.DATETIME, Kind.DATETIME) | (Kind.TIME, Kind.TIME):
            if target.type == "timestamp" != source.type:
                return "could fall outside TIMESTAMP's years, and has no time zone"
            return "could lose precision" if source.scale > target.scale else None
        case Kind.TEXT, Kind.TEXT:
            return _text_misfit(source, target)
        case Kind.ENUM, Kind.TEXT:
            return "could be truncated" if any(value_misfit(label, target) for label in source.labels) else None
        case Kind.BINARY, Kind.BINARY:
            if source.length > target.length:
                return "could be truncated"
            padded = target.type == "binary" and (source.type, source.length) != ("binary", target.length)
            return "would be padded" if padded else None
        case (Kind.ENUM, Kind.ENUM) | (Kind.SET, Kind.SET):
            return _labels_misfit(source, target)
        case Kind.GEOMETRY, Kind.GEOMETRY if target.type in ("geometry", source.type):
            return None
    return None if source.type == target.type else "is of another type"


def only_outgrows(source: Column, target: Column) -> bool:
    """Whether the source merely holds more than the target, so that each value either fits it or is refused there."""
    match source.kind, target.kind:
        case (Kind.ENUM, Kind.ENUM) | (Kind.SET, Kind.SET):
            unusual = (at for at, label in enumerate(source.labels) if "?" in label or not label)
            return all(target.labels[at : at + 1] == (source.labels[at],) for at in unusual)
        case (Kind.TEXT | Kind.ENUM, Kind.TEXT) | (Kind.INTEGER | Kind.DECIMAL, Kind.DECIMAL):
            return True
        case Kind.BINARY, Kind.BINARY:
            return target.type != "binary"
        case Kind.DATETIME, Kind.DATETIME:
            return target.type in (source.type, "datetime")
    return source.kind is target.kind and source.kind in (Kind.INTEGER, Kind.BIT, Kind.TIME)


def silent_change(column: Column) -> Callable[[str], bool] | None:
    """Gives a test for the values that MySQL would store in that column as another value, even in strict mode."""
    match column.kind:
        case Kind.DECIMAL | Kind.DATETIME | Kind.TIME:
            return lambda text: "." in text and len(text.partition(".")[2].rstrip("0")) > column.scale
        case Kind.TEXT:
            return lambda text: text[-1:] == " " and (column.type == "char" or len(text) > column.length)
        case Kind.ENUM | Kind.SET:
            # Digits that are no label would be read as a label's number.
            return lambda text: text.strip().isdigit() and text not in column.labels
    return None


def _text_misfit(source: Column, target: Column) -> str | None:
    covered = (
        source.charset == target.charset
        or target.charset in _ALL_OF_UNICODE
        or (target.charset in _BASIC_PLANE and source.charset not in _ALL_OF_UNICODE)
        or (source.charset == "ascii" and target.charset != "swe7")
    )
    if not covered:
        return f"could hold characters that {target.charset} lacks"
    if target.type.endswith("char"):
        needed = source.length
    elif source.type.endswith("char"):
        needed = source.length * target.charset_width
    else:
        # TEXT types count bytes. Within a type, a row that outgrows it in a wider character set is REJECTED.
        needed = source.length
    if needed > target.length:
        return "could be truncated"
    return "could lose trailing spaces" if target.type == "char" != source.type else None


def _labels_misfit(source: Column, target: Column) -> str | None:
    for position, label in enumerate(source.labels):
        if label not in target.labels:
            return f'has the label "{label}", which would be lost'
        # Such a label travels as its number.
        if ("?" in label or not label) and target.labels[position : position + 1] != (label,):
            return f'has the label "{label}" in another position'
    return None


def value_misfit(text: str, target: Column) -> str | None:
    """Says why a value from a rule cannot be stored in `target`. Continues the words `"text" `."""
    try:
        value = parse_value(text, target)
    except ValueError as error:
        return str(error)
    return None if _holds(target, value) else f"does not fit {target}"


def _holds(column: Column, value: Value) -> bool:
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
