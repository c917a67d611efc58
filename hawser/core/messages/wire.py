"""Encodes a batch of changes as bytes, and decodes and validates a peer's batch.

An encoded batch is "HW", a format byte, a codec byte, and then one compressed MessagePack array:

1. The head. Among other things it lists the shapes: each combination of assignment, operation, key width and filled
   columns that occurs. Many changes share one shape.
2. The columns of `_Metadata`, which have one value for each change.
3. A column for each assignment and position in the key, and then one for each assignment and position in the row.

Values are grouped like this because similar values compress better. `columns` encodes each column.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import lz4.frame
import msgpack
import zstandard

from hawser.core.base.errors import InvalidInputError
from hawser.core.base.units import format_size
from hawser.core.messages import columns
from hawser.core.messages.columns import require
from hawser.core.rows.changes import Batch, Change, Operation, OvertakenChanges
from hawser.core.rows.schema import MAX_COLUMNS
from hawser.core.rows.values import DIGEST_BYTES, Row, Value

Compression = Literal["zstd", "lz4", "none"]

FORMAT = 1
MAX_BATCH_BYTES = 32 << 20
"""The limit both before and after decompression."""
MAX_BATCH_CHANGES = 20_000
_MAX_VALUES = 5_000_000
_LIST_COST = 2
"""Against `_MAX_VALUES`, a list itself counts as this many values."""
_METADATA_BYTES = 16
"""What each change adds to a batch's size beside its key and values."""
_MAX_TEXT_CHARS = 1000
_CODECS: tuple[Compression, ...] = ("none", "lz4", "zstd")
_ZSTD_LEVEL = 6
_BLOCK_BYTES = 256
_END_BLOCK = zstandard.COMPRESSOBJ_FLUSH_BLOCK


class BadBatchError(InvalidInputError):
    """A batch is damaged, too large, or of a later format."""


class _Metadata(NamedTuple):
    """The columns that have one value for each change, in their order on the wire."""

    shape_numbers: Sequence[Any]
    seqs: Sequence[Any]
    binlog_files: Sequence[Any]
    binlog_offsets: Sequence[Any]
    binlog_rows: Sequence[Any]
    committed_ms: Sequence[Any]
    seens: Sequence[Any]
    baselines: Sequence[Any]
    business_times: Sequence[Any]
    faults: Sequence[Any]


class _ShapeReader(NamedTuple):
    """A shape, with the columns from which each change of that shape takes its next key and values."""

    assignment: int
    operation: int
    key_columns: list[Iterator[Value]]
    filled: tuple[int, ...]
    value_columns: list[Iterator[Value]]


_Columns = Mapping[tuple[int, int], Iterator[Value]]
"""Key or value columns, by assignment and position."""


def encode(batch: Batch, compression: Compression = "zstd") -> bytes:
    changes = batch.changes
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
    head = batch.epoch, batch.after, batch.overtaken, list(shapes), list(keys), list(values), _list_abouts(changes)
    packed = list(columns.pack((*_metadata_columns(changes, shape_numbers), *keys.values(), *values.values())))
    start = bytes((*b"HW", FORMAT, _CODECS.index(compression)))
    if compression != "zstd":
        return start + compress(msgpack.packb([head, *packed]), compression)
    return b"".join([start, *_compress_in_blocks(head, packed)])


def _metadata_columns(changes: Sequence[Change], shape_numbers: list[int]) -> list[Sequence[Value]]:
    return [
        shape_numbers,
        [change.seq for change in changes],
        *zip(*(change.position for change in changes), strict=True),
        [change.committed_ms for change in changes],
        [change.seen for change in changes],
        [change.baseline for change in changes],
        [change.business_time for change in changes],
        [change.fault for change in changes],
    ]


def _list_abouts(changes: Sequence[Change]) -> list[Row]:
    """Lists the `details` of every control message, and then those of the plain changes, each after its index.

    A plain change is listed only if its `details` differ from those of the last change with the same assignment and
    operation. Release 0.1.0 reads only those of the control messages.
    """
    abouts = [change.details for change in changes if change.operation > Operation.DELETE]
    last: dict[tuple[int, int], Row] = {}
    for at, change in enumerate(changes):
        is_due = (change.details or last) and change.operation <= Operation.DELETE
        if is_due and change.details != last.get(kind := (change.assignment, change.operation), ()):
            abouts.append((at, *change.details))
            last[kind] = change.details
    return abouts


def _compress_in_blocks(head: tuple[object, ...], packed: Sequence[columns.Packed]) -> Iterator[bytes]:
    """Compresses the body with zstd. Each long column gets a block of its own, since a block has one code table."""
    start = msgpack.Packer().pack_array_header(1 + len(packed)) + msgpack.packb(head)
    sizes = [sum(map(len, columns.serialize(column))) for column in packed]
    stream = zstandard.ZstdCompressor(_ZSTD_LEVEL).compressobj(len(start) + sum(sizes))
    for size, parts in ((len(start), [start]), *zip(sizes, map(columns.serialize, packed), strict=True)):
        if size >= _BLOCK_BYTES:
            yield stream.flush(_END_BLOCK)
        yield from map(stream.compress, parts)
        if size >= _BLOCK_BYTES:
            yield stream.flush(_END_BLOCK)
    yield stream.flush()


def compress(body: bytes, compression: Compression) -> bytes:
    if compression == "zstd":
        return zstandard.compress(body, _ZSTD_LEVEL)
    return bytes(lz4.frame.compress(body)) if compression == "lz4" else body


def decode(data: bytes) -> Batch:
    """Decodes a batch, or raises `BadBatchError`. It may come from a peer, so every type and size is checked."""
    if len(data) < 4 or data[:2] != b"HW":
        raise BadBatchError("This is not a Hawser batch.")
    if data[2] != FORMAT or data[3] >= len(_CODECS):
        raise BadBatchError(f"The batch has format {data[2]}, codec {data[3]}; this end reads {FORMAT}. Upgrade it.")
    try:
        body = decompress(data[4:], _CODECS[data[3]])
        batch = _read_batch(*unpack(body, MAX_BATCH_CHANGES))
        return batch._replace(size_bytes=max(len(body), batch.size_bytes + _METADATA_BYTES * len(batch.changes)))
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
    """Unpacks a peer's MessagePack. One byte can take fifty in memory, so the values are counted as lists are made."""
    left = _MAX_VALUES

    def count_values(values: tuple[Any, ...]) -> tuple[Any, ...]:
        nonlocal left
        left -= len(values) + _LIST_COST
        if left < 0:
            raise BadBatchError(f"The batch holds more than {_MAX_VALUES:,} values.")
        return values

    return msgpack.unpackb(body, use_list=False, max_array_len=max_length, max_map_len=0, list_hook=count_values)


def decompress(body: bytes, compression: Compression) -> bytes:
    """Decompresses at most `MAX_BATCH_BYTES`, and raises `BadBatchError` if there is more."""
    if compression == "zstd":
        body = zstandard.ZstdDecompressor(max_window_size=1 << 25).stream_reader(body).read(MAX_BATCH_BYTES + 1)
    elif compression == "lz4":
        body = lz4.frame.LZ4FrameDecompressor().decompress(body, MAX_BATCH_BYTES + 1)
    if len(body) > MAX_BATCH_BYTES:
        raise BadBatchError(f"The batch holds more than {format_size(MAX_BATCH_BYTES)}.")
    return body


def _require_counts(numbers: Sequence[Any], limit: int = 2**62) -> Sequence[int]:
    """Returns the numbers after checking that each is an integer, at least 0 and below `limit`."""
    require(set(map(type, numbers)) <= {int} and min(numbers, default=0) >= 0 and max(numbers, default=0) < limit)
    return numbers


def _read_batch(head: Any, *packed: columns.Packed) -> Batch:
    epoch, after, overtaken, shapes, key_places, value_places, abouts = head
    unpacked, width = list(columns.unpack(packed, MAX_BATCH_CHANGES)), len(_Metadata._fields)
    require(len(unpacked) >= width)
    metadata, row_columns = _Metadata(*unpacked[:width]), unpacked[width:]
    require(all(type(about) is tuple and set(map(type, about)) <= columns.VALUE_TYPES for about in abouts))
    _require_counts((epoch,), 2**31)
    _check_metadata(metadata)
    after = tuple((assignment, seq) for assignment, seq in map(_require_counts, after))
    overtaken = tuple(OvertakenChanges(*_require_counts(fields)) for fields in overtaken)
    keys = dict(zip(key_places, map(iter, row_columns[: len(key_places)]), strict=True))
    values = dict(zip(value_places, map(iter, row_columns[len(key_places) :]), strict=True))
    changes = _read_changes(metadata, [_read_shape(shape, keys, values) for shape in shapes], iter(abouts))
    return Batch(epoch, changes, after, overtaken, sum(len(msgpack.packb(column)) for column in row_columns))


def _check_metadata(metadata: _Metadata) -> None:
    """Checks that the seqs rise, and that the texts and baselines are well formed."""
    require(_require_counts(metadata.seqs)[0] > 0 and all(before < after for before, after in pairwise(metadata.seqs)))
    for text in {*metadata.business_times, *metadata.faults} - {None}:
        require(type(text) is str and len(text) <= _MAX_TEXT_CHARS and "\0" not in text)
    require(all(item is None or (type(item) is bytes and len(item) == DIGEST_BYTES) for item in metadata.baselines))


def _read_shape(shape: Any, keys: _Columns, values: _Columns) -> _ShapeReader:
    assignment, operation, key_width, filled = shape
    _require_counts((assignment,))
    _require_counts((key_width, *filled), MAX_COLUMNS)
    require(type(filled) is tuple and all(before < after for before, after in pairwise(filled)))
    key_columns = [keys[assignment, at] for at in range(key_width)]
    value_columns = [values[assignment, at] for at in filled]
    return _ShapeReader(assignment, int(Operation(operation)), key_columns, filled, value_columns)


def _read_changes(metadata: _Metadata, readers: Sequence[_ShapeReader], abouts: Iterator[Any]) -> list[Change]:
    """Puts the changes together from the columns. `abouts` is in the order of `_list_abouts`."""
    positions = map(_require_counts, (metadata.binlog_files, metadata.binlog_offsets, metadata.binlog_rows))
    changes = []
    for number, seq, baseline, position, committed_ms, business_time, fault, seen in zip(
        _require_counts(metadata.shape_numbers),
        metadata.seqs,
        metadata.baselines,
        zip(*positions, strict=True),
        _require_counts(metadata.committed_ms, 2**47),
        metadata.business_times,
        metadata.faults,
        _require_counts(metadata.seens),
        strict=True,
    ):
        assignment, operation, key_columns, filled, value_columns = readers[number]
        key = tuple([next(column) for column in key_columns])
        row = tuple([next(column) for column in value_columns])
        about = next(abouts) if operation > Operation.DELETE else ()
        origin = position, committed_ms, business_time, fault, seen, about
        changes.append(Change(seq, assignment, operation, key, filled, row, baseline, *origin))
    if listed := {at: tuple(fields) for at, *fields in abouts}:
        _add_plain_details(changes, listed)
    return changes


def _add_plain_details(changes: list[Change], listed: Mapping[int, Row]) -> None:
    """Gives each plain change the `details` that were last listed for its assignment and operation."""
    require(all(changes[at].operation <= Operation.DELETE for at in _require_counts(tuple(listed))))
    last: dict[tuple[int, int], Row] = {}
    for at, change in enumerate(changes):
        kind = change.assignment, change.operation
        if at in listed:
            last[kind] = listed[at]
        if details := last.get(kind):
            changes[at] = change._replace(details=details)
