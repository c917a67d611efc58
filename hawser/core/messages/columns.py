"""Encodes each column of a batch in a compact form that suits its values: UUIDs as bytes, numbers as small steps.

The form is chosen from the values alone. It is used only if it is smaller than plain MessagePack, and if decoding it
gives back exactly the same values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from enum import IntEnum
from itertools import accumulate, chain, pairwise
from math import gcd
from typing import Any

import msgpack

from hawser.core.rows.values import Value

Packed = tuple[Any, ...]
"""An encoded column: either `(_PLAIN, values)` or `(form, nulls, count, *fields)`.

`nulls` has one byte for each value, which is 1 for NULL. It is empty if no value is NULL. `count` and the form's own
`fields` describe the other values.
"""

VALUE_TYPES = {type(None), int, float, str, bytes}
_PLAIN = 0
_MIN_TYPED_BYTES = 24
"""A column that is smaller than this stays plain."""
_MAX_TYPED_VALUES = 1_000_000
"""The limit for one batch, since a few bytes can decode to a long column. Further columns stay plain."""
_MAX_NUMBER = 2**62
_MAX_PLACES = 18
_MAX_FIXED_BYTES = 32
_UUID_CHARS = 36
_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)


class _Form(IntEnum):
    """The compact forms. A column that has one is called typed."""

    INTEGERS = 1
    FIXED_BYTES = 2
    UUIDS = 3
    CAPITAL_UUIDS = 4
    TIMES = 5
    DECIMALS = 6
    FLOATS = 7


def require(condition: object) -> None:
    """Raises `ValueError` unless the condition holds: the values do not suit a form, or the input is damaged."""
    if not condition:
        raise ValueError


def _pack_integers(numbers: Sequence[int]) -> Packed:
    """Encodes each number as its distance from the least, or as its delta from the one before, whichever is smaller.

    Both are counted in steps of the greatest common divisor. A negative step shows that they are deltas. The lowest
    byte of every number comes first, then the next byte of every number, so that similar bytes compress together.
    """
    least = min(numbers)
    require(-_MAX_NUMBER < least <= max(numbers) < _MAX_NUMBER)
    distances = [number - least for number in numbers]
    step = gcd(*distances) or 1
    distances = [distance // step for distance in distances]
    # Zigzag encoding: 0, -1, 1, -2 become 0, 1, 2, 3.
    deltas = [2 * (b - a) if b >= a else 2 * (a - b) - 1 for a, b in pairwise(chain((0,), distances))]
    uses_deltas = sum(map(int.bit_length, deltas)) < sum(map(int.bit_length, distances))
    codes = deltas if uses_deltas else distances
    planes = [bytes([code >> shift & 255 for code in codes]) for shift in range(0, max(codes).bit_length(), 8)]
    return len(numbers), least, -step if uses_deltas else step, *planes


def _unpack_integers(count: int, least: int, step: int, *planes: bytes) -> list[int]:
    require(type(least) is int and type(step) is int and len(planes) <= 8)
    codes = [0] * count
    for plane in reversed(planes):
        require(type(plane) is bytes)
        codes = [code << 8 | low for code, low in zip(codes, plane, strict=True)]
    distances = accumulate(~(code >> 1) if code & 1 else code >> 1 for code in codes) if step < 0 else codes
    step = abs(step)
    numbers = [least + distance * step for distance in distances]
    require(-_MAX_NUMBER < min(numbers) <= max(numbers) < _MAX_NUMBER)
    return numbers


def _pack_fixed(values: Sequence[bytes]) -> Packed:
    return len(values), b"".join(values)


def _unpack_fixed(count: int, joined: bytes) -> list[bytes]:
    width = len(joined) // count
    require(type(joined) is bytes and width * count == len(joined) and width <= _MAX_FIXED_BYTES)
    return [joined[at : at + width] for at in range(0, len(joined), width)]


def _pack_uuids(values: Sequence[str]) -> Packed:
    require(set(map(len, values)) == {_UUID_CHARS})
    return len(values), bytes.fromhex("".join(values).replace("-", ""))


def _unpack_uuids(count: int, joined: bytes, spell: Callable[[str], str] = str.lower) -> list[str]:
    require(type(joined) is bytes and len(joined) == 16 * count)
    digits = spell(joined.hex())
    uuids = [digits[at : at + 32] for at in range(0, len(digits), 32)]
    return [f"{uuid[:8]}-{uuid[8:12]}-{uuid[12:16]}-{uuid[16:20]}-{uuid[20:]}" for uuid in uuids]


def _pack_times(values: Sequence[str]) -> Packed:
    return _pack_integers([(datetime.fromisoformat(value) - _EPOCH) // _MICROSECOND for value in values])


def _unpack_times(*fields: Any) -> list[str]:
    return [(_EPOCH + number * _MICROSECOND).isoformat(" ") for number in _unpack_integers(*fields)]


def _pack_decimals(values: Sequence[str]) -> Packed:
    """Encodes decimals as integers, all scaled to the same number of decimal places."""
    require(max(map(len, values)) <= _MAX_PLACES + 3)
    parts = [value.partition(".") for value in values]
    places = max(len(fraction) for _, _, fraction in parts)
    count, *fields = _pack_integers([int(whole + fraction.ljust(places, "0")) for whole, _, fraction in parts])
    return count, places, *fields


def _unpack_decimals(count: int, places: int, *fields: Any) -> list[str]:
    require(places in range(_MAX_PLACES + 1))
    numbers, unit = _unpack_integers(count, *fields), 10**places
    texts = [f"{'-' if n < 0 else ''}{abs(n) // unit}.{abs(n) % unit:0{places or 1}}" for n in numbers]
    return [text.rstrip("0").rstrip(".") for text in texts]


def _pack_floats(values: Sequence[float]) -> Packed:
    return _pack_decimals(list(map(repr, values)))


def _unpack_floats(*fields: Any) -> list[float]:
    return list(map(float, _unpack_decimals(*fields)))


_UNPACKERS: dict[int, Callable[..., Sequence[Value]]] = {
    _Form.INTEGERS: _unpack_integers,
    _Form.FIXED_BYTES: _unpack_fixed,
    _Form.UUIDS: _unpack_uuids,
    _Form.CAPITAL_UUIDS: lambda count, joined: _unpack_uuids(count, joined, str.upper),
    _Form.TIMES: _unpack_times,
    _Form.DECIMALS: _unpack_decimals,
    _Form.FLOATS: _unpack_floats,
}
_PACKERS: dict[type, dict[_Form, Callable[[Any], Packed]]] = {
    int: {_Form.INTEGERS: _pack_integers},
    bytes: {_Form.FIXED_BYTES: _pack_fixed},
    float: {_Form.FLOATS: _pack_floats},
    str: {
        _Form.UUIDS: _pack_uuids,
        _Form.CAPITAL_UUIDS: _pack_uuids,
        _Form.TIMES: _pack_times,
        _Form.DECIMALS: _pack_decimals,
    },
}


def _is_long(value: Value) -> bool:
    """Returns whether the value is too long for any form."""
    return isinstance(value, str | bytes) and len(value) > _UUID_CHARS


def _pack_typed(column: Sequence[Value]) -> Packed | None:
    """Encodes the column in the first form that is both smaller and exact, or returns None if there is none."""
    present = [value for value in column if value is not None]
    types = set(map(type, present))
    if len(types) != 1 or _is_long(present[0]) or len(plain := msgpack.packb(present)) < _MIN_TYPED_BYTES:
        return None
    for form, packer in _PACKERS[types.pop()].items():
        with suppress(ValueError, TypeError, ArithmeticError):
            fields = packer(present)
            # The round trip is compared as bytes, since 0.0 equals -0.0.
            if len(msgpack.packb(fields)) < len(plain) and msgpack.packb(_UNPACKERS[form](*fields)) == plain:
                nulls = bytes([value is None for value in column]) if len(present) < len(column) else b""
                return int(form), nulls, *fields
    return None


def pack(columns: Iterable[Sequence[Value]]) -> Iterator[Packed]:
    """Encodes the columns of one batch."""
    left = _MAX_TYPED_VALUES
    for column in columns:
        typed = _pack_typed(column) if len(column) <= left else None
        left -= len(column) if typed else 0
        yield typed or (_PLAIN, column)


def serialize(packed: Packed) -> Iterable[bytes]:
    """Returns an encoded column's MessagePack in parts. Long values come one by one, to avoid a copy of them all."""
    if packed[0] != _PLAIN or not _is_long(next(filter(None, packed[1]), None)):
        return [msgpack.packb(packed)]
    packer = msgpack.Packer()
    start = packer.pack_array_header(2) + packer.pack(_PLAIN) + packer.pack_array_header(len(packed[1]))
    return chain([start], map(packer.pack, packed[1]))


def unpack(packed: Iterable[Packed], max_length: int) -> Iterator[Sequence[Any]]:
    """Decodes the columns of one batch. They come from a peer, so every type and length is checked."""
    left = _MAX_TYPED_VALUES
    for form, first, *fields in packed:
        if form == _PLAIN:
            require(type(first) is tuple and set(map(type, first)) <= VALUE_TYPES)
            yield first
            continue
        nulls, count = first, fields[0]
        require(type(nulls) is bytes and type(count) is int and (not nulls or nulls.count(0) == count))
        length = len(nulls) or count
        require(0 < count <= length <= min(left, max_length))
        left -= length
        present = _UNPACKERS[form](*fields)
        remaining = iter(present)
        yield [None if is_null else next(remaining) for is_null in nulls] if nulls else present
