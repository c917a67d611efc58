"""One typed function for each query in batch_queries.sql, and the types of their rows."""

# mypy: disable-error-code="empty-body"
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hawser.core.link.backlog_stats import Direction
from hawser.store.db.database import Session
from hawser.store.db.postgres_query import bulk_query, query


class UnsentHead(NamedTuple):
    """A rule's first part of a page that is in no encoded batch yet."""

    rule: str
    page: int
    light: bool


class UnsentPart(NamedTuple):
    """A part of a page that has unsent commands for one ship, without its body."""

    recipient_group: int
    page: int
    origin: str
    opens: int
    """The last boundary before the page. The pages of one large transaction share it."""
    size_bytes: int
    light: bool
    rule: str
    assignment: int
    """The ship's own assignment."""
    sent: int
    """The seq up to which the rule's commands for the ship are in encoded batches."""


class OvertakenSeqs(NamedTuple):
    """The seqs of `OvertakenChanges`. Both are None if no command is overtaken."""

    last_seq: int | None
    last_freeing_seq: int | None


class CurrentAssignment(NamedTuple):
    """The assignment whose priority and transfer windows apply to one rule's commands for a ship."""

    rule: str
    id: int
    unreadable: bool
    """Whether some of those commands were made for a client of a higher level than the ship's."""


class BuiltBatch(NamedTuple):
    """Describes an encoded batch that is stored until the ship has acknowledged it."""

    id: int
    rules: Sequence[str]
    light: bool
    size_bytes: int


class LapsedBaseline(NamedTuple):
    """The baseline of a ship's row that has missed expired commands."""

    key_hash: bytes
    baseline: bytes


class NewLapsedBaseline(NamedTuple):
    """A `LapsedBaseline` with its ship and rule."""

    node: str
    rule: str
    key_hash: bytes
    baseline: bytes


class LapsedKey(NamedTuple):
    """Identifies a stored `LapsedBaseline`."""

    node: str
    rule: str
    key_hash: bytes


@query
async def mark_sent(
    session: Session, node: str, direction: Direction, rules: Sequence[str], last_seqs: Sequence[int]
) -> None: ...
@query
async def shore_boundary(session: Session) -> int: ...
@query
async def unsent_heads(session: Session, node: str, boundary: int | None) -> list[UnsentHead]: ...
@query
async def unsent_parts(
    session: Session, node: str, rules: Sequence[str], after_page: int, limit: int, boundary: int | None
) -> list[UnsentPart]: ...
@query
async def command_bodies(
    session: Session, recipient_groups: Sequence[int], pages: Sequence[int], origins: Sequence[str]
) -> list[bytes]: ...
@query
async def overtaken_commands(
    session: Session, node: str, rule: str, before_seq: int, last_page: int
) -> OvertakenSeqs: ...
@query
async def current_assignments(
    session: Session, node: str, rules: Sequence[str], client_level: int
) -> list[CurrentAssignment]: ...
@query
async def encoded_batches(session: Session, node: str) -> list[BuiltBatch]: ...
@query
async def add_encoded_batch(
    session: Session, node: str, rules: Sequence[str], light: bool, last_seq: int, body: bytes
) -> int: ...
@query
async def batch_fragment(session: Session, batch: int, offset: int, max_bytes: int) -> bytes: ...
@query
async def count_packed(
    session: Session, node: str, rule: str, merged: int, expired: int, ratio: float | None
) -> None: ...
@query
async def lapsed_rules(session: Session, node: str, rules: Sequence[str]) -> list[str]: ...
@query
async def lapsed(session: Session, node: str, rule: str, key_hashes: Sequence[bytes]) -> list[LapsedBaseline]: ...
@bulk_query
async def put_lapsed(session: Session, rows: Iterable[NewLapsedBaseline]) -> None: ...
@bulk_query
async def drop_lapsed(session: Session, rows: Iterable[LapsedKey]) -> None: ...
