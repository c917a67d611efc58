"""The canonical form of values. Both ends use it, whether a value came from a binlog, a SELECT or a rule file.

| Column                   | Value                                                                        |
|--------------------------|------------------------------------------------------------------------------|
| integers, BIT, YEAR      | int                                                                          |
| DECIMAL                  | str, with no trailing zeros after the point                                  |
| FLOAT, DOUBLE            | float                                                                        |
| dates and times          | str; six digits of fraction unless it is zero; TIMESTAMP in UTC              |
| text                     | str; bytes in the column's character set if Unicode cannot carry it exactly  |
| binary strings, geometry | bytes                                                                        |
| ENUM, SET                | str, SET's labels sorted; MySQL's own number where a label is not legible    |
| JSON                     | str, in any spelling                                                         |
"""

import re
import struct
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from hashlib import blake2b

import msgpack
import orjson

from hawser.core.rows.schema import Column, Kind

Value = None | int | float | str | bytes
Row = tuple[Value, ...]

DIGEST_BYTES = 8
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_TIME = re.compile(r"(-?)(\d{1,3}):([0-5]\d)(?::([0-5]\d)(?:\.(\d{1,6}))?)?", re.ASCII)


def digest(row: Sequence[Value], json_positions: Sequence[int] = ()) -> bytes:
    """Returns the digest of a row, which serves as its baseline. Two spellings of one JSON document count as equal."""
    if json_positions:
        row = list(row)
        for position in json_positions:
            if isinstance(text := row[position], str):
                row[position] = orjson.dumps(orjson.loads(text), option=orjson.OPT_SORT_KEYS)
    return blake2b(msgpack.packb(row), digest_size=DIGEST_BYTES).digest()


def decimal_value(text: str) -> str:
    """Returns the canonical form of a DECIMAL. `text` has no exponent, and ZEROFILL may have padded it."""
    whole, _, fraction = text.lstrip("-").partition(".")
    digits = f"{whole.lstrip('0') or '0'}.{fraction}".rstrip("0").rstrip(".")
    return f"-{digits}" if text[0] == "-" and digits != "0" else digits


def time_value(text: str) -> str:
    """Returns the canonical form of a TIME, DATETIME or TIMESTAMP that is spelled as MySQL spells it."""
    whole, _, fraction = text.partition(".")
    return f"{whole}.{fraction:0<6}" if fraction.strip("0") else whole


def time_microseconds(text: str) -> int:
    """Returns a TIME as a number of microseconds, which may be negative."""
    match = _TIME.fullmatch(text)
    if not match:
        raise ValueError("is not a time such as 13:30:00")
    seconds = int(match[2]) * 3600 + int(match[3]) * 60 + int(match[4] or 0)
    return (-1 if match[1] else 1) * (seconds * 1_000_000 + int((match[5] or "").ljust(6, "0")))


def label_value(column: Column, number: int) -> Value:
    """Returns the canonical form of an ENUM's position or a SET's bits.

    MySQL's catalog prints "?" for a character that utf8mb3 cannot hold. A value with such a label stays a number.
    """
    if column.kind is Kind.ENUM:
        label = column.labels[number - 1] if 0 < number <= len(column.labels) else "?"
        return number if "?" in label else label
    chosen = [label for bit, label in enumerate(column.labels) if number >> bit & 1]
    text = ",".join(sorted(chosen))
    return number if "?" in text or "" in chosen else text


def parse_value(text: str, column: Column) -> Value:
    """Parses text from a rule as a value of the column's type. A ValueError's message continues `"text" ...`."""
    match column.kind:
        case Kind.INTEGER | Kind.BIT | Kind.YEAR:
            return _parse_integer(text)
        case Kind.DECIMAL | Kind.FLOAT:
            return _parse_number(text, column)
        case Kind.DATE | Kind.DATETIME:
            return _parse_datetime(text, column)
        case Kind.TIME:
            return _parse_time(text)
        case Kind.BINARY:
            raw = bytes.fromhex(text[2:]) if re.fullmatch(r"0x([0-9a-fA-F]{2})*", text) else text.encode()
            return raw.ljust(column.length, b"\0") if column.type == "binary" else raw
        case Kind.TEXT:
            return text.rstrip(" ") if column.type == "char" else text
        case Kind.ENUM:
            return text
        case Kind.SET:
            return ",".join(sorted(text.split(",")))
    raise ValueError(f"cannot stand for a {column.type.upper()} value")


def _parse_integer(text: str) -> int:
    if text.lower() in ("true", "false"):
        return 1 if text.lower() == "true" else 0
    if not re.fullmatch(r"[-+]?\d{1,20}", text, re.ASCII):
        raise ValueError("is not a whole number")
    return int(text)


def _parse_number(text: str, column: Column) -> Value:
    if not _NUMBER.fullmatch(text):
        raise ValueError("is not a number")
    if column.kind is Kind.DECIMAL:
        return decimal_value(f"{Decimal(text):f}")
    if abs(float(text)) > (3.4e38 if column.type == "float" else 1.79e308):
        raise ValueError(f"is too large for {column}")
    # A FLOAT has single precision, so the number is rounded as MySQL would store it.
    return float(struct.unpack("f", struct.pack("f", float(text)))[0]) if column.type == "float" else float(text)


def _parse_time(text: str) -> str:
    microseconds = time_microseconds(text)
    seconds, fraction = divmod(abs(microseconds), 1_000_000)
    sign = "-" if microseconds < 0 else ""
    return time_value(f"{sign}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:06}")


def _parse_datetime(text: str, column: Column) -> str:
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("is not a date such as 2026-03-31 or 2026-03-31 08:00:00") from None
    if moment.tzinfo:
        if column.type != "timestamp":
            raise ValueError(f"has a time zone, which {column} has not")
        moment = moment.astimezone(UTC).replace(tzinfo=None)
    if column.kind is Kind.DATETIME:
        return moment.isoformat(" ")
    if moment.time() != datetime.min.time():
        raise ValueError("has a time of day, which DATE does not have")
    return moment.date().isoformat()


def key_text(key: Sequence[Value]) -> str:
    """Returns a key as people read and type it: `42`, `ship-1,42` or `0xA1B2`."""
    return ",".join(map(_key_part, key))


def _key_part(value: Value) -> str:
    if isinstance(value, bytes):
        return f"0x{value.hex().upper()}"
    text = str(value)
    return '"' + text.replace('"', '""') + '"' if "," in text or '"' in text else text
