"""Stores the result of every change, without needing a row for each.

A row of the table `results` has a run of up to 1,000 compressed receipts. Each of those changes has the usual result,
APPLIED or on the shore FORWARDED, unless the table `exceptions` or the table of skipped changes, `spared`, names it.
"""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple, Self
from zlib import crc32

import zstandard

from hawser.core.apply.streams import Stream
from hawser.core.base.formats import RecordFormat, from_fields
from hawser.core.messages.skipping import ExpiredBy, SkippedGroup, pack_reason
from hawser.core.rows.changes import SHORE, Change
from hawser.core.rows.values import Row
from hawser.core.rules.plan import Plan
from hawser.store.db import db_queries
from hawser.store.db.database import Session

_RECEIPTS_FORMAT = RecordFormat("A run of results", 1)
_RUN_CHANGES = 1000
SHORE_RESULTS_EPOCH = 0
"""The epoch under which the results of the shore's changes and commands are stored. A ship's epochs start at 1."""


class ChangeReceipt(NamedTuple):
    """What the shore keeps of a change for look-ups: its keys and metadata, without the row's other values."""

    seq: int
    operation: int
    keys: Sequence[Row]
    position: tuple[int, ...]
    committed_ms: int
    business_time: str | None
    baseline: bytes | None

    @classmethod
    def of(cls, plan: Plan, change: Change) -> Self:
        return cls(
            change.seq,
            change.operation,
            plan.keys(change),
            change.position,
            change.committed_ms,
            change.business_time,
            change.baseline,
        )


class SkippedTotals(NamedTuple):
    """How many changes were skipped. `merged` includes those that cancelled out."""

    merged: int
    expired: int


def key_hash(spelling: str) -> int:
    """Returns the hash by which runs are searched for one spelling of a key. It fits PostgreSQL's `integer`."""
    return crc32(spelling.encode(errors="replace")) >> 1


def datetime_from_ms(milliseconds: int) -> datetime:
    """Converts milliseconds since 1970 to a time in UTC."""
    return datetime.fromtimestamp(milliseconds / 1000, UTC)


def pack_receipts(receipts: Sequence[ChangeReceipt]) -> bytes:
    return zstandard.compress(_RECEIPTS_FORMAT.pack(receipts))


def unpack_receipts(packed: bytes) -> list[ChangeReceipt]:
    return [from_fields(ChangeReceipt, fields) for fields in _RECEIPTS_FORMAT.unpack(zstandard.decompress(packed))[0]]


def read_receipts(session: Session, stored: bytes) -> list[ChangeReceipt]:
    """Decrypts and unpacks the receipts of one stored run."""
    return unpack_receipts(session.vault.decrypt(stored))


async def add_receipts(
    session: Session,
    stream: Stream,
    plan: Plan,
    changes: Sequence[Change],
    finished_ms: int,
    recipient_group: int | None = None,
) -> None:
    """Stores a receipt for each change. Those of the epoch `SHORE_RESULTS_EPOCH` are stored as the shore's."""
    node = SHORE if stream.epoch == SHORE_RESULTS_EPOCH else stream.origin
    rows = []
    for start in range(0, len(changes), _RUN_CHANGES):
        run = [ChangeReceipt.of(plan, change) for change in changes[start : start + _RUN_CHANGES]]
        packed = session.vault.encrypt(pack_receipts(run), plan.sensitive)
        hashes = {key_hash(spelling) for receipt in run for key in receipt.keys for spelling in plan.key_spellings(key)}
        rows.append(
            db_queries.NewResultRun(
                node=node,
                epoch=stream.epoch,
                rule=plan.rule.name,
                assignment=plan.assignment.id,
                origin=stream.origin,
                recipient_group=recipient_group,
                first_seq=run[0].seq,
                last_seq=run[-1].seq,
                key_hashes=list(hashes),
                receipts=packed,
                finished_at=datetime_from_ms(finished_ms),
            )
        )
    await db_queries.add_results(session, rows)


async def add_skipped(
    session: Session, node: str, epoch: int, rule: str, groups: Sequence[SkippedGroup]
) -> SkippedTotals:
    """Records why each of these changes was not sent, and returns how many were merged and how many expired."""
    skipped = sorted((seq, pack_reason(group.reason)) for group in groups for seq in group.seqs)
    rows = []
    for start in range(0, len(skipped), _RUN_CHANGES):
        seqs, reasons = zip(*skipped[start : start + _RUN_CHANGES], strict=True)
        rows.append(db_queries.NewSkippedRun(node, epoch, rule, seqs[0], seqs[-1], seqs, reasons))
    await db_queries.add_skipped(session, rows)
    expired = sum(len(group.seqs) for group in groups if isinstance(group.reason, ExpiredBy))
    return SkippedTotals(merged=len(skipped) - expired, expired=expired)
