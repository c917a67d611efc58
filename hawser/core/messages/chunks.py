"""The three messages of a snapshot: the shore's `ChunkRequest`, the source's `Chunk`, and the target's `Comparison`.

The source reads what the request names between two watermarks, and patches it with the writes between them. The chunk
then travels among the source's changes, in the place of the high watermark. So when the target reaches the chunk, it
has applied exactly the changes that the chunk reflects, and any difference is real. The target answers with a
comparison, from which `snapshots.range_diff` makes the next requests.

Messages are packed by position, so a new field must go at the end.
"""

from enum import IntEnum
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import Field, TypeAdapter, ValidationError
from zstandard import ZstdError

from hawser.core.base.errors import RowFaultError
from hawser.core.base.fields import ShortText
from hawser.core.base.formats import LaterFormatError, RecordFormat
from hawser.core.messages import wire
from hawser.core.rows.schema import MAX_COLUMNS, Kind
from hawser.core.rows.values import Row, digest
from hawser.core.rules.plan import Plan

BLOCK_ROWS = 1000
SMALL_BLOCK_ROWS = 32
COLUMN_DIGEST_BYTES = 4
FAULTY_DIGEST = b""
"""Stands for the digest of a row that cannot be sent."""

_FORMAT = RecordFormat("A message of a load", 1)
_Count = Annotated[int, Field(ge=0, lt=2**40)]
_Positions = tuple[Annotated[int, Field(ge=0, lt=MAX_COLUMNS)], ...]


class Mode(IntEnum):
    """What a chunk request asks for."""

    SURVEY = 0
    """A digest for each block of `block_rows` rows. If that is 1, the rows' keys too."""
    ROWS = 1
    """The rows themselves, which the target writes. An initial load uses this."""
    CHECK = 2
    """The digests of the rows with the given keys. Only a check proves a difference: other modes find suspects."""
    REPAIR = 3
    """An ordinary change for each of the given keys, followed by a check."""
    ORPHANS = 4
    """A search by the target for its rows that break a foreign key."""
    TRIM = 5
    """The deletion by the target of its rows outside the dataset window."""


class Mismatch(IntEnum):
    """How the target's row differs from the source's."""

    MISSING = 0
    EXTRA = 1
    DIFFERENT = 2


class Detail(IntEnum):
    """How much a check reports about a row that differs."""

    NONE = 0
    COLUMNS = 1
    """Which columns differ."""
    VALUES = 2
    """Those columns and the target's values in them, which a repair is about to replace."""


class KeyRange(NamedTuple):
    """A range of keys, in the order of the source's primary key. None is an open end."""

    after: Row | None = None
    through: Row | None = None


class ChunkRequest(NamedTuple):
    """Tells a source to read either key ranges (`spans`) or single `keys`, as digests or as rows."""

    mode: int
    """A `Mode`."""
    spans: tuple[KeyRange, ...] = ()
    block_rows: int = 0
    """In a survey, the number of rows that share one digest."""
    skips_digests: bool = False
    """Whether the source may leave out the digests, because the target is nearly empty."""
    keys: tuple[Row, ...] = ()
    baselines: tuple[bytes | None, ...] = ()
    """In a repair, the digest of the target's row for each key, as it was when it was compared."""
    deletes: bool = False
    """Whether a repair may delete the rows that the source lacks."""
    resumes: bool = False
    """Whether this request ends a halt of the rule on its source."""
    # The shore sets the remaining fields when it issues the request.
    number: int = 0
    assignment: int = 0
    limit_bytes: int = 0
    columns: tuple[int, ...] = ()
    """The only columns that are wanted beside the key. Empty if all are wanted."""
    extras: bool = False
    """Whether the target must look for rows that the source lacks."""
    locks: bool = False
    """Whether the read takes row locks, so that it waits for transactions that the binlog already shows."""
    since_seconds: int = 0
    """If set, a survey reads only the part of the dataset window from this Unix time on."""
    only_values: bool = False
    """Whether to leave out the rows whose wanted columns all have their initial values."""
    detail: int = 0
    """A `Detail`."""


class Coverage(NamedTuple):
    """How much of a chunk request the source has read. It stops early at the request's size limit."""

    done: _Count = 0
    """The number of spans that were read to their end, or the number of keys."""
    resume: Row | None = None
    """The last key that was read in the next span."""
    table_rows: _Count = 0
    """The size of the table, counted at the start of a survey."""
    filtered_out: _Count = 0
    """The rows that `table_rows` has counted, but that the rule's filter did not select when they were read."""
    size_bytes: _Count = 0
    failure: ShortText | None = None
    """Why the request could not be carried out."""
    outside: _Count = 0
    """The rows outside the dataset window, counted at the same time as `table_rows`."""


class Block(NamedTuple):
    """The source's rows in one key range: their number, and in a survey the XOR of their digests."""

    span: KeyRange
    rows: _Count
    digest: int | None = None


class Chunk(NamedTuple):
    """What a source has read for one chunk request. `mode`, `extras`, `block_rows` and `detail` are the request's."""

    mode: int
    coverage: Coverage
    key_order: _Positions = ()
    """The source's primary key, as positions in the plan's key. The ends of a span have their values in this order."""
    blocks: tuple[Block, ...] = ()
    keys: tuple[Row, ...] = ()
    digests: tuple[bytes | None, ...] = ()
    """The digest of each key's row, or None where the source has no row."""
    columns: _Positions = ()
    values: tuple[tuple[Any, ...], ...] = ()
    """The rows, as one tuple for each of `columns`. The target checks the values' types."""
    skipped_keys: tuple[Row, ...] = ()
    """The keys that appeared between the watermarks. Both ends leave them out: only MySQL could tell their span."""
    extras: bool = False
    block_rows: int = 0
    window: tuple[str, str, bool] | None = None
    """The fields of the dataset window's `Bounds`, as they were at the read."""
    detail: int = 0
    column_digests: tuple[bytes, ...] = ()
    """If `detail` is set, the joined column digests of each key's row. Empty where the source has no row."""


class Difference(NamedTuple):
    """A key whose row a check has found to differ."""

    key: Row
    mismatch: Annotated[int, Field(ge=0, le=2)]
    """A `Mismatch`."""
    baseline: Annotated[bytes, Field(min_length=8, max_length=8)] | None
    """The digest of the target's row, or None if it has none."""


class TargetValues(NamedTuple):
    """The columns in which the target's row differs, and its values there. All differ if the source has no row."""

    key: Row
    columns: _Positions
    values: Row | None = None


class UnequalBlock(NamedTuple):
    """A block of a survey whose rows are not the same on the target."""

    span: KeyRange
    rows: _Count
    """The number of rows on the source."""
    target_rows: _Count
    """The number of rows on the target, which stops counting once it has more than the source."""


class Comparison(NamedTuple):
    """What a target has found, and written, when it compared a chunk with its own rows."""

    coverage: Coverage
    equal: _Count = 0
    """The number of rows in the blocks that matched."""
    written: _Count = 0
    """The number of rows that the target has loaded or trimmed."""
    rows: _Count = 0
    """The number of the source's rows that were compared."""
    unequal: tuple[UnequalBlock, ...] = ()
    target_nearly_empty: bool = False
    """Whether the target has less than one block of rows beyond this chunk."""
    suspects: tuple[Row, ...] = ()
    """The keys that may differ, and need a check."""
    unfinished_spans: tuple[KeyRange, ...] = ()
    """The ranges that the target did not get to, because it has more extra rows than one comparison lists or trims."""
    differences: tuple[Difference, ...] = ()
    target_values: tuple[TargetValues, ...] = ()
    edited: tuple[Row, ...] = ()
    """The keys among `differences` whose rows the application has written on the target of a one-way rule."""
    broken_key: Annotated[str, Field(max_length=1000)] = ""
    """The foreign key and the key of one row that has no parent: a refused row of a load, or an orphan."""
    altered: ShortText = ""
    """The trigger and the columns, if a trigger has changed a value that the load has written."""


_Message = TypeVar("_Message", ChunkRequest, Chunk, Comparison)
_ADAPTERS: dict[type, TypeAdapter[Any]] = {form: TypeAdapter(form) for form in (ChunkRequest, Chunk, Comparison)}


def pack(message: ChunkRequest | Chunk | Comparison) -> bytes:
    """Packs a message, and compresses it once here, because a chunk is stored and batched several times on its way."""
    return wire.compress(_FORMAT.pack(*message), "zstd")


def unpack(form: type[_Message], packed: bytes) -> _Message:
    """Unpacks and validates a peer's message, or raises `RowFaultError`. It ignores the fields of later releases."""
    name = "chunk request" if form is ChunkRequest else form.__name__.lower()
    try:
        fields = _FORMAT.fields(wire.unpack(wire.decompress(packed, "zstd")))
        message: _Message = _ADAPTERS[form].validate_python(tuple(fields[: len(form._fields)]))
    except LaterFormatError:
        raise RowFaultError(f"the {name} has the format of a later release") from None
    except (ValueError, TypeError, LookupError, ValidationError, ZstdError, wire.BadBatchError):
        raise RowFaultError(f"the {name} is damaged") from None
    return message


def failed_coverage(reason: str) -> Coverage:
    """Returns the coverage of a request that could not be carried out."""
    return Coverage(failure=reason[:1000].replace("\0", ""))


def column_digests(plan: Plan, row: Row) -> list[bytes]:
    """Returns a short digest of each value, from which the target can tell which columns differ."""
    return [
        digest((value,), json_positions=(0,) if column.kind is Kind.JSON else ())[:COLUMN_DIGEST_BYTES]
        for column, value in zip(plan.columns, row, strict=True)
    ]


def digest_as_int(row_digest: bytes) -> int:
    """Returns a row's digest as a number. A block's digest is the XOR of these, so the ends may sort differently."""
    return int.from_bytes(row_digest or b"faulty")
