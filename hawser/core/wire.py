"""A batch as bytes: "HW", the format version, the codec, then compressed column-major MessagePack."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any, Literal

import lz4.frame
import msgpack
import zstandard

from hawser.core.changes import Batch, Change, Operation, Overtaken
from hawser.core.errors import InvalidInputError
from hawser.core.units import format_size
from hawser.core.values import DIGEST_BYTES, Value

Compression = Literal["zstd", "lz4", "none"]

FORMAT = 1
MAX_BATCH_BYTES = 32 << 20
"""Both before and after decompression."""
MAX_BATCH_CHANGES = 20_000
_MAX_VALUES = 5_000_000
_LIST_COST = 2
_MAX_COLUMNS = 1017
_MAX_NOTE_CHARS = 1000
_CODECS: tuple[Compression, ...] = ("none", "lz4", "zstd")
_VALUE_TYPES = {type(None), int, float, str, bytes}


class BadBatchError(InvalidInputError):
    pass


def encode(batch: Batch, compression: Compression = "zstd") -> bytes:
    changes = batch.changes
    # A shape is what many changes share. Values are grouped by assignment and column, where they are most alike.
    shapes: dict[tuple[int, int, int, tuple[int, ...]], int] = {}
    shape_numbers = []
    keys: defaultdict[tuple[int, int], list[Value]] = defaultdict(list)
    values: defaultdict[tuple[int, int], list[Value]] = defaultdict(list)
    for change in changes:
        assignment = change.assignment
        shape = (assignment, change.operation, len(change.key), change.columns)
        shape_numbers.append(shapes.setdefault(shape, len(shapes)))
        for at, value in enumerate(change.key):
            keys[assignment, at].append(value)
        for at, value in zip(change.columns, change.values, strict=True):
            values[assignment, at].append(value)
    body: bytes = msgpack.packb(
        (
            batch.epoch,
            batch.after,
            batch.overtaken,
            list(shapes),
            shape_numbers,
            _deltas(change.seq for change in changes),
            [_deltas(change.position[at] for change in changes) for at in range(3)],
            _deltas(change.committed_ms for change in changes),
            [change.business_time for change in changes],
            [change.fault for change in changes],
            [(*place, column) for place, column in keys.items()],
            [(*place, column) for place, column in values.items()],
            [change.baseline for change in changes],
            _deltas(change.seen for change in changes),
            [change.about for change in changes if change.operation > Operation.DELETE],
        )
    )
    return bytes((*b"HW", FORMAT, _CODECS.index(compression))) + compress(body, compression)


def compress(body: bytes, compression: Compression) -> bytes:
    if compression == "zstd":
        return zstandard.compress(body, 6)
    return bytes(lz4.frame.compress(body)) if compression == "lz4" else body


def decode(data: bytes) -> Batch:
    if len(data) < 4 or data[:2] != b"HW":
        raise BadBatchError("This is not a Hawser batch.")
    if data[2] != FORMAT or data[3] >= len(_CODECS):
        raise BadBatchError(f"The batch has format {data[2]}, codec {data[3]}; this end reads {FORMAT}. Upgrade it.")
    try:
        body = decompress(data[4:], _CODECS[data[3]])
        return _batch(*unpack(body, MAX_BATCH_CHANGES))._replace(size_bytes=len(body))
    except (ValueError, TypeError, LookupError, RuntimeError, StopIteration, zstandard.ZstdError) as error:
        raise BadBatchError(f"The batch is damaged ({type(error).__name__}).") from None


def unpack(body: bytes, max_length: int = 1 << 20) -> Any:
    """A byte of MessagePack can take fifty in memory, so its lists are counted as they are made."""
    left = _MAX_VALUES

    def counted(values: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal left
        if (left := left - len(values) - _LIST_COST) < 0:
            raise BadBatchError(f"The batch holds more than {_MAX_VALUES:,} values.")
        return values

    return msgpack.unpackb(body, use_list=False, max_array_len=max_length, max_map_len=0, list_hook=counted)


def decompress(body: bytes, compression: Compression) -> bytes:
    if compression == "zstd":
        body = zstandard.ZstdDecompressor(max_window_size=1 << 25).stream_reader(body).read(MAX_BATCH_BYTES + 1)
    elif compression == "lz4":
        body = lz4.frame.LZ4FrameDecompressor().decompress(body, MAX_BATCH_BYTES + 1)
    if len(body) > MAX_BATCH_BYTES:
        raise BadBatchError(f"The batch holds more than {format_size(MAX_BATCH_BYTES)}.")
    return body


def _deltas(numbers: Iterable[int]) -> list[int]:
    return [after - before for before, after in pairwise(chain((0,), numbers))]


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _counts(numbers: Sequence[Any], limit: int = 2**62) -> Sequence[int]:
    _require(set(map(type, numbers)) <= {int} and min(numbers, default=0) >= 0 and max(numbers, default=0) < limit)
    return numbers


def _totals(deltas: Sequence[Any], limit: int = 2**62) -> Sequence[int]:
    _require(set(map(type, deltas)) == {int})
    return _counts(list(accumulate(deltas)), limit)


def _columns(groups: Any) -> dict[tuple[int, int], Any]:
    _require(all(type(column) is tuple and set(map(type, column)) <= _VALUE_TYPES for _, _, column in groups))
    return {(assignment, at): iter(column) for assignment, at, column in groups}


def _batch(*fields: Any) -> Batch:
    epoch, after, overtaken, shapes, numbers, seqs, positions, times, business_times, faults, keys, values, *rest = (
        fields
    )
    baselines, seens, abouts = rest
    _require(all(type(about) is tuple and set(map(type, about)) <= _VALUE_TYPES for about in abouts))
    abouts = iter(abouts)
    _counts((epoch,), 2**31)
    seqs = _totals(seqs)
    _require(seqs[0] > 0 and all(before < after for before, after in pairwise(seqs)))
    after = tuple((assignment, seq) for assignment, seq in map(_counts, after))
    overtaken = tuple(Overtaken(*_counts(each)) for each in overtaken)
    for note in {*business_times, *faults} - {None}:
        _require(type(note) is str and len(note) <= _MAX_NOTE_CHARS and "\0" not in note)
    _require(all(item is None or (type(item) is bytes and len(item) == DIGEST_BYTES) for item in baselines))
    key_columns, value_columns = _columns(keys), _columns(values)
    readers = []
    for assignment, operation, key_width, columns in shapes:
        _counts((assignment,))
        _counts((key_width, *columns), _MAX_COLUMNS)
        _require(type(columns) is tuple and all(before < after for before, after in pairwise(columns)))
        key_readers = [key_columns[assignment, at] for at in range(key_width)]
        value_readers = [value_columns[assignment, at] for at in columns]
        readers.append((assignment, int(Operation(operation)), key_readers, columns, value_readers))
    files, offsets, rows = map(_totals, positions)
    changes = []
    for number, seq, baseline, position, committed_ms, business_time, fault, seen in zip(
        _counts(numbers),
        seqs,
        baselines,
        zip(files, offsets, rows, strict=True),
        _totals(times, 2**47),
        business_times,
        faults,
        _totals(seens),
        strict=True,
    ):
        assignment, operation, key_readers, columns, value_readers = readers[number]
        key, row = tuple([next(each) for each in key_readers]), tuple([next(each) for each in value_readers])
        about = next(abouts) if operation > Operation.DELETE else ()
        origin = position, committed_ms, business_time, fault, seen, about
        changes.append(Change(seq, assignment, operation, key, columns, row, baseline, *origin))
    return Batch(epoch, changes, after, overtaken)
