"""The three messages of a snapshot: the shore's ask, the source's chunk, and the target's comparison.

A chunk travels among its source's changes, at its high watermark. So when the target meets it, it has applied exactly
the changes that the chunk reflects, and any difference is real.
"""

from enum import IntEnum
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import Field, TypeAdapter, ValidationError
from zstandard import ZstdError

from hawser.core.base.errors import RowFaultError
from hawser.core.base.fields import Sentence
from hawser.core.base.formats import LaterFormatError, RecordFormat
from hawser.core.messages import wire
from hawser.core.rows.schema import MAX_COLUMNS, Kind
from hawser.core.rows.values import Row, digest
from hawser.core.rules.plan import Plan

BLOCK_ROWS = 1000
SMALL_BLOCK_ROWS = 32
COLUMN_DIGEST_BYTES = 4
FAULTY = b""
"""In place of the digest of a row that cannot be sent."""

_FORMAT = RecordFormat("A message of a load", 1)
_Count = Annotated[int, Field(ge=0, lt=2**40)]
_Positions = tuple[Annotated[int, Field(ge=0, lt=MAX_COLUMNS)], ...]


class Mode(IntEnum):
    SURVEY = 0
    """A digest for each block of `step` rows. With a step of 1, the rows' keys too."""
    ROWS = 1
    CHECK = 2
    """The digests of some keys' rows. Only this finds a difference: the rest find suspects."""
    REPAIR = 3
    """An ordinary change for each key, and then a check."""
    LINKS = 4
    """Has the target look for rows that break a foreign key."""
    TRIM = 5
    """Has the target delete its rows outside the dataset window."""


class Mismatch(IntEnum):
    MISSING = 0
    EXTRA = 1
    DIFFERENT = 2


class Detail(IntEnum):
    """What a check tells of a row that differs."""

    NONE = 0
    COLUMNS = 1
    VALUES = 2
    """Also the target's values in those columns, which a repair is about to replace."""


class KeyRange(NamedTuple):
    """A range of keys, in the order of the source's primary key. None is an open end."""

    after: Row | None = None
    through: Row | None = None


class ChunkRequest(NamedTuple):
    mode: int
    spans: tuple[KeyRange, ...] = ()
    step: int = 0
    blind: bool = False
    """The target is all but empty, so digests are not worth making."""
    keys: tuple[Row, ...] = ()
    baselines: tuple[bytes | None, ...] = ()
    """To mend each key: the target's row as it was compared."""
    deletes: bool = False
    resumes: bool = False
    """Ends a halt of the rule on its source."""
    # The rest is set when it is issued.
    number: int = 0
    assignment: int = 0
    limit_bytes: int = 0
    columns: tuple[int, ...] = ()
    """If only these are wanted beside the key."""
    extras: bool = False
    """Rows that only the target has are looked for."""
    locks: bool = False
    """The read waits for transactions that the binlog already shows."""
    since_seconds: int = 0
    """A survey takes only the part of the dataset window from this moment on."""
    only_values: bool = False
    """Rows whose wanted columns all have their initial values are left out."""
    detail: int = 0


class Coverage(NamedTuple):
    """How much of an ask the source has read."""

    done: _Count = 0
    """Whole spans, or keys."""
    resume: Row | None = None
    """Where it stopped in the next span."""
    table_rows: _Count = 0
    """Counted at the start of a survey."""
    passed_over: _Count = 0
    """Rows of that count that the filter turned out not to select."""
    size_bytes: _Count = 0
    failure: Sentence | None = None
    outside: _Count = 0
    """Rows outside the dataset window, counted with `table_rows`."""


class Block(NamedTuple):
    span: KeyRange
    rows: _Count
    digest: int | None = None


class Chunk(NamedTuple):
    mode: int
    coverage: Coverage
    order: _Positions = ()
    """The positions in the plan's key of the source's primary key. A span's ends have these values."""
    blocks: tuple[Block, ...] = ()
    keys: tuple[Row, ...] = ()
    digests: tuple[bytes | None, ...] = ()
    """Of each key's row. None where there is no row."""
    columns: _Positions = ()
    values: tuple[tuple[Any, ...], ...] = ()
    """The rows, column by column. The target checks their types."""
    skip: tuple[Row, ...] = ()
    """Keys that appeared between the watermarks. Only MySQL could say which span they are in."""
    extras: bool = False
    step: int = 0
    window: tuple[str, str, bool] | None = None
    """The `Bounds` that it was read in."""
    detail: int = 0
    column_digests: tuple[bytes, ...] = ()
    """With `detail`, for each key. Empty where there is no row."""


class Difference(NamedTuple):
    key: Row
    mismatch: Annotated[int, Field(ge=0, le=2)]
    baseline: Annotated[bytes, Field(min_length=8, max_length=8)] | None


class TargetValues(NamedTuple):
    """Where the target's row differs from the source's. If the source has no row, that is everywhere."""

    key: Row
    columns: _Positions
    values: Row | None = None


class Unequal(NamedTuple):
    span: KeyRange
    rows: _Count
    target_values: _Count
    """On the target, counted until it is more than `rows`."""


class Comparison(NamedTuple):
    coverage: Coverage
    equal: _Count = 0
    """Rows in the blocks that matched."""
    written: _Count = 0
    rows: _Count = 0
    unequal: tuple[Unequal, ...] = ()
    bare: bool = False
    """Beyond this chunk the target has less than one block."""
    suspects: tuple[Row, ...] = ()
    unlisted: tuple[KeyRange, ...] = ()
    """Where the target has more rows of its own than one comparison lists, or trims."""
    differences: tuple[Difference, ...] = ()
    held: tuple[TargetValues, ...] = ()
    edited: tuple[Row, ...] = ()
    """The keys of the differences that the application has written on a one-way rule's target."""


_Message = TypeVar("_Message", ChunkRequest, Chunk, Comparison)


def pack(message: ChunkRequest | Chunk | Comparison) -> bytes:
    """Compressed once, since a chunk is stored and batched several times on its way."""
    return wire.compress(_FORMAT.pack(*message), "zstd")


_ADAPTERS: dict[type, TypeAdapter[Any]] = {form: TypeAdapter(form) for form in (ChunkRequest, Chunk, Comparison)}


def unpack(form: type[_Message], packed: bytes) -> _Message:
    """It trusts nothing in them. Fields that a later release has added are left out."""
    try:
        fields = _FORMAT.fields(wire.unpack(wire.decompress(packed, "zstd")))
        message: _Message = _ADAPTERS[form].validate_python(tuple(fields[: len(form._fields)]))
    except LaterFormatError:
        raise RowFaultError(f"the {form.__name__.lower()} has the format of a later release") from None
    except (ValueError, TypeError, LookupError, ValidationError, ZstdError, wire.BadBatchError):
        raise RowFaultError(f"the {form.__name__.lower()} is damaged") from None
    return message


def failed(reason: str) -> Coverage:
    return Coverage(failure=reason[:1000].replace("\0", ""))


def column_digests(plan: Plan, row: Row) -> list[bytes]:
    pairs = zip(plan.columns, row, strict=True)
    return [digest((value,), (0,) * (column.kind is Kind.JSON))[:COLUMN_DIGEST_BYTES] for column, value in pairs]


def fold(row_digest: bytes) -> int:
    """A block's digest is the XOR of its rows', so the two ends may sort them differently."""
    return int.from_bytes(row_digest or b"faulty")
