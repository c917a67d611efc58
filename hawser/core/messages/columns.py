"""One column of a batch in its most compact form. The form is chosen by the values, and must give them back exactly."""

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
"""0 and the values. Or a form, which values are NULL (a byte each, or empty), how many are not, and its fields."""

VALUE_TYPES = {type(None), int, float, str, bytes}
_PLAIN = 0
_WORTH_BYTES = 24
_MAX_TYPED_VALUES = 1_000_000
"""In a batch, since a few bytes can stand for a long column. Further columns go plain."""
_MAX_NUMBER = 2**62
_MAX_PLACES = 18
_MAX_FIXED_BYTES = 32
_UUID_CHARS = 36
_EPOCH, _MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)


class _Form(IntEnum):
    INTEGERS = 1
    FIXED_BYTES = 2
    UUIDS = 3
    CAPITAL_UUIDS = 4
    TIMES = 5
    DECIMALS = 6
    FLOATS = 7


def require(condition: object) -> None:
    if not condition:
        raise ValueError


def _pack_integers(numbers: Sequence[int]) -> Packed:
    """In steps of their common divisor: each from the least, or from the one before it.

    Their low bytes come first, then the next higher, so that the compressor sees like with like.
    """
    least = min(numbers)
    require(-_MAX_NUMBER < least <= max(numbers) < _MAX_NUMBER)
    heights = [each - least for each in numbers]
    step = gcd(*heights) or 1
    heights = [each // step for each in heights]
    # 0, -1, 1, -2 become 0, 1, 2, 3.
    moves = [2 * (b - a) if b >= a else 2 * (a - b) - 1 for a, b in pairwise(chain((0,), heights))]
    moving = sum(map(int.bit_length, moves)) < sum(map(int.bit_length, heights))
    small = moves if moving else heights
    planes = [bytes([each >> shift & 255 for each in small]) for shift in range(0, max(small).bit_length(), 8)]
    return len(numbers), least, -step if moving else step, *planes


def _unpack_integers(count: int, least: int, step: int, *planes: bytes) -> list[int]:
    require(type(least) is int and type(step) is int and len(planes) <= 8)
    small = [0] * count
    for plane in reversed(planes):
        require(type(plane) is bytes)
        small = [each << 8 | low for each, low in zip(small, plane, strict=True)]
    heights = accumulate(~(each >> 1) if each & 1 else each >> 1 for each in small) if step < 0 else small
    step = abs(step)
    numbers = [least + each * step for each in heights]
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


def _unpack_uuids(count: int, joined: bytes, case: Callable[[str], str] = str.lower) -> list[str]:
    require(type(joined) is bytes and len(joined) == 16 * count)
    digits = case(joined.hex())
    each = [digits[at : at + 32] for at in range(0, len(digits), 32)]
    return [f"{it[:8]}-{it[8:12]}-{it[12:16]}-{it[16:20]}-{it[20:]}" for it in each]


def _pack_times(values: Sequence[str]) -> Packed:
    return _pack_integers([(datetime.fromisoformat(each) - _EPOCH) // _MICROSECOND for each in values])


def _unpack_times(*fields: Any) -> list[str]:
    return [(_EPOCH + each * _MICROSECOND).isoformat(" ") for each in _unpack_integers(*fields)]


def _pack_decimals(values: Sequence[str]) -> Packed:
    require(max(map(len, values)) <= _MAX_PLACES + 3)
    parts = [each.partition(".") for each in values]
    places = max(len(fraction) for _, _, fraction in parts)
    count, *rest = _pack_integers([int(whole + fraction.ljust(places, "0")) for whole, _, fraction in parts])
    return count, places, *rest


def _unpack_decimals(count: int, places: int, *fields: Any) -> list[str]:
    require(places in range(_MAX_PLACES + 1))
    numbers, unit = _unpack_integers(count, *fields), 10**places
    spelled = [f"{'-' * (each < 0)}{abs(each) // unit}.{abs(each) % unit:0{places or 1}}" for each in numbers]
    return [each.rstrip("0").rstrip(".") for each in spelled]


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
    """Too long for any form."""
    return isinstance(value, str | bytes) and len(value) > _UUID_CHARS


def _pack(column: Sequence[Value]) -> Packed | None:
    present = [each for each in column if each is not None]
    types = set(map(type, present))
    if len(types) != 1 or _is_long(present[0]) or len(plain := msgpack.packb(present)) < _WORTH_BYTES:
        return None
    for form, packer in _PACKERS[types.pop()].items():
        with suppress(ValueError, TypeError, ArithmeticError):
            fields = packer(present)
            # As bytes, since 0.0 equals -0.0.
            if len(msgpack.packb(fields)) < len(plain) and msgpack.packb(_UNPACKERS[form](*fields)) == plain:
                nulls = bytes([each is None for each in column]) if len(present) < len(column) else b""
                return int(form), nulls, *fields
    return None


def pack(columns: Iterable[Sequence[Value]]) -> Iterator[Packed]:
    left = _MAX_TYPED_VALUES
    for column in columns:
        typed = _pack(column) if len(column) <= left else None
        left -= len(column) if typed else 0
        yield typed or (_PLAIN, column)


def pieces(packed: Packed) -> Iterable[bytes]:
    """Its MessagePack. Long values come one by one, so that no copy of them all is made."""
    if packed[0] != _PLAIN or not _is_long(next(filter(None, packed[1]), None)):
        return [msgpack.packb(packed)]
    packer = msgpack.Packer()
    start = packer.pack_array_header(2) + packer.pack(_PLAIN) + packer.pack_array_header(len(packed[1]))
    return chain([start], map(packer.pack, packed[1]))


def unpack(packed: Iterable[Packed], max_length: int) -> Iterator[Sequence[Any]]:
    """It trusts nothing in them."""
    left = _MAX_TYPED_VALUES
    for form, first, *fields in packed:
        if form == _PLAIN:
            require(type(first) is tuple and set(map(type, first)) <= VALUE_TYPES)
            yield first
            continue
        nulls, count = first, fields[0]
        require(type(nulls) is bytes and type(count) is int and nulls.count(0) == count * bool(nulls))
        require(0 < count <= (length := len(nulls) or count) <= min(left, max_length))
        left, present = left - length, _UNPACKERS[form](*fields)
        remaining = iter(present)
        yield [None if null else next(remaining) for null in nulls] if nulls else present
