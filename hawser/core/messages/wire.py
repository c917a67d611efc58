"""A batch as bytes: "HW", the format version, the codec, then compressed MessagePack: a head, and columns."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Literal

import lz4.frame
import msgpack
import zstandard

from hawser.core.base.errors import InvalidInputError
from hawser.core.base.units import format_size
from hawser.core.messages import columns
from hawser.core.messages.columns import require
from hawser.core.rows.changes import Batch, Change, Operation, Overtaken
from hawser.core.rows.schema import MAX_COLUMNS
from hawser.core.rows.values import DIGEST_BYTES, Value

Compression = Literal["zstd", "lz4", "none"]

FORMAT = 1
MAX_BATCH_BYTES = 32 << 20
"""Both before and after decompression."""
MAX_BATCH_CHANGES = 20_000
_MAX_VALUES = 5_000_000
_LIST_COST = 2
_ORIGIN_BYTES = 16
_MAX_NOTE_CHARS = 1000
_CODECS: tuple[Compression, ...] = ("none", "lz4", "zstd")
_ZSTD_LEVEL = 6
_BLOCK_BYTES = 256
_END_BLOCK = zstandard.COMPRESSOBJ_FLUSH_BLOCK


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
    origins = [
        shape_numbers,
        [change.seq for change in changes],
        *zip(*(change.position for change in changes), strict=True),
        [change.committed_ms for change in changes],
        [change.seen for change in changes],
        [change.baseline for change in changes],
        [change.business_time for change in changes],
        [change.fault for change in changes],
    ]
    abouts = [change.about for change in changes if change.operation > Operation.DELETE]
    # Those of plain changes follow, each with its change's place. Release 0.1.0 does not read that far.
    abouts += [
        (at, *each.about) for at, each in enumerate(changes) if each.about and each.operation <= Operation.DELETE
    ]
    head = batch.epoch, batch.after, batch.overtaken, list(shapes), list(keys), list(values), abouts
    packed = list(columns.pack((*origins, *keys.values(), *values.values())))
    start = bytes((*b"HW", FORMAT, _CODECS.index(compression)))
    if compression != "zstd":
        return start + compress(msgpack.packb([head, *packed]), compression)
    return b"".join([start, *_in_blocks(head, packed)])


def _in_blocks(head: tuple[object, ...], packed: Sequence[columns.Packed]) -> Iterator[bytes]:
    """zstd has one code table for a block, so a long column gets a block to itself."""
    start = msgpack.Packer().pack_array_header(1 + len(packed)) + msgpack.packb(head)
    sizes = [sum(map(len, columns.pieces(column))) for column in packed]
    stream = zstandard.ZstdCompressor(_ZSTD_LEVEL).compressobj(len(start) + sum(sizes))
    for size, pieces in ((len(start), [start]), *zip(sizes, map(columns.pieces, packed), strict=True)):
        if size >= _BLOCK_BYTES:
            yield stream.flush(_END_BLOCK)
        yield from map(stream.compress, pieces)
        if size >= _BLOCK_BYTES:
            yield stream.flush(_END_BLOCK)
    yield stream.flush()


def compress(body: bytes, compression: Compression) -> bytes:
    if compression == "zstd":
        return zstandard.compress(body, _ZSTD_LEVEL)
    return bytes(lz4.frame.compress(body)) if compression == "lz4" else body


def decode(data: bytes) -> Batch:
    if len(data) < 4 or data[:2] != b"HW":
        raise BadBatchError("This is not a Hawser batch.")
    if data[2] != FORMAT or data[3] >= len(_CODECS):
        raise BadBatchError(f"The batch has format {data[2]}, codec {data[3]}; this end reads {FORMAT}. Upgrade it.")
    try:
        body = decompress(data[4:], _CODECS[data[3]])
        batch = _batch(*unpack(body, MAX_BATCH_CHANGES))
        return batch._replace(size_bytes=max(len(body), batch.size_bytes + _ORIGIN_BYTES * len(batch.changes)))
    except (
        ValueError,
        TypeError,
        LookupError,
        ArithmeticError,
        RuntimeError,
        StopIteration,
        zstandard.ZstdError,
    ) as error:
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


def _counts(numbers: Sequence[Any], limit: int = 2**62) -> Sequence[int]:
    require(set(map(type, numbers)) <= {int} and min(numbers, default=0) >= 0 and max(numbers, default=0) < limit)
    return numbers


def _batch(head: Any, *packed: columns.Packed) -> Batch:
    epoch, after, overtaken, shapes, key_places, value_places, abouts = head
    unpacked = columns.unpack(packed, MAX_BATCH_CHANGES)
    numbers, seqs, files, offsets, rows, times, seens, baselines, business_times, faults, *rest = unpacked
    require(all(type(about) is tuple and set(map(type, about)) <= columns.VALUE_TYPES for about in abouts))
    abouts = iter(abouts)
    _counts((epoch,), 2**31)
    require(_counts(seqs)[0] > 0 and all(before < after for before, after in pairwise(seqs)))
    after = tuple((assignment, seq) for assignment, seq in map(_counts, after))
    overtaken = tuple(Overtaken(*_counts(each)) for each in overtaken)
    for note in {*business_times, *faults} - {None}:
        require(type(note) is str and len(note) <= _MAX_NOTE_CHARS and "\0" not in note)
    require(all(item is None or (type(item) is bytes and len(item) == DIGEST_BYTES) for item in baselines))
    key_columns = dict(zip(key_places, map(iter, rest[: len(key_places)]), strict=True))
    value_columns = dict(zip(value_places, map(iter, rest[len(key_places) :]), strict=True))
    readers = []
    for assignment, operation, key_width, filled in shapes:
        _counts((assignment,))
        _counts((key_width, *filled), MAX_COLUMNS)
        require(type(filled) is tuple and all(before < after for before, after in pairwise(filled)))
        key_readers = [key_columns[assignment, at] for at in range(key_width)]
        value_readers = [value_columns[assignment, at] for at in filled]
        readers.append((assignment, int(Operation(operation)), key_readers, filled, value_readers))
    changes = []
    for number, seq, baseline, position, committed_ms, business_time, fault, seen in zip(
        _counts(numbers),
        seqs,
        baselines,
        zip(_counts(files), _counts(offsets), _counts(rows), strict=True),
        _counts(times, 2**47),
        business_times,
        faults,
        _counts(seens),
        strict=True,
    ):
        assignment, operation, key_readers, filled, value_readers = readers[number]
        key, row = tuple([next(each) for each in key_readers]), tuple([next(each) for each in value_readers])
        about = next(abouts) if operation > Operation.DELETE else ()
        origin = position, committed_ms, business_time, fault, seen, about
        changes.append(Change(seq, assignment, operation, key, filled, row, baseline, *origin))
    for at, *fields in abouts:
        require(changes[_counts((at,))[0]].operation <= Operation.DELETE)
        changes[at] = changes[at]._replace(about=tuple(fields))
    return Batch(epoch, changes, after, overtaken, sum(len(msgpack.packb(column)) for column in rest))
